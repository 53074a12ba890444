//! Gathers a body that someone else sends, within a size limit, and reads it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde_json::Value;
use tokio::time::error::Elapsed;

use super::{ApiError, BufferPermit, Response};
use crate::config::{Fields, Reader};
use crate::json::{DuplicateKeys, decode_text, read_document};

/// A request body gets this long, and as long again for each megabyte that it announces.
const TIME_PER_MEGABYTE: Duration = Duration::from_secs(10);
/// Other requests get to run each time that this much of a body has arrived.
const YIELD_LEN: usize = 128 << 10;
const MAX_LEFTOVER_LEN: usize = 64 << 10;
const LEFTOVER_TIME: Duration = Duration::from_millis(100);

pub const NO_ROOM: &str = "too many large requests and answers are in flight; nothing was run";

#[derive(Debug)]
pub enum ReadError<E> {
    TooLarge,
    NoRoom,
    Broken(E),
}

/// A body that comes in one piece, as most do, is not copied. Memory follows what arrives, not what is announced.
pub async fn collect<B: Body<Data = Bytes> + Unpin>(
    mut body: B,
    limit: usize,
    buffer_permit: Option<&BufferPermit>,
) -> Result<Bytes, ReadError<B::Error>> {
    let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if announced > limit {
        return Err(ReadError::TooLarge);
    }
    if buffer_permit.is_some_and(|permit| !permit.would_allow(announced)) {
        return Err(ReadError::NoRoom);
    }
    let mut first = Bytes::new();
    let mut joined = Vec::new();
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else {
            continue;
        };
        let len_before = first.len() + joined.len();
        let len = len_before + data.len();
        if len > limit {
            return Err(ReadError::TooLarge);
        }
        if buffer_permit.is_some_and(|permit| !permit.allows(len)) {
            return Err(ReadError::NoRoom);
        }
        if len_before == 0 {
            first = data;
            continue;
        }
        // Growing step by step would copy the body again and again. Pages are resident only once they are written.
        joined.reserve(announced.saturating_sub(joined.len()));
        joined.extend_from_slice(&first);
        first = Bytes::new();
        joined.extend_from_slice(&data);
        if len / YIELD_LEN > len_before / YIELD_LEN {
            tokio::task::yield_now().await;
        }
    }
    Ok(if joined.is_empty() {
        first
    } else {
        joined.into()
    })
}

pub async fn read_request<B: Body<Data = Bytes> + Unpin>(
    body: B,
    limit: usize,
    buffer_permit: Option<&BufferPermit>,
) -> Result<Bytes, ApiError> {
    let deadline =
        TIME_PER_MEGABYTE * (1 + (body.size_hint().lower().min(limit as u64) >> 20) as u32);
    let collecting = pin!(collect(body, limit, buffer_permit));
    let Ok(collected) = lazy_timeout(deadline, collecting).await else {
        let message = format!("the body did not arrive within {} s", deadline.as_secs());
        return Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "REQUEST_TIMEOUT",
            message,
        ));
    };
    collected.map_err(|error| match error {
        ReadError::TooLarge => {
            let size = if limit >> 20 > 0 {
                format!("{} MB", limit >> 20)
            } else {
                format!("{} KB", limit >> 10)
            };
            ApiError::too_large(format!("the body is larger than the limit of {size}"))
        }
        ReadError::NoRoom => ApiError::unavailable(NO_ROOM),
        ReadError::Broken(_) => ApiError::invalid("the body was cut short or is malformed"),
    })
}

/// A timeout that is set only if `work` needs more than two polls. hyper hands over a body that arrived with its head
/// between the first poll and the second, so most requests need no timer.
async fn lazy_timeout<F: Future>(
    limit: Duration,
    mut work: Pin<&mut F>,
) -> Result<F::Output, Elapsed> {
    let mut is_first_poll = true;
    let early = poll_fn(|context| {
        let polled = work.as_mut().poll(context);
        if polled.is_pending() && is_first_poll {
            is_first_poll = false;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(polled)
    });
    match early.await {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => tokio::time::timeout(limit, work).await,
    }
}

/// Reads a small body with the config's own reader, so that its mistakes are reported alike.
pub fn read_fields<T>(
    body: &Value,
    read: impl FnOnce(&mut Fields<'_>) -> Option<T>,
) -> Result<T, ApiError> {
    let mut reader = Reader::default();
    let value = reader.object(body, read);
    match value {
        Some(value) if reader.diagnostics.is_empty() => Ok(value),
        _ => Err(ApiError::problems(reader.diagnostics)),
    }
}

/// A body in JSON or YAML. It blocks for as long as the body is large.
pub fn parse_body(bytes: &[u8]) -> Result<Value, ApiError> {
    let body = decode_text(bytes).and_then(|text| read_document(&text, DuplicateKeys::Refused));
    body.map_err(|error| ApiError::invalid(format!("the body is not valid JSON or YAML: {error}")))
}

/// In HTTP/1.1 the next request lies behind what is left of this one's body, as after a refusal. A little is read and
/// thrown away. Otherwise the connection has to close, and the client is told so before it sends another request.
pub async fn drain_body<B: Body<Data = Bytes> + Unpin>(
    body: B,
    version: Version,
    response: &mut Response,
) {
    if body.is_end_stream() || version >= Version::HTTP_2 {
        return;
    }
    let drain = tokio::time::timeout(LEFTOVER_TIME, collect(body, MAX_LEFTOVER_LEN, None));
    let is_drained = Box::pin(drain).await.is_ok_and(|result| result.is_ok());
    if !is_drained {
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    }
}
