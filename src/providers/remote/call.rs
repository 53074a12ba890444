//! Runs one call of a remote tool.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::IgnoredAny;
use serde_json::Value;
use smallvec::SmallVec;

use super::McpClient;
use super::catalog::Plan;
use super::exchange::{RequestError, ServerResponse};
use crate::json::{self, Json, Tape};
use crate::mcp::{
    Call, Failure, FailureCode, Output, ProtocolGeneration, Relayed, ResultKind, RpcRequest,
    write_relayed,
};
use crate::openapi::{ArgumentValidator, refuse_other_spellings};
use crate::tool::{Handler, Invocation};
use crate::upstream::UpstreamError;

pub struct RemoteTool {
    pub server: Arc<McpClient>,
    pub plan: Plan,
    pub argument_validator: ArgumentValidator,
    pub timeout: Duration,
}

impl Handler for RemoteTool {
    fn argument_validator(&self) -> &ArgumentValidator {
        &self.argument_validator
    }

    fn operation_name(&self) -> String {
        format!("tools/call {}", self.plan.name)
    }

    /// A fixed argument's own name is overwritten. Some servers would take another spelling of it in its place.
    fn check_request(&self, arguments: Json<'_>) -> Result<(), Failure> {
        for (fixed, _) in &self.plan.fixed {
            refuse_other_spellings(arguments.members().map(|(key, _)| key), fixed)
                .map_err(Failure::invalid_arguments)?;
        }
        Ok(())
    }

    fn run<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, Result<Output, Failure>> {
        Box::pin(async move {
            tokio::time::timeout(self.timeout, self.call(&invocation))
                .await
                .unwrap_or_else(|_| {
                    self.server.mark_suspect(invocation.client);
                    Err(UpstreamError::timeout(self.timeout, invocation.sent).into())
                })
        })
    }
}

impl RemoteTool {
    async fn call(&self, invocation: &Invocation<'_>) -> Result<Output, Failure> {
        let (call, plan) = (invocation.call, &self.plan);
        self.check_request(call.arguments)?;
        let _slot = self.server.account.admit().await?;
        let mapped = plan.map(call.arguments);
        let mapped = mapped.as_ref().map(Tape::from_value);
        let arguments = mapped.as_ref().map_or(call.arguments, Tape::root);

        let mut params = Vec::with_capacity(512);
        params.extend_from_slice(br#""name":"#);
        json::write_string(&mut params, &plan.name);
        params.extend_from_slice(br#","arguments":"#);
        arguments.write(&mut params);
        params.push(b',');
        let mirrored = plan
            .header_params
            .iter()
            .filter_map(|mirror| mirror.header(arguments));
        let mirrored: SmallVec<[_; 2]> = [plan.name_header.clone()]
            .into_iter()
            .chain(mirrored)
            .collect();
        let ask = RpcRequest {
            method: "tools/call",
            params: &params,
            mirrored: &mirrored,
            call: Some(call),
            meter: Some(invocation.meter),
            wants_progress: invocation.events.is_some() && call.progress_token().is_some(),
        };

        let response = self
            .server
            .request(invocation.client, &ask, Some(invocation), |answer| {
                relay(&answer, call.generation)
            })
            .await;
        let (ending, result) = response.map_err(|error| failure_for(call, error))?;
        let (code, message) = match ending {
            ResultKind::Success => return Ok(Output::Relayed(result)),
            ResultKind::Error => (
                FailureCode::UpstreamError,
                "the server says that the tool failed",
            ),
            ResultKind::InputRequired => (FailureCode::InputRequired, "the server asks for input"),
        };
        Err(Failure::new(code, message)
            .loggable()
            .answered_by(Relayed::Result(result)))
    }
}

impl Plan {
    /// `None` when the server takes the arguments as they are.
    fn map(&self, arguments: Json<'_>) -> Option<Value> {
        if self.renamed.is_empty() && self.fixed.is_empty() {
            return None;
        }
        let own = |key: &str| {
            self.renamed
                .iter()
                .find(|(listed, _)| listed == key)
                .map_or(key, |(_, own)| own)
                .to_owned()
        };
        let given = arguments
            .members()
            .map(|(key, value)| (own(key), value.to_value()));
        Some(given.chain(self.fixed.iter().cloned()).collect())
    }
}

/// The result as a caller of `era` can take it, with our credential masked.
fn relay(
    answer: &ServerResponse<'_>,
    generation: ProtocolGeneration,
) -> Result<(ResultKind, Vec<u8>), String> {
    let mut result = Vec::new();
    let ending = write_relayed(&mut result, &answer.result, generation)?;
    if let Cow::Owned(masked) = answer.credentials.redact(&result) {
        serde_json::from_slice::<IgnoredAny>(&masked)
            .map_err(|_| "it holds our credential outside any string")?;
        result = masked;
    }
    Ok((ending, result))
}

/// An error about the caller's own capabilities or input goes back as one, for its client to handle.
fn failure_for(call: Call<'_>, error: RequestError) -> Failure {
    let relayed = match &error {
        RequestError::Refused(refusal) if call.generation == ProtocolGeneration::Modern => {
            let is_callers = |code| code == -32021 || call.continuation().next().is_some();
            let error = refusal
                .error
                .clone()
                .filter(|error| error.has_id && is_callers(error.code));
            error.map(|error| Relayed::Error(error.relayed(refusal.status)))
        }
        _ => None,
    };
    relayed.into_iter().fold(error.into(), Failure::answered_by)
}
