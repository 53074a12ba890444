//! Background work with two replicas, and one replica's shutdown. Other files race calls and edits across replicas.

use std::collections::HashSet;

use nix::sys::signal::{Signal, kill};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn two_replicas_send_each_webhook_once_and_raise_one_alert() {
    let first = Gateway::start().await;
    let endpoint = Upstream::ok().await;
    let upstream = Upstream::ok().await;
    let second = Setup::on(&first.setup.database).start().await;
    let agent = first
        .connected(with(source(&upstream.url), json!({"cost_cents": 1})))
        .await;
    first.top_up(110).await;
    // A replica responds to a write once it serves that write and all earlier ones, so the write is sent to both.
    for gateway in [&first, &second] {
        gateway
            .admin(
                "PUT workspaces/acme/webhooks/ops",
                json!({"url": endpoint.url, "events": ["credits.low", "agent.message"]}),
            )
            .await;
    }
    eventually("both know the balance", async || {
        agent.at(&second).get_item("1").await.is_success()
    })
    .await;
    let calls = [&first, &second]
        .repeat(20)
        .into_iter()
        .map(async |gateway| {
            agent.at(gateway).get_item("1").await.assert_success();
            agent
                .at(gateway)
                .call(
                    "agnt_webhooks_send",
                    json!({"endpoint": "ops", "text": "x"}),
                )
                .await
                .assert_success();
        });
    futures_util::future::join_all(calls).await;
    endpoint.wait_for_requests(41).await;
    drop(first);
    drop(second);
    let ids: HashSet<_> = endpoint
        .requests()
        .iter()
        .map(|request| request.headers()["webhook-id"].clone())
        .collect();
    assert_eq!(ids.len(), 41);
    assert_eq!(endpoint.count(), 41);
}

#[tokio::test]
async fn a_draining_replica_sends_connection_close_before_it_closes() {
    let gateway = Gateway::start().await;
    let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
    let mut health_check = async || {
        stream
            .write_all(b"HEAD /healthz HTTP/1.1\r\nhost: x\r\n\r\n")
            .await
            .unwrap();
        read_head(&mut stream).await
    };
    assert!(!health_check().await.contains("connection: close"));
    kill(gateway.pid(), Signal::SIGTERM).unwrap();
    eventually("a response has `connection: close`", async || {
        let head = health_check().await;
        assert!(
            head.starts_with("HTTP/1.1 200"),
            "the connection closed without notice"
        );
        head.contains("connection: close")
    })
    .await;
}
