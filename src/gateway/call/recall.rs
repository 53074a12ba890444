//! The stage recall: finds the earlier call that a call repeats or names, and waits for its outcome.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::client_call::ClientCall;
use super::identity::fingerprint;
use crate::approvals::{Approval, approval_required};
use crate::config::Verdict;
use crate::http::{NO_ROOM, offload};
use crate::json::Json;
use crate::mcp::{Failure, FailureCode, Output, Relayed, TaskUse, as_replay};
use crate::stored_calls::{Claim, Found, Identity, Running, SealedResult};
use crate::tool::{CALL_RESULT_TOOL, DEFAULT_CALL_WAIT, WITHDRAW_TOOL, makes_calls};

const MAX_KEY_LEN: usize = 255;
const MIN_POLL_PAUSE: Duration = Duration::from_millis(25);
const MAX_POLL_PAUSE: Duration = Duration::from_millis(500);

pub enum Recalled {
    /// The call is to run. With a key, it has a row now.
    Nothing(Option<Running>),
    /// The earlier call has ended. With no result, its outcome is unknown. Unless it has a key, its row has been taken.
    Ended(Identity, Option<SealedResult>),
    /// The result that gives the client a task for the earlier call.
    Task(Value),
    Withdrawn,
}

/// How a call finds the earlier one.
#[derive(Clone, Copy)]
enum Lookup {
    Key,
    Arguments,
    Id(Uuid),
    /// A held one that it has found by its arguments, and has waited for.
    Awaited(Uuid),
}

