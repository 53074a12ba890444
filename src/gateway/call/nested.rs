//! Calls that come from inside toolgate: from a tool, such as a skill, or from an admin who tries one.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use opentelemetry::Context;
use serde_json::Value;

use super::call;
use super::context::{CallContext, CallError};
use crate::config::AgentId;
use crate::gateway::WorkerContext;
use crate::gateway::detach::{CallState, Detachable};
use crate::gateway::principal::Principal;
use crate::gateway::request::ClientRequest;
use crate::http::{ApiError, RequestId};
use crate::json::{Tape, truncate};
use crate::mcp::{Call, Failure, FailureCode, Output, write_failure};
use crate::tool::ToolInvoker;
use crate::users::Access;

/// It owns all that it needs, because a priced call that has been sent outlives whoever made it.
struct OwnedCall {
    worker: Arc<WorkerContext>,
    request: Arc<ClientRequest>,
    session: Vec<u8>,
    depth: u8,
    trace: Option<Context>,
    name: String,
    arguments: Value,
}

impl OwnedCall {
    async fn run(self) -> Result<Output, CallError> {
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
                depth: self.depth,
                buffer_permit: &self.worker.buffer_permit(workspace),
                peer: None,
                trace: self.trace.as_ref(),
            };
            let arguments = Tape::from_value(&self.arguments);
            call(context, Call::nested(&self.name, arguments.root())).await
        };
        Detachable::new(work, scheduling).await
    }
}

/// For a call that the tool of `outer` makes.
pub async fn call_nested(
    outer: CallContext<'_>,
    name: String,
    arguments: Value,
) -> Result<Output, Failure> {
    let shown_name = truncate(&name, 128).into_owned();
    let nested = OwnedCall {
        worker: Arc::clone(outer.worker),
        request: Arc::clone(outer.request),
        session: outer.session.to_vec(),
        depth: outer.depth + 1,
        trace: outer.trace.cloned(),
        name,
        arguments,
    };
    nested.run().await.map_err(|error| match error {
        // As it is, it would say that the outer tool is unknown.
        CallError::Failed(failure) if failure.code == FailureCode::UnknownTool => Failure::not_found(format!(
            "this needs the tool `{shown_name}`, which you do not have; agnt_request_config_change can ask for it"
        )),
        CallError::Failed(mut failure) => {
            // It must not restart the outer call, which has already done things.
            failure.is_stale = false;
            failure
        }
        CallError::Unauthenticated(error) => error.into(),
        CallError::Rejected(reason) => Failure::new(FailureCode::Unavailable, reason),
        CallError::NotRecorded(reason) => Failure::new(FailureCode::Unavailable, reason.to_string()),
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
        let trial = OwnedCall {
            worker: Arc::clone(self),
            request: ClientRequest::new(
                Principal {
                    agent,
                    key: None,
                    access,
                },
                request_id,
                None,
            ),
            session: Vec::new(),
            depth: 0,
            trace: None,
            name,
            arguments,
        };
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
