//! What waits for a person: held calls, questions, requests for tools, and the Builder's proposals.
//!
//! Each is a case in one table, so all are filed, announced, listed, decided and audited alike.

mod case;
pub mod docket;
mod gate;

pub use case::{Case, Status, Topic};
pub use gate::{Gate, RequestRef, Terms};

/// Notices on it say that some approval has been decided.
pub const CHANNEL: &str = "toolgate_decisions";
