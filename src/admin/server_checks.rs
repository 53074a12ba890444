//! The last health check of each remote server: its result, the definitions that wait, and when the next one is due.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::mcp::{Failure, FailureCode};
use crate::providers::remote::Definitions;
use crate::store::StoreError;
use crate::store::rows::from_row;

/// How many servers are listed at once, by the health checks or by one apply.
pub const MAX_FETCHES: usize = 16;
/// Longer than any check. If the replica that claimed one dies, another takes it up after this.
const LEASE_SECONDS: i32 = 150;

#[derive(Serialize, JsonSchema)]
pub struct ServerHealth {
    status: String,
    error: Option<String>,
    protocol_version: Option<String>,
    /// The end of what its process has written to standard error, with secrets masked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    /// How many new or changed tools wait to be accepted.
    pending_changes: i32,
    pub checked_at: Option<DateTime<Utc>>,
    /// How many of its tools are served.
    pub tools: usize,
    pub warnings: Vec<String>,
}

from_row!(
    ServerHealth: status, error, stderr, protocol_version, pending_changes, checked_at;
    |_row| tools: 0, warnings: Vec::new()
);

impl ServerHealth {
    pub fn record_failure(&mut self, failure: &Failure) {
        self.status = status(failure).into();
        self.error = Some(failure.message.clone());
    }
}

fn status(failure: &Failure) -> &'static str {
    if failure.code == FailureCode::NotConnected {
        "not_connected"
    } else {
        "down"
    }
}

pub async fn health(db: impl PgExecutor<'_>, server: Uuid) -> sqlx::Result<Option<ServerHealth>> {
    let query =
        "SELECT status, error, stderr, protocol_version, waiting_count AS pending_changes, checked_at
        FROM mcp_server_checks WHERE source_id = $1";
    sqlx::query_as(query).bind(server).fetch_optional(db).await
}

pub async fn claim(db: impl PgExecutor<'_>, server: Uuid) -> sqlx::Result<()> {
    let query = "INSERT INTO mcp_server_checks VALUES ($1, now() + make_interval(secs => $2))
        ON CONFLICT (source_id) DO UPDATE SET due_at = excluded.due_at";
    sqlx::query(query)
        .bind(server)
        .bind(LEASE_SECONDS)
        .execute(db)
        .await
        .map(drop)
}

/// Claims the checks that are due, and returns each one's server and workspace. No two replicas are given the same server.
///
/// `changed` are due whatever their time, but only for this replica: another may have no process of theirs to ask.
/// `running` has the workspace of each check that this replica is making. Those count towards both limits.
pub async fn claim_due(
    db: impl PgExecutor<'_>,
    changed: &[Uuid],
    running: &[Uuid],
    limit: usize,
    limit_per_workspace: usize,
) -> sqlx::Result<Vec<(Uuid, Uuid)>> {
    let query = "WITH due AS (
            SELECT source_id, workspace_id, due_at,
                row_number() OVER (PARTITION BY workspace_id ORDER BY due_at)
                    + cardinality(array_positions($1, workspace_id)) AS place
            FROM mcp_server_checks JOIN resources ON id = source_id WHERE due_at <= now() OR source_id = ANY($5)
        ), claimed AS (
            SELECT source_id, workspace_id FROM mcp_server_checks checks JOIN due USING (source_id)
            WHERE place <= $3 AND (checks.due_at <= now() OR source_id = ANY($5))
            ORDER BY place, due.due_at LIMIT $2 FOR UPDATE OF checks SKIP LOCKED
        )
        UPDATE mcp_server_checks checks SET due_at = now() + make_interval(secs => $4)
        FROM claimed WHERE checks.source_id = claimed.source_id
        RETURNING claimed.source_id, claimed.workspace_id";
    sqlx::query_as(query)
        .bind(running)
        .bind((limit - running.len()) as i64)
        .bind(limit_per_workspace as i64)
        .bind(LEASE_SECONDS)
        .bind(changed)
        .fetch_all(db)
        .await
}

/// `outcome` is the protocol version in which the server listed its tools.
pub async fn record(
    db: impl PgExecutor<'_>,
    server: Uuid,
    outcome: Result<&str, &Failure>,
    stderr: Option<String>,
    next_in: u32,
) -> sqlx::Result<()> {
    sqlx::query(
        "UPDATE mcp_server_checks SET checked_at = now(), due_at = now() + make_interval(secs => $2 * (1 - random() / 10)), status = $3, error = $4,
            protocol_version = coalesce($5, protocol_version), stderr = $6 WHERE source_id = $1",
    )
    .bind(server)
    .bind(next_in.cast_signed())
    .bind(outcome.map_or_else(status, |_| "ok"))
    .bind(outcome.err().map(|failure| failure.message.replace(char::is_control, " ")))
    .bind(outcome.ok())
    .bind(stderr)
    .execute(db)
    .await
    .map(drop)
}

/// Puts the next check off, if the last one has passed and no call has failed since. Returns whether it was put off.
pub async fn skip_if_healthy(
    db: impl PgExecutor<'_>,
    server: Uuid,
    next_in: u32,
) -> sqlx::Result<bool> {
    let update = sqlx::query(
        "UPDATE mcp_server_checks checks SET due_at = now() + make_interval(secs => $2)
        WHERE source_id = $1 AND status = 'ok' AND NOT EXISTS (
            SELECT FROM source_health calls WHERE calls.source_id = $1 AND calls.status <> 'ok' AND calls.checked_at > checks.checked_at)",
    );
    let updated = update
        .bind(server)
        .bind(next_in.cast_signed())
        .execute(db)
        .await?;
    Ok(updated.rows_affected() > 0)
}

pub async fn waiting(db: impl PgExecutor<'_>, server: Uuid) -> Result<Definitions, StoreError> {
    let query = sqlx::query_scalar(
        "SELECT waiting FROM mcp_server_checks WHERE source_id = $1 AND waiting_count > 0",
    );
    let stored: Option<Vec<u8>> = query.bind(server).fetch_optional(db).await?;
    Ok(stored
        .map(|json| serde_json::from_slice(&json))
        .transpose()?
        .unwrap_or_default())
}

pub async fn set_waiting(
    db: impl PgExecutor<'_>,
    server: Uuid,
    waiting: &Definitions,
) -> Result<(), StoreError> {
    let query = sqlx::query(
        "UPDATE mcp_server_checks SET waiting = $2, waiting_count = $3,
            waiting_since = CASE WHEN $3 > 0 THEN coalesce(waiting_since, now()) END WHERE source_id = $1",
    );
    query
        .bind(server)
        .bind(serde_json::to_vec(waiting)?)
        .bind(waiting.len() as i32)
        .execute(db)
        .await?;
    Ok(())
}
