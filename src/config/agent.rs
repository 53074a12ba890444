//! An agent's config, and the patterns with which it picks tools.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Decode, RateLimit, Reader};
use crate::json::clip;

const DEFAULT_PER_SECOND: u32 = 1_000;
const MAX_PATTERNS: usize = 20_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    #[serde(default)]
    pub tools: Vec<NamePattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude_tools: Vec<NamePattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// Lists two tools that find and call the picked ones, in their place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tool_search: bool,
    pub enabled: bool,
}

impl Agent {
    pub fn picks(&self, tool: &str) -> bool {
        self.tools.iter().any(|pattern| pattern.matches(tool)) && !self.excludes(tool)
    }

    pub fn excludes(&self, tool: &str) -> bool {
        self.exclude_tools.iter().any(|pattern| pattern.matches(tool))
    }

    pub fn rate(&self) -> RateLimit {
        self.rate_limit.clone().unwrap_or_else(|| RateLimit::of(DEFAULT_PER_SECOND))
    }
}

impl Decode for Agent {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            fields.unsupported(&["always_ask", "approval_wait_seconds", "budget", "workspace_db"]);
            fields.unsupported(&["code_execution", "memory_enabled", "observability_enabled"]);
            let agent = Self {
                tools: fields.or_default("tools"),
                exclude_tools: fields.or_default("exclude_tools"),
                rate_limit: fields.optional("rate_limit"),
                tool_search: fields.or_default("tool_search"),
                enabled: fields.optional("enabled").unwrap_or(true),
            };
            if agent.tools.len() + agent.exclude_tools.len() > MAX_PATTERNS {
                return fields.fail(format!("an agent may have at most {MAX_PATTERNS} tool names and patterns"));
            }
            Some(agent)
        })
    }
}

/// A tool name in which `*` stands for any run of characters.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NamePattern(Box<str>);

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The text before the first `*`, with which every match starts.
    pub fn stem(&self) -> &str {
        self.0.split('*').next().unwrap_or_default()
    }

    pub fn matches(&self, name: &str) -> bool {
        let Some((first, rest)) = self.0.split_once('*') else { return *self.0 == *name };
        let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
        let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
        between.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
    }

    /// Whether any name that starts with `prefix` could match.
    pub fn may_reach(&self, prefix: &str) -> bool {
        self.stem().starts_with(prefix) || (self.0.contains('*') && prefix.starts_with(self.stem()))
    }
}

impl Decode for NamePattern {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, |text| {
            let legal = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'*');
            if (1..=128).contains(&text.len()) && text.bytes().all(legal) {
                return Ok(Self(text.into()));
            }
            Err(format!(
                "`{}` can match no tool: names hold only a-z, 0-9 and _, and * is the wildcard",
                clip(text, 80)
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_run() {
        let matches = |pattern: &str, name| NamePattern(pattern.into()).matches(name);
        assert!(matches("*", "a") && matches("a_*", "a_") && matches("*_get_*_id", "x_get_user_id"));
        assert!(!matches("a", "ab") && !matches("a*a", "a") && !matches("*b*c*", "cb"));
    }
}
