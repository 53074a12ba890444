//! Every admin route and every built-in tool, tried by one workspace with another's names, ids and keys.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

/// In all that the other workspace has.
const MARK: &str = "theirs";

fn skill() -> Value {
    json!({"description": MARK, "source": "export default () => 1"})
}

/// Each route, with what its `{name}` is and a body that it accepts.
fn routes() -> BTreeMap<String, (&'static str, Value)> {
    let none = || Value::Null;
    let source = source("http://127.0.0.1:9");
    let top = [
        ("POST apply", "", json!({"workspaces": { MARK: {} }})),
        ("GET export", "", none()),
        ("GET audit", "", none()),
        ("POST rekey", "", none()),
        ("GET data-apis", "", none()),
        ("GET data-apis/{name}", "data-api", none()),
        ("PUT data-apis/{name}", "data-api", source.clone()),
        ("PATCH data-apis/{name}", "data-api", json!({})),
        ("GET data-apis/{name}/tools", "data-api", none()),
        ("PATCH workspaces/{name}", "workspace", json!({})),
        ("DELETE data-apis/{name}", "data-api", none()),
        ("POST data-apis/{name}/refresh", "data-api", none()),
        ("POST data-apis/{name}/connect", "data-api", none()),
        ("DELETE data-apis/{name}/connect", "data-api", none()),
        ("GET workspaces", "", none()),
        ("GET workspaces/{name}", "workspace", none()),
        ("PUT workspaces/{name}", "workspace", json!({})),
        ("DELETE workspaces/{name}", "workspace", none()),
        ("POST workspaces/{name}/restore", "workspace", none()),
        ("GET deleted", "", none()),
    ];
    let mut within = vec![
        (
            "GET mcp-servers/{name}/changes".to_owned(),
            "mcp-servers",
            none(),
        ),
        (
            "POST mcp-servers/{name}/accept".into(),
            "mcp-servers",
            json!({"all": true}),
        ),
        ("GET webhooks/{name}/deliveries".into(), "webhooks", none()),
        ("GET lead-lists/{name}/leads".into(), "lead-lists", none()),
        (
            "DELETE lead-lists/{name}/leads?key=theirs".into(),
            "lead-lists",
            none(),
        ),
        (
            "GET lead-lists/{name}/leads.csv".into(),
            "lead-lists",
            none(),
        ),
        (
            "POST lead-lists/{name}/leads.csv".into(),
            "lead-lists",
            json!("id"),
        ),
        ("GET deleted".into(), "", none()),
        (
            "POST agents/{name}/restore".into(),
            "deleted-agents",
            none(),
        ),
        (
            "POST lead-lists/{name}/restore".into(),
            "deleted-lead-lists",
            none(),
        ),
        ("GET tools".into(), "", none()),
        ("GET agents/{name}/tools".into(), "agents", none()),
        (
            "POST agents/{name}/call".into(),
            "agents",
            json!({"name": "agnt_credits_balance"}),
        ),
        ("GET sites/{name}/preview".into(), "sites", none()),
        ("GET files".into(), "", none()),
        ("GET files/{path}".into(), "", none()),
        ("PUT files/{path}?refused".into(), "", none()),
        ("DELETE files/{path}".into(), "", none()),
        ("GET keys".into(), "", none()),
        (
            "POST keys".into(),
            "agents",
            json!({"scope": "agent", "agent": "{name}"}),
        ),
        ("DELETE keys/{name}".into(), "keys", none()),
        ("GET credits".into(), "", none()),
        (
            "POST credits".into(),
            "",
            json!({"amount_cents": 1, "idempotency_key": "k"}),
        ),
        ("GET credits/ledger".into(), "", none()),
        ("GET audit".into(), "", none()),
        (
            "POST escalations/{name}/answer".into(),
            "escalations",
            json!({"answer": "yes"}),
        ),
    ];
    let mut add = |route: String, named, body| within.push((route, named, body));
    for (section, body) in [
        ("connections", source),
        ("mcp-servers", json!({"url": "http://127.0.0.1:9"})),
        ("agents", json!({})),
        ("sites", json!({})),
        ("webhooks", json!({})),
        ("skills", skill()),
        ("lead-lists", json!({"key_field": "id"})),
    ] {
        add(format!("GET {section}"), "", none());
        add(format!("GET {section}/{{name}}"), section, none());
        add(format!("DELETE {section}/{{name}}"), section, none());
        add(
            format!("PATCH {section}/{{name}}?dry_run"),
            section,
            body.clone(),
        );
        add(format!("PUT {section}/{{name}}?dry_run"), section, body);
    }
    for section in ["connections", "mcp-servers"] {
        for (method, action) in [
            ("POST", "refresh"),
            ("POST", "connect"),
            ("DELETE", "connect"),
        ] {
            add(
                format!("{method} {section}/{{name}}/{action}"),
                section,
                none(),
            );
        }
    }
    for list in [
        "usage",
        "usage/hourly",
        "usage/totals",
        "usage.csv",
        "sessions",
        "compute-usage",
    ] {
        add(format!("GET {list}?agent={{name}}"), "agents", none());
    }
    for (section, verbs) in [
        ("approvals", &["approve", "deny"][..]),
        ("escalations", &[]),
        ("config-requests", &["accept", "reject"]),
        ("proposals", &["accept", "reject"]),
    ] {
        add(format!("GET {section}?agent={{name}}"), "agents", none());
        add(format!("GET {section}/{{name}}"), section, none());
        verbs
            .iter()
            .for_each(|verb| add(format!("POST {section}/{{name}}/{verb}"), section, none()));
    }
    let within = within
        .into_iter()
        .map(|(route, named, body)| (route.replacen(' ', " workspaces/{ws}/", 1), (named, body)));
    top.into_iter()
        .map(|(route, named, body)| (route.to_owned(), (named, body)))
        .chain(within)
        .collect()
}

