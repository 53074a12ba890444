//! A JSON-RPC batch. Its messages run at once, and each takes a token of the rate limit.

use bytes::Buf;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};

use super::message::handle_message;
use super::reply::Reply;
use super::sender::Sender;
use crate::http::{ApiError, Body, BufferPermit};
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
    let mut replies = join_all(handlers).await;
    replies.retain(|reply| reply.status != StatusCode::ACCEPTED);
    if replies.is_empty() {
        return Reply::accepted();
    }

    // The responses are not copied together, because a list is shared, and a large result is already counted.
    let mut frames = Vec::new();
    let mut uncounted_len = 0;
    for reply in replies {
        uncounted_len += reply.body.remaining().min(BufferPermit::MIN_LEN);
        frames.push(Body::from(if frames.is_empty() { "[" } else { "," }));
        frames.push(reply.body);
    }
    frames.push(Body::from("]"));
    let buffer_permit = sender.worker.buffer_permit(sender.agent.workspace);
    buffer_permit.count(uncounted_len);
    let frames = stream::iter(frames)
        .flat_map(Body::into_frames)
        .map(move |frame| {
            let _counted_until_sent = &buffer_permit;
            frame
        });
    Reply::ok(Body::streamed(frames.boxed()))
}

async fn handle_member(
    sender: &Sender,
    index: usize,
    member: Json<'_>,
    headers: &HeaderMap,
) -> Reply {
    let message = mcp::read_message(member, headers);
    let Message::Request { id, .. } = message else {
        let result = handle_message(sender, message, headers).await;
        return result.unwrap_or_else(|_| Reply::accepted());
    };
    let refuse = |error: ApiError| {
        sender
            .refuse(error, member, headers)
            .unwrap_or_else(|error| {
                sender.log_rejection(error.status, &error);
                Reply::error(&RpcError::refused(error.to_string()), Some(id))
            })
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
