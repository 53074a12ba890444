//! Gathers a body that someone else sends, within a size limit, and reads it.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Body;
use serde_json::Value;

use super::{ApiError, BufferPermit, Response};
use crate::config::{Fields, Reader};
use crate::json::{DuplicateKeys, decode_text, read_document};

/// A request body gets this long, and as long again for each megabyte that it announces.
const TIME_PER_MEGABYTE: Duration = Duration::from_secs(10);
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
    let admit = |len: usize| match buffer_permit {
        _ if len > limit => Err(ReadError::TooLarge),
        Some(buffer_permit) if !buffer_permit.allows(len) => Err(ReadError::NoRoom),
        _ => Ok(()),
    };
    admit(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
    let mut first = Bytes::new();
    let mut joined = Vec::new();
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else {
            continue;
        };
        admit(first.len() + joined.len() + data.len())?;
        if first.is_empty() && joined.is_empty() {
            first = data;
        } else {
            joined.extend_from_slice(&first);
            first = Bytes::new();
            joined.extend_from_slice(&data);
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
    match tokio::time::timeout(deadline, collect(body, limit, buffer_permit)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(ReadError::TooLarge)) => {
            let size = if limit >> 20 > 0 {
                format!("{} MB", limit >> 20)
            } else {
                format!("{} KB", limit >> 10)
            };
            let message = format!("the body is larger than the limit of {size}");
            Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "PAYLOAD_TOO_LARGE",
                message,
            ))
        }
        Ok(Err(ReadError::NoRoom)) => Err(ApiError::unavailable(NO_ROOM)),
        Ok(Err(ReadError::Broken(_))) => {
            Err(ApiError::invalid("the body was cut short or is malformed"))
        }
        Err(_) => {
            let message = format!("the body did not arrive within {} s", deadline.as_secs());
            Err(ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "REQUEST_TIMEOUT",
                message,
            ))
        }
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
