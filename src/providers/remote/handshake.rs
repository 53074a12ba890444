//! Opens the session with a remote server, and opens another when the server has dropped it.
//!
//! A call reads the open session with no lock. Otherwise one task opens it and all calls wait for that task: to its end
//! the first time, and only briefly once the server has failed. So calls to a dead server fail fast, and the
//! first one after it is back succeeds.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::HeaderValue;
use serde_json::json;

use super::exchange::{ErrorResponse, RequestError, ResponseParser, ServerResponse};
use super::session::{Handshake, Session, State};
use super::{McpClient, SessionManagers, StoredServer};
use crate::mcp::{
    self, Failure, FailureCode, MODERN, ProtocolGeneration, RpcRequest, SESSION_HEADER,
};
use crate::tool::Invocation;
use crate::upstream::{Client, UpstreamError};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// How long a call waits to see whether a server that gave trouble is back.
const RECONNECT_WAIT: Duration = Duration::from_secs(1);

impl McpClient {
    /// One request over the open link, or over a new one if the server has disowned it.
    pub(super) async fn request<T>(
        self: &Arc<Self>,
        client: &Client,
        ask: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        mut take: impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let is_patient = ask.call.is_none();
        let session = self
            .session(client, is_patient)
            .await
            .map_err(RequestError::Unsent)?;
        let outcome = self
            .exchange(client, &session, ask, invocation, &mut take)
            .await;
        match &outcome {
            Err(RequestError::Transport(UpstreamError::NotSent(_))) => self.mark_suspect(client),
            Err(RequestError::Refused(refusal))
                if Box::pin(self.has_dropped(client, &session, refusal)).await =>
            {
                self.sessions
                    .open
                    .compare_and_swap(&Some(Arc::clone(&session)), None);
                let next = self
                    .session(client, is_patient)
                    .await
                    .map_err(RequestError::Unsent)?;
                // Only a session or an era that is gone shows that the server did not act.
                if next.generation != session.generation
                    || session.session.is_some()
                    || next.session.is_some()
                {
                    return Box::pin(self.exchange(client, &next, ask, invocation, &mut take))
                        .await;
                }
            }
            _ => {}
        }
        outcome
    }

    /// Whether `refusal` came because the server no longer knows the session or the protocol version of `link`.
    ///
    /// The protocol says so with 404 for a session, and with -32022 for a version. Many servers say it with a 400 that
    /// a tool could give too. That counts only if a request which runs no tool is refused in the same way.
    async fn has_dropped(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        refusal: &ErrorResponse,
    ) -> bool {
        if !refusal.may_concern_link() {
            return false;
        }
        let error = refusal.error.as_ref();
        let is_unknown_session = session.session.is_some()
            && refusal.status == 404
            && error.is_none_or(|error| !error.has_id);
        if is_unknown_session || error.is_some_and(|error| error.code == -32022) {
            return true;
        }
        let probe = RpcRequest {
            method: if session.generation == ProtocolGeneration::Modern {
                "server/discover"
            } else {
                "ping"
            },
            ..RpcRequest::default()
        };
        let outcome = self
            .exchange(client, session, &probe, None, &mut |_: ServerResponse<
                '_,
            >| Ok(()))
            .await;
        matches!(outcome, Err(RequestError::Refused(again)) if again.is_like(refusal))
    }

    pub(super) async fn session(
        self: &Arc<Self>,
        client: &Client,
        is_patient: bool,
    ) -> Result<Arc<Session>, Failure> {
        if let Some(session) = self.sessions.open.load_full() {
            return Ok(session);
        }
        let (handshake, has_trouble) = {
            let state = &mut *self.sessions.state.lock();
            if let Some(session) = self.sessions.open.load_full() {
                return Ok(session);
            }
            let is_down = state
                .last_error
                .as_ref()
                .is_some_and(|last_error| last_error.code == FailureCode::UpstreamUnavailable);
            (
                self.handshake(state, client),
                is_down || state.suspect.is_some(),
            )
        };
        if is_patient || !has_trouble {
            return handshake.await;
        }
        tokio::time::timeout(RECONNECT_WAIT, handshake)
            .await
            .unwrap_or_else(|_| Err(unavailable()))
    }

    /// Called when a request goes unanswered, to find out whether the server or only that request is at fault.
    pub(super) fn mark_suspect(self: &Arc<Self>, client: &Client) {
        let state = &mut *self.sessions.state.lock();
        if let Some(session) = self.sessions.open.swap(None) {
            state.suspect = Some(session);
            drop(self.handshake(state, client));
        }
    }

    /// The attempt that is under way, or a new one. It is a task, so it goes on when its callers give up.
    fn handshake(self: &Arc<Self>, state: &mut State, client: &Client) -> Handshake {
        if let Some(handshake) = state
            .handshake
            .as_ref()
            .filter(|handshake| handshake.peek().is_none())
        {
            return handshake.clone();
        }
        let (server, client, suspect) = (Arc::clone(self), client.clone(), state.suspect.clone());
        let task = tokio::spawn(async move {
            let opened =
                tokio::time::timeout(HANDSHAKE_DEADLINE, server.open(&client, suspect)).await;
            let opened =
                opened.map_or_else(|_| Err(unavailable()), |opened| opened.map_err(unopened));
            let mut state = server.sessions.state.lock();
            server.sessions.open.store(opened.clone().ok());
            let suspect = state.suspect.take().filter(|_| opened.is_err());
            *state = State {
                suspect,
                last_error: opened.clone().err(),
                handshake: None,
            };
            opened
        });
        state
            .handshake
            .insert(
                task.map(|joined| joined.unwrap_or_else(|_| Err(unavailable())))
                    .boxed()
                    .shared(),
            )
            .clone()
    }

