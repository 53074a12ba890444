//! Keeps a call's outcome for its caller, and gives that of an earlier call to its repeat.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use uuid::Uuid;

use super::context::CallContext;
use super::identity::{fingerprint, identify};
use crate::gateway::detach::has_caller_left;
use crate::http::{NO_ROOM, offload};
use crate::json::Json;
use crate::mcp::{Call, Delivery, Failure, FailureCode, Output, Relayed, as_replay};
use crate::stored_calls::{Claim, Ending, Found, Identity, Running, SealedResult, StoredResult};
use crate::tool::{Agent, CALL_RESULT_TOOL, DEFAULT_CALL_WAIT, Event};

const MAX_KEY_LEN: usize = 255;
const MIN_POLL_PAUSE: Duration = Duration::from_millis(25);
const MAX_POLL_PAUSE: Duration = Duration::from_millis(500);
/// How long a response waits for its result to be stored, so that a repeat finds that even after a crash.
const STORE_WAIT: Duration = Duration::from_secs(2);

/// A write that is dropped after it was sent never gets to [`StoredCall::keep`], so the drop keeps it as unknown.
pub struct StoredCall<'a> {
    context: CallContext<'a>,
    agent: &'a Agent,
    call: Call<'a>,
    /// Its own row, if it has one.
    running: Option<Box<Running>>,
    /// The earlier call whose row it has taken. If its own response is lost too, that row is put back.
    collected: Option<Box<Identity>>,
    stage: Stage,
    is_replay: bool,
}

#[derive(PartialEq)]
enum Stage {
    Open,
    /// Its client has left, or has cancelled it.
    Lost,
    /// Its outcome is that of an earlier call, which is no longer stored.
    Collected,
    /// Its client has been told that it is still running.
    Detached,
    Ended,
}

/// How a call finds the earlier one.
#[derive(Clone, Copy)]
enum Lookup {
    Key(Identity),
    Arguments(Identity),
    Id(Uuid),
}

impl<'a> StoredCall<'a> {
    pub fn new(context: CallContext<'a>, agent: &'a Agent, call: Call<'a>) -> Self {
        let is_clients = context.is_from_client && call.is_for_tool;
        let stage = if is_clients {
            Stage::Open
        } else {
            Stage::Ended
        };
        Self {
            context,
            agent,
            call,
            running: None,
            collected: None,
            stage,
            is_replay: false,
        }
    }

    pub fn is_replay(&self) -> bool {
        self.is_replay
    }

    pub fn vendors_key(&self) -> Option<Uuid> {
        self.context.idempotency_key?;
        Some(self.running.as_ref()?.id)
    }

    /// The output of the earlier call that this one repeats. With `None`, this one is to run.
    pub async fn recall(&mut self) -> Result<Option<Output>, Failure> {
        if self.stage != Stage::Open || self.running.is_some() {
            return Ok(None);
        }
        let calls = &self.context.worker.stored_calls;
        let may_be_repeat = self.context.idempotency_key.is_some()
            || self.call.name == CALL_RESULT_TOOL
            || (calls.has_lost_calls(self.agent.id)
                && calls.may_be_lost(self.agent.id, fingerprint(self.context, self.call)));
        if !may_be_repeat {
            return Ok(None);
        }
        Box::pin(
            self.context
                .request
                .request_id
                .scope(self.wait_for_earlier()),
        )
        .await
    }

    fn lookup(&self) -> Result<Lookup, Failure> {
        if self.call.name == CALL_RESULT_TOOL {
            let id = self.call.arguments.get("call_id").and_then(Json::as_str);
            return id
                .and_then(|id| id.trim().parse().ok())
                .map(Lookup::Id)
                .ok_or_else(no_such_call);
        }
        let identity = identify(self.context, self.agent, self.call);
        match self.context.idempotency_key {
            None => Ok(Lookup::Arguments(identity)),
            Some(key) if (1..=MAX_KEY_LEN).contains(&key.len()) => Ok(Lookup::Key(identity)),
            Some(_) => Err(Failure::invalid_arguments(format!(
                "an Idempotency-Key is text of 1 to {MAX_KEY_LEN} bytes"
            ))),
        }
    }

