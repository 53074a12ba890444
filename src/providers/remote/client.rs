//! The client of one MCP server.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use uuid::Uuid;

use super::StoredServer;
use super::inbound::Inbound;
use super::session::Session;
use super::session_manager::{SessionManager, SessionManagers};
use super::transport::{Endpoint, Transport};
use crate::mcp::Capabilities;
use crate::providers::upstream_auth::UpstreamAuth;
use crate::store::StoreError;
use crate::upstream::Client;

pub struct McpClient {
    pub(super) transport: Arc<Transport>,
    pub(super) sessions: Arc<SessionManager>,
}

fn transport_of(stored: &StoredServer, auth: UpstreamAuth) -> Result<Arc<Transport>, StoreError> {
    let transport = Transport::new(stored, auth).map(Arc::new);
    transport.ok_or_else(|| StoreError::Unreadable("its `url` has no usable host".into()))
}

impl McpClient {
    /// For the config that is about to be served. Sessions of other settings are ended.
    pub fn for_serving(
        stored: &StoredServer,
        auth: UpstreamAuth,
        managers: &SessionManagers,
    ) -> Result<Arc<Self>, StoreError> {
        let transport = transport_of(stored, auth)?;
        let sessions = managers.install(stored, &transport);
        Ok(Arc::new(Self {
            transport,
            sessions,
        }))
    }

    /// Uses the served config's session if `stored` has the same settings. Otherwise its session ends with it.
    pub fn for_listing(
        stored: &StoredServer,
        auth: UpstreamAuth,
        managers: &SessionManagers,
    ) -> Result<Arc<Self>, StoreError> {
        let transport = transport_of(stored, auth)?;
        let served = managers.served(stored, &transport);
        let sessions = served.unwrap_or_else(|| managers.temporary(stored, &transport));
        Ok(Arc::new(Self {
            transport,
            sessions,
        }))
    }

    /// Its session ends with it.
    pub(super) fn temporary(
        stored: &StoredServer,
        auth: UpstreamAuth,
        managers: &SessionManagers,
    ) -> Result<Arc<Self>, StoreError> {
        Ok(Self::of(
            managers.temporary(stored, &transport_of(stored, auth)?),
        ))
    }

    pub(super) fn of(sessions: Arc<SessionManager>) -> Arc<Self> {
        Arc::new(Self {
            transport: sessions.transport.load_full(),
            sessions,
        })
    }

    /// A client of the same server for one user's account. It shares no session or process with any other.
    pub(super) fn for_account(&self, account: Uuid, auth: UpstreamAuth) -> Arc<Self> {
        let transport = Arc::new(self.transport.for_account(account, auth));
        Self::of(self.sessions.for_account(transport))
    }

    /// A legacy server learns once in a session what its client can be asked, and relies on that. So callers get a session
    /// for their own capabilities. `None` where this client's own serves all callers.
    pub(super) fn for_caller(&self, capabilities: Capabilities) -> Option<Arc<Self>> {
        let is_process = matches!(self.transport.endpoint, Endpoint::Command(_));
        if is_process || self.sessions.is_stateless.load(Relaxed) {
            return None;
        }
        let transport = Arc::clone(&self.transport);
        Some(Arc::new(Self {
            transport,
            sessions: self.sessions.for_calls(capabilities),
        }))
    }

    pub(super) fn inbound(&self, client: &Client, session: &Arc<Session>) -> Inbound {
        Inbound {
            transport: Arc::clone(&self.transport),
            client: client.clone(),
            session: Arc::clone(session),
            notices: self.sessions.notices.clone(),
        }
    }

    /// It changes whenever the server's sessions are ended for good.
    pub fn sessions_id(&self) -> Uuid {
        self.sessions.id
    }

    pub(super) fn is_modern(&self) -> bool {
        let session = self.sessions.current.load();
        session.as_ref().is_some_and(|session| !session.is_legacy())
    }
}
