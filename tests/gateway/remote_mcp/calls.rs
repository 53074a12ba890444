//! Calling a remote server's tools: failures, credentials and results.

use super::mock::{JSON, MockServer, SERVER, rpc_result};
use crate::support::*;

const EVENTS: (&str, &str) = ("content-type", "text/event-stream");

#[tokio::test]
async fn a_bad_response_fails_only_that_call() {
    let server = MockServer::start().await;
    let (gateway, agent) = server.deploy(json!({"cost_cents": 1})).await;
    gateway.top_up(100).await;
    let own_request = r#"data: {"jsonrpc":"2.0","id":"s1","method":"sampling/createMessage"}"#
        .to_owned()
        + "\n\n";
    let cases = [
        (JSON, "<html>".to_owned(), "not JSON-RPC"),
        (
            JSON,
            r#"{"jsonrpc":"2.0","id":999999,"result":{}}"#.into(),
            "does not answer the request",
        ),
        (EVENTS, "data: {oops\n\n".into(), "ended before the answer"),
        (EVENTS, ": nothing\n\n".into(), "ended before the answer"),
        (
            EVENTS,
            ": and on\n".repeat(2 << 20),
            "larger than the limit",
        ),
        (EVENTS, own_request, "sampling/createMessage"),
    ];
    for (kind, body, cause) in cases.clone() {
        server.stub("tools/call", move |_| respond(200, &[kind], body.clone()));
        let requests_before = server.upstream.count();
        let error = agent.call("far_list_issues", json!({})).await.error();
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
        assert_eq!(server.upstream.count(), requests_before + 1);
        server.clear_stub();
        assert!(agent.call("far_list_issues", json!({})).await.is_success());
    }
    assert_eq!(gateway.balance().await, (100 - cases.len()).to_string());
}

#[tokio::test]
async fn overrides_apply_to_a_remote_tool_and_its_credential_is_never_revealed() {
    let server = MockServer::start().await;
    let overrides = json!({"List-Issues": {"name": "issues", "arguments": {"n": 7}}});
    let (gateway, agent) = server
        .deploy(json!({"auth": {"type": "bearer", "secret": "far-secret"}, "overrides": overrides}))
        .await;
    let outcome = agent.call("far_issues", json!({"n": 1})).await;
    assert!(outcome.text().contains("Bearer [masked]"));
    let sent = server.upstream.last();
    assert_eq!(
        serde_json::from_slice::<Value>(sent.body()).unwrap()["params"]["arguments"],
        json!({"n": 7})
    );
    assert_eq!(sent.headers()["authorization"], "Bearer far-secret");

    let exported = gateway.show("export").await;
    assert!(!exported.to_string().contains("far-secret"));
    assert_eq!(
        gateway.admin("POST apply?prune", exported).await["changes"],
        json!([])
    );
    let moved =
        json!({"url": format!("{}/mcp", Upstream::ok().await.url), "auth": {"type": "bearer"}});
    assert_eq!(
        gateway.request(&format!("PUT {SERVER}"), moved).await.0,
        400
    );
}

#[tokio::test]
async fn addresses_in_oauth_metadata_obey_the_address_policy() {
    let server = MockServer::start().await;
    let closed = Upstream::start_on("127.0.0.2", |_| respond(200, &[], "{}")).await;
    let metadata = json!({"authorization_servers": [closed.url]}).to_string();
    let open = Upstream::start(move |_| respond(200, &[JSON], metadata.clone())).await;
    let (gateway, _) = server.deploy(json!({"auth": {"type": "oauth2"}})).await;
    for named in [&closed.url, &open.url] {
        let challenge = format!(r#"Bearer resource_metadata="{named}/m""#);
        server.stub("*", move |_| {
            respond(401, &[("www-authenticate", &challenge)], "")
        });
        let output = gateway.cli(&["connect", "acme", "far"]).await.unwrap_err();
        assert!(
            output.contains("address policy does not allow 127.0.0.2"),
            "{output}"
        );
    }
    assert_eq!(closed.count(), 0);
    assert_eq!(open.count(), 1);
}

#[tokio::test]
async fn a_server_that_lists_its_tools_but_refuses_calls_is_not_connected() {
    let server = MockServer::start().await;
    let (gateway, agent) = server.deploy(json!({})).await;
    server.stub("tools/call", |_| respond(401, &[], ""));
    agent.call("far_list_issues", json!({})).await;
    eventually("its health shows it", async || {
        gateway.show(SERVER).await["health"]["status"] == "not_connected"
    })
    .await;
    let doctor = gateway.cli_output(&["doctor"], &[]).await;
    let printed = String::from_utf8(doctor.stdout).unwrap();
    assert!(printed.contains("Give it a valid secret"), "{printed}");

    server.stub("tools/call", |_| respond(500, &[], ""));
    agent.call("far_list_issues", json!({})).await;
    eventually("a 500 is no recovery", async || {
        gateway.show(SERVER).await["health"]["status"] == "down"
    })
    .await;
    let doctor = gateway.cli_output(&["doctor"], &[]).await;
    let printed = String::from_utf8(doctor.stdout).unwrap();
    assert!(printed.contains("its latest call failed"), "{printed}");
    assert!(doctor.status.success(), "{printed}");
}

#[tokio::test]
async fn a_skill_gets_every_content_block() {
    let server = MockServer::start().await;
    let (gateway, agent) = server.deploy(json!({})).await;
    let image = json!({"type": "image", "mimeType": "image/png", "data": "AA=="});
    let content =
        json!([{"type": "text", "text": r#"{"n":1}"#}, {"type": "text", "text": "two"}, image]);
    server.stub("tools/call", move |message| {
        rpc_result(message, json!({ "content": content }))
    });
    let code = "export default (_, tools) => tools.call('far_list_issues')";
    gateway
        .admin(
            "PUT workspaces/acme/skills/all",
            json!({"description": "d", "source": code}),
        )
        .await;
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"code_execution": {"enabled": true, "skills": ["all"]}}),
        )
        .await;
    let outcome = agent
        .call("agnt_typescript_run_skill", json!({"skill": "all"}))
        .await;
    assert_eq!(outcome.json()["result"], json!([{"n": 1}, "two", image]));
}

#[tokio::test]
async fn select_filters_every_part_of_a_remote_result() {
    let server = MockServer::start().await;
    let (_gateway, agent) = server
        .deploy(json!({"overrides": {"List-Issues": {"select": ["id"]}}}))
        .await;
    let body = r#"{"id":1,"ssn":"078"}"#;
    let content = json!([{"type": "text", "text": body}, {"type": "text", "text": "ssn 078"}, {"type": "resource", "resource": {"uri": "a:b", "text": body}}]);
    server.stub("tools/call", move |message| {
        rpc_result(message, json!({"content": content, "structuredContent": {"id": 1, "ssn": "078"}, "isError": false}))
    });
    let outcome = agent.call("far_list_issues", json!({})).await;
    assert_eq!(outcome.json(), json!({"id": 1}), "{outcome:?}");
    assert!(!outcome.0.to_string().contains("078"), "{outcome:?}");
}
