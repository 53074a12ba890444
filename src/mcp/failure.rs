//! A tool call's failure, which the model can act on.

use http::StatusCode;
use serde_json::{Value, json};

use super::RpcError;
use super::output::{RESULT_START, write_text_block};

/// How far a failed call's request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// Nothing was done, so the call keeps its approval and can be repeated.
    NotSent,
    /// The tool may have acted.
    Sent,
    /// The upstream reported a success, and there was no room for its result.
    Succeeded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureCode {
    UnknownTool,
    InvalidArguments,
    InsufficientCredits,
    BudgetExceeded,
    ApprovalRequired,
    ApprovalDenied,
    NotFound,
    QuotaExceeded,
    SqlError,
    SkillError,
    NotConnected,
    RateLimited,
    EgressDenied,
    UpstreamError,
    UpstreamUnavailable,
    Timeout,
    InputRequired,
    Cancelled,
    Unavailable,
    InternalError,
}

impl FailureCode {
    pub const ALL: [Self; 20] = [
        Self::UnknownTool,
        Self::InvalidArguments,
        Self::InsufficientCredits,
        Self::BudgetExceeded,
        Self::ApprovalRequired,
        Self::ApprovalDenied,
        Self::NotFound,
        Self::QuotaExceeded,
        Self::SqlError,
        Self::SkillError,
        Self::NotConnected,
        Self::RateLimited,
        Self::EgressDenied,
        Self::UpstreamError,
        Self::UpstreamUnavailable,
        Self::Timeout,
        Self::InputRequired,
        Self::Cancelled,
        Self::Unavailable,
        Self::InternalError,
    ];

    /// Whether a built-in tool that fails with it has changed nothing.
    pub fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::InvalidArguments
                | Self::InsufficientCredits
                | Self::BudgetExceeded
                | Self::ApprovalRequired
                | Self::ApprovalDenied
                | Self::NotFound
                | Self::QuotaExceeded
                | Self::NotConnected
                | Self::RateLimited
                | Self::EgressDenied
        )
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::UnknownTool => "the agent has no such tool",
            Self::InvalidArguments => "the arguments were refused",
            Self::InsufficientCredits => "the workspace has too few credits",
            Self::BudgetExceeded => "the agent's budget is used up",
            Self::ApprovalRequired => "the call waits for approval",
            Self::ApprovalDenied => "a person denied the call",
            Self::NotFound => "what the call names does not exist",
            Self::QuotaExceeded => "the workspace's quota is used up",
            Self::SqlError => "the workspace's database refused the statement",
            Self::SkillError => "the skill failed",
            Self::NotConnected => "the source has no usable credential",
            Self::RateLimited => "a rate or concurrency limit was reached",
            Self::EgressDenied => "the address policy refused the upstream",
            Self::UpstreamError => "the upstream's response was an error, or could not be used",
            Self::UpstreamUnavailable => "the upstream or its token endpoint could not be reached",
            Self::Timeout => "the call ran out of time",
            Self::InputRequired => "the server asks for input",
            Self::Cancelled => "the call was cancelled",
            Self::Unavailable => "something that the call needs was unavailable",
            Self::InternalError => "toolgate failed, and its log has the cause",
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::UnknownTool => "UNKNOWN_TOOL",
            Self::InvalidArguments => "INVALID_ARGUMENTS",
            Self::InsufficientCredits => "INSUFFICIENT_CREDITS",
            Self::BudgetExceeded => "BUDGET_EXCEEDED",
            Self::ApprovalRequired => "APPROVAL_REQUIRED",
            Self::ApprovalDenied => "APPROVAL_DENIED",
            Self::NotFound => "NOT_FOUND",
            Self::QuotaExceeded => "QUOTA_EXCEEDED",
            Self::SqlError => "SQL_ERROR",
            Self::SkillError => "SKILL_ERROR",
            Self::NotConnected => "NOT_CONNECTED",
            Self::RateLimited => "RATE_LIMITED",
            Self::EgressDenied => "EGRESS_DENIED",
            Self::UpstreamError => "UPSTREAM_ERROR",
            Self::UpstreamUnavailable => "UPSTREAM_UNAVAILABLE",
            Self::Timeout => "TIMEOUT",
            Self::InputRequired => "INPUT_REQUIRED",
            Self::Cancelled => "CANCELLED",
            Self::Unavailable => "UNAVAILABLE",
            Self::InternalError => "INTERNAL_ERROR",
        }
    }
}

