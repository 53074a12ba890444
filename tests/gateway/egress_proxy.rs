//! The outbound proxy.

use std::sync::{Arc, Mutex};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

/// Serves one CONNECT request, and records its target in `tunnels`.
async fn serve_tunnel(mut client: TcpStream, tunnels: Arc<Mutex<Vec<String>>>) {
    let head = read_head(&mut client).await;
    // The credentials are `me:p@ss`.
    if !head.contains("proxy-authorization: Basic bWU6cEBzcw==") {
        let challenge = b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n";
        client.write_all(challenge).await.unwrap();
        return;
    }
    let after_method = head.strip_prefix("CONNECT ").unwrap();
    let target = after_method.split(' ').next().unwrap();
    tunnels.lock().unwrap().push(target.to_owned());
    let mut upstream = TcpStream::connect(target).await.unwrap();
    client
        .write_all(b"HTTP/1.1 200 Open\r\n\r\n")
        .await
        .unwrap();
    let _ = tokio::io::copy_bidirectional(&mut client, &mut upstream).await;
}

#[tokio::test]
async fn every_outbound_request_uses_the_proxy_and_obeys_the_address_policy() {
    let tunnels = Arc::new(Mutex::new(Vec::new()));
    let shared = Arc::clone(&tunnels);
    let proxy = raw_upstream(move |client| serve_tunnel(client, Arc::clone(&shared))).await;
    let denied = Upstream::start_on("127.0.0.2", |_| respond(200, &[], "")).await;
    let away = denied.url.clone();
    let upstream = Upstream::start(move |request| match request.uri().path() {
        "/spec" => respond(200, &[], source("")["openapi"]["inline"].to_string()),
        "/token" => respond(
            200,
            &[],
            r#"{"access_token": "granted", "token_type": "Bearer"}"#,
        ),
        "/items/away" => respond(307, &[("location", &away)], ""),
        _ => respond(200, &[("connection", "close")], "ok"),
    })
    .await;

    let url = upstream.url.replace("127.0.0.1", "localhost");
    let gateway = Setup::new()
        .await
        .variable("TOOLGATE_EGRESS_PROXY", format!("http://me:p%40ss@{proxy}"))
        .start()
        .await;
    let auth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "hush-hush", "token_url": format!("{url}/token")});
    let agent = gateway
        .connected(
            json!({"openapi": {"url": format!("{url}/spec")}, "base_url": url, "auth": auth}),
        )
        .await;
    gateway
        .admin(
            "PUT workspaces/acme/webhooks/ops",
            json!({"url": format!("{url}/hook"), "events": ["agent.message"]}),
        )
        .await;
    assert_eq!(agent.get_item("1").await.text(), "ok");
    agent
        .call(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": "x"}),
        )
        .await
        .assert_success();
    upstream.wait_for_requests(4).await;
    assert_eq!(agent.get_item("away").await.error_code(), "EGRESS_DENIED");
    assert_eq!(denied.count(), 0);
    // Each request had its own tunnel, and the proxy was given resolved addresses, never a host name.
    let tunnels = tunnels.lock().unwrap().clone();
    assert!(tunnels.len() >= 5);
    assert_eq!(upstream.count(), 5);
    assert!(tunnels.iter().all(|target| upstream.url.ends_with(target)));
    for request in upstream.requests() {
        assert!(!request.headers().contains_key("proxy-authorization"));
    }

    let wrong_password = Setup::on(&gateway.setup.database)
        .variable(
            "TOOLGATE_EGRESS_PROXY",
            format!("http://me:hunter2@{proxy}"),
        )
        .start()
        .await;
    let outcome = agent.at(&wrong_password).get_item("1").await;
    assert!(outcome.error_contains("proxy failed: it answered 407"));
    drop(wrong_password);

    let error = Setup::embedded()
        .variable("TOOLGATE_EGRESS_PROXY", "socks5://me:hunter2@127.0.0.1")
        .startup_error();
    assert!(
        error.contains("--egress-proxy: expected http://"),
        "{error}"
    );
    assert!(!error.contains("hunter2"), "{error}");
}
