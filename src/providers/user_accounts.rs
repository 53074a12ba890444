//! Finds the caller's own account at a source that has `per_user`. A call never gets anyone else's, nor the source's own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::StatusCode;
use quick_cache::sync::Cache;
use uuid::Uuid;

use super::upstream_auth::{AuthScheme, CredentialSource, UpstreamAuth};
use crate::config::{Digest, UserId};
use crate::mcp::{Delivery, Failure, FailureCode, Output};
use crate::store::{StoreError, with_timeout};
use crate::tool::Invocation;
use crate::upstream::Credential;
use crate::upstream::oauth::{Holder, TokenCache, TokenStore};
use crate::usage::NO_USER_ACCOUNT;
use crate::users::{User, accounts};

const MAX_CACHED_ACCOUNTS: usize = 150_000;
/// How long a call waits for a person who has agreed to open a connect link. Clients give up after a minute.
const CONNECT_WAIT: Duration = Duration::from_secs(20);
const CONNECT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The accounts that calls have used, by source and user. `T` is what a call needs of one. It outlives snapshots.
pub struct AccountCache<T> {
    accounts: Cache<(Uuid, UserId), Arc<CachedAccount<T>>>,
    /// Until then, a call that succeeds need not look at its account again.
    has_had_refusal: AtomicBool,
}

impl<T> Default for AccountCache<T> {
    fn default() -> Self {
        Self {
            accounts: Cache::new(MAX_CACHED_ACCOUNTS),
            has_had_refusal: AtomicBool::new(false),
        }
    }
}

impl<T> AccountCache<T> {
    /// Drops the accounts that have been removed or replaced, and so ends their sessions and their processes.
    pub fn drop_outdated(&self) {
        self.accounts.retain(|(source, _), cached| {
            !cached.user.is_forgotten()
                && cached.user.account_version(*source) == cached.account_version
        });
    }
}

struct CachedAccount<T> {
    /// These three are as they were when it was loaded.
    user: Arc<User>,
    account_version: u32,
    source_version: Digest,
    account: Arc<T>,
    was_refused: AtomicBool,
}

/// How the users of one source get their accounts.
pub struct UserAccounts<T> {
    pub source: Uuid,
    /// A digest of all that a loaded account depends on.
    pub source_version: Digest,
    pub scheme: AuthScheme,
    /// See [`AuthScheme::account_settings`].
    pub settings: Option<Digest>,
    pub token_store: TokenStore,
    pub cache: Arc<AccountCache<T>>,
}

impl<T> UserAccounts<T> {
    /// `shared` gives the source's headers and limits. `make` is called only if the account is not cached.
    pub async fn of_caller(
        &self,
        invocation: &Invocation<'_>,
        shared: &UpstreamAuth,
        make: impl Fn(UpstreamAuth) -> Arc<T>,
    ) -> Result<Arc<T>, Failure> {
        let Some(user) = invocation.access.and_then(|access| access.user.as_ref()) else {
            let message = "this source is called with each user's own account, and this call has no user. \
                Sign in, or use a key or a token that has a `user`";
            return Err(Failure::new(FailureCode::NotConnected, message).logged_as(NO_USER_ACCOUNT));
        };
        let is_connecting = invocation.call.connect_action() == Some("accept");
        let started = Instant::now();
        loop {
            let account_version = user.account_version(self.source);
            let key = (self.source, user.id);
            if let Some(cached) = self.cache.accounts.get(&key)
                && Arc::ptr_eq(&cached.user, user)
                && (cached.account_version, cached.source_version)
                    == (account_version, self.source_version)
            {
                return Ok(Arc::clone(&cached.account));
            }
            self.cache.accounts.remove(&key);
            if let Some(credential) = Box::pin(with_timeout(self.load(invocation, user.id))).await?
            {
                let account = make(shared.with_credential(credential));
                let cached = CachedAccount {
                    user: Arc::clone(user),
                    account_version,
                    source_version: self.source_version,
                    account: Arc::clone(&account),
                    was_refused: AtomicBool::new(false),
                };
                self.cache.accounts.insert(key, Arc::new(cached));
                return Ok(account);
            }
            while user.account_version(self.source) == account_version {
                if !is_connecting || started.elapsed() > CONNECT_WAIT {
                    return Err(self.not_connected(
                        invocation,
                        user.id,
                        "the user has not connected their own account here yet",
                    ));
                }
                tokio::time::sleep(CONNECT_POLL_INTERVAL).await;
            }
        }
    }

