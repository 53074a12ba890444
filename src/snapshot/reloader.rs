//! Keeps the published snapshot level with PostgreSQL.

use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;

use super::compiler::Compiler;
use super::{Registries, SnapshotHandle};
use crate::store::StoreError;
use crate::store::feed::{self, Changes};
use crate::store::resources::Kind;

/// How long a missed notice can leave this replica behind.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reloader {
    parts: Arc<Registries>,
    snapshots: Arc<SnapshotHandle>,
    compiler: Compiler,
    /// The revision that the compiler has taken in whole.
    seen: i64,
    connection: Option<PgConnection>,
}

impl Reloader {
    /// Publishes the first snapshot.
    pub async fn start(
        parts: Arc<Registries>,
        snapshots: Arc<SnapshotHandle>,
    ) -> Result<Self, StoreError> {
        let mut reloader = Self {
            parts,
            snapshots,
            compiler: Compiler::default(),
            seen: 0,
            connection: None,
        };
        reloader.catch_up().await?;
        Ok(reloader)
    }

    pub async fn run(mut self) {
        let mut was_failing = false;
        loop {
            drop(tokio::time::timeout(CHECK_INTERVAL, self.snapshots.notify.notified()).await);
            let outcome = self.catch_up().await;
            match (
                std::mem::replace(&mut was_failing, outcome.is_err()),
                outcome,
            ) {
                (false, Err(error)) => {
                    tracing::warn!(%error, "cannot read the config; serving the last snapshot")
                }
                (true, Ok(())) => tracing::info!("reading the config again"),
                _ => {}
            }
        }
    }

    /// A connection on which anything failed is dropped.
    async fn catch_up(&mut self) -> Result<(), StoreError> {
        let mut db = match self.connection.take() {
            Some(db) => db,
            None => self.parts.store.connection().await?,
        };
        let revision = feed::revision(&mut db).await?;
        if revision < self.seen {
            tracing::warn!(
                "the database is older than what is served, as after a restore; reading all of it"
            );
            (self.compiler, self.seen) = (Compiler::default(), 0);
        }
        if revision != self.snapshots.load().revision {
            self.reload(&mut db).await?;
        }
        self.connection = Some(db);
        Ok(())
    }

    async fn reload(&mut self, db: &mut PgConnection) -> Result<(), StoreError> {
        let (mut changes, deleted) = Changes::since(db, self.seen).await?;
        deleted
            .into_iter()
            .for_each(|id| self.compiler.remove(id, &self.parts));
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
                match self
                    .compiler
                    .update(
                        row,
                        keys.remove(&row.id).unwrap_or_default(),
                        &self.parts,
                        changes.db(),
                    )
                    .await
                {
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
            self.snapshots
                .publish(self.compiler.finish(revision, &self.parts))
        });
        self.seen = revision;
        Ok(())
    }
}
