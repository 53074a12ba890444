//! What all replicas know of a webhook endpoint: when it may next be sent to, and whether it is gone.

use std::time::Duration;

use sqlx::PgExecutor;
use uuid::Uuid;

use super::resources::Resource;

pub const DISABLED: &str =
    "the endpoint answered 410 Gone, so nothing is sent to it until it is changed";

/// A replica's turn to send one delivery.
pub struct Turn {
    /// The endpoint has answered 429 in the last ten minutes.
    pub is_limited: bool,
}

/// `None` while the endpoint is paused, or another replica has its turn. A turn that is not ended lasts for `lease`.
pub async fn take_turn(
    db: impl PgExecutor<'_>,
    endpoint: &Resource,
    lease: Duration,
) -> sqlx::Result<Option<Turn>> {
    let query = sqlx::query_scalar(
        "INSERT INTO webhook_endpoints AS known VALUES ($1, now() + $2, $3)
        ON CONFLICT (endpoint_id) DO UPDATE SET next_send_at = now() + $2, revision = $3
            WHERE known.next_send_at <= now() OR known.revision < $3
        RETURNING (limited_at > now() - interval '10 minutes') IS TRUE",
    );
    let is_limited = query
        .bind(endpoint.id)
        .bind(lease)
        .bind(endpoint.revision)
        .fetch_optional(db)
        .await?;
    Ok(is_limited.map(|is_limited| Turn { is_limited }))
}

pub async fn end_turn(
    db: impl PgExecutor<'_>,
    endpoint: Uuid,
    pause: Duration,
    was_limited: bool,
) -> sqlx::Result<()> {
    let update = sqlx::query(
        "UPDATE webhook_endpoints SET next_send_at = now() + $2, limited_at = CASE WHEN $3 THEN now() ELSE limited_at END
        WHERE endpoint_id = $1",
    );
    update
        .bind(endpoint)
        .bind(pause)
        .bind(was_limited)
        .execute(db)
        .await?;
    Ok(())
}

pub async fn disable(db: impl PgExecutor<'_>, endpoint: &Resource) -> sqlx::Result<()> {
    sqlx::query("UPDATE webhook_endpoints SET gone_at_revision = $2 WHERE endpoint_id = $1")
        .bind(endpoint.id)
        .bind(endpoint.revision)
        .execute(db)
        .await?;
    Ok(())
}

pub async fn is_disabled(db: impl PgExecutor<'_>, endpoint: &Resource) -> sqlx::Result<bool> {
    sqlx::query_scalar("SELECT EXISTS (SELECT FROM webhook_endpoints WHERE endpoint_id = $1 AND gone_at_revision = $2)")
        .bind(endpoint.id)
        .bind(endpoint.revision)
        .fetch_one(db)
        .await
}
