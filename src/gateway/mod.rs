//! The data plane: the agents' and Builders' endpoints, and the site endpoints. It reads the snapshot, and knows nothing of PostgreSQL.

pub mod agent;
mod call;
mod delivery;
mod detach;
mod packer;
mod principal;
mod request;
pub mod site;
mod stats;
mod traces;

use std::sync::Arc;

pub use packer::Packer;
pub use stats::{Route, Stats};
pub use traces::Traces;

use crate::approvals::Gate;
use crate::http::{Meter, Shares};
use crate::snapshot::Published;
use crate::tool::{Agent, Services};
use crate::upstream::Client;
use crate::usage::Recorder;

/// One worker's view of the gateway. Its packer, client and counters are its own.
pub struct Gateway {
    pub published: Arc<Published>,
    pub recorder: Arc<Recorder>,
    pub packer: Packer,
    pub gate: Arc<Gate>,
    pub services: Services,
    pub client: Client,
    pub stats: Arc<Stats>,
    /// The values of `Origin` that may reach an agent's endpoint.
    pub origins: Vec<String>,
    pub max_request_len: usize,
    /// This worker's part of the calls that may be in flight.
    pub calls: Shares,
    /// The large bodies of all workers.
    pub buffers: &'static Shares,
    pub traces: Option<Traces>,
}

impl Gateway {
    fn meter(&self, agent: &Agent) -> Meter {
        Meter::new(self.buffers, agent.workspace)
    }
}
