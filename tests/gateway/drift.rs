//! `apply`, when people have changed the config since the last file.

use crate::support::*;

const BOT: &str = "workspaces/acme/agents/bot";

fn file(agent: Value) -> Value {
    json!({"workspaces": {"acme": {"connections": {"api": source("http://127.0.0.1:9")}, "agents": { "bot": agent }}}})
}

fn careful() -> Value {
    json!({"tools": ["*"], "always_ask": ["*_post"], "budget": {"cents_per_day": 5}})
}

async fn deploy() -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    let agent = Agent::from(&gateway.admin("POST apply", file(careful())).await["keys"][0]);
    (gateway, agent)
}

async fn edit(gateway: &Gateway, patch: Value) {
    gateway.admin(&format!("PATCH {BOT}"), patch).await;
}

fn kept(key: &str, lifts_guard: bool) -> Value {
    json!({"path": format!("workspaces.acme.agents.bot.{key}"), "deleted": false, "lifts_guard": lifts_guard})
}

#[tokio::test]
async fn what_only_a_person_changed_is_kept_and_named() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"enabled": false})).await;
    let report = gateway.admin("POST apply", file(careful())).await;
    assert_eq!(agent.status().await, 403);
    assert_eq!(
        (&report["changes"], &report["kept"]),
        (&json!([]), &json!([kept("enabled", false)]))
    );

    // The file's own changes go on arriving, also beside the kept one in the same mapping.
    edit(&gateway, json!({"budget": {"cents_per_month": 50}})).await;
    gateway
        .admin(
            "POST apply",
            file(with(careful(), json!({"budget": {"cents_per_day": 6}}))),
        )
        .await;
    let stored = gateway.show(BOT).await;
    assert_eq!(
        json!([stored["enabled"], stored["budget"]]),
        json!([false, {"cents_per_day": 6, "cents_per_month": 50}])
    );

    let warnings = gateway.admin("POST apply?reset", file(careful())).await["warnings"].to_string();
    assert!(
        agent.status().await == 200 && warnings.contains("bot.enabled: the file overwrites"),
        "{warnings}"
    );
}

#[tokio::test]
async fn an_accepted_proposal_is_kept_and_named_as_lifting_a_guard() {
    let (gateway, _) = deploy().await;
    let patch = json!({"agent": "bot", "patch": {"always_ask": null}});
    let proposal = gateway
        .builder()
        .await
        .call("propose_agent_patch", patch)
        .await
        .json();
    gateway
        .admin(
            &format!(
                "POST workspaces/acme/proposals/{}/accept",
                text(&proposal["proposal_id"])
            ),
            Value::Null,
        )
        .await;

    let path = save(
        gateway.setup.folder.path(),
        "toolgate.json",
        &file(careful()).to_string(),
    );
    assert_eq!(
        gateway.cli(&["apply", &path]).await.unwrap(),
        "kept workspaces.acme.agents.bot.always_ask (changed outside the file; this lifts a guard)\nno changes\n"
    );
}

#[tokio::test]
async fn what_both_changed_is_a_conflict_unless_forced() {
    let (gateway, agent) = deploy().await;
    edit(
        &gateway,
        json!({"enabled": false, "budget": {"cents_per_day": 1}}),
    )
    .await;
    let raised = file(with(
        careful(),
        json!({"budget": {"cents_per_day": 9}, "tool_search": true}),
    ));
    let path = save(
        gateway.setup.folder.path(),
        "toolgate.json",
        &raised.to_string(),
    );
    let before = gateway.show(BOT).await;
    let refusal = gateway.refusal(409, "POST apply", raised).await;
    assert!(
        refusal.contains("CONFLICT")
            && refusal.contains("workspaces.acme.agents.bot.budget.cents_per_day"),
        "{refusal}"
    );
    assert_eq!(gateway.show(BOT).await, before);

    gateway.cli(&["apply", &path, "--force"]).await.unwrap();
    assert_eq!(
        (
            gateway.show(BOT).await["budget"]["cents_per_day"].take(),
            agent.status().await
        ),
        (json!(9), 403)
    );
}

#[tokio::test]
async fn a_change_that_the_file_has_taken_over_is_the_files_again() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"enabled": false})).await;
    assert_eq!(
        gateway
            .admin(
                "POST apply",
                file(with(careful(), json!({"enabled": false})))
            )
            .await["kept"],
        json!([])
    );
    gateway.admin("POST apply", file(careful())).await;
    assert_eq!(agent.status().await, 200);
}

#[tokio::test]
async fn with_no_earlier_file_it_wins_but_what_is_disabled_stays_so() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    edit(
        &gateway,
        json!({"enabled": false, "tool_search": true, "exclude_tools": ["*_get"]}),
    )
    .await;
    let warnings =
        gateway.admin("POST apply?dry_run", file(careful())).await["warnings"].to_string();
    assert!(
        warnings.contains("bot.exclude_tools: the file overwrites a tighter setting"),
        "{warnings}"
    );
    for _ in 0..2 {
        let report = gateway.admin("POST apply", file(careful())).await;
        assert_eq!(
            (agent.status().await, &report["kept"]),
            (403, &json!([kept("enabled", false)]))
        );
    }
    let stored = gateway.show(BOT).await;
    assert!(
        stored["always_ask"] == json!(["*_post"]) && stored["tool_search"] != true,
        "{stored}"
    );
}

#[tokio::test]
async fn a_persons_deletion_is_kept_and_their_edit_is_not_pruned_unasked() {
    let (gateway, _) = deploy().await;
    edit(&gateway, json!({"tool_search": true})).await;
    assert!(
        gateway
            .refusal(409, "POST apply?prune", json!({"workspaces": {"acme": {}}}))
            .await
            .contains("agents.bot")
    );

    gateway.admin(&format!("DELETE {BOT}"), Value::Null).await;
    let report = gateway.admin("POST apply", file(careful())).await;
    assert_eq!(
        (&report["keys"], &report["kept"][0]["deleted"]),
        (&json!([]), &json!(true))
    );
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    assert_eq!(
        gateway.admin("POST apply", file(careful())).await["kept"][0]["path"],
        "workspaces.acme"
    );
}

#[tokio::test]
async fn a_secret_that_a_person_rotated_is_kept_and_goes_to_no_new_host() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
    agent.get("1").await.json();
    assert_eq!(upstream.last().headers()["authorization"], "Bearer rotated");
    gateway
        .refusal(409, "POST apply", keyed("http://127.0.0.1:9"))
        .await;
}

#[tokio::test]
async fn a_conflict_does_not_keep_the_gateway_from_starting() {
    let (gateway, agent) = deploy().await;
    edit(&gateway, json!({"budget": {"cents_per_day": 1}})).await;
    let raised = file(with(careful(), json!({"budget": {"cents_per_day": 9}})));
    let path = save(
        gateway.setup.folder.path(),
        "toolgate.json",
        &raised.to_string(),
    );
    let gateway = gateway.stop().flags(&["--config", &path]).start().await;
    assert!(
        gateway.output().contains("the config file was not applied")
            && agent.at(&gateway).status().await == 200
    );
    assert_eq!(gateway.show(BOT).await["budget"]["cents_per_day"], 1);
}

#[tokio::test]
async fn a_deleted_workspace_stays_so_after_its_seven_days() {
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
    assert_eq!(
        gateway.admin("POST apply", file(careful())).await["changes"],
        json!([])
    );

    gateway.admin("POST apply?reset", file(careful())).await;
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    assert_eq!(
        gateway.admin("POST apply", file(careful())).await["keys"][0]["agent"],
        "bot"
    );
}
