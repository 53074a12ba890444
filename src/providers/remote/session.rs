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

/// Outlives snapshots. A peer belongs to one source, so no session is shared between workspaces.
#[derive(Default)]
pub struct SessionManagers(DashMap<Uuid, (Digest, Arc<SessionManager>)>);

impl SessionManagers {
    /// A session is not carried over to another address or other credentials.
    pub(super) fn of(&self, stored: &StoredServer) -> Arc<SessionManager> {
        let source = &stored.config.source;
        let settings = json!([
            stored.config.url,
            source.auth,
            source.headers,
            source.secrets,
            stored.state.oauth
        ]);
        let fresh = (Digest::of(settings.to_string()), Arc::default());
        let mut known = self.0.entry(stored.id).or_insert_with(|| fresh.clone());
        if known.0 != fresh.0 {
            *known = fresh;
        }
        Arc::clone(&known.1)
    }

    /// Why this replica's last attempt to reach the server failed, if it did.
    pub fn last_error(&self, server: Uuid) -> Option<Failure> {
        self.0.get(&server)?.1.state.lock().last_error.clone()
    }

    pub fn forget(&self, server: Uuid) {
        self.0.remove(&server);
    }
}

#[derive(Default)]
pub(super) struct SessionManager {
    pub open: ArcSwapOption<Session>,
    last_id: AtomicU64,
    pub state: Mutex<State>,
}

pub(super) type Handshake = Shared<BoxFuture<'static, Result<Arc<Session>, Failure>>>;

#[derive(Default)]
pub(super) struct State {
    /// A link on which a request went unanswered. Its session is kept if the server still knows it.
    pub suspect: Option<Arc<Session>>,
    pub last_error: Option<Failure>,
    pub handshake: Option<Handshake>,
}

impl SessionManager {
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }
}

pub(super) struct Session {
    pub generation: ProtocolGeneration,
    /// `None` only for `initialize` itself.
    pub version: Option<HeaderValue>,
    pub session: Option<HeaderValue>,
}

impl Session {
    pub fn set_headers(&self, headers: &mut HeaderMap) {
        let marks = [
            (VERSION_HEADER, &self.version),
            (SESSION_HEADER, &self.session),
        ];
        headers.extend(
            marks
                .into_iter()
                .filter_map(|(name, value)| Some((name, value.clone()?))),
        );
    }
}
