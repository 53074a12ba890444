//! A source's `max_concurrency`. It outlives snapshots, so the calls of an earlier config count against a later one.

use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

pub struct ConcurrencyLimit {
    permits: Semaphore,
    size: Mutex<Size>,
}

#[derive(Default)]
struct Size {
    limit: usize,
    /// Permits in use that a lower limit has no room for. They are not given back.
    excess: usize,
}

/// One call in flight.
pub struct Slot<'a>(&'a ConcurrencyLimit);

impl ConcurrencyLimit {
    /// Callers are served in the order in which they came.
    pub async fn acquire(&self) -> Slot<'_> {
        // The semaphore is never closed.
        if let Ok(permit) = self.permits.acquire().await {
            permit.forget();
        }
        Slot(self)
    }

    fn resize(&self, limit: usize) {
        let mut size = self.size.lock();
        let outstanding = size.limit + size.excess;
        size.limit = limit;
        if limit >= outstanding {
            size.excess = 0;
            self.permits.add_permits(limit - outstanding);
        } else {
            let removed = self.permits.forget_permits(outstanding - limit);
            size.excess = outstanding - limit - removed;
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut size = self.0.size.lock();
        match size.excess {
            0 => self.0.permits.add_permits(1),
            _ => size.excess -= 1,
        }
    }
}

#[derive(Default)]
pub struct ConcurrencyLimits(DashMap<Uuid, Arc<ConcurrencyLimit>>);

impl ConcurrencyLimits {
    pub fn of(&self, source: Uuid, limit: u32) -> Arc<ConcurrencyLimit> {
        let empty = || {
            Arc::new(ConcurrencyLimit {
                permits: Semaphore::new(0),
                size: Mutex::default(),
            })
        };
        let known = Arc::clone(&self.0.entry(source).or_insert_with(empty));
        known.resize(limit as usize);
        known
    }

    pub fn forget(&self, source: Uuid) {
        self.0.remove(&source);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn calls_in_flight_count_against_a_lower_and_a_higher_limit() {
        let limits = ConcurrencyLimits::default();
        let limit = limits.of(Uuid::nil(), 3);
        let take_all = || Vec::from_iter(std::iter::from_fn(|| limit.acquire().now_or_never()));
        let mut slots = take_all();
        assert_eq!(slots.len(), 3);
        limits.of(Uuid::nil(), 1);
        slots.truncate(2);
        assert_eq!(take_all().len(), 0);
        limits.of(Uuid::nil(), 4);
        assert_eq!(take_all().len(), 2);
        limits.of(Uuid::nil(), 1);
        slots.clear();
        assert_eq!(take_all().len(), 1);
    }
}
