//! PostgreSQL and the data folder: pools, migrations, config rows, the change feed, the audit log,
//! the outbox and secrets.

pub mod audit;
pub mod baselines;
mod call_pool;
mod checks;
mod cipher;
mod config_lock;
pub mod dashboard_sessions;
mod data_dir;
pub mod deleted;
mod edit;
pub mod embedded;
pub mod feed;
mod key_usage;
pub mod keys;
pub mod listing;
pub mod mailbox;
mod migrations;
pub mod outbox;
pub mod pem;
pub mod rekey;
pub mod resources;
pub mod rows;
mod runtime_key;
mod server;
pub mod tool_grants;
pub mod webhook_endpoints;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use sqlx::migrate::MigrateError;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool, Postgres, Transaction};
use uuid::Uuid;

pub use call_pool::{CallConnection, CallPool};
pub use checks::is_writable;
pub use cipher::Cipher;
pub use config_lock::Revision;
pub use data_dir::{DataDir, DataDirError, cache_dir, own_program, read_text};
pub use edit::ConfigTransaction;
pub use key_usage::KeyUsage;
pub use migrations::SCHEMA_VERSION;
pub use runtime_key::RuntimeKey;
pub use server::{Io, LoginError, Server, tls_parameters_for_libpq};

use crate::http::{ApiError, FairLimiter, Share};
use crate::mcp::{Failure, FailureCode};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Everything that can hold a connection for long has a limit of its own, and those add up to less than this.
const POOL_SIZE: u32 = 24;
const MAX_CONFIG_WRITERS: u64 = 4;
pub const BEGIN_READ: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
/// The timeout keeps a replica that freezes in the middle of a transaction from blocking the other
/// replicas with its locks for ever.
pub const BEGIN_WRITE: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '30s'";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Database(#[from] sqlx::Error),
    #[error("PostgreSQL did not answer in time")]
    Timeout,
    #[error("a stored row cannot be read: {0}")]
    Unreadable(String),
    #[error("this request's key has been revoked; nothing was changed")]
    KeyRevoked,
    #[error(
        "the config of `{workspace}` would be {} KB over its quota of {quota_mb} MB, so nothing was saved; \
        delete something, with `purge` if it can be restored, or ask the operator for a larger `quotas.config_mb`",
        (bytes - (quota_mb << 20)).cast_unsigned().div_ceil(1 << 10)
    )]
    ConfigQuota {
        workspace: String,
        bytes: i64,
        quota_mb: i64,
    },
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl StoreError {
    pub fn is_outage(&self) -> bool {
        match self {
            StoreError::Timeout
            | StoreError::Database(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) => true,
            // SQLSTATE class 08 means that there is no connection.
            // Class 57 means that the server is starting or stopping. Class 53 means that
            // it is out of disk, memory or connections. Class 40 means that a deadlock undid the transaction.
            // 25006 means that the server is read-only, as the old one is after a failover.
            StoreError::Database(sqlx::Error::Database(error)) => {
                error.code().is_some_and(|code| {
                    code == "25006" || matches!(code.get(..2), Some("08" | "57" | "53" | "40"))
                })
            }
            _ => false,
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::ConfigQuota { .. } => Self::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "QUOTA_EXCEEDED",
                error.to_string(),
            ),
            StoreError::KeyRevoked => Self::unauthorized(error.to_string()),
            _ if error.is_outage() => {
                Self::unavailable("PostgreSQL is unreachable or busy; try again")
            }
            _ => Self::internal(error),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        if let StoreError::ConfigQuota { .. } = error {
            return Self::new(FailureCode::QuotaExceeded, error.to_string());
        }
        if error.is_outage() {
            return Self::new(
                FailureCode::Unavailable,
                "the gateway's database is unreachable or busy; try again later",
            );
        }
        tracing::error!(%error, "a call failed");
        Self::new(
            FailureCode::InternalError,
            "internal error; the server's log has the cause",
        )
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        StoreError::from(error).into()
    }
}

impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        StoreError::from(error).into()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("DATABASE_URL is not a PostgreSQL URL: {0}")]
    Url(sqlx::Error),
    #[error("cannot use DATABASE_URL's TLS settings: {0}")]
    Tls(std::io::Error),
    #[error(
        "DATABASE_URL leads to a pooler in transaction mode, which breaks LISTEN and session locks; use the server's own address, or the pooler's session mode"
    )]
    TransactionPooler,
    #[error(
        "the database's encoding is {0}, which cannot hold all text; create it with ENCODING 'UTF8'"
    )]
    Encoding(String),
    #[error("cannot reach PostgreSQL at {address}: {cause}")]
    Unreachable { address: String, cause: StoreError },
    #[error(
        "the database was written by a newer toolgate (it has migration {0}); upgrade this one"
    )]
    Newer(i64),
    #[error("cannot migrate the database: {0}")]
    Migrate(MigrateError),
    #[error(
        "the secret key is not the one that this database's credentials are encrypted with; every replica needs the same TOOLGATE_SECRET_KEY, and both keys until `toolgate rekey` has ended a rotation"
    )]
    WrongKey,
    #[error("{0}")]
    Database(#[from] sqlx::Error),
}

