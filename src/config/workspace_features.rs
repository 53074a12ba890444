//! What an agent may do with its workspace's database and skills, and how much a workspace may store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::auth::local_only;
use super::schema::{config_object, text_or_file};
use super::source::{DEFAULT_TIMEOUT_SECONDS, MAX_WAIT_SECONDS};
use super::{Decode, Reader, Slug};

const MAX_SKILL_LEN: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct WorkspaceDb {
    pub enabled: bool,
    pub read_only: bool,
    pub allow_apply_migration: bool,
    #[schemars(range(min = 1, max = MAX_WAIT_SECONDS))]
    pub timeout_seconds: u32,
}

impl Default for WorkspaceDb {
    fn default() -> Self {
        Self {
            enabled: false,
            read_only: false,
            allow_apply_migration: true,
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
        }
    }
}

impl WorkspaceDb {
    pub fn may_write(&self) -> bool {
        self.enabled && !self.read_only
    }
}

impl Decode for WorkspaceDb {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                enabled: fields.or_default("enabled"),
                read_only: fields.never_empty("read_only").unwrap_or_default(),
                allow_apply_migration: fields.never_empty("allow_apply_migration").unwrap_or(true),
                timeout_seconds: fields
                    .integer("timeout_seconds", 1..=MAX_WAIT_SECONDS)
                    .unwrap_or(DEFAULT_TIMEOUT_SECONDS),
            })
        })
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct CodeExecution {
    pub enabled: bool,
    /// The workspace's skills that the agent may run.
    pub skills: Vec<Slug>,
    /// Lets the model run code of its own.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub scripts: bool,
}

impl Decode for CodeExecution {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                enabled: fields.or_default("enabled"),
                skills: fields.or_default("skills"),
                scripts: fields.or_default("scripts"),
            })
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct Skill {
    pub description: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    pub input_schema: Option<Value>,
    #[schemars(default, range(min = 1, max = MAX_WAIT_SECONDS), extend("default" = DEFAULT_TIMEOUT_SECONDS))]
    pub timeout_seconds: u32,
    /// A TypeScript module.
    #[schemars(schema_with = "text_or_file")]
    pub source: String,
}

impl Decode for Skill {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let description = fields.required::<String>("description");
            let input_schema = fields.optional("input_schema");
            let timeout_seconds = fields
                .integer("timeout_seconds", 1..=MAX_WAIT_SECONDS)
                .unwrap_or(DEFAULT_TIMEOUT_SECONDS);
            if !fields.has("source") {
                fields.fail::<()>("`source` is required");
            }
            let source = fields.with("source", |value, reader| match value.get("file") {
                Some(_) => reader.fail(local_only("file")),
                None => reader.parsed(value, |text| match text.len() {
                    ..=MAX_SKILL_LEN => Ok(text.to_owned()),
                    _ => Err(format!("a skill is at most {} MB", MAX_SKILL_LEN >> 20)),
                }),
            });
            Some(Self {
                description: description?,
                input_schema,
                timeout_seconds,
                source: source?,
            })
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Quotas {
    #[schemars(range(max = u32::MAX))]
    pub database_mb: u32,
    #[schemars(range(max = u32::MAX))]
    pub files_mb: u32,
    /// The size of its config as it is stored, with its specs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = u32::MAX), extend("default" = Quotas::DEFAULT_CONFIG_MB))]
    pub config_mb: Option<u32>,
    /// The calls that are kept for their callers' repeats, with their results.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = u32::MAX), extend("default" = Quotas::DEFAULT_STORED_CALLS_MB))]
    pub stored_calls_mb: Option<u32>,
}

impl Quotas {
    pub const DEFAULT_CONFIG_MB: u32 = 256;
    pub const DEFAULT_STORED_CALLS_MB: u32 = 1_024;

    pub fn stored_calls_mb(&self) -> u32 {
        self.stored_calls_mb
            .unwrap_or(Self::DEFAULT_STORED_CALLS_MB)
    }
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            database_mb: 1_024,
            files_mb: 10_240,
            config_mb: None,
            stored_calls_mb: None,
        }
    }
}

impl Decode for Quotas {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let defaults = Self::default();
            let database_mb = fields.integer("database_mb", 0..=u32::MAX);
            let files_mb = fields.integer("files_mb", 0..=u32::MAX);
            Some(Self {
                database_mb: database_mb.unwrap_or(defaults.database_mb),
                files_mb: files_mb.unwrap_or(defaults.files_mb),
                config_mb: fields.integer("config_mb", 0..=u32::MAX),
                stored_calls_mb: fields.integer("stored_calls_mb", 0..=u32::MAX),
            })
        })
    }
}
