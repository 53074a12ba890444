//! Finds a protocol version that a server speaks, and opens a session in it.

use std::sync::Arc;
use std::time::Duration;

use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderValue};
use serde_json::json;

use super::McpClient;
use super::error::{ErrorResponse, HEADER_MISMATCH, RequestError, UNSUPPORTED_PROTOCOL_VERSION};
use super::exchange::ServerResponse;
use super::session::{Channel, Session};
use super::transport::{Command, Endpoint};
use crate::http::pin_in_place;
use crate::mcp::{
    self, MISSING_CLIENT_CAPABILITY, MODERN, OFFERED_VERSIONS, Offers, ProtocolGeneration,
    RpcRequest, SESSION_HEADER,
};
use crate::upstream::{Client, UpstreamError};

/// Some legacy servers never respond to a method that they do not know.
const DISCOVERY_WAIT: Duration = Duration::from_secs(4);
/// A call waits this long for a process that may not be started yet.
const MAX_RESTART_WAIT: Duration = Duration::from_secs(2);
const MAX_COOKIES_LEN: usize = 4 << 10;
const MAX_VERSION_LEN: usize = 32;

impl McpClient {
    pub(super) async fn negotiate(
        self: &Arc<Self>,
        client: &Client,
    ) -> Result<Arc<Session>, RequestError> {
        if let Endpoint::Command(command) = &self.transport.endpoint {
            return pin_in_place(|| self.negotiate_with_process(client, command)).await;
        }
        let outcome = self
            .try_versions(client, &Session::on(Channel::StreamableHttp))
            .await;
        let may_be_sse =
            matches!(&outcome, Err(RequestError::Rejected(response)) if response.may_mean_sse());
        if may_be_sse && let Some(blank) = self.open_sse(client).await? {
            return self.initialize(client, &blank).await;
        }
        outcome
    }

    async fn negotiate_with_process(
        self: &Arc<Self>,
        client: &Client,
        command: &Command,
    ) -> Result<Arc<Session>, RequestError> {
        let history = &self.sessions.history;
        let delay = history.lock().restart_delay();
        if delay > MAX_RESTART_WAIT {
            let reason = format!(
                "{}. It can start again in {} s",
                history.lock().exit_reason,
                delay.as_secs()
            );
            return Err(UpstreamError::NotSent(reason).into());
        }
        tokio::time::sleep(delay).await;
        let blank = self.start_process(client, command).await?;
        let was_legacy = std::mem::take(&mut history.lock().is_legacy);
        let session = if was_legacy {
            self.initialize(client, &blank).await?
        } else {
            match self.try_versions(client, &blank).await {
                // Some servers exit at a method that they do not know.
                Err(_) if blank.is_closed() => {
                    self.initialize(client, &self.start_process(client, command).await?)
                        .await?
                }
                outcome => outcome?,
            }
        };
        history.lock().is_legacy = session.is_legacy();
        Ok(session)
    }

    /// Tries the modern protocol, then the legacy one. `blank` is a session in which nothing has been agreed yet.
    async fn try_versions(
        self: &Arc<Self>,
        client: &Client,
        blank: &Session,
    ) -> Result<Arc<Session>, RequestError> {
        match tokio::time::timeout(DISCOVERY_WAIT, self.discover(client, blank)).await {
            Ok(Ok(Some(session))) => Ok(session),
            Ok(Err(error)) if !may_mean_unknown_protocol(&error) => Err(error),
            Ok(Err(RequestError::Rejected(refusal))) => {
                self.try_after_refusal(client, blank, refusal).await
            }
            Ok(_) => self.initialize(client, blank).await,
            // The server may also be a modern one that was slow to start.
            Err(_) => match self.initialize(client, blank).await {
                Err(error @ RequestError::Rejected(_)) => {
                    self.discover(client, blank).await?.ok_or(error)
                }
                outcome => outcome,
            },
        }
    }

    async fn try_after_refusal(
        self: &Arc<Self>,
        client: &Client,
        blank: &Session,
        refusal: Box<ErrorResponse>,
    ) -> Result<Arc<Session>, RequestError> {
        let names_modern = refusal.code() == Some(UNSUPPORTED_PROTOCOL_VERSION)
            && refusal.supported_versions().contains(&MODERN);
        if names_modern && let Ok(Some(session)) = self.discover(client, blank).await {
            return Ok(session);
        }
        match self.initialize(client, blank).await {
            // A modern server refuses the old handshake for its version, which says less than its challenge does.
            Err(RequestError::Rejected(second))
                if second.challenge.is_empty() && !refusal.challenge.is_empty() =>
            {
                Err(RequestError::Rejected(refusal))
            }
            outcome => outcome,
        }
    }

