//! Keys that have a user, and the tokens that an application mints for its own users.

use futures_util::future::join_all;

use super::company::{mint, try_mint, wait_until_refused};
use crate::support::*;

async fn priced_gateway() -> (Gateway, Agent, Upstream) {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.priced(&upstream, 1000).await;
    (gateway, agent, upstream)
}

async fn add_key(gateway: &Gateway, settings: Value) -> Value {
    let key = with(json!({"scope": "agent", "agent": "bot"}), settings);
    gateway.admin("POST workspaces/acme/keys", key).await
}

async fn count_successful_calls(agent: &Agent) -> usize {
    let outcomes = join_all((0..10).map(|_| agent.get_item("1"))).await;
    for failure in outcomes.iter().filter(|outcome| !outcome.is_success()) {
        assert_eq!(failure.error_code(), "BUDGET_EXCEEDED");
    }
    count_successes(&outcomes)
}

#[tokio::test]
async fn a_token_only_narrows_whichever_way_a_tool_is_reached() {
    let (gateway, agent, upstream) = priced_gateway().await;
    let source = "export default (_, tools) => tools.call('connection_api_post', {id: '1', body: {}}).catch((error) => error.code)";
    gateway
        .admin(
            "PUT workspaces/acme/skills/post",
            json!({"description": "Posts", "source": source}),
        )
        .await;
    let tools = [
        "connection_api_get",
        "connection_other_*",
        "agnt_tools_*",
        "*skill*",
    ];
    let narrow = mint(&agent, json!({"user": "u", "tools": tools})).await;
    assert_eq!(
        narrow.all_tools().await,
        ["connection_api_get", "agnt_result_read"]
    );
    narrow.get_item("1").await.assert_success();
    let post = json!({"name": "connection_api_post", "arguments": {"id": "1", "body": {}}});
    assert_eq!(
        narrow.rpc("tools/call", post.clone()).await.1["error"]["code"],
        -32602
    );

    let patch =
        json!({"tool_search": true, "code_execution": {"enabled": true, "skills": ["post"]}});
    gateway
        .admin("PATCH workspaces/acme/agents/bot", patch)
        .await;
    let search = json!({"query": "items"});
    let found = narrow.call("agnt_tools_search", search).await;
    assert_eq!(
        column(found.json()["tools"].as_array().unwrap(), "name"),
        json!(["connection_api_get"])
    );
    assert_eq!(
        narrow.call("agnt_tools_call", post).await.error_code(),
        "UNKNOWN_TOOL"
    );
    let run = narrow
        .call("agnt_typescript_run_skill", json!({"skill": "post"}))
        .await;
    assert!(run.text().contains("NOT_FOUND"), "{run:?}");
    assert_eq!(upstream.request_lines(), ["GET /items/1"]);

    assert_eq!(try_mint(&narrow, json!({"user": "u"})).await.0, 403);
    let nothing = mint(&agent, json!({"tools": []})).await;
    assert_eq!(
        nothing.tools().await,
        ["agnt_tools_search", "agnt_tools_call"]
    );
}

#[tokio::test]
async fn budgets_of_tokens_and_users_are_hard_and_outlast_a_restart() {
    let (gateway, agent, upstream) = priced_gateway().await;
    let patch = json!({"user_budget": {"cents_per_day": 5}});
    gateway
        .admin("PATCH workspaces/acme/agents/bot", patch)
        .await;
    let small = mint(&agent, json!({"user": "first", "budget_cents": 2})).await;
    let same_user = mint(&agent, json!({"user": "first", "budget_cents": 100})).await;
    let other_user = mint(&agent, json!({"user": "second"})).await;
    let no_user = mint(&agent, json!({"budget_cents": 4})).await;
    for (caller, calls) in [
        (&small, 2),
        (&same_user, 3),
        (&other_user, 5),
        (&no_user, 4),
        (&agent, 10),
    ] {
        assert_eq!(count_successful_calls(caller).await, calls);
    }
    assert_eq!(upstream.count(), 24);

    let gateway = gateway.stop().start().await;
    for caller in [&small, &same_user, &other_user, &no_user] {
        assert_eq!(count_successful_calls(&caller.at(&gateway)).await, 0);
    }
    assert_eq!(gateway.balance().await, "976");
}

