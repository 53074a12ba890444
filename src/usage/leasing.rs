//! Renews this replica's leases in PostgreSQL, and notices when another replica recalls them.
//!
//! Only the writer does this, between its batches. So it knows exactly which of its charges are stored.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use foldhash::HashMap;
use sqlx::{PgConnection, Row};
use uuid::Uuid;

use super::Accounts;
use super::account::Account;
use super::amount::Amount;
use super::lease::{OtherLeases, Renewal};
use super::payer::Payer;
use crate::replicas::Replica;

/// Notices on it say that a replica has recalled leases, or has answered a recall.
pub const CHANNEL: &str = "toolgate_leases";
/// Replicas take turns, and each sees the totals and the leases as they were at one moment after its turn began.
pub const BEGIN_RENEWAL: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL idle_in_transaction_session_timeout = '5s';
    LOCK TABLE lease_lock IN EXCLUSIVE MODE";
const MAX_AT_ONCE: usize = 2_000;

/// The accounts that are renewed in one transaction. Unless that is committed, they go back to the queue.
pub struct Renewals {
    accounts: Vec<Arc<Account>>,
    begun: Vec<Renewal>,
}

impl Accounts {
    pub(super) fn due_renewals(&self) -> Renewals {
        let mut queue = self.renewals.payers.lock();
        let count = queue.len().min(MAX_AT_ONCE);
        let mut payers = Vec::from_iter(queue.drain(..count));
        if !queue.is_empty() {
            self.renewals.notify.notify_one();
        }
        drop(queue);
        payers.sort_unstable();
        payers.dedup();
        Renewals {
            accounts: payers
                .into_iter()
                .filter_map(|payer| self.find(payer))
                .collect(),
            begun: Vec::new(),
        }
    }

    /// Refuses the calls that wait for a lease.
    pub(super) fn fail_renewals(&self) {
        let payers = std::mem::take(&mut *self.renewals.payers.lock());
        for account in payers.into_iter().filter_map(|payer| self.find(payer)) {
            account.fail_renewal();
        }
    }

    /// Queues the leases that another replica has recalled since they were last renewed.
    pub(super) async fn queue_recalled(
        &self,
        db: &mut PgConnection,
        replica: Uuid,
    ) -> sqlx::Result<()> {
        let select = sqlx::query_as(
            "SELECT DISTINCT payer_kind, payer_id FROM leases other JOIN leases own USING (payer_id, payer_kind)
            WHERE other.recalled_at > now() - interval '30 seconds' AND own.replica_id = $1 AND other.recalled_at > own.renewed_at",
        );
        let rows: Vec<(String, Uuid)> = select.bind(replica).fetch_all(db).await?;
        for (kind, id) in rows {
            if let Some(account) = self.find(Payer::of_kind(&kind, id)) {
                account.renew_soon();
            }
        }
        Ok(())
    }
}

impl Renewals {
    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    fn payers(&self) -> impl Iterator<Item = Payer> {
        self.accounts.iter().map(|account| account.payer)
    }

    pub fn callers(&self) -> Vec<Uuid> {
        let callers = self
            .payers()
            .filter(|payer| matches!(payer, Payer::Caller(_)));
        callers.map(Payer::id).collect()
    }

