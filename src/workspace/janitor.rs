//! Background work on what lies outside toolgate's own database. Any replica may do it, and each piece can be repeated.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::Workbench;
use super::db::DbError;
use crate::config::WorkspaceId;
use crate::store::{Store, in_time, resources};

const TICK: Duration = Duration::from_secs(1);
const RETRY_SECONDS: i32 = 5;

impl Workbench {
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
                drop(in_time(self.databases.end_strays()).await);
                tokio::time::sleep(30 * TICK).await;
            }
        };
        let databases = async {
            // The embedder may be new, or have another model.
            let all = sqlx::query("UPDATE workspace_databases SET tend_at = now() WHERE has_memory AND $1");
            drop(in_time(all.bind(self.memories.has_embedder()).execute(&store.pool)).await);
            loop {
                if !self.tend_next(&store).await.unwrap_or_default() {
                    tokio::time::sleep(TICK).await;
                }
            }
        };
        tokio::join!(files, strays, databases);
    }

    /// Says whether one was due.
    async fn tend_next(&self, store: &Store) -> Result<bool, DbError> {
        let claim = sqlx::query_as(
            "UPDATE workspace_databases SET tend_at = now() + interval '2 minutes' WHERE workspace_id = (
                SELECT workspace_id FROM workspace_databases WHERE tend_at <= now() ORDER BY tend_at LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING workspace_id, has_memory, tend_at",
        );
        let claimed: Option<(Uuid, bool, DateTime<Utc>)> = in_time(claim.fetch_optional(&store.pool)).await?;
        let Some((id, has_memory, lease)) = claimed else { return Ok(false) };
        let outcome = match in_time(resources::by_id(&store.pool, id)).await? {
            None => self.databases.drop_all_of(WorkspaceId(id)).await.map(|()| true),
            Some(_) if has_memory => self.memories.tend(WorkspaceId(id)).await,
            Some(_) => Ok(true),
        };
        let is_done = outcome
            .inspect_err(|error| tracing::warn!(%error, workspace = %id, "cannot tend a database"))
            .unwrap_or_default();
        // Whoever has moved `tend_at` meanwhile has left more to do.
        let settle = sqlx::query(
            "UPDATE workspace_databases SET tend_at = now() + make_interval(secs => $3) WHERE workspace_id = $1 AND tend_at = $2",
        );
        in_time(settle.bind(id).bind(lease).bind((!is_done).then_some(RETRY_SECONDS)).execute(&store.pool)).await?;
        Ok(true)
    }
}
