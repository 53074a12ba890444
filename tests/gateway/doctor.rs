//! `toolgate doctor`.

use crate::stdio_mcp::server::server;
use crate::support::*;

/// The exit code, and each check's status by its name.
async fn doctor(gateway: &Gateway, variables: &[(&str, &str)]) -> (Option<i32>, Value) {
    let output = gateway.cli_output(&["doctor", "--json"], variables).await;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["items"].as_array().unwrap();
    assert!(
        checks
            .iter()
            .all(|check| check["advice"].is_string() == (check["status"] != "ok")),
        "{report}"
    );
    let statuses = checks
        .iter()
        .map(|check| (text(&check["name"]), check["status"].clone()));
    (output.status.code(), statuses.collect())
}

#[tokio::test]
async fn a_sound_installation_passes_and_no_api_is_sent_a_request() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let workspace = json!({"connections": {"api": source(&upstream.url)}, "mcp_servers": {"local": server(json!({}))}});
    gateway.admin("PUT workspaces/acme", workspace).await;
    let names = [
        "database",
        "file store",
        "sandbox",
        "workspace databases",
        "public URL",
        "workspaces.acme.connections.api",
        "workspaces.acme.mcp_servers.local",
    ];
    assert_eq!(
        doctor(&gateway, &[]).await,
        (Some(0), Value::from_iter(names.map(|name| (name, "ok"))))
    );
    assert_eq!(upstream.count(), 0);

    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let expected = json!({"installation": "warning", names[5]: "ok", names[6]: "ok"});
    assert_eq!(
        doctor(&gateway, &[("TOOLGATE_ADMIN_TOKEN", text(&key["key"]))]).await,
        (Some(0), expected)
    );
}

#[tokio::test]
async fn each_part_that_is_broken_fails() {
    let mut database = Server::start().await;
    let refusing = Upstream::start(|_| respond(401, &[], "")).await;
    let closed = reserve_closed_port();
    let closed = format!("http://{}", closed.local_addr().unwrap());
    let gateway = Setup::on(&database.database)
        .flags(&["--public-url", &refusing.url])
        .start()
        .await;
    let agent = gateway
        .connected(with(
            source(&refusing.url),
            json!({"auth": {"type": "bearer", "secret": "wrong"}}),
        ))
        .await;
    agent.at(&gateway).get_item("1").await.error();
    let more = json!({
        "login": {"issuer": closed, "client_id": "a"},
        "connections": {"gone": source(&closed), "keyless": with(source(&refusing.url), json!({"auth": {"type": "bearer"}}))},
        "mcp_servers": {"far": {"url": closed}},
    });
    gateway.admin("PATCH workspaces/acme", more).await;
    assert_eq!(gateway.usage("").await.len(), 1);
    let files = gateway.setup.folder.path().join("files");
    std::fs::write(files.join("checks"), "no folder").unwrap();

    let (code, mut statuses) = doctor(&gateway, &[]).await;
    assert_eq!(code, Some(1));
    statuses
        .as_object_mut()
        .unwrap()
        .retain(|_, status| status != "failed");
    assert_eq!(
        statuses,
        json!({"database": "ok", "sandbox": "ok", "workspace databases": "ok"})
    );

    database.stop();
    assert_eq!(doctor(&gateway, &[]).await.1["database"], "failed");
    assert_eq!(
        doctor(&gateway, &[("TOOLGATE_SERVER", &closed)]).await,
        (Some(1), json!({"server": "failed"}))
    );
}

#[tokio::test]
async fn an_api_that_answers_every_call_with_404_is_a_warning() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::start(|_| respond(404, &[], "")).await;
    gateway
        .connected(source(&upstream.url))
        .await
        .get_item("1")
        .await
        .error();
    assert_eq!(gateway.usage("").await.len(), 1);
    assert_eq!(
        doctor(&gateway, &[]).await.1["workspaces.acme.connections.api"],
        "warning"
    );
}
