//! Builds the running gateway from its parts, watches its tasks, and takes it down in order.

mod admin_runtime;
mod settings;
mod shared;
mod sockets;
mod tasks;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use admin_runtime::AdminRuntime;
pub use settings::Settings;
use shared::Shared;
use sockets::Sockets;

use crate::config::Digest;
use crate::gateway::{Stats, Traces};
use crate::http::boxed;
use crate::server::{ControlPlane, Identity, Listener, ListenerRoles, Metrics, Worker};
use crate::snapshot::Reloader;
use crate::store::embedded::Postgres;
use crate::store::{DataDir, OpenError, Store};

/// For the last flush. What it does not store stays in the spool for the next start.
const FLUSH_DEADLINE: Duration = Duration::from_secs(15);

pub struct App {
    pub control: Arc<ControlPlane>,
    pub admin_token: String,
    /// The local address of the admin API.
    pub admin_url: String,
    shared: Shared,
    listeners: Vec<(Vec<TcpListener>, ListenerRoles)>,
    tls: Option<Arc<Identity>>,
    workers: Arc<[Arc<Worker>]>,
    /// Each returns the number of calls that it had to cut off.
    threads: Vec<std::thread::JoinHandle<u64>>,
    tasks: JoinSet<()>,
    writer: JoinHandle<()>,
    stop_writer: CancellationToken,
    /// It outlasts the last flush, because pooled connections that it opened work only while it runs.
    _admin_runtime: AdminRuntime,
    // Dropped in this order: the server stops while the folder is still locked.
    postgres: Option<Postgres>,
    _data_dir: DataDir,
}

impl App {
    /// Everything short of accepting connections. What can fail at once, such as a port in use, is tried first.
    pub async fn start(settings: Settings) -> anyhow::Result<Self> {
        let tls = settings.tls.clone().map(Identity::read).transpose()?;
        let egress = settings.egress()?;
        let traces = settings.otlp_endpoint.clone().map(Traces::new);
        let traces = traces.transpose().context("cannot send traces")?;
        let sockets = Sockets::bind(&settings)?;

        let data_dir = DataDir::open(&settings.data_dir)?;
        let admin_token = settings.admin_token(&data_dir)?;
        let key_file = data_dir.path.join(DataDir::SECRET_KEY);
        let has_new_key = settings.secret_key.is_none() && !key_file.try_exists()?;
        let cipher = settings.cipher(&data_dir)?;
        let mut postgres = None;
        let database_url = match &settings.database_url {
            Some(url) => url.clone(),
            None => {
                let embedded = Postgres::start(&data_dir, None).await?;
                let url = embedded.url.clone();
                postgres = Some(embedded);
                url
            }
        };
        let store = match Store::open(&database_url, cipher).await {
            // A key that has encrypted nothing must not stay, where it could be taken for the right one.
            Err(OpenError::WrongKey) if has_new_key => {
                std::fs::remove_file(&key_file)?;
                bail!(
                    "the database's credentials are encrypted with a secret key that is not here; set TOOLGATE_SECRET_KEY to it, or copy it to {}",
                    key_file.display()
                );
            }
            opened => opened?,
        };
        let (shared, writer) = Shared::start(
            &settings,
            &data_dir,
            &sockets.public_url,
            store,
            egress,
            traces,
        )
        .await?;
        let admin_runtime = AdminRuntime::start()?;
        let reloader = Reloader::start(
            Arc::clone(&shared.registries),
            Arc::clone(&shared.snapshots),
            admin_runtime.handle.clone(),
        )
        .await
        .context("cannot load the config")?;
        shared
            .stored_calls
            .load()
            .await
            .context("cannot load the stored calls")?;
        let replicas = &shared.workspace_services.files.replicas;
        replicas.join(&shared.store.pool).await;

        let control_stats = Arc::<Stats>::default();
        let worker_stats: Vec<Arc<Stats>> = (0..settings.workers).map(|_| Arc::default()).collect();
        let metrics = Metrics::new(
            worker_stats
                .iter()
                .chain([&control_stats])
                .cloned()
                .collect(),
            Arc::clone(&shared.snapshots),
            Arc::clone(&shared.spool),
            shared.writer.clone(),
            settings.metrics_token.as_ref().map(Digest::of),
        );
        let admin = Arc::new(shared.admin(&settings, &sockets, &admin_token, &control_stats));
        let control = Arc::new(ControlPlane::new(
            Arc::clone(&admin),
            metrics,
            admin_runtime.handle.clone(),
        ));

        let resumer = shared.worker_context(&settings, &sockets, &control_stats);
        let busy = TaskTracker::new();
        let draining = shared.draining.clone();
        busy.spawn(boxed(async move {
            draining.cancelled().await;
            control_stats.calls_ended().await;
        }));
        let mut workers = Vec::new();
        let mut threads = Vec::new();
        for stats in &worker_stats {
            let context = shared.worker_context(&settings, &sockets, stats);
            let control = Arc::clone(&control);
            let (worker, thread) =
                Worker::spawn(context, control, &shared.draining, &busy, settings.drain)?;
            workers.push(Arc::new(worker));
            threads.push(thread);
        }
        busy.close();

        let mut tasks = tasks::spawn(&shared, &settings, &sockets.dashboard_url, resumer);
        tasks.spawn(boxed(reloader.run()));
        tasks.spawn_on(boxed(admin.refresh_servers()), &admin_runtime.handle);
        tasks.extend(tls.clone().map(Identity::follow_files));
        let stop_writer = CancellationToken::new();
        let writer = tokio::spawn(writer.run(stop_writer.clone()));
        Ok(Self {
            control,
            admin_token,
            admin_url: sockets.admin_url,
            shared,
            listeners: sockets.listeners,
            tls,
            workers: workers.into(),
            threads,
            tasks,
            writer,
            stop_writer,
            _admin_runtime: admin_runtime,
            postgres,
            _data_dir: data_dir,
        })
    }

