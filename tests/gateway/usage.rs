//! The usage log, its rollups and its retention.

use crate::support::*;

#[tokio::test]
async fn every_call_is_a_row_and_only_successes_cost() {
    let upstream = Upstream::start(|request| {
        respond(if request.method() == "GET" { 200 } else { 500 }, &[], "x")
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"cost_cents": 12_345.678_9}),
        ))
        .await;
    let other = gateway.agent("other", json!({"tools": ["*"]})).await;
    gateway.top_up(100_000).await;
    agent.get_item("1").await;
    agent
        .call("connection_api_get", json!({"id": "1", "limit": "many"}))
        .await;
    agent
        .rpc("tools/call", json!({"name": "nul\u{0}\"quote"}))
        .await;
    agent.call("connection_api_post", json!({"id": "1"})).await;
    other.get_item("1").await;

    let rows = gateway.usage("").await;
    let summary = rows.iter().rev().map(|row| {
        json!([
            row["provider_id"],
            row["status"],
            row["cost_cents"],
            row["metadata"]["error_code"]
        ])
    });
    let paid = json!(["api", "success", 12_345.678_9, null]);
    let failed = [
        ("api", "INVALID_ARGUMENTS"),
        ("unknown", "UNKNOWN_TOOL"),
        ("api", "UPSTREAM_ERROR"),
    ]
    .map(|(provider, code)| json!([provider, "error", 0, code]));
    assert_eq!(
        Value::from_iter(summary),
        json!([paid, failed[0], failed[1], failed[2], paid])
    );
    assert_eq!(
        rows[0]["metadata"],
        json!({"tool_name": "connection_api_get", "deployed_agent_id": other.id, "request_id": rows[0]["metadata"]["request_id"]})
    );
    assert_eq!(gateway.balance().await, "75308.6422");

    let middle = rows[2]["created_at"].as_str().unwrap();
    let since = format!("since={middle}");
    let until = format!("until={middle}");
    let by_id = format!("agent={}&status=error", agent.id);
    let filters = [
        ("agent=other", 1),
        (&by_id, 3),
        ("tool=connection_api_get", 3),
        ("tool=nul%EF%BF%BD%22quote", 1),
        ("status=upstream_error", 1),
        (&since, 3),
        (&until, 2),
        ("until=2020-01-01", 0),
    ];
    for (filter, count) in filters {
        assert_eq!(gateway.usage(filter).await.len(), count, "{filter}");
    }
    let mut paged = Vec::new();
    let mut cursor = Some(String::new());
    while let Some(after) = cursor {
        let page = gateway
            .show(&format!("workspaces/acme/usage?limit=2&cursor={after}"))
            .await;
        paged.extend(page["items"].as_array().unwrap().clone());
        cursor = page["next_cursor"].as_str().map(str::to_owned);
    }
    assert_eq!(paged, rows);
    for bad in [
        "limit=0",
        "since=yesterday",
        "status=fine",
        "cursor=x",
        "agnet=bot",
        "tool=%00",
    ] {
        let (status, _) = gateway
            .request(&format!("GET workspaces/acme/usage?{bad}"), Value::Null)
            .await;
        assert_eq!(status, 400, "{bad}");
    }
}

#[tokio::test]
async fn rollups_add_up_across_batches_and_outlive_their_rows() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    let database = gateway.setup.database.clone();
    for name in ["connection_api_get", "connection_api_get", "no", "nor"] {
        agent
            .rpc(
                "tools/call",
                json!({"name": name, "arguments": {"id": "1"}}),
            )
            .await;
        gateway.usage("").await;
    }
    let totals = async |gateway: &Gateway| {
        let page = gateway.show("workspaces/acme/usage/hourly").await;
        let hours = page["items"].as_array().unwrap();
        let calls = hours.iter().map(|hour| hour["calls"].as_u64().unwrap());
        let buckets = hours
            .iter()
            .flat_map(|hour| hour["latency_histogram"].as_array().unwrap())
            .map(|count| count.as_u64().unwrap());
        let unknown = hours
            .iter()
            .filter(|hour| hour["tool_name"] == "")
            .map(|hour| hour["errors"].as_u64().unwrap());
        [calls.sum::<u64>(), buckets.sum(), unknown.sum()]
    };
    assert_eq!(totals(&gateway).await, [4, 4, 2]);

    database
        .run(
            "SELECT ensure_usage_partition(current_date - days) FROM generate_series(38, 42) days;
            UPDATE usage_logs SET created_at = created_at - interval '40 days' WHERE status = 'error'",
        )
        .await;
    let gateway = gateway
        .stop()
        .flags(&["--usage-retention-days", "30"])
        .start()
        .await;
    eventually("the old day is dropped", async || {
        database.count("usage_logs").await == 2
    })
    .await;
    assert_eq!(totals(&gateway).await, [4, 4, 2]);
}
