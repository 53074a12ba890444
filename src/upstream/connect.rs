//! Opens connections. A name is resolved once, and only addresses that passed the policy are dialled.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_ok;
use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::http1::Connection;
use super::{AddressPolicy, Egress, Origin, Proxy, UpstreamError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The head start that each address gets before the next is tried beside it (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub struct Route {
    pub policy: AddressPolicy,
    pub proxy: Option<Proxy>,
}

/// Never empty.
async fn resolve(
    policy: &AddressPolicy,
    host: &str,
    port: u16,
) -> Result<Vec<SocketAddr>, UpstreamError> {
    let unresolved = |cause: &dyn std::fmt::Display| {
        UpstreamError::NotSent(format!("cannot resolve {host}: {cause}"))
    };
    let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port))
        .await
        .map_err(|error| unresolved(&error))?;
    let (permitted, denied): (Vec<_>, Vec<_>) = found.partition(|address| policy.permits(*address));
    match denied.first() {
        _ if !permitted.is_empty() => Ok(permitted),
        Some(address) => Err(UpstreamError::Denied(*address)),
        None => Err(unresolved(&"it has no address")),
    }
}

pub enum Conn {
    Http1(Box<Connection>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

pub struct Connector {
    route: Arc<Route>,
    tls: TlsConnector,
}

fn not_sent(cause: impl ToString) -> UpstreamError {
    UpstreamError::NotSent(cause.to_string())
}

impl Connector {
    pub fn new(egress: &Egress) -> Self {
        let mut tls = egress.tls.clone();
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Self {
            route: Arc::clone(&egress.route),
            tls: Arc::new(tls).into(),
        }
    }

    pub async fn open(&self, origin: &Origin) -> Result<Conn, UpstreamError> {
        let (host, port) = origin.address();
        let late = |_| {
            not_sent(format!(
                "no connection within {} s",
                CONNECT_TIMEOUT.as_secs()
            ))
        };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, dial(&self.route, host, port))
            .await
            .map_err(late)??;
        if !origin.is_tls() {
            return Ok(Conn::Http1(Connection::new(
                origin.clone(),
                Box::new(stream),
            )));
        }
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(not_sent)?;
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, self.tls.connect(name, stream))
            .await
            .map_err(late)?
            .map_err(not_sent)?;
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            return Ok(Conn::Http1(Connection::new(
                origin.clone(),
                Box::new(stream),
            )));
        }
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .map_err(not_sent)?;
        tokio::spawn(connection);
        Ok(Conn::Http2(sender))
    }
}

async fn dial(
    Route { policy, proxy }: &Route,
    host: &str,
    port: u16,
) -> Result<TcpStream, UpstreamError> {
    let mut addresses = resolve(policy, host, port).await?;
    // The other family goes second, so that a network with broken IPv6 costs one head start.
    if let Some(other) = addresses
        .iter()
        .position(|address| address.is_ipv4() != addresses[0].is_ipv4())
    {
        addresses.swap(1, other);
    }
    let attempts = (0..)
        .zip(addresses.into_iter().take(MAX_ADDRESSES))
        .map(|(rank, address)| {
            Box::pin(async move {
                if rank > 0 {
                    tokio::time::sleep(STAGGER * rank).await;
                }
                let stream = match proxy {
                    Some(proxy) => proxy.tunnel(address).await?,
                    None => TcpStream::connect(address).await?,
                };
                stream.set_nodelay(true).map(|()| stream)
            })
        });
    select_ok(attempts)
        .await
        .map(|(stream, _)| stream)
        .map_err(not_sent)
}
