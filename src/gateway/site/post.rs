//! What a site's pages post: calls and reports. Neither has a key, so each is checked by its origin and its address.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, CACHE_CONTROL, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::{call, report};
use crate::gateway::WorkerContext;
use crate::gateway::agent::RequestBody;
use crate::http::{ApiError, Body, RequestId, Response, pin_in_place, respond};

pub const PREFIX: &str = "/api/sites/";
const METHODS: &str = "POST, OPTIONS";

/// For a path that starts with [`PREFIX`].
pub fn is_for_posts(path: &str) -> bool {
    path.ends_with("/call") || path.ends_with("/reports")
}

pub async fn handle_post(
    worker: &Arc<WorkerContext>,
    peer: IpAddr,
    id: RequestId,
    request: &mut Parts,
    body: impl RequestBody,
) -> Response {
    let outcome = match request.method {
        Method::POST => post(worker, peer, id, request, body).await,
        Method::OPTIONS => Ok(preflight()),
        _ => Err(ApiError::method_not_allowed(METHODS)),
    };
    let mut response = outcome.unwrap_or_else(ApiError::into_response);
    // Another origin's request has been refused, and its page may read why.
    response.headers_mut().extend([
        (
            header::ACCESS_CONTROL_ALLOW_ORIGIN,
            HeaderValue::from_static("*"),
        ),
        (
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("Retry-After"),
        ),
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

async fn post(
    worker: &Arc<WorkerContext>,
    peer: IpAddr,
    id: RequestId,
    request: &Parts,
    body: impl RequestBody,
) -> Result<Response, ApiError> {
    let rest = request.uri.path().strip_prefix(PREFIX).unwrap_or_default();
    let (public_id, resource) = rest.split_once('/').unwrap_or((rest, ""));
    let site = Arc::clone(worker.snapshots.load().site(public_id)?);
    let origins = &site.compiled.template.origins;
    let origin = request.headers.get(ORIGIN);
    let is_listed = origins
        .iter()
        .any(|listed| origin.is_some_and(|origin| origin == &**listed));
    let tool = resource
        .strip_prefix("tools/")
        .and_then(|rest| rest.strip_suffix("/call"))
        .unwrap_or_default();
    if !is_listed && !origins.is_empty() {
        call::count(worker, &site, tool, "FORBIDDEN", Duration::ZERO);
        return Err(ApiError::forbidden(
            "this page's origin is not among the site's `origins`",
        ));
    }
    let address = worker.visitors.address(peer, &request.headers);
    if resource == "reports" {
        return pin_in_place(|| report::receive(worker, &site, address, body)).await;
    }
    let posted = call::PostedCall {
        tool,
        address,
        id,
        request,
    };
    call::handle(worker, site, posted, body).await
}

fn preflight() -> Response {
    let mut response = respond(StatusCode::NO_CONTENT, HeaderMap::new(), Body::default());
    response.headers_mut().extend([
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            HeaderValue::from_static("Content-Type, Idempotency-Key"),
        ),
        (
            header::ACCESS_CONTROL_MAX_AGE,
            HeaderValue::from_static("86400"),
        ),
    ]);
    response
}