    /// The modern handshake. Returns `None` if the server does not list the modern protocol version.
    async fn discover(
        self: &Arc<Self>,
        client: &Client,
        blank: &Session,
    ) -> Result<Option<Arc<Session>>, RequestError> {
        let session = modern_session(blank, Offers::default());
        let request = RpcRequest {
            method: "server/discover",
            ..RpcRequest::default()
        };
        let offers_if_modern = |response: ServerResponse<'_>| {
            let versions = response.result.parse::<Vec<String>>("supportedVersions");
            let is_modern = versions.is_some_and(|versions| versions.contains(&MODERN.into()));
            Ok(is_modern.then(|| offers_in(&response)))
        };
        let outcome = self
            .exchange_and_parse(client, &session, &request, offers_if_modern)
            .await;
        let offers = match outcome {
            Ok(offers) => offers,
            // Only the modern protocol defines these errors.
            Err(RequestError::Rejected(response))
                if matches!(
                    response.code(),
                    Some(MISSING_CLIENT_CAPABILITY | HEADER_MISMATCH)
                ) =>
            {
                Some(Offers::default())
            }
            Err(error) => return Err(error),
        };
        Ok(offers.map(|offers| modern_session(blank, offers)))
    }

    /// The legacy handshake. A server should respond with a version of its own to one that it does not know, but many
    /// refuse it. Then the versions that the refusal names are tried, or else each older one.
    async fn initialize(
        self: &Arc<Self>,
        client: &Client,
        blank: &Session,
    ) -> Result<Arc<Session>, RequestError> {
        let [newest, older @ ..] = OFFERED_VERSIONS;
        let refusal = match self.initialize_as(client, blank, newest).await {
            Err(error) if may_mean_unknown_version(&error) && !blank.is_closed() => error,
            outcome => return outcome,
        };
        let supported = match &refusal {
            RequestError::Rejected(response) => response.supported_versions(),
            _ => Vec::new(),
        };
        for version in older {
            if !supported.is_empty() && !supported.contains(&version) {
                continue;
            }
            match self.initialize_as(client, blank, version).await {
                Err(error) if may_mean_unknown_version(&error) => {}
                outcome => return outcome,
            }
        }
        if supported.contains(&MODERN) {
            let discovered = self.discover(client, blank).await.ok().flatten();
            return Ok(discovered.unwrap_or_else(|| modern_session(blank, Offers::default())));
        }
        Err(refusal)
    }

    async fn initialize_as(
        self: &Arc<Self>,
        client: &Client,
        blank: &Session,
        version: &str,
    ) -> Result<Arc<Session>, RequestError> {
        let uninitialized = Arc::new(blank.clone());
        let params = mcp::initialize_params(version, self.sessions.capabilities);
        let request = RpcRequest {
            method: "initialize",
            params: &params,
            ..RpcRequest::default()
        };
        let session = self
            .exchange_and_parse(
                client,
                &uninitialized,
                &request,
                |response: ServerResponse<'_>| legacy_session(blank, &response),
            )
            .await?;
        let initialized = mcp::notification("notifications/initialized", json!({}));
        self.transport.notify(client, &session, initialized).await?;
        Ok(session)
    }
}

/// A legacy server may meet an unknown method with almost any error, with nonsense, or by hanging up.
fn may_mean_unknown_protocol(error: &RequestError) -> bool {
    match error {
        // A server may refuse all that has no session with 401, and a proxy turns a hang-up into 502 or 503.
        RequestError::Rejected(response) => response.status != 429,
        RequestError::Transport(error) => {
            matches!(error, UpstreamError::Unusable(_) | UpstreamError::Broken(_))
        }
        RequestError::Unsent(_) => false,
    }
}

fn may_mean_unknown_version(error: &RequestError) -> bool {
    match error {
        RequestError::Rejected(response) => response.may_be_about_protocol(),
        error => matches!(error, RequestError::Transport(UpstreamError::Broken(_))),
    }
}

fn offers_in(response: &ServerResponse<'_>) -> Offers {
    Offers::read(&response.result.parse("capabilities").unwrap_or_default())
}

fn modern_session(blank: &Session, offers: Offers) -> Arc<Session> {
    let mut session = blank.clone();
    session.generation = ProtocolGeneration::Modern;
    session.version = Some(HeaderValue::from_static(MODERN));
    session.offers = offers;
    Arc::new(session)
}

fn legacy_session(blank: &Session, response: &ServerResponse<'_>) -> Result<Arc<Session>, String> {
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
    let mut session = blank.clone();
    session.version = Some(version);
    session.offers = offers_in(response);
    if id.is_some() {
        session.cookies = cookies(response.headers);
    }
    session.id = id;
    Ok(Arc::new(session))
}

fn cookies(headers: &HeaderMap) -> String {
    let pairs = headers
        .get_all(SET_COOKIE)
        .iter()
        .filter_map(|cookie| cookie.to_str().ok()?.split(';').next());
    let cookies = Vec::from_iter(pairs).join("; ");
    if cookies.len() > MAX_COOKIES_LEN {
        return String::new();
    }
    cookies
}
