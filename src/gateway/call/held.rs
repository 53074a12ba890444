//! What is stored of a call that waits for approval, and of one that has ended.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::client_call::ClientCall;
use crate::http::{RequestId, offload};
use crate::mcp::{Capabilities, Failure, Output, RpcError, Suspension};
use crate::stored_calls::{Hold, StoredResult};

/// All that any replica needs to run the call as its caller.
#[derive(Serialize, Deserialize)]
pub struct HeldCall {
    /// The digest of its key.
    pub key: Option<[u8; 32]>,
    pub grant: Option<Uuid>,
    /// Of the request that made the call, so that the id which its client saw leads to the row of its run.
    pub request_id: RequestId,
    pub session: String,
    pub tool: String,
    /// JSON.
    pub arguments: String,
    pub takes_links: bool,
    /// What its client can be asked, if it is a task.
    pub capabilities: Capabilities,
    pub suspension: Suspension,
    /// Those that a skill has made so far, as its failures name them.
    pub writes: Option<Value>,
    /// How often it could not be run for a transient reason.
    pub retries: u32,
}

impl HeldCall {
    pub fn new(client_call: &ClientCall<'_>, suspension: Suspension, failure: &Failure) -> Self {
        let ClientCall { context, call, .. } = client_call;
        let principal = &context.request.principal;
        Self {
            key: principal.key.map(|key| key.0),
            grant: principal.access.as_ref().map(|access| access.grant),
            request_id: context.request.request_id,
            session: String::from_utf8_lossy(context.session).into(),
            tool: call.name.into(),
            arguments: call.arguments.to_json(),
            takes_links: call.takes_links,
            capabilities: context
                .peer
                .map(|peer| peer.capabilities)
                .unwrap_or_default(),
            suspension,
            writes: failure.detail("writes").cloned(),
            retries: 0,
        }
    }

    pub fn to_hold(&self) -> Hold {
        Hold {
            approval: self.suspension.approval,
            grant: self.grant,
            request: serde_json::to_string(self).unwrap_or_default(),
            pause: Duration::ZERO,
            is_resumed: false,
            has_begun: !self.suspension.frames.is_empty(),
        }
    }
}

pub async fn stored_result(outcome: Result<&Output, &Failure>) -> StoredResult {
    let json = match outcome {
        Err(failure) => failure.to_result(),
        Ok(output) => {
            offload::before_copying(output.size()).await;
            let mut json = Vec::new();
            output.write(&mut json);
            json
        }
    };
    StoredResult {
        json: String::from_utf8_lossy(&json).into(),
        is_error: outcome.is_err(),
        rpc_error: outcome
            .err()
            .and_then(Failure::relayed_error)
            .map(RpcError::to_json),
    }
}
