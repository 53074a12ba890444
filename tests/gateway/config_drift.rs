//! Applying a config file after the config has been edited by hand.

use crate::support::*;

const BOT: &str = "workspaces/acme/agents/bot";

fn config_file(agent: Value) -> Value {
    json!({"workspaces": {"acme": {"connections": {"api": source("http://127.0.0.1:9")}, "agents": { "bot": agent }}}})
}

fn guarded_agent() -> Value {
    json!({"tools": ["*"], "always_ask": ["*_post"], "budget": {"cents_per_day": 5}})
}

async fn deploy() -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    let agent = Agent::from(
        &gateway
            .admin("POST apply", config_file(guarded_agent()))
            .await["keys"][0],
    );
    (gateway, agent)
}

async fn edit(gateway: &Gateway, patch: Value) {
    gateway.admin(&format!("PATCH {BOT}"), patch).await;
}

fn kept(key: &str, lifts_guard: bool) -> Value {
    json!({"path": format!("workspaces.acme.agents.bot.{key}"), "deleted": false, "lifts_guard": lifts_guard})
}

#[tokio::test]
async fn a_manual_edit_is_kept_and_reported() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"enabled": false})).await;
    let applied = gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(agent.ping_status().await, 403);
    assert_eq!(applied["changes"], json!([]));
    assert_eq!(applied["kept"], json!([kept("enabled", false)]));

    // The file's own changes still apply, even in the same mapping as a kept manual edit.
    edit(&gateway, json!({"budget": {"cents_per_month": 50}})).await;
    gateway
        .admin(
            "POST apply",
            config_file(with(
                guarded_agent(),
                json!({"budget": {"cents_per_day": 6}}),
            )),
        )
        .await;
    let stored = gateway.show(BOT).await;
    assert_eq!(stored["enabled"], json!(false));
    assert_eq!(
        stored["budget"],
        json!({"cents_per_day": 6, "cents_per_month": 50})
    );

    let warnings = gateway
        .admin("POST apply?reset", config_file(guarded_agent()))
        .await["warnings"]
        .to_string();
    assert_eq!(agent.ping_status().await, 200, "{warnings}");
    assert!(
        warnings.contains("bot.enabled: the file overwrites"),
        "{warnings}"
    );
}

#[tokio::test]
async fn an_accepted_proposal_is_kept_and_reported_as_lifting_a_guard() {
    let (gateway, _) = deploy().await;
    let patch = json!({"agent": "bot", "patch": {"always_ask": null}});
    let builder = gateway.builder().await;
    let proposal = builder.call("propose_agent_patch", patch).await.json();
    gateway
        .admin(
            &format!(
                "POST workspaces/acme/proposals/{}/accept",
                text(&proposal["proposal_id"])
            ),
            Value::Null,
        )
        .await;

    let path = save_with_bom(
        gateway.setup.folder.path(),
        "toolgate.json",
        &config_file(guarded_agent()).to_string(),
    );
    assert_eq!(
        gateway.cli(&["apply", &path]).await.unwrap(),
        "kept workspaces.acme.agents.bot.always_ask (changed outside the file; this lifts a guard)\nno changes\n"
    );
}

#[tokio::test]
async fn a_field_changed_by_hand_and_in_the_file_is_a_conflict_unless_forced() {
    let (gateway, agent) = deploy().await;
    edit(
        &gateway,
        json!({"enabled": false, "budget": {"cents_per_day": 1}}),
    )
    .await;
    let raised = config_file(with(
        guarded_agent(),
        json!({"budget": {"cents_per_day": 9}, "tool_search": true}),
    ));
    let path = save_with_bom(
        gateway.setup.folder.path(),
        "toolgate.json",
        &raised.to_string(),
    );
    let before = gateway.show(BOT).await;
    let error = gateway.admin_error(409, "POST apply", raised).await;
    assert!(error.contains("CONFLICT"), "{error}");
    assert!(
        error.contains("workspaces.acme.agents.bot.budget.cents_per_day"),
        "{error}"
    );
    assert_eq!(gateway.show(BOT).await, before);

    gateway.cli(&["apply", &path, "--force"]).await.unwrap();
    assert_eq!(gateway.show(BOT).await["budget"]["cents_per_day"], 9);
    assert_eq!(agent.ping_status().await, 403);
}

