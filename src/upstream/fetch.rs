//! Requests off the call path, such as spec downloads and OAuth, on reqwest.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, LOCATION};
use reqwest::{RequestBuilder, redirect};
use url::Url;

use super::client::decompress;
use super::connect::{CONNECT_TIMEOUT, resolve};
use super::{Egress, Reply, UpstreamError, root_cause};
use crate::http::{ReadError, USER_AGENT, collect};

const MAX_REDIRECTS: usize = 5;

impl Egress {
    /// One request that follows no redirect. Its client is pinned to the addresses that passed the policy.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        deadline: Duration,
        limit: usize,
        build: impl FnOnce(&reqwest::Client) -> RequestBuilder,
    ) -> Result<Reply, UpstreamError> {
        let failed = |error: reqwest::Error| {
            let is_unsent = error.is_connect() || error.is_builder();
            let cause = root_cause(&error.without_url());
            if is_unsent { UpstreamError::NotSent(cause) } else { UpstreamError::Broken(cause) }
        };
        let exchange = async {
            let host = url.host_str().unwrap_or_default();
            let addresses = resolve(&self.policy, host, url.port_or_known_default().unwrap_or_default()).await?;
            let client = reqwest::Client::builder()
                .resolve_to_addrs(host, &addresses)
                .no_proxy()
                .redirect(redirect::Policy::none());
            let client = client.tls_backend_preconfigured(self.tls.clone()).user_agent(USER_AGENT).no_gzip();
            let client = client.connect_timeout(CONNECT_TIMEOUT).build().map_err(failed)?;
            let (head, body) = http::Response::from(build(&client).send().await.map_err(failed)?).into_parts();
            let body = collect(body, limit).await.map_err(|error| match error {
                ReadError::TooLarge => UpstreamError::TooLarge(limit >> 20),
                ReadError::Broken(error) => failed(error),
            })?;
            let coding = head.headers.get(CONTENT_ENCODING).and_then(|coding| coding.to_str().ok());
            let body = decompress(coding.unwrap_or_default(), body, limit)?;
            Ok(Reply { status: head.status, headers: head.headers, body })
        };
        tokio::time::timeout(deadline, exchange).await.map_err(|_| UpstreamError::Timeout(deadline.as_secs()))?
    }

    /// GETs a document. The policy is checked again at each redirect.
    pub async fn download(&self, url: &Url, deadline: Duration, limit: usize) -> Result<Bytes, UpstreamError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.fetch(&url, deadline, limit, |client| client.get(url.clone())).await?;
            let next = reply.headers.get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            match next {
                _ if reply.status.is_success() => return Ok(reply.body),
                Some(next) if reply.status.is_redirection() => url = next,
                _ => return Err(UpstreamError::Unusable(format!("its status is {}", reply.status))),
            }
        }
        Err(UpstreamError::Unusable(format!("it redirects more than {MAX_REDIRECTS} times")))
    }
}
