//! Stores this replica's calls, finds those of all replicas, and keeps the index of lost ones current.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::cancellations::Cancellations;
use super::index::Index;
use super::quota::Quota;
use super::rows::{self, Found, Hold, Identity, LEASE, ROW_SIZE, SealedResult, StoredResult};
use crate::config::{AgentId, Digest};
use crate::http::{FairLimiter, Share, boxed};
use crate::store::{CallPool, Store, StoreError, with_timeout};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// So that a burst of notifications causes few polls.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Longer than a write takes to commit, so that no poll misses one.
const POLL_OVERLAP: Duration = Duration::from_secs(4);
/// Longer than any row without a key goes unchanged.
const FIRST_POLL_TIME: Duration = Duration::from_secs(40 * 86_400);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// For how long a write is tried again while PostgreSQL is down.
const RETRY_TIME: Duration = Duration::from_secs(600);
const STOP_WAIT: Duration = Duration::from_secs(3);
/// The bytes of the calls that wait to be written.
const MAX_UNSTORED_LEN: u64 = 256 << 20;
/// Past its quota, a workspace's lost calls are kept without their results, up to this much more.
const OVERDRAFT: i64 = 16 << 20;

pub struct StoredCalls {
    pub(super) store: Store,
    pub(super) pool: Arc<CallPool>,
    index: Index,
    quota: Quota,
    pub cancellations: Cancellations,
    /// The ids of the rows whose lease this replica renews, by run.
    running: DashMap<Uuid, Uuid>,
    unstored: FairLimiter,
    /// The worker that ran a call may have stopped before its row is written.
    runtime: Handle,
    tasks: TaskTracker,
    /// Makes [`StoredCalls::watch`] poll now.
    pub notify: Notify,
}

pub enum Claim {
    /// The key is new, and this call may run.
    Granted(Running),
    Taken(Found),
    TakenByOtherArguments,
    OverQuota,
}

/// What becomes of a stored call when a run of it ends.
pub enum RunOutcome {
    Result(StoredResult),
    /// A failure with nothing sent. It is found only by the call's id, so a repeat runs.
    Refusal(StoredResult),
    Held(Hold),
    Unknown,
    /// Nothing was done, or its result was delivered after all. So a repeat runs.
    Discarded,
}

/// PostgreSQL could not be reached in time, or the workspace had no room.
pub struct NotStored;

#[derive(PartialEq)]
pub(super) enum RowState {
    Inserted,
    Missing,
}

/// A stored call that runs on this replica. If this is dropped, its outcome is unknown.
pub struct Running {
    pub id: Uuid,
    outcome_sender: oneshot::Sender<RunOutcome>,
    pub is_keyed: bool,
    /// Says whether it has got a row, once that is known.
    inserted: watch::Receiver<Option<bool>>,
    stored: oneshot::Receiver<Result<(), NotStored>>,
}

impl Running {
    pub async fn has_row(&mut self) -> bool {
        let inserted = self.inserted.wait_for(Option::is_some).await;
        inserted.is_ok_and(|has_row| *has_row == Some(true))
    }

    /// The row is written in the background. What this returns says whether it has been.
    pub fn end(self, outcome: RunOutcome) -> oneshot::Receiver<Result<(), NotStored>> {
        let _ = self.outcome_sender.send(outcome);
        self.stored
    }
}

impl StoredCalls {
    pub fn new(store: Store, pool: Arc<CallPool>) -> Self {
        Self {
            store,
            pool,
            index: Index::default(),
            quota: Quota::new(),
            cancellations: Cancellations::new(),
            running: DashMap::new(),
            unstored: FairLimiter::new(MAX_UNSTORED_LEN, Share::Proportional),
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            notify: Notify::new(),
        }
    }

    pub fn has_lost_calls(&self, agent: AgentId) -> bool {
        self.index.has_agent(agent)
    }

    pub fn may_be_lost(&self, agent: AgentId, fingerprint: i64) -> bool {
        self.index.has(agent, fingerprint)
    }

    /// For a call with a key, before it is sent.
    pub async fn claim(self: &Arc<Self>, call: Identity) -> Result<Claim, StoreError> {
        let run = Uuid::new_v4();
        let mut db = self.pool.acquire(call.workspace).await?;
        loop {
            let has_room =
                with_timeout(self.quota.room(&mut db, call.workspace)).await? >= ROW_SIZE;
            if has_room {
                match with_timeout(rows::insert(&mut db, &call, run)).await {
                    Ok(false) => {}
                    Ok(true) => {
                        self.quota.count(call.workspace, ROW_SIZE);
                        return Ok(Claim::Granted(self.follow(call, run, RowState::Inserted)));
                    }
                    // The row may have been committed all the same, and must not pass for a call that was sent.
                    Err(error) => {
                        self.follow(call, run, RowState::Inserted)
                            .end(RunOutcome::Discarded);
                        return Err(error);
                    }
                }
            }
            match with_timeout(rows::with_key(&mut db, &call)).await? {
                Some((digest, found)) if digest == call.digest => return Ok(Claim::Taken(found)),
                Some(_) => return Ok(Claim::TakenByOtherArguments),
                None if !has_room => return Ok(Claim::OverQuota),
                // The other call has just ended without being sent.
                None => {}
            }
        }
    }

