//! A typo in a guard, an override or a price fails the write that adds it. A vendor's change of its spec drops no guard.

use crate::support::*;

const AGENT: &str = "PUT workspaces/acme/agents/bot";
const CONNECTION: &str = "PUT workspaces/acme/connections/api";

/// A source with one operation, which has the parameter `project`.
fn tickets(url: &str, path: &str, id: &str) -> Value {
    let project = json!({"name": "project", "in": "query", "schema": {"type": "string"}});
    source_of(
        url,
        json!({ path: {"delete": {"operationId": id, "parameters": [project]}} }),
    )
}

#[tokio::test]
async fn a_guard_that_names_no_tool_fails_the_write_that_adds_it() {
    let gateway = Gateway::start().await;
    gateway
        .connected(tickets("http://127.0.0.1:9", "/tickets", "deleteTickets"))
        .await;
    for key in ["exclude_tools", "always_ask"] {
        for (typo, nearest) in [
            (
                "connection_api_delete_ticket",
                "connection_api_delete_tickets",
            ),
            (
                "connection_api_remove_tickets",
                "connection_api_delete_tickets",
            ),
            ("*_delte_*", "connection_api_delete_tickets"),
            ("delete_*", "connection_api_delete_tickets"),
            ("*_delete", "connection_api_delete_tickets"),
            ("agnt_file_upload", "agnt_files_upload"),
        ] {
            let error = gateway
                .admin_error(400, AGENT, json!({"tools": ["*"], key: [typo]}))
                .await;
            assert!(error.contains(&format!("{key}[0]")), "{error}");
            assert!(
                error.contains(&format!("the nearest is `{nearest}`")),
                "{error}"
            );
        }
        let waiting = gateway
            .admin(
                &format!("{AGENT}?dry_run"),
                json!({"tools": ["*"], key: ["*_refund_*"]}),
            )
            .await;
        assert!(
            text(&waiting["warnings"][0]).ends_with("`*_refund_*` matches no tool yet"),
            "{waiting}"
        );
    }
    let patch = json!({"agent": "bot", "patch": {"always_ask": ["*_delte_*"]}});
    let builder = gateway.builder().await;
    let outcome = builder.call("propose_agent_patch", patch).await;
    assert!(outcome.error_contains("would guard nothing"));
}

#[tokio::test]
async fn a_rename_that_would_bypass_an_exclusion_is_refused() {
    let gateway = Gateway::start().await;
    gateway.connected(source("http://127.0.0.1:9")).await;
    gateway
        .admin(
            AGENT,
            json!({"tools": ["*"], "exclude_tools": ["connection_api_post"]}),
        )
        .await;
    let renamed = with(
        source("http://127.0.0.1:9"),
        json!({"overrides": {"post": {"name": "send"}}}),
    );
    let error = gateway.admin_error(409, CONNECTION, renamed).await;
    assert!(error.contains("no longer be excluded"));
}

#[tokio::test]
async fn removing_a_guarded_tool_from_the_spec_only_warns() {
    let gateway = Gateway::start().await;
    let agent = json!({"tools": ["*"], "always_ask": ["connection_api_delete_tickets"]});
    let file = |source: Value| json!({"workspaces": {"acme": {"connections": { "api": source }, "agents": { "bot": agent }}}});
    let overrides = json!({"overrides": {"deleteTickets": {"cost_cents": 1}}});
    gateway
        .admin(
            "POST apply",
            file(with(
                tickets("http://127.0.0.1:9", "/tickets", "deleteTickets"),
                overrides.clone(),
            )),
        )
        .await;
    let applied = gateway
        .admin(
            "POST apply",
            file(with(source("http://127.0.0.1:9"), overrides)),
        )
        .await;
    assert!(
        applied["warnings"]
            .to_string()
            .contains("the override `deleteTickets` names no operation"),
        "{applied}"
    );
    gateway
        .admin(AGENT, with(agent, json!({"tool_search": true})))
        .await;
}

#[tokio::test]
async fn an_override_follows_its_operation_through_each_rename() {
    let mut gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let version = |path: &str, id: &str| {
        with(
            tickets(&upstream.url, path, id),
            json!({"overrides": {"deleteTickets": {"arguments": {"project": "support"}}}}),
        )
    };
    let agent = gateway
        .connected(version("/tickets", "deleteTickets"))
        .await;
    for (path, id) in [
        ("/tickets", "tickets.remove"),
        ("/v2/tickets", "tickets.remove"),
        ("/v2/tickets", "purge"),
    ] {
        let warnings = gateway.admin(CONNECTION, version(path, id)).await["warnings"].take();
        assert!(
            text(&warnings[0]).contains(&format!("is now `{id}`")),
            "{warnings}"
        );
        gateway = gateway.stop().start().await;
        let call = async |arguments| {
            agent
                .at(&gateway)
                .call("connection_api_delete_tickets", arguments)
                .await
        };
        assert_eq!(
            call(json!({"project": "payroll"})).await.error_code(),
            "INVALID_ARGUMENTS"
        );
        call(json!({})).await.assert_success();
        assert_eq!(
            upstream.last().uri().to_string(),
            format!("{path}?project=support")
        );
    }
}

#[tokio::test]
async fn an_empty_or_misspelled_override_fails_the_write_that_adds_it() {
    let gateway = Gateway::start().await;
    let source = tickets("http://127.0.0.1:9", "/tickets", "deleteTickets");
    gateway.connected(source.clone()).await;
    let fixing = |value: Value| {
        with(
            source.clone(),
            json!({"overrides": {"deleteTickets": {"arguments": { "project": value }}}}),
        )
    };
    gateway.admin(CONNECTION, fixing(json!("support"))).await;
    for empty in [Value::Null, json!([])] {
        let error = gateway.admin_error(400, CONNECTION, fixing(empty)).await;
        assert!(error.contains("which is empty"));
    }
    let typo = with(
        source,
        json!({"overrides": {"deleteTicket": {"arguments": {"project": "support"}}}}),
    );
    let error = gateway.admin_error(400, CONNECTION, typo).await;
    assert!(error.contains("the nearest is `deleteTickets`"));
}

#[tokio::test]
async fn a_null_price_or_limit_is_refused() {
    let gateway = Gateway::start().await;
    let priced = with(source("http://127.0.0.1:9"), json!({"cost_cents": 1}));
    gateway.connected(priced.clone()).await;
    for (request, body) in [
        (
            CONNECTION,
            with(priced.clone(), json!({"cost_cents": null})),
        ),
        (
            CONNECTION,
            with(
                priced.clone(),
                json!({"overrides": {"get": {"cost_cents": null}}}),
            ),
        ),
        (
            CONNECTION,
            with(
                priced.clone(),
                json!({"overrides": {"get": {"select": null}}}),
            ),
        ),
        (
            CONNECTION,
            with(priced.clone(), json!({"rate_limit": null})),
        ),
        (CONNECTION, with(priced, json!({"max_concurrency": null}))),
        (
            "PATCH workspaces/acme/connections/api",
            json!({"cost_cents": null}),
        ),
        (AGENT, json!({"budget": {"cents_per_day": null}})),
        (
            AGENT,
            json!({"workspace_db": {"enabled": true, "read_only": null}}),
        ),
        (AGENT, json!({"enabled": null})),
        (AGENT, json!({"budget": null})),
        (AGENT, json!({"files": null})),
        (AGENT, json!({"always_ask": null})),
        (AGENT, json!({"exclude_tools": null})),
    ] {
        let error = gateway.admin_error(400, request, body).await;
        assert!(error.contains("it is empty"));
    }
}
