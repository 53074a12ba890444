//! Takes up the held calls whose approvals have been decided, and withdraws one for its caller.

use std::sync::Arc;

use sqlx::Row;
use uuid::Uuid;

use super::rows::{Identity, LEASE};
use super::service::{RowState, Running, StoredCalls};
use crate::config::{AgentId, Digest, WorkspaceId};
use crate::store::{StoreError, with_timeout};

/// A held call that this replica is to run.
pub struct Due {
    pub call: Identity,
    pub running: Running,
    /// As it was held.
    pub request: String,
    pub is_task: bool,
    /// Its caller has withdrawn it, so it must not run.
    pub is_cancelled: bool,
}

impl StoredCalls {
    /// No other replica gets the same calls. They come from all workspaces in turn.
    pub async fn take_due(self: &Arc<Self>, limit: usize) -> Result<Vec<Due>, StoreError> {
        let take = sqlx::query(
            "WITH first AS (SELECT id FROM stored_calls WHERE request IS NOT NULL AND due_at <= now()
                ORDER BY row_number() OVER (PARTITION BY workspace_id ORDER BY due_at) LIMIT $1),
            due AS (SELECT id, request FROM stored_calls WHERE id IN (SELECT id FROM first) AND request IS NOT NULL AND due_at <= now()
                FOR UPDATE SKIP LOCKED)
            UPDATE stored_calls taken SET request = NULL, size = size - length(due.request), run = gen_random_uuid(),
                running_until = now() + $2, updated_at = now()
            FROM due WHERE taken.id = due.id
            RETURNING due.id, due.request, workspace_id, agent_id, caller, digest, fingerprint, is_keyed, run, is_cancelled,
                task_owner IS NOT NULL AS is_task",
        );
        let take = take.bind(limit as i64).bind(LEASE);
        let mut taken = Vec::new();
        for row in with_timeout(take.fetch_all(&self.store.pool)).await? {
            let call = Identity {
                id: row.try_get("id")?,
                workspace: WorkspaceId(row.try_get("workspace_id")?),
                agent: AgentId(row.try_get("agent_id")?),
                caller: Digest(row.try_get("caller")?),
                digest: Digest(row.try_get("digest")?),
                fingerprint: row.try_get("fingerprint")?,
                is_keyed: row.try_get("is_keyed")?,
            };
            taken.push(Due {
                call,
                running: self.follow(call, row.try_get("run")?, RowState::Inserted),
                request: self
                    .store
                    .cipher
                    .open(call.id, row.try_get("request")?)
                    .unwrap_or_default(),
                is_task: row.try_get("is_task")?,
                is_cancelled: row.try_get("is_cancelled")?,
            });
        }
        Ok(taken)
    }

    /// Keeps the call `id` of the caller of `request` from running. Returns its approval, or `None` if it is not held.
    pub async fn withdraw(&self, request: &Identity, id: Uuid) -> Result<Option<Uuid>, StoreError> {
        let update = sqlx::query_scalar(
            "UPDATE stored_calls SET is_cancelled = true, due_at = now()
            WHERE id = $1 AND caller = $2 AND approval_id IS NOT NULL AND (request IS NOT NULL OR is_cancelled) RETURNING approval_id",
        );
        let mut db = self.pool.acquire(request.workspace).await?;
        with_timeout(
            update
                .bind(id)
                .bind(request.caller.0)
                .fetch_optional(&mut *db),
        )
        .await
    }
}
