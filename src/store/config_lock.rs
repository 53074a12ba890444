//! The locks that order changes to the config, and the revisions that they get.
//!
//! A change locks its own workspace, so a slow one delays no other. Only a change to data APIs or to several workspaces
//! locks everything. The revision is locked last, just before the commit.

use sqlx::PgConnection;

use super::feed;
use crate::config::WorkspaceId;

/// The config as a committed change has left it.
#[derive(Debug, Clone, Copy)]
pub struct Revision {
    pub number: i64,
    /// The workspace that was changed, or [`WorkspaceId::OPERATOR`] if any may have been.
    pub workspace: WorkspaceId,
    /// It only revokes keys, and disables or deletes agents, sites and workspaces. That is served without compiling.
    pub only_restricts: bool,
}

/// Locks a workspace's config until the transaction ends, or for [`WorkspaceId::OPERATOR`] all config. Returns the
/// current revision.
pub(super) async fn lock(db: &mut PgConnection, workspace: WorkspaceId) -> sqlx::Result<i64> {
    let lock = if workspace == WorkspaceId::OPERATOR {
        sqlx::query("SELECT pg_advisory_xact_lock(0, 0)")
    } else {
        let key = workspace.0.as_u128() as i32;
        sqlx::query("SELECT pg_advisory_xact_lock_shared(0, 0), pg_advisory_xact_lock(1, $1)")
            .bind(key)
    };
    lock.execute(&mut *db).await?;
    sqlx::query_scalar("SELECT revision FROM config_state")
        .fetch_one(db)
        .await
}

/// Locks and raises the revision, and returns the new one. The transaction began at `base`, and has written rows with
/// revisions up to `tentative`.
///
/// Replicas read the rows past the last revision that they saw. So the rows that other workspaces' changes have
/// overtaken meanwhile get the new revision.
pub(super) async fn raise_revision(
    db: &mut PgConnection,
    base: i64,
    tentative: i64,
) -> sqlx::Result<i64> {
    let lock = sqlx::query_scalar("SELECT revision FROM config_state FOR UPDATE");
    let current: i64 = lock.fetch_one(&mut *db).await?;
    let revision = tentative.max(current + 1);
    if current > base {
        let renumber = sqlx::query(
            "WITH deletions AS (UPDATE deleted_resources SET revision = $3
                WHERE revision > $1 AND revision <= $2 AND xmin = pg_current_xact_id()::xid)
            UPDATE all_resources SET revision = $3 WHERE revision > $1 AND revision <= $2 AND xmin = pg_current_xact_id()::xid",
        );
        renumber
            .bind(base)
            .bind(current)
            .bind(revision)
            .execute(&mut *db)
            .await?;
    }
    let raise = sqlx::query("UPDATE config_state SET revision = $1 RETURNING pg_notify($2, '')");
    raise.bind(revision).bind(feed::CHANNEL).execute(db).await?;
    Ok(revision)
}