#[tokio::test]
async fn a_manual_edit_copied_into_the_file_is_managed_by_the_file_again() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"enabled": false})).await;
    let response = gateway
        .admin(
            "POST apply",
            config_file(with(guarded_agent(), json!({"enabled": false}))),
        )
        .await;
    assert_eq!(response["kept"], json!([]));
    gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(agent.ping_status().await, 200);
}

#[tokio::test]
async fn the_first_file_overwrites_manual_edits_but_enables_no_disabled_agent() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    edit(
        &gateway,
        json!({"enabled": false, "tool_search": true, "exclude_tools": ["*_get"]}),
    )
    .await;
    let warnings = gateway
        .admin("POST apply?dry_run", config_file(guarded_agent()))
        .await["warnings"]
        .to_string();
    assert!(
        warnings.contains("bot.exclude_tools: the file overwrites a tighter setting"),
        "{warnings}"
    );
    for _ in 0..2 {
        let applied = gateway
            .admin("POST apply", config_file(guarded_agent()))
            .await;
        assert_eq!(agent.ping_status().await, 403);
        assert_eq!(applied["kept"], json!([kept("enabled", false)]));
    }
    let stored = gateway.show(BOT).await;
    assert_eq!(stored["always_ask"], json!(["*_post"]), "{stored}");
    assert_ne!(stored["tool_search"], true, "{stored}");
}

#[tokio::test]
async fn a_manual_deletion_is_kept_and_pruning_an_edited_resource_is_a_conflict() {
    let (gateway, _) = deploy().await;
    edit(&gateway, json!({"tool_search": true})).await;
    let error = gateway
        .admin_error(409, "POST apply?prune", json!({"workspaces": {"acme": {}}}))
        .await;
    assert!(error.contains("agents.bot"));

    gateway.admin(&format!("DELETE {BOT}"), Value::Null).await;
    let applied = gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(applied["keys"], json!([]));
    assert_eq!(applied["kept"][0]["deleted"], json!(true));
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    let response = gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(response["kept"][0]["path"], "workspaces.acme");
}

#[tokio::test]
async fn a_secret_that_a_person_rotated_is_kept_and_goes_to_no_new_host() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let keyed = |url: &str| {
        let api = with(
            source(url),
            json!({"auth": {"type": "bearer", "secret": "leaked"}}),
        );
        json!({"workspaces": {"acme": {"connections": { "api": api }, "agents": {"bot": {"tools": ["*"]}}}}})
    };
    let agent = Agent::from(&gateway.admin("POST apply", keyed(&upstream.url)).await["keys"][0]);
    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"auth": {"secret": "rotated"}}),
        )
        .await;
    gateway
        .admin("POST apply", gateway.show("export").await)
        .await;
    gateway.admin("POST apply", keyed(&upstream.url)).await;
    agent.get_item("1").await.assert_success();
    assert_eq!(upstream.last().headers()["authorization"], "Bearer rotated");
    gateway
        .admin_error(409, "POST apply", keyed("http://127.0.0.1:9"))
        .await;
}

#[tokio::test]
async fn a_conflict_does_not_keep_the_gateway_from_starting() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"budget": {"cents_per_day": 1}})).await;
    let raised = config_file(with(
        guarded_agent(),
        json!({"budget": {"cents_per_day": 9}}),
    ));
    let path = save_with_bom(
        gateway.setup.folder.path(),
        "toolgate.json",
        &raised.to_string(),
    );
    let gateway = gateway.stop().flags(&["--config", &path]).start().await;
    assert!(gateway.output().contains("the config file was not applied"));
    assert_eq!(agent.at(&gateway).ping_status().await, 200);
    assert_eq!(gateway.show(BOT).await["budget"]["cents_per_day"], 1);
}

#[tokio::test]
async fn apply_does_not_recreate_a_deleted_workspace_after_it_expires() {
    let (gateway, _) = deploy().await;
    let database = &gateway.setup.database;
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    database
        .run("UPDATE all_resources SET deleted_at = deleted_at - interval '7 days'")
        .await;
    eventually("it is erased", async || {
        database.count("all_resources").await == 0
    })
    .await;
    let response = gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(response["changes"], json!([]));

    gateway
        .admin("POST apply?reset", config_file(guarded_agent()))
        .await;
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    let response = gateway
        .admin("POST apply", config_file(guarded_agent()))
        .await;
    assert_eq!(response["keys"][0]["agent"], "bot");
}
