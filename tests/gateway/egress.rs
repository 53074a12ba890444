//! The outbound proxy.

use std::sync::{Arc, Mutex};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn every_outbound_path_takes_the_proxy_and_only_to_addresses_that_the_policy_allows() {
    let tunnels = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&tunnels);
    let proxy = raw(move |mut client| {
        let seen = Arc::clone(&seen);
        async move {
            let head = read_head(&mut client).await;
            // It is `me:p@ss`.
            if !head.contains("proxy-authorization: Basic bWU6cEBzcw==") {
                return client
                    .write_all(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
                    .await
                    .unwrap();
            }
            let target = head
                .strip_prefix("CONNECT ")
                .unwrap()
                .split(' ')
                .next()
                .unwrap();
            seen.lock().unwrap().push(target.to_owned());
            let mut upstream = TcpStream::connect(target).await.unwrap();
            client
                .write_all(b"HTTP/1.1 200 Open\r\n\r\n")
                .await
                .unwrap();
            drop(tokio::io::copy_bidirectional(&mut client, &mut upstream).await);
        }
    })
    .await;
    let denied = Upstream::start_on("127.0.0.2", |_| answer(200, &[], "")).await;
    let away = denied.url.clone();
    let upstream = Upstream::start(move |request| match request.uri().path() {
        "/spec" => answer(200, &[], source("")["openapi"]["inline"].to_string()),
        "/token" => answer(
            200,
            &[],
            r#"{"access_token": "granted", "token_type": "Bearer"}"#,
        ),
        "/items/away" => answer(307, &[("location", &away)], ""),
        _ => answer(200, &[("connection", "close")], "ok"),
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
    assert_eq!(agent.get("1").await.text(), "ok");
    agent
        .call(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": "x"}),
        )
        .await
        .json();
    upstream.reaches(4).await;
    assert_eq!(
        (agent.get("away").await.code(), denied.count()),
        (json!("EGRESS_DENIED"), 0)
    );
    // Each request had a connection of its own, and the proxy was never given a name.
    let tunnels = tunnels.lock().unwrap().clone();
    assert!(
        tunnels.len() >= 5
            && upstream.count() == 5
            && tunnels.iter().all(|target| upstream.url.ends_with(target))
    );
    assert!(
        upstream
            .seen()
            .iter()
            .all(|request| !request.headers().contains_key("proxy-authorization"))
    );

    let wrong = Setup::on(&gateway.setup.database).variable(
        "TOOLGATE_EGRESS_PROXY",
        format!("http://me:hunter2@{proxy}"),
    );
    assert!(
        agent
            .at(&wrong.start().await)
            .get("1")
            .await
            .says("proxy failed: it answered 407")
    );
    let refusal = Setup::embedded()
        .variable("TOOLGATE_EGRESS_PROXY", "socks5://me:hunter2@127.0.0.1")
        .refusal();
    assert!(
        refusal.contains("--egress-proxy: expected http://") && !refusal.contains("hunter2"),
        "{refusal}"
    );
}
