//! Requests to an authorization server (RFC 6749, RFC 7636).

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::*;
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{OAuthError, Registration, Tokens, with_scopes};
use crate::config::{ClientAuth, Digest, Secret, random_token};
use crate::http::retry_after_seconds;
use crate::json::truncate;
use crate::upstream::{Egress, Redactor, UpstreamError};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_RESPONSE_LEN: usize = 1 << 20;
/// A token is renewed when a quarter of its life, or this much, is left.
const MAX_RENEWAL_LEAD_MS: i64 = 120_000;

/// A request's parameters. None may be sent twice (RFC 6749, section 3.1).
type Params<'a> = BTreeMap<&'a str, String>;

/// How a client with a secret proves who it is.
#[derive(Clone, Copy, PartialEq)]
enum Authentication {
    Basic,
    /// The Python SDK's issuer wants the id in the form too. Others refuse that as a second credential.
    BasicAndId,
    /// Some issuers do not undo the form encoding of the id and the secret.
    UnencodedBasic,
    Body,
}

pub enum GrantType<'a> {
    ClientCredentials,
    Code {
        code: &'a str,
        verifier: &'a str,
        redirect_uri: &'a str,
    },
    Refresh(&'a Secret),
    /// Entra wants the scopes again, which other issuers refuse.
    RefreshWithScopes(&'a Secret),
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
            Self::Refresh(token) | Self::RefreshWithScopes(token) => Some(token),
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
        wanted_scopes: &[String],
    ) -> Option<Url> {
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(Digest::of(verifier).0);
        let mut params = Params::from([
            ("response_type", "code".into()),
            ("client_id", self.client_id.clone()),
            ("redirect_uri", redirect_uri.into()),
            ("state", state.into()),
            ("code_challenge", challenge),
            ("code_challenge_method", "S256".into()),
        ]);
        let endpoint = self.authorization_url.as_ref()?;
        // Without these, Google gives no refresh token.
        if endpoint.domain() == Some("accounts.google.com") {
            params.insert("access_type", "offline".into());
            params.insert("prompt", "consent".into());
        }
        params.extend(self.initial_params(wanted_scopes));
        params.extend(self.resource.clone().map(|resource| ("resource", resource)));
        let mut url = without_params(endpoint, &params);
        params.retain(|_, value| !value.is_empty());
        url.query_pairs_mut().extend_pairs(params);
        Some(url)
    }

    /// The parameters of a flow's first request: the scopes, and the source's extra `params`.
    fn initial_params(&self, wanted_scopes: &[String]) -> impl Iterator<Item = (&str, String)> {
        let scopes = with_scopes(&self.config.scopes, wanted_scopes);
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
        let (mut status, mut whole) = self.post_authenticated(egress, grant).await?;
        if let GrantType::Refresh(token) = grant
            && whole["error"] == "invalid_request"
            && !self.config.scopes.is_empty()
        {
            (status, whole) = self
                .post_authenticated(egress, &GrantType::RefreshWithScopes(token))
                .await?;
        }
        // Slack puts a user's tokens there.
        let response = match whole.get("authed_user") {
            Some(user) if whole["access_token"].as_str().is_none_or(str::is_empty) => user,
            _ => &whole,
        };
        let token = |key: &str| {
            response[key]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(Secret::new)
        };
        let access = match token("access_token") {
            Some(access) if status.is_success() => access,
            _ => return Err(self.token_error(grant, status, &whole)),
        };
        // An issuer that does not rotate refresh tokens sends none, and the old one stays valid.
        let refresh = token("refresh_token").or_else(|| grant.refresh_token().cloned());
        let lifetime = lifetime_ms(response);
        Ok(Tokens {
            access,
            refresh,
            renew_at: lifetime
                .map(|lifetime| requested_at + lifetime - (lifetime / 4).min(MAX_RENEWAL_LEAD_MS)),
            expires_at: lifetime.map(|lifetime| requested_at + lifetime),
        })
    }

    /// Whether the issuer says that it does not know the client. It is asked with a code that it has never issued.
    pub(super) async fn is_forgotten(&self, egress: &Egress, redirect_uri: &str) -> bool {
        let grant = GrantType::Code {
            code: &random_token::<24>(""),
            verifier: &random_token::<32>(""),
            redirect_uri,
        };
        let outcome = self.post_authenticated(egress, &grant).await;
        outcome.is_ok_and(|(status, response)| is_unknown_client(status, &response))
    }

    /// Tries the other ways to send the client's secret if the issuer does not recognise the client. That is safe,
    /// because it has then not consumed the grant.
    pub(super) async fn post_authenticated(
        &self,
        egress: &Egress,
        grant: &GrantType<'_>,
    ) -> Result<(http::StatusCode, Value), TokenError> {
        if self.client_secret.is_none() || self.config.client_auth == Some(ClientAuth::Body) {
            return self.post(egress, grant, Authentication::Body).await;
        }
        let (mut status, mut response) = self.post(egress, grant, Authentication::Basic).await?;
        let description = response["error_description"].as_str().unwrap_or_default();
        let misses_id = description.contains("client_id");
        let wants_scope = description.contains("scope") || description.contains("AADSTS90009");
        let is_refused = |status, response: &Value| {
            is_unknown_client(status, response)
                || (response["error"] == "invalid_request" && !wants_scope)
        };
        if self.config.client_auth.is_none() && is_refused(status, &response) {
            (status, response) = self.post(egress, grant, Authentication::Body).await?;
        }
        if misses_id && is_refused(status, &response) {
            (status, response) = self.post(egress, grant, Authentication::BasicAndId).await?;
        }
        let is_encoded = self.basic_authorization(Authentication::Basic)
            != self.basic_authorization(Authentication::UnencodedBasic);
        if is_encoded && is_unknown_client(status, &response) {
            (status, response) = self
                .post(egress, grant, Authentication::UnencodedBasic)
                .await?;
        }
        Ok((status, response))
    }

    async fn post(
        &self,
        egress: &Egress,
        grant: &GrantType<'_>,
        authentication: Authentication,
    ) -> Result<(http::StatusCode, Value), TokenError> {
        let authorization = self.basic_authorization(authentication);
        let params = self.token_params(grant, authentication);
        let url = without_params(&self.token_url, &params);
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(params)
            .finish();
        let mut headers = vec![
            ("accept", "application/json"),
            ("content-type", "application/x-www-form-urlencoded"),
        ];
        if let Some(authorization) = &authorization {
            headers.push(("authorization", authorization));
        }
        let reply = egress.fetch(&url, DEADLINE, MAX_RESPONSE_LEN, &headers, Some(form));
        let reply = reply.await.map_err(|error| match error {
            UpstreamError::Denied(_) => TokenError::Other(OAuthError::Denied(error.to_string())),
            _ => TokenError::Other(OAuthError::Unavailable(error.to_string())),
        })?;
        if reply.status == 429
            && let Some(seconds) = retry_after_seconds(&reply.headers)
        {
            let wait = Duration::from_secs(seconds).min(MAX_RETRY_AFTER);
            return Err(TokenError::Other(OAuthError::RateLimited(wait)));
        }
        Ok((reply.status, members_of(&reply.body)))
    }

    fn basic_authorization(&self, authentication: Authentication) -> Option<String> {
        let secret = self.client_secret.as_ref()?.expose();
        let encoded =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pair = match authentication {
            Authentication::Body => return None,
            Authentication::UnencodedBasic => format!("{}:{secret}", self.client_id),
            _ => format!("{}:{}", encoded(&self.client_id), encoded(secret)),
        };
        Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }

    fn token_params(&self, grant: &GrantType<'_>, authentication: Authentication) -> Params<'_> {
        let mut params = match *grant {
            GrantType::ClientCredentials => {
                let grant_type = ("grant_type", "client_credentials".into());
                let params = self
                    .initial_params(&[])
                    .filter(|(_, value)| !value.is_empty());
                params.chain([grant_type]).collect()
            }
            GrantType::Refresh(token) | GrantType::RefreshWithScopes(token) => Params::from([
                ("grant_type", "refresh_token".into()),
                ("refresh_token", token.expose().into()),
            ]),
            GrantType::Code {
                code,
                verifier,
                redirect_uri,
            } => Params::from([
                ("grant_type", "authorization_code".into()),
                ("code", code.into()),
                ("code_verifier", verifier.into()),
                ("redirect_uri", redirect_uri.into()),
            ]),
        };
        params.extend(self.resource.clone().map(|resource| ("resource", resource)));
        if let GrantType::RefreshWithScopes(_) = grant {
            params.insert("scope", self.config.scopes.join(" "));
        }
        if matches!(
            authentication,
            Authentication::Body | Authentication::BasicAndId
        ) {
            params.insert("client_id", self.client_id.clone());
        }
        if authentication == Authentication::Body
            && let Some(secret) = &self.client_secret
        {
            params.insert("client_secret", secret.expose().into());
        }
        params
    }

    pub(super) fn token_error(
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
            // RFC 6749's names, then Slack's and GitHub's.
            Some("invalid_grant" | "invalid_refresh_token" | "bad_refresh_token") => {
                TokenError::Revoked(reason)
            }
            Some("temporarily_unavailable" | "server_error" | "internal_error" | "ratelimited") => {
                TokenError::Other(OAuthError::Unavailable(reason))
            }
            // A firewall before the issuer answers so.
            None if status == 403 => TokenError::Other(OAuthError::Unavailable(reason)),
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

/// Issuers from before RFC 6749 answer with a form.
fn members_of(body: &[u8]) -> Value {
    let as_form = |_| Value::from_iter(form_urlencoded::parse(body).into_owned());
    serde_json::from_slice(body).unwrap_or_else(as_form)
}

fn is_unknown_client(status: http::StatusCode, response: &Value) -> bool {
    response["error"] == "invalid_client" || (status == 401 && response["error"] != "invalid_grant")
}

/// An endpoint may have a query of its own, which is kept but for the names in `params`.
fn without_params(endpoint: &Url, params: &Params<'_>) -> Url {
    let is_kept = |pair: &&str| {
        let mut decoded = form_urlencoded::parse(pair.as_bytes());
        decoded.any(|(name, _)| !params.contains_key(&*name))
    };
    let pairs = endpoint.query().unwrap_or_default().split('&');
    let query = Vec::from_iter(pairs.filter(is_kept)).join("&");
    let mut url = endpoint.clone();
    url.set_query((!query.is_empty()).then_some(&query));
    url
}

/// Some issuers send `expires_in` as a string.
fn lifetime_ms(response: &Value) -> Option<i64> {
    let expires_in = &response["expires_in"];
    let seconds = expires_in
        .as_f64()
        .or_else(|| expires_in.as_str()?.parse().ok())?;
    (seconds > 0.0).then(|| (seconds.min(1e9) * 1e3) as i64)
}
