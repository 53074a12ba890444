//! Keeps the published snapshot up to date with PostgreSQL.
//!
//! One loop reads the changes, and does nothing slow. Each workspace's changes are compiled by a job of its own, one job
//! at a time, and are published together when that ends.

use std::collections::{HashMap, HashSet};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;
use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{MissedTickBehavior, interval};

use super::compiler::{ChangedRow, Changes, Compiled, Compiler};
use super::draft::Draft;
use super::site::{Agents, compile_site, may_have_calls};
use super::{Registries, SnapshotHandle, skip_if_unreadable};
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Share, offload};
use crate::store::feed;
use crate::store::resources::Kind;
use crate::store::{StoreError, is_writable, with_timeout};

/// How long a missed notification can leave this replica behind, and how soon a failed job is tried again.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RUNNING_JOBS: u64 = 32;

pub struct Reloader {
    registries: Arc<Registries>,
    snapshots: Arc<SnapshotHandle>,
    connection: Option<PgConnection>,
    draft: Draft,
    phase: Phase,
    /// Those of the workspaces that have no job.
    compilers: HashMap<WorkspaceId, Compiler>,
    /// The workspaces that have one.
    busy: HashSet<WorkspaceId>,
    jobs: JoinSet<FinishedJob>,
    job_limiter: Arc<FairLimiter>,
    job_runtime: Handle,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The draft lacks parts of the config, so it cannot be published.
    Loading,
    /// A read has broken off, perhaps inside one change, so no job can start.
    PartlyRead,
    Current,
}

struct FinishedJob {
    compiler: Compiler,
    /// The revision that had been read when it started.
    revision: i64,
    changes: Changes,
    outcome: Result<Compiled, StoreError>,
}

impl Reloader {
    /// Publishes the first snapshot. Jobs run on `job_runtime`.
    pub async fn start(
        registries: Arc<Registries>,
        snapshots: Arc<SnapshotHandle>,
        job_runtime: Handle,
    ) -> Result<Self, StoreError> {
        let mut reloader = Self {
            registries,
            snapshots,
            connection: None,
            draft: Draft::default(),
            phase: Phase::Loading,
            compilers: HashMap::new(),
            busy: HashSet::new(),
            jobs: JoinSet::new(),
            job_limiter: Arc::new(FairLimiter::new(MAX_RUNNING_JOBS, Share::All)),
            job_runtime,
        };
        reloader.catch_up().await?;
        Ok(reloader)
    }

