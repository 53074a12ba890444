//! A connection to an upstream in HTTP/1.1. The call that uses it drives it: there is no task, and no channel to one.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::{Origin, UpstreamError};
use crate::http::wire::{self, Framing, Head};
use crate::openapi::UpstreamRequest;

const BUFFER_LEN: usize = 8 << 10;
/// The most room that is made for bytes which are only announced.
const MAX_READ_AHEAD: usize = 2 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

pub struct Connection {
    pub origin: Origin,
    stream: Box<dyn Stream>,
    unsent: (BytesMut, Bytes),
    sending: Sending,
    unread: BytesMut,
    /// How much room the next read gets, which grows while reads fill theirs.
    room: usize,
    pub framing: Framing,
    is_persistent: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Sending {
    Done,
    Underway,
    Failed,
}

fn broken(cause: impl ToString) -> UpstreamError {
    UpstreamError::Broken(cause.to_string())
}

impl Connection {
    pub fn new(origin: Origin, stream: Box<dyn Stream>) -> Box<Self> {
        let (unsent, unread, framing) = (<_>::default(), BytesMut::new(), Framing::Length(0));
        Box::new(Self {
            origin,
            stream,
            unsent,
            sending: Sending::Done,
            unread,
            room: BUFFER_LEN,
            framing,
            is_persistent: true,
        })
    }

    pub async fn send(
        &mut self,
        mut request: UpstreamRequest,
    ) -> Result<http::Response<()>, UpstreamError> {
        let line = (&request.method, &*request.target, self.origin.authority());
        wire::write_head(
            &mut self.unsent.0,
            line,
            &request.headers,
            request.body.len(),
        )
        .map_err(|why| UpstreamError::NotSent(why.into()))?;
        (self.unsent.1, self.sending) = (request.body, Sending::Underway);
        let Head {
            status,
            headers,
            framing,
            is_persistent,
        } = loop {
            if poll_fn(|context| self.poll_read(context)).await? == 0 {
                return Err(broken("it closed before the answer"));
            }
            if let Some(head) =
                wire::read_head(&mut self.unread, &request.method, &mut request.headers)
                    .map_err(broken)?
            {
                break head;
            }
        };
        (self.framing, self.is_persistent) = (framing, is_persistent);
        let mut response = http::Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }

    /// The next piece of the body. With `whole`, a body of a known length comes in one, so that none need be joined.
    pub fn poll_body(
        &mut self,
        context: &mut Context<'_>,
        whole: bool,
    ) -> Poll<Result<Option<Bytes>, UpstreamError>> {
        loop {
            match self.framing {
                Framing::Length(len) if whole && len > self.unread.len() as u64 => {
                    self.unread.reserve(
                        (len - self.unread.len() as u64).min(MAX_READ_AHEAD as u64) as usize,
                    );
                    self.room = 1;
                }
                _ => match self.framing.next(&mut self.unread).map_err(broken)? {
                    None if !self.framing.is_over() => {}
                    piece => return Poll::Ready(Ok(piece)),
                },
            }
            if ready!(self.poll_read(context))? == 0 {
                let is_whole = self.framing == Framing::UntilClose;
                return Poll::Ready(if is_whole {
                    Ok(None)
                } else {
                    Err(broken("it closed during the answer"))
                });
            }
        }
    }

    /// Sending goes on meanwhile, because an upstream may answer before it has read the request. It may also stop
    /// reading then, so a write that fails is no error: the read tells what happened.
    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Result<usize, UpstreamError>> {
        if self.sending == Sending::Underway
            && let Poll::Ready(outcome) = self.poll_send(context)
        {
            self.sending = outcome.map_or(Sending::Failed, |()| Sending::Done);
        }
        if self.unread.capacity() - self.unread.len() < self.room.div_ceil(2) {
            self.unread.reserve(self.room);
        }
        let len = ready!(poll_read_buf(
            Pin::new(&mut self.stream),
            context,
            &mut self.unread
        ))
        .map_err(broken)?;
        if self.unread.len() == self.unread.capacity() {
            self.room = (self.room * 4).min(32 * BUFFER_LEN);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (head, body) = &mut self.unsent;
        // The kernel takes one buffer faster than two.
        if head.len() + body.len() <= BUFFER_LEN {
            head.extend_from_slice(&std::mem::take(body));
        }
        while head.has_remaining() || body.has_remaining() {
            let stream = Pin::new(&mut self.stream);
            let written = match body.is_empty() {
                true => {
                    ready!(stream.poll_write(context, head)).inspect(|len| head.advance(*len))?
                }
                false => ready!(poll_write_buf(
                    stream,
                    context,
                    &mut (&mut *head).chain(&mut *body)
                ))?,
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        *body = Bytes::new();
        Pin::new(&mut self.stream).poll_flush(context)
    }

    /// Says whether the exchange is over with not a byte to spare, and lets go of any large buffer.
    pub fn reset_for_reuse(&mut self) -> bool {
        let is_clean = self.is_persistent
            && self.framing.is_over()
            && self.sending == Sending::Done
            && self.unread.is_empty();
        if std::mem::replace(&mut self.room, BUFFER_LEN) != BUFFER_LEN {
            self.unread = BytesMut::new();
        }
        is_clean
    }

    /// Whether the upstream has neither closed nor spoken since its last answer. It asks the runtime, not the kernel.
    pub fn is_reusable(&mut self) -> bool {
        let mut byte = [0];
        let read =
            tokio::task::unconstrained(tokio::io::AsyncReadExt::read(&mut self.stream, &mut byte));
        std::pin::pin!(read)
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    }
}
