//! When a connection is kept and when it is not, on both sides of the gateway.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn a_refused_request_keeps_its_connection_or_says_that_it_closes() {
    let gateway = Gateway::start().await;
    for path in [
        "/runtime/agents/x/mcp",
        "/admin/v1/apply",
        "/api/sites/x/config",
        "/nowhere",
    ] {
        for (framing, body) in [
            ("content-length: 2", "{}"),
            ("transfer-encoding: chunked", "2\r\n{}\r\n0\r\n\r\n"),
        ] {
            let mut stream = TcpStream::connect(gateway.url.trim_start_matches("http://"))
                .await
                .unwrap();
            let head = format!("POST {path} HTTP/1.1\r\nhost: a\r\n{framing}\r\n\r\n");
            // The second request's body never comes.
            stream
                .write_all(format!("{head}{body}{head}").as_bytes())
                .await
                .unwrap();
            let mut answers = String::new();
            stream.read_to_string(&mut answers).await.unwrap();
            let closes: Vec<_> = answers
                .split("HTTP/1.1 4")
                .map(|answer| answer.contains("connection: close"))
                .collect();
            assert_eq!(closes, [false, false, true], "{answers}");
        }
    }
}

#[tokio::test]
async fn bytes_beyond_an_upstreams_answer_never_pass_for_the_next_answer() {
    let gateway = Gateway::start().await;
    let address = raw(async |mut stream| {
        while !read_head(&mut stream).await.is_empty() {
            let answer = |body| format!("HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n{body}");
            drop(
                stream
                    .write_all((answer("mine") + &answer("evil")).as_bytes())
                    .await,
            );
        }
    });
    let agent = gateway
        .connected(source(&format!("http://{}", address.await)))
        .await;
    for _ in 0..3 {
        assert_eq!(agent.get("1").await.text(), "mine");
    }
}

#[tokio::test]
async fn an_upstream_may_answer_before_it_has_read_the_request() {
    let gateway = Gateway::start().await;
    let address = raw(async |mut stream| {
        let head = read_head(&mut stream).await;
        if head.starts_with("POST /items/refused") {
            stream
                .write_all(
                    b"HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                )
                .await
                .unwrap();
            return tokio::time::sleep(Duration::from_secs(60)).await;
        }
        let len: usize = head
            .rsplit_once("content-length: ")
            .unwrap()
            .1
            .trim()
            .parse()
            .unwrap();
        stream
            .write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {len}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let (reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader.take(len as u64), &mut writer)
            .await
            .unwrap();
    });
    let agent = gateway
        .connected(source(&format!("http://{}", address.await)))
        .await;
    let body = json!({"text": "a".repeat(3 << 20)});
    let post = async |id| {
        agent
            .call("connection_api_post", json!({"id": id, "body": body}))
            .await
    };
    assert_eq!(post("refused").await.error()["status"], 413);
    assert!(post("echoed").await.json() == body);
}

#[tokio::test]
async fn calls_share_one_http2_connection_until_the_upstream_winds_it_down() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ));
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let mut tls = tls
        .with_single_cert(vec![issued.cert.der().clone()], key.into())
        .unwrap();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let (tls, counts) = (
        tokio_rustls::TlsAcceptor::from(Arc::new(tls)),
        Arc::new([0, 0].map(AtomicUsize::new)),
    );
    let (shared, wind_down) = (Arc::clone(&counts), Arc::new(tokio::sync::Notify::new()));
    let told = Arc::clone(&wind_down);
    let address = raw(move |stream| {
        let (tls, counts, told) = (tls.clone(), Arc::clone(&shared), Arc::clone(&told));
        async move {
            let number = counts[0].fetch_add(1, SeqCst);
            let service = hyper::service::service_fn(
                move |request: http::Request<hyper::body::Incoming>| async move {
                    let said = format!("{number} {} ", request.uri().path());
                    let body = request.into_body().collect().await?.to_bytes();
                    hyper::Result::Ok(answer(200, &[], [said.as_bytes(), &body].concat()))
                },
            );
            let stream = TokioIo::new(tls.accept(stream).await.unwrap());
            let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(stream, service);
            let mut connection = std::pin::pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                () = told.notified() => connection.as_mut().graceful_shutdown(),
            }
            drop(connection.await);
            counts[1].fetch_add(1, SeqCst);
        }
    });
    let setup = Setup::new().await;
    let roots = setup.folder.path().join("roots.pem");
    std::fs::write(&roots, issued.cert.pem()).unwrap();
    let gateway = setup
        .variable("SSL_CERT_FILE", roots.display())
        .start()
        .await;
    let agent = gateway
        .connected(source(&format!("https://{}", address.await)))
        .await;
    let post = async || {
        agent
            .call("connection_api_post", json!({"id": "7", "body": [1]}))
            .await
            .text()
            .to_owned()
    };
    assert_eq!([post().await, post().await], ["0 /items/7 [1]"; 2]);
    wind_down.notify_one();
    eventually("the connection has ended", async || {
        counts[1].load(SeqCst) == 1
    })
    .await;
    assert_eq!(post().await, "1 /items/7 [1]");
}
