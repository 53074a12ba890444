//! A request body that is too large to hold.

use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::stream::BoxStream;

#[derive(Clone)]
pub struct BodyStream {
    pub len: usize,
    /// Starts it from its first byte, once for each time that the request is sent.
    pub open: Arc<dyn Fn() -> BoxStream<'static, io::Result<Bytes>> + Send + Sync>,
}

impl fmt::Debug for BodyStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a stream of {} bytes", self.len)
    }
}
