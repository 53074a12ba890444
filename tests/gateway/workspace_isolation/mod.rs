//! One workspace tries every admin route and every built-in tool with another workspace's names, ids and keys.
//!
//! An error may repeat the name that was asked for, so only successful responses are searched for leaks.

mod other_workspace;
pub mod routes;
mod tools;

use std::collections::BTreeSet;

use crate::support::*;
use other_workspace::{MARKER, OtherWorkspace, skill};
use routes::{RouteCase, RouteCases};
use tools::tool_cases;

/// The workspace `acme`, which makes the attempts.
struct OwnWorkspace {
    agent: Agent,
    builder: Agent,
    admin_key: String,
}

impl OwnWorkspace {
    async fn create(gateway: &Gateway) -> Self {
        let skill = with(skill(), json!({"description": "Ours"}));
        let workspace = json!({"features": ["prospector"], "skills": { "ours": skill }});
        gateway.admin("PUT workspaces/acme", workspace).await;
        let config = json!({
            "tools": ["*"],
            "tool_search": true,
            "observability_enabled": true,
            "memory_enabled": true,
            "workspace_db": {"enabled": true},
            "code_execution": {"enabled": true, "skills": ["ours"], "scripts": true},
        });
        let agent = gateway.agent("bot", config).await;
        let builder = gateway.builder().await;
        let created = gateway
            .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
            .await;
        Self {
            agent,
            builder,
            admin_key: text(&created["key"]).to_owned(),
        }
    }
}

fn fill_in_name(template: &Value, name: &str) -> Value {
    serde_json::from_str(&template.to_string().replace("{name}", name)).unwrap()
}

/// Tries a route in both workspaces, with the other workspace's slugs and with its ids.
async fn assert_route_is_isolated(
    gateway: &Gateway,
    ours: &OwnWorkspace,
    theirs: &OtherWorkspace,
    route: &str,
    case: &RouteCase,
) {
    for workspace in [MARKER, &theirs.ids["workspace"], "acme"] {
        for name in [MARKER, &theirs.ids[case.kind]] {
            let request = route
                .replace("{ws}", workspace)
                .replace("{name}", name)
                .replace("{user}", name)
                .replace("{path}", if name.is_empty() { MARKER } else { name });
            let body = fill_in_name(&case.body, name);
            let (status, response) = gateway
                .request_as(&ours.admin_key, &request, body.clone())
                .await;
            if route.contains("{ws}") && workspace != "acme" {
                assert_eq!(status, 403, "{request}");
            } else if route.ends_with("refused") {
                // This upload is invalid on purpose. A valid one would store a file named after the marker in `acme`,
                // and the file tools would then seem to leak it.
                assert_eq!(status, 400, "{request}");
            } else if route.ends_with("dry_run") {
                // Inside `acme`, the other workspace's slug or id is only a name for a new resource.
                assert!(
                    status == 400 || response["changes"][0]["action"] == "create",
                    "{request}: {response}"
                );
            } else {
                let is_denied = matches!(status, 403 | 404);
                let is_clean = status == 200 && !theirs.is_leaked_in(&response.to_string());
                assert!(is_denied || is_clean, "{request}: {response}");
            }

            for agent in [&ours.agent, &ours.builder, &theirs.agent, &theirs.builder] {
                let (status, _) = gateway.request_as(&agent.key, &request, body.clone()).await;
                assert_eq!(status, 401, "{request}");
            }
        }
    }
}

/// Calls a tool with the other workspace's slug and with its id, and tries our keys at that workspace's endpoint.
async fn assert_tool_is_isolated(
    ours: &OwnWorkspace,
    theirs: &OtherWorkspace,
    tool: &str,
    kind: &str,
    arguments: &Value,
) {
    let builder_tools = ours.builder.all_tools().await;
    let is_builder_tool = builder_tools.iter().any(|name| name == tool);
    let caller = if is_builder_tool {
        &ours.builder
    } else {
        &ours.agent
    };
    let their_endpoint = if is_builder_tool {
        &theirs.builder
    } else {
        &theirs.agent
    };

    for name in [MARKER, &theirs.ids[kind]] {
        let arguments = fill_in_name(arguments, name);
        let outcome = caller.call(tool, arguments.clone()).await;
        if outcome.is_success() {
            assert!(kind.is_empty(), "{tool}: {outcome:?}");
            // Our own usage rows repeat the tool name that `agnt_tools_call` was given.
            let result = outcome
                .text()
                .replace(r#""tool_name":"connection_theirs_get""#, "");
            assert!(!theirs.is_leaked_in(&result), "{tool}: {outcome:?}");
        } else {
            let is_not_found = matches!(text(&outcome.error_code()), "NOT_FOUND" | "UNKNOWN_TOOL")
                || outcome.error_contains("does not exist")
                || outcome.error_contains("no file name");
            assert!(is_not_found, "{tool}: {outcome:?}");
        }

        for key in [&ours.agent.key, &ours.builder.key, &ours.admin_key] {
            let intruder = their_endpoint.with_key(&json!(key));
            let params = json!({"name": tool, "arguments": arguments});
            let (status, _) = intruder.rpc("tools/call", params).await;
            assert_eq!(status, 401);
        }
    }
}

#[tokio::test]
async fn a_workspace_sees_and_changes_nothing_of_another() {
    let RouteCases(routes) = RouteCases::all();
    let tested_routes: BTreeSet<_> = routes
        .keys()
        .map(|route| route.split('?').next().unwrap().to_owned())
        .collect();
    let all_routes = BTreeSet::from_iter(toolgate::harness::all_routes());
    assert_eq!(tested_routes, all_routes, "every route needs a row");

    let tools = tool_cases();
    let tested_tools: BTreeSet<_> = tools.iter().map(|(tool, ..)| (*tool).to_owned()).collect();
    let all_tools = toolgate::harness::all_built_in_tools();
    assert_eq!(tested_tools, all_tools, "every built-in tool needs a row");

    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let theirs = OtherWorkspace::create(&gateway, &upstream).await;
    let ours = OwnWorkspace::create(&gateway).await;
    let before = theirs.state(&gateway).await;

    for (route, case) in &routes {
        assert_route_is_isolated(&gateway, &ours, &theirs, route, case).await;
    }
    for (tool, kind, arguments) in &tools {
        assert_tool_is_isolated(&ours, &theirs, tool, kind, arguments).await;
    }
    assert_eq!(theirs.state(&gateway).await, before);
}