    /// For a call without a key whose response will not be delivered. `None` if too many wait to be written.
    pub fn keep_lost(self: &Arc<Self>, call: Identity) -> Option<Running> {
        if !self.unstored.has_room_for(call.workspace, ROW_SIZE as u64) {
            return None;
        }
        self.index.begin_storing(call.agent, call.fingerprint);
        Some(self.follow(call, Uuid::new_v4(), RowState::Missing))
    }

    /// The oldest lost call that `repeat` repeats.
    pub async fn collect_lost(
        &self,
        repeat: &Identity,
    ) -> Result<Option<(Identity, Found)>, StoreError> {
        let searched_at = Instant::now();
        Ok(match self.collect(repeat, None).await? {
            // Its row is about to be written.
            None if !self
                .index
                .remove(repeat.agent, repeat.fingerprint, searched_at) =>
            {
                let unwritten = Identity {
                    id: Uuid::nil(),
                    ..*repeat
                };
                Some((unwritten, Found::Running { was_held: false }))
            }
            found => found,
        })
    }

    /// With an `id`, that call of the caller of `repeat`.
    pub async fn collect(
        &self,
        repeat: &Identity,
        id: Option<Uuid>,
    ) -> Result<Option<(Identity, Found)>, StoreError> {
        let mut db = self.pool.acquire(repeat.workspace).await?;
        with_timeout(rows::collect(&mut db, repeat, id)).await
    }

    pub fn open(&self, result: &SealedResult) -> Option<StoredResult> {
        result.open(&self.store.cipher)
    }

    /// For a call that has no row yet, and waits for approval. Returns false if its workspace has no room.
    pub async fn hold(&self, call: &Identity, hold: &Hold) -> Result<bool, StoreError> {
        with_timeout(self.store_held(call, Uuid::new_v4(), hold)).await
    }

    async fn store_held(
        &self,
        call: &Identity,
        run: Uuid,
        hold: &Hold,
    ) -> Result<bool, StoreError> {
        let sealed = self.store.cipher.seal(call.id, &hold.request);
        let len = ROW_SIZE + sealed.len() as i64;
        let mut db = self.pool.acquire(call.workspace).await?;
        if !hold.is_resumed && self.quota.room(&mut db, call.workspace).await? < len {
            return Ok(false);
        }
        self.quota.count(call.workspace, len);
        rows::hold(&mut db, call, run, hold, &sealed).await?;
        if !call.is_keyed {
            self.index.add(
                call.agent,
                call.fingerprint,
                Instant::now() + call.lifetime(),
            );
        }
        Ok(true)
    }

    /// Shows the other replicas that the call runs, and stores its outcome.
    pub(super) fn follow(self: &Arc<Self>, call: Identity, run: Uuid, row: RowState) -> Running {
        let (outcome_sender, ended) = oneshot::channel();
        let (has_stored, stored) = oneshot::channel();
        let (has_inserted, inserted) = watch::channel(None);
        let calls = Arc::clone(self);
        let follow = async move {
            calls.running.insert(run, call.id);
            calls.unstored.add(call.workspace, ROW_SIZE as u64);
            let mut has_row = row == RowState::Inserted;
            if !has_row {
                has_row = retry(|| calls.insert_lost(&call, run))
                    .await
                    .unwrap_or(false);
                calls.index.end_storing(
                    call.agent,
                    call.fingerprint,
                    Instant::now() + call.lifetime(),
                );
            }
            let _ = has_inserted.send(Some(has_row));
            let outcome = ended.await.unwrap_or(RunOutcome::Unknown);
            let result = calls.store_outcome(&call, run, outcome).await;
            calls.unstored.release(call.workspace, ROW_SIZE as u64);
            calls.running.remove(&run);
            let _ = has_stored.send(result);
        };
        self.tasks.spawn_on(boxed(follow), &self.runtime);
        Running {
            id: call.id,
            is_keyed: call.is_keyed,
            outcome_sender,
            inserted,
            stored,
        }
    }

    /// Returns false if its workspace has no room.
    async fn insert_lost(&self, call: &Identity, run: Uuid) -> Result<bool, StoreError> {
        let mut db = self.pool.acquire(call.workspace).await?;
        if self.quota.room(&mut db, call.workspace).await? <= -OVERDRAFT {
            return Ok(false);
        }
        self.quota.count(call.workspace, ROW_SIZE);
        Ok(rows::insert(&mut db, call, run).await?)
    }

