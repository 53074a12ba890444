//! A data API or a connection: a spec, where to call it, and how its tools are shaped.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::auth::{AuthWithSecret, local_only};
use super::schema::{LocalFile, config_object};
use super::{
    Auth, Decode, Digest, Fields, HttpUrl, Money, RateLimit, Reader, Secret, Secrets, Slug, hex,
};

/// The official TypeScript client gives up on a call after 60 seconds.
const MAX_TIMEOUT_SECONDS: u32 = 3_600;
/// Most clients give up on a request after a minute.
pub const MAX_WAIT_SECONDS: u32 = 55;

/// Whether a call with this timeout may outlast its client's patience.
pub fn is_long(timeout: Duration) -> bool {
    timeout.as_secs() > MAX_WAIT_SECONDS.into()
}
pub(super) const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const MAX_CONCURRENCY: u32 = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    DataApi,
    Connection,
}

impl SourceKind {
    /// What every tool name of the source starts with.
    pub fn prefix(self, slug: &Slug) -> String {
        let provider = match self {
            Self::DataApi => "data",
            Self::Connection => "connection",
        };
        normalize_prefix(format!("{provider}_{slug}_"))
    }
}

/// Returns the prefix as it appears in tool names. One that would leave no room for the rest of the
/// name is shortened.
pub(super) fn normalize_prefix(prefix: String) -> String {
    let prefix = prefix.replace('-', "_");
    if prefix.len() <= 56 {
        prefix
    } else {
        format!("{}_{}_", &prefix[..40], hex(&Digest::of(&prefix).0[..3]))
    }
}

/// An API that an OpenAPI spec describes: a data API or a connection.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object, extend("required" = ["openapi"]))]
pub struct Source {
    // The spec and the secrets are stored in columns of their own, so serde leaves them out.
    #[serde(skip)]
    #[schemars(!skip)]
    pub openapi: Option<Spec>,
    #[serde(skip)]
    pub secrets: Secrets,
    /// In place of the spec's server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_url: Option<HttpUrl>,
    #[schemars(with = "AuthWithSecret")]
    pub auth: Auth,
    /// Hosts besides the base URL's that may be sent the credentials.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed_hosts: Vec<String>,
    /// Sent with every request.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, HeaderSetting>,
    /// The price of one call.
    #[serde(skip_serializing_if = "Money::is_zero")]
    #[schemars(schema_with = "Money::amount_schema")]
    pub cost_cents: Money,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_TIMEOUT_SECONDS), extend("default" = DEFAULT_TIMEOUT_SECONDS))]
    pub timeout_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
    /// The most calls in flight on each replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub max_concurrency: Option<u32>,
    /// By operation id, by method and path as in `GET /pets/{id}`, or by a remote tool's own name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub overrides: BTreeMap<String, Override>,
}

impl Source {
    /// Reads the keys that every kind of source has.
    pub(super) fn shared_keys(fields: &mut Fields<'_>) -> Self {
        let (auth, secret) = fields.or_default("auth");
        let mut secrets = Secrets {
            auth: secret,
            ..Secrets::default()
        };
        let given: Option<BTreeMap<_, (HeaderSetting, Option<Secret>)>> = fields
            .with("headers", |value, reader| {
                reader.entries(value, header_name)
            });
        let mut headers = BTreeMap::new();
        for (name, (setting, secret)) in given.unwrap_or_default() {
            if let Some(secret) = secret {
                secrets.headers.insert(name.clone(), secret);
            }
            headers.insert(name, setting);
        }
        fields.refuse_empty("max_concurrency");
        Self {
            secrets,
            auth,
            headers,
            cost_cents: fields.never_empty("cost_cents").unwrap_or_default(),
            timeout_seconds: fields.integer("timeout_seconds", 1..=MAX_TIMEOUT_SECONDS),
            rate_limit: fields.never_empty("rate_limit"),
            max_concurrency: fields.integer("max_concurrency", 1..=MAX_CONCURRENCY),
            overrides: fields.or_default("overrides"),
            ..Self::default()
        }
    }

    pub fn price(&self, tool: &Override) -> Money {
        tool.cost_cents.unwrap_or(self.cost_cents)
    }

    pub fn timeout(&self, tool: &Override) -> Duration {
        let seconds = tool
            .timeout_seconds
            .or(self.timeout_seconds)
            .unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Duration::from_secs(seconds.into())
    }

    /// Copies the secrets that this source omits from `old`, and returns their paths.
    pub fn keep_secrets(&mut self, old: &Self) -> Vec<String> {
        let mut kept = Vec::new();
        let is_same_use =
            self.auth.oauth().is_some() == old.auth.oauth().is_some() && self.auth != Auth::None;
        if is_same_use && self.secrets.auth.is_none() && old.secrets.auth.is_some() {
            self.secrets.auth.clone_from(&old.secrets.auth);
            kept.push("auth.secret".to_owned());
        }
        for (name, secret) in &old.secrets.headers {
            if self.headers.get(name) == Some(&HeaderSetting::Secret {})
                && !self.secrets.headers.contains_key(name)
            {
                self.secrets.headers.insert(name.clone(), secret.clone());
                kept.push(format!("headers.{name}"));
            }
        }
        kept
    }
}

