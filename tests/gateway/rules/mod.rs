//! `writes`, `rules` and `up_to`.

mod decisions;
mod limits;
mod saving;

use crate::support::*;

const REFUND: &str = "connection_api_refund";

/// A shop with one read and one write, whose body has `amount`, `currency`, `force` and `items`.
fn shop(vendor: &Upstream) -> Value {
    let item = json!({"type": "object", "properties": {"sku": {"type": "string"}, "price": {"type": "number"}}});
    let body = json!({"type": "object", "properties": {
        "amount": {"type": "number"},
        "currency": {"type": "string", "enum": ["eur", "usd"]},
        "force": {"type": "boolean"},
        "items": {"type": "array", "items": item},
    }});
    let parameters = json!([
        {"name": "limit", "in": "query", "schema": {"type": "integer"}},
        {"name": "filter", "in": "query", "schema": {"type": "object"}},
        {"name": "mode", "in": "header", "schema": {"type": "string", "default": "live"}},
    ]);
    let refund = json!({"operationId": "refund", "parameters": parameters, "requestBody": {"content": {"application/json": {"schema": body}}}});
    source_of(
        &vendor.url,
        json!({"/refunds": {"post": refund, "get": {"operationId": "list"}}}),
    )
}

async fn deploy(vendor: &Upstream, settings: Value) -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    gateway.connected(shop(vendor)).await;
    let agent = gateway
        .agent(
            "support",
            with(
                json!({"tools": ["*"], "approval_wait_seconds": 0}),
                settings,
            ),
        )
        .await;
    (gateway, agent)
}

/// `allow`, `ask` or `deny`, or else the failure's code.
async fn verdict(agent: &Agent, tool: &str, arguments: Value) -> String {
    let outcome = agent.call(tool, arguments).await;
    if outcome.is_success() {
        return "allow".into();
    }
    match text(&outcome.error_code()) {
        "APPROVAL_REQUIRED" => "ask".into(),
        "DENIED_BY_RULE" => "deny".into(),
        other => other.into(),
    }
}

async fn refund(agent: &Agent, amount: impl Into<Value>) -> String {
    verdict(agent, REFUND, json!({"body": {"amount": amount.into()}})).await
}
