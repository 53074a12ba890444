//! A workspace's users, and what they have allowed clients.

use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::deletion::Deletion;
use super::{Admin, Caller, Query};
use crate::config::{AgentId, Role, UserId, WorkspaceId};
use crate::http::{ApiError, Page};
use crate::json::truncate;
use crate::store::resources::Resource;
use crate::store::{BEGIN_WRITE, ConfigTransaction, keys};
use crate::usage::BudgetStatus;
use crate::users::grants::{self, GrantView};
use crate::users::rows::{self, UserRow};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "User")]
pub struct UserView {
    id: Uuid,
    /// A member's address, or their subject if the provider vouches for none. For others, what their application calls them.
    name: String,
    /// They sign in at a provider, and are not an application's user.
    is_member: bool,
    /// Null for an application's user, and for someone who is no longer among `members`.
    role: Option<Role>,
    groups: Vec<String>,
    created_at: DateTime<Utc>,
    signed_in_at: Option<DateTime<Utc>>,
    /// The agents that they can sign in to, or have a key of. A list leaves them out.
    #[serde(skip_serializing_if = "Option::is_none")]
    agents: Option<Vec<UsersAgent>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct UsersAgent {
    slug: String,
    mcp_url: String,
    /// How much of each limit of its `user_budget` they have spent.
    budget_status: Vec<BudgetStatus>,
}

/// Who a path's `{user}` stands for.
pub(super) enum Named {
    Known(UserRow),
    /// An application's user who does not exist yet.
    New(String),
}

/// Splits off the prefix that says whether a name is a member's.
fn split_kind(text: &str) -> (Option<bool>, &str) {
    match text.split_once(':') {
        Some(("member", name)) => (Some(true), name),
        Some(("app", name)) => (Some(false), name),
        _ => (None, text),
    }
}

fn unknown_user(name: &str) -> ApiError {
    ApiError::not_found(format!(
        "this workspace has no user `{}`",
        truncate(name, 80)
    ))
}

fn ambiguous_user(name: &str) -> ApiError {
    ApiError::conflict(format!(
        "`{}` could mean more than one user; give the user's id, or put `member:` or `app:` before the name",
        truncate(name, 80)
    ))
}

impl Admin {
    async fn users_named(
        &self,
        workspace: WorkspaceId,
        text: &str,
    ) -> Result<Vec<UserRow>, ApiError> {
        let (is_member, name) = split_kind(text);
        if !rows::is_name(name) {
            return Ok(Vec::new());
        }
        let mut found = rows::named(&self.store().pool, workspace, name).await?;
        found.retain(|user| is_member.is_none_or(|is_member| is_member == user.profile.is_some()));
        Ok(found)
    }

    /// The users whom `?user=` names. Whoever has only the role `user` sees nobody else, whatever they ask for.
    pub(super) async fn users_filter(
        &self,
        caller: &Caller,
        workspace: Uuid,
        query: &Query,
    ) -> Result<Option<Vec<Uuid>>, ApiError> {
        if caller.role() == Role::User {
            return Ok(Some(Vec::from_iter(caller.user().map(|user| user.0))));
        }
        let Some(text) = query.trimmed("user") else {
            return Ok(None);
        };
        let found = self.users_named(WorkspaceId(workspace), text).await?;
        Ok(Some(found.into_iter().map(|user| user.id).collect()))
    }

    /// The user whom `text` names, who may have been removed.
    async fn only_user_named(
        &self,
        workspace: WorkspaceId,
        text: &str,
    ) -> Result<Option<UserRow>, ApiError> {
        let mut found = self.users_named(workspace, text).await?;
        if split_kind(text).0.is_some() {
            // An application's user can have a name that looks as if it had a prefix.
            found.extend(self.users_named(workspace, &format!("app:{text}")).await?);
        }
        found.retain(|user| user.removed_at.is_none() || text.parse() == Ok(user.id));
        if found.len() > 1 {
            return Err(ambiguous_user(text));
        }
        Ok(found.pop())
    }

    /// For a request that may add an application's user. An address that could be a member's is never taken for such a user,
    /// or a key could be given a member's account.
    pub(super) async fn resolve_user(
        &self,
        workspace: WorkspaceId,
        segment: &str,
    ) -> Result<Named, ApiError> {
        let text = percent_decode_str(segment).decode_utf8_lossy();
        let (is_member, name) = split_kind(&text);
        let could_be_member = || {
            let snapshot = self.snapshots.load();
            let members = snapshot.people.members(workspace);
            is_member.is_none() && members.is_some_and(|members| members.could_have(name))
        };
        match self.only_user_named(workspace, &text).await? {
            Some(user) if user.removed_at.is_some() => Err(unknown_user(name)),
            Some(user) if user.profile.is_some() => Ok(Named::Known(user)),
            _ if could_be_member() => Err(ambiguous_user(name)),
            Some(user) => Ok(Named::Known(user)),
            None if is_member == Some(true) => Err(ApiError::not_found(
                "no member with that address has signed in yet",
            )),
            None if rows::is_name(name) => Ok(Named::New(name.to_owned())),
            None => Err(unknown_user(name)),
        }
    }

