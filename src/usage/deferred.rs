//! Totals that are added some seconds after their calls were stored.
//!
//! With thousands of busy agents, nearly every call of a batch has an hourly total and an agent's spending of its own, and
//! updating those costs PostgreSQL several times what the call's row does. Such a batch stores its calls in one row of
//! `deferred_totals` instead. Any replica later deletes those rows and adds up their calls, in one transaction.
//!
//! Nothing that limits spending is deferred: not a balance, nor the spending of a user, a token or an agent that has a budget.

use std::time::Duration;

use foldhash::HashSet;
use futures_util::TryStreamExt;
use sqlx::{Connection, PgConnection, PgPool};
use uuid::Uuid;

use super::payer::Payer;
use super::record::{Row, decode_all};
use super::totals::{Debits, HourlyTotals, hourly_key};
use crate::config::AgentId;
use crate::store::{self, BEGIN_WRITE, StoreError, with_timeout};

pub const MAX_DELAY: Duration = Duration::from_secs(10);
/// Updating this many totals with every batch takes about 1% of a core.
const MAX_DIRECT_TOTALS: usize = 200;
/// Bounds one transaction, however much has piled up.
const MAX_BATCHES_AT_ONCE: usize = 64;
/// The advisory lock of whoever adds them up.
const LOCK: Uuid = Uuid::from_u128(u128::from_be_bytes(*b"deferred  totals"));

pub fn is_worthwhile(rows: &[Row<'_>]) -> bool {
    let mut totals = HashSet::default();
    rows.iter().any(|row| {
        totals.insert((hourly_key(row), row.user));
        totals.len() > MAX_DIRECT_TOTALS
    })
}

pub struct Deferred {
    pub id: Uuid,
    records: Vec<u8>,
    /// The agents whose spending is not deferred.
    pub budgeted: HashSet<AgentId>,
    /// Those of the other agents.
    pub debits: Debits,
}

impl Deferred {
    pub fn new(rows: &[Row<'_>], budgeted: HashSet<AgentId>) -> Self {
        let mut records = Vec::new();
        let mut debits = Debits::default();
        for row in rows {
            let brief = Row {
                provider: "",
                session: "",
                arguments: "",
                result: "",
                request_id: "",
                upstream_status: "",
                error_message: "",
                rule: "",
                site: "",
                ..*row
            };
            records.extend_from_slice(&brief.encode());
            if !budgeted.contains(&row.agent) {
                debits.add(Payer::Agent(row.agent), row);
            }
        }
        Self {
            id: Uuid::new_v4(),
            records,
            budgeted,
            debits,
        }
    }

    pub async fn store(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query(
            "INSERT INTO deferred_totals (id, records, debited_agents) VALUES ($1, $2, $3)",
        )
        .bind(self.id)
        .bind(&self.records)
        .bind(Vec::from_iter(self.budgeted.iter().map(|agent| agent.0)))
        .execute(db)
        .await?;
        Ok(())
    }
}

/// The rows of `deferred_totals`, of all replicas.
pub struct Waiting {
    /// Oldest first.
    pub ids: Vec<Uuid>,
    pub is_overdue: bool,
}

pub async fn waiting(db: &mut PgConnection) -> sqlx::Result<Waiting> {
    let query = sqlx::query_as(
        "SELECT id, created_at < now() - $1 FROM deferred_totals ORDER BY created_at",
    );
    let rows: Vec<(Uuid, bool)> = query.bind(MAX_DELAY).fetch_all(db).await?;
    Ok(Waiting {
        is_overdue: rows.iter().any(|(_, is_overdue)| *is_overdue),
        ids: rows.into_iter().map(|(id, _)| id).collect(),
    })
}

pub async fn has_deferred_totals(pool: &PgPool) -> sqlx::Result<bool> {
    let query = sqlx::query_scalar("SELECT EXISTS (SELECT FROM deferred_totals)");
    query.fetch_one(pool).await
}

/// Adds the calls of `waiting` to their totals, unless another replica has done so.
pub async fn add_up(db: &mut PgConnection, waiting: &Waiting) -> Result<(), StoreError> {
    for ids in waiting.ids.chunks(MAX_BATCHES_AT_ONCE) {
        with_timeout(add_up_batches(db, ids)).await?;
    }
    Ok(())
}

pub async fn add_up_all(db: &mut PgConnection) -> Result<(), StoreError> {
    let waiting = with_timeout(waiting(db)).await?;
    add_up(db, &waiting).await
}

async fn add_up_batches(db: &mut PgConnection, ids: &[Uuid]) -> sqlx::Result<()> {
    let mut transaction = db.begin_with(BEGIN_WRITE).await?;
    store::lock(&mut transaction, LOCK).await?;
    let mut hourly = HourlyTotals::default();
    let mut debits = Debits::default();
    let delete = sqlx::query_as::<_, (Vec<u8>, Vec<Uuid>)>(
        "DELETE FROM deferred_totals WHERE id = ANY($1) RETURNING records, debited_agents",
    );
    let mut deleted = delete.bind(ids).fetch(&mut *transaction);
    while let Some((records, debited_agents)) = deleted.try_next().await? {
        let debited_agents = HashSet::from_iter(debited_agents);
        tokio::task::block_in_place(|| {
            for row in &decode_all(&records, true).rows {
                hourly.add(row);
                if !debited_agents.contains(&row.agent.0) {
                    debits.add(Payer::Agent(row.agent), row);
                }
            }
        });
    }
    drop(deleted);
    hourly.store(&mut transaction).await?;
    debits.store(&mut transaction, None).await?;
    transaction.commit().await
}
