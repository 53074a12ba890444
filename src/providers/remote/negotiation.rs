//! Finds a protocol version that a server speaks, and opens a session in it.

use std::sync::Arc;
use std::time::Duration;

use http::header::SET_COOKIE;
use http::{HeaderMap, HeaderValue};
use serde_json::json;

use super::McpClient;
use super::error::{HEADER_MISMATCH, MISSING_CLIENT_CAPABILITY, RequestError};
use super::exchange::ServerResponse;
use super::session::Session;
use crate::mcp::{self, MODERN, OFFERED_VERSIONS, ProtocolGeneration, RpcRequest, SESSION_HEADER};
use crate::upstream::{Client, UpstreamError};

/// Some legacy servers never respond to a method that they do not know.
const DISCOVERY_WAIT: Duration = Duration::from_secs(4);
const MAX_COOKIES_LEN: usize = 4 << 10;
const MAX_VERSION_LEN: usize = 32;

impl McpClient {
    /// Tries the modern protocol, then the legacy one.
    pub(super) async fn negotiate(
        self: &Arc<Self>,
        client: &Client,
    ) -> Result<Arc<Session>, RequestError> {
        match tokio::time::timeout(DISCOVERY_WAIT, self.discover(client)).await {
            Ok(Ok(Some(session))) => Ok(session),
            Ok(Err(error)) if !may_mean_unknown_protocol(&error) => Err(error),
            Ok(_) => self.initialize(client).await,
            // The server may also be a modern one that was slow to start.
            Err(_) => match self.initialize(client).await {
                Err(error @ RequestError::Rejected(_)) => self.discover(client).await?.ok_or(error),
                outcome => outcome,
            },
        }
    }

    /// The modern handshake. Returns `None` if the server does not list the modern protocol version.
    async fn discover(
        self: &Arc<Self>,
        client: &Client,
    ) -> Result<Option<Arc<Session>>, RequestError> {
        let session = modern_session();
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

    /// The legacy handshake. A server should respond with a version of its own to one that it does not know, but many
    /// refuse it. Then the versions that the refusal names are tried, or else each older one.
    async fn initialize(self: &Arc<Self>, client: &Client) -> Result<Arc<Session>, RequestError> {
        let [newest, older @ ..] = OFFERED_VERSIONS;
        let refusal = match self.initialize_as(client, newest).await {
            Err(error) if may_mean_unknown_version(&error) => error,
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
            match self.initialize_as(client, version).await {
                Err(error) if may_mean_unknown_version(&error) => {}
                outcome => return outcome,
            }
        }
        if supported.contains(&MODERN) {
            return Ok(modern_session());
        }
        Err(refusal)
    }

    async fn initialize_as(
        self: &Arc<Self>,
        client: &Client,
        version: &str,
    ) -> Result<Arc<Session>, RequestError> {
        let uninitialized = Arc::new(Session {
            generation: ProtocolGeneration::Legacy,
            version: None,
            id: None,
            cookies: String::new(),
        });
        let params = mcp::initialize_params(version);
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

fn modern_session() -> Arc<Session> {
    Arc::new(Session {
        generation: ProtocolGeneration::Modern,
        version: Some(HeaderValue::from_static(MODERN)),
        id: None,
        cookies: String::new(),
    })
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
        cookies: if id.is_some() {
            cookies(response.headers)
        } else {
            String::new()
        },
        id,
    }))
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
