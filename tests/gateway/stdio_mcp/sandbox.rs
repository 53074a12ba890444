//! What a confined server can reach, and who may define one.

use super::server::*;
use crate::support::*;

#[tokio::test]
async fn a_confined_server_cannot_reach_toolgate_or_the_machine() {
    let folder = tempfile::tempdir().unwrap();
    let [readable, writable, other] = ["read", "write", "other"].map(|name| {
        let path = folder.path().join(name);
        std::fs::write(&path, name).unwrap();
        path
    });
    let (gateway, agent) = deploy(
        json!({"sandbox": {"read": [readable], "write": [writable]}}),
        json!({}),
    )
    .await;
    let secret_key = gateway.setup.folder.path().join("secret-key");
    std::fs::write(&secret_key, "the key").unwrap();
    let pid = gateway.pid().as_raw();
    let denied = Upstream::start_on("127.0.0.2", |_| respond(200, &[], "")).await;
    let port: u16 = denied.url.rsplit(':').next().unwrap().parse().unwrap();
    let attempts = [
        ("read", json!({ "path": secret_key })),
        ("read", json!({"path": format!("/proc/{pid}/environ")})),
        ("read", json!({ "path": other })),
        ("write", json!({ "path": readable })),
        ("write", json!({"path": folder.path().join("beside")})),
        ("signal", json!({ "pid": pid })),
        ("connect", json!({"host": "127.0.0.2", "port": port})),
    ];
    for (tool, arguments) in &attempts {
        let outcome = agent
            .call(&format!("local_{tool}"), arguments.clone())
            .await;
        assert!(
            outcome.0.to_string().contains("[Errno"),
            "{tool} {arguments}: {}",
            outcome.0
        );
    }
    assert_eq!(
        run(&agent, "read", json!({ "path": readable })).await,
        "read"
    );
    run(&agent, "write", json!({ "path": writable })).await;
    run(&agent, "write", json!({"path": "/tmp/scratch"})).await;
    assert!(
        !agent
            .call("local_write", json!({"path": "/elsewhere"}))
            .await
            .is_success()
    );
    assert!(
        !run(&agent, "environment", json!({}))
            .await
            .to_string()
            .contains("TOOLGATE")
    );

    // So it is the sandbox that stops each of them.
    gateway
        .admin(&format!("PATCH {SERVER}"), json!({"sandbox": false}))
        .await;
    for (tool, arguments) in attempts {
        run(&agent, tool, arguments).await;
    }
}

#[tokio::test]
async fn it_reaches_what_the_address_policy_allows_unless_it_has_no_network() {
    let (gateway, agent) = deploy(json!({}), json!({})).await;
    let allowed = Upstream::ok().await;
    let port: u16 = allowed.url.rsplit(':').next().unwrap().parse().unwrap();
    let address = json!({"host": "127.0.0.1", "port": port});
    run(&agent, "connect", address.clone()).await;
    allowed.wait_for_requests(1).await;
    gateway
        .admin(
            &format!("PATCH {SERVER}"),
            json!({"sandbox": {"network": false}}),
        )
        .await;
    assert!(!agent.call("local_connect", address).await.is_success());
}

#[tokio::test]
async fn its_memory_is_capped_and_its_home_lasts() {
    let (_gateway, agent) = deploy(json!({"sandbox": {"memory_mb": 64}}), json!({})).await;
    run(&agent, "write", json!({"path": "kept"})).await;
    let outcome = agent.call("local_eat", json!({"megabytes": 100})).await;
    assert!(outcome.error_contains("sandbox.memory_mb"), "{}", outcome.0);
    assert_eq!(
        run(&agent, "read", json!({"path": "kept"})).await,
        "written"
    );
}

#[tokio::test]
async fn only_the_operator_defines_a_process_and_no_path_holds_the_data_folder() {
    let (gateway, _) = deploy(json!({"env": {"KEY": {"secret": "a-key"}}}), json!({})).await;
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let status =
        async |request: &str, body| gateway.request_as(text(&key["key"]), request, body).await.0;
    let patch = format!("PATCH {SERVER}");
    for change in [
        json!({"command": "sh"}),
        json!({"args": ["-c", "1"]}),
        json!({"env": {"PYTHONPATH": "/tmp"}}),
        json!({"env": {"KEY": {"secret": "another"}}}),
        json!({"sandbox": false}),
    ] {
        assert_eq!(status(&patch, change.clone()).await, 403, "{change}");
    }
    let new = server(json!({}));
    assert_eq!(
        status("PUT workspaces/acme/mcp-servers/new", new.clone()).await,
        403
    );
    assert_eq!(
        status(
            "POST apply",
            json!({"workspaces": {"acme": {"mcp_servers": { "new": new }}}})
        )
        .await,
        403
    );
    assert_eq!(status(&patch, json!({"timeout_seconds": 5})).await, 200);

    let data = gateway.setup.folder.path();
    for path in [data, data.parent().unwrap(), &data.join("servers")] {
        let (status, response) = gateway
            .request(&patch, json!({"sandbox": {"write": [path]}}))
            .await;
        assert!(
            status >= 400 && response.to_string().contains("data folder"),
            "{response}"
        );
    }
}

#[tokio::test]
async fn a_link_that_a_server_could_have_left_in_its_own_folder_is_not_followed() {
    use std::os::unix::fs::symlink;
    let [own, private] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::fs::write(private.path().join("file"), "private").unwrap();
    let python = own.path().join("bin/python");
    std::fs::create_dir(own.path().join("bin")).unwrap();
    symlink(PYTHON, &python).unwrap();
    let link = own.path().join("libexec");
    symlink(private.path(), &link).unwrap();
    let (gateway, agent) = deploy(
        json!({"command": python, "sandbox": {"write": [own.path()]}}),
        json!({}),
    )
    .await;
    let outcome = agent
        .call("local_read", json!({"path": link.join("file")}))
        .await;
    assert!(
        outcome.0.to_string().contains("No such file"),
        "{}",
        outcome.0
    );
    let (status, response) = gateway
        .request(
            &format!("PATCH {SERVER}"),
            json!({"sandbox": {"read": [link]}}),
        )
        .await;
    assert!(
        status >= 400 && response.to_string().contains("leads out"),
        "{response}"
    );
}
