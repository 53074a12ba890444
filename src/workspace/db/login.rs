//! Reaches the server that `DATABASE_URL` names, as a workspace's role.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::DbError;
use super::error::SqlError;
use super::wire::{Io, PgConn, malformed};

/// Sent at each login, where they outrank any default that a role has set for itself.
const SETTINGS: [(&str, &str); 13] = [
    ("application_name", "toolgate workspace"),
    ("client_encoding", "UTF8"),
    ("client_min_messages", "error"),
    ("client_connection_check_interval", "1s"),
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "iso_8601"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    // Compiling cannot be interrupted.
    ("jit", "off"),
];

pub struct Server {
    host: String,
    port: u16,
    socket: Option<PathBuf>,
    tls: Option<TlsConnector>,
    needs_tls: bool,
}

impl Server {
    /// With the `sslmode` of `options`, trusting `roots` beside the system's.
    pub fn new(options: &PgConnectOptions, roots: &[CertificateDer<'static>]) -> io::Result<Self> {
        let (mode, host) = (options.get_ssl_mode(), options.get_host());
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier: Arc<dyn ServerCertVerifier> = match mode {
            PgSslMode::VerifyCa | PgSslMode::VerifyFull => {
                let roots = roots.iter().cloned();
                let verifier = rustls_platform_verifier::Verifier::new_with_extra_roots(
                    roots,
                    Arc::clone(&provider),
                );
                Arc::new(verifier.map_err(io::Error::other)?)
            }
            _ => Arc::new(AnyServer(provider.signature_verification_algorithms)),
        };
        let tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?;
        let tls = Arc::new(
            tls.dangerous()
                .with_custom_certificate_verifier(verifier)
                .with_no_client_auth(),
        );
        let folder = options
            .get_socket()
            .cloned()
            .or_else(|| host.starts_with('/').then(|| host.into()));
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: options.get_port(),
            socket: folder.map(|folder| folder.join(format!(".s.PGSQL.{}", options.get_port()))),
            tls: (!matches!(mode, PgSslMode::Disable | PgSslMode::Allow)).then(|| tls.into()),
            needs_tls: !matches!(mode, PgSslMode::Prefer),
        })
    }

    async fn dial(&self) -> io::Result<Box<dyn Io>> {
        if let Some(socket) = &self.socket {
            return Ok(Box::new(UnixStream::connect(socket).await?));
        }
        let mut stream = TcpStream::connect((&*self.host, self.port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(Box::new(stream));
        };
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        stream.write_all(&request).await?;
        match stream.read_u8().await? {
            b'S' => Ok(Box::new(
                tls.connect(
                    ServerName::try_from(self.host.clone()).map_err(io::Error::other)?,
                    stream,
                )
                .await?,
            )),
            _ if self.needs_tls => Err(io::Error::other("the server offers no TLS")),
            _ => Ok(Box::new(stream)),
        }
    }

    pub async fn log_in(
        &self,
        database: &str,
        user: &str,
        password: &str,
        settings: &[(&str, &str)],
    ) -> Result<PgConn, DbError> {
        let mut wire = PgConn::new(self.dial().await?);
        let parameters: Vec<_> = [("user", user), ("database", database)]
            .iter()
            .chain(&SETTINGS)
            .chain(settings)
            .copied()
            .collect();
        wire.send(|out| frontend::startup_message(parameters, out))
            .await?;
        let mut scram = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        loop {
            let (kind, mut body) = wire.receive().await?;
            if kind == b'E' {
                return Err(DbError::Sql(SqlError::read(&body)));
            }
            match (kind, body.try_get_u32().ok()) {
                (b'R', Some(0)) => break,
                (b'R', Some(3)) => {
                    wire.send(|out| frontend::password_message(password.as_bytes(), out))
                        .await?
                }
                (b'R', Some(5)) => {
                    let hash = md5_hash(
                        user.as_bytes(),
                        password.as_bytes(),
                        *body.first_chunk().ok_or_else(malformed)?,
                    );
                    wire.send(|out| frontend::password_message(hash.as_bytes(), out))
                        .await?;
                }
                (b'R', Some(10)) => {
                    wire.send(|out| {
                        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                    })
                    .await?
                }
                (b'R', Some(11)) => {
                    scram.update(&body)?;
                    wire.send(|out| frontend::sasl_response(scram.message(), out))
                        .await?;
                }
                (b'R', Some(12)) => scram.finish(&body)?,
                _ => {
                    return Err(io::Error::other(
                        "the server must let the roles tg_* log in by password",
                    )
                    .into());
                }
            }
        }
        let mut pid = 0;
        wire.answers(|kind, mut body| {
            if kind == b'K' {
                pid = body.try_get_i32()?;
            }
            Ok(true)
        })
        .await?;
        wire.pid = pid;
        Ok(wire)
    }
}

/// What `sslmode=prefer` and `require` mean: encrypted, to whoever answers.
#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls12_signature(message, by, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls13_signature(message, by, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
