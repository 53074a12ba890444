//! What waits for a person: held calls, questions, requests for tools, and the Builder's proposals.
//!
//! Each is a case in one table, so all are filed, announced, listed, decided and audited alike.

mod case;
pub mod case_store;
mod gate;

pub use case::{Case, CaseKind, CaseView, Status};
pub use gate::{Approval, ApprovalSettings, Gate};

/// Notices on it say that some approval has been decided.
pub const CHANNEL: &str = "toolgate_decisions";
