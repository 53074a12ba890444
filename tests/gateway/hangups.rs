//! Callers that hang up, or cancel their calls.

use tokio::io::AsyncWriteExt;

use crate::support::*;

fn held_call() -> Value {
    json!({"name": "connection_api_get", "arguments": {"id": "held"}})
}

/// Sends `request`, and hangs up once the upstream has it.
async fn hang_up(request: reqwest::RequestBuilder, upstream: &Upstream) {
    let count = upstream.count() + 1;
    tokio::select! {
        _ = request.send() => panic!("answered while held"),
        () = upstream.reaches(count) => {}
    }
}

#[tokio::test]
async fn a_hang_up_cancels_a_free_modern_call_and_not_a_legacy_one() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.connected(source(&upstream.url)).await;
    hang_up(agent.legacy("tools/call", held_call()), &upstream).await;
    hang_up(agent.modern("tools/call", held_call()), &upstream).await;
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
async fn a_priced_call_that_was_sent_costs_the_same_if_its_caller_hangs_up() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
    hang_up(agent.legacy("tools/call", held_call()), &upstream).await;
    for _ in 0..4 {
        hang_up(agent.modern("tools/call", held_call()), &upstream).await;
    }
    assert_eq!(agent.get("1").await.code(), "BUDGET_EXCEEDED");
    upstream.release();
    gateway.has_in_flight(0).await;
    assert_eq!(
        (
            gateway.balance().await,
            gateway.usage("status=success").await.len()
        ),
        ("95".into(), 5)
    );
}

#[tokio::test]
async fn a_skill_that_runs_out_of_time_still_pays_for_the_call_that_it_has_sent() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
    assert_eq!(
        agent
            .call("agnt_typescript_run_skill", json!({"skill": "hasty"}))
            .await
            .code(),
        "TIMEOUT"
    );
    upstream.release();
    gateway.has_in_flight(0).await;
    assert_eq!((upstream.count(), gateway.balance().await), (1, "9".into()));
}

#[tokio::test]
async fn a_priced_call_is_billed_when_its_workspace_has_no_room_for_the_result() {
    // With no length, the body is counted as it grows.
    let address = raw(async |mut stream| {
        read_head(&mut stream).await;
        drop(
            stream
                .write_all(&[b"HTTP/1.1 200 OK\r\n\r\n".to_vec(), vec![b'x'; 8 << 20]].concat())
                .await,
        );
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
    assert!(
        agent
            .get("1")
            .await
            .text()
            .starts_with("The call succeeded. Its result is withheld")
    );
    assert_eq!(gateway.balance().await, "9");
}

#[tokio::test]
async fn an_upstreams_timeout_is_free_whether_or_not_the_caller_stays() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"cost_cents": 1, "timeout_seconds": 2}),
        ))
        .await;
    gateway.top_up(10).await;
    hang_up(agent.modern("tools/call", held_call()), &upstream).await;
    assert_eq!(agent.get("held").await.code(), "TIMEOUT");
    gateway.has_in_flight(0).await;
    assert_eq!(
        (
            gateway.balance().await,
            gateway.usage("status=TIMEOUT").await.len()
        ),
        ("10".into(), 2)
    );
}

#[tokio::test]
async fn a_held_call_that_is_cancelled_at_any_replica_does_not_run_and_keeps_its_approval() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
        let notice = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
        assert_eq!(
            agent
                .at(&other)
                .post()
                .json(&notice)
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
        gateway.approve(&id).await;
    };
    assert_eq!(
        (
            tokio::join!(agent.send("1"), cancel).0.code(),
            upstream.count()
        ),
        (json!("CANCELLED"), 0)
    );
    // A later request may have the same id.
    agent.send("1").await.json();
}
