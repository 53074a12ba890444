//! A 429 or 503 for a legacy client. Its SDK may end the whole session on such a status, so it gets 200 with an error.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;

use super::RequestBody;
use super::reply::Reply;
use crate::http::ApiError;
use crate::json::{Json, Outline, Tape};
use crate::mcp::{self, Failure, FailureCode, Message, RpcError};

/// After this, a client that is still sending its body gets the HTTP status.
const READ_TIME: Duration = Duration::from_secs(10);
/// The same for a pause in a body that there is no room for, which must not hold on to a gateway that is overloaded.
const MAX_PAUSE_WHEN_FULL: Duration = Duration::from_millis(250);

fn applies(error: &ApiError, headers: &HeaderMap) -> bool {
    error.retry_after().is_some() && !mcp::declares_modern(headers)
}

/// `None` if the error keeps its HTTP status.
pub fn reply(error: &ApiError, body: Json<'_>, headers: &HeaderMap) -> Option<Reply> {
    if !applies(error, headers) {
        return None;
    }
    let mut out = Vec::new();
    if body.is_array() {
        for message in mcp::batch(body, headers).ok()? {
            if let Some(id) = message.get("id") {
                out.push(if out.is_empty() { b'[' } else { b',' });
                out.extend(response(error, message, id)?);
            }
        }
        if !out.is_empty() {
            out.push(b']');
        }
    } else if let Some(id) = body.get("id") {
        out = response(error, body, id)?;
    } else {
        body.get("method")?.as_str()?;
    }
    let mut reply = if out.is_empty() {
        Reply::accepted()
    } else {
        Reply::ok(out)
    };
    reply.retry_after = error.retry_after();
    Some(reply.standing_for(error.status))
}

fn response(error: &ApiError, message: Json<'_>, id: Json<'_>) -> Option<Vec<u8>> {
    let seconds = error.retry_after()?;
    let mut text = error.to_string();
    let code = if error.status == StatusCode::TOO_MANY_REQUESTS {
        FailureCode::RateLimited
    } else {
        text.push_str(&format!(". Retry in {seconds} s"));
        FailureCode::Unavailable
    };
    let failure = Failure::new(code, text).with("retry_after", seconds);
    if message.get("method")?.as_str()? != "tools/call" {
        let data = failure.to_json();
        return Some(
            RpcError::refused(failure.message)
                .with_data(data)
                .to_response(Some(id)),
        );
    }
    // Clients show a failed result to the model, but not a JSON-RPC error.
    let mut out = mcp::start_response(256);
    mcp::write_failure(&mut out, failure).ok()?;
    mcp::end_response(&mut out, id);
    Some(out)
}

pub enum Unread {
    Refused(Reply),
    /// The whole body, which is handled after all. No client repeats a cancellation, and the call would then run.
    Cancellation(Bytes),
}

/// Like [`reply`], for a body that has not been read. It is never held, because the refusal may be for lack of room.
pub async fn reply_to_unread(
    error: &ApiError,
    mut body: impl RequestBody,
    limit: usize,
    headers: &HeaderMap,
) -> Option<Unread> {
    if !applies(error, headers) {
        return None;
    }
    let mut outline = Outline::default();
    let max_pause = match error.status {
        StatusCode::TOO_MANY_REQUESTS => READ_TIME,
        _ => MAX_PAUSE_WHEN_FULL,
    };
    let read = async {
        let mut room = limit;
        while let Some(frame) = tokio::time::timeout(max_pause, body.frame()).await.ok()? {
            let data = frame.ok()?.into_data().unwrap_or_default();
            room = room.checked_sub(data.len())?;
            outline.extend(&data);
            tokio::task::yield_now().await;
        }
        Some(())
    };
    tokio::time::timeout(READ_TIME, read).await.ok()??;
    let mut scratch = Vec::new();
    let text = outline.whole().unwrap_or(outline.text());
    let tape = Tape::parse(text, &mut scratch).ok()?;
    if let Message::Cancellation(_) = mcp::read_message(tape.root(), headers)
        && let Some(whole) = outline.whole()
    {
        return Some(Unread::Cancellation(Bytes::copy_from_slice(whole)));
    }
    reply(error, tape.root(), headers).map(Unread::Refused)
}
