//! A plain MCP client.

use super::{Gateway, Value, client, json, read};

/// The tools that every agent has, unless it excludes them.
pub const DEFAULT_TOOLS: &[&str] = &[
    "agnt_credits_balance",
    "agnt_usage_recent",
    "agnt_webhooks_send",
    "escalate_to_human",
    "agnt_result_read",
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
    fn from(response: &Value) -> Self {
        let text = |key: &str| response[key].as_str().unwrap().to_owned();
        Self {
            id: text("id"),
            url: text("mcp_url"),
            key: text("key"),
            client: client(),
        }
    }
}

/// The `result` of a `tools/call`. An accessor panics if the call did not end the way that it expects.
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

    /// Asserts that the call succeeded, and that its text is JSON.
    pub fn assert_success(&self) {
        self.json();
    }

    pub fn error(&self) -> Value {
        assert_eq!(self.0["isError"], true, "{}", self.0);
        let text = self.0["content"][0]["text"].as_str().unwrap();
        let mut body: Value = serde_json::from_str(text).unwrap();
        body["error"].take()
    }

    pub fn error_code(&self) -> Value {
        self.error()["code"].take()
    }

    pub fn error_contains(&self, part: &str) -> bool {
        self.error()["message"].as_str().unwrap().contains(part)
    }
}

pub fn count_successes(outcomes: &[Outcome]) -> usize {
    outcomes
        .iter()
        .filter(|outcome| outcome.is_success())
        .count()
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

    /// A request from a client of an MCP version before 2026-07-28.
    pub fn legacy(&self, method: &str, params: Value) -> reqwest::RequestBuilder {
        self.post()
            .json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
    }

    /// A request in MCP 2026-07-28, whose headers repeat parts of its body.
    pub fn modern(&self, method: &str, params: Value) -> reqwest::RequestBuilder {
        self.modern_with(method, params, json!({}))
    }

    pub fn modern_with(
        &self,
        method: &str,
        mut params: Value,
        capabilities: Value,
    ) -> reqwest::RequestBuilder {
        params["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": capabilities});
        let name = ["name", "uri", "taskId"]
            .into_iter()
            .find_map(|key| params[key].as_str());
        let name = name.unwrap_or_default().to_owned();
        self.legacy(method, params)
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", method)
            .header("mcp-name", name)
    }

    pub async fn rpc(&self, method: &str, params: Value) -> (u16, Value) {
        read(self.legacy(method, params).send().await.unwrap()).await
    }

    /// The status that a modern client gets for a call.
    pub async fn call_status(&self, params: Value) -> u16 {
        let response = self.modern("tools/call", params).send().await;
        response.unwrap().status().as_u16()
    }

    pub async fn ping_status(&self) -> u16 {
        let (status, response) = self.rpc("ping", json!({})).await;
        assert_eq!(status == 200, response["result"].is_object(), "{response}");
        status
    }

    /// Turns off its `max_result_kb`. It must be in the workspace `acme`.
    pub async fn with_whole_results(self, gateway: &Gateway) -> Self {
        gateway
            .admin(
                &format!("PATCH workspaces/acme/agents/{}", self.id),
                json!({"max_result_kb": 16_384}),
            )
            .await;
        self
    }

    /// The names of the agent's tools, without [`DEFAULT_TOOLS`].
    pub async fn tools(&self) -> Vec<String> {
        self.all_tools()
            .await
            .into_iter()
            .filter(|name| !DEFAULT_TOOLS.contains(&name.as_str()))
            .collect()
    }

    pub async fn all_tools(&self) -> Vec<String> {
        let (_, response) = self.rpc("tools/list", json!({})).await;
        response["result"]["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().to_owned())
            .collect()
    }

    pub async fn call(&self, name: &str, arguments: Value) -> Outcome {
        let (status, mut response) = self
            .rpc("tools/call", json!({"name": name, "arguments": arguments}))
            .await;
        assert_eq!(status, 200, "{response}");
        assert!(response["result"].is_object(), "{response}");
        Outcome(response["result"].take())
    }

    pub async fn db(&self, tool: &str, arguments: Value) -> Outcome {
        self.call(&format!("agnt_db_{tool}"), arguments).await
    }

    pub async fn sql(&self, sql: &str) -> Outcome {
        self.db("execute_sql", json!({ "sql": sql })).await
    }

    /// The first value of the statement's first row.
    pub async fn sql_value(&self, sql: &str) -> Value {
        let result = self.sql(sql).await.json();
        let first_row = result["rows"][0].as_object().unwrap();
        first_row.values().next().unwrap().clone()
    }

    pub async fn migrate(&self, sql: &str) -> Outcome {
        self.db(
            "apply_migration",
            json!({"name": uuid::Uuid::new_v4(), "sql": sql}),
        )
        .await
    }

    /// Calls `POST /items/{id}` of the connection `api`.
    pub async fn post_item(&self, id: &str) -> Outcome {
        self.call("connection_api_post", json!({"id": id, "body": {}}))
            .await
    }

    /// Calls `GET /items/{id}` of the connection `api`.
    pub async fn get_item(&self, id: &str) -> Outcome {
        self.call("connection_api_get", json!({ "id": id })).await
    }
}
