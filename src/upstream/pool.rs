//! One worker's open connections, by origin, and the body that hands its connection back.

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
use super::http1::Connection;
use super::{Egress, Origin, SendFlag, UpstreamError};
use crate::http::wire::Framing;
use crate::openapi::UpstreamRequest;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// An unused connection is closed after 25 to 30 seconds.
const MAX_SWEEPS: u8 = 6;
const MAX_IDLE_PER_ORIGIN: usize = 512;

type Multiplexed = SendRequest<Full<Bytes>>;

pub struct Pool {
    connector: Connector,
    /// Only its worker locks it. It is empty exactly when no sweeper runs.
    origins: Mutex<HashMap<Origin, Open>>,
}

/// Each connection is beside the number of sweeps since its last use.
#[derive(Default)]
struct Open {
    /// The last is the warmest, and is used first.
    idle: Vec<(Box<Connection>, u8)>,
    multiplexed: Option<(Multiplexed, u8)>,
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
        let unmark = |error: &UpstreamError| {
            sent.set(was_sent || !matches!(error, UpstreamError::NotSent(_)))
        };
        let mut is_reused = true;
        loop {
            let opened = match is_reused.then(|| self.take(origin)).flatten() {
                Some(opened) => opened,
                None => {
                    is_reused = false;
                    Box::pin(self.open(origin)).await?
                }
            };
            sent.set(true);
            match opened {
                Conn::Http1(mut connection) => {
                    let head = connection.send(request).await.inspect_err(unmark)?;
                    let lease = PooledConn {
                        connection: Some(connection),
                        pool: Arc::clone(self),
                        is_wanted_whole: false,
                    };
                    return Ok(head.map(|()| ResponseBody::Http1(lease)));
                }
                Conn::Http2(sender) => {
                    match Box::pin(send_multiplexed(sender, origin, &request))
                        .await
                        .inspect_err(unmark)
                    {
                        // It was closing, and never began the request.
                        Err(UpstreamError::NotSent(_)) if is_reused => is_reused = false,
                        outcome => return outcome,
                    }
                }
            }
        }
    }

    fn take(&self, origin: &Origin) -> Option<Conn> {
        let mut origins = self.origins.lock();
        let open = origins.get_mut(origin)?;
        if let Some((sender, sweeps)) = open
            .multiplexed
            .as_mut()
            .filter(|(sender, _)| !sender.is_closed())
        {
            *sweeps = 0;
            return Some(Conn::Http2(sender.clone()));
        }
        let mut idle = std::iter::from_fn(|| open.idle.pop());
        idle.find_map(|(mut connection, _)| {
            connection.is_reusable().then_some(Conn::Http1(connection))
        })
    }

    async fn open(self: &Arc<Self>, origin: &Origin) -> Result<Conn, UpstreamError> {
        let opened = self.connector.open(origin).await?;
        if let Conn::Http2(sender) = &opened {
            self.keep(origin, |open| open.multiplexed = Some((sender.clone(), 0)));
        }
        Ok(opened)
    }

    fn keep(self: &Arc<Self>, origin: &Origin, put: impl FnOnce(&mut Open)) {
        let mut origins = self.origins.lock();
        if origins.is_empty() {
            let Ok(runtime) = tokio::runtime::Handle::try_current() else {
                return;
            };
            runtime.spawn(sweep(Arc::downgrade(self)));
        }
        put(origins.entry(origin.clone()).or_default());
    }
}

async fn send_multiplexed(
    mut sender: Multiplexed,
    origin: &Origin,
    outgoing: &UpstreamRequest,
) -> Result<Response<ResponseBody>, UpstreamError> {
    let uri = Uri::try_from(origin.url_of(&outgoing.target))
        .map_err(|error| UpstreamError::NotSent(error.to_string()))?;
    let mut request = Request::new(Full::new(outgoing.body.clone()));
    (
        *request.method_mut(),
        *request.uri_mut(),
        *request.headers_mut(),
    ) = (outgoing.method.clone(), uri, outgoing.headers.clone());
    match sender.try_send_request(request).await {
        Ok(response) => Ok(response.map(ResponseBody::Http2)),
        Err(error) if error.message().is_some() => {
            Err(UpstreamError::NotSent(error.into_error().to_string()))
        }
        Err(error) => Err(error.into_error().into()),
    }
}

async fn sweep(pool: Weak<Pool>) {
    let is_fresh = |sweeps: &mut u8| {
        *sweeps += 1;
        *sweeps < MAX_SWEEPS
    };
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut origins = pool.origins.lock();
        origins.retain(|_, Open { idle, multiplexed }| {
            idle.retain_mut(|(connection, sweeps)| is_fresh(sweeps) && connection.is_reusable());
            multiplexed.take_if(|(sender, sweeps)| !is_fresh(sweeps) || sender.is_closed());
            !idle.is_empty() || multiplexed.is_some()
        });
        if origins.is_empty() {
            return;
        }
    }
}

/// An answer's body. To drop it before its end closes its connection, or in HTTP/2 its stream.
pub enum ResponseBody {
    Http1(PooledConn),
    Http2(Incoming),
}

pub struct PooledConn {
    /// `None` after the end or an error.
    connection: Option<Box<Connection>>,
    pool: Arc<Pool>,
    is_wanted_whole: bool,
}

impl PooledConn {
    fn end(&mut self) {
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        if connection.reset_for_reuse() {
            self.pool.keep(&connection.origin.clone(), |open| {
                open.idle
                    .extend((open.idle.len() < MAX_IDLE_PER_ORIGIN).then_some((connection, 0)));
            });
        }
    }
}

impl Drop for PooledConn {
    fn drop(&mut self) {
        self.end();
    }
}

impl ResponseBody {
    /// For a reader that has no use for a part, and that checks the announced size first.
    pub fn whole(mut self) -> Self {
        if let Self::Http1(lease) = &mut self {
            lease.is_wanted_whole = true;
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
        let lease = match self.get_mut() {
            Self::Http1(lease) => lease,
            Self::Http2(body) => return Pin::new(body).poll_frame(context).map_err(Into::into),
        };
        let Some(connection) = &mut lease.connection else {
            return Poll::Ready(None);
        };
        let piece = ready!(connection.poll_body(context, lease.is_wanted_whole));
        if !matches!(piece, Ok(Some(_))) {
            lease.end();
        }
        Poll::Ready(piece.map(|piece| piece.map(Frame::data)).transpose())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(lease) => match lease
                .connection
                .as_ref()
                .map(|connection| connection.framing)
            {
                Some(Framing::Length(left)) => SizeHint::with_exact(left),
                _ => SizeHint::new(),
            },
            Self::Http2(body) => body.size_hint(),
        }
    }
}
