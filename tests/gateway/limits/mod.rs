//! The limits of `docs/limits.md`. Each size or count is tested at its limit and just past it.

mod admin_api;
mod built_in_tools;
mod concurrency;
mod config;
mod requests;
mod timeouts;
mod upstreams;
mod workspace_data;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const KB: usize = 1 << 10;
const MB: usize = 1 << 20;

/// Asserts that `accepts` is true at `limit`, and false one past it.
async fn assert_limit(what: &str, limit: usize, accepts: impl AsyncFn(usize) -> bool) {
    assert_limit_within(what, limit, 0, accepts).await;
}

/// For a limit that also counts an envelope around the value. `slack` leaves room for that envelope.
async fn assert_limit_within(
    what: &str,
    limit: usize,
    slack: usize,
    accepts: impl AsyncFn(usize) -> bool,
) {
    assert!(
        accepts(limit - slack).await,
        "{what}: refused below its limit"
    );
    assert!(!accepts(limit + 1).await, "{what}: accepted past its limit");
}

fn filler(len: usize) -> String {
    "x".repeat(len)
}

/// An object with the members `n0`, `n1` and so on.
fn numbered_object(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("n{n}"), value(n))).collect()
}

/// Sends the head of an admin request with `Expect: 100-continue`, and no body.
async fn send_expect_continue(gateway: &Gateway, request: &str, len: usize) -> TcpStream {
    let mut stream = TcpStream::connect(&gateway.addresses()[0]).await.unwrap();
    let headers =
        format!("authorization: Bearer {TOKEN}\r\nexpect: 100-continue\r\ncontent-length: {len}");
    let head = format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

/// Whether an admin request under `workspaces/acme/` succeeds. A 5xx fails the test.
async fn admin_accepts(gateway: &Gateway, request: &str, body: Value) -> bool {
    let request = request.replacen(' ', " workspaces/acme/", 1);
    let (status, response) = gateway.request(&request, body).await;
    assert!(status < 500, "{response}");
    status == 200
}
