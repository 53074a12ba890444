//! Calls whose outcome is kept for their caller, so that a repeat does not act again.
//!
//! A call with an idempotency key is stored before it is sent. Any other is stored only once its response cannot be
//! delivered, and every replica then learns of it in the background. So an ordinary call never waits for PostgreSQL.

mod cancellations;
mod index;
mod quota;
mod rows;
mod service;

pub use cancellations::RequestRef;
pub use rows::{Found, Identity, SealedResult, StoredResult, forget_old};
pub use service::{Claim, Ending, Running, StoredCalls};

pub const CHANNEL: &str = "toolgate_stored_calls";
