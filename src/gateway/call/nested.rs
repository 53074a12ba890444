//! Calls that come from inside toolgate: from a tool, such as a skill, from an admin who tries one, or from an approval.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use opentelemetry::Context;
use serde_json::Value;

use super::call;
use super::context::{CallContext, CallError, Resumption};
use crate::config::AgentId;
use crate::gateway::WorkerContext;
use crate::gateway::detach::{CallState, Detachable};
use crate::gateway::principal::Principal;
use crate::gateway::request::ClientRequest;
use crate::http::{ApiError, RequestId};
use crate::json::{Tape, truncate};
use crate::mcp::{Call, Delivery, Failure, FailureCode, Output, write_failure};
use crate::tool::{Destination, Peer, ToolInvoker};
use crate::users::Access;

/// It owns all that it needs, because a priced call that has been sent outlives whoever made it.
pub(super) struct OwnedCall {
    pub worker: Arc<WorkerContext>,
    pub request: Arc<ClientRequest>,
    pub session: Vec<u8>,
    pub depth: u8,
    pub trace: Option<Context>,
    pub name: String,
    pub arguments: Value,
    pub takes_links: bool,
    pub may_wait: bool,
    pub resumption: Option<Resumption>,
    pub peer: Option<Arc<Peer>>,
    pub destination: Option<Arc<Destination>>,
}

impl OwnedCall {
    pub fn new(
        worker: &Arc<WorkerContext>,
        request: Arc<ClientRequest>,
        name: String,
        arguments: Value,
    ) -> Self {
        Self {
            worker: Arc::clone(worker),
            request,
            session: Vec::new(),
            depth: 0,
            trace: None,
            name,
            arguments,
            takes_links: true,
            may_wait: true,
            resumption: None,
            peer: None,
            destination: None,
        }
    }

    pub async fn run(self) -> Result<Output, CallError> {
        let state = Arc::new(CallState::default());
        let workspace = self
            .request
            .principal
            .authenticate(&self.worker.snapshots.load())?
            .workspace;
        let scheduling = self.worker.scheduling(workspace, Some(Arc::clone(&state)));
        let work = async move {
            let context = CallContext {
                worker: &self.worker,
                request: &self.request,
                state: &state,
                session: &self.session,
                is_from_client: false,
                idempotency_key: None,
                may_wait: self.may_wait,
                resumption: self.resumption.as_ref(),
                depth: self.depth,
                buffer_permit: &self.worker.buffer_permit(workspace),
                peer: self.peer.as_ref(),
                destination: self.destination.as_deref(),
                trace: self.trace.as_ref(),
            };
            let arguments = Tape::from_value(&self.arguments);
            let mut request = Call::nested(&self.name, arguments.root());
            request.takes_links = self.takes_links;
            call(context, request).await
        };
        Detachable::new(Box::pin(work), scheduling).await
    }
}

/// For a call that the tool of `outer` makes.
pub async fn call_nested(
    outer: CallContext<'_>,
    name: String,
    arguments: Value,
    resumption: Option<Resumption>,
    destination: Option<Arc<Destination>>,
) -> Result<Output, Failure> {
    let shown_name = truncate(&name, 128).into_owned();
    let resumed = resumption
        .as_ref()
        .map(|resumption| resumption.suspension.clone());
    let nested = OwnedCall {
        session: outer.session.to_vec(),
        depth: outer.depth + 1,
        trace: outer.trace.cloned(),
        may_wait: outer.may_wait,
        resumption,
        destination,
        ..OwnedCall::new(outer.worker, Arc::clone(outer.request), name, arguments)
    };
    let outcome = nested.run().await.map_err(|error| match error {
        // As it is, it would say that the outer tool is unknown.
        CallError::Failed(failure) if failure.code == FailureCode::UnknownTool => Failure::not_found(format!(
            "this needs the tool `{shown_name}`, which you do not have; agnt_request_config_change can ask for it"
        )),
        CallError::Failed(mut failure) => {
            // It must not restart the outer call, which has already done things.
            failure.is_stale = false;
            failure
        }
        error => error.into(),
    });
    outcome.map_err(|mut failure| {
        // An approved call that cannot be sent now stays suspended, and is tried again.
        if failure.code.is_transient() && failure.delivery == Delivery::NotSent {
            failure.suspension = resumed.map(Box::new);
        }
        failure
    })
}

impl ToolInvoker for Arc<WorkerContext> {
    fn run(
        &self,
        agent: AgentId,
        access: Option<Arc<Access>>,
        name: String,
        arguments: Value,
    ) -> BoxFuture<'_, Result<Vec<u8>, ApiError>> {
        let request_id = RequestId::current().unwrap_or_else(RequestId::random);
        let principal = Principal {
            agent,
            key: None,
            access,
            visitor: None,
        };
        let request = ClientRequest::new(principal, request_id, None);
        let trial = OwnedCall::new(self, request, name, arguments);
        Box::pin(async move {
            let mut result = Vec::new();
            match trial.run().await {
                Ok(output) => output.write(&mut result),
                Err(CallError::Failed(failure)) => write_failure(&mut result, failure)
                    .map_err(|_| ApiError::unavailable("the server refused the call"))?,
                Err(CallError::Unauthenticated(error)) => return Err(error.into()),
                Err(CallError::Rejected(reason)) => return Err(ApiError::unavailable(reason)),
                Err(CallError::NotRecorded(reason)) => {
                    return Err(ApiError::unavailable(reason.to_string()));
                }
            }
            Ok(result)
        })
    }
}
