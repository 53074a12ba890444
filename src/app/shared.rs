//! The parts that all workers and the control plane share.

use std::sync::Arc;

use anyhow::Context as _;
use quick_cache::sync::Cache;
use tokio_util::sync::CancellationToken;

use super::Settings;
use super::sockets::Sockets;
use crate::admin::{Admin, Limits, LoginState, SignIn};
use crate::approvals::Gate;
use crate::config::Digest;
use crate::gateway::site::Visitors;
use crate::gateway::{Stats, Traces, WorkerContext};
use crate::http::{FairLimiter, RateLimiters, Share};
use crate::mcp::LogLevel;
use crate::providers::remote::SessionManagers;
use crate::providers::{BuiltIn, builder};
use crate::replicas::{ConcurrencyLimits, RateLimits, Replica};
use crate::sandbox::Launcher;
use crate::snapshot::{Registries, SnapshotHandle};
use crate::store::mailbox::Mailbox;
use crate::store::{CallPool, DataDir, Store};
use crate::stored_calls::StoredCalls;
use crate::stored_calls::large_results::LargeResults;
use crate::tool::Services;
use crate::upstream::oauth::TokenStore;
use crate::upstream::{Client, Egress};
use crate::usage::sites::SiteUsage;
use crate::usage::{Accounts, Recorder, Spool, Writer, WriterHandle};
use crate::users::Directory;
use crate::workspace::WorkspaceServices;
use crate::workspace::db::Databases;
use crate::workspace::files::Files;
use crate::workspace::memory::Memories;

/// For each worker. A workspace gets one of them at a time.
const BACKGROUND_THREADS: u64 = 4;
const MAX_LISTENERS: u64 = 50_000;
const MAX_LOG_LEVELS: usize = 10_000;

pub struct Shared {
    pub store: Store,
    pub replica: Arc<Replica>,
    pub egress: Egress,
    pub traces: Option<Traces>,
    pub spool: Arc<Spool>,
    pub recorder: Arc<Recorder>,
    pub writer: WriterHandle,
    pub registries: Arc<Registries>,
    pub snapshots: Arc<SnapshotHandle>,
    pub workspace_services: Arc<WorkspaceServices>,
    pub gate: Arc<Gate>,
    pub stored_calls: Arc<StoredCalls>,
    pub users: Arc<Directory>,
    pub draining: CancellationToken,
    pub mailbox: Arc<Mailbox>,
    pub site_usage: Arc<SiteUsage>,
    visitors: Arc<Visitors>,
    call_pool: Arc<CallPool>,
    large_results: Arc<LargeResults>,
    log_levels: Arc<Cache<Digest, LogLevel>>,
    listeners: &'static FairLimiter,
    /// It lives as long as the process, so that a request need not count references to it.
    buffers: &'static FairLimiter,
}

impl Shared {
    /// Also returns the usage writer, which has stored what the last run left in the spool.
    pub async fn start(
        settings: &Settings,
        data_dir: &DataDir,
        public_url: &str,
        store: Store,
        egress: Egress,
        traces: Option<Traces>,
    ) -> anyhow::Result<(Self, Writer)> {
        let spool = Spool::open(&data_dir.path.join("spool"), settings.spool_limit)
            .context("cannot open the usage spool")?;
        let spool = Arc::new(spool);
        let recorder =
            Recorder::start(Arc::clone(&spool)).context("cannot start the usage spool's thread")?;
        let replica = Arc::new(Replica::new(data_dir)?);
        let accounts = Arc::new(Accounts::default());
        let (writer, writer_handle) = Writer::start(
            store.clone(),
            Arc::clone(&spool),
            Arc::clone(&accounts),
            Arc::clone(&replica),
        )
        .await
        .context("cannot replay the usage spool")?;

        let call_pool = Arc::new(CallPool::new(&store));
        let built_in = Arc::new(BuiltIn::new());
        let registries = Registries {
            store: store.clone(),
            catalogs: Default::default(),
            sites: Default::default(),
            token_store: TokenStore::new(store.clone(), egress.clone(), public_url),
            rate_limiters: Default::default(),
            source_rates: RateLimits::new(Arc::clone(&replica), Arc::clone(&call_pool)),
            concurrency: Arc::new(ConcurrencyLimits::new(Arc::clone(&replica))),
            accounts,
            mcp_sessions: SessionManagers::new(
                Client::new(&egress),
                Launcher::new(data_dir.path.clone(), egress.clone()),
            ),
            api_accounts: Arc::default(),
            server_accounts: Arc::default(),
            builder: builder::toolset(Arc::clone(&built_in)),
            built_in,
        };
        let users = Directory::start(
            store.clone(),
            Arc::clone(&call_pool),
            Arc::clone(&registries.accounts),
        )
        .await
        .context("cannot read the users")?;
        let services = workspace_services(settings, data_dir, public_url, &store, &call_pool)?;
        let draining = CancellationToken::new();
        let max_waiters = settings.max_calls.div_ceil(2);
        let gate = Gate::new(Arc::clone(&call_pool), max_waiters, draining.clone());
        let buffers = FairLimiter::new(settings.max_buffered, Share::Proportional);
        let listeners = FairLimiter::new(MAX_LISTENERS, Share::Proportional);
        let shared = Self {
            large_results: Arc::new(LargeResults::new(
                Arc::clone(&call_pool),
                Arc::clone(&store.cipher),
            )),
            stored_calls: Arc::new(StoredCalls::new(store.clone(), Arc::clone(&call_pool))),
            mailbox: Arc::new(Mailbox::new(store.clone(), Arc::clone(&call_pool))),
            site_usage: Arc::default(),
            visitors: Arc::new(Visitors::new(settings.trusted_proxies.clone())),
            log_levels: Arc::new(Cache::new(MAX_LOG_LEVELS)),
            listeners: Box::leak(Box::new(listeners)),
            store,
            replica,
            egress,
            traces,
            spool,
            recorder,
            writer: writer_handle,
            registries: Arc::new(registries),
            snapshots: Arc::default(),
            workspace_services: Arc::new(services),
            gate: Arc::new(gate),
            users: Arc::new(users),
            draining,
            call_pool,
            buffers: Box::leak(Box::new(buffers)),
        };
        Ok((shared, writer))
    }

