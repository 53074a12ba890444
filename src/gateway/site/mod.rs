//! What a website's visitors ask for: its config, its tools' modules, and the snippet. What they post is in `post`.

mod call;
mod failure;
mod post;
mod report;
mod visitors;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{self, CACHE_CONTROL, CONTENT_TYPE, ETAG, VARY};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

pub use post::{PREFIX, handle_post, is_for_posts};
pub use visitors::Visitors;

use super::WorkerContext;
use crate::http::gzip::{self, Gzipped};
use crate::http::{
    ApiError, Body, JSON, Response, Tag, is_fresh, query_param, respond, split_segment,
};
use crate::sites::{SNIPPET, module_source, module_version};
use crate::snapshot::Site;

const METHODS: &str = "GET, HEAD, OPTIONS";
const JAVASCRIPT: HeaderValue = HeaderValue::from_static("text/javascript; charset=utf-8");
const ANY: HeaderValue = HeaderValue::from_static("*");
const BY_ENCODING: HeaderValue = HeaderValue::from_static("Accept-Encoding");
const EXPOSED: HeaderValue = HeaderValue::from_static("ETag, Retry-After");

/// Handles a request whose path starts with [`PREFIX`].
pub fn handle(worker: &WorkerContext, request: &mut Parts) -> Response {
    let Parts {
        method,
        uri,
        headers,
        ..
    } = request;
    public(method, || {
        let rest = uri.path().strip_prefix(PREFIX).unwrap_or_default();
        let (public_id, resource) = split_segment(rest).unwrap_or((rest, ""));
        let snapshot = worker.snapshots.load();
        let site = snapshot.site(public_id)?;
        match resource.strip_prefix("tools/") {
            Some(file) => module(site, file, uri.query(), headers),
            None if matches!(resource, "config" | "config/") => {
                config(worker, site, uri.query(), headers)
            }
            None => Err(ApiError::not_found("a site has /config and /tools/{id}.js")),
        }
    })
}

fn config(
    worker: &WorkerContext,
    site: &Arc<Site>,
    query: Option<&str>,
    headers: &mut HeaderMap,
) -> Result<Response, ApiError> {
    site.rate_limiter.take().map_err(ApiError::rate_limited)?;
    if site.compiled.template.has_analytics {
        worker
            .site_usage
            .note_poll(site.compiled.id, &site.polled_in);
    }
    let config = site
        .compiled
        .at(&query_param(query, "path").unwrap_or_default());
    let may_gzip = config.is_large() && gzip::is_accepted(headers);
    // A weak tag stands for both forms, so it does not change when the compressed one is ready.
    let etag = config.tag.to_header(may_gzip);
    let cache_control = const { HeaderValue::from_static("public, max-age=60") };
    let mut response = cacheable(headers, etag, cache_control, JSON, |headers| {
        if may_gzip && let Some(body) = config.gzipped() {
            headers.extend([gzip::ENCODED]);
            return body;
        }
        if may_gzip && site.compiled.has_room() {
            let site = Arc::clone(site);
            let tag = config.tag;
            let pieces = config.pieces();
            worker
                .compressor
                .try_spawn(move || site.compiled.keep(tag, &Gzipped::of(&pieces)));
        }
        config.body()
    });
    if config.is_large() {
        response.headers_mut().insert(VARY, BY_ENCODING);
    }
    Ok(response)
}

/// Its URL names the code, so it never changes. A page that is behind, or ahead of this replica, gets today's code,
/// and no cache may keep that under the wrong name.
fn module(
    site: &Site,
    file: &str,
    query: Option<&str>,
    headers: &mut HeaderMap,
) -> Result<Response, ApiError> {
    site.rate_limiter.take().map_err(ApiError::rate_limited)?;
    let code = file
        .strip_suffix(".js")
        .and_then(|id| site.compiled.script(id.parse().ok()?));
    let code = code.ok_or_else(|| ApiError::not_found("this site has no such tool"))?;
    let is_current = query_param(query, "v")
        .is_some_and(|version| *version == *module_version(&code).as_bytes());
    let cache_control = HeaderValue::from_static(if is_current {
        "public, max-age=31536000, immutable"
    } else {
        "no-cache"
    });
    let source = module_source(&code);
    let mut response = cacheable(
        headers,
        Tag::of(&source).to_header(false),
        cache_control,
        JAVASCRIPT,
        |_| source.into_bytes().into(),
    );
    response.headers_mut().insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    Ok(response)
}

pub fn snippet(request: &mut Parts) -> Response {
    static TAG: LazyLock<Tag> = LazyLock::new(|| Tag::of(SNIPPET.as_bytes()));
    static GZIPPED: LazyLock<Gzipped> = LazyLock::new(|| Gzipped::of(&[SNIPPET.as_bytes().into()]));
    public(&request.method, || {
        let is_gzipped = gzip::is_accepted(&request.headers);
        let cache_control =
            HeaderValue::from_static("public, max-age=3600, stale-while-revalidate=86400");
        let mut response = cacheable(
            &mut request.headers,
            TAG.to_header(is_gzipped),
            cache_control,
            JAVASCRIPT,
            |headers| {
                if is_gzipped {
                    headers.extend([gzip::ENCODED]);
                    GZIPPED.followed_by(&[])
                } else {
                    Bytes::from(SNIPPET.as_bytes()).into()
                }
            },
        );
        let headers = response.headers_mut();
        headers.insert(VARY, BY_ENCODING);
        // Pages with Cross-Origin-Embedder-Policy load only scripts that say this.
        headers.insert(
            HeaderName::from_static("cross-origin-resource-policy"),
            HeaderValue::from_static("cross-origin"),
        );
        Ok(response)
    })
}

/// 304 or 200, built in the request's own header map.
fn cacheable(
    request: &mut HeaderMap,
    etag: HeaderValue,
    cache_control: HeaderValue,
    content_type: HeaderValue,
    body: impl FnOnce(&mut HeaderMap) -> Body,
) -> Response {
    let is_fresh = is_fresh(request, &etag);
    let mut response = respond(
        StatusCode::NOT_MODIFIED,
        std::mem::take(request),
        Body::default(),
    );
    if !is_fresh {
        *response.status_mut() = StatusCode::OK;
        *response.body_mut() = body(response.headers_mut());
        response.headers_mut().insert(CONTENT_TYPE, content_type);
    }
    response.headers_mut().insert(ETAG, etag);
    response.headers_mut().insert(CACHE_CONTROL, cache_control);
    response
}

/// Any page may read every response, errors too: without that, a 429 reaches its script as an opaque failure.
fn public(method: &Method, read: impl FnOnce() -> Result<Response, ApiError>) -> Response {
    let outcome = match *method {
        Method::GET | Method::HEAD => read(),
        Method::OPTIONS => Ok(preflight()),
        _ => Err(ApiError::method_not_allowed(METHODS)),
    };
    let mut response = outcome.unwrap_or_else(|error| {
        let mut response = error.into_response();
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    });
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
    response
}

fn preflight() -> Response {
    let mut response = respond(StatusCode::NO_CONTENT, HeaderMap::new(), Body::default());
    response.headers_mut().extend([
        (
            header::ACCESS_CONTROL_ALLOW_METHODS,
            HeaderValue::from_static(METHODS),
        ),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            HeaderValue::from_static("If-None-Match, *"),
        ),
        (
            header::ACCESS_CONTROL_MAX_AGE,
            HeaderValue::from_static("86400"),
        ),
    ]);
    response
}
