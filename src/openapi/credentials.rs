//! What a spec says about credentials: its security schemes, and ordinary parameters that carry a credential.

use std::collections::HashMap;

use serde_json::Value;

use super::document::{Document, items, members};
use super::operation::RawOperation;
use crate::config::KeyLocation;

/// The defaults that a spec offers to a source's `auth`. URLs may be relative to the server's.
#[derive(Debug, Default)]
pub struct Security {
    pub api_keys: Vec<(KeyLocation, String)>,
    /// Those of `Authorization`, in lower case. OAuth and OpenID Connect count as `bearer`.
    pub http_schemes: Vec<String>,
    pub client_credentials_token_url: Option<String>,
    /// The authorization URL and the token URL.
    pub authorization_code_urls: Option<(String, String)>,
}

impl Security {
    pub fn read(document: &Document<'_>) -> Self {
        let root = document.root;
        let schemes = if document.is_swagger {
            &root["securityDefinitions"]
        } else {
            &root["components"]["securitySchemes"]
        };
        let mut security = Self::default();
        for scheme in members(schemes).filter_map(|(_, scheme)| document.follow(scheme).ok()) {
            if let Some(api_key) = api_key(scheme) {
                security.api_keys.push(api_key);
            }
            security.http_schemes.extend(http_scheme(scheme));
            if security.client_credentials_token_url.is_none() {
                let flow = oauth_flow(scheme, "clientCredentials", "application");
                security.client_credentials_token_url = owned_text(&flow["tokenUrl"]);
            }
            if security.authorization_code_urls.is_none() {
                let flow = oauth_flow(scheme, "authorizationCode", "accessCode");
                let authorization_url = owned_text(&flow["authorizationUrl"]);
                let token_url = owned_text(&flow["tokenUrl"]);
                security.authorization_code_urls = authorization_url.zip(token_url);
            }
        }
        security
    }
}

/// The location and name of an `apiKey` scheme.
fn api_key(scheme: &Value) -> Option<(KeyLocation, String)> {
    let has_value = |key: &str, expected: &str| {
        scheme[key]
            .as_str()
            .is_some_and(|text| text.trim().eq_ignore_ascii_case(expected))
    };
    if !has_value("type", "apiKey") {
        return None;
    }
    let location = KeyLocation::ALL
        .into_iter()
        .find(|location| has_value("in", location.name()))?;
    Some((location, owned_text(&scheme["name"])?))
}

fn http_scheme(scheme: &Value) -> Option<String> {
    let word = |key: &str| Some(scheme[key].as_str()?.trim().to_ascii_lowercase());
    match &*word("type")? {
        "http" => word("scheme"),
        "basic" => word("type"),
        "oauth2" | "openidconnect" => Some("bearer".into()),
        _ => None,
    }
}

/// In Swagger a scheme is itself one flow. In OpenAPI 3 it has a map of flows.
fn oauth_flow<'a>(scheme: &'a Value, name: &str, swagger_name: &str) -> &'a Value {
    if scheme["flow"] == swagger_name {
        scheme
    } else {
        &scheme["flows"][name]
    }
}

fn owned_text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// Who sets a parameter.
#[derive(PartialEq, Eq)]
pub enum Role {
    Argument,
    /// Hidden, because the source's own settings send it.
    Supplied,
    /// Hidden, and filled with the source's credential.
    Credential,
}

pub struct CredentialDetector<'a> {
    /// The location and lower-case name of each parameter that the source's own settings send.
    supplied: &'a [(&'static str, String)],
    schemes: &'a Security,
    most_operations_take_token: bool,
}

impl<'a> CredentialDetector<'a> {
    pub fn new(
        supplied: &'a [(&'static str, String)],
        schemes: &'a Security,
        document: &Document<'_>,
        operations: &[RawOperation<'_>],
    ) -> Self {
        // Many operations can share one list of parameters, so each list is searched once.
        let mut cache = HashMap::new();
        let mut takes_token = |list: &Value| {
            *cache.entry(std::ptr::from_ref(list)).or_insert_with(|| {
                let target = |reference: &Value| document.target(reference.as_str()?).ok();
                items(list).iter().any(|parameter| {
                    target(&parameter["$ref"]).unwrap_or(parameter)["name"] == "token"
                })
            })
        };
        let with_token = operations
            .iter()
            .filter(|raw| {
                takes_token(&raw.operation["parameters"]) || takes_token(&raw.item["parameters"])
            })
            .count();
        Self {
            supplied,
            schemes,
            most_operations_take_token: with_token * 2 > operations.len(),
        }
    }

    /// `location` is `query`, `header`, `cookie`, or `form` for a field of a form.
    pub fn role(&self, location: &str, name: &str, description: &str, is_required: bool) -> Role {
        let name = name.to_ascii_lowercase();
        let is_supplied = self
            .supplied
            .iter()
            .any(|(supplied_location, supplied_name)| {
                *supplied_location == location && *supplied_name == name
            });
        if is_supplied {
            return Role::Supplied;
        }
        let is_api_key = self
            .schemes
            .api_keys
            .iter()
            .any(|(key_location, key_name)| {
                key_location.name() == location && key_name.eq_ignore_ascii_case(&name)
            });
        if is_api_key {
            return if is_required {
                Role::Credential
            } else {
                Role::Supplied
            };
        }
        if !self.looks_like_credential(location, &name, description) {
            return Role::Argument;
        }
        // A credential in a URL ends up in logs, so it goes there only where it must.
        if location == "query" && !is_required {
            return Role::Supplied;
        }
        Role::Credential
    }

    /// `name` is in lower case.
    fn looks_like_credential(&self, location: &str, name: &str, description: &str) -> bool {
        let bare_name = name.trim_start_matches("x-").replace(['-', '_'], "");
        match bare_name.as_str() {
            "apikey" | "apitoken" | "authtoken" | "accesstoken" => {
                location != "form" || describes_credential(description)
            }
            // A `token` may also be a pagination token or part of a reset link, so the name alone is not enough.
            "token" if description.is_empty() => {
                location == "header" || self.most_operations_take_token
            }
            "token" => describes_credential(description),
            _ => false,
        }
    }
}

fn describes_credential(description: &str) -> bool {
    const PHRASES: [&str; 6] = [
        "authentication token",
        "auth token",
        "authorization token",
        "api token",
        "api key",
        "bearer",
    ];
    let description = crate::json::truncate(description, 200).to_ascii_lowercase();
    PHRASES.iter().any(|phrase| description.contains(phrase))
}
