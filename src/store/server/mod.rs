//! Opens connections to the server that `DATABASE_URL` names, for sqlx and for workspaces' roles alike.

mod login;
mod relay;
mod tls;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::{CertificateDer, ServerName};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use url::Url;

pub use login::LoginError;
use tls::TlsSettings;
pub use tls::tls_parameters_for_libpq;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Io for T {}

pub struct Server {
    /// The name that its certificate has.
    host: String,
    /// What is dialled: `hostaddr`, or else the host.
    address: String,
    port: u16,
    socket: Option<PathBuf>,
    tls: TlsSettings,
}

/// A connection on which nobody has logged in yet.
struct Dialled {
    stream: Box<dyn Io>,
    /// The server's. `None` without TLS.
    certificate: Option<CertificateDer<'static>>,
}

impl Dialled {
    fn plain(stream: impl Io + 'static) -> Self {
        Self {
            stream: Box::new(stream),
            certificate: None,
        }
    }
}

impl Server {
    /// `options` were parsed from `url`.
    pub(super) fn new(options: &PgConnectOptions, url: &Url) -> io::Result<Self> {
        let host = options.get_host().trim_matches(['[', ']']);
        let port = options.get_port();
        let socket_folder = match options.get_socket() {
            Some(folder) => Some(folder.as_path()),
            None if host.starts_with('/') => Some(Path::new(host)),
            None => None,
        };
        let address = url.query_pairs().find(|(key, _)| key == "hostaddr");
        Ok(Self {
            host: host.to_owned(),
            address: address.map_or(host.into(), |(_, address)| address).into(),
            port,
            socket: socket_folder.map(|folder| folder.join(format!(".s.PGSQL.{port}"))),
            tls: TlsSettings::new(url, options.get_ssl_mode())?,
        })
    }

    fn tries_tls(&self) -> bool {
        self.socket.is_none() && !matches!(self.tls.mode, PgSslMode::Disable)
    }

    /// The options with which sqlx reaches this server.
    ///
    /// sqlx reads certificate files only once, and trusts the system's authorities beside them. It takes no TLS config and
    /// no socket from outside, and has no channel binding. So where there are such files, or that is required, it connects to a
    /// relay that dials for it.
    pub(super) fn for_sqlx(
        self: &Arc<Self>,
        options: PgConnectOptions,
    ) -> io::Result<PgConnectOptions> {
        if self.tls.has_files() && !matches!(self.tls.mode, PgSslMode::Disable) {
            // So that a file that cannot be used is reported at the start.
            self.tls.config()?;
        }
        if self.tls.binds_channel {
            return self.through_relay(options);
        }
        if self.socket.is_some() {
            return Ok(options.ssl_mode(PgSslMode::Disable));
        }
        if !self.tries_tls() || !self.tls.has_files() {
            let has_system_roots = self.tries_tls()
                && !matches!(self.tls.mode, PgSslMode::Prefer | PgSslMode::Require);
            // Otherwise sqlx would take `sslrootcert=system` for a file.
            let options = if has_system_roots {
                options.ssl_root_cert_from_pem(Vec::new())
            } else {
                options
            };
            return Ok(options.ssl_mode(self.tls.mode));
        }
        self.through_relay(options)
    }

    fn through_relay(self: &Arc<Self>, options: PgConnectOptions) -> io::Result<PgConnectOptions> {
        let folder = relay::start(Arc::clone(self))?;
        Ok(options.socket(folder).ssl_mode(PgSslMode::Disable))
    }

    /// Sends the message `startup`, which names `user`. The connection is returned once the server has accepted the password.
    pub async fn log_in(
        &self,
        startup: &[u8],
        user: &str,
        password: &[u8],
    ) -> Result<Box<dyn Io>, LoginError> {
        let Dialled {
            mut stream,
            certificate,
        } = self.dial().await?;
        if self.tls.binds_channel && certificate.is_none() {
            return Err(io::Error::other(
                "`channel_binding=require` is set, and the connection has no TLS",
            )
            .into());
        }
        stream.write_all(startup).await?;
        stream.flush().await?;
        let bound_to = certificate.as_deref().filter(|_| self.tls.binds_channel);
        login::authenticate(&mut stream, user, password, bound_to).await?;
        Ok(stream)
    }

    async fn dial(&self) -> io::Result<Dialled> {
        if let Some(socket) = &self.socket {
            return Ok(Dialled::plain(UnixStream::connect(socket).await?));
        }
        let mut stream = TcpStream::connect((&*self.address, self.port)).await?;
        stream.set_nodelay(true)?;
        if !self.tries_tls() {
            return Ok(Dialled::plain(stream));
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        stream.write_all(&request).await?;
        match stream.read_u8().await? {
            b'S' => {
                let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
                let connector = TlsConnector::from(Arc::new(self.tls.config()?));
                let stream = connector.connect(name, stream).await?;
                let chain = stream.get_ref().1.peer_certificates();
                Ok(Dialled {
                    certificate: chain.and_then(<[_]>::first).cloned(),
                    stream: Box::new(stream),
                })
            }
            _ if matches!(self.tls.mode, PgSslMode::Prefer) => Ok(Dialled::plain(stream)),
            _ => Err(io::Error::other("the server offers no TLS")),
        }
    }
}
