//! What is sent to an upstream, and what its answers and failures become.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

const SECRET: &str = "s3cret/with+signs";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

#[tokio::test]
async fn each_kind_of_auth_is_sent_and_nothing_of_the_callers() {
    let (gateway, upstream) = (
        Gateway::start().await,
        Upstream::start(|request| answer(200, &[], format!("{request:?}"))).await,
    );
    let agent = gateway.connected(source(&upstream.url)).await;
    for (auth, sent) in [
        (
            json!({"type": "bearer"}),
            "authorization: Bearer s3cret/with+signs",
        ),
        (
            json!({"type": "basic", "username": "me"}),
            "authorization: Basic bWU6czNjcmV0L3dpdGgrc2lnbnM=",
        ),
        (
            json!({"type": "api_key", "name": "X-Key"}),
            "x-key: s3cret/with+signs",
        ),
        (
            json!({"type": "api_key", "in": "cookie", "name": "sid"}),
            "cookie: sid=s3cret/with+signs",
        ),
        (
            json!({"type": "api_key", "in": "query", "name": "key"}),
            "/items/1?limit=5&key=s3cret%2Fwith%2Bsigns",
        ),
    ] {
        let more = json!({"auth": with(auth, json!({ "secret": SECRET })), "headers": {"X-Version": "2", "X-App": {"secret": "second-secret"}}});
        gateway
            .admin(
                "PUT workspaces/acme/connections/api",
                with(source(&upstream.url), more),
            )
            .await;
        let call = agent.legacy(
            "tools/call",
            json!({"name": "connection_api_get", "arguments": {"id": "1", "limit": 5}}),
        );
        let echo = call
            .header("cookie", "callers=1")
            .header("x-callers", "1")
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        assert!(
            echo.contains("[masked]")
                && ["s3cret", "bWU6", "second-secret"]
                    .iter()
                    .all(|part| !echo.contains(part)),
            "{echo}"
        );

        let request = upstream.last();
        let mut lines: Vec<_> = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
            .collect();
        lines.push(request.uri().to_string());
        for expected in [
            sent,
            "x-version: 2",
            "x-app: second-secret",
            concat!("user-agent: toolgate/", env!("CARGO_PKG_VERSION")),
        ] {
            assert!(lines.iter().any(|line| line == expected), "{lines:?}");
        }
        assert!(
            lines
                .iter()
                .all(|line| !line.contains("callers") && !line.contains(&agent.key))
        );
    }
    let stored = gateway
        .setup
        .database
        .text("SELECT string_agg(r::text || encode(secrets, 'escape'), '') FROM resources r")
        .await;
    assert!(
        !stored.is_empty()
            && !(stored + &gateway.output() + &json!(gateway.usage("").await).to_string())
                .contains("s3cret")
    );
}

