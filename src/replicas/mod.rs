//! Which replicas run, and how they share a source's limits.

mod membership;
mod permits;
pub mod runs;
mod tokens;

pub use membership::{CHANNEL, Membership, Replica};
pub use permits::{ConcurrencyLimit, ConcurrencyLimits, PERMITS_CHANNEL};
pub use tokens::{RateLimits, SharedRateLimiter};
