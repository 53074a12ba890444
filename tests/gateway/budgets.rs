//! Budgets, and the ledger.

use futures_util::future::join_all;

use crate::support::*;

async fn deploy(gateway: &Gateway, upstream: &Upstream, budget: Value) -> Agent {
    gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 1.5})))
        .await;
    gateway.top_up(1_000).await;
    gateway
        .agent("thrifty", json!({"tools": ["*"], "budget": budget}))
        .await
}

/// Makes concurrent calls, and counts those that succeed. The rest must be refused by the budget.
async fn count_paid_calls(agent: &Agent, calls: usize) -> usize {
    let outcomes = join_all((0..calls).map(|_| agent.get_item("1"))).await;
    for outcome in &outcomes {
        assert!(outcome.is_success() || outcome.error_code() == "BUDGET_EXCEEDED");
    }
    count_successes(&outcomes)
}

#[tokio::test]
async fn a_budget_is_exact_under_racing_calls_and_across_kill_9() {
    let upstream = Upstream::start(|request| {
        let status = if request.uri().path() == "/items/bad" {
            500
        } else {
            200
        };
        respond(status, &[], "")
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = deploy(&gateway, &upstream, json!({"cents_per_day": 16})).await;
    assert_eq!(agent.get_item("bad").await.error_code(), "UPSTREAM_ERROR");
    assert_eq!(count_paid_calls(&agent, 4).await, 4);
    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    assert_eq!(count_paid_calls(&agent, 40).await, 6);
    let credits = agent.call("agnt_credits_balance", json!({})).await.json();
    let day = &credits["budgets"][0];
    assert_eq!(credits["balance_cents"], 985);
    assert_eq!(day["period"], "day");
    assert_eq!(day["spent_cents"], 15);
    assert_eq!(day["remaining_cents"], 1);
    assert_eq!(agent.get_item("1").await.error()["budget"], *day);

    gateway
        .admin(
            "PUT workspaces/acme/agents/thrifty",
            json!({"tools": ["*"], "budget": {"cents_per_month": 18}}),
        )
        .await;
    assert_eq!(count_paid_calls(&agent, 10).await, 2);
    assert_eq!(
        agent.get_item("1").await.error()["budget"]["period"],
        "month"
    );
}

#[tokio::test]
async fn a_new_budget_counts_what_any_replica_spent_today_and_nothing_older() {
    let first = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&first, &upstream, json!({})).await;
    let spend_yesterday = format!(
        "INSERT INTO agent_spending VALUES ('{}', (now() AT TIME ZONE 'UTC')::date - 1, 500)",
        agent.id
    );
    first.setup.database.run(&spend_yesterday).await;
    let second = Setup::on(&first.setup.database).start().await;
    assert_eq!(count_paid_calls(&agent, 3).await, 3);
    second
        .admin(
            "PUT workspaces/acme/agents/thrifty",
            json!({"tools": ["*"], "budget": {"cents_per_day": 6}}),
        )
        .await;
    let agent = agent.at(&second);
    let remaining = async || {
        let credits = agent.call("agnt_credits_balance", json!({})).await.json();
        credits["budgets"][0]["remaining_cents"].to_string()
    };
    eventually("the other replica's spending is known", async || {
        remaining().await == "1.5"
    })
    .await;
    assert_eq!(count_paid_calls(&agent, 5).await, 1);
}

#[tokio::test]
async fn the_ledger_adds_up_to_the_balance() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = deploy(&gateway, &upstream, json!({})).await;
    count_paid_calls(&agent, 4).await;
    gateway.balance().await;
    gateway
        .setup
        .database
        .run("UPDATE usage_hourly SET hour = hour - interval '2 hours'; DELETE FROM usage_logs")
        .await;
    count_paid_calls(&agent, 2).await;
    for _ in 0..2 {
        gateway.top_up(7).await;
    }
    let mut amounts = Vec::new();
    let mut cursor = json!("");
    while let Some(after) = cursor.as_str() {
        let mut page = gateway
            .show(&format!(
                "workspaces/acme/credits/ledger?limit=1&cursor={after}"
            ))
            .await;
        assert_eq!(page["balance_cents"], 998);
        amounts.push(page["items"][0]["amount_cents"].as_i64().unwrap());
        cursor = page["next_cursor"].take();
    }
    amounts.sort();
    assert_eq!(amounts, [-6, -3, 7, 1_000]);
}
