//! A source's `rate_limit`, as one token bucket for all replicas.
//!
//! A lone replica has the bucket in memory. Several have it in PostgreSQL, and each keeps a small stock of its tokens, which
//! it refills ahead of need. The shared bucket is smaller by those stocks, so no burst exceeds the limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::membership::Replica;
use crate::config::{RateLimit, WorkspaceId};
use crate::http::{RateLimiter, boxed, pin_in_place};
use crate::store::{CallPool, StoreError};

/// The stocks of all replicas together are at most this part of the burst.
const STOCK_DIVISOR: u32 = 4;
const REFILL_TIMEOUT: Duration = Duration::from_secs(2);

/// By source. They outlive snapshots, so that a config edit does not refill a bucket.
pub struct RateLimits {
    replica: Arc<Replica>,
    pool: Arc<CallPool>,
    by_source: DashMap<Uuid, Arc<SharedRateLimiter>>,
}

impl RateLimits {
    pub fn new(replica: Arc<Replica>, pool: Arc<CallPool>) -> Self {
        Self {
            replica,
            pool,
            by_source: DashMap::new(),
        }
    }

    /// The source's limiter, which is replaced only when its limit has changed.
    pub fn of(&self, source: Uuid, limit: &RateLimit) -> Arc<SharedRateLimiter> {
        let new = || {
            Arc::new(SharedRateLimiter {
                source,
                limit: limit.clone(),
                replica: Arc::clone(&self.replica),
                pool: Arc::clone(&self.pool),
                local: RateLimiter::new(limit),
                state: Mutex::default(),
                refilling: Arc::default(),
            })
        };
        let mut limiter = self.by_source.entry(source).or_insert_with(new);
        if limiter.limit != *limit {
            *limiter = new();
        }
        Arc::clone(&limiter)
    }

    pub fn forget(&self, source: Uuid) {
        self.by_source.remove(&source);
    }
}

pub struct SharedRateLimiter {
    source: Uuid,
    limit: RateLimit,
    replica: Arc<Replica>,
    pool: Arc<CallPool>,
    /// For a lone replica.
    local: RateLimiter,
    state: Mutex<State>,
    refilling: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    /// How many of its stock it has used. A new stock is full.
    used: i64,
    /// The shared bucket has no token before then.
    empty_until: Option<Instant>,
    /// While PostgreSQL cannot be reached, this replica's even share of the limit.
    fallback: Option<RateLimiter>,
}

impl State {
    fn time_until_token(&self) -> Option<Duration> {
        self.empty_until?.checked_duration_since(Instant::now())
    }
}

impl SharedRateLimiter {
    /// Takes a token, or returns the time until one is available.
    pub async fn take(self: &Arc<Self>, workspace: WorkspaceId) -> Result<(), Duration> {
        if self.replica.is_alone() {
            return self.local.take();
        }
        match self.take_without_waiting() {
            Some(outcome) => {
                self.refill_if_low(workspace);
                outcome
            }
            None => pin_in_place(|| self.take_after_refill(workspace)).await,
        }
    }

    fn stock(&self) -> i64 {
        (self.limit.burst() / STOCK_DIVISOR / self.replica.membership().live).into()
    }

    /// `None` if only the shared bucket can tell.
    fn take_without_waiting(&self) -> Option<Result<(), Duration>> {
        let mut state = self.state.lock();
        if let Some(fallback) = &state.fallback {
            return Some(fallback.take());
        }
        if state.used < self.stock() {
            state.used += 1;
            return Some(Ok(()));
        }
        state.time_until_token().map(Err)
    }

    async fn take_after_refill(&self, workspace: WorkspaceId) -> Result<(), Duration> {
        let _refilling = self.refilling.lock().await;
        loop {
            if let Some(outcome) = self.take_without_waiting() {
                return outcome;
            }
            self.refill(workspace, 1).await;
        }
    }

    fn refill_if_low(self: &Arc<Self>, workspace: WorkspaceId) {
        let state = self.state.lock();
        let is_low = state.fallback.is_some() || 2 * state.used > self.stock();
        if is_low
            && state.time_until_token().is_none()
            && let Ok(refilling) = Arc::clone(&self.refilling).try_lock_owned()
        {
            let limiter = Arc::clone(self);
            tokio::spawn(boxed(async move {
                limiter.refill(workspace, 0).await;
                drop(refilling);
            }));
        }
    }

    /// Fills the stock, and takes `extra` tokens more, as far as the shared bucket has them.
    async fn refill(&self, workspace: WorkspaceId, extra: i64) {
        let wanted = (self.state.lock().used + extra).max(0);
        let fetched = tokio::time::timeout(REFILL_TIMEOUT, self.fetch(workspace, wanted)).await;
        let mut state = self.state.lock();
        let Ok(Ok((taken, left))) = fetched else {
            let live = self.replica.membership().live;
            let share = || RateLimiter::divided(&self.limit, live);
            state.fallback.get_or_insert_with(share);
            state.empty_until = Some(Instant::now() + REFILL_TIMEOUT);
            return;
        };
        let wait = Duration::from_secs_f64((1.0 - left).max(0.0) / self.limit.per_second());
        state.used -= taken;
        state.empty_until = Some(Instant::now() + wait);
        state.fallback = None;
    }

    /// Returns how many tokens it has taken, and how many are left.
    async fn fetch(&self, workspace: WorkspaceId, wanted: i64) -> Result<(i64, f64), StoreError> {
        let stocks = self.stock() * i64::from(self.replica.membership().live);
        let capacity = (i64::from(self.limit.burst()) - stocks).max(1);
        let take = sqlx::query_as(
            "INSERT INTO source_tokens AS old VALUES ($1, $2 - least($2, $4), least($2, $4), now())
            ON CONFLICT (source_id) DO UPDATE SET (tokens, last_taken, updated_at) = (
                SELECT available - taken, taken, at FROM greatest(now(), old.updated_at) at,
                    least($2, old.tokens + $3 * extract(epoch FROM at - old.updated_at)) available,
                    least($4, floor(available)) taken)
            RETURNING last_taken, tokens",
        );
        let take = take
            .bind(self.source)
            .bind(capacity)
            .bind(self.limit.per_second())
            .bind(wanted);
        Ok(take
            .fetch_one(&mut *self.pool.acquire(workspace).await?)
            .await?)
    }
}
