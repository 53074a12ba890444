//! One tool call, from its name to its usage row.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use opentelemetry::Context;
use serde_json::Value;
use tokio::sync::mpsc::Sender;
use uuid::Uuid;

use super::Gateway;
use super::entry::{Entry, Payment};
use crate::http::{ApiError, NO_ROOM};
use crate::json::{Tape, clip, nearest};
use crate::mcp::{Call, Failure, FailureCode, write_failure};
use crate::tool::{Agent, Host, Invocation, Runner, Tool};
use crate::usage::sessions;

/// Calls that tools make, in one request.
const MAX_NESTED_CALLS: u32 = 1_000;
const MAX_DEPTH: u8 = 4;

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub gateway: &'a Gateway,
    pub agent: &'a Agent,
    /// As the runtime gave it.
    pub session: &'a [u8],
    /// How many calls this one is inside of.
    pub depth: u8,
    pub nested_calls: &'a AtomicU32,
    pub events: Option<&'a Sender<Vec<u8>>>,
    /// The span that the call is part of, if traces are on.
    pub trace: Option<&'a Context>,
}

/// A call that cannot have its usage row, and so gets no result.
pub enum Unaccounted {
    NotRun(&'static str),
    NotRecorded,
}

/// On success the result is appended to `out`.
pub async fn call(caller: Caller<'_>, call: Call<'_>, out: &mut Vec<u8>) -> Result<Result<(), Failure>, Unaccounted> {
    let Caller { gateway, agent, .. } = caller;
    if !gateway.tray.spool.has_room() {
        return Err(Unaccounted::NotRun(
            "the usage spool is full or cannot be written, so calls are refused; nothing was run",
        ));
    }
    if !gateway.calls.has_room(agent.workspace) {
        return Err(Unaccounted::NotRun("too many calls are in flight; nothing was run"));
    }
    if !gateway.buffers.has_room(agent.workspace) {
        return Err(Unaccounted::NotRun(NO_ROOM));
    }
    let (tool, session) = (agent.picks.tools.get(call.name).map(|tool| &**tool), sessions::id(caller.session));
    let (mut entry, start) = (Entry::open(caller, call, tool, session.unwrap_or_default()), out.len());
    let outcome = match (tool, session) {
        (Some(tool), Some(session)) => run(caller, entry.trace.as_ref(), tool, call, session, out).await,
        (None, _) => Err(unknown_tool(agent, call.name)),
        (_, None) => Err(Failure::invalid_arguments(format!(
            "a session's id is one line of at most {} bytes",
            sessions::MAX_ID_LEN
        ))),
    };
    entry.record_result(outcome.as_ref().map_or_else(|failure| failure.message.as_bytes(), |_| &out[start..]));
    let (payment, failure) = match outcome {
        Ok(payment) => (Ok(payment), None),
        Err(failure) => (Err(failure.code), Some(failure)),
    };
    if entry.close(payment).await { Ok(failure.map_or(Ok(()), Err)) } else { Err(Unaccounted::NotRecorded) }
}

async fn run<'a>(
    caller: Caller<'a>,
    trace: Option<&Context>,
    tool: &Tool,
    call: Call<'_>,
    session: &str,
    out: &mut Vec<u8>,
) -> Result<Payment<'a>, Failure> {
    let Caller { gateway, agent, events, .. } = caller;
    let mended = tool.check(call.arguments)?;
    let mended = mended.as_ref().map(Tape::from_value);
    let call = call.with(call.name, mended.as_ref().map_or(call.arguments, Tape::root));
    // What only held calls need is boxed, so that it adds nothing to the size of every call.
    let approval =
        if agent.picks.held.contains(call.name) { Some(Box::pin(approval(caller, call)).await?) } else { None };
    let budget = agent.spending.hold(tool.price, &agent.budget)?;
    let credits = agent.wallet.reserve(tool.price).ok_or_else(|| {
        let (price, available) = (tool.price, agent.wallet.available());
        let message =
            format!("this call costs {price} cents and the workspace has {available}; ask its owner to add credits");
        Failure::new(FailureCode::InsufficientCredits, message)
    })?;
    // Last, so that a call which cannot be paid for keeps its approval.
    if let Some(approval) = approval {
        Box::pin(gateway.gate.use_up(approval)).await?;
    }
    let (services, client, meter) = (&gateway.services, &gateway.client, &gateway.meter(agent));
    let host = &Caller { trace, ..caller };
    tool.handler.run(Invocation { call, agent, session, services, host, client, meter, events }, out).await?;
    Ok((credits, budget))
}

