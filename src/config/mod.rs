//! The config file, its resources and their ids.
//!
//! Each resource is read by [`Decode`], which reports every error. It is stored through serde,
//! which does not validate, so a rule that is tightened later never makes a stored row unreadable.

mod agent;
mod auth;
mod budget;
mod condition;
pub mod credentials;
mod decode;
mod files;
mod guards;
mod http_url;
mod ids;
pub mod import;
mod leads;
mod login;
mod members;
mod money;
mod name_pattern;
mod path;
mod presets;
mod process;
mod rate;
mod redact;
mod rules;
mod schema;
mod server;
mod site;
mod source;
mod text_pattern;
mod webhook;
mod wildcards;
mod workspace_features;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use agent::{Agent, DEFAULT_APPROVAL_EXPIRY_SECONDS};
pub use auth::{Auth, ClientAuth, Flow, KeyLocation, OAuth, Secret, Secrets};
pub use budget::Budget;
pub use condition::{Condition, Operand};
pub use decode::{Decode, Diagnostic, Fields, Reader, number_text};
pub use files::{FileAccess, FilePattern};
pub use guards::GuardCheck;
pub use http_url::{HttpUrl, is_loopback, is_secure};
pub use ids::{AgentId, Digest, KeyScope, Slug, UserId, WorkspaceId, hex, random_token};
pub use leads::{FieldName, LeadList};
pub use login::Login;
pub use members::{Members, Role};
pub use money::Money;
pub use name_pattern::NamePattern;
pub use path::FieldPath;
pub use presets::{PRESETS, Preset};
pub use process::{Process, Sandbox, Variable};
pub use rate::RateLimit;
pub use redact::{ReadyPattern, Redact};
pub use rules::{GROUPS_KEY, Rule, USER_KEY, UpTo, Verdict, loosens_rules};
use schema::config_object;
pub use schema::{LOCAL_FORMS, schema};
pub use server::{McpServer, is_built_in, is_reserved};
pub use site::{FormTool, GatewayCall, Hints, Site, SiteTool};
pub use source::{HeaderSetting, Override, Source, SourceKind, Spec, is_long, is_reserved_header};
pub use text_pattern::TextPattern;
pub use webhook::{Event, Format, Webhook, signing_key};
pub use wildcards::matches_wildcards;
pub use workspace_features::{CodeExecution, Quotas, Skill, WorkspaceDb};

const DEFAULT_LOW_CREDITS: Money = Money(100 * Money::SCALE);

#[derive(Debug, Default, Clone, JsonSchema)]
#[schemars(default, transform = config_object)]
pub struct Config {
    /// Where the people of every workspace sign in, unless it has a login of its own.
    pub login: Option<Login>,
    /// APIs that the operator pays for, and offers to workspaces.
    pub data_apis: BTreeMap<Slug, Source>,
    pub workspaces: BTreeMap<Slug, Workspace>,
}

#[derive(Debug, Default, Clone, JsonSchema)]
#[schemars(default, transform = config_object, extend("type" = ["object", "null"]))]
pub struct Workspace {
    // It is `None` when a write is about one of the children only.
    #[schemars(flatten, with = "WorkspaceSettings")]
    pub settings: Option<WorkspaceSettings>,
    /// Only the operator sets features and quotas, so they are kept when anyone else leaves them out.
    #[schemars(skip)]
    pub specifies_features: bool,
    #[schemars(skip)]
    pub specifies_quotas: bool,
    /// Where its people sign in, in place of the operator's login.
    pub login: Option<Login>,
    pub skills: BTreeMap<Slug, Skill>,
    pub connections: BTreeMap<Slug, Source>,
    pub mcp_servers: BTreeMap<Slug, McpServer>,
    pub agents: BTreeMap<Slug, Agent>,
    pub sites: BTreeMap<Slug, Site>,
    pub webhooks: BTreeMap<Slug, Webhook>,
    pub lead_lists: BTreeMap<Slug, LeadList>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkspaceSettings {
    /// The data APIs whose tools its agents may select.
    pub data_apis: Vec<Slug>,
    /// Optional features. Only the operator sets them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub features: BTreeSet<Feature>,
    /// The balance below which the event `credits.low` is sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "Money::amount_schema", extend("default" = DEFAULT_LOW_CREDITS))]
    pub low_credits_cents: Option<Money>,
    #[serde(skip_serializing_if = "is_default")]
    pub quotas: Quotas,
    /// The role of each address, pattern of addresses and `group:NAME`.
    #[serde(skip_serializing_if = "Members::is_empty")]
    pub members: Members,
}

fn default_true() -> bool {
    true
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl WorkspaceSettings {
    /// The balance below which credits count as low.
    pub fn low_credits(&self) -> Money {
        self.low_credits_cents.unwrap_or(DEFAULT_LOW_CREDITS)
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    Prospector,
}

impl Decode for Feature {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.word(value, &[("prospector", Self::Prospector)])
    }
}

impl Decode for Config {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                login: fields.optional("login"),
                data_apis: fields.or_default("data_apis"),
                workspaces: fields.or_default("workspaces"),
            })
        })
    }
}

