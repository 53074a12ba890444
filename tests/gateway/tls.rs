//! TLS on the listener and to upstreams. One gateway serves it, and its health check is another's upstream.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::*;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str) -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate for `localhost`, and its key.
fn issue(authority: &Authority) -> [String; 2] {
    let (key, params) = (
        KeyPair::generate().unwrap(),
        CertificateParams::new(["localhost".to_owned()]).unwrap(),
    );
    [
        params.signed_by(&key, authority).unwrap().pem(),
        key.serialize_pem(),
    ]
}

async fn serve(authority: &Authority) -> (Gateway, String) {
    let (setup, [certificate, key]) = (Setup::new().await, issue(authority));
    let (certificate, key) = (
        save(setup.folder.path(), "cert", &certificate),
        save(setup.folder.path(), "key", &key),
    );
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
    let (old, new) = (authority("old"), authority("new"));
    let (gateway, url) = serve(&old).await;
    let version = async |client: &reqwest::Client| {
        Some(
            client
                .get(format!("{url}/healthz"))
                .send()
                .await
                .ok()?
                .version(),
        )
    };
    let is_from = async |authority| {
        version(&trusting(authority).build().unwrap())
            .await
            .is_some()
    };
    let (h2, h1) = (
        trusting(&old).build().unwrap(),
        trusting(&old).http1_only().build().unwrap(),
    );
    let both = [Some(http::Version::HTTP_2), Some(http::Version::HTTP_11)];
    assert_eq!([version(&h2).await, version(&h1).await], both);

    let [certificate, key] = issue(&new);
    save(gateway.setup.folder.path(), "cert", &certificate);
    eventually("the mismatch is logged", async || {
        gateway.output().contains("keeping the TLS certificate")
    })
    .await;
    assert!(is_from(&old).await && !is_from(&new).await);
    save(gateway.setup.folder.path(), "key", &key);
    eventually("the new one is served", async || is_from(&new).await).await;
    assert_eq!([version(&h2).await, version(&h1).await], both);
}

#[tokio::test]
async fn upstreams_are_trusted_by_the_systems_authorities_and_a_private_one_and_no_other() {
    let [system, private, stranger] = ["system", "private", "stranger"].map(authority);
    let setup = Setup::new().await;
    let (roots, extra) = (
        setup.folder.path().join("roots"),
        save(setup.folder.path(), "extra", &private.pem()),
    );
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
        agent.get("healthz").await
    };
    for authority in [&system, &private] {
        let (_upstream, url) = serve(authority).await;
        assert_eq!(call(&url).await.text(), r#"{"status":"ok"}"#);
        assert!(
            call(&url.replace("localhost", "127.0.0.1"))
                .await
                .says("certificate")
        );
    }
    assert!(call(&serve(&stranger).await.1).await.says("certificate"));
}

#[tokio::test]
async fn a_command_says_how_to_trust_a_private_authority_and_that_works() {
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
    let refusal = String::from_utf8(export(&system).stderr).unwrap();
    assert!(
        refusal.contains("set SSL_CERT_FILE") && !refusal.contains("start it"),
        "{refusal}"
    );
    assert!(export(&private).status.success());
}

#[test]
fn a_root_file_for_postgresql_that_is_missing_or_holds_no_certificate_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let key = save(
        folder.path(),
        "key",
        &KeyPair::generate().unwrap().serialize_pem(),
    );
    for file in [format!("{key}.missing"), key] {
        let url = format!("postgres://%2Fnowhere/db?sslmode=verify-full&sslrootcert={file}");
        let refusal = Setup::on(&Database { url }).refusal();
        assert!(
            refusal.contains(&format!("cannot read PEM from {file}")),
            "{refusal}"
        );
    }
}
