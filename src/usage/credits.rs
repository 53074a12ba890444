//! Top-ups, the balances stored in PostgreSQL, and the ledger of top-ups and charges.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use sqlx::PgExecutor;

use crate::config::{Money, WorkspaceId};
use crate::store::audit::{self, Actor, AuditEvent};
use crate::store::rows::from_row;
use crate::store::{BEGIN_WRITE, Store};

/// Keeps every sum well inside 64 bits.
const MAX_CREDITED: Money = Money(Money::MAX.0 * 100);

#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Balance {
    pub balance_cents: Money,
    pub credited_cents: Money,
    spent_cents: Money,
}

#[derive(Debug, thiserror::Error)]
pub enum TopUpError {
    #[error("this idempotency key was already used for {0} cents")]
    KeyReused(Money),
    #[error("a workspace can be credited at most {MAX_CREDITED} cents in all")]
    TooMuch,
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

pub async fn balance(db: impl PgExecutor<'_>, workspace: WorkspaceId) -> sqlx::Result<Balance> {
    let query = sqlx::query_as(
        "SELECT (credited_cents * 10000)::bigint, (spent_cents * 10000)::bigint FROM balances WHERE workspace_id = $1",
    );
    let (credited, spent): (i64, i64) = query
        .bind(workspace.0)
        .fetch_optional(db)
        .await?
        .unwrap_or_default();
    Ok(Balance {
        balance_cents: Money(credited - spent),
        credited_cents: Money(credited),
        spent_cents: Money(spent),
    })
}

/// Adds `amount` to the balance. `key` is an idempotency key: a repeated request adds nothing.
pub async fn top_up(
    store: &Store,
    actor: Actor,
    workspace: WorkspaceId,
    amount: Money,
    key: &str,
) -> Result<Balance, TopUpError> {
    let mut transaction = store.pool.begin_with(BEGIN_WRITE).await?;
    let added = sqlx::query(
        "WITH added AS (INSERT INTO top_ups VALUES ($1, $2, $3 * 0.0001) ON CONFLICT DO NOTHING RETURNING amount_cents)
        INSERT INTO balances (workspace_id, credited_cents) SELECT $1, amount_cents FROM added
        ON CONFLICT (workspace_id) DO UPDATE
            SET credited_cents = balances.credited_cents + excluded.credited_cents, changed_by = DEFAULT",
    )
    .bind(workspace.0)
    .bind(key)
    .bind(amount.0)
    .execute(&mut *transaction)
    .await?;
    let query = sqlx::query_scalar(
        "SELECT (amount_cents * 10000)::bigint FROM top_ups WHERE workspace_id = $1 AND idempotency_key = $2",
    );
    let query = query.bind(workspace.0).bind(key);
    let recorded = Money(query.fetch_one(&mut *transaction).await?);
    let balance = balance(&mut *transaction, workspace).await?;
    if recorded != amount {
        return Err(TopUpError::KeyReused(recorded));
    }
    if balance.credited_cents > MAX_CREDITED {
        return Err(TopUpError::TooMuch);
    }
    if added.rows_affected() > 0 {
        let detail = json!({"amount_cents": amount, "idempotency_key": key});
        let event = AuditEvent::new(workspace.0, "credits.add", "credits".into(), detail);
        audit::record(&mut transaction, actor, &[event]).await?;
    }
    transaction.commit().await?;
    Ok(balance)
}

/// A top-up, or the charges of one hour, which are negative.
#[derive(Serialize, JsonSchema)]
pub struct LedgerEntry {
    #[schemars(extend("enum" = ["top_up", "charges"]))]
    kind: String,
    pub at: DateTime<Utc>,
    amount_cents: Money,
    pub idempotency_key: Option<String>,
}

from_row!(LedgerEntry: kind, at, amount_cents, idempotency_key);

/// Newest first. Charges are read from the rollups, which are written with the debits and outlive the usage rows.
pub async fn ledger(
    db: impl PgExecutor<'_>,
    workspace: WorkspaceId,
    before: Option<&(DateTime<Utc>, String)>,
    limit: i64,
) -> sqlx::Result<Vec<LedgerEntry>> {
    sqlx::query_as(
        "SELECT kind, at, (amount * 10000)::bigint AS amount_cents, nullif(key, '') AS idempotency_key FROM (
            (SELECT 'top_up' AS kind, created_at AS at, amount_cents AS amount, idempotency_key AS key FROM top_ups
                WHERE workspace_id = $1 AND ($2 IS NULL OR (created_at, idempotency_key) < ($2, $3))
                ORDER BY at DESC, key DESC LIMIT $4)
            UNION ALL
            (SELECT 'charges', hour, -sum(cost_cents), '' FROM usage_hourly
                WHERE workspace_id = $1 AND cost_cents > 0 AND ($2 IS NULL OR (hour <= $2 AND (hour, '') < ($2, $3)))
                GROUP BY hour ORDER BY hour DESC LIMIT $4)
        ) entries ORDER BY at DESC, key DESC LIMIT $4",
    )
    .bind(workspace.0)
    .bind(before.map(|(time, _)| time))
    .bind(before.map(|(_, key)| key))
    .bind(limit)
    .persistent(false)
    .fetch_all(db)
    .await
}