    async fn wait_for_earlier(&mut self) -> Result<Option<Output>, Failure> {
        let lookup = self.lookup()?;
        let deadline = self.deadline(self.agent.table.call_wait.unwrap_or(DEFAULT_CALL_WAIT));
        let mut pause = MIN_POLL_PAUSE;
        loop {
            let is_recalling = &self.context.state.is_recalling;
            is_recalling.store(true, Relaxed);
            let found = self.find(lookup).await;
            is_recalling.store(false, Relaxed);
            match found? {
                None => return Ok(None),
                Some(Found::Running(id)) if Instant::now() > deadline => {
                    return Err(self.still_running(id));
                }
                Some(Found::Running(_)) => sleep(pause).await,
                Some(Found::Unknown) => return Err(outcome_unknown(lookup)),
                Some(Found::Ended(result)) => {
                    self.is_replay = true;
                    return self.replay(result, lookup).await.map(Some);
                }
            }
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

    async fn find(&mut self, lookup: Lookup) -> Result<Option<Found>, Failure> {
        let calls = &self.context.worker.stored_calls;
        let collected = match lookup {
            Lookup::Key(identity) => return self.claim(identity).await,
            Lookup::Arguments(identity) => calls.collect_lost(&identity).await.map_err(not_run)?,
            Lookup::Id(id) => {
                let identity = identify(self.context, self.agent, self.call);
                let collected = calls.collect(&identity, Some(id)).await.map_err(not_run)?;
                Some(collected.ok_or_else(no_such_call)?)
            }
        };
        let Some((earlier, found)) = collected else {
            return Ok(None);
        };
        if !earlier.is_keyed && !matches!(found, Found::Running(_)) {
            self.stage = Stage::Collected;
            self.collected = Some(Box::new(earlier));
        }
        Ok(Some(found))
    }

    async fn replay(&self, sealed: SealedResult, lookup: Lookup) -> Result<Output, Failure> {
        // One that has been taken from its row cannot be refused.
        if !self.context.buffer_permit.allows(sealed.size()) && self.stage != Stage::Collected {
            return Err(Failure::new(FailureCode::Unavailable, NO_ROOM));
        }
        offload::before_copying(sealed.size()).await;
        let result = self
            .context
            .worker
            .stored_calls
            .open(&sealed)
            .ok_or_else(|| outcome_unknown(lookup))?;
        let json = as_replay(&result.json).unwrap_or_else(|| result.json.into());
        if !result.is_error {
            return Ok(Output::Relayed(json));
        }
        let failure = Failure::new(
            FailureCode::UpstreamError,
            "it repeats an earlier call, which has failed",
        );
        Err(failure.loggable().relaying(Relayed::Result(json)))
    }

    async fn claim(&mut self, identity: Identity) -> Result<Option<Found>, Failure> {
        match self
            .context
            .worker
            .stored_calls
            .claim(identity)
            .await
            .map_err(not_run)?
        {
            Claim::Granted(running) => {
                self.running = Some(Box::new(running));
                Ok(None)
            }
            Claim::Taken(found) => Ok(Some(found)),
            Claim::TakenByOtherArguments => Err(Failure::invalid_arguments(
                "this Idempotency-Key was used for another tool or other arguments; nothing was sent",
            )),
            Claim::OverQuota => Err(Failure::new(
                FailureCode::QuotaExceeded,
                "the workspace's `quotas.stored_calls_mb` is used up, so a call with an Idempotency-Key cannot be kept; nothing was sent",
            )),
        }
    }

    /// Runs `work`. As soon as its response can no longer be delivered, a repeat finds the call, and waits for it.
    pub async fn watch<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> T {
        if self.stage != Stage::Open {
            return work.await;
        }
        tokio::select! {
            biased;
            outcome = &mut work => return outcome,
            () = self.undeliverable() => {
                self.stage = Stage::Lost;
                self.store_if_write();
            }
            () = self.overdue() => Box::pin(self.detach()).await,
        }
        work.await
    }

    fn is_undeliverable(&self) -> bool {
        let request = self.context.request;
        let cancellations = &self.context.worker.stored_calls.cancellations;
        has_caller_left()
            || (request.is_cancellable()
                && cancellations.has(self.agent.id, || request.reference()))
    }

    async fn undeliverable(&self) {
        let request = self.context.request;
        let left = poll_fn(|_| {
            if has_caller_left() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        if !request.is_cancellable() {
            return left.await;
        }
        let cancellations = &self.context.worker.stored_calls.cancellations;
        tokio::select! {
            biased;
            () = left => {}
            () = cancellations.wait_for(self.agent.id, || request.reference()) => {}
        }
    }

    fn deadline(&self, wait: Duration) -> Instant {
        Instant::from_std(self.context.request.started) + wait
    }

    /// Its client is about to give up. The time that the client itself takes to answer questions does not count.
    async fn overdue(&self) {
        let Some((wait, peer)) = self.agent.table.call_wait.zip(self.context.peer) else {
            return pending().await;
        };
        while Instant::now() < self.deadline(wait) + peer.waited() {
            Box::pin(sleep_until(self.deadline(wait) + peer.waited())).await;
        }
    }

    /// With no row, a repeat would run the call again. So its client is then left to wait.
    async fn detach(&mut self) {
        self.store();
        let Some(running) = &mut self.running else {
            return;
        };
        let Ok(Ok(true)) = timeout(STORE_WAIT, &mut running.inserted).await else {
            return;
        };
        if let Some((running, peer)) = self.running.as_ref().zip(self.context.peer) {
            let result = serde_json::from_slice(&self.still_running(running.id).to_result())
                .unwrap_or_default();
            let _ = peer.events.send(Event::Detached { result }).await;
            self.stage = Stage::Detached;
        }
    }

    fn store_if_write(&mut self) {
        if self.stage == Stage::Collected || !self.agent.table.is_read_only(self.call.name) {
            self.store();
        }
    }

    fn store(&mut self) {
        if self.running.is_none() {
            let identity = match &self.collected {
                Some(earlier) => **earlier,
                None => identify(self.context, self.agent, self.call),
            };
            self.running = self
                .context
                .worker
                .stored_calls
                .keep_lost(identity)
                .map(Box::new);
        }
    }

    fn has_outcome_to_keep(&self) -> bool {
        match self.stage {
            Stage::Open | Stage::Lost => self.context.state.sent.get(),
            Stage::Collected => true,
            Stage::Detached | Stage::Ended => false,
        }
    }

    /// For a call that has been recorded.
    pub async fn keep(&mut self, outcome: Result<&Output, &Failure>) {
        if self.is_undeliverable() {
            if self.has_outcome_to_keep() {
                self.store_if_write();
            }
        } else if let Some(running) = self
            .running
            .take_if(|running| self.stage == Stage::Open && !running.is_keyed)
        {
            drop(running.end(Ending::Discarded));
        }
        let was_open = matches!(self.stage, Stage::Open | Stage::Lost);
        self.stage = Stage::Ended;
        if let Some(running) = self.running.take() {
            let may_run_again = was_open || running.is_keyed;
            Box::pin(end(*running, outcome, may_run_again)).await;
        }
    }

    fn still_running(&self, id: Uuid) -> Failure {
        let mut message = String::from(
            "the call is still running. Get its result by repeating it exactly, which does not run it again",
        );
        if self.agent.table.tools.contains_key(CALL_RESULT_TOOL) && !id.is_nil() {
            message.push_str(&format!(", or with {CALL_RESULT_TOOL}"));
        }
        Failure::new(FailureCode::StillRunning, message)
            .with("call_id", json!((!id.is_nil()).then_some(id)))
    }
}

impl Drop for StoredCall<'_> {
    fn drop(&mut self) {
        if self.has_outcome_to_keep() {
            self.store_if_write();
        } else if let Some(running) = self
            .running
            .take_if(|_| matches!(self.stage, Stage::Open | Stage::Lost))
        {
            drop(running.end(Ending::Discarded));
        }
    }
}

/// With `may_run_again`, a failure that has done nothing is not kept, so that a repeat runs.
async fn end(running: Running, outcome: Result<&Output, &Failure>, may_run_again: bool) {
    let stored = |json: Vec<u8>| {
        Ending::Result(StoredResult {
            json: String::from_utf8_lossy(&json).into(),
            is_error: outcome.is_err(),
        })
    };
    let ending = match outcome {
        Err(failure)
            if may_run_again
                && (failure.delivery == Delivery::NotSent
                    || failure.code == FailureCode::InputRequired) =>
        {
            Ending::Discarded
        }
        Err(failure) => stored(failure.to_result()),
        Ok(output) => {
            offload::before_copying(output.size()).await;
            let mut json = Vec::new();
            output.write(&mut json);
            stored(json)
        }
    };
    let _ = timeout(STORE_WAIT, running.end(ending)).await;
}

fn outcome_unknown(lookup: Lookup) -> Failure {
    let next = match lookup {
        Lookup::Key(_) => "Only a new Idempotency-Key runs it again",
        _ => "Repeating it now runs it again",
    };
    let message = format!(
        "this call was sent earlier and was cut off, so it may have acted; nothing was sent now. Find out first whether it has. {next}"
    );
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