    async fn load(
        &self,
        invocation: &Invocation<'_>,
        user: UserId,
    ) -> Result<Option<CredentialSource>, StoreError> {
        let account = user.paired_with(self.source);
        let db = &mut *invocation.db().await?;
        match (&self.scheme, self.settings) {
            (AuthScheme::Secret(placement), Some(settings)) => {
                let key = self.token_store.key_of(db, account, settings).await?;
                let credential = key.and_then(|key| Credential::new(placement, &key));
                Ok(credential.map(CredentialSource::Fixed))
            }
            (AuthScheme::OAuth(registration), _) => {
                let workspace = invocation.agent.workspace;
                let cache = TokenCache::load(
                    &self.token_store,
                    db,
                    Holder::Account(account),
                    workspace,
                    Arc::clone(registration),
                )
                .await?;
                Ok(cache.has_token().then_some(CredentialSource::OAuth(cache)))
            }
            _ => Ok(None),
        }
    }

    /// For the outcome of a call that had an account.
    pub async fn conclude(
        &self,
        invocation: &Invocation<'_>,
        outcome: Result<Output, Failure>,
    ) -> Result<Output, Failure> {
        let output = match outcome {
            Ok(output) => output,
            Err(failure) => return Err(Box::pin(self.explain(invocation, failure)).await),
        };
        if self.cache.has_had_refusal.load(Relaxed)
            && let Some(user) = invocation.user()
            && let Some(cached) = self.cache.accounts.get(&(self.source, user))
            && cached.was_refused.swap(false, Relaxed)
        {
            let forget = async {
                let mut db = invocation.db().await?;
                accounts::forget_refusal(&mut *db, user.paired_with(self.source))
                    .await
                    .map_err(StoreError::from)
            };
            let _ = Box::pin(with_timeout(forget)).await;
        }
        Ok(output)
    }

    /// If the account is to blame, its user can connect again.
    async fn explain(&self, invocation: &Invocation<'_>, failure: Failure) -> Failure {
        let is_refused = failure.code == FailureCode::NotConnected
            || failure.upstream_status() == Some(StatusCode::UNAUTHORIZED);
        match invocation.user() {
            Some(user) if is_refused => {
                if failure.upstream_status() == Some(StatusCode::UNAUTHORIZED) {
                    // The call's own failure is what its caller needs, whatever happens to this note.
                    let _ = with_timeout(self.record_refusal(invocation, user)).await;
                } else if failure.delivery == Delivery::NotSent {
                    // Its grant has ended, so the next call has to look for a new one.
                    self.cache.accounts.remove(&(self.source, user));
                }
                let mut explained = self.not_connected(
                    invocation,
                    user,
                    "the user's account here no longer works, or may not do this",
                );
                explained.delivery = failure.delivery;
                explained
            }
            _ => failure,
        }
    }

    /// Only the first refusal of a cached account is written.
    async fn record_refusal(
        &self,
        invocation: &Invocation<'_>,
        user: UserId,
    ) -> Result<(), StoreError> {
        let Some(cached) = self.cache.accounts.get(&(self.source, user)) else {
            return Ok(());
        };
        let is_replaced = cached.account_version != cached.user.account_version(self.source);
        self.cache.has_had_refusal.store(true, Relaxed);
        let was_refused = cached.was_refused.swap(true, Relaxed);
        if !is_replaced && !was_refused {
            accounts::record_refusal(&mut *invocation.db().await?, user.paired_with(self.source))
                .await?;
        }
        Ok(())
    }

    fn not_connected(&self, invocation: &Invocation<'_>, user: UserId, reason: &str) -> Failure {
        let url = self
            .token_store
            .user_link(invocation.agent.id.0, self.source, user);
        let message = format!(
            "{reason}. Ask them to open the `connect_url`, which works only for them, and then repeat the call"
        );
        Failure::new(FailureCode::NotConnected, message)
            .with("connect_url", url)
            .logged_as(NO_USER_ACCOUNT)
    }
}
