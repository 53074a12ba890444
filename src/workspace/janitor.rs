//! Background work on what lies outside toolgate's own database. Any replica may do it, and each piece can be repeated.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::WorkspaceServices;
use super::db::DbError;
use crate::config::WorkspaceId;
use crate::store::{Store, deleted, with_timeout};

const TICK: Duration = Duration::from_secs(1);
const RETRY_SECONDS: i32 = 5;

impl WorkspaceServices {
    pub async fn keep_tidy(self: Arc<Self>, store: Store) {
        let files = async {
            loop {
                if let Err(error) = self.files.sweep(&store.pool).await {
                    tracing::debug!(%error, "cannot delete discarded files");
                }
                tokio::time::sleep(TICK).await;
            }
        };
        let strays = async {
            loop {
                drop(with_timeout(self.databases.kill_orphans()).await);
                tokio::time::sleep(30 * TICK).await;
            }
        };
        let databases = async {
            // The embedder may be new, or have another model.
            let all = sqlx::query(
                "UPDATE workspace_databases SET tend_at = now() WHERE has_memory AND $1",
            );
            drop(with_timeout(all.bind(self.memories.has_embedder()).execute(&store.pool)).await);
            loop {
                if !self.tend_next(&store).await.unwrap_or_default() {
                    tokio::time::sleep(TICK).await;
                }
            }
        };
        let expired = async {
            loop {
                if let Err(error) = with_timeout(deleted::purge_expired(&store)).await {
                    tracing::debug!(%error, "cannot erase what was deleted a week ago");
                }
                tokio::time::sleep(5 * TICK).await;
            }
        };
        tokio::join!(
            files,
            strays,
            databases,
            expired,
            self.files.replicas.keep_registered(&store.pool)
        );
    }

    /// Says whether one was due.
    async fn tend_next(&self, store: &Store) -> Result<bool, DbError> {
        let claim = sqlx::query_as(
            "UPDATE workspace_databases SET tend_at = now() + interval '2 minutes' WHERE workspace_id = (
                SELECT workspace_id FROM workspace_databases WHERE tend_at <= now() ORDER BY tend_at LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING workspace_id, has_memory, tend_at",
        );
        let claimed: Option<(Uuid, bool, DateTime<Utc>)> =
            with_timeout(claim.fetch_optional(&store.pool)).await?;
        let Some((id, has_memory, lease)) = claimed else {
            return Ok(false);
        };
        // A workspace that is deleted and can still be restored keeps its database.
        let exists =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM all_resources WHERE id = $1)").bind(id);
        let outcome = match with_timeout(exists.fetch_one(&store.pool)).await? {
            false => self
                .databases
                .drop_all_of(WorkspaceId(id))
                .await
                .map(|()| true),
            true if has_memory => self.memories.tend(WorkspaceId(id)).await,
            true => Ok(true),
        };
        let is_done = outcome
            .inspect_err(|error| tracing::warn!(%error, workspace = %id, "cannot tend a database"))
            .unwrap_or_default();
        // Whoever has moved `tend_at` meanwhile has left more to do.
        let settle = sqlx::query(
            "UPDATE workspace_databases SET tend_at = now() + make_interval(secs => $3) WHERE workspace_id = $1 AND tend_at = $2",
        );
        with_timeout(
            settle
                .bind(id)
                .bind(lease)
                .bind((!is_done).then_some(RETRY_SECONDS))
                .execute(&store.pool),
        )
        .await?;
        Ok(true)
    }
}
