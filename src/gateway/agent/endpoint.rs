//! The paths under `/runtime/`.

use std::sync::Arc;

use uuid::Uuid;

use crate::config::{AgentId, WorkspaceId};
use crate::http::split_segment;
use crate::snapshot::Snapshot;
use crate::tool::Agent;

/// An id is `None` when it is no UUID, which is treated like a wrong key.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Agent(Option<AgentId>),
    Builder(Option<WorkspaceId>),
    /// A route that is for an agent's application, and not for its MCP client.
    Application(Option<AgentId>, ApplicationRoute),
}

#[derive(Clone, Copy)]
pub enum ApplicationRoute {
    ComputeUsage,
    Tokens,
    ConfirmAccount,
}

impl Endpoint {
    /// Clients add a slash to the URL, and do not follow a redirect.
    pub fn parse(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/runtime/")?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if let Some(rest) = rest.strip_prefix("workspaces/") {
            let (id, route) = split_segment(rest)?;
            return (route == "builder/mcp")
                .then(|| Self::Builder(id.parse().ok().map(WorkspaceId)));
        }
        let (id, route) = split_segment(rest.strip_prefix("agents/")?)?;
        let id = id.parse().ok().map(AgentId);
        match route {
            "mcp" => Some(Self::Agent(id)),
            "compute-usage" => Some(Self::Application(id, ApplicationRoute::ComputeUsage)),
            "tokens" => Some(Self::Application(id, ApplicationRoute::Tokens)),
            "accounts/confirm" => Some(Self::Application(id, ApplicationRoute::ConfirmAccount)),
            _ => None,
        }
    }

    /// The agent's id, or for a Builder its workspace's.
    pub(super) fn id(self) -> Option<Uuid> {
        match self {
            Self::Agent(id) | Self::Application(id, _) => id.map(|id| id.0),
            Self::Builder(id) => id.map(|id| id.0),
        }
    }

    pub(super) fn agent(self, snapshot: &Snapshot) -> Option<&Arc<Agent>> {
        match self {
            Self::Agent(id) | Self::Application(id, _) => snapshot.agents.get(&id?),
            Self::Builder(id) => snapshot.builders.get(&id?),
        }
    }
}
