//! An agent's or a Builder's endpoint: who may ask, and what each message gets.

use std::sync::{Arc, LazyLock};

use bytes::{BufMut, Bytes};
use http::header::{self, CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use memchr::memmem::Finder;
use tokio::sync::mpsc;
use uuid::Uuid;

use super::call::{CallContext, CallError, call};
use super::detach::{CallState, Detachable};
use super::principal::Principal;
use super::request::ClientRequest;
use super::sse_response::with_events;
use super::{WorkerContext, traces};
use crate::config::{AgentId, Digest, WorkspaceId};
use crate::http::gzip::{self, Gzipped};
use crate::http::{
    ApiError, Body, BufferPermit, JSON, RequestId, Response, bearer, json_response, parse_body,
    read_request, respond,
};
use crate::json::{self, Json, Tape};
use crate::mcp::{
    self, Call, FailureCode, Message, ProtocolGeneration, Request, RpcError, end_response,
    start_response,
};
use crate::providers::search;
use crate::snapshot::Snapshot;
use crate::tool::Agent;
use crate::usage::model_usage::Report;

/// Past this, progress is dropped until the caller has caught up.
const MAX_UNSENT_EVENTS: usize = 16;

const MAX_REPORT_LEN: usize = 16 << 10;

/// A request's body.
pub trait RequestBody: hyper::body::Body<Data = Bytes> + Unpin {}
impl<B: hyper::body::Body<Data = Bytes> + Unpin> RequestBody for B {}

/// What a path under `/runtime/` names. An id is `None` when it is no UUID, which is answered like a wrong key.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Agent(Option<AgentId>),
    Builder(Option<WorkspaceId>),
    ComputeUsage(Option<AgentId>),
}

impl Endpoint {
    /// Clients add a slash to the URL, and do not follow a redirect.
    pub fn at(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/runtime/")?;
        let (section, rest) = rest.strip_suffix('/').unwrap_or(rest).split_once('/')?;
        let (id, rest) = rest.split_once('/')?;
        let id = id.parse().ok();
        match (section, rest) {
            ("agents", "mcp") => Some(Self::Agent(id.map(AgentId))),
            ("agents", "compute-usage") => Some(Self::ComputeUsage(id.map(AgentId))),
            ("workspaces", "builder/mcp") => Some(Self::Builder(id.map(WorkspaceId))),
            _ => None,
        }
    }

    /// The agent's id, or for a Builder its workspace's.
    fn id(self) -> Option<Uuid> {
        match self {
            Self::Agent(id) | Self::ComputeUsage(id) => id.map(|id| id.0),
            Self::Builder(id) => id.map(|id| id.0),
        }
    }

    fn authenticate(
        self,
        snapshot: &Snapshot,
        key: Option<Digest>,
    ) -> Result<Arc<Agent>, ApiError> {
        let (agent, refusal) = match self {
            Self::Agent(id) | Self::ComputeUsage(id) => (
                id.and_then(|id| snapshot.agents.get(&id)),
                "send a key of this agent as `Authorization: Bearer <key>`",
            ),
            Self::Builder(id) => (
                id.and_then(|id| snapshot.builders.get(&id)),
                "send a builder key of this workspace as `Authorization: Bearer <key>`",
            ),
        };
        let agent = agent.filter(|agent| key.is_some_and(|key| agent.keys.contains(&key)));
        agent
            .cloned()
            .ok_or_else(|| ApiError::unauthorized(refusal))
    }
}

pub async fn endpoint(
    gateway: &Arc<WorkerContext>,
    endpoint: Endpoint,
    id: RequestId,
    request: &mut Parts,
    body: impl RequestBody,
) -> Response {
    // A page that DNS rebinding has pointed here has an Origin equal to its Host, so only a list will do.
    let origin = request.headers.remove(ORIGIN);
    let is_listed = |origin: &HeaderValue| gateway.origins.iter().any(|allowed| origin == allowed);
    let reject = |error: ApiError| {
        gateway.stats.rejections.log(id, endpoint.id(), &error);
        error.into_response()
    };
    if !origin.as_ref().is_none_or(is_listed) {
        return reject(ApiError::forbidden(
            "this Origin is not allowed; the operator can allow it with --allow-origin",
        ));
    }
    let mut response = match origin {
        Some(_) if request.method == Method::OPTIONS => preflight(),
        _ => post(gateway, endpoint, id, request, body)
            .await
            .unwrap_or_else(reject),
    };
    if let Some(origin) = origin {
        response
            .headers_mut()
            .insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("*"),
        );
    }
    response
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
    gateway: &Arc<WorkerContext>,
    endpoint: Endpoint,
    request_id: RequestId,
    request: &mut Parts,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let key = bearer(&request.headers).map(Digest::of);
    let agent = endpoint.authenticate(&gateway.snapshots.load(), key)?;
    if request.method != Method::POST {
        return Err(ApiError::method_not_allowed("POST"));
    }
    agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
    // Also from a disabled agent, whose last conversations still cost something.
    if let Endpoint::ComputeUsage(_) = endpoint {
        return Box::pin(record_model_usage(gateway, &agent, body)).await;
    }
    if !agent.is_enabled {
        return Err(ApiError::forbidden("this agent is disabled"));
    }
    let meter = gateway.meter(&agent);
    let body = (
        read_request(body, gateway.max_request_len, Some(&meter)).await?,
        meter,
    );

    // A modern client cancels its call by hanging up. A legacy one does not.
    let cancellable = mcp::declares_modern(&request.headers).then(Arc::default);
    // A search of the bytes spares all other requests the channel.
    static PROGRESS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br#""progressToken""#));
    let may_stream = PROGRESS.find(&body.0).is_some() && mcp::accepts_events(&request.headers);
    let (sender, receiver) = may_stream.then(|| mpsc::channel(MAX_UNSENT_EVENTS)).unzip();
    let principal = Principal {
        agent: agent.id,
        key,
    };
    let client = Client {
        gateway: Arc::clone(gateway),
        agent,
        principal,
        request_id,
        cancellable: cancellable.clone(),
        events: sender,
    };
    let work = Detachable::new(
        handle_request(client, std::mem::take(&mut request.headers), body),
        cancellable,
    );
    match receiver {
        Some(events) => Box::pin(with_events(work, events)).await,
        None => work.await,
    }
}

