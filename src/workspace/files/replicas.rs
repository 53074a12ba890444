//! Makes sure that all running replicas have the same file store, so that each can read what another stores.
//!
//! Each replica puts an object of its own in its store, and lists itself in PostgreSQL. Another replica has the same
//! store exactly if that object is in it, whatever the two call their stores.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use sqlx::PgPool;
use uuid::Uuid;

use super::FileError;
use crate::store::{CallPool, with_timeout};

const HEARTBEAT: Duration = Duration::from_secs(5);
/// How long a replica that has crashed still counts.
const LIFETIME: Duration = Duration::from_secs(30);
/// Neither a start nor a stop waits longer for the store or the database.
const DEADLINE: Duration = Duration::from_secs(2);

pub struct Replicas {
    id: Uuid,
    objects: Arc<dyn ObjectStore>,
    /// Running replicas that were found to share the store.
    verified: Mutex<HashSet<Uuid>>,
}

fn marker(replica: Uuid) -> Path {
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

    /// To be called before the first request. If it fails, the next heartbeat makes up for it.
    pub async fn join(&self, db: &PgPool) {
        drop(tokio::time::timeout(DEADLINE, self.heartbeat(db)).await);
    }

    pub async fn keep_registered(&self, db: &PgPool) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if let Err(error) = self.heartbeat(db).await {
                tracing::debug!(%error, "cannot list this replica's file store");
            }
        }
    }

    pub async fn leave(&self, db: &PgPool) {
        let remove = async {
            sqlx::query("DELETE FROM replicas WHERE id = $1")
                .bind(self.id)
                .execute(db)
                .await?;
            Ok::<_, FileError>(self.objects.delete(&marker(self.id)).await?)
        };
        drop(tokio::time::timeout(DEADLINE, remove).await);
    }

    async fn heartbeat(&self, db: &PgPool) -> Result<(), FileError> {
        let touch = sqlx::query("UPDATE replicas SET seen_at = now() WHERE id = $1").bind(self.id);
        if with_timeout(touch.execute(db)).await?.rows_affected() > 0 {
            return Ok(());
        }
        self.objects
            .put(&marker(self.id), Vec::new().into())
            .await?;
        let insert = sqlx::query(
            "INSERT INTO replicas (id, file_store) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        );
        with_timeout(
            insert
                .bind(self.id)
                .bind(self.objects.to_string())
                .execute(db),
        )
        .await?;

        let crashed = sqlx::query_scalar(
            "DELETE FROM replicas WHERE seen_at < now() - interval '1 day' RETURNING id",
        );
        for replica in with_timeout(crashed.fetch_all(db)).await? {
            drop(self.objects.delete(&marker(replica)).await);
        }
        Ok(())
    }

    pub(super) async fn check_same_store(&self, pool: &CallPool) -> Result<(), FileError> {
        let query = sqlx::query_as(
            "SELECT id, file_store FROM replicas WHERE id <> $1 AND seen_at > now() - make_interval(secs => $2)",
        );
        let query = query.bind(self.id).bind(LIFETIME.as_secs_f64());
        let others: Vec<(Uuid, String)> = query.fetch_all(&mut *pool.acquire().await?).await?;
        let verified = self.verified.lock().clone();
        for (replica, theirs) in others
            .iter()
            .filter(|(replica, _)| !verified.contains(replica))
        {
            match self.objects.head(&marker(*replica)).await {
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
