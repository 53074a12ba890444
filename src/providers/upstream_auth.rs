//! The credentials that a source's upstream requests carry, and the rate and concurrency limits on those requests.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use smallvec::SmallVec;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config::{Diagnostic, Digest, Flow, HeaderSetting, Source, WorkspaceId};
use crate::http::{FairLimiter, Permit, retry_after};
use crate::mcp::{Failure, FailureCode};
use crate::openapi::UpstreamRequest;
use crate::replicas::{ConcurrencyLimit, ConcurrencyLimits, RateLimits, SharedRateLimiter};
use crate::store::StoreError;
use crate::upstream::oauth::{Holder, Registration, TokenCache, TokenStore};
use crate::upstream::{Credential, Placement, Redactor};

/// How long a call waits for one of a source's `max_concurrency` permits.
const PERMIT_WAIT: Duration = Duration::from_secs(5);

/// How a source authenticates to its upstream.
#[derive(Clone)]
pub enum AuthScheme {
    Open,
    Secret(Placement),
    OAuth(Arc<Registration>),
    /// OAuth, with an issuer that has not been discovered yet.
    Undiscovered,
}

impl AuthScheme {
    /// Identifies the OAuth settings under which a grant is valid.
    pub fn oauth_digest(&self) -> Option<Digest> {
        match self {
            Self::OAuth(registration) => Some(registration.digest),
            _ => None,
        }
    }

    /// Identifies the settings under which users' accounts are valid, so that no edit can send their secrets elsewhere.
    /// `destinations` are where the source sends its secrets. `None` while no user can connect.
    pub fn account_settings(&self, source: &Source, destinations: &[String]) -> Option<Digest> {
        match self {
            _ if !source.auth.is_per_user() => None,
            Self::Secret(_) => Some(Digest::of(destinations.join(" "))),
            _ => self.oauth_digest(),
        }
    }

    pub fn check_per_user(&self, source: &Source) -> Result<(), Diagnostic> {
        let is_client_credentials = match self {
            Self::OAuth(registration) => registration.authorization_url.is_none(),
            _ => source
                .auth
                .oauth()
                .is_some_and(|oauth| oauth.flow == Some(Flow::ClientCredentials)),
        };
        if source.auth.is_per_user() && is_client_credentials {
            let message = "client credentials are nobody's own account; set `authorization_url`, and no other `flow`";
            return Err(Diagnostic::new("auth.per_user", message));
        }
        Ok(())
    }

    /// The warning for a source that lacks a secret which it needs.
    pub fn missing_secret(&self, source: &Source) -> Option<&'static str> {
        let lacks_auth_secret = match self {
            Self::Open | Self::Undiscovered => false,
            Self::Secret(_) => source.secrets.auth.is_none() && !source.auth.is_per_user(),
            // The authorization code flow needs no secret: a public client authenticates with PKCE alone.
            Self::OAuth(registration) => {
                registration.authorization_url.is_none() && registration.client_secret.is_none()
            }
        };
        let lacks_header_secret = source.headers.iter().any(|(name, setting)| {
            *setting == (HeaderSetting::Secret {}) && !source.secrets.headers.contains_key(name)
        });
        if lacks_auth_secret || lacks_header_secret {
            Some("it lacks a `secret`, so its calls get NOT_CONNECTED")
        } else {
            None
        }
    }
}

pub(super) enum CredentialSource {
    /// The upstream needs no credential.
    None,
    /// The upstream needs a credential that the source does not have.
    Missing,
    Fixed(Credential),
    OAuth(Arc<TokenCache>),
}

