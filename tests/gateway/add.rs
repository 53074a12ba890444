//! `toolgate add`. The browser tests add a real Gitea.

use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::timeout;

use crate::stdio_mcp::server::{PYTHON, SCRIPT};
use crate::support::*;

/// An API that publishes its spec where frameworks do, and takes the key `right` in `X-Key`.
async fn api() -> Upstream {
    Upstream::start(|request| {
        let spec = json!({
            "openapi": "3.1.0",
            "info": {"title": "The Shop API"},
            "components": {"securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}},
            "paths": {"/orders": {"get": {"operationId": "list"}, "post": {"operationId": "order"}}, "/me": {"get": {"operationId": "me"}}},
        });
        match request.uri().path() {
            "/" => respond(200, &[], "<html>"),
            "/openapi.json" => respond(200, &[], spec.to_string()),
            _ if request.headers().get("x-key").is_some_and(|key| key == "right") => respond(200, &[], "{}"),
            _ => respond(401, &[], "no"),
        }
    })
    .await
}

async fn add(gateway: &Gateway, arguments: &[&str], secret: &str) -> Result<Value, String> {
    let arguments = [&["add", "--json"], arguments].concat();
    let output = gateway.cli_output(&arguments, &[("SECRET", secret)]).await;
    match output.status.success() {
        true => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[tokio::test]
async fn an_apis_address_and_its_key_give_a_working_agent_and_a_wrong_key_leaves_nothing() {
    let gateway = Gateway::start().await;
    let api = api().await;
    let error = add(&gateway, &[&api.url], "").await.unwrap_err();
    assert!(error.contains("--secret-env"), "{error}");
    let arguments = [&*api.url, "--secret-env", "SECRET"];
    let error = add(&gateway, &arguments, "wrong").await.unwrap_err();
    assert!(
        error.contains("shop was not added: the API refuses the secret"),
        "{error}"
    );
    assert_eq!(gateway.show("workspaces").await["items"], json!([]));

    let added = add(&gateway, &arguments, "right").await.unwrap();
    assert_eq!(
        (text(&added["source"]), text(&added["tried_with"])),
        ("shop", "connection_shop_me")
    );
    let is_harmless = |line: &String| ["GET /", "GET /openapi.json", "GET /me"].contains(&&**line);
    assert!(
        api.request_lines().iter().all(is_harmless),
        "{:?}",
        api.request_lines()
    );
    let agent = Agent::from(&added);
    agent
        .call("connection_shop_order", json!({}))
        .await
        .assert_success();
    assert!(
        add(&gateway, &arguments, "right")
            .await
            .unwrap_err()
            .contains("--name")
    );

    let before = gateway.show("export").await;
    let second = [&arguments[..], &["--name", "second"]].concat();
    add(&gateway, &second, "wrong").await.unwrap_err();
    assert_eq!(gateway.show("export").await, before);
    assert_eq!(
        add(&gateway, &second, "right").await.unwrap()["key"],
        Value::Null
    );
    assert_eq!(agent.tools().await.len(), 6);
}

#[tokio::test]
async fn a_command_gets_its_secret_variable_and_one_that_fails_is_not_kept() {
    let gateway = Gateway::start().await;
    let error = add(
        &gateway,
        &["--", PYTHON, "-c", "raise SystemExit('it broke')"],
        "",
    )
    .await
    .unwrap_err();
    assert!(
        error.contains("was not added") && error.contains("it broke"),
        "{error}"
    );

    let output = gateway
        .cli_output(
            &["add", "--env", "SECRET", "--", PYTHON, SCRIPT],
            &[("SECRET", "hush-hush")],
        )
        .await;
    let printed = String::from_utf8(output.stdout).unwrap();
    let value_of = |key: &str| {
        printed
            .lines()
            .find_map(|line| line.trim().strip_prefix(key))
            .unwrap()
    };
    let agent =
        Agent::from(&json!({"id": "", "mcp_url": value_of("url: "), "key": value_of("key: ")}));
    assert!(agent.tools().await.contains(&"stdio_add".to_owned()));
    assert!(
        printed.contains("claude mcp add") && !printed.contains("hush-hush"),
        "{printed}"
    );
    assert_eq!(
        gateway.show("workspaces/default/mcp-servers/stdio").await["env"],
        json!({"SECRET": {}})
    );
}

#[tokio::test]
async fn an_mcp_server_is_known_by_its_refusal_and_a_page_is_posted_nothing() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let inner = gateway.connected(source(&upstream.url)).await;
    let arguments = [&*inner.url, "--name", "inner", "--workspace", "outer"];
    assert!(
        add(&gateway, &arguments, "")
            .await
            .unwrap_err()
            .contains("--secret-env")
    );
    let with_secret = [&arguments[..], &["--secret-env", "SECRET"]].concat();
    let added = add(&gateway, &with_secret, &format!("Bearer {}", inner.key))
        .await
        .unwrap();
    assert_eq!(upstream.count(), 0);
    Agent::from(&added)
        .call("inner_connection_api_get", json!({"id": "1"}))
        .await
        .assert_success();

    let error = add(&gateway, &[&upstream.url, "--workspace", "outer"], "")
        .await
        .unwrap_err();
    assert!(
        error.contains("neither an OpenAPI spec nor an MCP server"),
        "{error}"
    );
    assert!(
        upstream
            .requests()
            .iter()
            .all(|request| request.method() == "GET")
    );
}

#[tokio::test]
async fn a_preset_brings_its_headers_its_scheme_and_its_tools() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let paths = json!({"/me": {"get": {"operationId": "get_my_user"}}, "/ban": {"post": {"operationId": "ban"}}});
    let spec = save_with_bom(
        gateway.setup.folder.path(),
        "spec.json",
        &json!({"openapi": "3.1.0", "paths": paths}).to_string(),
    );
    let arguments = [
        "Discord",
        "--spec",
        &spec,
        "--base-url",
        &upstream.url,
        "--secret-env",
        "SECRET",
    ];
    let added = add(&gateway, &arguments, "token").await.unwrap();
    assert_eq!(
        Agent::from(&added).tools().await,
        ["connection_discord_get_my_user"]
    );
    let request = upstream.last();
    assert_eq!(request.headers()["authorization"], "Bot token");
    assert!(
        request.headers()["user-agent"]
            .as_bytes()
            .starts_with(b"DiscordBot (")
    );
}

#[tokio::test]
async fn an_api_with_no_free_call_must_be_reachable_and_a_failed_trial_is_reported() {
    let gateway = Gateway::start().await;
    let folder = gateway.setup.folder.path();
    let add_api = async |name: &str, path: &str, base_url: &str| {
        let spec = json!({"openapi": "3.1.0", "paths": {path: {"get": {}}}});
        let spec = save_with_bom(folder, "spec.json", &spec.to_string());
        add(
            &gateway,
            &[
                &spec,
                "--name",
                name,
                "--base-url",
                base_url,
                "--secret-env",
                "SECRET",
            ],
            "key",
        )
        .await
    };
    let error = add_api("blocked", "/orders", "http://127.0.0.2:9")
        .await
        .unwrap_err();
    assert!(error.contains("--allow-egress"), "{error}");
    for (name, status, body) in [("missing", 404, ""), ("page", 200, "<html>")] {
        let upstream = Upstream::start(move |_| respond(status, &[], body)).await;
        let added = add_api(name, "/me", &upstream.url).await.unwrap();
        assert!(
            text(&added["trial_warning"]).ends_with("check --base-url"),
            "{added}"
        );
    }
}

#[tokio::test]
async fn an_interrupted_add_leaves_nothing() {
    let gateway = Gateway::start().await;
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base_url = format!("http://{}", silent.local_addr().unwrap());
    let api = api().await;
    let mut command = tokio::process::Command::from(command());
    command.args(["add", &api.url, "--base-url", &base_url]);
    command.args(["--secret-env", "SECRET", "--server", &gateway.url]);
    command.env("SECRET", "right").stderr(Stdio::piped());
    let child = command.kill_on_drop(true).spawn().unwrap();
    // Shorter than the trial's own timeout.
    let deadline = Duration::from_secs(20);
    let _reachability_check = timeout(deadline, silent.accept()).await.unwrap();
    let _trial_call = timeout(deadline, silent.accept()).await.unwrap();

    let pid = Pid::from_raw(child.id().unwrap().cast_signed());
    kill(pid, Signal::SIGINT).unwrap();
    let output = timeout(deadline, child.wait_with_output()).await.unwrap();
    let printed = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(
        printed.ends_with("shop was not added: it was interrupted\n"),
        "{printed}"
    );
    assert_eq!(gateway.show("workspaces").await["items"], json!([]));
}

#[tokio::test]
async fn adding_to_a_stopped_agent_says_how_to_start_it() {
    let gateway = Gateway::start().await;
    let api = api().await;
    let arguments = [&*api.url, "--secret-env", "SECRET"];
    add(&gateway, &arguments, "right").await.unwrap();
    gateway.cli(&["agent", "stop", "assistant"]).await.unwrap();
    let second = [&["add", "--name", "second"], &arguments[..]].concat();
    let output = gateway.cli_output(&second, &[("SECRET", "right")]).await;
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(printed.contains("agent start assistant"), "{printed}");
}
