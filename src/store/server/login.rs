//! Logs in to PostgreSQL by password, and binds that to the TLS channel where the URL requires it.

use std::io;

use aws_lc_rs::digest::{SHA256, SHA384, SHA512, digest};
use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;
use rustls::pki_types::{AlgorithmIdentifier, alg_id};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Io;

pub const AUTHENTICATION: u8 = b'R';
pub const ERROR_RESPONSE: u8 = b'E';
const MAX_MESSAGE_LEN: u32 = 64 << 10;

// The requests in an authentication message.
pub const AUTH_OK: u32 = 0;
pub const AUTH_CLEARTEXT_PASSWORD: u32 = 3;
const AUTH_MD5_PASSWORD: u32 = 5;
const AUTH_SASL: u32 = 10;
const AUTH_SASL_CONTINUE: u32 = 11;
const AUTH_SASL_FINAL: u32 = 12;

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    /// With the body of the server's error message.
    #[error("the server refused the login")]
    Refused(Bytes),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Responds to the server's authentication requests until it accepts the login. With the server's `certificate`, only a
/// server that proves that it has both this certificate and the password is accepted.
pub async fn authenticate(
    server: &mut impl Io,
    user: &str,
    password: &[u8],
    certificate: Option<&[u8]>,
) -> Result<(), LoginError> {
    let (mechanism, binding) = match certificate {
        Some(certificate) => (
            SCRAM_SHA_256_PLUS,
            ChannelBinding::tls_server_end_point(end_point_hash(certificate)),
        ),
        None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    let mut scram = ScramSha256::new(password, binding);
    let mut needs_proof = certificate.is_some();
    loop {
        let kind = server.read_u8().await?;
        let mut body = read_body(server).await?;
        let request = match kind {
            ERROR_RESPONSE => return Err(LoginError::Refused(body)),
            AUTHENTICATION => body.try_get_u32().ok(),
            _ => None,
        };
        let mut out = BytesMut::new();
        match request {
            Some(AUTH_SASL) if memmem::find(&body, mechanism.as_bytes()).is_some() => {
                frontend::sasl_initial_response(mechanism, scram.message(), &mut out)?;
            }
            Some(AUTH_SASL_CONTINUE) => {
                scram.update(&body)?;
                frontend::sasl_response(scram.message(), &mut out)?;
            }
            Some(AUTH_SASL_FINAL) => {
                scram.finish(&body)?;
                needs_proof = false;
            }
            Some(AUTH_OK) if !needs_proof => return Ok(()),
            _ if certificate.is_some() => {
                let message = "`channel_binding=require` is set, and the server does not offer SCRAM with channel binding";
                return Err(io::Error::other(message).into());
            }
            Some(AUTH_CLEARTEXT_PASSWORD) => frontend::password_message(password, &mut out)?,
            Some(AUTH_MD5_PASSWORD) => {
                let salt = body.try_get_u32().map_err(io::Error::from)?;
                let hash = md5_hash(user.as_bytes(), password, salt.to_be_bytes());
                frontend::password_message(hash.as_bytes(), &mut out)?;
            }
            _ => {
                let message = "the server must let the roles tg_* log in by password";
                return Err(io::Error::other(message).into());
            }
        }
        server.write_all(&out).await?;
        server.flush().await?;
    }
}

/// Reads a message's length and what follows it, and no further.
pub async fn read_body(stream: &mut impl Io) -> io::Result<Bytes> {
    let len = stream.read_u32().await?;
    if !(4..=MAX_MESSAGE_LEN).contains(&len) {
        return Err(io::Error::other("a message of the login is malformed"));
    }
    let mut body = vec![0; len as usize - 4];
    stream.read_exact(&mut body).await?;
    Ok(body.into())
}

/// RFC 5929: the certificate's hash, by the function of its own signature if that is stronger than SHA-256.
fn end_point_hash(certificate: &[u8]) -> Vec<u8> {
    let names_any = |algorithms: [AlgorithmIdentifier; 3]| {
        let is_named =
            |algorithm: &AlgorithmIdentifier| memmem::find(certificate, algorithm).is_some();
        algorithms.iter().any(is_named)
    };
    let algorithm = if names_any([
        alg_id::ECDSA_SHA384,
        alg_id::RSA_PKCS1_SHA384,
        alg_id::RSA_PSS_SHA384,
    ]) {
        &SHA384
    } else if names_any([
        alg_id::ECDSA_SHA512,
        alg_id::RSA_PKCS1_SHA512,
        alg_id::RSA_PSS_SHA512,
    ]) {
        &SHA512
    } else {
        &SHA256
    };
    digest(algorithm, certificate).as_ref().to_vec()
}
