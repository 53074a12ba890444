//! Holds a call until a person has approved it.
//!
//! A waiting call holds no database connection. One task polls all the approvals that calls on this replica wait for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::case_store::{CaseStore, NewCase};
use super::{Approval, CHANNEL, Case, CaseKind, Outcome, Status, outcome};
use crate::config::{self, AgentId, Digest, UserId, WorkspaceId};
use crate::http::{FairLimiter, Share};
use crate::mcp::{Call, Failure, FailureCode, Suspension};
use crate::store::{CallPool, QUERY_TIMEOUT, Store, StoreError, with_timeout};
use crate::stored_calls::{self, RequestRef};

/// How long a missed notification can keep a call waiting.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// One agent's settings.
#[derive(Clone, Copy)]
pub struct ApprovalSettings {
    pub wait: Duration,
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

/// A call that needs approval.
pub struct ApprovalRequest<'a> {
    pub workspace: WorkspaceId,
    pub agent: AgentId,
    pub user: Option<UserId>,
    pub call: Call<'a>,
    pub settings: ApprovalSettings,
    /// The approval that the call was held for, if it is being resumed. It then runs on no other.
    pub held_for: Option<Uuid>,
    /// It is certainly no repeat of an identical call. So if that has used its approval up, it asks for another.
    pub is_distinct: bool,
}

#[derive(Clone)]
struct Decision {
    status: Status,
    reason: Option<String>,
}

impl Decision {
    const PENDING: Self = Self {
        status: Status::Pending,
        reason: None,
    };
}

pub struct Gate {
    pool: Arc<CallPool>,
    waiting: Mutex<HashMap<Uuid, watch::Sender<Decision>>>,
    /// A call that gets no permit does not wait, so waiting calls cannot crowd out the others.
    waiters: FairLimiter,
    stopping: CancellationToken,
    /// Makes [`Gate::watch`] poll now.
    pub notify: Notify,
}

impl Gate {
    pub fn new(pool: Arc<CallPool>, max_waiters: u64, stopping: CancellationToken) -> Self {
        Self {
            pool,
            waiting: Mutex::default(),
            waiters: FairLimiter::new(max_waiters, Share::Proportional),
            stopping,
            notify: Notify::new(),
        }
    }

    /// Returns the approval of exactly this call. It is not used up before [`Gate::consume`].
    pub async fn approval(&self, request: ApprovalRequest<'_>) -> Result<Approval, Failure> {
        let ApprovalRequest {
            workspace,
            settings,
            ..
        } = request;
        let case = timeout(QUERY_TIMEOUT, self.case_of(&request))
            .await
            .unwrap_or_else(|_| Err(not_run(StoreError::Timeout)))?;
        let approval = Approval {
            id: case.id,
            workspace,
        };
        let decision = match case.status {
            Status::Pending => self.wait(approval, settings.wait).await,
            status => Decision {
                status,
                reason: case.reply,
            },
        };
        let failure = match decision.status {
            Status::Approved => return Ok(approval),
            Status::Used => return Err(used_up(approval, request.is_distinct)),
            Status::Denied => {
                // Once the agent knows of a denial, it lasts only a little longer: people change their minds.
                let shorten = "UPDATE cases SET expires_at = now() + interval '10 minutes'
                    WHERE id = $1 AND expires_at > now() + interval '10 minutes'";
                let _ = self.update(shorten, approval).await;
                denied(decision.reason)
            }
            Status::Withdrawn => Failure::new(
                FailureCode::Cancelled,
                "this call was withdrawn, so it was not run",
            ),
            Status::Expired => Failure::new(
                FailureCode::ApprovalDenied,
                "this call's approval has expired, so it was not run",
            ),
            _ => {
                let mut failure = approval_required(approval.id, case.expires_at);
                failure.suspension = Some(Box::new(Suspension {
                    approval: approval.id,
                    frames: Vec::new(),
                }));
                failure
            }
        };
        Err(failure.with("approval_id", json!(approval.id)))
    }

    async fn case_of(&self, request: &ApprovalRequest<'_>) -> Result<Case, Failure> {
        let mut db = self
            .pool
            .acquire(request.workspace)
            .await
            .map_err(not_run)?;
        let cases = CaseStore {
            workspace: request.workspace,
            kind: CaseKind::Approval,
        };
        let new_case = new_case(request);
        if let Some(id) = request.held_for {
            let case = cases.find(&mut *db, &id.to_string()).await?;
            let case = case
                .filter(|case| case.fingerprint == new_case.fingerprint().0)
                .ok_or_else(|| {
                    Failure::new(
                        FailureCode::Cancelled,
                        "the tool has changed since this call was held, so it was not run",
                    )
                })?;
            if case.status != Status::Used || !request.is_distinct {
                return Ok(case);
            }
        }
        cases.create(&mut db, new_case).await
    }

