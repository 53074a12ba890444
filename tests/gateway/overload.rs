//! Overload: the excess is refused, other workspaces are still served, and the gateway recovers by itself.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

/// Starts a gateway with one worker. Returns it with an agent of `acme` and an agent of another workspace.
async fn deploy_two_workspaces(upstream: &Upstream, flags: &[&str]) -> (Gateway, Agent, Agent) {
    let setup = with_one_worker(Setup::new().await);
    let gateway = setup.flags(flags).start().await;
    let greedy = gateway.connected(source(&upstream.url)).await;
    gateway
        .admin(
            "PUT workspaces/other",
            json!({"connections": {"api": source(&upstream.url)}}),
        )
        .await;
    let created = gateway
        .admin(
            "PUT workspaces/other/agents/bot",
            json!({"tools": ["*"], "max_result_kb": 16_384}),
        )
        .await;
    (gateway, greedy, Agent::from(&created))
}

fn call_params(id: &str) -> Value {
    json!({"name": "connection_api_get", "arguments": {"id": id}})
}

/// Sends a call whose `content-length` is `padding` bytes more than its body, and reads nothing.
async fn send_raw_call(gateway: &Gateway, agent: &Agent, id: &str, padding: usize) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4_096).unwrap();
    let mut stream = socket
        .connect(gateway.addresses()[0].parse().unwrap())
        .await
        .unwrap();
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call_params(id)})
            .to_string();
    let head = format!(
        "POST /runtime/agents/{}/mcp HTTP/1.1\r\nauthorization: Bearer {}",
        agent.id, agent.key
    );
    let request = format!(
        "{head}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len() + padding
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn excess_calls_get_503_and_a_slow_upstream_starves_no_other_workspace() {
    for over_http2 in [false, true] {
        let upstream = Upstream::ok().await;
        let (gateway, greedy, other) =
            deploy_two_workspaces(&upstream, &["--max-calls", "50"]).await;
        let client = if over_http2 {
            plain_client().http2_prior_knowledge().build().unwrap()
        } else {
            client()
        };
        let call = async |_| {
            client
                .execute(
                    greedy
                        .modern("tools/call", call_params("held"))
                        .build()
                        .unwrap(),
                )
                .await
                .unwrap()
        };
        let mut calls: FuturesUnordered<_> = (0..500).map(call).collect();
        for refused in calls.by_ref().take(460).collect::<Vec<_>>().await {
            assert_eq!(refused.status(), 503);
            assert_eq!(refused.headers()["retry-after"], "1");
        }
        upstream.wait_for_requests(40).await;
        assert!(other.get_item("1").await.is_success());
        upstream.release();
        assert!(calls.all(async |response| response.status() == 200).await);
        assert!(greedy.get_item("1").await.is_success());
        assert_eq!(gateway.usage("").await.len(), 41);
        assert_eq!(upstream.count(), 42);
    }
}

#[tokio::test]
async fn slow_readers_and_writers_fill_only_their_own_workspaces_buffers() {
    let upstream = Upstream::start(|request| {
        let len = if request.uri() == "/items/large" {
            8 << 20
        } else {
            1
        };
        respond(200, &[], "x".repeat(len))
    })
    .await;
    let (gateway, greedy, other) = deploy_two_workspaces(
        &upstream,
        &["--max-buffered-mb", "38", "--max-request-mb", "8"],
    )
    .await;
    let greedy = greedy.with_whole_results(&gateway).await;
    for is_writing in [false, true] {
        let mut slow = Vec::new();
        for _ in 0..3 {
            let padding = if is_writing { (8 << 20) - 200 } else { 0 };
            let mut stream = send_raw_call(&gateway, &greedy, "large", padding).await;
            if is_writing {
                stream.write_all(&vec![b' '; padding - 1]).await.unwrap();
            } else {
                assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
            }
            slow.push(stream);
        }
        // An announced body takes no room, so asking this way cannot displace one that is still arriving.
        eventually("a large request is refused at once", async || {
            let mut stream = send_raw_call(&gateway, &greedy, "1", (8 << 20) - 200).await;
            let head = tokio::time::timeout(
                std::time::Duration::from_millis(500),
                read_head(&mut stream),
            );
            head.await
                .is_ok_and(|head| head.starts_with("HTTP/1.1 503"))
        })
        .await;
        let has_room = async || greedy.get_item("large").await.is_success();
        assert!(!has_room().await);
        assert_eq!(other.get_item("large").await.text().len(), 8 << 20);
        drop(slow);
        eventually("it is served again", has_room).await;
    }
}

#[tokio::test]
async fn with_few_descriptors_connections_past_the_limit_get_503_and_open_ones_still_call() {
    let setup = Setup::new().await;
    let upstream = Upstream::ok().await;
    let plain = setup.command();
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$@""#, "sh"]);
    limited.arg(plain.get_program());
    append_command_line(&mut limited, &plain);
    let gateway = setup.start_as(limited).await;
    let agent = gateway.connected(source(&upstream.url)).await;
    assert_eq!(agent.ping_status().await, 200);

    let mut open = Vec::new();
    for _ in 0..300 {
        let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
        stream
            .write_all(b"HEAD /healthz HTTP/1.1\r\n\r\n")
            .await
            .unwrap();
        let head = read_head(&mut stream).await;
        assert!(
            head.starts_with("HTTP/1.1 200") || head.starts_with("HTTP/1.1 503"),
            "{head}"
        );
        if head.starts_with("HTTP/1.1 200") {
            open.push(stream);
        }
    }
    // Three quarters of the descriptors, less the admin's connection and the agent's.
    assert_eq!(open.len(), 190);
    assert!(agent.get_item("1").await.is_success());

    // One HTTP/2 connection can need more upstream connections than are left. Those calls fail, and cost nothing.
    open.pop();
    let http2 = plain_client().http2_prior_knowledge().build().unwrap();
    eventually("there is room for one", async || {
        http2
            .get(format!("{}/healthz", gateway.url))
            .send()
            .await
            .is_ok()
    })
    .await;
    let call = async |_| {
        let response = http2
            .execute(
                agent
                    .legacy("tools/call", call_params("held"))
                    .build()
                    .unwrap(),
            )
            .await
            .unwrap();
        let (_, mut message) = read(response).await;
        Outcome(message["result"].take())
    };
    let mut calls: FuturesUnordered<_> = (0..200).map(call).collect();
    assert!(
        calls
            .next()
            .await
            .unwrap()
            .error_contains("Too many open files")
    );
    upstream.release();
    calls.count().await;
    drop(open);
    eventually("the gateway is ready again", async || {
        let request = client().get(format!("{}/readyz", gateway.url));
        request.send().await.unwrap().status() == 200
    })
    .await;
    eventually("every call is a row", async || {
        gateway.setup.database.count("usage_logs").await == 201
    })
    .await;
}
