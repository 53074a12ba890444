//! A case, and how it is shown.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::config::Event;
use crate::json::{DuplicateKeys, read_document};
use crate::store::rows::{from_row, stored_as_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaseKind {
    Approval,
    Escalation,
    ConfigRequest,
    Proposal,
}

stored_as_text!(CaseKind);

impl CaseKind {
    pub const ALL: [Self; 4] = [
        Self::Approval,
        Self::Escalation,
        Self::ConfigRequest,
        Self::Proposal,
    ];

    /// Its collection in the admin API.
    pub fn section(self) -> &'static str {
        match self {
            Self::Approval => "approvals",
            Self::Escalation => "escalations",
            Self::ConfigRequest => "config-requests",
            Self::Proposal => "proposals",
        }
    }

    pub(super) fn event(self) -> Event {
        match self {
            Self::Approval => Event::ApprovalPending,
            Self::Escalation => Event::EscalationPending,
            Self::ConfigRequest => Event::ConfigRequestPending,
            Self::Proposal => Event::ProposalPending,
        }
    }

    /// For one agent, or one user of it.
    pub(super) fn max_pending(self) -> i64 {
        if self == Self::Approval { 1_000 } else { 100 }
    }

    /// What the words of the person who decides are called.
    pub fn reply_name(self) -> &'static str {
        if self == Self::Escalation {
            "answer"
        } else {
            "reason"
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pending,
    Approved,
    Denied,
    Used,
    Answered,
    Accepted,
    Rejected,
    Expired,
    Withdrawn,
}

stored_as_text!(Status);

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Approved => "approved",
            Self::Denied => "denied",
            Self::Used => "used",
            Self::Answered => "answered",
            Self::Accepted => "accepted",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Withdrawn => "withdrawn",
        }
    }

    pub(super) fn audit_action(self) -> &'static str {
        match self {
            Self::Approved => "decision.approve",
            Self::Denied => "decision.deny",
            Self::Answered => "decision.answer",
            Self::Accepted => "decision.accept",
            _ => "decision.reject",
        }
    }
}

/// How the call of an approval has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ApprovalOutcome")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// It was cut off after it was sent.
    Unknown,
    /// Nothing was sent. The approval stands, for its caller's repeat.
    NotRun,
    /// It is a skill, which now waits for another approval.
    Suspended,
}

stored_as_text!(Outcome);

pub struct Case {
    pub id: Uuid,
    pub agent_id: Uuid,
    pub user_id: Option<Uuid>,
    user: Option<String>,
    pub kind: CaseKind,
    pub status: Status,
    pub reply: Option<String>,
    pub(super) agent: String,
    pub(super) summary: String,
    /// `None` where a list has left it out for its size.
    detail: Option<String>,
    created_at: DateTime<Utc>,
    pub(super) expires_at: DateTime<Utc>,
    decided_at: Option<DateTime<Utc>>,
    decided_by: Option<String>,
    decided_by_name: Option<String>,
    pub(super) fingerprint: Vec<u8>,
    outcome: Option<Outcome>,
    error_code: Option<String>,
    ended_at: Option<DateTime<Utc>>,
}

from_row!(
    Case: id, agent_id, user_id, user, status, reply, agent, summary, detail, created_at, expires_at, decided_at,
    decided_by, decided_by_name, fingerprint, outcome, error_code, ended_at;
    |row| kind: row.try_get("topic")?
);

impl Case {
    /// Read by our own parser: serde_json gives some keys a meaning, and a person must see exactly what would run.
    pub fn detail(&self) -> Option<Map<String, Value>> {
        match read_document(self.detail.as_deref()?, DuplicateKeys::LastWins) {
            Ok(Value::Object(members)) => Some(members),
            _ => None,
        }
    }

    /// Who decided it, as a person would know them.
    pub(super) fn decider(&self) -> Option<String> {
        match &self.decided_by_name {
            Some(name) if self.decided_by.as_ref()?.starts_with("key:") => {
                Some(format!("the key {name}…"))
            }
            Some(name) => Some(name.clone()),
            None => self.decided_by.clone(),
        }
    }

    pub fn view(&self) -> CaseView {
        let detail = self.detail();
        let is_escalation = self.kind == CaseKind::Escalation;
        CaseView {
            id: self.id,
            status: self.status,
            agent: self.agent.clone(),
            deployed_agent_id: self.agent_id,
            user: self.user.clone(),
            user_id: self.user_id,
            summary: self.summary.clone(),
            created_at: self.created_at,
            expires_at: self.expires_at,
            decided_at: self.decided_at,
            decided_by: self.decided_by.clone(),
            decided_by_name: self.decided_by_name.clone(),
            outcome: self.outcome,
            error_code: self.error_code.clone(),
            ended_at: self.ended_at,
            answer: is_escalation.then(|| self.reply.clone()),
            reason: (!is_escalation).then(|| self.reply.clone()),
            abridged: detail.is_none(),
            detail: detail.unwrap_or_default(),
        }
    }
}

/// An approval, escalation, config request or proposal. Its other keys say what is asked, such as `tool_name` and
/// `arguments`, or `question`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Case")]
pub struct CaseView {
    id: Uuid,
    status: Status,
    agent: String,
    deployed_agent_id: Uuid,
    /// The name of the user who made the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<Uuid>,
    summary: String,
    created_at: DateTime<Utc>,
    expires_at: DateTime<Utc>,
    decided_at: Option<DateTime<Utc>>,
    decided_by: Option<String>,
    /// If a key decided it, that key's first characters. If a user did, their name.
    #[serde(skip_serializing_if = "Option::is_none")]
    decided_by_name: Option<String>,
    /// How an approved call has ended. Only its caller can read its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended_at: Option<DateTime<Utc>>,
    /// What the person replied to an escalation.
    #[serde(skip_serializing_if = "Option::is_none")]
    answer: Option<Option<String>>,
    /// What the person gave with any other decision.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Option<String>>,
    /// What is asked is too large for a list. Read the case by its id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    abridged: bool,
    #[serde(flatten)]
    detail: Map<String, Value>,
}
