//! HTTP as pure functions: answer bodies, error answers, and the few header and query forms that we read.

mod body;
mod buffer_permit;
mod csv;
mod error;
mod etag;
mod fair_limiter;
pub mod gzip;
mod page;
mod read;
mod request_id;
pub mod wire;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use smallvec::SmallVec;

pub use body::{Body, Rope};
pub use buffer_permit::BufferPermit;
pub use csv::{csv_response, unguarded};
pub use error::{ApiError, retry_after};
pub use etag::{Tag, is_fresh};
pub use fair_limiter::{FairLimiter, OwnedPermit, Permit, Share};
pub use page::Page;
pub use read::{NO_ROOM, ReadError, collect, parse_body, read_fields, read_request, settle};

pub use request_id::{REQUEST_ID, RequestId};

pub type Response = http::Response<Body>;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub const USER_AGENT: &str = concat!("toolgate/", env!("CARGO_PKG_VERSION"));

/// Builds an answer in the request's own header map, whose memory hyper then hands to the next request.
pub fn respond(status: StatusCode, mut recycled: HeaderMap, body: impl Into<Body>) -> Response {
    recycled.clear();
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    *response.headers_mut() = recycled;
    response
}

pub fn typed_response(
    status: StatusCode,
    content_type: HeaderValue,
    body: impl Into<Body>,
) -> Response {
    let mut response = respond(status, HeaderMap::new(), body);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub fn json_response(status: StatusCode, value: &impl serde::Serialize) -> Response {
    let mut body = Vec::with_capacity(256);
    crate::json::write(&mut body, value);
    typed_response(status, JSON, Bytes::from(body))
}

/// The answer to a `HEAD`, which keeps the length of the body that it leaves out.
pub fn without_body(mut response: Response) -> Response {
    let len = bytes::Buf::remaining(&std::mem::take(response.body_mut()));
    response
        .headers_mut()
        .extend((len > 0).then(|| (http::header::CONTENT_LENGTH, len.into())));
    response
}

pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers
        .get(AUTHORIZATION)?
        .as_bytes()
        .split_at_checked("bearer ".len())?;
    scheme
        .eq_ignore_ascii_case(b"bearer ")
        .then(|| token.trim_ascii())
}

/// The first parameter of that name, decoded. It allocates only for values longer than real paths.
pub fn query_param(query: Option<&str>, name: &str) -> Option<SmallVec<[u8; 256]>> {
    let value = query?
        .split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    let mut decoded = SmallVec::from_slice(value.as_bytes());
    decoded
        .iter_mut()
        .for_each(|byte| *byte = if *byte == b'+' { b' ' } else { *byte });
    let len = percent_decode_in_place(&mut decoded);
    decoded.truncate(len);
    Some(decoded)
}

/// Gives the decoded length.
pub fn percent_decode_in_place(text: &mut [u8]) -> usize {
    let digit = |text: &[u8], at: usize| char::from(*text.get(at)?).to_digit(16);
    let (mut read, mut written) = (0, 0);
    while let Some(&byte) = text.get(read) {
        let escaped = (byte == b'%')
            .then(|| Some(digit(text, read + 1)? << 4 | digit(text, read + 2)?))
            .flatten();
        text[written] = escaped.map_or(byte, |code| code as u8);
        (read, written) = (read + if escaped.is_some() { 3 } else { 1 }, written + 1);
    }
    written
}
