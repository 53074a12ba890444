//! A connection to an upstream in HTTP/1.1. The call that uses it drives it: there is no task, and no channel to one.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::stream::{BoxStream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::{Origin, UpstreamError};
use crate::http::h1_codec::{self, Framing};
use crate::openapi::UpstreamRequest;

const BUFFER_LEN: usize = 8 << 10;
/// The most memory that is reserved on the strength of a `Content-Length`, before the bytes arrive.
pub const MAX_READ_AHEAD: usize = 2 << 20;

/// How long before the end of its announced idle time a connection is retired, so that no request races with the close.
const IDLE_MARGIN: Duration = Duration::from_secs(1);

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

pub struct Http1Connection {
    pub origin: Origin,
    stream: Box<dyn Stream>,
    unsent_head: BytesMut,
    unsent_body: Bytes,
    /// What follows `unsent_body`.
    unsent_stream: Option<BoxStream<'static, io::Result<Bytes>>>,
    send_state: SendState,
    unread: BytesMut,
    /// How much buffer space to reserve for the next read. It grows while reads fill the buffer.
    read_size: usize,
    pub framing: Framing,
    is_persistent: bool,
    /// For an upstream that has announced how long it keeps idle connections.
    retires_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum SendState {
    Done,
    InProgress,
    Failed,
}

fn broken(cause: impl ToString) -> UpstreamError {
    UpstreamError::Broken(cause.to_string())
}

impl Http1Connection {
    pub fn new(origin: Origin, stream: Box<dyn Stream>) -> Box<Self> {
        Box::new(Self {
            origin,
            stream,
            unsent_head: BytesMut::new(),
            unsent_body: Bytes::new(),
            unsent_stream: None,
            send_state: SendState::Done,
            unread: BytesMut::new(),
            read_size: BUFFER_LEN,
            framing: Framing::Length(0),
            is_persistent: true,
            retires_at: None,
        })
    }

    pub async fn send(
        &mut self,
        mut request: UpstreamRequest,
    ) -> Result<http::Response<()>, UpstreamError> {
        let request_line = (&request.method, &*request.target, self.origin.authority());
        h1_codec::write_head(
            &mut self.unsent_head,
            request_line,
            &request.headers,
            request.body_len(),
        )
        .map_err(|reason| UpstreamError::NotSent(reason.into()))?;
        match &request.stream {
            Some(stream) => self.unsent_stream = Some((stream.open)()),
            None => self.unsent_body = request.body,
        }
        self.send_state = SendState::InProgress;

        let mut interim_count = 0;
        let head = loop {
            let len = poll_fn(|context| self.poll_read(context)).await?;
            if len == 0 {
                return Err(broken("it closed before the answer"));
            }
            // The request's header map is passed along so that the response can reuse its allocation.
            let parsed = h1_codec::read_head(
                &mut self.unread,
                &request.method,
                &mut request.headers,
                &mut interim_count,
            );
            if let Some(head) = parsed.map_err(broken)? {
                break head;
            }
        };
        self.framing = head.framing;
        self.is_persistent = head.is_persistent;
        self.retires_at = head
            .idle_timeout
            .map(|timeout| Instant::now() + timeout - IDLE_MARGIN.min(timeout / 2));
        let mut response = http::Response::new(());
        *response.status_mut() = head.status;
        *response.headers_mut() = head.headers;
        Ok(response)
    }

    /// The next chunk of the body, or `None` at its end. With `whole`, a body of known length comes as one chunk, which
    /// saves the caller from joining chunks.
    pub fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        whole: bool,
    ) -> Poll<Result<Option<Bytes>, UpstreamError>> {
        loop {
            match self.framing {
                Framing::Length(len) if whole && len > self.unread.len() as u64 => {
                    let missing = len - self.unread.len() as u64;
                    self.unread
                        .reserve(missing.min(MAX_READ_AHEAD as u64) as usize);
                    // The space is reserved already, so `poll_read` must not grow the buffer.
                    self.read_size = 1;
                }
                _ => {
                    let chunk = self.framing.next(&mut self.unread).map_err(broken)?;
                    if chunk.is_some() || self.framing.is_over() {
                        return Poll::Ready(Ok(chunk));
                    }
                }
            }
            let len = ready!(self.poll_read(context))?;
            if len == 0 {
                return Poll::Ready(match self.framing {
                    Framing::UntilClose => Ok(None),
                    _ => Err(broken("it closed during the answer")),
                });
            }
        }
    }

    /// Reads more of the response, and keeps sending the request meanwhile, because an upstream may respond before it
    /// has read the whole request. The upstream may then stop reading, so a failed write is not reported: the read shows
    /// what happened.
    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Result<usize, UpstreamError>> {
        while self.send_state == SendState::InProgress {
            match (self.poll_send(context), &mut self.unsent_stream) {
                (Poll::Pending, _) => break,
                (Poll::Ready(Err(_)), _) => self.send_state = SendState::Failed,
                (Poll::Ready(Ok(())), None) => self.send_state = SendState::Done,
                (Poll::Ready(Ok(())), Some(stream)) => match stream.poll_next_unpin(context) {
                    Poll::Pending => break,
                    Poll::Ready(Some(chunk)) => self.unsent_body = chunk.map_err(broken)?,
                    Poll::Ready(None) => self.unsent_stream = None,
                },
            }
        }
        if self.unread.capacity() - self.unread.len() < self.read_size.div_ceil(2) {
            self.unread.reserve(self.read_size);
        }
        let stream = Pin::new(&mut self.stream);
        let len = ready!(poll_read_buf(stream, context, &mut self.unread)).map_err(broken)?;
        if self.unread.len() == self.unread.capacity() {
            self.read_size = (self.read_size * 4).min(32 * BUFFER_LEN);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let head = &mut self.unsent_head;
        let body = &mut self.unsent_body;
        // The kernel takes one buffer faster than two.
        if head.len() + body.len() <= BUFFER_LEN {
            head.extend_from_slice(body);
            *body = Bytes::new();
        }
        while head.has_remaining() || body.has_remaining() {
            let stream = Pin::new(&mut self.stream);
            let written = if body.is_empty() {
                let written = ready!(stream.poll_write(context, head))?;
                head.advance(written);
                written
            } else {
                let mut head_and_body = (&mut *head).chain(&mut *body);
                ready!(poll_write_buf(stream, context, &mut head_and_body))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        *body = Bytes::new();
        Pin::new(&mut self.stream).poll_flush(context)
    }

    /// Frees any large buffer. Returns whether the exchange ended cleanly: the connection is persistent, the request is
    /// fully sent, the response is fully read, and no extra bytes followed it.
    pub fn reset_for_reuse(&mut self) -> bool {
        let is_clean = self.is_persistent
            && self.framing.is_over()
            && self.send_state == SendState::Done
            && self.unread.is_empty();
        if self.read_size != BUFFER_LEN {
            self.read_size = BUFFER_LEN;
            self.unread = BytesMut::new();
        }
        is_clean
    }

    /// Whether the upstream has neither closed the connection nor sent anything since its last response. The check
    /// relies on the runtime's readiness state, so an idle connection costs no system call.
    pub fn is_reusable(&mut self) -> bool {
        if self
            .retires_at
            .is_some_and(|retires_at| Instant::now() >= retires_at)
        {
            return false;
        }
        let mut byte = [0];
        let read =
            tokio::task::unconstrained(tokio::io::AsyncReadExt::read(&mut self.stream, &mut byte));
        std::pin::pin!(read)
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    }
}
