//! The ways in which a request to a remote MCP server fails, and the tool failure that each becomes.

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, StatusCode};

use crate::http::retry_after_seconds;
use crate::json::truncate;
use crate::mcp::{
    self, Failure, FailureCode, MODERN, OFFERED_VERSIONS, RemoteError, ServerMessage,
};
use crate::providers::upstream_auth::RequestCredentials;
use crate::upstream::UpstreamError;

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;

// MCP's JSON-RPC error codes.
pub(super) const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
pub(super) const HEADER_MISMATCH: i32 = -32020;
pub(super) const UNSUPPORTED_PROTOCOL_VERSION: i32 = -32022;

pub(super) enum RequestError {
    Transport(UpstreamError),
    /// The server responded with an error.
    Rejected(Box<ErrorResponse>),
    /// The request failed inside toolgate, before it was sent.
    Unsent(Failure),
}

impl RequestError {
    /// The server responded, but the response cannot be used.
    pub fn unusable(reason: impl Into<String>) -> Self {
        Self::Transport(UpstreamError::Unusable(reason.into()))
    }

    /// Whether the server or the way to it may work again in a moment.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Transport(error) => matches!(
                error,
                UpstreamError::NotSent(_) | UpstreamError::NoSocket(_) | UpstreamError::Broken(_)
            ),
            Self::Rejected(response) => matches!(response.status.as_u16(), 429 | 502..=504),
            Self::Unsent(failure) => failure.code == FailureCode::UpstreamUnavailable,
        }
    }
}

/// An HTTP error or a JSON-RPC error, with any echo of a credential redacted.
pub(super) struct ErrorResponse {
    pub status: StatusCode,
    pub error: Option<RemoteError>,
    pub body: String,
    retry_after: Option<u64>,
    /// The `WWW-Authenticate` header.
    pub challenge: String,
}

impl ErrorResponse {
    pub fn new(
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        request_id: u64,
        credentials: &RequestCredentials<'_>,
    ) -> Self {
        let body = credentials.redact(body);
        let error = match mcp::parse_server_message(&body, request_id) {
            Some(ServerMessage::Error(error)) => Some(error),
            _ => None,
        };
        let challenges: Vec<_> = headers
            .get_all(WWW_AUTHENTICATE)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .collect();
        Self {
            status,
            error,
            body: truncate(&String::from_utf8_lossy(&body), MAX_ERROR_BODY_LEN).into(),
            retry_after: retry_after_seconds(headers),
            challenge: challenges.join(", "),
        }
    }

    /// The JSON-RPC error code.
    pub fn code(&self) -> Option<i32> {
        self.error.as_ref().map(|error| error.code)
    }

    /// Whether the status is one with which a server's transport rejects an unknown session or protocol version.
    pub fn is_refused_by_transport(&self) -> bool {
        matches!(self.status.as_u16(), 400 | 404 | 410)
    }

    /// Whether it is how an HTTP+SSE server meets a POST to its stream's URL.
    pub fn may_mean_sse(&self) -> bool {
        matches!(self.status.as_u16(), 400 | 404 | 405)
            && !self.error.as_ref().is_some_and(RemoteError::is_modern)
    }

    pub fn is_unknown_method(&self) -> bool {
        self.status.is_success() && self.code() == Some(METHOD_NOT_FOUND)
    }

    /// Not so for a server that is busy or behind a failing proxy, or for the usual errors of a call.
    pub fn may_mean_lost_session(&self) -> bool {
        let is_about_request = self.status.is_success()
            && matches!(self.code(), Some(METHOD_NOT_FOUND | INVALID_PARAMS));
        !matches!(self.status.as_u16(), 429 | 502..=504) && !is_about_request
    }

    /// Some statuses say nothing about the method or the version.
    pub fn may_be_about_protocol(&self) -> bool {
        !matches!(self.status.as_u16(), 401 | 429 | 502..=504)
    }

    /// The versions that a refusal names: in `data.supported`, as the protocol has it, or else anywhere.
    pub fn supported_versions(&self) -> Vec<&'static str> {
        let data = self.error.as_ref().and_then(|error| error.data.as_ref());
        let listed = data.and_then(|data| data.get("supported"));
        let text = listed.map_or_else(|| self.body.clone(), ToString::to_string);
        // The newest legacy version is the one that was refused, which a message often repeats.
        let known = OFFERED_VERSIONS[1..].iter().copied().chain([MODERN]);
        known.filter(|version| text.contains(version)).collect()
    }

    pub fn has_same_status_and_code(&self, other: &Self) -> bool {
        self.status == other.status && self.code() == other.code()
    }

    fn into_failure(self) -> Failure {
        let message = match &self.error {
            Some(error) => format!(
                "the MCP server answered with error {}: {}",
                error.code,
                truncate(&error.message, 1_000)
            ),
            None => format!("the MCP server answered {}", self.status),
        };
        let failure = Failure::new(FailureCode::UpstreamError, message)
            .with("status", self.status.as_u16())
            .with("body", self.body);
        match self.retry_after {
            Some(seconds) => failure.with("retry_after", seconds),
            None => failure,
        }
    }
}

impl From<UpstreamError> for RequestError {
    fn from(error: UpstreamError) -> Self {
        Self::Transport(error)
    }
}

impl From<ErrorResponse> for RequestError {
    fn from(response: ErrorResponse) -> Self {
        Self::Rejected(Box::new(response))
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Transport(error) => error.into(),
            RequestError::Rejected(response) => response.into_failure(),
            RequestError::Unsent(failure) => failure,
        }
    }
}
