//! Opens the session with a remote MCP server, and opens a new one when the session has expired.
//!
//! A call reads the open session without a lock. If there is none, one task runs the handshake and all calls wait for
//! that task. They wait for the whole handshake unless the server has been failing, in which case they wait only
//! briefly. So calls to a dead server fail fast, and the first call after it has recovered succeeds.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::HeaderValue;
use serde_json::json;

use super::error::{
    ErrorResponse, HEADER_MISMATCH, MISSING_CLIENT_CAPABILITY, RequestError,
    UNSUPPORTED_PROTOCOL_VERSION,
};
use super::exchange::{ResponseParser, ServerResponse};
use super::session::{Handshake, Session, SessionState};
use super::{McpClient, SessionManagers, StoredServer};
use crate::mcp::{
    self, Failure, FailureCode, MODERN, ProtocolGeneration, RpcRequest, SESSION_HEADER,
};
use crate::providers::UpstreamAuth;
use crate::tool::Invocation;
use crate::upstream::{Client, UpstreamError};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// How long a call waits to see whether a failing server has recovered.
const RECONNECT_WAIT: Duration = Duration::from_secs(1);
const MAX_VERSION_LEN: usize = 32;

/// How long to wait for a handshake with a server that has been failing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HandshakeWait {
    /// Until the handshake ends.
    Full,
    /// At most [`RECONNECT_WAIT`].
    FailFast,
}

impl McpClient {
    /// Sends one request in the open session. If that session has expired, retries once in a new one.
    pub(super) async fn request<T>(
        self: &Arc<Self>,
        client: &Client,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        mut parse: impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let wait = if request.call.is_some() {
            HandshakeWait::FailFast
        } else {
            HandshakeWait::Full
        };
        let session = self
            .session(client, wait)
            .await
            .map_err(RequestError::Unsent)?;
        let outcome = self
            .exchange(client, &session, request, invocation, &mut parse)
            .await;
        let response = match &outcome {
            Err(RequestError::Rejected(response)) => response,
            Err(RequestError::Transport(UpstreamError::NotSent(_))) => {
                self.mark_suspect(client);
                return outcome;
            }
            _ => return outcome,
        };
        let is_expired = Box::pin(self.is_session_expired(client, &session, response)).await;
        if !is_expired {
            return outcome;
        }

        self.sessions
            .current
            .compare_and_swap(&Some(Arc::clone(&session)), None);
        let new_session = self
            .session(client, wait)
            .await
            .map_err(RequestError::Unsent)?;
        // Only a lost session id or a change of protocol generation proves that the server did not run the request.
        let is_safe_to_retry = new_session.generation != session.generation
            || session.id.is_some()
            || new_session.id.is_some();
        if !is_safe_to_retry {
            return outcome;
        }
        Box::pin(self.exchange(client, &new_session, request, invocation, &mut parse)).await
    }

    /// Whether the server sent `response` because it no longer knows the id or the protocol version of `session`.
    ///
    /// The protocol signals this with 404 for a session id, and with -32022 for a version. Many servers send a 400
    /// instead, which a tool could cause too. Such a response counts only if a probe, which runs no tool, is rejected in
    /// the same way.
    async fn is_session_expired(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        response: &ErrorResponse,
    ) -> bool {
        if !response.may_mean_expired_session() {
            return false;
        }
        let is_unknown_session = session.id.is_some()
            && response.status == 404
            && response.error.as_ref().is_none_or(|error| !error.has_id);
        if is_unknown_session || response.code() == Some(UNSUPPORTED_PROTOCOL_VERSION) {
            return true;
        }
        let method = if session.is_legacy() {
            "ping"
        } else {
            "server/discover"
        };
        match self.probe(client, session, method).await {
            Err(RequestError::Rejected(probe_response)) => {
                probe_response.has_same_status_and_code(response)
            }
            _ => false,
        }
    }

    /// Sends a request without parameters, and discards its result.
    async fn probe(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        method: &'static str,
    ) -> Result<(), RequestError> {
        let request = RpcRequest {
            method,
            ..RpcRequest::default()
        };
        let mut discard = |_: ServerResponse<'_>| Ok(());
        self.exchange(client, session, &request, None, &mut discard)
            .await
    }

