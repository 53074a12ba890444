//! `toolgate agent`, `source`, `tool`, `usage` and `credits`.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::stdio_mcp::server::{deploy, run};
use crate::support::*;

const CALL: [&str; 6] = [
    "tool",
    "call",
    "--agent",
    "bot",
    "connection_api_get",
    r#"{"id": "1"}"#,
];

async fn listed(gateway: &Gateway, arguments: &[&str], key: &str) -> Value {
    column(
        gateway.cli_json(arguments).await["items"]
            .as_array()
            .unwrap(),
        key,
    )
}

#[tokio::test]
async fn an_operator_lists_calls_tops_up_and_stops() {
    let gateway = Gateway::start().await;
    assert!(
        gateway
            .cli(&["agent", "list"])
            .await
            .unwrap_err()
            .contains("no workspace yet")
    );
    let upstream = Upstream::ok().await;
    let agent = gateway.priced(&upstream, 1).await;
    assert_eq!(
        listed(&gateway, &["source", "list"], "kind").await,
        json!(["connection"])
    );
    let tools = json!(["connection_api_get", "connection_api_post"]);
    assert_eq!(listed(&gateway, &["tool", "list"], "name").await, tools);
    assert_eq!(
        listed(&gateway, &["tool", "list", "--agent", "bot"], "name").await,
        json!(agent.all_tools().await)
    );

    assert_eq!(gateway.cli_json(&CALL).await["isError"], false);
    let unpaid = gateway.cli_output(&CALL, &[]).await;
    assert_eq!((unpaid.status.code(), upstream.count()), (Some(1), 1));
    for _ in 0..2 {
        let printed = gateway
            .cli(&["credits", "add", "2.5", "--idempotency-key", "a"])
            .await;
        assert_eq!(
            printed.unwrap(),
            "balance: 2.5 cents (3.5 credited, 1 spent)\n"
        );
    }
    assert_eq!(
        gateway.cli_json(&["credits", "show"]).await["balance_cents"],
        2.5
    );

    assert_eq!(
        listed(&gateway, &["usage", "list"], "status").await,
        json!(["error", "success"])
    );
    let table = gateway
        .cli(&["usage", "list", "--status", "error"])
        .await
        .unwrap();
    assert!(
        table.lines().count() == 2 && table.contains("INSUFFICIENT_CREDITS"),
        "{table}"
    );
    assert_eq!(
        gateway
            .cli(&["usage", "export"])
            .await
            .unwrap()
            .lines()
            .count(),
        3
    );
    assert_eq!(
        gateway
            .cli_json(&["usage", "export", "--status", "success"])
            .await["agent"],
        "bot"
    );
    assert_eq!(
        listed(&gateway, &["usage", "list", "--until", "2020-01-01"], "id").await,
        json!([])
    );

    gateway.cli(&["agent", "stop", "bot"]).await.unwrap();
    assert_eq!(
        listed(&gateway, &["agent", "list"], "enabled").await,
        json!([false])
    );
    assert_eq!(agent.ping_status().await, 403);
    gateway.cli(&["agent", "start", "bot"]).await.unwrap();
    agent.get_item("2").await.assert_success();
    assert!(
        gateway
            .cli(&["agent", "stop", "bto"])
            .await
            .unwrap_err()
            .contains("NOT_FOUND")
    );

    gateway.admin("PUT workspaces/other", json!({})).await;
    assert!(
        gateway
            .cli(&["agent", "list"])
            .await
            .unwrap_err()
            .contains("acme or other")
    );
    assert_eq!(
        listed(&gateway, &["agent", "list", "--workspace", "acme"], "slug").await,
        json!(["bot"])
    );
}

#[tokio::test]
async fn following_prints_each_new_call_once() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    agent.get_item("before").await.assert_success();
    let mut follow = tokio::process::Command::from(command());
    follow
        .args(["usage", "follow", "--json", "--server", &gateway.url])
        .kill_on_drop(true);
    let mut follow = follow
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notices = BufReader::new(follow.stderr.take().unwrap()).lines();
    assert!(
        notices
            .next_line()
            .await
            .unwrap()
            .unwrap()
            .starts_with("Waiting")
    );

    let mut lines = BufReader::new(follow.stdout.take().unwrap()).lines();
    for tool in [
        "connection_api_post",
        "connection_api_get",
        "connection_api_post",
    ] {
        agent.call(tool, json!({"id": "1"})).await.assert_success();
        let line = tokio::time::timeout(Duration::from_secs(20), lines.next_line()).await;
        let call: Value = serde_json::from_str(&line.unwrap().unwrap().unwrap()).unwrap();
        assert_eq!(call["metadata"]["tool_name"], tool);
    }
}

#[tokio::test]
async fn a_changed_tool_is_shown_and_accepted_by_its_id() {
    let (gateway, agent) = deploy(json!({}), json!({})).await;
    run(&agent, "add", json!({"name": "fresh"})).await;
    let changes = ["source", "changes", "local"];
    eventually("the change waits", async || {
        listed(&gateway, &changes, "tool").await == json!(["fresh"])
    })
    .await;
    let id = listed(&gateway, &changes, "id").await[0].take();
    assert!(
        gateway
            .cli(&changes)
            .await
            .unwrap()
            .starts_with(&format!("added \"fresh\" (id {})", text(&id)))
    );
    assert!(gateway.cli(&["source", "accept", "local"]).await.is_err());
    assert_eq!(
        gateway
            .cli_json(&["source", "accept", "local", text(&id)])
            .await["pending_changes"],
        0
    );
    assert!(agent.tools().await.contains(&"local_fresh".to_owned()));
}
