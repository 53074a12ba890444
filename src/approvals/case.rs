//! A case, and how it is shown.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use crate::config::Event;
use crate::json::{DuplicateKeys, read_document};

#[derive(Debug, Clone, Copy, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum CaseKind {
    Approval,
    Escalation,
    ConfigRequest,
    Proposal,
}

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

    /// For one agent.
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

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema, sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Status {
    Pending,
    Approved,
    Denied,
    Used,
    Answered,
    Accepted,
    Rejected,
    Expired,
}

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

#[derive(sqlx::FromRow)]
pub struct Case {
    pub id: Uuid,
    pub agent_id: Uuid,
    pub topic: CaseKind,
    pub status: Status,
    pub reply: Option<String>,
    pub(super) agent: String,
    pub(super) summary: String,
    /// `None` where a list has left it out for its size.
    detail: Option<String>,
    created_at: DateTime<Utc>,
    pub(super) expires_at: DateTime<Utc>,
    decided_at: Option<DateTime<Utc>>,
    pub(super) decided_by: Option<String>,
}

impl Case {
    /// Read by our own parser: serde_json gives some keys a meaning, and a person must see exactly what would run.
    pub fn detail(&self) -> Option<Map<String, Value>> {
        match read_document(self.detail.as_deref()?, DuplicateKeys::LastWins) {
            Ok(Value::Object(members)) => Some(members),
            _ => None,
        }
    }

    pub fn to_json(&self) -> Value {
        let mut view = json!({
            "id": self.id,
            "status": self.status,
            "agent": self.agent,
            "deployed_agent_id": self.agent_id,
            "summary": self.summary,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            "decided_at": self.decided_at,
            "decided_by": self.decided_by,
            self.topic.reply_name(): self.reply,
        });
        match self.detail() {
            Some(detail) => detail
                .into_iter()
                .for_each(|(key, value)| view[key] = value),
            None => view["abridged"] = true.into(),
        }
        view
    }
}
