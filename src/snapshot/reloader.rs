//! Keeps the published snapshot up to date with PostgreSQL.

use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;

use super::compiler::Compiler;
use super::{Registries, SnapshotHandle};
use crate::store::StoreError;
use crate::store::feed::{self, Changes};
use crate::store::resources::Kind;

/// How long a missed notification can leave this replica behind.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reloader {
    registries: Arc<Registries>,
    snapshots: Arc<SnapshotHandle>,
    compiler: Compiler,
    /// The revision that the compiler has read completely.
    revision: i64,
    connection: Option<PgConnection>,
}

impl Reloader {
    /// Publishes the first snapshot.
    pub async fn start(
        registries: Arc<Registries>,
        snapshots: Arc<SnapshotHandle>,
    ) -> Result<Self, StoreError> {
        let mut reloader = Self {
            registries,
            snapshots,
            compiler: Compiler::default(),
            revision: 0,
            connection: None,
        };
        reloader.catch_up().await?;
        Ok(reloader)
    }

    pub async fn run(mut self) {
        let mut was_failing = false;
        loop {
            let _ = tokio::time::timeout(POLL_INTERVAL, self.snapshots.notify.notified()).await;
            let outcome = self.catch_up().await;
            match &outcome {
                Err(error) if !was_failing => {
                    tracing::warn!(%error, "cannot read the config; serving the last snapshot")
                }
                Ok(()) if was_failing => tracing::info!("reading the config again"),
                _ => {}
            }
            was_failing = outcome.is_err();
        }
    }

    /// A connection on which anything failed is dropped.
    async fn catch_up(&mut self) -> Result<(), StoreError> {
        let mut db = match self.connection.take() {
            Some(db) => db,
            None => self.registries.store.connection().await?,
        };
        let revision = feed::revision(&mut db).await?;
        if revision < self.revision {
            tracing::warn!(
                "the database is older than what is served, as after a restore; reading all of it"
            );
            self.compiler = Compiler::default();
            self.revision = 0;
        }
        if revision != self.snapshots.load().revision {
            self.reload(&mut db).await?;
        }
        self.connection = Some(db);
        Ok(())
    }

    async fn reload(&mut self, db: &mut PgConnection) -> Result<(), StoreError> {
        let (mut changes, deleted) = Changes::since(db, self.revision).await?;
        for id in deleted {
            self.compiler.remove(id, &self.registries);
        }
        loop {
            let rows = changes.next_page().await?;
            if rows.is_empty() {
                break;
            }
            let owners = rows
                .iter()
                .filter(|row| matches!(row.kind, Kind::Agent | Kind::Workspace));
            let owners: Vec<_> = owners.map(|row| row.id).collect();
            let mut keys = changes.runtime_keys(&owners).await?;
            for row in &rows {
                let keys = keys.remove(&row.id).unwrap_or_default();
                let update = self
                    .compiler
                    .update(row, keys, &self.registries, changes.db());
                match update.await {
                    Err(error @ StoreError::Unreadable(_)) => {
                        tracing::error!(%error, id = %row.id, slug = row.slug, "skipped a resource")
                    }
                    outcome => outcome?,
                }
            }
        }
        let revision = changes.revision;
        changes.finish().await?;
        tokio::task::block_in_place(|| {
            let snapshot = self.compiler.finish(revision, &self.registries);
            self.snapshots.publish(snapshot);
        });
        self.revision = revision;
        Ok(())
    }
}
