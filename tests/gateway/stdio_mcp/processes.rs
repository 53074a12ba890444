//! When a server's process starts and stops, and what its faults cost.

use futures_util::future::join_all;

use super::server::*;
use crate::support::*;

const KEY: &str = "sk-1234-not-for-models";

#[tokio::test]
async fn one_process_serves_all_callers_in_each_protocol() {
    for (mode, version) in [
        ("legacy", "2025-11-25"),
        ("fragile", "2025-11-25"),
        ("modern", "2026-07-28"),
    ] {
        let (gateway, agent) =
            deploy(json!({"env": {"MODE": mode}, "cost_cents": 2}), json!({})).await;
        gateway.top_up(1_000).await;
        assert_eq!(
            gateway.show(SERVER).await["health"]["protocol_version"],
            version
        );
        let other = gateway.agent("other", json!({"tools": ["*"]})).await;
        assert_eq!(
            run(&agent, "identify", json!({})).await,
            run(&other, "identify", json!({})).await
        );
        // Together they are more than a pipe holds.
        let texts = Vec::from_iter((0..20).map(|n| format!("{n}\n").repeat(20_000)));
        let echoes = join_all(
            texts
                .iter()
                .map(|text| run(&agent, "echo", json!({ "text": text }))),
        )
        .await;
        assert_eq!(json!(echoes), json!(texts));
        eventually("each call is paid once", async || {
            gateway.balance().await == "956"
        })
        .await;
    }
}

#[tokio::test]
async fn an_idle_process_stops_and_the_next_call_starts_another() {
    let name = uuid::Uuid::new_v4().to_string();
    let (_gateway, agent) = deploy(
        json!({"args": [SCRIPT, name], "idle_seconds": 1, "refresh_seconds": 1}),
        json!({}),
    )
    .await;
    let first = run(&agent, "identify", json!({})).await;
    eventually("it has stopped", async || !is_running(&name)).await;
    assert_ne!(run(&agent, "identify", json!({})).await, first);
}

#[tokio::test]
async fn no_child_outlives_an_edit_a_delete_or_toolgate() {
    for sandbox in [json!({}), json!(false)] {
        let (gateway, agent) = deploy(json!({ "sandbox": sandbox }), json!({})).await;
        let spawn = async |agent: &Agent| {
            let name = uuid::Uuid::new_v4().to_string();
            run(agent, "spawn", json!({ "name": name })).await;
            assert!(is_running(&name));
            name
        };
        let child = spawn(&agent).await;
        gateway
            .admin(
                &format!("PATCH {SERVER}"),
                json!({"env": {"NAME": "edited"}}),
            )
            .await;
        eventually("the edit ends it", async || !is_running(&child)).await;
        let child = spawn(&agent).await;
        let gateway = gateway.kill_9().start().await;
        eventually("toolgate's death ends it", async || !is_running(&child)).await;
        let child = spawn(&agent.at(&gateway)).await;
        let setup = gateway.stop();
        assert!(!is_running(&child));
        let gateway = setup.start().await;
        let child = spawn(&agent.at(&gateway)).await;
        gateway.admin("DELETE workspaces/acme", Value::Null).await;
        eventually("the delete ends it", async || !is_running(&child)).await;
    }
}

#[tokio::test]
async fn text_on_stdout_and_a_flood_on_stderr_cost_nothing_and_secrets_are_masked() {
    let env = json!({"KEY": {"secret": KEY}, "FOLDER": {"secret": "/srv/notes", "masked": false}, "DB_PASSWORD": {"secret": "horse"}});
    let (gateway, agent) = deploy(json!({ "env": env }), json!({})).await;
    assert_eq!(run(&agent, "noise", json!({})).await, "quiet again");
    eventually("health has the end of stderr", async || {
        gateway.show(SERVER).await["health"]["stderr"]
            .to_string()
            .contains("the key is")
    })
    .await;
    let shown = gateway.show(SERVER).await.to_string();
    assert!(!shown.contains(KEY) && shown.len() < 10_000, "{shown}");

    gateway
        .admin(
            &format!("PATCH {SERVER}"),
            json!({"env": {"NAME": "edited"}}),
        )
        .await;
    let environment = run(&agent, "environment", json!({})).await;
    assert_eq!(environment["FOLDER"], "/srv/notes");
    assert_eq!(environment["DB_PASSWORD"], "[masked]");
    assert!(environment["KEY"].is_string() && environment["KEY"] != KEY);
}

