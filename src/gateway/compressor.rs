//! Compresses large responses away from the worker. No request waits for that: it gets the plain bytes meanwhile.

use std::sync::Arc;

use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Share};

pub struct BackgroundCompressor(Arc<FairLimiter>);

impl Default for BackgroundCompressor {
    fn default() -> Self {
        Self(Arc::new(FairLimiter::new(1, Share::All)))
    }
}

impl BackgroundCompressor {
    /// There is no queue. While one job runs, another is dropped, and a later request starts it again.
    pub(super) fn try_spawn(&self, job: impl FnOnce() + Send + 'static) {
        if let Some(permit) = self.0.try_acquire_owned(WorkspaceId::OPERATOR) {
            tokio::task::spawn_blocking(move || {
                job();
                drop(permit);
            });
        }
    }
}
