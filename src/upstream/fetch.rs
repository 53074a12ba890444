//! Requests off the call path, such as spec downloads, OAuth and webhooks. Each has a connection of its own.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, LOCATION, USER_AGENT};
use http::{HeaderValue, Method};
use url::{Position, Url};

use super::client::{MAX_REDIRECTS, OUR_NAME};
use super::pool::Pool;
use super::{Egress, Origin, Reply, SendFlag, UpstreamError, read_reply};
use crate::openapi::UpstreamRequest;

impl Egress {
    /// One request that follows no redirect: a POST of `body`, or without one a GET.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        (deadline, limit): (Duration, usize),
        headers: &[(&'static str, &str)],
        body: Option<String>,
    ) -> Result<Reply, UpstreamError> {
        let unsendable = |why: &str| UpstreamError::NotSent(why.into());
        let origin =
            Origin::of(url).ok_or_else(|| unsendable("the URL is not an http or https one"))?;
        let method = if body.is_some() {
            Method::POST
        } else {
            Method::GET
        };
        let mut request = UpstreamRequest::new(
            method,
            url[Position::BeforePath..Position::AfterQuery].to_owned(),
        );
        request.body = body.unwrap_or_default().into();
        request.headers.extend([
            (USER_AGENT, OUR_NAME),
            (ACCEPT, HeaderValue::from_static("*/*")),
        ]);
        for &(name, value) in headers {
            request.headers.insert(
                name,
                value
                    .parse()
                    .map_err(|_| unsendable("a header is not one line"))?,
            );
        }
        let exchange = async {
            read_reply(
                Pool::new(self)
                    .send(&origin, request, &SendFlag::default())
                    .await?,
                limit,
                None,
            )
            .await
        };
        tokio::time::timeout(deadline, exchange)
            .await
            .map_err(|_| UpstreamError::Timeout(deadline.as_secs()))?
    }

    /// GETs a document. The policy is checked again at each redirect.
    pub async fn download(
        &self,
        url: &Url,
        deadline: Duration,
        limit: usize,
    ) -> Result<Bytes, UpstreamError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.fetch(&url, (deadline, limit), &[], None).await?;
            let next = reply
                .headers
                .get(LOCATION)
                .and_then(|location| url.join(location.to_str().ok()?).ok());
            match next {
                _ if reply.status.is_success() => return Ok(reply.body),
                Some(next) if reply.status.is_redirection() => url = next,
                _ => {
                    return Err(UpstreamError::Unusable(format!(
                        "its status is {}",
                        reply.status
                    )));
                }
            }
        }
        Err(UpstreamError::Unusable(format!(
            "it redirects more than {MAX_REDIRECTS} times"
        )))
    }
}
