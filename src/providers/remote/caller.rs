//! The caller's side of a request to a server: what the server is told of it, what it is asked, and the result that it gets.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::error::RequestError;
use crate::mcp::{Capabilities, Members, ResultKind, RpcRequest};
use crate::providers::upstream_auth::RequestCredentials;
use crate::tool::Invocation;

pub(super) type Outcome = Result<(ResultKind, Vec<u8>), RequestError>;

/// Writes a server's result as the caller gets it.
pub(super) trait ResultWriter:
    Fn(&mut Vec<u8>, &Members<'_>) -> Result<ResultKind, String> + Sync
{
}
impl<F: Fn(&mut Vec<u8>, &Members<'_>) -> Result<ResultKind, String> + Sync> ResultWriter for F {}

pub(super) fn capabilities(invocation: &Invocation<'_>) -> Capabilities {
    invocation
        .peer
        .map(|peer| peer.capabilities)
        .unwrap_or_default()
}

/// Whether the caller has been given a task for its call.
pub(super) fn is_task(invocation: &Invocation<'_>) -> bool {
    invocation
        .peer
        .is_some_and(|peer| peer.task.get().is_some())
}

/// What all requests for one call have in common.
pub(super) fn request_for<'a>(invocation: &Invocation<'a>) -> RpcRequest<'a> {
    RpcRequest {
        call: Some(invocation.call),
        buffer_permit: Some(invocation.buffer_permit),
        capabilities: capabilities(invocation),
        may_sample: invocation.agent.allows_sampling,
        log_level: invocation.peer.and_then(|peer| peer.log_level),
        ..RpcRequest::default()
    }
}

/// Any echo of a credential is redacted.
pub(super) fn translate(
    write: &impl ResultWriter,
    result: &Members<'_>,
    credentials: &RequestCredentials<'_>,
) -> Result<(ResultKind, Vec<u8>), String> {
    let mut written = Vec::new();
    let kind = write(&mut written, result)?;
    if let Cow::Owned(redacted) = credentials.redact(&written) {
        serde_json::from_slice::<IgnoredAny>(&redacted)
            .map_err(|_| "it holds our credential outside any string")?;
        written = redacted;
    }
    Ok((kind, written))
}

/// Returns the caller's answers, under the keys of `requests`.
pub(super) async fn ask(
    invocation: &Invocation<'_>,
    requests: Map<String, Value>,
) -> Result<Value, RequestError> {
    let answers = match invocation.peer {
        Some(peer) => peer.ask(requests).await,
        None => Err("the client cannot answer this"),
    };
    answers.map_err(|reason| RequestError::unusable(format!("it asks for input, but {reason}")))
}
