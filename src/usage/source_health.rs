//! Each source's health, as its latest calls show it. It is stored in the transaction that stores their rows.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::record::{NO_USER_ACCOUNT, ProviderKind, Row};
use crate::config::{Event, WorkspaceId};
use crate::json::replace_nul;
use crate::mcp::{Failure, FailureCode};
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources::Kind;
use crate::store::rows::from_row;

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
        if row.is_replay {
            return None;
        }
        if row.error_code.is_empty() {
            return Some(Self::Ok);
        }
        if row.error_message.ends_with(NO_USER_ACCOUNT) {
            return None;
        }
        if row.upstream_status == "401" || failed_with(FailureCode::NotConnected) {
            return Some(Self::NotConnected);
        }
        let unreachable = [
            FailureCode::UpstreamUnavailable,
            FailureCode::Timeout,
            FailureCode::EgressDenied,
        ];
        // Any other refusal, as with 404 or 429, can come before the credential is checked.
        let is_down =
            row.upstream_status.starts_with('5') || unreachable.into_iter().any(failed_with);
        is_down.then_some(Self::Down)
    }
}

#[derive(Serialize)]
struct Observation {
    /// `None` for a data API.
    workspace_id: Option<WorkspaceId>,
    kind: &'static str,
    slug: String,
    status: Status,
    error: Option<String>,
    checked_at: DateTime<Utc>,
    /// The error of the latest call whose credential was refused, unless a later call has succeeded. An outage since then
    /// does not show that the credential works.
    refusal: Option<String>,
}

/// Each source's status, from its last call in a batch that shows one.
pub struct Observations(Vec<Observation>);

impl Observations {
    pub fn of(rows: &[Row<'_>]) -> Self {
        let mut latest = BTreeMap::new();
        for row in rows {
            if let Some(kind) = row.provider_kind()
                && let Some(status) = Status::of(row)
            {
                let owner = (kind != ProviderKind::DataApi).then_some(row.workspace);
                let source = (owner, kind, row.provider);
                let refused = match status {
                    Status::Ok => None,
                    Status::NotConnected => Some(row),
                    Status::Down => latest.get(&source).and_then(|(_, _, refused)| *refused),
                };
                latest.insert(source, (status, row, refused));
            }
        }
        let error_of = |row: &Row<'_>| replace_nul(row.error_message).into_owned();
        let mut observations = Vec::new();
        for ((workspace_id, kind, slug), (status, row, refused)) in latest {
            let error = match status {
                Status::Ok => None,
                Status::Down | Status::NotConnected => Some(error_of(row)),
            };
            observations.push(Observation {
                workspace_id,
                kind: kind.name(),
                slug: slug.to_owned(),
                status,
                error,
                checked_at: DateTime::from_timestamp_micros(row.created_at).unwrap_or_default(),
                refusal: refused.map(error_of),
            });
        }
        Self(observations)
    }

    /// Also sends `source.unauthorized` for each source that starts to fail on its credential.
    pub async fn store(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        // In order of id, so that replicas lock rows in one order. A failure after an edit of the source is a new one.
        let upsert = sqlx::query_as(
            "WITH seen AS (
                SELECT source.id, status, error, checked_at, refusal FROM json_to_recordset($1::json)
                    AS seen(workspace_id uuid, kind text, slug text, status text, error text, checked_at timestamptz, refusal text)
                JOIN resources source ON source.kind = seen.kind AND source.slug = seen.slug
                    AND (source.workspace_id = seen.workspace_id OR (source.workspace_id IS NULL AND seen.workspace_id IS NULL))
            ), stored AS (
                INSERT INTO source_health AS old (source_id, status, error, checked_at)
                SELECT id, status, error, checked_at FROM seen ORDER BY id
                ON CONFLICT (source_id) DO UPDATE SET status = excluded.status, error = excluded.error, checked_at = excluded.checked_at,
                    is_announced = old.is_announced AND excluded.status <> 'ok'
                        AND EXISTS (SELECT FROM resources WHERE id = old.source_id AND updated_at <= old.checked_at)
                    WHERE old.checked_at <= excluded.checked_at
                RETURNING source_id, is_announced
            )
            SELECT id, refusal FROM seen JOIN stored ON source_id = id WHERE refusal IS NOT NULL AND NOT is_announced",
        );
        let upsert = upsert.bind(json!(self.0).to_string());
        let unannounced: Vec<(Uuid, String)> = upsert.fetch_all(&mut *db).await?;
        if unannounced.is_empty() {
            return Ok(());
        }

        // At most one event an hour between edits. Otherwise a credential that only some operations
        // accept would cause an event at every other call.
        let claim = sqlx::query_as(
            "UPDATE source_health SET is_announced = true, announced_at = now()
            FROM resources JOIN unnest($1::uuid[], $2::text[]) AS refused(id, refusal) USING (id)
            WHERE id = source_id
                AND (announced_at IS NULL OR announced_at < greatest(updated_at, now() - interval '1 hour'))
            RETURNING workspace_id, kind, slug, refusal",
        );
        let (ids, refusals): (Vec<Uuid>, Vec<String>) = unannounced.into_iter().unzip();
        let due: Vec<(Option<Uuid>, Kind, String, String)> =
            claim.bind(ids).bind(refusals).fetch_all(&mut *db).await?;
        for (workspace, kind, slug, error) in due {
            // Webhooks belong to workspaces, and a data API's credential is the operator's.
            let Some(workspace) = workspace else {
                tracing::error!(
                    source = slug,
                    error,
                    "a data API has no credential that its upstream accepts"
                );
                continue;
            };
            let event = OutboxEvent {
                workspace,
                event: Event::SourceUnauthorized,
                summary: format!("{slug} has no credential that its upstream accepts. {error}"),
                data: json!({"source": slug, "kind": kind, "error": error}),
            };
            outbox::publish(db, &event, None).await?;
        }
        Ok(())
    }
}

