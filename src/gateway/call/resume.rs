//! Runs the held calls whose approvals have been decided, each as its caller and under the config of that moment.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::context::Resumption;
use super::held::{HeldCall, stored_result};
use super::nested::OwnedCall;
use crate::approvals::Approval;
use crate::config::Digest;
use crate::gateway::WorkerContext;
use crate::gateway::principal::{AuthError, Principal};
use crate::gateway::request::ClientRequest;
use crate::http::boxed;
use crate::json::{DuplicateKeys, read_document};
use crate::mcp::{Delivery, Failure, FailureCode, Output, ProtocolGeneration};
use crate::stored_calls::{Due, Hold, Identity, RunOutcome};
use crate::workspace::skills::naming_writes;

/// How long a missed notification can delay a call.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_AT_ONCE: usize = 32;
const MAX_RUNNING: usize = 1_000;
/// For a call that a rate limit or an outage has kept from being sent.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const MAX_RETRIES: u32 = 60;

/// `decided` makes it look for such calls now.
pub async fn resume_held_calls(worker: Arc<WorkerContext>, decided: Arc<Notify>) {
    let mut running = JoinSet::new();
    loop {
        let _ = timeout(POLL_INTERVAL, decided.notified()).await;
        while running.try_join_next().is_some() {}
        if worker.draining.is_cancelled() || running.len() >= MAX_RUNNING {
            continue;
        }
        let taken = worker
            .stored_calls
            .take_due(MAX_AT_ONCE)
            .await
            .unwrap_or_default();
        if taken.len() == MAX_AT_ONCE {
            decided.notify_one();
        }
        for due in taken {
            let Ok(held) = serde_json::from_str::<HeldCall>(&due.request) else {
                tracing::error!(id = %due.call.id, "cannot read a held call");
                continue;
            };
            let request_id = held.request_id;
            running.spawn(boxed(request_id.scope(resume(
                Arc::clone(&worker),
                due,
                held,
            ))));
        }
    }
}

async fn resume(worker: Arc<WorkerContext>, due: Due, held: HeldCall) {
    let approval = Approval {
        id: held.suspension.approval,
        workspace: due.call.workspace,
    };
    let outcome = if due.is_cancelled {
        let _ = worker.gate.withdraw(approval).await;
        Err(Failure::new(
            FailureCode::Cancelled,
            "this call was withdrawn",
        ))
    } else {
        run(&worker, &due, &held).await
    };
    let code = outcome.as_ref().err().map(|failure| failure.code);
    let run_outcome = match outcome {
        Ok(output) => RunOutcome::Result(stored_result(Ok(&output)).await),
        Err(failure) => outcome_after(failure, held).await,
    };
    let has_ended = !matches!(run_outcome, RunOutcome::Held(_));
    let _ = due.running.end(run_outcome).await;
    if has_ended && !due.is_cancelled {
        worker.gate.record_if_unused(approval, code).await;
    }
}

async fn outcome_after(mut failure: Failure, mut held: HeldCall) -> RunOutcome {
    let is_unsent = failure.delivery == Delivery::NotSent;
    let is_suspended = failure.suspension.is_some();
    held.writes = failure.detail("writes").cloned().or(held.writes);
    if let Some(suspension) = failure.suspension.take() {
        held.suspension = *suspension;
    }
    let hold = |held: HeldCall, pause| {
        RunOutcome::Held(Hold {
            pause,
            is_resumed: true,
            ..held.to_hold()
        })
    };
    if is_suspended && failure.code == FailureCode::ApprovalRequired {
        held.retries = 0;
        return hold(held, Duration::ZERO);
    }
    if (is_suspended || is_unsent) && failure.code.is_transient() && held.retries < MAX_RETRIES {
        held.retries += 1;
        return hold(held, RETRY_PAUSE);
    }
    match held.writes {
        Some(writes) if failure.detail("writes").is_none() => {
            failure
                .message
                .insert_str(0, "the skill cannot go on from where it waited: ");
            RunOutcome::Result(stored_result(Err(&naming_writes(failure, writes))).await)
        }
        None if is_unsent => RunOutcome::Refusal(stored_result(Err(&failure)).await),
        _ => RunOutcome::Result(stored_result(Err(&failure)).await),
    }
}

async fn run(worker: &Arc<WorkerContext>, due: &Due, held: &HeldCall) -> Result<Output, Failure> {
    let Identity { id, is_keyed, .. } = due.call;
    let principal = principal_of(worker, &due.call, held).await?;
    let agent = principal.authenticate(&worker.snapshots.load())?;
    let arguments = read_document(&held.arguments, DuplicateKeys::LastWins);
    let arguments = arguments.map_err(|error| Failure::invalid_arguments(error.to_string()))?;
    let (events, _) = mpsc::channel(1);
    let peer = worker.peer(
        &agent,
        &principal,
        events,
        ProtocolGeneration::Legacy,
        held.capabilities,
    );
    let _ = peer.task.set(id);
    let inbox = peer.inbox.clone();
    let request = ClientRequest::new(principal, held.request_id, None);
    let call = OwnedCall {
        session: held.session.clone().into(),
        takes_links: held.takes_links,
        may_wait: false,
        resumption: Some(Resumption {
            suspension: held.suspension.clone(),
            vendors_key: is_keyed.then_some(id),
        }),
        peer: due.is_task.then(|| Arc::new(peer)),
        ..OwnedCall::new(worker, request, held.tool.clone(), arguments)
    };
    if !due.is_task {
        return Ok(call.run().await?);
    }
    tokio::select! {
        outcome = call.run() => Ok(outcome?),
        () = inbox.task_cancelled(id) => {
            let mut failure = Failure::new(FailureCode::Cancelled, "the client cancelled this task, which may have acted");
            failure.delivery = Delivery::Sent;
            Err(failure)
        }
    }
}

async fn principal_of(
    worker: &WorkerContext,
    call: &Identity,
    held: &HeldCall,
) -> Result<Principal, Failure> {
    let mut access = None;
    if let Some(grant) = held.grant {
        let loaded = worker.users.load_grant(call.workspace, grant).await?;
        access = Some(loaded.ok_or(AuthError::AccessEnded)?);
    }
    Ok(Principal {
        agent: call.agent,
        key: held.key.map(Digest),
        access,
        visitor: None,
    })
}
