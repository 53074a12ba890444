//! The data plane: the agents' and Builders' endpoints, and the site endpoints. It reads the snapshot, and knows nothing of PostgreSQL.

pub mod agent;
mod call;
mod delivery;
mod entry;
mod packer;
pub mod site;
mod stats;

use std::sync::Arc;

pub use packer::Packer;
pub use stats::{Route, Stats};

use crate::approvals::Gate;
use crate::snapshot::Published;
use crate::tool::Services;
use crate::upstream::Client;
use crate::usage::Tray;

/// One worker's view of the gateway. Its tray, packer, client and counters are its own.
pub struct Gateway {
    pub published: Arc<Published>,
    pub tray: Tray,
    pub packer: Packer,
    pub gate: Arc<Gate>,
    pub services: Services,
    pub client: Client,
    pub stats: Arc<Stats>,
    /// The values of `Origin` that may reach an agent's endpoint.
    pub origins: Vec<String>,
    pub max_request_len: usize,
    /// This worker's share of the calls that may be in flight.
    pub max_calls: u64,
}