    async fn open(
        self: &Arc<Self>,
        client: &Client,
        suspect: Option<Arc<Session>>,
    ) -> Result<Arc<Session>, RequestError> {
        if let Some(session) = suspect.filter(|session| session.session.is_some()) {
            match self
                .exchange(
                    client,
                    &session,
                    &RpcRequest {
                        method: "ping",
                        ..RpcRequest::default()
                    },
                    None,
                    &mut |_: ServerResponse<'_>| Ok(()),
                )
                .await
            {
                Err(RequestError::Refused(refusal)) if refusal.may_concern_link() => {}
                Err(RequestError::Refused(refusal)) if refusal.status.is_success() => {
                    return Ok(session);
                }
                outcome => return outcome.map(|()| session),
            }
        }
        match self.discover(client).await {
            Ok(Some(modern)) => Ok(modern),
            // These say nothing about the era. A legacy server may answer an unknown method with any other error.
            Err(RequestError::Refused(refusal))
                if matches!(refusal.status.as_u16(), 401 | 429 | 502..=504) =>
            {
                Err(RequestError::Refused(refusal))
            }
            Ok(None)
            | Err(RequestError::Refused(_) | RequestError::Transport(UpstreamError::Unusable(_))) => {
                self.initialize(client).await
            }
            Err(error) => Err(error),
        }
    }

    /// `None` from a server that does not list the modern version.
    async fn discover(
        self: &Arc<Self>,
        client: &Client,
    ) -> Result<Option<Arc<Session>>, RequestError> {
        let session = Arc::new(Session {
            generation: ProtocolGeneration::Modern,
            version: Some(HeaderValue::from_static(MODERN)),
            session: None,
        });
        let mut lists_it = |answer: ServerResponse<'_>| {
            Ok(answer
                .result
                .parse::<Vec<String>>("supportedVersions")
                .is_some_and(|versions| versions.contains(&MODERN.into())))
        };
        let is_modern = match self
            .exchange(
                client,
                &session,
                &RpcRequest {
                    method: "server/discover",
                    ..RpcRequest::default()
                },
                None,
                &mut lists_it,
            )
            .await
        {
            Err(RequestError::Refused(refusal))
                if refusal
                    .error
                    .as_ref()
                    .is_some_and(|error| matches!(error.code, -32021 | -32020)) =>
            {
                true
            }
            outcome => outcome?,
        };
        Ok(is_modern.then_some(session))
    }

    async fn initialize(self: &Arc<Self>, client: &Client) -> Result<Arc<Session>, RequestError> {
        let mut read_link = |answer: ServerResponse<'_>| {
            let version = answer
                .result
                .parse::<String>("protocolVersion")
                .filter(|version| version.len() <= 32);
            let version = version
                .and_then(|version| version.parse().ok())
                .ok_or("it names no protocol version")?;
            // A copy, because the header shares the connection's whole buffer.
            let session = answer
                .headers
                .get(SESSION_HEADER)
                .and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok());
            Ok(Arc::new(Session {
                generation: ProtocolGeneration::Legacy,
                version: Some(version),
                session,
            }))
        };
        let (bare, params) = (
            Arc::new(Session {
                generation: ProtocolGeneration::Legacy,
                version: None,
                session: None,
            }),
            mcp::initialize_params(),
        );
        let ask = RpcRequest {
            method: "initialize",
            params: &params,
            ..RpcRequest::default()
        };
        let session = self
            .exchange(client, &bare, &ask, None, &mut read_link)
            .await?;
        self.notify(
            client,
            &session,
            mcp::notification("notifications/initialized", json!({})),
        )
        .await?;
        Ok(session)
    }

    /// The `WWW-Authenticate` with which the server turns away a request that has no token. Empty if it does not.
    pub async fn challenge(stored: &StoredServer, client: &Client) -> Result<String, Failure> {
        let account = crate::providers::UpstreamAuth::anonymous(&stored.config.source);
        let server =
            Self::new(stored, account, &SessionManagers::default()).map_err(|_| unavailable())?;
        match tokio::time::timeout(HANDSHAKE_DEADLINE, server.open(client, None))
            .await
            .map_err(|_| unavailable())?
        {
            Err(RequestError::Refused(refusal)) => Ok(refusal.challenge),
            opened => opened.map(|_| String::new()).map_err(unopened),
        }
    }
}

fn unavailable() -> Failure {
    Failure::new(
        FailureCode::UpstreamUnavailable,
        "the MCP server is not answering; nothing was sent. Try again later",
    )
}

/// However a handshake broke, the call that waited for it was never sent.
fn unopened(error: RequestError) -> Failure {
    match error {
        RequestError::Transport(UpstreamError::Broken(cause)) => {
            UpstreamError::NotSent(cause).into()
        }
        error => error.into(),
    }
}
