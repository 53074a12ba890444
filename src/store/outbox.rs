//! The webhook outbox. An event is queued in the transaction that causes it, so neither can exist without the other.

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::Value;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use crate::config::Event;
use crate::json::replace_nul;

pub const CHANNEL: &str = "toolgate_outbox";
/// Past this many undelivered rows, an endpoint takes no more messages from agents.
pub const MAX_QUEUED: i64 = 10_000;

pub struct OutboxEvent {
    pub workspace: Uuid,
    pub event: Event,
    /// For people.
    pub summary: String,
    /// An object, for programs.
    pub data: Value,
}

/// Which rows of `resources` subscribe to the event `$2`. CASE, because jsonb refuses the bodies of some other kinds.
macro_rules! subscribes {
    () => {
        "kind = 'webhook' AND CASE WHEN kind = 'webhook' THEN body::jsonb -> 'events' ? $2 END"
    };
}

/// Those of `workspaces` that have an endpoint for `event`.
pub async fn listening(
    db: &mut PgConnection,
    workspaces: &[Uuid],
    event: Event,
) -> sqlx::Result<Vec<Uuid>> {
    let query = concat!(
        "SELECT DISTINCT workspace_id FROM resources WHERE workspace_id = ANY($1) AND ",
        subscribes!()
    );
    sqlx::query_scalar(query)
        .bind(workspaces)
        .bind(event.name())
        .fetch_all(db)
        .await
}

/// Queues it for `endpoint`, or else for every subscriber. Gives the deliveries' ids.
pub async fn publish(
    db: &mut PgConnection,
    notice: &OutboxEvent,
    endpoint: Option<Uuid>,
) -> sqlx::Result<Vec<Uuid>> {
    sqlx::query_scalar(concat!(
        "INSERT INTO webhook_deliveries (endpoint_id, event, summary, data)
        SELECT id, $2, $3, $4 FROM resources WHERE workspace_id = $1 AND (id = $5 OR ($5 IS NULL AND ",
        subscribes!(),
        ")) AND kind = 'webhook' RETURNING id, pg_notify($6, '')"
    ))
    .bind(notice.workspace)
    .bind(notice.event.name())
    .bind(replace_nul(&notice.summary))
    .bind(notice.data.to_string())
    .bind(endpoint)
    .bind(CHANNEL)
    .fetch_all(db)
    .await
}

/// Publishes it unless the condition that `key` names has been announced before.
pub async fn publish_once(
    db: &mut PgConnection,
    key: &str,
    notice: &OutboxEvent,
) -> sqlx::Result<()> {
    let mark =
        sqlx::query("INSERT INTO announcements VALUES ($1) ON CONFLICT DO NOTHING").bind(key);
    if mark.execute(&mut *db).await?.rows_affected() > 0 {
        publish(db, notice, None).await?;
    }
    Ok(())
}

pub async fn queued(db: &mut PgConnection, endpoint: Uuid) -> sqlx::Result<i64> {
    let count = sqlx::query_scalar(
        "SELECT count(*) FROM webhook_deliveries WHERE endpoint_id = $1 AND due_at IS NOT NULL",
    );
    count.bind(endpoint).fetch_one(db).await
}

/// Endpoints that have something due, the longest waiting first.
pub async fn due_endpoints(
    db: impl PgExecutor<'_>,
    except: &[Uuid],
    limit: usize,
) -> sqlx::Result<Vec<Uuid>> {
    let query = "SELECT endpoint_id FROM webhook_deliveries WHERE due_at <= now() AND endpoint_id <> ALL($1)
        GROUP BY endpoint_id HAVING EXISTS (SELECT FROM resources WHERE id = endpoint_id) ORDER BY min(due_at) LIMIT $2";
    sqlx::query_scalar(query)
        .bind(except)
        .bind(limit as i64)
        .fetch_all(db)
        .await
}

#[derive(sqlx::FromRow)]
pub struct Attempt {
    pub id: Uuid,
    pub workspace: String,
    pub event: String,
    pub summary: String,
    pub data: String,
    /// With this one.
    pub attempts: i32,
    pub created_at: DateTime<Utc>,
}

/// No two replicas get the same delivery. One that is not settled within `lease_seconds` falls due again.
pub async fn claim(
    db: impl PgExecutor<'_>,
    endpoint: Uuid,
    limit: i64,
    lease_seconds: u32,
) -> sqlx::Result<Vec<Attempt>> {
    sqlx::query_as(
        "UPDATE webhook_deliveries SET attempts = attempts + 1, due_at = now() + make_interval(secs => $3)
        WHERE id = ANY(ARRAY(SELECT id FROM webhook_deliveries WHERE endpoint_id = $1 AND due_at <= now()
            ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED))
        RETURNING id, event, summary, data, attempts, created_at,
            (SELECT owner.slug FROM resources JOIN resources owner ON owner.id = resources.workspace_id WHERE resources.id = $1) AS workspace",
    )
    .bind(endpoint)
    .bind(limit)
    .bind(lease_seconds.cast_signed())
    .fetch_all(db)
    .await
}

/// A failure is tried again after `retry_in` seconds and up to a fifth more, or given up if there are none.
pub async fn settle(
    db: impl PgExecutor<'_>,
    id: Uuid,
    error: Option<&str>,
    retry_in: Option<u32>,
) -> sqlx::Result<()> {
    sqlx::query(
        "UPDATE webhook_deliveries SET last_error = $2, due_at = now() + make_interval(secs => $3 * (1 + random() / 5)),
            status = CASE WHEN $2 IS NULL THEN 'delivered' WHEN $3 IS NULL THEN 'failed' ELSE 'pending' END
        WHERE id = $1 AND status = 'pending'",
    )
    .bind(id)
    .bind(error.map(replace_nul))
    .bind(retry_in.map(u32::cast_signed))
    .execute(db)
    .await
    .map(drop)
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Delivery {
    pub id: Uuid,
    event: String,
    summary: String,
    status: String,
    attempts: i32,
    last_error: Option<String>,
    pub created_at: DateTime<Utc>,
    next_attempt_at: Option<DateTime<Utc>>,
}

/// Newest first.
pub async fn page(
    db: impl PgExecutor<'_>,
    endpoint: Uuid,
    before: Option<(DateTime<Utc>, Uuid)>,
    limit: i64,
) -> sqlx::Result<Vec<Delivery>> {
    let (time, id) = before.unzip();
    sqlx::query_as(
        "SELECT id, event, summary, status, attempts, last_error, created_at, due_at AS next_attempt_at FROM webhook_deliveries
        WHERE endpoint_id = $1 AND ($2 IS NULL OR (created_at, id) < ($2, $3)) ORDER BY created_at DESC, id DESC LIMIT $4",
    )
    .bind(endpoint)
    .bind(time)
    .bind(id)
    .bind(limit)
    .persistent(false)
    .fetch_all(db)
    .await
}

pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let delete = sqlx::query(
        "DELETE FROM webhook_deliveries WHERE due_at IS NULL AND created_at < now() - interval '7 days'",
    );
    delete.execute(db).await.map(drop)
}
