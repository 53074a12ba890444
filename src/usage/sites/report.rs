//! Reads the stored use of one site.

use chrono::{DateTime, Days, NaiveDate, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::PgPool;
use uuid::Uuid;

use crate::store::rows::from_row;

#[derive(Serialize, JsonSchema)]
pub struct SiteReport {
    /// When a page last asked for the site's config, to within five minutes.
    last_seen_at: Option<DateTime<Utc>>,
    /// For each day in UTC, each tool that was called.
    days: Vec<ToolDay>,
    /// The kinds of error with which calls failed, the latest first.
    errors: Vec<ErrorCount>,
    /// The reasons for which pages could not register tools, the latest first.
    unregistered: Vec<ErrorCount>,
}

#[derive(Serialize, JsonSchema)]
struct ToolDay {
    day: NaiveDate,
    tool: String,
    calls: i64,
    failures: i64,
    total_ms: i64,
}

from_row!(ToolDay: day, tool, calls, failures, total_ms);

#[derive(Serialize, JsonSchema)]
struct ErrorCount {
    tool: String,
    kind: String,
    count: i64,
    last_at: DateTime<Utc>,
}

from_row!(ErrorCount: tool, kind, count, last_at);

/// `days` includes today.
pub async fn report(pool: &PgPool, site: Uuid, days: u32) -> sqlx::Result<SiteReport> {
    let before = Utc::now().date_naive() - Days::new(days.into());
    let last_seen = sqlx::query_scalar("SELECT last_at FROM site_polls WHERE site_id = $1");
    let days = sqlx::query_as(
        "SELECT day, tool, sum(count)::bigint AS calls, sum(count * (error <> '')::int)::bigint AS failures, sum(total_ms)::bigint AS total_ms
        FROM site_usage WHERE site_id = $1 AND day > $2 AND is_call GROUP BY day, tool ORDER BY day, tool",
    );
    let errors = |is_call: bool| {
        let query = sqlx::query_as(
            "SELECT tool, error AS kind, sum(count)::bigint AS count, max(last_at) AS last_at
            FROM site_usage WHERE site_id = $1 AND day > $2 AND is_call = $3 AND error <> '' GROUP BY tool, error ORDER BY last_at DESC",
        );
        query.bind(site).bind(before).bind(is_call).fetch_all(pool)
    };
    Ok(SiteReport {
        last_seen_at: last_seen.bind(site).fetch_optional(pool).await?,
        days: days.bind(site).bind(before).fetch_all(pool).await?,
        errors: errors(true).await?,
        unregistered: errors(false).await?,
    })
}
