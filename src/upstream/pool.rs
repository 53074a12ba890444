//! One worker's open connections, by origin, and the response body that returns its connection to the pool.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::http2::SendRequest;
use parking_lot::Mutex;

use super::connect::{Conn, Connector};
use super::http1::Http1Connection;
use super::{Egress, Origin, SendFlag, UpstreamError};
use crate::http::h1_codec::Framing;
use crate::openapi::UpstreamRequest;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// An unused connection is closed after 25 to 30 seconds.
const MAX_SWEEPS: u8 = 6;
const MAX_IDLE_PER_ORIGIN: usize = 512;

type Http2Sender = SendRequest<Full<Bytes>>;

pub struct Pool {
    connector: Connector,
    /// Only the pool's own worker takes this lock. A `sweep` task runs exactly while the map is not empty.
    origins: Mutex<HashMap<Origin, OriginConnections>>,
}

/// One origin's connections, each paired with the number of sweeps since its last use.
#[derive(Default)]
struct OriginConnections {
    /// HTTP/1.1 connections. The most recently used is last, and is reused first.
    idle: Vec<(Box<Http1Connection>, u8)>,
    http2: Option<(Http2Sender, u8)>,
}

impl OriginConnections {
    fn sweep(&mut self) {
        self.idle.retain_mut(|(connection, sweeps)| {
            *sweeps += 1;
            *sweeps < MAX_SWEEPS && connection.is_reusable()
        });
        if let Some((sender, sweeps)) = &mut self.http2 {
            *sweeps += 1;
            if *sweeps >= MAX_SWEEPS || sender.is_closed() {
                self.http2 = None;
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.idle.is_empty() && self.http2.is_none()
    }
}

impl Pool {
    pub fn new(egress: &Egress) -> Arc<Self> {
        Arc::new(Self {
            connector: Connector::new(egress),
            origins: Mutex::default(),
        })
    }

    /// Never sends `request` twice.
    pub async fn send(
        self: &Arc<Self>,
        origin: &Origin,
        request: UpstreamRequest,
        sent: &SendFlag,
    ) -> Result<Response<ResponseBody>, UpstreamError> {
        let was_sent = sent.get();
        let restore_flag_if_unsent = |error: &UpstreamError| {
            sent.set(was_sent || !matches!(error, UpstreamError::NotSent(_)))
        };
        let mut may_reuse = true;
        loop {
            let pooled = if may_reuse { self.take(origin) } else { None };
            let is_reused = pooled.is_some();
            let conn = match pooled {
                Some(conn) => conn,
                None => Box::pin(self.open(origin)).await?,
            };
            sent.set(true);
            match conn {
                Conn::Http1(mut connection) => {
                    let head = connection
                        .send(request)
                        .await
                        .inspect_err(restore_flag_if_unsent)?;
                    let body = PooledConn {
                        connection: Some(connection),
                        pool: Arc::clone(self),
                        wants_single_frame: false,
                    };
                    return Ok(head.map(|()| ResponseBody::Http1(body)));
                }
                Conn::Http2(sender) => {
                    let result = Box::pin(send_http2(sender, origin, &request)).await;
                    match result.inspect_err(restore_flag_if_unsent) {
                        // The pooled connection was closing and never started the request, so try a new one.
                        Err(UpstreamError::NotSent(_)) if is_reused => may_reuse = false,
                        result => return result,
                    }
                }
            }
        }
    }

    fn take(&self, origin: &Origin) -> Option<Conn> {
        let mut origins = self.origins.lock();
        let connections = origins.get_mut(origin)?;
        if let Some((sender, sweeps)) = &mut connections.http2
            && !sender.is_closed()
        {
            *sweeps = 0;
            return Some(Conn::Http2(sender.clone()));
        }
        while let Some((mut connection, _)) = connections.idle.pop() {
            if connection.is_reusable() {
                return Some(Conn::Http1(connection));
            }
        }
        None
    }

    async fn open(self: &Arc<Self>, origin: &Origin) -> Result<Conn, UpstreamError> {
        let conn = self.connector.open(origin).await?;
        if let Conn::Http2(sender) = &conn {
            self.store(origin, |connections| {
                connections.http2 = Some((sender.clone(), 0));
            });
        }
        Ok(conn)
    }

    /// Lets `insert` add a connection, and starts the `sweep` task if the pool was empty.
    fn store(self: &Arc<Self>, origin: &Origin, insert: impl FnOnce(&mut OriginConnections)) {
        let mut origins = self.origins.lock();
        if origins.is_empty() {
            let Ok(runtime) = tokio::runtime::Handle::try_current() else {
                return;
            };
            runtime.spawn(sweep(Arc::downgrade(self)));
        }
        insert(origins.entry(origin.clone()).or_default());
    }
}

async fn send_http2(
    mut sender: Http2Sender,
    origin: &Origin,
    upstream_request: &UpstreamRequest,
) -> Result<Response<ResponseBody>, UpstreamError> {
    let uri = Uri::try_from(origin.url_of(&upstream_request.target))
        .map_err(|error| UpstreamError::NotSent(error.to_string()))?;
    let mut request = Request::new(Full::new(upstream_request.body.clone()));
    *request.method_mut() = upstream_request.method.clone();
    *request.uri_mut() = uri;
    *request.headers_mut() = upstream_request.headers.clone();
    match sender.try_send_request(request).await {
        Ok(response) => Ok(response.map(ResponseBody::Http2)),
        // hyper hands the request back if it has not started to send it.
        Err(error) if error.message().is_some() => {
            Err(UpstreamError::NotSent(error.into_error().to_string()))
        }
        Err(error) => Err(error.into_error().into()),
    }
}

/// Closes idle and dead connections, until the pool is empty or dropped.
async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut origins = pool.origins.lock();
        origins.retain(|_, connections| {
            connections.sweep();
            !connections.is_empty()
        });
        if origins.is_empty() {
            return;
        }
    }
}

