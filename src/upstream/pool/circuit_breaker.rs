//! Makes calls fail at once while their upstream cannot be reached, so that they do not pile up waiting for it.

use std::time::{Duration, Instant};

use crate::upstream::UpstreamError;

const MAX_FAILURES: u32 = 5;
/// Between a failed probe and the next.
const PAUSE: Duration = Duration::from_secs(1);
/// Failures are forgotten when no connection has been tried for this long.
const MEMORY: Duration = Duration::from_secs(30);

/// Counts one origin's failures to connect since its last success.
#[derive(Default)]
pub struct CircuitBreaker {
    failures: u32,
    last_failure: Option<(Instant, String)>,
    is_probing: bool,
}

impl CircuitBreaker {
    /// Whether a connection may be tried. The outcome of one that is tried must be recorded.
    pub fn admit(&mut self, now: Instant) -> Result<(), UpstreamError> {
        let Some((failed_at, cause)) = &self.last_failure else {
            return Ok(());
        };
        if self.failures < MAX_FAILURES {
            return Ok(());
        }
        if self.is_probing || now < *failed_at + PAUSE {
            return Err(UpstreamError::NotSent(format!(
                "{cause}. That has happened {} times in a row, so this call did not try; retry in a moment",
                self.failures
            )));
        }
        self.is_probing = true;
        Ok(())
    }

    pub fn record(&mut self, error: Option<&UpstreamError>, now: Instant) {
        self.is_probing = false;
        match error {
            None => *self = Self::default(),
            Some(UpstreamError::NotSent(cause)) => {
                self.failures = self.failures.saturating_add(1);
                self.last_failure = Some((now, cause.clone()));
            }
            // Such as the address policy's refusal, which says nothing about the upstream.
            Some(_) => {}
        }
    }

    pub fn has_recent_failure(&self, now: Instant) -> bool {
        let failed_at = self.last_failure.as_ref().map(|(failed_at, _)| *failed_at);
        self.is_probing || failed_at.is_some_and(|failed_at| now < failed_at + MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_five_failures_one_probe_at_a_time_is_let_through_until_one_succeeds() {
        let refused = UpstreamError::NotSent("refused".into());
        let mut breaker = CircuitBreaker::default();
        let mut now = Instant::now();
        for _ in 0..MAX_FAILURES {
            assert!(breaker.admit(now).is_ok());
            breaker.record(Some(&refused), now);
        }
        for outcome in [Some(&refused), None] {
            assert!(breaker.admit(now).is_err());
            now += PAUSE;
            assert!(breaker.admit(now).is_ok());
            assert!(breaker.admit(now + MEMORY).is_err());
            breaker.record(outcome, now);
        }
        assert!(breaker.admit(now).is_ok());
        assert!(breaker.admit(now).is_ok());
    }
}
