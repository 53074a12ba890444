//! What waits for a person: held calls, questions, requests for tools, and the Builder's proposals.
//!
//! Each is a case in one table, so all are filed, announced, listed, decided and audited alike.

mod case;
pub mod case_store;
mod gate;
mod outcome;

pub use case::{Case, CaseKind, CaseView, Outcome, Status};
pub use gate::{ApprovalRequest, ApprovalSettings, Gate, approval_required};

/// Notices on it say that some approval has been decided.
pub const CHANNEL: &str = "toolgate_decisions";

#[derive(Clone, Copy)]
pub struct Approval {
    pub id: uuid::Uuid,
    pub workspace: crate::config::WorkspaceId,
}
