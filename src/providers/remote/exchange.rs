//! One JSON-RPC request to an MCP server, and its response: as JSON, in a stream of its own, or on the session's stream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::json;
use serde_json::value::RawValue;

use super::McpClient;
use super::error::{ErrorResponse, RequestError};
use super::in_flight::Questions;
use super::inbound::{forward_log, forward_progress, question};
use super::session::{Channel, Session};
use super::transport::{BACKGROUND_DEADLINE, as_get, drain_in_background, is_event_stream};
use crate::http::{boxed, offload, pin_in_place};
use crate::json::{truncate, with_valid_unicode};
use crate::mcp::{
    self, EventReader, Failure, Members, ProtocolGeneration, RpcRequest, ServerMessage,
};
use crate::openapi::UpstreamRequest;
use crate::providers::upstream_auth::RequestCredentials;
use crate::tool::{Invocation, Peer};
use crate::upstream::{
    Client, MAX_COMPRESSION_RATIO, MAX_REPLY_LEN, Reply, ResponseBody, SendFlag, StreamDecoder,
    UpstreamError, read_reply,
};

/// The pause before a stream is resumed, unless the server has sent an SSE `retry` field.
const DEFAULT_RESUME_DELAY: Duration = Duration::from_millis(500);
/// Whatever the server asks for, so that a stream that ends at once cannot keep a worker busy.
const MIN_RESUME_DELAY: Duration = Duration::from_millis(10);

/// A successful JSON-RPC response.
pub(super) struct ServerResponse<'a> {
    pub headers: &'a HeaderMap,
    pub result: Members<'a>,
    /// The credentials that the request carried, for redacting them from the result.
    pub credentials: &'a RequestCredentials<'a>,
}

/// Parses a response, or returns the reason why it cannot be used.
pub(super) trait ResponseParser<T>:
    FnMut(ServerResponse<'_>) -> Result<T, String> + Send
{
}
impl<T, F: FnMut(ServerResponse<'_>) -> Result<T, String> + Send> ResponseParser<T> for F {}

/// Takes the response. It hides the parser's type, so that the code that sends requests is compiled only once.
pub(super) type ResponseHandler<'a> = &'a mut dyn ResponseParser<()>;

/// A handler that puts what `parse` makes of the response in `parsed`.
pub(super) fn keep_parsed<T: Send>(
    parsed: &mut Option<T>,
    mut parse: impl ResponseParser<T>,
) -> impl ResponseParser<()> {
    move |response: ServerResponse<'_>| {
        *parsed = Some(parse(response)?);
        Ok(())
    }
}

/// For a request that has succeeded. Its handler has run by then.
pub(super) fn take_parsed<T>(parsed: Option<T>) -> Result<T, RequestError> {
    parsed.ok_or_else(|| RequestError::unusable("it has no result"))
}

impl McpClient {
    /// Sends a request that serves no call, and parses the response.
    pub(super) async fn exchange_and_parse<T: Send>(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        request: &RpcRequest<'_>,
        parse: impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let mut parsed = None;
        let mut handle = keep_parsed(&mut parsed, parse);
        self.exchange(client, session, request, None, &mut handle)
            .await?;
        drop(handle);
        take_parsed(parsed)
    }

    /// Sends `request` in `session`. `invocation` is the agent's call that the request serves, if there is one.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
        let credentials = self
            .transport
            .auth
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        if let Some(invocation) = invocation
            && !invocation.sent.get()
        {
            invocation
                .host
                .confirm_config()
                .map_err(RequestError::Unsent)?;
        }
        if session.is_legacy()
            && request
                .call
                .is_some_and(|call| call.request_state().is_some())
        {
            return Err(RequestError::Unsent(Failure::invalid_arguments(
                "this `requestState` was not given for this call",
            )));
        }
        // A modern server treats the closing of the request's own stream as a cancellation.
        let cancel_on_drop =
            (session.is_legacy() || session.is_multiplexed()) && request.call.is_some();
        let id = self.sessions.next_request_id();
        let mut exchange = Exchange {
            mcp_client: self,
            client,
            session,
            credentials,
            id,
            cancel_on_drop,
        };
        let outcome = if session.is_multiplexed() {
            pin_in_place(|| exchange.run_multiplexed(request, invocation, handle)).await
        } else if session.id.is_some() && request.capabilities.can_be_asked() {
            // Its questions may come on the session's stream.
            let pending = session.in_flight.add(id, invocation)?;
            let outcome = pin_in_place(|| exchange.run(request, invocation, handle)).await;
            if !matches!(outcome, Err(RequestError::Transport(_))) {
                pending.finish();
            }
            outcome
        } else {
            exchange.run(request, invocation, handle).await
        };
        let has_nothing_to_cancel = matches!(
            outcome,
            Ok(())
                | Err(RequestError::Rejected(_))
                | Err(RequestError::Transport(
                    UpstreamError::NotSent(_) | UpstreamError::NoSocket(_)
                ))
        );
        if has_nothing_to_cancel {
            exchange.cancel_on_drop = false;
        }
        if let Err(RequestError::Rejected(response)) = &outcome
            && response.status == StatusCode::FORBIDDEN
        {
            let checked = pin_in_place(|| self.transport.auth.check_scope(&response.challenge));
            checked.await.map_err(RequestError::Unsent)?;
        }
        outcome
    }
}

