//! Gives each of an agent's tools the policy that decides its calls.

use std::sync::Arc;

use foldhash::HashMap;

use super::Toolset;
use crate::config::{self, is_built_in};
use crate::json::Json;
use crate::rules::{Policy, Rule, after_key};
use crate::workspace::skills::{RUN_SCRIPT_TOOL, RUN_SKILL_TOOL};

/// They are not read-only, yet `writes` leaves them alone. Each only makes calls that are decided by themselves, asks a person
/// or takes a call back.
const NO_WRITES: [&str; 6] = [
    RUN_SCRIPT_TOOL,
    RUN_SKILL_TOOL,
    "agnt_tools_call",
    "agnt_call_withdraw",
    "agnt_request_config_change",
    "escalate_to_human",
];

/// Whether the tool can be suspended at a call of its own.
pub fn makes_calls(tool: &str) -> bool {
    matches!(tool, RUN_SKILL_TOOL | RUN_SCRIPT_TOOL | "agnt_files_upload")
}

/// `tools` are each tool's toolset, and its index there.
pub fn policies<'a>(
    agent: &config::Agent,
    tools: impl Iterator<Item = (&'a Toolset, usize)>,
) -> HashMap<Arc<str>, Policy> {
    let rules = Rule::compile_all(agent);
    let policy_of = |(toolset, index): (&Toolset, usize)| {
        let tool = &toolset.tools[index];
        let is_write = || !NO_WRITES.contains(&&*tool.name) && !toolset.is_read_only(index);
        // Copying the arguments costs more than the rules do, so that is done only where it can matter.
        let sets = |path: &str| match tool.handler.as_sent(Json::EMPTY_OBJECT) {
            Ok(serde_json::Value::Object(presets)) if !is_built_in(&tool.name) => {
                presets.keys().any(|key| after_key(path, key).is_some())
            }
            _ => true,
        };
        Some((
            Arc::clone(&tool.name),
            Policy::of(agent, &rules, &tool.name, is_write, sets)?,
        ))
    };
    tools.filter_map(policy_of).collect()
}
