//! A visitor's call of a site's tool, which is made as a call of that tool's agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use smallvec::SmallVec;

use super::visitors::{Action, VisitorAddress};
use crate::gateway::WorkerContext;
use crate::gateway::agent::{RequestBody, memory_needed};
use crate::gateway::call::{CallContext, CallError, call};
use crate::gateway::detach::{CallState, Detachable};
use crate::gateway::principal::{Principal, Visitor};
use crate::gateway::request::ClientRequest;
use crate::http::{
    ApiError, BufferPermit, JSON, NO_ROOM, RequestId, Response, offload, query_param, read_request,
    typed_response,
};
use crate::json::{Json, Tape};
use crate::mcp::{Call, Delivery, Failure, FailureCode};
use crate::snapshot::{PublicTool, Site, SiteCalls};
use crate::usage::sites::SiteEvent;

const MAX_BODY_LEN: usize = 256 << 10;
const TRY_LATER: &str = "the tool is not available now; try again later";

pub struct PostedCall<'a> {
    pub public_id: &'a str,
    /// The site's name for it.
    pub tool: &'a str,
    pub address: VisitorAddress,
    pub id: RequestId,
    pub request: &'a Parts,
}

impl PostedCall<'_> {
    /// A page gives it in the query, because a header would cost a preflight request.
    fn idempotency_key(&self) -> Option<SmallVec<[u8; 256]>> {
        let header = self.request.headers.get("idempotency-key");
        let header = header.map(|key| SmallVec::from_slice(key.as_bytes()));
        header.or_else(|| query_param(self.request.uri.query(), "idempotency_key"))
    }
}

fn find<'a>(site: &'a Site, name: &str) -> Result<(&'a SiteCalls, &'a PublicTool), ApiError> {
    let found = site
        .calls
        .as_deref()
        .and_then(|calls| Some((calls, calls.tools.get(name)?)));
    found.ok_or_else(no_such_tool)
}

fn no_such_tool() -> ApiError {
    ApiError::not_found("this site offers no such tool")
}

pub async fn handle(
    worker: &Arc<WorkerContext>,
    site: &Site,
    posted: PostedCall<'_>,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let (calls, tool) = find(site, posted.tool)?;
    let admitted = worker.visitors.admit(
        site.compiled.id,
        posted.address,
        Action::Call,
        &calls.visitor_rate,
    );
    admitted.map_err(ApiError::rate_limited)?;
    let workspace = {
        let snapshot = worker.snapshots.load();
        let agent = snapshot.agents.get(&tool.agent).ok_or_else(no_such_tool)?;
        agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
        agent.workspace
    };
    let buffer_permit = worker.buffer_permit(workspace);
    let body = read_request(
        body,
        MAX_BODY_LEN.min(worker.max_request_len),
        Some(&buffer_permit),
    )
    .await?;

    // The tool may have been switched off while the body arrived.
    let site = Arc::clone(worker.snapshots.load().site(posted.public_id)?);
    let (_, tool) = find(&site, posted.tool)?;
    let state = Arc::<CallState>::default();
    let scheduling = worker.scheduling(workspace, Some(Arc::clone(&state)));
    let visitor_call = VisitorCall {
        worker: Arc::clone(worker),
        // To repeat a read does no harm, so that is never stored.
        idempotency_key: posted
            .idempotency_key()
            .filter(|_| !tool.is_read_only)
            .map(SmallVec::into_vec),
        tool: posted.tool.into(),
        address: posted.address,
        id: posted.id,
        site,
        state,
    };
    Detachable::new(visitor_call.run(body, buffer_permit), scheduling).await
}

/// It owns all that it needs, because a call that has been sent outlives its visitor's request.
struct VisitorCall {
    worker: Arc<WorkerContext>,
    site: Arc<Site>,
    tool: String,
    address: VisitorAddress,
    id: RequestId,
    idempotency_key: Option<Vec<u8>>,
    state: Arc<CallState>,
}

/// All that a visitor learns of a failure, and the kind under which the site's owner sees it.
struct PublicFailure {
    shown: ApiError,
    kind: &'static str,
}

