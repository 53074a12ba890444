//! Reads the usage log and its hourly rollups.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgExecutor};
use uuid::Uuid;

use super::LATENCY_BOUNDS_MS;
use crate::config::{Money, UserId, WorkspaceId};
use crate::store::listing::{Listing, like_pattern};
use crate::store::rows::from_row;

pub struct Filter {
    pub workspace: WorkspaceId,
    pub agents: Option<Vec<Uuid>>,
    /// Does not apply to [`hours`].
    pub users: Option<Vec<Uuid>>,
    /// A name, in which `*` matches anything.
    pub tool: Option<String>,
    /// Applies only to [`calls`], because rollups do not record sessions.
    pub session: Option<String>,
    /// Likewise.
    pub request_id: Option<String>,
    pub since: Option<DateTime<Utc>>,
    /// Exclusive.
    pub until: Option<DateTime<Utc>>,
}

impl Filter {
    pub fn of(workspace: WorkspaceId, agent: Option<Uuid>) -> Self {
        Self {
            workspace,
            agents: agent.map(|agent| vec![agent]),
            users: None,
            tool: None,
            session: None,
            request_id: None,
            since: None,
            until: None,
        }
    }

    /// Keeps only the calls of `user`, if there is one.
    pub fn seen_by(self, user: Option<UserId>) -> Self {
        Self {
            users: user.map(|user| vec![user.0]),
            ..self
        }
    }

    fn tool_pattern(&self) -> Option<String> {
        self.tool.as_deref().map(like_pattern)
    }
}

/// The ids of a workspace's agents whose names match `pattern`, including deleted ones and the Builder.
pub async fn agents_named(
    db: impl PgExecutor<'_>,
    workspace: WorkspaceId,
    pattern: &str,
) -> sqlx::Result<Vec<Uuid>> {
    let query = sqlx::query_scalar(
        "SELECT id FROM agent_names WHERE (workspace_id = $1 OR id = $1) AND name ILIKE $2",
    );
    let query = query.bind(workspace.0).bind(like_pattern(pattern));
    query.fetch_all(db).await
}

/// One row of the usage log.
#[derive(Serialize, JsonSchema)]
pub struct LoggedCall {
    pub id: Uuid,
    workspace_id: Uuid,
    /// The slug of the agent that called, even if it has been deleted, or `Builder`.
    pub agent: Option<String>,
    agent_is_deleted: bool,
    /// The name of the user who called.
    pub user: Option<String>,
    /// Whether that is a member, and not an application's user.
    pub user_is_member: Option<bool>,
    /// The slug of the tool's source, or the name of its built-in provider.
    pub provider_id: String,
    pub cost_cents: Money,
    #[schemars(extend("enum" = ["success", "error"]))]
    pub status: String,
    pub latency_ms: i32,
    pub created_at: DateTime<Utc>,
    pub metadata: CallMetadata,
}

from_row!(
    LoggedCall: id, workspace_id, agent, agent_is_deleted, user, user_is_member, provider_id, cost_cents, status, latency_ms, created_at;
    |row| metadata: row.try_get::<sqlx::types::Json<_>, _>("metadata")?.0
);

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CallMetadata {
    pub tool_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployed_agent_id: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_message: Option<String>,
    /// The rule that decided the call, or `writes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The site whose visitor made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<String>,
    /// The HTTP status of an upstream's error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_status: Option<u16>,
    /// It got the outcome of an earlier call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<bool>,
    /// The start of the arguments' JSON, for an agent with `record_payloads`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<String>,
    /// The start of the result, for an agent with `record_payloads`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<String>,
}

/// The short form of a call, which is shown to a model.
#[derive(Serialize)]
pub struct BriefCall {
    at: DateTime<Utc>,
    status: String,
    cost_cents: Money,
    latency_ms: i32,
    #[serde(flatten)]
    metadata: CallMetadata,
}

impl LoggedCall {
    pub fn cursor(&self) -> (DateTime<Utc>, Uuid) {
        (self.created_at, self.id)
    }

    pub fn brief(self) -> BriefCall {
        BriefCall {
            at: self.created_at,
            status: self.status,
            cost_cents: self.cost_cents,
            latency_ms: self.latency_ms,
            metadata: self.metadata,
        }
    }
}

/// One agent's calls of one tool in one hour.
#[derive(Serialize, JsonSchema)]
pub struct HourlyUsage {
    pub hour: DateTime<Utc>,
    pub deployed_agent_id: Uuid,
    /// Its slug, even if it has been deleted, or `Builder`.
    agent: Option<String>,
    pub tool_name: String,
    calls: i64,
    errors: i64,
    cost_cents: Money,
    latency_ms_sum: i64,
    latency_histogram: Vec<i64>,
    last_call_at: DateTime<Utc>,
}

from_row!(
    HourlyUsage: hour, deployed_agent_id, agent, tool_name, calls, errors, cost_cents, latency_ms_sum,
    latency_histogram, last_call_at
);

