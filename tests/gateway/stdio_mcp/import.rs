//! Importing the config file of a client.

use super::server::*;
use crate::support::*;

#[tokio::test]
async fn a_file_as_people_save_it_is_imported_and_a_bad_entry_costs_only_itself() {
    let gateway = Gateway::start().await;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.txt"), "my notes").unwrap();
    std::fs::write(
        folder.path().join(".env"),
        "# a comment\nexport FROM_FILE=\"a b\" # more\n",
    )
    .unwrap();
    let file = format!(
        r#"{{
  // Mine.
  "inputs": [{{"id": "name", "default": "nobody"}}],
  "servers": {{
    "Local": {{"command": "{PYTHON}", "args": ["{SCRIPT}", "${{workspaceFolder}}/notes.txt"], "envFile": ".env", "cwd": ".",
      "env": {{"KEY": "${{input:api-key}}", "NAME": "${{input:name}}", "PORT": 80, "REGION": "us-east-1", "LEVEL": "${{NOT_SET:-info}}", "EMPTY": ""}}}},
    "unset": {{"command": "{PYTHON}", "env": {{"A": "${{env:NOT_SET}}"}}}},
    "odd": 5,
    "absent": {{"command": "no-such-program"}},
    "off": {{"url": "http://127.0.0.1:1/mcp", "disabled": true}},
  }},
}}"#
    );
    let path = save_with_bom(folder.path(), "mcp.json", &file);
    let import = [
        "import",
        &path,
        "--workspace",
        "acme",
        "--input",
        "api-key=sk-1234-5678",
    ];
    let output = gateway.cli(&import).await.unwrap();
    for line in [
        "Local: added as local, with 22 tools",
        "unset: skipped: `env.A` needs a value for ${env:NOT_SET}",
        "odd: skipped: it has neither",
        "absent: added as absent, but it does not work yet",
        "off: skipped: it is disabled",
    ] {
        assert!(output.contains(line), "{output}");
    }
    let printed: Value = serde_json::from_str(&output[output.find("\n{").unwrap()..]).unwrap();
    let entry = &printed["servers"]["toolgate"];
    let key = text(&entry["headers"]["Authorization"]).trim_start_matches("Bearer ");
    let agent = Agent::from(&with(
        gateway.show("workspaces/acme/agents/assistant").await,
        json!({ "key": key }),
    ));
    assert_eq!(entry["url"], agent.url);

    let environment = run(&agent, "environment", json!({})).await;
    for (name, value) in [
        ("NAME", "nobody"),
        ("PORT", "80"),
        ("REGION", "us-east-1"),
        ("KEY", "[masked]"),
        ("LEVEL", "info"),
        ("EMPTY", ""),
        ("FROM_FILE", "a b"),
    ] {
        assert_eq!(environment[name], value);
    }
    assert!(!gateway.cli(&["export"]).await.unwrap().contains("sk-1234"));
    let notes = json!({"path": folder.path().join("notes.txt")});
    assert_eq!(
        run(&agent, "read", json!({"path": "notes.txt"})).await,
        "my notes"
    );
    assert!(!agent.call("local_write", notes.clone()).await.is_success());
    gateway
        .cli(&[&import[..], &["--allow-write"]].concat())
        .await
        .unwrap();
    gateway.cli(&import).await.unwrap();
    run(&agent, "write", notes).await;

    let for_another = [
        &import[..4],
        &["--input", "api-key=another", "--agent", "another"],
    ]
    .concat();
    assert!(
        gateway
            .cli(&for_another)
            .await
            .unwrap()
            .contains("Local: skipped: the workspace has another server")
    );
}

#[tokio::test]
async fn a_workspaces_admin_imports_urls_but_no_command_and_none_of_toolgates_variables() {
    let (gateway, _) = deploy(json!({}), json!({})).await;
    let upstream = Upstream::ok().await;
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let servers = json!({
        "web": {"url": upstream.url, "headers": {"Authorization": "Bearer ${TOKEN}"}},
        "shell": {"command": "sh"},
        "nosy": {"url": upstream.url, "headers": {"X": "${TOOLGATE_SECRET_KEY}"}},
        "local": {"url": upstream.url},
        "huge": {"command": "sh", "args": vec!["${TOKEN}"; 100_000]},
    });
    let body = json!({"text": json!({ "mcpServers": servers }).to_string(), "variables": {"TOKEN": "given"}});
    let (_, imported) = gateway
        .request_as(text(&key["key"]), "POST workspaces/acme/import", body)
        .await;
    assert_eq!(
        column(imported["servers"].as_array().unwrap(), "status"),
        json!(["down", "skipped", "skipped", "skipped", "skipped"])
    );
    assert_eq!(upstream.last().headers()["authorization"], "Bearer given");
    assert!(text(&imported["servers"][4]["error"]).contains("larger than 64 KB"));
    for text in ["{", "[]", &"[".repeat(100_000)] {
        let (status, _) = gateway
            .request("POST workspaces/acme/import", json!({ "text": text }))
            .await;
        assert_eq!(status, 400);
    }
}
