//! Opens TCP connections. A name is resolved once, and only addresses that passed the policy are dialled.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::{AddressPolicy, UpstreamError};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The head start that each address gets before the next is tried beside it (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// Never empty.
pub async fn resolve(policy: &AddressPolicy, host: &str, port: u16) -> Result<Vec<SocketAddr>, UpstreamError> {
    let unresolved = |cause: &dyn std::fmt::Display| UpstreamError::NotSent(format!("cannot resolve {host}: {cause}"));
    let found =
        tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await.map_err(|error| unresolved(&error))?;
    let (permitted, denied): (Vec<_>, Vec<_>) = found.partition(|address| policy.permits(*address));
    match denied.first() {
        _ if !permitted.is_empty() => Ok(permitted),
        Some(address) => Err(UpstreamError::Denied(*address)),
        None => Err(unresolved(&"it has no address")),
    }
}

#[derive(Clone)]
pub struct Connector(pub Arc<AddressPolicy>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = UpstreamError;
    type Future = BoxFuture<'static, Result<Self::Response, UpstreamError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), UpstreamError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let policy = Arc::clone(&self.0);
        Box::pin(async move {
            let late = |_| UpstreamError::NotSent(format!("no connection within {} s", CONNECT_TIMEOUT.as_secs()));
            tokio::time::timeout(CONNECT_TIMEOUT, connect(&policy, &uri)).await.map_err(late)?.map(TokioIo::new)
        })
    }
}

async fn connect(policy: &AddressPolicy, uri: &Uri) -> Result<TcpStream, UpstreamError> {
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
    let mut addresses = resolve(policy, uri.host().unwrap_or_default(), port).await?;
    // The other family goes second, so that a network with broken IPv6 costs one head start.
    if let Some(other) = addresses.iter().position(|address| address.is_ipv4() != addresses[0].is_ipv4()) {
        addresses.swap(1, other);
    }
    let attempts = (0..).zip(addresses.into_iter().take(MAX_ADDRESSES)).map(|(rank, address)| {
        Box::pin(async move {
            if rank > 0 {
                tokio::time::sleep(STAGGER * rank).await;
            }
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true).map(|()| stream)
        })
    });
    select_ok(attempts).await.map(|(stream, _)| stream).map_err(|error| UpstreamError::NotSent(error.to_string()))
}
