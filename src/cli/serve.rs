//! `toolgate serve`, and the flags that it shares with `demo`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::{Args, value_parser};
use ipnet::IpNet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;
use url::Url;

use super::config_file::ConfigFile;
use super::{stop_signal, variable};
use crate::admin::Caller;
use crate::admin::apply::{Options, Report};
use crate::app::{App, Settings};
use crate::config::HttpUrl;
use crate::store::DataDir;
use crate::upstream::Rule;

#[derive(Args)]
pub struct ServeFlags {
    /// The address to serve on
    #[arg(long, env = "TOOLGATE_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDR", value_parser = address)]
    listen: SocketAddr,
    /// Serve the admin API, the dashboard and metrics here, and not on --listen
    #[arg(long, env = "TOOLGATE_ADMIN_LISTEN", value_name = "ADDR", value_parser = address)]
    admin_listen: Option<SocketAddr>,
    /// The URL at which agents and browsers reach this gateway [default: from --listen]
    #[arg(long, env = "TOOLGATE_PUBLIC_URL", value_name = "URL", value_parser = http_url)]
    public_url: Option<Url>,
    /// Holds the embedded database, the usage spool, files and generated secrets [default: the platform's data folder]
    #[arg(long, env = "TOOLGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Threads that serve requests [default: one per core]
    #[arg(long, env = "TOOLGATE_WORKERS", value_name = "N", value_parser = value_parser!(u16).range(1..=1_024))]
    workers: Option<u16>,
    /// Let tools call these addresses, besides public ones; repeatable
    #[arg(
        long,
        env = "TOOLGATE_ALLOW_EGRESS",
        value_name = "CIDR[:PORT]",
        value_delimiter = ','
    )]
    pub allow_egress: Vec<Rule>,
    /// Reach upstreams through this HTTP proxy. One with a password belongs in the variable
    #[arg(
        long,
        env = "TOOLGATE_EGRESS_PROXY",
        value_name = "URL",
        hide_env_values = true
    )]
    egress_proxy: Option<String>,
    /// PEM certificates of authorities to trust for upstreams, besides the system's
    #[arg(long, env = "TOOLGATE_UPSTREAM_CA", value_name = "FILE")]
    upstream_ca: Option<PathBuf>,
    /// Send a span for each tool call to this OTLP/HTTP collector. The OTEL_* variables set the rest
    #[arg(long, env = "TOOLGATE_OTLP_ENDPOINT", value_name = "URL", value_parser = http_url)]
    otlp_endpoint: Option<Url>,
    /// Let pages of this origin call agents' endpoints, besides those of the public URL; repeatable
    #[arg(long, env = "TOOLGATE_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = http_url)]
    allow_origin: Vec<Url>,
    /// Take the address of a site's visitor from the X-Forwarded-For of proxies in this network; repeatable
    #[arg(long, env = "TOOLGATE_TRUSTED_PROXY", value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    trusted_proxy: Vec<IpNet>,
    /// A PEM certificate chain, to serve HTTPS. A renewed one is served with no restart
    #[arg(
        long,
        env = "TOOLGATE_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(
        long,
        env = "TOOLGATE_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,
    /// Keep files at s3://BUCKET/PREFIX, reached by the usual AWS_* variables [default: the data folder]
    #[arg(long, env = "TOOLGATE_FILES_URL", value_name = "URL")]
    files_url: Option<Url>,
    /// A folder with vocab.txt and model.safetensors of all-MiniLM-L6-v2, which embeds memories [default: download them on first use]
    #[arg(long, env = "TOOLGATE_MODEL_DIR", value_name = "DIR")]
    model_dir: Option<PathBuf>,
    /// Neither download nor run that model
    #[arg(long, env = "TOOLGATE_NO_LOCAL_MODEL")]
    no_local_model: bool,
    /// An OpenAI-compatible API that embeds memories in its place. Its key is read from TOOLGATE_EMBEDDINGS_KEY
    #[arg(long, env = "TOOLGATE_EMBEDDINGS_URL", value_name = "URL", value_parser = http_url, requires = "embeddings_model")]
    embeddings_url: Option<Url>,
    /// The model to ask it for
    #[arg(
        long,
        env = "TOOLGATE_EMBEDDINGS_MODEL",
        value_name = "NAME",
        requires = "embeddings_url"
    )]
    embeddings_model: Option<String>,
    /// Drop usage rows after this many days; hourly rollups stay [default: keep them]
    #[arg(long, env = "TOOLGATE_USAGE_RETENTION_DAYS", value_name = "DAYS", value_parser = value_parser!(u32).range(1..=36_500))]
    usage_retention_days: Option<u32>,
    /// Refuse calls once this much usage is waiting for PostgreSQL
    #[arg(long, env = "TOOLGATE_SPOOL_LIMIT_MB", default_value = "1024", value_name = "MB", value_parser = value_parser!(u32).range(1..))]
    spool_limit_mb: u32,
    /// The largest request to an agent's endpoint
    #[arg(long, env = "TOOLGATE_MAX_REQUEST_MB", default_value = "4", value_name = "MB", value_parser = value_parser!(u32).range(1..=1_024))]
    max_request_mb: u32,
    /// The most tool calls in flight, shared evenly among the workers
    #[arg(long, env = "TOOLGATE_MAX_CALLS", default_value = "10000", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max_calls: u64,
    /// The most that large requests and answers in flight may hold together
    #[arg(long, env = "TOOLGATE_MAX_BUFFERED_MB", default_value = "1024", value_name = "MB", value_parser = value_parser!(u32).range(1..))]
    max_buffered_mb: u32,
    /// How long requests in flight may go on after SIGTERM
    #[arg(
        long,
        env = "TOOLGATE_DRAIN_SECONDS",
        default_value = "60",
        value_name = "SECONDS"
    )]
    drain_seconds: u16,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .ok()
        .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:8080".to_owned())
}

