//! Tool search. `tests/e2e/run rank-tools` measures its ranking on vendors' specs.

use crate::support::*;

async fn deploy(upstream: &Upstream) -> (Gateway, Agent) {
    let operations = [
        ("get", "/invoices", "listInvoices"),
        ("post", "/invoices", "createInvoice"),
        ("get", "/invoices/{id}/lines", "listInvoiceLines"),
        ("delete", "/invoices/{id}", "deleteInvoice"),
        ("post", "/refunds", "createRefund"),
        ("get", "/disputes", "listDisputes"),
        ("delete", "/customers/{id}", "deleteCustomer"),
    ];
    let mut spec = json!({"openapi": "3.1.0", "paths": {}});
    for (method, path, id) in operations {
        spec["paths"][path][method] = json!({ "operationId": id });
    }
    let gateway = Gateway::start().await;
    gateway
        .connected(json!({"openapi": {"inline": spec}, "base_url": upstream.url, "cost_cents": 2}))
        .await;
    let agent = gateway
        .agent(
            "seeker",
            json!({"tools": ["*"], "exclude_tools": ["*_customer"], "tool_search": true}),
        )
        .await;
    (gateway, agent)
}

async fn search(agent: &Agent, query: &str) -> Vec<Value> {
    let found = agent
        .call("agnt_tools_search", json!({ "query": query }))
        .await
        .json();
    found["tools"].as_array().unwrap().clone()
}

#[tokio::test]
async fn search_ranks_the_agents_own_tools_by_subject_and_action() {
    let (_gateway, agent) = deploy(&Upstream::ok().await).await;
    assert_eq!(
        agent.tools().await,
        ["agnt_tools_search", "agnt_tools_call"]
    );
    for (query, best) in [
        ("Which invoices are unpaid?", "list_invoices"),
        ("Get rid of invoice in_1042", "delete_invoice"),
        ("make a new invoice", "create_invoice"),
        ("what are the lines of this invoice", "list_invoice_lines"),
        ("Do we have any chargebacks?", "list_disputes"),
        ("connection_api_create_refund", "create_refund"),
    ] {
        let found = search(&agent, query).await;
        assert_eq!(
            found[0]["name"],
            json!(format!("connection_api_{best}")),
            "{query}"
        );
        assert_eq!(found[0]["inputSchema"]["type"], "object", "{query}");
    }
    for query in ["delete customer", "天気", "?"] {
        assert_eq!(search(&agent, query).await, Vec::<Value>::new(), "{query}");
    }
}

#[tokio::test]
async fn a_forwarded_call_is_checked_priced_and_logged_as_the_real_tool() {
    let upstream = Upstream::ok().await;
    let (gateway, agent) = deploy(&upstream).await;
    gateway.top_up(3).await;
    let forward = async |name: &str, arguments: Value| {
        agent
            .call(
                "agnt_tools_call",
                json!({"name": format!("connection_api_{name}"), "arguments": arguments}),
            )
            .await
    };
    assert_eq!(
        forward("delete_invoice", json!({})).await.error_code(),
        "INVALID_ARGUMENTS"
    );
    let outcome = forward("delete_customer", json!({"id": "1"})).await;
    assert_eq!(outcome.error_code(), "UNKNOWN_TOOL");
    let outcome = forward("delete_invoice", json!({"id": "1"})).await;
    assert!(outcome.is_success());
    let outcome = forward("delete_invoice", json!({"id": "1"})).await;
    assert_eq!(outcome.error_code(), "INSUFFICIENT_CREDITS");
    assert_eq!(upstream.count(), 1);
    assert_eq!(
        gateway
            .usage("tool=connection_api_delete_invoice")
            .await
            .len(),
        3
    );
    assert_eq!(gateway.balance().await, "1");
}
