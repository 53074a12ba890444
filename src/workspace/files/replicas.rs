//! Makes sure that all running replicas share one file store, so that each can read what the others
//! store.
//!
//! Each replica puts a marker object in its store, and registers itself in PostgreSQL. Two replicas
//! share a store exactly if one can see the other's marker, however their stores are named.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use sqlx::PgPool;
use uuid::Uuid;

use super::FileError;
use crate::config::WorkspaceId;
use crate::store::{CallPool, with_timeout};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// How long after its last heartbeat a replica still counts as running.
const REGISTRATION_TTL: Duration = Duration::from_secs(30);
/// The longest that startup or shutdown waits for the object store or the database.
const JOIN_LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Replicas {
    id: Uuid,
    objects: Arc<dyn ObjectStore>,
    /// Running replicas that were found to share the store.
    verified: Mutex<HashSet<Uuid>>,
}

fn marker_path(replica: Uuid) -> Path {
    Path::from_iter(["replicas".to_owned(), replica.to_string()])
}

impl Replicas {
    pub fn new(objects: Arc<dyn ObjectStore>) -> Self {
        Self {
            id: Uuid::now_v7(),
            objects,
            verified: Mutex::default(),
        }
    }

    /// Registers this replica. Call it before the first request. If it fails, the next heartbeat
    /// tries again.
    pub async fn join(&self, db: &PgPool) {
        let _ = tokio::time::timeout(JOIN_LEAVE_TIMEOUT, self.heartbeat(db)).await;
    }

    pub async fn keep_registered(&self, db: &PgPool) {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            if let Err(error) = self.heartbeat(db).await {
                tracing::debug!(%error, "cannot list this replica's file store");
            }
        }
    }

    pub async fn leave(&self, db: &PgPool) {
        let _ = tokio::time::timeout(JOIN_LEAVE_TIMEOUT, self.deregister(db)).await;
    }

    async fn deregister(&self, db: &PgPool) -> Result<(), FileError> {
        sqlx::query("DELETE FROM replicas WHERE id = $1")
            .bind(self.id)
            .execute(db)
            .await?;
        self.objects.delete(&marker_path(self.id)).await?;
        Ok(())
    }

    async fn heartbeat(&self, db: &PgPool) -> Result<(), FileError> {
        let touch = sqlx::query("UPDATE replicas SET seen_at = now() WHERE id = $1").bind(self.id);
        let touched = with_timeout(touch.execute(db)).await?;
        if touched.rows_affected() == 0 {
            self.register(db).await?;
            self.remove_crashed(db).await?;
        }
        Ok(())
    }

    async fn register(&self, db: &PgPool) -> Result<(), FileError> {
        self.objects
            .put(&marker_path(self.id), Vec::new().into())
            .await?;
        let insert = sqlx::query(
            "INSERT INTO replicas (id, file_store) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(self.id).bind(self.objects.to_string());
        with_timeout(insert.execute(db)).await?;
        Ok(())
    }

    async fn remove_crashed(&self, db: &PgPool) -> Result<(), FileError> {
        let delete = sqlx::query_scalar(
            "DELETE FROM replicas WHERE seen_at < now() - interval '1 day' RETURNING id",
        );
        let crashed: Vec<Uuid> = with_timeout(delete.fetch_all(db)).await?;
        for replica in crashed {
            let _ = self.objects.delete(&marker_path(replica)).await;
        }
        Ok(())
    }

    pub(super) async fn check_same_store(
        &self,
        pool: &CallPool,
        workspace: WorkspaceId,
    ) -> Result<(), FileError> {
        let query = sqlx::query_as(
            "SELECT id, file_store FROM replicas WHERE id <> $1 AND seen_at > now() - make_interval(secs => $2)",
        );
        let query = query.bind(self.id).bind(REGISTRATION_TTL.as_secs_f64());
        let others: Vec<(Uuid, String)> = query
            .fetch_all(&mut *pool.acquire(workspace).await?)
            .await?;
        let verified = self.verified.lock().clone();
        for (replica, theirs) in &others {
            if verified.contains(replica) {
                continue;
            }
            match self.objects.head(&marker_path(*replica)).await {
                Ok(_) => {}
                Err(object_store::Error::NotFound { .. }) => {
                    tracing::error!(ours = %self.objects, theirs, "refused an upload, because another replica has another file store");
                    return Err(FileError::DifferentStores);
                }
                Err(error) => return Err(error.into()),
            }
        }
        *self.verified.lock() = others.into_iter().map(|(replica, _)| replica).collect();
        Ok(())
    }
}
