mod agent;
mod database;
#[cfg(target_os = "linux")]
mod disk;
mod gateway;
mod upstream;

use std::path::Path;
use std::time::{Duration, Instant};

pub use agent::{ALWAYS, Agent, Outcome};
pub use database::{Database, Server};
#[cfg(target_os = "linux")]
pub use disk::Disk;
pub use gateway::{Gateway, Setup, TOKEN, command};
pub use serde_json::{Value, json};
pub use upstream::{Response, Upstream, answer, raw, read_head};

/// Polls until `check` holds, and fails after a deadline that only a fault reaches.
pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !check().await {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Without the system's certificates, which a debug build is slow to read.
pub fn plain_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .no_gzip()
        .tls_certs_only([])
        .timeout(Duration::from_secs(60))
}

pub fn client() -> reqwest::Client {
    plain_client().build().unwrap()
}

pub async fn read(response: reqwest::Response) -> (u16, Value) {
    let status = response.status().as_u16();
    let body = response.text().await.unwrap();
    (
        status,
        serde_json::from_str(&body).unwrap_or(if body.is_empty() {
            Value::Null
        } else {
            body.into()
        }),
    )
}

/// A source at `base_url` with two operations, `get` and `post`, on `/items/{id}`.
pub fn source(base_url: &str) -> Value {
    let limit =
        json!({"name": "limit", "in": "query", "schema": {"type": "integer", "maximum": 100}});
    let item = json!({
        "get": {"operationId": "get", "parameters": [limit]},
        "post": {"operationId": "post", "requestBody": {"content": {"application/json": {}}}},
    });
    source_of(base_url, json!({"/items/{id}": item}))
}

/// A source at `base_url` whose spec has these `paths`.
pub fn source_of(base_url: &str, paths: Value) -> Value {
    json!({"openapi": {"inline": {"openapi": "3.1.0", "paths": paths}}, "base_url": base_url})
}

/// `base` with the members of `more` added.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    base
}

/// As a Windows editor would.
pub fn save(folder: &Path, name: &str, pem: &str) -> String {
    std::fs::write(
        folder.join(name),
        format!("\u{feff}{}", pem.replace('\n', "\r\n")),
    )
    .unwrap();
    folder.join(name).display().to_string()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The member `key` of each item.
pub fn column<'a>(items: impl IntoIterator<Item = &'a Value>, key: &str) -> Value {
    items.into_iter().map(|item| item[key].clone()).collect()
}
