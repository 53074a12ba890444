//! Requests to an authorization server (RFC 6749, RFC 7636).

use std::time::Duration;

use base64::prelude::*;
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{OAuthError, Registration, Tokens};
use crate::config::{ClientAuth, Digest, Secret};
use crate::json::truncate;
use crate::upstream::{Egress, Redactor, Reply, UpstreamError};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_RESPONSE_LEN: usize = 1 << 20;
/// A token is renewed when a quarter of its life, or this much, is left.
const MAX_RENEWAL_LEAD_MS: i64 = 120_000;

pub enum GrantType<'a> {
    ClientCredentials,
    Code {
        code: &'a str,
        verifier: &'a str,
        redirect_uri: &'a str,
    },
    Refresh(&'a Secret),
}

pub enum TokenError {
    /// `invalid_grant`: the code or refresh token will never work again.
    Revoked(String),
    Other(OAuthError),
}

impl From<TokenError> for OAuthError {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Revoked(reason) => Self::NotConnected(reason),
            TokenError::Other(error) => error,
        }
    }
}

impl<'a> GrantType<'a> {
    fn refresh_token(&self) -> Option<&'a Secret> {
        match *self {
            Self::Refresh(token) => Some(token),
            _ => None,
        }
    }
}

impl Registration {
    pub(super) fn connect_url(
        &self,
        redirect_uri: &str,
        state: &str,
        verifier: &str,
    ) -> Option<Url> {
        let mut url = self.authorization_url.clone()?;
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(Digest::of(verifier).0);
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &self.client_id),
                ("redirect_uri", redirect_uri),
            ])
            .extend_pairs([
                ("state", state),
                ("code_challenge", &challenge),
                ("code_challenge_method", "S256"),
            ])
            .extend_pairs(self.initial_params())
            .extend_pairs(self.resource.iter().map(|resource| ("resource", resource)));
        Some(url)
    }

    /// The parameters of a flow's first request: the scopes, and the source's extra `params`.
    fn initial_params(&self) -> impl Iterator<Item = (&str, String)> {
        let scopes = &self.config.scopes;
        let scope = (!scopes.is_empty()).then(|| ("scope", scopes.join(" ")));
        let extra = self
            .config
            .params
            .iter()
            .map(|(name, value)| (name.as_str(), value.clone()));
        scope.into_iter().chain(extra)
    }

    pub(super) async fn request_tokens(
        &self,
        egress: &Egress,
        grant: &GrantType<'_>,
    ) -> Result<Tokens, TokenError> {
        let requested_at = chrono::Utc::now().timestamp_millis();
        let client_auth = self.config.client_auth.unwrap_or(ClientAuth::Basic);
        let (mut status, mut response) = self.post(egress, grant, client_auth).await?;
        // Some issuers want the client secret in the body. A retry is safe, because an issuer that did not recognise the
        // client has not consumed the grant.
        let is_unknown_client = status == 401 || response["error"] == "invalid_client";
        if is_unknown_client && self.config.client_auth.is_none() && self.client_secret.is_some() {
            (status, response) = self.post(egress, grant, ClientAuth::Body).await?;
        }
        let token = |key: &str| {
            response[key]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(Secret::new)
        };
        let access = match token("access_token") {
            Some(access) if status.is_success() => access,
            _ => return Err(self.token_error(grant, status, &response)),
        };
        // An issuer that does not rotate refresh tokens sends none, and the old one stays valid.
        let refresh = token("refresh_token").or_else(|| grant.refresh_token().cloned());
        let lifetime = lifetime_ms(&response);
        Ok(Tokens {
            access,
            refresh,
            renew_at: lifetime
                .map(|lifetime| requested_at + lifetime - (lifetime / 4).min(MAX_RENEWAL_LEAD_MS)),
            expires_at: lifetime.map(|lifetime| requested_at + lifetime),
        })
    }

    async fn post(
        &self,
        egress: &Egress,
        grant: &GrantType<'_>,
        client_auth: ClientAuth,
    ) -> Result<(http::StatusCode, Value), TokenError> {
        let authorization = match &self.client_secret {
            Some(secret) if client_auth == ClientAuth::Basic => {
                Some(self.basic_authorization(secret))
            }
            _ => None,
        };
        let form = self.form(grant, authorization.is_none());
        let mut headers = vec![
            ("accept", "application/json"),
            ("content-type", "application/x-www-form-urlencoded"),
        ];
        if let Some(authorization) = &authorization {
            headers.push(("authorization", authorization));
        }
        let reply = egress.fetch(
            &self.token_url,
            DEADLINE,
            MAX_RESPONSE_LEN,
            &headers,
            Some(form),
        );
        let Reply { status, body, .. } = reply.await.map_err(|error| match error {
            UpstreamError::Denied(_) => TokenError::Other(OAuthError::Denied(error.to_string())),
            _ => TokenError::Other(OAuthError::Unavailable(error.to_string())),
        })?;
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn basic_authorization(&self, secret: &Secret) -> String {
        let encoded =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pair = format!("{}:{}", encoded(&self.client_id), encoded(secret.expose()));
        format!("Basic {}", BASE64_STANDARD.encode(pair))
    }

    fn form(&self, grant: &GrantType<'_>, includes_client: bool) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        match *grant {
            GrantType::ClientCredentials => form
                .append_pair("grant_type", "client_credentials")
                .extend_pairs(self.initial_params()),
            GrantType::Refresh(token) => form.extend_pairs([
                ("grant_type", "refresh_token"),
                ("refresh_token", token.expose()),
            ]),
            GrantType::Code {
                code,
                verifier,
                redirect_uri,
            } => form
                .extend_pairs([("grant_type", "authorization_code"), ("code", code)])
                .extend_pairs([("code_verifier", verifier), ("redirect_uri", redirect_uri)]),
        };
        if let Some(resource) = &self.resource {
            form.append_pair("resource", resource);
        }
        if includes_client {
            form.append_pair("client_id", &self.client_id);
            if let Some(secret) = &self.client_secret {
                form.append_pair("client_secret", secret.expose());
            }
        }
        form.finish()
    }

    fn token_error(
        &self,
        grant: &GrantType<'_>,
        status: http::StatusCode,
        response: &Value,
    ) -> TokenError {
        let description = self.redacted_description(grant, response);
        let reason = format!(
            "the authorization server answered {} {}",
            status.as_u16(),
            truncate(&description, 300)
        );
        let reason = reason.trim().to_owned();
        if status.is_server_error() || status == 429 || status == 408 {
            return TokenError::Other(OAuthError::Unavailable(reason));
        }
        match response["error"].as_str() {
            Some("invalid_grant") => TokenError::Revoked(reason),
            Some("temporarily_unavailable" | "server_error") => {
                TokenError::Other(OAuthError::Unavailable(reason))
            }
            _ => TokenError::Other(OAuthError::NotConnected(reason)),
        }
    }

    /// The issuer's error text on one line, without any secret that it echoes.
    fn redacted_description(&self, grant: &GrantType<'_>, response: &Value) -> String {
        let secrets = self.client_secret.iter().chain(grant.refresh_token());
        let redactor = Redactor::new(secrets.map(|secret| secret.expose().to_owned()));
        let description = ["error", "error_description"]
            .iter()
            .filter_map(|key| response[key].as_str())
            .collect::<Vec<_>>()
            .join(": ");
        let redacted = redactor.redact(description.as_bytes().into());
        String::from_utf8_lossy(&redacted).replace(char::is_control, " ")
    }
}

/// Some issuers send `expires_in` as a string.
fn lifetime_ms(response: &Value) -> Option<i64> {
    let expires_in = &response["expires_in"];
    let seconds = expires_in
        .as_f64()
        .or_else(|| expires_in.as_str()?.parse().ok())?;
    (seconds > 0.0).then(|| (seconds.min(1e9) * 1e3) as i64)
}
