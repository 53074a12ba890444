//! What a JSON-RPC message gets.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::http::{ApiError, Body, JSON, Response, respond};
use crate::json::Json;
use crate::mcp::{self, RpcError};

pub struct Reply {
    pub status: StatusCode,
    pub body: Body,
    counted_as: Option<CountedAs>,
    pub retry_after: Option<u64>,
    pub session_id: Option<HeaderValue>,
}

/// On a response, the status that metrics count in place of its own.
#[derive(Clone, Copy)]
pub struct CountedAs(pub StatusCode);

impl Reply {
    fn new(status: StatusCode, body: Body) -> Self {
        Self {
            status,
            body,
            counted_as: None,
            retry_after: None,
            session_id: None,
        }
    }

    pub fn ok(body: impl Into<Body>) -> Self {
        Self::new(StatusCode::OK, body.into())
    }

    pub fn result(result: &serde_json::Value, id: Json<'_>) -> Self {
        let mut out = mcp::start_response(256);
        crate::json::write(&mut out, result);
        mcp::end_response(&mut out, id);
        Self::ok(out)
    }

    /// For a notification, which has no response.
    pub fn accepted() -> Self {
        Self::new(StatusCode::ACCEPTED, Body::default())
    }

    pub fn error(error: &RpcError, id: Option<Json<'_>>) -> Self {
        Self::new(error.status, error.to_response(id).into())
    }

    /// For a refusal that a client would not survive under its own `status`.
    pub fn standing_for(self, status: StatusCode) -> Self {
        Self {
            counted_as: Some(CountedAs(status)),
            ..self
        }
    }

    /// `headers` is an allocation to reuse.
    pub fn into_response(self, headers: HeaderMap) -> Response {
        let mut response = respond(self.status, headers, self.body);
        if self.status != StatusCode::ACCEPTED {
            response.headers_mut().insert(CONTENT_TYPE, JSON);
        }
        if let Some(counted_as) = self.counted_as {
            response.extensions_mut().insert(counted_as);
        }
        if let Some(seconds) = self.retry_after {
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        if let Some(id) = self.session_id {
            response.headers_mut().insert(mcp::SESSION_HEADER, id);
        }
        response
    }
}

/// The end of a response: the part that holds its id.
pub fn response_end(id: Json<'_>) -> Vec<u8> {
    let mut end = Vec::with_capacity(64);
    mcp::end_response(&mut end, id);
    end
}

/// What a client gets in place of a result.
pub enum ResponseError {
    Rpc(RpcError),
    Http(ApiError),
}

impl From<RpcError> for ResponseError {
    fn from(error: RpcError) -> Self {
        Self::Rpc(error)
    }
}

impl From<ApiError> for ResponseError {
    fn from(error: ApiError) -> Self {
        Self::Http(error)
    }
}
