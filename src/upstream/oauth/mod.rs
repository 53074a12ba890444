//! OAuth 2 for sources: client credentials, and authorization code with PKCE.
//!
//! `issuer` requests tokens from the authorization server, a [`TokenStore`] keeps them and the `links` in PostgreSQL, and a
//! [`TokenCache`] hands the current access token to calls. For an MCP server, `discovery` first finds the issuer, using
//! `metadata` and `client_registration`. `openid` signs people in at a provider.

mod client_registration;
mod discovery;
mod issuer;
mod links;
mod metadata;
pub mod openid;
mod redirect_uri;
mod token_cache;
mod token_store;
mod user_link;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

pub use discovery::{Discovered, Discovery, Issuer};
pub use links::{Link, PendingAuthorization, Proposal};
pub use token_cache::TokenCache;
pub use token_store::{ConnectionStatus, Grant, Holder, TokenStore};
pub use user_link::{LinkStage, UserLink};

use crate::config::{Digest, OAuth, Secret};
use crate::mcp::{Failure, FailureCode};
use crate::store::StoreError;

const MAX_SCOPES: usize = 200;

/// A source's OAuth settings, with what its spec or its metadata says filled in.
#[derive(Clone)]
pub struct Registration {
    pub config: OAuth,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub token_url: Url,
    /// `None` for client credentials.
    pub authorization_url: Option<Url>,
    /// The MCP server that the tokens are for (RFC 8707).
    pub resource: Option<String>,
    /// The issuer that an authorization response must come from (RFC 9207).
    pub issuer: Option<Issuer>,
    /// Identifies the client, scopes and hosts. Stored tokens are valid only under the digest that they were issued
    /// for, so a config edit cannot send them to a new host.
    pub digest: Digest,
}

impl Registration {
    /// `hosts` are the origins that will be sent the tokens.
    pub fn new(
        config: &OAuth,
        secret: Option<&Secret>,
        token_url: Url,
        authorization_url: Option<Url>,
        hosts: &[String],
    ) -> Self {
        let needs_person = authorization_url.is_some();
        let settings = (
            needs_person,
            token_url.as_str(),
            &config.client_id,
            &config.scopes,
            &config.params,
            hosts,
        );
        let mut settings_json = Vec::new();
        crate::json::write(&mut settings_json, &settings);
        Self {
            config: config.clone(),
            client_id: config.client_id.clone().unwrap_or_default(),
            client_secret: secret.cloned(),
            token_url,
            authorization_url,
            resource: None,
            issuer: None,
            digest: Digest::of(settings_json),
        }
    }
}

/// `scopes`, followed by those of `more` that it lacks.
fn with_scopes(scopes: &[String], more: &[String]) -> Vec<String> {
    let added = more.iter().filter(|scope| !scopes.contains(scope));
    scopes.iter().chain(added).cloned().collect()
}

#[derive(Clone, Serialize, Deserialize)]
struct Tokens {
    access: Secret,
    refresh: Option<Secret>,
    /// Milliseconds since 1970. Both are `None` when the issuer gave no lifetime.
    renew_at: Option<i64>,
    expires_at: Option<i64>,
}

impl Tokens {
    fn needs_renewal(&self) -> bool {
        has_passed(self.renew_at)
    }

    fn is_expired(&self) -> bool {
        has_passed(self.expires_at)
    }
}

fn has_passed(time: Option<i64>) -> bool {
    time.is_some_and(|time| time <= chrono::Utc::now().timestamp_millis())
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum OAuthError {
    /// A person has to connect, or to correct the config.
    #[error("{0}")]
    NotConnected(String),
    /// The failure may be temporary, so the stored tokens are kept.
    #[error("cannot get an OAuth token: {0}")]
    Unavailable(String),
    #[error("cannot get an OAuth token: the authorization server asks for a pause of {} s", .0.as_secs())]
    RateLimited(Duration),
    #[error("cannot get an OAuth token: {0}")]
    Denied(String),
}

impl From<StoreError> for OAuthError {
    fn from(error: StoreError) -> Self {
        tracing::warn!(%error, "cannot read or store OAuth tokens");
        Self::Unavailable("the token store is unreachable".into())
    }
}

impl From<sqlx::Error> for OAuthError {
    fn from(error: sqlx::Error) -> Self {
        StoreError::from(error).into()
    }
}

impl From<OAuthError> for Failure {
    fn from(error: OAuthError) -> Self {
        match error {
            OAuthError::NotConnected(reason) => Self::new(
                FailureCode::NotConnected,
                format!("this source is not connected: {reason}. Ask its admin to connect it"),
            )
            .logged_as(
                "the source is not connected, or its authorization server refused it a token",
            ),
            OAuthError::Unavailable(_) | OAuthError::RateLimited(_) => {
                Self::new(FailureCode::UpstreamUnavailable, error.to_string())
            }
            OAuthError::Denied(_) => Self::new(FailureCode::EgressDenied, error.to_string()),
        }
    }
}
