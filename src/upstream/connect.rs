//! Opens connections. A name is resolved once, and only addresses that passed the policy are dialled.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use nix::errno::Errno;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::http1::{Http1Connection, Stream};
use super::resolver::Resolver;
use super::{AddressPolicy, Egress, Origin, Proxy, UpstreamError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one address is tried alone, before the next is tried in parallel (Happy Eyeballs, RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// Opens TCP connections to permitted addresses, directly or through the proxy.
pub struct Dialer {
    pub policy: AddressPolicy,
    pub proxy: Option<Proxy>,
    pub resolver: Resolver,
}

pub enum Negotiated {
    Http1(Box<Http1Connection>),
    Http2(Box<dyn Stream>),
}

pub struct Connector {
    dialer: Arc<Dialer>,
    /// Offers HTTP/2 and HTTP/1.1.
    tls: TlsConnector,
    http1_tls: TlsConnector,
}

fn not_sent(cause: impl ToString) -> UpstreamError {
    UpstreamError::NotSent(cause.to_string())
}

fn timed_out() -> UpstreamError {
    not_sent(format!(
        "no connection within {} s",
        CONNECT_TIMEOUT.as_secs()
    ))
}

fn connect_error(error: std::io::Error) -> UpstreamError {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE | Errno::ENFILE) => UpstreamError::NoSocket(error.to_string()),
        _ => not_sent(error),
    }
}

impl Connector {
    pub fn new(egress: &Egress) -> Self {
        let offering = |protocols: &[&[u8]]| {
            let mut tls = egress.tls.clone();
            tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(tls))
        };
        Self {
            dialer: Arc::clone(&egress.dialer),
            tls: offering(&[b"h2", b"http/1.1"]),
            http1_tls: offering(&[b"http/1.1"]),
        }
    }

    pub async fn open_http1(&self, origin: &Origin) -> Result<Box<Http1Connection>, UpstreamError> {
        let stream: Box<dyn Stream> = if origin.is_tls() {
            Box::new(self.open_tls(origin, &self.http1_tls).await?)
        } else {
            Box::new(self.open_tcp(origin).await?)
        };
        Ok(Http1Connection::new(origin.clone(), stream))
    }

    /// For an origin with TLS.
    pub async fn negotiate(&self, origin: &Origin) -> Result<Negotiated, UpstreamError> {
        let stream = Box::new(self.open_tls(origin, &self.tls).await?);
        let (_, session) = stream.get_ref();
        if session.alpn_protocol() == Some(b"h2") {
            return Ok(Negotiated::Http2(stream));
        }
        Ok(Negotiated::Http1(Http1Connection::new(
            origin.clone(),
            stream,
        )))
    }

    async fn open_tcp(&self, origin: &Origin) -> Result<TcpStream, UpstreamError> {
        let (host, port) = origin.address();
        let dial = timeout(CONNECT_TIMEOUT, self.dialer.dial(host, port));
        let result = dial.await.unwrap_or_else(|_| Err(timed_out()));
        result.inspect_err(|_| self.dialer.resolver.forget(host, port))
    }

    async fn open_tls(
        &self,
        origin: &Origin,
        tls: &TlsConnector,
    ) -> Result<TlsStream<TcpStream>, UpstreamError> {
        let (host, _) = origin.address();
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(not_sent)?;
        let stream = self.open_tcp(origin).await?;
        let handshake = timeout(CONNECT_TIMEOUT, tls.connect(name, stream));
        handshake.await.map_err(|_| timed_out())?.map_err(not_sent)
    }
}

impl Egress {
    /// Opens a connection, with TLS if the origin has that, and sends nothing.
    pub async fn try_connecting(&self, origin: &Origin) -> Result<(), UpstreamError> {
        Connector::new(self).open_http1(origin).await.map(drop)
    }

    pub fn policy(&self) -> &AddressPolicy {
        &self.dialer.policy
    }

    /// A bare connection, for a confined program.
    pub async fn connect(&self, address: SocketAddr) -> Result<TcpStream, UpstreamError> {
        if !self.policy().permits(address) {
            return Err(UpstreamError::Denied(address));
        }
        let connect = timeout(
            CONNECT_TIMEOUT,
            self.dialer.connect_after(Duration::ZERO, address),
        );
        connect
            .await
            .map_err(|_| timed_out())?
            .map_err(connect_error)
    }
}

impl Dialer {
    /// The addresses of `host` that the policy permits. The list is never empty.
    async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, UpstreamError> {
        let unresolved = |cause: &str| not_sent(format!("cannot resolve {host}: {cause}"));
        let found = self.resolver.resolve(host, port).await;
        let found = found.map_err(|cause| unresolved(&cause))?.into_iter();
        let (permitted, denied): (Vec<_>, Vec<_>) =
            found.partition(|address| self.policy.permits(*address));
        if !permitted.is_empty() {
            return Ok(permitted);
        }
        match denied.first() {
            Some(address) => Err(UpstreamError::Denied(*address)),
            None => Err(unresolved("it has no address")),
        }
    }

    async fn dial(&self, host: &str, port: u16) -> Result<TcpStream, UpstreamError> {
        let mut addresses = self.resolve(host, port).await?;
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
        let (stream, _other_attempts) = select_ok(attempts).await.map_err(connect_error)?;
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
