//! A visitor's call of a site's tool, which is made as a call of that tool's agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use serde_json::Value;

use super::failure::{PublicFailure, no_such_tool};
use super::visitors::{Action, VisitorAddress};
use crate::config::WorkspaceId;
use crate::gateway::WorkerContext;
use crate::gateway::agent::{RequestBody, memory_needed};
use crate::gateway::call::{CallContext, CallError, call};
use crate::gateway::detach::{CallState, Detachable};
use crate::gateway::principal::{AuthError, Principal, Visitor};
use crate::gateway::request::ClientRequest;
use crate::http::{
    ApiError, BufferPermit, JSON, NO_ROOM, RequestId, Response, offload, pin_in_place, query_param,
    read_request, typed_response,
};
use crate::json::{Json, Tape};
use crate::mcp::{Call, FailureCode};
use crate::openapi::ArgumentValidator;
use crate::snapshot::{PublicTool, Site};
use crate::tool::Tool;
use crate::usage::sites::SiteEvent;

const MAX_BODY_LEN: usize = 256 << 10;
/// A key of this length is taken to be random, so it finds its call from any address.
const MIN_RANDOM_KEY_LEN: usize = 32;
/// After a call has found the budget spent, the next ones are refused for this long with no usage row and no database.
const BUDGET_PAUSE: Duration = Duration::from_secs(1);

pub struct PostedCall<'a> {
    /// The site's name for it.
    pub tool: &'a str,
    pub address: VisitorAddress,
    pub id: RequestId,
    pub request: &'a Parts,
}

impl PostedCall<'_> {
    /// A page gives it in the query, because a header would cost a preflight request.
    fn idempotency_key(&self) -> Option<Vec<u8>> {
        match self.request.headers.get("idempotency-key") {
            Some(key) => Some(key.as_bytes().to_vec()),
            None => Some(query_param(self.request.uri.query(), "idempotency_key")?.into_vec()),
        }
    }
}

/// Adds a call to what the site's owner sees. `error` is empty for a success.
pub fn count(worker: &WorkerContext, site: &Site, tool: &str, error: &'static str, time: Duration) {
    if site.compiled.template.has_analytics && site.public_tool(tool).is_some() {
        let millis = (time.as_micros() as u64 + 500) / 1_000;
        worker.site_usage.add(
            site.compiled.id,
            &SiteEvent {
                tool,
                is_call: true,
                error,
                millis,
            },
        );
    }
}

pub async fn handle(
    worker: &Arc<WorkerContext>,
    site: Arc<Site>,
    posted: PostedCall<'_>,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let calls = site.calls.as_ref().ok_or_else(no_such_tool)?;
    let (name, tool) = calls
        .tools
        .get_key_value(posted.tool)
        .ok_or_else(no_such_tool)?;
    let admitted = worker.visitors.admit(
        site.compiled.id,
        posted.address,
        Action::Call,
        &calls.visitor_rate,
    );
    let admitted = admitted
        .map_err(PublicFailure::rate_limited)
        .and_then(|()| admit_to_agent(worker, tool));
    let workspace = admitted.map_err(|failure| {
        if !tool.has_code {
            count(worker, &site, name, failure.kind, Duration::ZERO);
        }
        failure.shown
    })?;
    let buffer_permit = worker.buffer_permit(workspace);
    let body = read_request(
        body,
        MAX_BODY_LEN.min(worker.max_request_len),
        Some(&buffer_permit),
    )
    .await?;

    // To repeat a read does no harm, so that is never stored.
    let idempotency_key = (!tool.is_read_only)
        .then(|| posted.idempotency_key())
        .flatten();
    let has_short_key = idempotency_key
        .as_ref()
        .is_some_and(|key| key.len() < MIN_RANDOM_KEY_LEN);
    let visitor = Visitor {
        calls: Arc::clone(calls),
        tool: Arc::clone(name),
        address: has_short_key.then_some(posted.address.0),
    };
    let state = Arc::<CallState>::default();
    let scheduling = worker.scheduling(workspace, Some(Arc::clone(&state)));
    let visitor_call = VisitorCall {
        worker: Arc::clone(worker),
        site,
        visitor: Arc::new(visitor),
        id: posted.id,
        idempotency_key,
        state,
    };
    let work = pin_in_place(|| visitor_call.run(body, buffer_permit));
    Detachable::new(work, scheduling).await
}

/// Returns the agent's workspace.
fn admit_to_agent(worker: &WorkerContext, tool: &PublicTool) -> Result<WorkspaceId, PublicFailure> {
    if tool
        .budget_refused_at
        .lock()
        .is_some_and(|at| at.elapsed() < BUDGET_PAUSE)
    {
        return Err(PublicFailure::budget_spent());
    }
    let snapshot = worker.snapshots.load();
    let withdrawn = || PublicFailure::of(AuthError::Deleted.into(), false);
    let agent = snapshot.agents.get(&tool.agent).ok_or_else(withdrawn)?;
    agent
        .rate_limiter
        .take()
        .map_err(PublicFailure::rate_limited)?;
    Ok(agent.workspace)
}

/// It owns all that it needs, because a call that has been sent outlives its visitor's request.
struct VisitorCall {
    worker: Arc<WorkerContext>,
    site: Arc<Site>,
    visitor: Arc<Visitor>,
    id: RequestId,
    idempotency_key: Option<Vec<u8>>,
    state: Arc<CallState>,
}

