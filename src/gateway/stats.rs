//! One worker's counters. No other thread writes them, so they cost no shared cache line.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;

use super::rejections::RejectionLog;
use super::source_stats::SourceStats;
use crate::mcp::FailureCode;
use crate::usage::LATENCY_BOUNDS_MS;

#[derive(Debug, Clone, Copy)]
pub enum RouteLabel {
    Agent,
    SiteConfig,
    SitePost,
    Script,
    Admin,
    Other,
}

impl RouteLabel {
    pub const NAMES: [&str; 6] = [
        "agent",
        "site_config",
        "site_post",
        "script",
        "admin",
        "other",
    ];
}

pub struct Stats {
    /// By route, then by status.
    pub requests: [[AtomicU64; 600]; RouteLabel::NAMES.len()],
    pub successes: AtomicU64,
    pub failures: [AtomicU64; FailureCode::ALL.len()],
    pub latency: [AtomicU64; LATENCY_BOUNDS_MS.len() + 1],
    pub latency_micros: AtomicU64,
    pub calls_in_flight: AtomicU64,
    pub sources: SourceStats,
    pub rejections: RejectionLog,
}

impl Default for Stats {
    fn default() -> Self {
        Self {
            requests: std::array::from_fn(|_| std::array::from_fn(|_| AtomicU64::new(0))),
            successes: AtomicU64::new(0),
            failures: Default::default(),
            latency: Default::default(),
            latency_micros: AtomicU64::new(0),
            calls_in_flight: AtomicU64::new(0),
            sources: SourceStats::default(),
            rejections: RejectionLog::default(),
        }
    }
}

impl Stats {
    /// Waits until no call is in flight.
    pub async fn calls_ended(&self) {
        while self.calls_in_flight.load(Relaxed) > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn count_request(&self, route: RouteLabel, status: StatusCode) {
        if let Some(counter) = self.requests[route as usize].get(usize::from(status.as_u16())) {
            counter.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn count_call(&self, failure: Option<FailureCode>, latency: Duration) {
        failure
            .map_or(&self.successes, |code| &self.failures[code as usize])
            .fetch_add(1, Relaxed);
        let micros = latency.as_micros() as u64;
        self.latency[LATENCY_BOUNDS_MS.partition_point(|bound| u64::from(*bound) * 1_000 < micros)]
            .fetch_add(1, Relaxed);
        self.latency_micros.fetch_add(micros, Relaxed);
    }
}
