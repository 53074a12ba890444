//! What a URL's `sslmode`, `sslrootcert`, `sslcrl`, `sslcert`, `sslkey` and `channel_binding` mean to libpq.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

use crate::http::tls_provider;
use crate::store::pem::{self, Certificates};

pub struct TlsSettings {
    pub mode: PgSslMode,
    /// Whether each login must be bound to the TLS session.
    pub binds_channel: bool,
    /// `None` stands for the system's authorities.
    roots: Option<PathBuf>,
    revocations: Option<PathBuf>,
    /// The client's certificate and key.
    identity: Option<(PathBuf, PathBuf)>,
    /// Reading the system's authorities is slow, so that is done once.
    system: OnceLock<Arc<dyn ServerCertVerifier>>,
}

/// The file that the URL names, or else the variable, or else the default file if that exists.
fn file(url: &Url, keys: &[&str], variable: &str, default: &str) -> Option<PathBuf> {
    let pairs = url.query_pairs().filter(|(key, _)| keys.contains(&&**key));
    let in_url = pairs.last().map(|(_, file)| PathBuf::from(&*file));
    let named = in_url.or_else(|| std::env::var_os(variable).map(PathBuf::from));
    let default = || Some(dirs::home_dir()?.join(".postgresql").join(default));
    let named = named.filter(|file| !file.as_os_str().is_empty());
    named.or_else(|| default().filter(|file| file.exists()))
}

fn requires_channel_binding(url: &Url) -> io::Result<bool> {
    let pairs = url
        .query_pairs()
        .filter(|(key, _)| key == "channel_binding");
    let in_url = pairs.last().map(|(_, value)| value.into_owned());
    match in_url
        .or_else(|| std::env::var("PGCHANNELBINDING").ok())
        .as_deref()
    {
        Some("require") => Ok(true),
        None | Some("prefer" | "disable") => Ok(false),
        Some(other) => Err(io::Error::other(format!(
            "`channel_binding` is `require`, `prefer` or `disable`, and not `{other}`"
        ))),
    }
}

/// The changes to `url` with which PostgreSQL's own programs connect as toolgate does. `None` removes a parameter.
///
/// libpq knows no second spelling of a parameter, and trusts the system's authorities only if it is told to.
pub fn tls_parameters_for_libpq(url: &Url) -> io::Result<Vec<(&'static str, Option<String>)>> {
    let options = PgConnectOptions::from_url(url).map_err(io::Error::other)?;
    let settings = TlsSettings::new(url, options.get_ssl_mode())?;
    let text = |file: PathBuf| Some(file.to_string_lossy().into_owned());
    let mode = match settings.mode {
        PgSslMode::Disable => "disable",
        PgSslMode::Allow | PgSslMode::Prefer => "prefer",
        PgSslMode::Require => "require",
        PgSslMode::VerifyCa => "verify-ca",
        PgSslMode::VerifyFull => "verify-full",
    };
    let system = matches!(settings.mode, PgSslMode::VerifyFull).then(|| "system".to_owned());
    let mut parameters = vec![
        ("sslmode", Some(mode.to_owned())),
        ("sslrootcert", settings.roots.map_or(system, text)),
    ];
    if let Some((certificate, key)) = settings.identity {
        parameters.extend([("sslcert", text(certificate)), ("sslkey", text(key))]);
    }
    let second_spellings = ["ssl-mode", "ssl-root-cert", "ssl-ca", "ssl-cert", "ssl-key"];
    parameters.extend(second_spellings.map(|key| (key, None)));
    Ok(parameters)
}