impl VisitorCall {
    async fn run(self, body: Bytes, buffer_permit: BufferPermit) -> Result<Response, ApiError> {
        let started = Instant::now();
        let name = &self.visitor.tool;
        let tool = self.site.public_tool(name).ok_or_else(no_such_tool)?;
        let outcome = self.respond(tool, &body, buffer_permit).await;
        if !tool.has_code {
            let error = outcome.as_ref().err().map_or("", |failure| failure.kind);
            count(&self.worker, &self.site, name, error, started.elapsed());
        }
        outcome.map_err(|failure| failure.shown)
    }

    async fn respond(
        &self,
        tool: &PublicTool,
        body: &[u8],
        buffer_permit: BufferPermit,
    ) -> Result<Response, PublicFailure> {
        offload::before_parsing(body.len()).await;
        let mut scratch = Vec::new();
        let body = if body.is_empty() { b"{}" } else { body };
        let tape = Tape::parse(body, &mut scratch)
            .ok()
            .filter(|tape| tape.root().is_object());
        let tape = tape.ok_or_else(|| {
            PublicFailure::invalid_arguments("the body must be the arguments, as a JSON object")
        })?;
        if !buffer_permit.allows(memory_needed(body, &tape)) {
            return Err(PublicFailure::of(CallError::Rejected(NO_ROOM), false));
        }
        let coerced = match &tool.validator {
            Some(validator) => {
                pin_in_place(|| self.check_own_schema(tool, validator, tape.root())).await?
            }
            None => None,
        };
        let coerced = coerced.as_ref().map(Tape::from_value);
        let arguments = coerced.as_ref().unwrap_or(&tape).root();

        let principal = Principal {
            agent: tool.agent,
            key: None,
            access: None,
            visitor: Some(Arc::clone(&self.visitor)),
        };
        let context = CallContext {
            worker: &self.worker,
            request: &ClientRequest::new(principal, self.id, None),
            state: &self.state,
            session: b"",
            // Visitors can share an address, so only a key shows that a call is a repeat.
            is_from_client: self.idempotency_key.is_some(),
            idempotency_key: self.idempotency_key.as_deref(),
            may_wait: false,
            resumption: None,
            depth: 0,
            buffer_permit: &buffer_permit,
            peer: None,
            destination: None,
            trace: None,
        };
        let output = match call(context, Call::nested(&tool.name, arguments)).await {
            Ok(output) => output,
            Err(error) => return Err(pin_in_place(|| self.explain(error, tool, arguments)).await),
        };
        let mut out = Vec::with_capacity(2_048);
        let body = match output.write_around_long_text(&mut out) {
            Some(long_text) => long_text.into_body(out, buffer_permit),
            None => buffer_permit.until_sent(out).into(),
        };
        Ok(typed_response(StatusCode::OK, JSON, body))
    }

    fn called(&self, tool: &PublicTool) -> Option<Arc<Tool>> {
        let snapshot = self.worker.snapshots.load();
        snapshot
            .agents
            .get(&tool.agent)?
            .table
            .tools
            .get(tool.name.as_str())
            .cloned()
    }

    /// The site's schema holds for the arguments as the called tool coerces them. Returns them if they have been coerced.
    async fn check_own_schema(
        &self,
        tool: &PublicTool,
        validator: &ArgumentValidator,
        arguments: Json<'_>,
    ) -> Result<Option<Value>, PublicFailure> {
        let called = self.called(tool);
        let called_len = called.as_ref().map_or(0, |called| called.definition.len());
        offload::before_validating(
            arguments.node_count(),
            validator.schema().len() + called_len,
        )
        .await;
        let coerced = validator
            .check(arguments)
            .map_err(PublicFailure::invalid_arguments)?;
        let tape = coerced.as_ref().map(Tape::from_value);
        let as_sent = called.and_then(|called| {
            called
                .check(tape.as_ref().map_or(arguments, Tape::root))
                .ok()?
        });
        if let Some(as_sent) = &as_sent {
            validator
                .check(Tape::from_value(as_sent).root())
                .map_err(PublicFailure::invalid_arguments)?;
        }
        drop(tape);
        Ok(coerced)
    }

    async fn explain(
        &self,
        error: CallError,
        tool: &PublicTool,
        arguments: Json<'_>,
    ) -> PublicFailure {
        match &error {
            CallError::Failed(failure) if failure.code == FailureCode::InvalidArguments => {
                return PublicFailure::invalid_arguments(
                    self.explain_arguments(tool, arguments).await,
                );
            }
            CallError::Failed(failure) if failure.code == FailureCode::BudgetExceeded => {
                *tool.budget_refused_at.lock() = Some(Instant::now());
            }
            _ => {}
        }
        PublicFailure::of(error, !tool.is_read_only)
    }

    /// Only a schema that the page has been given may be quoted. Any other cause could name a setting.
    async fn explain_arguments(&self, tool: &PublicTool, arguments: Json<'_>) -> String {
        if let Some(called) = self.called(tool).filter(|_| tool.has_its_schema) {
            offload::before_validating(arguments.node_count(), called.definition.len()).await;
            if let Err(failure) = called.check(arguments) {
                return failure.message;
            }
        }
        match self.idempotency_key {
            Some(_) => "the tool refuses these arguments, or their idempotency key".into(),
            None => "the tool refuses these arguments".into(),
        }
    }
}
