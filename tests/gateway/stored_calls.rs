//! A call that is repeated: after its response was lost, under an idempotency key, or while it is still running.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest::RequestBuilder;

use crate::support::*;

/// An agent whose calls cost `cents`.
async fn shop(cents: u64) -> (Gateway, Upstream, Agent) {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&vendor.url), json!({ "cost_cents": cents })))
        .await;
    gateway.top_up(100).await;
    (gateway, vendor, agent)
}

/// The vendor holds the item `held` until it is released.
fn order(id: &str) -> Value {
    json!({"name": "connection_api_post", "arguments": {"id": id, "body": {"a": 1, "b": [2]}}})
}

fn keyed(agent: &Agent, key: &str, id: &str) -> RequestBuilder {
    agent
        .legacy("tools/call", order(id))
        .header("idempotency-key", key)
}

async fn outcome(request: RequestBuilder) -> Outcome {
    let (_, mut response) = read(request.send().await.unwrap()).await;
    assert!(response["result"].is_object(), "{response}");
    Outcome(response["result"].take())
}

fn is_replay(outcome: &Outcome) -> bool {
    outcome.0["_meta"]["toolgate/replay"] == true
}

async fn give_up(request: RequestBuilder, vendor: &Upstream) {
    let count = vendor.count() + 1;
    tokio::select! {
        _ = request.send() => panic!("the gateway responded before the vendor did"),
        () = vendor.wait_for_requests(count) => {}
    }
}

async fn wait_until_stored(gateway: &Gateway, rows: usize) {
    eventually("the loss is stored", async || {
        gateway.setup.database.count("stored_calls").await == rows
    })
    .await;
}

#[tokio::test]
async fn the_repeat_of_a_lost_write_waits_for_it_and_collects_it_once_for_free() {
    for (is_modern, cents) in [(false, 1), (true, 1), (true, 0)] {
        let (gateway, vendor, agent) = shop(cents).await;
        let request = if is_modern {
            agent.modern("tools/call", order("held"))
        } else {
            agent.legacy("tools/call", order("held"))
        };
        give_up(request, &vendor).await;
        wait_until_stored(&gateway, 1).await;
        let other = Setup::on(&gateway.setup.database).start().await;
        let reordered = json!({"name": "connection_api_post", "arguments": {"body": {"b": [2], "a": 1}, "id": "held"}});
        let release = async {
            other.wait_for_calls_in_flight(1).await;
            vendor.release();
        };
        let (repeat, ()) = tokio::join!(
            outcome(agent.at(&other).legacy("tools/call", reordered)),
            release
        );
        assert!(is_replay(&repeat), "{}", repeat.0);
        assert_eq!((repeat.json(), vendor.count()), (json!({"ok": true}), 1));

        for sent in [2, 3] {
            assert!(!is_replay(
                &outcome(agent.legacy("tools/call", order("held"))).await
            ));
            assert_eq!(vendor.count(), sent);
        }
        assert_eq!(gateway.balance().await, (100 - 3 * cents).to_string());
    }
}

#[tokio::test]
async fn only_the_same_caller_collects_it_and_a_read_is_not_kept() {
    let (gateway, vendor, agent) = shop(1).await;
    let read = json!({"name": "connection_api_get", "arguments": {"id": "held"}});
    give_up(agent.legacy("tools/call", read), &vendor).await;
    give_up(agent.legacy("tools/call", order("held")), &vendor).await;
    wait_until_stored(&gateway, 1).await;
    vendor.release();
    gateway.wait_for_calls_in_flight(0).await;
    let stored = gateway
        .setup
        .database
        .text("SELECT string_agg(encode(result, 'escape'), '') FROM stored_calls")
        .await;
    assert!(!stored.contains("content"), "{stored}");

    let key = gateway
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "bot"}),
        )
        .await;
    let others = [
        agent
            .with_key(&key["key"])
            .legacy("tools/call", order("held")),
        agent
            .legacy("tools/call", order("held"))
            .header("toolgate-session-id", "another"),
        agent.legacy("tools/call", order("another")),
    ];
    for request in others {
        assert!(!is_replay(&outcome(request).await));
    }
    assert!(!is_replay(&agent.get_item("held").await));
    let gateway = gateway.stop().start().await;
    assert!(is_replay(
        &outcome(agent.at(&gateway).legacy("tools/call", order("held"))).await
    ));
}

