//! The statements on the table of stored calls.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::CHANNEL;
use crate::config::{AgentId, Digest, WorkspaceId};
use crate::store::Cipher;

/// What a row counts against the quota, besides its result.
pub(super) const ROW_SIZE: i64 = 512;
/// A running call whose replica has not been heard of for this long has an unknown outcome.
pub(super) const LEASE: Duration = Duration::from_secs(10);
const KEYED_LIFETIME: Duration = Duration::from_secs(24 * 3_600);
const LOST_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Identity {
    pub id: Uuid,
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    pub caller: Digest,
    /// Of the caller, the tool and the arguments.
    pub digest: Digest,
    /// A quick hash of the same.
    pub fingerprint: i64,
    pub is_keyed: bool,
}

impl Identity {
    /// From the call's end on.
    pub(super) fn lifetime(&self) -> Duration {
        if self.is_keyed {
            KEYED_LIFETIME
        } else {
            LOST_LIFETIME
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredResult {
    /// An MCP result.
    pub json: String,
    pub is_error: bool,
}

pub enum Found {
    Running(Uuid),
    Ended(SealedResult),
    /// It may have acted, and nothing more is known.
    Unknown,
}

/// It may be large, so the caller chooses the thread that opens it.
pub struct SealedResult {
    id: Uuid,
    bytes: Vec<u8>,
}

impl SealedResult {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn open(&self, cipher: &Cipher) -> Option<StoredResult> {
        cipher.open(self.id, &self.bytes).ok()
    }
}

fn found(id: Uuid, is_running: bool, sealed: Option<Vec<u8>>) -> Found {
    match sealed {
        Some(bytes) => Found::Ended(SealedResult { id, bytes }),
        None if is_running => Found::Running(id),
        None => Found::Unknown,
    }
}

/// Returns false if its key has a row already. `run` tells this attempt's row from that of any other.
pub(super) async fn insert(
    db: &mut PgConnection,
    call: &Identity,
    run: Uuid,
) -> sqlx::Result<bool> {
    let insert = sqlx::query(
        "WITH inserted AS (
            INSERT INTO stored_calls AS old (id, workspace_id, agent_id, caller, digest, is_keyed, running_until, size, expires_at, run, fingerprint)
            VALUES ($1, $2, $3, $4, $5, $6, now() + $7, $8, now() + $9, $11, $12)
            ON CONFLICT (id) DO UPDATE SET digest = $5, running_until = now() + $7, result = NULL, size = $8, expires_at = now() + $9, run = $11
                WHERE old.expires_at <= now() OR old.run = $11
            RETURNING is_keyed
        ) SELECT CASE WHEN NOT is_keyed THEN pg_notify($10, '') END FROM inserted",
    );
    let insert = insert
        .bind(call.id)
        .bind(call.workspace.0)
        .bind(call.agent.0)
        .bind(call.caller.0)
        .bind(call.digest.0)
        .bind(call.is_keyed)
        .bind(LEASE)
        .bind(ROW_SIZE as i32)
        .bind(call.lifetime())
        .bind(CHANNEL)
        .bind(run)
        .bind(call.fingerprint);
    Ok(insert.fetch_optional(db).await?.is_some())
}

/// With no `sealed` result, its outcome is unknown.
pub(super) async fn end(
    db: &mut PgConnection,
    call: &Identity,
    run: Uuid,
    sealed: Option<&[u8]>,
) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE stored_calls SET running_until = NULL, result = $3, size = size + coalesce(length($3), 0), updated_at = now(),
            expires_at = now() + $4 WHERE id = $1 AND run = $2 AND running_until IS NOT NULL",
    );
    update
        .bind(call.id)
        .bind(run)
        .bind(sealed)
        .bind(call.lifetime())
        .execute(db)
        .await
        .map(drop)
}

