//! Agents and sites compiled for reading. A snapshot never changes; the reloader, its only writer, swaps in the next.

mod compiler;
mod registries;
mod reloader;
mod workspace;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::{Notify, watch};

pub use compiler::SiteState;
pub use registries::Registries;
pub use reloader::Reloader;

use crate::config::{AgentId, Slug, WorkspaceId};
use crate::sites::CompiledSite;
use crate::tool::{Agent, RateLimiter, Toolset};

const PUBLISH_DEADLINE: Duration = Duration::from_secs(120);

/// The maps are persistent: the next snapshot shares all of this one that an edit did not touch.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub revision: i64,
    pub agents: imbl::HashMap<AgentId, Arc<Agent>>,
    /// Only of workspaces that have a builder key.
    pub builders: imbl::HashMap<WorkspaceId, Arc<Agent>>,
    /// What each workspace's agents can select from.
    pub sources: imbl::HashMap<WorkspaceId, Arc<[Arc<Toolset>]>>,
    pub data_apis: imbl::HashMap<Slug, Arc<Toolset>>,
    /// By public id.
    pub sites: imbl::HashMap<Arc<str>, Arc<Site>>,
}

impl Snapshot {
    /// An agent, or the Builder that has its workspace's id.
    pub fn caller(&self, id: AgentId) -> Option<&Arc<Agent>> {
        self.agents
            .get(&id)
            .or_else(|| self.builders.get(&WorkspaceId(id.0)))
    }

    /// Whether the workspace has a source of that slug, with at least one tool.
    pub fn has_source(&self, workspace: WorkspaceId, slug: &str) -> bool {
        let sources = self.sources.get(&workspace).into_iter().flat_map(|sources| sources.iter());
        let mut first_tools = sources.filter_map(|source| source.listing().next());
        first_tools.any(|(tool, _)| *tool.provider == *slug)
    }
}

pub struct Site {
    pub rate_limiter: Arc<RateLimiter>,
    pub compiled: CompiledSite,
}

#[derive(Default)]
pub struct SnapshotHandle {
    current: ArcSwap<Snapshot>,
    revision: watch::Sender<i64>,
    /// Makes the reloader poll now.
    pub notify: Notify,
}

impl SnapshotHandle {
    /// Takes no lock. The guard is for a moment's use, not to be held across an await.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.current.load()
    }

    /// Waits until this replica serves `revision`, and returns whether it does.
    pub async fn wait_for_revision(&self, revision: i64) -> bool {
        let mut served = self.revision.subscribe();
        self.notify.notify_one();
        tokio::time::timeout(
            PUBLISH_DEADLINE,
            served.wait_for(|served| *served >= revision),
        )
        .await
        .is_ok()
    }

    fn publish(&self, snapshot: Snapshot) {
        let revision = snapshot.revision;
        self.current.store(Arc::new(snapshot));
        self.revision.send_replace(revision);
    }
}