#[tokio::test]
async fn a_process_that_dies_in_a_call_fails_it_once_and_is_started_again() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let (_gateway, agent) = deploy(json!({"sandbox": {"write": [folder.path()]}}), json!({})).await;
    let outcome = agent.call("local_die", json!({ "log": log })).await;
    assert!(
        outcome.error_contains("exited with status 3") && outcome.error_contains("may have acted"),
        "{}",
        outcome.0
    );
    assert_eq!(run(&agent, "echo", json!({"text": "back"})).await, "back");
    assert_eq!(std::fs::read_to_string(log).unwrap(), "acted\n");

    let outcome = agent.call("local_hang_up", json!({})).await;
    assert!(
        outcome.error_contains("has closed its input or output"),
        "{}",
        outcome.0
    );
    let outcome = agent.call("local_endless", json!({})).await;
    assert!(
        outcome.error_contains("a line of more than 16 MB"),
        "{}",
        outcome.0
    );
    assert_eq!(run(&agent, "echo", json!({"text": "back"})).await, "back");
}

#[tokio::test]
async fn the_check_after_a_failed_call_starts_the_process_and_finds_it_healthy() {
    let settings = json!({"refresh_seconds": 1});
    let (gateway, agent) = deploy(settings, json!({})).await;
    agent.call("local_die", json!({"log": "/dev/null"})).await;
    let count_failed = "SELECT count(*)::text FROM source_health WHERE status = 'down'";
    eventually("the failure is stored", async || {
        gateway.setup.database.text(count_failed).await == "1"
    })
    .await;
    eventually("a check clears it", async || {
        gateway.show(SERVER).await["health"]["status"] == "ok"
    })
    .await;
}

#[tokio::test]
async fn a_process_that_cannot_start_says_why_and_is_not_started_in_a_loop() {
    let (gateway, agent) = deploy(json!({}), json!({})).await;
    let patch =
        async |settings| gateway.admin(&format!("PATCH {SERVER}"), settings).await["health"].take();
    let health = patch(json!({"env": {"MODE": "broken", "KEY": {"secret": KEY}}})).await;
    assert!(
        text(&health["error"]).contains("exited with status 1"),
        "{health}"
    );
    assert!(
        text(&health["stderr"]).starts_with("cannot sign in with")
            && !health.to_string().contains(KEY),
        "{health}"
    );
    eventually("it waits before the next start", async || {
        agent
            .call("local_identify", json!({}))
            .await
            .error_contains("can start again in")
    })
    .await;

    let health = patch(json!({"command": "no-such-program"})).await;
    assert!(
        text(&health["error"]).contains("no program `no-such-program`"),
        "{health}"
    );
}

#[tokio::test]
async fn a_call_that_times_out_leaves_the_process_to_the_others() {
    let (_gateway, agent) = deploy(json!({"timeout_seconds": 1}), json!({})).await;
    let process = run(&agent, "identify", json!({})).await;
    assert_eq!(
        agent
            .call("local_sleep", json!({"seconds": 9}))
            .await
            .error_code(),
        "TIMEOUT"
    );
    assert_eq!(run(&agent, "identify", json!({})).await, process);
}

#[tokio::test]
async fn each_user_gets_a_process_and_a_home_and_idle_ones_make_room() {
    let (gateway, agent) = deploy(
        json!({"env": {"NAME": {"per_user": true}}}),
        json!({"resources": ["local"]}),
    )
    .await;
    assert_eq!(
        agent.call("local_identify", json!({})).await.error_code(),
        "NOT_CONNECTED"
    );
    let mut processes = std::collections::HashSet::new();
    for number in 0..34 {
        let name = format!("user-{number}");
        let key = gateway
            .admin(
                "POST workspaces/acme/keys",
                json!({"scope": "agent", "agent": "bot", "user": name}),
            )
            .await;
        let user = agent.with_key(&key["key"]);
        gateway
            .admin(
                &format!("PUT {SERVER}/accounts/{name}"),
                json!({"secret": format!("key-of-{name}")}),
            )
            .await;
        assert!(processes.insert(run(&user, "identify", json!({})).await));
        assert!(run(&user, "environment", json!({})).await["NAME"].is_string());
        assert!(
            !user
                .call("local_read", json!({"path": "mine"}))
                .await
                .is_success()
        );
        run(&user, "write", json!({"path": "mine"})).await;
    }
    let key = json!({"scope": "agent", "agent": "bot", "user": "user-0"});
    let user = agent.with_key(&gateway.admin("POST workspaces/acme/keys", key).await["key"]);
    let child = uuid::Uuid::new_v4().to_string();
    run(&user, "spawn", json!({ "name": child })).await;
    gateway
        .admin(&format!("DELETE {SERVER}/accounts/user-0"), Value::Null)
        .await;
    eventually("its process ends with the account", async || {
        !is_running(&child)
    })
    .await;
}