    /// Returns the open session, after a handshake if there is none.
    pub(super) async fn session(
        self: &Arc<Self>,
        client: &Client,
        wait: HandshakeWait,
    ) -> Result<Arc<Session>, Failure> {
        if let Some(session) = self.sessions.current.load_full() {
            return Ok(session);
        }
        let (handshake, is_failing) = {
            let mut state = self.sessions.state.lock();
            // A handshake may have finished before the lock was acquired.
            if let Some(session) = self.sessions.current.load_full() {
                return Ok(session);
            }
            let is_down = state
                .last_error
                .as_ref()
                .is_some_and(|last_error| last_error.code == FailureCode::UpstreamUnavailable);
            let is_failing = is_down || state.suspect.is_some();
            let handshake = self.join_or_start_handshake(&mut state, client);
            (handshake, is_failing)
        };
        if wait == HandshakeWait::Full || !is_failing {
            return handshake.await;
        }
        match tokio::time::timeout(RECONNECT_WAIT, handshake).await {
            Ok(outcome) => outcome,
            Err(_) => Err(unavailable()),
        }
    }

    /// Called when a request gets no response. Starts a handshake, which shows whether the server is down or only that
    /// request failed.
    pub(super) fn mark_suspect(self: &Arc<Self>, client: &Client) {
        let mut state = self.sessions.state.lock();
        let session = self.sessions.current.swap(None);
        if session.is_some() {
            state.suspect = session;
            let _background = self.join_or_start_handshake(&mut state, client);
        }
    }

    /// A handshake runs as a task, so it continues when the calls that wait for it give up.
    fn join_or_start_handshake(
        self: &Arc<Self>,
        state: &mut SessionState,
        client: &Client,
    ) -> Handshake {
        if let Some(handshake) = &state.handshake
            && handshake.peek().is_none()
        {
            return handshake.clone();
        }
        let task =
            tokio::spawn(Arc::clone(self).run_handshake(client.clone(), state.suspect.clone()));
        let handshake = task
            .map(|joined| joined.unwrap_or_else(|_| Err(unavailable())))
            .boxed()
            .shared();
        state.handshake = Some(handshake.clone());
        handshake
    }

    /// Opens a session, and publishes the outcome to the session manager.
    async fn run_handshake(
        self: Arc<Self>,
        client: Client,
        suspect: Option<Arc<Session>>,
    ) -> Result<Arc<Session>, Failure> {
        let open = self.open_session(&client, suspect);
        let outcome = match tokio::time::timeout(HANDSHAKE_DEADLINE, open).await {
            Ok(outcome) => outcome.map_err(handshake_failure),
            Err(_) => Err(unavailable()),
        };

        let mut state = self.sessions.state.lock();
        state.handshake = None;
        match &outcome {
            Ok(session) => {
                self.sessions.current.store(Some(Arc::clone(session)));
                state.suspect = None;
                state.last_error = None;
            }
            Err(failure) => {
                self.sessions.current.store(None);
                state.last_error = Some(failure.clone());
            }
        }
        outcome
    }

    /// Keeps the `suspect` session if the server still knows it. Otherwise tries the modern protocol, then the legacy one.
    async fn open_session(
        self: &Arc<Self>,
        client: &Client,
        suspect: Option<Arc<Session>>,
    ) -> Result<Arc<Session>, RequestError> {
        if let Some(session) = suspect
            && session.id.is_some()
        {
            match self.probe(client, &session, "ping").await {
                Ok(()) => return Ok(session),
                Err(RequestError::Rejected(response)) if response.may_mean_expired_session() => {}
                // A JSON-RPC error with a 2xx status also shows that the server knows the session.
                Err(RequestError::Rejected(response)) if response.status.is_success() => {
                    return Ok(session);
                }
                Err(error) => return Err(error),
            }
        }
        match self.discover(client).await {
            Ok(Some(modern_session)) => Ok(modern_session),
            // These statuses say nothing about the protocol generation. A legacy server may respond to an unknown
            // method with any other error.
            Err(RequestError::Rejected(response))
                if matches!(response.status.as_u16(), 401 | 429 | 502..=504) =>
            {
                Err(RequestError::Rejected(response))
            }
            Ok(None)
            | Err(RequestError::Rejected(_))
            | Err(RequestError::Transport(UpstreamError::Unusable(_))) => {
                self.initialize(client).await
            }
            Err(error) => Err(error),
        }
    }

