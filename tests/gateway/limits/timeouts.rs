//! Every timeout, all at once. Each must fire, and not early. Both are true on a slow machine too.

use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, join, join_all};
use nix::sys::signal::{Signal, kill};
use sqlx::Executor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Asserts that `work` takes at least `seconds`, and that the output which it returns contains `expected`.
fn assert_times_out<'a>(
    seconds: u64,
    expected: &'a str,
    work: impl Future<Output = String> + 'a,
) -> LocalBoxFuture<'a, ()> {
    Box::pin(async move {
        let started = Instant::now();
        let deadline = Duration::from_secs(seconds + 60);
        let output = tokio::time::timeout(deadline, work).await.unwrap();
        let elapsed = started.elapsed();
        let context = format!("{seconds} s, {expected}: {elapsed:?}, {output}");
        assert!(output.contains(expected), "{context}");
        assert!(elapsed.as_secs() >= seconds, "{context}");
    })
}

/// An upstream that responds only to its first request.
///
/// Returns its URL and the future that serves it. The future ends when the gateway closes the connection, with all
/// that the upstream received.
async fn respond_once(body: Value) -> (String, impl Future<Output = String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut received = read_head(&mut stream).await;
        let body = body.to_string();
        let response = format!(
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(response.as_bytes()).await.unwrap();
        stream.read_to_string(&mut received).await.unwrap();
        received
    };
    (url, serve)
}

/// Locks the tables of a separate gateway. A built-in tool's statement must time out, then the drain, then the last flush.
async fn assert_timeouts_with_locked_tables() {
    let gateway = Setup::new()
        .await
        .flags(&["--drain-seconds", "20"])
        .start()
        .await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let mut lock_holder = gateway.setup.database.connect().await;
    lock_holder
        .execute("BEGIN; LOCK files, usage_logs")
        .await
        .unwrap();
    assert_times_out(20, "UNAVAILABLE", async {
        agent.call("agnt_files_list", json!({})).await.0.to_string()
    })
    .await;
    let held = agent
        .legacy(
            "tools/call",
            json!({"name": "connection_api_get", "arguments": {"id": "held"}}),
        )
        .send();
    let held = tokio::spawn(held);
    upstream.wait_for_requests(1).await;
    kill(gateway.pid(), Signal::SIGTERM).unwrap();
    let stopped = async {
        eventually("it has stopped", async || {
            gateway.output().contains("stopped")
        })
        .await;
        gateway.output()
    };
    let cut_off = async { held.await.unwrap().unwrap_err().to_string() };
    join_all([
        assert_times_out(19, "error sending", cut_off),
        assert_times_out(20 + 14, "still in the spool", stopped),
    ])
    .await;
}

#[tokio::test]
async fn every_timeout_fires_and_none_fires_early() {
    let silent = raw_upstream(async |mut stream| {
        let _ = stream.read_to_end(&mut Vec::new()).await;
    })
    .await;
    let gateway = Gateway::start().await;
    let url = format!("http://{silent}");
    let oauth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "b", "token_url": url});
    let (idle_url, idle_end) = respond_once(json!({})).await;
    let (mute_url, mute_end) = respond_once(
        json!({"jsonrpc": "2.0", "id": 1, "result": {"supportedVersions": ["2026-07-28"]}}),
    )
    .await;
    let connections = json!({
        "idle": source(&idle_url),
        "call": source(&url),
        "handshake": source(&format!("https://{silent}")),
        "token": with(source(&url), json!({"auth": oauth})),
        "slot": with(source(&url), json!({"max_concurrency": 1, "timeout_seconds": 20})),
    });
    let skill = json!({"description": "d", "source": "export default (_, tools) => tools.call('connection_call_get', {id: 1})", "timeout_seconds": 25});
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": connections, "skills": {"s": skill}}),
        )
        .await;
    let config = json!({"tools": ["*"], "workspace_db": {"enabled": true}, "code_execution": {"enabled": true, "skills": ["s"]}});
    let agent = gateway.agent("a", config).await;
    agent.sql("SELECT 1").await.assert_success();

    let stall = async |sent: String| {
        let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
        stream.write_all(sent.as_bytes()).await.unwrap();
        let mut received = String::new();
        stream.read_to_string(&mut received).await.unwrap();
        received
    };
    let incomplete_request = |request: &str, key: &str| {
        format!("{request} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: 9\r\n\r\n1")
    };
    let put = |path: &str, body: Value| {
        let request = gateway
            .client
            .put(format!("{}/admin/v1/workspaces/acme/{path}", gateway.url))
            .json(&body);
        async {
            request
                .bearer_auth(TOKEN)
                .timeout(Duration::from_secs(200))
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap()
        }
    };
    let call = async |source: &str| {
        let tool = format!("connection_{source}_get");
        let Outcome(result) = agent.call(&tool, json!({"id": 1})).await;
        result.to_string()
    };
    // Starts one more call than may run at once. The first to end is the call that never got a permit.
    let exceed_concurrency = async |limit: usize, tool: &str, arguments: Value| {
        let calls = (0..=limit).map(|_| Box::pin(agent.call(tool, arguments.clone())));
        let (first, _, rest) = futures_util::future::select_all(calls).await;
        for outcome in join_all(rest).await {
            assert_eq!(outcome.error_code(), "TIMEOUT");
        }
        first.0.to_string()
    };
    join_all([
        assert_times_out(10, "", stall(String::new())),
        assert_times_out(5, "408", stall("GET / HT".into())),
        assert_times_out(
            10,
            "within 10 s",
            stall(incomplete_request(
                &format!("POST /runtime/agents/{}/mcp", agent.id),
                &agent.key,
            )),
        ),
        assert_times_out(
            30,
            "stalled",
            stall(incomplete_request(
                "PUT /admin/v1/workspaces/acme/files/a",
                TOKEN,
            )),
        ),
        assert_times_out(75, "200", stall("GET /healthz HTTP/1.1\r\n\r\n".into())),
        assert_times_out(30, "within 30 s", call("call")),
        assert_times_out(5, "within 5 s", call("handshake")),
        assert_times_out(10, "within 10 s", call("token")),
        assert_times_out(
            60,
            "within 60 s",
            put("connections/far", json!({"openapi": {"url": url}})),
        ),
        assert_times_out(
            10,
            "not answering",
            put("mcp-servers/far", json!({"url": url})),
        ),
        assert_times_out(30, "within 30 s", async {
            let (response, _) =
                join(put("mcp-servers/mute", json!({"url": mute_url})), mute_end).await;
            response
        }),
        assert_times_out(25, "GET", async {
            let (_, received) = join(call("idle"), idle_end).await;
            received
        }),
        Box::pin(assert_timeouts_with_locked_tables()),
        assert_times_out(
            5,
            "RATE_LIMITED",
            exceed_concurrency(1, "connection_slot_get", json!({"id": 1})),
        ),
        assert_times_out(
            10,
            "busy",
            exceed_concurrency(
                4,
                "agnt_db_execute_sql",
                json!({"sql": "SELECT pg_sleep(99)"}),
            ),
        ),
        assert_times_out(
            10,
            "RATE_LIMITED",
            exceed_concurrency(8, "agnt_typescript_run_skill", json!({"skill": "s"})),
        ),
    ])
    .await;
}
