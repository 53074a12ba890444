//! A client's socket, which makes as few system calls as it can for a connection that carries one request.
//!
//! A request has usually arrived by the time that its connection is accepted, and its response fits the send buffer. So
//! the socket is read and written at once, and is registered with the runtime only when it has to wait. The small
//! writes with which TLS and HTTP/2 begin are gathered into one packet.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use rustix::buffer::spare_capacity;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::watchdog::Activity;

/// Enough for a browser's request, or a ClientHello with a post-quantum key and a ticket.
const FIRST_READ_LEN: usize = 4 << 10;
const MAX_CORKED_LEN: usize = 4 << 10;

/// Polls a connection once, with its socket corked: that keeps small writes back, and does not register to wait for a
/// read. So if the connection is pending, the caller must poll it again, without waiting to be woken.
pub fn poll_corked<F: Future>(
    connection: Pin<&mut F>,
    activity: &Activity,
    context: &mut Context<'_>,
) -> Poll<F::Output> {
    activity.is_corked.store(true, Relaxed);
    let polled = connection.poll(context);
    activity.is_corked.store(false, Relaxed);
    polled
}

pub struct Socket {
    state: State,
    /// What [`Self::read_ahead`] has read, and nobody has taken yet.
    unread: Vec<u8>,
    /// What was written while it was corked. The next read, write or flush that is not corked sends it.
    unsent: Vec<u8>,
    activity: Arc<Activity>,
}

enum State {
    Unregistered(std::net::TcpStream),
    Registered(TcpStream),
    /// Registering failed, which closed the socket.
    Closed,
}

impl Socket {
    /// `stream` must be non-blocking.
    pub fn new(stream: std::net::TcpStream, activity: Arc<Activity>) -> Self {
        Self {
            state: State::Unregistered(stream),
            unread: Vec::with_capacity(FIRST_READ_LEN),
            unsent: Vec::new(),
            activity,
        }
    }

    /// Reads what has arrived so far, without waiting.
    pub fn read_ahead(&mut self) -> io::Result<usize> {
        let room = spare_capacity(&mut self.unread);
        let (len, _) = net::recv(self.state.fd()?, room, RecvFlags::empty())?;
        Ok(len)
    }

    pub async fn wait_and_read_ahead(&mut self) -> io::Result<usize> {
        self.state.registered()?.read_buf(&mut self.unread).await
    }

    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    fn discard_input(&self) {
        if let Ok(socket) = self.state.fd() {
            let _ = net::recv(socket, &mut [0; 256], RecvFlags::empty());
        }
    }

    fn is_corked(&self) -> bool {
        self.activity.is_corked.load(Relaxed)
    }

    /// A read while the socket is not registered yet, or has bytes of its own to hand over or to send.
    fn poll_read_slow(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let len = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..len]);
            self.unread = self.unread[len..].to_vec();
            return Poll::Ready(Ok(()));
        }
        if !self.is_corked() {
            // Reading goes on while that is pending, or a client that is busy sending could block both sides.
            let _ = self.poll_send_unsent(context)?;
        } else if matches!(self.state, State::Unregistered(_)) {
            return Poll::Pending;
        }
        Pin::new(self.state.registered()?).poll_read(context, buffer)
    }

    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let flags = self.send_flags();
        let mut sent = send(self.state.fd()?, slices, flags);
        while would_block(&sent) {
            let stream = &*self.state.registered()?;
            ready!(stream.poll_write_ready(context))?;
            sent = stream.try_io(Interest::WRITABLE, || send(stream.as_fd(), slices, flags));
        }
        Poll::Ready(sent)
    }

    fn poll_send_unsent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            let unsent = std::mem::take(&mut self.unsent);
            let Poll::Ready(len) = self.poll_send(context, &[IoSlice::new(&unsent)])? else {
                self.unsent = unsent;
                return Poll::Pending;
            };
            self.unsent = unsent[len..].to_vec();
        }
        Poll::Ready(Ok(()))
    }

    fn send_flags(&self) -> SendFlags {
        // The last response then leaves in one packet with the FIN.
        #[cfg(target_os = "linux")]
        if self.activity.is_last_response.load(Relaxed) {
            return SendFlags::MORE;
        }
        SendFlags::empty()
    }
}

impl State {
    fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Self::Unregistered(stream) => Ok(stream.as_fd()),
            Self::Registered(stream) => Ok(stream.as_fd()),
            Self::Closed => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn registered(&mut self) -> io::Result<&mut TcpStream> {
        if matches!(self, Self::Unregistered(_))
            && let Self::Unregistered(stream) = std::mem::replace(self, Self::Closed)
        {
            *self = Self::Registered(TcpStream::from_std(stream)?);
        }
        match self {
            Self::Registered(stream) => Ok(stream),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

fn send(socket: BorrowedFd<'_>, slices: &[IoSlice<'_>], flags: SendFlags) -> io::Result<usize> {
    let sent = match slices {
        // The kernel takes one buffer by a shorter path, and a 304 is one.
        [only] => net::send(socket, only, flags),
        _ => net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags),
    };
    Ok(sent?)
}

fn would_block<T>(result: &io::Result<T>) -> bool {
    result
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let has_nothing_kept = self.unread.is_empty() && self.unsent.is_empty();
        match &mut self.state {
            State::Registered(stream) if has_nothing_kept => {
                Pin::new(stream).poll_read(context, buffer)
            }
            _ => self.poll_read_slow(context, buffer),
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_corked() {
            let len: usize = slices.iter().map(|slice| slice.len()).sum();
            if self.unsent.len() + len <= MAX_CORKED_LEN {
                self.unsent.reserve(len);
                for slice in slices {
                    self.unsent.extend_from_slice(slice);
                }
                return Poll::Ready(Ok(len));
            }
        }
        ready!(self.poll_send_unsent(context))?;
        self.poll_send(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent.is_empty() || self.is_corked() {
            return Poll::Ready(Ok(()));
        }
        self.poll_send_unsent(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_unsent(context))?;
        // After the last response, the socket is closed at once.
        if !self.activity.is_last_response.load(Relaxed) {
            net::shutdown(self.state.fd()?, Shutdown::Write)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    /// A connection that fails while it is corked may have written why, as in a TLS alert.
    fn drop(&mut self) {
        if !self.unsent.is_empty()
            && let Ok(socket) = self.state.fd()
        {
            let _ = net::send(socket, &self.unsent, SendFlags::empty());
        }
        // Closing with a stray line break unread would reset the connection, and discard the response that is waiting.
        if self.activity.is_last_response.load(Relaxed) {
            self.discard_input();
        }
    }
}
