//! The patterns with which a config names tools.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::wildcards::matches_wildcards;
use super::{Decode, Reader};
use crate::json::truncate;

/// A tool name in which `*` stands for any run of characters.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamePattern(#[schemars(pattern("^[a-z0-9_*]{1,128}$"))] pub(super) Box<str>);

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The text before the first `*`, with which every match starts.
    pub fn stem(&self) -> &str {
        self.0.split('*').next().unwrap_or_default()
    }

    pub fn matches(&self, name: &str) -> bool {
        matches_wildcards(&self.0, name)
    }

    /// The source that alone can have this pattern's tools: the one with the longest of `prefixes` that it starts with.
    /// `None` if it starts with none, or is a whole name, which only one tool can have.
    pub fn source_among<'a>(&self, prefixes: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
        if !self.0.contains('*') {
            return None;
        }
        prefixes
            .into_iter()
            .filter(|prefix| !prefix.is_empty() && self.0.starts_with(prefix))
            .max_by_key(|prefix| prefix.len())
    }

    /// Whether any name that starts with `prefix` could match.
    pub fn may_match_prefix(&self, prefix: &str) -> bool {
        self.stem().starts_with(prefix) || (self.0.contains('*') && prefix.starts_with(self.stem()))
    }
}

/// For a pattern that was checked before it was stored.
impl From<String> for NamePattern {
    fn from(text: String) -> Self {
        Self(text.into())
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
                truncate(text, 80)
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_characters() {
        let matches = |pattern: &str, name| NamePattern(pattern.into()).matches(name);
        assert!(
            matches("*", "a") && matches("a_*", "a_") && matches("*_get_*_id", "x_get_user_id")
        );
        assert!(!matches("a", "ab") && !matches("a*a", "a") && !matches("*b*c*", "cb"));
    }
}
