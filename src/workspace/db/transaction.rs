//! One transaction in a workspace's database, under a deadline and a quota. Dropping it rolls it back.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::rows::{Rows, Statement};
use super::wire::{Caps, PgConn};
use super::{Databases, DbError, Role};
use crate::config::WorkspaceId;
use crate::http::{OwnedPermit, boxed};
use crate::store::with_timeout;

const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The bytes by which a full database may grow during a transaction that frees space.
const FREEING_ALLOWANCE: i64 = 1 << 20;
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct TransactionOptions {
    pub workspace: WorkspaceId,
    pub role: Role,
    pub timeout: Duration,
    /// `None` for a transaction that only reads.
    pub quota_mb: Option<u32>,
    /// Whether the transaction may free space, as a delete or a migration can.
    pub may_free: bool,
}

pub struct Transaction {
    conn: Option<PgConn>,
    limits: Limits,
    permit: Option<OwnedPermit>,
    needs_vacuum: bool,
}

/// A transaction's deadline and size limit.
struct Limits {
    databases: Arc<Databases>,
    options: TransactionOptions,
    deadline: Instant,
    /// In bytes.
    size_limit: Option<i64>,
}

impl Limits {
    async fn check_size(&self) -> Result<(), DbError> {
        let (Some(limit), Some(quota_mb)) = (self.size_limit, self.options.quota_mb) else {
            return Ok(());
        };
        let size = with_timeout(self.databases.size(self.options.workspace)).await?;
        if size > limit {
            return Err(DbError::Quota(quota_mb));
        }
        Ok(())
    }

    /// Runs `work`, and cancels it at the deadline or when the database exceeds its size limit.
    async fn enforce<T>(
        &self,
        work: impl Future<Output = Result<T, DbError>>,
    ) -> Result<T, DbError> {
        let quota_exceeded = async {
            loop {
                tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
                if let Err(error) = self.check_size().await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(self.deadline) => Err(DbError::Timeout(self.options.timeout.as_secs())),
            outcome = work => outcome,
            error = quota_exceeded => Err(error),
        }
    }
}

impl Databases {
    pub async fn begin(
        self: &Arc<Self>,
        options: TransactionOptions,
    ) -> Result<Transaction, DbError> {
        let TransactionOptions {
            workspace, role, ..
        } = options;
        let permit = self.acquire_permit(workspace).await?;
        let begin = if options.quota_mb.is_some() {
            "BEGIN"
        } else {
            "BEGIN READ ONLY"
        };
        let conn = self.connect_and_begin(workspace, role, begin).await?;
        let limits = Limits {
            databases: Arc::clone(self),
            options,
            deadline: Instant::now() + options.timeout,
            size_limit: None,
        };
        let mut transaction = Transaction {
            conn: Some(conn),
            limits,
            permit: Some(permit),
            needs_vacuum: false,
        };
        if let Some(quota_mb) = options.quota_mb.filter(|quota| *quota < u32::MAX) {
            // A full database may be changed as long as it does not grow. But a write that is rolled
            // back keeps its pages until a vacuum, so far above the quota no write is attempted.
            let quota = i64::from(quota_mb) << 20;
            let size = with_timeout(self.size(workspace)).await?;
            if size > 2 * quota + (256 << 20) {
                transaction.needs_vacuum = true;
                return Err(DbError::Quota(quota_mb));
            }
            transaction.needs_vacuum = options.may_free && size > quota - FREEING_ALLOWANCE;
            let allowance = if options.may_free {
                FREEING_ALLOWANCE
            } else {
                0
            };
            transaction.limits.size_limit = Some(quota.max(size + allowance));
        }
        Ok(transaction)
    }

