//! More than the gateway may take: the excess is refused, other workspaces go on, and service returns by itself.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

/// One worker, the agent of `acme`, and that of another workspace.
async fn neighbours(upstream: &Upstream, flags: &[&str]) -> (Gateway, Agent, Agent) {
    let mut setup = Setup::new().await.flags(flags);
    setup.arguments[2] = "1".into();
    let gateway = setup.start().await;
    let greedy = gateway.connected(source(&upstream.url)).await;
    gateway
        .admin(
            "PUT workspaces/other",
            json!({"connections": {"api": source(&upstream.url)}}),
        )
        .await;
    let other = Agent::from(
        &gateway
            .admin("PUT workspaces/other/agents/bot", json!({"tools": ["*"]}))
            .await,
    );
    (gateway, greedy, other)
}

fn get(id: &str) -> Value {
    json!({"name": "connection_api_get", "arguments": {"id": id}})
}

/// Sends a call's head, which announces `padding` more bytes than follow, and reads nothing.
async fn begin(gateway: &Gateway, agent: &Agent, id: &str, padding: usize) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4_096).unwrap();
    let mut stream = socket
        .connect(gateway.addresses()[0].parse().unwrap())
        .await
        .unwrap();
    let body =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": get(id)}).to_string();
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
async fn of_ten_times_the_calls_the_excess_gets_503_and_a_slow_upstream_starves_no_other_workspace()
{
    for over_http2 in [false, true] {
        let upstream = Upstream::ok().await;
        let (gateway, greedy, other) = neighbours(&upstream, &["--max-calls", "50"]).await;
        let client = if over_http2 {
            plain_client().http2_prior_knowledge().build().unwrap()
        } else {
            client()
        };
        let call = async |_| {
            client
                .execute(greedy.legacy("tools/call", get("held")).build().unwrap())
                .await
                .unwrap()
        };
        let mut calls: FuturesUnordered<_> = (0..500).map(call).collect();
        for refused in calls.by_ref().take(460).collect::<Vec<_>>().await {
            assert!(refused.status() == 503 && refused.headers()["retry-after"] == "1");
        }
        upstream.reaches(40).await;
        assert!(other.get("1").await.is_success());
        upstream.release();
        assert!(
            calls.all(async |answer| answer.status() == 200).await
                && greedy.get("1").await.is_success()
        );
        assert_eq!((gateway.usage("").await.len(), upstream.count()), (41, 42));
    }
}

#[tokio::test]
async fn slow_readers_and_writers_fill_only_their_own_workspaces_buffers() {
    let upstream = Upstream::start(|request| {
        answer(
            200,
            &[],
            "x".repeat(if request.uri() == "/items/large" {
                8 << 20
            } else {
                1
            }),
        )
    })
    .await;
    let (gateway, greedy, other) = neighbours(
        &upstream,
        &["--max-buffered-mb", "38", "--max-request-mb", "8"],
    )
    .await;
    for is_writing in [false, true] {
        let mut slow = Vec::new();
        for _ in 0..4 {
            slow.push(
                begin(
                    &gateway,
                    &greedy,
                    "large",
                    if is_writing { (8 << 20) - 200 } else { 0 },
                )
                .await,
            );
            if !is_writing {
                assert!(
                    read_head(slow.last_mut().unwrap())
                        .await
                        .starts_with("HTTP/1.1 200")
                );
            }
        }
        let status = async || greedy.rpc("tools/call", get("1")).await.0;
        eventually("its calls are refused", async || status().await == 503).await;
        assert!(
            read_head(&mut begin(&gateway, &greedy, "1", 1 << 20).await)
                .await
                .starts_with("HTTP/1.1 503")
        );
        assert_eq!(other.get("large").await.text().len(), 8 << 20);
        drop(slow);
        eventually("it is served again", async || status().await == 200).await;
    }
}

#[tokio::test]
async fn with_few_descriptors_connections_past_the_limit_get_503_and_open_ones_still_call() {
    let (setup, upstream) = (Setup::new().await, Upstream::ok().await);
    let (plain, mut limited) = (setup.command(), std::process::Command::new("sh"));
    limited
        .args(["-c", r#"ulimit -n 256 && exec "$@""#, "sh"])
        .arg(plain.get_program())
        .args(plain.get_args());
    limited.envs(
        plain
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let gateway = setup.start_as(limited).await;
    let agent = gateway.connected(source(&upstream.url)).await;
    assert_eq!(agent.status().await, 200);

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
        open.extend(head.starts_with("HTTP/1.1 200").then_some(stream));
    }
    // Three quarters of the descriptors, less the admin's connection and the agent's.
    assert_eq!(open.len(), 190);
    assert!(agent.get("1").await.is_success());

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
        let answer = http2
            .execute(agent.legacy("tools/call", get("held")).build().unwrap())
            .await
            .unwrap();
        Outcome(read(answer).await.1["result"].take())
    };
    let mut calls: FuturesUnordered<_> = (0..200).map(call).collect();
    assert!(calls.next().await.unwrap().says("Too many open files"));
    upstream.release();
    drop((calls.count().await, open));
    eventually("it serves again", async || {
        client()
            .get(format!("{}/readyz", gateway.url))
            .send()
            .await
            .unwrap()
            .status()
            == 200
    })
    .await;
    eventually("every call is a row", async || {
        gateway.setup.database.count("usage_logs").await == 201
    })
    .await;
}
