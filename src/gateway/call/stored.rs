//! Follows a client's call, and stores it once its response will not carry its outcome: because that is lost, or late, or
//! waits for a person.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout};
use uuid::Uuid;

use super::client_call::ClientCall;
use super::context::CallContext;
use super::held::{HeldCall, stored_result};
use super::recall::{Recalled, withdrawn};
use crate::config::{self, Verdict};
use crate::http::pin_in_place;
use crate::mcp::{Call, Delivery, Failure, FailureCode, Output, TaskUse};
use crate::stored_calls::{Identity, RunOutcome, Running};
use crate::tool::{Agent, Event, Peer};

/// How long a response waits for its call to be stored, so that a repeat finds that even after a crash.
const STORE_WAIT: Duration = Duration::from_secs(2);
/// A tool with a long timeout often ends at once, and then needs no task.
const TASK_DELAY: Duration = Duration::from_secs(1);

/// A write that is dropped after it was sent never gets to [`StoredCall::keep`], so the drop keeps it as unknown.
pub struct StoredCall<'a> {
    client: ClientCall<'a>,
    /// Its own row, if it has one.
    running: Option<Box<Running>>,
    /// The earlier call whose row it has taken. If its own response is lost too, that row is put back.
    collected: Option<Box<Identity>>,
    stage: Stage,
    is_replay: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// Its client has left, or has cancelled it.
    Lost,
    /// Its client has been told that it is still running.
    Detached,
    /// Its client has been given a task for it.
    Task,
    /// Nothing more is to be stored.
    Ended,
}

impl<'a> StoredCall<'a> {
    pub fn new(context: CallContext<'a>, agent: &'a Agent, call: Call<'a>) -> Self {
        let is_clients = context.is_from_client && call.is_for_tool;
        Self {
            client: ClientCall {
                context,
                agent,
                call,
            },
            running: None,
            collected: None,
            stage: if is_clients {
                Stage::Open
            } else {
                Stage::Ended
            },
            is_replay: false,
        }
    }

    pub fn is_replay(&self) -> bool {
        self.is_replay
    }

    pub fn vendors_key(&self) -> Option<Uuid> {
        match &self.running {
            Some(running) => running.is_keyed.then_some(running.id),
            None => self.client.context.resumption?.vendors_key,
        }
    }

    /// The output of the earlier call that this one repeats. With `None`, this one is to run.
    pub async fn recall(&mut self, verdict: Verdict) -> Result<Option<Output>, Failure> {
        if self.stage != Stage::Open
            || self.running.is_some()
            || !self.client.may_be_repeat(verdict)
        {
            return Ok(None);
        }
        let request_id = self.client.context.request.request_id;
        pin_in_place(|| request_id.scope(self.take_earlier())).await
    }

    async fn take_earlier(&mut self) -> Result<Option<Output>, Failure> {
        match self.client.recall().await? {
            Recalled::Nothing(running) => {
                self.running = running.map(Box::new);
                Ok(None)
            }
            Recalled::Ended(earlier, result) => {
                self.is_replay = true;
                self.collected = (!earlier.is_keyed).then(|| Box::new(earlier));
                self.client.replay(&earlier, result).await.map(Some)
            }
            Recalled::Task(created) => {
                self.is_replay = true;
                self.stage = Stage::Ended;
                Ok(Some(task_output(&created)))
            }
            Recalled::Withdrawn => Ok(Some(withdrawn())),
        }
    }

