//! The current access token of one source, or of one user's account, on this replica. A call reads it with no lock; renewals go one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use sqlx::PgConnection;
use tokio::sync::Mutex;

use super::metadata::challenge_param;
use super::{Holder, MAX_SCOPES, OAuthError, Registration, TokenStore, Tokens, with_scopes};
use crate::config::{Secret, WorkspaceId};
use crate::http::RequestId;
use crate::json::truncate;
use crate::store::{QUERY_TIMEOUT, StoreError, with_timeout};
use crate::upstream::{Credential, Placement};

/// After a failure, calls get the same error for this long, so that they do not hammer the issuer or the database.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_SCOPES_LEN: usize = 4 << 10;

pub struct TokenCache {
    holder: Holder,
    workspace: WorkspaceId,
    registration: Arc<Registration>,
    token_store: TokenStore,
    current: ArcSwapOption<CachedToken>,
    renewal: Arc<Mutex<RenewalState>>,
    /// The wanted scopes that this replica has stored.
    stored_scopes: Mutex<Vec<String>>,
}

struct CachedToken {
    tokens: Tokens,
    credential: Arc<Credential>,
}

#[derive(Default)]
struct RenewalState {
    last_failure: Option<(Instant, OAuthError)>,
    unsaved: Option<Tokens>,
}

impl RenewalState {
    fn recent_failure(&self) -> Option<&OAuthError> {
        let (failed_at, error) = self.last_failure.as_ref()?;
        let pause = match error {
            OAuthError::RateLimited(wait) => RETRY_PAUSE.max(*wait),
            _ => RETRY_PAUSE,
        };
        (failed_at.elapsed() < pause).then_some(error)
    }
}

impl TokenCache {
    /// Starts with the stored token, so that even the first call works while PostgreSQL is down.
    pub async fn load(
        token_store: &TokenStore,
        db: &mut PgConnection,
        holder: Holder,
        workspace: WorkspaceId,
        registration: Arc<Registration>,
    ) -> Result<Arc<Self>, StoreError> {
        let stored = with_timeout(token_store.read(db, holder, registration.digest)).await?;
        let cache = Self {
            holder,
            workspace,
            registration,
            token_store: token_store.clone(),
            current: ArcSwapOption::empty(),
            renewal: Arc::default(),
            stored_scopes: Mutex::default(),
        };
        if let Some(tokens) = stored.tokens {
            // An unusable token leaves the cache empty, and the first call reports the error.
            let _ = cache.install(tokens);
        }
        Ok(Arc::new(cache))
    }

    pub fn has_token(&self) -> bool {
        self.current.load().is_some()
    }

    /// A token that is about to expire is still used, while the next one is fetched in the background.
    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Credential>, OAuthError> {
        match self.current.load_full() {
            Some(current) if !current.tokens.needs_renewal() => Ok(Arc::clone(&current.credential)),
            Some(current) if !current.tokens.is_expired() => {
                if self.may_start_renewal() {
                    self.spawn_renewal(Some(current.tokens.access.clone()));
                }
                Ok(Arc::clone(&current.credential))
            }
            expired => {
                let stale = expired.map(|expired| expired.tokens.access.clone());
                self.replace(stale).await
            }
        }
    }

    /// For the challenge of a 403. If it says that the token lacks scopes, the next connect link asks for those too.
    pub async fn check_scope(self: &Arc<Self>, challenge: &str) -> Result<(), OAuthError> {
        if challenge_param(challenge, "error") != Some("insufficient_scope") {
            return Ok(());
        }
        let scopes = challenge_param(challenge, "scope")
            .filter(|scopes| scopes.len() <= MAX_SCOPES_LEN)
            .unwrap_or_default();
        let store = Arc::clone(self)
            .store_wanted_scopes(scopes.split_whitespace().map(str::to_owned).collect());
        if let Ok(Err(error)) = self.token_store.runtime.spawn(store).await {
            return Err(error.into());
        }
        Err(OAuthError::NotConnected(format!(
            "this request needs more scope than was granted ({})",
            truncate(scopes, 300)
        )))
    }

    async fn store_wanted_scopes(self: Arc<Self>, scopes: Vec<String>) -> Result<(), StoreError> {
        let mut stored = self.stored_scopes.lock().await;
        let all = with_scopes(&stored, &scopes);
        if all.len() > stored.len() && all.len() <= MAX_SCOPES {
            with_timeout(self.token_store.add_wanted_scopes(self.holder, &scopes)).await?;
            *stored = all;
        }
        Ok(())
    }

    /// False while a renewal is running, and shortly after one has failed.
    fn may_start_renewal(&self) -> bool {
        self.renewal
            .try_lock()
            .is_ok_and(|renewal| renewal.recent_failure().is_none())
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
        let cache = Arc::clone(self);
        // The lock is taken before spawning if it is free, so that the next calls see that a renewal has begun.
        let guard = Arc::clone(&self.renewal).try_lock_owned().ok();
        let renew = async move {
            let mut renewal = match guard {
                Some(guard) => guard,
                None => Arc::clone(&cache.renewal).lock_owned().await,
            };
            cache.renew(&mut renewal, stale.as_ref()).await
        };
        self.token_store.runtime.spawn(RequestId::inherit(renew))
    }

    async fn renew(
        &self,
        renewal: &mut RenewalState,
        stale: Option<&Secret>,
    ) -> Result<Arc<Credential>, OAuthError> {
        let is_newer = |current: &Arc<CachedToken>| {
            Some(&current.tokens.access) != stale && !current.tokens.is_expired()
        };
        if let Some(current) = self.current.load_full().filter(is_newer) {
            return Ok(Arc::clone(&current.credential));
        }
        if let Some(error) = renewal.recent_failure() {
            return Err(error.clone());
        }
        let renewing = async {
            let token_store = &self.token_store;
            let _permit = token_store.renewals.acquire(self.workspace).await;
            token_store
                .renew(self.holder, &self.registration, stale, &mut renewal.unsaved)
                .await
        };
        let result = match tokio::time::timeout(QUERY_TIMEOUT, renewing).await {
            Ok(renewed) => renewed.and_then(|tokens| self.install(tokens)),
            Err(_) => Err(StoreError::Timeout.into()),
        };
        if let Err(OAuthError::NotConnected(_)) = &result {
            self.current.store(None);
        }
        renewal.last_failure = match &result {
            Ok(_) => None,
            Err(error) => Some((Instant::now(), error.clone())),
        };
        result
    }

    /// Makes `tokens` the ones that calls use.
    fn install(&self, mut tokens: Tokens) -> Result<Arc<Credential>, OAuthError> {
        let credential = Credential::new(&Placement::Bearer, &tokens.access).map(Arc::new);
        let credential = credential.ok_or_else(|| {
            OAuthError::Unavailable("the issuer's token is not a header value".into())
        })?;
        // Without a refresh token only a person can renew, so the access token is used until it expires.
        if self.registration.authorization_url.is_some() && tokens.refresh.is_none() {
            tokens.renew_at = tokens.expires_at;
        }
        self.current.store(Some(Arc::new(CachedToken {
            tokens,
            credential: Arc::clone(&credential),
        })));
        Ok(credential)
    }
}
