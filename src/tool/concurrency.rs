//! Each source's `max_concurrency`. It outlives snapshots, so the calls of an earlier config count against a later one.

use std::sync::Arc;

use dashmap::DashMap;
use uuid::Uuid;

use crate::http::{FairLimiter, Share};

#[derive(Default)]
pub struct ConcurrencyLimits(DashMap<Uuid, Arc<FairLimiter>>);

impl ConcurrencyLimits {
    /// The workspaces that share a data API are served in rotation.
    pub fn of(&self, source: Uuid, limit: u32) -> Arc<FairLimiter> {
        let new = || Arc::new(FairLimiter::new(limit.into(), Share::All));
        let limiter = Arc::clone(&self.0.entry(source).or_insert_with(new));
        limiter.resize(limit.into());
        limiter
    }

    pub fn forget(&self, source: Uuid) {
        self.0.remove(&source);
    }
}
