//! One transaction in a workspace's database, under a deadline and a quota. Dropping it undoes it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::values::{Entry, LOOKUP, Types};
use super::wire::{Caps, MAX_MESSAGE_LEN, PgConn, Shape};
use super::{Databases, DbError, Role};
use crate::config::WorkspaceId;
use crate::http::OwnedPermit;
use crate::store::with_timeout;

const STATEMENT: &str = "toolgate";
const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// What freeing space may itself take, in a database that is full.
const SLACK: i64 = 1 << 20;
const CLEANING_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct TransactionOptions {
    pub workspace: WorkspaceId,
    pub role: Role,
    pub timeout: Duration,
    /// `None` for a transaction that only reads.
    pub quota_mb: Option<u32>,
    /// It may be what makes room, as a delete or a migration may.
    pub may_free: bool,
}

pub struct Rows {
    pub rows: Vec<Value>,
    /// Of a write, all that it changed.
    pub count: u64,
    pub is_cut: bool,
}

impl Rows {
    pub fn into_json(self) -> Value {
        let mut result = json!({"row_count": self.count, "truncated": self.is_cut});
        if self.is_cut {
            let (shown, most) = (self.rows.len(), MAX_MESSAGE_LEN >> 20);
            result["note"] = format!(
                "Only the first {shown} rows are shown: there are more, or they pass {most} MB. Filter, page, aggregate, or select less."
            )
            .into();
        }
        result["rows"] = self.rows.into();
        result
    }
}

pub struct Transaction {
    wire: Option<PgConn>,
    watch: Watch,
    permit: Option<OwnedPermit>,
    needs_vacuum: bool,
}

struct Watch {
    databases: Arc<Databases>,
    terms: TransactionOptions,
    deadline: Instant,
    /// In bytes.
    size_limit: Option<i64>,
}

impl Watch {
    async fn check_size(&self) -> Result<(), DbError> {
        match self.size_limit.zip(self.terms.quota_mb) {
            Some((limit, quota))
                if with_timeout(self.databases.size(self.terms.workspace)).await? > limit =>
            {
                Err(DbError::Quota(quota))
            }
            _ => Ok(()),
        }
    }

    async fn over<T>(&self, work: impl Future<Output = Result<T, DbError>>) -> Result<T, DbError> {
        let outgrown = async {
            loop {
                tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
                if let Err(error) = self.check_size().await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(self.deadline) => Err(DbError::Timeout(self.terms.timeout.as_secs())),
            outcome = work => outcome,
            error = outgrown => Err(error),
        }
    }
}

impl Databases {
    pub async fn begin(
        self: &Arc<Self>,
        terms: TransactionOptions,
    ) -> Result<Transaction, DbError> {
        let TransactionOptions {
            workspace, role, ..
        } = terms;
        let permit = self.acquire_permit(workspace).await?;
        let begin = if terms.quota_mb.is_some() {
            "BEGIN"
        } else {
            "BEGIN READ ONLY"
        };
        let wire = loop {
            let idle = self.take_idle(workspace, role);
            let is_reused = idle.is_some();
            let mut wire = match idle {
                Some(wire) => wire,
                None => Box::pin(self.connect(workspace, role)).await?,
            };
            match tokio::time::timeout(super::LOGIN_TIME, wire.batch(begin)).await {
                Ok(Ok(())) => break wire,
                // The server may have ended an idle one.
                Ok(Err(_)) if is_reused => {}
                Ok(Err(error)) => return Err(error),
                Err(elapsed) => return Err(std::io::Error::from(elapsed).into()),
            }
        };
        let watch = Watch {
            databases: Arc::clone(self),
            terms,
            deadline: Instant::now() + terms.timeout,
            size_limit: None,
        };
        let mut transaction = Transaction {
            wire: Some(wire),
            watch,
            permit: Some(permit),
            needs_vacuum: false,
        };
        if let Some(quota_mb) = terms.quota_mb.filter(|quota| *quota < u32::MAX) {
            // A full database may be changed while it does not grow. But an undone write leaves its pages until a vacuum,
            // so there is a point past which nothing is tried.
            let (quota, size) = (
                i64::from(quota_mb) << 20,
                with_timeout(self.size(workspace)).await?,
            );
            if size > 2 * quota + (256 << 20) {
                transaction.needs_vacuum = true;
                return Err(DbError::Quota(quota_mb));
            }
            transaction.needs_vacuum = terms.may_free && size > quota - SLACK;
            transaction.watch.size_limit =
                Some(quota.max(size + if terms.may_free { SLACK } else { 0 }));
        }
        Ok(transaction)
    }
}

impl Transaction {
    fn parts(&mut self) -> Result<(&mut PgConn, &Watch), DbError> {
        let wire = self.wire.as_mut().filter(|wire| wire.is_ready);
        Ok((
            wire.ok_or_else(|| std::io::Error::other("an earlier result was too large"))?,
            &self.watch,
        ))
    }

    fn noting<T>(&mut self, outcome: Result<T, DbError>) -> Result<T, DbError> {
        self.needs_vacuum |= matches!(outcome, Err(DbError::Quota(_)));
        outcome
    }

    /// Our own statements, any number of them.
    pub async fn batch(&mut self, sql: &str) -> Result<(), DbError> {
        let (wire, watch) = self.parts()?;
        let outcome = watch.over(wire.batch(sql)).await;
        self.noting(outcome)
    }

    /// Exactly one statement. Each of `params` takes the type that PostgreSQL finds for its place.
    pub async fn query(
        &mut self,
        sql: &str,
        params: &[Value],
        max_rows: usize,
    ) -> Result<Rows, DbError> {
        Ok(self
            .query_each(sql, &[params], max_rows)
            .await?
            .swap_remove(0))
    }

