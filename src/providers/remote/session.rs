//! What this replica knows of each remote server: its protocol generation, its session, and whether it responds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use dashmap::DashMap;
use futures_util::future::{BoxFuture, Shared};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use serde_json::json;
use uuid::Uuid;

use super::StoredServer;
use crate::config::Digest;
use crate::mcp::{Failure, ProtocolGeneration, SESSION_HEADER, VERSION_HEADER};

/// The session manager of each server. It outlives snapshots. A manager belongs to one source, so no session is shared
/// between workspaces.
#[derive(Default)]
pub struct SessionManagers(DashMap<Uuid, KeyedManager>);

#[derive(Clone)]
struct KeyedManager {
    /// The digest of the URL and credentials that the manager's sessions are opened with.
    settings: Digest,
    manager: Arc<SessionManager>,
}

impl SessionManagers {
    /// Replaces the server's manager if its URL or credentials have changed, so that no session is carried over.
    pub(super) fn for_server(&self, stored: &StoredServer) -> Arc<SessionManager> {
        let source = &stored.config.source;
        let settings = json!([
            stored.config.url,
            source.auth,
            source.headers,
            source.secrets,
            stored.state.oauth
        ]);
        let fresh = KeyedManager {
            settings: Digest::of(settings.to_string()),
            manager: Arc::default(),
        };
        let mut current = self.0.entry(stored.id).or_insert_with(|| fresh.clone());
        if current.settings != fresh.settings {
            *current = fresh;
        }
        Arc::clone(&current.manager)
    }

    /// Why this replica's last attempt to reach the server failed, if it did.
    pub fn last_error(&self, server: Uuid) -> Option<Failure> {
        let current = self.0.get(&server)?;
        current.manager.state.lock().last_error.clone()
    }

    pub fn forget(&self, server: Uuid) {
        self.0.remove(&server);
    }
}

#[derive(Default)]
pub(super) struct SessionManager {
    /// The open session, which calls read without a lock.
    pub current: ArcSwapOption<Session>,
    last_request_id: AtomicU64,
    pub state: Mutex<SessionState>,
}

pub(super) type Handshake = Shared<BoxFuture<'static, Result<Arc<Session>, Failure>>>;

#[derive(Default)]
pub(super) struct SessionState {
    /// A session in which a request got no response. The next handshake keeps it if the server still knows it.
    pub suspect: Option<Arc<Session>>,
    pub last_error: Option<Failure>,
    /// The handshake in progress.
    pub handshake: Option<Handshake>,
}

impl SessionManager {
    pub fn next_request_id(&self) -> u64 {
        self.last_request_id.fetch_add(1, Relaxed) + 1
    }
}

pub(super) struct Session {
    pub generation: ProtocolGeneration,
    /// `None` only for `initialize` itself.
    pub version: Option<HeaderValue>,
    /// The session id, if the server assigned one.
    pub id: Option<HeaderValue>,
}

impl Session {
    pub fn is_legacy(&self) -> bool {
        self.generation == ProtocolGeneration::Legacy
    }

    pub fn set_headers(&self, headers: &mut HeaderMap) {
        if let Some(version) = &self.version {
            headers.append(VERSION_HEADER, version.clone());
        }
        if let Some(id) = &self.id {
            headers.append(SESSION_HEADER, id.clone());
        }
    }
}
