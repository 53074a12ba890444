//! An agent's or a Builder's endpoint: who may send to it, and what each message gets.

mod answers;
mod application;
mod authenticate;
mod batch;
mod content;
mod endpoint;
mod listen;
mod message;
mod refusal;
mod reply;
mod sender;
mod tasks;
mod tool_list;

use std::fmt::Display;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{self, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use memchr::memmem::Finder;
use tokio::sync::mpsc;

use authenticate::{Caller, known_caller, load_caller, was_issued};
use batch::handle_batch;
pub use endpoint::Endpoint;
use message::handle_message;
use refusal::Unread;
pub use reply::CountedAs;
use sender::Sender;

use super::WorkerContext;
use super::detach::Detachable;
use super::sse_response::with_events;
use crate::config::Digest;
use crate::http::{
    ApiError, Body, BufferPermit, NO_ROOM, RequestId, Response, bearer, offload, pin_in_place,
    read_request, respond,
};
use crate::json::Tape;
use crate::mcp::{self, Capabilities, Message, Request, RpcError};
use crate::tool::Agent;

/// Past this, progress is dropped until the caller has caught up.
const MAX_UNSENT_EVENTS: usize = 16;

pub trait RequestBody: hyper::body::Body<Data = Bytes> + Unpin {}
impl<B: hyper::body::Body<Data = Bytes> + Unpin> RequestBody for B {}

pub async fn handle(
    worker: &Arc<WorkerContext>,
    endpoint: Endpoint,
    id: RequestId,
    request: &mut Parts,
    body: impl RequestBody,
) -> Response {
    // A page that DNS rebinding has pointed here has an Origin equal to its Host, so only an allow list is safe.
    let origin = request.headers.remove(ORIGIN);
    let is_allowed = |origin: &HeaderValue| worker.origins.iter().any(|allowed| origin == allowed);
    if !origin.as_ref().is_none_or(is_allowed) {
        let message = "this Origin is not allowed; the operator can allow it with --allow-origin";
        return reject(worker, endpoint, id, request, ApiError::forbidden(message));
    }
    let mut response = if origin.is_some() && request.method == Method::OPTIONS {
        preflight()
    } else {
        let result = post(worker, endpoint, id, request, body).await;
        result.unwrap_or_else(|error| reject(worker, endpoint, id, request, error))
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("*"),
        );
    }
    response
}

/// Logs the error, and returns its response.
fn reject(
    worker: &WorkerContext,
    endpoint: Endpoint,
    id: RequestId,
    request: &Parts,
    error: ApiError,
) -> Response {
    let log = |reason: &dyn Display| {
        worker
            .stats
            .rejections
            .log(id, endpoint.id(), error.status, reason)
    };
    let snapshot = worker.snapshots.load();
    let agent = endpoint.agent(&snapshot).map(Arc::as_ref);
    let bearer = bearer(&request.headers);
    match error.status {
        // Legacy clients end their session with a DELETE, as a matter of course.
        StatusCode::METHOD_NOT_ALLOWED => {}
        // Its message quotes the body.
        StatusCode::BAD_REQUEST => log(&"the body is not valid"),
        // The response is the same for all causes, so that it reveals no agent.
        StatusCode::UNAUTHORIZED if agent.is_none() => log(&"there is no such agent"),
        StatusCode::UNAUTHORIZED if bearer.is_none() => log(&"it has no key"),
        StatusCode::UNAUTHORIZED if was_issued(worker, agent, bearer) => log(&error),
        StatusCode::UNAUTHORIZED => log(&"its key is wrong or revoked"),
        _ => log(&error),
    }
    error.into_response()
}

fn preflight() -> Response {
    let mut response = respond(StatusCode::NO_CONTENT, HeaderMap::new(), Body::default());
    response.headers_mut().insert(
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        HeaderValue::from_static("Authorization, *"),
    );
    response
}

async fn post(
    worker: &Arc<WorkerContext>,
    endpoint: Endpoint,
    request_id: RequestId,
    request: &mut Parts,
    mut body: impl RequestBody,
) -> Result<Response, ApiError> {
    let bearer = bearer(&request.headers);
    let known = bearer.and_then(|bearer| known_caller(worker, endpoint, Digest::of(bearer)));
    let caller = match known {
        Some(caller) => caller,
        None => pin_in_place(|| request_id.scope(load_caller(worker, endpoint, bearer))).await?,
    };
    if request.method != Method::POST {
        return listen_by_get(worker, endpoint, request_id, request, caller);
    }
    let admitted = caller
        .agent
        .rate_limiter
        .take()
        .map_err(ApiError::rate_limited);
    if let Endpoint::Application(_, route) = endpoint {
        admitted?;
        return pin_in_place(|| {
            request_id.scope(application::handle(worker, route, &caller, body))
        })
        .await;
    }
    let Caller {
        agent, principal, ..
    } = caller;
    if !agent.is_enabled {
        admitted?;
        return Err(ApiError::forbidden("this agent is disabled"));
    }
    let buffer_permit = worker.buffer_permit(agent.workspace);
    let read = match admitted {
        Ok(()) => read_request(&mut body, worker.max_request_len, Some(&buffer_permit)).await,
        Err(error) => Err(error),
    };
    let body = match read {
        Ok(body) => body,
        Err(error) => {
            let limit = worker.max_request_len;
            let reply =
                pin_in_place(|| refusal::reply_to_unread(&error, body, limit, &request.headers));
            match reply.await {
                Some(Unread::Cancellation(body)) => {
                    worker
                        .admit_cancellation(&agent)
                        .map_err(ApiError::rate_limited)?;
                    body
                }
                Some(Unread::Refused(reply)) => {
                    let rejections = &worker.stats.rejections;
                    rejections.log(request_id, endpoint.id(), error.status, &error);
                    return Ok(reply.into_response(HeaderMap::new()));
                }
                None => return Err(error),
            }
        }
    };
    let mut sender = Sender {
        worker: Arc::clone(worker),
        principal,
        agent,
        request_id,
        cancellable: None,
        events: None,
    };
    if let Some(response) = tool_list::respond_early(&sender, &body, &mut request.headers) {
        return Ok(response);
    }
    let headers = std::mem::take(&mut request.headers);
    let agent = &sender.agent;

    // A modern client cancels its call by hanging up. A legacy one does not.
    let cancellable = mcp::declares_modern(&headers).then(Arc::default);
    let scheduling = worker.scheduling(agent.workspace, cancellable.clone());
    // Only MCP servers ask questions, log and report progress.
    let has_servers = agent.table.has_servers;
    let may_be_asked = has_servers && may_be_asked(agent, &body, &headers);
    let wants_events = may_be_asked || (has_servers && mentions_progress(&body));
    let may_stream = wants_events && mcp::accepts_events(&headers);
    let may_detach =
        agent.table.call_wait.is_some() || (agent.table.offers_tasks && mentions_tasks(&body));
    let id = (may_be_asked || may_detach).then(|| id_in(&body));
    let (events, receiver) = (may_stream || may_detach)
        .then(|| mpsc::channel(MAX_UNSENT_EVENTS))
        .unzip();
    sender.cancellable = cancellable;
    sender.events = events;
    let work = pin_in_place(|| handle_body(sender, headers, body, buffer_permit));
    let work = Detachable::new(work, scheduling);
    match receiver {
        Some(events) => {
            pin_in_place(|| with_events(work, events, id.unwrap_or_default(), may_stream)).await
        }
        None => work.await,
    }
}

