//! A call as its client sees it: whether its response can still be delivered, and what stands in for a result that is not
//! there yet.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

use super::context::CallContext;
use super::identity::identify;
use crate::gateway::detach::has_caller_left;
use crate::mcp::{Call, Failure, FailureCode, TaskUse};
use crate::stored_calls::{Identity, RequestRef};
use crate::tool::{Agent, CALL_RESULT_TOOL, WITHDRAW_TOOL};

/// Just short of the five seconds after which the most impatient clients give up.
const SILENT_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct ClientCall<'a> {
    pub context: CallContext<'a>,
    pub agent: &'a Agent,
    pub call: Call<'a>,
}

impl ClientCall<'_> {
    pub fn identity(&self) -> Identity {
        identify(self.context, self.agent, self.call)
    }

    /// `None` if it cannot become a task.
    pub fn task_use(&self) -> Option<TaskUse> {
        self.context
            .peer
            .filter(|_| self.agent.table.offers_tasks)?;
        self.call.task_use()
    }

    /// Makes a task of the stored call `id`, and returns the result that says so. `None` if the client takes no task or has left, or if
    /// PostgreSQL is down.
    pub async fn make_task(&self, id: Uuid) -> Option<Value> {
        self.task_use().filter(|_| !self.is_undeliverable())?;
        let owner = self.context.request.principal.task_owner();
        let made = self
            .context
            .worker
            .stored_calls
            .make_task(self.agent.workspace, owner, id);
        Some(made.await.ok()??.task.to_created(self.call.generation))
    }

    /// By a legacy client's notification.
    pub fn is_cancelled(&self) -> bool {
        let request = self.context.request;
        let cancellations = &self.context.worker.stored_calls.cancellations;
        request.is_cancellable() && cancellations.has(self.agent.id, || request.reference())
    }

    pub fn is_undeliverable(&self) -> bool {
        has_caller_left() || self.is_cancelled() || self.has_client_moved_on()
    }

    /// Whether a client that gives up silently has listed its tools or repeated a call, after it had waited long for this one.
    fn has_client_moved_on(&self) -> bool {
        let request = self.context.request;
        let session = || {
            Some(RequestRef {
                digest: request.silent_session()?,
                started: request.started + SILENT_PATIENCE,
            })
        };
        self.context
            .worker
            .stored_calls
            .cancellations
            .has(self.agent.id, session)
    }

    /// When a client that gives up silently may be about to.
    pub async fn patience_ends(&self) {
        Box::pin(sleep_until(self.deadline(SILENT_PATIENCE))).await;
    }

    pub async fn undeliverable(&self) {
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

    pub fn deadline(&self, wait: Duration) -> Instant {
        Instant::from_std(self.context.request.started) + wait
    }

    /// `id` is nil if the call has no row yet.
    pub fn still_running(&self, id: Uuid) -> Failure {
        let id = Some(id).filter(|id| !id.is_nil());
        let message = format!("the call is still running. {}", self.how_to_collect(id));
        Failure::new(FailureCode::StillRunning, message).with("call_id", json!(id))
    }

    /// Turns the failure of a call that needs approval into that of the held call `id`.
    pub fn held(&self, mut failure: Failure, id: Uuid) -> Failure {
        failure.message = format!(
            "this call waits for a person, who has been asked, and goes on by itself once they approve it. {}",
            self.how_to_collect(Some(id))
        );
        if self.agent.table.tools.contains_key(WITHDRAW_TOOL) {
            failure.message.push_str(&format!(
                ". If it is no longer wanted, call {WITHDRAW_TOOL}"
            ));
        }
        failure.with("call_id", json!(id))
    }

    fn how_to_collect(&self, id: Option<Uuid>) -> String {
        let mut text =
            String::from("Get its result by repeating it exactly, which does not run it again");
        if id.is_some() && self.agent.table.tools.contains_key(CALL_RESULT_TOOL) {
            text.push_str(&format!(", or with {CALL_RESULT_TOOL}"));
        }
        text
    }
}
