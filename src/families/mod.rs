//! One module for each family of tools, and what the sources among them share.

mod account;
pub mod api;
pub mod remote;
pub mod search;

use std::sync::Arc;

pub use account::{Access, Account};

use crate::config;
use crate::tool::Toolset;

/// The families that are built in. Every agent shares their toolsets.
pub struct BuiltIn {
    search: Arc<Toolset>,
}

impl BuiltIn {
    pub fn new() -> Self {
        Self { search: search::family() }
    }

    /// Those that an agent has, in the order in which they are listed.
    pub fn of(&self, agent: &config::Agent) -> Vec<&Arc<Toolset>> {
        [(agent.tool_search, &self.search)]
            .into_iter()
            .filter_map(|(has_it, family)| has_it.then_some(family))
            .collect()
    }
}