#[derive(Clone)]
pub struct Store {
    /// Serves requests. Background tasks open their own [`Store::connection`], so that requests and
    /// background tasks cannot starve each other.
    pub pool: PgPool,
    pub cipher: Arc<Cipher>,
    pub server: Arc<Server>,
    /// Follows a role's name in every login.
    pub login_suffix: Arc<str>,
    /// The config transactions that are open on this replica.
    config_writers: Arc<FairLimiter>,
}

/// How sqlx reaches the server that `url` names.
fn connect_options(url: &str) -> Result<(PgConnectOptions, Arc<Server>), OpenError> {
    let parsed = url::Url::parse(url)
        .map_err(|error| OpenError::Url(sqlx::Error::Configuration(Box::new(error))))?;
    let options = PgConnectOptions::from_url(&parsed).map_err(OpenError::Url)?;
    let server = Arc::new(Server::new(&options, &parsed).map_err(OpenError::Tls)?);
    let options = server
        .for_sqlx(options)
        .map_err(OpenError::Tls)?
        .application_name("toolgate")
        // PgBouncer refuses this setting, whose default is exact since PostgreSQL 12.
        .extra_float_digits(None)
        .disable_statement_logging();
    Ok((options, server))
}

async fn connect_with(options: &PgConnectOptions) -> Result<PgConnection, StoreError> {
    match tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await {
        Ok(connected) => Ok(connected?),
        Err(_) => Err(StoreError::Timeout),
    }
}

fn unreachable(options: &PgConnectOptions, cause: StoreError) -> OpenError {
    let address = format!("{}:{}", options.get_host(), options.get_port());
    OpenError::Unreachable { address, cause }
}

/// Opens one connection, for work that needs no secret key.
pub async fn connect(url: &str) -> Result<PgConnection, OpenError> {
    let (options, _) = connect_options(url)?;
    let connection = connect_with(&options).await;
    connection.map_err(|cause| unreachable(&options, cause))
}

impl Store {
    /// Connects, migrates and checks the secret key. Migrations run under an advisory lock, so
    /// several replicas may start at the same time.
    pub async fn open(url: &str, cipher: Cipher) -> Result<Self, OpenError> {
        let (store, mut connection) = Self::open_unmigrated(url, cipher).await?;
        migrations::migrator()
            .run_direct(None, &mut connection, false)
            .await
            .map_err(|error| match error {
                MigrateError::VersionMissing(version) => OpenError::Newer(version),
                other => OpenError::Migrate(other),
            })?;
        rekey::check_and_register_key(&mut connection, &store.cipher).await?;
        connection.close().await?;
        Ok(store)
    }

    /// Connects and checks the server, but writes nothing. Also returns a connection outside the pool.
    pub async fn open_unmigrated(
        url: &str,
        cipher: Cipher,
    ) -> Result<(Self, PgConnection), OpenError> {
        let (options, server) = connect_options(url)?;
        let connections = tokio::try_join!(connect_with(&options), connect_with(&options));
        let (mut connection, mut second) =
            connections.map_err(|cause| unreachable(&options, cause))?;
        checks::refuse_transaction_pooler(&mut connection, &mut second).await?;
        second.close().await?;
        checks::refuse_narrow_encoding(&mut connection).await?;
        let login_suffix = checks::login_suffix(&mut connection, options.get_username()).await?;
        let pool = PgPoolOptions::new()
            .max_connections(POOL_SIZE)
            .acquire_timeout(Duration::from_secs(3))
            .test_before_acquire(false)
            .before_acquire(|db, _| Box::pin(checks::is_writable(db)));
        let store = Self {
            pool: pool.connect_lazy_with(options),
            cipher: Arc::new(cipher),
            server,
            login_suffix: login_suffix.into(),
            config_writers: Arc::new(FairLimiter::new(MAX_CONFIG_WRITERS, Share::Fixed(1))),
        };
        Ok((store, connection))
    }

    /// Begins a transaction whose reads all see the same database snapshot.
    pub async fn read_only(&self) -> sqlx::Result<Transaction<'static, Postgres>> {
        self.pool.begin_with(BEGIN_READ).await
    }

    /// Opens a connection outside the pool.
    pub async fn connection(&self) -> Result<PgConnection, StoreError> {
        connect_with(&self.pool.connect_options()).await
    }
}

/// Puts a deadline on a query, which would otherwise wait for ever on a frozen server or a silent
/// network. The connection cannot be used again after a timeout.
pub async fn with_timeout<T, E: Into<StoreError>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, StoreError> {
    match tokio::time::timeout(QUERY_TIMEOUT, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(StoreError::Timeout),
    }
}

/// Takes an advisory lock on `id` until the transaction ends. It excludes other calls on all
/// replicas.
pub async fn lock(db: &mut PgConnection, id: Uuid) -> sqlx::Result<()> {
    sqlx::query("SELECT pg_advisory_xact_lock($1)")
        .bind(id.as_u64_pair().1.cast_signed())
        .execute(db)
        .await?;
    Ok(())
}
