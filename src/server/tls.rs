//! TLS for the listeners, with a certificate that follows its files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::store::pem::{self, PemError};

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(transparent)]
    Pem(#[from] PemError),
    #[error("the TLS certificate and key cannot be used: {0}")]
    Unusable(rustls::Error),
}

#[derive(Debug)]
pub struct Identity {
    /// The certificate chain's and the key's.
    files: (PathBuf, PathBuf),
    current: ArcSwap<CertifiedKey>,
}

/// Fails unless the key is the certificate's, as it is not between the renewal of one file and of the other.
fn load((certificate, key): &(PathBuf, PathBuf)) -> Result<CertifiedKey, TlsError> {
    let chain = pem::read(certificate, pem::certificates)?;
    let key = pem::read(key, PrivateKeyDer::from_pem_slice)?;
    CertifiedKey::from_der(chain, key, &default_provider()).map_err(TlsError::Unusable)
}

impl Identity {
    pub fn read(files: (PathBuf, PathBuf)) -> Result<Arc<Self>, TlsError> {
        Ok(Arc::new(Self {
            current: ArcSwap::from_pointee(load(&files)?),
            files,
        }))
    }

    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor, TlsError> {
        let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(TlsError::Unusable)?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// Reads the files themselves, because a renewal may swap a link and keep the times.
    pub async fn follow_files(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let loaded = tokio::task::block_in_place(|| load(&self.files));
            let is_failing = loaded.is_err();
            match loaded {
                Ok(new) if new.cert != self.current.load().cert => {
                    self.current.store(Arc::new(new));
                    tracing::info!("serving a new TLS certificate");
                }
                Err(error) if !was_failing => {
                    tracing::warn!(%error, "keeping the TLS certificate that was read before")
                }
                _ => {}
            }
            was_failing = is_failing;
        }
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}
