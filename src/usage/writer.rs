//! The background task that stores the spool in PostgreSQL, reads balances from it, and renews this replica's leases.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use sqlx::{Connection, PgConnection};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::account::Account;
use super::adder::Adder;
use super::balances::log_lost_spending;
use super::batch::Batch;
use super::deferred::Deferred;
use super::leasing::BEGIN_RENEWAL;
use super::record::{decode_all, lengths_by_workspace};
use super::spool::Segment;
use super::totals::Debits;
use super::{Accounts, Spool, deferred};
use crate::replicas::{Membership, Replica};
use crate::store::{BEGIN_READ, Store, StoreError, with_timeout};

/// Also how soon other replicas learn of this one's spending, and this one of theirs.
const INTERVAL: Duration = Duration::from_millis(250);
/// The most bytes in one batch. Totals are written once per batch, so large batches let a writer that is behind catch up.
const BATCH_LEN: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum WriterError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot read the spool: {0}")]
    Spool(#[from] io::Error),
}

#[derive(Clone)]
pub struct WriterHandle {
    flushes: mpsc::Sender<FlushRequest>,
    pub health: Arc<Health>,
}

struct FlushRequest {
    needs_totals: bool,
    /// Dropping it wakes the caller.
    done: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Health {
    pub is_failing: AtomicBool,
    pub rows_stored: AtomicU64,
}

impl WriterHandle {
    /// Waits briefly until a report's rows and totals include the calls that have completed.
    pub async fn catch_up(&self) {
        self.flush(true, Duration::from_secs(5)).await;
    }

    /// Waits briefly until the balances in the database include the calls that have completed.
    pub async fn catch_up_balances(&self) {
        self.flush(false, Duration::from_secs(2)).await;
    }

    async fn flush(&self, needs_totals: bool, limit: Duration) {
        let (done, wait) = oneshot::channel();
        let request = FlushRequest { needs_totals, done };
        if self.flushes.try_send(request).is_ok() {
            let _ = tokio::time::timeout(limit, wait).await;
        }
    }
}

pub struct Writer {
    store: Store,
    spool: Arc<Spool>,
    accounts: Arc<Accounts>,
    replica: Arc<Replica>,
    /// As it was when leases were last renewed.
    membership: Membership,
    health: Arc<Health>,
    flushes: mpsc::Receiver<FlushRequest>,
    adder: Adder,
    connection: Option<PgConnection>,
    cursor: Option<Cursor>,
    /// A batch that may or may not have been committed. It is retried unchanged until that is known.
    pending: Option<Batch>,
    /// Every transaction older than this has been seen by a read of the balances. Zero makes the next one read all.
    balances_horizon: i64,
    /// What this run has put in `deferred_totals`, by the row's id, until it sees that the row has been added up.
    deferred: Vec<(Uuid, Debits)>,
    /// False while earlier runs' rows are replayed, because the agents' budgets are not known yet.
    may_defer: bool,
}

struct Cursor {
    segment: Uuid,
    offset: u64,
    /// The furthest that this run has stored. `offset` is behind it only after the database has lost rows.
    high_water_mark: u64,
    is_damaged: bool,
}

impl Cursor {
    fn is_replaying(&self) -> bool {
        self.offset < self.high_water_mark
    }
}

impl Writer {
    /// Replays what earlier runs left in the spool, then loads every balance. No call may run before that.
    pub async fn start(
        store: Store,
        spool: Arc<Spool>,
        accounts: Arc<Accounts>,
        replica: Arc<Replica>,
    ) -> Result<(Self, WriterHandle), WriterError> {
        let (requests, flushes) = mpsc::channel(1_024);
        let mut db = store.connection().await?;
        let mut writer = Self {
            store,
            spool,
            // What is replayed was spent by an earlier run, so these accounts must not count it as their own.
            accounts: Arc::default(),
            replica,
            membership: Membership::default(),
            health: Arc::default(),
            flushes,
            adder: Adder::default(),
            connection: None,
            cursor: None,
            pending: None,
            balances_horizon: 0,
            deferred: Vec::new(),
            may_defer: false,
        };
        while writer.store_next(&mut db).await? {}
        deferred::add_up_all(&mut db).await?;
        writer.accounts = accounts;
        writer.may_defer = true;
        with_timeout(writer.replica.heartbeat(&mut db)).await?;
        // The first finds the balances, and the second leases them.
        writer.update_accounts(&mut db).await?;
        writer.update_accounts(&mut db).await?;
        writer.connection = Some(db);
        let handle = WriterHandle {
            flushes: requests,
            health: Arc::clone(&writer.health),
        };
        Ok((writer, handle))
    }

