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

use super::session::{Link, Peer};
use super::{Peers, StoredServer};
use crate::families::account::{Account, Pass};
use crate::http::{JSON, collect};
use crate::json::clip;
use crate::mcp::{self, Ask, EVENT_STREAM, Era, EventReader, Failure, FailureCode, Heard, Members, RemoteError};
use crate::openapi::Outgoing;
use crate::store::StoreError;
use crate::tool::Invocation;
use crate::upstream::{
    Client, Download, Follow, MAX_REPLY_LEN, Origin, Redirects, SendFlag, UpstreamError, read_reply,
};

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;
/// For what no call waits on: a notification, or the end of a stream after its answer.
const BACKGROUND_DEADLINE: Duration = Duration::from_secs(2);
const MAX_RESUMPTIONS: usize = 50;
const RESUME_PAUSE: Duration = Duration::from_millis(500);

pub struct Server {
    origin: Origin,
    /// The path and the query.
    target: String,
    pub(super) account: Account,
    pub(super) peer: Arc<Peer>,
}

pub(super) struct Answer<'a> {
    pub headers: &'a HeaderMap,
    pub result: Members<'a>,
    pub pass: &'a Pass<'a>,
}

/// Reads an answer, or says why it cannot be used.
pub(super) trait Take<T>: FnMut(Answer<'_>) -> Result<T, String> + Send {}
impl<T, F: FnMut(Answer<'_>) -> Result<T, String> + Send> Take<T> for F {}

pub(super) enum Fault {
    Transport(UpstreamError),
    Refused(Box<Refusal>),
    /// Nothing was sent.
    Unsent(Failure),
}

/// An HTTP error or a JSON-RPC error, with any echo of a credential masked.
pub(super) struct Refusal {
    pub status: StatusCode,
    pub error: Option<RemoteError>,
    pub body: String,
    retry_after: Option<u64>,
    /// Its `WWW-Authenticate`.
    pub challenge: String,
}

impl Refusal {
    /// Whether it has a status with which servers turn away a session or a protocol version that they do not know.
    pub fn may_concern_link(&self) -> bool {
        matches!(self.status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let code = |refusal: &Self| refusal.error.as_ref().map(|error| error.code);
        self.status == other.status && code(self) == code(other)
    }

    fn of(status: StatusCode, headers: &HeaderMap, body: &[u8], id: u64, pass: &Pass<'_>) -> Fault {
        let body = pass.hide(body);
        let error = if let Some(Heard::Error(error)) = mcp::hear(&body, id) { Some(error) } else { None };
        let challenges: Vec<_> =
            headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok()).collect();
        Fault::Refused(Box::new(Self {
            status,
            error,
            body: clip(&String::from_utf8_lossy(&body), MAX_ERROR_BODY_LEN).into(),
            retry_after: headers.get(RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok()),
            challenge: challenges.join(", "),
        }))
    }
}

impl From<UpstreamError> for Fault {
    fn from(error: UpstreamError) -> Self {
        Self::Transport(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let refusal = match fault {
            Fault::Transport(error) => return error.into(),
            Fault::Unsent(failure) => return failure,
            Fault::Refused(refusal) => refusal,
        };
        let message = match &refusal.error {
            Some(error) => {
                format!("the MCP server answered with error {}: {}", error.code, clip(&error.message, 1_000))
            }
            None => format!("the MCP server answered {}", refusal.status),
        };
        let failure = Self::new(FailureCode::UpstreamError, message).with("status", refusal.status.as_u16());
        refusal
            .retry_after
            .into_iter()
            .fold(failure.with("body", refusal.body), |failure, wait| failure.with("retry_after", wait))
    }
}

fn unusable(why: impl Into<String>) -> Fault {
    UpstreamError::Unusable(why.into()).into()
}

impl Server {
    pub fn new(stored: &StoredServer, account: Account, peers: &Peers) -> Result<Arc<Self>, StoreError> {
        let url = &stored.config.url.url;
        let origin = Origin::of(url).ok_or_else(|| StoreError::Unreadable("its `url` has no usable host".into()))?;
        let target = url[Position::BeforePath..Position::AfterQuery].to_owned();
        Ok(Arc::new(Self { origin, target, account, peer: peers.of(stored) }))
    }

    /// `invocation` is the agent's call that the request serves, if there is one.
    pub(super) async fn exchange<T>(
        self: &Arc<Self>,
        client: &Client,
        link: &Arc<Link>,
        ask: &Ask<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl Take<T>,
    ) -> Result<T, Fault> {
        let pass = self.account.pass().await.map_err(Fault::Unsent)?;
        if let Some(invocation) = invocation.filter(|invocation| !invocation.sent.get()) {
            invocation.host.confirm_config().map_err(Fault::Unsent)?;
        }
        let id = self.peer.next_id();
        // A modern server takes the end of the request's stream as its cancellation.
        let needs_notice = link.era == Era::Legacy && ask.call.is_some();
        let mut exchange = Exchange { server: self, client, link, pass, id, needs_notice };
        let outcome = exchange.run(ask, invocation, take).await;
        exchange.needs_notice &=
            !matches!(outcome, Ok(_) | Err(Fault::Refused(_) | Fault::Transport(UpstreamError::NotSent(_))));
        outcome
    }

    async fn send(
        &self,
        client: &Client,
        link: &Link,
        pass: &mut Pass<'_>,
        shape: impl Fn(&mut Outgoing),
        sent: Option<&SendFlag>,
    ) -> Result<Response<Download>, Fault> {
        let mut may_renew = true;
        let mut redirects = Redirects::default();
        let unwatched = SendFlag::default();
        loop {
            let build = || {
                let mut request = Outgoing::new(Method::POST, self.target.clone());
                pass.sign(&mut request);
                request.headers.insert(CONTENT_TYPE, JSON);
                request.headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
                link.mark(&mut request.headers);
                shape(&mut request);
                Ok::<_, Fault>(request)
            };
            let response =
                client.send(&self.origin, build, Follow::AtHome, &mut redirects, sent.unwrap_or(&unwatched)).await?;
            let is_refused = response.status() == StatusCode::UNAUTHORIZED && std::mem::take(&mut may_renew);
            if !(is_refused && pass.renew().await.map_err(Fault::Unsent)?) {
                return Ok(response);
            }
        }
    }

    /// Sends a message that has no answer.
    pub(super) async fn tell(&self, client: &Client, link: &Link, message: Vec<u8>) -> Result<(), Fault> {
        let (mut pass, message) = (self.account.pass().await.map_err(Fault::Unsent)?, Bytes::from(message));
        finish(self.send(client, link, &mut pass, |request| request.body = message.clone(), None).await?.into_body());
        Ok(())
    }
}

/// Lets a body end by itself, because to drop it would close its connection.
fn finish(mut body: Download) {
    if !matches!(body.frame().now_or_never(), Some(None)) {
        tokio::spawn(tokio::time::timeout(BACKGROUND_DEADLINE, collect(body, 64 * 1024, None)));
    }
}

struct Exchange<'a> {
    server: &'a Arc<Server>,
    client: &'a Client,
    link: &'a Arc<Link>,
    pass: Pass<'a>,
    id: u64,
    /// The server has to be told if this is given up.
    needs_notice: bool,
}

impl Exchange<'_> {
    async fn run<T>(
        &mut self,
        ask: &Ask<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl Take<T>,
    ) -> Result<T, Fault> {
        let (era, body) = (self.link.era, Bytes::from(ask.body(self.id, self.link.era)));
        let shape = |request: &mut Outgoing| {
            request.body = body.clone();
            if era == Era::Modern {
                request.headers.insert(mcp::METHOD_HEADER, HeaderValue::from_static(ask.method));
                request.headers.extend(ask.mirrored.iter().cloned());
            }
        };
        let sent = invocation.map(|invocation| invocation.sent);
        let response = self.server.send(self.client, self.link, &mut self.pass, shape, sent).await?;
        if is_stream(&response) {
            return Box::pin(self.read_stream(response, ask, invocation, take)).await;
        }
        let reply = read_reply(response, MAX_REPLY_LEN, ask.meter).await?;
        match mcp::hear(&reply.body, self.id).filter(|_| reply.status.is_success()) {
            Some(Heard::Result(result)) => {
                take(Answer { headers: &reply.headers, result, pass: &self.pass }).map_err(unusable)
            }
            None if reply.status.is_success() => Err(unusable("it is not JSON-RPC; is this the URL of an MCP server?")),
            Some(Heard::Error(_)) | None => {
                Err(Refusal::of(reply.status, &reply.headers, &reply.body, self.id, &self.pass))
            }
            Some(Heard::Request { method, .. }) => Err(own_request(&method)),
            Some(_) => Err(unusable("it does not answer the request")),
        }
    }

    /// Returns at the answer, whether or not the stream ends there.
    async fn read_stream<T>(
        &mut self,
        response: Response<Download>,
        ask: &Ask<'_>,
        invocation: Option<&Invocation<'_>>,
        take: &mut impl Take<T>,
    ) -> Result<T, Fault> {
        let (head, mut body) = response.into_parts();
        let (mut reader, mut len, mut resumptions) = (EventReader::default(), 0, 0);
        let events = invocation.and_then(|invocation| invocation.events);
        let listener = events.zip(ask.call.and_then(|call| call.progress_token()));
        loop {
            let data = match body.frame().await {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                _ if self.link.era == Era::Legacy && !reader.last_id.is_empty() && resumptions < MAX_RESUMPTIONS => {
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
                match mcp::hear(&message, self.id).ok_or_else(|| unusable("an event is not JSON-RPC"))? {
                    Heard::Result(result) => {
                        finish(body);
                        return take(Answer { headers: &head.headers, result, pass: &self.pass }).map_err(unusable);
                    }
                    Heard::Error(_) => {
                        finish(body);
                        return Err(Refusal::of(head.status, &head.headers, &message, self.id, &self.pass));
                    }
                    Heard::Progress(params) => {
                        if let Some((events, token)) = listener
                            && let Some(progress) = mcp::progress_for(params, self.id, token)
                        {
                            pass_on(events, self.pass.hide(&progress).into_owned()).await;
                        }
                    }
                    Heard::Request { id, method } if method == "ping" && self.link.era == Era::Legacy => {
                        drop(self.server.tell(self.client, self.link, mcp::reply_to(id, &method)).await);
                    }
                    Heard::Request { id, method } => {
                        if self.link.era == Era::Legacy {
                            self.tell_later(mcp::reply_to(id, &method));
                        }
                        return Err(own_request(&method));
                    }
                    Heard::Other => {}
                }
            }
        }
    }

    /// A legacy server that numbers its events may end a stream early, and go on when it is asked to.
    async fn resume(&mut self, reader: &mut EventReader) -> Result<Download, Fault> {
        let last = HeaderValue::from_bytes(&reader.last_id).map_err(|_| cut_short())?;
        tokio::time::sleep(reader.retry.unwrap_or(RESUME_PAUSE)).await;
        reader.restart();
        let shape = |request: &mut Outgoing| {
            request.method = Method::GET;
            request.headers.remove(CONTENT_TYPE);
            request.headers.insert("last-event-id", last.clone());
        };
        // The server has had the request, so no refusal here may pass for one that allows sending it again.
        let response = self.server.send(self.client, self.link, &mut self.pass, shape, None).await;
        response.ok().filter(is_stream).map(Response::into_body).ok_or_else(cut_short)
    }

    fn tell_later(&self, message: Vec<u8>) {
        let (server, client, link) = (Arc::clone(self.server), self.client.clone(), Arc::clone(self.link));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                drop(tokio::time::timeout(BACKGROUND_DEADLINE, server.tell(&client, &link, message)).await)
            });
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if self.needs_notice {
            self.tell_later(mcp::notification("notifications/cancelled", json!({"requestId": self.id})));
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

fn is_stream(response: &Response<Download>) -> bool {
    let start = response.headers().get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..EVENT_STREAM.len()));
    response.status().is_success() && start.is_some_and(|start| start.eq_ignore_ascii_case(EVENT_STREAM.as_bytes()))
}

fn cut_short() -> Fault {
    UpstreamError::Broken("its stream ended before the answer".into()).into()
}

fn own_request(method: &str) -> Fault {
    unusable(format!("it makes a request of its own, `{}`, which toolgate does not serve", clip(method, 80)))
}
