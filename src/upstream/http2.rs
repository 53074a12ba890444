//! A connection to an upstream in HTTP/2, which calls share. A task drives it, and pings it to find out if it has died.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE};
use http::{Request, Response, Uri};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{sleep, timeout};

use super::http1::Stream;
use super::{Origin, UpstreamError};
use crate::http::h1_codec::{MAX_HEAD_LEN, MAX_INTERIM_RESPONSES, TOO_MANY_INTERIM};
use crate::openapi::{BodyStream, UpstreamRequest};

/// The limit on streams that is assumed until the upstream states its own. RFC 9113 recommends no less.
const INITIAL_STREAMS: usize = 100;
/// However many the upstream allows, because a lost packet stalls all the streams of its connection.
const MAX_STREAMS: usize = 256;
const STREAM_WINDOW: u32 = 256 << 10;
/// Enough for every stream, so that calls which are slow to read cannot stall the others.
const CONNECTION_WINDOW: u32 = MAX_STREAMS as u32 * STREAM_WINDOW;
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// A connection gets no new streams once it has been silent for a second after a ping, and is closed after this many.
const MAX_SILENT_SECONDS: u32 = 10;
const SECOND: Duration = Duration::from_secs(1);

/// It is in the pool while it is still being opened, so that calls which arrive meanwhile wait for it and open no other.
pub struct Http2Connection {
    opened: SetOnce<Opened>,
    streams: AtomicUsize,
    max_streams: AtomicUsize,
    /// It takes no new streams, and never will again.
    is_closing: AtomicBool,
    /// A ping is overdue.
    is_suspect: AtomicBool,
    /// A response's head or data has arrived since this was last cleared.
    has_received: AtomicBool,
    ping_now: Arc<Notify>,
}

enum Opened {
    Http2(SendRequest<Bytes>),
    /// The upstream chose HTTP/1.1.
    Http1,
    Failed(UpstreamError),
}

pub enum SendError {
    /// The upstream has not processed the request, so it can be sent on another connection.
    Unprocessed(String),
    Other(UpstreamError),
}

impl Http2Connection {
    pub fn opening() -> Arc<Self> {
        Arc::new(Self {
            opened: SetOnce::new(),
            streams: 0.into(),
            max_streams: INITIAL_STREAMS.into(),
            is_closing: false.into(),
            is_suspect: false.into(),
            has_received: false.into(),
            ping_now: Arc::default(),
        })
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Relaxed)
    }

    pub fn is_idle(&self) -> bool {
        self.streams.load(Relaxed) == 0
    }

    pub fn has_room(&self) -> bool {
        let is_usable = !self.is_closing() && !self.is_suspect.load(Relaxed);
        is_usable && self.streams.load(Relaxed) < self.max_streams.load(Relaxed)
    }

    pub fn reserve_stream(self: &Arc<Self>) -> Http2Stream {
        self.streams.fetch_add(1, Relaxed);
        Http2Stream {
            connection: Arc::clone(self),
            is_waiting: false,
        }
    }

    /// Closes it. Only the calls that still wait for it to open get `error`.
    pub fn fail(&self, error: UpstreamError) {
        self.close_unopened(Opened::Failed(error));
    }

    pub fn fall_back_to_http1(&self) {
        self.close_unopened(Opened::Http1);
    }

    fn close_unopened(&self, outcome: Opened) {
        self.is_closing.store(true, Relaxed);
        let _ = self.opened.set(outcome);
    }

    /// Drives the connection until it closes or falls silent, or until the pool and all calls have let go of it.
    pub async fn run(self: Arc<Self>, stream: Box<dyn Stream>) {
        let handshake = h2::client::Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEAD_LEN as u32)
            .enable_push(false)
            .handshake(stream);
        let (sender, mut driver) = match handshake.await {
            Ok(parts) => parts,
            Err(error) => return self.fail(UpstreamError::NotSent(error.to_string())),
        };
        let mut sender = Some(sender);
        let ping_now = Arc::clone(&self.ping_now);
        let connection = Arc::downgrade(&self);
        drop(self);

        let pings = driver.ping_pong();
        let drive = poll_fn(|context| {
            let polled = Pin::new(&mut driver).poll(context);
            if let Some(connection) = connection.upgrade() {
                let max_streams = driver.max_concurrent_send_streams().min(MAX_STREAMS);
                // It is zero until the upstream's settings have arrived.
                if max_streams > 0
                    && let Some(sender) = sender.take()
                {
                    let _ = connection.opened.set(Opened::Http2(sender));
                }
                if sender.is_none() {
                    connection.max_streams.store(max_streams, Relaxed);
                }
            }
            polled
        });
        tokio::select! {
            biased;
            _ = drive => {}
            _ = ping_until_dead(&connection, pings, &ping_now) => {}
        }
        if let Some(connection) = connection.upgrade() {
            connection.fail(UpstreamError::NotSent("it sent no HTTP/2 settings".into()));
        }
    }
}

