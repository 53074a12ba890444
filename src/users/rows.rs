//! The table of users.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection, PgExecutor};
use uuid::Uuid;

use super::changes::{self, Change};
use super::user::{Person, Profile};
use crate::config::{Fields, UserId, WorkspaceId};
use crate::store::BEGIN_WRITE;
use crate::store::audit::{self, Actor, AuditEvent};
use crate::store::listing::{Listing, Search};
use crate::store::rows::from_row;

pub const MAX_NAME_LEN: usize = 256;

pub struct UserRow {
    pub id: Uuid,
    pub name: String,
    /// `None` for an application's user.
    pub profile: Option<Profile>,
    pub signed_in_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
    pub removed_at: Option<DateTime<Utc>>,
}

from_row!(UserRow: id, name, signed_in_at, created_at, removed_at; |row| profile: Profile::of_row(row)?);

/// Whether an application may call one of its users this.
pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&text.len())
        && text.trim() == text
        && !text.contains(char::is_control)
}

/// Reads a request's `user`. An empty one is a mistake, so that a template's unset variable cannot pass for no user.
pub fn read_name(fields: &mut Fields<'_>) -> Option<String> {
    let name: String = fields.never_empty("user")?;
    if is_name(&name) {
        return Some(name);
    }
    fields.fail(format!(
        "`user` is one line of 1 to {MAX_NAME_LEN} bytes, with no space at either end"
    ))
}

/// An audit event about something of a user's.
pub fn event(
    workspace: WorkspaceId,
    user: UserId,
    action: &'static str,
    target: String,
    mut detail: Value,
) -> AuditEvent {
    detail["user_id"] = json!(user);
    AuditEvent::new(workspace.0, action, target, detail)
}

/// Adds an application's user, unless they exist. Their row stays locked against removal until the transaction ends.
pub async fn add_named(
    db: &mut PgConnection,
    workspace: WorkspaceId,
    name: &str,
) -> sqlx::Result<UserId> {
    let id = UserId::of_application(workspace, name);
    let insert = sqlx::query(
        "INSERT INTO users (id, workspace_id, name) VALUES ($1, $2, $3)
        ON CONFLICT (id) DO UPDATE SET removed_at = NULL, created_at = now() WHERE users.removed_at IS NOT NULL",
    );
    insert
        .bind(id.0)
        .bind(workspace.0)
        .bind(name)
        .execute(db)
        .await?;
    Ok(id)
}

/// Locks a user against removal until the transaction ends. Returns false if they have been removed.
pub(super) async fn lock(db: &mut PgConnection, user: UserId) -> sqlx::Result<bool> {
    let lock = sqlx::query("SELECT FROM users WHERE id = $1 AND removed_at IS NULL FOR SHARE");
    Ok(lock.bind(user.0).fetch_optional(db).await?.is_some())
}

/// Stores what the provider has said of a person, unless a later sign-in has said more. Returns the user, or `None` if they
/// were removed after this sign-in. With `may_add` false, only a user who exists is updated.
pub async fn record_sign_in(
    db: &mut PgConnection,
    workspace: WorkspaceId,
    person: &Person,
    may_add: bool,
) -> sqlx::Result<Option<UserRow>> {
    let id = person.id_in(workspace);
    let stored = by_id(&mut *db, workspace, id).await?;
    let is_news = match &stored {
        Some(stored) if stored.removed_at.is_some() && !may_add => false,
        Some(stored) => stored.signed_in_at.max(stored.removed_at) < Some(person.signed_in_at),
        None => may_add,
    };
    if !is_news {
        return Ok(stored.filter(|stored| stored.removed_at.is_none()));
    }
    let mut transaction = db.begin_with(BEGIN_WRITE).await?;
    sqlx::query(
        "INSERT INTO users AS old (id, workspace_id, name, issuer, address, groups, signed_in_at, subject) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
        ON CONFLICT (id) DO UPDATE SET name = $3, address = $5, groups = $6, signed_in_at = $7, removed_at = NULL
        WHERE greatest(old.signed_in_at, old.removed_at) < $7",
    )
    .bind(id.0)
    .bind(workspace.0)
    .bind(person.name())
    .bind(&person.profile.issuer)
    .bind(&person.profile.address)
    .bind(&person.profile.groups)
    .bind(person.signed_in_at)
    .bind(&person.subject)
    .execute(&mut *transaction)
    .await?;
    changes::record(&mut transaction, id, Change::Profile).await?;
    transaction.commit().await?;
    let stored = by_id(db, workspace, id).await?;
    Ok(stored.filter(|stored| stored.removed_at.is_none()))
}

