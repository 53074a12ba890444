//! One request to a remote server, from its first byte to its answer, in JSON or in a stream of events.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::sync::mpsc::Sender;
use url::Position;

use super::session::{Session, SessionManager};
use super::{SessionManagers, StoredServer};
use crate::http::{JSON, collect};
use crate::json::truncate;
use crate::mcp::{
    self, EVENT_STREAM, EventReader, Failure, FailureCode, Members, ProtocolGeneration,
    RemoteError, RpcRequest, ServerMessage,
};
use crate::openapi::UpstreamRequest;
use crate::providers::account::{RequestCredentials, UpstreamAuth};
use crate::store::StoreError;
use crate::tool::Invocation;
use crate::upstream::{
    Client, MAX_REPLY_LEN, Origin, RedirectPolicy, Redirects, ResponseBody, SendFlag,
    UpstreamError, read_reply,
};

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;
/// For what no call waits on: a notification, or the end of a stream after its answer.
const BACKGROUND_DEADLINE: Duration = Duration::from_secs(2);
const MAX_RESUMPTIONS: usize = 50;
const RESUME_PAUSE: Duration = Duration::from_millis(500);

pub struct McpClient {
    origin: Origin,
    /// The path and the query.
    target: String,
    pub(super) account: UpstreamAuth,
    pub(super) sessions: Arc<SessionManager>,
}

pub(super) struct ServerResponse<'a> {
    pub headers: &'a HeaderMap,
    pub result: Members<'a>,
    pub credentials: &'a RequestCredentials<'a>,
}

