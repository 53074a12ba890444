//! Calls whose outcome is kept for their caller, so that a repeat does not act again.
//!
//! A call with an idempotency key is stored before it is sent. Any other is stored only once its response cannot be
//! delivered, and every replica then learns of it in the background. So an ordinary call never waits for PostgreSQL.
//!
//! A call that waits for approval is stored with its request, and any replica runs it once that is decided. An MCP task is a
//! stored call whose id its client has been given.

mod cancellations;
mod held;
mod index;
pub mod large_results;
mod quota;
mod rows;
mod service;
mod tasks;

pub use cancellations::RequestRef;
pub use held::Due;
pub use rows::{Found, Hold, Identity, SealedResult, StoredResult, forget_old};
pub use service::{Claim, RunOutcome, Running, StoredCalls};
pub use tasks::StoredTask;

pub const CHANNEL: &str = "toolgate_stored_calls";
