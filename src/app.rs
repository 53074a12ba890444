//! Builds the running gateway from its parts, watches its tasks, and takes it down in order.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use base64::prelude::*;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin::{Admin, LoginState};
use crate::approvals::{self, Gate, case_store};
use crate::config::{Digest, Secret, random_token};
use crate::gateway::{Stats, Traces, WorkerContext};
use crate::http::{FairLimiter, Share};
use crate::providers::{BuiltIn, builder};
use crate::server::{self, ControlPlane, Identity, Listener, ListenerRoles, Metrics, Worker};
use crate::snapshot::{Registries, Reloader, SnapshotHandle};
use crate::store::embedded::Postgres;
use crate::store::{CallPool, Cipher, DataDir, Store, feed, outbox, pem};
use crate::tool::Services;
use crate::upstream::oauth::TokenStore;
use crate::upstream::{AddressPolicy, Client, Egress, Rule, WebhookDispatcher};
use crate::usage::{self, Accounts, Recorder, Spool, Writer};
use crate::workspace::WorkspaceServices;
use crate::workspace::db::Databases;
use crate::workspace::files::Files;
use crate::workspace::memory::{Embedder, Memories};

/// For the last flush. What it does not store stays in the spool for the next start.
const FLUSH_DEADLINE: Duration = Duration::from_secs(15);

pub struct Settings {
    pub listen: SocketAddr,
    pub admin_listen: Option<SocketAddr>,
    pub public_url: Option<url::Url>,
    pub data_dir: PathBuf,
    pub database_url: Option<String>,
    pub admin_token: Option<String>,
    pub metrics_token: Option<String>,
    pub secret_key: Option<String>,
    pub workers: usize,
    pub allow_egress: Vec<Rule>,
    /// A URL that can hold a password.
    pub egress_proxy: Option<String>,
    pub upstream_ca: Option<PathBuf>,
    pub otlp_endpoint: Option<url::Url>,
    pub allow_origins: Vec<String>,
    /// The certificate chain and the key.
    pub tls: Option<(PathBuf, PathBuf)>,
    pub files_url: Option<url::Url>,
    /// The API and the model.
    pub embeddings: Option<(url::Url, String)>,
    pub embeddings_key: Option<String>,
    pub usage_retention_days: Option<u32>,
    pub spool_limit: u64,
    pub max_request_len: usize,
    pub max_calls: u64,
    pub max_buffered: u64,
    pub drain: Duration,
}

pub struct App {
    pub control: Arc<ControlPlane>,
    pub admin_token: String,
    /// Where the admin API answers.
    pub admin_url: String,
    listeners: Vec<(TcpListener, ListenerRoles)>,
    tls: Option<TlsAcceptor>,
    workers: Arc<[Worker]>,
    threads: Vec<std::thread::JoinHandle<u64>>,
    draining: CancellationToken,
    /// None of these ends unless something is badly wrong.
    tasks: JoinSet<()>,
    writer: (JoinHandle<()>, CancellationToken),
    spool: Arc<Spool>,
    recorder: Arc<Recorder>,
    traces: Option<Traces>,
    // Dropped in this order: the server stops while the folder is still ours.
    postgres: Option<Postgres>,
    _data_dir: DataDir,
}

