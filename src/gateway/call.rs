//! One tool call, from its name to its usage row.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use tokio::sync::mpsc::Sender;
use uuid::Uuid;

use super::Gateway;
use crate::config::Cents;
use crate::json::{Tape, clip, nearest};
use crate::mcp::{Call, Failure, FailureCode};
use crate::snapshot::Agent;
use crate::tool::{Invocation, Tool};
use crate::usage::{Reservation, Row};

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub gateway: &'a Gateway,
    pub agent: &'a Agent,
    pub events: Option<&'a Sender<Vec<u8>>>,
}

/// A call that cannot have its usage row, and so gets no result.
pub enum Unaccounted {
    NotRun(&'static str),
    NotRecorded,
}

/// On success the result is appended to `out`.
pub async fn call(caller: Caller<'_>, call: Call<'_>, out: &mut Vec<u8>) -> Result<Result<(), Failure>, Unaccounted> {
    let Caller { gateway, agent, .. } = caller;
    if !gateway.spool.has_room() {
        return Err(Unaccounted::NotRun(
            "the usage spool is full or cannot be written, so calls are refused; nothing was run",
        ));
    }
    if gateway.stats.calls_in_flight.load(Relaxed) >= gateway.max_calls {
        return Err(Unaccounted::NotRun("too many calls are in flight; nothing was run"));
    }
    let tool = agent.picks.tools.get(call.name).map(|tool| &**tool);
    let mut entry = Entry::open(gateway, agent, call.name, tool);
    let outcome = match tool {
        Some(tool) => run(caller, tool, call, out).await,
        None => Err(unknown_tool(agent, call.name)),
    };
    if !entry.close(outcome.as_ref().map(Reservation::price).map_err(|failure| failure.code)) {
        return Err(Unaccounted::NotRecorded);
    }
    Ok(outcome.map(Reservation::spend))
}

async fn run<'a>(
    caller: Caller<'a>,
    tool: &Tool,
    call: Call<'_>,
    out: &mut Vec<u8>,
) -> Result<Reservation<'a>, Failure> {
    let Caller { gateway, agent, events } = caller;
    let mended = tool.check(call.arguments)?;
    let mended = mended.as_ref().map(Tape::from_value);
    let call = call.with(call.name, mended.as_ref().map_or(call.arguments, Tape::root));
    let reservation = agent.wallet.reserve(tool.price).ok_or_else(|| {
        let (price, available) = (tool.price, agent.wallet.available());
        let message =
            format!("this call costs {price} cents and the workspace has {available}; ask its owner to add credits");
        Failure::new(FailureCode::InsufficientCredits, message)
    })?;
    tool.handler.run(Invocation { call, picks: &agent.picks, client: &gateway.client, events }, out).await?;
    Ok(reservation)
}

fn unknown_tool(agent: &Agent, name: &str) -> Failure {
    const MAX_COMPARED: usize = 200;
    let known = agent.picks.tools.keys().map(|name| &**name).filter(|_| agent.picks.tools.len() <= MAX_COMPARED);
    let hint = nearest(name, known).map(|name| format!("; the nearest is `{name}`")).unwrap_or_default();
    Failure::new(FailureCode::UnknownTool, format!("unknown tool `{}`{hint}", clip(name, 128)))
}

/// A call's usage row. It is written exactly once: by `close`, or on drop if the call is cancelled or panics.
struct Entry<'a> {
    gateway: &'a Gateway,
    agent: &'a Agent,
    tool: &'a str,
    provider: &'a str,
    started: Instant,
    is_closed: bool,
}

impl<'a> Entry<'a> {
    fn open(gateway: &'a Gateway, agent: &'a Agent, name: &'a str, tool: Option<&'a Tool>) -> Self {
        gateway.stats.calls_in_flight.fetch_add(1, Relaxed);
        let provider = tool.map_or("unknown", |tool| &tool.provider);
        Self { gateway, agent, tool: name, provider, started: Instant::now(), is_closed: false }
    }

    /// Says whether the row is in the spool. If it is not, it is kept as a failure that costs nothing.
    fn close(&mut self, outcome: Result<Cents, FailureCode>) -> bool {
        self.is_closed = true;
        let (latency, now) = (self.started.elapsed(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut random = [0; 10];
        random.copy_from_slice(&Uuid::new_v4().as_bytes()[6..]);
        let row = Row {
            id: uuid::Builder::from_unix_timestamp_millis(now.as_millis() as u64, &random).into_uuid(),
            workspace: self.agent.workspace,
            agent: self.agent.id,
            created_at: now.as_micros() as i64,
            cost: outcome.unwrap_or_default(),
            latency_ms: ((latency.as_micros() + 500) / 1_000) as u32,
            provider: self.provider,
            tool: self.tool,
            error_code: outcome.err().map_or("", FailureCode::as_str),
        };
        let appended = self.gateway.spool.append(&row);
        let failure = outcome.err().or(appended.is_err().then_some(FailureCode::InternalError));
        if let Err(error) = &appended {
            tracing::error!(%error, "cannot write to the usage spool; refusing calls until it works again");
            self.gateway.spool.strand(&Row {
                cost: Cents::ZERO,
                error_code: failure.map_or("", FailureCode::as_str),
                ..row
            });
        }
        self.gateway.stats.count_call(failure, latency);
        self.gateway.stats.calls_in_flight.fetch_sub(1, Relaxed);
        appended.is_ok()
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if !self.is_closed {
            self.close(Err(if std::thread::panicking() { FailureCode::InternalError } else { FailureCode::Cancelled }));
        }
    }
}
