//! What admin requests share, and each caller's part of it. The operator, the workspaces and callers with no key each
//! have limits of their own.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use sqlx::PgPool;

use crate::config::{Digest, WorkspaceId};
use crate::http::{ApiError, BufferPermit, FairLimiter, OwnedPermit, Permit, Share};
use crate::store::keys;

const MAX_QUEUE_TIME: Duration = Duration::from_secs(60);
/// Such as the body that disables an agent.
const MAX_SMALL_WRITE_LEN: usize = 1 << 10;
const KEY_LOAD_INTERVAL: Duration = Duration::from_secs(1);

tokio::task_local! {
    static WRITE_PERMIT: Cell<Option<OwnedPermit>>;
}

pub struct Limits {
    operator_requests: FairLimiter,
    workspace_requests: FairLimiter,
    anonymous_requests: FairLimiter,
    /// Counted apart, so that a leaked key cannot prevent its own revocation by stalling requests.
    revocations: FairLimiter,
    /// A read can hold a database connection for long.
    operator_reads: FairLimiter,
    workspace_reads: FairLimiter,
    /// A write can keep a thread busy. Small ones are counted apart, so that a revocation never waits behind specs.
    small_writes: Arc<FairLimiter>,
    large_writes: Arc<FairLimiter>,
    exports: Arc<FairLimiter>,
    /// The requests whose key is waiting to be looked up.
    unknown_keys: FairLimiter,
    keys_of_workspaces: FairLimiter,
    key_lookups: FairLimiter,
    key_loads: FairLimiter,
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
            small_writes: Arc::new(FairLimiter::new(u64::MAX, Share::Fixed(4))),
            large_writes: Arc::new(FairLimiter::new(u64::MAX, Share::Fixed(2))),
            exports: Arc::new(FairLimiter::new(u64::MAX, Share::Fixed(4))),
            key_lookups: FairLimiter::new(3, Share::Fixed(1)),
            unknown_keys: FairLimiter::new(64, Share::All),
            keys_of_workspaces: FairLimiter::new(256, Share::Proportional),
            revocations: FairLimiter::new(u64::MAX, Share::Fixed(64)),
            key_loads: FairLimiter::new(1, Share::All),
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

    pub(super) fn admit_revocation(
        &self,
        caller: WorkspaceId,
    ) -> Result<Permit<&FairLimiter>, ApiError> {
        self.revocations
            .try_acquire(caller)
            .ok_or_else(too_many_requests)
    }

    pub(super) async fn read(&self, caller: WorkspaceId) -> Result<Permit<&FairLimiter>, ApiError> {
        let reads = match caller {
            WorkspaceId::OPERATOR => &self.operator_reads,
            _ => &self.workspace_reads,
        };
        queue(reads.acquire(caller)).await
    }

    /// Runs a write within its caller's share, until it ends or calls [`end_write`]. The operator's writes do not queue.
    pub(super) async fn write<T>(
        &self,
        caller: WorkspaceId,
        body_len: usize,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let writes = if body_len <= MAX_SMALL_WRITE_LEN {
            &self.small_writes
        } else {
            &self.large_writes
        };
        let mut permit = None;
        if caller != WorkspaceId::OPERATOR {
            permit = Some(queue(writes.acquire_owned(caller)).await?);
        }
        WRITE_PERMIT.scope(Cell::new(permit), work).await
    }

    /// Waits until the key may be looked up. A stranger's keys share one place, apart from the keys that are known.
    pub(super) async fn key_lookup(
        &self,
        key: Digest,
        pool: &PgPool,
    ) -> Result<[Permit<&FairLimiter>; 2], ApiError> {
        let owner = self.known_keys.get(&key).map(|owner| *owner);
        let in_flight = match owner {
            Some(owner) => self.keys_of_workspaces.try_acquire(owner),
            None => self.unknown_keys.try_acquire(WorkspaceId::ANONYMOUS),
        };
        let Some(in_flight) = in_flight else {
            if owner.is_none() {
                self.learn_all_keys(pool).await?;
            }
            return Err(too_many_requests());
        };
        let lookup = queue(
            self.key_lookups
                .acquire(owner.unwrap_or(WorkspaceId::ANONYMOUS)),
        )
        .await?;
        Ok([in_flight, lookup])
    }

    /// While wrong keys fill their pool, a valid key that this replica has not seen could never get in to become known.
    async fn learn_all_keys(&self, pool: &PgPool) -> Result<(), ApiError> {
        let Some(_only_one) = self.key_loads.try_acquire(WorkspaceId::ANONYMOUS) else {
            return Ok(());
        };
        for (hash, workspace) in keys::all_workspace_keys(pool).await? {
            self.known_keys.insert(Digest(hash), WorkspaceId(workspace));
        }
        tokio::time::sleep(KEY_LOAD_INTERVAL).await;
        Ok(())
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

/// Gives back the permit of the write that this task is making, if it has one. What is left of the write only waits.
pub(super) fn end_write() {
    let _ = WRITE_PERMIT.try_with(Cell::take);
}

async fn queue<P>(acquire: impl Future<Output = P>) -> Result<P, ApiError> {
    let permit = tokio::time::timeout(MAX_QUEUE_TIME, acquire);
    permit.await.map_err(|_| too_many_requests())
}

fn too_many_requests() -> ApiError {
    ApiError::unavailable("too many admin requests are in flight")
}