impl VisitorCall {
    async fn run(self, body: Bytes, buffer_permit: BufferPermit) -> Result<Response, ApiError> {
        let started = Instant::now();
        let (calls, tool) = find(&self.site, &self.tool)?;
        let outcome = self.respond(calls, tool, &body, buffer_permit).await;
        let site = &self.site.compiled;
        if site.template.has_analytics && !tool.has_code {
            let event = SiteEvent {
                tool: &self.tool,
                is_call: true,
                error: outcome.as_ref().err().map_or("", |failure| failure.kind),
                millis: (started.elapsed().as_micros() as u64 + 500) / 1_000,
            };
            self.worker.site_usage.add(site.id, &event);
        }
        outcome.map_err(|failure| failure.shown)
    }

    async fn respond(
        &self,
        calls: &SiteCalls,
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
            invalid_arguments("the body must be the arguments, as a JSON object".into())
        })?;
        if !buffer_permit.allows(memory_needed(body, &tape)) {
            return Err(CallError::Rejected(NO_ROOM).into());
        }
        let mut coerced = None;
        if let Some(validator) = &tool.validator {
            offload::before_validating(tape.root().node_count(), validator.schema().len()).await;
            coerced = validator.check(tape.root()).map_err(invalid_arguments)?;
        }
        let coerced = coerced.as_ref().map(Tape::from_value);
        let arguments = coerced.as_ref().unwrap_or(&tape).root();

        let visitor = Visitor {
            site: Arc::clone(&calls.slug),
            address: self.address.0,
        };
        let principal = Principal {
            agent: tool.agent,
            key: None,
            access: None,
            visitor: Some(Arc::new(visitor)),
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
            Err(CallError::Failed(failure)) if failure.code == FailureCode::InvalidArguments => {
                return Err(invalid_arguments(
                    Box::pin(self.explain_arguments(tool, arguments)).await,
                ));
            }
            Err(error) => return Err(error.into()),
        };
        let mut out = Vec::with_capacity(2_048);
        let body = match output.write_around_long_text(&mut out) {
            Some(long_text) => long_text.into_body(out, buffer_permit),
            None => buffer_permit.until_sent(out).into(),
        };
        Ok(typed_response(StatusCode::OK, JSON, body))
    }

    /// Only a schema that the page has been given may be quoted. Any other cause could name a setting.
    async fn explain_arguments(&self, tool: &PublicTool, arguments: Json<'_>) -> String {
        let called = self
            .worker
            .snapshots
            .load()
            .agents
            .get(&tool.agent)
            .and_then(|agent| agent.table.tools.get(tool.name.as_str()).cloned());
        if let Some(called) = called.filter(|_| tool.has_its_schema) {
            offload::before_validating(arguments.node_count(), called.definition.len()).await;
            if let Err(Failure { message, .. }) = called.check(arguments) {
                return message;
            }
        }
        "the arguments or the idempotency key were refused".into()
    }
}

fn invalid_arguments(message: String) -> PublicFailure {
    let kind = FailureCode::InvalidArguments.as_str();
    PublicFailure {
        shown: ApiError::new(StatusCode::BAD_REQUEST, kind, message),
        kind,
    }
}

impl From<CallError> for PublicFailure {
    fn from(error: CallError) -> Self {
        let failure = Failure::from(error);
        let kind = failure.code.as_str();
        let shown = |status, message: &'static str| ApiError::new(status, kind, message);
        let shown = match failure.code {
            FailureCode::DeniedByRule => {
                shown(StatusCode::FORBIDDEN, "the site does not allow this call")
            }
            FailureCode::RateLimited => ApiError::rate_limited(Duration::from_secs(1)),
            FailureCode::BudgetExceeded => shown(StatusCode::TOO_MANY_REQUESTS, TRY_LATER),
            FailureCode::StillRunning => shown(
                StatusCode::CONFLICT,
                "the same call is still running; repeat it to get its result",
            ),
            FailureCode::UpstreamError => match failure.upstream_status() {
                Some(StatusCode::NOT_FOUND) => {
                    ApiError::not_found("the tool has found no such thing")
                }
                _ => shown(StatusCode::BAD_GATEWAY, "the tool has failed"),
            },
            FailureCode::Timeout => shown(
                StatusCode::GATEWAY_TIMEOUT,
                "the tool ran out of time, and may have acted",
            ),
            _ if failure.code == FailureCode::OutcomeUnknown
                || failure.delivery != Delivery::NotSent =>
            {
                let code = FailureCode::OutcomeUnknown.as_str();
                ApiError::new(
                    StatusCode::BAD_GATEWAY,
                    code,
                    "the call was cut off, and may have acted",
                )
            }
            _ => ApiError::unavailable(TRY_LATER),
        };
        Self { shown, kind }
    }
}
