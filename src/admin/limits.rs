//! What admin requests share, and each caller's part of it. The operator, the workspaces and callers with no key each
//! have limits of their own.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;

use crate::config::{Digest, WorkspaceId};
use crate::http::{ApiError, BufferPermit, FairLimiter, OwnedPermit, Permit, Share};

const MAX_QUEUE_TIME: Duration = Duration::from_secs(60);
/// Such as the body that disables an agent.
const MAX_SMALL_WRITE_LEN: usize = 1 << 10;

pub struct Limits {
    operator_requests: FairLimiter,
    workspace_requests: FairLimiter,
    anonymous_requests: FairLimiter,
    /// A read can hold a database connection for long.
    operator_reads: FairLimiter,
    workspace_reads: FairLimiter,
    /// A write can keep a thread busy. Small ones are counted apart, so that a revocation never waits behind specs.
    small_writes: FairLimiter,
    large_writes: FairLimiter,
    exports: Arc<FairLimiter>,
    key_lookups: FairLimiter,
    /// The workspace of each key that has been valid. It decides only whose share the key's next lookup uses.
    pub(super) known_keys: DashMap<Digest, WorkspaceId>,
    buffers: &'static FairLimiter,
}

impl Limits {
    /// `buffers` is what agents' requests use too.
    pub fn new(buffers: &'static FairLimiter) -> Self {
        Self {
            operator_requests: FairLimiter::new(256, Share::All),
            workspace_requests: FairLimiter::new(256, Share::Proportional),
            anonymous_requests: FairLimiter::new(64, Share::All),
            operator_reads: FairLimiter::new(3, Share::All),
            workspace_reads: FairLimiter::new(6, Share::Fixed(2)),
            small_writes: FairLimiter::new(u64::MAX, Share::Fixed(4)),
            large_writes: FairLimiter::new(u64::MAX, Share::Fixed(2)),
            exports: Arc::new(FairLimiter::new(u64::MAX, Share::Fixed(4))),
            key_lookups: FairLimiter::new(3, Share::Fixed(1)),
            known_keys: DashMap::new(),
            buffers,
        }
    }

    /// Counts a request as in flight, or refuses it.
    pub fn admit(&self, caller: WorkspaceId) -> Result<Permit<&FairLimiter>, ApiError> {
        let requests = match caller {
            WorkspaceId::OPERATOR => &self.operator_requests,
            WorkspaceId::ANONYMOUS => &self.anonymous_requests,
            _ => &self.workspace_requests,
        };
        requests.try_acquire(caller).ok_or_else(too_many_requests)
    }

    pub(super) async fn read(&self, caller: WorkspaceId) -> Result<Permit<&FairLimiter>, ApiError> {
        let reads = match caller {
            WorkspaceId::OPERATOR => &self.operator_reads,
            _ => &self.workspace_reads,
        };
        queue(reads, caller).await
    }

    /// The operator's writes do not queue.
    pub(super) async fn write(
        &self,
        caller: WorkspaceId,
        body_len: usize,
    ) -> Result<Option<Permit<&FairLimiter>>, ApiError> {
        if caller == WorkspaceId::OPERATOR {
            return Ok(None);
        }
        let writes = if body_len <= MAX_SMALL_WRITE_LEN {
            &self.small_writes
        } else {
            &self.large_writes
        };
        queue(writes, caller).await.map(Some)
    }

    pub(super) async fn key_lookup(
        &self,
        caller: WorkspaceId,
    ) -> Result<Permit<&FairLimiter>, ApiError> {
        queue(&self.key_lookups, caller).await
    }

    /// An export goes on after its request has returned.
    pub(super) fn export(&self, caller: WorkspaceId) -> Result<OwnedPermit, ApiError> {
        let permit = self.exports.try_acquire_owned(caller);
        permit.ok_or_else(|| ApiError::unavailable("too many exports are in flight"))
    }

    /// The operator's bodies are not counted, so no workspace can leave it without room.
    pub(super) fn buffer_permit(&self, caller: WorkspaceId) -> Option<BufferPermit> {
        (caller != WorkspaceId::OPERATOR).then(|| BufferPermit::new(self.buffers, caller))
    }
}

async fn queue(
    limiter: &FairLimiter,
    caller: WorkspaceId,
) -> Result<Permit<&FairLimiter>, ApiError> {
    let permit = tokio::time::timeout(MAX_QUEUE_TIME, limiter.acquire(caller));
    permit.await.map_err(|_| too_many_requests())
}

fn too_many_requests() -> ApiError {
    ApiError::unavailable("too many admin requests are in flight")
}