    /// After `stop`, stores what is left and ends.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut requests = Vec::new();
        let renewals = Arc::clone(&self.accounts.renewals);
        let mut next_flush = Instant::now() + INTERVAL;
        loop {
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(next_flush) => {}
                () = stop.cancelled() => {}
                1.. = self.flushes.recv_many(&mut requests, 1_024) => {}
                // Calls may wait for this, so no batch is stored first. After a failure, the next flush tries again.
                () = renewals.notify.notified(), if self.connection.is_some() => {
                    self.renew_leases().await;
                    continue;
                }
            }
            let is_last = stop.is_cancelled();
            let reports = requests.extract_if(.., |request| request.needs_totals);
            let reports = reports.map(|request| request.done).collect();
            let outcome = self.flush(reports, is_last).await;
            requests.clear();
            next_flush = Instant::now() + INTERVAL;
            if outcome.is_err() {
                self.accounts.fail_renewals();
            }
            let was_failing = self.health.is_failing.swap(outcome.is_err(), Relaxed);
            match (was_failing, outcome) {
                (false, Err(error)) => {
                    tracing::error!(%error, "cannot store usage; rows wait in the spool")
                }
                (true, Ok(())) => tracing::info!("storing usage again"),
                _ => {}
            }
            if is_last {
                return;
            }
        }
    }

    async fn renew_leases(&mut self) {
        if let Some(mut db) = self.connection.take()
            && self.update_accounts(&mut db).await.is_ok()
        {
            self.connection = Some(db);
        }
    }

    /// A connection on which anything failed is dropped, which also ends its transaction.
    async fn flush(
        &mut self,
        mut reports: Vec<oneshot::Sender<()>>,
        is_last: bool,
    ) -> Result<(), WriterError> {
        let mut db = match self.connection.take() {
            Some(db) => db,
            None => self.reconnect().await?,
        };
        loop {
            // Read before the batch is made, so that no later batch defers the spending that the budget counts.
            self.adder.has_new_budget |= self.accounts.has_new_budget.swap(false, Relaxed);
            let has_more = self.store_next(&mut db).await?;
            let waiting = with_timeout(deferred::waiting(&mut db)).await?;
            if !has_more {
                self.adder.reports.append(&mut reports);
            }
            // While lost rows are being stored again, the balances would wrongly show them as lost.
            if !self.cursor.as_ref().is_some_and(Cursor::is_replaying) {
                self.update_accounts(&mut db).await?;
            }
            self.adder.start_if_due(&self.store, waiting);
            if !has_more {
                break;
            }
        }
        if is_last {
            deferred::add_up_all(&mut db).await?;
            with_timeout(self.replica.leave(&mut db)).await?;
        }
        self.connection = Some(db);
        Ok(())
    }

    /// After a failover the server may be behind, so the cursor and all balances are read again, and all leases written.
    async fn reconnect(&mut self) -> Result<PgConnection, StoreError> {
        let mut db = self.store.connection().await?;
        // A copy that is behind may lack this run, and have an earlier one's leases. The periodic heartbeat may insert it first.
        let _ = with_timeout(self.replica.heartbeat(&mut db)).await;
        self.balances_horizon = 0;
        self.accounts.for_each(Account::renew_soon);
        if let Some(cursor) = &mut self.cursor {
            let query =
                sqlx::query_scalar("SELECT stored_bytes FROM spool_cursors WHERE segment = $1")
                    .bind(cursor.segment);
            let stored: Option<i64> = with_timeout(query.fetch_optional(&mut db)).await?;
            let stored = stored.map_or(Segment::START, i64::cast_unsigned);
            if stored < cursor.offset {
                cursor.offset = stored;
                self.pending = None;
            }
        }
        Ok(db)
    }

    /// Stores one batch, and returns whether more is waiting.
    async fn store_next(&mut self, db: &mut PgConnection) -> Result<bool, WriterError> {
        let (segment, is_sealed) = self.spool.oldest();
        // For a segment of an earlier run this is a guess, which the first batch corrects.
        self.cursor.take_if(|cursor| cursor.segment != segment.id);
        let fresh = Cursor {
            segment: segment.id,
            offset: Segment::START,
            high_water_mark: 0,
            is_damaged: false,
        };
        let cursor = self.cursor.get_or_insert(fresh);
        if self.pending.is_none() && cursor.offset < segment.len {
            let may_defer = self.may_defer && !cursor.is_replaying();
            let accounts = may_defer.then_some(&*self.accounts);
            let batch = tokio::task::block_in_place(|| read_batch(&segment, cursor, accounts))?;
            self.pending = Some(batch);
        }
        if let Some(batch) = &mut self.pending {
            cursor.offset = with_timeout(batch.store(db, self.replica.id)).await?;
            if cursor.offset == batch.end && batch.end <= cursor.high_water_mark {
                for (payer, _, lost) in batch.debits.iter() {
                    log_lost_spending(payer, lost.money(), "stored that again from the spool");
                }
            } else if cursor.offset == batch.end {
                cursor.high_water_mark = batch.end;
                self.accounts.record_stored(&batch.debits);
                if let Some(deferred) = batch.deferred.take() {
                    self.deferred.push((deferred.id, deferred.debits));
                }
                self.spool
                    .record_stored(batch.end - batch.start, &batch.lengths);
                self.health
                    .rows_stored
                    .fetch_add(batch.rows as u64, Relaxed);
            }
            self.pending = None;
        }
        if is_sealed && cursor.offset >= segment.len {
            tokio::task::block_in_place(|| self.spool.retire(segment.id, cursor.is_damaged))?;
        }
        Ok(is_sealed || cursor.offset < segment.len)
    }

    /// Reads what has been spent and credited since the last read, on any replica, and renews the leases that are due.
    async fn update_accounts(&mut self, db: &mut PgConnection) -> Result<(), StoreError> {
        self.follow_membership();
        let is_alone = self.membership.live <= 1;
        if !is_alone {
            with_timeout(self.accounts.queue_recalled(db, self.replica.id)).await?;
        }
        let mut renewals = self.accounts.due_renewals();
        let begin = if renewals.is_empty() {
            BEGIN_READ
        } else {
            BEGIN_RENEWAL
        };
        // In one snapshot, so that a debit is either in its payer's total, or still deferred or leased.
        let mut db = with_timeout(db.begin_with(begin)).await?;
        if !self.deferred.is_empty() {
            let waiting = with_timeout(deferred::waiting(&mut db)).await?.ids;
            for (_, debits) in self
                .deferred
                .extract_if(.., |(id, _)| !waiting.contains(id))
            {
                self.accounts.record_stored(&debits);
            }
        }
        let callers = renewals.callers();
        let read = self
            .accounts
            .read_balances(&mut db, self.balances_horizon, &callers, is_alone);
        self.balances_horizon = with_timeout(read).await?;
        if !renewals.is_empty() {
            with_timeout(renewals.store(&mut db, &self.replica)).await?;
        }
        with_timeout(db.commit()).await?;
        renewals.finish();
        Ok(())
    }

    fn follow_membership(&mut self) {
        let membership = self.replica.membership();
        if membership.registrations != self.membership.registrations {
            self.accounts.for_each(Account::forget_lease);
            self.accounts.for_each(Account::renew_soon);
        } else if membership.live != self.membership.live {
            self.accounts.for_each_resident(Account::renew_soon);
        }
        if membership.live != self.membership.live {
            // What a replica has stored just after it came, or just before it went, has not been read.
            self.balances_horizon = 0;
        }
        self.membership = membership;
    }
}

