//! What a call is given, and the ways in which it can end without an output.

use std::sync::Arc;

use opentelemetry::Context;
use uuid::Uuid;

use crate::gateway::WorkerContext;
use crate::gateway::detach::CallState;
use crate::gateway::principal::AuthError;
use crate::gateway::request::ClientRequest;
use crate::http::BufferPermit;
use crate::mcp::{Delivery, Failure, FailureCode, Suspension};
use crate::stored_calls::large_results::ResultOwner;
use crate::tool::{Agent, Destination, Peer};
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
    /// Whether the call may wait for a person. Otherwise it is held at once.
    pub may_wait: bool,
    /// If the call was held, and is now taken up again.
    pub resumption: Option<&'a Resumption>,
    /// How many calls this one is inside of.
    pub depth: u8,
    /// Counts the result, from its first byte on.
    pub buffer_permit: &'a BufferPermit,
    /// The client, if it can be sent anything before the response.
    pub peer: Option<&'a Arc<Peer>>,
    /// The file in which the tool that makes this call saves its result.
    pub destination: Option<&'a Destination>,
    /// The span that the call is part of, if traces are on.
    pub trace: Option<&'a Context>,
}

pub struct Resumption {
    pub suspension: Suspension,
    /// The one that it would have sent in its own request.
    pub vendors_key: Option<Uuid>,
}

impl Resumption {
    /// For the call that the outermost suspended tool waits for.
    pub fn of_inner_call(&self) -> Self {
        let Suspension { approval, frames } = &self.suspension;
        let inner_frames = frames.split_last().map(|(_, inner)| inner.to_vec());
        Self {
            suspension: Suspension {
                approval: *approval,
                frames: inner_frames.unwrap_or_default(),
            },
            vendors_key: None,
        }
    }
}

impl CallContext<'_> {
    pub fn result_owner(&self, agent: &Agent) -> ResultOwner {
        ResultOwner {
            workspace: agent.workspace,
            agent: agent.id,
            caller: self.request.principal.caller_in(self.session),
        }
    }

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

/// For a call that has no client to give an HTTP status to.
impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Failed(failure) => failure,
            CallError::Unauthenticated(error) => error.into(),
            CallError::Rejected(reason) => Self::new(FailureCode::Unavailable, reason),
            CallError::NotRecorded(reason) => {
                let mut failure = Self::new(FailureCode::Unavailable, reason.to_string());
                failure.delivery = Delivery::Sent;
                failure
            }
        }
    }
}
