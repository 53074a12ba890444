//! Shows the other replicas that this one runs, and counts them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use sqlx::{PgConnection, PgExecutor, PgPool};
use tokio::sync::Notify;
use tokio::time::timeout;
use uuid::Uuid;

use crate::store::{DataDir, DataDirError};

/// Notices on it say that a replica has joined or left.
pub const CHANNEL: &str = "toolgate_replicas";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// This run of toolgate.
pub struct Replica {
    pub id: Uuid,
    folder_id: String,
    folder: String,
    live: AtomicU32,
    registrations: AtomicU32,
    /// Makes [`Replica::keep_registered`] count the replicas now.
    pub notify: Notify,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Membership {
    /// With this one. In an outage, as many as there were before it.
    pub live: u32,
    /// It rises when the database has lost this replica's row, and with it all that the replica held.
    pub registrations: u32,
}

impl Replica {
    pub fn new(data_dir: &DataDir) -> Result<Self, DataDirError> {
        Ok(Self {
            id: Uuid::now_v7(),
            folder_id: data_dir.secret("folder-id", || Uuid::new_v4().to_string())?,
            folder: data_dir.path.display().to_string(),
            live: 1.into(),
            registrations: 0.into(),
            notify: Notify::new(),
        })
    }

    pub fn membership(&self) -> Membership {
        Membership {
            live: self.live.load(Relaxed),
            registrations: self.registrations.load(Relaxed),
        }
    }

    pub fn is_alone(&self) -> bool {
        self.live.load(Relaxed) == 1
    }

    /// Releases this run's leases, so all of its usage must have been stored.
    pub async fn leave(&self, db: impl PgExecutor<'_>) -> sqlx::Result<()> {
        let delete =
            sqlx::query("DELETE FROM replica_runs WHERE id = $1 RETURNING pg_notify($2, '')");
        delete.bind(self.id).bind(CHANNEL).execute(db).await?;
        Ok(())
    }

    pub async fn keep_registered(self: Arc<Self>, pool: PgPool) {
        loop {
            let _ = timeout(HEARTBEAT_INTERVAL, self.notify.notified()).await;
            let heartbeat = async { self.heartbeat(&mut *pool.acquire().await?).await };
            let _ = timeout(HEARTBEAT_TIMEOUT, heartbeat).await;
        }
    }

    /// The first one releases what earlier runs in this data folder had leased, so all of their usage must have been stored.
    pub async fn heartbeat(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let touch = sqlx::query_as(
            "WITH touched AS (UPDATE replica_runs SET seen_at = now() WHERE id = $1 RETURNING id)
            SELECT EXISTS (SELECT FROM touched), (SELECT count(*) FROM live_replicas WHERE id <> $1)::integer",
        );
        let (is_registered, others): (bool, i32) = touch.bind(self.id).fetch_one(&mut *db).await?;
        self.live.store(others.cast_unsigned() + 1, Relaxed);
        if is_registered {
            return Ok(());
        }
        let host = nix::unistd::gethostname().unwrap_or_default();
        let inserted = sqlx::query(
            "WITH earlier AS (DELETE FROM replica_runs WHERE folder_id = $2::uuid AND (id < $1 OR id NOT IN (SELECT id FROM live_replicas)))
            INSERT INTO replica_runs (id, folder_id, host, folder) VALUES ($1, $2::uuid, $3, $4) RETURNING pg_notify($5, '')",
        )
        .bind(self.id)
        .bind(&self.folder_id)
        .bind(host.to_string_lossy())
        .bind(&self.folder)
        .bind(CHANNEL)
        .execute(db)
        .await;
        // After an error it may have been inserted all the same.
        self.registrations.fetch_add(1, Relaxed);
        inserted.map(drop)
    }
}