    /// Of all the calls that race for one approval, on any replica, this lets one through, unless its client has cancelled it.
    pub async fn consume(
        &self,
        approval: Approval,
        request: Option<RequestRef>,
        is_distinct: bool,
    ) -> Result<(), Failure> {
        let query = sqlx::query_as(
            "WITH cancelled AS (SELECT FROM cancelled_requests WHERE digest = $2 AND cancelled_at > now() - make_interval(secs => $3)),
                used AS (UPDATE cases SET status = 'used', outcome = NULL, error_code = NULL, ended_at = NULL
                    WHERE id = $1 AND status = 'approved' AND expires_at > now()
                    AND NOT EXISTS (SELECT FROM cancelled) RETURNING id)
            SELECT EXISTS (SELECT FROM cancelled), EXISTS (SELECT FROM used)",
        );
        let consume = async {
            let mut db = self.pool.acquire(approval.workspace).await?;
            let query = query
                .bind(approval.id)
                .bind(request.map(|request| request.digest.0))
                .bind(request.map(|request| request.started.elapsed().as_secs_f64()));
            query.fetch_one(&mut *db).await.map_err(StoreError::from)
        };
        let (is_cancelled, is_consumed): (bool, bool) =
            with_timeout(consume).await.map_err(not_run)?;
        if is_cancelled {
            return Err(Failure::new(
                FailureCode::Cancelled,
                "the client cancelled this call; nothing was run",
            ));
        }
        if !is_consumed {
            return Err(used_up(approval, is_distinct));
        }
        Ok(())
    }

    /// Undoes [`Gate::consume`], for a call of which nothing was sent.
    pub async fn give_back(&self, approval: Approval) {
        let give_back = "UPDATE cases SET status = 'approved' WHERE id = $1 AND status = 'used'";
        if let Err(error) = self.update(give_back, approval).await {
            tracing::warn!(%error, id = %approval.id, "cannot keep the approval of a call that was not run");
        }
    }

    pub async fn record_outcome(
        &self,
        approval: Approval,
        outcome: Outcome,
        code: Option<FailureCode>,
    ) {
        let record = async {
            let mut db = self.pool.acquire(approval.workspace).await?;
            with_timeout(outcome::record(&mut db, approval, outcome, code)).await
        };
        if let Err(error) = record.await {
            tracing::warn!(%error, id = %approval.id, "cannot note how an approved call has ended");
        }
    }

    /// For a held call that has ended. If it has not used its approval, that says that it was not run.
    pub async fn record_if_unused(&self, approval: Approval, code: Option<FailureCode>) {
        self.record_outcome(approval, Outcome::NotRun, code).await;
    }

    /// For an approval whose call has been withdrawn. It stays if another held call waits for it too.
    pub async fn withdraw(&self, approval: Approval) -> Result<(), StoreError> {
        let mut db = self.pool.acquire(approval.workspace).await?;
        let update = sqlx::query(
            "UPDATE cases SET status = 'withdrawn', decided_at = coalesce(decided_at, now())
            WHERE id = $1 AND status IN ('pending', 'approved')
                AND NOT EXISTS (SELECT FROM stored_calls WHERE approval_id = $1 AND NOT is_cancelled
                    AND (request IS NOT NULL OR running_until > now()))
            RETURNING pg_notify($2, '')",
        );
        with_timeout(update.bind(approval.id).bind(CHANNEL).execute(&mut *db)).await?;
        Ok(())
    }

    /// Returns whether it was decided within `limit`.
    pub async fn is_decided_within(&self, approval: Approval, limit: Duration) -> bool {
        self.wait(approval, limit).await.status != Status::Pending
    }

