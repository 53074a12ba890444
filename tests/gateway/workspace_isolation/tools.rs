//! A call of every built-in tool. The test fails if a tool is missing here.

use super::other_workspace::MARKER;
use crate::support::*;

/// Each row has a tool, the kind of resource that `{name}` stands for, and arguments that the tool accepts.
pub fn tool_cases() -> Vec<(&'static str, &'static str, Value)> {
    let agent = json!({"agent": "{name}"});
    let list = json!({"list": "{name}"});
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
            json!({ "session_id": MARKER }),
        ),
        ("agnt_observability_tool_stats", "", json!({})),
        ("agnt_observability_tool_stats", "agents", agent.clone()),
        ("agnt_prospect_lists", "", json!({})),
        ("agnt_prospect_leads", "lead-lists", list.clone()),
        ("agnt_prospect_refresh", "lead-lists", list.clone()),
        (
            "agnt_prospect_update_lead",
            "lead-lists",
            with(list, json!({"key": MARKER, "status": "lost"})),
        ),
        ("agnt_db_list_tables", "", json!({})),
        ("agnt_db_list_extensions", "", json!({})),
        ("agnt_db_list_migrations", "", json!({})),
        ("agnt_db_select", "", json!({ "table": MARKER })),
        ("agnt_db_execute_sql", "", json!({"sql": "TABLE theirs"})),
        ("agnt_db_insert", "", json!({"table": MARKER, "rows": [{}]})),
        (
            "agnt_db_update",
            "",
            json!({"table": MARKER, "values": {"id": 2}, "filters": [{"column": "id", "value": 1}]}),
        ),
        (
            "agnt_db_upsert",
            "",
            json!({"table": MARKER, "rows": [{"id": 1}], "on_conflict": ["id"]}),
        ),
        (
            "agnt_db_delete",
            "",
            json!({"table": MARKER, "filters": [{"column": "id", "value": 1}]}),
        ),
        (
            "agnt_db_apply_migration",
            "",
            json!({"name": "drop", "sql": "DROP TABLE theirs"}),
        ),
        ("agnt_files_list", "", json!({})),
        ("agnt_files_get", "", json!({ "name": MARKER })),
        ("agnt_files_read", "", json!({ "name": MARKER })),
        (
            "agnt_files_upload",
            "workspace",
            json!({"name": "../{name}/theirs", "text": "x", "overwrite": true}),
        ),
        (
            "agnt_result_read",
            "workspace",
            json!({"result_id": "{name}"}),
        ),
        (
            "agnt_typescript_run",
            "",
            json!({"code": "return tools.call('connection_theirs_get', {id: '1'}).catch((error) => error.code)"}),
        ),
        ("agnt_typescript_declarations", "", json!({})),
        ("agnt_skill_manifest", "", json!({})),
        (
            "agnt_typescript_run_skill",
            "skills",
            json!({"skill": "{name}"}),
        ),
        ("agnt_memory_remember", "", json!({"content": "Ours"})),
        ("agnt_memory_recall", "", json!({ "key": MARKER })),
        ("agnt_memory_search", "", json!({ "query": MARKER })),
        ("agnt_memory_recall_entity", "", json!({ "entity": MARKER })),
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