impl TlsSettings {
    pub fn new(url: &Url, mut mode: PgSslMode) -> io::Result<Self> {
        let root_keys = ["sslrootcert", "ssl-root-cert", "ssl-ca"];
        let mut roots = file(url, &root_keys, "PGSSLROOTCERT", "root.crt");
        let names_system = roots.take_if(|file| file.as_os_str() == "system").is_some();
        // Anyone can get a certificate from the system's authorities, so with those only the host's name proves anything.
        match mode {
            PgSslMode::Disable => {}
            PgSslMode::VerifyCa if roots.is_none() => mode = PgSslMode::VerifyFull,
            _ if names_system => mode = PgSslMode::VerifyFull,
            // Both connect with or without TLS, and verify nothing.
            PgSslMode::Allow => mode = PgSslMode::Prefer,
            _ => {}
        }
        let certificate = file(url, &["sslcert", "ssl-cert"], "PGSSLCERT", "postgresql.crt");
        let key = file(url, &["sslkey", "ssl-key"], "PGSSLKEY", "postgresql.key");
        Ok(Self {
            mode,
            binds_channel: requires_channel_binding(url)?,
            roots,
            revocations: file(url, &["sslcrl"], "PGSSLCRL", "root.crl"),
            identity: certificate
                .map(|certificate| (certificate.clone(), key.unwrap_or(certificate))),
            system: OnceLock::new(),
        })
    }

    pub fn has_files(&self) -> bool {
        self.roots.is_some() || self.identity.is_some()
    }

    /// Reads the files each time, so that renewed ones are used from the next connection on.
    pub fn config(&self) -> io::Result<ClientConfig> {
        let verifier = Verifier {
            trust: self.trust()?,
            checks_name: matches!(self.mode, PgSslMode::VerifyFull),
            algorithms: tls_provider().signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = pem::read(certificate, pem::certificates).map_err(io::Error::other)?;
        let key = pem::read(key, PrivateKeyDer::from_pem_slice).map_err(io::Error::other)?;
        builder
            .with_client_auth_cert(chain, key)
            .map_err(io::Error::other)
    }

    fn verifier_of(&self, roots: &Certificates) -> io::Result<Arc<WebPkiServerVerifier>> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let mut lists = Vec::new();
        if let Some(file) = &self.revocations {
            let parse = |text: &[u8]| CertificateRevocationListDer::pem_slice_iter(text).collect();
            lists = pem::read(file, parse).map_err(io::Error::other)?;
            if lists.is_empty() {
                return Err(io::Error::other(format!(
                    "{} has no revocation list in PEM",
                    file.display()
                )));
            }
        }
        WebPkiServerVerifier::builder_with_provider(store.into(), tls_provider())
            .with_crls(lists)
            .build()
            .map_err(io::Error::other)
    }

    fn trust(&self) -> io::Result<Trust> {
        let verifies = match self.mode {
            PgSslMode::VerifyCa | PgSslMode::VerifyFull => true,
            PgSslMode::Require => self.roots.as_ref().is_some_and(|file| file.exists()),
            PgSslMode::Disable | PgSslMode::Allow | PgSslMode::Prefer => false,
        };
        if !verifies {
            return Ok(Trust::Anyone);
        }
        if let Some(file) = &self.roots {
            let roots = pem::read(file, pem::certificates).map_err(io::Error::other)?;
            let verifier = self.verifier_of(&roots)?;
            return Ok(Trust::Roots(roots, verifier));
        }
        if self.revocations.is_some() {
            return Err(io::Error::other(
                "`sslcrl` needs `sslrootcert`, with the authorities whose lists it has",
            ));
        }
        if let Some(system) = self.system.get() {
            return Ok(Trust::System(Arc::clone(system)));
        }
        let system =
            rustls_platform_verifier::Verifier::new(tls_provider()).map_err(io::Error::other)?;
        Ok(Trust::System(Arc::clone(
            self.system.get_or_init(|| Arc::new(system)),
        )))
    }
}

#[derive(Debug)]
enum Trust {
    Anyone,
    Roots(Certificates, Arc<WebPkiServerVerifier>),
    System(Arc<dyn ServerCertVerifier>),
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

type SignatureResult = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.trust {
            Trust::Anyone => {}
            // A self-signed certificate is its own root.
            Trust::Roots(roots, _) if roots.contains(certificate) => {}
            Trust::Roots(_, verifier) => {
                match verifier.verify_server_cert(certificate, intermediates, name, ocsp, now) {
                    // The name is the last thing that it checks. Whether that counts is decided below.
                    Ok(_)
                    | Err(rustls::Error::InvalidCertificate(
                        CertificateError::NotValidForNameContext { .. },
                    )) => {}
                    Err(error) => return Err(error),
                }
            }
            Trust::System(system) => {
                return system.verify_server_cert(certificate, intermediates, name, ocsp, now);
            }
        }
        if self.checks_name {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
