//! Keeps the results that were too large for the model, for their callers to read in parts.
//!
//! They have a quota of their own, so that they never take the room of a call with an idempotency key.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::config::{AgentId, Digest, WorkspaceId};
use crate::results::WholeResult;
use crate::store::{CallPool, Cipher, StoreError, with_timeout};

const LIFETIME_SECONDS: f64 = 3_600.0;
const MAX_PER_WORKSPACE: i64 = 1_000;
/// Of those that are being read, so that each page does not fetch and decrypt the whole.
const MAX_CACHED_LEN: u64 = 64 << 20;

pub struct LargeResults {
    pool: Arc<CallPool>,
    cipher: Arc<Cipher>,
    cached: Cache<Uuid, Arc<WholeResult>, BySize>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Uuid, Arc<WholeResult>> for BySize {
    fn weight(&self, _: &Uuid, result: &Arc<WholeResult>) -> u64 {
        1 + result.size() as u64
    }
}

#[derive(Clone, Copy)]
pub struct ResultOwner {
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    pub caller: Digest,
}

impl LargeResults {
    pub fn new(pool: Arc<CallPool>, cipher: Arc<Cipher>) -> Self {
        Self {
            pool,
            cipher,
            cached: Cache::with_weighter(16, MAX_CACHED_LEN, BySize),
        }
    }

    /// The workspace's oldest results make room for it. `None` if it alone is larger than the quota.
    pub async fn keep(
        &self,
        owner: ResultOwner,
        quota_mb: u32,
        result: &WholeResult,
    ) -> Result<Option<Uuid>, StoreError> {
        let id = Uuid::new_v4();
        let sealed = self.cipher.seal(id, result);
        let room = (i64::from(quota_mb) << 20) - sealed.len() as i64;
        if room < 0 {
            return Ok(None);
        }
        let insert = sqlx::query(
            "WITH ranked AS (SELECT id, sum(size) OVER newer AS total, count(*) OVER newer AS rank FROM large_results WHERE workspace_id = $2
                    WINDOW newer AS (ORDER BY expires_at DESC)),
                oldest AS (DELETE FROM large_results WHERE id IN
                    (SELECT id FROM large_results WHERE id IN (SELECT id FROM ranked WHERE total > $7 OR rank >= $8) FOR UPDATE SKIP LOCKED))
            INSERT INTO large_results VALUES ($1, $2, $3, $4, $5, length($5), now() + make_interval(secs => $6))",
        );
        let insert = insert
            .bind(id)
            .bind(owner.workspace.0)
            .bind(owner.agent.0)
            .bind(owner.caller.0)
            .bind(sealed)
            .bind(LIFETIME_SECONDS)
            .bind(room)
            .bind(MAX_PER_WORKSPACE);
        let mut db = self.pool.acquire(owner.workspace).await?;
        with_timeout(insert.execute(&mut *db)).await?;
        Ok(Some(id))
    }

    /// `None` if it has expired, or is not that of `owner`.
    pub async fn find(
        &self,
        owner: ResultOwner,
        id: Uuid,
    ) -> Result<Option<Arc<WholeResult>>, StoreError> {
        let cached = self.cached.get(&id);
        let select = sqlx::query_scalar(
            "SELECT CASE WHEN $3 THEN '' ELSE result END FROM large_results WHERE id = $1 AND caller = $2 AND expires_at > now()",
        );
        let select = select.bind(id).bind(owner.caller.0).bind(cached.is_some());
        let mut db = self.pool.acquire(owner.workspace).await?;
        let Some::<Vec<u8>>(sealed) = with_timeout(select.fetch_optional(&mut *db)).await? else {
            return Ok(None);
        };
        if cached.is_some() {
            return Ok(cached);
        }
        // A rotation of the secret key does not seal these again.
        let result = self.cipher.open(id, &sealed).ok().map(Arc::new);
        Ok(result.inspect(|result| self.cached.insert(id, Arc::clone(result))))
    }
}

pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let delete = sqlx::query("DELETE FROM large_results WHERE expires_at < now()");
    delete.execute(db).await.map(drop)
}
