//! What the gateway says of itself: its OpenAPI document, the config's schema, and shell completions.

use std::process::Command;

use crate::support::*;

fn printed(arguments: &[&str]) -> String {
    String::from_utf8(command().args(arguments).output().unwrap().stdout).unwrap()
}

#[tokio::test]
async fn the_admin_api_imports_as_a_connection_with_a_tool_for_each_route() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let own = json!({"openapi": {"url": format!("{}/openapi.json", gateway.url)}, "auth": {"type": "bearer", "secret": TOKEN}});
    assert_eq!(
        gateway
            .admin("PUT workspaces/acme/connections/own", own)
            .await["warnings"],
        json!([])
    );
    let agent = gateway
        .agent("admin", json!({"tools": ["*"], "tool_search": true}))
        .await;
    assert_eq!(
        gateway.items("tools").await.len(),
        toolgate::harness::all_routes().len()
    );

    let site = json!({"ws": "acme", "name": "shop", "body": {"poll_interval": 7}});
    agent.call("connection_own_put_site", site).await.json();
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
async fn the_schema_takes_every_example_and_finds_a_misspelled_key() {
    let schema: Value = serde_json::from_str(&printed(&["schema"])).unwrap();
    assert_eq!(
        read(Gateway::start().await.get("/config.schema.json").await).await,
        (200, schema.clone())
    );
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
    let ask = "COMP_WORDS=(toolgate serve --allow-e); COMP_CWORD=2; _toolgate toolgate --allow-e serve; echo $COMPREPLY";
    let output = Command::new("bash")
        .arg("-c")
        .arg(printed(&["completions", "bash"]) + ask)
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"--allow-egress\n");
}