    /// The same, once for each set of parameters.
    pub async fn query_each(
        &mut self,
        sql: &str,
        sets: &[impl AsRef<[Value]> + Sync],
        max_rows: usize,
    ) -> Result<Vec<Rows>, DbError> {
        let (wire, watch) = self.parts()?;
        let caps = Caps {
            rows: max_rows,
            finishes: watch.terms.quota_mb.is_some(),
        };
        let run = async {
            let shape = wire.prepare(STATEMENT, sql).await?;
            let (types, mut results) = (look_up(wire, &shape).await?, Vec::new());
            for params in sets {
                results.push(execute(wire, &shape, &types, params.as_ref(), caps).await?);
            }
            Ok(results)
        };
        let outcome = watch.over(run).await;
        self.noting(outcome)
    }

    pub async fn commit(mut self) -> Result<(), DbError> {
        // Deferred triggers write too, so they run before the size is taken.
        self.batch("SET CONSTRAINTS ALL IMMEDIATE").await?;
        let fits = self.watch.check_size().await;
        self.noting(fits)?;
        self.batch("COMMIT").await
    }
}

async fn execute(
    wire: &mut PgConn,
    shape: &Shape,
    types: &Types,
    params: &[Value],
    caps: Caps,
) -> Result<Rows, DbError> {
    if shape.params.len() != params.len() {
        return Err(DbError::Invalid(format!(
            "the statement takes {} parameters, and {} were given",
            shape.params.len(),
            params.len()
        )));
    }
    let params: Vec<_> = params
        .iter()
        .zip(&shape.params)
        .map(|(value, id)| types.to_text(value, *id))
        .collect();
    let fetched = wire.execute(STATEMENT, &params, caps).await?;

    let mut taken = HashSet::new();
    let names: Vec<_> = Vec::from_iter(shape.columns.iter().map(|(name, _)| {
        let mut spellings =
            std::iter::once(name.clone()).chain((2..).map(|count| format!("{name}_{count}")));
        spellings
            .find(|spelling| taken.insert(spelling.clone()))
            .unwrap_or_default()
    }));
    let (mut room, whole) = (MAX_MESSAGE_LEN.cast_signed(), fetched.rows.len());
    let rows = fetched.rows.into_iter().map_while(|cells| {
        let mut row = Map::new();
        for ((name, (_, id)), cell) in names.iter().zip(&shape.columns).zip(cells) {
            room -= (name.len() + cell.as_ref().map_or(0, |cell| cell.len())).cast_signed();
            row.insert(
                name.clone(),
                cell.map_or(Value::Null, |cell| {
                    types.to_json(&String::from_utf8_lossy(&cell), *id, &mut room)
                }),
            );
        }
        (room > 0).then_some(row.into())
    });
    let rows: Vec<_> = rows.collect();
    let count = if caps.finishes {
        fetched.count
    } else {
        rows.len() as u64
    };
    Ok(Rows {
        is_cut: fetched.is_cut || rows.len() < whole,
        rows,
        count,
    })
}

async fn look_up(wire: &mut PgConn, shape: &Shape) -> Result<Types, DbError> {
    let ids = shape
        .params
        .iter()
        .chain(shape.columns.iter().map(|(_, id)| id))
        .filter(|id| Types::needs_lookup(**id));
    let ids: Vec<_> = HashSet::<_>::from_iter(ids)
        .into_iter()
        .map(ToString::to_string)
        .collect();
    if ids.is_empty() {
        return Ok(Types::default());
    }
    wire.prepare("", LOOKUP).await?;
    let found = wire
        .execute(
            "",
            &[Some(format!("{{{}}}", ids.join(",")))],
            Caps {
                rows: 10_000,
                finishes: true,
            },
        )
        .await?;
    Ok(found
        .rows
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| serde_json::from_slice::<Entry>(&entry).ok())
        .collect())
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let (Some(wire), permit, needs_vacuum) =
            (self.wire.take(), self.permit.take(), self.needs_vacuum)
        else {
            return;
        };
        let (
            databases,
            TransactionOptions {
                workspace, role, ..
            },
        ) = (Arc::clone(&self.watch.databases), self.watch.terms);
        self.watch.databases.runtime.spawn(async move {
            databases
                .release(workspace, role, wire, &["ROLLBACK", "DISCARD ALL"])
                .await;
            let keeper = if role == Role::Memory {
                role
            } else {
                Role::Owner
            };
            if needs_vacuum && let Ok(wire) = databases.log_in(workspace, keeper).await {
                databases
                    .release(workspace, keeper, wire, &["VACUUM", "DISCARD ALL"])
                    .await;
            }
            drop(permit);
        });
    }
}

impl Databases {
    /// Runs `last` and keeps the connection. If it is busy or that fails, its backend is ended.
    async fn release(&self, workspace: WorkspaceId, role: Role, mut wire: PgConn, last: &[&str]) {
        let clean = async {
            for statement in last {
                if !wire.is_ready || wire.batch(statement).await.is_err() {
                    return false;
                }
            }
            true
        };
        if tokio::time::timeout(CLEANING_TIME, clean).await != Ok(true) {
            let pid = wire.pid;
            drop(wire);
            if let Err(error) = with_timeout(self.end_backend(workspace, pid)).await {
                tracing::warn!(%error, "cannot end an agent's statement");
            }
        } else if role != Role::Owner {
            self.put_idle(workspace, role, wire);
        }
    }
}