impl CredentialSource {
    async fn load(
        id: Uuid,
        workspace: WorkspaceId,
        source: &Source,
        scheme: AuthScheme,
        token_store: &TokenStore,
        db: &mut PgConnection,
    ) -> Result<Self, StoreError> {
        if scheme.missing_secret(source).is_some() {
            return Ok(Self::Missing);
        }
        match scheme {
            AuthScheme::Open => Ok(Self::None),
            AuthScheme::Secret(placement) => {
                let secret = source.secrets.auth.as_ref();
                let credential = secret.and_then(|secret| Credential::new(&placement, secret));
                Ok(credential.map_or(Self::Missing, Self::Fixed))
            }
            AuthScheme::OAuth(registration) => {
                let token_cache =
                    TokenCache::load(token_store, db, Holder::Source(id), workspace, registration)
                        .await?;
                Ok(Self::OAuth(token_cache))
            }
            AuthScheme::Undiscovered => Ok(Self::Missing),
        }
    }
}

pub struct UpstreamAuth {
    credential_source: CredentialSource,
    plain_headers: Vec<(HeaderName, HeaderValue)>,
    secret_headers: Arc<[Credential]>,
    /// Finds the secrets that a server's process has in its environment.
    variables: Option<Arc<Redactor>>,
    rate_limiter: Option<Arc<SharedRateLimiter>>,
    concurrency_limit: Option<Arc<ConcurrencyLimit>>,
}

impl UpstreamAuth {
    /// Loads the credentials of the source `id`. No limits apply until [`UpstreamAuth::limited`] is called.
    pub async fn open(
        id: Uuid,
        workspace: WorkspaceId,
        source: &Source,
        scheme: AuthScheme,
        token_store: &TokenStore,
        db: &mut PgConnection,
    ) -> Result<Self, StoreError> {
        let credential_source =
            CredentialSource::load(id, workspace, source, scheme, token_store, db).await?;
        let secret_headers = source.secrets.headers.iter().filter_map(|(name, secret)| {
            let placement = Placement::Header(name.parse().ok()?);
            Credential::new(&placement, secret)
        });
        Ok(Self {
            credential_source,
            secret_headers: secret_headers.collect(),
            ..Self::anonymous(source)
        })
    }

    /// Applies the limits of the source `id`. Every `UpstreamAuth` of that source shares them, so call this only with
    /// the config that is being served.
    pub fn limited(
        self,
        id: Uuid,
        source: &Source,
        rate_limits: &RateLimits,
        concurrency_limits: &ConcurrencyLimits,
    ) -> Self {
        let rate_limiter = source
            .rate_limit
            .as_ref()
            .map(|limit| rate_limits.of(id, limit));
        let concurrency_limit = source
            .max_concurrency
            .map(|calls| concurrency_limits.of(id, calls));
        Self {
            rate_limiter,
            concurrency_limit,
            ..self
        }
    }

    /// Also masks these in what the upstream sends.
    pub fn masking(self, secrets: Vec<String>) -> Self {
        let variables = (!secrets.is_empty()).then(|| Arc::new(Redactor::new(secrets)));
        Self { variables, ..self }
    }

    /// The same headers and limits, with another credential.
    pub(super) fn with_credential(&self, credential_source: CredentialSource) -> Self {
        Self {
            credential_source,
            plain_headers: self.plain_headers.clone(),
            secret_headers: Arc::clone(&self.secret_headers),
            variables: self.variables.clone(),
            rate_limiter: self.rate_limiter.clone(),
            concurrency_limit: self.concurrency_limit.clone(),
        }
    }

    /// Sends no credential where it would otherwise fail for want of one.
    pub fn or_anonymous(self) -> Self {
        match &self.credential_source {
            CredentialSource::Missing => self.with_credential(CredentialSource::None),
            CredentialSource::OAuth(cache) if !cache.has_token() => {
                self.with_credential(CredentialSource::None)
            }
            _ => self,
        }
    }

    /// Sends only the source's plain headers, and has no limits.
    pub fn anonymous(source: &Source) -> Self {
        let plain_headers = source.headers.iter().filter_map(|(name, setting)| {
            let HeaderSetting::Text(text) = setting else {
                return None;
            };
            let name = name.parse().ok()?;
            let value = HeaderValue::from_bytes(text.as_bytes()).ok()?;
            Some((name, value))
        });
        Self {
            credential_source: CredentialSource::None,
            plain_headers: plain_headers.collect(),
            secret_headers: Arc::new([]),
            variables: None,
            rate_limiter: None,
            concurrency_limit: None,
        }
    }

