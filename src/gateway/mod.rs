//! The data plane: the agents' and Builders' endpoints, and the site endpoints. It reads the snapshot, and knows nothing of PostgreSQL.

pub mod agent;
mod call;
mod compressor;
mod detach;
mod principal;
mod rejections;
mod request;
pub mod site;
mod source_stats;
mod sse_response;
mod stats;
mod traces;

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use call::resume_held_calls;
pub use compressor::BackgroundCompressor;
use detach::{CallState, Scheduling};
use request::ClientRequest;
pub use source_stats::{SOURCE_LATENCY_BOUNDS_MS, SourceCounts};
pub use stats::{RouteLabel, Stats};
pub use traces::Traces;

use crate::approvals::Gate;
use crate::config::{Digest, RateLimit, WorkspaceId};
use crate::http::{BufferPermit, FairLimiter, RateLimiters};
use crate::mcp::{Capabilities, LogLevel, ProtocolGeneration};
use crate::snapshot::SnapshotHandle;
use crate::stored_calls::StoredCalls;
use crate::tool::{Agent, Event, Inbox, Peer, Services};
use crate::upstream::Client;
use crate::usage::Recorder;
use crate::usage::sites::SiteUsage;
use crate::users::Directory;

/// Of those that come over another limit, or that no client has sent. Each may write to PostgreSQL.
const CANCELLATIONS_PER_SECOND: u32 = 100;

/// One worker's view of the gateway. Its compressor, client and counters are its own.
pub struct WorkerContext {
    pub snapshots: Arc<SnapshotHandle>,
    pub recorder: Arc<Recorder>,
    pub compressor: BackgroundCompressor,
    pub gate: Arc<Gate>,
    pub stored_calls: Arc<StoredCalls>,
    pub users: Arc<Directory>,
    /// Without a slash at its end.
    pub public_url: String,
    pub services: Services,
    pub client: Client,
    pub stats: Arc<Stats>,
    /// The values of `Origin` that may reach an agent's endpoint.
    pub origins: Vec<String>,
    pub max_request_len: usize,
    /// This worker's part of the calls that may be in flight.
    pub calls: FairLimiter,
    /// The large bodies of all workers.
    pub buffers: &'static FairLimiter,
    /// The threads on which this worker's large requests run.
    pub background_threads: &'static FairLimiter,
    /// By agent, for the cancellations that come over its rate limit.
    pub cancellations: RateLimiters,
    pub traces: Option<Traces>,
    /// The clients of all workers that listen for changes.
    pub listeners: &'static FairLimiter,
    /// What legacy clients have chosen on this replica, by a digest of their caller and session.
    pub log_levels: Arc<Cache<Digest, LogLevel>>,
    pub visitors: Arc<site::Visitors>,
    pub site_usage: Arc<SiteUsage>,
    pub draining: CancellationToken,
}

impl WorkerContext {
    fn buffer_permit(&self, workspace: WorkspaceId) -> BufferPermit {
        BufferPermit::new(self.buffers, workspace)
    }

    fn inbox(&self, agent: &Agent, principal: &principal::Principal) -> Inbox {
        Inbox {
            mailbox: Arc::clone(&self.services.mailbox),
            workspace: agent.workspace,
            caller: principal.digest(),
        }
    }

    /// One that gets no logs.
    fn peer(
        &self,
        agent: &Agent,
        principal: &principal::Principal,
        events: mpsc::Sender<Event>,
        generation: ProtocolGeneration,
        declared: Capabilities,
    ) -> Peer {
        Peer {
            events,
            generation,
            capabilities: Capabilities {
                sampling: declared.sampling && agent.allows_sampling,
                ..declared
            },
            log_level: None,
            mask: agent.mask.clone(),
            inbox: self.inbox(agent, principal),
            draining: self.draining.clone(),
            waiting: Default::default(),
            task: Default::default(),
            upstream_task: Default::default(),
        }
    }

    fn admit_cancellation(&self, agent: &Agent) -> Result<(), Duration> {
        let limit = RateLimit::of(CANCELLATIONS_PER_SECOND);
        self.cancellations.of(agent.id.0, &limit).take()
    }

    /// For a request that shows that its client no longer waits for its slow calls, if it is one that gives up silently.
    fn note_new_turn(&self, agent: &Agent, request: &ClientRequest) {
        let Some(session) = request.silent_session() else {
            return;
        };
        self.stored_calls
            .cancellations
            .add(agent.id, session, request.started);
        if self.admit_cancellation(agent).is_ok() {
            let gate = Arc::clone(&self.gate);
            let Agent { id, workspace, .. } = *agent;
            tokio::spawn(async move { gate.cancel(workspace, id, session).await });
        }
    }

    fn scheduling(
        &self,
        workspace: WorkspaceId,
        cancellable: Option<Arc<CallState>>,
    ) -> Scheduling {
        Scheduling {
            workspace,
            threads: self.background_threads,
            cancellable,
        }
    }
}
