//! What is sent to an upstream, and how its responses and failures reach the caller.

use std::io::Write;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

const SECRET: &str = "s3cret/with+signs";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

#[tokio::test]
async fn each_kind_of_auth_is_sent_and_the_callers_headers_are_not() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::start(|request| respond(200, &[], format!("{request:?}"))).await;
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
        let call = call.header("cookie", "callers=1").header("x-callers", "1");
        let echo = call.send().await.unwrap().text().await.unwrap();
        assert!(echo.contains("[masked]"), "{echo}");
        for secret in ["s3cret", "bWU6", "second-secret"] {
            assert!(!echo.contains(secret), "{echo}");
        }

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
        for line in &lines {
            assert!(!line.contains("callers"));
            assert!(!line.contains(&agent.key));
        }
    }
    let stored = gateway
        .setup
        .database
        .text("SELECT string_agg(r::text || encode(secrets, 'escape'), '') FROM resources r")
        .await;
    assert!(!stored.is_empty());
    assert!(!stored.contains("s3cret"));
    assert!(!gateway.output().contains("s3cret"));
    let usage = json!(gateway.usage("").await);
    assert!(!usage.to_string().contains("s3cret"));
}

#[tokio::test]
async fn responses_of_every_kind_become_results() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all("zippé".as_bytes()).unwrap();
    let gzipped = gzip.finish().unwrap();
    let upstream = Upstream::start(move |request| {
        let typed =
            |media_type, body: &'static [u8]| respond(200, &[("content-type", media_type)], body);
        match request.uri().path().rsplit('/').next().unwrap() {
            "none" => respond(204, &[], ""),
            "empty" => typed("application/json", b""),
            "stray" => typed("application/json", b"{ \"n\": 9007199254740995,\n broken"),
            "gzip" => respond(200, &[("content-encoding", "gzip")], gzipped.clone()),
            "latin" => typed("text/plain; charset=\"ISO-8859-1\"", b"caf\xe9"),
            "png" => typed("image/png", b"\x89PNG"),
            "wav" => typed("audio/wav", b"RIFF"),
            "pdf" => typed("application/pdf", b"%PDF"),
            "paged" => respond(
                201,
                &[
                    ("link", "</items?p=2&key=s3cret%2Fwith%2Bsigns>"),
                    ("location", "/new"),
                    ("set-cookie", "a=1"),
                ],
                "[]",
            ),
            _ => respond(429, &[("retry-after", "7")], "slow down"),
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
        ("stray", "{ \"n\": 9007199254740995,\n broken"),
    ];
    for (id, text) in texts {
        assert_eq!(agent.get_item(id).await.text(), text);
    }
    assert_eq!(
        agent.get_item("png").await.0["content"],
        json!([{"type": "image", "mimeType": "image/png", "data": "iVBORw=="}])
    );
    assert_eq!(agent.get_item("wav").await.0["content"][0]["type"], "audio");
    assert_eq!(
        agent.get_item("pdf").await.0["content"][0]["resource"]["blob"],
        "JVBERg=="
    );
    let headers =
        r#"{"status":201,"headers":{"link":"</items?p=2&key=[masked]>","location":"/new"}}"#;
    assert_eq!(
        agent.get_item("paged").await.0["content"][1]["text"],
        headers
    );
    let error = agent.get_item("limited").await.error();
    assert_eq!(error["code"], "UPSTREAM_ERROR");
    assert_eq!(error["status"], 429);
    assert_eq!(error["body"], "slow down");
    assert_eq!(error["retry_after"], 7);
    assert_eq!(gateway.balance().await, "1");
}

#[tokio::test]
async fn a_dead_slow_or_endless_upstream_fails_only_that_call() {
    let address = raw_upstream(async |mut stream| {
        let is_endless = read_head(&mut stream).await.contains("endless");
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        if is_endless {
            while stream.write_all(&[b'x'; 1 << 16]).await.is_ok() {}
        }
        // Keep the connection open until the gateway closes it.
        let _ = stream.read_u8().await;
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(
            source(&format!("http://{address}")),
            json!({"overrides": {"get": {"timeout_seconds": 1}}}),
        ))
        .await;
    assert_eq!(agent.get_item("slow").await.error_code(), "TIMEOUT");
    let error = agent
        .call("connection_api_post", json!({"id": "endless"}))
        .await
        .error();
    assert_eq!(error["code"], "UPSTREAM_ERROR", "{error}");
    assert!(
        error["message"].as_str().unwrap().contains("16 MB"),
        "{error}"
    );

    let closed_port = reserve_closed_port();
    gateway
        .admin(
            "PUT workspaces/acme/connections/api",
            source(&format!("http://{}", closed_port.local_addr().unwrap())),
        )
        .await;
    let error = agent.get_item("1").await.error();
    assert_eq!(error["code"], "UPSTREAM_UNAVAILABLE", "{error}");
    assert!(
        error["message"].as_str().unwrap().contains("refused"),
        "{error}"
    );
}

#[tokio::test]
async fn a_call_that_may_have_acted_is_repeated_only_if_it_is_a_read() {
    let upstream = FlakyUpstream::responding_to_request(3).await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let outcome = agent.call("connection_api_post", json!({"id": "1"})).await;
    assert_eq!(outcome.error_code(), "UPSTREAM_UNAVAILABLE");
    assert_eq!(upstream.count(), 1);
    assert_eq!(agent.get_item("1").await.text(), "ok");
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn connections_are_pooled_and_one_closed_while_idle_is_no_failure() {
    let (closed, mut closings) = tokio::sync::mpsc::unbounded_channel();
    let address = raw_upstream(move |mut stream| {
        let closed = closed.clone();
        async move {
            for _ in 0..2 {
                read_head(&mut stream).await;
                let _ = stream.write_all(OK).await;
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
            let outcome = agent.call("connection_api_post", json!({"id": "1"})).await;
            assert_eq!(outcome.text(), "ok");
        }
        tokio::time::timeout(std::time::Duration::from_secs(20), closings.recv())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn no_credential_follows_a_redirect_and_the_policy_is_checked_again() {
    let other = Upstream::ok().await;
    let denied = Upstream::start_on("127.0.0.2", |_| respond(200, &[], "")).await;
    let other_url = other.url.clone();
    let denied_url = denied.url.clone();
    let upstream = Upstream::start(move |request| match request.uri().path() {
        "/items/other" => {
            let location = format!("{other_url}/x?a=1&{}", request.uri().query().unwrap());
            respond(307, &[("location", &location)], "")
        }
        "/items/denied" => respond(302, &[("location", &denied_url)], ""),
        "/items/loop" => respond(302, &[("location", "loop")], ""),
        "/items/moved" => respond(302, &[("location", "here")], ""),
        "/items/see" => respond(303, &[("location", "here")], ""),
        _ => respond(200, &[], request.method().to_string()),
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
    assert_eq!(other.last().uri(), "/x?a=1");
    assert_eq!(other.last().body(), "[1]");
    assert!(!other.last().headers().contains_key("x-app"));
    assert_eq!(agent.get_item("moved").await.text(), "GET");
    assert_eq!(
        upstream.last().uri(),
        "/items/here?key=s3cret%2Fwith%2Bsigns"
    );
    assert_eq!(upstream.last().headers()["x-app"], "second");
    assert_eq!(post("see").await.text(), "GET");
    assert_eq!(post("moved").await.error()["headers"]["location"], "here");
    assert_eq!(agent.get_item("loop").await.error_code(), "UPSTREAM_ERROR");
    assert_eq!(agent.get_item("denied").await.error_code(), "EGRESS_DENIED");

    gateway
        .admin("PUT workspaces/acme/connections/api", source(&denied.url))
        .await;
    assert_eq!(agent.get_item("1").await.error_code(), "EGRESS_DENIED");
    for url in [denied.url.clone(), format!("{}/items/denied", upstream.url)] {
        let (status, response) = gateway
            .request(
                "PUT workspaces/acme/connections/far",
                json!({"openapi": { "url": url }}),
            )
            .await;
        assert_eq!(status, 400, "{response}");
        assert!(
            response.to_string().contains("address policy"),
            "{response}"
        );
    }
    assert_eq!(denied.count(), 0);
}

#[tokio::test]
async fn the_address_policy_checks_the_address_that_a_host_name_resolves_to() {
    let upstream = Upstream::ok().await;
    let mut setup = Setup::new().await;
    // Keep only `serve`, so that no `--allow-egress` permits loopback.
    setup.arguments.truncate(1);
    let gateway = setup.start().await;
    let agent = gateway
        .connected(source(&upstream.url.replace("127.0.0.1", "localhost")))
        .await;
    assert_eq!(agent.get_item("1").await.error_code(), "EGRESS_DENIED");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_source_enforces_its_concurrency_and_rate_limits() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"max_concurrency": 1, "rate_limit": {"per_second": 0.001, "burst": 3}}),
        ))
        .await;
    let (held, excess) = tokio::join!(agent.get_item("held"), async {
        upstream.wait_for_requests(1).await;
        let excess = agent.get_item("1").await;
        upstream.release();
        excess
    });
    assert!(held.is_success());
    assert_eq!(excess.error_code(), "RATE_LIMITED");
    assert!(agent.get_item("1").await.is_success());
    let error = agent.get_item("1").await.error();
    assert!(error["retry_after"].as_u64().unwrap() > 900);
    assert_eq!(upstream.count(), 2);
}
