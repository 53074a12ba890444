//! The pooled client of the call path. Each worker has its own, so a call never leaves its thread.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::header::{ACCEPT, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use url::{Position, Url};

use super::pool::{Pool, ResponseBody};
use super::{Egress, Origin, Redactor, SendFlag, UpstreamError};
use crate::http::{BufferPermit, ReadError, collect};
use crate::openapi::UpstreamRequest;

pub const MAX_REPLY_LEN: usize = 16 << 20;
pub(super) const MAX_REDIRECTS: usize = 5;
pub(super) const OUR_NAME: HeaderValue = HeaderValue::from_static(crate::http::USER_AGENT);

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Decompressed.
    pub body: Bytes,
}

#[derive(Clone)]
pub struct Client(Arc<Pool>);

/// Which redirects a request follows.
#[derive(Clone, Copy)]
pub enum RedirectPolicy<'a> {
    /// To any origin, leaving these secrets behind.
    Anywhere(&'a [&'a Redactor]),
    /// Only a 307 or 308, and only within its origin.
    SameOrigin,
}

/// The redirects that one request has followed.
#[derive(Default)]
pub struct Redirects {
    redirect: Option<Box<RedirectState>>,
    count: usize,
    /// A write was answered with 303. The upstream has acted, whatever becomes of the request for the outcome.
    pub has_written: bool,
}

impl Redirects {
    /// Whether the last hop was sent the source's credentials.
    pub fn had_credentials(&self) -> bool {
        self.redirect
            .as_ref()
            .is_none_or(|redirect| !redirect.is_foreign)
    }
}

/// Where redirects have led a request.
struct RedirectState {
    url: Url,
    origin: Origin,
    /// It has left the origin that its credentials are for. Coming back does not restore them.
    is_foreign: bool,
    is_get: bool,
}

impl Client {
    pub fn new(egress: &Egress) -> Self {
        Self(Pool::new(egress))
    }

