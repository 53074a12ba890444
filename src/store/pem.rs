//! Certificates and keys in PEM files.

use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{self, PemObject};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::read_text;

pub type Certificates = Vec<CertificateDer<'static>>;

#[derive(Debug, thiserror::Error)]
#[error("cannot read PEM from {0}: {1}")]
pub struct PemError(PathBuf, pem::Error);

pub fn read<T>(
    file: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> Result<T, PemError> {
    let parsed = read_text(file)
        .map_err(pem::Error::Io)
        .and_then(|text| parse(text.as_bytes()));
    parsed.map_err(|error| PemError(file.to_owned(), error))
}

/// Never empty.
pub fn certificates(text: &[u8]) -> Result<Certificates, pem::Error> {
    let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        Err(pem::Error::NoItemsFound)
    } else {
        Ok(found)
    }
}

/// The private authorities that `url` trusts, and `options`, which were read from it, made to trust the same.
pub(super) fn with_roots(
    options: PgConnectOptions,
    url: &str,
) -> Result<(PgConnectOptions, Certificates), PemError> {
    let verifies = matches!(
        options.get_ssl_mode(),
        PgSslMode::VerifyCa | PgSslMode::VerifyFull
    );
    let Some(file) = root_file(url).filter(|_| verifies) else {
        return Ok((options, Vec::new()));
    };
    let (roots, text) = read(&file, |text| Ok((certificates(text)?, text.to_vec())))?;
    // sqlx reads the file for each connection, and so follows a renewal, but takes no byte order mark.
    let is_plain = std::fs::read(&file).is_ok_and(|bytes| bytes == text);
    Ok((
        if is_plain {
            options
        } else {
            options.ssl_root_cert_from_pem(text)
        },
        roots,
    ))
}

/// The one that sqlx takes, which it does not tell.
fn root_file(url: &str) -> Option<PathBuf> {
    let url = url::Url::parse(url).ok()?;
    let named = url
        .query_pairs()
        .filter(|(key, _)| matches!(&**key, "sslrootcert" | "ssl-root-cert" | "ssl-ca"));
    named
        .last()
        .map(|(_, file)| file.into_owned())
        .or_else(|| std::env::var("PGSSLROOTCERT").ok())
        .map(PathBuf::from)
}