    /// In a transaction that began with [`BEGIN_RENEWAL`], and whose totals the accounts have been given.
    pub async fn store(&mut self, db: &mut PgConnection, replica: &Replica) -> sqlx::Result<()> {
        let now = sqlx::query_scalar("SELECT clock_timestamp()")
            .fetch_one(&mut *db)
            .await?;
        let others = self.other_leases(db, replica.id, now).await?;
        let replicas = replica.membership().live;
        let mut concerns_others = false;
        for account in &self.accounts {
            let others = others.get(&account.payer).copied().unwrap_or_default();
            let renewal = account.begin_renewal(others, replicas, now);
            concerns_others |= renewal.recalls || others.is_recall_open;
            self.begun.push(renewal);
        }

        let renewals = || self.begun.iter();
        let write = sqlx::query(
            "WITH renewals AS (SELECT * FROM unnest($1, $2, $3, $4, $5) AS t(payer_id, payer_kind, units, calls, recalls)),
                ended AS (DELETE FROM leases WHERE replica_id = $6
                    AND (payer_id, payer_kind) IN (SELECT payer_id, payer_kind FROM renewals WHERE units IS NULL)),
                renewed AS (INSERT INTO leases AS old
                    SELECT payer_id, payer_kind, $6, units * 0.0001, calls, $7, CASE WHEN recalls THEN $7 END FROM renewals WHERE units IS NOT NULL
                    ON CONFLICT (payer_id, payer_kind, replica_id) DO UPDATE SET cents = excluded.cents, calls = excluded.calls,
                        renewed_at = $7, recalled_at = coalesce(excluded.recalled_at, old.recalled_at))
            SELECT pg_notify($8, '') WHERE $9",
        );
        let write = write
            .bind(Vec::from_iter(self.payers().map(Payer::id)))
            .bind(Vec::from_iter(self.payers().map(Payer::kind)))
            .bind(Vec::from_iter(
                renewals().map(|renewal| renewal.total.map(|total| total.money().0)),
            ))
            .bind(Vec::from_iter(
                renewals().map(|renewal| renewal.total.map(Amount::calls)),
            ))
            .bind(Vec::from_iter(renewals().map(|renewal| renewal.recalls)))
            .bind(replica.id)
            .bind(now)
            .bind(CHANNEL)
            .bind(concerns_others);
        write.execute(db).await.map(drop)
    }

    async fn other_leases(
        &self,
        db: &mut PgConnection,
        replica: Uuid,
        now: DateTime<Utc>,
    ) -> sqlx::Result<HashMap<Payer, OtherLeases>> {
        let select = sqlx::query(
            "SELECT t.id, t.kind, (sum(other.cents) * 10000)::bigint AS units, sum(other.calls)::bigint AS calls,
                (sum(CASE WHEN live.id IS NULL THEN other.cents ELSE 0 END) * 10000)::bigint AS stranded_units,
                sum(CASE WHEN live.id IS NULL THEN other.calls ELSE 0 END)::bigint AS stranded_calls,
                min(other.renewed_at) FILTER (WHERE live.id IS NOT NULL AND (other.cents > 0 OR other.calls > 0)) AS oldest_renewal,
                coalesce(bool_or(other.recalled_at > least(own.renewed_at, $4 - interval '2 seconds')), false) AS has_recalled,
                coalesce(bool_or(other.recalled_at > own.renewed_at), false) AS is_recall_open
            FROM unnest($1, $2) AS t(id, kind)
                JOIN leases other ON (other.payer_id, other.payer_kind) = (t.id, t.kind) AND other.replica_id <> $3
                LEFT JOIN leases own ON (own.payer_id, own.payer_kind, own.replica_id) = (t.id, t.kind, $3)
                LEFT JOIN live_replicas live ON live.id = other.replica_id
            GROUP BY t.id, t.kind",
        );
        let select = select
            .bind(Vec::from_iter(self.payers().map(Payer::id)))
            .bind(Vec::from_iter(self.payers().map(Payer::kind)))
            .bind(replica)
            .bind(now);
        let mut leases = HashMap::default();
        for row in select.fetch_all(db).await? {
            let others = OtherLeases {
                total: Amount::new(row.try_get("units")?, row.try_get("calls")?),
                stranded: Amount::new(
                    row.try_get("stranded_units")?,
                    row.try_get("stranded_calls")?,
                ),
                oldest_renewal: row.try_get("oldest_renewal")?,
                has_recalled: row.try_get("has_recalled")?,
                is_recall_open: row.try_get("is_recall_open")?,
            };
            leases.insert(
                Payer::of_kind(row.try_get("kind")?, row.try_get("id")?),
                others,
            );
        }
        Ok(leases)
    }

    /// Once their transaction has been committed.
    pub fn finish(mut self) {
        for (account, renewal) in self.accounts.drain(..).zip(self.begun.drain(..)) {
            account.end_renewal(renewal);
        }
    }
}

impl Drop for Renewals {
    fn drop(&mut self) {
        for account in &self.accounts {
            account.fail_renewal();
        }
    }
}
