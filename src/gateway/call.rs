//! One tool call, from its name to its usage row.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use opentelemetry::Context;
use serde_json::Value;
use tokio::sync::mpsc::Sender;
use uuid::Uuid;

use super::Gateway;
use super::detach::{CallState, Detachable};
use super::entry::{Entry, Payment};
use super::request::ClientRequest;
use crate::approvals::Gate;
use crate::http::{ApiError, NO_ROOM};
use crate::json::{Tape, clip, nearest};
use crate::mcp::{Call, Content, Failure, FailureCode, write_failure, write_success};
use crate::tool::{Agent, Host, Invocation, Runner};
use crate::upstream::SendFlag;
use crate::usage::{NotRecorded, sessions};

/// How often a call starts again because the config changed while it waited.
const MAX_RESTARTS: usize = 5;

const RESULT_DROPPED: &str =
    "The call succeeded. Its result is withheld: this workspace has too many large results in flight.";

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub agent: &'a Arc<Agent>,
    pub request: &'a Arc<ClientRequest>,
    pub state: &'a CallState,
    /// As the runtime gave it.
    pub session: &'a [u8],
    /// How many calls this one is inside of.
    pub depth: u8,
    pub events: Option<&'a Sender<Vec<u8>>>,
    /// The span that the call is part of, if traces are on.
    pub trace: Option<&'a Context>,
}

/// A call that cannot have its usage row, and so gets no result.
pub enum Unaccounted {
    NotRun(&'static str),
    NotRecorded(NotRecorded),
}

/// On success the result is appended to `out`.
pub async fn call(caller: Caller<'_>, call: Call<'_>, out: &mut Vec<u8>) -> Result<Result<(), Failure>, Unaccounted> {
    let Caller { gateway, agent, .. } = caller;
    gateway.recorder.admit().map_err(Unaccounted::NotRun)?;
    if !gateway.calls.has_room(agent.workspace) {
        return Err(Unaccounted::NotRun("too many calls are in flight; nothing was run"));
    }
    if !gateway.buffers.has_room(agent.workspace) {
        return Err(Unaccounted::NotRun(NO_ROOM));
    }
    let (tool, session) = (agent.picks.tools.get(call.name).map(|tool| &**tool), sessions::id(caller.session));
    let (mut entry, start) = (Entry::open(caller, call, tool, session.unwrap_or_default()), out.len());
    let outcome = match (tool, session) {
        (Some(_), Some(session)) => run(caller, entry.trace.as_ref(), call, session, out).await,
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
    match entry.close(payment).await {
        Ok(()) => Ok(failure.map_or(Ok(()), Err)),
        Err(why) if caller.state.sent.get() => Err(Unaccounted::NotRecorded(why)),
        Err(_) => Err(Unaccounted::NotRun("the usage spool cannot be written; nothing was run")),
    }
}

/// Runs the call under the config that is served when it is sent, however long it has waited for that.
async fn run<'a>(
    caller: Caller<'a>,
    trace: Option<&Context>,
    call: Call<'_>,
    session: &str,
    out: &mut Vec<u8>,
) -> Result<Payment<'a>, Failure> {
    let mut reloaded = None;
    let mut restarts = 0;
    loop {
        let agent = reloaded.as_ref().unwrap_or(caller.agent);
        let running = Running { caller: Caller { agent, trace, ..caller }, tool: call.name };
        match attempt(&running, caller.agent, call, session, out).await {
            Err(failure) if failure.is_stale && restarts < MAX_RESTARTS => {
                restarts += 1;
                reloaded = Some(running.current_agent()?);
            }
            // It must not restart a call that this one is inside of, which has already done things.
            Err(mut failure) => {
                failure.is_stale = false;
                return Err(failure);
            }
            paid => return paid,
        }
    }
}

