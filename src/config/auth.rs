//! How a source authenticates to its upstream. Secrets are kept apart, so that the rest can be stored and shown.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::{LocalFile, LocalVariable, config_object, properties};
use super::{Decode, Fields, HttpUrl, Reader};

const MAX_SECRET_LEN: usize = 16 * 1024;

/// Text that never prints. It serializes only so that it can be encrypted.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl JsonSchema for Secret {
    fn schema_name() -> Cow<'static, str> {
        "Secret".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let variable = generator.subschema_for::<LocalVariable>();
        let file = generator.subschema_for::<LocalFile>();
        json_schema!({
            "description": "It is stored encrypted, and never shown again. Leave it out to keep the stored one.",
            "anyOf": [{"type": "string"}, variable, file],
        })
    }
}

impl Decode for Secret {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        for key in ["env", "file"] {
            if value.get(key).is_some() {
                return reader.fail(local_only(key));
            }
        }
        let text = match value {
            Value::String(text) => text.trim(),
            Value::Number(number) if number.as_str().bytes().all(|byte| byte.is_ascii_digit()) => {
                number.as_str()
            }
            _ => return reader.fail("expected text in quotes, {env: NAME} or {file: PATH}"),
        };
        if text.is_empty() || text.len() > MAX_SECRET_LEN || text.contains(char::is_control) {
            return reader.fail(format!(
                "a secret is one line of 1 to {MAX_SECRET_LEN} bytes"
            ));
        }
        Some(Self::new(text))
    }
}

pub(super) fn local_only(key: &str) -> String {
    format!(
        "`{key}` is resolved by the command that reads a config file; the server takes only the value itself"
    )
}

/// A source's secrets: that of `auth`, and those of its fixed headers and its variables by name.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Secrets {
    pub auth: Option<Secret>,
    pub headers: BTreeMap<String, Secret>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, Secret>,
    /// The client secret that an MCP server's issuer gave when toolgate registered with it.
    pub registered: Option<Secret>,
    /// A webhook endpoint's URL. Its signing secret is `auth`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<Secret>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Auth {
    #[default]
    None,
    Bearer {
        /// Each user calls with an account of their own.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        per_user: bool,
    },
    /// Without `username` the secret is `user:password`, or a user with no password.
    Basic {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        username: Option<String>,
        /// Each user calls with an account of their own.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        per_user: bool,
    },
    /// What is left out comes from the spec's security scheme.
    ApiKey {
        #[serde(default, rename = "in", skip_serializing_if = "Option::is_none")]
        location: Option<KeyLocation>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        /// Each user calls with an account of their own.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        per_user: bool,
    },
    /// What is left out comes from the spec's security scheme, or from an MCP server's metadata. `secret` is the
    /// client secret.
    Oauth2(Box<OAuth>),
}

/// `auth` as it is written: an [`Auth`], and the secret that is stored apart from it.
pub(super) struct AuthWithSecret;

impl JsonSchema for AuthWithSecret {
    fn schema_name() -> Cow<'static, str> {
        "Auth".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let secret = generator.subschema_for::<Secret>();
        let mut schema = Auth::json_schema(generator);
        let variants = schema.get_mut("oneOf").and_then(Value::as_array_mut);
        let variants = variants
            .into_iter()
            .flatten()
            .flat_map(<&mut Schema>::try_from);
        for variant in variants {
            config_object(variant);
            let keys = properties(variant);
            if keys["type"]["const"] != "none" {
                keys.insert("secret".into(), secret.clone().into());
            }
        }
        schema
    }
}

impl Auth {
    pub fn is_per_user(&self) -> bool {
        match self {
            Self::None => false,
            Self::Bearer { per_user }
            | Self::Basic { per_user, .. }
            | Self::ApiKey { per_user, .. } => *per_user,
            Self::Oauth2(oauth) => oauth.per_user,
        }
    }

