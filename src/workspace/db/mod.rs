//! A PostgreSQL database for each workspace.
//!
//! No SQL is inspected. An agent is limited by the privileges of its login role, and a deadline is
//! enforced by terminating the backend. `SET ROLE`, a read-only transaction and `statement_timeout`
//! would not be enough, because a statement can change all three.

mod error;
mod login;
mod migrate;
mod provision;
mod rows;
pub mod statement;
mod transaction;
mod values;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub use error::DbError;
pub use provision::drop_database_and_roles;
pub use transaction::{Transaction, TransactionOptions};

use crate::config::WorkspaceId;
use crate::http::{FairLimiter, OwnedPermit, Share};
use crate::store::{CallPool, Store, StoreError, with_timeout};
use error::SQLSTATE;
use wire::PgConn;

/// Connections in use, by one workspace and by all. Each replica counts its own.
const MAX_PER_WORKSPACE: u64 = 4;
const MAX_IN_USE: u64 = 40;
const MAX_IDLE: usize = 16;
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const TOO_MANY_CONNECTIONS: &str = "53300";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Owns the agents' tables, and runs migrations.
    Owner,
    Writer,
    Reader,
    /// Owns the memories, and runs only our own statements.
    Memory,
}

impl Role {
    const ALL: [Self; 4] = [Self::Owner, Self::Writer, Self::Reader, Self::Memory];

    pub fn name(self, workspace: WorkspaceId) -> String {
        format!("{}_{self:?}", database_name(workspace)).to_lowercase()
    }

    fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            // Not `public`, where a migration could put a function that shadows one of PostgreSQL's.
            Self::Memory => &[
                ("search_path", "toolgate_memory"),
                ("enable_seqscan", "off"),
                ("hnsw.iterative_scan", "relaxed_order"),
                ("hnsw.ef_search", "100"),
            ],
            _ => &[("search_path", "public, extensions")],
        }
    }
}

pub fn database_name(workspace: WorkspaceId) -> String {
    format!("tg_{}", workspace.0.simple())
}

struct IdleConn {
    owner: (WorkspaceId, Role),
    conn: PgConn,
    since: Instant,
}

pub struct Databases {
    store: Store,
    /// For what agents' calls need from toolgate's own database.
    call_pool: Arc<CallPool>,
    in_use: Arc<FairLimiter>,
    /// Oldest first.
    idle: Mutex<VecDeque<IdleConn>>,
    /// When a new database was last dropped because its schema `public` could not be guarded.
    template_refused_at: Mutex<Option<Instant>>,
    /// Cleaning up runs here, so that it outlasts a call that is cancelled.
    runtime: Handle,
}

impl Databases {
    /// To be called on the control runtime.
    pub fn new(store: Store, call_pool: Arc<CallPool>) -> Self {
        let in_use = FairLimiter::new(MAX_IN_USE, Share::Fixed(MAX_PER_WORKSPACE));
        Self {
            store,
            call_pool,
            in_use: Arc::new(in_use),
            idle: Mutex::default(),
            template_refused_at: Mutex::default(),
            runtime: Handle::current(),
        }
    }

    pub fn password(&self, workspace: WorkspaceId, role: Role) -> String {
        self.store
            .cipher
            .derive(&format!("role {}", role.name(workspace)))
    }

    async fn acquire_permit(&self, workspace: WorkspaceId) -> Result<OwnedPermit, DbError> {
        let permit = tokio::time::timeout(MAX_QUEUE_TIME, self.in_use.acquire_owned(workspace));
        permit.await.map_err(|_| DbError::Busy)
    }

    fn take_idle(&self, workspace: WorkspaceId, role: Role) -> Option<PgConn> {
        let mut idle = self.idle.lock();
        let index = idle
            .iter()
            .rposition(|idle| idle.owner == (workspace, role))?;
        idle.remove(index).map(|idle| idle.conn)
    }

    fn put_idle(&self, workspace: WorkspaceId, role: Role, conn: PgConn) {
        let mut idle = self.idle.lock();
        idle.push_back(IdleConn {
            owner: (workspace, role),
            conn,
            since: Instant::now(),
        });
        if idle.len() > MAX_IDLE {
            idle.pop_front();
        }
    }

    pub async fn close_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT / 4).await;
            self.idle
                .lock()
                .retain(|idle| idle.since.elapsed() < IDLE_TIMEOUT);
        }
    }

    async fn log_in(&self, workspace: WorkspaceId, role: Role) -> Result<PgConn, DbError> {
        let database = database_name(workspace);
        let user = role.name(workspace) + &self.store.login_suffix;
        let password = self.password(workspace, role);
        let login = login::log_in(
            &self.store.server,
            &database,
            &user,
            &password,
            role.settings(),
        );
        tokio::time::timeout(LOGIN_TIMEOUT, login)
            .await
            .map_err(std::io::Error::from)?
    }

    /// A refused login is how we learn that a role needs repair.
    async fn connect(
        self: &Arc<Self>,
        workspace: WorkspaceId,
        role: Role,
    ) -> Result<PgConn, DbError> {
        // A pooler does not refuse a login to a database that is missing, but waits for it.
        if with_timeout(self.exists(workspace)).await? {
            match self.log_in(workspace, role).await {
                Err(DbError::Sql(error)) if error.field(SQLSTATE) == Some(TOO_MANY_CONNECTIONS) => {
                    return Err(DbError::Busy);
                }
                Err(DbError::Sql(_)) => {}
                outcome => return outcome,
            }
        }
        let databases = Arc::clone(self);
        let provision = self
            .runtime
            .spawn(async move { databases.provision(workspace).await });
        let provisioned = provision.await.map_err(std::io::Error::from)?;
        provisioned?;
        self.log_in(workspace, role).await
    }

    async fn exists(&self, workspace: WorkspaceId) -> Result<bool, StoreError> {
        let query =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM pg_database WHERE datname = $1)");
        let mut db = self.call_pool.acquire(workspace).await?;
        Ok(query
            .bind(database_name(workspace))
            .fetch_one(&mut *db)
            .await?)
    }

    /// Waits up to five seconds for the backend to exit.
    async fn terminate_backend(&self, workspace: WorkspaceId, pid: i32) -> sqlx::Result<()> {
        let terminate = sqlx::query(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid = $1 AND datname = $2",
        );
        terminate
            .bind(pid)
            .bind(database_name(workspace))
            .execute(&self.store.pool)
            .await?;
        Ok(())
    }

    /// Terminates statements whose replica died before it could enforce their deadline.
    pub async fn kill_orphans(&self) -> sqlx::Result<()> {
        let terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            JOIN workspace_databases ON datname = 'tg_' || replace(workspace_id::text, '-', '')
            WHERE starts_with(usename, datname) AND state <> 'idle' AND state_change < now() - interval '2 minutes'";
        sqlx::query(terminate).execute(&self.store.pool).await?;
        Ok(())
    }

    /// Returns the size of the workspace's database in bytes, or zero if it does not exist yet.
    pub async fn size(&self, workspace: WorkspaceId) -> Result<i64, StoreError> {
        let size = sqlx::query_scalar(
            "SELECT coalesce((SELECT pg_database_size(oid) FROM pg_database WHERE datname = $1), 0)",
        );
        let mut db = self.call_pool.acquire(workspace).await?;
        Ok(size
            .bind(database_name(workspace))
            .fetch_one(&mut *db)
            .await?)
    }
}