    pub(super) async fn find_user(
        &self,
        caller: &Caller,
        workspace: WorkspaceId,
        segment: &str,
    ) -> Result<UserRow, ApiError> {
        let text = percent_decode_str(segment).decode_utf8_lossy();
        if caller.user().is_none_or(|own| text.parse() != Ok(own.0)) {
            caller.must_have(Role::Viewer)?;
        }
        let user = self.only_user_named(workspace, &text).await?;
        user.filter(|user| user.removed_at.is_none())
            .ok_or_else(|| unknown_user(&text))
    }

    fn user_view(&self, workspace: WorkspaceId, user: UserRow) -> UserView {
        let people = &self.snapshots.load().people;
        UserView {
            id: user.id,
            name: user.name,
            is_member: user.profile.is_some(),
            role: user
                .profile
                .as_ref()
                .and_then(|profile| people.role_of(workspace, profile)),
            groups: user
                .profile
                .map(|profile| profile.groups)
                .unwrap_or_default(),
            created_at: user.created_at,
            signed_in_at: user.signed_in_at,
            agents: None,
        }
    }

    pub(super) async fn list_users(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Page<UserView>, ApiError> {
        let workspace = WorkspaceId(workspace.id);
        let search = query.search()?;
        let listing = |after: Option<&_>, limit| rows::listing(workspace, search, after, limit);
        let page = self
            .page(query, listing, |user| (user.name.clone(), user.id))
            .await?;
        Ok(page.map(|user| self.user_view(workspace, user)))
    }

    pub(super) async fn read_user(
        &self,
        caller: &Caller,
        workspace: &Resource,
        name: &str,
    ) -> Result<UserView, ApiError> {
        let workspace = WorkspaceId(workspace.id);
        let mut view = self.user_view(workspace, self.find_user(caller, workspace, name).await?);
        let select = sqlx::query_as(
            "SELECT id, slug FROM resources WHERE workspace_id = $1 AND kind = 'agent' AND CASE WHEN kind = 'agent' THEN
                body ->> 'enabled' = 'true' AND (($3 AND body ->> 'sign_in' = 'true') OR id IN (SELECT agent_id FROM keys WHERE user_id = $2)) END
            ORDER BY slug",
        );
        let select = select
            .bind(workspace.0)
            .bind(view.id)
            .bind(view.role.is_some());
        let db = &mut *self.store().pool.acquire().await?;
        let found: Vec<(Uuid, String)> = select.fetch_all(&mut *db).await?;
        let mut agents = Vec::new();
        for (id, slug) in found {
            let budget = self
                .snapshots
                .load()
                .agents
                .get(&AgentId(id))
                .map(|agent| agent.user_budget);
            let mut budget_status = Vec::new();
            if let Some(budget) = budget.filter(|budget| !budget.is_unlimited()) {
                let payer = UserId(view.id).paired_with(id);
                let account = self.registries.accounts.of_caller(db, payer).await?;
                budget_status = account.budget_statuses(&budget);
            }
            agents.push(UsersAgent {
                slug,
                mcp_url: self.mcp_url(id),
                budget_status,
            });
        }
        view.agents = Some(agents);
        Ok(view)
    }

    /// The user stays listed until all else is done, so that a removal that fails can be repeated.
    pub(super) async fn remove_user(
        &self,
        caller: &Caller,
        workspace: &Resource,
        name: &str,
    ) -> Result<Deletion, ApiError> {
        let workspace = WorkspaceId(workspace.id);
        let user = UserId(self.find_user(caller, workspace, name).await?.id);
        let pool = &self.store().pool;
        let their_keys = keys::of_user(pool, user).await?;
        if !their_keys.is_empty() {
            let mut edit =
                ConfigTransaction::begin(self.store(), caller.actor(), workspace).await?;
            for key in their_keys {
                keys::revoke(&mut edit, workspace.0, key).await?;
            }
            self.wait_published(edit.commit().await?).await?;
        }
        let memories = &self.workspace_services.memories;
        memories.forget_user(workspace, user).await?;
        rows::remove(&mut *pool.acquire().await?, caller.actor(), workspace, user).await?;
        self.users.catch_up().await?;
        // For what their calls have stored meanwhile.
        memories.forget_user(workspace, user).await?;
        Ok(Deletion::of(user.0))
    }

    pub(super) async fn list_grants(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Page<GrantView>, ApiError> {
        let users = self.users_filter(caller, workspace.id, query).await?;
        let search = query.search()?;
        let listing = |before: Option<&_>, limit| {
            grants::listing(
                WorkspaceId(workspace.id),
                users.as_deref(),
                search,
                before.copied(),
                limit,
            )
        };
        self.page(query, listing, |grant| grant.id).await
    }

    pub(super) async fn revoke_grant(
        &self,
        caller: &Caller,
        workspace: &Resource,
        id: &str,
    ) -> Result<Deletion, ApiError> {
        let workspace = WorkspaceId(workspace.id);
        let unknown = || ApiError::not_found("this workspace has no grant with that id");
        let id: Uuid = id.parse().map_err(|_| unknown())?;
        let pool = &self.store().pool;
        let user = grants::user_of(pool, workspace, id)
            .await?
            .ok_or_else(unknown)?;
        caller.must_be_or_have(user, Role::Admin)?;
        let mut transaction = pool.begin_with(BEGIN_WRITE).await?;
        grants::revoke(
            &mut transaction,
            caller.actor(),
            workspace,
            id,
            "a person revoked it",
        )
        .await?;
        transaction.commit().await?;
        self.users.catch_up().await?;
        Ok(Deletion::of(id))
    }
}