async fn record_model_usage(
    gateway: &WorkerContext,
    agent: &Agent,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let report = Report::read(&parse_body(
        &read_request(body, MAX_REPORT_LEN, None).await?,
    )?)?;
    Ok(json_response(
        StatusCode::OK,
        &report
            .record(&gateway.services.db, agent.workspace, agent.id)
            .await?,
    ))
}

/// Who sent a request, and how it is answered.
struct Client {
    gateway: Arc<WorkerContext>,
    agent: Arc<Agent>,
    principal: Principal,
    request_id: RequestId,
    /// The state of its one call, if hanging up cancels that.
    cancellable: Option<Arc<CallState>>,
    events: Option<mpsc::Sender<Vec<u8>>>,
}

async fn handle_request(
    mut client: Client,
    headers: HeaderMap,
    (body, _meter): (Bytes, BufferPermit),
) -> Result<Response, ApiError> {
    let mut scratch = Vec::new();
    let (status, body) = match Tape::parse(&body, &mut scratch) {
        Err(error) => rejection(&RpcError::unparseable(&error), None),
        Ok(tape) if tape.root().is_array() => {
            client.events = None;
            Box::pin(handle_batch(&client, tape.root(), &headers)).await
        }
        Ok(tape) => match mcp::read_message(tape.root(), &headers) {
            Message::Request {
                id,
                request: Request::ListTools,
            } if let Some(list) = gzipped_list(&client.gateway, &client.agent, &headers) => {
                let mut response = respond(
                    StatusCode::OK,
                    headers,
                    list.followed_by(&end_of_response(id)),
                );
                response
                    .headers_mut()
                    .extend([(CONTENT_TYPE, JSON), gzip::ENCODED]);
                return Ok(response);
            }
            message => handle_message(&client, message, &headers).await?,
        },
    };
    let mut response = respond(status, headers, body);
    if status != StatusCode::ACCEPTED {
        response.headers_mut().insert(CONTENT_TYPE, JSON);
    }
    Ok(response)
}

fn gzipped_list<'a>(
    gateway: &WorkerContext,
    agent: &'a Arc<Agent>,
    headers: &HeaderMap,
) -> Option<&'a Gzipped> {
    if agent.table.list.size() < gzip::MIN_LEN || !gzip::is_accepted(headers) {
        return None;
    }
    agent.table.gzipped_list.get().or_else(|| {
        let agent = Arc::clone(agent);
        gateway.compressor.try_spawn(move || {
            drop(
                agent
                    .table
                    .gzipped_list
                    .set(Gzipped::of(agent.table.list.pieces())),
            )
        });
        None
    })
}

fn end_of_response(id: Json<'_>) -> Vec<u8> {
    let mut end = Vec::with_capacity(64);
    end_response(&mut end, id);
    end
}

