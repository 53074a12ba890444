//! How connections to upstreams are opened, shared, checked and retired.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::support::*;

const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;

async fn deploy(upstream: &Http2Upstream, more: Value) -> (Gateway, Agent) {
    let setup = with_one_worker(Setup::new().await);
    let gateway = upstream.trusted_by(setup).start().await;
    let agent = gateway.connected(with(source(&upstream.url), more)).await;
    (gateway, agent)
}

#[tokio::test]
async fn more_http2_connections_are_opened_as_streams_run_out() {
    let hold_posts = |request: Http2Request| {
        if request.has_body {
            Action::Hold
        } else {
            Action::Respond
        }
    };
    let upstream = Http2Upstream::start(10, hold_posts).await;
    let (gateway, agent) = deploy(&upstream, json!({})).await;
    let beside = async {
        eventually("all have arrived", async || upstream.processed() == 40).await;
        assert!(agent.get_item("1").await.is_success());
    };
    tokio::select! {
        _ = join_all((0..40).map(|_| agent.post_item("1"))) => panic!("the held calls ended"),
        () = beside => {}
    }
    assert_eq!(upstream.connections(), 5);
    gateway.kill_9();
}

#[tokio::test]
async fn a_write_above_a_goaway_or_on_a_refused_stream_is_sent_again_and_processed_once() {
    let upstream = Http2Upstream::start(100, |request| match request.number {
        3 | 7 => Action::Reset(REFUSED_STREAM),
        20 => Action::RespondAndGoAway,
        _ => Action::Respond,
    })
    .await;
    let (_gateway, agent) = deploy(&upstream, json!({})).await;
    for _ in 0..3 {
        let outcomes = join_all((0..64).map(|_| agent.post_item("1"))).await;
        assert_eq!(count_successes(&outcomes), 64, "{outcomes:?}");
    }
    assert_eq!(upstream.processed(), 192);
    assert!(upstream.connections() >= 11);
}

#[tokio::test]
async fn a_write_whose_stream_is_reset_for_another_reason_is_not_sent_again() {
    let upstream = Http2Upstream::start(100, |request| match request.number {
        1 => Action::Reset(INTERNAL_ERROR),
        2 => Action::Respond,
        _ => Action::Reset(REFUSED_STREAM),
    })
    .await;
    let (_gateway, agent) = deploy(&upstream, json!({})).await;
    assert!(agent.post_item("1").await.error_contains("may have acted"));
    assert_eq!(upstream.processed(), 0);
    assert!(agent.post_item("1").await.is_success());
    assert!(agent.post_item("1").await.error_contains("cannot connect"));
}

#[tokio::test]
async fn a_silent_http2_connection_is_found_by_a_ping_and_at_once_after_a_timeout() {
    let upstream = Http2Upstream::start(100, |_| Action::RespondAndFallSilent).await;
    let (_gateway, agent) = deploy(&upstream, json!({"timeout_seconds": 2})).await;
    assert!(agent.post_item("1").await.is_success());
    assert_eq!(agent.post_item("1").await.error_code(), "TIMEOUT");
    for pause in [3, 14] {
        sleep(Duration::from_secs(pause)).await;
        assert!(agent.post_item("1").await.is_success());
    }
    assert_eq!(upstream.connections(), 3);
}

#[tokio::test]
async fn interim_responses_and_trailers_without_end_are_cut_off() {
    let upstream = Http2Upstream::start(100, |request| {
        Action::RespondAfterInterim(63 + request.number)
    })
    .await;
    let (gateway, agent) = deploy(&upstream, json!({})).await;
    assert!(agent.post_item("1").await.is_success());
    assert!(
        agent
            .post_item("1")
            .await
            .error_contains("too many interim")
    );

    let address = raw_upstream(async |mut stream| {
        let mut repeated = "HTTP/1.1 100 Continue\r\n\r\n";
        if read_head(&mut stream).await.contains("trailers") {
            let head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n0\r\n";
            stream.write_all(head).await.unwrap();
            repeated = "a: b\r\n";
        }
        while stream.write_all(repeated.as_bytes()).await.is_ok() {}
    })
    .await;
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            source(&format!("http://{address}")),
        )
        .await;
    assert!(
        agent
            .post_item("interim")
            .await
            .error_contains("too many interim")
    );
    assert!(
        agent
            .post_item("trailers")
            .await
            .error_contains("too many trailers")
    );
}

#[tokio::test]
async fn a_connection_is_retired_before_its_announced_idle_time() {
    let opened = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&opened);
    let address = raw_upstream(move |mut stream| {
        counter.fetch_add(1, SeqCst);
        async move {
            while !read_head(&mut stream).await.is_empty() {
                stream
                    .write_all(b"HTTP/1.1 204 X\r\nkeep-alive: timeout=5\r\n\r\n")
                    .await
                    .unwrap();
            }
        }
    })
    .await;
    let gateway = with_one_worker(Setup::new().await).start().await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    for (pause, connections) in [(0, 1), (0, 1), (4, 2)] {
        sleep(Duration::from_secs(pause)).await;
        assert!(agent.get_item("1").await.is_success());
        assert_eq!(opened.load(SeqCst), connections);
    }
}

#[tokio::test]
async fn an_unreachable_upstream_fails_fast_until_a_probe_gets_through() {
    let port = reserve_closed_port();
    let gateway = with_one_worker(Setup::new().await).start().await;
    let agent = gateway
        .connected(source(&format!("http://{}", port.local_addr().unwrap())))
        .await;
    let fails_fast = async || agent.post_item("1").await.error_contains("did not try");
    for _ in 0..5 {
        assert!(!fails_fast().await);
    }
    eventually("a call fails without trying", fails_fast).await;

    let listener = port.listen(1).unwrap();
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 204 X\r\n\r\n").await.unwrap();
    });
    eventually("a probe gets through", async || {
        agent.get_item("1").await.is_success()
    })
    .await;
}
