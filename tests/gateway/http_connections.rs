//! Keep-alive and reuse of HTTP connections, with clients and with upstreams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::support::*;

#[tokio::test]
async fn a_refused_request_keeps_its_connection_or_sends_connection_close() {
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
            let mut responses = String::new();
            stream.read_to_string(&mut responses).await.unwrap();
            let closes: Vec<_> = responses
                .split("HTTP/1.1 4")
                .map(|response| response.contains("connection: close"))
                .collect();
            assert_eq!(closes, [false, false, true], "{responses}");
        }
    }
}

#[tokio::test]
async fn a_request_gets_its_response_however_it_arrives_and_whoever_closes() {
    let gateway = Gateway::start().await;
    let snippet = gateway.get("/snippet.js").await.text().await.unwrap();
    let padding = format!("x-padding: {}\r\n", "a".repeat(10_000));
    let closing = "GET /snippet.js HTTP/1.1\r\nhost: a\r\nconnection: close\r\n";
    let kept = "GET /snippet.js HTTP/1.1\r\nhost: a\r\n\r\n";
    let cases = [
        (format!("{closing}\r\n"), 1),
        (format!("{closing}{padding}\r\n"), 1),
        (format!("{closing}content-length: 2\r\n\r\n{{}}"), 1),
        ("GET /snippet.js HTTP/1.0\r\n\r\n".to_owned(), 1),
        (format!("{}{closing}\r\n", kept.repeat(200)), 201),
    ];
    for (request, responses) in cases {
        // The long pause outlasts the time for which the kernel keeps a silent connection from toolgate.
        for (sent_at_once, pause_ms) in [(request.len(), 0), (1, 20), (0, 1_500)] {
            let address = gateway.url.trim_start_matches("http://");
            let mut stream = TcpStream::connect(address).await.unwrap();
            let (start, rest) = request.as_bytes().split_at(sent_at_once);
            stream.write_all(start).await.unwrap();
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
            stream.write_all(rest).await.unwrap();
            let mut received = String::new();
            stream.read_to_string(&mut received).await.unwrap();
            assert_eq!(received.matches(&snippet).count(), responses);
        }
    }
}

#[tokio::test]
async fn extra_bytes_after_an_upstreams_response_are_never_read_as_the_next_response() {
    let gateway = Gateway::start().await;
    let address = raw_upstream(async |mut stream| {
        while !read_head(&mut stream).await.is_empty() {
            let response = |body| format!("HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n{body}");
            let two_responses = response("mine") + &response("evil");
            let _ = stream.write_all(two_responses.as_bytes()).await;
        }
    })
    .await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    for _ in 0..3 {
        assert_eq!(agent.get_item("1").await.text(), "mine");
    }
}

#[tokio::test]
async fn an_upstream_may_respond_before_it_has_read_the_request() {
    let gateway = Gateway::start().await;
    let address = raw_upstream(async |mut stream| {
        let head = read_head(&mut stream).await;
        if head.starts_with("POST /items/refused") {
            stream
                .write_all(
                    b"HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                )
                .await
                .unwrap();
            tokio::time::sleep(Duration::from_secs(60)).await;
            return;
        }
        let (_, len) = head.rsplit_once("content-length: ").unwrap();
        let len: usize = len.trim().parse().unwrap();
        stream
            .write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {len}\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let (reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader.take(len as u64), &mut writer)
            .await
            .unwrap();
    })
    .await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    let agent = agent.with_whole_results(&gateway).await;
    let body = json!({"text": "a".repeat(3 << 20)});
    let post = async |id| {
        agent
            .call("connection_api_post", json!({"id": id, "body": body}))
            .await
    };
    assert_eq!(post("refused").await.error()["status"], 413);
    assert!(post("echoed").await.json() == body);
}

/// An HTTP/2 upstream that responds with its connection's number, the request's path and the request's body.
#[derive(Default)]
struct Http2Upstream {
    opened: AtomicUsize,
    closed: AtomicUsize,
    /// Makes an open connection send GOAWAY.
    shutdown: tokio::sync::Notify,
}

impl Http2Upstream {
    async fn serve(self: Arc<Self>, tls: TlsAcceptor, stream: TcpStream) {
        let number = self.opened.fetch_add(1, SeqCst);
        let service = hyper::service::service_fn(
            move |request: http::Request<hyper::body::Incoming>| async move {
                let prefix = format!("{number} {} ", request.uri().path());
                let body = request.into_body().collect().await?.to_bytes();
                hyper::Result::Ok(respond(200, &[], [prefix.as_bytes(), &body].concat()))
            },
        );
        let stream = TokioIo::new(tls.accept(stream).await.unwrap());
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(stream, service);
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            _ = &mut connection => return,
            () = self.shutdown.notified() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
        self.closed.fetch_add(1, SeqCst);
    }
}

fn http2_acceptor(issued: &rcgen::CertifiedKey<rcgen::KeyPair>) -> TlsAcceptor {
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key.into())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec()];
    TlsAcceptor::from(Arc::new(config))
}

#[tokio::test]
async fn calls_share_one_http2_connection_until_the_upstream_sends_goaway() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let tls = http2_acceptor(&issued);
    let upstream = Arc::new(Http2Upstream::default());
    let shared = Arc::clone(&upstream);
    let address = raw_upstream(move |stream| Arc::clone(&shared).serve(tls.clone(), stream)).await;
    let setup = Setup::new().await;
    let roots = setup.folder.path().join("roots.pem");
    std::fs::write(&roots, issued.cert.pem()).unwrap();
    let gateway = setup
        .variable("SSL_CERT_FILE", roots.display())
        .start()
        .await;
    let agent = gateway
        .connected(source(&format!("https://{address}")))
        .await;
    let post = async || {
        agent
            .call("connection_api_post", json!({"id": "7", "body": [1]}))
            .await
            .text()
            .to_owned()
    };
    assert_eq!(post().await, "0 /items/7 [1]");
    assert_eq!(post().await, "0 /items/7 [1]");
    upstream.shutdown.notify_one();
    eventually("the connection has ended", async || {
        upstream.closed.load(SeqCst) == 1
    })
    .await;
    assert_eq!(post().await, "1 /items/7 [1]");
}
