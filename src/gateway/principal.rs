//! Who makes a call. It holds no config, so it stays the same while the config changes.

use std::sync::Arc;

use uuid::Uuid;

use crate::config::{AgentId, Digest, NamePattern, UserId};
use crate::http::ApiError;
use crate::mcp::{Failure, FailureCode};
use crate::snapshot::{SiteCalls, Snapshot};
use crate::tool::Agent;
use crate::users::Access;

#[derive(Clone)]
pub struct Principal {
    /// A Builder's is its workspace's id.
    pub agent: AgentId,
    /// The key that was sent, or that the token ends with. `None` for a member, and for an admin who tries a tool.
    pub key: Option<Digest>,
    /// For a token, for a key that has a user, and for a member who tries a tool.
    pub access: Option<Arc<Access>>,
    /// For a call that a website's page makes. It has neither a key nor a user.
    pub visitor: Option<Arc<Visitor>>,
}

pub struct Visitor {
    /// Those of its site, as they were when its call arrived.
    pub calls: Arc<SiteCalls>,
    /// The site's name for the tool.
    pub tool: Arc<str>,
    /// Only if its idempotency key is so short that another visitor could have the same.
    pub address: Option<[u8; 16]>,
}

impl Visitor {
    /// Whether its site still offers the same tool of the same agent.
    fn may_call(&self, snapshot: &Snapshot) -> bool {
        let Some(served) = snapshot
            .sites
            .get(&self.calls.public_id)
            .and_then(|site| site.calls.as_ref())
        else {
            return false;
        };
        let called = |calls: &SiteCalls| {
            calls
                .tools
                .get(&self.tool)
                .map(|tool| (tool.agent, tool.name.clone(), tool.is_read_only))
        };
        Arc::ptr_eq(served, &self.calls) || called(served) == called(&self.calls)
    }

    fn digest(&self) -> Digest {
        Digest::of_parts([
            self.calls.public_id.as_bytes(),
            &self.address.unwrap_or_default(),
        ])
    }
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
    #[error("its user's access has ended meanwhile, so this call was not run")]
    AccessEnded,
    #[error("its site stopped offering the tool meanwhile, so this call was not run")]
    NotOffered,
}

impl Principal {
    /// Its agent's config, as `snapshot` has it.
    pub fn authenticate(&self, snapshot: &Snapshot) -> Result<Arc<Agent>, AuthError> {
        let agent = snapshot.caller(self.agent).ok_or(AuthError::Deleted)?;
        self.check(agent, snapshot)?;
        if !agent.is_enabled {
            return Err(AuthError::Disabled);
        }
        Ok(Arc::clone(agent))
    }

    /// Whether its key, its grant and its membership still hold. A token's expiry is checked only when it is sent.
    pub fn check(&self, agent: &Agent, snapshot: &Snapshot) -> Result<(), AuthError> {
        if self.key.is_some_and(|key| agent.key(key).is_none()) {
            return Err(AuthError::KeyRevoked);
        }
        if self
            .visitor
            .as_ref()
            .is_some_and(|visitor| !visitor.may_call(snapshot))
        {
            return Err(AuthError::NotOffered);
        }
        let Some(access) = &self.access else {
            return Ok(());
        };
        let is_member = |user: &Arc<_>| snapshot.people.is_member(agent.workspace, user);
        let is_vouched_for = access.key.is_some() || access.user.as_ref().is_some_and(is_member);
        if !is_vouched_for || access.is_revoked() || (access.needs_sign_in && !agent.has_sign_in) {
            return Err(AuthError::AccessEnded);
        }
        Ok(())
    }

    /// The same for all requests with one key or one grant, and for no others.
    pub fn digest(&self) -> Digest {
        match &self.access {
            Some(access) => Digest::of_parts([self.agent.0, access.grant]),
            None => self.key.unwrap_or_else(|| Digest::of(self.agent.0)),
        }
    }

    /// Its user. A token that has none stands for one.
    pub fn person(&self) -> Uuid {
        self.access.as_ref().map_or(Uuid::nil(), |access| {
            access.user_id().map_or(access.grant, |user| user.0)
        })
    }

    /// Who may read its stored calls: its key and its user, in `session`. A user's tokens count as one caller, so that a
    /// renewed one can collect.
    pub fn caller_in(&self, session: &[u8]) -> Digest {
        let key = self.key.or(self.visitor.as_deref().map(Visitor::digest));
        let key = key.map(|key| key.0).unwrap_or_default();
        Digest::of_parts([
            self.agent.0.as_bytes(),
            &key[..],
            self.person().as_bytes(),
            session,
        ])
    }

    /// Requests about a task name no session.
    pub fn task_owner(&self) -> Digest {
        self.caller_in(b"")
    }

    /// Whether it is a website's visitor.
    pub fn is_public(&self) -> bool {
        self.visitor.is_some()
    }

    pub fn user(&self) -> Option<UserId> {
        self.access.as_ref()?.user_id()
    }

    /// The patterns that its token is narrowed to.
    pub fn tools(&self) -> Option<&[NamePattern]> {
        self.access.as_ref()?.tools.as_deref()
    }

    /// For a tool that `agent` has.
    pub fn may_call(&self, agent: &Agent, tool: &str) -> bool {
        self.tools()
            .is_none_or(|patterns| agent.table.keeps(patterns, tool))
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
            AuthError::Disabled | AuthError::NotOffered => Self::forbidden(error.to_string()),
            AuthError::Deleted | AuthError::KeyRevoked | AuthError::AccessEnded => {
                Self::unauthorized(error.to_string())
            }
        }
    }
}