    /// Runs `begin` on an idle connection, or on a new one if no idle connection works.
    async fn connect_and_begin(
        self: &Arc<Self>,
        workspace: WorkspaceId,
        role: Role,
        begin: &str,
    ) -> Result<PgConn, DbError> {
        loop {
            let idle = self.take_idle(workspace, role);
            let is_reused = idle.is_some();
            let mut conn = match idle {
                Some(conn) => conn,
                None => Box::pin(self.connect(workspace, role)).await?,
            };
            // A standby refuses this. After a failover, a new connection may find the primary.
            let probe = if is_reused {
                "BEGIN READ WRITE; COMMIT;"
            } else {
                ""
            };
            let statements = format!("{probe}{}{begin}", conn.setup);
            let begun = tokio::time::timeout(super::LOGIN_TIMEOUT, conn.batch(&statements))
                .await
                .map_err(io::Error::from)?;
            match begun {
                Ok(()) => return Ok(conn),
                // The server may have closed the connection while it was idle.
                Err(_) if is_reused => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Transaction {
    fn conn_and_limits(&mut self) -> Result<(&mut PgConn, &Limits), DbError> {
        match &mut self.conn {
            Some(conn) if conn.is_ready => Ok((conn, &self.limits)),
            _ => Err(io::Error::other("an earlier result was too large").into()),
        }
    }

    /// The pages of a write that is rolled back count against the quota until a vacuum.
    fn schedule_vacuum_on_quota_error<T>(&mut self, outcome: &Result<T, DbError>) {
        if matches!(outcome, Err(DbError::Quota(_))) {
            self.needs_vacuum = true;
        }
    }

    /// Runs any number of toolgate's own statements.
    pub async fn batch(&mut self, sql: &str) -> Result<(), DbError> {
        let (conn, limits) = self.conn_and_limits()?;
        let outcome = limits.enforce(conn.batch(sql)).await;
        self.schedule_vacuum_on_quota_error(&outcome);
        outcome
    }

    /// Runs exactly one statement. Each of `params` is converted to the type that PostgreSQL infers.
    pub async fn query(
        &mut self,
        sql: &str,
        params: &[Value],
        max_rows: usize,
    ) -> Result<Rows, DbError> {
        let mut results = self.query_each(sql, &[params], max_rows).await?;
        Ok(results.swap_remove(0))
    }

    /// Like [`Self::query`], but runs the statement once for each set of parameters.
    pub async fn query_each(
        &mut self,
        sql: &str,
        sets: &[impl AsRef<[Value]> + Sync],
        max_rows: usize,
    ) -> Result<Vec<Rows>, DbError> {
        let (conn, limits) = self.conn_and_limits()?;
        let caps = Caps {
            rows: max_rows,
            finishes: limits.options.quota_mb.is_some(),
        };
        let run = async {
            let statement = Statement::prepare(conn, sql).await?;
            let mut results = Vec::new();
            for params in sets {
                let rows = statement.execute(conn, params.as_ref(), caps).await?;
                results.push(rows);
            }
            Ok(results)
        };
        let outcome = limits.enforce(run).await;
        self.schedule_vacuum_on_quota_error(&outcome);
        outcome
    }

    pub async fn commit(mut self) -> Result<(), DbError> {
        // Deferred triggers write too, so they run before the size is checked.
        self.batch("SET CONSTRAINTS ALL IMMEDIATE").await?;
        let fits = self.limits.check_size().await;
        self.schedule_vacuum_on_quota_error(&fits);
        fits?;
        self.batch("COMMIT").await
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let Some(conn) = self.conn.take() else {
            return;
        };
        let permit = self.permit.take();
        let needs_vacuum = self.needs_vacuum;
        let databases = Arc::clone(&self.limits.databases);
        let TransactionOptions {
            workspace, role, ..
        } = self.limits.options;
        self.limits.databases.runtime.spawn(boxed(async move {
            databases
                .release(workspace, role, conn, &["ROLLBACK", "DISCARD ALL"])
                .await;
            let owner = if role == Role::Memory {
                role
            } else {
                Role::Owner
            };
            if needs_vacuum && let Ok(conn) = databases.log_in(workspace, owner).await {
                databases
                    .release(workspace, owner, conn, &["VACUUM", "DISCARD ALL"])
                    .await;
            }
            drop(permit);
        }));
    }
}

impl Databases {
    /// Runs `cleanup` and returns the connection to the pool. If the connection is busy or the cleanup
    /// fails, its backend is terminated instead.
    async fn release(
        &self,
        workspace: WorkspaceId,
        role: Role,
        mut conn: PgConn,
        cleanup: &[&str],
    ) {
        let cleaned = run_cleanup(&mut conn, cleanup).await;
        if cleaned.is_err() {
            let pid = conn.pid;
            drop(conn);
            if let Err(error) = with_timeout(self.terminate_backend(workspace, pid)).await {
                tracing::warn!(%error, "cannot end an agent's statement");
            }
        } else if role != Role::Owner {
            self.put_idle(workspace, role, conn);
        }
    }
}

async fn run_cleanup(conn: &mut PgConn, statements: &[&str]) -> Result<(), DbError> {
    let run = async {
        for statement in statements {
            if !conn.is_ready {
                return Err(io::Error::other("a statement is still running").into());
            }
            conn.batch(statement).await?;
        }
        Ok(())
    };
    tokio::time::timeout(CLEANUP_TIMEOUT, run)
        .await
        .map_err(io::Error::from)?
}
