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

/// Makes `change` between a skill's two calls. Gives how the second ends.
async fn second_call_after(change: impl AsyncFnOnce(&Gateway)) -> Value {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
        upstream.reaches(1).await;
        change(&gateway).await;
        upstream.release();
    };
    let (outcome, ()) = tokio::join!(
        agent.call("agnt_typescript_run_skill", json!({"skill": "twice"})),
        meanwhile
    );
    let ending = outcome.json()["result"].take();
    assert_eq!(upstream.count(), if ending == "ran" { 2 } else { 1 });
    ending
}

#[tokio::test]
async fn each_call_of_a_skill_uses_the_agents_config_of_that_moment() {
    for (patch, ending) in [
        (json!({"enabled": false}), "CANCELLED"),
        (json!({"always_ask": ["*_post"]}), "APPROVAL_REQUIRED"),
        (json!({"budget": {"cents_per_day": 1}}), "BUDGET_EXCEEDED"),
        (json!({"exclude_tools": ["*_post"]}), "NOT_FOUND"),
        (json!({"record_payloads": true}), "ran"),
    ] {
        let change =
            async |gateway: &Gateway| drop(gateway.admin(&format!("PATCH {BOT}"), patch).await);
        assert_eq!(second_call_after(change).await, ending);
    }
}

#[tokio::test]
async fn a_skill_makes_no_call_once_its_agent_or_its_key_is_gone() {
    let delete =
        async |gateway: &Gateway| drop(gateway.admin(&format!("DELETE {BOT}"), Value::Null).await);
    assert_eq!(
        [
            second_call_after(delete).await,
            second_call_after(revoke_key).await
        ],
        ["CANCELLED"; 2]
    );
}

/// Makes `change` while a call is held, and then approves it.
async fn held_call_after(upstream: &Upstream, change: impl AsyncFnOnce(&Gateway)) -> Outcome {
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
    tokio::join!(agent.send("1"), meanwhile).0
}

#[tokio::test]
async fn a_held_call_whose_key_is_revoked_does_not_run() {
    let upstream = Upstream::ok().await;
    assert!(
        held_call_after(&upstream, revoke_key)
            .await
            .says("its key was revoked")
    );
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_held_call_goes_to_its_sources_new_url() {
    let (old, new) = (Upstream::ok().await, Upstream::ok().await);
    let replace = async |gateway: &Gateway| {
        drop(gateway.admin(&format!("PUT {API}"), source(&new.url)).await)
    };
    held_call_after(&old, replace).await.json();
    assert_eq!((old.count(), new.count()), (0, 1));
}

#[tokio::test]
async fn a_call_that_waits_for_a_slot_does_not_run_once_its_agent_is_disabled() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"max_concurrency": 1})))
        .await;
    let second = async {
        upstream.reaches(1).await;
        agent.get("2").await
    };
    let meanwhile = async {
        gateway.has_in_flight(2).await;
        gateway
            .admin(&format!("PATCH {BOT}"), json!({"enabled": false}))
            .await;
        upstream.release();
    };
    let (first, second, ()) = tokio::join!(agent.get("held"), second, meanwhile);
    assert_eq!(
        (first.is_success(), second.is_success(), upstream.count()),
        (true, false, 1)
    );
}

#[tokio::test]
async fn max_concurrency_holds_across_edits() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"max_concurrency": 2})))
        .await;
    let third = async {
        upstream.reaches(2).await;
        gateway
            .admin(&format!("PATCH {API}"), json!({"timeout_seconds": 40}))
            .await;
        let outcome = agent.get("3").await;
        upstream.release();
        outcome
    };
    let (_, third) = tokio::join!(join_all([agent.get("held"), agent.get("held")]), third);
    assert_eq!((third.code(), upstream.count()), (json!("RATE_LIMITED"), 2));
    agent.get("4").await.json();
}
