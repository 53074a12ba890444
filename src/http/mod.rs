//! HTTP as pure functions: response bodies, error responses, and the few header and query forms that we read.

mod body;
mod boxed;
mod buffer_permit;
mod csv;
mod error;
mod etag;
mod fair_limiter;
mod flag_waker;
pub mod gzip;
pub mod h1_codec;
pub mod offload;
mod page;
mod rate_limiter;
mod read;
mod request_id;
mod retry_after;
mod tls;

use bytes::{Buf, Bytes};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use smallvec::SmallVec;

pub use body::{Body, Rope};
pub use boxed::{boxed, pin_in_place};
pub use buffer_permit::BufferPermit;
pub use csv::{csv_lines, csv_response, unescape_formula};
pub use error::{ApiError, ErrorBody, retry_after};
pub use etag::{Tag, is_fresh};
pub use fair_limiter::{FairLimiter, OwnedPermit, Permit, Share};
pub use page::{List, Page, Paging};
pub use rate_limiter::{RateLimiter, RateLimiters};
pub use read::{NO_ROOM, ReadError, collect, drain_body, parse_body, read_fields, read_request};

pub use flag_waker::FlagWaker;
pub use request_id::{REQUEST_ID, RequestId};
pub use retry_after::retry_after_seconds;
pub use tls::tls_provider;

pub type Response = http::Response<Body>;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// How much the server reads or queues at once, for each HTTP/1.1 connection or HTTP/2 stream.
pub const MAX_BUFFER_LEN: usize = 128 << 10;
pub const USER_AGENT: &str = concat!("toolgate/", env!("CARGO_PKG_VERSION"));

/// Builds a response in the request's own header map, whose memory hyper then hands to the next request.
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

/// The response to a `HEAD`, which keeps the length of the body that it leaves out.
pub fn without_body(mut response: Response) -> Response {
    let len = response.body().remaining();
    *response.body_mut() = Body::default();
    if len > 0 {
        response.headers_mut().insert(CONTENT_LENGTH, len.into());
    }
    response
}

pub fn require_get(method: &Method) -> Result<(), ApiError> {
    if method == Method::GET || method == Method::HEAD {
        return Ok(());
    }
    Err(ApiError::method_not_allowed("GET, HEAD"))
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

/// Splits `path` at its first slash, with fewer instructions than `split_once`.
pub fn split_segment(path: &str) -> Option<(&str, &str)> {
    let at = memchr::memchr(b'/', path.as_bytes())?;
    Some((&path[..at], &path[at + 1..]))
}

/// The first parameter of that name, decoded. It allocates only for values longer than real paths.
pub fn query_param(query: Option<&str>, name: &str) -> Option<SmallVec<[u8; 256]>> {
    let mut pairs = query?.as_bytes();
    let value = loop {
        let len = memchr::memchr(b'&', pairs).unwrap_or(pairs.len());
        if let Some([b'=', value @ ..]) = pairs[..len].strip_prefix(name.as_bytes()) {
            break value;
        }
        pairs = pairs.get(len + 1..)?;
    };
    let mut decoded = SmallVec::from_slice(value);
    let len = percent_decode_in_place(&mut decoded, b' ');
    decoded.truncate(len);
    Some(decoded)
}

/// Returns the decoded length. A `+` becomes `plus`.
pub fn percent_decode_in_place(text: &mut [u8], plus: u8) -> usize {
    let mut read = 0;
    let mut written = 0;
    while let Some(&byte) = text.get(read) {
        read += 1;
        text[written] = match byte {
            // One comparison passes all that comes after `%` and `+`.
            b','.. => byte,
            b'+' => plus,
            b'%' if let Some(decoded) = hex_byte(&text[read..]) => {
                read += 2;
                decoded
            }
            _ => byte,
        };
        written += 1;
    }
    written
}

/// The byte that the first two characters spell in hex.
fn hex_byte(text: &[u8]) -> Option<u8> {
    let [high, low] = *text.first_chunk()?;
    let high = char::from(high).to_digit(16)?;
    let low = char::from(low).to_digit(16)?;
    Some((high << 4 | low) as u8)
}