/// `payer` is any version of the agent: all of them have the same wallet and spending.
async fn attempt<'a>(
    running: &Running<'_>,
    payer: &'a Agent,
    call: Call<'_>,
    session: &str,
    out: &mut Vec<u8>,
) -> Result<Payment<'a>, Failure> {
    let Caller { gateway, agent, request, state, events, .. } = running.caller;
    let tool = agent.picks.tools.get(call.name).ok_or_else(|| unknown_tool(agent, call.name))?;
    let mended = tool.check(call.arguments)?;
    let mended = mended.as_ref().map(Tape::from_value);
    let call = call.with(call.name, mended.as_ref().map_or(call.arguments, Tape::root));

    // What only held calls need is boxed, so that it adds nothing to the size of every call.
    let mut approval = None;
    if agent.picks.held.contains(call.name) {
        tool.handler.check_request(call.arguments)?;
        approval = Some(Box::pin(gateway.gate.approval(agent.workspace, agent.id, agent.approvals, call)).await?);
        running.confirm_config()?;
    }

    let budget = payer.spending.hold(tool.price, &agent.budget)?;
    let credits = payer.wallet.reserve(tool.price).ok_or_else(|| {
        let (price, available) = (tool.price, payer.wallet.available());
        let message =
            format!("this call costs {price} cents and the workspace has {available}; ask its owner to add credits");
        Failure::new(FailureCode::InsufficientCredits, message)
    })?;
    state.is_priced.store(!tool.price.is_zero(), Relaxed);

    let mut used = UsedApproval { gate: &gateway.gate, id: None, sent: &state.sent };
    if let Some(id) = approval {
        Box::pin(gateway.gate.use_up(id, request.reference())).await?;
        used.id = Some(id);
    }
    let (services, client, meter) = (&gateway.services, &gateway.client, &gateway.meter(agent));
    let invocation =
        Invocation { call, agent, session, services, host: running, client, meter, sent: &state.sent, events };
    let outcome = tool.handler.run(invocation, out).await;
    if let Some(give_back) = used.give_back_if_unsent() {
        give_back.await;
    }
    match outcome {
        // A caller can fill its workspace's buffers, and must not get a call for free that way.
        Err(failure) if failure.has_succeeded && !tool.price.is_zero() => {
            write_success(out, [Content::Text(RESULT_DROPPED)])
        }
        outcome => outcome?,
    }
    Ok((credits, budget))
}

/// An approval that is kept after all if its call ends, or is cancelled, with nothing sent.
struct UsedApproval<'a> {
    gate: &'a Arc<Gate>,
    id: Option<Uuid>,
    sent: &'a SendFlag,
}

impl UsedApproval<'_> {
    /// It is a task, so it goes on if the caller hangs up meanwhile.
    fn give_back_if_unsent(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let id = self.id.take().filter(|_| !self.sent.get())?;
        let gate = Arc::clone(self.gate);
        let task = tokio::runtime::Handle::try_current().ok()?.spawn(async move { gate.give_back(id).await });
        Some(async { drop(task.await) })
    }
}

impl Drop for UsedApproval<'_> {
    fn drop(&mut self) {
        drop(self.give_back_if_unsent());
    }
}

/// A call whose handler runs, as that handler sees the gateway.
struct Running<'a> {
    caller: Caller<'a>,
    tool: &'a str,
}

impl Running<'_> {
    /// The agent as it is served now, if it may still make this call.
    fn current_agent(&self) -> Result<Arc<Agent>, Failure> {
        let Caller { gateway, agent, request, .. } = self.caller;
        let cause = match gateway.published.load().caller(agent.id) {
            None => "the agent was deleted",
            Some(now) if !now.is_enabled => "the agent was disabled",
            Some(now) if request.key.is_some_and(|key| !now.keys.contains(&key)) => "its key was revoked",
            Some(now) if !now.picks.tools.contains_key(self.tool) => "the agent lost the tool",
            Some(now) => return Ok(Arc::clone(now)),
        };
        Err(Failure::new(FailureCode::Cancelled, format!("{cause} meanwhile, so this call was not run")))
    }

    async fn call_nested(&self, name: String, arguments: Value) -> Result<Vec<u8>, Failure> {
        let Caller { gateway, request, session, depth, trace, .. } = self.caller;
        request.count_nested_call(depth)?;
        let mut agent = self.current_agent()?;
        // A script cannot back off, so it is paced. Its own deadline bounds the wait.
        while let Err(wait) = agent.bucket.take() {
            tokio::time::sleep(wait).await;
            agent = self.current_agent()?;
        }
        // It owns all that it needs, because it may have to outlive the call that makes it.
        let nested = NestedCall {
            gateway: Arc::clone(gateway),
            agent,
            request: Arc::clone(request),
            state: Arc::default(),
            session: session.to_vec(),
            depth: depth + 1,
            trace: trace.cloned(),
        };
        let state = Arc::clone(&nested.state);
        Detachable::new(nested.run(name, arguments), Some(state)).await
    }
}

