//! An upstream response's body, which returns its connection to the pool when it ends.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::Pool;
use crate::http::h1_codec::Framing;
use crate::upstream::UpstreamError;
use crate::upstream::http1::Http1Connection;
use crate::upstream::http2::Http2Body;

/// Dropping it before its end closes its connection, or in HTTP/2 its stream.
pub struct ResponseBody(Inner);

enum Inner {
    Http1(Http1Body),
    Http2(Http2Body),
}

struct Http1Body {
    /// `None` once the body has ended or failed.
    connection: Option<Box<Http1Connection>>,
    pool: Arc<Pool>,
    wants_single_frame: bool,
}

impl ResponseBody {
    pub(super) fn http1(connection: Box<Http1Connection>, pool: Arc<Pool>) -> Self {
        Self(Inner::Http1(Http1Body {
            connection: Some(connection),
            pool,
            wants_single_frame: false,
        }))
    }

    pub(super) fn http2(body: Http2Body) -> Self {
        Self(Inner::Http2(body))
    }

    /// Asks for a body of known length in a single frame. That buffers it all, so the reader must check the announced
    /// size first.
    pub fn whole(mut self) -> Self {
        if let Inner::Http1(body) = &mut self.0 {
            body.wants_single_frame = true;
        }
        self
    }
}

impl Http1Body {
    fn poll_body(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, UpstreamError>> {
        let Some(connection) = &mut self.connection else {
            return Poll::Ready(Ok(None));
        };
        let result = ready!(connection.poll_body(context, self.wants_single_frame));
        if !matches!(result, Ok(Some(_))) {
            self.release();
        }
        Poll::Ready(result)
    }

    /// Returns the connection to the pool if it can be reused, and otherwise closes it.
    fn release(&mut self) {
        if let Some(mut connection) = self.connection.take()
            && connection.reset_for_reuse()
        {
            self.pool.put_idle(connection);
        }
    }

    fn remaining(&self) -> Option<u64> {
        match self.connection.as_ref()?.framing {
            Framing::Length(remaining) => Some(remaining),
            _ => None,
        }
    }
}

impl Drop for Http1Body {
    fn drop(&mut self) {
        self.release();
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        let chunk = match &mut self.get_mut().0 {
            Inner::Http1(body) => ready!(body.poll_body(context))?,
            Inner::Http2(body) => ready!(body.poll_body(context))?,
        };
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn size_hint(&self) -> SizeHint {
        let remaining = match &self.0 {
            Inner::Http1(body) => body.remaining(),
            Inner::Http2(body) => body.remaining,
        };
        remaining.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
