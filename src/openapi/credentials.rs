//! What a spec says about credentials: its security schemes, and the parameters that are credentials in disguise.

use std::collections::HashMap;

use serde_json::Value;

use super::document::{Document, items, members};
use super::operation::RawOperation;
use crate::config::KeyLocation;

/// The defaults that a spec offers to a source's `auth`. URLs may be relative to the server's.
#[derive(Debug, Default)]
pub struct Security {
    pub api_keys: Vec<(KeyLocation, String)>,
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
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let mut security = Self::default();
        for scheme in members(schemes).filter_map(|(_, scheme)| document.follow(scheme).ok()) {
            let says = |key: &str, word: &str| {
                scheme[key]
                    .as_str()
                    .is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
            };
            let location = KeyLocation::ALL
                .into_iter()
                .find(|place| says("type", "apiKey") && says("in", place.name()));
            security
                .api_keys
                .extend(location.zip(text(&scheme["name"])));
            let flow = |name: &str, in_swagger: &str| {
                if scheme["flow"] == in_swagger {
                    scheme
                } else {
                    &scheme["flows"][name]
                }
            };
            let (client, code) = (
                flow("clientCredentials", "application"),
                flow("authorizationCode", "accessCode"),
            );
            let urls = text(&code["authorizationUrl"]).zip(text(&code["tokenUrl"]));
            security.client_credentials_token_url = security
                .client_credentials_token_url
                .or(text(&client["tokenUrl"]));
            security.authorization_code_urls = security.authorization_code_urls.or(urls);
        }
        security
    }
}

#[derive(PartialEq, Eq)]
pub enum Role {
    Argument,
    /// Hidden, because the source's own settings send it.
    Supplied,
    /// Hidden, and filled with the source's credential.
    Credential,
}

pub struct CredentialDetector<'a> {
    /// Places and lower-case names.
    supplied: &'a [(&'static str, String)],
    schemes: &'a Security,
    /// Whether most operations take a parameter named `token`.
    token_is_everywhere: bool,
}

impl<'a> CredentialDetector<'a> {
    pub fn new(
        supplied: &'a [(&'static str, String)],
        schemes: &'a Security,
        document: &Document<'_>,
        operations: &[RawOperation<'_>],
    ) -> Self {
        let mut verdicts = HashMap::new();
        let mut takes_token = |list: &Value| {
            *verdicts.entry(std::ptr::from_ref(list)).or_insert_with(|| {
                let target = |reference: &Value| document.target(reference.as_str()?).ok();
                items(list).iter().any(|parameter| {
                    target(&parameter["$ref"]).unwrap_or(parameter)["name"] == "token"
                })
            })
        };
        let with_token = operations.iter().filter(|op| {
            takes_token(&op.operation["parameters"]) || takes_token(&op.item["parameters"])
        });
        Self {
            supplied,
            schemes,
            token_is_everywhere: with_token.count() * 2 > operations.len(),
        }
    }

    /// `place` is `query`, `header`, `cookie`, or `form` for a field of a form.
    pub fn role(&self, place: &str, name: &str, description: &str, is_required: bool) -> Role {
        let name = name.to_ascii_lowercase();
        if self
            .supplied
            .iter()
            .any(|supplied| supplied.0 == place && supplied.1 == name)
        {
            return Role::Supplied;
        }
        let is_scheme = |(location, key): &(KeyLocation, String)| {
            location.name() == place && key.eq_ignore_ascii_case(&name)
        };
        if self.schemes.api_keys.iter().any(is_scheme) {
            return if is_required {
                Role::Credential
            } else {
                Role::Supplied
            };
        }
        // `token` can as well be a page's or a reset link's, so it needs more than its name.
        let says_so = || {
            let description = crate::json::truncate(description, 200).to_ascii_lowercase();
            [
                "authentication token",
                "auth token",
                "authorization token",
                "api token",
                "api key",
                "bearer",
            ]
            .iter()
            .any(|phrase| description.contains(phrase))
        };
        let is_credential = match name
            .trim_start_matches("x-")
            .replace(['-', '_'], "")
            .as_str()
        {
            "apikey" | "apitoken" | "authtoken" | "accesstoken" => place != "form" || says_so(),
            "token" => {
                says_so()
                    || (description.is_empty() && (place == "header" || self.token_is_everywhere))
            }
            _ => false,
        };
        match is_credential {
            false => Role::Argument,
            // A credential in a URL ends up in logs, so it goes there only where it must.
            true if place == "query" && !is_required => Role::Supplied,
            true => Role::Credential,
        }
    }
}
