//! The config changes while a call waits or a skill runs.

use futures_util::future::join_all;

use crate::support::*;

const BOT: &str = "workspaces/acme/agents/bot";
const API: &str = "workspaces/acme/connections/api";

async fn revoke_key(gateway: &Gateway) {
    let keys = gateway.items("keys").await;
    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", text(&keys[0]["id"])),
            Value::Null,
        )
        .await;
}

/// Makes `change` between a skill's two calls. Returns the second call's error code, or `"ran"`.
async fn second_call_after(change: impl AsyncFnOnce(&Gateway)) -> Value {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let code = "export default async (_, tools) => {
        await tools.call('connection_api_get', {id: 'held'});
        return tools.call('connection_api_post', {id: '1', body: {}}).then(() => 'ran', (error) => error.code);
    }";
    let api = with(source(&upstream.url), json!({"cost_cents": 1}));
    let skills = json!({"twice": {"description": "Calls twice", "source": code}});
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": { "api": api }, "skills": skills}),
        )
        .await;
    gateway.top_up(10).await;
    let config = json!({"tools": ["*"], "approval_wait_seconds": 0, "code_execution": {"enabled": true, "skills": ["twice"]}});
    let agent = gateway.agent("bot", config).await;
    let meanwhile = async {
        upstream.wait_for_requests(1).await;
        change(&gateway).await;
        upstream.release();
    };
    let (outcome, ()) = tokio::join!(
        agent.call("agnt_typescript_run_skill", json!({"skill": "twice"})),
        meanwhile
    );
    // A call that is held suspends the skill.
    let second_call = if outcome.is_success() {
        outcome.json()["result"].take()
    } else {
        outcome.error_code()
    };
    assert_eq!(upstream.count(), if second_call == "ran" { 2 } else { 1 });
    second_call
}

#[tokio::test]
async fn each_call_of_a_skill_uses_the_agents_current_config() {
    for (patch, second_call) in [
        (json!({"enabled": false}), "CANCELLED"),
        (json!({"always_ask": ["*_post"]}), "APPROVAL_REQUIRED"),
        (json!({"budget": {"cents_per_day": 1}}), "BUDGET_EXCEEDED"),
        (json!({"exclude_tools": ["*_post"]}), "NOT_FOUND"),
        (json!({"record_payloads": true}), "ran"),
    ] {
        let change = async |gateway: &Gateway| {
            gateway.admin(&format!("PATCH {BOT}"), patch).await;
        };
        assert_eq!(second_call_after(change).await, second_call);
    }
}

#[tokio::test]
async fn a_skill_makes_no_call_once_its_agent_or_its_key_is_gone() {
    let delete = async |gateway: &Gateway| {
        gateway.admin(&format!("DELETE {BOT}"), Value::Null).await;
    };
    assert_eq!(second_call_after(delete).await, "CANCELLED");
    assert_eq!(second_call_after(revoke_key).await, "CANCELLED");
}

/// Makes `change` while a call waits for approval, and then approves the call.
async fn approved_call_after(upstream: &Upstream, change: impl AsyncFnOnce(&Gateway)) -> Outcome {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    gateway
        .admin(
            &format!("PATCH {BOT}"),
            json!({"always_ask": ["*_post"], "approval_wait_seconds": 45}),
        )
        .await;
    let meanwhile = async {
        let id = gateway.pending_approval().await;
        change(&gateway).await;
        gateway.approve(&id).await;
    };
    let (outcome, ()) = tokio::join!(agent.post_item("1"), meanwhile);
    outcome
}

#[tokio::test]
async fn a_call_whose_key_is_revoked_while_it_awaits_approval_does_not_run() {
    let upstream = Upstream::ok().await;
    let outcome = approved_call_after(&upstream, revoke_key).await;
    assert!(outcome.error_contains("its key was revoked"));
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_call_that_awaited_approval_goes_to_its_sources_new_url() {
    let old = Upstream::ok().await;
    let new = Upstream::ok().await;
    let replace = async |gateway: &Gateway| {
        gateway.admin(&format!("PUT {API}"), source(&new.url)).await;
    };
    approved_call_after(&old, replace).await.assert_success();
    assert_eq!(old.count(), 0);
    assert_eq!(new.count(), 1);
}

#[tokio::test]
async fn a_call_that_waits_for_a_permit_does_not_run_once_its_agent_is_disabled() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"max_concurrency": 1})))
        .await;
    let second = async {
        upstream.wait_for_requests(1).await;
        agent.get_item("2").await
    };
    let meanwhile = async {
        gateway.wait_for_calls_in_flight(2).await;
        gateway
            .admin(&format!("PATCH {BOT}"), json!({"enabled": false}))
            .await;
        upstream.release();
    };
    let (first, second, ()) = tokio::join!(agent.get_item("held"), second, meanwhile);
    assert!(first.is_success());
    assert!(!second.is_success());
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn max_concurrency_is_enforced_across_edits() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"max_concurrency": 2})))
        .await;
    let third = async {
        upstream.wait_for_requests(2).await;
        gateway
            .admin(&format!("PATCH {API}"), json!({"timeout_seconds": 40}))
            .await;
        let outcome = agent.get_item("3").await;
        upstream.release();
        outcome
    };
    let (_, third) = tokio::join!(
        join_all([agent.get_item("held"), agent.get_item("held")]),
        third
    );
    assert_eq!(third.error_code(), "RATE_LIMITED");
    assert_eq!(upstream.count(), 2);
    agent.get_item("4").await.assert_success();
}
