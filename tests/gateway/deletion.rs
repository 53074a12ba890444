//! A deleted resource stops being served at once, and can be restored for seven days.

use crate::support::*;

fn agent_config() -> Value {
    json!({"memory_enabled": true, "workspace_db": {"enabled": true}})
}

fn config_file(slug: &str) -> Value {
    json!({"workspaces": {"acme": {"agents": { slug: agent_config() }}}})
}

/// Starts a gateway whose agent has a memory, a table and a file.
async fn deploy() -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    let agent = Agent::from(&gateway.admin("POST apply", config_file("bot")).await["keys"][0]);
    agent
        .call(
            "agnt_memory_remember",
            json!({"content": "Kept", "key": "k"}),
        )
        .await
        .assert_success();
    agent
        .migrate("CREATE TABLE t AS SELECT 7 AS n")
        .await
        .assert_success();
    agent
        .call(
            "agnt_files_upload",
            json!({"name": "a.txt", "text": "kept"}),
        )
        .await
        .assert_success();
    (gateway, agent)
}

async fn assert_data_is_intact(agent: &Agent) {
    let outcome = agent.call("agnt_memory_recall", json!({"key": "k"})).await;
    assert_eq!(outcome.json()["items"][0]["content"], "Kept");
    assert_eq!(agent.sql_value("SELECT n FROM t").await, 7);
    let outcome = agent
        .call("agnt_files_read", json!({"name": "a.txt"}))
        .await;
    assert_eq!(outcome.json()["text"], "kept");
}

/// Makes the janitor process every workspace's database, and waits until it has.
async fn run_janitor(gateway: &Gateway) {
    let database = &gateway.setup.database;
    database
        .run("UPDATE workspace_databases SET tend_at = now()")
        .await;
    eventually("the janitor is done", async || {
        let due = database
            .count("workspace_databases WHERE tend_at IS NOT NULL")
            .await;
        due == 0
    })
    .await;
}

async fn is_erased(gateway: &Gateway) -> bool {
    let database = &gateway.setup.database;
    database.count("all_resources").await == 0
        && database.count("workspace_databases").await == 0
        && database.count("files").await == 0
}

#[tokio::test]
async fn a_deleted_workspace_comes_back_with_its_keys_database_files_and_memories() {
    let (gateway, agent) = deploy().await;
    let link = agent
        .call("agnt_files_get", json!({"name": "a.txt"}))
        .await
        .json()["url"]
        .take();
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await["key"]
        .take();
    let data = gateway
        .admin("DELETE workspaces/acme?dry_run", Value::Null)
        .await["data"]
        .take();
    assert_eq!(data["memories"], 1);
    assert_eq!(data["files"], 1);
    assert_eq!(data["file_bytes"], 4);
    assert!(data["database_bytes"].as_u64().unwrap() > 0);
    assert_eq!(agent.ping_status().await, 200);

    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    assert_eq!(agent.ping_status().await, 401);
    let (status, _) = gateway
        .request_as(text(&key), "GET workspaces/acme", Value::Null)
        .await;
    assert_eq!(status, 401);
    let output = gateway.client.get(text(&link)).send().await.unwrap();
    assert_eq!(output.status(), 404);
    gateway
        .setup
        .database
        .run("UPDATE all_resources SET deleted_at = deleted_at - interval '6 days 23 hours'")
        .await;
    let gateway = gateway.stop().start().await;
    run_janitor(&gateway).await;

    let output = gateway.cli(&["deleted", "list"]).await.unwrap();
    assert!(output.contains("acme"));
    assert_eq!(
        gateway.cli(&["deleted", "restore", "acme"]).await.unwrap(),
        "restored workspaces/acme\n"
    );
    assert_data_is_intact(&agent.at(&gateway)).await;
    let (status, _) = gateway
        .request_as(text(&key), "GET workspaces/acme", Value::Null)
        .await;
    assert_eq!(status, 200);
}

