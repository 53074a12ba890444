//! One client connection, from its handshake to its close, in HTTP/1.1 or HTTP/2.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::router::Router;
use super::watchdog::{TimeoutKind, TrackedIo};
use crate::http::{REQUEST_ID, RequestId};

/// For the first byte, or the whole TLS handshake. Browsers open connections ahead of need.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a closing connection goes on reading what its client still sends.
const LINGER: Duration = Duration::from_secs(2);
const SHORT_LINGER: Duration = Duration::from_millis(100);
const MAX_HEAD_LEN: usize = 64 * 1024;
const MAX_STREAMS: u32 = 256;
/// How long a drain leaves an idle connection open for one last request, whose response says that it closes. A proxy that
/// is sending a POST as we close cannot tell whether we ran it, and has to fail it.
const DRAIN_GRACE: Duration = Duration::from_millis(250);
/// The end of a status line, and a body.
type CannedResponse = (&'static str, &'static str);
const STALLED: CannedResponse = (
    "408 Request Timeout",
    r#"{"error":{"code":"REQUEST_TIMEOUT","message":"the request's headers did not arrive in time"}}"#,
);
const FULL: CannedResponse = (
    "503 Service Unavailable\r\nretry-after: 1",
    r#"{"error":{"code":"UNAVAILABLE","message":"too many connections are open; nothing was run"}}"#,
);

pub async fn serve(
    stream: std::net::TcpStream,
    tls: Option<TlsAcceptor>,
    router: Router,
    draining: CancellationToken,
) {
    let Ok(stream) = stream
        .set_nodelay(true)
        .and_then(|()| TcpStream::from_std(stream))
    else {
        return;
    };
    let router = Arc::new(router);
    // Each protocol's future is boxed, so that a connection pays only for the one that it speaks.
    match tls {
        Some(tls) => {
            let Ok(Ok(stream)) = timeout(FIRST_BYTE_TIMEOUT, Box::pin(tls.accept(stream))).await
            else {
                return;
            };
            match stream.get_ref().1.alpn_protocol() {
                Some(b"h2") => Box::pin(serve_http2(stream, router, &draining)).await,
                _ => Box::pin(serve_http1(stream, router, &draining)).await,
            }
        }
        None => {
            let mut first_bytes = [0; 3];
            let peeked = tokio::select! {
                biased;
                peeked = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first_bytes)) => peeked,
                () = async { draining.cancelled().await; tokio::time::sleep(2 * DRAIN_GRACE).await } => return,
            };
            match peeked {
                Ok(Ok(3)) if &first_bytes == b"PRI" => {
                    Box::pin(serve_http2(stream, router, &draining)).await
                }
                Ok(Ok(1..)) => Box::pin(serve_http1(stream, router, &draining)).await,
                _ => {}
            }
        }
    }
}

async fn serve_http1<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    router: Arc<Router>,
    draining: &CancellationToken,
) {
    let mut stream = TrackedIo {
        stream,
        activity: Arc::clone(&router.activity),
    };
    let timeout_kind = {
        let service = service_fn(|request| router.handle(request));
        let mut builder = http1::Builder::new();
        let connection = builder
            .max_header_size(MAX_HEAD_LEN)
            .serve_connection(TokioIo::new(&mut stream), service);
        let drain = async {
            draining.cancelled().await;
            router.activity.is_draining.store(true, Relaxed);
            Box::pin(tokio::time::sleep(DRAIN_GRACE)).await;
        };
        drive(
            pin!(connection),
            http1::Connection::graceful_shutdown,
            router.activity.watch(true),
            drain,
        )
        .await
    };
    let response = matches!(timeout_kind, Some(TimeoutKind::StalledHead)).then_some(STALLED);
    let linger = if draining.is_cancelled() {
        SHORT_LINGER
    } else {
        LINGER
    };
    let _ = timeout(linger, close(stream, response)).await;
}

pub async fn reject(stream: TcpStream) {
    let _ = timeout(SHORT_LINGER, close(stream, Some(FULL))).await;
}

/// Closing with bytes unread would reset the connection, and the client could lose an early response such as a 413.
async fn close(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    response: Option<CannedResponse>,
) -> std::io::Result<u64> {
    if let Some((status, body)) = response {
        let headers = "connection: close\r\ncontent-type: application/json\r\ncontent-length";
        let len = body.len();
        let id = RequestId::random();
        let text =
            format!("HTTP/1.1 {status}\r\n{REQUEST_ID}: {id}\r\n{headers}: {len}\r\n\r\n{body}");
        stream.write_all(text.as_bytes()).await?;
    }
    let _ = stream.shutdown().await;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}

async fn serve_http2<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    stream: S,
    router: Arc<Router>,
    draining: &CancellationToken,
) {
    let shared = Arc::clone(&router);
    let service = service_fn(move |request: http::Request<_>| {
        let router = Arc::clone(&shared);
        let is_head = request.method() == http::Method::HEAD;
        async move {
            router.handle(request).await.map(|response| {
                if is_head {
                    crate::http::without_body(response)
                } else {
                    response
                }
            })
        }
    });
    let stream = TokioIo::new(TrackedIo {
        stream,
        activity: Arc::clone(&router.activity),
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let connection = builder
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_LEN as u32)
        .serve_connection(stream, service);
    // A graceful shutdown waits for the client to acknowledge a ping, which a sleeping phone never does.
    let watchdog = async {
        let timeout_kind = draining
            .run_until_cancelled(router.activity.watch(false))
            .await;
        match timeout_kind {
            Some(timeout_kind) => timeout_kind,
            None => router.activity.watch_drain(&router.worker.stats).await,
        }
    };
    drive(
        pin!(connection),
        http2::Connection::graceful_shutdown,
        watchdog,
        draining.cancelled(),
    )
    .await;
}

/// Runs a connection until it ends, or until the watchdog times it out. A drain lets its requests finish.
async fn drive<C: Future>(
    mut connection: Pin<&mut C>,
    shut_down: fn(Pin<&mut C>),
    watchdog: impl Future<Output = TimeoutKind>,
    drain: impl Future<Output = ()>,
) -> Option<TimeoutKind> {
    let mut watchdog = pin!(watchdog);
    let mut drain = pin!(drain);
    let mut is_shutting_down = false;
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let flag = Arc::new(FlagWaker {
        is_woken: true.into(),
        task,
    });
    let waker = Waker::from(Arc::clone(&flag));
    poll_fn(|context| {
        // The connection goes first, so that a request which has already arrived gets its response.
        if connection.as_mut().poll(context).is_ready() {
            return Poll::Ready(None);
        }
        if !flag.is_woken.load(Acquire) {
            return Poll::Pending;
        }
        flag.is_woken.swap(false, Acquire);
        let slow_context = &mut Context::from_waker(&waker);
        if !is_shutting_down && drain.as_mut().poll(slow_context).is_ready() {
            is_shutting_down = true;
            shut_down(connection.as_mut());
            context.waker().wake_by_ref();
        }
        watchdog.as_mut().poll(slow_context).map(Some)
    })
    .await
}

/// Wakes a connection's task for the drain or the watchdog, so that a request polls neither, and takes none of their locks.
struct FlagWaker {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Release);
        self.task.wake_by_ref();
    }
}
