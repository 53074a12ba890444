//! Arguments that fit their schema, but would make the upstream do something other than what was meant.

use crate::support::*;

const TOOL: &str = "connection_api_act";

async fn deploy(method: &str, operation: Value, settings: Value) -> (Gateway, Agent, Upstream) {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let paths = json!({"/things": { method: with(operation, json!({"operationId": "act"})) }});
    let agent = gateway
        .connected(with(source_of(&upstream.url, paths), settings))
        .await;
    (gateway, agent, upstream)
}

fn body_of(media_type: &str, schema: Value) -> Value {
    json!({"requestBody": {"content": { media_type: { "schema": schema } }}})
}

async fn assert_refused(agent: &Agent, arguments: Value, message: &str) {
    let outcome = agent.call(TOOL, arguments.clone()).await;
    assert_eq!(
        outcome.error_code(),
        "INVALID_ARGUMENTS",
        "{arguments}: {outcome:?}"
    );
    assert!(outcome.error_contains(message), "{arguments}: {outcome:?}");
}

#[tokio::test]
async fn an_argument_cannot_override_a_fixed_parameter_or_a_credential() {
    let parameters = json!([
        {"name": "project", "in": "query", "schema": {"type": "string"}},
        {"name": "filter", "in": "query", "schema": {"type": "object"}},
        {"name": "prefs", "in": "cookie", "schema": {"type": "object"}},
    ]);
    let operation = with(
        body_of(
            "application/x-www-form-urlencoded",
            json!({"type": "object"}),
        ),
        json!({ "parameters": parameters }),
    );
    let settings = json!({
        "auth": {"type": "api_key", "in": "query", "name": "api_key", "secret": "ours"},
        "overrides": {"act": {"arguments": {"project": "support"}}},
    });
    let (_gateway, agent, upstream) = deploy("post", operation, settings).await;
    for name in ["project", "Project", "project[]", "api_key", "API.KEY"] {
        for part in ["filter", "prefs", "body"] {
            assert_refused(
                &agent,
                json!({ part: { name: "payroll" } }),
                "is set by the gateway",
            )
            .await;
        }
    }
    agent
        .call(TOOL, json!({"filter": {"project_type": "a"}}))
        .await
        .assert_success();
    assert_eq!(
        upstream.request_lines(),
        ["POST /things?project=support&project_type=a&api_key=ours"]
    );
}

#[tokio::test]
async fn a_nested_fixed_body_field_wins_and_other_spellings_of_it_are_refused() {
    let owner = json!({"properties": {"id": {"type": "string"}, "name": {"type": "string"}}});
    let operation = body_of(
        "application/json",
        json!({"properties": { "owner": owner }}),
    );
    let (_gateway, agent, upstream) = deploy(
        "post",
        operation,
        json!({"overrides": {"act": {"arguments": {"body.owner.id": "us"}}}}),
    )
    .await;
    agent
        .call(
            TOOL,
            json!({"body": {"owner": {"id": "them", "name": "a"}}}),
        )
        .await
        .assert_success();
    assert_eq!(
        upstream.last().body(),
        r#"{"owner":{"id":"us","name":"a"}}"#
    );
    assert_refused(
        &agent,
        json!({"body": {"owner": {"ID": "them", "name": "a"}}}),
        "is set by the gateway",
    )
    .await;
}

#[tokio::test]
async fn an_empty_list_that_would_drop_a_writes_filter_is_refused() {
    let list = |name: &str, required: bool| json!({"name": name, "in": "query", "required": required, "schema": {"type": "array"}});
    let (gateway, agent, upstream) = deploy(
        "delete",
        json!({"parameters": [list("ids", true), list("tags", false)]}),
        json!({}),
    )
    .await;
    for empty in [
        json!([]),
        json!([null]),
        json!([""]),
        json!([{"id": []}, 1]),
    ] {
        assert_refused(
            &agent,
            json!({ "ids": empty }),
            "`ids`: expected at least one value",
        )
        .await;
    }
    assert_refused(
        &agent,
        json!({"ids": [1], "tags": []}),
        "`tags`: expected at least one value",
    )
    .await;
    agent
        .call(TOOL, json!({"ids": [1], "tags": null}))
        .await
        .assert_success();

    let form = json!({"/things": {"post": with(body_of("application/x-www-form-urlencoded", json!({})), json!({"operationId": "act"}))}});
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            source_of(&upstream.url, form),
        )
        .await;
    assert_refused(
        &agent,
        json!({"body": {"ids": [], "status": "closed"}}),
        "`body.ids`: expected at least one value",
    )
    .await;
    assert_eq!(upstream.request_lines(), ["DELETE /things?ids=1"]);
}

#[tokio::test]
async fn an_undeclared_body_field_is_refused_with_a_suggestion() {
    let properties = json!({
        "state": {"type": "string"},
        "title": {"type": "string"},
        "labels": {"type": "array", "items": {"properties": {"name": {}, "color": {}}}},
        "metadata": {"properties": {"order": {}}, "additionalProperties": true},
    });
    let operation = body_of("application/json", json!({ "properties": properties }));
    let (gateway, agent, upstream) = deploy("patch", operation, json!({})).await;
    for (body, message) in [
        (
            json!({"status": "closed"}),
            "the nearest field is `body.state`",
        ),
        (
            json!({"title": "a", "State": "closed"}),
            "the nearest field is `body.state`",
        ),
        (
            json!({"labels": [{"name": "a", "colour": "red"}]}),
            "the nearest field is `body.labels.color`",
        ),
        (
            json!({"closed": true}),
            "`body.closed` is not in the tool's schema",
        ),
    ] {
        assert_refused(&agent, json!({ "body": body }), message).await;
    }
    assert_eq!(upstream.count(), 0);
    for body in [
        json!({"title": "a", "milestone": 3}),
        json!({"metadata": {"orders": 1}}),
        json!({}),
    ] {
        agent
            .call(TOOL, json!({ "body": body }))
            .await
            .assert_success();
    }

    let allowed = json!({"overrides": {"act": {"allow_undeclared_fields": true}}});
    gateway
        .admin("PATCH workspaces/acme/connections/api", allowed)
        .await;
    agent
        .call(TOOL, json!({"body": {"status": "closed"}}))
        .await
        .assert_success();
    assert_eq!(upstream.last().body(), r#"{"status":"closed"}"#);
}
