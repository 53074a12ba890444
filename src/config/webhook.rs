//! A workspace's webhook endpoint, and the events that it can subscribe to.

use base64::prelude::*;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::{Decode, HttpUrl, Reader, Secret, Secrets};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct Webhook {
    /// The events that are sent to it.
    #[schemars(default, schema_with = "events_schema")]
    pub events: Vec<String>,
    #[schemars(default)]
    pub format: Format,
    /// Puts a held call's arguments in its event.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub include_arguments: bool,
    #[serde(skip)]
    #[schemars(!skip, flatten, with = "WebhookSecrets")]
    pub secrets: Secrets,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it is only described")]
struct WebhookSecrets {
    /// It is kept as a secret, because with chat services it is the credential.
    #[schemars(example = &"https://hooks.example/toolgate")]
    url: Option<Secret>,
    /// Signs each delivery. One is made if it is left out.
    #[schemars(example = &"whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA")]
    secret: Option<Secret>,
}

fn events_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": {"enum": Event::ALL.map(Event::name)}})
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "WebhookFormat")]
pub enum Format {
    #[default]
    Json,
    Slack,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    ApprovalPending,
    ApprovalRan,
    EscalationPending,
    ConfigRequestPending,
    ProposalPending,
    ToolsChanged,
    SourceUnauthorized,
    BudgetSpent,
    CreditsLow,
    /// Sent only to the one endpoint that an agent names.
    AgentMessage,
}

impl Event {
    pub const ALL: [Self; 10] = [
        Self::ApprovalPending,
        Self::ApprovalRan,
        Self::EscalationPending,
        Self::ConfigRequestPending,
        Self::ProposalPending,
        Self::ToolsChanged,
        Self::SourceUnauthorized,
        Self::BudgetSpent,
        Self::CreditsLow,
        Self::AgentMessage,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ApprovalPending => "approval.pending",
            Self::ApprovalRan => "approval.ran",
            Self::EscalationPending => "escalation.pending",
            Self::ConfigRequestPending => "config_request.pending",
            Self::ProposalPending => "proposal.pending",
            Self::ToolsChanged => "tools.changed",
            Self::SourceUnauthorized => "source.unauthorized",
            Self::BudgetSpent => "budget.spent",
            Self::CreditsLow => "credits.low",
            Self::AgentMessage => "agent.message",
        }
    }
}

impl Decode for Event {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.word(value, &Self::ALL.map(|event| (event.name(), event)))
    }
}

/// The bytes of a Standard Webhooks secret.
pub fn signing_key(secret: &Secret) -> Option<Vec<u8>> {
    let text = secret.expose();
    BASE64_STANDARD
        .decode(text.strip_prefix("whsec_").unwrap_or(text))
        .ok()
        .filter(|key| (24..=64).contains(&key.len()))
}

impl Decode for Webhook {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let url = fields.with("url", |value, reader| {
                let url = Secret::decode(value, reader)?;
                match HttpUrl::try_from(url.expose().to_owned()) {
                    Ok(_) => Some(url),
                    Err(message) => reader.fail(message),
                }
            });
            let auth = fields.with("secret", |value, reader| {
                let secret = Secret::decode(value, reader)?;
                let expected = "expected `whsec_` and then 24 to 64 bytes in base64; leave it out to have one made";
                if signing_key(&secret).is_some() { Some(secret) } else { reader.fail(expected) }
            });
            let subscribed = fields.or_default::<Vec<Event>>("events");
            let events = Event::ALL.into_iter().filter(|event| subscribed.contains(event));
            let format = fields.with("format", |value, reader| {
                reader.word(value, &[("json", Format::Json), ("slack", Format::Slack)])
            });
            Some(Self {
                events: events.map(|event| event.name().to_owned()).collect(),
                format: format.unwrap_or_default(),
                include_arguments: fields.or_default("include_arguments"),
                secrets: Secrets { url, auth, ..Secrets::default() },
            })
        })
    }
}