/// Each built-in tool, with what its `{name}` is and arguments that it accepts.
fn tools() -> Vec<(&'static str, &'static str, Value)> {
    let (agent, list) = (json!({"agent": "{name}"}), json!({"list": "{name}"}));
    vec![
        ("agnt_tools_search", "", json!({"query": "get items"})),
        (
            "agnt_tools_call",
            "",
            json!({"name": "connection_theirs_get", "arguments": {"id": "1"}}),
        ),
        ("agnt_credits_balance", "", json!({})),
        ("agnt_usage_recent", "", json!({})),
        (
            "agnt_webhooks_send",
            "webhooks",
            json!({"endpoint": "{name}", "text": "x"}),
        ),
        (
            "escalate_to_human",
            "escalations",
            json!({"escalation_id": "{name}"}),
        ),
        (
            "agnt_request_config_change",
            "config-requests",
            json!({"request_id": "{name}"}),
        ),
        ("agnt_observability_list_agents", "", json!({})),
        ("agnt_observability_list_sessions", "", json!({})),
        ("agnt_observability_list_sessions", "agents", agent.clone()),
        (
            "agnt_observability_read_session",
            "",
            json!({ "session_id": MARK }),
        ),
        ("agnt_observability_tool_stats", "", json!({})),
        ("agnt_observability_tool_stats", "agents", agent.clone()),
        ("agnt_prospect_lists", "", json!({})),
        ("agnt_prospect_leads", "lead-lists", list.clone()),
        ("agnt_prospect_refresh", "lead-lists", list.clone()),
        (
            "agnt_prospect_update_lead",
            "lead-lists",
            with(list, json!({"key": MARK, "status": "lost"})),
        ),
        ("agnt_db_list_tables", "", json!({})),
        ("agnt_db_list_extensions", "", json!({})),
        ("agnt_db_list_migrations", "", json!({})),
        ("agnt_db_select", "", json!({ "table": MARK })),
        ("agnt_db_execute_sql", "", json!({"sql": "TABLE theirs"})),
        ("agnt_db_insert", "", json!({"table": MARK, "rows": [{}]})),
        (
            "agnt_db_update",
            "",
            json!({"table": MARK, "values": {"id": 2}, "filters": [{"column": "id", "value": 1}]}),
        ),
        (
            "agnt_db_upsert",
            "",
            json!({"table": MARK, "rows": [{"id": 1}], "on_conflict": ["id"]}),
        ),
        (
            "agnt_db_delete",
            "",
            json!({"table": MARK, "filters": [{"column": "id", "value": 1}]}),
        ),
        (
            "agnt_db_apply_migration",
            "",
            json!({"name": "drop", "sql": "DROP TABLE theirs"}),
        ),
        ("agnt_files_list", "", json!({})),
        ("agnt_files_get", "", json!({ "name": MARK })),
        ("agnt_files_read", "", json!({ "name": MARK })),
        (
            "agnt_files_upload",
            "workspace",
            json!({"name": "../{name}/theirs", "text": "x", "overwrite": true}),
        ),
        ("agnt_skill_manifest", "", json!({})),
        (
            "agnt_typescript_run_skill",
            "skills",
            json!({"skill": "{name}"}),
        ),
        ("agnt_memory_remember", "", json!({"content": "Ours"})),
        ("agnt_memory_recall", "", json!({ "key": MARK })),
        ("agnt_memory_search", "", json!({ "query": MARK })),
        ("agnt_memory_recall_entity", "", json!({ "entity": MARK })),
        ("agnt_memory_forget", "memories", json!({"id": "{name}"})),
        (
            "agnt_memory_commit",
            "memories",
            json!({"retire": ["{name}"]}),
        ),
        ("enable_agent_memory", "agents", agent.clone()),
        ("list_agents", "", json!({})),
        ("get_agent", "agents", agent.clone()),
        ("search_tools", "", json!({"query": "get items"})),
        ("list_unused_tools", "agents", agent.clone()),
        ("list_config_requests", "", json!({})),
        ("list_proposals", "", json!({})),
        (
            "propose_agent_patch",
            "agents",
            with(agent, json!({"patch": {"enabled": false}})),
        ),
        (
            "propose_agent_patch",
            "config-requests",
            json!({"agent": "bot", "patch": {"enabled": false}, "request_id": "{name}"}),
        ),
    ]
}