#[tokio::test]
async fn an_agent_that_is_renamed_in_a_file_can_be_restored_with_its_memories() {
    let (gateway, agent) = deploy().await;
    let changes = gateway
        .admin("POST apply?prune&dry_run", config_file("robot"))
        .await["changes"]
        .take();
    let deletion =
        json!({"action": "delete", "path": "workspaces.acme.agents.bot", "data": {"memories": 1}});
    assert!(changes.as_array().unwrap().contains(&deletion), "{changes}");
    gateway
        .admin("POST apply?prune", config_file("robot"))
        .await;
    assert_eq!(agent.ping_status().await, 401);
    run_janitor(&gateway).await;

    let namesake = gateway.agent("bot", agent_config()).await;
    let outcome = namesake.call("agnt_memory_recall", json!({})).await;
    assert_eq!(outcome.json()["items"], json!([]));
    gateway
        .admin_error(409, "POST workspaces/acme/agents/bot/restore", Value::Null)
        .await;
    gateway
        .admin("DELETE workspaces/acme/agents/bot", Value::Null)
        .await;
    assert_eq!(
        column(&gateway.items("deleted").await, "id"),
        json!([namesake.id, agent.id])
    );
    gateway
        .admin(
            &format!("POST workspaces/acme/agents/{}/restore", agent.id),
            Value::Null,
        )
        .await;
    assert_data_is_intact(&agent).await;
}

#[tokio::test]
async fn restoring_a_workspace_does_not_restore_an_agent_deleted_earlier() {
    let (gateway, agent) = deploy().await;
    for request in [
        "DELETE workspaces/acme/agents/bot",
        "DELETE workspaces/acme",
        "POST workspaces/acme/restore",
    ] {
        gateway.admin(request, Value::Null).await;
    }
    assert_eq!(agent.ping_status().await, 401);
    assert_eq!(gateway.items("deleted").await.len(), 1);
}

#[tokio::test]
async fn purge_erases_a_deleted_workspace_at_once() {
    let (gateway, _) = deploy().await;
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    gateway
        .admin_error(404, "POST workspaces/acme/restore", Value::Null)
        .await;
    eventually("all is erased", async || is_erased(&gateway).await).await;
}

#[tokio::test]
async fn a_deleted_workspace_is_erased_after_seven_days() {
    let (gateway, _) = deploy().await;
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    gateway
        .setup
        .database
        .run("UPDATE all_resources SET deleted_at = deleted_at - interval '7 days'")
        .await;
    eventually("all is erased", async || is_erased(&gateway).await).await;
    let latest = gateway.show("audit").await["items"][0].take();
    assert_eq!(latest["actor"], "toolgate");
    assert_eq!(latest["action"], "config.purge");
}

#[tokio::test]
async fn restoring_warns_of_a_data_api_that_was_deleted_meanwhile() {
    let gateway = Gateway::start().await;
    gateway
        .admin("PUT data-apis/weather", source("http://127.0.0.1:9"))
        .await;
    gateway
        .admin("PUT workspaces/acme", json!({"data_apis": ["weather"]}))
        .await;
    for path in ["workspaces/acme", "data-apis/weather"] {
        gateway.admin(&format!("DELETE {path}"), Value::Null).await;
    }
    let restored = gateway
        .admin("POST workspaces/acme/restore", Value::Null)
        .await;
    assert!(text(&restored["warnings"][0]).contains("`weather`"));
}

#[tokio::test]
async fn a_deleted_agents_guards_follow_a_tool_that_is_renamed() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"exclude_tools": ["*_post"]}),
        )
        .await;
    gateway
        .admin("DELETE workspaces/acme/agents/bot", Value::Null)
        .await;
    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"overrides": {"post": {"name": "send"}}}),
        )
        .await;
    let preview = gateway
        .admin("PUT workspaces/acme/agents/bot?dry_run", json!({}))
        .await;
    assert!(
        text(&preview["warnings"][0]).contains("a deleted one of that name"),
        "{preview}"
    );
    gateway
        .admin("POST workspaces/acme/agents/bot/restore", Value::Null)
        .await;
    assert_eq!(agent.tools().await, ["connection_api_get"]);
}