/// With `accounts`, the batch may defer its totals.
fn read_batch(
    segment: &Segment,
    cursor: &mut Cursor,
    accounts: Option<&Accounts>,
) -> io::Result<Batch> {
    // Rows that are stored a second time go in batches of their own, because they are not counted again.
    let end = if cursor.is_replaying() {
        cursor.high_water_mark
    } else {
        segment.len
    };
    let remaining = end - cursor.offset;
    let mut bytes = vec![0; remaining.min(BATCH_LEN) as usize];
    segment.file.read_exact_at(&mut bytes, cursor.offset)?;
    let decoded = decode_all(&bytes, remaining <= BATCH_LEN);
    if decoded.damaged > 0 {
        tracing::warn!(segment = %segment.id, bytes = decoded.damaged, "skipped a damaged part of the spool; the file is kept");
        cursor.is_damaged = true;
    }
    let batch_end = cursor.offset + decoded.consumed as u64;
    let deferred = accounts
        .filter(|_| deferred::is_worthwhile(&decoded.rows))
        .map(|accounts| Deferred::new(&decoded.rows, accounts.budgeted_among(&decoded.rows)));
    let mut batch = Batch::new(
        segment.id,
        cursor.offset,
        batch_end,
        &decoded.rows,
        deferred,
    );
    batch.lengths = lengths_by_workspace(&bytes[..decoded.consumed]);
    Ok(batch)
}

/// Drops whole days of rows once they are older than `days`, and the sessions that ended in them. The rollups stay.
pub async fn expire_rows(store: &Store, days: u32) -> sqlx::Result<()> {
    let drop_partitions =
        sqlx::query_scalar("SELECT drop_usage_partitions((now() AT TIME ZONE 'UTC')::date - $1)");
    let dropped_days: i32 = drop_partitions
        .bind(days.cast_signed())
        .fetch_one(&store.pool)
        .await?;
    if dropped_days > 0 {
        tracing::info!(
            days = dropped_days,
            "dropped usage rows past their retention"
        );
    }
    let delete_sessions = sqlx::query(
        "WITH of_users AS (DELETE FROM user_sessions WHERE last_active_at < now() - make_interval(days => $1 + 1))
        DELETE FROM agent_sessions WHERE last_active_at < now() - make_interval(days => $1 + 1)",
    );
    delete_sessions
        .bind(days.cast_signed())
        .execute(&store.pool)
        .await?;
    Ok(())
}
