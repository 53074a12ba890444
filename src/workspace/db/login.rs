//! Connects and logs in to the server that `DATABASE_URL` names, as one of a workspace's roles.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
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
use super::wire::{Io, PgConn, backend, malformed};

/// Sent at each login. Startup settings override any default that a role has set for itself.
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
    // JIT compilation cannot be interrupted.
    ("jit", "off"),
];

// The requests in an authentication message.
const AUTH_OK: u32 = 0;
const AUTH_CLEARTEXT_PASSWORD: u32 = 3;
const AUTH_MD5_PASSWORD: u32 = 5;
const AUTH_SASL: u32 = 10;
const AUTH_SASL_CONTINUE: u32 = 11;
const AUTH_SASL_FINAL: u32 = 12;

pub struct Server {
    host: String,
    port: u16,
    socket: Option<PathBuf>,
    tls: Option<TlsConnector>,
    needs_tls: bool,
}

impl Server {
    /// Uses the `sslmode` of `options`, and trusts `roots` as well as the system's authorities.
    pub fn new(options: &PgConnectOptions, roots: &[CertificateDer<'static>]) -> io::Result<Self> {
        let mode = options.get_ssl_mode();
        let host = options.get_host();
        let port = options.get_port();
        let tls_config = tls_config(mode, roots)?;
        let tls = match mode {
            PgSslMode::Disable | PgSslMode::Allow => None,
            _ => Some(TlsConnector::from(Arc::new(tls_config))),
        };
        let socket_folder = match options.get_socket() {
            Some(folder) => Some(folder.as_path()),
            None if host.starts_with('/') => Some(Path::new(host)),
            None => None,
        };
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            socket: socket_folder.map(|folder| folder.join(format!(".s.PGSQL.{port}"))),
            tls,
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
            b'S' => {
                let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
                let stream = tls.connect(name, stream).await?;
                Ok(Box::new(stream))
            }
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
        let mut conn = PgConn::new(self.dial().await?);
        let parameters: Vec<_> = [("user", user), ("database", database)]
            .iter()
            .chain(&SETTINGS)
            .chain(settings)
            .copied()
            .collect();
        conn.send(|out| frontend::startup_message(parameters, out))
            .await?;
        authenticate(&mut conn, user, password).await?;

        let mut pid = 0;
        conn.read_until_ready(|kind, mut body| {
            if kind == backend::BACKEND_KEY_DATA {
                pid = body.try_get_i32()?;
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
        conn.pid = pid;
        Ok(conn)
    }
}

/// Responds to the server's authentication requests until it accepts the login.
async fn authenticate(conn: &mut PgConn, user: &str, password: &str) -> Result<(), DbError> {
    let password = password.as_bytes();
    let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
    loop {
        let (kind, mut body) = conn.receive().await?;
        let request = match kind {
            backend::ERROR_RESPONSE => return Err(DbError::Sql(SqlError::read(&body))),
            backend::AUTHENTICATION => body.try_get_u32().ok(),
            _ => None,
        };
        match request {
            Some(AUTH_OK) => return Ok(()),
            Some(AUTH_CLEARTEXT_PASSWORD) => {
                conn.send(|out| frontend::password_message(password, out))
                    .await?;
            }
            Some(AUTH_MD5_PASSWORD) => {
                let salt = *body.first_chunk().ok_or_else(malformed)?;
                let hash = md5_hash(user.as_bytes(), password, salt);
                conn.send(|out| frontend::password_message(hash.as_bytes(), out))
                    .await?;
            }
            Some(AUTH_SASL) => {
                conn.send(|out| {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                })
                .await?;
            }
            Some(AUTH_SASL_CONTINUE) => {
                scram.update(&body)?;
                conn.send(|out| frontend::sasl_response(scram.message(), out))
                    .await?;
            }
            Some(AUTH_SASL_FINAL) => scram.finish(&body)?,
            _ => {
                let message = "the server must let the roles tg_* log in by password";
                return Err(io::Error::other(message).into());
            }
        }
    }
}

fn tls_config(mode: PgSslMode, roots: &[CertificateDer<'static>]) -> io::Result<ClientConfig> {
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
        _ => Arc::new(AcceptAnyCertificate(
            provider.signature_verification_algorithms,
        )),
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    Ok(builder
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth())
}

/// Implements `sslmode=prefer` and `require`, which encrypt the connection but do not verify the
/// server's identity.
#[derive(Debug)]
struct AcceptAnyCertificate(WebPkiSupportedAlgorithms);

type SignatureResult = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for AcceptAnyCertificate {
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
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
