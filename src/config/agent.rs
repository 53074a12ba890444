//! An agent's config.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rules::Rules;
use super::schema::config_object;
use super::server::is_built_in;
use super::source::MAX_WAIT_SECONDS;
use super::{
    Budget, CodeExecution, Decode, FileAccess, HttpUrl, NamePattern, RateLimit, Reader, Redact,
    Rule, Slug, Verdict, WorkspaceDb, default_true, is_default,
};

const DEFAULT_PER_SECOND: u32 = 1_000;
const MAX_PATTERNS: usize = 20_000;
/// Some clients give up on a call after five seconds, and their model must learn before then that a person was asked.
const DEFAULT_APPROVAL_WAIT_SECONDS: u32 = 3;
pub const DEFAULT_APPROVAL_EXPIRY_SECONDS: u32 = 86_400;
const MAX_APPROVAL_WAIT_SECONDS: u32 = 45;
const MAX_APPROVAL_EXPIRY_SECONDS: u32 = 30 * 86_400;
/// OpenAI's API rejects a request with more tools than this.
const COMMON_TOOL_LIMIT: usize = 128;
const MAX_WARNINGS_PER_LIST: usize = 20;
/// About the 25,000 tokens past which clients refuse a result.
const DEFAULT_RESULT_KB: u32 = 100;
/// The most that an upstream may send. As a limit, it stands for none.
const MAX_RESULT_KB: u32 = 16 << 10;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object, extend("type" = ["object", "null"]))]
pub struct Agent {
    /// The tools that the agent may call.
    #[serde(default)]
    pub tools: Vec<NamePattern>,
    /// Tools that it may not call, even if `tools` selects them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude_tools: Vec<NamePattern>,
    /// Tools whose calls need a person's approval.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub always_ask: Vec<NamePattern>,
    /// What happens to a call that no rule matches, unless its tool is known to be read-only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub writes: Verdict,
    /// The first that matches a call decides it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
    /// What is masked in its results.
    #[serde(default, skip_serializing_if = "Redact::is_empty")]
    pub redact: Redact,
    /// The model gets a preview of a larger result, and can read that in parts. The maximum turns this off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_RESULT_KB), extend("default" = DEFAULT_RESULT_KB))]
    pub max_result_kb: Option<u32>,
    /// The prompts of MCP servers that it may get.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompts: Vec<NamePattern>,
    /// The MCP servers whose resources it may read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<Slug>,
    /// Lets MCP servers use its client's model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sampling: bool,
    /// Passes on what MCP servers log during its calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub logs: bool,
    /// How long a call waits for approval before the agent is told to repeat it later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_APPROVAL_WAIT_SECONDS), extend("default" = DEFAULT_APPROVAL_WAIT_SECONDS))]
    pub approval_wait_seconds: Option<u32>,
    /// After how long a call fails with `STILL_RUNNING`, and goes on. By default that is 45 if any of the agent's tools has a
    /// timeout of more than 55 seconds, and otherwise never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_WAIT_SECONDS))]
    pub call_wait_seconds: Option<u32>,
    /// How long an approval can be decided and used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_APPROVAL_EXPIRY_SECONDS), extend("default" = DEFAULT_APPROVAL_EXPIRY_SECONDS))]
    pub approval_expiry_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "Budget::is_unlimited")]
    pub budget: Budget,
    /// What each of its users may spend.
    #[serde(default, skip_serializing_if = "Budget::is_unlimited")]
    pub user_budget: Budget,
    /// Lets the workspace's members sign in to it from an MCP client.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sign_in: bool,
    /// Lets a member approve a call of their own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_self_approval: bool,
    /// The application's page that confirms who has connected an account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connect_return_url: Option<HttpUrl>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// Lists two tools that find and call the selected ones, in their place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tool_search: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub workspace_db: WorkspaceDb,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: FileAccess,
    #[serde(default, skip_serializing_if = "is_default")]
    pub code_execution: CodeExecution,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub memory_enabled: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observability_enabled: bool,
    /// Keeps the start of each call's arguments and result in its usage row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub record_payloads: bool,
    #[schemars(default = "default_true")]
    pub enabled: bool,
}

