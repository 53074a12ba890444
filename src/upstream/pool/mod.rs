//! One worker's connections, by origin.

mod circuit_breaker;
mod response_body;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use http::Response;
use parking_lot::Mutex;

use circuit_breaker::CircuitBreaker;
pub use response_body::ResponseBody;

use super::connect::{Connector, Negotiated};
use super::http1::Http1Connection;
use super::http2::{Http2Connection, Http2Stream, SendError};
use super::{Egress, Origin, SendFlag, UpstreamError};
use crate::http::{boxed, pin_in_place};
use crate::openapi::UpstreamRequest;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// An unused connection is closed after 25 to 30 seconds.
const MAX_SWEEPS: u8 = 6;
const MAX_IDLE_PER_ORIGIN: usize = 512;
/// How often one request is offered to an upstream that says each time that it has not processed it.
const MAX_ATTEMPTS: usize = 16;

pub struct Pool {
    connector: Connector,
    /// Mostly the pool's own worker takes this lock. A `sweep` task runs exactly while the map is not empty.
    origins: Mutex<HashMap<Origin, OriginConnections>>,
}

/// One origin's connections, each paired with the number of sweeps since its last use.
#[derive(Default)]
struct OriginConnections {
    /// HTTP/1.1 connections. The most recently used is last, and is reused first.
    idle: Vec<(Box<Http1Connection>, u8)>,
    /// The oldest is filled first, so that the others fall idle when the load drops.
    http2: Vec<(Arc<Http2Connection>, u8)>,
    /// The upstream has chosen HTTP/1.1 in a TLS handshake.
    prefers_http1: bool,
    breaker: CircuitBreaker,
}

/// What a request is sent on.
enum Checkout {
    Http1(Box<Http1Connection>),
    NewHttp1,
    Http2(Http2Stream),
}

impl OriginConnections {
    fn reuse(&mut self) -> Option<Checkout> {
        while let Some((mut connection, _)) = self.idle.pop() {
            if connection.is_reusable() {
                return Some(Checkout::Http1(connection));
            }
        }
        self.http2
            .retain(|(connection, _)| !connection.is_closing());
        let (connection, sweeps) = self
            .http2
            .iter_mut()
            .find(|(connection, _)| connection.has_room())?;
        *sweeps = 0;
        Some(Checkout::Http2(connection.reserve_stream()))
    }

    fn sweep(&mut self) {
        self.idle.retain_mut(|(connection, sweeps)| {
            *sweeps += 1;
            *sweeps < MAX_SWEEPS && connection.is_reusable()
        });
        self.http2.retain_mut(|(connection, sweeps)| {
            *sweeps = if connection.is_idle() { *sweeps + 1 } else { 0 };
            *sweeps < MAX_SWEEPS && !connection.is_closing()
        });
    }

    fn is_worth_keeping(&self, now: Instant) -> bool {
        !self.idle.is_empty() || !self.http2.is_empty() || self.breaker.has_recent_failure(now)
    }
}

impl Pool {
    pub fn new(egress: &Egress) -> Arc<Self> {
        Arc::new(Self {
            connector: Connector::new(egress),
            origins: Mutex::default(),
        })
    }

    /// Sends `request` again only if the upstream has said that it did not process it.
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
        let mut attempts = 0;
        let mut connection = loop {
            let stream = match self.check_out(origin)? {
                Checkout::Http1(connection) => break connection,
                Checkout::NewHttp1 => break pin_in_place(|| self.open_http1(origin)).await?,
                Checkout::Http2(stream) => stream,
            };
            let Some(sender) = stream.sender().await? else {
                continue;
            };
            sent.set(true);
            attempts += 1;
            let error = match pin_in_place(|| stream.send(sender, origin, &request)).await {
                Ok(response) => return Ok(response.map(ResponseBody::http2)),
                Err(SendError::Unprocessed(_)) if attempts < MAX_ATTEMPTS => {
                    sent.set(was_sent);
                    continue;
                }
                Err(SendError::Unprocessed(cause)) => UpstreamError::NotSent(cause),
                Err(SendError::Other(error)) => error,
            };
            restore_flag_if_unsent(&error);
            return Err(error);
        };
        sent.set(true);
        let head = connection
            .send(request)
            .await
            .inspect_err(restore_flag_if_unsent)?;
        Ok(head.map(|()| ResponseBody::http1(connection, Arc::clone(self))))
    }

    fn check_out(self: &Arc<Self>, origin: &Origin) -> Result<Checkout, UpstreamError> {
        self.with_connections(origin, |connections| {
            if let Some(checkout) = connections.reuse() {
                return Ok(checkout);
            }
            connections.breaker.admit(Instant::now())?;
            if !origin.is_tls() || connections.prefers_http1 {
                return Ok(Checkout::NewHttp1);
            }
            let connection = Http2Connection::opening();
            let stream = connection.reserve_stream();
            connections.http2.push((Arc::clone(&connection), 0));
            tokio::spawn(boxed(
                Arc::clone(self).negotiate(origin.clone(), connection),
            ));
            Ok(Checkout::Http2(stream))
        })
    }

    /// It is a task, so that the circuit breaker learns the outcome even if the call gives up first.
    async fn open_http1(
        self: &Arc<Self>,
        origin: &Origin,
    ) -> Result<Box<Http1Connection>, UpstreamError> {
        let pool = Arc::clone(self);
        let origin = origin.clone();
        let task = tokio::spawn(async move {
            let result = pool.connector.open_http1(&origin).await;
            pool.record_outcome(&origin, result.as_ref().err());
            result
        });
        let stopping = |_| Err(UpstreamError::NotSent("toolgate is stopping".into()));
        task.await.unwrap_or_else(stopping)
    }

    /// Opens a connection in the protocol that the upstream chooses, for the calls that wait on `connection`.
    async fn negotiate(self: Arc<Self>, origin: Origin, connection: Arc<Http2Connection>) {
        let result = self.connector.negotiate(&origin).await;
        self.record_outcome(&origin, result.as_ref().err());
        match result {
            Ok(Negotiated::Http2(stream)) => {
                drop(self);
                connection.run(stream).await;
            }
            Ok(Negotiated::Http1(http1)) => {
                self.with_connections(&origin, |connections| {
                    connections.prefers_http1 = true;
                    connections.idle.push((http1, 0));
                });
                connection.fall_back_to_http1();
            }
            Err(error) => connection.fail(error),
        }
    }

    fn record_outcome(self: &Arc<Self>, origin: &Origin, error: Option<&UpstreamError>) {
        self.with_connections(origin, |connections| {
            connections.breaker.record(error, Instant::now())
        });
    }

    fn with_connections<T>(
        self: &Arc<Self>,
        origin: &Origin,
        action: impl FnOnce(&mut OriginConnections) -> T,
    ) -> T {
        let mut origins = self.origins.lock();
        if let Some(connections) = origins.get_mut(origin) {
            return action(connections);
        }
        if origins.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(boxed(sweep(Arc::downgrade(self))));
        }
        action(origins.entry(origin.clone()).or_default())
    }

    fn put_idle(self: &Arc<Self>, connection: Box<Http1Connection>) {
        let origin = connection.origin.clone();
        self.with_connections(&origin, |connections| {
            if connections.idle.len() < MAX_IDLE_PER_ORIGIN {
                connections.idle.push((connection, 0));
            }
        });
    }
}

/// Closes idle and dead connections, until the pool is empty or dropped.
async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        let mut origins = pool.origins.lock();
        origins.retain(|_, connections| {
            connections.sweep();
            connections.is_worth_keeping(now)
        });
        if origins.is_empty() {
            return;
        }
    }
}
