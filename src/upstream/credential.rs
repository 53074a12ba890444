//! Puts a credential on a request.

use std::sync::Arc;

use base64::prelude::*;
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};

use super::redactor::{Redactor, percent_encoded};
use crate::config::{Diagnostic, KeyLocation, Secret, is_reserved_header};
use crate::openapi::UpstreamRequest;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    Bearer,
    Basic { username: Option<String> },
    Header(HeaderName),
    Query(String),
    Cookie(String),
}

impl Placement {
    pub fn of_key(location: KeyLocation, name: &str) -> Result<Self, Diagnostic> {
        let header = name
            .parse::<HeaderName>()
            .ok()
            .filter(|header| !is_reserved_header(header));
        match (location, header) {
            (KeyLocation::Query, _) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            (KeyLocation::Cookie, Some(_)) => Ok(Self::Cookie(name.to_owned())),
            (KeyLocation::Header, Some(header)) => Ok(Self::Header(header)),
            _ => Err(Diagnostic::new(
                "auth.name",
                format!("`{name}` cannot be the name of a {}", location.name()),
            )),
        }
    }
}

/// A credential, already encoded for its place in a request.
pub struct Credential {
    wire_form: WireForm,
    pub secret: Secret,
    pub redactor: Redactor,
}

enum WireForm {
    Header(HeaderName, HeaderValue),
    Query(Arc<str>),
    Cookie(String),
}

impl Credential {
    /// `None` for a secret that is not a valid header value.
    pub fn new(placement: &Placement, secret: &Secret) -> Option<Self> {
        let text = secret.expose();
        // The forms in which an upstream might echo the secret.
        let mut echoes = vec![text.to_owned()];
        let header = |name: &HeaderName, value: &str| {
            let mut value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
            value.set_sensitive(true);
            Some(WireForm::Header(name.clone(), value))
        };
        let wire_form = match placement {
            Placement::Bearer => header(&AUTHORIZATION, &format!("Bearer {text}"))?,
            Placement::Basic { username } => {
                let pair = match username {
                    Some(username) => format!("{username}:{text}"),
                    None if text.contains(':') => text.to_owned(),
                    None => format!("{text}:"),
                };
                if username.is_none()
                    && let Some((_, password)) = text.split_once(':')
                {
                    echoes.push(password.to_owned());
                }
                let encoded = BASE64_STANDARD.encode(pair);
                echoes.push(encoded.clone());
                header(&AUTHORIZATION, &format!("Basic {encoded}"))?
            }
            Placement::Header(name) => {
                // As in `Authorization: Token abc`, where an upstream would echo the last word alone.
                if let Some((_, token)) = text.rsplit_once(' ') {
                    echoes.push(token.to_owned());
                }
                header(name, text)?
            }
            Placement::Query(name) => WireForm::Query(
                format!("{}={}", percent_encoded(name), percent_encoded(text)).into(),
            ),
            Placement::Cookie(name) => WireForm::Cookie(format!("{name}={text}")),
        };
        Some(Self {
            wire_form,
            secret: secret.clone(),
            redactor: Redactor::new(echoes),
        })
    }

    pub fn apply(&self, request: &mut UpstreamRequest) {
        match &self.wire_form {
            WireForm::Header(name, value) => {
                request.headers.insert(name, value.clone());
            }
            WireForm::Cookie(pair) => request.add_cookies(pair),
            WireForm::Query(pair) => {
                request.add_query(pair);
                request.query_credential = Some(Arc::clone(pair));
            }
        }
    }
}
