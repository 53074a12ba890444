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
use crate::openapi::Outgoing;
use crate::store::StoreError;
use crate::tool::{Bucket, Buckets, ConcurrencyLimit, ConcurrencyLimits, Slot};
use crate::upstream::oauth::{Grant, Registration, Vault};
use crate::upstream::{Credential, Mask, Placement};

/// How long a call waits for one of a source's `max_concurrency` slots.
const SLOT_WAIT: Duration = Duration::from_secs(5);

/// How a source proves itself.
pub enum Access {
    Open,
    Secret(Placement),
    OAuth(Box<Registration>),
    /// By OAuth, with an issuer that has not been found yet.
    Undiscovered,
}

impl Access {
    /// The warning for a source that lacks a secret which it needs.
    pub fn shortfall(&self, source: &Source) -> Option<&'static str> {
        let is_unfilled = |(name, setting): (&String, &HeaderSetting)| {
            *setting == (HeaderSetting::Secret {}) && !source.secrets.headers.contains_key(name)
        };
        let lacks_own = match self {
            Self::Open | Self::Undiscovered => false,
            Self::Secret(_) => source.secrets.auth.is_none(),
            // A public client proves itself with PKCE alone.
            Self::OAuth(client) => client.authorization_url.is_none() && client.client_secret.is_none(),
        };
        (lacks_own || source.headers.iter().any(is_unfilled))
            .then_some("it lacks a `secret`, so its calls get NOT_CONNECTED")
    }
}

enum Proof {
    None,
    Missing,
    Fixed(Credential),
    OAuth(Arc<Grant>),
}

pub struct Account {
    proof: Proof,
    plain_headers: Vec<(HeaderName, HeaderValue)>,
    secret_headers: Vec<Credential>,
    bucket: Option<Arc<Bucket>>,
    slots: Option<Arc<ConcurrencyLimit>>,
}

impl Account {
    /// It has no quota until [`Account::limited`].
    pub async fn open(
        id: Uuid,
        source: &Source,
        access: Access,
        vault: &Vault,
        db: &mut PgConnection,
    ) -> Result<Self, StoreError> {
        let proof = match access {
            _ if access.shortfall(source).is_some() => Proof::Missing,
            Access::Open => Proof::None,
            Access::Secret(placement) => {
                let credential = source.secrets.auth.as_ref().and_then(|secret| Credential::new(&placement, secret));
                credential.map_or(Proof::Missing, Proof::Fixed)
            }
            Access::OAuth(client) => Proof::OAuth(Grant::load(vault, db, id, *client).await?),
            Access::Undiscovered => Proof::Missing,
        };
        let secret_headers = source.secrets.headers.iter();
        let secret_headers =
            secret_headers.filter_map(|(name, secret)| Credential::new(&Placement::Header(name.parse().ok()?), secret));
        Ok(Self { proof, secret_headers: secret_headers.collect(), ..Self::anonymous(source) })
    }

    /// Sets the limits of the source `id` for every account of it, so only the config that is served may do this.
    pub fn limited(self, id: Uuid, source: &Source, buckets: &Buckets, limits: &ConcurrencyLimits) -> Self {
        let bucket = source.rate_limit.as_ref().map(|limit| buckets.of(id, limit));
        let slots = source.max_concurrency.map(|calls| limits.of(id, calls));
        Self { bucket, slots, ..self }
    }

    /// One that sends no secret and has no quota.
    pub fn anonymous(source: &Source) -> Self {
        let plain_headers = source.headers.iter().filter_map(|(name, setting)| match setting {
            HeaderSetting::Text(text) => Some((name.parse().ok()?, HeaderValue::from_bytes(text.as_bytes()).ok()?)),
            HeaderSetting::Secret {} => None,
        });
        Self {
            proof: Proof::None,
            plain_headers: plain_headers.collect(),
            secret_headers: Vec::new(),
            bucket: None,
            slots: None,
        }
    }

    /// Protects the vendor's quota.
    pub async fn admit(&self) -> Result<Option<Slot<'_>>, Failure> {
        let busy = |why: &str, wait: Duration| {
            let seconds = retry_after(wait);
            Failure::new(FailureCode::RateLimited, format!("{why}; nothing was sent. Retry in {seconds} s"))
                .with("retry_after", seconds)
        };
        if let Some(bucket) = &self.bucket {
            bucket.take().map_err(|wait| busy("this source's rate limit is used up", wait))?;
        }
        let Some(slots) = &self.slots else { return Ok(None) };
        let slot = tokio::time::timeout(SLOT_WAIT, slots.acquire()).await;
        slot.map(Some).map_err(|_| busy("this source has too many calls in flight", Duration::ZERO))
    }

    pub async fn pass(&self) -> Result<Pass<'_>, Failure> {
        let token = match &self.proof {
            Proof::None | Proof::Fixed(_) => None,
            Proof::OAuth(grant) => Some(grant.credential().await?),
            Proof::Missing => {
                let message = "this source has no credential yet. Ask its admin to add one, or to connect it";
                return Err(Failure::new(FailureCode::NotConnected, message));
            }
        };
        Ok(Pass { account: self, token })
    }
}

/// An account's credentials as they stand for one request.
pub struct Pass<'a> {
    account: &'a Account,
    token: Option<Arc<Credential>>,
}

impl Pass<'_> {
    pub fn credential(&self) -> Option<&Credential> {
        if let Proof::Fixed(credential) = &self.account.proof { Some(credential) } else { self.token.as_deref() }
    }

    fn secrets(&self) -> impl Iterator<Item = &Credential> {
        self.account.secret_headers.iter().chain(self.credential())
    }

    pub fn sign(&self, request: &mut Outgoing) {
        for (name, value) in &self.account.plain_headers {
            request.headers.insert(name, value.clone());
        }
        self.secrets().for_each(|credential| credential.apply(request));
    }

    pub fn masks(&self) -> SmallVec<[&Mask; 2]> {
        self.secrets().map(|credential| &credential.mask).collect()
    }

    pub fn hide<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        self.secrets().fold(text.into(), |text, credential| credential.mask.hide(text))
    }

    /// After a 401, which shows that the upstream did not act. Says whether there is a new token to try once.
    pub async fn renew(&mut self) -> Result<bool, Failure> {
        let (Proof::OAuth(grant), Some(refused)) = (&self.account.proof, &self.token) else { return Ok(false) };
        self.token = Some(grant.replace(Some(refused.secret.clone())).await?);
        Ok(true)
    }
}