/// Newest first. `status` is `success`, `error`, an error's code or an upstream's HTTP status.
///
/// The query finds the matching hours in the rollups, and reads only those hours of the log. So a rare
/// agent, tool or failure is found among billions of rows without an index that would slow every insert.
pub fn calls(
    filter: &Filter,
    status: Option<&str>,
    before: Option<(DateTime<Utc>, Uuid)>,
    limit: i64,
) -> Listing<LoggedCall> {
    let before = [before, filter.until.map(|until| (until, Uuid::nil()))]
        .into_iter()
        .flatten()
        .min();
    Listing::new(
        "WITH span AS (
            SELECT min(started_at) AS first, max(last_active_at) AS last FROM agent_sessions WHERE workspace_id = $1 AND session_id = $9)
        SELECT id, workspace_id, provider_id, (cost_cents * 10000)::bigint AS cost_cents, status, latency_ms, created_at, metadata,
            (SELECT name FROM agent_names WHERE id = (metadata ->> 'deployed_agent_id')::uuid) AS agent,
            NOT EXISTS (SELECT FROM resources WHERE id = (metadata ->> 'deployed_agent_id')::uuid) AS agent_is_deleted,
            (SELECT name FROM users WHERE id = (metadata ->> 'user_id')::uuid) AS user,
            (SELECT issuer IS NOT NULL FROM users WHERE id = (metadata ->> 'user_id')::uuid) AS user_is_member
        FROM (
            SELECT DISTINCT hour
            FROM (SELECT *, NULL::uuid FROM usage_hourly WHERE $11 IS NULL UNION ALL SELECT * FROM user_hourly WHERE user_id = ANY($11)) rollups
            WHERE workspace_id = $1 AND ($2 IS NULL OR agent_id = ANY($2)) AND ($3 IS NULL OR tool_name LIKE $3 OR tool_name = '')
                AND ($4 IS NULL OR CASE WHEN $4 = 'success' THEN calls > errors ELSE errors > 0 END)
                AND ($5 IS NULL OR hour > $5 - interval '1 hour') AND ($6 IS NULL OR hour <= $6)
                AND ($9 IS NULL OR (hour > (SELECT first FROM span) - interval '1 hour'
                    AND hour <= (SELECT last FROM span)))
            ORDER BY hour DESC
        ) hours, LATERAL (
            SELECT * FROM usage_logs
            WHERE workspace_id = $1 AND created_at >= hour AND created_at < hour + interval '1 hour'
                AND ($2 IS NULL OR metadata ->> 'deployed_agent_id' = ANY($2::text[]))
                AND ($3 IS NULL OR metadata ->> 'tool_name' LIKE $3)
                AND ($9 IS NULL OR (metadata ->> 'session_id' = $9
                    AND created_at >= (SELECT first FROM span)
                    AND created_at <= (SELECT last FROM span)))
                AND ($11 IS NULL OR metadata ->> 'user_id' = ANY($11::text[]))
                AND ($10 IS NULL OR metadata ->> 'request_id' = $10)
                AND ($4 IS NULL OR $4 IN (status, metadata ->> 'error_code', metadata ->> 'upstream_status'))
                AND ($5 IS NULL OR created_at >= $5) AND ($6 IS NULL OR (created_at <= $6 AND (created_at, id) < ($6, $7)))
            ORDER BY created_at DESC, id DESC LIMIT $8
        ) calls
        ORDER BY hour DESC, created_at DESC, id DESC LIMIT $8",
    )
    .bind(filter.workspace.0)
    .bind(&filter.agents)
    .bind(filter.tool_pattern())
    .bind(status)
    .bind(filter.since)
    .bind(before.map(|(time, _)| time))
    .bind(before.map(|(_, id)| id))
    .bind(limit)
    .bind(&filter.session)
    .bind(&filter.request_id)
    .bind(&filter.users)
}

