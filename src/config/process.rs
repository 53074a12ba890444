//! An MCP server that toolgate runs as a program: its command, its environment and its sandbox.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Component, Path};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::{Decode, Fields, Reader, Secret, default_true, is_default};

const DEFAULT_MEMORY_MB: u32 = 1_024;
const DEFAULT_PROCESSES: u32 = 512;
const DEFAULT_IDLE_SECONDS: u32 = 300;
/// Of all its keys together, with their secrets. Linux takes 128 KB in one environment variable.
const MAX_LEN: usize = 64 << 10;

/// Only the operator sets these keys.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(inline)]
pub struct Process {
    /// In place of `url`: a program on toolgate's `PATH`, or its absolute path. It speaks MCP on its standard input and output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, Variable>,
    /// The folder in which it starts, which its sandbox must have. By default its home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<AbsolutePath>,
    #[serde(skip_serializing_if = "is_default")]
    pub sandbox: SandboxSetting,
    /// How long the program runs on after its last call.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 86_400), extend("default" = DEFAULT_IDLE_SECONDS))]
    pub idle_seconds: Option<u32>,
}

impl Process {
    /// Also returns the secrets of `env`.
    pub(super) fn from_fields(fields: &mut Fields<'_>) -> (Self, BTreeMap<String, Secret>) {
        let given: Option<BTreeMap<_, (Variable, Option<Secret>)>> =
            fields.with("env", |value, reader| reader.entries(value, variable_name));
        let mut env = BTreeMap::new();
        let mut secrets = BTreeMap::new();
        for (name, (variable, secret)) in given.unwrap_or_default() {
            secrets.extend(secret.map(|secret| (name.clone(), secret)));
            env.insert(name, variable);
        }
        let process = Self {
            command: fields.optional("command"),
            args: fields.or_default("args"),
            env,
            cwd: fields.optional("cwd"),
            sandbox: fields.or_default("sandbox"),
            idle_seconds: fields.integer("idle_seconds", 1..=86_400),
        };
        let text = serde_json::json!([process, secrets]).to_string();
        if text.len() > MAX_LEN || text.contains(r"\u0000") {
            fields.fail::<()>(
                "`command`, `args`, `env` and `sandbox` hold at most 64 KB together, and no NUL",
            );
        }
        if process
            .env
            .values()
            .filter(|variable| variable.is_per_user())
            .count()
            > 1
        {
            fields.fail::<()>("`env` has at most one variable with `per_user`");
        }
        (process, secrets)
    }

    /// The variable that holds each user's own secret.
    pub fn users_variable(&self) -> Option<&str> {
        let (name, _) = self
            .env
            .iter()
            .find(|(_, variable)| variable.is_per_user())?;
        Some(name)
    }

    /// Whether that variable's secret is masked in the server's results.
    pub fn masks(&self, name: &str) -> bool {
        matches!(
            self.env.get(name),
            Some(Variable::Secret { masked: true, .. })
        )
    }

    pub fn has_secret(&self, name: &str) -> bool {
        matches!(self.env.get(name), Some(Variable::Secret { .. }))
    }

    pub fn idle_time(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.idle_seconds.unwrap_or(DEFAULT_IDLE_SECONDS).into())
    }
}

fn variable_name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.contains(['=', '.']) || text.contains(char::is_whitespace) {
        return Err("not the name of an environment variable".into());
    }
    Ok(text.to_owned())
}

/// An environment variable: its text, or `{secret: ...}`, which is shown as `{}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Variable {
    Text(String),
    Secret {
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        per_user: bool,
        #[serde(default = "default_true", skip_serializing_if = "Clone::clone")]
        masked: bool,
    },
}

impl Variable {
    fn is_per_user(&self) -> bool {
        matches!(self, Self::Secret { per_user: true, .. })
    }
}

impl JsonSchema for Variable {
    fn schema_name() -> Cow<'static, str> {
        "Variable".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let secret = generator.subschema_for::<Secret>();
        let per_user = json_schema!({"type": "boolean", "description": "Each user gives a secret of their own, and gets a process of their own."});
        let masked = json_schema!({"type": "boolean", "default": true, "description": "It is masked in the server's results."});
        json_schema!({"anyOf": [
            {"type": "string"},
            {"type": "object", "properties": {"secret": secret, "per_user": per_user, "masked": masked}, "additionalProperties": false},
        ]})
    }
}

impl Decode for (Variable, Option<Secret>) {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        match value {
            Value::Object(_) => reader.object(value, |fields| {
                let per_user = fields.never_empty("per_user").unwrap_or_default();
                let masked = fields.never_empty("masked").unwrap_or(true);
                Some((
                    Variable::Secret { per_user, masked },
                    fields.optional("secret"),
                ))
            }),
            Value::Bool(_) | Value::Number(_) => Some((Variable::Text(value.to_string()), None)),
            _ => Some((Variable::Text(String::decode(value, reader)?), None)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum SandboxSetting {
    /// With `false`, the program can do all that toolgate can.
    Switch(bool),
    On(Sandbox),
}

impl Default for SandboxSetting {
    fn default() -> Self {
        Self::On(Sandbox::default())
    }
}

impl SandboxSetting {
    /// `None` if the program is not confined.
    pub fn settings(&self) -> Option<Sandbox> {
        match self {
            Self::Switch(is_on) => is_on.then(Sandbox::default),
            Self::On(sandbox) => Some(sandbox.clone()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Sandbox {
    /// The files and folders that it may read, besides the system's programs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<AbsolutePath>,
    /// Those that it may also change, besides its own home.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub write: Vec<AbsolutePath>,
    /// With `false` it reaches nothing. Otherwise the address policy applies.
    pub network: bool,
    /// For all of its processes together.
    #[schemars(range(min = 16, max = 1_048_576))]
    pub memory_mb: u32,
    /// Threads count too.
    #[schemars(range(min = 8, max = 100_000))]
    pub processes: u32,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            read: Vec::new(),
            write: Vec::new(),
            network: true,
            memory_mb: DEFAULT_MEMORY_MB,
            processes: DEFAULT_PROCESSES,
        }
    }
}

impl Decode for SandboxSetting {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        if !value.is_object() {
            let is_on = bool::decode(value, reader)?;
            return Some(if is_on {
                Self::default()
            } else {
                Self::Switch(false)
            });
        }
        reader.object(value, |fields| {
            Some(Self::On(Sandbox {
                read: fields.or_default("read"),
                write: fields.or_default("write"),
                network: fields.never_empty("network").unwrap_or(true),
                memory_mb: fields
                    .integer("memory_mb", 16..=1_048_576)
                    .unwrap_or(DEFAULT_MEMORY_MB),
                processes: fields
                    .integer("processes", 8..=100_000)
                    .unwrap_or(DEFAULT_PROCESSES),
            }))
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(example = &"/srv/notes")]
pub struct AbsolutePath(#[schemars(pattern("^/"))] String);

impl AsRef<Path> for AbsolutePath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl Decode for AbsolutePath {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, |text| {
            let path = Path::new(text);
            if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
                return Err("expected a path that starts with /, and has no `..`".into());
            }
            Ok(Self(text.to_owned()))
        })
    }
}
