//! Reads the usage log and its hourly rollups.

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::Value;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::config::{Cents, WorkspaceId};

pub struct Filter {
    pub workspace: WorkspaceId,
    pub agent: Option<Uuid>,
    pub tool: Option<String>,
    pub since: Option<DateTime<Utc>>,
    /// Exclusive.
    pub until: Option<DateTime<Utc>>,
}

#[derive(Serialize, sqlx::FromRow)]
pub struct LoggedCall {
    pub id: Uuid,
    workspace_id: Uuid,
    provider_id: String,
    #[sqlx(try_from = "i64")]
    cost_cents: Cents,
    status: String,
    latency_ms: i32,
    pub created_at: DateTime<Utc>,
    metadata: Value,
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Hour {
    pub hour: DateTime<Utc>,
    pub deployed_agent_id: Uuid,
    pub tool_name: String,
    calls: i64,
    errors: i64,
    #[sqlx(try_from = "i64")]
    cost_cents: Cents,
    latency_ms_sum: i64,
    latency_histogram: Vec<i64>,
    last_call_at: DateTime<Utc>,
}

/// Newest first. `status` is `success`, `error` or an error's code.
///
/// The rollups name the hours that hold a match, and only those are read, so a rare agent, tool or failure is found
/// among billions of rows with no index of its own to pay for on every call.
pub async fn calls(
    db: impl PgExecutor<'_>,
    filter: &Filter,
    status: Option<&str>,
    before: Option<(DateTime<Utc>, Uuid)>,
    limit: i64,
) -> sqlx::Result<Vec<LoggedCall>> {
    let before = [before, filter.until.map(|until| (until, Uuid::nil()))].into_iter().flatten().min();
    sqlx::query_as(
        "SELECT id, workspace_id, provider_id, (cost_cents * 10000)::bigint AS cost_cents, status, latency_ms, created_at, metadata
        FROM (
            SELECT DISTINCT hour FROM usage_hourly
            WHERE workspace_id = $1 AND ($2 IS NULL OR agent_id = $2) AND ($3 IS NULL OR tool_name IN ($3, ''))
                AND ($4 IS NULL OR CASE WHEN $4 = 'success' THEN calls > errors ELSE errors > 0 END)
                AND ($5 IS NULL OR hour > $5 - interval '1 hour') AND ($6 IS NULL OR hour <= $6)
            ORDER BY hour DESC
        ) hours, LATERAL (
            SELECT * FROM usage_logs
            WHERE workspace_id = $1 AND created_at >= hour AND created_at < hour + interval '1 hour'
                AND ($2 IS NULL OR metadata ->> 'deployed_agent_id' = $2::text)
                AND ($3 IS NULL OR metadata ->> 'tool_name' = $3)
                AND ($4 IS NULL OR $4 IN (status, metadata ->> 'error_code'))
                AND ($5 IS NULL OR created_at >= $5) AND ($6 IS NULL OR (created_at <= $6 AND (created_at, id) < ($6, $7)))
            ORDER BY created_at DESC, id DESC LIMIT $8
        ) calls
        ORDER BY hour DESC, created_at DESC, id DESC LIMIT $8",
    )
    .bind(filter.workspace.0)
    .bind(filter.agent)
    .bind(&filter.tool)
    .bind(status)
    .bind(filter.since)
    .bind(before.map(|(time, _)| time))
    .bind(before.map(|(_, id)| id))
    .bind(limit)
    .persistent(false)
    .fetch_all(db)
    .await
}

/// Newest first: every hour that overlaps the filter's span.
pub async fn hours(
    db: impl PgExecutor<'_>,
    filter: &Filter,
    before: Option<(DateTime<Utc>, Uuid, &str)>,
    limit: i64,
) -> sqlx::Result<Vec<Hour>> {
    sqlx::query_as(
        "SELECT hour, agent_id AS deployed_agent_id, tool_name, calls, errors, (cost_cents * 10000)::bigint AS cost_cents,
            latency_ms_sum, latency_histogram, last_call_at
        FROM usage_hourly
        WHERE workspace_id = $1 AND ($2 IS NULL OR agent_id = $2) AND ($3 IS NULL OR tool_name = $3)
            AND ($4 IS NULL OR hour > $4 - interval '1 hour') AND ($5 IS NULL OR hour < $5)
            AND ($6 IS NULL OR (hour, agent_id, tool_name) < ($6, $7, $8))
        ORDER BY hour DESC, agent_id DESC, tool_name DESC LIMIT $9",
    )
    .bind(filter.workspace.0)
    .bind(filter.agent)
    .bind(&filter.tool)
    .bind(filter.since)
    .bind(filter.until)
    .bind(before.map(|(hour, ..)| hour))
    .bind(before.map(|(_, agent, _)| agent))
    .bind(before.map(|(.., tool)| tool))
    .bind(limit)
    .persistent(false)
    .fetch_all(db)
    .await
}