impl Decode for Source {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let openapi = fields.required("openapi");
            let base_url = fields.optional("base_url");
            let allowed_hosts = fields.or_default("allowed_hosts");
            let source = Self {
                openapi,
                base_url,
                allowed_hosts,
                ..Self::shared_keys(fields)
            };
            if let Some(oauth) = source.auth.oauth()
                && oauth.client_id.is_none()
            {
                fields.fail::<()>("`auth.client_id` is required");
            }
            Some(source)
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Spec {
    Url(HttpUrl),
    /// The document as compact JSON.
    Inline(Arc<str>),
    Text(Arc<str>),
}

impl JsonSchema for Spec {
    fn schema_name() -> Cow<'static, str> {
        "Spec".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let only = |key: &str, value: Value| json!({"type": "object", "required": [key], "properties": {key: value}, "additionalProperties": false});
        json_schema!({"anyOf": [
            only("url", generator.subschema_for::<HttpUrl>().into()),
            only("inline", json!({"type": "object"})),
            only("text", json!({"type": "string"})),
            generator.subschema_for::<LocalFile>(),
        ]})
    }
}

impl Decode for Spec {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        if value.get("file").is_some() {
            return reader.at("file", |reader| reader.fail(local_only("file")));
        }
        if !value.is_object() {
            return reader.expected(
                "{file: PATH}, {url: URL}, {inline: {...}} or {text: ...}",
                value,
            );
        }
        reader.object(value, |fields| {
            let given = ["url", "inline", "text"]
                .into_iter()
                .filter(|key| fields.has(key))
                .count();
            fields.optional::<Value>("file");
            let url = fields.optional("url").map(Self::Url);
            let inline = fields.with("inline", |value, _| {
                Some(Self::Inline(value.to_string().into()))
            });
            let text = fields
                .optional::<String>("text")
                .map(|text| Self::Text(text.into()));
            if given == 1 {
                url.or(inline).or(text)
            } else {
                fields.fail("give one of file, url, inline and text")
            }
        })
    }
}

/// A fixed header: its text, or `{secret: ...}`, which is shown as `{}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum HeaderSetting {
    Text(String),
    Secret {},
}

impl JsonSchema for HeaderSetting {
    fn schema_name() -> Cow<'static, str> {
        "Header".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let secret = generator.subschema_for::<Secret>();
        json_schema!({"anyOf": [
            {"type": "string"},
            {"type": "object", "properties": {"secret": secret}, "additionalProperties": false},
        ]})
    }
}

impl Decode for (HeaderSetting, Option<Secret>) {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        if value.is_object() {
            return reader.object(value, |fields| {
                Some((HeaderSetting::Secret {}, fields.optional("secret")))
            });
        }
        reader.parsed(value, |text| {
            match HeaderValue::from_bytes(text.as_bytes()) {
                Ok(_) => Ok((HeaderSetting::Text(text.to_owned()), None)),
                Err(_) => Err("a header's value is one line of text".into()),
            }
        })
    }
}

fn header_name(text: &str) -> Result<String, String> {
    match HeaderName::try_from(text) {
        Ok(name) if is_reserved_header(&name) => Err("toolgate sets this header itself".into()),
        Ok(_) => Ok(text.to_owned()),
        Err(_) => Err("not a header name".into()),
    }
}

/// Headers that neither a config nor a spec may set, because they control framing or routing.
pub fn is_reserved_header(name: &HeaderName) -> bool {
    const NAMES: [&str; 9] = [
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    NAMES.contains(&name.as_str())
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Override {
    /// What follows the source's prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[a-z0-9_]+$"))]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Fixed and hidden from the model, by argument name or as `body.field`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub arguments: BTreeMap<String, Value>,
    /// In place of the hints that the source gives.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "annotations_schema")]
    pub annotations: BTreeMap<String, bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "Money::amount_schema")]
    pub cost_cents: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX_TIMEOUT_SECONDS))]
    pub timeout_seconds: Option<u32>,
    /// Dotted paths of the fields to keep in a JSON result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub select: Vec<String>,
    /// Sends fields that the schema does not declare, even those that look like mistakes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_undeclared_fields: bool,
}

impl Override {
    /// Each annotation's key in config, and its name in MCP.
    pub const HINTS: [(&str, &str); 4] = [
        ("read_only", "readOnlyHint"),
        ("destructive", "destructiveHint"),
        ("idempotent", "idempotentHint"),
        ("open_world", "openWorldHint"),
    ];
}

fn annotations_schema(_: &mut SchemaGenerator) -> Schema {
    let hints = Override::HINTS.map(|(key, _)| (key, json!({"type": "boolean"})));
    json_schema!({"type": "object", "properties": Value::from_iter(hints), "additionalProperties": false})
}

impl Decode for Override {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let parse_name = |text: &str| {
            let legal = !text.is_empty()
                && text
                    .bytes()
                    .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            if legal {
                Ok(text.to_owned())
            } else {
                Err("a tool name holds only a-z, 0-9 and _".to_owned())
            }
        };
        let annotations = |value: &Value, reader: &mut Reader| {
            reader.object(value, |fields| {
                let mut annotations = BTreeMap::new();
                for (key, _) in Self::HINTS {
                    if let Some(hint) = fields.optional(key) {
                        annotations.insert(key.to_owned(), hint);
                    }
                }
                Some(annotations)
            })
        };
        reader.object(value, |fields| {
            Some(Self {
                name: fields.with("name", |value, reader| reader.parsed(value, parse_name)),
                description: fields.optional("description"),
                arguments: fields.or_default("arguments"),
                annotations: fields.with("annotations", annotations).unwrap_or_default(),
                cost_cents: fields.never_empty("cost_cents"),
                timeout_seconds: fields.integer("timeout_seconds", 1..=MAX_TIMEOUT_SECONDS),
                select: fields.never_empty("select").unwrap_or_default(),
                allow_undeclared_fields: fields.or_default("allow_undeclared_fields"),
            })
        })
    }
}