    async fn store_outcome(
        &self,
        call: &Identity,
        run: Uuid,
        outcome: RunOutcome,
    ) -> Result<(), NotStored> {
        let answers_repeats = !matches!(outcome, RunOutcome::Refusal(_));
        match outcome {
            RunOutcome::Discarded => self.discard(call, run).await,
            RunOutcome::Held(hold) => {
                if let Ok(true) = retry(|| self.store_held(call, run, &hold)).await {
                    return Ok(());
                }
                if hold.has_begun {
                    self.store_result(call, run, None, true).await?;
                } else {
                    self.discard(call, run).await?;
                }
                Err(NotStored)
            }
            RunOutcome::Result(result) | RunOutcome::Refusal(result) => {
                self.store_result(call, run, Some(result), answers_repeats)
                    .await
            }
            RunOutcome::Unknown => self.store_result(call, run, None, answers_repeats).await,
        }
    }

    async fn discard(&self, call: &Identity, run: Uuid) -> Result<(), NotStored> {
        let delete = || async {
            Ok(rows::delete(&mut *self.pool.acquire(call.workspace).await?, call, run).await?)
        };
        retry(delete).await.map(drop)
    }

    /// With no `result`, the call's outcome is unknown.
    async fn store_result(
        &self,
        call: &Identity,
        run: Uuid,
        result: Option<StoredResult>,
        answers_repeats: bool,
    ) -> Result<(), NotStored> {
        let workspace = call.workspace;
        let sealed = result
            .map(|result| tokio::task::block_in_place(|| self.store.cipher.seal(call.id, &result)));
        let sealed = sealed.filter(|sealed| self.unstored.try_add(workspace, sealed.len() as u64));
        let len = sealed.as_ref().map_or(0, Vec::len);
        let stored = retry(|| async {
            let mut db = self.pool.acquire(workspace).await?;
            // A call with a key was let in under the quota, and has been promised its result.
            let has_room =
                call.is_keyed || self.quota.room(&mut db, workspace).await? >= len as i64;
            // If its lease had run out, a repeat may have been told that it is unknown, and have taken its row.
            if !call.is_keyed && has_room && sealed.is_some() {
                rows::insert(&mut db, call, run).await?;
            }
            rows::end(
                &mut db,
                call,
                run,
                sealed.as_deref().filter(|_| has_room),
                answers_repeats,
            )
            .await?;
            self.quota
                .count(workspace, if has_room { len as i64 } else { 0 });
            Ok(())
        })
        .await;
        self.unstored.release(workspace, len as u64);
        stored
    }

    /// Before the first call, so that a restart forgets no lost one.
    pub async fn load(&self) -> Result<(), StoreError> {
        self.load_lost(FIRST_POLL_TIME).await
    }

    async fn load_lost(&self, time: Duration) -> Result<(), StoreError> {
        for (agent, fingerprint, seconds) in
            with_timeout(rows::lost_within(&self.store.pool, time)).await?
        {
            self.index.add(
                AgentId(agent),
                fingerprint,
                Instant::now() + seconds_of(seconds),
            );
        }
        Ok(())
    }

    async fn load_cancellations(&self) -> Result<(), StoreError> {
        // From before the query, so that no cancellation seems later than it was, and hits a later request.
        let asked_at = Instant::now();
        for (agent, digest, seconds) in
            with_timeout(rows::cancelled_within(&self.store.pool, POLL_OVERLAP)).await?
        {
            let at = asked_at.checked_sub(seconds_of(seconds));
            at.inspect(|at| self.cancellations.add(AgentId(agent), Digest(digest), *at));
        }
        Ok(())
    }

    /// Learns what other replicas have lost, and shows them that this one's calls still run.
    pub async fn watch(self: Arc<Self>) {
        let follow = async {
            let mut loaded_at = Instant::now();
            loop {
                sleep(MIN_POLL_INTERVAL).await;
                let _ = timeout(POLL_INTERVAL, self.notify.notified()).await;
                let started = Instant::now();
                // PostgreSQL takes no nanoseconds.
                let unseen = Duration::from_secs(loaded_at.elapsed().as_secs());
                if self.load_lost(unseen + POLL_OVERLAP).await.is_ok() {
                    loaded_at = started;
                    let _ = self.load_cancellations().await;
                }
            }
        };
        let renew = async {
            loop {
                sleep(LEASE / 5).await;
                self.index.forget_expired();
                self.cancellations.forget_old();
                let ids = Vec::from_iter(self.running.iter().map(|entry| *entry.value()));
                if !ids.is_empty() {
                    let _ = timeout(LEASE / 5, rows::renew(&self.store.pool, &ids)).await;
                }
            }
        };
        tokio::join!(follow, renew);
    }

    /// For a stop, after the last call.
    pub async fn flush(&self) {
        self.tasks.close();
        let _ = timeout(STOP_WAIT, self.tasks.wait()).await;
    }
}

fn seconds_of(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

async fn retry<T, F: Future<Output = Result<T, StoreError>>>(
    write: impl Fn() -> F,
) -> Result<T, NotStored> {
    let started = Instant::now();
    loop {
        match with_timeout(write()).await {
            Ok(output) => return Ok(output),
            Err(error) if error.is_outage() && started.elapsed() < RETRY_TIME => {
                sleep(RETRY_PAUSE).await
            }
            Err(error) => {
                tracing::warn!(%error, "cannot store a call for its caller's repeat");
                return Err(NotStored);
            }
        }
    }
}
