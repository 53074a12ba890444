//! The statements on the table of stored calls.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, PgExecutor, Row};
use uuid::Uuid;

use super::CHANNEL;
use crate::config::{AgentId, Digest, WorkspaceId};
use crate::store::Cipher;

/// What a row counts against the quota, besides its result.
pub(super) const ROW_SIZE: i64 = 512;
/// A running call whose replica has not been heard of for this long has an unknown outcome.
pub(super) const LEASE: Duration = Duration::from_secs(10);
/// Also that of a task, and of a call that was held.
pub(super) const LONG_LIFETIME: Duration = Duration::from_secs(24 * 3_600);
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
            LONG_LIFETIME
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
    /// The JSON-RPC error that a task's client gets in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rpc_error: Option<Value>,
}

/// What is stored of a call that waits.
pub struct Hold {
    pub approval: Uuid,
    pub grant: Option<Uuid>,
    /// All that is needed to run it.
    pub request: String,
    /// It is not taken up sooner, though its approval has been decided.
    pub pause: Duration,
    /// It has stopped in the middle, and may have acted before.
    pub has_begun: bool,
    /// It has been held before, so the quota cannot refuse it.
    pub is_resumed: bool,
}

pub enum Found {
    Running {
        /// Its row then goes only when its outcome is collected.
        was_held: bool,
    },
    /// It waits for a person.
    Held {
        approval: Uuid,
        expires_at: DateTime<Utc>,
    },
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

/// The columns that [`found`] reads.
macro_rules! found_columns {
    () => {
        "id, result, approval_id, due_at, request IS NOT NULL AS is_held,
            coalesce(running_until > now() OR (request IS NOT NULL AND due_at <= now()), false) AS is_running"
    };
}
pub(super) use found_columns;

pub(super) fn found(row: &PgRow) -> sqlx::Result<Found> {
    Ok(match row.try_get("result")? {
        Some(bytes) => Found::Ended(SealedResult {
            id: row.try_get("id")?,
            bytes,
        }),
        None if row.try_get("is_running")? => Found::Running {
            was_held: row.try_get::<Option<Uuid>, _>("approval_id")?.is_some(),
        },
        None if row.try_get("is_held")? => Found::Held {
            approval: row.try_get("approval_id")?,
            expires_at: row.try_get("due_at")?,
        },
        None => Found::Unknown,
    })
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
            ON CONFLICT (id) DO UPDATE SET digest = $5, running_until = now() + $7, result = NULL, size = $8, expires_at = now() + $9, run = $11,
                request = NULL, answers_repeats = true, is_cancelled = old.is_cancelled AND old.run = $11,
                approval_id = CASE old.run WHEN $11 THEN old.approval_id END, task_owner = CASE old.run WHEN $11 THEN old.task_owner END
                WHERE old.expires_at <= now() OR old.run = $11 OR NOT old.answers_repeats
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
    answers_repeats: bool,
) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE stored_calls SET running_until = NULL, result = $3, size = size + coalesce(length($3), 0), updated_at = now(),
            answers_repeats = $5, expires_at = now() + CASE WHEN approval_id IS NULL AND task_owner IS NULL THEN $4 ELSE $6 END
        WHERE id = $1 AND run = $2 AND running_until IS NOT NULL",
    );
    update
        .bind(call.id)
        .bind(run)
        .bind(sealed)
        .bind(call.lifetime())
        .bind(answers_repeats)
        .bind(LONG_LIFETIME)
        .execute(db)
        .await
        .map(drop)
}