#[tokio::test]
async fn answers_of_every_kind_become_results() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all("zippé".as_bytes()).unwrap();
    let gzipped = gzip.finish().unwrap();
    let upstream = Upstream::start(move |request| {
        let typed =
            |media_type, body: &'static [u8]| answer(200, &[("content-type", media_type)], body);
        match request.uri().path().rsplit('/').next().unwrap() {
            "none" => answer(204, &[], ""),
            "empty" => typed("application/json", b""),
            "stray" => typed("application/json", b"{ \"n\": 9007199254740995,\n broken"),
            "gzip" => answer(200, &[("content-encoding", "gzip")], gzipped.clone()),
            "latin" => typed("text/plain; charset=\"ISO-8859-1\"", b"caf\xe9"),
            "png" => typed("image/png", b"\x89PNG"),
            "wav" => typed("audio/wav", b"RIFF"),
            "pdf" => typed("application/pdf", b"%PDF"),
            "paged" => answer(
                201,
                &[
                    ("link", "</items?p=2&key=s3cret%2Fwith%2Bsigns>"),
                    ("location", "/new"),
                    ("set-cookie", "a=1"),
                ],
                "[]",
            ),
            _ => answer(429, &[("retry-after", "7")], "slow down"),
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"cost_cents": 1, "auth": {"type": "bearer", "secret": SECRET}}),
        ))
        .await;
    gateway.top_up(10).await;
    let texts = [
        ("none", "204 No Content (no body)"),
        ("empty", "200 OK (no body)"),
        ("gzip", "zippé"),
        ("latin", "café"),
    ];
    for (id, text) in texts
        .into_iter()
        .chain([("stray", "{ \"n\": 9007199254740995,\n broken")])
    {
        assert_eq!(agent.get(id).await.text(), text);
    }
    assert_eq!(
        agent.get("png").await.0["content"],
        json!([{"type": "image", "mimeType": "image/png", "data": "iVBORw=="}])
    );
    assert_eq!(agent.get("wav").await.0["content"][0]["type"], "audio");
    assert_eq!(
        agent.get("pdf").await.0["content"][0]["resource"]["blob"],
        "JVBERg=="
    );
    let headers =
        r#"{"status":201,"headers":{"link":"</items?p=2&key=[masked]>","location":"/new"}}"#;
    assert_eq!(agent.get("paged").await.0["content"][1]["text"], headers);
    let error = agent.get("limited").await.error();
    assert_eq!(
        json!([
            error["code"],
            error["status"],
            error["body"],
            error["retry_after"]
        ]),
        json!(["UPSTREAM_ERROR", 429, "slow down", 7])
    );
    assert_eq!(gateway.balance().await, "1");
}

#[tokio::test]
async fn a_dead_slow_or_endless_upstream_costs_one_call() {
    let address = raw(async |mut stream| {
        let is_endless = read_head(&mut stream).await.contains("endless");
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        while is_endless && stream.write_all(&[b'x'; 1 << 16]).await.is_ok() {}
        drop(stream.read_u8().await);
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(
            source(&format!("http://{address}")),
            json!({"overrides": {"get": {"timeout_seconds": 1}}}),
        ))
        .await;
    assert_eq!(agent.get("slow").await.code(), "TIMEOUT");
    let error = agent
        .call("connection_api_post", json!({"id": "endless"}))
        .await
        .error();
    assert!(
        error["code"] == "UPSTREAM_ERROR" && error["message"].as_str().unwrap().contains("16 MB"),
        "{error}"
    );

    let unlistened = tokio::net::TcpSocket::new_v4().unwrap();
    unlistened.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            source(&format!("http://{}", unlistened.local_addr().unwrap())),
        )
        .await;
    let error = agent.get("1").await.error();
    assert!(
        error["code"] == "UPSTREAM_UNAVAILABLE"
            && error["message"].as_str().unwrap().contains("refused"),
        "{error}"
    );
}