struct Exchange<'a> {
    mcp_client: &'a Arc<McpClient>,
    client: &'a Client,
    session: &'a Arc<Session>,
    credentials: RequestCredentials<'a>,
    /// The JSON-RPC id of the request.
    id: u64,
    /// Whether dropping the exchange sends `notifications/cancelled` to the server.
    cancel_on_drop: bool,
}

impl Exchange<'_> {
    async fn run_multiplexed(
        &mut self,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
        let session = self.session;
        let mut pending = session.in_flight.add(self.id, invocation)?;
        let body = request.body(self.id, session.generation);
        let sent = invocation.map(|invocation| invocation.sent);
        if let Channel::Stdio(stdin) = &session.channel {
            stdin.send(body)?;
            sent.inspect(|sent| sent.set(true));
        } else {
            self.post(body.into(), sent).await?;
        }
        let message = pending.response().await?;
        if request
            .buffer_permit
            .is_some_and(|permit| !permit.allows(message.len()))
        {
            return Err(UpstreamError::NoRoom(StatusCode::OK).into());
        }
        offload::before_copying(message.len()).await;
        let headers = HeaderMap::new();
        match mcp::parse_server_message(&message, self.id) {
            Some(ServerMessage::Result(result)) => self.handle_result(&headers, result, handle),
            Some(ServerMessage::Error(_)) => Err(ErrorResponse::new(
                StatusCode::OK,
                &headers,
                &message,
                self.id,
                &self.credentials,
            )
            .into()),
            _ => Err(RequestError::unusable(
                "it has neither a result nor an error",
            )),
        }
    }

    /// To an HTTP+SSE server, which only accepts or refuses it.
    async fn post(&mut self, body: Bytes, sent: Option<&SendFlag>) -> Result<(), RequestError> {
        let set_body = |request: &mut UpstreamRequest| request.body = body.clone();
        let transport = &self.mcp_client.transport;
        let response = transport
            .send(
                self.client,
                self.session,
                &mut self.credentials,
                set_body,
                sent,
            )
            .await?;
        if response.status().is_success() {
            drain_in_background(response.into_body());
            return Ok(());
        }
        let Reply {
            status,
            headers,
            body,
        } = read_reply(response, MAX_REPLY_LEN, None).await?;
        Err(ErrorResponse::new(status, &headers, &body, self.id, &self.credentials).into())
    }

    async fn run(
        &mut self,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
        let generation = self.session.generation;
        let body = Bytes::from(request.body(self.id, generation));
        let customize = |http_request: &mut UpstreamRequest| {
            http_request.body = body.clone();
            if generation == ProtocolGeneration::Modern {
                let headers = &mut http_request.headers;
                headers.insert(mcp::METHOD_HEADER, HeaderValue::from_static(request.method));
                headers.extend(request.mirrored.iter().cloned());
            }
        };
        let sent = invocation.map(|invocation| invocation.sent);
        let response = self
            .mcp_client
            .transport
            .send(
                self.client,
                self.session,
                &mut self.credentials,
                customize,
                sent,
            )
            .await?;
        if is_event_stream(&response) {
            return pin_in_place(|| self.read_stream(response, request, invocation, handle)).await;
        }
        let reply = read_reply(response, MAX_REPLY_LEN, request.buffer_permit).await?;
        offload::before_copying(reply.body.len()).await;
        let body = with_valid_unicode(&reply.body);
        let rejected = |message: &[u8]| {
            let Reply {
                status, headers, ..
            } = &reply;
            ErrorResponse::new(*status, headers, message, self.id, &self.credentials).into()
        };
        if !reply.status.is_success() {
            return Err(rejected(&body));
        }
        let mut reason = "it is not JSON-RPC; is this the URL of an MCP server?";
        for message in mcp::split_batch(&body) {
            match mcp::parse_server_message(message, self.id) {
                Some(ServerMessage::Result(result)) => {
                    return self.handle_result(&reply.headers, result, handle);
                }
                Some(ServerMessage::Error(_)) => return Err(rejected(message)),
                Some(ServerMessage::Request { method, .. }) if method != "ping" => {
                    return Err(unsupported_server_request(&method));
                }
                Some(_) => reason = "it does not answer the request",
                None => {}
            }
        }
        Err(RequestError::unusable(reason))
    }

    fn handle_result<'r>(
        &'r self,
        headers: &'r HeaderMap,
        result: Members<'r>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
        let response = ServerResponse {
            headers,
            result,
            credentials: &self.credentials,
        };
        handle(response).map_err(RequestError::unusable)
    }

    /// Returns as soon as the JSON-RPC response arrives, whether or not the stream ends there.
    async fn read_stream(
        &mut self,
        response: Response<ResponseBody>,
        request: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        handle: ResponseHandler<'_>,
    ) -> Result<(), RequestError> {
        let (head, mut body) = response.into_parts();
        let mut reader = EventReader::default();
        let mut decoder = StreamDecoder::new(&head.headers)?;
        let mut total_len = 0;
        let mut has_ended = false;
        let peer = invocation.and_then(|invocation| invocation.peer);
        let mut questions = Questions::default();
        loop {
            let can_resume = self.session.is_legacy() && !reader.last_id.is_empty();
            let data = match body.frame().await {
                Some(Ok(frame)) => {
                    decode(&mut decoder, frame.into_data().unwrap_or_default()).await?
                }
                Some(Err(_)) | None if can_resume => {
                    let resumed = self.resume(&mut reader).await?;
                    decoder = StreamDecoder::new(resumed.headers())?;
                    body = resumed.into_body();
                    continue;
                }
                Some(Err(error)) => return Err(error.into()),
                None if has_ended => return Err(stream_ended_early()),
                // Some servers leave out the blank line after their last event.
                None => {
                    has_ended = true;
                    Bytes::from_static(mcp::EVENT_END.as_bytes())
                }
            };
            total_len += data.len();
            if total_len > MAX_REPLY_LEN {
                return Err(UpstreamError::TooLarge(MAX_REPLY_LEN >> 20).into());
            }
            let has_room = request
                .buffer_permit
                .is_none_or(|permit| permit.allows(total_len));
            if !has_room {
                return Err(UpstreamError::NoRoom(head.status).into());
            }

            offload::before_copying(total_len).await;
            let mut input = &data[..];
            while let Some(event) = reader.next(&mut input) {
                let event = with_valid_unicode(&event);
                for message in mcp::split_batch(&event) {
                    match mcp::parse_server_message(message, self.id) {
                        Some(ServerMessage::Result(result)) => {
                            drain_in_background(body);
                            return self.handle_result(&head.headers, result, handle);
                        }
                        Some(ServerMessage::Error(_)) => {
                            drain_in_background(body);
                            let response = ErrorResponse::new(
                                head.status,
                                &head.headers,
                                message,
                                self.id,
                                &self.credentials,
                            );
                            return Err(response.into());
                        }
                        Some(ServerMessage::Progress(params)) => {
                            let token = request.call.and_then(|call| call.progress_token());
                            if let Some((peer, token)) = peer.zip(token) {
                                forward_progress(peer, params, self.id, token, &self.credentials)
                                    .await;
                            }
                        }
                        Some(ServerMessage::Log(params)) => {
                            if let Some(peer) = peer {
                                forward_log(peer, params, &self.credentials).await;
                            }
                        }
                        Some(ServerMessage::Request { id, method, params }) => {
                            self.handle_server_request(id, &method, params, peer, &mut questions)
                                .await?;
                        }
                        Some(ServerMessage::Other) => self
                            .mcp_client
                            .sessions
                            .notices
                            .take(mcp::route_of(message)),
                        // Servers keep streams alive with events such as `data: ping`.
                        None => {}
                    }
                }
            }
        }
    }

    /// For a request that the server makes inside the call's own stream.
    async fn handle_server_request(
        &self,
        id: &RawValue,
        method: &str,
        params: Option<&RawValue>,
        peer: Option<&Arc<Peer>>,
        questions: &mut Questions,
    ) -> Result<(), RequestError> {
        if !self.session.is_legacy() {
            return Err(unsupported_server_request(method));
        }
        let inbound = self.mcp_client.inbound(self.client, self.session);
        if method == "ping" {
            inbound.send(mcp::reply_to(id, Ok(json!({})))).await;
        } else if let Err(reason) = inbound.ask(
            id,
            question(method, params, &self.credentials),
            peer,
            questions,
        ) {
            inbound.send(mcp::reply_to(id, Err(reason))).await;
            // A server with no session cannot match the refusal to its question, and would wait for ever.
            if self.session.id.is_none() {
                return Err(unsupported_server_request(method));
            }
        }
        Ok(())
    }

    /// A legacy server that gives its events ids may close a stream early, and continue it on a GET with `Last-Event-ID`.
    /// Only the request's deadline ends the attempts, unless the server refuses one.
    async fn resume(
        &mut self,
        reader: &mut EventReader,
    ) -> Result<Response<ResponseBody>, RequestError> {
        let last_event_id =
            HeaderValue::from_bytes(&reader.last_id).map_err(|_| stream_ended_early())?;
        let customize = |request: &mut UpstreamRequest| {
            as_get(request);
            request
                .headers
                .insert("last-event-id", last_event_id.clone());
        };
        reader.restart();
        let mut delay = reader.retry.unwrap_or(DEFAULT_RESUME_DELAY);
        loop {
            tokio::time::sleep(delay.max(MIN_RESUME_DELAY)).await;
            let transport = &self.mcp_client.transport;
            let credentials = &mut self.credentials;
            let send = transport.send(self.client, self.session, credentials, customize, None);
            match send.await {
                Ok(response) if is_event_stream(&response) => return Ok(response),
                Ok(response)
                    if matches!(
                        response.status().as_u16(),
                        408 | 409 | 429 | 500 | 502..=504
                    ) => {}
                Err(RequestError::Transport(
                    UpstreamError::NotSent(_) | UpstreamError::Broken(_),
                )) => {}
                // The server already has the original request, so no error here may look like one that is safe to retry.
                _ => return Err(stream_ended_early()),
            }
            delay = delay.max(DEFAULT_RESUME_DELAY);
        }
    }

    fn notify_in_background(&self, message: Vec<u8>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let mcp_client = Arc::clone(self.mcp_client);
        let client = self.client.clone();
        let session = Arc::clone(self.session);
        runtime.spawn(boxed(async move {
            let notify = mcp_client.transport.notify(&client, &session, message);
            let _ = tokio::time::timeout(BACKGROUND_DEADLINE, notify).await;
        }));
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if self.cancel_on_drop {
            self.notify_in_background(mcp::cancellation(self.id));
        }
    }
}

async fn decode(decoder: &mut StreamDecoder, data: Bytes) -> Result<Bytes, UpstreamError> {
    if decoder.is_compressed() {
        offload::before_copying(data.len() * MAX_COMPRESSION_RATIO).await;
    }
    decoder.decode(data, MAX_REPLY_LEN)
}

fn stream_ended_early() -> RequestError {
    UpstreamError::Broken("its stream ended before the answer".into()).into()
}

fn unsupported_server_request(method: &str) -> RequestError {
    RequestError::unusable(format!(
        "it makes a request of its own, `{}`, which this client cannot be asked",
        truncate(method, 80)
    ))
}
