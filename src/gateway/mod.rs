//! The data plane: the agent endpoint and the site endpoints. It reads the snapshot, and knows nothing of PostgreSQL.

pub mod agent;
mod call;
mod delivery;
pub mod site;
mod stats;

use std::sync::Arc;

pub use stats::{Route, Stats};

use crate::snapshot::Published;
use crate::upstream::Client;
use crate::usage::Spool;

/// One worker's view of the gateway. Only `published` and `spool` are shared with the other workers.
pub struct Gateway {
    pub published: Arc<Published>,
    pub spool: Arc<Spool>,
    pub client: Client,
    pub stats: Arc<Stats>,
    /// The values of `Origin` that may reach an agent's endpoint.
    pub origins: Vec<String>,
    pub max_request_len: usize,
    /// This worker's share of the calls that may be in flight.
    pub max_calls: u64,
}
