//! The tokens and users that this replica has seen. A token's first call reads PostgreSQL, and later ones do not.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};
use uuid::Uuid;

use super::access::Access;
use super::changes::{self, Change, Changed};
use super::token;
use super::user::{Profile, User};
use crate::config::{AgentId, Digest, Money, NamePattern, UserId, WorkspaceId};
use crate::store::{CallPool, KeyUsage, QUERY_TIMEOUT, Store, StoreError, with_timeout};
use crate::usage::{Account, Accounts, CallerAccounts};

const MAX_CACHED_TOKENS: usize = 250_000;
/// A revocation takes effect on other replicas this soon.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const TIDY_INTERVAL: Duration = Duration::from_secs(60);
/// It is short, because a replica that stops waits for it.
const KEY_USAGE_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a token is read while its user keeps changing.
const MAX_READS: usize = 5;
/// Past this, a user is loaded afresh, so that checking their grants stays quick.
const MAX_REVOKED_GRANTS: usize = 200;

pub struct Directory {
    pub(super) store: Store,
    pub(super) pool: Arc<CallPool>,
    accounts: Arc<Accounts>,
    /// `None` for a token that has ended.
    by_digest: Cache<Digest, Option<Arc<Access>>, ByToolPatterns>,
    known: Mutex<Known>,
    /// The last change that has been applied.
    revision: tokio::sync::Mutex<i64>,
    pub key_usage: KeyUsage,
}

/// A token counts once more for every four of its `tools`, which take about as much memory as the rest of it.
#[derive(Clone)]
struct ByToolPatterns;

impl Weighter<Digest, Option<Arc<Access>>> for ByToolPatterns {
    fn weight(&self, _: &Digest, access: &Option<Arc<Access>>) -> u64 {
        let patterns = access.as_ref().and_then(|access| access.tools.as_deref());
        1 + patterns.unwrap_or_default().len() as u64 / 4
    }
}

/// What an [`Access`] is read from.
#[derive(Clone, Copy)]
enum Bearer {
    TokenOrKey(Digest),
    Member(UserId, AgentId),
    /// The id of a grant, or of a key that has a user.
    Grant(Uuid),
}

#[derive(Default)]
struct Known {
    /// A user stays in memory as long as a cached token, a cached account or a call holds them.
    users: HashMap<UserId, Weak<User>>,
    /// When each recent change was applied. A read that began before then may have missed it.
    changed_at: HashMap<UserId, Instant>,
    cleared_at: Option<Instant>,
}

impl Known {
    /// Returns `None` if the user has changed since `read_at`, when the reading of `profile` began.
    fn add(
        &mut self,
        id: UserId,
        name: &str,
        profile: Option<Profile>,
        read_at: Instant,
    ) -> Option<Arc<User>> {
        let changed_at = self.changed_at.get(&id).copied().max(self.cleared_at);
        if changed_at >= Some(read_at) {
            return None;
        }
        if let Some(user) = self.users.get(&id).and_then(Weak::upgrade) {
            // They may have just signed in at another replica, with a group that lets them in.
            user.set_profile(profile);
            return Some(user);
        }
        let user = Arc::new(User::new(id, name));
        user.set_profile(profile);
        self.users.insert(id, Arc::downgrade(&user));
        Some(user)
    }

    fn apply(
        &mut self,
        Changed {
            user: id,
            change,
            profile,
        }: Changed,
    ) {
        self.changed_at.insert(id, Instant::now());
        let Some(user) = self.users.get(&id).and_then(Weak::upgrade) else {
            return;
        };
        let must_forget = match change {
            Change::Profile => {
                user.set_profile(profile);
                false
            }
            Change::Account(source) => {
                user.mark_account_changed(source);
                false
            }
            Change::Revocation(grant) => user.revoke(grant) > MAX_REVOKED_GRANTS,
            Change::Removal => true,
        };
        if must_forget {
            user.forget();
            self.users.remove(&id);
        }
    }

    fn clear(&mut self) {
        self.cleared_at = Some(Instant::now());
        for user in self.users.drain().filter_map(|(_, user)| user.upgrade()) {
            user.forget();
        }
    }
}

impl Directory {
    pub async fn start(
        store: Store,
        pool: Arc<CallPool>,
        accounts: Arc<Accounts>,
    ) -> Result<Self, StoreError> {
        let revision = sqlx::query_scalar("SELECT revision FROM user_state");
        let revision: i64 = with_timeout(revision.fetch_one(&store.pool)).await?;
        Ok(Self {
            store,
            pool,
            accounts,
            by_digest: Cache::with_weighter(
                MAX_CACHED_TOKENS,
                MAX_CACHED_TOKENS as u64,
                ByToolPatterns,
            ),
            known: Mutex::default(),
            revision: revision.into(),
            key_usage: KeyUsage::default(),
        })
    }

