//! Lets a call start if its row can be recorded and its workspace is within its fair share.

use std::sync::atomic::Ordering::Relaxed;

use super::context::CallError;
use crate::config::WorkspaceId;
use crate::gateway::{Stats, WorkerContext};
use crate::http::{FairLimiter, NO_ROOM, Permit};

/// Counts a call as in flight until it is dropped.
pub struct InFlight<'a> {
    _permit: Permit<&'a FairLimiter>,
    stats: &'a Stats,
}

/// The caller has already taken a token of the agent's rate limit. That counts lists and pings too, and a nested call
/// waits for its token where a client is refused.
pub fn admit(worker: &WorkerContext, workspace: WorkspaceId) -> Result<InFlight<'_>, CallError> {
    worker
        .recorder
        .admit(workspace)
        .map_err(CallError::Rejected)?;
    let Some(permit) = worker.calls.try_acquire(workspace) else {
        return Err(CallError::Rejected(
            "too many calls are in flight; nothing was run",
        ));
    };
    if !worker.buffers.has_room(workspace) {
        return Err(CallError::Rejected(NO_ROOM));
    }
    worker.stats.calls_in_flight.fetch_add(1, Relaxed);
    Ok(InFlight {
        _permit: permit,
        stats: &worker.stats,
    })
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.stats.calls_in_flight.fetch_sub(1, Relaxed);
    }
}
