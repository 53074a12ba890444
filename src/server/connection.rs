//! One client connection, from its handshake to its close, in HTTP/1.1 or HTTP/2.

use std::future::poll_fn;
use std::io;
use std::net::TcpStream;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::router::Router;
use super::socket::{Socket, poll_corked};
use super::tls::Identity;
use super::watchdog::{Activity, TimeoutKind, TrackedIo};
use crate::http::{FlagWaker, MAX_BUFFER_LEN, REQUEST_ID, RequestId, pin_in_place};

/// For the first byte, or the whole TLS handshake. Browsers open connections ahead of need.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a closing connection goes on reading what its client still sends.
const LINGER: Duration = Duration::from_secs(2);
const SHORT_LINGER: Duration = Duration::from_millis(100);
const MAX_HEAD_LEN: usize = 64 * 1024;
const MAX_STREAMS: u32 = 256;
/// How long a drain leaves an idle connection open for one last request, whose response says that it closes. A proxy that
/// is sending a POST as we close cannot tell whether we ran it, and has to fail it.
pub const DRAIN_GRACE: Duration = Duration::from_millis(250);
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

pub async fn serve(stream: TcpStream, tls: Option<Arc<Identity>>, router: Router) {
    let mut socket = Socket::new(stream, Arc::clone(&router.activity));
    let first_read = match socket.read_ahead() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            pin_in_place(|| wait_for_first_bytes(&mut socket, &router)).await
        }
        result => result,
    };
    let Ok(1..) = first_read else { return };

    // Each protocol's future is boxed, so that a connection pays only for the one that it speaks.
    let Some(tls) = tls else {
        if socket.unread().starts_with(b"PRI") {
            return pin_in_place(|| serve_http2(socket, &router)).await;
        }
        return pin_in_place(|| serve_http1(socket, &router)).await;
    };
    let Ok(stream) = pin_in_place(|| handshake(socket, &tls, &router.activity)).await else {
        return;
    };
    match stream.get_ref().1.alpn_protocol() {
        Some(b"h2") => pin_in_place(|| serve_http2(stream, &router)).await,
        _ => pin_in_place(|| serve_http1(stream, &router)).await,
    }
}

/// The handshake's last write is a ticket, which is kept back to leave with the first response.
async fn handshake(
    socket: Socket,
    tls: &Identity,
    activity: &Activity,
) -> io::Result<TlsStream<Socket>> {
    let mut accept = pin!(tls.accept(socket));
    let corked = poll_fn(
        |context| match poll_corked(accept.as_mut(), activity, context) {
            Poll::Pending => accept.as_mut().poll(context),
            ready => ready,
        },
    );
    timeout(FIRST_BYTE_TIMEOUT, corked).await?
}

async fn poll_once_corked<F: Future>(
    mut connection: Pin<&mut F>,
    activity: &Activity,
) -> Poll<F::Output> {
    poll_fn(|context| Poll::Ready(poll_corked(connection.as_mut(), activity, context))).await
}

async fn wait_for_first_bytes(socket: &mut Socket, router: &Router) -> io::Result<usize> {
    let drained = async {
        router.worker.draining.cancelled().await;
        tokio::time::sleep(2 * DRAIN_GRACE).await;
    };
    tokio::select! {
        biased;
        read = timeout(FIRST_BYTE_TIMEOUT, socket.wait_and_read_ahead()) => read?,
        () = drained => Err(io::ErrorKind::TimedOut.into()),
    }
}

async fn serve_http1<S: AsyncRead + AsyncWrite + Unpin>(stream: S, router: &Router) {
    let Router {
        activity, worker, ..
    } = router;
    let mut stream = TrackedIo::new(stream, activity);
    let timeout_kind = 'served: {
        let service = service_fn(|request| router.handle(request));
        let mut builder = http1::Builder::new();
        builder
            .max_header_size(MAX_HEAD_LEN)
            .max_buf_size(MAX_BUFFER_LEN);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));

        // A connection for one request often ends within its first poll, and then needs no timer and no registration.
        if poll_once_corked(connection.as_mut(), activity)
            .await
            .is_ready()
        {
            break 'served None;
        }

        let drain = async {
            worker.draining.cancelled().await;
            activity.is_draining.store(true, Relaxed);
            Box::pin(tokio::time::sleep(DRAIN_GRACE)).await;
        };
        drive(
            connection,
            http1::Connection::graceful_shutdown,
            activity.watch(true),
            drain,
        )
        .await
    };
    if stream.has_ended || activity.is_last_response.load(Relaxed) {
        return;
    }
    let response = matches!(timeout_kind, Some(TimeoutKind::StalledHead)).then_some(STALLED);
    let linger = if worker.draining.is_cancelled() {
        SHORT_LINGER
    } else {
        LINGER
    };
    let _ = timeout(linger, Box::pin(close(&mut stream, response))).await;
}

pub async fn reject(stream: TcpStream) {
    let socket = Socket::new(stream, Arc::default());
    let _ = timeout(SHORT_LINGER, close(socket, Some(FULL))).await;
}

/// Closing with bytes unread would reset the connection, and the client could lose an early response such as a 413.
async fn close(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    response: Option<CannedResponse>,
) -> io::Result<u64> {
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
    router: &Router,
) {
    let draining = &router.worker.draining;
    let service = service_fn(|request: http::Request<_>| {
        let router = router.clone();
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
    let stream = TokioIo::new(TrackedIo::new(stream, &router.activity));
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let connection = builder
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(MAX_BUFFER_LEN)
        .max_header_list_size(MAX_HEAD_LEN as u32)
        .serve_connection(stream, service);
    let mut connection = pin!(connection);
    // The first poll starts a task for each request that has arrived. The second adds their responses to the settings.
    for _ in 0..2 {
        if poll_once_corked(connection.as_mut(), &router.activity)
            .await
            .is_ready()
        {
            return;
        }
        yield_to_ready_tasks().await;
    }
    // A graceful shutdown waits for the client to acknowledge a ping, which a sleeping phone never does.
    let watchdog = async {
        let timeout_kind = draining
            .run_until_cancelled(router.activity.watch(false))
            .await;
        match timeout_kind {
            Some(timeout_kind) => timeout_kind,
            None => {
                router
                    .activity
                    .watch_drain(&router.worker.context.stats)
                    .await
            }
        }
    };
    drive(
        connection,
        http2::Connection::graceful_shutdown,
        watchdog,
        draining.cancelled(),
    )
    .await;
}

/// Lets the tasks that are ready run first. Unlike tokio's `yield_now`, it does not wait for a poll of the sockets.
async fn yield_to_ready_tasks() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        Poll::Pending
    })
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
    // The drain and the watchdog have a waker of their own, so that a request polls neither, and takes none of their locks.
    let flag = FlagWaker::new(task);
    let waker = Waker::from(Arc::clone(&flag));
    poll_fn(|context| {
        // The connection goes first, so that a request which has already arrived gets its response.
        if connection.as_mut().poll(context).is_ready() {
            return Poll::Ready(None);
        }
        if !flag.take() {
            return Poll::Pending;
        }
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