    pub fn oauth(&self) -> Option<&OAuth> {
        if let Self::Oauth2(oauth) = self {
            Some(oauth)
        } else {
            None
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyLocation {
    Header,
    Query,
    Cookie,
}

impl KeyLocation {
    pub const ALL: [Self; 3] = [Self::Header, Self::Query, Self::Cookie];

    pub fn name(self) -> &'static str {
        match self {
            Self::Header => "header",
            Self::Query => "query",
            Self::Cookie => "cookie",
        }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct OAuth {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<Flow>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scopes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_url: Option<HttpUrl>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authorization_url: Option<HttpUrl>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_auth: Option<ClientAuth>,
    /// Added to the request that starts the flow, such as `audience` or `access_type`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    /// The client is registered with a redirect URI that only its issuer has, and not with the one that sources share.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own_redirect_uri: bool,
    /// Each user calls with an account of their own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_user: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flow {
    ClientCredentials,
    AuthorizationCode,
}

/// Where the client secret goes in a token request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    Basic,
    Body,
}

impl Decode for (Auth, Option<Secret>) {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        type ReadRest = fn(&mut Fields<'_>) -> Option<Auth>;
        let types: [(&str, ReadRest); 5] = [
            ("none", |_| Some(Auth::None)),
            ("bearer", |fields| {
                Some(Auth::Bearer {
                    per_user: per_user(fields),
                })
            }),
            ("basic", |fields| {
                Some(Auth::Basic {
                    username: fields.optional("username"),
                    per_user: per_user(fields),
                })
            }),
            ("api_key", api_key),
            ("oauth2", oauth),
        ];
        if !value.is_object() {
            // The value is probably the secret itself, so the diagnostic does not quote it.
            return reader.fail("expected a mapping such as {type: bearer, secret: ...}");
        }
        let read_rest = reader.at("type", |reader| reader.word(&value["type"], &types))?;
        reader.object(value, |fields| {
            fields.optional::<Value>("type");
            let auth = read_rest(fields);
            let secret = if auth == Some(Auth::None) {
                None
            } else {
                fields.optional("secret")
            };
            Some((auth?, secret))
        })
    }
}

fn per_user(fields: &mut Fields<'_>) -> bool {
    fields.never_empty("per_user").unwrap_or_default()
}

fn api_key(fields: &mut Fields<'_>) -> Option<Auth> {
    let locations = KeyLocation::ALL.map(|location| (location.name(), location));
    Some(Auth::ApiKey {
        location: fields.with("in", |value, reader| reader.word(value, &locations)),
        name: fields.optional("name"),
        per_user: per_user(fields),
    })
}

fn oauth(fields: &mut Fields<'_>) -> Option<Auth> {
    const RESERVED_PARAMS: [&str; 9] = [
        "client_id",
        "client_secret",
        "code_challenge",
        "code_challenge_method",
        "grant_type",
        "redirect_uri",
        "response_type",
        "scope",
        "state",
    ];
    let flows = [
        ("client_credentials", Flow::ClientCredentials),
        ("authorization_code", Flow::AuthorizationCode),
    ];
    let methods = [("basic", ClientAuth::Basic), ("body", ClientAuth::Body)];
    let parse_param = |name: &str| {
        if RESERVED_PARAMS.contains(&name) {
            Err("toolgate sets this".into())
        } else {
            Ok(name.to_owned())
        }
    };
    let oauth = OAuth {
        client_id: fields.optional("client_id"),
        flow: fields.with("flow", |value, reader| reader.word(value, &flows)),
        scopes: fields.or_default("scopes"),
        token_url: fields.optional("token_url"),
        authorization_url: fields.optional("authorization_url"),
        client_auth: fields.with("client_auth", |value, reader| reader.word(value, &methods)),
        params: fields
            .with("params", |value, reader| reader.entries(value, parse_param))
            .unwrap_or_default(),
        own_redirect_uri: fields.never_empty("own_redirect_uri").unwrap_or_default(),
        per_user: per_user(fields),
    };
    Some(Auth::Oauth2(Box::new(oauth)))
}
