//! A session with a server: its protocol version, what the server offers, and what carries its messages.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use tokio_util::sync::DropGuard;

use super::in_flight::InFlight;
use super::stdin::Stdin;
use crate::mcp::{Offers, ProtocolGeneration, SESSION_HEADER, VERSION_HEADER};

#[derive(Clone)]
pub(super) struct Session {
    pub generation: ProtocolGeneration,
    /// `None` only for `initialize` itself.
    pub version: Option<HeaderValue>,
    /// The session id, if the server assigned one.
    pub id: Option<HeaderValue>,
    /// What was set with that id. A load balancer finds the session's server by it.
    pub cookies: String,
    pub offers: Offers,
    pub channel: Channel,
    pub in_flight: Arc<InFlight>,
    /// Stops its process, or closes its stream, after the last request that uses it.
    _closer: Option<Arc<DropGuard>>,
}

#[derive(Clone)]
pub(super) enum Channel {
    /// Each request gets its own HTTP response.
    StreamableHttp,
    /// HTTP+SSE: messages are posted to this path, and all responses come on one stream.
    Sse(String),
    Stdio(Arc<Stdin>),
}

impl Session {
    /// One in which nothing has been agreed yet.
    pub fn on(channel: Channel) -> Self {
        Self {
            generation: ProtocolGeneration::Legacy,
            version: None,
            id: None,
            cookies: String::new(),
            offers: Offers::default(),
            channel,
            in_flight: InFlight::new(),
            _closer: None,
        }
    }

    /// A copy whose channel is closed when it and its own copies have been dropped.
    pub fn owning_channel(&self) -> Self {
        let closer = self.in_flight.closed.clone().drop_guard();
        Self {
            _closer: Some(Arc::new(closer)),
            ..self.clone()
        }
    }

    pub fn is_legacy(&self) -> bool {
        self.generation == ProtocolGeneration::Legacy
    }

    /// Whether the responses to all requests come on one stream.
    pub fn is_multiplexed(&self) -> bool {
        !matches!(self.channel, Channel::StreamableHttp)
    }

    pub fn is_stateful(&self) -> bool {
        self.id.is_some() || self.is_multiplexed()
    }

    pub fn is_closed(&self) -> bool {
        self.in_flight.closed.is_cancelled()
    }

    pub fn set_headers(&self, headers: &mut HeaderMap) {
        if let Some(version) = &self.version {
            headers.append(VERSION_HEADER, version.clone());
        }
        if let Some(id) = &self.id {
            headers.append(SESSION_HEADER, id.clone());
        }
    }
}
