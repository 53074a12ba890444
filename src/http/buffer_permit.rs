//! Counts a body in memory against its workspace's share of the buffers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::fair_limiter::FairLimiter;
use crate::config::WorkspaceId;

/// Bytes are counted in whole steps, so a usual request takes no lock.
const STEP: usize = 64 << 10;

/// What it has counted is released when it is dropped.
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

    /// Counts the body as `len` bytes long if there is room for that, and returns whether there was.
    pub fn allows(&self, len: usize) -> bool {
        if len < self.counted.load(Relaxed) + STEP {
            return true;
        }
        if !self.buffers.has_room(self.workspace) {
            return false;
        }
        self.count(len);
        true
    }

    fn count(&self, len: usize) {
        let whole_steps = len - len % STEP;
        let counted_before = self.counted.fetch_max(whole_steps, Relaxed);
        let added = whole_steps.saturating_sub(counted_before);
        self.buffers.add(self.workspace, added as u64);
    }

    /// Counts a response until its last byte is sent. It is never refused, because it has been paid for.
    pub fn until_sent(self, body: Vec<u8>) -> Bytes {
        if body.len() < STEP {
            return body.into();
        }
        self.count(body.len());
        Bytes::from_owner(CountedBody {
            body,
            _permit: self,
        })
    }
}

impl Drop for BufferPermit {
    fn drop(&mut self) {
        let counted = *self.counted.get_mut();
        if counted > 0 {
            self.buffers.release(self.workspace, counted as u64);
        }
    }
}

struct CountedBody {
    body: Vec<u8>,
    _permit: BufferPermit,
}

impl AsRef<[u8]> for CountedBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::Share;

    #[test]
    fn a_body_counts_until_its_last_byte_is_dropped_and_a_small_one_never() {
        let buffers = FairLimiter::new(5 * STEP as u64, Share::Proportional);
        let buffers = &*Box::leak(Box::new(buffers));
        let permit = || BufferPermit::new(buffers, WorkspaceId::OPERATOR);
        let body = permit().until_sent(vec![0; 4 * STEP]);
        let last_byte = body.slice(4 * STEP - 1..);
        drop(body);
        assert!(permit().allows(STEP - 1));
        assert!(!permit().allows(STEP));
        drop(last_byte);
        let again = permit();
        assert!(again.allows(3 * STEP) && again.allows(4 * STEP));
    }
}