impl Decode for Workspace {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                settings: Some(WorkspaceSettings {
                    data_apis: fields.or_default("data_apis"),
                    features: BTreeSet::from_iter(fields.or_default::<Vec<_>>("features")),
                    low_credits_cents: fields.optional("low_credits_cents"),
                    quotas: fields.or_default("quotas"),
                    members: fields.or_default("members"),
                }),
                specifies_features: fields.has("features"),
                specifies_quotas: fields.has("quotas"),
                login: fields.optional("login"),
                skills: fields.or_default("skills"),
                connections: fields.or_default("connections"),
                mcp_servers: fields.or_default("mcp_servers"),
                agents: fields.or_default("agents"),
                sites: fields.or_default("sites"),
                webhooks: fields.or_default("webhooks"),
                lead_lists: fields.or_default("lead_lists"),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::{DuplicateKeys, read_document};

    fn diagnostics(text: &str) -> Vec<String> {
        let (_, diagnostics) =
            Reader::read::<Config>(&read_document(text, DuplicateKeys::Refused).unwrap(), "");
        diagnostics.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn every_error_is_reported_with_its_key() {
        let text = "
workspaces:
  Acme: {}
  acme:
    agents:
      a: {tool: [x], approval_wait_seconds: 46, rate_limit: {per_second: 0}}
    connections:
      c: {openapi: {file: /etc/passwd}, cost_cents: 0.00001, auth: {type: bearer, secret: {env: HOME}}}
";
        let found = diagnostics(text);
        let expected = [
            "workspaces.Acme: `Acme` is not a slug",
            "workspaces.acme.connections.c.openapi.file: `file` is resolved by",
            "workspaces.acme.connections.c.auth.secret: `env` is resolved by",
            "workspaces.acme.connections.c.cost_cents: expected an amount of cents",
            "workspaces.acme.agents.a.approval_wait_seconds: expected a whole number from 0 to 45",
            "workspaces.acme.agents.a.rate_limit.per_second: expected a number",
            "workspaces.acme.agents.a.tool: unknown key; the nearest known key is `tools`",
        ];
        assert_eq!(found.len(), expected.len(), "{found:#?}");
        for (found, expected) in found.iter().zip(expected) {
            assert!(found.starts_with(expected), "{found}");
        }
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let text = "workspaces:\n  a:\n    agents:\n      empty:\n      b: {enabled: 'No', tools: one, rate_limit: {per_second: '5'}}";
        let (config, diagnostics) =
            Reader::read::<Config>(&read_document(text, DuplicateKeys::Refused).unwrap(), "");
        assert_eq!(diagnostics, []);
        let agents = &config.unwrap().workspaces["a"].agents;
        assert!(agents["empty"].enabled && !agents["b"].enabled);
        assert!(agents["b"].tools[0].matches("one"));
        assert_eq!(agents["b"].rate_limit.as_ref().unwrap().burst(), 10);
    }
}