    /// What a token or a key with that digest gives at `agent`, if this replica knows that it gives anything.
    pub fn cached(&self, agent: AgentId, digest: Digest) -> Option<Arc<Access>> {
        let access = self.by_digest.get(&digest)??;
        let is_valid = access.agent == agent.0 && !access.is_expired() && !access.is_revoked();
        is_valid.then_some(access)
    }

    /// Whether `token` was issued for `agent`. It may have ended since.
    pub fn has_issued(&self, agent: AgentId, token: &[u8]) -> bool {
        token::is_signed(&self.store.cipher, agent, token)
    }

    /// For a token that was issued for `agent`, or one of its keys that has a user. `None` if it has ended.
    pub async fn load(
        &self,
        workspace: WorkspaceId,
        agent: AgentId,
        digest: Digest,
    ) -> Result<Option<Arc<Access>>, StoreError> {
        let is_revoked = |cached: &Option<Arc<Access>>| {
            cached.as_ref().is_some_and(|access| access.is_revoked())
        };
        self.by_digest.remove_if(&digest, is_revoked);
        let read = with_timeout(self.read(workspace, Bearer::TokenOrKey(digest)));
        let access = self.by_digest.get_or_insert_async(&digest, read).await?;
        Ok(access.filter(|access| access.agent == agent.0 && !access.is_expired()))
    }

    /// For a member who calls from the dashboard, with no token. `None` if they have been removed.
    pub async fn load_member(
        &self,
        workspace: WorkspaceId,
        agent: AgentId,
        user: UserId,
    ) -> Result<Option<Arc<Access>>, StoreError> {
        with_timeout(self.read(workspace, Bearer::Member(user, agent))).await
    }

    /// For a call that is resumed after its request has ended. `None` if the grant has been revoked. Its expiry was checked
    /// when the call was made.
    pub async fn load_grant(
        &self,
        workspace: WorkspaceId,
        grant: Uuid,
    ) -> Result<Option<Arc<Access>>, StoreError> {
        with_timeout(self.read(workspace, Bearer::Grant(grant))).await
    }

    async fn read(
        &self,
        workspace: WorkspaceId,
        bearer: Bearer,
    ) -> Result<Option<Arc<Access>>, StoreError> {
        let db = &mut *self.pool.acquire(workspace).await?;
        for _ in 0..MAX_READS {
            let read_at = Instant::now();
            let found = match bearer {
                Bearer::TokenOrKey(digest) => find_access(db, digest).await?,
                Bearer::Member(user, agent) => find_member(db, user, agent).await?,
                Bearer::Grant(id) => find_grant(db, id).await?,
            };
            let Some(row) = found else {
                return Ok(None);
            };
            let mut user = None;
            if let Some(id) = row.try_get::<Option<Uuid>, _>("user_id")? {
                let profile = Profile::of_row(&row)?;
                let name = row.try_get("name")?;
                user = self.known.lock().add(UserId(id), name, profile, read_at);
                if user.is_none() {
                    continue;
                }
            }
            return Ok(Some(Arc::new(self.access_of(db, &row, user).await?)));
        }
        Err(StoreError::Timeout)
    }

    async fn access_of(
        &self,
        db: &mut PgConnection,
        row: &PgRow,
        user: Option<Arc<User>>,
    ) -> sqlx::Result<Access> {
        let grant = row.try_get("id")?;
        let agent = row.try_get("agent_id")?;
        let mut spending = CallerAccounts::default();
        if let Some(user) = &user {
            spending.user = Some(
                self.accounts
                    .of_caller(db, user.id.paired_with(agent))
                    .await?,
            );
        }
        if let Some(budget) = row.try_get::<Option<Money>, _>("budget")? {
            let account = self.accounts.of_caller(db, grant).await?;
            account.record_credited(budget);
            spending.token = Some(account);
        }
        let tools: Option<Vec<String>> = row.try_get("tools")?;
        Ok(Access {
            grant,
            user,
            key: row.try_get::<Option<_>, _>("key_hash")?.map(Digest),
            needs_sign_in: row.try_get("needs_sign_in")?,
            tools: tools.map(|tools| tools.into_iter().map(NamePattern::from).collect()),
            spending,
            agent,
            expires_at: row.try_get("expires_at")?,
        })
    }