    pub fn worker_context(
        &self,
        settings: &Settings,
        sockets: &Sockets,
        stats: &Arc<Stats>,
    ) -> WorkerContext {
        let max_calls = settings.max_calls.div_ceil(settings.workers as u64);
        let background_threads = FairLimiter::new(BACKGROUND_THREADS, Share::Fixed(1));
        WorkerContext {
            snapshots: Arc::clone(&self.snapshots),
            recorder: Arc::clone(&self.recorder),
            compressor: Default::default(),
            gate: Arc::clone(&self.gate),
            users: Arc::clone(&self.users),
            public_url: sockets.public_url.clone(),
            services: Services {
                db: Arc::clone(&self.call_pool),
                store: self.store.clone(),
                mailbox: Arc::clone(&self.mailbox),
                large_results: Arc::clone(&self.large_results),
                writer: self.writer.clone(),
                workspace_services: Arc::clone(&self.workspace_services),
            },
            client: Client::new(&self.egress),
            stats: Arc::clone(stats),
            origins: sockets.origins.clone(),
            max_request_len: settings.max_request_len,
            calls: FairLimiter::new(max_calls, Share::Proportional),
            buffers: self.buffers,
            background_threads: Box::leak(Box::new(background_threads)),
            stored_calls: Arc::clone(&self.stored_calls),
            cancellations: RateLimiters::default(),
            traces: self.traces.clone(),
            listeners: self.listeners,
            log_levels: Arc::clone(&self.log_levels),
            visitors: Arc::clone(&self.visitors),
            site_usage: Arc::clone(&self.site_usage),
            draining: self.draining.clone(),
        }
    }

    /// `control_stats` counts the calls that no worker runs, such as those that admins try out.
    pub fn admin(
        &self,
        settings: &Settings,
        sockets: &Sockets,
        token: &str,
        control_stats: &Arc<Stats>,
    ) -> Admin {
        let trial_context = self.worker_context(settings, sockets, control_stats);
        Admin {
            registries: Arc::clone(&self.registries),
            snapshots: Arc::clone(&self.snapshots),
            client: Client::new(&self.egress),
            egress: self.egress.clone(),
            writer: self.writer.clone(),
            workspace_services: Arc::clone(&self.workspace_services),
            invoker: Box::new(Arc::new(trial_context)),
            limits: Arc::new(Limits::new(self.buffers)),
            login_state: LoginState::new(settings.tls.is_some()),
            users: Arc::clone(&self.users),
            site_usage: Arc::clone(&self.site_usage),
            sign_in: SignIn::new(&self.store, sockets.dashboard_url.clone()),
            token: Digest::of(token),
            public_url: sockets.public_url.clone(),
        }
    }
}

fn workspace_services(
    settings: &Settings,
    data_dir: &DataDir,
    public_url: &str,
    store: &Store,
    call_pool: &Arc<CallPool>,
) -> anyhow::Result<WorkspaceServices> {
    let databases = Databases::new(store.clone(), Arc::clone(call_pool));
    let databases = Arc::new(databases);
    let embedder = settings.embedder()?;
    let objects = Files::store(
        settings.files_url.as_ref(),
        &data_dir.path.join(DataDir::FILES),
    )?;
    let cipher = Arc::clone(&store.cipher);
    Ok(WorkspaceServices {
        memories: Memories::new(store.clone(), Arc::clone(&databases), embedder),
        files: Files::new(
            objects,
            Arc::clone(call_pool),
            cipher,
            public_url.to_owned(),
        ),
        sandbox: Default::default(),
        databases,
    })
}
