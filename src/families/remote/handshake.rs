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

use super::exchange::{Answer, Fault, Refusal, Take};
use super::session::{Link, Opening, State};
use super::{Peers, Server, StoredServer};
use crate::mcp::{self, Ask, Era, Failure, FailureCode, MODERN, SESSION_HEADER};
use crate::tool::Invocation;
use crate::upstream::{Client, UpstreamError};

const OPENING_DEADLINE: Duration = Duration::from_secs(10);
/// How long a call waits to see whether a server that gave trouble is back.
const PATIENCE: Duration = Duration::from_secs(1);

impl Server {
    /// One request over the open link, or over a new one if the server has disowned it.
    pub(super) async fn ask<T>(
        self: &Arc<Self>,
        client: &Client,
        ask: &Ask<'_>,
        invocation: Option<&Invocation<'_>>,
        mut take: impl Take<T>,
    ) -> Result<T, Fault> {
        let is_patient = ask.call.is_none();
        let link = self.link(client, is_patient).await.map_err(Fault::Unsent)?;
        let outcome = self.exchange(client, &link, ask, invocation, &mut take).await;
        match &outcome {
            Err(Fault::Transport(UpstreamError::NotSent(_))) => self.doubt(client),
            Err(Fault::Refused(refusal)) if Box::pin(self.has_dropped(client, &link, refusal)).await => {
                self.peer.open.compare_and_swap(&Some(Arc::clone(&link)), None);
                let next = self.link(client, is_patient).await.map_err(Fault::Unsent)?;
                // Only a session or an era that is gone shows that the server did not act.
                if next.era != link.era || link.session.is_some() || next.session.is_some() {
                    return Box::pin(self.exchange(client, &next, ask, invocation, &mut take)).await;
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
    async fn has_dropped(self: &Arc<Self>, client: &Client, link: &Arc<Link>, refusal: &Refusal) -> bool {
        if !refusal.may_concern_link() {
            return false;
        }
        let error = refusal.error.as_ref();
        let is_unknown_session =
            link.session.is_some() && refusal.status == 404 && error.is_none_or(|error| !error.has_id);
        if is_unknown_session || error.is_some_and(|error| error.code == -32022) {
            return true;
        }
        let probe = Ask { method: if link.era == Era::Modern { "server/discover" } else { "ping" }, ..Ask::default() };
        let outcome = self.exchange(client, link, &probe, None, &mut |_: Answer<'_>| Ok(())).await;
        matches!(outcome, Err(Fault::Refused(again)) if again.is_like(refusal))
    }

    pub(super) async fn link(self: &Arc<Self>, client: &Client, is_patient: bool) -> Result<Arc<Link>, Failure> {
        if let Some(link) = self.peer.open.load_full() {
            return Ok(link);
        }
        let (opening, has_trouble) = {
            let state = &mut *self.peer.state.lock();
            if let Some(link) = self.peer.open.load_full() {
                return Ok(link);
            }
            let is_down =
                state.trouble.as_ref().is_some_and(|trouble| trouble.code == FailureCode::UpstreamUnavailable);
            (self.opening(state, client), is_down || state.doubted.is_some())
        };
        if is_patient || !has_trouble {
            return opening.await;
        }
        tokio::time::timeout(PATIENCE, opening).await.unwrap_or_else(|_| Err(silence()))
    }

    /// Called when a request goes unanswered, to find out whether the server or only that request is at fault.
    pub(super) fn doubt(self: &Arc<Self>, client: &Client) {
        let state = &mut *self.peer.state.lock();
        if let Some(link) = self.peer.open.swap(None) {
            state.doubted = Some(link);
            drop(self.opening(state, client));
        }
    }

    /// The attempt that is under way, or a new one. It is a task, so it goes on when its callers give up.
    fn opening(self: &Arc<Self>, state: &mut State, client: &Client) -> Opening {
        if let Some(opening) = state.opening.as_ref().filter(|opening| opening.peek().is_none()) {
            return opening.clone();
        }
        let (server, client, doubted) = (Arc::clone(self), client.clone(), state.doubted.clone());
        let task = tokio::spawn(async move {
            let opened = tokio::time::timeout(OPENING_DEADLINE, server.open(&client, doubted)).await;
            let opened = opened.map_or_else(|_| Err(silence()), |opened| opened.map_err(unopened));
            let mut state = server.peer.state.lock();
            server.peer.open.store(opened.clone().ok());
            let doubted = state.doubted.take().filter(|_| opened.is_err());
            *state = State { doubted, trouble: opened.clone().err(), opening: None };
            opened
        });
        state.opening.insert(task.map(|joined| joined.unwrap_or_else(|_| Err(silence()))).boxed().shared()).clone()
    }

    async fn open(self: &Arc<Self>, client: &Client, doubted: Option<Arc<Link>>) -> Result<Arc<Link>, Fault> {
        if let Some(link) = doubted.filter(|link| link.session.is_some()) {
            match self
                .exchange(client, &link, &Ask { method: "ping", ..Ask::default() }, None, &mut |_: Answer<'_>| Ok(()))
                .await
            {
                Err(Fault::Refused(refusal)) if refusal.may_concern_link() => {}
                Err(Fault::Refused(refusal)) if refusal.status.is_success() => return Ok(link),
                outcome => return outcome.map(|()| link),
            }
        }
        match self.discover(client).await {
            Ok(Some(modern)) => Ok(modern),
            // These say nothing about the era. A legacy server may answer an unknown method with any other error.
            Err(Fault::Refused(refusal)) if matches!(refusal.status.as_u16(), 401 | 429 | 502..=504) => {
                Err(Fault::Refused(refusal))
            }
            Ok(None) | Err(Fault::Refused(_) | Fault::Transport(UpstreamError::Unusable(_))) => {
                self.initialize(client).await
            }
            Err(fault) => Err(fault),
        }
    }

    /// `None` from a server that does not list the modern version.
    async fn discover(self: &Arc<Self>, client: &Client) -> Result<Option<Arc<Link>>, Fault> {
        let link = Arc::new(Link { era: Era::Modern, version: Some(HeaderValue::from_static(MODERN)), session: None });
        let mut lists_it = |answer: Answer<'_>| {
            Ok(answer
                .result
                .parse::<Vec<String>>("supportedVersions")
                .is_some_and(|versions| versions.contains(&MODERN.into())))
        };
        let is_modern = match self
            .exchange(client, &link, &Ask { method: "server/discover", ..Ask::default() }, None, &mut lists_it)
            .await
        {
            Err(Fault::Refused(refusal))
                if refusal.error.as_ref().is_some_and(|error| matches!(error.code, -32021 | -32020)) =>
            {
                true
            }
            outcome => outcome?,
        };
        Ok(is_modern.then_some(link))
    }

    async fn initialize(self: &Arc<Self>, client: &Client) -> Result<Arc<Link>, Fault> {
        let mut read_link = |answer: Answer<'_>| {
            let version = answer.result.parse::<String>("protocolVersion").filter(|version| version.len() <= 32);
            let version = version.and_then(|version| version.parse().ok()).ok_or("it names no protocol version")?;
            // A copy, because the header shares the connection's whole buffer.
            let session = answer.headers.get(SESSION_HEADER).and_then(|id| HeaderValue::from_bytes(id.as_bytes()).ok());
            Ok(Arc::new(Link { era: Era::Legacy, version: Some(version), session }))
        };
        let (bare, params) =
            (Arc::new(Link { era: Era::Legacy, version: None, session: None }), mcp::initialize_params());
        let ask = Ask { method: "initialize", params: &params, ..Ask::default() };
        let link = self.exchange(client, &bare, &ask, None, &mut read_link).await?;
        self.tell(client, &link, mcp::notification("notifications/initialized", json!({}))).await?;
        Ok(link)
    }

    /// The `WWW-Authenticate` with which the server turns away a request that has no token. Empty if it does not.
    pub async fn challenge(stored: &StoredServer, client: &Client) -> Result<String, Failure> {
        let account = crate::families::Account::anonymous(&stored.config.source);
        let server = Self::new(stored, account, &Peers::default()).map_err(|_| silence())?;
        match tokio::time::timeout(OPENING_DEADLINE, server.open(client, None)).await.map_err(|_| silence())? {
            Err(Fault::Refused(refusal)) => Ok(refusal.challenge),
            opened => opened.map(|_| String::new()).map_err(unopened),
        }
    }
}

fn silence() -> Failure {
    Failure::new(FailureCode::UpstreamUnavailable, "the MCP server is not answering; nothing was sent. Try again later")
}

/// However a handshake broke, the call that waited for it was never sent.
fn unopened(fault: Fault) -> Failure {
    match fault {
        Fault::Transport(UpstreamError::Broken(cause)) => UpstreamError::NotSent(cause).into(),
        fault => fault.into(),
    }
}
