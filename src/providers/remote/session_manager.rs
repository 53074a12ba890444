//! What this replica knows of each server: its sessions, and whether it responds.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::{ArcSwap, ArcSwapOption};
use dashmap::{DashMap, DashSet};
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use uuid::Uuid;

use super::StoredServer;
use super::inbound::Notices;
use super::processes::{History, Processes};
use super::session::Session;
use super::transport::{BACKGROUND_DEADLINE, Transport};
use crate::config::Digest;
use crate::http::boxed;
use crate::mcp::{Capabilities, Failure};
use crate::sandbox::Launcher;
use crate::upstream::Client;

/// The session manager of each server. It outlives snapshots. A manager belongs to one source, so no session is shared
/// between workspaces.
pub struct SessionManagers {
    by_server: DashMap<Uuid, Arc<SessionManager>>,
    changed: Arc<DashSet<Uuid>>,
    background: Arc<Background>,
}

/// Where processes run, and sessions are followed and ended. The worker that opened one may have stopped by then.
pub(super) struct Background {
    pub client: Client,
    pub runtime: Handle,
    pub tasks: TaskTracker,
    pub processes: Processes,
}

impl SessionManagers {
    /// Sessions are ended with `client`, on the current runtime.
    pub fn new(client: Client, launcher: Launcher) -> Self {
        let background = Background {
            client,
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            processes: Processes::new(launcher),
        };
        Self {
            by_server: DashMap::new(),
            changed: Arc::default(),
            background: Arc::new(background),
        }
    }

    pub fn launcher(&self) -> &Launcher {
        &self.background.processes.launcher
    }

    pub(super) fn temporary(
        &self,
        stored: &StoredServer,
        transport: &Arc<Transport>,
    ) -> Arc<SessionManager> {
        let notices = Notices {
            server: stored.id,
            changed: Arc::clone(&self.changed),
            subscriptions: Arc::default(),
        };
        let transport = Arc::new(ArcSwap::new(Arc::clone(transport)));
        let background = Arc::clone(&self.background);
        Arc::new(SessionManager::new(
            stored.auth_digest(),
            transport,
            background,
            notices,
        ))
    }

    /// The server's manager, unless that has other settings.
    pub(super) fn served(
        &self,
        stored: &StoredServer,
        transport: &Arc<Transport>,
    ) -> Option<Arc<SessionManager>> {
        let manager = self
            .by_server
            .get(&stored.id)
            .filter(|manager| manager.settings == stored.auth_digest())?;
        manager.transport.store(Arc::clone(transport));
        Some(Arc::clone(&manager))
    }

    /// Replaces the server's manager if its settings have changed, so that no session is carried over.
    pub(super) fn install(
        &self,
        stored: &StoredServer,
        transport: &Arc<Transport>,
    ) -> Arc<SessionManager> {
        self.served(stored, transport).unwrap_or_else(|| {
            let fresh = self.temporary(stored, transport);
            if let Some(old) = self.by_server.insert(stored.id, Arc::clone(&fresh)) {
                old.retired.cancel();
            }
            fresh
        })
    }

    /// Why this replica's last attempt to reach the server failed, if it did.
    pub fn last_error(&self, server: Uuid) -> Option<Failure> {
        let manager = self.by_server.get(&server)?;
        manager
            .family()
            .find_map(|manager| manager.state.lock().last_error.clone())
    }

    /// The end of what the server's process on this replica has written there. `None` if that is nothing.
    pub fn stderr(&self, server: Uuid) -> Option<String> {
        let stderr = self.by_server.get(&server)?.history.lock().stderr();
        (!stderr.is_empty()).then_some(stderr)
    }

    pub fn has_session(&self, server: Uuid) -> bool {
        let session = self
            .by_server
            .get(&server)
            .and_then(|manager| manager.current.load_full());
        session.is_some_and(|session| !session.is_closed())
    }

    /// The servers that have said that their lists have changed, or may have, apart from those that are `busy`.
    pub fn changed(&self, busy: &[Uuid]) -> Vec<Uuid> {
        self.changed
            .retain(|server| self.by_server.contains_key(server));
        let changed = self.changed.iter().map(|server| *server);
        changed.filter(|server| !busy.contains(server)).collect()
    }

    /// For a server that is about to be listed.
    pub fn clear_changed(&self, server: Uuid) {
        self.changed.remove(&server);
    }

    pub fn forget(&self, server: Uuid) {
        if let Some((_, manager)) = self.by_server.remove(&server) {
            manager.retired.cancel();
        }
    }

    /// For a stop, after the last call.
    pub async fn end_sessions(&self) {
        for manager in &self.by_server {
            manager.retired.cancel();
            manager.family().for_each(SessionManager::end_session);
        }
        self.background.processes.stop_all();
        self.background.tasks.close();
        self.background.tasks.wait().await;
    }
}

