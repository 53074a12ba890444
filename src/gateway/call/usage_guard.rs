//! Records a call's one usage row, with its metrics and its span.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use chrono::NaiveDate;
use http::StatusCode;
use opentelemetry::Context;
use uuid::Uuid;

use super::context::{CallContext, CallError};
use super::rules::Ruling;
use crate::config::Money;
use crate::gateway::detach::CallState;
use crate::gateway::{WorkerContext, traces};
use crate::http::RequestId;
use crate::json::truncate;
use crate::mcp::{Call, Delivery, Failure, FailureCode, Output};
use crate::tool::{Agent, Tool, Waiting};
use crate::usage::{Amount, MAX_PAYLOAD_LEN, Row, sessions};
use crate::users::Access;

const MAX_MESSAGE_PART_LEN: usize = 300;

/// A call that is cancelled or panics never gets to [`UsageGuard::record`], so the drop writes a free row for it.
pub struct UsageGuard<'a> {
    worker: &'a WorkerContext,
    agent: &'a Agent,
    access: Option<&'a Access>,
    /// Empty unless a site's visitor makes the call.
    site: &'a str,
    name: &'a str,
    /// `None` if the agent has no tool of that name.
    tool: Option<&'a Tool>,
    request_id: RequestId,
    session: &'a str,
    /// Empty unless the agent has its payloads recorded.
    arguments: String,
    started: Instant,
    approval_waits: &'a Waiting,
    /// How long the request's earlier calls had waited for approvals when this one started.
    waited_before: Duration,
    trace: Option<Context>,
    state: &'a CallState,
}

impl<'a> UsageGuard<'a> {
    pub fn start(context: CallContext<'a>, agent: &'a Agent, call: Call<'a>) -> Self {
        let tool = agent.table.tool_for(call).map(|tool| &**tool);
        Self {
            worker: context.worker,
            agent,
            access: context.request.principal.access.as_deref(),
            site: context
                .request
                .principal
                .visitor
                .as_ref()
                .map_or("", |visitor| &visitor.calls.slug),
            name: call.name,
            tool,
            request_id: context.request.request_id,
            session: sessions::id(context.session).unwrap_or_default(),
            arguments: if agent.records_payloads {
                call.arguments.to_json()
            } else {
                String::new()
            },
            started: Instant::now(),
            approval_waits: &context.request.approval_waits,
            waited_before: context.request.approval_waits.total(),
            trace: context
                .worker
                .traces
                .as_ref()
                .map(|traces| traces.start_span(context.trace, tool)),
            state: context.state,
        }
    }

    /// The call's own span, if traces are on.
    pub fn trace(&self) -> Option<Context> {
        self.trace.clone()
    }

    /// Waits until the row is on the disk, and returns its day. After an error, the row is a free one.
    pub async fn record(
        &self,
        outcome: &Result<Output, Failure>,
        cost: Amount,
        ruling: &Ruling,
        is_replay: bool,
    ) -> Result<NaiveDate, CallError> {
        let latency = self.started.elapsed();
        let result = self.recorded_result(outcome);
        let failure = outcome.as_ref().err();
        let code = failure.map(|failure| failure.code);
        let status = failure.and_then(Failure::upstream_status);
        let upstream_status = status.as_ref().map_or("", StatusCode::as_str);
        let error_message = &failure
            .map(|failure| self.error_message(&failure.summary()))
            .unwrap_or_default();
        let mut row = Row {
            cost: cost.money(),
            is_counted: cost.calls() > 0,
            is_replay,
            rule: ruling.decided_by(),
            rule_debit: ruling.debit(),
            result: &result,
            upstream_status,
            error_message,
            ..self.row(code, latency)
        };

        self.state.is_recording.store(true, Relaxed);
        let ticket = self.worker.recorder.append(&row);
        let Err(reason) = ticket.synced().await else {
            self.report(&row, code, latency);
            return Ok(row.day());
        };
        row.waive();
        self.report(&row, code.or(Some(FailureCode::InternalError)), latency);
        if failure.is_some_and(|failure| failure.delivery == Delivery::NotSent) {
            return Err(CallError::Rejected(
                "the usage spool cannot be written; nothing was run",
            ));
        }
        Err(CallError::NotRecorded(reason))
    }

    fn recorded_result(&self, outcome: &Result<Output, Failure>) -> String {
        if !self.agent.records_payloads {
            return String::new();
        }
        // A little more than is kept, so that the row shows that it was cut.
        let len = MAX_PAYLOAD_LEN + 4;
        let result = match outcome {
            Ok(output) => output.start(len),
            Err(failure) => failure.message.bytes().take(len).collect(),
        };
        String::from_utf8_lossy(&result).into_owned()
    }

    fn error_message(&self, cause: &str) -> String {
        let operation = self
            .tool
            .map(|tool| tool.handler.operation_name())
            .unwrap_or_default();
        let cause = truncate(cause, MAX_MESSAGE_PART_LEN);
        if operation.is_empty() {
            return cause.into_owned();
        }
        format!("{}: {cause}", truncate(&operation, MAX_MESSAGE_PART_LEN))
    }

    /// With no cost, result or message.
    fn row(&self, failure: Option<FailureCode>, latency: Duration) -> Row<'_> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut random = [0; 10];
        random.copy_from_slice(&Uuid::new_v4().as_bytes()[6..]);
        Row {
            id: uuid::Builder::from_unix_timestamp_millis(now.as_millis() as u64, &random)
                .into_uuid(),
            workspace: self.agent.workspace,
            agent: self.agent.id,
            created_at: now.as_micros() as i64,
            cost: Money::ZERO,
            latency_ms: ((latency.as_micros() + 500) / 1_000) as u32,
            provider: self.tool.map_or("unknown", |tool| &tool.provider),
            tool: self.name,
            error_code: failure.map_or("", FailureCode::as_str),
            session: self.session,
            arguments: &self.arguments,
            result: "",
            request_id: self.request_id.as_str(),
            upstream_status: "",
            error_message: "",
            user: self.access.and_then(Access::user_id),
            token: self.access.and_then(Access::budgeted_token),
            is_counted: false,
            is_replay: false,
            rule: "",
            rule_debit: None,
            site: self.site,
        }
    }

    fn report(&self, row: &Row<'_>, failure: Option<FailureCode>, latency: Duration) {
        self.worker.stats.count_call(failure, latency);
        let is_error = failure.is_some_and(FailureCode::blames_source);
        let has_tried_source = failure.is_none() || is_error || self.state.sent.get();
        if has_tried_source
            && !row.is_replay
            && self.tool.is_some()
            && let Some(kind) = row.provider_kind()
        {
            let waited = self
                .approval_waits
                .total()
                .saturating_sub(self.waited_before);
            let latency = latency.saturating_sub(waited);
            let sources = &self.worker.stats.sources;
            sources.count(row.workspace, kind, row.provider, is_error, latency);
        }
        if let Some(trace) = &self.trace {
            let user = self.access.and_then(|access| access.user.as_deref());
            traces::end_span(trace, row, user);
        }
    }
}

impl Drop for UsageGuard<'_> {
    fn drop(&mut self) {
        if self.state.is_recording.load(Relaxed) {
            return;
        }
        let code = if std::thread::panicking() {
            FailureCode::InternalError
        } else {
            FailureCode::Cancelled
        };
        let latency = self.started.elapsed();
        let error_message = &self.error_message(code.description());
        let row = Row {
            error_message,
            ..self.row(Some(code), latency)
        };
        self.worker.recorder.append(&row);
        self.report(&row, Some(code), latency);
    }
}
