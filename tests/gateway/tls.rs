//! TLS on the listener and to upstreams. One gateway serves TLS, and its `/healthz` is another gateway's upstream.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, HandshakeKind, SupportedProtocolVersion, version};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use crate::support::*;

const SERIAL_NUMBER: u64 = 7;

pub type Authority = CertifiedIssuer<'static, KeyPair>;

pub fn authority(name: &str) -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Issues a certificate for `localhost`. Returns it and its key, as PEM.
pub fn issue(authority: &Authority) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
    params.serial_number = Some(SERIAL_NUMBER.into());
    let certificate = params.signed_by(&key, authority).unwrap();
    (certificate.pem(), key.serialize_pem())
}

/// Revokes all that [`issue`] has issued.
pub fn revocation_list(authority: &Authority) -> String {
    let revoked = rcgen::RevokedCertParams {
        serial_number: SERIAL_NUMBER.into(),
        revocation_time: rcgen::date_time_ymd(2020, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = rcgen::CertificateRevocationListParams {
        this_update: rcgen::date_time_ymd(2020, 1, 1),
        next_update: rcgen::date_time_ymd(2120, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: rcgen::KeyIdMethod::Sha256,
    };
    list.signed_by(authority).unwrap().pem().unwrap()
}

async fn serve(authority: &Authority) -> (Gateway, String) {
    let setup = Setup::new().await;
    let (certificate, key) = issue(authority);
    let certificate = save_with_bom(setup.folder.path(), "cert", &certificate);
    let key = save_with_bom(setup.folder.path(), "key", &key);
    let gateway = setup
        .flags(&["--tls-cert", &certificate, "--tls-key", &key])
        .start()
        .await;
    let url = gateway.url.replace("http://127.0.0.1", "https://localhost");
    (gateway, url)
}

fn trusting(authority: &Authority) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_der(authority.der()).unwrap()])
}

#[tokio::test]
async fn a_renewed_certificate_is_served_once_its_key_is_there_and_open_connections_stay() {
    let old = authority("old");
    let new = authority("new");
    let (gateway, url) = serve(&old).await;
    let version = async |client: &reqwest::Client| {
        let response = client.get(format!("{url}/healthz")).send().await;
        response.ok().map(|response| response.version())
    };
    let is_from = async |authority| {
        version(&trusting(authority).build().unwrap())
            .await
            .is_some()
    };
    let h2 = trusting(&old).build().unwrap();
    let h1 = trusting(&old).http1_only().build().unwrap();
    let both = [Some(http::Version::HTTP_2), Some(http::Version::HTTP_11)];
    assert_eq!([version(&h2).await, version(&h1).await], both);

    let (certificate, key) = issue(&new);
    save_with_bom(gateway.setup.folder.path(), "cert", &certificate);
    eventually("the mismatch is logged", async || {
        gateway.output().contains("keeping the TLS certificate")
    })
    .await;
    assert!(is_from(&old).await);
    assert!(!is_from(&new).await);
    save_with_bom(gateway.setup.folder.path(), "key", &key);
    eventually("the new one is served", async || is_from(&new).await).await;
    assert_eq!([version(&h2).await, version(&h1).await], both);
}

fn connector(authority: &Authority, version: &'static SupportedProtocolVersion) -> TlsConnector {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(authority.der().clone()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[version]);
    let config = builder
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    Arc::new(config).into()
}

/// Makes one request on a new connection.
async fn handshake(connector: &TlsConnector, gateway: &Gateway) -> HandshakeKind {
    let address = gateway.url.trim_start_matches("http://");
    let stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let name = "localhost".try_into().unwrap();
    let mut stream = connector.connect(name, stream).await.unwrap();
    stream
        .write_all(b"GET /healthz HTTP/1.0\r\n\r\n")
        .await
        .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert!(response.ends_with(r#"{"status":"ok"}"#), "{response}");
    stream.get_ref().1.handshake_kind().unwrap()
}

#[tokio::test]
async fn a_tls13_session_resumes_on_any_replica_with_the_same_certificate_and_a_tls12_one_does_not()
{
    use HandshakeKind::{Full, Resumed};

    let authority = authority("ca");
    let (first, _) = serve(&authority).await;
    let (other_certificate, _) = serve(&authority).await;
    let file = |name| first.setup.folder.path().join(name).display().to_string();
    let flags = ["--tls-cert", &file("cert"), "--tls-key", &file("key")];
    let second = Setup::on(&first.setup.database).flags(&flags).start().await;

    for (version, expected) in [
        (&version::TLS13, [Full, Resumed, Resumed, Full]),
        (&version::TLS12, [Full, Resumed, Full, Full]),
    ] {
        let connector = connector(&authority, version);
        let mut kinds = Vec::new();
        for gateway in [&first, &first, &second, &other_certificate] {
            kinds.push(handshake(&connector, gateway).await);
        }
        assert_eq!(kinds, expected);
    }
}

#[tokio::test]
async fn upstream_certificates_must_come_from_a_system_ca_or_the_configured_one() {
    let [system, private, stranger] = ["system", "private", "stranger"].map(authority);
    let setup = Setup::new().await;
    let roots = setup.folder.path().join("roots");
    let extra = save_with_bom(setup.folder.path(), "extra", &private.pem());
    std::fs::write(&roots, system.pem()).unwrap();
    let gateway = setup
        .variable("SSL_CERT_FILE", roots.display())
        .flags(&["--upstream-ca", &extra])
        .start()
        .await;
    let health = |url: &str| json!({"openapi": {"text": "openapi: 3.0.0\npaths: {'/{id}': {get: {operationId: get}}}"}, "base_url": url});
    let agent = gateway.connected(health("http://127.0.0.1:9")).await;
    let call = async |url: &str| {
        gateway
            .admin("PUT workspaces/acme/connections/api", health(url))
            .await;
        agent.get_item("healthz").await
    };
    for authority in [&system, &private] {
        let (_upstream, url) = serve(authority).await;
        assert_eq!(call(&url).await.text(), r#"{"status":"ok"}"#);
        let outcome = call(&url.replace("localhost", "127.0.0.1")).await;
        assert!(outcome.error_contains("certificate"));
    }
    let (_upstream, url) = serve(&stranger).await;
    assert!(call(&url).await.error_contains("certificate"));
}

#[tokio::test]
async fn the_cli_explains_how_to_trust_a_private_ca() {
    let [system, private] = ["system", "private"].map(authority);
    let (gateway, url) = serve(&private).await;
    let export = |trusted: &Authority| {
        let roots = gateway.setup.folder.path().join("roots");
        std::fs::write(&roots, trusted.pem()).unwrap();
        command()
            .args(["export", "--server", &url])
            .env("SSL_CERT_FILE", roots)
            .output()
            .unwrap()
    };
    let error = String::from_utf8(export(&system).stderr).unwrap();
    assert!(error.contains("set SSL_CERT_FILE"), "{error}");
    assert!(!error.contains("start it"), "{error}");
    assert!(export(&private).status.success());
}

#[test]
fn a_missing_or_invalid_postgres_root_certificate_is_named_in_the_error() {
    let folder = tempfile::tempdir().unwrap();
    let key = save_with_bom(
        folder.path(),
        "key",
        &KeyPair::generate().unwrap().serialize_pem(),
    );
    for file in [format!("{key}.missing"), key] {
        let url = format!("postgres://%2Fnowhere/db?sslmode=verify-full&sslrootcert={file}");
        let error = Setup::on(&Database { url }).startup_error();
        assert!(
            error.contains(&format!("cannot read PEM from {file}")),
            "{error}"
        );
    }
}