#[tokio::test]
async fn a_write_that_was_cancelled_after_it_was_sent_is_unknown_to_its_first_repeat() {
    let (gateway, vendor, _) = shop(0).await;
    // An API's POST is never cancelled, so a GET stands for a write that can be.
    let is_write = json!({"overrides": {"get": {"annotations": {"read_only": false}}}});
    gateway
        .admin("PATCH workspaces/acme/connections/api", is_write)
        .await;
    let agent = gateway.agent("other", json!({"tools": ["*"]})).await;
    let write = json!({"name": "connection_api_get", "arguments": {"id": "held"}});
    give_up(agent.modern("tools/call", write.clone()), &vendor).await;
    wait_until_stored(&gateway, 1).await;
    vendor.release();
    let repeat = async || outcome(agent.modern("tools/call", write.clone())).await;
    assert_eq!(
        (repeat().await.error_code(), vendor.count()),
        (json!("OUTCOME_UNKNOWN"), 1)
    );
    assert_eq!((repeat().await.is_success(), vendor.count()), (true, 2));
}

#[tokio::test]
async fn the_python_sdk_has_given_up_on_a_slow_write_only_if_it_has_moved_on() {
    for has_moved_on in [true, false] {
        let (gateway, vendor, agent) = shop(1).await;
        let hello = agent.legacy("initialize", json!({"clientInfo": {"name": "mcp"}}));
        let session = hello.send().await.unwrap().headers()["mcp-session-id"].clone();
        let send = |method, params| {
            agent
                .legacy(method, params)
                .header("mcp-session-id", &session)
        };
        let meanwhile = async {
            wait_until_stored(&gateway, 1).await;
            if has_moved_on {
                outcome(send("tools/list", json!({}))).await;
            }
            vendor.release();
        };
        tokio::join!(outcome(send("tools/call", order("held"))), meanwhile);
        let repeat = outcome(send("tools/call", order("held"))).await;
        assert_eq!(is_replay(&repeat), has_moved_on);
        assert_eq!(vendor.count(), if has_moved_on { 1 } else { 2 });
    }
}

#[tokio::test]
async fn a_legacy_cancellation_on_any_replica_keeps_the_result_of_its_own_session_only() {
    let (gateway, vendor, agent) = shop(1).await;
    let other = Setup::on(&gateway.setup.database).start().await;
    let call = |session| {
        outcome(
            agent
                .legacy("tools/call", order("held"))
                .header("mcp-session-id", session),
        )
    };
    let cancel = async {
        vendor.wait_for_requests(2).await;
        let notification = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
        agent
            .at(&other)
            .post()
            .json(&notification)
            .header("mcp-session-id", "first")
            .send()
            .await
            .unwrap();
        wait_until_stored(&gateway, 1).await;
        vendor.release();
    };
    tokio::join!(call("first"), call("second"), cancel);
    assert!(is_replay(&call("first").await));
    assert!(!is_replay(&call("first").await));
    assert_eq!(vendor.count(), 3);
}

