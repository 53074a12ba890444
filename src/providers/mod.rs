//! One module for each family of tools, and what some of them share.

mod account;
pub mod api;
pub mod builder;
mod database;
mod files;
mod lookup;
mod memory;
mod observability;
mod prospector;
pub mod remote;
mod requests;
pub mod search;
mod skills;
mod utility;

use std::sync::Arc;

pub use account::{AuthScheme, UpstreamAuth};

use crate::config::{self, Feature, WorkspaceSettings};
use crate::tool::Toolset;

type Condition = fn(&config::Agent, &WorkspaceSettings) -> bool;

/// The families that are built in, in the order in which they are listed. Every agent shares their toolsets.
pub struct BuiltIn(Vec<(Arc<Toolset>, Condition)>);

impl BuiltIn {
    pub fn new() -> Self {
        Self(vec![
            (search::family(), |agent, _| agent.tool_search),
            (database::reading(), |agent, _| agent.workspace_db.enabled),
            (database::writing(), |agent, _| {
                agent.workspace_db.may_write()
            }),
            (database::migrating(), |agent, _| {
                agent.workspace_db.may_write() && agent.workspace_db.allow_apply_migration
            }),
            (utility::family(), |_, _| true),
            (files::family(), |_, _| true),
            (skills::family(), |agent, _| {
                agent.code_execution.enabled && !agent.code_execution.skills.is_empty()
            }),
            (memory::family(), |agent, _| agent.memory_enabled),
            (observability::family(), |agent, _| {
                agent.observability_enabled
            }),
            (prospector::family(), |_, workspace| {
                workspace.features.contains(&Feature::Prospector)
            }),
            (requests::family(), |_, _| true),
        ])
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Toolset>> {
        self.0.iter().map(|(family, _)| family)
    }

    pub fn of(&self, agent: &config::Agent, workspace: &WorkspaceSettings) -> Vec<&Arc<Toolset>> {
        self.0
            .iter()
            .filter(|(_, has_it)| has_it(agent, workspace))
            .map(|(family, _)| family)
            .collect()
    }

    /// The built-in tools that the agent has unless it excludes them.
    pub fn names_of(&self, agent: &config::Agent, workspace: &WorkspaceSettings) -> Vec<&str> {
        self.of(agent, workspace)
            .into_iter()
            .flat_map(|family| family.names())
            .collect()
    }
}
