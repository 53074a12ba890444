//! The waits of `docs/limits.md`, all at once. Each must end, and not before its time, which holds on a slow machine too.

use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, join, join_all};
use nix::sys::signal::{Signal, kill};
use sqlx::Executor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// `work` gives what was said at the end, which must hold `words`.
fn lasts<'a>(
    seconds: u64,
    words: &'a str,
    work: impl Future<Output = String> + 'a,
) -> LocalBoxFuture<'a, ()> {
    Box::pin(async move {
        let started = Instant::now();
        let said = tokio::time::timeout(Duration::from_secs(seconds + 60), work)
            .await
            .unwrap();
        assert!(
            said.contains(words) && started.elapsed().as_secs() >= seconds,
            "{seconds} s, {words}: {:?}, {said}",
            started.elapsed()
        );
    })
}

/// An upstream that answers its first request, and tells when its connection has been closed.
async fn answers_once(body: Value) -> (String, impl Future<Output = String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (
        format!("http://{}", listener.local_addr().unwrap()),
        async move {
            let ((mut stream, _), body, mut heard) = (
                listener.accept().await.unwrap(),
                body.to_string(),
                String::new(),
            );
            heard += &read_head(&mut stream).await;
            let answer = format!(
                "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
            stream.write_all(answer.as_bytes()).await.unwrap();
            stream
                .read_to_string(&mut heard)
                .await
                .map(|_| heard)
                .unwrap()
        },
    )
}

/// On a gateway of its own whose tables are locked: a built-in tool's statement, and then a drain and its last flush.
async fn behind_a_lock() {
    let (gateway, upstream) = (
        Setup::new()
            .await
            .flags(&["--drain-seconds", "20"])
            .start()
            .await,
        Upstream::ok().await,
    );
    let agent = gateway.connected(source(&upstream.url)).await;
    let mut holder = gateway.setup.database.connect().await;
    holder
        .execute("BEGIN; LOCK files, usage_logs")
        .await
        .unwrap();
    lasts(20, "UNAVAILABLE", async {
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
    upstream.reaches(1).await;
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
        lasts(19, "error sending", cut_off),
        lasts(20 + 14, "still in the spool", stopped),
    ])
    .await;
}

#[tokio::test]
async fn every_wait_ends_and_none_early() {
    let silent = raw(async |mut stream| drop(stream.read_to_end(&mut Vec::new()).await)).await;
    let (gateway, url) = (Gateway::start().await, format!("http://{silent}"));
    let oauth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "b", "token_url": url});
    let (idle_url, idle_end) = answers_once(json!({})).await;
    let (mute_url, mute_end) = answers_once(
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
    agent.sql("SELECT 1").await.json();

    let stall = async |sent: String| {
        let (mut stream, mut said) = (
            TcpStream::connect(&gateway.addresses()[0]).await.unwrap(),
            String::new(),
        );
        stream.write_all(sent.as_bytes()).await.unwrap();
        stream
            .read_to_string(&mut said)
            .await
            .map(|_| said)
            .unwrap()
    };
    let begun = |request: &str, key: &str| {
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
        agent
            .call(&format!("connection_{source}_get"), json!({"id": 1}))
            .await
            .0
            .to_string()
    };
    // Of one more call than may run at once, the first to end is the one that never got its turn.
    let crowd = async |most: usize, tool: &str, arguments: Value| {
        let calls = (0..=most).map(|_| Box::pin(agent.call(tool, arguments.clone())));
        let (first, _, rest) = futures_util::future::select_all(calls).await;
        assert!(
            join_all(rest)
                .await
                .iter()
                .all(|outcome| outcome.code() == "TIMEOUT")
        );
        first.0.to_string()
    };
    join_all([
        lasts(10, "", stall(String::new())),
        lasts(5, "408", stall("GET / HT".into())),
        lasts(
            10,
            "within 10 s",
            stall(begun(
                &format!("POST /runtime/agents/{}/mcp", agent.id),
                &agent.key,
            )),
        ),
        lasts(
            30,
            "stalled",
            stall(begun("PUT /admin/v1/workspaces/acme/files/a", TOKEN)),
        ),
        lasts(75, "200", stall("GET /healthz HTTP/1.1\r\n\r\n".into())),
        lasts(30, "within 30 s", call("call")),
        lasts(5, "within 5 s", call("handshake")),
        lasts(10, "within 10 s", call("token")),
        lasts(
            60,
            "within 60 s",
            put("connections/far", json!({"openapi": {"url": url}})),
        ),
        lasts(
            10,
            "not answering",
            put("mcp-servers/far", json!({"url": url})),
        ),
        lasts(30, "within 30 s", async {
            join(put("mcp-servers/mute", json!({"url": mute_url})), mute_end)
                .await
                .0
        }),
        lasts(25, "GET", async { join(call("idle"), idle_end).await.1 }),
        Box::pin(behind_a_lock()),
        lasts(
            5,
            "RATE_LIMITED",
            crowd(1, "connection_slot_get", json!({"id": 1})),
        ),
        lasts(
            10,
            "busy",
            crowd(
                4,
                "agnt_db_execute_sql",
                json!({"sql": "SELECT pg_sleep(99)"}),
            ),
        ),
        lasts(
            10,
            "RATE_LIMITED",
            crowd(8, "agnt_typescript_run_skill", json!({"skill": "s"})),
        ),
    ])
    .await;
}
