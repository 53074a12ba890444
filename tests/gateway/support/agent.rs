//! A plain MCP client.

use super::{Gateway, Value, client, json, read};

pub const ALWAYS: [&str; 9] = [
    "agnt_credits_balance",
    "agnt_usage_recent",
    "agnt_webhooks_send",
    "escalate_to_human",
    "agnt_files_list",
    "agnt_files_get",
    "agnt_files_read",
    "agnt_files_upload",
    "agnt_request_config_change",
];

#[derive(Clone)]
pub struct Agent {
    pub id: String,
    pub url: String,
    pub key: String,
    client: reqwest::Client,
}

impl From<&Value> for Agent {
    fn from(answer: &Value) -> Self {
        let text = |key: &str| answer[key].as_str().unwrap().to_owned();
        Self {
            id: text("id"),
            url: text("mcp_url"),
            key: text("key"),
            client: client(),
        }
    }
}

/// A call's result.
#[derive(Debug)]
pub struct Outcome(pub Value);

impl Outcome {
    pub fn is_success(&self) -> bool {
        self.0["isError"] == false
    }

    pub fn text(&self) -> &str {
        assert!(self.is_success(), "{}", self.0);
        self.0["content"][0]["text"].as_str().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    pub fn says(&self, words: &str) -> bool {
        self.error()["message"].as_str().unwrap().contains(words)
    }

    pub fn error(&self) -> Value {
        assert_eq!(self.0["isError"], true, "{}", self.0);
        serde_json::from_str::<Value>(self.0["content"][0]["text"].as_str().unwrap()).unwrap()["error"].take()
    }

    pub fn code(&self) -> Value {
        self.error()["code"].take()
    }
}

impl Agent {
    /// The same agent at another replica, or after a restart.
    pub fn at(&self, gateway: &Gateway) -> Self {
        Self {
            url: format!("{}/runtime/agents/{}/mcp", gateway.url, self.id),
            ..self.clone()
        }
    }

    pub fn with_key(&self, key: &Value) -> Self {
        let mut agent = self.clone();
        key.as_str().unwrap().clone_into(&mut agent.key);
        agent
    }

    pub fn post(&self) -> reqwest::RequestBuilder {
        self.client.post(&self.url).bearer_auth(&self.key)
    }

    pub fn legacy(&self, method: &str, params: Value) -> reqwest::RequestBuilder {
        self.post()
            .json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
    }

    pub fn modern(&self, method: &str, mut params: Value) -> reqwest::RequestBuilder {
        params["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
        let name = params["name"].as_str().unwrap_or_default().to_owned();
        self.legacy(method, params)
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", method)
            .header("mcp-name", name)
    }

    pub async fn rpc(&self, method: &str, params: Value) -> (u16, Value) {
        read(self.legacy(method, params).send().await.unwrap()).await
    }

    pub async fn status(&self) -> u16 {
        self.rpc("ping", json!({})).await.0
    }

    /// Without the tools that every agent has.
    pub async fn tools(&self) -> Vec<String> {
        self.all_tools()
            .await
            .into_iter()
            .filter(|name| !ALWAYS.contains(&name.as_str()))
            .collect()
    }

    pub async fn all_tools(&self) -> Vec<String> {
        let (_, answer) = self.rpc("tools/list", json!({})).await;
        answer["result"]["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().to_owned())
            .collect()
    }

    pub async fn call(&self, name: &str, arguments: Value) -> Outcome {
        let (status, mut answer) = self
            .rpc("tools/call", json!({"name": name, "arguments": arguments}))
            .await;
        assert!(
            status == 200 && answer["result"].is_object(),
            "{status} {answer}"
        );
        Outcome(answer["result"].take())
    }

    pub async fn db(&self, tool: &str, arguments: Value) -> Outcome {
        self.call(&format!("agnt_db_{tool}"), arguments).await
    }

    pub async fn sql(&self, sql: &str) -> Outcome {
        self.db("execute_sql", json!({ "sql": sql })).await
    }

    /// The first value of the statement's first row.
    pub async fn value(&self, sql: &str) -> Value {
        self.sql(sql).await.json()["rows"][0]
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .clone()
    }

    pub async fn migrate(&self, sql: &str) -> Outcome {
        self.db(
            "apply_migration",
            json!({"name": uuid::Uuid::new_v4(), "sql": sql}),
        )
        .await
    }

    /// Calls `POST /items/{id}` of the connection `api`.
    pub async fn send(&self, id: &str) -> Outcome {
        self.call("connection_api_post", json!({"id": id, "body": {}}))
            .await
    }

    /// Calls `GET /items/{id}` of the connection `api`.
    pub async fn get(&self, id: &str) -> Outcome {
        self.call("connection_api_get", json!({ "id": id })).await
    }
}