async fn handle_message(
    client: &Client,
    message: Message<'_>,
    headers: &HeaderMap,
) -> Result<(StatusCode, Body), ApiError> {
    let Client {
        gateway,
        agent,
        principal,
        ..
    } = client;
    let table = &agent.table;
    let (id, mut out) = match message {
        Message::Notification => return Ok((StatusCode::ACCEPTED, Body::default())),
        Message::Cancellation(id) => {
            if let Some(request) = ClientRequest::new(*principal, client.request_id, Some(id))
                .reference()
                .filter(|_| !table.needs_approval.is_empty())
            {
                Box::pin(gateway.gate.cancel(agent.id, request.digest)).await?;
            }
            return Ok((StatusCode::ACCEPTED, Body::default()));
        }
        Message::Invalid { id, error } => return Ok(rejection(&error, id)),
        Message::Request {
            id,
            request: Request::ListTools,
        } => {
            return Ok((
                StatusCode::OK,
                Body::shared(&table.list, end_of_response(id).into()),
            ));
        }
        Message::Request {
            id,
            request: Request::Static(result),
        } => {
            let mut out = start_response(256);
            json::write(&mut out, &result);
            (id, out)
        }
        Message::Request {
            id,
            request: Request::CallTool(request),
        } => match call_tool(client, id, request, headers).await {
            Ok(out) => (id, out),
            Err(ResponseError::Rpc(error)) => return Ok(rejection(&error, Some(id))),
            Err(ResponseError::Http(error)) => return Err(error),
        },
    };
    end_response(&mut out, id);
    Ok((StatusCode::OK, gateway.meter(agent).until_sent(out).into()))
}

/// What a client gets in place of a result.
enum ResponseError {
    Rpc(RpcError),
    Http(ApiError),
}

/// Gives the response up to its id.
async fn call_tool(
    client: &Client,
    id: Json<'_>,
    request: Call<'_>,
    headers: &HeaderMap,
) -> Result<Vec<u8>, ResponseError> {
    let Client { gateway, agent, .. } = client;
    if request.generation == ProtocolGeneration::Modern
        && let Some(tool) = agent.table.tools.get(request.name)
    {
        for mirror in &tool.header_params {
            mirror
                .check(request.arguments, headers)
                .map_err(ResponseError::Rpc)?;
        }
    }
    let forwarded = search::forwarded(request, &agent.table);
    let trace = gateway
        .traces
        .as_ref()
        .map(|_| traces::of_caller(request, headers));
    let own_state = CallState::default();
    let context = CallContext {
        gateway,
        request: &ClientRequest::new(
            client.principal,
            client.request_id,
            Some(id).filter(|_| request.generation == ProtocolGeneration::Legacy),
        ),
        state: client.cancellable.as_deref().unwrap_or(&own_state),
        session: request.session(headers),
        depth: 0,
        events: client.events.as_ref(),
        trace: trace.as_ref(),
    };
    let outcome = call(context, forwarded.unwrap_or(request)).await;

    let mut out = start_response(2_048);
    match outcome {
        Ok(output) => output.write(&mut out),
        // A name inside the arguments is the model's to correct, so that comes back as a result.
        Err(CallError::Failed(failure))
            if failure.code == FailureCode::UnknownTool && forwarded.is_none() =>
        {
            return Err(ResponseError::Rpc(RpcError::unknown_tool(failure.message)));
        }
        Err(CallError::Failed(failure)) => {
            mcp::write_failure(&mut out, failure).map_err(ResponseError::Rpc)?
        }
        Err(CallError::Unauthenticated(error)) => return Err(ResponseError::Http(error.into())),
        Err(CallError::Rejected(why)) => {
            return Err(ResponseError::Http(ApiError::unavailable(why)));
        }
        // The response may have begun as a stream, which has no status left to give.
        Err(CallError::NotRecorded(why)) => {
            return Err(ResponseError::Rpc(RpcError::withheld(why.to_string())));
        }
    }
    Ok(out)
}

/// Its messages run at once, and each takes a token of the rate limit.
async fn handle_batch(client: &Client, batch: Json<'_>, headers: &HeaderMap) -> (StatusCode, Body) {
    let messages = match mcp::batch(batch, headers) {
        Ok(messages) => messages,
        Err(error) => return rejection(&error, None),
    };
    let answers =
        messages
            .into_iter()
            .enumerate()
            .map(async |(index, message)| {
                let message = mcp::read_message(message, headers);
                let Message::Request { id, .. } = message else {
                    return handle_message(client, message, headers).await.ok();
                };
                let admitted = if index == 0 {
                    Ok(())
                } else {
                    client
                        .agent
                        .rate_limiter
                        .take()
                        .map_err(ApiError::rate_limited)
                };
                let outcome = match admitted {
                    Ok(()) => handle_message(client, message, headers).await,
                    Err(error) => Err(error),
                };
                Some(outcome.unwrap_or_else(|error| {
                    rejection(&RpcError::refused(error.to_string()), Some(id))
                }))
            });
    let answers: Vec<_> = answers.collect();
    let mut out = Vec::new();
    for (_, body) in futures_util::future::join_all(answers)
        .await
        .into_iter()
        .flatten()
        .filter(|(status, _)| *status != 202)
    {
        out.push(if out.is_empty() { b'[' } else { b',' });
        out.put(body);
    }
    if out.is_empty() {
        return (StatusCode::ACCEPTED, Body::default());
    }
    out.push(b']');
    (
        StatusCode::OK,
        client.gateway.meter(&client.agent).until_sent(out).into(),
    )
}

fn rejection(error: &RpcError, id: Option<Json<'_>>) -> (StatusCode, Body) {
    (error.status, error.to_response(id).into())
}