    /// Keeps a held call from running, on whichever replica it waits, and tells that of a running one. No request lasts as long as this is kept.
    pub async fn cancel(
        &self,
        workspace: WorkspaceId,
        agent: AgentId,
        request: Digest,
    ) -> Result<(), StoreError> {
        let mut db = self.pool.acquire(workspace).await?;
        let insert = sqlx::query(
            "WITH old AS (DELETE FROM cancelled_requests WHERE digest = ANY(ARRAY(SELECT digest FROM cancelled_requests
                WHERE agent_id = $1 AND digest <> $2 AND cancelled_at < now() - interval '5 minutes' FOR UPDATE SKIP LOCKED)))
            INSERT INTO cancelled_requests (agent_id, digest) VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET cancelled_at = now()
            RETURNING pg_notify($3, '')",
        );
        with_timeout(
            insert
                .bind(agent.0)
                .bind(request.0)
                .bind(stored_calls::CHANNEL)
                .execute(&mut *db),
        )
        .await?;
        Ok(())
    }

    async fn update(&self, statement: &'static str, approval: Approval) -> Result<(), StoreError> {
        let mut db = self.pool.acquire(approval.workspace).await?;
        with_timeout(sqlx::query(statement).bind(approval.id).execute(&mut *db)).await?;
        Ok(())
    }

    async fn wait(&self, approval: Approval, limit: Duration) -> Decision {
        if limit.is_zero() {
            return Decision::PENDING;
        }
        let Some(_permit) = self.waiters.try_acquire(approval.workspace) else {
            return Decision::PENDING;
        };
        let mut decision = self
            .waiting
            .lock()
            .entry(approval.id)
            .or_insert_with(|| watch::Sender::new(Decision::PENDING))
            .subscribe();
        let decided = timeout(limit, decision.changed());
        self.stopping.run_until_cancelled(decided).await;
        decision.borrow().clone()
    }

    /// Wakes the calls whose approvals have been decided.
    pub async fn watch(self: Arc<Self>, store: Store) {
        loop {
            let _ = timeout(POLL_INTERVAL, self.notify.notified()).await;
            let ids = self.awaited_ids();
            if ids.is_empty() {
                continue;
            }
            let query = sqlx::query_as(
                "SELECT id, status, reply FROM cases WHERE id = ANY($1) AND status <> 'pending'",
            );
            let decided = with_timeout(query.bind(ids).fetch_all(&store.pool)).await;
            for (id, status, reason) in decided.unwrap_or_default() {
                if let Some(calls) = self.waiting.lock().remove(&id) {
                    calls.send_replace(Decision { status, reason });
                }
            }
        }
    }

    fn awaited_ids(&self) -> Vec<Uuid> {
        let mut waiting = self.waiting.lock();
        waiting.retain(|_, calls| !calls.is_closed());
        waiting.keys().copied().collect()
    }
}

pub fn approval_required(approval: Uuid, expires_at: DateTime<Utc>) -> Failure {
    let message = "a person must approve this call, and has been asked; nothing was run. \
        Repeat it later with exactly the same arguments, and it will run once it is approved";
    Failure::new(FailureCode::ApprovalRequired, message)
        .with("expires_at", json!(expires_at))
        .with("approval_id", json!(approval))
}

fn new_case(request: &ApprovalRequest<'_>) -> NewCase {
    let ApprovalRequest {
        agent,
        user,
        settings,
        call,
        ..
    } = *request;
    let arguments = call.arguments.to_json();
    let mut detail = json!({"tool_name": call.name});
    detail["arguments"] = call.arguments.to_value();
    // The replies to a server's questions change what a call does, too.
    for (key, value) in call.continuation() {
        detail[key] = value.to_value();
    }
    NewCase {
        agent,
        user,
        summary: format!("wants to call {} with {arguments}", call.name),
        detail,
        lifetime_seconds: settings.expiry_seconds,
    }
}

fn not_run(error: StoreError) -> Failure {
    let mut failure = Failure::from(error);
    failure
        .message
        .insert_str(0, "this call needs approval, so it was not run: ");
    failure
}

fn denied(reason: Option<String>) -> Failure {
    let mut message = String::from("a person denied this call, so do not repeat it");
    if let Some(reason) = &reason {
        message.push_str(": ");
        message.push_str(reason);
    }
    Failure::new(FailureCode::ApprovalDenied, message).with("reason", reason)
}

fn used_up(approval: Approval, is_distinct: bool) -> Failure {
    let message = "an identical call has just used up this approval, so this one was not run. \
        If the result of that call has not reached you, a repeat gets it. Otherwise a repeat asks for a new approval";
    let mut failure = Failure::new(FailureCode::ApprovalRequired, message);
    failure.is_stale = is_distinct;
    failure.with("approval_id", json!(approval.id))
}