#[tokio::test]
async fn a_call_with_a_key_acts_once_however_many_repeats_race_on_two_replicas() {
    let (gateway, vendor, agent) = shop(1).await;
    let other = Setup::on(&gateway.setup.database).start().await;
    let agents = [agent.clone(), agent.at(&other)];
    let outcomes = join_all(
        agents
            .iter()
            .cycle()
            .take(20)
            .map(|agent| outcome(keyed(agent, "k", "1"))),
    )
    .await;
    assert_eq!(count_successes(&outcomes), 20);
    assert_eq!(
        outcomes.iter().filter(|outcome| is_replay(outcome)).count(),
        19
    );

    let in_meta = with(order("1"), json!({"_meta": {"Idempotency-Key": "k"}}));
    assert!(is_replay(
        &outcome(agent.legacy("tools/call", in_meta)).await
    ));
    assert!(
        outcome(keyed(&agent, "k", "2"))
            .await
            .error_contains("other arguments")
    );
    for key in ["", &"k".repeat(256)] {
        assert_eq!(
            outcome(keyed(&agent, key, "1")).await.error_code(),
            "INVALID_ARGUMENTS"
        );
    }
    assert_eq!(vendor.count(), 1);
    eventually("it is paid once", async || gateway.balance().await == "99").await;

    gateway
        .setup
        .database
        .run("UPDATE stored_calls SET expires_at = now()")
        .await;
    assert!(!is_replay(&outcome(keyed(&agent, "k", "2")).await));
    assert!(is_replay(&outcome(keyed(&agent, "k", "2")).await));
}

#[tokio::test]
async fn a_key_whose_call_was_not_sent_stays_free_and_one_whose_call_failed_keeps_that_failure() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::start(|_| respond(500, &[], "broken")).await;
    let agent = gateway
        .connected(with(source(&vendor.url), json!({"cost_cents": 1})))
        .await;
    assert_eq!(
        outcome(keyed(&agent, "k", "1")).await.error_code(),
        "INSUFFICIENT_CREDITS"
    );
    gateway.top_up(1).await;
    let first = outcome(keyed(&agent, "k", "1")).await;
    let second = outcome(keyed(&agent, "k", "1")).await;
    assert!(is_replay(&second));
    assert_eq!(
        (
            first.error()["status"].clone(),
            second.error(),
            vendor.count()
        ),
        (json!(500), first.error(), 1)
    );
}

#[tokio::test]
async fn after_kill_9_a_key_has_its_result_or_is_unknown_for_good() {
    let (gateway, vendor, agent) = shop(1).await;
    outcome(keyed(&agent, "done", "1")).await.assert_success();
    give_up(keyed(&agent, "cut off", "held"), &vendor).await;
    let gateway = gateway.kill_9().start().await;
    vendor.release();
    let agent = agent.at(&gateway);
    assert!(is_replay(&outcome(keyed(&agent, "done", "1")).await));
    for _ in 0..2 {
        assert_eq!(
            outcome(keyed(&agent, "cut off", "held")).await.error_code(),
            "OUTCOME_UNKNOWN"
        );
    }
    assert_eq!(vendor.count(), 2);
}

#[tokio::test]
async fn a_call_with_a_key_is_refused_unsent_past_the_quota_and_without_postgresql() {
    let mut server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    let vendor = Upstream::ok().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    gateway
        .admin(
            "PATCH workspaces/acme",
            json!({"quotas": {"stored_calls_mb": 0}}),
        )
        .await;
    assert_eq!(
        outcome(keyed(&agent, "k", "1")).await.error_code(),
        "QUOTA_EXCEEDED"
    );
    server.stop();
    assert_eq!(
        outcome(keyed(&agent, "k", "1")).await.error_code(),
        "UNAVAILABLE"
    );
    assert_eq!(vendor.count(), 0);
    agent.post_item("1").await.assert_success();
    server.restart().await;
}

#[tokio::test]
async fn a_vendor_that_declares_a_header_for_a_key_gets_one_of_its_own() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let header = json!({"name": "X-Idempotency-Key", "in": "header", "schema": {"type": "string"}});
    let body = json!({"content": {"application/json": {}}});
    let paths = json!({"/items/{id}": {"post": {"operationId": "post", "parameters": [header], "requestBody": body}}});
    let agent = gateway.connected(source_of(&vendor.url, paths)).await;
    let sent = async |key| {
        outcome(keyed(&agent, key, "1")).await.assert_success();
        vendor.last().headers()["x-idempotency-key"].clone()
    };
    let first = sent("mine").await;
    assert_ne!(first, "mine");
    assert_ne!(sent("another").await, first);
    gateway.setup.database.run("DELETE FROM stored_calls").await;
    assert_eq!((sent("mine").await, vendor.count()), (first, 3));
}

