//! An MCP server: where it is, and how its tools are named and kept current.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::{config_object, properties};
use super::source::normalize_prefix;
use super::{Auth, Decode, Fields, HttpUrl, Process, Reader, Slug, Source, default_true};

const DEFAULT_REFRESH_SECONDS: u32 = 300;
const MAX_REFRESH_SECONDS: u32 = 86_400;
const MAX_PREFIX_LEN: usize = 40;

/// An MCP server, at a `url` or run by a `command`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct McpServer {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<HttpUrl>,
    #[serde(flatten)]
    pub process: Process,
    /// In place of the slug in its tools' names. It may be empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[a-z0-9_-]{0,40}$"))]
    pub prefix: Option<String>,
    /// Changed tools wait until a person accepts them.
    #[schemars(default = "default_true")]
    pub pinning: bool,
    /// Lists its tools with repaired schemas, where clients would refuse the originals. Calls are validated against the
    /// repaired schemas either way.
    #[schemars(default = "default_true")]
    pub repair_schemas: bool,
    /// How often its list of tools is fetched.
    #[schemars(range(min = 1, max = MAX_REFRESH_SECONDS), default, extend("default" = DEFAULT_REFRESH_SECONDS))]
    pub refresh_seconds: u32,
    #[serde(flatten)]
    #[schemars(schema_with = "shared_keys_schema")]
    pub source: Source,
}

/// The keys that [`Source::shared_keys`] reads: all but those about a spec.
fn shared_keys_schema(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = Source::json_schema(generator);
    schema.remove("required");
    for key in ["openapi", "base_url", "allowed_hosts"] {
        properties(&mut schema).shift_remove(key);
    }
    schema
}

impl McpServer {
    /// Whether `other` is the same server, perhaps under other settings.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.url == other.url
            && self.process.command == other.process.command
            && self.process.args == other.process.args
    }

    /// What every tool name of the server starts with.
    pub fn prefix(&self, slug: &Slug) -> String {
        match self.prefix.as_deref().unwrap_or(slug.as_str()) {
            "" => String::new(),
            word => normalize_prefix(format!("{word}_")),
        }
    }
}

/// Whether a tool's name, or a prefix, belongs to a provider other than remote servers.
pub fn is_reserved(name: &str) -> bool {
    is_built_in(name)
        || ["data_", "connection_"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

pub fn is_built_in(name: &str) -> bool {
    name == "escalate_to_human" || name.starts_with("agnt_")
}

/// A user's own variable is stored and connected as a pasted key is, so `auth` says that.
fn fit_to_command(process: &Process, source: &mut Source, fields: &mut Fields<'_>) -> Option<()> {
    const PER_USER: Auth = Auth::Bearer { per_user: true };
    if fields.has("url") {
        return fields.fail("give `url` or `command`, and not both");
    }
    let has_auth = ![Auth::None, PER_USER].contains(&source.auth) || source.secrets.auth.is_some();
    if has_auth || !source.headers.is_empty() {
        return fields
            .fail("a `command` gets its secrets in `env`, and has no `auth` or `headers`");
    }
    source.auth = match process.users_variable() {
        Some(_) => PER_USER,
        None => Auth::None,
    };
    Some(())
}

impl Decode for McpServer {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let parse_prefix = |text: &str| {
            let is_legal = text
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'));
            if is_legal && text.len() <= MAX_PREFIX_LEN {
                return Ok(text.trim_end_matches('_').to_owned());
            }
            Err(format!(
                "a prefix is up to {MAX_PREFIX_LEN} of a-z, 0-9, _ and -"
            ))
        };
        reader.object(value, |fields| {
            let url = fields.optional("url");
            let (process, env_secrets) = Process::from_fields(fields);
            let prefix = fields.with("prefix", |value, reader| reader.parsed(value, parse_prefix));
            let pinning = fields.optional("pinning").unwrap_or(true);
            let repair_schemas = fields.optional("repair_schemas").unwrap_or(true);
            let refresh_seconds = fields
                .integer("refresh_seconds", 1..=MAX_REFRESH_SECONDS)
                .unwrap_or(DEFAULT_REFRESH_SECONDS);
            let mut source = Source::shared_keys(fields);
            source.secrets.env = env_secrets;
            if process.command.is_some() {
                fit_to_command(&process, &mut source, fields)?;
            } else if !fields.has("url") {
                return fields.fail("`url` is required, or else `command`");
            } else if process != Process::default() {
                return fields
                    .fail("`args`, `env`, `cwd`, `sandbox` and `idle_seconds` need a `command`");
            }
            Some(Self {
                url,
                process,
                prefix,
                pinning,
                repair_schemas,
                refresh_seconds,
                source,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_server_round_trips() {
        let overrides =
            json!({"a": {"arguments": {"n": 1.50}, "cost_cents": 0.25, "timeout_seconds": 3}});
        let written = json!({"url": "https://mcp.example/mcp", "prefix": "", "cost_cents": 0.0001, "timeout_seconds": 9,
            "rate_limit": {"per_second": 0.5, "burst": 2}, "auth": {"type": "oauth2"}, "overrides": overrides});
        let (server, diagnostics) = Reader::read::<McpServer>(&written, "");
        assert_eq!(diagnostics, []);
        assert_eq!(
            serde_json::from_str::<Option<McpServer>>(&json!(server).to_string()).unwrap(),
            server
        );
    }
}