/// Reads an answer, or says why it cannot be used.
pub(super) trait ResponseParser<T>:
    FnMut(ServerResponse<'_>) -> Result<T, String> + Send
{
}
impl<T, F: FnMut(ServerResponse<'_>) -> Result<T, String> + Send> ResponseParser<T> for F {}

pub(super) enum RequestError {
    Transport(UpstreamError),
    Refused(Box<ErrorResponse>),
    /// Nothing was sent.
    Unsent(Failure),
}

/// An HTTP error or a JSON-RPC error, with any echo of a credential masked.
pub(super) struct ErrorResponse {
    pub status: StatusCode,
    pub error: Option<RemoteError>,
    pub body: String,
    retry_after: Option<u64>,
    /// Its `WWW-Authenticate`.
    pub challenge: String,
}

impl ErrorResponse {
    /// Whether it has a status with which servers turn away a session or a protocol version that they do not know.
    pub fn may_concern_link(&self) -> bool {
        matches!(self.status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let code = |refusal: &Self| refusal.error.as_ref().map(|error| error.code);
        self.status == other.status && code(self) == code(other)
    }

    fn of(
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        id: u64,
        credentials: &RequestCredentials<'_>,
    ) -> RequestError {
        let body = credentials.redact(body);
        let error = if let Some(ServerMessage::Error(error)) = mcp::parse_server_message(&body, id)
        {
            Some(error)
        } else {
            None
        };
        let challenges: Vec<_> = headers
            .get_all(WWW_AUTHENTICATE)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .collect();
        RequestError::Refused(Box::new(Self {
            status,
            error,
            body: truncate(&String::from_utf8_lossy(&body), MAX_ERROR_BODY_LEN).into(),
            retry_after: headers
                .get(RETRY_AFTER)
                .and_then(|wait| wait.to_str().ok()?.parse().ok()),
            challenge: challenges.join(", "),
        }))
    }
}

impl From<UpstreamError> for RequestError {
    fn from(error: UpstreamError) -> Self {
        Self::Transport(error)
    }
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        let refusal = match error {
            RequestError::Transport(error) => return error.into(),
            RequestError::Unsent(failure) => return failure,
            RequestError::Refused(refusal) => refusal,
        };
        let message = match &refusal.error {
            Some(error) => {
                format!(
                    "the MCP server answered with error {}: {}",
                    error.code,
                    truncate(&error.message, 1_000)
                )
            }
            None => format!("the MCP server answered {}", refusal.status),
        };
        let failure =
            Self::new(FailureCode::UpstreamError, message).with("status", refusal.status.as_u16());
        refusal
            .retry_after
            .into_iter()
            .fold(failure.with("body", refusal.body), |failure, wait| {
                failure.with("retry_after", wait)
            })
    }
}

fn unusable(why: impl Into<String>) -> RequestError {
    UpstreamError::Unusable(why.into()).into()
}

impl McpClient {
    pub fn new(
        stored: &StoredServer,
        account: UpstreamAuth,
        mcp_sessions: &SessionManagers,
    ) -> Result<Arc<Self>, StoreError> {
        let url = &stored.config.url.url;
        let origin = Origin::of(url)
            .ok_or_else(|| StoreError::Unreadable("its `url` has no usable host".into()))?;
        let target = url[Position::BeforePath..Position::AfterQuery].to_owned();
        Ok(Arc::new(Self {
            origin,
            target,
            account,
            sessions: mcp_sessions.of(stored),
        }))
    }

    /// `invocation` is the agent's call that the request serves, if there is one.
    pub(super) async fn exchange<T>(
        self: &Arc<Self>,
        client: &Client,
        session: &Arc<Session>,
        ask: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let credentials = self
            .account
            .credentials()
            .await
            .map_err(RequestError::Unsent)?;
        if let Some(invocation) = invocation.filter(|invocation| !invocation.sent.get()) {
            invocation
                .host
                .confirm_config()
                .map_err(RequestError::Unsent)?;
        }
        let id = self.sessions.next_id();
        // A modern server takes the end of the request's stream as its cancellation.
        let needs_notice = session.generation == ProtocolGeneration::Legacy && ask.call.is_some();
        let mut exchange = Exchange {
            server: self,
            client,
            session,
            credentials,
            id,
            needs_notice,
        };
        let outcome = exchange.run(ask, invocation, take).await;
        exchange.needs_notice &= !matches!(
            outcome,
            Ok(_)
                | Err(RequestError::Refused(_) | RequestError::Transport(UpstreamError::NotSent(_)))
        );
        outcome
    }

    async fn send(
        &self,
        client: &Client,
        session: &Session,
        credentials: &mut RequestCredentials<'_>,
        shape: impl Fn(&mut UpstreamRequest),
        sent: Option<&SendFlag>,
    ) -> Result<Response<ResponseBody>, RequestError> {
        let mut may_renew = true;
        let mut redirects = Redirects::default();
        let unwatched = SendFlag::default();
        loop {
            let build = || {
                let mut request = UpstreamRequest::new(Method::POST, self.target.clone());
                credentials.apply(&mut request);
                request.headers.insert(CONTENT_TYPE, JSON);
                request.headers.insert(
                    ACCEPT,
                    HeaderValue::from_static("application/json, text/event-stream"),
                );
                session.set_headers(&mut request.headers);
                shape(&mut request);
                Ok::<_, RequestError>(request)
            };
            let response = client
                .send(
                    &self.origin,
                    build,
                    RedirectPolicy::SameOrigin,
                    &mut redirects,
                    sent.unwrap_or(&unwatched),
                )
                .await?;
            let is_refused =
                response.status() == StatusCode::UNAUTHORIZED && std::mem::take(&mut may_renew);
            if !(is_refused && credentials.renew().await.map_err(RequestError::Unsent)?) {
                return Ok(response);
            }
        }
    }

    /// Sends a message that has no answer.
    pub(super) async fn notify(
        &self,
        client: &Client,
        session: &Session,
        message: Vec<u8>,
    ) -> Result<(), RequestError> {
        let (mut credentials, message) = (
            self.account
                .credentials()
                .await
                .map_err(RequestError::Unsent)?,
            Bytes::from(message),
        );
        finish(
            self.send(
                client,
                session,
                &mut credentials,
                |request| request.body = message.clone(),
                None,
            )
            .await?
            .into_body(),
        );
        Ok(())
    }
}

/// Lets a body end by itself, because to drop it would close its connection.
fn finish(mut body: ResponseBody) {
    if !matches!(body.frame().now_or_never(), Some(None)) {
        tokio::spawn(tokio::time::timeout(
            BACKGROUND_DEADLINE,
            collect(body, 64 * 1024, None),
        ));
    }
}

struct Exchange<'a> {
    server: &'a Arc<McpClient>,
    client: &'a Client,
    session: &'a Arc<Session>,
    credentials: RequestCredentials<'a>,
    id: u64,
    /// The server has to be told if this is given up.
    needs_notice: bool,
}

impl Exchange<'_> {
    async fn run<T>(
        &mut self,
        ask: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let (generation, body) = (
            self.session.generation,
            Bytes::from(ask.body(self.id, self.session.generation)),
        );
        let shape = |request: &mut UpstreamRequest| {
            request.body = body.clone();
            if generation == ProtocolGeneration::Modern {
                request
                    .headers
                    .insert(mcp::METHOD_HEADER, HeaderValue::from_static(ask.method));
                request.headers.extend(ask.mirrored.iter().cloned());
            }
        };
        let sent = invocation.map(|invocation| invocation.sent);
        let response = self
            .server
            .send(
                self.client,
                self.session,
                &mut self.credentials,
                shape,
                sent,
            )
            .await?;
        if is_stream(&response) {
            return Box::pin(self.read_stream(response, ask, invocation, take)).await;
        }
        let reply = read_reply(response, MAX_REPLY_LEN, ask.meter).await?;
        match mcp::parse_server_message(&reply.body, self.id).filter(|_| reply.status.is_success())
        {
            Some(ServerMessage::Result(result)) => take(ServerResponse {
                headers: &reply.headers,
                result,
                credentials: &self.credentials,
            })
            .map_err(unusable),
            None if reply.status.is_success() => Err(unusable(
                "it is not JSON-RPC; is this the URL of an MCP server?",
            )),
            Some(ServerMessage::Error(_)) | None => Err(ErrorResponse::of(
                reply.status,
                &reply.headers,
                &reply.body,
                self.id,
                &self.credentials,
            )),
            Some(ServerMessage::Request { method, .. }) => Err(own_request(&method)),
            Some(_) => Err(unusable("it does not answer the request")),
        }
    }

    /// Returns at the answer, whether or not the stream ends there.
    async fn read_stream<T>(
        &mut self,
        response: Response<ResponseBody>,
        ask: &RpcRequest<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl ResponseParser<T>,
    ) -> Result<T, RequestError> {
        let (head, mut body) = response.into_parts();
        let (mut reader, mut len, mut resumptions) = (EventReader::default(), 0, 0);
        let events = invocation.and_then(|invocation| invocation.events);
        let listener = events.zip(ask.call.and_then(|call| call.progress_token()));
        loop {
            let data = match body.frame().await {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                _ if self.session.generation == ProtocolGeneration::Legacy
                    && !reader.last_id.is_empty()
                    && resumptions < MAX_RESUMPTIONS =>
                {
                    body = self.resume(&mut reader).await?;
                    resumptions += 1;
                    continue;
                }
                Some(Err(error)) => return Err(error.into()),
                None => return Err(cut_short()),
            };
            len += data.len();
            if len > MAX_REPLY_LEN {
                return Err(UpstreamError::TooLarge(MAX_REPLY_LEN >> 20).into());
            }
            if !ask.meter.is_none_or(|meter| meter.allows(len)) {
                return Err(UpstreamError::NoRoom(head.status).into());
            }
            let mut input = &data[..];
            while let Some(message) = reader.next(&mut input) {
                match mcp::parse_server_message(&message, self.id)
                    .ok_or_else(|| unusable("an event is not JSON-RPC"))?
                {
                    ServerMessage::Result(result) => {
                        finish(body);
                        return take(ServerResponse {
                            headers: &head.headers,
                            result,
                            credentials: &self.credentials,
                        })
                        .map_err(unusable);
                    }
                    ServerMessage::Error(_) => {
                        finish(body);
                        return Err(ErrorResponse::of(
                            head.status,
                            &head.headers,
                            &message,
                            self.id,
                            &self.credentials,
                        ));
                    }
                    ServerMessage::Progress(params) => {
                        if let Some((events, token)) = listener
                            && let Some(progress) = mcp::progress_for(params, self.id, token)
                        {
                            pass_on(events, self.credentials.redact(&progress).into_owned()).await;
                        }
                    }
                    ServerMessage::Request { id, method }
                        if method == "ping"
                            && self.session.generation == ProtocolGeneration::Legacy =>
                    {
                        drop(
                            self.server
                                .notify(self.client, self.session, mcp::reply_to(id, &method))
                                .await,
                        );
                    }
                    ServerMessage::Request { id, method } => {
                        if self.session.generation == ProtocolGeneration::Legacy {
                            self.tell_later(mcp::reply_to(id, &method));
                        }
                        return Err(own_request(&method));
                    }
                    ServerMessage::Other => {}
                }
            }
        }
    }

    /// A legacy server that numbers its events may end a stream early, and go on when it is asked to.
    async fn resume(&mut self, reader: &mut EventReader) -> Result<ResponseBody, RequestError> {
        let last = HeaderValue::from_bytes(&reader.last_id).map_err(|_| cut_short())?;
        tokio::time::sleep(reader.retry.unwrap_or(RESUME_PAUSE)).await;
        reader.restart();
        let shape = |request: &mut UpstreamRequest| {
            request.method = Method::GET;
            request.headers.remove(CONTENT_TYPE);
            request.headers.insert("last-event-id", last.clone());
        };
        // The server has had the request, so no refusal here may pass for one that allows sending it again.
        let response = self
            .server
            .send(
                self.client,
                self.session,
                &mut self.credentials,
                shape,
                None,
            )
            .await;
        response
            .ok()
            .filter(is_stream)
            .map(Response::into_body)
            .ok_or_else(cut_short)
    }

    fn tell_later(&self, message: Vec<u8>) {
        let (server, client, session) = (
            Arc::clone(self.server),
            self.client.clone(),
            Arc::clone(self.session),
        );
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                drop(
                    tokio::time::timeout(
                        BACKGROUND_DEADLINE,
                        server.notify(&client, &session, message),
                    )
                    .await,
                )
            });
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if self.needs_notice {
            self.tell_later(mcp::notification(
                "notifications/cancelled",
                json!({"requestId": self.id}),
            ));
        }
    }
}

/// Progress that does not fit is dropped. To wait for the caller would let it run its call into a free timeout.
async fn pass_on(events: &Sender<Vec<u8>>, progress: Vec<u8>) {
    if events.capacity() == 0 {
        tokio::task::yield_now().await;
    }
    drop(events.try_send(progress));
}

fn is_stream(response: &Response<ResponseBody>) -> bool {
    let start = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().get(..EVENT_STREAM.len()));
    response.status().is_success()
        && start.is_some_and(|start| start.eq_ignore_ascii_case(EVENT_STREAM.as_bytes()))
}

fn cut_short() -> RequestError {
    UpstreamError::Broken("its stream ended before the answer".into()).into()
}

fn own_request(method: &str) -> RequestError {
    unusable(format!(
        "it makes a request of its own, `{}`, which toolgate does not serve",
        truncate(method, 80)
    ))
}
