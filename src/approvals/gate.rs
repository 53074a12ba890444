//! Holds a call until a person has approved it.
//!
//! A waiting call holds no database connection. One task watches all the approvals that calls on this replica wait for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::case_store::{CaseStore, NewCase};
use super::{CaseKind, Status};
use crate::config::{self, AgentId, Digest, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::mcp::{Call, Failure, FailureCode};
use crate::store::{CallPool, Store, StoreError, with_timeout};

/// How long a missed notice can keep a call waiting.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A client's request, as its `notifications/cancelled` would name it. With no sessions, that is by its key and its id.
#[derive(Clone, Copy)]
pub struct RequestRef {
    pub digest: Digest,
    pub started: Instant,
}

/// An agent's.
#[derive(Clone, Copy)]
pub struct ApprovalSettings {
    wait: Duration,
    expiry_seconds: u32,
}

impl ApprovalSettings {
    pub fn of(agent: &config::Agent) -> Self {
        Self {
            wait: agent.approval_wait(),
            expiry_seconds: agent.approval_expiry_seconds(),
        }
    }
}

type Verdict = (Status, Option<String>);

pub struct Gate {
    pool: Arc<CallPool>,
    waiting: Mutex<HashMap<Uuid, watch::Sender<Verdict>>>,
    /// A call that gets none is answered at once, so waiting calls cannot crowd out the others.
    waiters: FairLimiter,
    stopping: CancellationToken,
    /// Tells the watcher to look now.
    pub notify: Notify,
}

impl Gate {
    pub fn new(pool: Arc<CallPool>, max_waiters: u64, stopping: CancellationToken) -> Self {
        Self {
            pool,
            waiting: Mutex::default(),
            waiters: FairLimiter::new(max_waiters, Share::All),
            stopping,
            notify: Notify::new(),
        }
    }

    /// Gives the approval of exactly this call. It is not used up before [`Gate::consume`].
    pub async fn approval(
        &self,
        workspace: WorkspaceId,
        agent: AgentId,
        terms: ApprovalSettings,
        call: Call<'_>,
    ) -> Result<Uuid, Failure> {
        let summary = format!(
            "wants to call {} with {}",
            call.name,
            call.arguments.to_json()
        );
        let mut detail = json!({"tool_name": call.name});
        detail["arguments"] = call.arguments.to_value();
        // The answers to a server's questions change what a call does, too.
        call.continuation()
            .for_each(|(key, value)| detail[key] = value.to_value());
        let filing = NewCase {
            agent,
            summary,
            detail,
            lifetime_seconds: terms.expiry_seconds,
        };
        let file = async {
            let mut db = self.pool.acquire().await?;
            Ok::<_, StoreError>(
                CaseStore {
                    workspace,
                    topic: CaseKind::Approval,
                }
                .file(&mut db, filing)
                .await,
            )
        };
        let case = with_timeout(file).await.map_err(refused)??;

        let (id, expires_at) = (case.id, case.expires_at);
        let verdict = if case.status == Status::Pending {
            self.wait(workspace, id, terms.wait).await
        } else {
            (case.status, case.reply)
        };
        let failure = match verdict {
            (Status::Approved, _) => return Ok(id),
            (Status::Used, _) => return Err(used_up(id)),
            (Status::Denied, reason) => {
                // Once the agent has heard of it, a denial stands only a little longer: people change their minds.
                let told = "UPDATE cases SET expires_at = now() + interval '10 minutes'
                    WHERE id = $1 AND expires_at > now() + interval '10 minutes'";
                drop(self.update(told, id).await);
                let why = reason
                    .as_ref()
                    .map(|reason| format!(": {reason}"))
                    .unwrap_or_default();
                let message = format!("a person denied this call, so do not repeat it{why}");
                Failure::new(FailureCode::ApprovalDenied, message).with("reason", reason)
            }
            _ => {
                let message = "a person must approve this call, and has been asked; nothing was run. \
                    Repeat it later with exactly the same arguments, and it will run once it is approved";
                Failure::new(FailureCode::ApprovalRequired, message)
                    .with("expires_at", json!(expires_at))
            }
        };
        Err(failure.with("approval_id", json!(id)))
    }

    /// Of all the calls that race for one approval, on any replica, this lets one through, unless its client has cancelled it.
    pub async fn consume(&self, id: Uuid, request: Option<RequestRef>) -> Result<(), Failure> {
        let take = async {
            let mut db = self.pool.acquire().await?;
            let query = sqlx::query_as(
                "WITH cancelled AS (SELECT FROM cancelled_requests WHERE digest = $2 AND cancelled_at > now() - make_interval(secs => $3)),
                    used AS (UPDATE cases SET status = 'used' WHERE id = $1 AND status = 'approved' AND expires_at > now()
                        AND NOT EXISTS (SELECT FROM cancelled) RETURNING id)
                SELECT EXISTS (SELECT FROM cancelled), EXISTS (SELECT FROM used)",
            );
            let query = query.bind(id).bind(request.map(|request| request.digest.0));
            let age = request.map(|request| request.started.elapsed().as_secs_f64());
            Ok::<_, StoreError>(query.bind(age).fetch_one(&mut *db).await?)
        };
        match with_timeout(take).await.map_err(refused)? {
            (true, _) => Err(Failure::new(
                FailureCode::Cancelled,
                "the client cancelled this call; nothing was run",
            )),
            (false, true) => Ok(()),
            (false, false) => Err(used_up(id)),
        }
    }

    /// Undoes [`Gate::consume`], for a call of which nothing was sent.
    pub async fn give_back(&self, id: Uuid) {
        let give_back = "UPDATE cases SET status = 'approved' WHERE id = $1 AND status = 'used'";
        if let Err(error) = self.update(give_back, id).await {
            tracing::warn!(%error, %id, "cannot keep the approval of a call that was not run");
        }
    }

    /// Keeps a held call from running, on whichever replica it waits. No request lasts as long as this is kept.
    pub async fn cancel(&self, agent: AgentId, request: Digest) -> Result<(), StoreError> {
        let mut db = self.pool.acquire().await?;
        let note = sqlx::query(
            "WITH old AS (DELETE FROM cancelled_requests WHERE digest = ANY(ARRAY(SELECT digest FROM cancelled_requests
                WHERE agent_id = $1 AND digest <> $2 AND cancelled_at < now() - interval '5 minutes' FOR UPDATE SKIP LOCKED)))
            INSERT INTO cancelled_requests (agent_id, digest) VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET cancelled_at = now()",
        );
        with_timeout(note.bind(agent.0).bind(request.0).execute(&mut *db))
            .await
            .map(drop)
    }

    /// Says whether it changed the row.
    async fn update(&self, statement: &'static str, id: Uuid) -> Result<bool, StoreError> {
        let mut db = self.pool.acquire().await?;
        Ok(
            with_timeout(sqlx::query(statement).bind(id).execute(&mut *db))
                .await?
                .rows_affected()
                > 0,
        )
    }

    async fn wait(&self, workspace: WorkspaceId, id: Uuid, patience: Duration) -> Verdict {
        let pending = || (Status::Pending, None);
        if patience.is_zero() {
            return pending();
        }
        let Some(_permit) = self.waiters.try_acquire(workspace) else {
            return pending();
        };
        let mut verdict = self
            .waiting
            .lock()
            .entry(id)
            .or_insert_with(|| watch::Sender::new(pending()))
            .subscribe();
        self.stopping
            .run_until_cancelled(tokio::time::timeout(patience, verdict.changed()))
            .await;
        verdict.borrow().clone()
    }

    /// Wakes the calls whose approvals have been decided.
    pub async fn watch(self: Arc<Self>, store: Store) {
        loop {
            drop(tokio::time::timeout(CHECK_INTERVAL, self.notify.notified()).await);
            let ids: Vec<_> = {
                let mut waiting = self.waiting.lock();
                waiting.retain(|_, calls| !calls.is_closed());
                waiting.keys().copied().collect()
            };
            if ids.is_empty() {
                continue;
            }
            let query = sqlx::query_as(
                "SELECT id, status, reply FROM cases WHERE id = ANY($1) AND status <> 'pending'",
            );
            for (id, status, reason) in with_timeout(query.bind(ids).fetch_all(&store.pool))
                .await
                .unwrap_or_default()
            {
                self.waiting
                    .lock()
                    .remove(&id)
                    .map(|calls| calls.send_replace((status, reason)));
            }
        }
    }
}

fn refused(error: StoreError) -> Failure {
    let mut failure = Failure::from(error);
    failure
        .message
        .insert_str(0, "this call needs approval, so it was not run: ");
    failure
}

fn used_up(id: Uuid) -> Failure {
    let message = "an identical call has just used up this approval, so this one was not run. \
        Repeat it only if it must run a second time, which needs a new approval";
    Failure::new(FailureCode::ApprovalRequired, message)
        .with("approval_id", Value::from(id.to_string()))
}
