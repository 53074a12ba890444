//! Servers that bend the protocol, and still work.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::mock::{JSON, MockServer, rpc_error, rpc_result, tool};
use crate::support::*;

const EVENTS: (&str, &str) = ("content-type", "text/event-stream");

fn text_result(id: &Value, text: &str) -> String {
    let result = json!({"content": [{"type": "text", "text": text}], "isError": false});
    json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string()
}

/// A legacy server with the tool `act`. If `reply` returns `None`, it responds in the usual way.
async fn legacy_server(
    reply: impl Fn(&Value) -> Option<Response> + Send + Sync + 'static,
) -> Upstream {
    Upstream::start(move |request| {
        let message: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        reply(&message).unwrap_or_else(|| match message["method"].as_str() {
            Some("initialize") => rpc_result(&message, message["params"].clone()),
            Some("tools/list") => rpc_result(&message, json!({"tools": [tool("act", "")]})),
            Some("server/discover") => respond(400, &[], ""),
            _ => respond(202, &[], ""),
        })
    })
    .await
}

async fn add_server(gateway: &Gateway, upstream: &Upstream) -> Value {
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let config = json!({"url": upstream.url});
    gateway
        .admin("PUT workspaces/acme/mcp-servers/far", config)
        .await
}

#[tokio::test]
async fn a_refused_version_is_followed_by_one_that_the_server_speaks() {
    let gateway = Gateway::start().await;
    for (spoken, status, error) in [
        (
            "2025-03-26",
            400,
            json!({"code": -32602, "data": {"supported": ["2025-03-26", "1999-01-01"]}}),
        ),
        (
            "2024-11-05",
            200,
            json!({"code": -32602, "message": "use 2024-11-05"}),
        ),
        ("2025-06-18", 500, json!({"code": -32603})),
    ] {
        let upstream = legacy_server(move |message| {
            let is_refused =
                message["method"] == "initialize" && message["params"]["protocolVersion"] != spoken;
            is_refused.then(|| rpc_error(status, message, error.clone()))
        })
        .await;
        let health = add_server(&gateway, &upstream).await["health"].take();
        assert_eq!(health["protocol_version"], spoken, "{health}");
    }
}

