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
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::http1::Http1Connection;
use super::{AddressPolicy, Egress, Origin, Proxy, UpstreamError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one address is tried alone, before the next is tried in parallel (Happy Eyeballs, RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// Opens TCP connections to permitted addresses, directly or through the proxy.
pub struct Dialer {
    pub policy: AddressPolicy,
    pub proxy: Option<Proxy>,
}

/// The addresses of `host` that the policy permits. The list is never empty.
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
    if !permitted.is_empty() {
        return Ok(permitted);
    }
    match denied.first() {
        Some(address) => Err(UpstreamError::Denied(*address)),
        None => Err(unresolved(&"it has no address")),
    }
}

pub enum Conn {
    Http1(Box<Http1Connection>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

pub struct Connector {
    dialer: Arc<Dialer>,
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
            dialer: Arc::clone(&egress.dialer),
            tls: Arc::new(tls).into(),
        }
    }

    pub async fn open(&self, origin: &Origin) -> Result<Conn, UpstreamError> {
        let (host, port) = origin.address();
        let timed_out = |_| {
            not_sent(format!(
                "no connection within {} s",
                CONNECT_TIMEOUT.as_secs()
            ))
        };
        let stream = timeout(CONNECT_TIMEOUT, self.dialer.dial(host, port))
            .await
            .map_err(timed_out)??;
        if !origin.is_tls() {
            return Ok(Conn::Http1(Http1Connection::new(
                origin.clone(),
                Box::new(stream),
            )));
        }
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(not_sent)?;
        let stream = timeout(CONNECT_TIMEOUT, self.tls.connect(name, stream))
            .await
            .map_err(timed_out)?
            .map_err(not_sent)?;
        let (_, session) = stream.get_ref();
        if session.alpn_protocol() != Some(b"h2") {
            return Ok(Conn::Http1(Http1Connection::new(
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

impl Dialer {
    async fn dial(&self, host: &str, port: u16) -> Result<TcpStream, UpstreamError> {
        let mut addresses = resolve(&self.policy, host, port).await?;
        // An address of the other IP version goes second, so that broken IPv6 delays a connection by only one attempt.
        let is_first_ipv4 = addresses[0].is_ipv4();
        if let Some(other) = addresses
            .iter()
            .position(|address| address.is_ipv4() != is_first_ipv4)
        {
            addresses.swap(1, other);
        }
        addresses.truncate(MAX_ADDRESSES);
        let attempts = (0..)
            .zip(addresses)
            .map(|(rank, address)| Box::pin(self.connect_after(ATTEMPT_DELAY * rank, address)));
        let (stream, _other_attempts) = select_ok(attempts).await.map_err(not_sent)?;
        Ok(stream)
    }

    async fn connect_after(
        &self,
        delay: Duration,
        address: SocketAddr,
    ) -> std::io::Result<TcpStream> {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let stream = match &self.proxy {
            Some(proxy) => proxy.tunnel(address).await?,
            None => TcpStream::connect(address).await?,
        };
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}