/// How an API connection's latest calls went.
#[derive(Serialize, JsonSchema)]
pub struct ConnectionHealth {
    #[schemars(extend("enum" = ["ok", "down", "not_connected", "unknown"]))]
    status: String,
    error: Option<String>,
    checked_at: Option<DateTime<Utc>>,
}

from_row!(ConnectionHealth: status, error, checked_at);

/// The error of the connection's latest call, if up to five of its calls, among the workspace's latest, have all failed. Health
/// leaves out statuses such as 403 and 404, which one call can cause.
pub async fn constant_error(
    db: impl PgExecutor<'_>,
    workspace: WorkspaceId,
    slug: &str,
) -> sqlx::Result<Option<String>> {
    let query = sqlx::query_scalar(
        "SELECT (array_agg(metadata->>'error_message' ORDER BY created_at DESC))[1]
        FROM (
            SELECT * FROM (SELECT * FROM usage_logs WHERE workspace_id = $1 AND created_at > now() - interval '1 day' ORDER BY created_at DESC LIMIT 1000) latest
            WHERE provider_id = $2 ORDER BY created_at DESC LIMIT 5
        ) own
        HAVING bool_and(metadata ? 'upstream_status' AND status = 'error')",
    );
    Ok(query
        .bind(workspace.0)
        .bind(slug)
        .fetch_optional(db)
        .await?
        .flatten())
}

/// Calls from before the source's last edit say nothing about its health.
pub async fn of(db: impl PgExecutor<'_>, source: Uuid) -> sqlx::Result<ConnectionHealth> {
    let query = sqlx::query_as(
        "SELECT status, error, checked_at FROM source_health JOIN resources ON id = source_id
        WHERE source_id = $1 AND checked_at >= updated_at",
    );
    let health = query.bind(source).fetch_optional(db).await?;
    Ok(health.unwrap_or_else(|| ConnectionHealth {
        status: "unknown".into(),
        error: None,
        checked_at: None,
    }))
}

/// The failure of the source's latest call, if that came after its last edit, and after `since` if there is one.
pub async fn failure_since(
    db: impl PgExecutor<'_>,
    source: Uuid,
    since: Option<DateTime<Utc>>,
) -> sqlx::Result<Option<Failure>> {
    let query = sqlx::query_as(
        "SELECT status, error FROM source_health JOIN resources ON id = source_id
        WHERE source_id = $1 AND status <> 'ok' AND checked_at >= updated_at AND ($2 IS NULL OR checked_at > $2)",
    );
    let latest: Option<(String, String)> =
        query.bind(source).bind(since).fetch_optional(db).await?;
    Ok(latest.map(|(status, error)| match status.as_str() {
        "not_connected" => Failure::new(FailureCode::NotConnected, error),
        _ => Failure::new(FailureCode::UpstreamUnavailable, error),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::record::tests::row;

    fn observe(statuses: &[&'static str]) -> serde_json::Value {
        let call = |&status| match status {
            "200" => row("connection_p_get"),
            _ => Row {
                error_code: "UPSTREAM_ERROR",
                upstream_status: status,
                error_message: status,
                ..row("connection_p_get")
            },
        };
        let rows = Vec::from_iter(statuses.iter().map(call));
        let Observations(seen) = Observations::of(&rows);
        json!([seen[0].status, seen[0].refusal])
    }

    #[test]
    fn a_refused_credential_outlasts_an_outage_but_not_a_success() {
        assert_eq!(observe(&["401", "500", "503"]), json!(["down", "401"]));
        assert_eq!(observe(&["401", "200", "500"]), json!(["down", null]));
        assert_eq!(observe(&["500", "401"]), json!(["not_connected", "401"]));
    }
}
