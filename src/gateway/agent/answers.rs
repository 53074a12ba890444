//! Takes a client's answers to the questions of a call that waits, here or on another replica.

use std::time::Duration;

use serde_json::{Value, json};

use super::reply::Reply;
use super::sender::Sender;
use crate::http::ApiError;
use crate::json::Json;
use crate::mcp::{Call, RpcError};

/// Longer than any tool's timeout.
const RESPONSE_WAIT: Duration = Duration::from_secs(60);

/// From a legacy client. A response to anything else is dropped.
pub async fn take_response(
    sender: &Sender,
    id: Json<'_>,
    message: Json<'_>,
) -> Result<(), ApiError> {
    if let Some(question) = id
        .as_str()
        .and_then(|address| sender.inbox().question_at(address))
    {
        question.answer(message.to_json()).await?;
    }
    Ok(())
}

/// A modern client repeats its request with the answers. That starts no call, but gets the next response of the one that asked.
pub async fn continue_call(
    sender: &Sender,
    id: Json<'_>,
    address: &str,
    request: Call<'_>,
) -> Result<Reply, ApiError> {
    let refuse = |reason: &'static str| {
        Ok(Reply::error(
            &RpcError::invalid_params(request.generation, reason),
            Some(id),
        ))
    };
    let Some(question) = sender.inbox().question_at(address) else {
        return refuse("this `requestState` has expired, or is not yours");
    };
    let Some(answers) = request
        .input_responses()
        .filter(|answers| answers.is_object())
    else {
        return refuse("`inputResponses` must have the answers");
    };
    let mut responses = question.watch_response();
    question.answer(answers.to_json()).await?;
    let entry = tokio::time::timeout(RESPONSE_WAIT, responses.next()).await;
    let response = entry
        .ok()
        .flatten()
        .and_then(|entry| serde_json::from_str(&entry.value?).ok());
    let Some(Value::Object(mut response)) = response else {
        let message = "the call that asked no longer answers; its tool may have acted";
        return Ok(Reply::error(&RpcError::refused(message.into()), Some(id)));
    };
    response.insert("jsonrpc".into(), json!("2.0"));
    response.insert("id".into(), id.to_value());
    Ok(Reply::ok(Value::Object(response).to_string().into_bytes()))
}