/// A call that a tool makes.
struct NestedCall {
    gateway: Arc<Gateway>,
    agent: Arc<Agent>,
    request: Arc<ClientRequest>,
    state: Arc<CallState>,
    session: Vec<u8>,
    depth: u8,
    trace: Option<Context>,
}

impl NestedCall {
    async fn run(self, name: String, arguments: Value) -> Result<Vec<u8>, Failure> {
        let Self { gateway, agent, request, state, session, depth, trace } = &self;
        let caller =
            Caller { gateway, agent, request, state, session, depth: *depth, events: None, trace: trace.as_ref() };
        let (arguments, mut out) = (Tape::from_value(&arguments), Vec::new());
        match call(caller, Call::nested(&name, arguments.root()), &mut out).await {
            Ok(Ok(())) => Ok(out),
            // As it is, it would say that the outer tool is unknown.
            Ok(Err(failure)) if failure.code == FailureCode::UnknownTool => Err(Failure::not_found(format!(
                "this needs the tool `{}`, which you do not have; agnt_request_config_change can ask for it",
                clip(&name, 128)
            ))),
            Ok(Err(failure)) => Err(failure),
            Err(Unaccounted::NotRun(why)) => Err(Failure::new(FailureCode::Unavailable, why)),
            Err(Unaccounted::NotRecorded(why)) => Err(Failure::new(FailureCode::Unavailable, why.to_string())),
        }
    }
}

impl Host for Running<'_> {
    fn confirm_config(&self) -> Result<(), Failure> {
        let Caller { gateway, agent, .. } = self.caller;
        gateway.recorder.admit().map_err(|why| Failure::new(FailureCode::Unavailable, why))?;
        if gateway.published.load().caller(agent.id).is_some_and(|now| Arc::ptr_eq(now, agent)) {
            return Ok(());
        }
        match self.current_agent() {
            Ok(now) if agent.runs_alike(&now, self.tool) => Ok(()),
            _ => Err(Failure::stale()),
        }
    }

    fn reach(&self, revision: i64) -> BoxFuture<'_, bool> {
        Box::pin(self.caller.gateway.published.reach(revision))
    }

    fn call(&self, name: String, arguments: Value) -> BoxFuture<'_, Result<Vec<u8>, Failure>> {
        Box::pin(self.call_nested(name, arguments))
    }
}

impl Runner for Arc<Gateway> {
    fn run<'a>(
        &'a self,
        agent: &'a Arc<Agent>,
        name: &'a str,
        arguments: &'a Value,
    ) -> BoxFuture<'a, Result<Vec<u8>, ApiError>> {
        Box::pin(async move {
            let (arguments, mut out) = (Tape::from_value(arguments), Vec::new());
            let caller = Caller {
                gateway: self,
                agent,
                request: &ClientRequest::new(None, None),
                state: &CallState::default(),
                session: &[],
                depth: 0,
                events: None,
                trace: None,
            };
            match call(caller, Call::nested(name, arguments.root()), &mut out).await {
                Ok(Ok(())) => {}
                Ok(Err(failure)) => write_failure(&mut out, failure)
                    .map_err(|_| ApiError::unavailable("the server refused the call"))?,
                Err(Unaccounted::NotRun(why)) => return Err(ApiError::unavailable(why)),
                Err(Unaccounted::NotRecorded(why)) => return Err(ApiError::unavailable(why.to_string())),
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
