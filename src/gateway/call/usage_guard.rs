//! Records a call's one usage row, with its metrics and its span.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use chrono::NaiveDate;
use opentelemetry::Context;
use uuid::Uuid;

use super::context::{CallContext, CallError};
use crate::config::Money;
use crate::gateway::detach::CallState;
use crate::gateway::{WorkerContext, traces};
use crate::mcp::{Call, Delivery, Failure, FailureCode, Output};
use crate::tool::Agent;
use crate::usage::{MAX_PAYLOAD_LEN, Reservation, Row, sessions};

/// A call that is cancelled or panics never gets to [`UsageGuard::record`], so the drop writes a free row for it.
pub struct UsageGuard<'a> {
    gateway: &'a WorkerContext,
    agent: &'a Agent,
    tool: &'a str,
    provider: &'a str,
    session: &'a str,
    /// Empty unless the agent has its payloads recorded.
    arguments: String,
    started: Instant,
    trace: Option<Context>,
    state: &'a CallState,
}

impl<'a> UsageGuard<'a> {
    pub fn start(context: CallContext<'a>, agent: &'a Agent, call: Call<'a>) -> Self {
        let tool = agent.table.tools.get(call.name).map(|tool| &**tool);
        Self {
            gateway: context.gateway,
            agent,
            tool: call.name,
            provider: tool.map_or("unknown", |tool| &tool.provider),
            session: sessions::id(context.session).unwrap_or_default(),
            arguments: if agent.records_payloads { call.arguments.to_json() } else { String::new() },
            started: Instant::now(),
            trace: context.gateway.traces.as_ref().map(|traces| traces.open(context.trace, tool)),
            state: context.state,
        }
    }

    /// The call's own span, if traces are on.
    pub fn trace(&self) -> Option<Context> {
        self.trace.clone()
    }

    /// Waits until the row is on the disk, and gives its day. After an error, the row is a free one.
    pub async fn record(&self, outcome: &Result<(Output, Reservation<'_>), Failure>) -> Result<NaiveDate, CallError> {
        self.state.is_recording.store(true, Relaxed);
        let latency = self.started.elapsed();
        let result = self.recorded_result(outcome);
        let cost = outcome.as_ref().map_or(Money::ZERO, |(_, reservation)| reservation.price());
        let failure = outcome.as_ref().err();
        let code = failure.map(|failure| failure.code);
        let mut row = Row { cost, result: &result, ..self.row(code, latency) };

        let ticket = self.gateway.recorder.append(&row);
        let Err(why) = ticket.synced().await else {
            self.report(&row, code, latency);
            return Ok(row.day());
        };
        row.waive();
        self.report(&row, code.or(Some(FailureCode::InternalError)), latency);
        if failure.is_some_and(|failure| failure.delivery == Delivery::NotSent) {
            return Err(CallError::Rejected("the usage spool cannot be written; nothing was run"));
        }
        Err(CallError::NotRecorded(why))
    }

    fn recorded_result(&self, outcome: &Result<(Output, Reservation<'_>), Failure>) -> String {
        if !self.agent.records_payloads {
            return String::new();
        }
        let mut result = Vec::new();
        match outcome {
            Ok((output, _)) => output.write(&mut result),
            Err(failure) => result.extend_from_slice(failure.message.as_bytes()),
        }
        // A little more than is kept, so that the row shows that it was cut.
        result.truncate(MAX_PAYLOAD_LEN + 4);
        String::from_utf8_lossy(&result).into_owned()
    }

    /// With no cost and no result.
    fn row(&self, failure: Option<FailureCode>, latency: Duration) -> Row<'_> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut random = [0; 10];
        random.copy_from_slice(&Uuid::new_v4().as_bytes()[6..]);
        Row {
            id: uuid::Builder::from_unix_timestamp_millis(now.as_millis() as u64, &random).into_uuid(),
            workspace: self.agent.workspace,
            agent: self.agent.id,
            created_at: now.as_micros() as i64,
            cost: Money::ZERO,
            latency_ms: ((latency.as_micros() + 500) / 1_000) as u32,
            provider: self.provider,
            tool: self.tool,
            error_code: failure.map_or("", FailureCode::as_str),
            session: self.session,
            arguments: &self.arguments,
            result: "",
        }
    }

    fn report(&self, row: &Row<'_>, failure: Option<FailureCode>, latency: Duration) {
        self.gateway.stats.count_call(failure, latency);
        if let Some(trace) = &self.trace {
            traces::close(trace, row);
        }
    }
}

impl Drop for UsageGuard<'_> {
    fn drop(&mut self) {
        if self.state.is_recording.load(Relaxed) {
            return;
        }
        let failure = Some(if std::thread::panicking() { FailureCode::InternalError } else { FailureCode::Cancelled });
        let latency = self.started.elapsed();
        let row = self.row(failure, latency);
        self.gateway.recorder.append(&row);
        self.report(&row, failure, latency);
    }
}
