//! What is masked in an agent's results.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::{Decode, FieldPath, Reader, TextPattern};
use crate::json::nearest;

const MAX_FIELDS: usize = 200;
const MAX_PATTERNS: usize = 50;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Redact {
    /// Paths in a JSON result. In one, `*` stands for any characters of a key, and `**` for any number of keys.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<FieldPath>,
    /// Regular expressions, or the ready ones `card`, `email` and `key`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("examples" = [["card"]]))]
    pub patterns: Vec<TextPattern>,
}

#[derive(Clone, Copy)]
pub enum ReadyPattern {
    Card,
    Email,
    Key,
}

impl ReadyPattern {
    const NAMES: [(&str, Self); 3] = [
        ("card", Self::Card),
        ("email", Self::Email),
        ("key", Self::Key),
    ];

    pub fn of(pattern: &TextPattern) -> Option<Self> {
        let found = Self::NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(pattern.as_str()));
        found.map(|(_, ready)| *ready)
    }
}

impl Redact {
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.patterns.is_empty()
    }

    /// Whether it has every field and pattern of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        other.fields.iter().all(|field| self.fields.contains(field))
            && other
                .patterns
                .iter()
                .all(|pattern| self.patterns.contains(pattern))
    }
}

struct RedactedPattern(TextPattern);

impl Decode for RedactedPattern {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let pattern = TextPattern::decode(value, reader)?;
        let text = pattern.as_str();
        // As an expression, a misspelt name would mask only itself.
        let is_word = text
            .bytes()
            .all(|byte| byte.is_ascii_alphabetic() || b"_- ".contains(&byte));
        if is_word && ReadyPattern::of(&pattern).is_none() {
            let nearest =
                nearest(text, ReadyPattern::NAMES.map(|(name, _)| name)).unwrap_or_default();
            return reader.fail(format!(
                "the ready patterns are `card`, `email` and `key`, and the nearest is `{nearest}`. To mask this very text, write `({text})`"
            ));
        }
        Some(Self(pattern))
    }
}

impl Decode for Redact {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let count = |key: &str| value[key].as_array().map_or(0, Vec::len);
        if count("fields") > MAX_FIELDS || count("patterns") > MAX_PATTERNS {
            return reader.fail(format!(
                "it has at most {MAX_FIELDS} fields and {MAX_PATTERNS} patterns"
            ));
        }
        reader.object(value, |fields| {
            let patterns: Vec<_> = fields.never_empty("patterns").unwrap_or_default();
            Some(Self {
                fields: fields.never_empty("fields").unwrap_or_default(),
                patterns: patterns
                    .into_iter()
                    .map(|RedactedPattern(pattern)| pattern)
                    .collect(),
            })
        })
    }
}