    /// Applies all changes that have been committed. Whoever makes one calls this, so that it holds here at once.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        let mut revision = self.revision.lock().await;
        let changes = with_timeout(changes::since(&self.store.pool, *revision)).await?;
        match changes.all {
            Some(all) => all
                .into_iter()
                .for_each(|changed| self.known.lock().apply(changed)),
            None => {
                self.known.lock().clear();
                self.by_digest.clear();
            }
        }
        *revision = changes.revision;
        Ok(())
    }

    /// While PostgreSQL cannot be reached, nobody can revoke anything, and what is cached goes on working.
    pub async fn watch(self: Arc<Self>) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let _ = self.catch_up().await;
        }
    }

    /// Frees what is no longer used, and stores when keys were used.
    pub async fn keep_tidy(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TIDY_INTERVAL).await;
            tokio::task::block_in_place(|| self.tidy());
            self.store_key_usage().await;
        }
    }

    /// If PostgreSQL cannot be reached, the keys keep their earlier times.
    pub async fn store_key_usage(&self) {
        let _ =
            tokio::time::timeout(KEY_USAGE_TIMEOUT, self.key_usage.store(&self.store.pool)).await;
    }

    /// The account of a payer that is kept in memory only while it is in use.
    pub async fn account(
        &self,
        workspace: WorkspaceId,
        payer: Uuid,
    ) -> Result<Arc<Account>, StoreError> {
        if let Some(account) = self.accounts.loaded_caller(payer) {
            return Ok(account);
        }
        let mut db = self.pool.acquire(workspace).await?;
        with_timeout(self.accounts.of_caller(&mut db, payer)).await
    }

    fn tidy(&self) {
        let is_expired = |cached: &Option<Arc<Access>>| {
            cached.as_ref().is_some_and(|access| access.is_expired())
        };
        self.by_digest.retain(|_, cached| !is_expired(cached));
        self.accounts.forget_idle_callers();
        let mut known = self.known.lock();
        known.users.retain(|_, user| user.strong_count() > 0);
        known
            .changed_at
            .retain(|_, time| time.elapsed() < QUERY_TIMEOUT);
    }
}

async fn find_access(db: &mut PgConnection, digest: Digest) -> sqlx::Result<Option<PgRow>> {
    let query = sqlx::query(
        "SELECT found.*, name, issuer, address, groups FROM (
            SELECT grants.id, agent_id, user_id, (SELECT hash FROM keys WHERE id = key_id) AS key_hash,
                client_id IS NOT NULL AS needs_sign_in, tokens.expires_at, tools, (budget_cents * 10000)::bigint AS budget
            FROM user_tokens tokens JOIN user_grants grants ON grants.id = grant_id
            WHERE hash = $1 AND kind = 'access' AND tokens.expires_at > now()
            UNION ALL SELECT id, agent_id, user_id, hash, false, NULL, NULL, NULL FROM keys WHERE hash = $1 AND user_id IS NOT NULL
        ) found LEFT JOIN users ON users.id = user_id",
    );
    query.bind(digest.0).fetch_optional(db).await
}

/// With the columns of [`find_access`].
async fn find_grant(db: &mut PgConnection, id: Uuid) -> sqlx::Result<Option<PgRow>> {
    let query = sqlx::query(
        "SELECT found.*, name, issuer, address, groups FROM (
            SELECT id, agent_id, user_id, (SELECT hash FROM keys WHERE id = key_id) AS key_hash,
                client_id IS NOT NULL AS needs_sign_in, expires_at, tools, (budget_cents * 10000)::bigint AS budget
            FROM user_grants WHERE id = $1
            UNION ALL SELECT id, agent_id, user_id, hash, false, NULL, NULL, NULL FROM keys WHERE id = $1 AND user_id IS NOT NULL
        ) found LEFT JOIN users ON users.id = user_id",
    );
    query.bind(id).fetch_optional(db).await
}

/// With the columns of [`find_access`].
async fn find_member(
    db: &mut PgConnection,
    user: UserId,
    agent: AgentId,
) -> sqlx::Result<Option<PgRow>> {
    let query = sqlx::query(
        "SELECT id, $2 AS agent_id, id AS user_id, NULL::bytea AS key_hash, false AS needs_sign_in, NULL::timestamptz AS expires_at,
            NULL::text[] AS tools, NULL::bigint AS budget, name, issuer, address, groups
        FROM users WHERE id = $1 AND removed_at IS NULL",
    );
    query.bind(user.0).bind(agent.0).fetch_optional(db).await
}
