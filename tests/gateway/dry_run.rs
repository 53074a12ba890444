//! What `toolgate apply` prints: the plan of a dry run, and keys only when it is asked to.

use crate::support::*;

fn config(secret: &str, paths: &[&str], agents: Value) -> Value {
    let operation = |name: &&str| (format!("/{name}"), json!({"get": {"operationId": name}}));
    let api = source_of("https://api.example", paths.iter().map(operation).collect());
    let api = with(api, json!({"auth": {"type": "bearer", "secret": secret}}));
    json!({"workspaces": {"acme": {"connections": {"api": api}, "agents": agents}}})
}

fn save(gateway: &Gateway, config: &Value) -> String {
    save_with_bom(
        gateway.setup.folder.path(),
        "config.json",
        &config.to_string(),
    )
}

#[tokio::test]
async fn a_plan_has_each_key_the_tools_of_each_agent_and_the_lifted_guards_but_no_secret() {
    let gateway = Gateway::start().await;
    let guarded = json!({"tools": ["connection_api_a"], "always_ask": ["connection_api_a"], "budget": {"cents_per_day": 5}});
    let old = save(
        &gateway,
        &config("old-secret", &["a", "b"], json!({ "bot": guarded })),
    );
    let plan = gateway.cli(&["apply", &old, "--dry-run"]).await.unwrap();
    let created = "create workspaces.acme.agents.bot\n  always_ask: [\"connection_api_a\"]\n  budget.cents_per_day: 5\n  tools: [\"connection_api_a\"]\n";
    assert!(
        plan.contains(created) && plan.contains("bot gains connection_api_a\n"),
        "{plan}"
    );
    assert!(
        !plan.contains("old-secret") && !plan.contains("lifts"),
        "{plan}"
    );
    gateway.cli(&["apply", &old]).await.unwrap();
    gateway.agent("unnamed", json!({"tools": ["*"]})).await;
    let unchanged = gateway
        .cli(&["apply", &old, "--dry-run", "--exit-code"])
        .await;
    assert_eq!(unchanged.unwrap(), "no changes\n");

    let freed = json!({"tools": ["connection_api_*"], "budget": {"cents_per_day": 4}});
    let new = save(
        &gateway,
        &config("new-secret", &["a", "c"], json!({ "bot": freed })),
    );
    let output = gateway
        .cli_output(&["apply", &new, "--dry-run", "--exit-code"], &[])
        .await;
    assert_eq!(output.status.code(), Some(3));
    let plan = String::from_utf8(output.stdout).unwrap();
    let lines = Vec::from_iter(plan.lines().filter(|line| !line.starts_with("  openapi: ")));
    assert_eq!(
        lines,
        [
            "update workspaces.acme.connections.api",
            r#"  auth.secret: "(secret)" -> "(secret)""#,
            "  added   connection_api_c",
            "  removed connection_api_b",
            "update workspaces.acme.agents.bot",
            r#"  always_ask: ["connection_api_a"] -> (not set)"#,
            "  budget.cents_per_day: 5 -> 4",
            r#"  tools: ["connection_api_a"] -> ["connection_api_*"]"#,
            "workspaces.acme.agents.bot gains connection_api_c",
            "workspaces.acme.agents.unnamed gains connection_api_c",
            "workspaces.acme.agents.unnamed loses connection_api_b",
            "lifts a guard: workspaces.acme.agents.bot.always_ask",
            "lifts a guard: workspaces.acme.agents.bot.tools",
            "dry run: nothing was changed",
        ]
    );
}

#[tokio::test]
async fn a_plan_follows_data_apis_and_built_in_tools() {
    let gateway = Gateway::start().await;
    let config = |enabled: &[&str], agent: Value| json!({"data_apis": {"shop": source("https://api.example")}, "workspaces": {"acme": {"data_apis": enabled, "agents": {"bot": agent}}}});
    gateway
        .admin("POST apply", config(&["shop"], json!({"tools": ["*_get"]})))
        .await;
    let agent = json!({"tools": ["*_get"], "memory_enabled": true, "exclude_tools": ["agnt_memory_re*", "agnt_memory_commit"]});
    let report = gateway
        .admin("POST apply?dry_run", config(&[], agent))
        .await;
    let expected = json!({"agent": "workspaces.acme.agents.bot", "gains": ["agnt_memory_forget", "agnt_memory_search"], "loses": ["data_shop_get"]});
    assert_eq!(report["agent_tools"], json!([expected]));
}

#[tokio::test]
async fn keys_and_secrets_reach_a_pipe_only_with_show_keys() {
    let gateway = Gateway::start().await;
    for (slug, flags) in [("quiet", &[][..]), ("shown", &["--show-keys"])] {
        let hook = json!({"url": "https://hooks.example/a", "events": ["approval.pending"]});
        let file = save(
            &gateway,
            &json!({"workspaces": {slug: {"agents": {"bot": {}}, "webhooks": {"hook": hook}}}}),
        );
        let output = gateway
            .cli_output(&[&["apply", &*file], flags].concat(), &[])
            .await;
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        for prefix in ["tga_", "whsec_"] {
            assert_eq!(printed.contains(prefix), slug == "shown", "{printed}");
        }
        assert_eq!(
            printed.contains("toolgate key add --workspace quiet --agent bot"),
            slug == "quiet"
        );
    }
}
