//! Each source's health, as its latest calls show it. It is stored in the transaction that stores their rows.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::{Value, json};
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::record::Row;
use crate::config::{Event, WorkspaceId, is_reserved};
use crate::json::replace_nul;
use crate::mcp::FailureCode;
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources::Kind;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    Down,
    NotConnected,
}

impl Status {
    /// `None` for a call that says nothing about its source, as one with bad arguments does.
    fn of(row: &Row<'_>) -> Option<Self> {
        let failed_with = |code: FailureCode| row.error_code == code.as_str();
        if row.error_code.is_empty() {
            return Some(Self::Ok);
        }
        if row.upstream_status == "401" || failed_with(FailureCode::NotConnected) {
            return Some(Self::NotConnected);
        }
        let unreachable = [
            FailureCode::UpstreamUnavailable,
            FailureCode::Timeout,
            FailureCode::EgressDenied,
        ];
        if row.upstream_status.starts_with('5') || unreachable.into_iter().any(failed_with) {
            return Some(Self::Down);
        }
        // An upstream that refuses one request, as with 404, is up and knows us.
        (!row.upstream_status.is_empty()).then_some(Self::Ok)
    }
}

/// The kind of source that the row's tool belongs to, if that is one of a workspace's own.
fn source_kind(row: &Row<'_>) -> Option<Kind> {
    let is_builders = row.agent.0 == row.workspace.0;
    if row.tool.starts_with("connection_") {
        Some(Kind::Connection)
    } else if is_builders || is_reserved(row.tool) {
        None
    } else {
        Some(Kind::McpServer)
    }
}

#[derive(Serialize)]
struct Observation {
    workspace_id: WorkspaceId,
    is_connection: bool,
    slug: String,
    status: Status,
    error: Option<String>,
    checked_at: DateTime<Utc>,
}

/// The last telling call of each source in one batch.
pub struct Observations(Vec<Observation>);

impl Observations {
    pub fn of(rows: &[Row<'_>]) -> Self {
        let mut latest = BTreeMap::new();
        for row in rows {
            if let Some(kind) = source_kind(row)
                && let Some(status) = Status::of(row)
            {
                latest.insert(
                    (row.workspace, kind == Kind::Connection, row.provider),
                    (status, row),
                );
            }
        }
        let observations =
            latest
                .into_iter()
                .map(
                    |((workspace_id, is_connection, slug), (status, row))| Observation {
                        workspace_id,
                        is_connection,
                        slug: slug.to_owned(),
                        status,
                        error: (!matches!(status, Status::Ok))
                            .then(|| replace_nul(row.error_message).into_owned()),
                        checked_at: DateTime::from_timestamp_micros(row.created_at)
                            .unwrap_or_default(),
                    },
                );
        Self(observations.collect())
    }

    /// Also sends `source.unauthorized` for each source that starts to fail on its credential.
    pub async fn store(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        // In order of id, so that replicas lock rows in one order. The last SELECT sees the table as it was before.
        let query = sqlx::query_as(
            "WITH seen AS (
                SELECT source.id, seen.* FROM json_to_recordset($1::json)
                    AS seen(workspace_id uuid, is_connection boolean, slug text, status text, error text, checked_at timestamptz)
                JOIN resources source ON source.workspace_id = seen.workspace_id AND source.slug = seen.slug
                    AND source.kind = CASE WHEN is_connection THEN $2 ELSE $3 END),
            stored AS (
                INSERT INTO source_health AS old SELECT id, status, error, checked_at FROM seen ORDER BY id
                ON CONFLICT (source_id) DO UPDATE SET status = excluded.status, error = excluded.error, checked_at = excluded.checked_at
                    WHERE old.checked_at <= excluded.checked_at
                RETURNING source_id)
            SELECT id, workspace_id, is_connection, slug, coalesce(error, '') FROM seen JOIN stored ON source_id = id
            WHERE status = 'not_connected'
                AND NOT EXISTS (SELECT FROM source_health WHERE source_id = id AND status = 'not_connected')",
        );
        let query = query
            .bind(json!(self.0).to_string())
            .bind(Kind::Connection)
            .bind(Kind::McpServer);
        let failing: Vec<(Uuid, Uuid, bool, String, String)> = query.fetch_all(&mut *db).await?;
        for (id, workspace, is_connection, slug, error) in failing {
            let kind = if is_connection {
                "connection"
            } else {
                "mcp_server"
            };
            let event = OutboxEvent {
                workspace,
                event: Event::SourceUnauthorized,
                summary: format!("{slug} has no credential that its upstream accepts. {error}"),
                data: json!({"source": slug, "kind": kind, "error": error}),
            };
            // A credential that only some operations accept would otherwise be announced at every other call.
            let hour = Utc::now().format("%FT%H");
            outbox::publish_once(db, &format!("unauthorized/{id}/{hour}"), &event).await?;
        }
        Ok(())
    }
}

/// As the admin API shows it. Calls from before the source's last edit say nothing about it.
pub async fn of(db: impl PgExecutor<'_>, source: Uuid) -> sqlx::Result<Value> {
    let query = sqlx::query_as(
        "SELECT status, error, checked_at FROM source_health JOIN resources ON id = source_id
        WHERE source_id = $1 AND checked_at >= updated_at",
    );
    let health: Option<(String, Option<String>, DateTime<Utc>)> =
        query.bind(source).fetch_optional(db).await?;
    Ok(match health {
        Some((status, error, checked_at)) => {
            json!({"status": status, "error": error, "checked_at": checked_at})
        }
        None => json!({"status": "unknown", "error": null, "checked_at": null}),
    })
}