pub fn http_url(text: &str) -> Result<Url, String> {
    HttpUrl::try_from(text.to_owned()).map(|checked| checked.url)
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    crate::upstream::parse_network(text)
        .ok_or("expected an address or a network, such as 10.0.0.0/8")
}

impl ServeFlags {
    /// `folder` names the default data folder.
    pub fn settings(self, folder: &str) -> Settings {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Settings {
            listen: self.listen,
            admin_listen: self.admin_listen,
            public_url: self.public_url,
            data_dir: self
                .data_dir
                .unwrap_or_else(|| DataDir::default_path(folder)),
            database_url: variable("DATABASE_URL"),
            admin_token: variable("TOOLGATE_ADMIN_TOKEN"),
            metrics_token: variable("TOOLGATE_METRICS_TOKEN"),
            secret_key: variable("TOOLGATE_SECRET_KEY"),
            workers: self.workers.map_or_else(cores, usize::from),
            allow_egress: self.allow_egress,
            egress_proxy: self.egress_proxy.filter(|url| !url.is_empty()),
            upstream_ca: self.upstream_ca,
            otlp_endpoint: self.otlp_endpoint,
            allow_origins: self
                .allow_origin
                .iter()
                .map(|url| url.origin().ascii_serialization())
                .collect(),
            trusted_proxies: self.trusted_proxy,
            tls: self.tls_cert.zip(self.tls_key),
            files_url: self.files_url,
            embeddings: self.embeddings_url.zip(self.embeddings_model),
            embeddings_key: variable("TOOLGATE_EMBEDDINGS_KEY"),
            model_dir: self.model_dir,
            has_local_model: !self.no_local_model,
            usage_retention_days: self.usage_retention_days,
            spool_limit: u64::from(self.spool_limit_mb) << 20,
            max_request_len: (self.max_request_mb as usize) << 20,
            max_calls: self.max_calls,
            max_buffered: u64::from(self.max_buffered_mb) << 20,
            drain: Duration::from_secs(self.drain_seconds.into()),
        }
    }
}

pub async fn run(config: Option<&Path>, force: bool, flags: ServeFlags) -> anyhow::Result<()> {
    let config = config.map(ConfigFile::read).transpose()?;
    serve(flags.settings("toolgate"), async |app| match config {
        Some((file, document)) => apply_at_startup(app, &file, &document, force).await,
        None => Ok(()),
    })
    .await
}

async fn apply_at_startup(
    app: &App,
    file: &ConfigFile,
    document: &Value,
    force: bool,
) -> anyhow::Result<()> {
    let admin = &app.control.admin;
    let apply = async |options| {
        admin
            .apply_document(&Caller::Operator, document.clone(), options)
            .await
    };
    let options = Options {
        force,
        ..Options::default()
    };
    let error = match apply(options).await {
        Ok(report) => {
            log_report(&report);
            return Ok(());
        }
        Err(error) => error,
    };
    // A conflict with a person's edit in one workspace must not keep the gateway from starting. If a forced dry run
    // succeeds, such conflicts are the file's only errors.
    if error.status == http::StatusCode::CONFLICT {
        let forced_dry_run = Options {
            force: true,
            dry_run: true,
            ..Options::default()
        };
        if apply(forced_dry_run).await.is_ok() {
            tracing::error!(
                "the config file was not applied, so the stored config is served: {error}"
            );
            return Ok(());
        }
    }
    Err(file.to_error(&error.problems, &error.to_string()))
}

fn log_report(report: &Report) {
    tracing::info!(changes = report.changes.len(), "applied the config file");
    for warning in &report.warnings {
        tracing::warn!("{warning}");
    }
    for kept in &report.kept {
        tracing::warn!("{kept}");
    }
    for minted in &report.secrets {
        tracing::warn!(
            "{}: it was given a random `secret`; set your own to verify its deliveries",
            minted.path
        );
    }
    for key in &report.keys {
        let command = format!(
            "toolgate key add --workspace {} --agent {}",
            key.workspace, key.agent
        );
        tracing::info!(
            mcp_url = key.mcp_url,
            "created an agent; `{command}` gives a key for it"
        );
    }
}

/// Starts the gateway, runs `configure` before it accepts any request, and serves until SIGTERM or SIGINT.
pub async fn serve(
    settings: Settings,
    configure: impl AsyncFnOnce(&App) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit.min(1 << 20), hard_limit);
    }
    let mut stop = std::pin::pin!(stop_signal()?);
    let app = tokio::select! {
        app = App::start(settings) => app?,
        () = &mut stop => return Ok(()),
    };
    if let Err(error) = configure(&app).await {
        app.shut_down().await.context(error.to_string())?;
        return Err(error);
    }
    app.serve(stop).await
}
