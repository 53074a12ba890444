//! A self-signed certificate for a mock on 127.0.0.1.

use std::sync::Arc;

use rustls::ServerConfig;
use tokio_rustls::TlsAcceptor;

use super::{Setup, save_with_bom};

pub struct Certificate {
    pub acceptor: TlsAcceptor,
    pem: String,
}

impl Certificate {
    /// `protocol` is the one that ALPN offers.
    pub fn new(protocol: &str) -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let key = issued.signing_key.serialize_der().try_into().unwrap();
        let mut tls = builder
            .with_no_client_auth()
            .with_single_cert(vec![issued.cert.der().clone()], key)
            .unwrap();
        tls.alpn_protocols = vec![protocol.into()];
        Self {
            acceptor: TlsAcceptor::from(Arc::new(tls)),
            pem: issued.cert.pem(),
        }
    }

    pub fn trusted_by(&self, setup: Setup) -> Setup {
        let file = save_with_bom(setup.folder.path(), "upstream.pem", &self.pem);
        setup.flags(&["--upstream-ca", &file])
    }

    /// Puts TLS in front of the server at `url`. Returns its new URL.
    pub async fn serve(&self, url: &str) -> String {
        let acceptor = self.acceptor.clone();
        let target = url.replace("http://", "");
        let address = super::raw_upstream(move |stream| {
            let accept = acceptor.accept(stream);
            let target = target.clone();
            async move {
                let mut client = accept.await.unwrap();
                let mut server = tokio::net::TcpStream::connect(target).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        });
        format!("https://{}", address.await)
    }
}
