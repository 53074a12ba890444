//! What toolgate generates to describe itself: its OpenAPI document, the config's schema, and shell completions.

use std::process::Command;

use crate::support::*;

fn stdout_of(arguments: &[&str]) -> String {
    String::from_utf8(command().args(arguments).output().unwrap().stdout).unwrap()
}

#[tokio::test]
async fn the_admin_api_imports_as_a_connection_with_a_tool_for_each_route() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let own = json!({"openapi": {"url": format!("{}/openapi.json", gateway.url)}, "auth": {"type": "bearer", "secret": TOKEN}});
    let response = gateway
        .admin("PUT workspaces/acme/connections/own", own)
        .await;
    assert_eq!(response["warnings"], json!([]));
    let agent = gateway
        .agent("admin", json!({"tools": ["*"], "tool_search": true}))
        .await;
    assert_eq!(
        gateway.items("tools").await.len(),
        toolgate::harness::all_routes().len()
    );

    let site = json!({"ws": "acme", "name": "shop", "body": {"poll_interval": 7}});
    agent
        .call("connection_own_put_site", site)
        .await
        .assert_success();
    let listed = agent
        .call(
            "connection_own_get_sites",
            json!({"ws": "acme", "limit": 1}),
        )
        .await
        .json();
    assert_eq!(listed["items"][0]["poll_interval"], 7);
}

#[tokio::test]
async fn the_schema_accepts_every_example_and_rejects_a_misspelled_key() {
    let schema: Value = serde_json::from_str(&stdout_of(&["schema"])).unwrap();
    let gateway = Gateway::start().await;
    let (status, served) = read(gateway.get("/config.schema.json").await).await;
    assert_eq!(status, 200);
    assert_eq!(served, schema);
    let validator = jsonschema::validator_for(&schema).unwrap();
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap();
    for file in files
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
    {
        validator
            .validate(&toolgate::harness::read_yaml(&file))
            .unwrap();
    }
    assert!(!validator.is_valid(&json!({"workspaces": {"acme": {"agents": {"a": {"tool": []}}}}})));
}

#[test]
fn bash_completes_a_flag() {
    let complete = "COMP_WORDS=(toolgate serve --allow-e); COMP_CWORD=2; _toolgate toolgate --allow-e serve; echo $COMPREPLY";
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, stdout_of(&["completions", "bash"]) + complete).unwrap();
    let output = Command::new("bash").arg(script.path()).output().unwrap();
    assert_eq!(output.stdout, b"--allow-egress\n");
}
