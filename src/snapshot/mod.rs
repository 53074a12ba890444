//! Agents and sites compiled for reading. A snapshot never changes; the reloader, its only writer, swaps in the next.

mod compiler;
mod data_api;
mod draft;
mod people;
mod registries;
mod reloader;
mod site;
mod workspace;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::sync::{Notify, watch};

use people::People;
pub use registries::Registries;
pub use reloader::Reloader;
pub use site::{PublicTool, Site, SiteCalls, SiteState};

use crate::config::{AgentId, Slug, WorkspaceId};
use crate::http::ApiError;
pub use crate::store::Revision;
use crate::store::StoreError;
use crate::store::resources::Resource;
use crate::tool::{Agent, Toolset};

const PUBLISH_DEADLINE: Duration = Duration::from_secs(120);

/// A map that requests look up. toolgate chooses its keys, so it can use a fast hash.
type LookupMap<K, V> =
    imbl::GenericHashMap<K, V, foldhash::fast::RandomState, imbl::shared_ptr::DefaultSharedPtr>;

/// The maps are persistent: the next snapshot shares all of this one that an edit did not touch.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// The last revision that has been read. Its revocations, disabled agents and deletions are served.
    pub revision: i64,
    /// The workspaces whose changes are still being compiled.
    pub compiling: imbl::HashMap<WorkspaceId, Backlog>,
    pub agents: LookupMap<AgentId, Arc<Agent>>,
    /// Only of workspaces that have a builder key.
    pub builders: LookupMap<WorkspaceId, Arc<Agent>>,
    /// What each workspace's agents can select from.
    pub sources: imbl::HashMap<WorkspaceId, Arc<[Arc<Toolset>]>>,
    pub data_apis: imbl::HashMap<Slug, Arc<Toolset>>,
    pub people: People,
    /// By public id.
    pub sites: LookupMap<Arc<str>, Arc<Site>>,
}

/// The revisions between which a workspace has changes that are not served yet.
#[derive(Clone, Copy)]
pub struct Backlog {
    /// The last revision of the workspace that is served in full.
    served: i64,
    /// The revision at which its latest change was read.
    latest: i64,
}

impl Snapshot {
    /// The last revision that is served in full, in every workspace.
    pub fn served_revision(&self) -> i64 {
        let served = self.compiling.values().map(|backlog| backlog.served);
        served.min().unwrap_or(self.revision)
    }

    fn serves(&self, revision: Revision) -> bool {
        let number = revision.number;
        let may_include = |backlog: &Backlog| backlog.served < number && number <= backlog.latest;
        let is_compiling = match revision.workspace {
            _ if revision.only_restricts => false,
            WorkspaceId::OPERATOR => self.compiling.values().any(may_include),
            workspace => self
                .compiling
                .get(&workspace)
                .is_some_and(|backlog| backlog.served < number),
        };
        self.revision >= number && !is_compiling
    }

    /// An agent, or the Builder that has its workspace's id.
    pub fn caller(&self, id: AgentId) -> Option<&Arc<Agent>> {
        self.agents
            .get(&id)
            .or_else(|| self.builders.get(&WorkspaceId(id.0)))
    }

    pub fn site(&self, public_id: &str) -> Result<&Arc<Site>, ApiError> {
        self.sites
            .get(public_id)
            .ok_or_else(|| ApiError::not_found("no site has this public id"))
    }

    /// Whether the workspace has a source of that slug, with at least one tool.
    pub fn has_source(&self, workspace: WorkspaceId, slug: &str) -> bool {
        let sources = self
            .sources
            .get(&workspace)
            .into_iter()
            .flat_map(|sources| sources.iter());
        let mut first_tools = sources.filter_map(|source| source.listing().next());
        first_tools.any(|(tool, _)| *tool.provider == *slug)
    }
}

#[derive(Default)]
pub struct SnapshotHandle {
    current: ArcSwap<Snapshot>,
    published: watch::Sender<()>,
    /// Makes the reloader poll now.
    pub notify: Notify,
}

impl SnapshotHandle {
    /// Takes no lock. The guard is for a moment's use, not to be held across an await.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.current.load()
    }

    /// Waits until this replica serves the change.
    pub async fn wait_for_revision(&self, revision: Revision) -> Result<(), NotServed> {
        let mut published = self.published.subscribe();
        self.notify.notify_one();
        let served = published.wait_for(|()| self.load().serves(revision));
        match tokio::time::timeout(PUBLISH_DEADLINE, served).await {
            Ok(_) => Ok(()),
            Err(_) => Err(NotServed),
        }
    }

    /// Is told of every later snapshot.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.published.subscribe()
    }

    fn publish(&self, snapshot: Snapshot) {
        self.current.store(Arc::new(snapshot));
        self.published.send_replace(());
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the change is saved, but this replica does not serve it yet")]
pub struct NotServed;

impl From<NotServed> for ApiError {
    fn from(error: NotServed) -> Self {
        Self::unavailable(error.to_string())
    }
}

/// Logs a row that cannot be compiled, and passes on any other error.
fn skip_if_unreadable(row: &Resource, error: StoreError) -> Result<(), StoreError> {
    if !matches!(error, StoreError::Unreadable(_)) {
        return Err(error);
    }
    tracing::error!(%error, id = %row.id, slug = row.slug, "skipped a resource");
    Ok(())
}
