//! Token-bucket rate limiters for agents, sites and sources.

use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use dashmap::DashMap;
use governor::clock::{Clock, DefaultClock};
use governor::{DefaultDirectRateLimiter, Quota};
use uuid::Uuid;

use crate::config::RateLimit;

pub struct RateLimiter {
    quota: Quota,
    limiter: DefaultDirectRateLimiter,
}

impl RateLimiter {
    pub fn new(limit: &RateLimit) -> Self {
        Self::divided(limit, 1)
    }

    /// One of so many even parts of `limit`.
    pub fn divided(limit: &RateLimit, parts: u32) -> Self {
        // Each limiter clones this clock, because creating a clock runs `CPUID`, which in a virtual machine traps to the host.
        static CLOCK: LazyLock<DefaultClock> = LazyLock::new(DefaultClock::default);
        let period =
            Duration::try_from_secs_f64(f64::from(parts) / limit.per_second()).unwrap_or_default();
        let quota = Quota::with_period(period).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let quota =
            quota.allow_burst(NonZeroU32::new(limit.burst() / parts).unwrap_or(NonZeroU32::MIN));
        Self {
            quota,
            limiter: governor::RateLimiter::direct_with_clock(quota, CLOCK.clone()),
        }
    }

    /// Takes a token with one compare-and-swap, or returns the time until one is available.
    pub fn take(&self) -> Result<(), Duration> {
        self.limiter
            .check()
            .map_err(|not_until| not_until.wait_time_from(self.limiter.clock().now()))
    }
}

/// The rate limiters by owner. They outlive snapshots, so that a config edit does not refill a bucket. Snapshots hold
/// direct references to them.
#[derive(Default)]
pub struct RateLimiters(DashMap<Uuid, Arc<RateLimiter>>);

impl RateLimiters {
    /// The owner's limiter, which is replaced only when its limit has changed.
    pub fn of(&self, owner: Uuid, limit: &RateLimit) -> Arc<RateLimiter> {
        let fresh = Arc::new(RateLimiter::new(limit));
        let mut rate_limiter = self.0.entry(owner).or_insert_with(|| Arc::clone(&fresh));
        if rate_limiter.quota != fresh.quota {
            *rate_limiter = fresh;
        }
        Arc::clone(&rate_limiter)
    }

    pub fn forget(&self, owner: Uuid) {
        self.0.remove(&owner);
    }
}