/// Makes the row of `run` wait, or else adds one that does. If the call is held already, that row stays as it is.
pub(super) async fn hold(
    db: &mut PgConnection,
    call: &Identity,
    run: Uuid,
    hold: &Hold,
    sealed: &[u8],
) -> sqlx::Result<()> {
    // The lock makes a decision come either before this, or after the row that its trigger has to find.
    let upsert = sqlx::query(
        "WITH held AS (
            INSERT INTO stored_calls AS old (id, workspace_id, agent_id, caller, digest, is_keyed, fingerprint, run,
                approval_id, request, size, running_until, due_at, expires_at, grant_id)
            SELECT $1, $2, $3, $4, $5, $6, $7, $8, id, $10, $11 + length($10), now() + $12,
                CASE status WHEN 'pending' THEN expires_at ELSE now() + coalesce($12, '0') END, greatest(expires_at, now()) + $13, $15
            FROM cases WHERE id = $9 FOR SHARE
            ON CONFLICT (id) DO UPDATE SET (approval_id, request, size, running_until, due_at, expires_at, updated_at, grant_id) =
                ($9, $10, excluded.size, excluded.running_until, CASE WHEN old.is_cancelled THEN now() ELSE excluded.due_at END,
                    excluded.expires_at, now(), $15)
                WHERE old.run = $8 AND old.request IS NULL
            RETURNING id
        ) SELECT pg_notify($14, '') FROM held",
    );
    let upsert = upsert
        .bind(call.id)
        .bind(call.workspace.0)
        .bind(call.agent.0)
        .bind(call.caller.0)
        .bind(call.digest.0)
        .bind(call.is_keyed)
        .bind(call.fingerprint)
        .bind(run)
        .bind(hold.approval)
        .bind(sealed)
        .bind(ROW_SIZE as i32)
        .bind(Some(hold.pause).filter(|pause| !pause.is_zero()))
        .bind(LONG_LIFETIME)
        .bind(CHANNEL)
        .bind(hold.grant);
    upsert.execute(db).await.map(drop)
}

/// A task's client has its id, so that stays, as cancelled.
pub(super) async fn delete(db: &mut PgConnection, call: &Identity, run: Uuid) -> sqlx::Result<()> {
    let delete = sqlx::query(
        "WITH deleted AS (DELETE FROM stored_calls WHERE id = $1 AND run = $2 AND task_owner IS NULL)
        UPDATE stored_calls SET is_cancelled = true, running_until = NULL, answers_repeats = false
        WHERE id = $1 AND run = $2 AND task_owner IS NOT NULL",
    );
    delete.bind(call.id).bind(run).execute(db).await.map(drop)
}

/// The call that has this one's key, and its digest.
pub(super) async fn with_key(
    db: &mut PgConnection,
    call: &Identity,
) -> sqlx::Result<Option<(Digest, Found)>> {
    let select = sqlx::query(concat!(
        "SELECT digest, ",
        found_columns!(),
        " FROM stored_calls WHERE id = $1 AND expires_at > now() AND answers_repeats"
    ));
    let row = select.bind(call.id).fetch_optional(db).await?;
    row.map(|row| Ok((Digest(row.try_get("digest")?), found(&row)?)))
        .transpose()
}

/// Finds a call of the caller of `repeat` that has its digest, or else `id`. One without a key is found only once after it
/// has ended, unless it is a task. A task's client has its id, so an identical call of that client is a new one.
pub(super) async fn collect(
    db: &mut PgConnection,
    repeat: &Identity,
    id: Option<Uuid>,
) -> sqlx::Result<Option<(Identity, Found)>> {
    let collect = sqlx::query(concat!(
        "WITH found AS (
            SELECT digest, fingerprint, is_keyed, task_owner, ", found_columns!(), " FROM stored_calls
            WHERE caller = $1 AND ((digest = $2 AND NOT is_keyed AND answers_repeats AND task_owner IS NULL) OR id = $3) AND expires_at > now()
            ORDER BY is_held, is_running, updated_at LIMIT 1 FOR UPDATE
        ), taken AS (
            DELETE FROM stored_calls WHERE id = (SELECT id FROM found WHERE NOT (is_running OR is_held OR is_keyed) AND task_owner IS NULL)
        ) SELECT * FROM found"
    ));
    let collect = collect
        .bind(repeat.caller.0)
        .bind(id.is_none().then_some(repeat.digest.0))
        .bind(id);
    let Some(row) = collect.fetch_optional(db).await? else {
        return Ok(None);
    };
    let earlier = Identity {
        id: row.try_get("id")?,
        digest: Digest(row.try_get("digest")?),
        fingerprint: row.try_get("fingerprint")?,
        is_keyed: row.try_get("is_keyed")?,
        ..*repeat
    };
    Ok(Some((earlier, found(&row)?)))
}

pub(super) async fn renew(db: impl PgExecutor<'_>, ids: &[Uuid]) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE stored_calls SET running_until = now() + $2, updated_at = now(), expires_at = greatest(expires_at, now() + $3)
        WHERE id = ANY($1) AND running_until IS NOT NULL AND request IS NULL",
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
        WHERE NOT is_keyed AND answers_repeats AND task_owner IS NULL AND updated_at > now() - $1 AND expires_at > now()",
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
