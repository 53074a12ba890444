//! Background maintenance of workspace databases, stored files and expired resources. Any replica
//! may run it, and every step is idempotent.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::WorkspaceServices;
use super::db::DbError;
use super::memory::Progress;
use crate::config::WorkspaceId;
use crate::store::{Store, deleted, with_timeout};

const TICK: Duration = Duration::from_secs(1);
const RETRY_SECONDS: i32 = 5;

/// A claim on the maintenance of one workspace's database.
struct Claim {
    workspace: WorkspaceId,
    has_memory: bool,
    /// The value that taking the claim gave to `tend_at`.
    expires_at: DateTime<Utc>,
}

impl WorkspaceServices {
    /// Runs all maintenance loops. It never returns.
    pub async fn keep_tidy(self: Arc<Self>, store: Store) {
        tokio::join!(
            self.sweep_files(&store),
            self.kill_orphan_statements(),
            self.maintain_databases(&store),
            purge_expired_resources(&store),
            self.files.replicas.keep_registered(&store.pool)
        );
    }

    async fn sweep_files(&self, store: &Store) {
        loop {
            if let Err(error) = self.files.sweep(&store.pool).await {
                tracing::debug!(%error, "cannot delete discarded files");
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn kill_orphan_statements(&self) {
        loop {
            let _ = with_timeout(self.databases.kill_orphans()).await;
            tokio::time::sleep(30 * TICK).await;
        }
    }

    async fn maintain_databases(&self, store: &Store) {
        // The embedder may have been added, or given another model, since the last start.
        let schedule_all =
            sqlx::query("UPDATE workspace_databases SET tend_at = now() WHERE has_memory AND $1")
                .bind(self.memories.has_embedder());
        let _ = with_timeout(schedule_all.execute(&store.pool)).await;
        loop {
            match self.maintain_next(store).await {
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => tokio::time::sleep(TICK).await,
            }
        }
    }

    /// Maintains the database that has been due longest, if any is due, and returns its workspace.
    async fn maintain_next(&self, store: &Store) -> Result<Option<WorkspaceId>, DbError> {
        let Some(claim) = Claim::acquire(store).await? else {
            return Ok(None);
        };
        let workspace = claim.workspace;
        // A soft-deleted workspace is still in `all_resources`, so it keeps its database.
        let exists = sqlx::query_scalar("SELECT EXISTS (SELECT FROM all_resources WHERE id = $1)")
            .bind(workspace.0);
        let exists: bool = with_timeout(exists.fetch_one(&store.pool)).await?;
        let outcome = if !exists {
            self.databases
                .drop_all_of(workspace)
                .await
                .map(|()| Progress::Done)
        } else if claim.has_memory {
            self.memories.maintain(workspace).await
        } else {
            Ok(Progress::Done)
        };
        let retry_seconds = match outcome {
            Ok(Progress::Done) => None,
            Ok(Progress::Unfinished) => Some(RETRY_SECONDS),
            Err(error) => {
                tracing::warn!(%error, workspace = %workspace.0, "cannot tend a database");
                Some(RETRY_SECONDS)
            }
        };
        claim.release(store, retry_seconds).await?;
        Ok(Some(workspace))
    }
}

async fn purge_expired_resources(store: &Store) {
    loop {
        if let Err(error) = with_timeout(deleted::purge_expired(store)).await {
            tracing::debug!(%error, "cannot erase what was deleted a week ago");
        }
        tokio::time::sleep(5 * TICK).await;
    }
}

impl Claim {
    async fn acquire(store: &Store) -> Result<Option<Self>, DbError> {
        let claim = sqlx::query_as(
            "UPDATE workspace_databases SET tend_at = now() + interval '2 minutes' WHERE workspace_id = (
                SELECT workspace_id FROM workspace_databases WHERE tend_at <= now() ORDER BY tend_at LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING workspace_id, has_memory, tend_at",
        );
        let claimed: Option<(Uuid, bool, DateTime<Utc>)> =
            with_timeout(claim.fetch_optional(&store.pool)).await?;
        Ok(claimed.map(|(id, has_memory, expires_at)| Self {
            workspace: WorkspaceId(id),
            has_memory,
            expires_at,
        }))
    }

    /// Schedules the next run in `retry_seconds`, or none if that is `None`. If `tend_at` changed
    /// during the claim, more work was requested, and that schedule is kept.
    async fn release(self, store: &Store, retry_seconds: Option<i32>) -> Result<(), DbError> {
        let update = sqlx::query(
            "UPDATE workspace_databases SET tend_at = now() + make_interval(secs => $3) WHERE workspace_id = $1 AND tend_at = $2",
        );
        let update = update
            .bind(self.workspace.0)
            .bind(self.expires_at)
            .bind(retry_seconds);
        with_timeout(update.execute(&store.pool)).await?;
        Ok(())
    }
}
