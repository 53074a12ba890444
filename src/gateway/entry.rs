//! A call's usage row, from the call's start to the spool.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry::Context;
use uuid::Uuid;

use super::call::Caller;
use super::{Gateway, traces};
use crate::config::Cents;
use crate::mcp::{Call, FailureCode};
use crate::tool::{Agent, Tool};
use crate::usage::{CommitTicket, Hold, MAX_PAYLOAD_LEN, NotRecorded, Reservation, Row};

/// A call's price, set aside from its workspace's balance and from its agent's budget.
pub type Payment<'a> = (Reservation<'a>, Hold<'a>);

/// It is written exactly once: by `close`, or on drop if the call is cancelled or panics.
pub struct Entry<'a> {
    gateway: &'a Gateway,
    agent: &'a Agent,
    tool: &'a str,
    provider: &'a str,
    session: &'a str,
    arguments: String,
    result: String,
    started: Instant,
    pub trace: Option<Context>,
    is_closed: bool,
}

impl<'a> Entry<'a> {
    pub fn open(
        Caller { gateway, agent, trace, .. }: Caller<'a>,
        call: Call<'a>,
        tool: Option<&'a Tool>,
        session: &'a str,
    ) -> Self {
        gateway.stats.calls_in_flight.fetch_add(1, Relaxed);
        gateway.calls.take(agent.workspace, 1);
        let provider = tool.map_or("unknown", |tool| &tool.provider);
        let (arguments, result) =
            (if agent.records_payloads { call.arguments.to_json() } else { String::new() }, String::new());
        Self {
            gateway,
            agent,
            tool: call.name,
            provider,
            session,
            arguments,
            result,
            started: Instant::now(),
            trace: gateway.traces.as_ref().map(|traces| traces.open(trace, tool)),
            is_closed: false,
        }
    }

    pub fn record_result(&mut self, result: &[u8]) {
        if self.agent.records_payloads {
            // A little more than is kept, so that the row shows that it was cut.
            self.result = String::from_utf8_lossy(&result[..result.len().min(MAX_PAYLOAD_LEN + 4)]).into_owned();
        }
    }

    /// Waits until the row is on disk. If it cannot be put there, it is kept as a failure that costs nothing.
    pub async fn close(&mut self, outcome: Result<Payment<'a>, FailureCode>) -> Result<(), NotRecorded> {
        let filed = self.file(outcome);
        filed.ticket.synced().await
    }

    fn file(&mut self, outcome: Result<Payment<'a>, FailureCode>) -> Filed<'_> {
        self.is_closed = true;
        let (latency, now) = (self.started.elapsed(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let mut random = [0; 10];
        random.copy_from_slice(&Uuid::new_v4().as_bytes()[6..]);
        let failure = outcome.as_ref().err().copied();
        let row = Row {
            id: uuid::Builder::from_unix_timestamp_millis(now.as_millis() as u64, &random).into_uuid(),
            workspace: self.agent.workspace,
            agent: self.agent.id,
            created_at: now.as_micros() as i64,
            cost: outcome.as_ref().map_or(Cents::ZERO, |(credits, _)| credits.price()),
            latency_ms: ((latency.as_micros() + 500) / 1_000) as u32,
            provider: self.provider,
            tool: self.tool,
            error_code: failure.map_or("", FailureCode::as_str),
            session: self.session,
            arguments: &self.arguments,
            result: &self.result,
        };
        Filed {
            gateway: self.gateway,
            ticket: self.gateway.recorder.append(&row),
            row,
            payment: outcome.ok(),
            failure,
            latency,
            trace: self.trace.as_ref(),
        }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if !self.is_closed {
            self.file(Err(if std::thread::panicking() { FailureCode::InternalError } else { FailureCode::Cancelled }));
        }
    }
}

/// A row on its way to the disk. However its call ends from here, the drop pays unless the row was made free.
struct Filed<'a> {
    gateway: &'a Gateway,
    row: Row<'a>,
    ticket: CommitTicket,
    payment: Option<Payment<'a>>,
    failure: Option<FailureCode>,
    latency: Duration,
    trace: Option<&'a Context>,
}

impl Drop for Filed<'_> {
    fn drop(&mut self) {
        let stats = &self.gateway.stats;
        if self.ticket.has_failed() {
            self.failure.get_or_insert(FailureCode::InternalError);
            self.row.waive();
        } else if let Some((credits, budget)) = self.payment.take() {
            credits.spend();
            budget.spend(self.row.day());
        }
        stats.count_call(self.failure, self.latency);
        self.trace.inspect(|trace| traces::close(trace, &self.row));
        self.gateway.calls.give_back(self.row.workspace, 1);
        stats.calls_in_flight.fetch_sub(1, Relaxed);
    }
}
