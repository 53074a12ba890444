//! Callers that disconnect, or cancel their calls.

use tokio::io::AsyncWriteExt;

use crate::support::*;

fn held_call() -> Value {
    json!({"name": "connection_api_get", "arguments": {"id": "held"}})
}

/// Sends `request`, and disconnects once the upstream has received the call.
async fn send_and_disconnect(request: reqwest::RequestBuilder, upstream: &Upstream) {
    let count = upstream.count() + 1;
    tokio::select! {
        _ = request.send() => panic!("the gateway responded before the upstream did"),
        () = upstream.wait_for_requests(count) => {}
    }
}

#[tokio::test]
async fn a_disconnect_cancels_a_free_modern_call_and_not_a_legacy_one() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    send_and_disconnect(agent.legacy("tools/call", held_call()), &upstream).await;
    send_and_disconnect(agent.modern("tools/call", held_call()), &upstream).await;
    eventually("the modern call is logged", async || {
        gateway.usage("status=CANCELLED").await.len() == 1
    })
    .await;
    upstream.release();
    eventually("the legacy call is logged", async || {
        gateway.usage("status=success").await.len() == 1
    })
    .await;
}

#[tokio::test]
async fn a_priced_call_that_was_sent_costs_the_same_if_its_caller_disconnects() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 1})))
        .await;
    gateway.top_up(100).await;
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"budget": {"cents_per_day": 5}}),
        )
        .await;
    send_and_disconnect(agent.legacy("tools/call", held_call()), &upstream).await;
    for _ in 0..4 {
        send_and_disconnect(agent.modern("tools/call", held_call()), &upstream).await;
    }
    assert_eq!(agent.get_item("1").await.error_code(), "BUDGET_EXCEEDED");
    upstream.release();
    gateway.wait_for_calls_in_flight(0).await;
    assert_eq!(gateway.balance().await, "95");
    assert_eq!(gateway.usage("status=success").await.len(), 5);
}

#[tokio::test]
async fn a_skill_that_runs_out_of_time_still_pays_for_the_call_that_it_has_sent() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let code = "export default (_, tools) => tools.call('connection_api_get', {id: 'held'})";
    let skills =
        json!({"hasty": {"description": "Gives up", "source": code, "timeout_seconds": 3}});
    let api = with(source(&upstream.url), json!({"cost_cents": 1}));
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": { "api": api }, "skills": skills}),
        )
        .await;
    gateway.top_up(10).await;
    let agent = gateway
        .agent(
            "bot",
            json!({"tools": ["*"], "code_execution": {"enabled": true, "skills": ["hasty"]}}),
        )
        .await;
    let outcome = agent
        .call("agnt_typescript_run_skill", json!({"skill": "hasty"}))
        .await;
    assert_eq!(outcome.error_code(), "TIMEOUT");
    upstream.release();
    gateway.wait_for_calls_in_flight(0).await;
    assert_eq!(upstream.count(), 1);
    assert_eq!(gateway.balance().await, "9");
}

#[tokio::test]
async fn a_priced_call_is_billed_when_its_workspace_has_no_room_for_the_result() {
    // The response has no `content-length`, so the gateway counts the body as it arrives.
    let address = raw_upstream(async |mut stream| {
        read_head(&mut stream).await;
        let mut response = b"HTTP/1.1 200 OK\r\n\r\n".to_vec();
        response.extend(vec![b'x'; 8 << 20]);
        let _ = stream.write_all(&response).await;
    })
    .await;
    let gateway = Setup::new()
        .await
        .flags(&["--max-buffered-mb", "1"])
        .start()
        .await;
    let agent = gateway
        .connected(with(
            source(&format!("http://{address}")),
            json!({"cost_cents": 1}),
        ))
        .await;
    gateway.top_up(10).await;
    let outcome = agent.get_item("1").await;
    assert!(
        outcome
            .text()
            .starts_with("The call succeeded. Its result is withheld")
    );
    assert_eq!(gateway.balance().await, "9");
}

#[tokio::test]
async fn an_upstream_timeout_is_free_whether_or_not_the_caller_disconnects() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"cost_cents": 1, "timeout_seconds": 2}),
        ))
        .await;
    gateway.top_up(10).await;
    send_and_disconnect(agent.modern("tools/call", held_call()), &upstream).await;
    assert_eq!(agent.get_item("held").await.error_code(), "TIMEOUT");
    gateway.wait_for_calls_in_flight(0).await;
    assert_eq!(gateway.balance().await, "10");
    assert_eq!(gateway.usage("status=TIMEOUT").await.len(), 2);
}

#[tokio::test]
async fn a_waiting_call_cancelled_at_any_replica_does_not_run_and_keeps_its_approval() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"always_ask": ["*_post"], "approval_wait_seconds": 45}),
        )
        .await;
    let other = Setup::on(&gateway.setup.database).start().await;
    let cancel = async {
        let id = gateway.pending_approval().await;
        let notification = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
        let request = agent.at(&other).post().json(&notification);
        assert_eq!(request.send().await.unwrap().status(), 202);
        gateway.approve(&id).await;
    };
    let (outcome, ()) = tokio::join!(agent.post_item("1"), cancel);
    assert_eq!(outcome.error_code(), "CANCELLED");
    assert_eq!(upstream.count(), 0);
    // The cancellation does not affect a later request with the same id.
    agent.post_item("1").await.assert_success();
}

#[tokio::test]
async fn over_the_rate_limit_a_cancellation_is_applied_and_a_batch_gets_an_error_for_each_request()
{
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let config = json!({"always_ask": ["*_post"], "approval_wait_seconds": 45, "rate_limit": {"per_second": 0.01, "burst": 1}});
    gateway
        .admin("PATCH workspaces/acme/agents/bot", config)
        .await;
    let cancel = async {
        let id = gateway.pending_approval().await;
        let notification = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
        agent.post().json(&notification).send().await.unwrap();
        gateway.approve(&id).await;
    };
    let (outcome, ()) = tokio::join!(agent.post_item("1"), cancel);
    assert_eq!(outcome.error_code(), "CANCELLED");

    let params = json!({"name": "x", "arguments": {"long": "x".repeat(9_000)}});
    let batch = json!([
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "id": 2, "method": "ping"},
    ]);
    let (status, responses) = read(agent.post().json(&batch).send().await.unwrap()).await;
    assert_eq!(
        (status, column(responses.as_array().unwrap(), "id")),
        (200, json!([1, 2]))
    );
    assert!(responses[0]["result"].to_string().contains("RATE_LIMITED"));
    assert_eq!(upstream.count(), 0);
}
