//! Outbound requests. Every one of them goes through the address policy.

mod client;
mod connect;
mod credential;
mod decoding;
mod fetch;
mod http1;
mod http2;
pub mod oauth;
mod origin;
mod policy;
mod pool;
mod proxy;
mod redactor;
mod redirect;
mod reply;
mod resolver;
mod webhook_body;
mod webhook_dispatcher;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls_platform_verifier::Verifier;

pub use client::Client;
pub use credential::{Credential, Placement};
pub use decoding::{MAX_COMPRESSION_RATIO, StreamDecoder};
pub use origin::Origin;
pub use policy::{AddressPolicy, Rule, parse_network};
pub use pool::ResponseBody;
pub use proxy::Proxy;
pub use redactor::Redactor;
pub use redirect::{RedirectPolicy, Redirects};
pub use reply::{MAX_REPLY_LEN, Reply, read_reply};
pub use webhook_dispatcher::WebhookDispatcher;

use crate::http::tls_provider;
use crate::mcp::{Delivery, Failure, FailureCode};
use connect::Dialer;

/// What all outbound requests share: the address policy, the proxy and the TLS settings.
#[derive(Clone)]
pub struct Egress {
    dialer: Arc<Dialer>,
    tls: ClientConfig,
}

impl Egress {
    /// Upstreams' certificates are checked against `extra_roots`, and the system's or those of `SSL_CERT_FILE`.
    pub fn new(
        policy: AddressPolicy,
        proxy: Option<Proxy>,
        extra_roots: Vec<CertificateDer<'static>>,
    ) -> Result<Self, rustls::Error> {
        let provider = tls_provider();
        let has_extra_roots = !extra_roots.is_empty();
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?;
        let tls = match Verifier::new_with_extra_roots(extra_roots, provider) {
            Ok(verifier) => builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier)),
            Err(error) if has_extra_roots => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "found no root certificates, so no HTTPS upstream will be trusted");
                builder.with_root_certificates(rustls::RootCertStore::empty())
            }
        };
        Ok(Self {
            dialer: Arc::new(Dialer {
                policy,
                proxy,
                resolver: Default::default(),
            }),
            tls: tls.with_no_client_auth(),
        })
    }
}

/// Whether any byte of a call's request may have been sent. While it is unset, the upstream cannot have acted.
#[derive(Default)]
pub struct SendFlag(AtomicBool);

impl SendFlag {
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn set(&self, is_sent: bool) {
        self.0.store(is_sent, Relaxed);
    }
}

/// No variant contains a URL's path or query, which can carry a credential.
#[derive(Debug, Clone, thiserror::Error)]
pub enum UpstreamError {
    #[error("the address policy does not allow {0}; the operator can allow it with --allow-egress")]
    Denied(SocketAddr),
    #[error("cannot connect to the upstream: {0}")]
    NotSent(String),
    /// toolgate itself lacks what a connection needs, such as a file descriptor.
    #[error("cannot connect to the upstream: {0}")]
    NoSocket(String),
    #[error("the connection to the upstream broke ({0}); it may have acted on the request")]
    Broken(String),
    #[error("the upstream did not finish answering within {0} s; it may have acted on the request")]
    Timeout(u64),
    #[error("the request could not be started within {0} s; nothing was sent")]
    TimeoutUnsent(u64),
    #[error("the upstream's answer is larger than the limit of {0} MB; ask for less")]
    TooLarge(usize),
    #[error(
        "too many large answers are in flight to take this one; the upstream has acted on the request"
    )]
    NoRoom(http::StatusCode),
    #[error("the upstream's answer cannot be used: {0}")]
    Unusable(String),
    #[error("the upstream redirects more than {0} times")]
    TooManyRedirects(usize),
}

impl UpstreamError {
    pub fn timeout(limit: Duration, sent: &SendFlag) -> Self {
        if sent.get() {
            Self::Timeout(limit.as_secs())
        } else {
            Self::TimeoutUnsent(limit.as_secs())
        }
    }
}

impl From<UpstreamError> for Failure {
    fn from(error: UpstreamError) -> Self {
        let code = match error {
            UpstreamError::Denied(_) => FailureCode::EgressDenied,
            UpstreamError::NotSent(_) | UpstreamError::NoSocket(_) | UpstreamError::Broken(_) => {
                FailureCode::UpstreamUnavailable
            }
            UpstreamError::Timeout(_) | UpstreamError::TimeoutUnsent(_) => FailureCode::Timeout,
            UpstreamError::NoRoom(_) => FailureCode::Unavailable,
            UpstreamError::TooLarge(_)
            | UpstreamError::Unusable(_)
            | UpstreamError::TooManyRedirects(_) => FailureCode::UpstreamError,
        };
        let mut failure = Self::new(code, error.to_string());
        if matches!(error, UpstreamError::NoRoom(status) if status.is_success()) {
            failure.delivery = Delivery::Succeeded;
        }
        // The message of `Unusable` can quote a response's body, so it must not be logged.
        if matches!(error, UpstreamError::Unusable(_)) {
            failure
        } else {
            failure.loggable()
        }
    }
}