pub(super) async fn delete(db: &mut PgConnection, call: &Identity, run: Uuid) -> sqlx::Result<()> {
    let delete = sqlx::query("DELETE FROM stored_calls WHERE id = $1 AND run = $2");
    delete.bind(call.id).bind(run).execute(db).await.map(drop)
}

/// The call that has this one's key, and its digest.
pub(super) async fn with_key(
    db: &mut PgConnection,
    call: &Identity,
) -> sqlx::Result<Option<(Digest, Found)>> {
    let select = sqlx::query_as(
        "SELECT digest, coalesce(running_until > now(), false), result FROM stored_calls WHERE id = $1 AND expires_at > now()",
    );
    let row: Option<(_, _, _)> = select.bind(call.id).fetch_optional(db).await?;
    Ok(
        row.map(|(digest, is_running, sealed)| {
            (Digest(digest), found(call.id, is_running, sealed))
        }),
    )
}

/// Finds a call of the caller of `repeat` that has its digest, or else `id`. One without a key is found only once after it
/// has ended.
pub(super) async fn collect(
    db: &mut PgConnection,
    repeat: &Identity,
    id: Option<Uuid>,
) -> sqlx::Result<Option<(Identity, Found)>> {
    let collect = sqlx::query_as(
        "WITH found AS (
            SELECT id, digest, fingerprint, is_keyed, coalesce(running_until > now(), false) AS is_running, result FROM stored_calls
            WHERE caller = $1 AND ((digest = $2 AND NOT is_keyed) OR id = $3) AND expires_at > now()
            ORDER BY is_running, updated_at LIMIT 1 FOR UPDATE
        ), taken AS (DELETE FROM stored_calls WHERE id = (SELECT id FROM found WHERE NOT is_running AND NOT is_keyed))
        SELECT * FROM found",
    );
    let collect = collect
        .bind(repeat.caller.0)
        .bind(id.is_none().then_some(repeat.digest.0))
        .bind(id);
    let row: Option<(_, _, _, _, _, _)> = collect.fetch_optional(db).await?;
    Ok(
        row.map(|(id, digest, fingerprint, is_keyed, is_running, sealed)| {
            let earlier = Identity {
                id,
                digest: Digest(digest),
                fingerprint,
                is_keyed,
                ..*repeat
            };
            (earlier, found(id, is_running, sealed))
        }),
    )
}

pub(super) async fn renew(db: impl PgExecutor<'_>, ids: &[Uuid]) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE stored_calls SET running_until = now() + $2, updated_at = now(), expires_at = greatest(expires_at, now() + $3)
        WHERE id = ANY($1) AND running_until IS NOT NULL",
    );
    update
        .bind(ids)
        .bind(LEASE)
        .bind(LOST_LIFETIME)
        .execute(db)
        .await
        .map(drop)
}

/// The agent, the fingerprint and the seconds left of each call without a key that has changed within `time`.
pub(super) async fn lost_within(
    db: impl PgExecutor<'_>,
    time: Duration,
) -> sqlx::Result<Vec<(Uuid, i64, f64)>> {
    let select = sqlx::query_as(
        "SELECT agent_id, fingerprint, extract(epoch FROM expires_at - now())::float8 FROM stored_calls
        WHERE NOT is_keyed AND updated_at > now() - $1 AND expires_at > now()",
    );
    select.bind(time).fetch_all(db).await
}

/// The agent, the digest and the age in seconds of each request that was cancelled within `time`.
pub(super) async fn cancelled_within(
    db: impl PgExecutor<'_>,
    time: Duration,
) -> sqlx::Result<Vec<(Uuid, [u8; 32], f64)>> {
    let select = sqlx::query_as(
        "SELECT agent_id, digest, extract(epoch FROM clock_timestamp() - cancelled_at)::float8 FROM cancelled_requests
        WHERE cancelled_at > now() - $1",
    );
    select.bind(time).fetch_all(db).await
}

pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM stored_calls WHERE expires_at < now()")
        .execute(db)
        .await
        .map(drop)
}
