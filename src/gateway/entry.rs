//! A call's usage row, from the call's start to the spool.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use chrono::NaiveDate;
use uuid::Uuid;

use super::Gateway;
use crate::config::Cents;
use crate::mcp::{Call, FailureCode};
use crate::tool::{Agent, Tool};
use crate::usage::{MAX_PAYLOAD_LEN, Row};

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
    is_closed: bool,
}

impl<'a> Entry<'a> {
    pub fn open(
        gateway: &'a Gateway,
        agent: &'a Agent,
        call: Call<'a>,
        tool: Option<&'a Tool>,
        session: &'a str,
    ) -> Self {
        gateway.stats.calls_in_flight.fetch_add(1, Relaxed);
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
            is_closed: false,
        }
    }

    pub fn record_result(&mut self, result: &[u8]) {
        if self.agent.records_payloads {
            // A little more than is kept, so that the row shows that it was cut.
            self.result = String::from_utf8_lossy(&result[..result.len().min(MAX_PAYLOAD_LEN + 4)]).into_owned();
        }
    }

    /// Gives the row's day if it is in the spool. If it is not, it is kept as a failure that costs nothing.
    pub fn close(&mut self, outcome: Result<Cents, FailureCode>) -> Option<NaiveDate> {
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
            session: self.session,
            arguments: &self.arguments,
            result: &self.result,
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
        appended.ok().map(|()| row.day())
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        if !self.is_closed {
            self.close(Err(if std::thread::panicking() { FailureCode::InternalError } else { FailureCode::Cancelled }));
        }
    }
}