/// Its session is ended when it is dropped, which is after the last call that uses it.
pub(super) struct SessionManager {
    /// The digest of the settings that its sessions are opened with.
    settings: Digest,
    /// The latest, whose OAuth token is the freshest.
    pub transport: Arc<ArcSwap<Transport>>,
    pub background: Arc<Background>,
    /// What its sessions declare.
    pub capabilities: Capabilities,
    /// It is one of another manager's `for_calls`, and leaves listing to that one.
    pub is_for_calls: bool,
    /// By what their callers can be asked.
    for_calls: [OnceLock<Arc<Self>>; 8],
    /// Its last session had no state at the server.
    pub is_stateless: AtomicBool,
    /// The open session, which calls read without a lock.
    pub current: ArcSwapOption<Session>,
    last_request_id: AtomicU64,
    pub state: Mutex<SessionState>,
    pub notices: Notices,
    pub history: Arc<Mutex<History>>,
    /// Cancelled when the server has been edited or deleted.
    pub retired: CancellationToken,
    /// It differs even from that of an earlier manager with the same settings.
    pub id: Uuid,
    /// Held by its process until that has exited, so that no two share a home.
    pub home_lock: Arc<tokio::sync::Mutex<()>>,
}

pub(super) type Handshake = Shared<BoxFuture<'static, Result<Arc<Session>, Failure>>>;

#[derive(Default)]
pub(super) struct SessionState {
    /// A session in which a request got no response. The next handshake keeps it if the server still knows it.
    pub suspect: Option<Arc<Session>>,
    pub last_error: Option<Failure>,
    /// The handshake in progress.
    pub handshake: Option<Handshake>,
    pub follower: Option<AbortOnDropHandle<()>>,
}

impl SessionManager {
    fn new(
        settings: Digest,
        transport: Arc<ArcSwap<Transport>>,
        background: Arc<Background>,
        notices: Notices,
    ) -> Self {
        Self {
            settings,
            transport,
            background,
            capabilities: Capabilities::ALL,
            is_for_calls: false,
            for_calls: Default::default(),
            is_stateless: AtomicBool::new(false),
            current: ArcSwapOption::empty(),
            last_request_id: AtomicU64::new(0),
            state: Mutex::default(),
            notices,
            history: Arc::default(),
            retired: CancellationToken::new(),
            id: Uuid::new_v4(),
            home_lock: Arc::default(),
        }
    }

    /// A manager of other sessions with the same server.
    fn sibling(&self, transport: Arc<ArcSwap<Transport>>) -> Self {
        let notices = Notices {
            subscriptions: Arc::default(),
            ..self.notices.clone()
        };
        let mut sibling = Self::new(
            self.settings,
            transport,
            Arc::clone(&self.background),
            notices,
        );
        sibling.retired = self.retired.clone();
        sibling
    }

    pub fn for_account(&self, transport: Arc<Transport>) -> Arc<Self> {
        Arc::new(self.sibling(Arc::new(ArcSwap::new(transport))))
    }

    pub fn for_calls(&self, capabilities: Capabilities) -> Arc<Self> {
        let Capabilities {
            forms,
            urls,
            sampling,
            ..
        } = capabilities;
        let index = 4 * usize::from(forms) + 2 * usize::from(urls) + usize::from(sampling);
        Arc::clone(self.for_calls[index].get_or_init(|| {
            let mut manager = self.sibling(Arc::clone(&self.transport));
            manager.capabilities = Capabilities {
                apps: true,
                ..capabilities
            };
            manager.is_for_calls = true;
            Arc::new(manager)
        }))
    }

    /// Itself, and the managers that calls use in its place.
    pub fn family(&self) -> impl Iterator<Item = &Self> {
        let for_calls = self.for_calls.iter().filter_map(OnceLock::get);
        [self].into_iter().chain(for_calls.map(Arc::as_ref))
    }

    pub fn next_request_id(&self) -> u64 {
        self.last_request_id.fetch_add(1, Relaxed) + 1
    }

    fn end_session(&self) {
        let suspect = self.state.lock().suspect.take();
        let session = self.current.swap(None).or(suspect);
        let Some(session) = session.filter(|session| session.id.is_some()) else {
            return;
        };
        let transport = self.transport.load_full();
        let client = self.background.client.clone();
        let end = async move {
            // A server that is not told expires the session by itself.
            let end = transport.end_session(&client, &session);
            let _ = tokio::time::timeout(BACKGROUND_DEADLINE, end).await;
        };
        self.background
            .tasks
            .spawn_on(boxed(end), &self.background.runtime);
    }
}

impl Drop for SessionManager {
    fn drop(&mut self) {
        self.end_session();
    }
}