    #[cfg(feature = "harness")]
    pub fn worker_contexts(&self) -> Vec<Arc<crate::gateway::WorkerContext>> {
        self.workers
            .iter()
            .map(|worker| Arc::clone(&worker.context))
            .collect()
    }

    /// Serves until `stop` or until a task dies, and shuts down either way.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut acceptors = JoinSet::new();
        for (sockets, roles) in self.listeners.drain(..) {
            tracing::info!(address = %sockets[0].local_addr()?, public = roles.public, admin = roles.admin, "listening");
            for (socket, worker) in sockets.into_iter().zip(&*self.workers) {
                let listener = Listener {
                    roles,
                    tls: self.tls.clone(),
                    worker: Arc::clone(worker),
                    all_workers: Arc::clone(&self.workers),
                };
                let accepting = listener.run(socket, self.control.stopping.clone());
                acceptors.spawn_on(accepting, &worker.runtime);
            }
        }
        let outcome = tokio::select! {
            () = stop => Ok(()),
            ended = self.tasks.join_next() => Err(anyhow!("a background task ended: {ended:?}")),
            ended = acceptors.join_next() => Err(anyhow!("a listener ended: {ended:?}")),
            ended = &mut self.writer => Err(anyhow!("the usage writer ended: {ended:?}")),
        };
        tracing::info!("stopping");
        self.control.stopping.cancel();
        while acceptors.join_next().await.is_some() {}
        let shutdown = self.shut_down().await;
        outcome.and(shutdown)
    }

    /// Drains the workers, stores the last usage rows, and only then stops the embedded database.
    pub async fn shut_down(mut self) -> anyhow::Result<()> {
        let shared = self.shared;
        shared.draining.cancel();
        let threads = self.threads.into_iter();
        let join_threads = move || threads.map(|thread| thread.join().ok()).sum();
        let cut_off: Option<u64> = tokio::task::spawn_blocking(join_threads).await?;
        if let Some(calls @ 1..) = cut_off {
            tracing::warn!(
                calls,
                "cut off calls that were still running at the drain's deadline"
            );
        }
        self.tasks.shutdown().await;
        shared.registries.mcp_sessions.end_sessions().await;
        let replicas = &shared.workspace_services.files.replicas;
        tokio::join!(
            replicas.leave(&shared.store.pool),
            shared.users.store_key_usage(),
            shared.site_usage.store(&shared.store.pool),
            shared.stored_calls.flush()
        );

        let recorded = shared.recorder.close().await;
        self.stop_writer.cancel();
        if !self.writer.is_finished() {
            let _ = tokio::time::timeout(FLUSH_DEADLINE, &mut self.writer).await;
            self.writer.abort();
        }
        let bytes = shared.spool.backlog();
        if bytes > 0 {
            tracing::warn!(
                bytes,
                "some usage is still in the spool; the next start stores it"
            );
        }
        tokio::task::spawn_blocking(move || {
            if let Some(traces) = shared.traces {
                traces.finish();
            }
            drop(self.postgres);
        })
        .await?;
        if recorded.is_err() {
            bail!(
                "cannot write the last usage rows to the spool; the results of their calls were withheld"
            );
        }
        if cut_off.is_none() {
            bail!("a worker panicked");
        }
        tracing::info!("stopped");
        Ok(())
    }
}
