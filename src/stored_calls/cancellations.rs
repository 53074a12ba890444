//! The requests that legacy clients have lately cancelled. Such a client stays connected, and ignores the response.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::{AgentId, Digest};

/// A cancellation wakes all running legacy calls of the agents that share its shard.
const SHARDS: usize = 64;
const MAX_PER_SHARD: usize = 10_000;
/// Longer than a request goes without a response.
const KEPT_TIME: Duration = Duration::from_secs(120);

/// A client's request, as its `notifications/cancelled` would name it: by its key, its session and its id.
#[derive(Clone, Copy)]
pub struct RequestRef {
    pub digest: Digest,
    pub started: Instant,
}

pub struct Cancellations([Shard; SHARDS]);

#[derive(Default)]
struct Shard {
    cancelled_at: Mutex<HashMap<Digest, Instant>>,
    has_any: AtomicBool,
    added: Notify,
}

impl Cancellations {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| Shard::default()))
    }

    fn shard(&self, agent: AgentId) -> &Shard {
        &self.0[usize::from(agent.0.as_bytes()[15]) % SHARDS]
    }

    pub fn add(&self, agent: AgentId, request: Digest, at: Instant) {
        let shard = self.shard(agent);
        let mut cancelled_at = shard.cancelled_at.lock();
        let is_new = cancelled_at.get(&request).is_none_or(|known| *known < at);
        if is_new && cancelled_at.len() < MAX_PER_SHARD {
            cancelled_at.insert(request, at);
            shard.has_any.store(true, Relaxed);
            shard.added.notify_waiters();
        }
    }

    /// `request` is called only if there is any cancellation that could be about it.
    pub fn has(&self, agent: AgentId, request: impl Fn() -> Option<RequestRef>) -> bool {
        let shard = self.shard(agent);
        if !shard.has_any.load(Relaxed) {
            return false;
        }
        // Clients use ids again, so an earlier cancellation is about an earlier request.
        request().is_some_and(|request| {
            shard.cancelled_at.lock().get(&request.digest) >= Some(&request.started)
        })
    }

    pub async fn wait_for(&self, agent: AgentId, request: impl Fn() -> Option<RequestRef>) {
        loop {
            let added = pin!(self.shard(agent).added.notified());
            if self.has(agent, &request) {
                return;
            }
            added.await;
        }
    }

    pub(super) fn forget_old(&self) {
        for shard in &self.0 {
            let mut cancelled_at = shard.cancelled_at.lock();
            cancelled_at.retain(|_, at| at.elapsed() < KEPT_TIME);
            shard.has_any.store(!cancelled_at.is_empty(), Relaxed);
        }
    }
}