#[tokio::test]
async fn a_token_ends_with_its_time_and_with_its_key() {
    let (gateway, agent, _upstream) = priced_gateway().await;
    wait_until_refused(&mint(&agent, json!({"user": "u", "ttl_seconds": 1})).await).await;

    let key = add_key(&gateway, json!({})).await;
    let token = mint(&agent.with_key(&key["key"]), json!({"user": "u"})).await;
    let replica = Setup::on(&gateway.setup.database).start().await;
    assert_eq!(token.at(&replica).ping_status().await, 200);
    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        )
        .await;
    assert_eq!(token.ping_status().await, 401);
    wait_until_refused(&token.at(&replica)).await;

    for body in [
        json!({"user": ""}),
        json!({"user": null}),
        json!({"user": "a\u{0}b"}),
        json!({"usr": "u"}),
        json!({"ttl_seconds": 0}),
        json!({"ttl_seconds": 31 * 86_400}),
        json!({"budget_cents": -1}),
        json!({"tools": null}),
    ] {
        assert_eq!(try_mint(&agent, body.clone()).await.0, 400, "{body}");
    }
}

#[tokio::test]
async fn a_key_that_has_a_user_calls_and_mints_only_as_that_user() {
    let (gateway, agent, _upstream) = priced_gateway().await;
    let own = agent.with_key(&add_key(&gateway, json!({"user": "first"})).await["key"]);
    assert_eq!(try_mint(&own, json!({"user": "second"})).await.0, 403);
    let report = client().post(own.url.replace("/mcp", "/compute-usage"));
    assert_eq!(
        report.bearer_auth(&own.key).send().await.unwrap().status(),
        403
    );
    let minted = [
        mint(&own, json!({})).await,
        mint(&own, json!({"user": "first"})).await,
    ];
    for caller in minted.iter().chain([&own]) {
        caller.get_item("1").await.assert_success();
    }
    assert_eq!(
        column(&gateway.usage("").await, "user"),
        json!(["first", "first", "first"])
    );

    gateway
        .cli(&["user", "remove", "first", "--workspace", "acme"])
        .await
        .unwrap();
    for caller in minted.iter().chain([&own]) {
        assert_eq!(caller.ping_status().await, 401);
    }
    assert_eq!(agent.ping_status().await, 200);
}

#[tokio::test]
async fn keys_have_a_name_an_expiry_and_a_time_of_last_use() {
    let (gateway, agent, _upstream) = priced_gateway().await;
    let key = add_key(&gateway, json!({"name": "Nightly job"})).await;
    let listed = async |gateway: &Gateway| {
        let keys = gateway.items("keys").await;
        keys.into_iter()
            .find(|listed| listed["id"] == key["id"])
            .unwrap()
    };
    assert_eq!(listed(&gateway).await["last_used_at"], Value::Null);
    assert_eq!(agent.with_key(&key["key"]).ping_status().await, 200);
    let gateway = gateway.stop().start().await;
    assert_eq!(listed(&gateway).await["name"], "Nightly job");
    assert!(listed(&gateway).await["last_used_at"].is_string());

    let soon = || json!({"expires_at": chrono::Utc::now() + chrono::TimeDelta::seconds(5)});
    let expiring = add_key(&gateway, soon()).await;
    let expiring = agent.at(&gateway).with_key(&expiring["key"]);
    let token = mint(&expiring, json!({"user": "u"})).await;
    let admin_key = with(soon(), json!({"scope": "workspace"}));
    let admin_key = gateway.admin("POST workspaces/acme/keys", admin_key).await;
    wait_until_refused(&expiring).await;
    wait_until_refused(&token).await;
    eventually("the workspace's key expires", async || {
        let answer =
            gateway.request_as(text(&admin_key["key"]), "GET workspaces/acme", Value::Null);
        answer.await.0 == 401
    })
    .await;
    let past = json!({"scope": "workspace", "expires_at": "2020-01-01"});
    gateway
        .admin_error(400, "POST workspaces/acme/keys", past)
        .await;
}
