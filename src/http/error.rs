//! The one shape of an HTTP error: `{"error":{"code","message"}}`.

use std::borrow::Cow;
use std::time::Duration;

use http::header::{ALLOW, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::{Response, json_response};
use crate::config::Diagnostic;

type Message = Cow<'static, str>;

/// Everything in here may be shown to the caller.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    code: &'static str,
    message: Message,
    pub problems: Vec<Diagnostic>,
    header: Option<Box<(HeaderName, HeaderValue)>>,
}

/// The body of every response that is not a success.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct ErrorDetail {
    code: &'static str,
    message: Message,
    /// Each mistake in the request's body, with its place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    problems: Vec<Diagnostic>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<Message>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
            problems: Vec::new(),
            header: None,
        }
    }

    fn with_header(self, name: HeaderName, value: HeaderValue) -> Self {
        Self {
            header: Some(Box::new((name, value))),
            ..self
        }
    }

    fn listing(status: StatusCode, code: &'static str, problems: Vec<Diagnostic>) -> Self {
        let message = problems
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join("\n");
        Self {
            problems,
            ..Self::new(status, code, message)
        }
    }

    pub fn unauthorized(message: impl Into<Message>) -> Self {
        // The scheme must have at least one parameter (RFC 6750, section 3).
        let challenge = HeaderValue::from_static(r#"Bearer realm="toolgate""#);
        Self::new(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", message).with_challenge(challenge)
    }

    pub fn with_challenge(self, challenge: HeaderValue) -> Self {
        self.with_header(WWW_AUTHENTICATE, challenge)
    }

    pub fn forbidden(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "FORBIDDEN", message)
    }

    pub fn not_found(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub fn method_not_allowed(allowed: &str) -> Self {
        let error = Self::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "METHOD_NOT_ALLOWED",
            format!("use {allowed}"),
        );
        match HeaderValue::from_str(allowed) {
            Ok(allowed) => error.with_header(ALLOW, allowed),
            Err(_) => error,
        }
    }

    pub fn invalid(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "VALIDATION_ERROR", message)
    }

    pub fn problems(problems: Vec<Diagnostic>) -> Self {
        Self::listing(StatusCode::BAD_REQUEST, "VALIDATION_ERROR", problems)
    }

    pub fn conflict(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::CONFLICT, "CONFLICT", message)
    }

    pub fn conflicts(problems: Vec<Diagnostic>) -> Self {
        Self::listing(StatusCode::CONFLICT, "CONFLICT", problems)
    }

    pub fn too_large(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "PAYLOAD_TOO_LARGE", message)
    }

    pub fn rate_limited(wait: Duration) -> Self {
        let message = format!("too many requests; retry in {} s", retry_after(wait));
        Self::too_many(message, wait)
    }

    pub fn too_many(message: impl Into<Message>, wait: Duration) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "RATE_LIMITED", message)
            .with_header(RETRY_AFTER, retry_after(wait).into())
    }

    pub fn unavailable(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE", message)
            .with_header(RETRY_AFTER, 1_u16.into())
    }

    /// The cause goes to the log, never to the caller.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        tracing::error!(%cause, "a request failed");
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "INTERNAL_ERROR",
            "internal error; the server's log has the cause",
        )
    }

    /// The seconds to wait, if the same request can succeed later.
    pub fn retry_after(&self) -> Option<u64> {
        let (_, value) = self
            .header
            .as_deref()
            .filter(|(name, _)| name == RETRY_AFTER)?;
        value.to_str().ok()?.parse().ok()
    }

    pub fn into_response(self) -> Response {
        let error = ErrorDetail {
            code: self.code,
            message: self.message,
            problems: self.problems,
        };
        let mut response = json_response(self.status, &json!(ErrorBody { error }));
        response
            .headers_mut()
            .extend(self.header.map(|header| *header));
        response
    }
}

/// Whole seconds, rounded up, so that a caller who waits that long gets in.
pub fn retry_after(wait: Duration) -> u64 {
    (wait.as_secs() + u64::from(wait.subsec_nanos() > 0)).max(1)
}
