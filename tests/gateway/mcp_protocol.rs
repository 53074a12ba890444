//! The agent endpoint, with legacy and modern MCP clients.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

async fn status_and_error_code(request: reqwest::RequestBuilder) -> (u16, Value) {
    let (status, mut response) = read(request.send().await.unwrap()).await;
    (status, response["error"]["code"].take())
}

#[tokio::test]
async fn two_agents_get_different_tools_and_their_keys_do_not_cross() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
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
    assert_eq!(status_and_error_code(unlisted).await, (200, json!(-32602)));
    for key in [&all.key, TOKEN, ""] {
        let response = reader
            .with_key(&json!(key))
            .legacy("tools/list", json!({}))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), 401);
        assert_eq!(
            response.headers()["www-authenticate"],
            r#"Bearer realm="toolgate""#
        );
    }
    gateway
        .admin(
            "PUT workspaces/acme/agents/reader",
            json!({"enabled": false}),
        )
        .await;
    assert_eq!(reader.ping_status().await, 403);
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_legacy_client_is_served_with_no_session() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let mut agent = gateway.connected(source(&upstream.url)).await;
    agent.url.push('/');
    for (requested, negotiated) in [
        ("2025-03-26", "2025-03-26"),
        ("2025-06-18", "2025-06-18"),
        ("2024-11-05", "2025-11-25"),
    ] {
        let (_, response) = agent
            .rpc("initialize", json!({ "protocolVersion": requested }))
            .await;
        assert_eq!(response["result"]["protocolVersion"], negotiated);
    }
    let notified = agent
        .post()
        .body(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#)
        .send()
        .await
        .unwrap();
    assert_eq!(notified.status(), 202);
    assert_eq!(notified.text().await.unwrap(), "");
    for id in [r#""a\"b""#, "-0", "123456789012345678901234567890"] {
        let response = agent
            .post()
            .body(format!(
                r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/list"}}"#
            ))
            .send()
            .await
            .unwrap();
        let body = response.text().await.unwrap();
        assert!(body.ends_with(&format!(r#"]}},"id":{id}}}"#)));
    }
    assert_eq!(
        status_and_error_code(agent.legacy("resources/list", json!({}))).await,
        (200, json!(-32601))
    );
    assert_eq!(agent.get_item("1").await.text(), r#"{"ok":true}"#);
    let response = gateway
        .client
        .get(&agent.url)
        .bearer_auth(&agent.key)
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 405);
    assert_eq!(response.headers()["allow"], "POST");
}

#[tokio::test]
async fn a_modern_clients_headers_must_mirror_its_body() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    for method in ["server/discover", "tools/list"] {
        let request = agent.modern(method, json!({}));
        let (_, response) = read(request.send().await.unwrap()).await;
        let result = &response["result"];
        assert_eq!(result["resultType"], "complete");
        assert_eq!(result["cacheScope"], "private");
        assert!(result["ttlMs"].is_u64());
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
        if let Some(value) = value {
            request.headers_mut().insert(header, value.parse().unwrap());
        }
        reqwest::RequestBuilder::from_parts(client(), request)
    };
    for header in ["mcp-protocol-version", "mcp-method", "mcp-name"] {
        for value in [None, Some("2025-11-25")] {
            assert_eq!(
                status_and_error_code(call(header, value)).await,
                (400, json!(-32020)),
                "{header}"
            );
        }
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(
        status_and_error_code(call(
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
        status_and_error_code(versioned("2026-07-28", json!({}))).await,
        (400, json!(-32602))
    );
    assert_eq!(
        status_and_error_code(versioned("2024-11-05", json!({}))).await,
        (400, json!(-32022))
    );
    let future = json!({"io.modelcontextprotocol/protocolVersion": "2099-01-01", "io.modelcontextprotocol/clientCapabilities": {}});
    let (status, response) = read(versioned("2099-01-01", future).send().await.unwrap()).await;
    assert_eq!(status, 400);
    assert_eq!(response["error"]["code"], -32022);
    assert_eq!(response["error"]["data"]["supported"][0], "2026-07-28");
    for method in ["initialize", "ping"] {
        assert_eq!(
            status_and_error_code(agent.modern(method, json!({}))).await,
            (404, json!(-32601))
        );
    }
}

#[tokio::test]
async fn a_batch_is_served_only_in_the_protocol_version_that_has_batches() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "connection_api_get", "arguments": {"id": "1"}}});
    let batch = json!([call, {"jsonrpc": "2.0", "method": "n"}, {"jsonrpc": "2.0", "id": 2, "method": "tools/list"}, 7]);
    let (_, responses) = read(agent.post().json(&batch).send().await.unwrap()).await;
    assert_eq!(
        column(responses.as_array().unwrap(), "id"),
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
        assert_eq!(status_and_error_code(refused).await, (400, json!(-32600)));
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn bad_bodies_get_errors_that_name_the_cause() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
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
        let (actual, response) = read(agent.post().body(body).send().await.unwrap()).await;
        assert_eq!(actual, status);
        assert_eq!(response["error"]["code"], code);
        assert!(
            response["error"]["message"]
                .as_str()
                .unwrap()
                .contains(cause),
            "{response}"
        );
    }
    let deep = (0..100).fold(json!("x".repeat(4_000_000)), |inner, _| {
        Value::Array(vec![inner])
    });
    let outcome = agent
        .call("connection_api_post", json!({"id": "1", "body": deep}))
        .await;
    assert!(outcome.is_success());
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
async fn a_stalled_client_gets_408_and_is_disconnected() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    let head = format!(
        "POST /runtime/agents/{}/mcp HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\n",
        agent.id, agent.key
    );
    let stall = async |sent: String| {
        let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
        let mut response = String::new();
        stream.write_all(sent.as_bytes()).await.unwrap();
        tokio::time::timeout(
            Duration::from_secs(60),
            stream.read_to_string(&mut response),
        )
        .await
        .unwrap()
        .unwrap();
        response
    };
    let (silent, in_head, in_body) = tokio::join!(
        stall(String::new()),
        stall(head.clone()),
        stall(format!("{head}content-length: 9\r\n\r\n{{"))
    );
    assert_eq!(silent, "");
    assert!(in_head.starts_with("HTTP/1.1 408"), "{in_head}");
    assert!(in_head.contains("headers did not arrive"), "{in_head}");
    assert!(in_body.starts_with("HTTP/1.1 408"), "{in_body}");
    assert!(in_body.contains("body did not arrive"), "{in_body}");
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
    assert_eq!(agent.ping_status().await, 200);
    assert_eq!(agent.ping_status().await, 200);
    gateway
        .admin(
            "PUT workspaces/acme/agents/slow",
            with(limit, json!({"tools": ["*"]})),
        )
        .await;
    let response = agent
        .modern("tools/call", json!({"name": "connection_api_get"}))
        .send()
        .await
        .unwrap();
    let retry_after = response.headers()["retry-after"].to_str().unwrap();
    assert!(retry_after.parse::<u32>().unwrap() > 900);
    assert_eq!(read(response).await.1["error"]["code"], "RATE_LIMITED");
    assert_eq!(other.ping_status().await, 200);
    assert_eq!(gateway.usage("").await.len(), 0);
    let metrics = gateway.metrics().await;
    assert!(metrics.contains(r#"toolgate_http_requests_total{route="agent",status="429"} 1"#));
}

#[tokio::test]
async fn a_legacy_client_gets_a_refusal_with_status_200_and_it_is_counted_as_a_refusal() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let limit = json!({"rate_limit": {"per_second": 0.001, "burst": 1}});
    let agent = gateway.agent("slow", limit).await;
    assert_eq!(agent.ping_status().await, 200);

    let large = json!({"id": "not the message's", "text": "x".repeat(500_000)});
    let error = agent.call("any", large).await.error();
    assert_eq!(error["code"], "RATE_LIMITED");
    assert!(error["retry_after"].as_u64().unwrap() > 900);
    let (status, list) = agent.rpc("tools/list", json!({})).await;
    assert_eq!((status, &list["id"]), (200, &json!(1)));
    assert_eq!(list["error"]["data"]["code"], "RATE_LIMITED");
    let notification = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
    for (body, status) in [(notification, 202), (json!("nonsense"), 429)] {
        assert_eq!(
            agent.post().json(&body).send().await.unwrap().status(),
            status
        );
    }
    let metrics = gateway.metrics().await;
    assert!(metrics.contains(r#"toolgate_http_requests_total{route="agent",status="429"} 4"#));
}