/// Newest first: every hour that overlaps the filter's span.
pub fn hours(
    filter: &Filter,
    before: Option<(DateTime<Utc>, Uuid, &str)>,
    limit: i64,
) -> Listing<HourlyUsage> {
    Listing::new(
        "SELECT hour, agent_id AS deployed_agent_id, tool_name, calls, errors, (cost_cents * 10000)::bigint AS cost_cents,
            latency_ms_sum, latency_histogram, last_call_at, (SELECT name FROM agent_names WHERE id = agent_id) AS agent
        FROM usage_hourly
        WHERE workspace_id = $1 AND ($2 IS NULL OR agent_id = ANY($2)) AND ($3 IS NULL OR tool_name LIKE $3)
            AND ($4 IS NULL OR hour > $4 - interval '1 hour') AND ($5 IS NULL OR hour < $5)
            AND ($6 IS NULL OR (hour, agent_id, tool_name) < ($6, $7, $8))
        ORDER BY hour DESC, agent_id DESC, tool_name DESC LIMIT $9",
    )
    .bind(filter.workspace.0)
    .bind(&filter.agents)
    .bind(filter.tool_pattern())
    .bind(filter.since)
    .bind(filter.until)
    .bind(before.map(|(hour, ..)| hour))
    .bind(before.map(|(_, agent, _)| agent))
    .bind(before.map(|(.., tool)| tool))
    .bind(limit)
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Totals {
    /// The tool's or the user's name, the start of the hour or day, or empty.
    pub key: String,
    /// In totals by user.
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<Uuid>,
    #[serde(flatten)]
    pub stats: CallStats,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct CallStats {
    calls: i64,
    errors: i64,
    cost_cents: Money,
    mean_ms: i64,
    /// Null if it is above the highest bound of the histogram.
    p50_ms_at_most: Option<u32>,
    p95_ms_at_most: Option<u32>,
    last_call_at: DateTime<Utc>,
}

struct TotalsRow {
    key: String,
    user_id: Option<Uuid>,
    calls: i64,
    errors: i64,
    cost_cents: Money,
    latency_ms_sum: i64,
    latency_histogram: Vec<i64>,
    last_call_at: DateTime<Utc>,
}

from_row!(
    TotalsRow: key, user_id, calls, errors, cost_cents, latency_ms_sum, latency_histogram, last_call_at
);

impl TotalsRow {
    /// The bound of the bucket that holds the percentile. `None` for the last bucket, which has no bound.
    fn percentile(&self, percent: i64) -> Option<u32> {
        let mut seen = 0;
        for (calls, bound) in self.latency_histogram.iter().zip(LATENCY_BOUNDS_MS) {
            seen += calls;
            if seen * 100 >= self.calls * percent {
                return Some(bound);
            }
        }
        None
    }

    fn into_totals(self) -> Totals {
        let stats = CallStats {
            calls: self.calls,
            errors: self.errors,
            cost_cents: self.cost_cents,
            mean_ms: self.latency_ms_sum / self.calls.max(1),
            p50_ms_at_most: self.percentile(50),
            p95_ms_at_most: self.percentile(95),
            last_call_at: self.last_call_at,
        };
        Totals {
            key: self.key,
            user_id: self.user_id,
            stats,
        }
    }
}

#[derive(Clone, Copy)]
pub enum By {
    Tool,
    /// Calls with no user are left out.
    User,
    Hour,
    Day,
    Nothing,
}

/// The sums over every hour that overlaps the filter's span, the most called first.
pub async fn totals(
    db: impl PgExecutor<'_>,
    filter: &Filter,
    by: By,
    limit: Option<i64>,
) -> sqlx::Result<Vec<Totals>> {
    let key = match by {
        By::Tool => "tool_name",
        By::User => "coalesce((SELECT name FROM users WHERE id = user_id), '')",
        By::Hour => r#"to_char(hour AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:00:00"Z"')"#,
        By::Day => "to_char(hour AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
        By::Nothing => "''::text",
    };
    let is_by_user = matches!(by, By::User);
    let rollups = if is_by_user || filter.users.is_some() {
        "(SELECT * FROM user_hourly WHERE $7::uuid[] IS NULL OR user_id = ANY($7)) rollups"
    } else {
        "usage_hourly"
    };
    let (user, group) = if is_by_user {
        ("user_id", "user_id")
    } else {
        ("NULL::uuid", "1")
    };
    let buckets: Vec<_> = (1..=LATENCY_BOUNDS_MS.len() + 1)
        .map(|at| format!("sum(latency_histogram[{at}])"))
        .collect();
    let rows: Vec<TotalsRow> = sqlx::query_as(AssertSqlSafe(format!(
        "SELECT {key} AS key, {user} AS user_id, sum(calls)::bigint AS calls, sum(errors)::bigint AS errors, (sum(cost_cents) * 10000)::bigint AS cost_cents,
            sum(latency_ms_sum)::bigint AS latency_ms_sum, ARRAY[{}]::bigint[] AS latency_histogram, max(last_call_at) AS last_call_at
        FROM {rollups}
        WHERE workspace_id = $1 AND ($2 IS NULL OR agent_id = ANY($2)) AND ($3 IS NULL OR tool_name LIKE $3)
            AND ($4 IS NULL OR hour > $4 - interval '1 hour') AND ($6 IS NULL OR hour < $6)
        GROUP BY {group} ORDER BY calls DESC, 1 LIMIT $5",
        buckets.join(", ")
    )))
    .bind(filter.workspace.0)
    .bind(&filter.agents)
    .bind(filter.tool_pattern())
    .bind(filter.since)
    .bind(limit)
    .bind(filter.until)
    .bind(&filter.users)
    .persistent(false)
    .fetch_all(db)
    .await?;
    Ok(rows.into_iter().map(TotalsRow::into_totals).collect())
}
