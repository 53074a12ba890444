//! A tool call's failure, which the model can act on.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::RpcError;
use super::output::{RESULT_START, write_text_block};

/// How far a failed call's request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// Nothing was done, so the call keeps its approval and can be repeated.
    NotSent,
    /// The tool may have acted.
    Sent,
    /// The upstream reported a success, but there was no buffer capacity for its result.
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
    DeniedByRule,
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
    StillRunning,
    OutcomeUnknown,
    Cancelled,
    Unavailable,
    InternalError,
}

impl FailureCode {
    pub const ALL: [Self; 23] = [
        Self::UnknownTool,
        Self::InvalidArguments,
        Self::InsufficientCredits,
        Self::BudgetExceeded,
        Self::ApprovalRequired,
        Self::ApprovalDenied,
        Self::DeniedByRule,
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
        Self::StillRunning,
        Self::OutcomeUnknown,
        Self::Cancelled,
        Self::Unavailable,
        Self::InternalError,
    ];

    /// Whether a built-in tool that fails with this code has changed nothing.
    pub fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::InvalidArguments
                | Self::InsufficientCredits
                | Self::BudgetExceeded
                | Self::ApprovalRequired
                | Self::ApprovalDenied
                | Self::DeniedByRule
                | Self::NotFound
                | Self::QuotaExceeded
                | Self::NotConnected
                | Self::RateLimited
                | Self::EgressDenied
        )
    }

    /// Whether it says that the call's source has failed, and not its caller or toolgate.
    pub fn blames_source(self) -> bool {
        matches!(
            self,
            Self::NotConnected
                | Self::EgressDenied
                | Self::UpstreamError
                | Self::UpstreamUnavailable
                | Self::Timeout
        )
    }

    /// Whether a call that it has kept from being sent may work in a moment.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::RateLimited | Self::Unavailable)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::UnknownTool => "the agent has no such tool",
            Self::InvalidArguments => "the arguments were refused",
            Self::InsufficientCredits => "the workspace has too few credits",
            Self::BudgetExceeded => "the agent's budget is used up",
            Self::ApprovalRequired => "the call waits for approval",
            Self::ApprovalDenied => "a person denied the call",
            Self::DeniedByRule => "the agent's rules deny the call",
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
            Self::StillRunning => "an earlier call that it repeats is still running",
            Self::OutcomeUnknown => "an earlier call that it repeats may have acted",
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
            Self::DeniedByRule => "DENIED_BY_RULE",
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
            Self::StillRunning => "STILL_RUNNING",
            Self::OutcomeUnknown => "OUTCOME_UNKNOWN",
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
    relayed: Option<Box<Relayed>>,
    /// The config changed while the call waited, so the call can be restarted under the current config.
    pub is_stale: bool,
    pub delivery: Delivery,
    /// The error message for the usage row. Without it, the row gets the upstream's status or the code's description.
    logged_as: Option<Box<str>>,
    /// The call can go on from here once a person has decided. This alone is not shown.
    pub suspension: Option<Box<Suspension>>,
}

/// Where a call has stopped for an approval.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Suspension {
    pub approval: Uuid,
    /// The tools that wait for a call of their own, from the innermost on. Empty if the approval is for the call itself.
    pub frames: Vec<Frame>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Frame {
    pub tool: String,
    /// What its handler needs to get back to that call without repeating anything.
    pub state: String,
}

