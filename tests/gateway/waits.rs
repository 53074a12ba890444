//! The waits of `docs/limits.md`, all at once. Each must end, and not before its time, which holds on a slow machine too.

use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

/// `work` gives what was said at the end, which must hold `words`.
fn lasts<'a>(seconds: u64, words: &'a str, work: impl Future<Output = String> + 'a) -> LocalBoxFuture<'a, ()> {
    Box::pin(async move {
        let started = Instant::now();
        let said = tokio::time::timeout(Duration::from_secs(seconds + 60), work).await.unwrap();
        assert!(
            said.contains(words) && started.elapsed().as_secs() >= seconds,
            "{seconds} s, {words}: {:?}, {said}",
            started.elapsed()
        );
    })
}

#[tokio::test]
async fn every_wait_ends_and_none_early() {
    let silent = raw(async |mut stream| drop(stream.read_to_end(&mut Vec::new()).await)).await;
    let (gateway, url) = (Gateway::start().await, format!("http://{silent}"));
    let oauth =
        json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "b", "token_url": url});
    let connections = json!({
        "call": source(&url),
        "handshake": source(&format!("https://{silent}")),
        "token": with(source(&url), json!({"auth": oauth})),
        "slot": with(source(&url), json!({"max_concurrency": 1, "timeout_seconds": 20})),
    });
    let skill = json!({"description": "d", "source": "export default (_, tools) => tools.call('connection_call_get', {id: 1})", "timeout_seconds": 25});
    gateway.admin("PUT workspaces/acme", json!({"connections": connections, "skills": {"s": skill}})).await;
    let config = json!({"tools": ["*"], "workspace_db": {"enabled": true}, "code_execution": {"enabled": true, "skills": ["s"]}});
    let agent = gateway.agent("a", config).await;
    agent.sql("SELECT 1").await.json();

    let stall = async |sent: String| {
        let (mut stream, mut said) = (TcpStream::connect(&gateway.addresses()[0]).await.unwrap(), String::new());
        stream.write_all(sent.as_bytes()).await.unwrap();
        stream.read_to_string(&mut said).await.map(|_| said).unwrap()
    };
    let begun = |request: &str, key: &str| {
        format!("{request} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: 9\r\n\r\n1")
    };
    let put = |path: &str, body: Value| {
        let request = gateway.client.put(format!("{}/admin/v1/workspaces/acme/{path}", gateway.url)).json(&body);
        async {
            request.bearer_auth(TOKEN).timeout(Duration::from_secs(200)).send().await.unwrap().text().await.unwrap()
        }
    };
    let call =
        async |source: &str| agent.call(&format!("connection_{source}_get"), json!({"id": 1})).await.0.to_string();
    // Of one more call than may run at once, the first to end is the one that never got its turn.
    let crowd = async |most: usize, tool: &str, arguments: Value| {
        let calls = (0..=most).map(|_| Box::pin(agent.call(tool, arguments.clone())));
        let (first, _, rest) = futures_util::future::select_all(calls).await;
        assert!(join_all(rest).await.iter().all(|outcome| outcome.code() == "TIMEOUT"));
        first.0.to_string()
    };
    join_all([
        lasts(10, "", stall(String::new())),
        lasts(5, "408", stall("GET / HT".into())),
        lasts(10, "within 10 s", stall(begun(&format!("POST /runtime/agents/{}/mcp", agent.id), &agent.key))),
        lasts(30, "stalled", stall(begun("PUT /admin/v1/workspaces/acme/files/a", TOKEN))),
        lasts(75, "200", stall("GET /healthz HTTP/1.1\r\n\r\n".into())),
        lasts(30, "within 30 s", call("call")),
        lasts(5, "within 5 s", call("handshake")),
        lasts(10, "within 10 s", call("token")),
        lasts(60, "within 60 s", put("connections/far", json!({"openapi": {"url": url}}))),
        lasts(10, "not answering", put("mcp-servers/far", json!({"url": url}))),
        lasts(5, "RATE_LIMITED", crowd(1, "connection_slot_get", json!({"id": 1}))),
        lasts(10, "busy", crowd(4, "agnt_db_execute_sql", json!({"sql": "SELECT pg_sleep(99)"}))),
        lasts(10, "RATE_LIMITED", crowd(8, "agnt_typescript_run_skill", json!({"skill": "s"}))),
    ])
    .await;
}
