//! Logs the requests that are turned away before a call, at a rate that no client can raise.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::StatusCode;
use uuid::Uuid;

use crate::config::RateLimit;
use crate::http::{RateLimiter, RequestId};

const LINES_PER_SECOND: u32 = 5;

/// One worker's.
pub struct RejectionLog {
    limiter: RateLimiter,
    /// Rejections since the last line.
    skipped: AtomicU64,
}

impl Default for RejectionLog {
    fn default() -> Self {
        Self {
            limiter: RateLimiter::new(&RateLimit::of(LINES_PER_SECOND)),
            skipped: AtomicU64::new(0),
        }
    }
}

impl RejectionLog {
    /// `reason` must not quote the request.
    pub fn log(
        &self,
        request_id: RequestId,
        agent: Option<Uuid>,
        status: StatusCode,
        reason: &dyn Display,
    ) {
        if self.limiter.take().is_err() {
            self.skipped.fetch_add(1, Relaxed);
            return;
        }
        let skipped = self.skipped.swap(0, Relaxed);
        let agent = agent.map(tracing::field::display);
        tracing::info!(%request_id, agent, status = status.as_u16(), %reason, skipped, "rejected a request");
    }
}