impl App {
    /// Everything short of accepting connections. What can fail at once, such as a port in use, is tried first.
    pub async fn start(settings: Settings) -> anyhow::Result<Self> {
        let identity = settings.tls.map(Identity::read).transpose()?;
        let roots = settings
            .upstream_ca
            .map(|file| pem::read(&file, pem::certificates))
            .transpose()?
            .unwrap_or_default();
        let proxy = settings
            .egress_proxy
            .map(|url| url.parse().map_err(|why| anyhow!("--egress-proxy: {why}")));
        let egress = Egress::new(
            AddressPolicy(settings.allow_egress),
            proxy.transpose()?,
            roots,
        )
        .context("cannot use --upstream-ca")?;
        let traces = settings
            .otlp_endpoint
            .map(Traces::new)
            .transpose()
            .context("cannot send traces")?;
        let bind =
            |address| server::bind(address).with_context(|| format!("cannot listen on {address}"));
        let tls = identity.clone().map(Identity::acceptor).transpose()?;
        let mut listeners = vec![(
            bind(settings.listen)?,
            ListenerRoles {
                public: true,
                admin: settings.admin_listen.is_none(),
            },
        )];
        if let Some(address) = settings.admin_listen {
            listeners.push((
                bind(address)?,
                ListenerRoles {
                    public: false,
                    admin: true,
                },
            ));
        }
        let own_url = |index: usize| {
            listeners[index]
                .0
                .local_addr()
                .map(|address| url_of(address, tls.is_some()))
        };
        let public_url = settings
            .public_url
            .as_ref()
            .map(|url| url.as_str().trim_end_matches('/').to_owned());
        let (public_url, admin_url) = (
            public_url.unwrap_or(own_url(0)?),
            own_url(listeners.len() - 1)?,
        );
        let dashboard_url = format!(
            "{}/dashboard",
            if settings.admin_listen.is_some() {
                &admin_url
            } else {
                &public_url
            }
        );
        let origins = [url::Url::parse(&public_url)?.origin().ascii_serialization()]
            .into_iter()
            .chain(settings.allow_origins);
        let origins: Vec<_> = origins.collect();

        let data_dir = DataDir::open(&settings.data_dir)?;
        let admin_token = settings.admin_token.map_or_else(
            || data_dir.secret(DataDir::ADMIN_TOKEN, || random_token::<24>("tgo_")),
            Ok,
        )?;
        let new_key = || BASE64_STANDARD.encode(Digest::of(random_token::<32>("")).0);
        let secret_key = settings
            .secret_key
            .map_or_else(|| data_dir.secret("secret-key", new_key), Ok)?;
        let cipher = Cipher::new(&secret_key).context(
            "the secret key must be 32 bytes in base64, as from `openssl rand -base64 32`",
        )?;
        let (postgres, database_url) = match settings.database_url {
            Some(url) => (None, url),
            None => {
                let postgres = Postgres::start(&data_dir, None).await?;
                let url = postgres.url.clone();
                (Some(postgres), url)
            }
        };
        let store = Store::open(&database_url, cipher).await?;

        let spool = Arc::new(
            Spool::open(&data_dir.path.join("spool"), settings.spool_limit)
                .context("cannot open the usage spool")?,
        );
        let recorder =
            Recorder::start(Arc::clone(&spool)).context("cannot start the usage spool's thread")?;
        let accounts = Arc::new(Accounts::default());
        let (writer, handle) =
            Writer::start(store.clone(), Arc::clone(&spool), Arc::clone(&accounts))
                .await
                .context("cannot replay the usage spool")?;
        let token_store = TokenStore::new(store.clone(), egress.clone(), &public_url);
        let built_in = Arc::new(BuiltIn::new());
        let parts = Arc::new(Registries {
            store: store.clone(),
            catalogs: <_>::default(),
            token_store,
            rate_limiters: <_>::default(),
            concurrency: <_>::default(),
            accounts: Arc::clone(&accounts),
            mcp_sessions: <_>::default(),
            builder: builder::family(Arc::clone(&built_in)),
            built_in,
        });
        let snapshots = Arc::new(SnapshotHandle::default());
        let reloader = Reloader::start(Arc::clone(&parts), Arc::clone(&snapshots))
            .await
            .context("cannot load the config")?;

        let call_pool = Arc::new(CallPool::new(&store));
        let databases = Arc::new(
            Databases::new(store.clone()).context("cannot use DATABASE_URL's TLS settings")?,
        );
        let embedder = settings.embeddings.map(|(url, model)| {
            Embedder::new(url, model, settings.embeddings_key.map(Secret::new))
        });
        let objects = Files::store(settings.files_url.as_ref(), &data_dir.path.join("files"))?;
        let workspace_services = Arc::new(WorkspaceServices {
            memories: Memories::new(store.clone(), Arc::clone(&databases), embedder.transpose()?),
            files: Files::new(
                objects,
                Arc::clone(&call_pool),
                Arc::clone(&store.cipher),
                public_url.clone(),
            ),
            sandbox: <_>::default(),
            databases,
        });

        workspace_services.files.replicas.join(&store.pool).await;

        let draining = CancellationToken::new();
        let waiter_permits = settings.max_calls.div_ceil(2);
        let gate = Arc::new(Gate::new(
            Arc::clone(&call_pool),
            waiter_permits,
            draining.clone(),
        ));
        // It lives as long as the process, so that a request need not count references to it.
        let buffers = &*Box::leak(Box::new(FairLimiter::new(
            settings.max_buffered,
            Share::Proportional,
        )));
        let gateway = |stats: &Arc<Stats>| WorkerContext {
            snapshots: Arc::clone(&snapshots),
            recorder: Arc::clone(&recorder),
            compressor: <_>::default(),
            gate: Arc::clone(&gate),
            services: Services {
                db: Arc::clone(&call_pool),
                store: store.clone(),
                writer: handle.clone(),
                workspace_services: Arc::clone(&workspace_services),
            },
            client: Client::new(&egress),
            stats: Arc::clone(stats),
            origins: origins.clone(),
            max_request_len: settings.max_request_len,
            calls: FairLimiter::new(
                settings.max_calls.div_ceil(settings.workers as u64),
                Share::Proportional,
            ),
            buffers,
            traces: traces.clone(),
        };
        // The first counts the calls that admins try out, and the others are the workers'.
        let stats: Vec<Arc<Stats>> = (0..=settings.workers).map(|_| Arc::default()).collect();
        let metrics_token = settings.metrics_token.map(Digest::of);
        let metrics = Metrics::new(
            stats.clone(),
            Arc::clone(&snapshots),
            Arc::clone(&spool),
            handle.clone(),
            metrics_token,
        );
        let admin = Arc::new(Admin {
            parts,
            snapshots: Arc::clone(&snapshots),
            client: Client::new(&egress),
            egress: egress.clone(),
            writer: handle.clone(),
            workspace_services: Arc::clone(&workspace_services),
            runner: Box::new(Arc::new(gateway(&stats[0]))),
            buffers,
            login_state: LoginState::new(tls.is_some()),
            token: Digest::of(&admin_token),
            public_url,
        });
        let control = Arc::new(ControlPlane::new(
            Arc::clone(&admin),
            metrics,
            CancellationToken::new(),
        ));
        let busy = TaskTracker::new();
        let (trial_calls, stop) = (Arc::clone(&stats[0]), draining.clone());
        busy.spawn(async move {
            stop.cancelled().await;
            trial_calls.calls_ended().await;
        });
        let workers = stats[1..].iter().map(|stats| {
            Worker::spawn(
                gateway(stats),
                Arc::clone(&control),
                &draining,
                &busy,
                settings.drain,
            )
        });
        let (workers, threads): (Vec<_>, _) = workers.collect::<Result<_, _>>()?;
        busy.close();

        let mut tasks = JoinSet::new();
        tasks.spawn(reloader.run());
        tasks.extend(identity.map(Identity::follow_files));
        tasks.spawn(admin.refresh_servers());
        tasks.spawn(Arc::clone(&recorder).watch());
        tasks.spawn(tidy_every_hour(
            store.clone(),
            accounts,
            settings.usage_retention_days,
        ));
        tasks.spawn(Arc::clone(&gate).watch(store.clone()));
        tasks.spawn(Arc::clone(&workspace_services.databases).close_idle());
        tasks.spawn(workspace_services.keep_tidy(store.clone()));
        let webhook_dispatcher =
            Arc::new(WebhookDispatcher::new(store.clone(), egress, dashboard_url));
        tasks.spawn(Arc::clone(&webhook_dispatcher).run());
        tasks.spawn(async move {
            let bells = [
                (feed::CHANNEL, &snapshots.notify),
                (approvals::CHANNEL, &gate.notify),
                (outbox::CHANNEL, &webhook_dispatcher.notify),
            ];
            feed::listen(&store, &bells).await;
        });
        let stop_writer = CancellationToken::new();
        let writer = (tokio::spawn(writer.run(stop_writer.clone())), stop_writer);
        let workers = workers.into();
        Ok(Self {
            control,
            admin_token,
            admin_url,
            listeners,
            tls,
            workers,
            threads,
            draining,
            tasks,
            writer,
            spool,
            recorder,
            traces,
            postgres,
            _data_dir: data_dir,
        })
    }