    /// The modern handshake. Returns `None` if the server does not list the modern protocol version.
    async fn discover(
        self: &Arc<Self>,
        client: &Client,
    ) -> Result<Option<Arc<Session>>, RequestError> {
        let session = Arc::new(Session {
            generation: ProtocolGeneration::Modern,
            version: Some(HeaderValue::from_static(MODERN)),
            id: None,
        });
        let request = RpcRequest {
            method: "server/discover",
            ..RpcRequest::default()
        };
        let mut lists_modern_version = |response: ServerResponse<'_>| {
            let versions = response.result.parse::<Vec<String>>("supportedVersions");
            Ok(versions.is_some_and(|versions| versions.contains(&MODERN.into())))
        };
        let outcome = self
            .exchange(client, &session, &request, None, &mut lists_modern_version)
            .await;
        let is_modern = match outcome {
            Ok(is_listed) => is_listed,
            // Only the modern protocol defines these errors.
            Err(RequestError::Rejected(response))
                if matches!(
                    response.code(),
                    Some(MISSING_CLIENT_CAPABILITY | HEADER_MISMATCH)
                ) =>
            {
                true
            }
            Err(error) => return Err(error),
        };
        Ok(is_modern.then_some(session))
    }

    /// The legacy handshake.
    async fn initialize(self: &Arc<Self>, client: &Client) -> Result<Arc<Session>, RequestError> {
        let uninitialized = Arc::new(Session {
            generation: ProtocolGeneration::Legacy,
            version: None,
            id: None,
        });
        let params = mcp::initialize_params();
        let request = RpcRequest {
            method: "initialize",
            params: &params,
            ..RpcRequest::default()
        };
        let session = self
            .exchange(
                client,
                &uninitialized,
                &request,
                None,
                &mut parse_initialize_response,
            )
            .await?;
        let initialized = mcp::notification("notifications/initialized", json!({}));
        self.notify(client, &session, initialized).await?;
        Ok(session)
    }

    /// The `WWW-Authenticate` header with which the server rejects a request that has no token. Empty if the server
    /// accepts such a request.
    pub async fn challenge(stored: &StoredServer, client: &Client) -> Result<String, Failure> {
        let auth = UpstreamAuth::anonymous(&stored.config.source);
        let mcp_client =
            Self::new(stored, auth, &SessionManagers::default()).map_err(|_| unavailable())?;
        let open = mcp_client.open_session(client, None);
        let Ok(outcome) = tokio::time::timeout(HANDSHAKE_DEADLINE, open).await else {
            return Err(unavailable());
        };
        match outcome {
            Ok(_) => Ok(String::new()),
            Err(RequestError::Rejected(response)) => Ok(response.challenge),
            Err(error) => Err(handshake_failure(error)),
        }
    }
}

fn parse_initialize_response(response: ServerResponse<'_>) -> Result<Arc<Session>, String> {
    let version = response
        .result
        .parse::<String>("protocolVersion")
        .filter(|version| version.len() <= MAX_VERSION_LEN)
        .and_then(|version| version.parse().ok())
        .ok_or("it names no protocol version")?;
    // Copy the id, because a clone of the header would keep the connection's whole read buffer alive.
    let id = response
        .headers
        .get(SESSION_HEADER)
        .and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok());
    Ok(Arc::new(Session {
        generation: ProtocolGeneration::Legacy,
        version: Some(version),
        id,
    }))
}

fn unavailable() -> Failure {
    Failure::new(
        FailureCode::UpstreamUnavailable,
        "the MCP server is not answering; nothing was sent. Try again later",
    )
}

/// Reports a broken connection as "not sent", because the call that waited for the handshake was never sent.
fn handshake_failure(error: RequestError) -> Failure {
    match error {
        RequestError::Transport(UpstreamError::Broken(cause)) => {
            UpstreamError::NotSent(cause).into()
        }
        error => error.into(),
    }
}
