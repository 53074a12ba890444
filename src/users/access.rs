//! What a token, or a key that has a user, lets its holder do at one agent.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::user::User;
use crate::config::{Digest, NamePattern, UserId};
use crate::usage::CallerAccounts;

pub struct Access {
    /// The id of the token's grant, or of the key.
    pub grant: Uuid,
    pub user: Option<Arc<User>>,
    /// The key that it ends with. Only a member's token has none.
    pub key: Option<Digest>,
    /// A person has given it to a client, so it ends if the agent no longer has `sign_in`.
    pub needs_sign_in: bool,
    /// If it has these, it can use only those of the agent's tools that they pick.
    pub tools: Option<Box<[NamePattern]>>,
    pub spending: CallerAccounts,
    pub(super) agent: Uuid,
    pub(super) expires_at: Option<DateTime<Utc>>,
}

impl Access {
    pub fn user_id(&self) -> Option<UserId> {
        self.user.as_ref().map(|user| user.id)
    }

    /// The id under which the token's own spending is stored, if it has a budget.
    pub fn budgeted_token(&self) -> Option<Uuid> {
        self.spending.token.as_ref().map(|_| self.grant)
    }

    pub fn is_revoked(&self) -> bool {
        self.user
            .as_ref()
            .is_some_and(|user| !user.holds(self.grant))
    }

    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= Utc::now())
    }
}