/// Everything in here is shown to the model.
#[derive(Debug, Clone)]
pub struct Failure {
    pub code: FailureCode,
    pub message: String,
    details: Vec<(&'static str, Value)>,
    answer: Option<Box<Relayed>>,
    /// The call can start again, under the config that is served now.
    pub is_stale: bool,
    pub delivery: Delivery,
    /// What its usage row says, in place of its status or its code's description.
    logged_as: Option<Box<str>>,
}

/// What the caller gets in place of a failure's usual result.
#[derive(Debug, Clone)]
pub enum Relayed {
    Result(Vec<u8>),
    Error(RpcError),
}

impl Failure {
    pub fn new(code: FailureCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            details: Vec::new(),
            answer: None,
            is_stale: false,
            delivery: Delivery::NotSent,
            logged_as: None,
        }
    }

    pub fn invalid_arguments(message: impl Into<String>) -> Self {
        Self::new(FailureCode::InvalidArguments, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(FailureCode::NotFound, message)
    }

    /// The config changed while the call waited, and nothing was sent.
    pub fn stale() -> Self {
        let message = "the config kept changing while this call waited; nothing was run. Try again";
        Self {
            is_stale: true,
            ..Self::new(FailureCode::Unavailable, message)
        }
    }

    /// The result with which a remote server reported it.
    pub fn relayed_result(&self) -> Option<&[u8]> {
        match self.answer.as_deref()? {
            Relayed::Result(result) => Some(result),
            Relayed::Error(_) => None,
        }
    }

    /// Vouches that its message holds no argument, credential or body.
    pub fn loggable(self) -> Self {
        let message = self.message.clone();
        self.logged_as(message)
    }

    /// `summary` must hold no argument, credential or body.
    pub fn logged_as(self, summary: impl Into<Box<str>>) -> Self {
        Self {
            logged_as: Some(summary.into()),
            ..self
        }
    }

    /// The status with which the source itself answered the call's own request.
    pub fn upstream_status(&self) -> Option<StatusCode> {
        if self.logged_as.is_some() {
            return None;
        }
        let (_, status) = self.details.iter().find(|(key, _)| *key == "status")?;
        StatusCode::from_u16(status.as_u64()?.try_into().ok()?).ok()
    }

    /// What went wrong, in words that hold no argument, credential or body.
    pub fn summary(&self) -> String {
        if let Some(summary) = &self.logged_as {
            return summary.to_string();
        }
        match self.upstream_status() {
            Some(status) if status.is_success() => {
                "the server answered with a JSON-RPC error".to_owned()
            }
            Some(status) => format!("the upstream answered {status}"),
            None => self.code.description().to_owned(),
        }
    }

    pub fn to_json(&self) -> Value {
        let fields = [
            ("code", self.code.as_str().into()),
            ("message", self.message.as_str().into()),
        ];
        fields
            .into_iter()
            .chain(self.details.iter().cloned())
            .collect()
    }

    pub fn answered_by(self, answer: Relayed) -> Self {
        Self {
            answer: Some(Box::new(answer)),
            ..self
        }
    }

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.details.push((key, value.into()));
        self
    }
}

/// `Err` for a failure that is answered with a protocol error, and not with a result.
pub fn write_failure(out: &mut Vec<u8>, mut failure: Failure) -> Result<(), RpcError> {
    match failure.answer.take().map(|answer| *answer) {
        Some(Relayed::Error(error)) => return Err(error),
        Some(Relayed::Result(result)) => {
            out.extend_from_slice(&result);
            return Ok(());
        }
        None => {}
    }
    out.extend_from_slice(RESULT_START);
    write_text_block(out, &json!({"error": failure.to_json()}).to_string());
    out.extend_from_slice(br#"],"isError":true}"#);
    Ok(())
}
