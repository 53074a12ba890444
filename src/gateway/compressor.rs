//! Compresses large answers away from the worker. No request waits for that: it gets the plain bytes meanwhile.

use std::sync::Arc;

use tokio::sync::Semaphore;

pub struct BackgroundCompressor(Arc<Semaphore>);

impl Default for BackgroundCompressor {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

impl BackgroundCompressor {
    /// There is no queue. While one job runs, another is dropped, and a later request offers it again.
    pub(super) fn try_spawn(&self, job: impl FnOnce() + Send + 'static) {
        if let Ok(permit) = Arc::clone(&self.0).try_acquire_owned() {
            tokio::task::spawn_blocking(move || {
                job();
                drop(permit);
            });
        }
    }
}