async fn ping_until_dead(
    connection: &Weak<Http2Connection>,
    pings: Option<PingPong>,
    ping_now: &Notify,
) -> Option<()> {
    let mut pings = pings?;
    loop {
        let _ = timeout(PING_INTERVAL, ping_now.notified()).await;
        connection.upgrade()?.has_received.store(false, Relaxed);
        let mut pong = pin!(pings.ping(Ping::opaque()));
        let mut silent_seconds = 0;
        // On a slow link the pong can be far behind a large response, so data counts as a sign of life too.
        while timeout(SECOND, &mut pong).await.is_err() {
            let connection = connection.upgrade()?;
            let has_received = connection.has_received.swap(false, Relaxed);
            silent_seconds = if has_received { 0 } else { silent_seconds + 1 };
            connection.is_suspect.store(!has_received, Relaxed);
            if silent_seconds == MAX_SILENT_SECONDS {
                return None;
            }
        }
        connection.upgrade()?.is_suspect.store(false, Relaxed);
        // Upstreams close a connection that pings too often.
        sleep(SECOND).await;
    }
}

/// One of a connection's streams, from its reservation to the end of its response.
pub struct Http2Stream {
    connection: Arc<Http2Connection>,
    /// The request has been sent, and the response has not ended.
    is_waiting: bool,
}

impl Drop for Http2Stream {
    fn drop(&mut self) {
        self.connection.streams.fetch_sub(1, Relaxed);
        // The call has timed out or been cancelled, perhaps because the connection is dead.
        if self.is_waiting {
            self.connection.ping_now.notify_one();
        }
    }
}

impl Http2Stream {
    /// Waits until the connection is open. Returns `None` if the upstream turns out to speak HTTP/1.1, or to allow fewer
    /// streams than were reserved.
    pub async fn sender(&self) -> Result<Option<SendRequest<Bytes>>, UpstreamError> {
        let Http2Connection {
            opened,
            streams,
            max_streams,
            ..
        } = &*self.connection;
        match opened.wait().await {
            Opened::Http2(_) if streams.load(Relaxed) > max_streams.load(Relaxed) => Ok(None),
            Opened::Http2(sender) => Ok(Some(sender.clone())),
            Opened::Http1 => Ok(None),
            Opened::Failed(error) => Err(error.clone()),
        }
    }

    pub async fn send(
        mut self,
        mut sender: SendRequest<Bytes>,
        origin: &Origin,
        request: &UpstreamRequest,
    ) -> Result<Response<Http2Body>, SendError> {
        let head = request_head(origin, request).map_err(SendError::Other)?;
        let has_body = request.body_len() > 0;
        let (mut response, mut body) = match sender.send_request(head, !has_body) {
            Ok(parts) => parts,
            Err(error) => {
                self.connection.is_closing.store(true, Relaxed);
                return Err(SendError::Unprocessed(error.to_string()));
            }
        };
        self.is_waiting = true;
        let send_body = async {
            match &request.stream {
                Some(stream) if has_body => send_stream(&mut body, stream).await?,
                // If this fails, so does the response, which has the reason.
                None if has_body => drop(body.send_data(request.body.clone(), true)),
                _ => {}
            }
            std::future::pending().await
        };
        // An upstream may respond before it has read the whole request.
        tokio::select! {
            biased;
            outcome = send_body => outcome,
            outcome = skip_interim_responses(&mut response) => outcome,
        }?;
        let response = response.await.map_err(|error| self.send_error(&error))?;
        self.connection.has_received.store(true, Relaxed);
        let length = response.headers().get(CONTENT_LENGTH);
        let length = length.and_then(|length| length.to_str().ok()?.parse().ok());
        // The response to a HEAD has the length of a body that it does not have.
        let has_ended = response.body().is_end_stream();
        self.is_waiting = !has_ended;
        Ok(response.map(|data| Http2Body {
            data,
            remaining: if has_ended { Some(0) } else { length },
            stream: self,
        }))
    }

