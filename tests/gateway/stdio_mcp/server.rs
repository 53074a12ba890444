//! The test server, which the gateway knows by the slug `local`, and a reader of the gateway's event streams.

use std::time::Duration;

use crate::support::*;

pub const SERVER: &str = "workspaces/acme/mcp-servers/local";
pub const PYTHON: &str = "/usr/bin/python3";
pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/servers/stdio.py");

pub fn server(settings: Value) -> Value {
    let mut config = with(
        json!({"command": PYTHON, "args": [SCRIPT], "sandbox": {}}),
        settings,
    );
    if let Some(sandbox) = config["sandbox"].as_object_mut() {
        let read = sandbox.entry("read").or_insert(json!([]));
        read.as_array_mut().unwrap().push(SCRIPT.into());
    }
    config
}

/// Its agent has all tools, and `agent` besides.
pub async fn deploy(settings: Value, agent: Value) -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"mcp_servers": {"local": server(settings)}}),
        )
        .await;
    let agent = gateway
        .agent("bot", with(json!({"tools": ["*"]}), agent))
        .await;
    (gateway, agent)
}

pub async fn run(agent: &Agent, tool: &str, arguments: Value) -> Value {
    let outcome = agent.call(&format!("local_{tool}"), arguments).await;
    outcome.assert_success();
    outcome.json()
}

/// Whether any process has `word` among its arguments.
pub fn is_running(word: &str) -> bool {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut lines = processes
        .filter_map(|process| std::fs::read_to_string(process.path().join("cmdline")).ok());
    lines.any(|line| line.contains(word))
}

/// The messages of a response, which may be a stream or plain JSON.
pub struct Messages {
    response: reqwest::Response,
    unread: String,
}

impl Messages {
    pub async fn of(request: reqwest::RequestBuilder) -> Self {
        let request = request.header("accept", "application/json, text/event-stream");
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200);
        Self {
            response,
            unread: String::new(),
        }
    }

    /// Null at its end.
    pub async fn next(&mut self) -> Value {
        loop {
            while let Some((line, rest)) = self.unread.split_once('\n') {
                let message = serde_json::from_str(line.trim_start_matches("data:"));
                self.unread = rest.to_owned();
                if let Ok(message) = message {
                    return message;
                }
            }
            let chunk = tokio::time::timeout(Duration::from_secs(20), self.response.chunk()).await;
            match chunk.unwrap().unwrap() {
                Some(chunk) => self.unread.push_str(str::from_utf8(&chunk).unwrap()),
                None => {
                    return serde_json::from_str(&std::mem::take(&mut self.unread))
                        .unwrap_or_default();
                }
            }
        }
    }
}

/// The session id of a legacy client that has these capabilities.
pub async fn open_session(agent: &Agent, capabilities: Value) -> String {
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": capabilities});
    let response = agent.legacy("initialize", hello).send().await.unwrap();
    response.headers()["mcp-session-id"]
        .to_str()
        .unwrap()
        .to_owned()
}