#[tokio::test]
async fn a_call_that_may_have_acted_is_repeated_only_if_it_is_a_read() {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = Arc::clone(&count);
    let address = raw(move |mut stream| {
        let seen = Arc::clone(&seen);
        async move {
            read_head(&mut stream).await;
            if seen.fetch_add(1, SeqCst) == 2 {
                stream.write_all(OK).await.unwrap();
            }
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    assert_eq!(
        agent
            .call("connection_api_post", json!({"id": "1"}))
            .await
            .code(),
        "UPSTREAM_UNAVAILABLE"
    );
    assert_eq!(count.load(SeqCst), 1);
    assert_eq!((agent.get("1").await.text(), count.load(SeqCst)), ("ok", 3));
}

#[tokio::test]
async fn connections_are_pooled_and_one_closed_while_idle_is_no_failure() {
    let (closed, mut closings) = tokio::sync::mpsc::unbounded_channel();
    let address = raw(move |mut stream| {
        let closed = closed.clone();
        async move {
            for _ in 0..2 {
                read_head(&mut stream).await;
                drop(stream.write_all(OK).await);
            }
            drop(stream);
            let _ = closed.send(());
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    for _ in 0..5 {
        for _ in 0..2 {
            assert_eq!(
                agent
                    .call("connection_api_post", json!({"id": "1"}))
                    .await
                    .text(),
                "ok"
            );
        }
        tokio::time::timeout(std::time::Duration::from_secs(20), closings.recv())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn no_credential_follows_a_redirect_and_the_policy_is_checked_again() {
    let (other, denied) = (
        Upstream::ok().await,
        Upstream::start_on("127.0.0.2", |_| answer(200, &[], "")).await,
    );
    let (other_url, denied_url) = (other.url.clone(), denied.url.clone());
    let upstream = Upstream::start(move |request| match request.uri().path() {
        "/items/other" => answer(
            307,
            &[(
                "location",
                &format!("{other_url}/x?a=1&{}", request.uri().query().unwrap()),
            )],
            "",
        ),
        "/items/denied" => answer(302, &[("location", &denied_url)], ""),
        "/items/loop" => answer(302, &[("location", "loop")], ""),
        "/items/moved" => answer(302, &[("location", "here")], ""),
        "/items/see" => answer(303, &[("location", "here")], ""),
        _ => answer(200, &[], request.method().to_string()),
    })
    .await;
    let gateway = Gateway::start().await;
    let secrets = json!({"auth": {"type": "api_key", "in": "query", "name": "key", "secret": SECRET}, "headers": {"X-App": {"secret": "second"}}});
    let agent = gateway
        .connected(with(source(&upstream.url), secrets))
        .await;
    let post = async |id| {
        agent
            .call("connection_api_post", json!({"id": id, "body": [1]}))
            .await
    };

    assert!(post("other").await.is_success());
    assert!(
        other.last().uri() == "/x?a=1"
            && other.last().body() == "[1]"
            && !other.last().headers().contains_key("x-app")
    );
    assert_eq!(agent.get("moved").await.text(), "GET");
    assert!(
        upstream.last().uri() == "/items/here?key=s3cret%2Fwith%2Bsigns"
            && upstream.last().headers()["x-app"] == "second"
    );
    assert_eq!(post("see").await.text(), "GET");
    assert_eq!(post("moved").await.error()["headers"]["location"], "here");
    assert_eq!(agent.get("loop").await.code(), "UPSTREAM_ERROR");
    assert_eq!(agent.get("denied").await.code(), "EGRESS_DENIED");

    gateway
        .admin("PUT workspaces/acme/connections/api", source(&denied.url))
        .await;
    assert_eq!(agent.get("1").await.code(), "EGRESS_DENIED");
    for url in [denied.url.clone(), format!("{}/items/denied", upstream.url)] {
        let (status, answer) = gateway
            .ask(
                "PUT workspaces/acme/connections/far",
                json!({"openapi": { "url": url }}),
            )
            .await;
        assert!(
            status == 400 && answer.to_string().contains("address policy"),
            "{answer}"
        );
    }
    assert_eq!(denied.count(), 0);
}

#[tokio::test]
async fn a_name_is_judged_by_the_address_it_resolves_to() {
    let (upstream, mut setup) = (Upstream::ok().await, Setup::new().await);
    setup.arguments.truncate(1);
    let gateway = setup.start().await;
    let agent = gateway
        .connected(source(&upstream.url.replace("127.0.0.1", "localhost")))
        .await;
    assert_eq!(
        (agent.get("1").await.code(), upstream.count()),
        (json!("EGRESS_DENIED"), 0)
    );
}

#[tokio::test]
async fn a_source_protects_its_vendors_quota() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"max_concurrency": 1, "rate_limit": {"per_second": 0.001, "burst": 3}}),
        ))
        .await;
    let (held, crowded) = tokio::join!(agent.get("held"), async {
        upstream.reaches(1).await;
        let crowded = agent.get("1").await;
        upstream.release();
        crowded
    });
    assert!(
        held.is_success() && crowded.code() == "RATE_LIMITED" && agent.get("1").await.is_success()
    );
    assert!(
        agent.get("1").await.error()["retry_after"]
            .as_u64()
            .unwrap()
            > 900
    );
    assert_eq!(upstream.count(), 2);
}