async fn approval(Caller { gateway, agent, .. }: Caller<'_>, call: Call<'_>) -> Result<Uuid, Failure> {
    let approval = gateway.gate.approval(agent.workspace, agent.id, agent.approvals, call).await?;
    // An owner who stops an agent while its call waits has stopped that call too.
    let may_still = |now: &Arc<Agent>| now.is_enabled && now.picks.tools.contains_key(call.name);
    if !gateway.published.load().agents.get(&agent.id).is_some_and(may_still) {
        let message = "while the call waited, the agent was disabled or lost this tool; nothing was run";
        return Err(Failure::new(FailureCode::Cancelled, message));
    }
    Ok(approval)
}

impl Host for Caller<'_> {
    fn reach(&self, revision: i64) -> BoxFuture<'_, bool> {
        Box::pin(self.gateway.published.reach(revision))
    }

    fn call(&self, name: String, arguments: Value) -> BoxFuture<'_, Result<Vec<u8>, Failure>> {
        Box::pin(async move {
            if self.depth >= MAX_DEPTH || self.nested_calls.fetch_add(1, Relaxed) >= MAX_NESTED_CALLS {
                let message =
                    format!("one request may lead to {MAX_NESTED_CALLS} further calls, {MAX_DEPTH} deep, and no more");
                return Err(Failure::new(FailureCode::RateLimited, message));
            }
            // A script cannot back off, so it is paced. Its own deadline bounds the wait.
            while let Err(wait) = self.agent.bucket.take() {
                tokio::time::sleep(wait).await;
            }
            let (arguments, mut out) = (Tape::from_value(&arguments), Vec::new());
            match call(
                Caller { events: None, depth: self.depth + 1, ..*self },
                Call::nested(&name, arguments.root()),
                &mut out,
            )
            .await
            {
                Ok(Ok(())) => Ok(out),
                // As it is, it would say that the outer tool is unknown.
                Ok(Err(failure)) if failure.code == FailureCode::UnknownTool => Err(Failure::not_found(format!(
                    "this needs the tool `{}`, which you do not have; agnt_request_config_change can ask for it",
                    clip(&name, 128)
                ))),
                Ok(Err(failure)) => Err(failure),
                Err(Unaccounted::NotRun(why)) => Err(Failure::new(FailureCode::Unavailable, why)),
                Err(Unaccounted::NotRecorded) => {
                    Err(Failure::new(FailureCode::Unavailable, "the call could not be recorded"))
                }
            }
        })
    }
}

impl Runner for Gateway {
    fn run<'a>(
        &'a self,
        agent: &'a Agent,
        name: &'a str,
        arguments: &'a Value,
    ) -> BoxFuture<'a, Result<Vec<u8>, ApiError>> {
        Box::pin(async move {
            let (arguments, mut out, nested_calls) = (Tape::from_value(arguments), Vec::new(), 0.into());
            let caller = Caller {
                gateway: self,
                agent,
                session: &[],
                depth: 0,
                nested_calls: &nested_calls,
                events: None,
                trace: None,
            };
            match call(caller, Call::nested(name, arguments.root()), &mut out).await {
                Ok(Ok(())) => {}
                Ok(Err(failure)) => write_failure(&mut out, failure)
                    .map_err(|_| ApiError::unavailable("the server refused the call"))?,
                Err(Unaccounted::NotRun(why)) => return Err(ApiError::unavailable(why)),
                Err(Unaccounted::NotRecorded) => return Err(ApiError::unavailable("the call could not be recorded")),
            }
            Ok(out)
        })
    }
}

fn unknown_tool(agent: &Agent, name: &str) -> Failure {
    const MAX_COMPARED: usize = 200;
    let known = agent.picks.tools.keys().map(|name| &**name).filter(|_| agent.picks.tools.len() <= MAX_COMPARED);
    let hint = nearest(name, known).map(|name| format!("; the nearest is `{name}`")).unwrap_or_default();
    Failure::new(FailureCode::UnknownTool, format!("unknown tool `{}`{hint}", clip(name, 128)))
}
