//! Lets a call start if its row can be recorded and its workspace is within its fair share.

use std::sync::atomic::Ordering::Relaxed;

use super::context::CallError;
use crate::config::WorkspaceId;
use crate::gateway::WorkerContext;
use crate::http::NO_ROOM;

/// Counts a call as in flight until it is dropped.
pub struct Permit<'a> {
    gateway: &'a WorkerContext,
    workspace: WorkspaceId,
}

pub fn admit(gateway: &WorkerContext, workspace: WorkspaceId) -> Result<Permit<'_>, CallError> {
    gateway.recorder.admit().map_err(CallError::Rejected)?;
    if !gateway.calls.has_room(workspace) {
        return Err(CallError::Rejected(
            "too many calls are in flight; nothing was run",
        ));
    }
    if !gateway.buffers.has_room(workspace) {
        return Err(CallError::Rejected(NO_ROOM));
    }
    gateway.calls.take(workspace, 1);
    gateway.stats.calls_in_flight.fetch_add(1, Relaxed);
    Ok(Permit { gateway, workspace })
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.gateway.calls.give_back(self.workspace, 1);
        self.gateway.stats.calls_in_flight.fetch_sub(1, Relaxed);
    }
}