    /// RFC 9113, section 8.7. h2 reports an upstream's GOAWAY only to the streams above its last stream id.
    fn send_error(&mut self, error: &h2::Error) -> SendError {
        self.is_waiting = false;
        if error.is_go_away() || error.is_io() {
            self.connection.is_closing.store(true, Relaxed);
        }
        let is_refused = error.is_reset() && error.reason() == Some(Reason::REFUSED_STREAM);
        if error.is_remote() && (error.is_go_away() || is_refused) {
            return SendError::Unprocessed(error.to_string());
        }
        SendError::Other(UpstreamError::Broken(error.to_string()))
    }
}

/// Sends no faster than the upstream reads. If the upstream ends the stream, the response has the reason.
async fn send_stream(body: &mut SendStream<Bytes>, stream: &BodyStream) -> Result<(), SendError> {
    let mut chunks = (stream.open)();
    while let Some(chunk) = chunks.next().await {
        let mut chunk =
            chunk.map_err(|error| SendError::Other(UpstreamError::Broken(error.to_string())))?;
        while !chunk.is_empty() {
            body.reserve_capacity(chunk.len());
            let Some(Ok(capacity)) = poll_fn(|context| body.poll_capacity(context)).await else {
                return Ok(());
            };
            let _ = body.send_data(chunk.split_to(capacity.min(chunk.len())), false);
        }
    }
    let _ = body.send_data(Bytes::new(), true);
    Ok(())
}

async fn skip_interim_responses(response: &mut ResponseFuture) -> Result<(), SendError> {
    for _ in 0..=MAX_INTERIM_RESPONSES {
        let interim = poll_fn(|context| response.poll_informational(context)).await;
        if !matches!(interim, Some(Ok(_))) {
            return Ok(());
        }
    }
    Err(SendError::Other(UpstreamError::Broken(
        TOO_MANY_INTERIM.into(),
    )))
}

fn request_head(origin: &Origin, request: &UpstreamRequest) -> Result<Request<()>, UpstreamError> {
    let mut head = Request::new(());
    *head.method_mut() = request.method.clone();
    *head.uri_mut() = Uri::try_from(origin.url_of(&request.target))
        .map_err(|error| UpstreamError::NotSent(error.to_string()))?;
    let headers = head.headers_mut();
    headers.clone_from(&request.headers);
    // HTTP/2 forbids the headers that describe an HTTP/1.1 connection.
    for name in [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
    headers.remove("proxy-connection");
    if request.body_len() > 0 || headers.contains_key(CONTENT_LENGTH) {
        headers.insert(CONTENT_LENGTH, request.body_len().into());
    }
    Ok(head)
}

/// Dropping it before its end resets its stream.
pub struct Http2Body {
    data: RecvStream,
    /// What is left of the length that the response has announced.
    pub remaining: Option<u64>,
    stream: Http2Stream,
}

impl Http2Body {
    /// The next chunk of the body, or `None` at its end.
    pub fn poll_body(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, UpstreamError>> {
        let broken = |error: h2::Error| UpstreamError::Broken(error.to_string());
        let Some(chunk) = ready!(self.data.poll_data(context)) else {
            self.stream.is_waiting = false;
            return Poll::Ready(Ok(None));
        };
        let chunk = chunk.map_err(broken)?;
        self.stream.connection.has_received.store(true, Relaxed);
        // This fails only if the stream has ended, and then the upstream needs no more window.
        let _ = self.data.flow_control().release_capacity(chunk.len());
        if let Some(remaining) = &mut self.remaining {
            *remaining = remaining.saturating_sub(chunk.len() as u64);
        }
        Poll::Ready(Ok(Some(chunk)))
    }
}