/// The workspaces that have `person` among their users.
pub async fn workspaces_of(
    db: impl PgExecutor<'_>,
    person: &Person,
) -> sqlx::Result<Vec<WorkspaceId>> {
    let query = sqlx::query_scalar(
        "SELECT workspace_id FROM users WHERE subject = $1 AND issuer = $2 AND removed_at IS NULL",
    );
    let query = query.bind(&person.subject).bind(&person.profile.issuer);
    Ok(query
        .fetch_all(db)
        .await?
        .into_iter()
        .map(WorkspaceId)
        .collect())
}

/// It may have been removed.
pub async fn by_id(
    db: impl PgExecutor<'_>,
    workspace: WorkspaceId,
    id: UserId,
) -> sqlx::Result<Option<UserRow>> {
    let query = sqlx::query_as("SELECT * FROM users WHERE workspace_id = $1 AND id = $2");
    query.bind(workspace.0).bind(id.0).fetch_optional(db).await
}

/// The user with that id, or else all who have that name, removed ones too. A member's address is found in any letter case.
pub async fn named(
    db: impl PgExecutor<'_>,
    workspace: WorkspaceId,
    name: &str,
) -> sqlx::Result<Vec<UserRow>> {
    let id = name.parse::<Uuid>().ok();
    let query = sqlx::query_as(
        "SELECT * FROM users WHERE workspace_id = $1 AND (id = $2 OR name = $3 OR (name = $4 AND address = name))",
    );
    let query = query
        .bind(workspace.0)
        .bind(id)
        .bind(name)
        .bind(name.to_ascii_lowercase());
    let mut found: Vec<UserRow> = query.persistent(false).fetch_all(db).await?;
    if found.iter().any(|user| Some(user.id) == id) {
        found.retain(|user| Some(user.id) == id);
    }
    Ok(found)
}

/// In order of name.
pub fn listing(
    workspace: WorkspaceId,
    search: Search<'_>,
    after: Option<&(String, Uuid)>,
    limit: i64,
) -> Listing<UserRow> {
    Listing::new(
        "SELECT * FROM users WHERE workspace_id = $1 AND removed_at IS NULL AND ($2 IS NULL OR name ILIKE $2)
            AND ($3 IS NULL OR (name, id) > ($3, $4)) ORDER BY name, id LIMIT $5",
    )
    .bind(workspace.0)
    .bind(search.pattern())
    .bind(after.map(|(name, _)| name))
    .bind(after.map(|(_, id)| id))
    .bind(limit)
}

/// Deletes a user's grants and accounts, and all that is known of them but their name.
pub async fn remove(
    db: &mut PgConnection,
    actor: Actor,
    workspace: WorkspaceId,
    user: UserId,
) -> sqlx::Result<()> {
    let mut transaction = db.begin_with(BEGIN_WRITE).await?;
    let statements = [
        "UPDATE users SET removed_at = now(), address = NULL, groups = '{}' WHERE id = $1",
        "DELETE FROM user_grants WHERE user_id = $1",
        "DELETE FROM user_accounts WHERE user_id = $1",
        "UPDATE cases SET expires_at = now() WHERE user_id = $1 AND status IN ('pending', 'approved') AND expires_at > now()",
    ];
    for statement in statements {
        sqlx::query(statement)
            .bind(user.0)
            .execute(&mut *transaction)
            .await?;
    }
    let removal = event(
        workspace,
        user,
        "user.remove",
        format!("users.{}", user.0),
        json!({}),
    );
    audit::record(&mut transaction, actor, &[removal]).await?;
    changes::record(&mut transaction, user, Change::Removal).await?;
    transaction.commit().await
}
