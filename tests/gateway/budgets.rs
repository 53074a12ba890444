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

async fn successes(agent: &Agent, calls: usize) -> usize {
    let outcomes = join_all((0..calls).map(|_| agent.get("1"))).await;
    assert!(
        outcomes
            .iter()
            .all(|outcome| outcome.is_success() || outcome.code() == "BUDGET_EXCEEDED")
    );
    outcomes
        .iter()
        .filter(|outcome| outcome.is_success())
        .count()
}

#[tokio::test]
async fn a_budget_is_exact_under_racing_calls_and_across_kill_9() {
    let upstream = Upstream::start(|request| {
        answer(
            if request.uri().path() == "/items/bad" {
                500
            } else {
                200
            },
            &[],
            "",
        )
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = deploy(&gateway, &upstream, json!({"cents_per_day": 16})).await;
    assert_eq!(
        (agent.get("bad").await.code(), successes(&agent, 4).await),
        (json!("UPSTREAM_ERROR"), 4)
    );
    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    assert_eq!(successes(&agent, 40).await, 6);
    let standing = agent.call("agnt_credits_balance", json!({})).await.json();
    let day = &standing["budgets"][0];
    assert_eq!(
        json!([
            standing["balance_cents"],
            day["period"],
            day["spent_cents"],
            day["remaining_cents"]
        ]),
        json!([985, "day", 15, 1])
    );
    assert_eq!(agent.get("1").await.error()["budget"], *day);

    gateway
        .admin(
            "PUT workspaces/acme/agents/thrifty",
            json!({"tools": ["*"], "budget": {"cents_per_month": 18}}),
        )
        .await;
    assert_eq!(successes(&agent, 10).await, 2);
    assert_eq!(agent.get("1").await.error()["budget"]["period"], "month");
}

#[tokio::test]
async fn a_new_budget_counts_what_any_replica_spent_today_and_nothing_older() {
    let (first, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&first, &upstream, json!({})).await;
    first
        .setup
        .database
        .run(&format!(
            "INSERT INTO agent_spending VALUES ('{}', (now() AT TIME ZONE 'UTC')::date - 1, 500)",
            agent.id
        ))
        .await;
    let second = Setup::on(&first.setup.database).start().await;
    assert_eq!(successes(&agent, 3).await, 3);
    second
        .admin(
            "PUT workspaces/acme/agents/thrifty",
            json!({"tools": ["*"], "budget": {"cents_per_day": 6}}),
        )
        .await;
    let agent = agent.at(&second);
    let left = async || {
        agent.call("agnt_credits_balance", json!({})).await.json()["budgets"][0]["remaining_cents"]
            .to_string()
    };
    eventually("the other replica's spending is known", async || {
        left().await == "1.5"
    })
    .await;
    assert_eq!(successes(&agent, 5).await, 1);
}

#[tokio::test]
async fn the_ledger_adds_up_to_the_balance() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = deploy(&gateway, &upstream, json!({})).await;
    successes(&agent, 4).await;
    gateway.balance().await;
    gateway
        .setup
        .database
        .run("UPDATE usage_hourly SET hour = hour - interval '2 hours'; DELETE FROM usage_logs")
        .await;
    successes(&agent, 2).await;
    for _ in 0..2 {
        gateway.top_up(7).await;
    }
    let (mut amounts, mut cursor) = (Vec::new(), json!(""));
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
