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
const MAX_ANSWER_LEN: usize = 1 << 20;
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
            .extend_pairs(self.opening_params())
            .extend_pairs(self.resource.iter().map(|resource| ("resource", resource)));
        Some(url)
    }

    fn opening_params(&self) -> impl Iterator<Item = (&str, String)> {
        let scope =
            (!self.config.scopes.is_empty()).then(|| ("scope", self.config.scopes.join(" ")));
        scope.into_iter().chain(
            self.config
                .params
                .iter()
                .map(|(name, value)| (name.as_str(), value.clone())),
        )
    }

    pub(super) async fn request_tokens(
        &self,
        egress: &Egress,
        ask: &GrantType<'_>,
    ) -> Result<Tokens, TokenError> {
        let asked_at = chrono::Utc::now().timestamp_millis();
        let first = self.config.client_auth.unwrap_or(ClientAuth::Basic);
        let (mut status, mut answer) = self.post(egress, ask, first).await?;
        // Issuers differ in where they want the secret, and one that does not know the client has not used the grant.
        let is_unknown_client = status == 401 || answer["error"] == "invalid_client";
        if is_unknown_client && self.config.client_auth.is_none() && self.client_secret.is_some() {
            (status, answer) = self.post(egress, ask, ClientAuth::Body).await?;
        }
        let secret = |key: &str| {
            answer[key]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(Secret::new)
        };
        let Some(access) = secret("access_token").filter(|_| status.is_success()) else {
            return Err(self.refusal(ask, status, &answer));
        };
        let seconds = answer["expires_in"]
            .as_f64()
            .or_else(|| answer["expires_in"].as_str()?.parse().ok());
        let lifetime = seconds
            .filter(|seconds| *seconds > 0.0)
            .map(|seconds| (seconds.min(1e9) * 1e3) as i64);
        let kept = if let GrantType::Refresh(token) = ask {
            Some(Secret::clone(token))
        } else {
            None
        };
        Ok(Tokens {
            access,
            refresh: secret("refresh_token").or(kept),
            renew_at: lifetime
                .map(|lifetime| asked_at + lifetime - (lifetime / 4).min(MAX_RENEWAL_LEAD_MS)),
            expires_at: lifetime.map(|lifetime| asked_at + lifetime),
        })
    }

    async fn post(
        &self,
        egress: &Egress,
        ask: &GrantType<'_>,
        place: ClientAuth,
    ) -> Result<(http::StatusCode, Value), TokenError> {
        let basic = self
            .client_secret
            .as_ref()
            .filter(|_| place == ClientAuth::Basic);
        let form = self.form(ask, basic.is_none());
        let encoded =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pair = basic
            .map(|secret| format!("{}:{}", encoded(&self.client_id), encoded(secret.expose())));
        let login = pair.map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair)));
        let mut headers = vec![
            ("accept", "application/json"),
            ("content-type", "application/x-www-form-urlencoded"),
        ];
        headers.extend(login.as_deref().map(|login| ("authorization", login)));
        let reply = egress.fetch(
            &self.token_url,
            (DEADLINE, MAX_ANSWER_LEN),
            &headers,
            Some(form),
        );
        let Reply { status, body, .. } = reply.await.map_err(|error| match error {
            UpstreamError::Denied(_) => TokenError::Other(OAuthError::Denied(error.to_string())),
            _ => TokenError::Other(OAuthError::Unavailable(error.to_string())),
        })?;
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn form(&self, ask: &GrantType<'_>, with_client: bool) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        match *ask {
            GrantType::ClientCredentials => form
                .append_pair("grant_type", "client_credentials")
                .extend_pairs(self.opening_params()),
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
        form.extend_pairs(self.resource.iter().map(|resource| ("resource", resource)));
        if with_client {
            form.append_pair("client_id", &self.client_id);
            form.extend_pairs(
                self.client_secret
                    .iter()
                    .map(|secret| ("client_secret", secret.expose())),
            );
        }
        form.finish()
    }

    fn refusal(&self, ask: &GrantType<'_>, status: http::StatusCode, answer: &Value) -> TokenError {
        let sent = if let GrantType::Refresh(token) = ask {
            Some(*token)
        } else {
            None
        };
        let redactor = Redactor::new(
            self.client_secret
                .iter()
                .chain(sent)
                .map(|secret| secret.expose().to_owned()),
        );
        let said = ["error", "error_description"]
            .iter()
            .filter_map(|key| answer[key].as_str())
            .collect::<Vec<_>>()
            .join(": ");
        let said = String::from_utf8_lossy(&redactor.redact(said.as_bytes().into()))
            .replace(char::is_control, " ");
        let reason = format!(
            "the authorization server answered {} {}",
            status.as_u16(),
            truncate(&said, 300)
        )
        .trim()
        .to_owned();
        match answer["error"].as_str() {
            _ if status.is_server_error() || status == 429 || status == 408 => {
                TokenError::Other(OAuthError::Unavailable(reason))
            }
            Some("invalid_grant") => TokenError::Revoked(reason),
            Some("temporarily_unavailable" | "server_error") => {
                TokenError::Other(OAuthError::Unavailable(reason))
            }
            _ => TokenError::Other(OAuthError::NotConnected(reason)),
        }
    }
}
