//! What a visitor is told of a call that has failed. It holds nothing of the upstream's body, the balance or the config.

use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

use crate::gateway::call::CallError;
use crate::http::ApiError;
use crate::mcp::{Delivery, Failure, FailureCode};

const TRY_LATER: &str = "the tool is not available now; try again later";

pub struct PublicFailure {
    pub shown: ApiError,
    /// The site's owner sees the failure under this.
    pub kind: &'static str,
}

pub fn no_such_tool() -> ApiError {
    ApiError::not_found("this site offers no such tool")
}

impl PublicFailure {
    fn new(status: StatusCode, code: FailureCode, message: impl Into<String>) -> Self {
        let kind = code.as_str();
        Self {
            shown: ApiError::new(status, kind, message.into()),
            kind,
        }
    }

    pub fn invalid_arguments(message: impl Into<String>) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            FailureCode::InvalidArguments,
            message,
        )
    }

    pub fn rate_limited(wait: Duration) -> Self {
        Self {
            shown: ApiError::rate_limited(wait),
            kind: FailureCode::RateLimited.as_str(),
        }
    }

    pub fn budget_spent() -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            FailureCode::BudgetExceeded,
            TRY_LATER,
        )
    }

    pub fn of(error: CallError, is_write: bool) -> Self {
        let is_withdrawn = matches!(error, CallError::Unauthenticated(_));
        let failure = Failure::from(error);
        let code = failure.code;
        let was_sent = failure.delivery != Delivery::NotSent
            || matches!(
                code,
                FailureCode::UpstreamError | FailureCode::OutcomeUnknown
            );
        let shown = match code {
            _ if is_withdrawn => no_such_tool(),
            FailureCode::DeniedByRule => {
                return Self::new(
                    StatusCode::FORBIDDEN,
                    code,
                    "the site does not allow this call",
                );
            }
            FailureCode::BudgetExceeded => return Self::budget_spent(),
            FailureCode::StillRunning => {
                return Self::new(
                    StatusCode::CONFLICT,
                    code,
                    "the same call is still running; repeat it to get its result",
                );
            }
            FailureCode::RateLimited if !was_sent => ApiError::rate_limited(Duration::from_secs(1)),
            _ if !was_sent => ApiError::unavailable(TRY_LATER),
            _ if is_write => of_sent_write(&failure),
            _ if failure.upstream_status() == Some(StatusCode::NOT_FOUND) => {
                ApiError::not_found("the tool has found no such thing")
            }
            _ => bad_gateway(FailureCode::UpstreamError, "the tool has failed"),
        };
        Self {
            shown,
            kind: code.as_str(),
        }
    }
}

/// A repeat gets the same as the first call.
fn of_sent_write(failure: &Failure) -> ApiError {
    let upstream_error = FailureCode::UpstreamError.as_str();
    let is_upstreams_own = failure.code == FailureCode::UpstreamError
        && replayed_code(failure).is_none_or(|code| code == upstream_error);
    if is_upstreams_own {
        bad_gateway(
            FailureCode::UpstreamError,
            "the tool has failed; check what it has done before you repeat the call",
        )
    } else {
        bad_gateway(
            FailureCode::OutcomeUnknown,
            "the call was cut off, and may have acted; check before you repeat it",
        )
    }
}

/// If `failure` carries the stored result of an earlier call that toolgate itself has failed.
fn replayed_code(failure: &Failure) -> Option<Value> {
    let result: Value = serde_json::from_slice(failure.relayed_result()?).ok()?;
    let earlier: Value = serde_json::from_str(result["content"][0]["text"].as_str()?).ok()?;
    earlier["error"].get("code").cloned()
}

fn bad_gateway(code: FailureCode, message: &'static str) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, code.as_str(), message)
}