impl Agent {
    pub fn with_whole_results() -> Self {
        Self {
            max_result_kb: Some(MAX_RESULT_KB),
            ..Self::default()
        }
    }

    pub fn selects(&self, tool: &str) -> bool {
        self.tools.iter().any(|pattern| pattern.matches(tool)) && !self.excludes(tool)
    }

    pub fn excludes(&self, tool: &str) -> bool {
        self.exclude_tools
            .iter()
            .any(|pattern| pattern.matches(tool))
    }

    pub fn requires_approval(&self, tool: &str) -> bool {
        self.always_ask.iter().any(|pattern| pattern.matches(tool))
    }

    /// What a write gets that is past its rule's `up_to`.
    pub fn verdict_past_limit(&self) -> Verdict {
        self.writes.max(Verdict::Ask)
    }

    /// Whether any of its calls can wait for a person.
    pub fn may_ask(&self) -> bool {
        let asks = |rule: &Rule| {
            rule.then == Verdict::Ask
                || (rule.up_to.is_some() && self.verdict_past_limit() == Verdict::Ask)
        };
        !self.always_ask.is_empty() || self.writes == Verdict::Ask || self.rules.iter().any(asks)
    }

    /// In bytes. `None` if results are never cut.
    pub fn max_result_len(&self) -> Option<usize> {
        let kb = self.max_result_kb.unwrap_or(DEFAULT_RESULT_KB);
        (kb < MAX_RESULT_KB).then_some((kb as usize) << 10)
    }

    /// This agent, with the same tools and guards after each tool in `renamed` has got its new name.
    pub fn with_renamed_tools(&self, renamed: &BTreeMap<String, String>) -> Self {
        let mut agent = self.clone();
        let own_lists = [
            &mut agent.tools,
            &mut agent.exclude_tools,
            &mut agent.always_ask,
        ];
        let of_rules = agent.rules.iter_mut().map(|rule| &mut rule.tools);
        for list in own_lists.into_iter().chain(of_rules) {
            let has = |name: &str| list.iter().any(|pattern| pattern.matches(name));
            let missing = renamed.iter().filter(|(old, new)| has(old) && !has(new));
            let missing: Vec<_> = missing
                .map(|(_, new)| NamePattern(new.as_str().into()))
                .collect();
            list.retain(|pattern| !renamed.contains_key(pattern.as_str()));
            list.extend(missing);
        }
        // A pattern may match a new name and not the old one.
        for (old, new) in renamed {
            if agent.selects(new) && !self.selects(old) {
                agent.exclude_tools.push(NamePattern(new.as_str().into()));
            }
        }
        agent
    }

    /// This agent without the tools `names`. One that a pattern selects is excluded.
    pub fn without_tools(&self, names: &HashSet<&str>) -> Self {
        let mut agent = self.clone();
        agent
            .tools
            .retain(|pattern| !names.contains(pattern.as_str()));
        let mut selected: Vec<_> = names.iter().filter(|name| agent.selects(name)).collect();
        selected.sort();
        let excluded = selected.into_iter().map(|name| NamePattern((*name).into()));
        agent.exclude_tools.extend(excluded);
        agent
    }

    /// Returns warnings about likely mistakes. `tools` are the tools that the agent ends up with.
    pub fn warnings(&self, tools: &HashSet<&str>) -> Vec<String> {
        let mut warnings = Vec::new();

        let unmatched = self.tools.iter().filter(|pattern| {
            // `tools` does not select built-in tools, so they must not hide that `*` matches nothing else.
            let ignores_built_in = pattern.stem().is_empty();
            self.is_unmatched(pattern, tools, ignores_built_in)
        });
        for pattern in unmatched.take(MAX_WARNINGS_PER_LIST) {
            warnings.push(format!("`{}` matches no tool", pattern.0));
        }

        let unmatched = self
            .always_ask
            .iter()
            .filter(|pattern| self.is_unmatched(pattern, tools, false));
        for pattern in unmatched.take(MAX_WARNINGS_PER_LIST) {
            warnings.push(format!("`{}` in `always_ask` matches no tool", pattern.0));
        }

        let of_rules = self.rules.iter().flat_map(|rule| &rule.tools);
        let unmatched = of_rules.filter(|pattern| self.is_unmatched(pattern, tools, false));
        for pattern in unmatched.take(MAX_WARNINGS_PER_LIST) {
            warnings.push(format!("`{}` in `rules` matches no tool", pattern.0));
        }

        if tools.len() > COMMON_TOOL_LIMIT && !self.tool_search {
            let count = tools.len();
            warnings.push(format!(
                "it has {count} tools, and some models take at most {COMMON_TOOL_LIMIT}; see `tool_search`"
            ));
        }
        warnings
    }