/// A remote server's own result or error, or an elicitation, which the caller gets in place of toolgate's usual failure result.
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
            relayed: None,
            is_stale: false,
            delivery: Delivery::NotSent,
            logged_as: None,
            suspension: None,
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

    /// The result in which a remote server reported this failure.
    pub fn relayed_result(&self) -> Option<&[u8]> {
        match self.relayed.as_deref()? {
            Relayed::Result(result) => Some(result),
            Relayed::Error(_) => None,
        }
    }

    /// The JSON-RPC error in which a remote server reported this failure.
    pub fn relayed_error(&self) -> Option<&RpcError> {
        match self.relayed.as_deref()? {
            Relayed::Result(_) => None,
            Relayed::Error(error) => Some(error),
        }
    }

    /// The length of a remote server's own result or error, or else of its lists of details.
    pub fn size(&self) -> usize {
        let lists = self.details.iter().filter(|(_, detail)| detail.is_array());
        match self.relayed.as_deref() {
            None => lists.map(|(_, list)| list.to_string().len()).sum(),
            Some(Relayed::Result(result)) => result.len(),
            Some(Relayed::Error(error)) => error.to_json().to_string().len(),
        }
    }

    pub fn take_relayed(&mut self) -> Option<Relayed> {
        self.relayed.take().map(|relayed| *relayed)
    }

    pub fn details_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut Value)> {
        self.details.iter_mut().map(|(key, value)| (*key, value))
    }

    /// For a handler that passes on the failure of a call of its own. If that is suspended, so is the handler, with `state`.
    pub fn suspending(mut self, tool: &str, state: impl FnOnce() -> String) -> Self {
        if let Some(suspension) = &mut self.suspension {
            suspension.frames.push(Frame {
                tool: tool.into(),
                state: state(),
            });
        }
        self
    }

    /// Uses the message in the usage row too. It must contain no argument, credential or body.
    pub fn loggable(self) -> Self {
        let message = self.message.clone();
        self.logged_as(message)
    }

    /// Sets the message for the usage row. `summary` must contain no argument, credential or body.
    pub fn logged_as(self, summary: impl Into<Box<str>>) -> Self {
        Self {
            logged_as: Some(summary.into()),
            ..self
        }
    }

    /// The HTTP status of the source's response to the call's own request, and not to a side request.
    pub fn upstream_status(&self) -> Option<StatusCode> {
        if self.logged_as.is_some() {
            return None;
        }
        let status = u16::try_from(self.detail("status")?.as_u64()?).ok()?;
        StatusCode::from_u16(status).ok()
    }

    pub fn detail(&self, name: &str) -> Option<&Value> {
        let (_, value) = self.details.iter().find(|(key, _)| *key == name)?;
        Some(value)
    }

    /// What went wrong, for the usage row. It contains no argument, credential or body.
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

    pub fn relaying(self, relayed: Relayed) -> Self {
        Self {
            relayed: Some(Box::new(relayed)),
            ..self
        }
    }

    /// It replaces any detail of that name.
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.details.retain(|(other, _)| *other != key);
        self.details.push((key, value.into()));
        self
    }

    /// As a tool's result, even if a client would get it as a JSON-RPC error.
    pub fn to_result(&self) -> Vec<u8> {
        if let Some(result) = self.relayed_result() {
            return result.to_vec();
        }
        let mut out = Vec::new();
        write_own_failure(&mut out, self);
        out
    }

    /// For a request whose result has no `isError`. `Ok` is a result that asks for input.
    pub fn into_response(mut self) -> Result<Vec<u8>, RpcError> {
        match self.take_relayed() {
            Some(Relayed::Result(result)) => Ok(result),
            Some(Relayed::Error(error)) => Err(error),
            None => Err(RpcError::new(StatusCode::OK, -32603, self.message.clone())
                .with_data(self.to_json())),
        }
    }
}

fn write_own_failure(out: &mut Vec<u8>, failure: &Failure) {
    out.extend_from_slice(RESULT_START);
    write_text_block(out, &json!({"error": failure.to_json()}).to_string());
    out.extend_from_slice(br#"],"isError":true}"#);
}

/// `Err` for a failure that must be sent as a JSON-RPC error instead of a result.
pub fn write_failure(out: &mut Vec<u8>, mut failure: Failure) -> Result<(), RpcError> {
    match failure.take_relayed() {
        Some(Relayed::Error(error)) => return Err(error),
        Some(Relayed::Result(result)) => out.extend_from_slice(&result),
        None => write_own_failure(out, &failure),
    }
    Ok(())
}
