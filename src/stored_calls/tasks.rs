//! Stored calls as MCP tasks.

use sqlx::Row;
use sqlx::postgres::{PgArguments, PgRow, Postgres};
use sqlx::query::Query;
use uuid::Uuid;

use super::rows::{Found, LONG_LIFETIME, found, found_columns};
use super::service::StoredCalls;
use crate::config::{Digest, WorkspaceId};
use crate::mcp::{Task, TaskStatus};
use crate::store::{StoreError, with_timeout};

pub struct StoredTask {
    /// Its status is that of a call that has not ended, unless it has been cancelled.
    pub task: Task,
    pub found: Found,
    /// The one that it waits for, or last waited for.
    pub approval: Option<Uuid>,
}

macro_rules! task_columns {
    () => {
        concat!(
            "created_at, updated_at, expires_at, is_cancelled, ",
            found_columns!()
        )
    };
}

impl StoredTask {
    fn of_row(row: &PgRow) -> sqlx::Result<Self> {
        let found = found(row)?;
        let status = match found {
            _ if row.try_get("is_cancelled")? => TaskStatus::Cancelled,
            Found::Held { .. } => TaskStatus::AwaitingApproval,
            _ => TaskStatus::Working,
        };
        let task = Task {
            id: row.try_get("id")?,
            status,
            created_at: row.try_get("created_at")?,
            updated_at: row.try_get("updated_at")?,
            expires_at: row.try_get("expires_at")?,
        };
        Ok(Self {
            task,
            found,
            approval: row.try_get("approval_id")?,
        })
    }
}

/// Each returns `None` if there is no such task of `owner`.
impl StoredCalls {
    /// For a call that is known to be the owner's.
    pub async fn make_task(
        &self,
        workspace: WorkspaceId,
        owner: Digest,
        id: Uuid,
    ) -> Result<Option<StoredTask>, StoreError> {
        let update = sqlx::query(concat!(
            "UPDATE stored_calls SET task_owner = $2, expires_at = greatest(expires_at, now() + $3) WHERE id = $1 RETURNING ",
            task_columns!()
        ));
        self.fetch_task(workspace, update.bind(id).bind(owner.0).bind(LONG_LIFETIME))
            .await
    }

    pub async fn task(
        &self,
        workspace: WorkspaceId,
        owner: Digest,
        id: Uuid,
    ) -> Result<Option<StoredTask>, StoreError> {
        let select = sqlx::query(concat!(
            "SELECT ",
            task_columns!(),
            " FROM stored_calls WHERE id = $1 AND task_owner = $2 AND expires_at > now()"
        ));
        self.fetch_task(workspace, select.bind(id).bind(owner.0))
            .await
    }

    /// Only if it has not ended. That keeps a held one from running, and only marks one that runs.
    pub async fn cancel_task(
        &self,
        workspace: WorkspaceId,
        owner: Digest,
        id: Uuid,
    ) -> Result<Option<StoredTask>, StoreError> {
        let update = sqlx::query(concat!(
            "UPDATE stored_calls SET is_cancelled = true, due_at = now() WHERE id = $1 AND task_owner = $2
                AND (running_until > now() OR request IS NOT NULL) RETURNING ",
            task_columns!()
        ));
        self.fetch_task(workspace, update.bind(id).bind(owner.0))
            .await
    }

    async fn fetch_task(
        &self,
        workspace: WorkspaceId,
        query: Query<'_, Postgres, PgArguments>,
    ) -> Result<Option<StoredTask>, StoreError> {
        let mut db = self.pool.acquire(workspace).await?;
        let row = with_timeout(query.fetch_optional(&mut *db)).await?;
        Ok(row.as_ref().map(StoredTask::of_row).transpose()?)
    }
}
