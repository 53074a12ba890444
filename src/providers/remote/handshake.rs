//! Opens the session with a remote MCP server, and opens a new one when the session has expired.
//!
//! A call reads the open session without a lock. If there is none, one task runs the handshake and all calls wait for
//! that task. They wait for the whole handshake unless the server has been failing, in which case they wait only
//! briefly. So calls to a dead server fail fast, and the first call after it has recovered succeeds.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;

use super::error::{ErrorResponse, RequestError, UNSUPPORTED_PROTOCOL_VERSION};
use super::exchange::{ResponseHandler, ResponseParser, ServerResponse, keep_parsed, take_parsed};
use super::session::{Channel, Session};
use super::session_manager::{Handshake, SessionState};
use super::transport::Endpoint;
use super::{McpClient, SessionManagers, StoredServer};
use crate::http::pin_in_place;
use crate::mcp::{Failure, FailureCode, RpcRequest};
use crate::providers::UpstreamAuth;
use crate::tool::Invocation;
use crate::upstream::{Client, UpstreamError};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// A package runner downloads the server at its first start.
const START_DEADLINE: Duration = Duration::from_secs(120);
/// A session whose ping takes longer is given up.
const PING_WAIT: Duration = Duration::from_secs(3);
/// How long a call waits to see whether a failing server has recovered.
const RECONNECT_WAIT: Duration = Duration::from_secs(1);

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
    pub(super) async fn request<T: Send>(
        self: &Arc<Self>,
        client: &Client,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        parse: impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let mut parsed = None;
        let mut handle = keep_parsed(&mut parsed, parse);
        self.send_in_session(client, request, invocation, &mut handle)
            .await?;
        drop(handle);
        take_parsed(parsed)
    }

    async fn send_in_session(
        self: &Arc<Self>,
        client: &Client,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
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
            .exchange(client, &session, request, invocation, handle)
            .await;
        let response = match &outcome {
            Err(RequestError::Rejected(response)) => response,
            // Its process has stopped, or its stream has ended, since the session was read.
            Err(RequestError::Transport(UpstreamError::NotSent(_))) if session.is_closed() => {
                let session = self
                    .session(client, wait)
                    .await
                    .map_err(RequestError::Unsent)?;
                return pin_in_place(|| {
                    self.exchange(client, &session, request, invocation, handle)
                })
                .await;
            }
            Err(RequestError::Transport(UpstreamError::NotSent(_))) => {
                self.mark_suspect(client);
                return outcome;
            }
            // Some servers meet a session that they have lost by hanging up, or with nothing.
            Err(RequestError::Transport(UpstreamError::Broken(_) | UpstreamError::Unusable(_)))
                if session.id.is_some() =>
            {
                self.mark_suspect(client);
                return outcome;
            }
            _ => return outcome,
        };
        let is_expired = pin_in_place(|| self.is_session_expired(client, &session, response)).await;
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
        // Only a lost session id or a change of protocol generation proves that the server did not run a call, and only
        // with a status that is not also given to a call that has run.
        let has_changed = new_session.generation != session.generation
            || session.is_stateful()
            || new_session.is_stateful();
        let is_safe_to_retry =
            request.call.is_none() || (has_changed && response.is_refused_by_transport());
        if !is_safe_to_retry {
            return outcome;
        }
        pin_in_place(|| self.exchange(client, &new_session, request, invocation, handle)).await
    }

    /// Whether the server sent `response` because it no longer knows the id or the protocol version of `session`.
    ///
    /// The protocol signals this with 404 for a session id, and with -32022 for a version. Servers send any other error
    /// instead, which a tool could cause too. Such a response counts only if a probe, which runs no tool, is rejected in
    /// the same way.
    async fn is_session_expired(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        response: &ErrorResponse,
    ) -> bool {
        let may_be_expired = response.is_refused_by_transport()
            || (session.id.is_some() && response.may_mean_lost_session());
        if !may_be_expired {
            return false;
        }
        let is_unknown_session = session.id.is_some()
            && response.status == 404
            && response.error.as_ref().is_none_or(|error| !error.has_id);
        if is_unknown_session || response.code() == Some(UNSUPPORTED_PROTOCOL_VERSION) {
            return true;
        }
        let method = if !session.is_legacy() {
            "server/discover"
        } else if response.status.is_success() {
            // A server that checks the session in its handlers may answer a ping without one.
            "tools/list"
        } else {
            "ping"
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
        let open_session = || {
            self.sessions
                .current
                .load_full()
                .filter(|session| !session.is_closed())
        };
        if let Some(session) = open_session() {
            return Ok(session);
        }
        let (handshake, is_failing) = {
            let mut state = self.sessions.state.lock();
            // A handshake may have finished before the lock was acquired.
            if let Some(session) = open_session() {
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
        if session.as_ref().is_some_and(|session| !session.is_closed()) {
            state.suspect = session;
            let _background = self.join_or_start_handshake(&mut state, client);
        }
    }

    /// Opens a session in the background, if there is none.
    pub(super) fn reconnect(self: &Arc<Self>, client: &Client) {
        let mut state = self.sessions.state.lock();
        if self.sessions.current.load().is_none() {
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
        let is_process = matches!(self.transport.endpoint, Endpoint::Command(_));
        let deadline = if is_process {
            START_DEADLINE
        } else {
            HANDSHAKE_DEADLINE
        };
        let open = self.open_session(&client, suspect.clone());
        let outcome = match tokio::time::timeout(deadline, open).await {
            Ok(outcome) => outcome.map_err(handshake_failure),
            Err(_) => Err(unavailable()),
        };
        if let Ok(session) = &outcome
            && suspect.is_none_or(|suspect| !Arc::ptr_eq(&suspect, session))
        {
            self.sessions
                .is_stateless
                .store(!session.is_stateful(), Relaxed);
            self.follow(session).await;
            // A package runner may have fetched a newer version.
            if is_process {
                self.sessions.notices.ask_for_refresh();
            }
        }
        if outcome.is_ok() {
            // The server works, whatever the sessions that no call has used since have met.
            self.sessions
                .family()
                .for_each(|manager| manager.state.lock().last_error = None);
        }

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
                state.suspect.take_if(|suspect| suspect.is_multiplexed());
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
            && session.is_stateful()
            && !session.is_closed()
        {
            let method = if session.is_legacy() {
                "ping"
            } else {
                "server/discover"
            };
            let ping = || tokio::time::timeout(PING_WAIT, self.probe(client, &session, method));
            let mut outcome = ping().await;
            // A process that does one thing at a time may only be busy with another call.
            while outcome.is_err()
                && matches!(session.channel, Channel::Stdio(_))
                && session.in_flight.idle_time().is_none()
            {
                outcome = ping().await;
            }
            match outcome {
                Ok(Ok(())) => return Ok(session),
                // A server that has no `ping` also shows that it knows the session.
                Ok(Err(RequestError::Rejected(response))) if response.is_unknown_method() => {
                    return Ok(session);
                }
                Ok(Err(_)) if session.is_multiplexed() => {}
                Ok(Err(RequestError::Rejected(response))) if response.may_mean_lost_session() => {}
                Ok(Err(RequestError::Transport(
                    UpstreamError::Broken(_) | UpstreamError::Unusable(_),
                )))
                | Err(_) => {}
                Ok(Err(error)) => return Err(error),
            }
            if let Channel::Stdio(_) = session.channel {
                tracing::warn!(server = %self.sessions.notices.server, "an MCP server's process has stopped answering, and is replaced");
                session.in_flight.close("its process has stopped answering");
            }
        }
        self.negotiate(client).await
    }

    /// The `WWW-Authenticate` header with which the server rejects a request that has no token. Empty if the server
    /// accepts such a request.
    pub async fn challenge(
        stored: &StoredServer,
        client: &Client,
        managers: &SessionManagers,
    ) -> Result<String, Failure> {
        let auth = UpstreamAuth::anonymous(&stored.config.source);
        let mcp_client = Self::temporary(stored, auth, managers).map_err(|_| unavailable())?;
        let open = mcp_client.open_session(client, None);
        let Ok(outcome) = tokio::time::timeout(HANDSHAKE_DEADLINE, open).await else {
            return Err(unavailable());
        };
        match outcome {
            Ok(session) => {
                // So that it is ended with its manager.
                mcp_client
                    .sessions
                    .current
                    .store(Some(Arc::clone(&session)));
                // Some servers guard only their calls. One that names no tool runs none.
                let call = mcp_client.probe(client, &session, "tools/call");
                match tokio::time::timeout(PING_WAIT, call).await {
                    Ok(Err(RequestError::Rejected(response))) => Ok(response.challenge),
                    _ => Ok(String::new()),
                }
            }
            Err(RequestError::Rejected(response)) => Ok(response.challenge),
            Err(error) => Err(handshake_failure(error)),
        }
    }
}

fn unavailable() -> Failure {
    Failure::new(
        FailureCode::UpstreamUnavailable,
        "the MCP server is not answering; nothing was sent. Try again later",
    )
    .loggable()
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