#[tokio::test]
async fn junk_batches_compression_and_broken_unicode_cost_no_result() {
    let server = MockServer::start().await;
    let (_gateway, agent) = server.deploy(json!({})).await;
    let replies: [fn(String) -> Response; 5] = [
        |result| respond(200, &[EVENTS], format!("data: {result}\n")),
        |result| {
            respond(
                200,
                &[EVENTS],
                format!("data: ping\n\ndata: [1,{result}]\n\n"),
            )
        },
        |result| {
            respond(
                200,
                &[JSON],
                format!(r#"[{{"jsonrpc":"2.0","method":"x"}},{result}]"#),
            )
        },
        |result| {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            write!(gzip, "data: {result}\n\n").unwrap();
            respond(
                200,
                &[EVENTS, ("content-encoding", "gzip")],
                gzip.finish().unwrap(),
            )
        },
        |result| {
            let (before, after) = result.split_once("\u{fffd}b\u{fffd}").unwrap();
            respond(
                200,
                &[JSON],
                [before.as_bytes(), b"\xffb\\ud83d", after.as_bytes()].concat(),
            )
        },
    ];
    for reply in replies {
        server.stub("tools/call", move |message| {
            reply(text_result(&message["id"], "a\u{fffd}b\u{fffd}"))
        });
        let outcome = agent.call("far_list_issues", json!({})).await;
        assert_eq!(outcome.text(), "a\u{fffd}b\u{fffd}");
    }
    assert_eq!(
        server.upstream.last().headers()["accept-encoding"],
        "identity"
    );
}

#[tokio::test]
async fn a_stream_is_resumed_after_a_502_and_any_number_of_times() {
    let call_id = Mutex::new(Value::Null);
    let resumptions = AtomicUsize::new(0);
    let upstream = legacy_server(move |message| {
        let cut_short = respond(200, &[EVENTS], "id: 1\nretry: 1\ndata:\n\n");
        if message["method"] == "tools/call" {
            *call_id.lock().unwrap() = message["id"].clone();
            return Some(cut_short);
        }
        message
            .is_null()
            .then(|| match resumptions.fetch_add(1, Relaxed) {
                0 => respond(502, &[], ""),
                1..60 => cut_short,
                _ => respond(
                    200,
                    &[EVENTS],
                    format!(
                        "data: {}\n\n",
                        text_result(&call_id.lock().unwrap(), "late")
                    ),
                ),
            })
    })
    .await;
    let gateway = Gateway::start().await;
    add_server(&gateway, &upstream).await;
    let agent = gateway.agent("bot", json!({"tools": ["*"]})).await;
    assert_eq!(agent.call("far_act", json!({})).await.text(), "late");
}

#[tokio::test]
async fn an_argument_that_has_become_a_header_is_sent_as_one_after_the_first_refusal() {
    let listings = AtomicUsize::new(0);
    let upstream = Upstream::start(move |request| {
        let message: Value = serde_json::from_slice(request.body()).unwrap();
        match text(&message["method"]) {
            "server/discover" => rpc_result(&message, json!({"supportedVersions": ["2026-07-28"]})),
            "tools/list" => {
                let mut tool = tool("act", "");
                if listings.fetch_add(1, Relaxed) > 0 {
                    tool["inputSchema"]["properties"]["n"]["x-mcp-header"] = json!("N");
                }
                rpc_result(&message, json!({ "tools": [tool] }))
            }
            _ if request.headers().contains_key("mcp-param-n") => {
                respond(200, &[JSON], text_result(&message["id"], "ran"))
            }
            _ => rpc_error(400, &message, json!({"code": -32020})),
        }
    })
    .await;
    let gateway = Gateway::start().await;
    add_server(&gateway, &upstream).await;
    let agent = gateway.agent("bot", json!({"tools": ["*"]})).await;
    // The first call is refused, and is followed by a probe, a listing and its retry.
    for requests in [4, 1] {
        let before = upstream.count();
        assert_eq!(agent.call("far_act", json!({"n": 1})).await.text(), "ran");
        assert_eq!(upstream.count() - before, requests);
    }
}

#[tokio::test]
async fn a_session_keeps_its_load_balancers_cookie_and_survives_an_empty_result_from_php() {
    let upstream = legacy_server(|message| match message["method"].as_str()? {
        "initialize" => {
            let mut response = rpc_result(message, message["params"].clone());
            let headers = response.headers_mut();
            headers.insert("mcp-session-id", "s".parse().unwrap());
            headers.insert("set-cookie", "node=b; Path=/".parse().unwrap());
            Some(response)
        }
        "tools/call" => Some(rpc_result(message, json!([]))),
        _ => None,
    })
    .await;
    let gateway = Gateway::start().await;
    add_server(&gateway, &upstream).await;
    let agent = gateway.agent("bot", json!({"tools": ["*"]})).await;
    assert_eq!(
        agent.call("far_act", json!({})).await.0["content"],
        json!([])
    );
    assert_eq!(upstream.last().headers()["cookie"], "node=b");
}

#[tokio::test]
async fn a_server_that_hangs_or_hangs_up_on_an_unknown_method_is_initialized() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let upstream = legacy_server(|_| None).await;
    for hangs_up in [true, false] {
        let url = dropping_proxy(&upstream, hangs_up, |request| {
            request.contains("server/discover")
        })
        .await;
        let put = format!("PUT workspaces/acme/mcp-servers/{hangs_up}");
        let health = gateway.admin(&put, json!({ "url": url })).await["health"].take();
        assert_eq!(health["status"], "ok", "{health}");
    }
}

#[tokio::test]
async fn a_client_of_the_oldest_version_gets_a_link_as_text() {
    let server = MockServer::start().await;
    let (_gateway, agent) = server.deploy(json!({})).await;
    server.stub("tools/call", |message| {
        rpc_result(
            message,
            json!({"content": [{"type": "resource_link", "uri": "a:b", "name": "n"}]}),
        )
    });
    for (version, kind) in [("2025-03-26", "text"), ("2025-06-18", "resource_link")] {
        let request = agent.legacy("tools/call", json!({"name": "far_list_issues"}));
        let response = request.header("mcp-protocol-version", version).send().await;
        let (_, response) = read(response.unwrap()).await;
        assert_eq!(response["result"]["content"][0]["type"], kind);
    }
}

#[tokio::test]
async fn a_server_that_meets_an_unknown_method_with_401_or_503_is_initialized() {
    let gateway = Gateway::start().await;
    for status in [401, 503] {
        let upstream = legacy_server(move |message| {
            (message["method"] == "server/discover").then(|| respond(status, &[], ""))
        })
        .await;
        let health = add_server(&gateway, &upstream).await["health"].take();
        assert_eq!(health["status"], "ok", "{health}");
    }
}
