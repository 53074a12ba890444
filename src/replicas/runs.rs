//! The operator's list of replicas, and the release of one that has vanished.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::config::Money;
use crate::store::rows::from_row;

/// A replica that runs, or that has ended without a clean stop.
#[derive(Serialize, JsonSchema)]
pub struct ReplicaView {
    id: Uuid,
    host: String,
    /// Its data folder.
    folder: String,
    /// Whether it has been heard of in the last seconds.
    live: bool,
    started_at: DateTime<Utc>,
    seen_at: DateTime<Utc>,
    /// What it holds of all workspaces' balances.
    leased_cents: Money,
}

from_row!(ReplicaView: id, host, folder, live, started_at, seen_at, leased_cents);

/// All of them, or the one with `id`. The latest come first.
pub async fn list(db: impl PgExecutor<'_>, id: Option<Uuid>) -> sqlx::Result<Vec<ReplicaView>> {
    let select = sqlx::query_as(
        "SELECT *, id IN (SELECT id FROM live_replicas) AS live, (SELECT (coalesce(sum(cents), 0) * 10000)::bigint FROM leases
            WHERE replica_id = replica_runs.id AND payer_kind = 'workspace') AS leased_cents
        FROM replica_runs WHERE $1 IS NULL OR id = $1 ORDER BY id DESC",
    );
    select.bind(id).fetch_all(db).await
}

/// Frees its leases. Returns false if it is live, or unknown.
pub async fn release(db: impl PgExecutor<'_>, id: Uuid) -> sqlx::Result<bool> {
    let delete = sqlx::query(
        "DELETE FROM replica_runs WHERE id = $1 AND id NOT IN (SELECT id FROM live_replicas)",
    );
    Ok(delete.bind(id).execute(db).await?.rows_affected() > 0)
}

/// Deletes those that ended long ago and hold nothing.
pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let delete = sqlx::query(
        "DELETE FROM replica_runs WHERE seen_at < now() - interval '1 day'
            AND NOT EXISTS (SELECT FROM leases WHERE replica_id = replica_runs.id AND (cents > 0 OR calls > 0))",
    );
    delete.execute(db).await.map(drop)
}
