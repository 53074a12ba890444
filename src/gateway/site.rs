//! What a website's visitors ask for: its config, its tools' modules, and the snippet.

use std::io::Write;
use std::sync::LazyLock;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{self, ACCEPT_ENCODING, CACHE_CONTROL, CONTENT_TYPE, ETAG};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::Gateway;
use crate::http::{ApiError, Body, JSON, Response, etag_of, is_fresh, query_param, respond};
use crate::sites::{SNIPPET, module_source, module_version};
use crate::snapshot::Site;

pub const PREFIX: &str = "/api/sites/";
const METHODS: &str = "GET, HEAD, OPTIONS";
const JAVASCRIPT: HeaderValue = HeaderValue::from_static("text/javascript; charset=utf-8");
const ANY: HeaderValue = HeaderValue::from_static("*");

/// Answers a request whose path starts with [`PREFIX`].
pub fn site(gateway: &Gateway, request: &mut Parts) -> Response {
    let Parts { method, uri, headers, .. } = request;
    public(method, || {
        let rest = uri.path().strip_prefix(PREFIX).unwrap_or_default();
        let (public_id, resource) = rest.split_once('/').unwrap_or((rest, ""));
        let snapshot = gateway.published.load();
        let site = snapshot.sites.get(public_id).ok_or_else(|| ApiError::not_found("no site has this public id"))?;
        match resource.strip_prefix("tools/") {
            Some(file) => module(site, file, uri.query(), headers),
            None if matches!(resource, "config" | "config/") => config(site, uri.query(), headers),
            None => Err(ApiError::not_found("a site has /config and /tools/{id}.js")),
        }
    })
}

fn config(site: &Site, query: Option<&str>, headers: &mut HeaderMap) -> Result<Response, ApiError> {
    site.bucket.take().map_err(ApiError::rate_limited)?;
    let path = query_param(query, "path").unwrap_or_default();
    Ok(site.answers.with_answer(&path, |answer| {
        let body = || Body::shared(&answer.body, Bytes::new());
        cacheable(headers, &answer.etag, HeaderValue::from_static("public, max-age=60"), JSON, body)
    }))
}

/// Its URL names the code, so it never changes. A page that is behind, or ahead of this replica, gets today's code,
/// and no cache may keep that under the wrong name.
fn module(site: &Site, file: &str, query: Option<&str>, headers: &mut HeaderMap) -> Result<Response, ApiError> {
    site.bucket.take().map_err(ApiError::rate_limited)?;
    let code = file.strip_suffix(".js").and_then(|id| site.answers.script(id.parse().ok()?));
    let code = code.ok_or_else(|| ApiError::not_found("this site has no such tool"))?;
    let is_named = query_param(query, "v").is_some_and(|version| *version == *module_version(&code).as_bytes());
    let caching = HeaderValue::from_static(if is_named { "public, max-age=31536000, immutable" } else { "no-cache" });
    let source = module_source(&code);
    let mut response = cacheable(headers, &etag_of([&source]), caching, JAVASCRIPT, || source.into_bytes().into());
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

pub fn snippet(request: &mut Parts) -> Response {
    /// Plain and gzipped, each with its ETag.
    static FORMS: LazyLock<[(Bytes, HeaderValue); 2]> = LazyLock::new(|| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        let gzipped = encoder.write_all(SNIPPET.as_bytes()).and_then(|()| encoder.finish()).unwrap_or_default();
        [Bytes::from(SNIPPET.as_bytes()), gzipped.into()].map(|bytes| (bytes.clone(), etag_of([bytes])))
    });
    public(&request.method, || {
        let is_gzipped = accepts_gzip(&request.headers);
        let (bytes, etag) = &FORMS[usize::from(is_gzipped)];
        let caching = HeaderValue::from_static("public, max-age=3600, stale-while-revalidate=86400");
        let mut response = cacheable(&mut request.headers, etag, caching, JAVASCRIPT, || bytes.clone().into());
        let is_encoded = is_gzipped && response.status() == StatusCode::OK;
        let headers = response.headers_mut();
        headers.extend(is_encoded.then_some((header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        headers.insert(header::VARY, HeaderValue::from_static("Accept-Encoding"));
        // Pages with Cross-Origin-Embedder-Policy load only scripts that say this.
        headers
            .insert(HeaderName::from_static("cross-origin-resource-policy"), HeaderValue::from_static("cross-origin"));
        Ok(response)
    })
}

fn accepts_gzip(headers: &HeaderMap) -> bool {
    let mut codings =
        headers.get_all(ACCEPT_ENCODING).iter().filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(','));
    codings.any(|coding| {
        let (name, weight) = coding.split_once(';').unwrap_or((coding, ""));
        let is_refused = weight.trim().strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0_f32));
        name.trim().eq_ignore_ascii_case("gzip") && !is_refused
    })
}

/// 304 or 200, built in the request's own header map.
fn cacheable(
    request: &mut HeaderMap,
    etag: &HeaderValue,
    caching: HeaderValue,
    content_type: HeaderValue,
    body: impl FnOnce() -> Body,
) -> Response {
    let is_fresh = is_fresh(request, etag);
    let recycled = std::mem::take(request);
    let mut response = match is_fresh {
        true => respond(StatusCode::NOT_MODIFIED, recycled, Body::default()),
        false => respond(StatusCode::OK, recycled, body()),
    };
    let headers = response.headers_mut();
    if !is_fresh {
        headers.insert(CONTENT_TYPE, content_type);
    }
    headers.insert(ETAG, etag.clone());
    headers.insert(CACHE_CONTROL, caching);
    response
}

/// Any page may read every answer, errors too: without that, a 429 reaches its script as an opaque failure.
fn public(method: &Method, read: impl FnOnce() -> Result<Response, ApiError>) -> Response {
    let outcome = match *method {
        Method::GET | Method::HEAD => read(),
        Method::OPTIONS => Ok(preflight()),
        _ => Err(ApiError::method_not_allowed(METHODS)),
    };
    let mut response = outcome.unwrap_or_else(|error| {
        let mut response = error.into_response();
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    });
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("ETag, Retry-After"));
    response
}

fn preflight() -> Response {
    let mut response = respond(StatusCode::NO_CONTENT, HeaderMap::new(), Body::default());
    response.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static(METHODS)),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static("If-None-Match, *")),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("86400")),
    ]);
    response
}
