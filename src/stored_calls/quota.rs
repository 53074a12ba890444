//! How much of its quota for stored calls each workspace has left.
//!
//! Adding the rows up for each call would cost more than the call, so a replica does that now and then, and counts its own
//! rows in between.

use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use sqlx::PgConnection;

use crate::config::{Quotas, WorkspaceId};

const MAX_WORKSPACES: usize = 10_000;
const MAX_AGE: Duration = Duration::from_secs(10);
/// Of a sum that leaves no room.
const MAX_AGE_WHEN_FULL: Duration = Duration::from_secs(1);

pub(super) struct Quota(Cache<WorkspaceId, Room>);

#[derive(Clone, Copy)]
struct Room {
    bytes: i64,
    measured_at: Instant,
}

impl Quota {
    pub fn new() -> Self {
        Self(Cache::new(MAX_WORKSPACES))
    }

    /// In bytes. Past the quota it is negative.
    pub async fn room(&self, db: &mut PgConnection, workspace: WorkspaceId) -> sqlx::Result<i64> {
        if let Some(Room { bytes, measured_at }) = self.0.get(&workspace)
            && measured_at.elapsed()
                < if bytes > 0 {
                    MAX_AGE
                } else {
                    MAX_AGE_WHEN_FULL
                }
        {
            return Ok(bytes);
        }
        let measure = sqlx::query_scalar(
            "SELECT (coalesce((SELECT (body -> 'quotas' ->> 'stored_calls_mb')::bigint FROM resources WHERE id = $1), $2) << 20)
                - (SELECT coalesce(sum(size), 0) FROM stored_calls WHERE workspace_id = $1 AND expires_at > now())",
        );
        let default = i64::from(Quotas::DEFAULT_STORED_CALLS_MB);
        let bytes = measure
            .bind(workspace.0)
            .bind(default)
            .fetch_one(db)
            .await?;
        self.0.insert(
            workspace,
            Room {
                bytes,
                measured_at: Instant::now(),
            },
        );
        Ok(bytes)
    }

    pub fn count(&self, workspace: WorkspaceId, size: i64) {
        if let Some(room) = self.0.get(&workspace) {
            self.0.insert(
                workspace,
                Room {
                    bytes: room.bytes - size,
                    ..room
                },
            );
        }
    }
}