/// A legacy client opens its stream of notifications so.
#[inline(never)]
fn listen_by_get(
    worker: &Arc<WorkerContext>,
    endpoint: Endpoint,
    request_id: RequestId,
    request: &Parts,
    caller: Caller,
) -> Result<Response, ApiError> {
    let accepted = request
        .headers
        .get(header::ACCEPT)
        .and_then(|list| list.to_str().ok());
    let wants_stream = request.method == Method::GET
        && accepted.is_some_and(|list| list.contains(mcp::EVENT_STREAM));
    if !wants_stream
        || mcp::declares_modern(&request.headers)
        || matches!(endpoint, Endpoint::Application(..))
    {
        return Err(ApiError::method_not_allowed("POST"));
    }
    let Caller {
        agent, principal, ..
    } = caller;
    agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
    if !agent.is_enabled {
        return Err(ApiError::forbidden("this agent is disabled"));
    }
    let sender = Sender {
        worker: Arc::clone(worker),
        agent,
        principal,
        request_id,
        cancellable: None,
        events: None,
    };
    listen::legacy_stream(sender, &request.headers)
}

/// Whether a server's question or log message could be passed on to this client.
fn may_be_asked(agent: &Agent, body: &[u8], headers: &HeaderMap) -> bool {
    let mentions = |word: &str| memchr::memmem::find(body, word.as_bytes()).is_some();
    agent.gets_logs
        || Capabilities::of_session(headers).can_be_asked()
        || mentions(r#""elicitation""#)
        || mentions(r#""sampling""#)
}

fn id_in(body: &[u8]) -> serde_json::Value {
    let members = serde_json::from_slice::<mcp::Members<'_>>(body).ok();
    members
        .and_then(|members| members.parse("id"))
        .unwrap_or_default()
}

/// Searching the bytes is cheaper than making a channel for every request.
fn mentions_progress(body: &[u8]) -> bool {
    static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br#""progressToken""#));
    FINDER.find(body).is_some()
}

/// A legacy call has the member `task`, and a modern one declares an extension whose name has that word.
fn mentions_tasks(body: &[u8]) -> bool {
    memchr::memmem::find(body, b"task").is_some()
}

async fn handle_body(
    mut sender: Sender,
    mut headers: HeaderMap,
    body: Bytes,
    buffer_permit: BufferPermit,
) -> Result<Response, ApiError> {
    offload::before_parsing(body.len()).await;
    let mut scratch = Vec::new();
    let reply = match Tape::parse(&body, &mut scratch) {
        Ok(tape) if !buffer_permit.allows(memory_needed(&body, &tape)) => {
            sender.refuse(ApiError::unavailable(NO_ROOM), tape.root(), &headers)?
        }
        Err(error) => sender.reject_invalid(&RpcError::unparseable(&error), None),
        Ok(tape) if tape.root().is_array() => {
            sender.events = None;
            pin_in_place(|| handle_batch(&sender, tape.root(), &headers)).await
        }
        Ok(tape) => {
            let message = mcp::read_message(tape.root(), &headers);
            if let Some(response) = tool_list::respond_if_ready(&sender, &message, &mut headers) {
                return Ok(response);
            }
            if let Message::Request {
                id,
                request: Request::Listen(wanted, capabilities),
            } = message
            {
                return listen::modern_stream(sender, id, wanted, capabilities);
            }
            let handled = handle_message(&sender, message, &headers).await;
            handled.or_else(|error| sender.refuse(error, tape.root(), &headers))?
        }
    };
    Ok(reply.into_response(headers))
}

/// The most that a request's body takes while its call runs: as it arrived, parsed, coerced, and as it is sent on.
pub fn memory_needed(body: &[u8], tape: &Tape<'_>) -> usize {
    const COPIES: usize = 3;
    const BYTES_PER_NODE: usize = 128;
    COPIES * body.len() + BYTES_PER_NODE * tape.root().node_count()
}
