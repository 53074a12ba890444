//! The webhook outbox. An event is queued in the transaction that causes it, so neither can exist without the other.

use std::time::Duration;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::listing::{Listing, Search};
use super::rows::from_row;
use crate::config::Event;
use crate::json::replace_nul;

pub const CHANNEL: &str = "toolgate_outbox";
/// An endpoint with this many undelivered rows accepts no more messages from agents.
pub const MAX_QUEUED: i64 = 10_000;

pub struct OutboxEvent {
    pub workspace: Uuid,
    pub event: Event,
    /// Text for people to read.
    pub summary: String,
    /// A JSON object for programs to read.
    pub data: Value,
}

/// A SQL condition for the rows of `resources` that subscribe to the event `$2`. It uses CASE
/// because the bodies of some other kinds cannot be cast to jsonb.
macro_rules! subscribes {
    () => {
        "kind = 'webhook' AND CASE WHEN kind = 'webhook' THEN body::jsonb -> 'events' ? $2 END"
    };
}

/// Returns those of `workspaces` that have an endpoint which subscribes to `event`.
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

/// Queues the event for `endpoint`, or for every subscriber if that is `None`. Returns the ids of
/// the deliveries.
pub async fn publish(
    db: &mut PgConnection,
    outbox_event: &OutboxEvent,
    endpoint: Option<Uuid>,
) -> sqlx::Result<Vec<Uuid>> {
    sqlx::query_scalar(concat!(
        "INSERT INTO webhook_deliveries (endpoint_id, event, summary, data)
        SELECT id, $2, $3, $4 FROM resources WHERE workspace_id = $1 AND (id = $5 OR ($5 IS NULL AND ",
        subscribes!(),
        ")) AND kind = 'webhook' RETURNING id, pg_notify($6, '')"
    ))
    .bind(outbox_event.workspace)
    .bind(outbox_event.event.name())
    .bind(replace_nul(&outbox_event.summary))
    .bind(outbox_event.data.to_string())
    .bind(endpoint)
    .bind(CHANNEL)
    .fetch_all(db)
    .await
}

/// Publishes the event, unless one has already been published under the deduplication key `key`.
pub async fn publish_once(
    db: &mut PgConnection,
    key: &str,
    outbox_event: &OutboxEvent,
) -> sqlx::Result<()> {
    let insert =
        sqlx::query("INSERT INTO announcements VALUES ($1) ON CONFLICT DO NOTHING").bind(key);
    let inserted = insert.execute(&mut *db).await?;
    if inserted.rows_affected() > 0 {
        publish(db, outbox_event, None).await?;
    }
    Ok(())
}

/// The number of pending deliveries to `endpoint`.
pub async fn queued(db: &mut PgConnection, endpoint: Uuid) -> sqlx::Result<i64> {
    let count = sqlx::query_scalar(
        "SELECT count(*) FROM webhook_deliveries WHERE endpoint_id = $1 AND due_at IS NOT NULL",
    );
    count.bind(endpoint).fetch_one(db).await
}

/// The endpoints that have a delivery due and are not paused, starting with the one that has waited longest.
pub async fn due_endpoints(
    db: impl PgExecutor<'_>,
    except: &[Uuid],
    limit: usize,
) -> sqlx::Result<Vec<Uuid>> {
    let query = "SELECT endpoint_id FROM webhook_deliveries WHERE due_at <= now() AND endpoint_id <> ALL($1)
        GROUP BY endpoint_id HAVING EXISTS (SELECT FROM resources WHERE id = endpoint_id)
            AND endpoint_id NOT IN (SELECT endpoint_id FROM webhook_endpoints known JOIN resources ON id = endpoint_id
                WHERE next_send_at > now() AND known.revision = resources.revision)
        ORDER BY min(due_at) LIMIT $2";
    sqlx::query_scalar(query)
        .bind(except)
        .bind(limit as i64)
        .fetch_all(db)
        .await
}

pub struct Attempt {
    pub id: Uuid,
    pub workspace: String,
    pub event: String,
    pub summary: String,
    pub data: String,
    /// The number of attempts, including this one.
    pub attempts: i32,
    pub created_at: DateTime<Utc>,
}

from_row!(Attempt: id, workspace, event, summary, data, attempts, created_at);

/// Leases the delivery that has been due longest. It becomes due again if its result is not recorded within `lease`.
pub async fn claim(
    db: impl PgExecutor<'_>,
    endpoint: Uuid,
    lease: Duration,
) -> sqlx::Result<Option<Attempt>> {
    sqlx::query_as(
        "UPDATE webhook_deliveries SET attempts = attempts + 1, due_at = now() + $2
        WHERE id = (SELECT id FROM webhook_deliveries WHERE endpoint_id = $1 AND due_at <= now()
            ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
        RETURNING id, event, summary, data, attempts, created_at,
            (SELECT owner.slug FROM resources JOIN resources owner ON owner.id = resources.workspace_id WHERE resources.id = $1) AS workspace",
    )
    .bind(endpoint)
    .bind(lease)
    .fetch_optional(db)
    .await
}

/// Gives up all of an endpoint's pending deliveries.
pub async fn abandon_all(
    db: impl PgExecutor<'_>,
    endpoint: Uuid,
    reason: &str,
) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE webhook_deliveries SET status = 'failed', last_error = $2, due_at = NULL WHERE endpoint_id = $1 AND due_at IS NOT NULL",
    );
    update.bind(endpoint).bind(reason).execute(db).await?;
    Ok(())
}

/// Records the result of an attempt. A failed delivery is retried after `retry_in` seconds plus up
/// to 20% of jitter, or abandoned if `retry_in` is `None`.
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
    .await?;
    Ok(())
}

#[derive(Serialize, JsonSchema)]
pub struct Delivery {
    pub id: Uuid,
    event: String,
    summary: String,
    #[schemars(extend("enum" = ["pending", "delivered", "failed"]))]
    status: String,
    attempts: i32,
    last_error: Option<String>,
    pub created_at: DateTime<Utc>,
    next_attempt_at: Option<DateTime<Utc>>,
}

from_row!(Delivery: id, event, summary, status, attempts, last_error, created_at, next_attempt_at);

/// Lists an endpoint's deliveries, newest first.
pub fn listing(
    endpoint: Uuid,
    search: Search<'_>,
    before: Option<(DateTime<Utc>, Uuid)>,
    limit: i64,
) -> Listing<Delivery> {
    let (time, id) = before.unzip();
    Listing::new(
        "SELECT id, event, summary, status, attempts, last_error, created_at, due_at AS next_attempt_at FROM webhook_deliveries
        WHERE endpoint_id = $1 AND ($2 IS NULL OR (created_at, id) < ($2, $3))
            AND ($5 IS NULL OR concat_ws(' ', event, status, summary) ILIKE $5)
        ORDER BY created_at DESC, id DESC LIMIT $4",
    )
    .bind(endpoint)
    .bind(time)
    .bind(id)
    .bind(limit)
    .bind(search.pattern())
}

pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let delete = sqlx::query(
        "DELETE FROM webhook_deliveries WHERE due_at IS NULL AND created_at < now() - interval '7 days'",
    );
    delete.execute(db).await?;
    Ok(())
}
