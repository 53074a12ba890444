//! What each role may ask of the admin API.

use http::Method;

use super::access::Caller;
use crate::config::{Role, UserId};
use crate::http::ApiError;

/// A route that this does not name needs a viewer if it reads, and an admin if it writes.
fn required_role(method: &Method, segments: &[&str]) -> Role {
    let in_workspace = match segments {
        ["workspaces", _, rest @ ..] => rest,
        _ => &[],
    };
    match (method.as_str(), in_workspace) {
        // Their handlers keep a user to what is their own.
        (
            "GET",
            ["users", _] | ["grants" | "accounts" | "usage" | "usage.csv"] | ["usage", "totals"],
        )
        | ("DELETE", ["grants", _])
        | ("GET" | "DELETE", ["connections" | "mcp-servers", _, "accounts", _]) => Role::User,
        ("GET", _) | ("POST", ["tools", "estimate"] | ["agents", _, "decide"]) => Role::Viewer,
        // Accepting a proposal edits an agent.
        (
            "POST",
            ["approvals" | "escalations" | "config-requests", _, _] | ["proposals", _, "reject"],
        ) => Role::Approver,
        _ => Role::Admin,
    }
}

impl Caller {
    pub(super) fn authorize(&self, method: &Method, segments: &[&str]) -> Result<(), ApiError> {
        self.must_have(required_role(method, segments))
    }

    pub(super) fn must_have(&self, role: Role) -> Result<(), ApiError> {
        if self.role() >= role {
            return Ok(());
        }
        Err(ApiError::forbidden(format!(
            "this needs the role `{}`, and yours is `{}`",
            role.name(),
            self.role().name()
        )))
    }

    /// Anyone may do it for themselves, and `role` may do it for others.
    pub(super) fn must_be_or_have(&self, user: UserId, role: Role) -> Result<(), ApiError> {
        if self.user() == Some(user) {
            Ok(())
        } else {
            self.must_have(role)
        }
    }
}