    #[cfg(feature = "harness")]
    pub fn gateways(&self) -> Vec<Arc<WorkerContext>> {
        self.workers
            .iter()
            .map(|worker| Arc::clone(&worker.gateway))
            .collect()
    }

    /// Serves until `stop` or until a task dies, and shuts down either way.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut acceptors = JoinSet::new();
        for (listener, roles) in std::mem::take(&mut self.listeners) {
            tracing::info!(address = %listener.local_addr()?, public = roles.public, admin = roles.admin, "listening");
            let login_state = Listener {
                roles,
                tls: self.tls.clone(),
                workers: Arc::clone(&self.workers),
            };
            acceptors.spawn(login_state.accept(listener, self.control.stopping.clone()));
        }
        let outcome = tokio::select! {
            () = stop => Ok(()),
            ended = self.tasks.join_next() => Err(anyhow!("a background task ended: {ended:?}")),
            ended = acceptors.join_next() => Err(anyhow!("a listener ended: {ended:?}")),
            ended = &mut self.writer.0 => Err(anyhow!("the usage writer ended: {ended:?}")),
        };
        tracing::info!("stopping");
        self.control.stopping.cancel();
        while acceptors.join_next().await.is_some() {}
        outcome.and(self.shut_down().await)
    }

    /// Drains the workers, stores the last usage rows, and only then stops the embedded database.
    pub async fn shut_down(mut self) -> anyhow::Result<()> {
        self.draining.cancel();
        let joined = tokio::task::spawn_blocking(move || {
            self.threads
                .into_iter()
                .map(|thread| thread.join().ok())
                .sum::<Option<u64>>()
        });
        let cut_off = joined.await?;
        if let Some(calls @ 1..) = cut_off {
            tracing::warn!(
                calls,
                "cut off calls that were still running at the drain's deadline"
            );
        }
        self.tasks.shutdown().await;
        let admin = &self.control.admin;
        admin
            .workspace_services
            .files
            .replicas
            .leave(&admin.parts.store.pool)
            .await;
        let recorded = self.recorder.close().await;
        let (mut writer, stop_writer) = self.writer;
        stop_writer.cancel();
        if !writer.is_finished() {
            drop(tokio::time::timeout(FLUSH_DEADLINE, &mut writer).await);
            writer.abort();
        }
        if self.spool.backlog() > 0 {
            tracing::warn!(
                bytes = self.spool.backlog(),
                "some usage is still in the spool; the next start stores it"
            );
        }
        tokio::task::spawn_blocking(move || {
            self.traces.iter().for_each(Traces::finish);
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

fn url_of(mut address: SocketAddr, is_tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    format!("{}://{address}", if is_tls { "https" } else { "http" })
}

async fn tidy_every_hour(store: Store, accounts: Arc<Accounts>, usage_retention_days: Option<u32>) {
    const HOUR: Duration = Duration::from_secs(3_600);
    loop {
        accounts.forget_unused();
        let tidy = async {
            if let Some(days) = usage_retention_days {
                usage::expire_rows(&store, days).await?;
            }
            outbox::forget_old(&store.pool).await?;
            case_store::forget_old(&store.pool).await
        };
        if let Ok(Err(error)) = tokio::time::timeout(HOUR, tidy).await {
            tracing::warn!(%error, "cannot delete old rows; trying again in an hour");
        }
        tokio::time::sleep(HOUR).await;
    }
}
