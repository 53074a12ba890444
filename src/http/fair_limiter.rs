//! Shares a bounded thing, such as calls in flight or buffered bytes, among workspaces, so that none can take it all.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::config::WorkspaceId;

/// A workspace may hold this many times what is still free: alone four fifths, and then a second four fifths of the rest.
const SHARE_FACTOR: u64 = 4;
/// Bytes are counted in whole steps, so a usual request takes no lock.
const STEP: usize = 64 << 10;

pub struct FairLimiter {
    limit: u64,
    /// Changed under the lock, and read without it.
    total: AtomicU64,
    held: Mutex<HashMap<WorkspaceId, u64>>,
}

impl FairLimiter {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            total: 0.into(),
            held: Mutex::default(),
        }
    }

    pub fn has_room(&self, workspace: WorkspaceId) -> bool {
        let total = self.total.load(Relaxed);
        let most = SHARE_FACTOR.saturating_mul(self.limit.saturating_sub(total));
        total < most
            || self
                .held
                .lock()
                .get(&workspace)
                .copied()
                .unwrap_or_default()
                < most
    }

    /// Whether or not there is room.
    pub fn take(&self, workspace: WorkspaceId, amount: u64) {
        let mut held = self.held.lock();
        *held.entry(workspace).or_default() += amount;
        self.total.fetch_add(amount, Relaxed);
    }

    pub fn give_back(&self, workspace: WorkspaceId, amount: u64) {
        let mut held = self.held.lock();
        let left = held.remove(&workspace).unwrap_or_default() - amount;
        held.extend((left > 0).then_some((workspace, left)));
        self.total.fetch_sub(amount, Relaxed);
    }
}

/// Counts one body against its workspace's share of the buffers, until it is dropped.
pub struct BufferPermit {
    buffers: &'static FairLimiter,
    workspace: WorkspaceId,
    counted: AtomicUsize,
}

impl BufferPermit {
    pub fn new(buffers: &'static FairLimiter, workspace: WorkspaceId) -> Self {
        Self {
            buffers,
            workspace,
            counted: 0.into(),
        }
    }

    /// Says whether the body may grow to `len` bytes.
    pub fn allows(&self, len: usize) -> bool {
        if len < self.counted.load(Relaxed) + STEP {
            return true;
        }
        self.buffers.has_room(self.workspace) && {
            self.count(len);
            true
        }
    }

    fn count(&self, len: usize) {
        let whole = len - len % STEP;
        self.buffers.take(
            self.workspace,
            whole.saturating_sub(self.counted.fetch_max(whole, Relaxed)) as u64,
        );
    }

    /// A finished answer is never refused, because it has been paid for. It counts until its last byte is sent.
    pub fn until_sent(self, answer: Vec<u8>) -> Bytes {
        if answer.len() < STEP {
            return answer.into();
        }
        self.count(answer.len());
        Bytes::from_owner(Counted {
            answer,
            _meter: self,
        })
    }
}

impl Drop for BufferPermit {
    fn drop(&mut self) {
        if let counted @ 1.. = *self.counted.get_mut() {
            self.buffers.give_back(self.workspace, counted as u64);
        }
    }
}

struct Counted {
    answer: Vec<u8>,
    _meter: BufferPermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workspace(number: u128) -> WorkspaceId {
        WorkspaceId(uuid::Uuid::from_u128(number))
    }

    #[test]
    fn each_greedy_workspace_leaves_a_fifth_of_what_it_found() {
        let shares = FairLimiter::new(1_000);
        let fill = |number| {
            let take = || {
                shares
                    .has_room(workspace(number))
                    .then(|| shares.take(workspace(number), 1))
            };
            std::iter::from_fn(take).count()
        };
        assert_eq!([1, 2, 3, 4, 5, 6].map(fill), [800, 160, 32, 7, 1, 0]);
        shares.give_back(workspace(1), 800);
        assert_eq!(fill(6), 640);
    }

    #[test]
    fn a_body_counts_until_its_last_byte_is_dropped_and_a_small_one_never() {
        let buffers = &*Box::leak(Box::new(FairLimiter::new(5 * STEP as u64)));
        let meter = || BufferPermit::new(buffers, workspace(1));
        let last_byte = meter().until_sent(vec![0; 4 * STEP]).slice(4 * STEP - 1..);
        assert!(meter().allows(STEP - 1) && !meter().allows(STEP));
        drop(last_byte);
        assert!(meter().allows(STEP) && buffers.held.lock().is_empty());
    }
}
