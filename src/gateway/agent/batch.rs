//! A JSON-RPC batch. Its messages run at once, and each takes a token of the rate limit.

use bytes::BufMut;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};

use super::message::{Reply, Sender, handle_message};
use crate::http::ApiError;
use crate::json::Json;
use crate::mcp::{self, Message, RpcError};

pub async fn handle_batch(sender: &Sender, batch: Json<'_>, headers: &HeaderMap) -> Reply {
    let messages = match mcp::batch(batch, headers) {
        Ok(messages) => messages,
        Err(error) => return sender.reject_invalid(&error, None),
    };
    let mut handlers = Vec::new();
    for (index, message) in messages.into_iter().enumerate() {
        handlers.push(handle_member(sender, index, message, headers));
    }
    let mut out = Vec::new();
    for reply in join_all(handlers).await {
        if reply.status != StatusCode::ACCEPTED {
            out.push(if out.is_empty() { b'[' } else { b',' });
            out.put(reply.body);
        }
    }
    if out.is_empty() {
        return Reply::accepted();
    }
    out.push(b']');
    let buffer_permit = sender.worker.buffer_permit(&sender.agent);
    Reply::ok(buffer_permit.until_sent(out))
}

async fn handle_member(
    sender: &Sender,
    index: usize,
    message: Json<'_>,
    headers: &HeaderMap,
) -> Reply {
    let message = mcp::read_message(message, headers);
    let Message::Request { id, .. } = message else {
        let result = handle_message(sender, message, headers).await;
        return result.unwrap_or_else(|_| Reply::accepted());
    };
    let refuse = |error: ApiError| {
        sender.log_rejection(error.status, &error);
        Reply::error(&RpcError::refused(error.to_string()), Some(id))
    };
    // The HTTP request has taken the first message's token.
    if index > 0
        && let Err(wait) = sender.agent.rate_limiter.take()
    {
        return refuse(ApiError::rate_limited(wait));
    }
    let result = handle_message(sender, message, headers).await;
    result.unwrap_or_else(refuse)
}
