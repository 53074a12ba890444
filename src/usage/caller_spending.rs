//! What users and tokens have spent. There are too many to keep them all in memory, so each account is loaded with its
//! caller's first call, and is dropped once nothing uses it and the database has all of its charges.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use chrono::NaiveDate;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use super::Accounts;
use super::account::Account;
use super::amount::Amount;
use super::payer::{Bucket, Payer};
use crate::config::Money;

/// A payer, a day, and the money and the calls that they have spent on it.
pub(super) type DayTotal = (Uuid, NaiveDate, Money, i64);

impl Accounts {
    pub fn loaded_caller(&self, id: Uuid) -> Option<Arc<Account>> {
        self.find(Payer::Caller(id))
    }

    pub async fn of_caller(&self, db: &mut PgConnection, id: Uuid) -> sqlx::Result<Arc<Account>> {
        if let Some(account) = self.loaded_caller(id) {
            return Ok(account);
        }
        let query = sqlx::query_as(
            "SELECT day, (spent_cents * 10000)::bigint, calls FROM caller_spending WHERE payer_id = $1 AND day > current_date - 33 ORDER BY day",
        );
        let days: Vec<(NaiveDate, Money, i64)> = query.bind(id).fetch_all(db).await?;
        // An account that is not loaded has no charge on its way to the database, so these totals are complete.
        let account = Account::new(Payer::Caller(id), Arc::clone(&self.renewals));
        for (day, money, calls) in days {
            account.record_total(Bucket::Day(day), Amount::new(money, calls));
        }
        Ok(Arc::clone(
            &self.callers.entry(id).or_insert(Arc::new(account)),
        ))
    }

    pub fn forget_idle_callers(&self) {
        self.callers.retain(|_, account| {
            account.is_recent.swap(false, Relaxed)
                || Arc::strong_count(account) > 1
                || !account.retire()
        });
    }

    /// The totals that transactions from `horizon` on have changed. For a horizon of 0, those of all loaded accounts.
    pub(super) async fn changed_caller_totals(
        &self,
        db: &mut PgConnection,
        horizon: i64,
    ) -> sqlx::Result<Vec<DayTotal>> {
        if self.callers.is_empty() {
            return Ok(Vec::new());
        }
        let loaded =
            (horizon == 0).then(|| Vec::from_iter(self.callers.iter().map(|entry| *entry.key())));
        let query = sqlx::query_as(
            "SELECT payer_id, day, (spent_cents * 10000)::bigint, calls FROM caller_spending
            WHERE changed_by >= $1::text::xid8 AND ($2 IS NULL OR payer_id = ANY($2)) AND day > current_date - 33",
        );
        query
            .bind(horizon)
            .bind(loaded)
            .persistent(false)
            .fetch_all(db)
            .await
    }

    pub(super) fn record_caller_totals(&self, totals: Vec<DayTotal>) {
        for (id, day, money, calls) in totals {
            if let Some(account) = self.callers.get(&id) {
                account.record_total(Bucket::Day(day), Amount::new(money, calls));
            }
        }
    }
}

/// A change can be missed while its account is being loaded, so a lease is renewed against all of its totals.
pub(super) async fn totals_of(
    db: &mut PgConnection,
    callers: &[Uuid],
) -> sqlx::Result<Vec<DayTotal>> {
    if callers.is_empty() {
        return Ok(Vec::new());
    }
    let query = sqlx::query_as(
        "SELECT payer_id, day, (spent_cents * 10000)::bigint, calls FROM caller_spending WHERE payer_id = ANY($1) AND day > current_date - 33",
    );
    query.bind(callers).fetch_all(db).await
}

/// Deletes the days that no budget counts any more.
pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let delete = sqlx::query("DELETE FROM caller_spending WHERE day < current_date - 33");
    delete.execute(db).await?;
    Ok(())
}
