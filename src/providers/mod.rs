//! The providers of tools, one module each, and the code that some of them share.

pub mod api;
pub mod builder;
mod call_result;
mod database;
mod declarations;
mod file_upload;
mod files;
mod lookup;
mod memory;
mod observability;
mod prospector;
pub mod remote;
mod requests;
mod result_read;
mod scripts;
pub mod search;
mod skills;
mod upstream_auth;
mod user_accounts;
mod utility;

use std::sync::Arc;

pub use upstream_auth::{AuthScheme, UpstreamAuth};
pub use user_accounts::{AccountCache, UserAccounts};

use crate::config::{self, Feature, WorkspaceSettings};
use crate::rules::ToolInputs;
use crate::tool::Toolset;

/// Whether an agent has a built-in toolset.
type Condition = fn(&config::Agent, &WorkspaceSettings) -> bool;

/// The built-in toolsets, in the order in which they are listed. All agents share them.
pub struct BuiltIn(Vec<(Arc<Toolset>, Condition)>);

impl BuiltIn {
    pub fn new() -> Self {
        Self(vec![
            (search::toolset(), |agent, _| agent.tool_search),
            (database::read_toolset(), |agent, _| {
                agent.workspace_db.enabled
            }),
            (database::write_toolset(), |agent, _| {
                agent.workspace_db.may_write()
            }),
            (database::migration_toolset(), |agent, _| {
                agent.workspace_db.may_write() && agent.workspace_db.allow_apply_migration
            }),
            (utility::toolset(), |_, _| true),
            // The agent's table leaves them out if none of its calls can outlast their request.
            (call_result::toolset(), |_, _| true),
            (result_read::toolset(), |_, _| true),
            (files::toolset(), |_, _| true),
            (skills::toolset(), |agent, _| {
                agent.code_execution.enabled && !agent.code_execution.skills.is_empty()
            }),
            (scripts::toolset(), |agent, _| {
                agent.code_execution.enabled && agent.code_execution.scripts
            }),
            (memory::toolset(), |agent, _| agent.memory_enabled),
            (observability::toolset(), |agent, _| {
                agent.observability_enabled
            }),
            (prospector::toolset(), |_, workspace| {
                workspace.features.contains(&Feature::Prospector)
            }),
            (requests::toolset(), |_, _| true),
        ])
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Toolset>> {
        self.0.iter().map(|(toolset, _)| toolset)
    }

    pub fn inputs(&self) -> impl Iterator<Item = ToolInputs> {
        self.all().flat_map(|toolset| toolset.inputs())
    }

    /// The toolsets that are enabled for an agent.
    pub fn of(&self, agent: &config::Agent, workspace: &WorkspaceSettings) -> Vec<&Arc<Toolset>> {
        self.0
            .iter()
            .filter(|(_, is_enabled)| is_enabled(agent, workspace))
            .map(|(toolset, _)| toolset)
            .collect()
    }

    /// The built-in tools that the agent has unless it excludes them.
    pub fn names_of(&self, agent: &config::Agent, workspace: &WorkspaceSettings) -> Vec<&str> {
        self.of(agent, workspace)
            .into_iter()
            .flat_map(|toolset| toolset.names())
            .collect()
    }
}
