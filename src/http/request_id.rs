//! The id that ties a response to its usage rows, its span and its log lines.

use std::fmt;

use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use tracing::{Instrument, Span};

use super::etag::hex_digits;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

tokio::task_local! {
    static CURRENT: RequestId;
}

/// Sixteen hex digits. It is always toolgate's own, because a caller's could be anything, or another's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RequestId([u8; 16]);

impl RequestId {
    pub fn random() -> Self {
        let random: u64 = rand::random();
        let mut id = [0; 16];
        id[..8].copy_from_slice(&hex_digits(random as u32));
        id[8..].copy_from_slice(&hex_digits((random >> 32) as u32));
        Self(id)
    }

    /// The id of the request that this task is working on, if that has been set.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|id| *id).ok()
    }

    /// Makes this the current id while `work` runs. That is cheap enough for every call.
    pub fn set_current<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// Also puts the id in every line that `work` logs. That takes a span, so polls, lists and proxied calls do without.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        self.set_current(work).instrument(self.span())
    }

    /// Puts the current id, if there is one, in the log lines of `work`, which will run as a task of its own.
    pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
        work.instrument(Self::current().map_or_else(Span::none, Self::span))
    }

    fn span(self) -> Span {
        tracing::error_span!("request", request_id = %self)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    pub fn to_header(self) -> HeaderValue {
        HeaderValue::from_bytes(&self.0).unwrap_or(HeaderValue::from_static(""))
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
