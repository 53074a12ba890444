//! The agent endpoint, in both eras of MCP.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

async fn outcome(request: reqwest::RequestBuilder) -> (u16, Value) {
    let (status, mut answer) = read(request.send().await.unwrap()).await;
    (status, answer["error"]["code"].take())
}

#[tokio::test]
async fn two_agents_get_different_tools_and_their_keys_do_not_cross() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let all = gateway.connected(source(&upstream.url)).await;
    let reader = gateway
        .agent(
            "reader",
            json!({"tools": ["connection_api_*"], "exclude_tools": ["*_post"]}),
        )
        .await;
    let idle = gateway.agent("idle", json!({})).await;
    assert_eq!(
        all.tools().await,
        ["connection_api_get", "connection_api_post"]
    );
    assert_eq!(reader.tools().await, ["connection_api_get"]);
    assert!(idle.tools().await.is_empty());

    let unlisted = reader.legacy(
        "tools/call",
        json!({"name": "connection_api_post", "arguments": {"id": "1"}}),
    );
    assert_eq!(outcome(unlisted).await, (200, json!(-32602)));
    for key in [&all.key, TOKEN, ""] {
        let response = reader
            .with_key(&json!(key))
            .legacy("tools/list", json!({}))
            .send()
            .await
            .unwrap();
        assert!(response.status() == 401 && response.headers()["www-authenticate"] == "Bearer");
    }
    gateway
        .admin(
            "PUT workspaces/acme/agents/reader",
            json!({"enabled": false}),
        )
        .await;
    assert_eq!((reader.status().await, upstream.count()), (403, 0));
}

