//! The paths under `/runtime/`, and the keys that open them.

use std::sync::Arc;

use uuid::Uuid;

use crate::config::{AgentId, Digest, WorkspaceId};
use crate::http::{ApiError, split_segment};
use crate::snapshot::Snapshot;
use crate::tool::Agent;

/// An id is `None` when it is no UUID, which is treated like a wrong key.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Agent(Option<AgentId>),
    Builder(Option<WorkspaceId>),
    ComputeUsage(Option<AgentId>),
}

impl Endpoint {
    /// Clients add a slash to the URL, and do not follow a redirect.
    pub fn parse(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/runtime/")?;
        let (section, rest) = split_segment(rest.strip_suffix('/').unwrap_or(rest))?;
        let (id, rest) = split_segment(rest)?;
        let id = id.parse().ok();
        match (section, rest) {
            ("agents", "mcp") => Some(Self::Agent(id.map(AgentId))),
            ("agents", "compute-usage") => Some(Self::ComputeUsage(id.map(AgentId))),
            ("workspaces", "builder/mcp") => Some(Self::Builder(id.map(WorkspaceId))),
            _ => None,
        }
    }

    /// The agent's id, or for a Builder its workspace's.
    pub(super) fn id(self) -> Option<Uuid> {
        match self {
            Self::Agent(id) | Self::ComputeUsage(id) => id.map(|id| id.0),
            Self::Builder(id) => id.map(|id| id.0),
        }
    }

    pub(super) fn agent(self, snapshot: &Snapshot) -> Option<&Arc<Agent>> {
        match self {
            Self::Agent(id) | Self::ComputeUsage(id) => snapshot.agents.get(&id?),
            Self::Builder(id) => snapshot.builders.get(&id?),
        }
    }

    pub(super) fn authenticate(
        self,
        snapshot: &Snapshot,
        key: Option<Digest>,
    ) -> Result<Arc<Agent>, ApiError> {
        if let Some(agent) = self.agent(snapshot)
            && key.is_some_and(|key| agent.keys.contains(&key))
        {
            return Ok(Arc::clone(agent));
        }
        Err(ApiError::unauthorized(match self {
            Self::Builder(_) => {
                "send a builder key of this workspace as `Authorization: Bearer <key>`"
            }
            _ => "send a key of this agent as `Authorization: Bearer <key>`",
        }))
    }
}