/// A response's body. Dropping it before its end closes its connection, or in HTTP/2 its stream.
pub enum ResponseBody {
    Http1(PooledConn),
    Http2(Incoming),
}

pub struct PooledConn {
    /// `None` once the body has ended or failed.
    connection: Option<Box<Http1Connection>>,
    pool: Arc<Pool>,
    wants_single_frame: bool,
}

impl PooledConn {
    /// Returns the connection to the pool if it can be reused, and otherwise closes it.
    fn release(&mut self) {
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        if !connection.reset_for_reuse() {
            return;
        }
        let origin = connection.origin.clone();
        self.pool.store(&origin, |connections| {
            if connections.idle.len() < MAX_IDLE_PER_ORIGIN {
                connections.idle.push((connection, 0));
            }
        });
    }
}

impl Drop for PooledConn {
    fn drop(&mut self) {
        self.release();
    }
}

impl ResponseBody {
    /// Asks for a body of known length in a single frame. That buffers it all, so the reader must check the announced
    /// size first.
    pub fn whole(mut self) -> Self {
        if let Self::Http1(pooled) = &mut self {
            pooled.wants_single_frame = true;
        }
        self
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        let pooled = match self.get_mut() {
            Self::Http1(pooled) => pooled,
            Self::Http2(body) => return Pin::new(body).poll_frame(context).map_err(Into::into),
        };
        let Some(connection) = &mut pooled.connection else {
            return Poll::Ready(None);
        };
        match ready!(connection.poll_body(context, pooled.wants_single_frame)) {
            Ok(Some(data)) => Poll::Ready(Some(Ok(Frame::data(data)))),
            Ok(None) => {
                pooled.release();
                Poll::Ready(None)
            }
            Err(error) => {
                pooled.release();
                Poll::Ready(Some(Err(error)))
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        let pooled = match self {
            Self::Http1(pooled) => pooled,
            Self::Http2(body) => return body.size_hint(),
        };
        let framing = pooled
            .connection
            .as_ref()
            .map(|connection| connection.framing);
        match framing {
            Some(Framing::Length(remaining)) => SizeHint::with_exact(remaining),
            _ => SizeHint::new(),
        }
    }
}
