//! Which of its workspace's files an agent may read and write.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::wildcards::matches_wildcards;
use super::{Decode, Reader};

const MAX_PATTERNS: usize = 1_000;
const MAX_PATTERN_LEN: usize = 1_000;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct FileAccess {
    /// The files that the agent may read, such as `reports/*`. By default it reads all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read: Option<Vec<FilePattern>>,
    /// The names that it may create and replace. By default it creates any, and replaces only what it has uploaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write: Option<Vec<FilePattern>>,
}

impl FileAccess {
    pub fn may_read(&self, name: &str) -> bool {
        allows(self.read.as_deref(), name)
    }

    pub fn may_write(&self, name: &str) -> bool {
        allows(self.write.as_deref(), name)
    }
}

fn allows(patterns: Option<&[FilePattern]>, name: &str) -> bool {
    patterns.is_none_or(|patterns| {
        patterns
            .iter()
            .any(|pattern| matches_wildcards(&pattern.0, name))
    })
}

impl Decode for FileAccess {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let access = Self {
                read: fields.never_empty("read"),
                write: fields.never_empty("write"),
            };
            let is_too_long = |patterns: &[FilePattern]| patterns.len() > MAX_PATTERNS;
            if access.read.as_deref().is_some_and(is_too_long)
                || access.write.as_deref().is_some_and(is_too_long)
            {
                return fields.fail(format!(
                    "`read` and `write` hold at most {MAX_PATTERNS} patterns each"
                ));
            }
            Some(access)
        })
    }
}

/// A file's name in which `*` stands for any run of characters, slashes too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FilePattern(Box<str>);

impl FilePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Decode for FilePattern {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, |text| {
            // Trimmed in the same way as a file's name.
            let text = text.trim().trim_start_matches("./").trim_start_matches('/');
            if !(1..=MAX_PATTERN_LEN).contains(&text.len())
                || text.contains(|letter: char| letter.is_control() || letter == '\\')
            {
                return Err(format!(
                    "expected a pattern such as `reports/*`, of at most {MAX_PATTERN_LEN} bytes and with no backslash"
                ));
            }
            // A folder matches everything in it.
            if text.ends_with('/') {
                return Ok(Self(format!("{text}*").into()));
            }
            Ok(Self(text.into()))
        })
    }
}