    /// Runs `work`. As soon as its response can no longer be delivered, a repeat finds the call, and waits for it.
    pub async fn watch(
        &mut self,
        mut work: Pin<&mut impl Future<Output = Result<Output, Failure>>>,
    ) -> Result<Output, Failure> {
        if self.stage != Stage::Open {
            return work.await;
        }
        let mut may_be_left_silently = self.client.context.request.may_be_left_silently();
        while self.client.task_use() != Some(TaskUse::Demanded) {
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                () = self.client.undeliverable() => {
                    self.stage = Stage::Lost;
                    self.store_if_write();
                    return work.await;
                }
                () = self.client.patience_ends(), if may_be_left_silently => {
                    may_be_left_silently = false;
                    self.store_if_write();
                }
                () = self.overdue(), if self.client.context.peer.is_some() => break,
            }
        }
        pin_in_place(|| self.go_on_without_client(work)).await
    }

    /// Its client is about to give up, or would rather have a task.
    async fn overdue(&self) {
        match self.client.context.peer {
            Some(peer) => pin_in_place(|| self.overdue_for(peer)).await,
            None => pending().await,
        }
    }

    /// The time that the client itself takes to answer questions does not count.
    async fn overdue_for(&self, peer: &Peer) {
        let ClientCall { agent, call, .. } = self.client;
        let takes_task = self.client.task_use().is_some();
        let timeout = agent
            .table
            .tool_for(call)
            .and_then(|tool| tool.handler.timeout());
        let wait = match timeout {
            Some(timeout) if takes_task && config::is_long(timeout) => Some(TASK_DELAY),
            _ => agent.table.call_wait,
        };
        let waited_out = async {
            let Some(wait) = wait else {
                return pending().await;
            };
            let deadline = || self.client.deadline(wait) + peer.waited();
            while Instant::now() < deadline() {
                sleep_until(deadline()).await;
            }
        };
        tokio::select! {
            () = waited_out => {}
            () = peer.upstream_task.notified(), if takes_task => {}
        }
    }

    async fn go_on_without_client(
        &mut self,
        mut work: Pin<&mut impl Future<Output = Result<Output, Failure>>>,
    ) -> Result<Output, Failure> {
        let Some(peer) = self.client.context.peer else {
            return work.await;
        };
        self.detach(peer).await;
        let Some(task) = peer.task.get() else {
            return work.await;
        };
        tokio::select! {
            outcome = &mut work => return outcome,
            () = peer.inbox.task_cancelled(*task) => {}
        }
        let state = self.client.context.state;
        if state.must_finish() {
            return work.await;
        }
        let mut failure = Failure::new(FailureCode::Cancelled, "the client cancelled this task");
        if state.sent.get() {
            failure.delivery = Delivery::Sent;
        }
        Err(failure)
    }

    /// With no row, a repeat would run the call again. So its client is then left to wait.
    async fn detach(&mut self, peer: &Arc<Peer>) {
        let Some(id) = self.store_now().await else {
            return;
        };
        let result = match self.client.make_task(id).await {
            Some(created) => {
                self.stage = Stage::Task;
                let _ = peer.task.set(id);
                created
            }
            None => {
                self.stage = Stage::Detached;
                serde_json::from_slice(&self.client.still_running(id).to_result())
                    .unwrap_or_default()
            }
        };
        let _ = peer.events.send(Event::Detached { result }).await;
    }

    /// Returns the id of its row, once that has been written.
    async fn store_now(&mut self) -> Option<Uuid> {
        self.store();
        let running = self.running.as_mut()?;
        timeout(STORE_WAIT, running.has_row())
            .await
            .ok()?
            .then_some(running.id)
    }

    fn store_if_write(&mut self) {
        if self.collected.is_some() || !self.client.agent.table.is_read_only(self.client.call.name)
        {
            self.store();
        }
    }

    fn store(&mut self) {
        if self.running.is_none() {
            let identity = match &self.collected {
                Some(earlier) => **earlier,
                None => self.keyless_identity(Uuid::new_v4()),
            };
            self.running = self
                .client
                .context
                .worker
                .stored_calls
                .keep_lost(identity)
                .map(Box::new);
        }
    }

    /// A call that has no row has not been given its key.
    fn keyless_identity(&self, id: Uuid) -> Identity {
        Identity {
            id,
            is_keyed: false,
            ..self.client.identity()
        }
    }

    /// Whether its client expects the outcome in the response, or did so before it left.
    fn is_attached(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Lost)
    }

    fn has_outcome_to_keep(&self) -> bool {
        self.is_attached() && (self.collected.is_some() || self.client.context.state.sent.get())
    }

    /// For a call that has been recorded. Returns what its client is to get.
    pub async fn keep(&mut self, outcome: Result<Output, Failure>) -> Result<Output, Failure> {
        let is_suspended = outcome
            .as_ref()
            .is_err_and(|failure| failure.suspension.is_some());
        let needs_row = self.running.is_some()
            || is_suspended
            || self.client.is_undeliverable()
            || self.client.task_use() == Some(TaskUse::Demanded);
        if self.stage == Stage::Ended || !needs_row {
            self.stage = Stage::Ended;
            return outcome;
        }
        let outcome = pin_in_place(|| self.store_outcome(outcome)).await;
        self.stage = Stage::Ended;
        outcome
    }

    async fn store_outcome(&mut self, outcome: Result<Output, Failure>) -> Result<Output, Failure> {
        let awaits_response = self.stage == Stage::Open;
        if let Err(failure) = &outcome
            && let Some(id) = self.hold(failure).await
        {
            if awaits_response && let Some(created) = self.client.make_task(id).await {
                return Ok(task_output(&created));
            }
            return outcome.map_err(|failure| self.client.held(failure, id));
        }
        let is_unknown_tool = outcome
            .as_ref()
            .is_err_and(|failure| failure.code == FailureCode::UnknownTool);
        if self.stage == Stage::Open
            && self.client.task_use() == Some(TaskUse::Demanded)
            && !is_unknown_tool
            && let Some(id) = self.store_now().await
            && let Some(created) = self.client.make_task(id).await
        {
            self.stage = Stage::Task;
            self.end(outcome.as_ref()).await;
            return Ok(task_output(&created));
        }
        if self.has_outcome_to_keep() && self.client.is_undeliverable() {
            self.stage = Stage::Lost;
            self.store_if_write();
        }
        self.end(outcome.as_ref()).await;
        outcome
    }

    /// If the call is suspended, stores it so that it goes on by itself, and returns its id.
    async fn hold(&mut self, failure: &Failure) -> Option<Uuid> {
        let suspension = failure.suspension.as_deref()?;
        // A call that its client has cancelled must not run by itself. Nor can one that carries answers to a server's questions.
        if self.client.is_cancelled() || self.client.call.continuation().next().is_some() {
            return None;
        }
        let hold = HeldCall::new(&self.client, suspension.clone(), failure).to_hold();
        if hold.has_begun {
            self.store();
        }
        // From here on, a drop must not store it as unknown too.
        self.stage = Stage::Ended;
        if let Some(running) = self.running.take() {
            let id = running.id;
            // While PostgreSQL is down, that is tried again in the background.
            let waited = timeout(STORE_WAIT, running.end(RunOutcome::Held(hold))).await;
            let has_failed = matches!(waited, Ok(Ok(Err(_))));
            return (!has_failed).then_some(id);
        }
        if hold.has_begun {
            return None;
        }
        // Identical calls that have waited side by side are held as one.
        let mut identity = self.keyless_identity(Uuid::nil());
        identity.id = Uuid::new_v5(&hold.approval, &identity.digest.0);
        let is_held = self
            .client
            .context
            .worker
            .stored_calls
            .hold(&identity, &hold)
            .await;
        is_held.ok()?.then_some(identity.id)
    }

    async fn end(&mut self, outcome: Result<&Output, &Failure>) {
        let Some(running) = self.running.take() else {
            return;
        };
        let has_done_nothing = !self.is_replay
            && outcome.is_err_and(|failure| {
                failure.delivery == Delivery::NotSent || failure.code == FailureCode::InputRequired
            });
        let run_outcome = match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Open if !running.is_keyed => RunOutcome::Discarded,
            Stage::Open | Stage::Lost if has_done_nothing => RunOutcome::Discarded,
            stage if has_done_nothing && (stage == Stage::Task || running.is_keyed) => {
                RunOutcome::Refusal(stored_result(outcome).await)
            }
            _ => RunOutcome::Result(stored_result(outcome).await),
        };
        let _ = timeout(STORE_WAIT, running.end(run_outcome)).await;
    }
}

impl Drop for StoredCall<'_> {
    fn drop(&mut self) {
        if self.has_outcome_to_keep() {
            self.store_if_write();
        } else if self.is_attached()
            && let Some(running) = self.running.take()
        {
            drop(running.end(RunOutcome::Discarded));
        }
    }
}

fn task_output(created: &Value) -> Output {
    Output::Relayed(created.to_string().into())
}
