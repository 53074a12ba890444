//! The pooled client of the call path. Each worker has its own, so a call never leaves its thread.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::header::{ACCEPT, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use url::{Position, Url};

use super::pool::{Download, Pool};
use super::{Egress, Mask, Origin, UpstreamError};
use crate::http::{Meter, ReadError, collect};
use crate::openapi::Outgoing;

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
pub enum Follow<'a> {
    /// To any origin, leaving these secrets behind.
    Anywhere(&'a [&'a Mask]),
    /// Only a 307 or 308, and only within its origin.
    AtHome,
}

/// Where redirects have led a request.
struct Detour {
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

    /// Sends `request`, and gives the answer once its head is in. `again` builds the same request anew, which spares the
    /// usual case a copy.
    ///
    /// A request that the upstream may have acted on is repeated only if its method is idempotent.
    pub async fn send(
        &self,
        origin: &Origin,
        mut request: Outgoing,
        again: impl Fn() -> Option<Outgoing>,
        policy: Follow<'_>,
    ) -> Result<http::Response<Download>, UpstreamError> {
        let mut detour: Option<Box<Detour>> = None;
        let (mut redirects, mut may_retry) = (0, true);
        loop {
            let method = request.method.clone();
            request.headers.entry(USER_AGENT).or_insert(OUR_NAME);
            let outcome = self.0.send(detour.as_ref().map_or(origin, |detour| &detour.origin), request).await;
            let response = match outcome {
                Ok(response) if !is_redirect(&response) => return Ok(response),
                Ok(_) if redirects == MAX_REDIRECTS => {
                    return Err(UpstreamError::Unusable(format!("it redirects more than {MAX_REDIRECTS} times")));
                }
                Err(UpstreamError::Broken(_)) if may_retry && method.is_idempotent() => None,
                outcome => Some(outcome?),
            };
            request = again().ok_or_else(|| UpstreamError::Unusable("the request cannot be built again".into()))?;
            match response {
                None => may_retry = false,
                Some(response) => match follow(origin, detour.as_deref(), &request, &method, &response, policy) {
                    Some(next) => (detour, redirects) = (Some(Box::new(next)), redirects + 1),
                    None => return Ok(response),
                },
            }
            if let Some(detour) = &detour {
                detour.steer(&mut request);
            }
        }
    }
}

fn is_redirect(response: &http::Response<Download>) -> bool {
    matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308) && response.headers().contains_key(LOCATION)
}

/// The next stop, or `None` for a redirect that the caller should see instead.
fn follow(
    home: &Origin,
    from: Option<&Detour>,
    request: &Outgoing,
    method: &Method,
    response: &http::Response<Download>,
    policy: Follow<'_>,
) -> Option<Detour> {
    // Only 307 and 308 say that the upstream did not act, and only 303 that a GET will fetch the outcome. After a 301
    // or 302, a write is neither repeated nor turned into a read that would pass for its success.
    let is_get = match response.status() {
        StatusCode::SEE_OTHER => method != Method::HEAD,
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => false,
        _ if method.is_idempotent() => false,
        _ => return None,
    };
    let start = || Url::parse(&home.url_of(&request.target)).ok();
    let location = std::str::from_utf8(response.headers().get(LOCATION)?.as_bytes()).ok()?;
    let mut url = from.map(|from| from.url.clone()).or_else(start)?.join(location).ok()?;
    let origin = Origin::of(&url)?;
    let is_foreign = origin != *home || from.is_some_and(|from| from.is_foreign);
    let is_get = is_get || from.is_some_and(|from| from.is_get);
    let secrets = match policy {
        Follow::Anywhere(secrets) => secrets,
        Follow::AtHome if is_foreign || is_get => return None,
        Follow::AtHome => &[],
    };
    if is_foreign {
        let is_secret = |text: &[u8]| secrets.iter().any(|mask| mask.finds(text));
        let query = url
            .query()
            .map(|query| query.split('&').filter(|pair| !is_secret(pair.as_bytes())).collect::<Vec<_>>().join("&"));
        url.set_query(query.as_deref().filter(|query| !query.is_empty()));
        if is_secret(url.as_str().as_bytes()) || (!is_get && is_secret(&request.body)) {
            return None;
        }
    }
    Some(Detour { url, origin, is_foreign, is_get })
}

impl Detour {
    fn steer(&self, request: &mut Outgoing) {
        let credentials = std::mem::take(&mut request.query_credential);
        self.url[Position::BeforePath..Position::AfterQuery].clone_into(&mut request.target);
        if self.is_foreign {
            let harmless = [ACCEPT, CONTENT_TYPE, CONTENT_LENGTH];
            request.headers =
                harmless.into_iter().filter_map(|name| Some((name.clone(), request.headers.remove(name)?))).collect();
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
    response: http::Response<Download>,
    limit: usize,
    meter: Option<&Meter>,
) -> Result<Reply, UpstreamError> {
    let (head, body) = response.into_parts();
    let mut body = collect(body.whole(), limit, meter).await.map_err(|error| match error {
        ReadError::TooLarge => UpstreamError::TooLarge(limit >> 20),
        ReadError::NoRoom => UpstreamError::NoRoom,
        ReadError::Broken(error) => error,
    })?;
    if let Some(coding) = head.headers.get(CONTENT_ENCODING).filter(|_| !body.is_empty()) {
        body = decompress(&String::from_utf8_lossy(coding.as_bytes()), body, limit)?;
    }
    Ok(Reply { status: head.status, headers: head.headers, body })
}

/// No request asks for compression, but some upstreams compress anyway.
fn decompress(coding: &str, body: Bytes, limit: usize) -> Result<Bytes, UpstreamError> {
    let decoder: Box<dyn Read> = match coding.trim().to_ascii_lowercase().as_str() {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(&body[..])),
        "deflate" if body.first().is_some_and(|first| first & 0x0f == 8) => Box::new(ZlibDecoder::new(&body[..])),
        "deflate" => Box::new(DeflateDecoder::new(&body[..])),
        "br" | "zstd" | "compress" => {
            return Err(UpstreamError::Unusable(format!("it is compressed with {coding}, unasked")));
        }
        // `identity`, or a charset in the wrong header.
        _ => return Ok(body),
    };
    let mut plain = Vec::new();
    match decoder.take(limit as u64 + 1).read_to_end(&mut plain) {
        Ok(len) if len > limit => Err(UpstreamError::TooLarge(limit >> 20)),
        Ok(_) => Ok(plain.into()),
        Err(error) => Err(UpstreamError::Unusable(format!("its compressed body is damaged ({error})"))),
    }
}
