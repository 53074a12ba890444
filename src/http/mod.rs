//! HTTP as pure functions: answer bodies, error answers, and the few header and query forms that we read.

mod body;
mod csv;
mod error;
mod etag;
mod page;
mod read;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use smallvec::SmallVec;

pub use body::{Body, Rope};
pub use csv::{csv_response, unguarded};
pub use error::{ApiError, retry_after};
pub use etag::{etag_of, is_fresh};
pub use page::Page;
pub use read::{ReadError, collect, parse_body, read_fields, read_request};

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

pub fn typed_response(status: StatusCode, content_type: HeaderValue, body: impl Into<Body>) -> Response {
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
    response.headers_mut().extend((len > 0).then(|| (http::header::CONTENT_LENGTH, len.into())));
    response
}

pub fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

/// The first parameter of that name, decoded. It allocates only for values longer than real paths.
pub fn query_param(query: Option<&str>, name: &str) -> Option<SmallVec<[u8; 256]>> {
    let value = query?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    let mut decoded = SmallVec::new();
    for (index, part) in value.split('+').enumerate() {
        decoded.extend((index > 0).then_some(b' '));
        decoded.extend(percent_encoding::percent_decode_str(part));
    }
    Some(decoded)
}
