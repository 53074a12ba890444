//! A source's account at its upstream: the credentials that its requests carry, and the quota that they keep to.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use smallvec::SmallVec;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config::{HeaderSetting, Source};
use crate::http::retry_after;
use crate::mcp::{Failure, FailureCode};
use crate::openapi::UpstreamRequest;
use crate::store::StoreError;
use crate::tool::{ConcurrencyLimit, ConcurrencyLimits, RateLimiter, RateLimiters, Slot};
use crate::upstream::oauth::{Registration, TokenCache, TokenStore};
use crate::upstream::{Credential, Placement, Redactor};

/// How long a call waits for one of a source's `max_concurrency` slots.
const SLOT_WAIT: Duration = Duration::from_secs(5);

/// How a source proves itself.
pub enum AuthScheme {
    Open,
    Secret(Placement),
    OAuth(Box<Registration>),
    /// By OAuth, with an issuer that has not been found yet.
    Undiscovered,
}

impl AuthScheme {
    /// The warning for a source that lacks a secret which it needs.
    pub fn missing_secret(&self, source: &Source) -> Option<&'static str> {
        let is_unfilled = |(name, setting): (&String, &HeaderSetting)| {
            *setting == (HeaderSetting::Secret {}) && !source.secrets.headers.contains_key(name)
        };
        let lacks_own = match self {
            Self::Open | Self::Undiscovered => false,
            Self::Secret(_) => source.secrets.auth.is_none(),
            // A public client proves itself with PKCE alone.
            Self::OAuth(client) => {
                client.authorization_url.is_none() && client.client_secret.is_none()
            }
        };
        (lacks_own || source.headers.iter().any(is_unfilled))
            .then_some("it lacks a `secret`, so its calls get NOT_CONNECTED")
    }
}

enum CredentialSource {
    None,
    Missing,
    Fixed(Credential),
    OAuth(Arc<TokenCache>),
}

pub struct UpstreamAuth {
    proof: CredentialSource,
    plain_headers: Vec<(HeaderName, HeaderValue)>,
    secret_headers: Vec<Credential>,
    rate_limiter: Option<Arc<RateLimiter>>,
    slots: Option<Arc<ConcurrencyLimit>>,
}

impl UpstreamAuth {
    /// It has no quota until [`UpstreamAuth::limited`].
    pub async fn open(
        id: Uuid,
        source: &Source,
        access: AuthScheme,
        token_store: &TokenStore,
        db: &mut PgConnection,
    ) -> Result<Self, StoreError> {
        let proof = match access {
            _ if access.missing_secret(source).is_some() => CredentialSource::Missing,
            AuthScheme::Open => CredentialSource::None,
            AuthScheme::Secret(placement) => {
                let credential = source
                    .secrets
                    .auth
                    .as_ref()
                    .and_then(|secret| Credential::new(&placement, secret));
                credential.map_or(CredentialSource::Missing, CredentialSource::Fixed)
            }
            AuthScheme::OAuth(client) => {
                CredentialSource::OAuth(TokenCache::load(token_store, db, id, *client).await?)
            }
            AuthScheme::Undiscovered => CredentialSource::Missing,
        };
        let secret_headers = source.secrets.headers.iter();
        let secret_headers = secret_headers.filter_map(|(name, secret)| {
            Credential::new(&Placement::Header(name.parse().ok()?), secret)
        });
        Ok(Self {
            proof,
            secret_headers: secret_headers.collect(),
            ..Self::anonymous(source)
        })
    }

    /// Sets the limits of the source `id` for every account of it, so only the config that is served may do this.
    pub fn limited(
        self,
        id: Uuid,
        source: &Source,
        rate_limiters: &RateLimiters,
        limits: &ConcurrencyLimits,
    ) -> Self {
        let rate_limiter = source
            .rate_limit
            .as_ref()
            .map(|limit| rate_limiters.of(id, limit));
        let slots = source.max_concurrency.map(|calls| limits.of(id, calls));
        Self {
            rate_limiter,
            slots,
            ..self
        }
    }

    /// One that sends no secret and has no quota.
    pub fn anonymous(source: &Source) -> Self {
        let plain_headers = source
            .headers
            .iter()
            .filter_map(|(name, setting)| match setting {
                HeaderSetting::Text(text) => Some((
                    name.parse().ok()?,
                    HeaderValue::from_bytes(text.as_bytes()).ok()?,
                )),
                HeaderSetting::Secret {} => None,
            });
        Self {
            proof: CredentialSource::None,
            plain_headers: plain_headers.collect(),
            secret_headers: Vec::new(),
            rate_limiter: None,
            slots: None,
        }
    }

    /// Protects the vendor's quota.
    pub async fn admit(&self) -> Result<Option<Slot<'_>>, Failure> {
        let busy = |why: &str, wait: Duration| {
            let seconds = retry_after(wait);
            Failure::new(
                FailureCode::RateLimited,
                format!("{why}; nothing was sent. Retry in {seconds} s"),
            )
            .with("retry_after", seconds)
        };
        if let Some(rate_limiter) = &self.rate_limiter {
            rate_limiter
                .take()
                .map_err(|wait| busy("this source's rate limit is used up", wait))?;
        }
        let Some(slots) = &self.slots else {
            return Ok(None);
        };
        let slot = tokio::time::timeout(SLOT_WAIT, slots.acquire()).await;
        slot.map(Some)
            .map_err(|_| busy("this source has too many calls in flight", Duration::ZERO))
    }

    pub async fn credentials(&self) -> Result<RequestCredentials<'_>, Failure> {
        let token = match &self.proof {
            CredentialSource::None | CredentialSource::Fixed(_) => None,
            CredentialSource::OAuth(grant) => Some(grant.credential().await?),
            CredentialSource::Missing => {
                let message =
                    "this source has no credential yet. Ask its admin to add one, or to connect it";
                return Err(Failure::new(FailureCode::NotConnected, message));
            }
        };
        Ok(RequestCredentials {
            account: self,
            token,
        })
    }
}

/// An account's credentials as they stand for one request.
pub struct RequestCredentials<'a> {
    account: &'a UpstreamAuth,
    token: Option<Arc<Credential>>,
}

impl RequestCredentials<'_> {
    pub fn credential(&self) -> Option<&Credential> {
        if let CredentialSource::Fixed(credential) = &self.account.proof {
            Some(credential)
        } else {
            self.token.as_deref()
        }
    }

    fn secrets(&self) -> impl Iterator<Item = &Credential> {
        self.account.secret_headers.iter().chain(self.credential())
    }

    pub fn apply(&self, request: &mut UpstreamRequest) {
        for (name, value) in &self.account.plain_headers {
            request.headers.insert(name, value.clone());
        }
        self.secrets()
            .for_each(|credential| credential.apply(request));
    }

    pub fn redactors(&self) -> SmallVec<[&Redactor; 2]> {
        self.secrets()
            .map(|credential| &credential.redactor)
            .collect()
    }

    pub fn redact<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        self.secrets().fold(text.into(), |text, credential| {
            credential.redactor.redact(text)
        })
    }

    /// After a 401, which shows that the upstream did not act. Says whether there is a new token to try once.
    pub async fn renew(&mut self) -> Result<bool, Failure> {
        let (CredentialSource::OAuth(grant), Some(refused)) = (&self.account.proof, &self.token)
        else {
            return Ok(false);
        };
        self.token = Some(grant.replace(Some(refused.secret.clone())).await?);
        Ok(true)
    }
}
