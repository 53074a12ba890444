//! Streams a response's body into a workspace's file.

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::body::Body;

use super::response::redact;
use crate::http::offload;
use crate::mcp::{Content, Failure, Output};
use crate::tool::{Destination, Invocation};
use crate::upstream::{Redactor, ResponseBody, UpstreamError};
use crate::workspace::files::{FileError, UPLOAD_BUFFER_LEN};

/// A compressed body is read whole, because only that shows whether it is complete.
pub fn can_be_streamed(response: &http::Response<ResponseBody>) -> bool {
    response.status().is_success() && !response.headers().contains_key(CONTENT_ENCODING)
}

pub async fn save(
    invocation: &Invocation<'_>,
    destination: &Destination,
    response: http::Response<ResponseBody>,
    redactors: &[&Redactor],
) -> Result<Output, Failure> {
    let (head, mut body) = response.into_parts();
    let size = body.size_hint().exact();
    let announced = size.map_or(usize::MAX, |len| len as usize);
    if !invocation
        .buffer_permit
        .allows(announced.min(UPLOAD_BUFFER_LEN))
    {
        return Err(UpstreamError::NoRoom(head.status).into());
    }
    offload::leave_worker().await;
    // A secret can be split between two chunks, so the end of each waits for the next.
    let overlap = redactors
        .iter()
        .map(|redactor| redactor.max_match_len())
        .max()
        .unwrap_or(0);
    let mut held = Some(Bytes::new());
    let mut broken = None;
    let chunks = stream::unfold(
        (&mut body, &mut held, &mut broken),
        |(body, held, broken)| async move {
            let earlier = held.take()?;
            let chunk = match body.frame().await {
                None => Ok(earlier),
                Some(Ok(frame)) => {
                    let mut joined = BytesMut::from(earlier);
                    joined.extend_from_slice(&frame.into_data().unwrap_or_default());
                    let mut chunk = redact(joined.freeze(), redactors);
                    *held = Some(chunk.split_off(chunk.len().saturating_sub(overlap)));
                    Ok(chunk)
                }
                Some(Err(error)) => {
                    *broken = Some(error);
                    Err(FileError::Invalid("the result was cut short".into()))
                }
            };
            Some((chunk, (body, held, broken)))
        },
    );
    let media_type = head
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let saved = destination
        .save(invocation, media_type, size, chunks.boxed())
        .await;
    *destination.streamed.lock() = Some(saved);
    // If only the file could not be stored, the vendor has done its work, and the call is paid for.
    match broken {
        Some(error) => Err(error.into()),
        None => Ok(Content::Notice(format!("{} (streamed to a file)", head.status)).into()),
    }
}
