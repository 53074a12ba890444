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
    let with_path = |error| PemError(file.to_owned(), error);
    let text = read_text(file).map_err(pem::Error::Io).map_err(with_path)?;
    parse(text.as_bytes()).map_err(with_path)
}

/// Parses all certificates in `text`. It is an error if there are none.
pub fn certificates(text: &[u8]) -> Result<Certificates, pem::Error> {
    let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        Err(pem::Error::NoItemsFound)
    } else {
        Ok(found)
    }
}

/// Loads the private certificate authorities that `url` trusts. `options` were parsed from `url`,
/// and are returned set up to trust the same authorities.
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
    // sqlx reads the file for each connection, so it picks up a renewed certificate. But it cannot
    // read a file with a byte order mark, so in that case it is given the decoded text.
    let is_plain = std::fs::read(&file).is_ok_and(|bytes| bytes == text);
    if is_plain {
        return Ok((options, roots));
    }
    Ok((options.ssl_root_cert_from_pem(text), roots))
}

/// The root certificate file that sqlx uses. sqlx has no getter for it, so this repeats its lookup.
fn root_file(url: &str) -> Option<PathBuf> {
    let url = url::Url::parse(url).ok()?;
    let named = url
        .query_pairs()
        .filter(|(key, _)| matches!(&**key, "sslrootcert" | "ssl-root-cert" | "ssl-ca"));
    let file = match named.last() {
        Some((_, file)) => file.into_owned(),
        None => std::env::var("PGSSLROOTCERT").ok()?,
    };
    Some(PathBuf::from(file))
}
