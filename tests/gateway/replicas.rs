//! Background work with two replicas running, and the parting of one. Other files race calls and edits across replicas.

use std::collections::HashSet;

use nix::sys::signal::{Signal, kill};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn two_replicas_send_each_webhook_once_and_raise_one_alert() {
    let (first, endpoint, upstream) = (
        Gateway::start().await,
        Upstream::ok().await,
        Upstream::ok().await,
    );
    let second = Setup::on(&first.setup.database).start().await;
    let agent = first
        .connected(with(source(&upstream.url), json!({"cost_cents": 1})))
        .await;
    first.top_up(110).await;
    // A write answers once its replica serves it, and with it all that came before.
    for gateway in [&first, &second] {
        gateway
            .admin(
                "PUT workspaces/acme/webhooks/ops",
                json!({"url": endpoint.url, "events": ["credits.low", "agent.message"]}),
            )
            .await;
    }
    eventually("both know the balance", async || {
        agent.at(&second).get("1").await.is_success()
    })
    .await;
    let turns = [&first, &second]
        .repeat(20)
        .into_iter()
        .map(async |gateway| {
            agent.at(gateway).get("1").await.json();
            agent
                .at(gateway)
                .call(
                    "agnt_webhooks_send",
                    json!({"endpoint": "ops", "text": "x"}),
                )
                .await
                .json();
        });
    futures_util::future::join_all(turns).await;
    endpoint.reaches(41).await;
    drop((first, second));
    let ids: HashSet<_> = endpoint
        .seen()
        .iter()
        .map(|request| request.headers()["webhook-id"].clone())
        .collect();
    assert_eq!((ids.len(), endpoint.count()), (41, 41));
}

#[tokio::test]
async fn a_stopping_replica_says_that_a_connection_closes_before_it_does() {
    let gateway = Gateway::start().await;
    let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
    let mut ask = async || {
        stream
            .write_all(b"HEAD /healthz HTTP/1.1\r\nhost: x\r\n\r\n")
            .await
            .unwrap();
        read_head(&mut stream).await
    };
    assert!(!ask().await.contains("connection: close"));
    kill(gateway.pid(), Signal::SIGTERM).unwrap();
    eventually("an answer is the last", async || {
        let head = ask().await;
        assert!(head.starts_with("HTTP/1.1 200"), "it closed with no word");
        head.contains("connection: close")
    })
    .await;
}
