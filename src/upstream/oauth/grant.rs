//! One source's current access token on this replica. A call reads it with no lock; renewals go one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use sqlx::PgConnection;
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{OAuthError, Registration, TokenStore, Tokens};
use crate::config::Secret;
use crate::store::{StoreError, with_timeout};
use crate::upstream::{Credential, Placement};

/// After a failure, calls get the same answer for this long, so that they do not hammer the issuer or the database.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct TokenCache {
    source: Uuid,
    client: Registration,
    token_store: TokenStore,
    current: ArcSwapOption<Current>,
    renewal: Arc<Mutex<Renewal>>,
}

struct Current {
    tokens: Tokens,
    credential: Arc<Credential>,
}

#[derive(Default)]
struct Renewal {
    last_failure: Option<(Instant, OAuthError)>,
    unsaved: Option<Tokens>,
}

impl Renewal {
    fn recent_failure(&self) -> Option<&OAuthError> {
        self.last_failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < RETRY_PAUSE)
            .map(|(_, error)| error)
    }
}

impl TokenCache {
    /// Starts with the stored token, so that calls go on if PostgreSQL stops before the first of them.
    pub async fn load(
        token_store: &TokenStore,
        db: &mut PgConnection,
        source: Uuid,
        client: Registration,
    ) -> Result<Arc<Self>, StoreError> {
        let stored = with_timeout(token_store.read(db, source, &client)).await?;
        let grant = Self {
            source,
            client,
            token_store: token_store.clone(),
            current: ArcSwapOption::empty(),
            renewal: Arc::default(),
        };
        drop(stored.tokens.map(|tokens| grant.adopt(tokens)));
        Ok(Arc::new(grant))
    }

    /// A token near its end is still used, while the next one is fetched in the background.
    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Credential>, OAuthError> {
        match self.current.load_full() {
            Some(current) if !current.tokens.is_due() => Ok(Arc::clone(&current.credential)),
            Some(current) if !current.tokens.is_expired() => {
                if self
                    .renewal
                    .try_lock()
                    .is_ok_and(|renewal| renewal.recent_failure().is_none())
                {
                    drop(self.spawn_renewal(Some(current.tokens.access.clone())));
                }
                Ok(Arc::clone(&current.credential))
            }
            expired => {
                self.replace(expired.map(|expired| expired.tokens.access.clone()))
                    .await
            }
        }
    }

    /// A token to use in place of `stale`, which has expired or which the upstream has refused.
    pub async fn replace(
        self: &Arc<Self>,
        stale: Option<Secret>,
    ) -> Result<Arc<Credential>, OAuthError> {
        self.spawn_renewal(stale)
            .await
            .unwrap_or_else(|_| Err(OAuthError::Unavailable("toolgate is stopping".into())))
    }

    fn spawn_renewal(
        self: &Arc<Self>,
        stale: Option<Secret>,
    ) -> tokio::task::JoinHandle<Result<Arc<Credential>, OAuthError>> {
        let grant = Arc::clone(self);
        // Taken now if it is free, so that the calls right behind this one see that a renewal has begun.
        let turn = Arc::clone(&self.renewal).try_lock_owned().ok();
        self.token_store.runtime.spawn(async move {
            let mut renewal = match turn {
                Some(turn) => turn,
                None => Arc::clone(&grant.renewal).lock_owned().await,
            };
            grant.renew(&mut renewal, stale.as_ref()).await
        })
    }

    async fn renew(
        &self,
        renewal: &mut Renewal,
        stale: Option<&Secret>,
    ) -> Result<Arc<Credential>, OAuthError> {
        let is_newer = |current: &Arc<Current>| {
            Some(&current.tokens.access) != stale && !current.tokens.is_expired()
        };
        if let Some(current) = self.current.load_full().filter(is_newer) {
            return Ok(Arc::clone(&current.credential));
        }
        if let Some(error) = renewal.recent_failure() {
            return Err(error.clone());
        }
        let renewed =
            self.token_store
                .renew(self.source, &self.client, stale, &mut renewal.unsaved);
        let renewed = with_timeout(async { Ok::<_, StoreError>(renewed.await) })
            .await
            .unwrap_or_else(|error| Err(error.into()));
        let outcome = renewed.and_then(|tokens| self.adopt(tokens));
        if let Err(OAuthError::NotConnected(_)) = &outcome {
            self.current.store(None);
        }
        renewal.last_failure = outcome
            .as_ref()
            .err()
            .map(|error| (Instant::now(), error.clone()));
        outcome
    }

    fn adopt(&self, mut tokens: Tokens) -> Result<Arc<Credential>, OAuthError> {
        let credential = Credential::new(&Placement::Bearer, &tokens.access).map(Arc::new);
        let credential = credential.ok_or_else(|| {
            OAuthError::Unavailable("the issuer's token is not a header value".into())
        })?;
        if self.client.authorization_url.is_some() && tokens.refresh.is_none() {
            tokens.renew_at = tokens.expires_at;
        }
        self.current.store(Some(Arc::new(Current {
            tokens,
            credential: Arc::clone(&credential),
        })));
        Ok(credential)
    }
}
