//! The ways in which a request to a remote MCP server fails, and the tool failure that each becomes.

use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};

use crate::json::truncate;
use crate::mcp::{self, Failure, FailureCode, RemoteError, ServerMessage};
use crate::providers::upstream_auth::RequestCredentials;
use crate::upstream::UpstreamError;

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;

// MCP's JSON-RPC error codes.
pub(super) const HEADER_MISMATCH: i32 = -32020;
pub(super) const MISSING_CLIENT_CAPABILITY: i32 = -32021;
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
        let retry_after = headers
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok())
            .and_then(|seconds| seconds.parse().ok());
        let challenges: Vec<_> = headers
            .get_all(WWW_AUTHENTICATE)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .collect();
        Self {
            status,
            error,
            body: truncate(&String::from_utf8_lossy(&body), MAX_ERROR_BODY_LEN).into(),
            retry_after,
            challenge: challenges.join(", "),
        }
    }

    /// The JSON-RPC error code.
    pub fn code(&self) -> Option<i32> {
        self.error.as_ref().map(|error| error.code)
    }

    /// Whether the status is one with which servers reject an unknown session or protocol version.
    pub fn may_mean_expired_session(&self) -> bool {
        matches!(self.status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND)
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
