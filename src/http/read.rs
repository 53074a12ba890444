//! Gathers a body that someone else sends, within a size limit.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Body;

use super::ApiError;

/// A request body gets this long, and as long again for each megabyte that it announces.
const TIME_PER_MEGABYTE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum ReadError<E> {
    TooLarge,
    Broken(E),
}

/// A body that comes in one piece, as most do, is not copied. Memory follows what arrives, not what is announced.
pub async fn collect<B: Body<Data = Bytes> + Unpin>(mut body: B, limit: usize) -> Result<Bytes, ReadError<B::Error>> {
    if body.size_hint().lower() > limit as u64 {
        return Err(ReadError::TooLarge);
    }
    let (mut first, mut joined) = (Bytes::new(), Vec::new());
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let Ok(data) = frame.map_err(ReadError::Broken)?.into_data() else { continue };
        if first.len() + joined.len() + data.len() > limit {
            return Err(ReadError::TooLarge);
        }
        if first.is_empty() && joined.is_empty() {
            first = data;
        } else {
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&data);
        }
    }
    Ok(if joined.is_empty() { first } else { joined.into() })
}

pub async fn read_request<B: Body<Data = Bytes> + Unpin>(body: B, limit: usize) -> Result<Bytes, ApiError> {
    let deadline = TIME_PER_MEGABYTE * (1 + (body.size_hint().lower().min(limit as u64) >> 20) as u32);
    match tokio::time::timeout(deadline, collect(body, limit)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(ReadError::TooLarge)) => {
            let message = format!("the body is larger than the limit of {} MB", limit >> 20);
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "PAYLOAD_TOO_LARGE", message))
        }
        Ok(Err(ReadError::Broken(_))) => Err(ApiError::invalid("the body was cut short or is malformed")),
        Err(_) => {
            let message = format!("the body did not arrive within {} s", deadline.as_secs());
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", message))
        }
    }
}