/// Fills the other workspace with one of everything. Gives the id of each, by its section.
async fn furnish(
    gateway: &Gateway,
    upstream: &Upstream,
) -> (BTreeMap<&'static str, String>, [Agent; 2]) {
    let put = async |path: &str, body| {
        gateway
            .admin(&format!("PUT workspaces/{MARK}{path}"), body)
            .await
    };
    let data_api = gateway
        .admin(
            "PUT data-apis/shared",
            source(&format!("{}/{MARK}", upstream.url)),
        )
        .await;
    let workspace = put(
        "",
        json!({"features": ["prospector"], "data_apis": ["shared"]}),
    )
    .await;
    let mut ids = BTreeMap::from([
        ("", json!("")),
        ("data-api", data_api["id"].clone()),
        ("workspace", workspace["id"].clone()),
    ]);
    for (section, body) in [
        ("connections", source(&upstream.url)),
        ("mcp-servers", json!({"url": upstream.url})),
        ("sites", json!({})),
        ("skills", skill()),
        (
            "webhooks",
            json!({"url": upstream.url, "events": ["agent.message"]}),
        ),
        (
            "lead-lists",
            json!({"key_field": "id", "tool": "connection_theirs_get"}),
        ),
    ] {
        ids.insert(
            section,
            put(&format!("/{section}/{MARK}"), body).await["id"].take(),
        );
    }
    for (section, path, body) in [
        ("deleted-agents", "/agents/gone", json!({})),
        (
            "deleted-lead-lists",
            "/lead-lists/gone",
            json!({"key_field": "id"}),
        ),
    ] {
        ids.insert(section, put(path, body).await["id"].take());
        gateway
            .admin(&format!("DELETE workspaces/{MARK}{path}"), Value::Null)
            .await;
    }
    let agent = Agent::from(
        &put("/agents/theirs", json!({"tools": ["*"], "always_ask": ["*_post"], "approval_wait_seconds": 0, "workspace_db": {"enabled": true}, "memory_enabled": true})).await,
    );
    let builder = Agent::from(
        &gateway
            .admin("POST workspaces/theirs/keys", json!({"scope": "builder"}))
            .await,
    );
    gateway
        .admin(
            "POST workspaces/theirs/credits",
            json!({"amount_cents": 987_654_321, "idempotency_key": MARK}),
        )
        .await;
    let leads = gateway.client.post(format!(
        "{}/admin/v1/workspaces/theirs/lead-lists/theirs/leads.csv",
        gateway.url
    ));
    leads
        .bearer_auth(TOKEN)
        .body("id\ntheirs")
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    let report = json!({"session_id": MARK, "idempotency_key": MARK, "model": MARK});
    let reported = gateway
        .client
        .post(agent.url.replace("/mcp", "/compute-usage"))
        .bearer_auth(&agent.key)
        .json(&report);
    reported.send().await.unwrap().error_for_status().unwrap();
    agent
        .db(
            "apply_migration",
            json!({"name": MARK, "sql": "CREATE TABLE theirs (id int PRIMARY KEY)"}),
        )
        .await
        .json();
    agent
        .call("agnt_files_upload", json!({"name": MARK, "text": MARK}))
        .await
        .json();
    let memory = agent
        .call(
            "agnt_memory_remember",
            json!({"content": MARK, "key": MARK, "entities": [MARK]}),
        )
        .await;
    let proposed = builder
        .call(
            "propose_agent_patch",
            json!({"agent": MARK, "patch": {"tools": []}}),
        )
        .await;
    ids.extend([
        ("agents", json!(agent.id)),
        ("keys", json!(builder.id)),
        ("memories", memory.json()["id"].take()),
        (
            "approvals",
            agent
                .call("connection_theirs_post", json!({"id": MARK, "body": {}}))
                .await
                .error()["approval_id"]
                .take(),
        ),
        (
            "escalations",
            agent
                .call("escalate_to_human", json!({ "question": MARK }))
                .await
                .json()["escalation_id"]
                .take(),
        ),
        (
            "config-requests",
            agent
                .call("agnt_request_config_change", json!({ "request": MARK }))
                .await
                .json()["request_id"]
                .take(),
        ),
        ("proposals", proposed.json()["proposal_id"].take()),
    ]);
    (
        ids.into_iter()
            .map(|(section, id)| (section, text(&id).to_owned()))
            .collect(),
        [agent, builder],
    )
}