    /// Sends the request that `build` makes, and gives the answer once its head is in. Building it anew for each hop
    /// spares the usual case a copy.
    ///
    /// It starts at the hop that `redirects` has reached, so a second call repeats only the hop that ended the first.
    /// A request that the upstream may have acted on is repeated only if it is a read.
    pub async fn send<E: From<UpstreamError>>(
        &self,
        origin: &Origin,
        build: impl Fn() -> Result<UpstreamRequest, E>,
        policy: RedirectPolicy<'_>,
        redirects: &mut Redirects,
        sent: &SendFlag,
    ) -> Result<http::Response<ResponseBody>, E> {
        let mut may_retry = true;
        loop {
            let mut request = build()?;
            let redirect = redirects.redirect.as_deref();
            if let Some(redirect) = redirect {
                redirect.rewrite(&mut request);
            }
            let method = request.method.clone();
            request.headers.entry(USER_AGENT).or_insert(OUR_NAME);
            let response = match self
                .0
                .send(
                    redirect.map_or(origin, |redirect| &redirect.origin),
                    request,
                    sent,
                )
                .await
            {
                Ok(response) if !is_redirect(&response) => return Ok(response),
                Ok(response) => response,
                Err(UpstreamError::Broken(_)) if may_retry && method.is_safe() => {
                    may_retry = false;
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            if redirects.count == MAX_REDIRECTS {
                return Err(UpstreamError::Unusable(format!(
                    "it redirects more than {MAX_REDIRECTS} times"
                ))
                .into());
            }
            let Some(next) = follow(origin, redirect, &build()?, &method, &response, policy) else {
                return Ok(response);
            };
            redirects.has_written |= next.is_get && !method.is_safe();
            redirects.redirect = Some(Box::new(next));
            redirects.count += 1;
        }
    }
}

fn is_redirect(response: &http::Response<ResponseBody>) -> bool {
    matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308)
        && response.headers().contains_key(LOCATION)
}

/// The next stop, or `None` for a redirect that the caller should see instead.
fn follow(
    home: &Origin,
    from: Option<&RedirectState>,
    request: &UpstreamRequest,
    method: &Method,
    response: &http::Response<ResponseBody>,
    policy: RedirectPolicy<'_>,
) -> Option<RedirectState> {
    // Only 307 and 308 say that the upstream did not act, and only 303 that a GET will fetch the outcome. After a 301
    // or 302, a write is neither repeated nor turned into a read that would pass for its success.
    let is_get = match response.status() {
        StatusCode::SEE_OTHER => method != Method::HEAD,
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => false,
        _ if method.is_safe() => false,
        _ => return None,
    };
    let start = || Url::parse(&home.url_of(&request.target)).ok();
    let location = std::str::from_utf8(response.headers().get(LOCATION)?.as_bytes()).ok()?;
    let mut url = from
        .map(|from| from.url.clone())
        .or_else(start)?
        .join(location)
        .ok()?;
    let origin = Origin::of(&url)?;
    let is_foreign = origin != *home || from.is_some_and(|from| from.is_foreign);
    let is_get = is_get || from.is_some_and(|from| from.is_get);
    let secrets = match policy {
        RedirectPolicy::Anywhere(secrets) => secrets,
        RedirectPolicy::SameOrigin if is_foreign || is_get => return None,
        RedirectPolicy::SameOrigin => &[],
    };
    if is_foreign {
        let is_secret = |text: &[u8]| secrets.iter().any(|redactor| redactor.finds(text));
        let query = url.query().map(|query| {
            query
                .split('&')
                .filter(|pair| !is_secret(pair.as_bytes()))
                .collect::<Vec<_>>()
                .join("&")
        });
        url.set_query(query.as_deref().filter(|query| !query.is_empty()));
        if is_secret(url.as_str().as_bytes()) || (!is_get && is_secret(&request.body)) {
            return None;
        }
    }
    Some(RedirectState {
        url,
        origin,
        is_foreign,
        is_get,
    })
}

impl RedirectState {
    fn rewrite(&self, request: &mut UpstreamRequest) {
        let credentials = std::mem::take(&mut request.query_credential);
        self.url[Position::BeforePath..Position::AfterQuery].clone_into(&mut request.target);
        if self.is_foreign {
            let harmless = [ACCEPT, CONTENT_TYPE, CONTENT_LENGTH];
            request.headers = harmless
                .into_iter()
                .filter_map(|name| Some((name.clone(), request.headers.remove(name)?)))
                .collect();
        } else if let Some(pair) = credentials.filter(|pair| !request.target.contains(&**pair)) {
            request.add_query(&pair);
        }
        if self.is_get {
            (request.method, request.body) = (Method::GET, Bytes::new());
            request.headers.remove(CONTENT_TYPE);
            request.headers.remove(CONTENT_LENGTH);
        }
    }
}

pub async fn read_reply(
    response: http::Response<ResponseBody>,
    limit: usize,
    meter: Option<&BufferPermit>,
) -> Result<Reply, UpstreamError> {
    let (head, body) = response.into_parts();
    let mut body = collect(body.whole(), limit, meter)
        .await
        .map_err(|error| match error {
            ReadError::TooLarge => UpstreamError::TooLarge(limit >> 20),
            ReadError::NoRoom => UpstreamError::NoRoom(head.status),
            ReadError::Broken(error) => error,
        })?;
    if let Some(coding) = head
        .headers
        .get(CONTENT_ENCODING)
        .filter(|_| !body.is_empty())
    {
        body = decompress(&String::from_utf8_lossy(coding.as_bytes()), body, limit)?;
    }
    Ok(Reply {
        status: head.status,
        headers: head.headers,
        body,
    })
}

/// No request asks for compression, but some upstreams compress anyway.
fn decompress(coding: &str, body: Bytes, limit: usize) -> Result<Bytes, UpstreamError> {
    let decoder: Box<dyn Read> = match coding.trim().to_ascii_lowercase().as_str() {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(&body[..])),
        "deflate" if body.first().is_some_and(|first| first & 0x0f == 8) => {
            Box::new(ZlibDecoder::new(&body[..]))
        }
        "deflate" => Box::new(DeflateDecoder::new(&body[..])),
        "br" | "zstd" | "compress" => {
            return Err(UpstreamError::Unusable(format!(
                "it is compressed with {coding}, unasked"
            )));
        }
        // `identity`, or a charset in the wrong header.
        _ => return Ok(body),
    };
    let mut plain = Vec::new();
    match decoder.take(limit as u64 + 1).read_to_end(&mut plain) {
        Ok(len) if len > limit => Err(UpstreamError::TooLarge(limit >> 20)),
        Ok(_) => Ok(plain.into()),
        Err(error) => Err(UpstreamError::Unusable(format!(
            "its compressed body is damaged ({error})"
        ))),
    }
}
