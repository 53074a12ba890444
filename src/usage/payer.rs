//! Whose spending is added up, and into which subtotals.

use chrono::{Days, NaiveDate};
use uuid::Uuid;

use crate::config::{AgentId, WorkspaceId};

/// No budget looks further back than a month.
const DAYS_KEPT: Days = Days::new(31);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Payer {
    Workspace(WorkspaceId),
    Agent(AgentId),
    /// One user of one agent, a token, or a rule's `up_to`. Its account is in memory only while it is in use.
    Caller(Uuid),
}

impl Payer {
    pub fn id(self) -> Uuid {
        match self {
            Self::Workspace(workspace) => workspace.0,
            Self::Agent(agent) => agent.0,
            Self::Caller(id) => id,
        }
    }

    /// As in the table `leases`.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Workspace(_) => "workspace",
            Self::Agent(_) => "agent",
            Self::Caller(_) => "caller",
        }
    }

    pub fn of_kind(kind: &str, id: Uuid) -> Self {
        match kind {
            "workspace" => Self::Workspace(WorkspaceId(id)),
            "agent" => Self::Agent(AgentId(id)),
            _ => Self::Caller(id),
        }
    }

    /// The subtotal that a charge on `day` is added to.
    pub fn bucket(self, day: NaiveDate) -> Bucket {
        match self {
            Self::Workspace(_) => Bucket::AllTime,
            Self::Agent(_) | Self::Caller(_) => Bucket::Day(day),
        }
    }
}

/// Names one subtotal of a payer's spending. PostgreSQL has a row for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Bucket {
    AllTime,
    Day(NaiveDate),
}

impl Bucket {
    pub fn day(self) -> Option<NaiveDate> {
        match self {
            Self::AllTime => None,
            Self::Day(day) => Some(day),
        }
    }

    pub fn is_expired(self, today: NaiveDate) -> bool {
        matches!(self, Self::Day(day) if day + DAYS_KEPT < today)
    }
}