    pub async fn run(mut self) {
        let mut polls = interval(POLL_INTERVAL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut was_failing = false;
        loop {
            tokio::select! {
                _ = polls.tick() => {}
                () = self.snapshots.notify.notified() => {}
                Some(joined) = self.jobs.join_next(), if self.phase != Phase::Loading => {
                    if let Err(error) = self.finish_job(joined) {
                        tracing::warn!(%error, "cannot compile a workspace; serving its last version");
                    }
                    self.snapshots.publish(self.draft.snapshot.clone());
                    continue;
                }
            }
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

    /// A connection on which anything failed is dropped. So is one to a read-only server, which may be a former primary
    /// that gets no more changes.
    async fn catch_up(&mut self) -> Result<(), StoreError> {
        let (mut db, is_primary) = match self.connection.take() {
            Some(db) => (db, true),
            None => {
                let mut db = self.registries.store.connection().await?;
                let is_primary = with_timeout(is_writable(&mut db)).await?;
                (db, is_primary)
            }
        };
        let revision = feed::revision(&mut db).await?;
        if revision < self.draft.snapshot.revision {
            tracing::warn!(
                "the database is older than what is served, as after a restore; reading all of it"
            );
            self.phase = Phase::Loading;
        }
        if self.phase == Phase::Loading {
            self.load_all(&mut db).await?;
            self.snapshots.publish(self.draft.snapshot.clone());
        } else if revision != self.draft.snapshot.revision {
            self.phase = Phase::PartlyRead;
            self.read_changes(&mut db).await?;
            self.snapshots.publish(self.draft.snapshot.clone());
        }
        self.phase = Phase::Current;
        self.start_jobs();
        self.connection = is_primary.then_some(db);
        Ok(())
    }

    async fn load_all(&mut self, db: &mut PgConnection) -> Result<(), StoreError> {
        self.jobs.shutdown().await;
        self.busy.clear();
        self.compilers.clear();
        self.draft = Draft::default();
        self.read_changes(db).await?;
        self.start_jobs();
        while let Some(joined) = self.jobs.join_next().await {
            // A job fails if its spec has been replaced meanwhile, and is then given the change that replaced it.
            if joined.as_ref().is_ok_and(|job| job.outcome.is_err()) {
                self.read_changes(db).await?;
                self.start_jobs();
            }
            self.finish_job(joined)?;
        }
        Ok(())
    }

    async fn read_changes(&mut self, db: &mut PgConnection) -> Result<(), StoreError> {
        let seen = self.draft.snapshot.revision;
        let (mut changes, deleted) = feed::Changes::since(db, seen).await?;
        self.draft.reading = changes.revision;
        for id in deleted {
            self.draft.delete(id);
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
            for row in rows {
                // The first read would otherwise hold the rows of all sites at once.
                if row.kind == Kind::Site
                    && seen == 0
                    && self.phase == Phase::Loading
                    && !may_have_calls(&row)
                {
                    match compile_site(&row, &Agents::new(), &self.registries) {
                        Ok(site) => self.draft.add_site(row.owner(), site),
                        Err(error) => skip_if_unreadable(&row, error)?,
                    }
                    continue;
                }
                let keys = keys.remove(&row.id).unwrap_or_default().into();
                self.draft.update(ChangedRow { row, keys });
            }
        }
        changes.finish().await?;
        self.draft.snapshot.revision = self.draft.reading;
        Ok(())
    }

    fn start_jobs(&mut self) {
        let workspaces: Vec<_> = self.draft.pending.keys().copied().collect();
        for workspace in workspaces {
            self.start_job(workspace);
        }
    }

    /// Does nothing if the workspace has a job already, or no pending changes.
    fn start_job(&mut self, workspace: WorkspaceId) {
        if self.phase == Phase::PartlyRead || self.busy.contains(&workspace) {
            return;
        }
        let Some(changes) = self.draft.pending.remove(&workspace) else {
            return;
        };
        self.busy.insert(workspace);
        let compiler = self.compilers.remove(&workspace);
        let mut compiler = compiler.unwrap_or_else(|| Compiler::new(workspace));
        let revision = self.draft.snapshot.revision;
        let data_apis = self.draft.data_apis.clone();
        let registries = Arc::clone(&self.registries);
        let limiter = Arc::clone(&self.job_limiter);
        let job = async move {
            let _permit = limiter.acquire(workspace).await;
            let outcome =
                offload::blocking(compiler.compile(&changes, &data_apis, &registries)).await;
            FinishedJob {
                compiler,
                revision,
                changes,
                outcome,
            }
        };
        self.jobs.spawn_on(job, &self.job_runtime);
    }

    /// A failed job's changes are pending again. That is an error only if no later change has arrived to try with.
    fn finish_job(&mut self, joined: Result<FinishedJob, JoinError>) -> Result<(), StoreError> {
        let mut job = match joined {
            Ok(job) => job,
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            Err(_) => return Ok(()),
        };
        let workspace = job.compiler.id;
        self.busy.remove(&workspace);
        self.compilers.insert(workspace, job.compiler);
        match job.outcome {
            Ok(compiled) => self.draft.add_compiled(workspace, job.revision, compiled),
            Err(error) => {
                let later = self.draft.pending.remove(&workspace);
                let has_later = later.is_some();
                job.changes.extend(later.unwrap_or_default());
                self.draft.pending.insert(workspace, job.changes);
                if !has_later {
                    return Err(error);
                }
            }
        }
        self.start_job(workspace);
        if !self.draft.exists(workspace) && !self.draft.pending.contains_key(&workspace) {
            self.compilers.remove(&workspace);
        }
        Ok(())
    }
}