impl ClientCall<'_> {
    /// Otherwise PostgreSQL is not asked.
    pub fn may_be_repeat(&self, verdict: Verdict) -> bool {
        self.context.idempotency_key.is_some()
            || matches!(self.call.name, CALL_RESULT_TOOL | WITHDRAW_TOOL)
            || self.may_be_held(verdict)
            || self.is_in_index()
    }

    /// Another replica may have held it a moment ago, which the index does not know yet.
    fn may_be_held(&self, verdict: Verdict) -> bool {
        verdict == Verdict::Ask || (self.agent.table.has_held_calls && makes_calls(self.call.name))
    }

    fn is_in_index(&self) -> bool {
        let calls = &self.context.worker.stored_calls;
        calls.has_lost_calls(self.agent.id)
            && calls.may_be_lost(self.agent.id, fingerprint(self.context, self.call))
    }

    fn named_call(&self) -> Result<Uuid, Failure> {
        let id = self.call.arguments.get("call_id").and_then(Json::as_str);
        id.and_then(|id| id.trim().parse().ok())
            .ok_or_else(no_such_call)
    }

    fn lookup(&self) -> Result<Lookup, Failure> {
        match self.context.idempotency_key {
            _ if self.call.name == CALL_RESULT_TOOL => self.named_call().map(Lookup::Id),
            None => Ok(Lookup::Arguments),
            Some(key) if (1..=MAX_KEY_LEN).contains(&key.len()) => Ok(Lookup::Key),
            Some(_) => Err(Failure::invalid_arguments(format!(
                "an Idempotency-Key is text of 1 to {MAX_KEY_LEN} bytes"
            ))),
        }
    }

    fn approval(&self, id: Uuid) -> Approval {
        Approval {
            id,
            workspace: self.agent.workspace,
        }
    }

    pub async fn recall(&self) -> Result<Recalled, Failure> {
        let identity = self.identity();
        if self.call.name == WITHDRAW_TOOL {
            return self.withdraw(&identity).await;
        }
        let mut lookup = self.lookup()?;
        let deadline = self.deadline(self.agent.table.call_wait.unwrap_or(DEFAULT_CALL_WAIT));
        let mut pause = MIN_POLL_PAUSE;
        let mut is_first_round = true;
        loop {
            let is_recalling = &self.context.state.is_recalling;
            is_recalling.store(true, Relaxed);
            let search = self.search(lookup, identity).await;
            is_recalling.store(false, Relaxed);
            let (earlier, found) = match search? {
                Search::Found(earlier, found) => (earlier, found),
                Search::Nothing(running) => return Ok(Recalled::Nothing(running)),
            };
            if is_first_round && matches!(found, Found::Running { .. }) {
                self.context
                    .worker
                    .note_new_turn(self.agent, self.context.request);
            }
            is_first_round = false;
            let is_open = matches!(found, Found::Running { .. } | Found::Held { .. });
            let demands_task = self.task_use() == Some(TaskUse::Demanded);
            if (is_open || (earlier.is_keyed && demands_task))
                && let Some(created) = self.make_task(earlier.id).await
            {
                return Ok(Recalled::Task(created));
            }
            let was_held = matches!(
                found,
                Found::Held { .. } | Found::Running { was_held: true }
            );
            match found {
                Found::Ended(result) => return Ok(Recalled::Ended(earlier, Some(result))),
                Found::Unknown => return Ok(Recalled::Ended(earlier, None)),
                Found::Running { .. } if Instant::now() > deadline => {
                    return Err(self.still_running(earlier.id));
                }
                Found::Running { .. } => {}
                Found::Held {
                    approval,
                    expires_at,
                } => {
                    let wait = self
                        .deadline(self.agent.approvals.wait)
                        .saturating_duration_since(Instant::now());
                    if !self
                        .context
                        .worker
                        .gate
                        .is_decided_within(self.approval(approval), wait)
                        .await
                    {
                        return Err(self.held(approval_required(approval, expires_at), earlier.id));
                    }
                }
            }
            if matches!(lookup, Lookup::Arguments) && was_held {
                lookup = Lookup::Awaited(earlier.id);
            }
            sleep(pause).await;
            // What this request took now would be lost again.
            if self.is_undeliverable() {
                return Err(Failure::new(
                    FailureCode::Cancelled,
                    "the client cancelled this call; nothing was run",
                ));
            }
            pause = MAX_POLL_PAUSE.min(2 * pause);
        }
    }

    async fn search(&self, lookup: Lookup, identity: Identity) -> Result<Search, Failure> {
        let calls = &self.context.worker.stored_calls;
        let collected = match lookup {
            Lookup::Key => return self.claim(identity).await,
            Lookup::Id(id) => {
                let collected = calls.collect(&identity, Some(id)).await.map_err(not_run)?;
                Some(collected.ok_or_else(no_such_call)?)
            }
            Lookup::Awaited(id) => {
                let collected = calls.collect(&identity, Some(id)).await.map_err(not_run)?;
                Some(collected.ok_or_else(collected_by_another)?)
            }
            Lookup::Arguments => calls.collect_lost(&identity).await.map_err(not_run)?,
        };
        Ok(collected.map_or(Search::Nothing(None), |(earlier, found)| {
            Search::Found(earlier, found)
        }))
    }

    async fn claim(&self, identity: Identity) -> Result<Search, Failure> {
        let claim = self.context.worker.stored_calls.claim(identity).await;
        match claim.map_err(not_run)? {
            Claim::Granted(running) => Ok(Search::Nothing(Some(running))),
            Claim::Taken(found) => Ok(Search::Found(identity, found)),
            Claim::TakenByOtherArguments => Err(Failure::invalid_arguments(
                "this Idempotency-Key was used for another tool or other arguments; nothing was sent",
            )),
            Claim::OverQuota => Err(Failure::new(
                FailureCode::QuotaExceeded,
                "the workspace's `quotas.stored_calls_mb` is used up, so a call with an Idempotency-Key cannot be kept; nothing was sent",
            )),
        }
    }

    async fn withdraw(&self, identity: &Identity) -> Result<Recalled, Failure> {
        let worker = self.context.worker;
        let Some(approval) = worker
            .stored_calls
            .withdraw(identity, self.named_call()?)
            .await?
        else {
            return Err(Failure::not_found(format!(
                "you have no call with this `call_id` that still waits. If it is too late, {CALL_RESULT_TOOL} has its result"
            )));
        };
        worker.gate.withdraw(self.approval(approval)).await?;
        Ok(Recalled::Withdrawn)
    }

    /// The outcome of `earlier`, as its repeat gets it.
    pub async fn replay(
        &self,
        earlier: &Identity,
        sealed: Option<SealedResult>,
    ) -> Result<Output, Failure> {
        let sealed = sealed.ok_or_else(|| outcome_unknown(earlier.is_keyed))?;
        // One that has been taken from its row cannot be refused.
        if !self.context.buffer_permit.allows(sealed.size()) && earlier.is_keyed {
            return Err(Failure::new(FailureCode::Unavailable, NO_ROOM));
        }
        offload::before_copying(sealed.size()).await;
        let result = self.context.worker.stored_calls.open(&sealed);
        let result = result.ok_or_else(|| outcome_unknown(earlier.is_keyed))?;
        let json = as_replay(&result.json).unwrap_or_else(|| result.json.into());
        let outcome = if result.is_error {
            let failure = Failure::new(
                FailureCode::UpstreamError,
                "it repeats an earlier call, which has failed",
            );
            Err(failure.loggable().relaying(Relayed::Result(json)))
        } else {
            Ok(Output::Relayed(json))
        };
        // The agent may have got masks since it was stored.
        match &self.agent.mask {
            Some(mask) => mask.outcome(outcome),
            None => outcome,
        }
    }
}

enum Search {
    Found(Identity, Found),
    Nothing(Option<Running>),
}

pub fn withdrawn() -> Output {
    Output::json(&json!({"withdrawn": true}))
}

fn outcome_unknown(is_keyed: bool) -> Failure {
    let next = if is_keyed {
        "Only a new Idempotency-Key runs it again"
    } else {
        "Repeating it now runs it again"
    };
    let message = format!(
        "this call was sent earlier and was cut off, so it may have acted; nothing was sent now. Find out first whether it has. {next}"
    );
    Failure::new(FailureCode::OutcomeUnknown, message)
}

fn collected_by_another() -> Failure {
    let message = "this call has waited for an identical one, whose outcome another request has got; nothing was sent now. \
        Repeating it now runs it again";
    Failure::new(FailureCode::OutcomeUnknown, message)
}

fn no_such_call() -> Failure {
    Failure::not_found(
        "you have no call with this `call_id`: its result was collected already, or has expired",
    )
}

fn not_run(error: impl Into<Failure>) -> Failure {
    let mut failure = error.into();
    failure.message.insert_str(
        0,
        "this call may repeat an earlier one, so it was not run: ",
    );
    failure
}