#[tokio::test]
async fn a_slow_call_says_that_it_is_still_running_and_is_collected_by_a_repeat_or_by_its_id() {
    let (gateway, vendor, agent) = shop(1).await;
    let has_tool = async || agent.tools().await.contains(&"agnt_call_result".to_owned());
    assert!(!has_tool().await);
    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"timeout_seconds": 3_600}),
        )
        .await;
    assert!(has_tool().await);
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"call_wait_seconds": 1}),
        )
        .await;

    let write = async || outcome(agent.modern("tools/call", order("held"))).await;
    let running = write().await.error();
    assert_eq!(running["code"], "STILL_RUNNING");
    assert_eq!(write().await.error(), running);
    let id = json!({"call_id": agent.get_item("held").await.error()["call_id"]});
    assert_eq!(
        agent
            .call("agnt_call_result", id.clone())
            .await
            .error_code(),
        "STILL_RUNNING"
    );
    let stranger = gateway.agent("stranger", json!({"tools": ["*"]})).await;
    assert_eq!(
        stranger
            .call("agnt_call_result", id.clone())
            .await
            .error_code(),
        "NOT_FOUND"
    );

    // Longer than a call's lease, which its replica has to renew.
    tokio::time::sleep(Duration::from_secs(11)).await;
    assert_eq!(write().await.error(), running);
    vendor.release();
    gateway.wait_for_calls_in_flight(0).await;
    assert_eq!(write().await.json(), json!({"ok": true}));
    assert_eq!(
        agent.call("agnt_call_result", id.clone()).await.json(),
        json!({"ok": true})
    );
    assert_eq!(
        agent.call("agnt_call_result", id).await.error_code(),
        "NOT_FOUND"
    );
    assert_eq!(
        (vendor.count(), gateway.balance().await),
        (2, "98".to_owned())
    );
}

#[tokio::test]
async fn a_slow_call_that_cannot_be_stored_keeps_its_client_waiting() {
    let mut server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    let vendor = Upstream::ok().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"call_wait_seconds": 1}),
        )
        .await;
    server.stop();
    let release = async {
        tokio::time::sleep(Duration::from_secs(4)).await;
        vendor.release();
    };
    tokio::join!(agent.post_item("held"), release)
        .0
        .assert_success();
    server.restart().await;
    // The next call waits for the first one's row, which can take longer than a second.
    eventually("the agent is patient again", async || {
        let patient = json!({"call_wait_seconds": 50});
        let (status, _) = gateway
            .request("PATCH workspaces/acme/agents/bot", patient)
            .await;
        status == 200
    })
    .await;
    // Its result was delivered, so this is another order.
    assert!(!is_replay(&agent.post_item("held").await));
    assert_eq!(vendor.count(), 2);
}

#[tokio::test]
async fn a_write_that_a_shutdown_cuts_off_is_unknown() {
    let gateway = Setup::new()
        .await
        .flags(&["--drain-seconds", "1"])
        .start()
        .await;
    let vendor = Upstream::ok().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    let request = tokio::spawn(agent.legacy("tools/call", order("held")).send());
    vendor.wait_for_requests(1).await;
    let gateway = gateway.stop().start().await;
    assert!(request.await.unwrap().is_err());
    let repeat = outcome(agent.at(&gateway).legacy("tools/call", order("held"))).await;
    assert_eq!(
        (repeat.error_code(), vendor.count()),
        (json!("OUTCOME_UNKNOWN"), 1)
    );
}
