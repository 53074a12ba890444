//! Who makes a call. It holds no config, so it stays the same while the config changes.

use std::sync::Arc;

use crate::config::{AgentId, Digest};
use crate::http::ApiError;
use crate::mcp::{Failure, FailureCode};
use crate::snapshot::Snapshot;
use crate::tool::Agent;

#[derive(Clone, Copy)]
pub struct Principal {
    /// A Builder's is its workspace's id.
    pub agent: AgentId,
    /// `None` for an admin who tries one of the agent's tools.
    pub key: Option<Digest>,
}

/// Why a principal that was let in may not call any more.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum AuthError {
    #[error("the agent was deleted meanwhile, so this call was not run")]
    Deleted,
    #[error("the agent was disabled meanwhile, so this call was not run")]
    Disabled,
    #[error("its key was revoked meanwhile, so this call was not run")]
    KeyRevoked,
}

impl Principal {
    /// Its agent's config, as `snapshot` has it.
    pub fn authenticate(&self, snapshot: &Snapshot) -> Result<Arc<Agent>, AuthError> {
        let agent = snapshot.caller(self.agent).ok_or(AuthError::Deleted)?;
        if self.key.is_some_and(|key| !agent.keys.contains(&key)) {
            return Err(AuthError::KeyRevoked);
        }
        if !agent.is_enabled {
            return Err(AuthError::Disabled);
        }
        Ok(Arc::clone(agent))
    }
}

impl From<AuthError> for Failure {
    fn from(error: AuthError) -> Self {
        Self::new(FailureCode::Cancelled, error.to_string())
    }
}

impl From<AuthError> for ApiError {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::Disabled => Self::forbidden(error.to_string()),
            AuthError::Deleted | AuthError::KeyRevoked => Self::unauthorized(error.to_string()),
        }
    }
}
