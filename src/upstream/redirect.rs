//! Decides which redirects a request follows, and keeps its credentials from reaching another origin.

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, Method, Response, StatusCode};
use url::{Position, Url};

use super::{Origin, Redactor, ResponseBody, UpstreamError};
use crate::openapi::UpstreamRequest;

pub(super) const MAX_REDIRECTS: usize = 5;

/// Which redirects a request follows.
#[derive(Clone, Copy)]
pub enum RedirectPolicy<'a> {
    /// To any origin. The secrets of these redactors are not sent to another origin.
    Anywhere(&'a [&'a Redactor]),
    /// Only a 307 or 308, and only within the request's origin.
    SameOrigin,
}

/// The redirects that one request has followed.
#[derive(Default)]
pub struct Redirects {
    last_hop: Option<Box<RedirectState>>,
    count: usize,
    /// A write got a 303. The upstream has acted, even if the GET that follows fails.
    pub has_written: bool,
}

/// Where redirects have led a request.
pub(super) struct RedirectState {
    url: Url,
    pub origin: Origin,
    /// The request has left the origin that its credentials are for. A redirect back does not restore them.
    is_cross_origin: bool,
    /// A 303 has turned the request into a GET.
    is_get: bool,
}

pub(super) fn is_redirect(response: &Response<ResponseBody>) -> bool {
    matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308)
        && response.headers().contains_key(LOCATION)
}

pub(super) fn too_many_redirects() -> UpstreamError {
    UpstreamError::TooManyRedirects(MAX_REDIRECTS)
}

impl Redirects {
    /// Whether the last hop was sent the source's credentials.
    pub fn had_credentials(&self) -> bool {
        self.last_hop().is_none_or(|hop| !hop.is_cross_origin)
    }

    pub(super) fn last_hop(&self) -> Option<&RedirectState> {
        self.last_hop.as_deref()
    }

    pub(super) fn check_limit(&self) -> Result<(), UpstreamError> {
        if self.count == MAX_REDIRECTS {
            return Err(too_many_redirects());
        }
        Ok(())
    }

    /// Where `response` redirects to, or `None` for a redirect that is returned to the caller instead of followed.
    ///
    /// `original` is the request as built for `source_origin`. `method` is that of the hop which got `response`.
    pub(super) fn next_hop(
        &self,
        source_origin: &Origin,
        original: &UpstreamRequest,
        method: &Method,
        response: &Response<ResponseBody>,
        policy: RedirectPolicy<'_>,
    ) -> Option<RedirectState> {
        // Only 307 and 308 say that the upstream did not act, and only 303 that a GET will fetch the outcome. After a
        // 301 or 302, a write is neither repeated nor turned into a read that would pass for its success.
        let becomes_get = match response.status() {
            StatusCode::SEE_OTHER => method != Method::HEAD,
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => false,
            _ if method.is_safe() => false,
            _ => return None,
        };
        let previous = self.last_hop();
        let location = std::str::from_utf8(response.headers().get(LOCATION)?.as_bytes()).ok()?;
        let base = match previous {
            Some(previous) => previous.url.clone(),
            None => Url::parse(&source_origin.url_of(&original.target)).ok()?,
        };
        let mut url = resolve(&base, location)?;
        let origin = Origin::of(&url)?;
        let is_cross_origin =
            origin != *source_origin || previous.is_some_and(|hop| hop.is_cross_origin);
        let is_get = becomes_get || previous.is_some_and(|hop| hop.is_get);
        let redactors = match policy {
            RedirectPolicy::Anywhere(redactors) => redactors,
            RedirectPolicy::SameOrigin if is_cross_origin || is_get => return None,
            RedirectPolicy::SameOrigin => &[],
        };
        if is_cross_origin {
            remove_secret_params(&mut url, redactors);
            let would_leak = contains_secret(url.as_str().as_bytes(), redactors)
                || (!is_get && contains_secret(&original.body, redactors));
            if would_leak {
                return None;
            }
        }
        Some(RedirectState {
            url,
            origin,
            is_cross_origin,
            is_get,
        })
    }

    /// `method` is that of the hop which was redirected.
    pub(super) fn record(&mut self, next: RedirectState, method: &Method) {
        if next.is_get && !method.is_safe() {
            self.has_written = true;
        }
        self.last_hop = Some(Box::new(next));
        self.count += 1;
    }
}

/// A server behind a proxy that ends TLS often redirects to its own host with `http`, which it takes for its scheme.
fn resolve(base: &Url, location: &str) -> Option<Url> {
    let url = base.join(location).ok()?;
    let is_downgrade = base.scheme() == "https" && url.scheme() == "http";
    if is_downgrade && url.host() == base.host() && url.port() == base.port() {
        let mut secure = base.clone();
        secure.set_path(url.path());
        secure.set_query(url.query());
        return Some(secure);
    }
    Some(url)
}

fn contains_secret(text: &[u8], redactors: &[&Redactor]) -> bool {
    redactors.iter().any(|redactor| redactor.finds(text))
}

fn remove_secret_params(url: &mut Url, redactors: &[&Redactor]) {
    let Some(query) = url.query() else { return };
    let safe_params: Vec<_> = query
        .split('&')
        .filter(|param| !contains_secret(param.as_bytes(), redactors))
        .collect();
    let query = safe_params.join("&");
    if query.is_empty() {
        url.set_query(None);
    } else {
        url.set_query(Some(&query));
    }
}

impl RedirectState {
    /// Points a newly built request at this hop.
    pub(super) fn rewrite(&self, request: &mut UpstreamRequest) {
        let query_credential = request.query_credential.take();
        self.url[Position::BeforePath..Position::AfterQuery].clone_into(&mut request.target);
        if self.is_cross_origin {
            // Any other header could carry a credential.
            let mut safe_headers = HeaderMap::new();
            for name in [ACCEPT, CONTENT_TYPE, CONTENT_LENGTH] {
                if let Some(value) = request.headers.remove(&name) {
                    safe_headers.insert(name, value);
                }
            }
            request.headers = safe_headers;
        } else if let Some(pair) = query_credential
            && !request.target.contains(&*pair)
        {
            request.add_query(&pair);
        }
        if self.is_get {
            request.method = Method::GET;
            request.body = Bytes::new();
            request.stream = None;
            request.headers.remove(CONTENT_TYPE);
            request.headers.remove(CONTENT_LENGTH);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_to_the_same_host_keeps_its_tls() {
        let base = Url::parse("https://a.example/mcp?old").unwrap();
        for (location, expected) in [
            ("http://a.example/mcp/?a", "https://a.example/mcp/?a"),
            ("http://a.example:81/", "http://a.example:81/"),
            ("http://b.example/", "http://b.example/"),
        ] {
            assert_eq!(resolve(&base, location).unwrap().as_str(), expected);
        }
    }
}