#[tokio::test]
async fn a_workspace_sees_and_changes_nothing_of_another() {
    let (routes, tools) = (routes(), tools());
    let tried: BTreeSet<_> = routes
        .keys()
        .map(|route| route.split('?').next().unwrap().to_owned())
        .collect();
    assert_eq!(
        tried,
        BTreeSet::from_iter(toolgate::harness::all_routes()),
        "every route needs a row"
    );
    let tried: BTreeSet<_> = tools.iter().map(|(tool, ..)| (*tool).to_owned()).collect();
    assert_eq!(
        tried,
        toolgate::harness::all_built_in_tools(),
        "every built-in tool needs a row"
    );

    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let (ids, theirs) = furnish(&gateway, &upstream).await;
    let ours = with(skill(), json!({"description": "Ours"}));
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"features": ["prospector"], "skills": { "ours": ours }}),
        )
        .await;
    let agent = gateway
        .agent(
            "bot",
            json!({"tools": ["*"], "tool_search": true, "observability_enabled": true, "memory_enabled": true,
        "workspace_db": {"enabled": true}, "code_execution": {"enabled": true, "skills": ["ours"]}}),
        )
        .await;
    let (builder, key) = (
        gateway.builder().await,
        gateway
            .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
            .await,
    );
    let their_state = async || {
        let lists = [
            "audit",
            "approvals",
            "escalations",
            "config-requests",
            "proposals",
            "lead-lists/theirs/leads",
            "webhooks/theirs/deliveries",
            "usage",
            "files",
        ];
        futures_util::future::join_all(
            lists.map(async |list| gateway.show(&format!("workspaces/theirs/{list}")).await),
        )
        .await
    };
    let before = their_state().await;

    // An error may repeat what was asked for, so it is enough that it is one. An answer must hold nothing of theirs.
    let secrets = ids
        .iter()
        .filter(|(section, _)| !matches!(**section, "" | "data-api"))
        .map(|(_, id)| id.as_str());
    let secrets: Vec<_> = secrets.chain([MARK, "987654321"]).collect();
    let is_clean = |answer: &str| secrets.iter().all(|secret| !answer.contains(secret));
    for (route, (named, body)) in &routes {
        for (workspace, name) in [MARK, &ids["workspace"], "acme"]
            .into_iter()
            .flat_map(|ws| [(ws, MARK), (ws, &ids[named])])
        {
            let request = route
                .replace("{ws}", workspace)
                .replace("{name}", name)
                .replace("{path}", if name.is_empty() { MARK } else { name });
            let body: Value =
                serde_json::from_str(&body.to_string().replace("{name}", name)).unwrap();
            let (status, answer) = gateway
                .ask_as(text(&key["key"]), &request, body.clone())
                .await;
            if route.contains("{ws}") && workspace != "acme" {
                assert_eq!(status, 403, "{request}");
            } else if route.ends_with("refused") {
                // It would only make a file of one's own, which the tools below would then see.
                assert_eq!(status, 400, "{request}");
            } else if route.ends_with("dry_run") {
                // In one's own workspace, their slug or id is only a name for something new.
                assert!(
                    status == 400 || answer["changes"][0]["action"] == "create",
                    "{request}: {answer}"
                );
            } else {
                assert!(
                    matches!(status, 403 | 404) || (status == 200 && is_clean(&answer.to_string())),
                    "{request}: {answer}"
                );
            }
            for outsider in [&agent, &builder, &theirs[0], &theirs[1]] {
                assert_eq!(
                    gateway
                        .ask_as(&outsider.key, &request, body.clone())
                        .await
                        .0,
                    401,
                    "{request}"
                );
            }
        }
    }

    let builders = builder.all_tools().await;
    for (tool, named, arguments) in &tools {
        let (ours, door) = if builders.iter().any(|name| name == tool) {
            (&builder, &theirs[1])
        } else {
            (&agent, &theirs[0])
        };
        for name in [MARK, &ids[named]] {
            let arguments: Value =
                serde_json::from_str(&arguments.to_string().replace("{name}", name)).unwrap();
            let outcome = ours.call(tool, arguments.clone()).await;
            // Our own usage repeats the name that `agnt_tools_call` was given.
            let sees_nothing = match outcome.is_success() {
                true => {
                    named.is_empty()
                        && is_clean(
                            &outcome
                                .text()
                                .replace(r#""tool_name":"connection_theirs_get""#, ""),
                        )
                }
                false => {
                    matches!(text(&outcome.code()), "NOT_FOUND" | "UNKNOWN_TOOL")
                        || outcome.says("does not exist")
                        || outcome.says("no file name")
                }
            };
            assert!(sees_nothing, "{tool}: {outcome:?}");
            for key in [json!(agent.key), json!(builder.key), key["key"].clone()] {
                assert_eq!(
                    door.with_key(&key)
                        .rpc("tools/call", json!({"name": tool, "arguments": arguments}))
                        .await
                        .0,
                    401
                );
            }
        }
    }
    assert_eq!(their_state().await, before);
}
