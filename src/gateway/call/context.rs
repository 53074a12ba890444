//! What a call is given, and the ways in which it can end without an output.

use std::sync::Arc;

use opentelemetry::Context;

use crate::gateway::WorkerContext;
use crate::gateway::detach::CallState;
use crate::gateway::principal::AuthError;
use crate::gateway::request::ClientRequest;
use crate::http::BufferPermit;
use crate::mcp::Failure;
use crate::tool::{Agent, Peer};
use crate::usage::NotRecorded;

#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub worker: &'a Arc<WorkerContext>,
    pub request: &'a Arc<ClientRequest>,
    pub state: &'a CallState,
    /// The conversation's id as the client gave it, unchecked.
    pub session: &'a [u8],
    /// Otherwise it comes from inside toolgate, and is never kept for a repeat.
    pub is_from_client: bool,
    /// As the client gave it, unchecked.
    pub idempotency_key: Option<&'a [u8]>,
    /// How many calls this one is inside of.
    pub depth: u8,
    /// Counts the result, from its first byte on.
    pub buffer_permit: &'a BufferPermit,
    /// The client, if it can be sent anything before the response.
    pub peer: Option<&'a Arc<Peer>>,
    /// The span that the call is part of, if traces are on.
    pub trace: Option<&'a Context>,
}

impl CallContext<'_> {
    /// The caller's agent, as it is served now.
    pub fn authenticate(&self) -> Result<Arc<Agent>, AuthError> {
        self.request
            .principal
            .authenticate(&self.worker.snapshots.load())
    }
}

pub enum CallError {
    Unauthenticated(AuthError),
    /// The gateway has no room for the call or for its row. Nothing was run.
    Rejected(&'static str),
    /// The only one that has a usage row, and that the model can act on.
    Failed(Failure),
    /// The call ran, and its output is withheld.
    NotRecorded(NotRecorded),
}

impl From<AuthError> for CallError {
    fn from(error: AuthError) -> Self {
        Self::Unauthenticated(error)
    }
}

impl From<Failure> for CallError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
