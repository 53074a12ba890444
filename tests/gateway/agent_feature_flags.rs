//! Every combination of an agent's feature flags: the tools that are listed are exactly those that can be called.

use std::collections::BTreeSet;

use crate::support::*;

const FLAG_COUNT: usize = 7;

struct Flags {
    database: bool,
    read_only: bool,
    migrations: bool,
    code_execution: bool,
    skill_attached: bool,
    memory: bool,
    observability: bool,
}

impl Flags {
    fn from_bits(bits: usize) -> Self {
        let is_set = |bit: usize| bits & (1 << bit) != 0;
        Self {
            database: is_set(0),
            read_only: is_set(1),
            migrations: is_set(2),
            code_execution: is_set(3),
            skill_attached: is_set(4),
            memory: is_set(5),
            observability: is_set(6),
        }
    }

    fn agent_config(&self) -> Value {
        let skill = if self.skill_attached {
            "one"
        } else {
            "missing"
        };
        json!({
            "workspace_db": {"enabled": self.database, "read_only": self.read_only, "allow_apply_migration": self.migrations},
            "code_execution": {"enabled": self.code_execution, "skills": [skill]},
            "memory_enabled": self.memory,
            "observability_enabled": self.observability,
        })
    }

    fn expected_tools(&self) -> BTreeSet<String> {
        let mut tools = BTreeSet::from_iter(DEFAULT_TOOLS.iter().copied().map(String::from));
        let mut add = |prefix: &str, names: &str| {
            for name in names.split(' ') {
                tools.insert(format!("{prefix}{name}"));
            }
        };
        let can_write = self.database && !self.read_only;
        if self.database {
            add(
                "agnt_db_",
                "list_tables list_extensions list_migrations select execute_sql",
            );
        }
        if can_write {
            add("agnt_db_", "insert update upsert delete");
        }
        if can_write && self.migrations {
            add("agnt_db_", "apply_migration");
        }
        if self.code_execution && self.skill_attached {
            add("agnt_", "skill_manifest typescript_run_skill");
        }
        if self.memory {
            add(
                "agnt_memory_",
                "remember recall search forget recall_entity commit",
            );
        }
        if self.observability {
            add(
                "agnt_observability_",
                "list_agents list_sessions read_session tool_stats",
            );
        }
        tools
    }
}

/// Calls each tool with an invalid argument. A tool that the agent has refuses the argument, and any other is unknown.
async fn callable_tools(agent: &Agent, names: &[String]) -> BTreeSet<String> {
    let call = |name| json!({"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": {"name": name, "arguments": {"bad": 1}}});
    let mut callable = BTreeSet::new();
    for names in names.chunks(32) {
        let batch: Value = names.iter().map(call).collect();
        let (_, responses) = read(agent.post().json(&batch).send().await.unwrap()).await;
        for response in responses.as_array().unwrap() {
            if response["error"]["code"] != -32602 {
                callable.insert(text(&response["id"]).to_owned());
            }
        }
    }
    callable
}

#[tokio::test]
async fn the_listed_and_the_callable_tools_follow_the_flags() {
    let gateway = Gateway::start().await;
    let combinations: Vec<_> = (0..1 << FLAG_COUNT).map(Flags::from_bits).collect();
    let agents: Value = combinations
        .iter()
        .enumerate()
        .map(|(index, flags)| (format!("a{index:03}"), flags.agent_config()))
        .collect();
    let skills = json!({"one": {"description": "One", "source": "export default () => 1"}});
    let workspace = json!({"agents": agents, "skills": skills});
    let created = gateway.admin("PUT workspaces/acme", workspace).await;

    let built_in_tools = Vec::from_iter(toolgate::harness::all_built_in_tools());
    for (key, flags) in created["keys"].as_array().unwrap().iter().zip(combinations) {
        let agent = Agent::from(key);
        let expected = flags.expected_tools();
        let listed = BTreeSet::from_iter(agent.all_tools().await);
        assert_eq!(listed, expected, "{}", key["agent"]);
        let callable = callable_tools(&agent, &built_in_tools).await;
        assert_eq!(callable, expected, "{}", key["agent"]);
    }
}

#[tokio::test]
async fn every_agent_has_the_free_tools_unless_it_excludes_them() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let workspace = json!({"connections": {"api": source(&upstream.url)}});
    gateway.admin("PUT workspaces/acme", workspace).await;
    let config = json!({"tools": ["connection_api_get"], "always_ask": ["escalate_*"]});
    let agent = gateway.agent("bot", config).await;
    let (for_held_calls, others): (Vec<_>, Vec<_>) = agent
        .all_tools()
        .await
        .into_iter()
        .partition(|name| name.starts_with("agnt_call_"));
    assert_eq!(for_held_calls, ["agnt_call_result", "agnt_call_withdraw"]);
    assert_eq!(others[1..], *DEFAULT_TOOLS);
    let bare = gateway
        .agent(
            "bare",
            json!({"exclude_tools": ["agnt_*"], "budget": {"cents_per_day": 0}}),
        )
        .await;
    assert_eq!(bare.all_tools().await, ["escalate_to_human"]);
    let outcome = bare
        .call("escalate_to_human", json!({"question": "Why?"}))
        .await;
    assert!(outcome.is_success());
    agent.get_item("1").await;
    agent.call("connection_api_get", json!({})).await;
    let recent = agent.call("agnt_usage_recent", json!({})).await.json();
    assert_eq!(
        column(recent["items"].as_array().unwrap(), "error_code"),
        json!(["INVALID_ARGUMENTS", null])
    );
}