    fn is_unmatched(
        &self,
        pattern: &NamePattern,
        tools: &HashSet<&str>,
        ignores_built_in: bool,
    ) -> bool {
        let text = pattern.as_str();
        if tools.contains(text) || self.excludes(text) {
            return false;
        }
        if !text.contains('*') {
            return true;
        }
        let is_match =
            |name: &&str| pattern.matches(name) && !(ignores_built_in && is_built_in(name));
        !tools.iter().any(is_match)
    }

    pub fn approval_wait(&self) -> Duration {
        let seconds = self
            .approval_wait_seconds
            .unwrap_or(DEFAULT_APPROVAL_WAIT_SECONDS);
        Duration::from_secs(seconds.into())
    }

    pub fn approval_expiry_seconds(&self) -> u32 {
        self.approval_expiry_seconds
            .unwrap_or(DEFAULT_APPROVAL_EXPIRY_SECONDS)
    }

    pub fn rate(&self) -> RateLimit {
        self.rate_limit
            .clone()
            .unwrap_or_else(|| RateLimit::of(DEFAULT_PER_SECOND))
    }
}

impl Decode for Agent {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            fields.refuse_empty("max_result_kb");
            let agent = Self {
                tools: fields.or_default("tools"),
                exclude_tools: fields.never_empty("exclude_tools").unwrap_or_default(),
                always_ask: fields.never_empty("always_ask").unwrap_or_default(),
                writes: fields.never_empty("writes").unwrap_or_default(),
                rules: fields.never_empty("rules").map(|Rules(rules)| rules).unwrap_or_default(),
                redact: fields.never_empty("redact").unwrap_or_default(),
                max_result_kb: fields.integer("max_result_kb", 1..=MAX_RESULT_KB),
                prompts: fields.or_default("prompts"),
                resources: fields.or_default("resources"),
                sampling: fields.or_default("sampling"),
                logs: fields.or_default("logs"),
                approval_wait_seconds: fields
                    .integer("approval_wait_seconds", 0..=MAX_APPROVAL_WAIT_SECONDS),
                call_wait_seconds: fields.integer("call_wait_seconds", 1..=MAX_WAIT_SECONDS),
                approval_expiry_seconds: fields
                    .integer("approval_expiry_seconds", 1..=MAX_APPROVAL_EXPIRY_SECONDS),
                budget: fields.never_empty("budget").unwrap_or_default(),
                user_budget: fields.never_empty("user_budget").unwrap_or_default(),
                sign_in: fields.or_default("sign_in"),
                allow_self_approval: fields.or_default("allow_self_approval"),
                connect_return_url: fields.optional("connect_return_url"),
                rate_limit: fields.optional("rate_limit"),
                tool_search: fields.or_default("tool_search"),
                workspace_db: fields.or_default("workspace_db"),
                files: fields.never_empty("files").unwrap_or_default(),
                code_execution: fields.or_default("code_execution"),
                memory_enabled: fields.or_default("memory_enabled"),
                observability_enabled: fields.or_default("observability_enabled"),
                record_payloads: fields.or_default("record_payloads"),
                enabled: fields.never_empty("enabled").unwrap_or(true),
            };
            let pattern_count = agent.tools.len()
                + agent.exclude_tools.len()
                + agent.always_ask.len()
                + agent.prompts.len()
                + agent.resources.len();
            if pattern_count > MAX_PATTERNS {
                return fields.fail(format!(
                    "an agent may have at most {MAX_PATTERNS} tool names and patterns, its prompts and resources included"
                ));
            }
            Some(agent)
        })
    }
}