    /// Enforces the source's rate and concurrency limits, which protect its quota at the upstream.
    pub async fn admit(
        &self,
        workspace: WorkspaceId,
    ) -> Result<Option<Permit<&FairLimiter>>, Failure> {
        let rate_limited = |reason: &str, wait: Duration| {
            let seconds = retry_after(wait);
            Failure::new(
                FailureCode::RateLimited,
                format!("{reason}; nothing was sent. Retry in {seconds} s"),
            )
            .with("retry_after", seconds)
        };
        if let Some(rate_limiter) = &self.rate_limiter {
            rate_limiter
                .take(workspace)
                .await
                .map_err(|wait| rate_limited("this source's rate limit is used up", wait))?;
        }
        let Some(concurrency_limit) = &self.concurrency_limit else {
            return Ok(None);
        };
        match tokio::time::timeout(PERMIT_WAIT, concurrency_limit.acquire(workspace)).await {
            Ok(permit) => Ok(Some(permit)),
            Err(_) => Err(rate_limited(
                "this source has too many calls in flight",
                Duration::ZERO,
            )),
        }
    }

    /// For the challenge of a 403. Fails if that says that an OAuth token lacks scopes.
    pub async fn check_scope(&self, challenge: &str) -> Result<(), Failure> {
        if let CredentialSource::OAuth(token_cache) = &self.credential_source {
            token_cache.check_scope(challenge).await?;
        }
        Ok(())
    }

    pub async fn credentials(&self) -> Result<RequestCredentials<'_>, Failure> {
        let token = match &self.credential_source {
            CredentialSource::None | CredentialSource::Fixed(_) => None,
            CredentialSource::OAuth(token_cache) => Some(token_cache.credential().await?),
            CredentialSource::Missing => {
                let message =
                    "this source has no credential yet. Ask its admin to add one, or to connect it";
                return Err(Failure::new(FailureCode::NotConnected, message));
            }
        };
        Ok(RequestCredentials { auth: self, token })
    }
}

/// The credentials for one request, including the OAuth access token that is current for it.
pub struct RequestCredentials<'a> {
    auth: &'a UpstreamAuth,
    token: Option<Arc<Credential>>,
}

impl RequestCredentials<'_> {
    pub fn credential(&self) -> Option<&Credential> {
        if let CredentialSource::Fixed(credential) = &self.auth.credential_source {
            Some(credential)
        } else {
            self.token.as_deref()
        }
    }

    fn secrets(&self) -> impl Iterator<Item = &Credential> {
        self.auth.secret_headers.iter().chain(self.credential())
    }

    pub fn apply(&self, request: &mut UpstreamRequest) {
        for (name, value) in &self.auth.plain_headers {
            request.headers.insert(name, value.clone());
        }
        for credential in self.secrets() {
            credential.apply(request);
        }
    }

    pub fn redactors(&self) -> SmallVec<[&Redactor; 2]> {
        self.secrets()
            .map(|credential| &credential.redactor)
            .collect()
    }

    pub fn redact<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        let mut text = Cow::Borrowed(text);
        for credential in self.secrets() {
            text = credential.redactor.redact(text);
        }
        match &self.auth.variables {
            Some(variables) => variables.redact(text),
            None => text,
        }
    }

    /// Replaces the OAuth token after a 401, which shows that the upstream did not act on the request. Returns whether
    /// there is a new token, with which the request may be retried once.
    pub async fn renew(&mut self) -> Result<bool, Failure> {
        let CredentialSource::OAuth(token_cache) = &self.auth.credential_source else {
            return Ok(false);
        };
        let Some(rejected) = &self.token else {
            return Ok(false);
        };
        let renewed = token_cache.replace(Some(rejected.secret.clone())).await?;
        self.token = Some(renewed);
        Ok(true)
    }
}