#[tokio::test]
async fn a_legacy_client_is_served_with_no_session() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let mut agent = gateway.connected(source(&upstream.url)).await;
    agent.url.push('/');
    for (asked, given) in [
        ("2025-03-26", "2025-03-26"),
        ("2025-06-18", "2025-06-18"),
        ("2024-11-05", "2025-11-25"),
    ] {
        assert_eq!(
            agent
                .rpc("initialize", json!({ "protocolVersion": asked }))
                .await
                .1["result"]["protocolVersion"],
            given
        );
    }
    let notified = agent
        .post()
        .body(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#)
        .send()
        .await
        .unwrap();
    assert_eq!(
        (notified.status().as_u16(), notified.text().await.unwrap()),
        (202, String::new())
    );
    for id in [r#""a\"b""#, "-0", "123456789012345678901234567890"] {
        let response = agent
            .post()
            .body(format!(
                r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/list"}}"#
            ))
            .send()
            .await
            .unwrap();
        assert!(
            response
                .text()
                .await
                .unwrap()
                .ends_with(&format!(r#"]}},"id":{id}}}"#))
        );
    }
    assert_eq!(
        outcome(agent.legacy("resources/list", json!({}))).await,
        (200, json!(-32601))
    );
    assert_eq!(agent.get("1").await.text(), r#"{"ok":true}"#);
    let response = gateway
        .client
        .get(&agent.url)
        .bearer_auth(&agent.key)
        .send()
        .await
        .unwrap();
    assert!(response.status() == 405 && response.headers()["allow"] == "POST");
}

#[tokio::test]
async fn a_modern_clients_headers_must_mirror_its_body() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.connected(source(&upstream.url)).await;
    for method in ["server/discover", "tools/list"] {
        let result = read(agent.modern(method, json!({})).send().await.unwrap())
            .await
            .1["result"]
            .take();
        assert!(
            result["resultType"] == "complete"
                && result["cacheScope"] == "private"
                && result["ttlMs"].is_u64()
        );
    }
    let call = |header: &'static str, value: Option<&'static str>| {
        let mut request = agent
            .modern(
                "tools/call",
                json!({"name": "connection_api_get", "arguments": {"id": "1"}}),
            )
            .build()
            .unwrap();
        request.headers_mut().remove(header);
        request.headers_mut().extend(value.map(|value| {
            (
                header.parse::<http::HeaderName>().unwrap(),
                value.parse().unwrap(),
            )
        }));
        reqwest::RequestBuilder::from_parts(client(), request)
    };
    for header in ["mcp-protocol-version", "mcp-method", "mcp-name"] {
        for value in [None, Some("2025-11-25")] {
            assert_eq!(
                outcome(call(header, value)).await,
                (400, json!(-32020)),
                "{header}"
            );
        }
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(
        outcome(call(
            "mcp-name",
            Some("=?base64?Y29ubmVjdGlvbl9hcGlfZ2V0?=")
        ))
        .await,
        (200, Value::Null)
    );

    let versioned = |version, meta| {
        agent
            .legacy("tools/list", json!({ "_meta": meta }))
            .header("mcp-protocol-version", version)
    };
    assert_eq!(
        outcome(versioned("2026-07-28", json!({}))).await,
        (400, json!(-32602))
    );
    let future = json!({"io.modelcontextprotocol/protocolVersion": "2099-01-01", "io.modelcontextprotocol/clientCapabilities": {}});
    let (status, answer) = read(versioned("2099-01-01", future).send().await.unwrap()).await;
    assert_eq!(
        (
            status,
            &answer["error"]["code"],
            &answer["error"]["data"]["supported"][0]
        ),
        (400, &json!(-32022), &json!("2026-07-28"))
    );
    for method in ["initialize", "ping"] {
        assert_eq!(
            outcome(agent.modern(method, json!({}))).await,
            (404, json!(-32601))
        );
    }
}

#[tokio::test]
async fn a_batch_is_served_only_in_the_revision_that_has_them() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.connected(source(&upstream.url)).await;
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "connection_api_get", "arguments": {"id": "1"}}});
    let batch = json!([call, {"jsonrpc": "2.0", "method": "n"}, {"jsonrpc": "2.0", "id": 2, "method": "tools/list"}, 7]);
    let (_, answers) = read(agent.post().json(&batch).send().await.unwrap()).await;
    assert_eq!(
        Value::from_iter(
            answers
                .as_array()
                .unwrap()
                .iter()
                .map(|answer| answer["id"].clone())
        ),
        json!([1, 2, null])
    );
    for refused in [
        agent
            .post()
            .json(&batch)
            .header("mcp-protocol-version", "2025-06-18"),
        agent.post().json(&vec![&call; 33]),
        agent.post().body("[]"),
    ] {
        assert_eq!(outcome(refused).await, (400, json!(-32600)));
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn bad_bodies_get_errors_that_name_the_cause() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.connected(source(&upstream.url)).await;
    for (body, status, code, cause) in [
        (String::new(), 400, json!(-32700), "not valid JSON"),
        (
            r#"{"jsonrpc":"2.0","#.into(),
            400,
            json!(-32700),
            "not valid JSON",
        ),
        (
            "[".repeat(100_000),
            400,
            json!(-32700),
            "nested more than 128",
        ),
        (
            r#"{"jsonrpc":"2.0","id":null,"method":"ping"}"#.into(),
            400,
            json!(-32600),
            "`id`",
        ),
        (
            r#"{"id":1,"method":"ping"}"#.into(),
            400,
            json!(-32600),
            "jsonrpc",
        ),
        (
            " ".repeat((4 << 20) + 1),
            413,
            json!("PAYLOAD_TOO_LARGE"),
            "4 MB",
        ),
    ] {
        let (got, answer) = read(agent.post().body(body).send().await.unwrap()).await;
        assert_eq!((got, &answer["error"]["code"]), (status, &code));
        assert!(
            answer["error"]["message"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
    let deep = (0..100).fold(json!("x".repeat(4_000_000)), |inner, _| {
        Value::Array(vec![inner])
    });
    assert!(
        agent
            .call("connection_api_post", json!({"id": "1", "body": deep}))
            .await
            .is_success()
    );
    let error = agent
        .call("connection_api_get", json!({"id": "1", "limit": 101}))
        .await
        .error();
    assert_eq!(
        error,
        json!({"code": "INVALID_ARGUMENTS", "message": "`limit`: expected at most 100, got 101"})
    );
}

#[tokio::test]
async fn a_client_that_stalls_is_told_so_and_dropped() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    let head = format!(
        "POST /runtime/agents/{}/mcp HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\n",
        agent.id, agent.key
    );
    let stall = async |sent: String| {
        let (mut stream, mut answer) = (
            TcpStream::connect(&gateway.addresses()[0]).await.unwrap(),
            String::new(),
        );
        stream.write_all(sent.as_bytes()).await.unwrap();
        tokio::time::timeout(Duration::from_secs(60), stream.read_to_string(&mut answer))
            .await
            .unwrap()
            .unwrap();
        answer
    };
    let (silent, in_head, in_body) = tokio::join!(
        stall(String::new()),
        stall(head.clone()),
        stall(format!("{head}content-length: 9\r\n\r\n{{"))
    );
    assert_eq!(silent, "");
    assert!(
        in_head.starts_with("HTTP/1.1 408") && in_head.contains("headers did not arrive"),
        "{in_head}"
    );
    assert!(
        in_body.starts_with("HTTP/1.1 408") && in_body.contains("body did not arrive"),
        "{in_body}"
    );
}

#[tokio::test]
async fn only_listed_origins_are_served() {
    let gateway = Setup::new()
        .await
        .flags(&["--allow-origin", "https://app.example"])
        .start()
        .await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    for (origin, status) in [
        ("https://app.example", 200),
        (&gateway.url, 200),
        ("http://rebound.example", 403),
        ("null", 403),
    ] {
        let request = agent
            .legacy("ping", json!({}))
            .header("origin", origin)
            .header("host", "rebound.example");
        assert_eq!(request.send().await.unwrap().status(), status, "{origin}");
    }
}

#[tokio::test]
async fn each_agent_has_a_rate_limit_that_outlives_edits() {
    let gateway = Gateway::start().await;
    let other = gateway.connected(source("http://127.0.0.1:9")).await;
    let limit = json!({"rate_limit": {"per_second": 0.001, "burst": 2}});
    let agent = gateway.agent("slow", limit.clone()).await;
    assert_eq!([agent.status().await, agent.status().await], [200, 200]);
    gateway
        .admin(
            "PUT workspaces/acme/agents/slow",
            with(limit, json!({"tools": ["*"]})),
        )
        .await;
    let response = agent
        .legacy("tools/call", json!({"name": "connection_api_get"}))
        .send()
        .await
        .unwrap();
    assert!(
        response.headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse::<u32>()
            .unwrap()
            > 900
    );
    assert_eq!(read(response).await.1["error"]["code"], "RATE_LIMITED");
    assert_eq!(
        (other.status().await, gateway.usage("").await.len()),
        (200, 0)
    );
    assert!(
        gateway
            .metrics()
            .await
            .contains(r#"toolgate_http_requests_total{route="agent",status="429"} 1"#)
    );
}
