//! Balances and budgets on several replicas: none is overspent, and each can be spent to its end.

use futures_util::future::join_all;

use crate::support::*;

/// Each call costs a cent.
async fn three_replicas(
    database: &Database,
    upstream: &Upstream,
    cents: u64,
) -> (Vec<Gateway>, Agent) {
    let first = Setup::on(database).start().await;
    let agent = first.priced(upstream, cents).await;
    let mut replicas = vec![first];
    for _ in 0..2 {
        replicas.push(Setup::on(database).start().await);
    }
    let share = format!("leases WHERE cents = trunc({cents} / 6.0, 4)");
    eventually("each has leased a sixth", async || {
        database.count(&share).await == 3
    })
    .await;
    (replicas, agent)
}

/// Calls until one fails, which must be with `code`. Returns how many succeeded.
async fn spend_all(agent: &Agent, code: &str) -> usize {
    let mut successes = 0;
    loop {
        let outcome = agent.get_item("1").await;
        if !outcome.is_success() {
            assert_eq!(outcome.error_code(), code, "{}", outcome.0);
            return successes;
        }
        successes += 1;
    }
}

async fn race(replicas: &[Gateway], agent: &Agent, code: &str) -> usize {
    let clients = replicas.iter().cycle().take(4 * replicas.len());
    let successes =
        join_all(clients.map(async |replica| spend_all(&agent.at(replica), code).await));
    successes.await.iter().sum()
}

#[tokio::test]
async fn three_replicas_serve_exactly_a_thousand_calls_from_a_balance_of_a_thousand() {
    let upstream = Upstream::ok().await;
    let database = Database::fresh().await;
    let (replicas, agent) = three_replicas(&database, &upstream, 1_000).await;
    assert_eq!(race(&replicas, &agent, "INSUFFICIENT_CREDITS").await, 1_000);
    assert_eq!(upstream.count(), 1_000);
    eventually("all is billed", async || replicas[0].balance().await == "0").await;
}

#[tokio::test]
async fn one_replica_can_spend_what_idle_ones_have_leased() {
    let upstream = Upstream::ok().await;
    let (replicas, agent) = three_replicas(&Database::fresh().await, &upstream, 60).await;
    assert_eq!(
        spend_all(&agent.at(&replicas[1]), "INSUFFICIENT_CREDITS").await,
        60
    );
}

#[tokio::test]
async fn in_an_outage_each_replica_spends_only_its_lease() {
    let mut server = Server::start().await;
    let upstream = Upstream::ok().await;
    let (replicas, agent) = three_replicas(&server.database, &upstream, 60).await;
    server.stop();
    assert_eq!(race(&replicas, &agent, "UNAVAILABLE").await, 30);
    server.restart().await;
    eventually("all are back, with their usage", async || {
        server.database.count("live_replicas").await == 3
            && server
                .database
                .count("usage_logs WHERE status = 'success'")
                .await
                == 30
    })
    .await;
    assert_eq!(race(&replicas, &agent, "INSUFFICIENT_CREDITS").await, 30);
}

#[tokio::test]
async fn the_lease_of_a_vanished_replica_is_spent_until_it_returns_or_is_released() {
    let upstream = Upstream::ok().await;
    let (mut replicas, agent) = three_replicas(&Database::fresh().await, &upstream, 60).await;
    let [returning, _] = [(); 2].map(|()| replicas.pop().unwrap().kill_9());
    let survivor = &replicas[0];
    assert_eq!(spend_all(&agent, "INSUFFICIENT_CREDITS").await, 40);
    assert!(agent.get_item("1").await.error_contains("vanished"));

    let _returned = returning.start().await;
    assert_eq!(spend_all(&agent, "INSUFFICIENT_CREDITS").await, 10);

    let listed = survivor.show("replicas").await["items"].take();
    assert_eq!(
        column(listed.as_array().unwrap(), "live"),
        json!([true, false, true])
    );
    assert_eq!(listed[1]["leased_cents"], 10);
    let release = async |index: usize| {
        survivor
            .cli(&["replica", "release", text(&listed[index]["id"])])
            .await
    };
    assert!(release(0).await.unwrap_err().contains("is running"));
    assert!(
        survivor
            .cli(&["replica", "list"])
            .await
            .unwrap()
            .contains("vanished")
    );
    assert!(release(1).await.unwrap().contains("held 10 cents"));
    assert_eq!(spend_all(&agent, "INSUFFICIENT_CREDITS").await, 10);
}

#[tokio::test]
async fn a_replica_that_stops_gives_its_leases_back() {
    let upstream = Upstream::ok().await;
    let (mut replicas, agent) = three_replicas(&Database::fresh().await, &upstream, 12).await;
    agent.at(&replicas[2]).get_item("1").await.assert_success();
    replicas.pop().unwrap().stop();
    assert_eq!(replicas[0].setup.database.count("replica_runs").await, 2);
    assert_eq!(spend_all(&agent, "INSUFFICIENT_CREDITS").await, 11);
}

#[tokio::test]
async fn budgets_of_money_and_of_calls_are_exact_on_three_replicas() {
    let upstream = Upstream::ok().await;
    let (replicas, _) = three_replicas(&Database::fresh().await, &upstream, 6_000).await;
    for (slug, budget, calls) in [
        ("money", json!({"cents_per_day": 70}), 70),
        (
            "calls",
            json!({"calls_per_day": 90, "calls_per_month": 50, "cents_per_day": 51}),
            50,
        ),
    ] {
        let agent = replicas[0]
            .agent(slug, json!({"tools": ["*"], "budget": budget}))
            .await;
        for replica in &replicas {
            eventually("it is served", async || {
                agent.at(replica).ping_status().await == 200
            })
            .await;
        }
        assert_eq!(race(&replicas, &agent, "BUDGET_EXCEEDED").await, calls);
    }
}

#[tokio::test]
async fn a_budget_of_calls_counts_free_and_failed_calls_but_not_unsent_ones_or_replays() {
    let upstream = Upstream::start(|request| {
        respond(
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
    gateway.connected(source(&upstream.url)).await;
    let agent = gateway
        .agent(
            "runaway",
            json!({"tools": ["*"], "budget": {"calls_per_day": 4}}),
        )
        .await;
    assert_eq!(agent.get_item("bad").await.error_code(), "UPSTREAM_ERROR");
    assert_eq!(
        agent
            .call("connection_api_get", json!({}))
            .await
            .error_code(),
        "INVALID_ARGUMENTS"
    );
    let keyed = json!({"name": "connection_api_get", "arguments": {"id": "1"}, "_meta": {"Idempotency-Key": "k"}});
    for _ in 0..2 {
        assert_eq!(
            agent.rpc("tools/call", keyed.clone()).await.1["result"]["isError"],
            false
        );
    }
    let replays = gateway.usage("status=success").await;
    assert_eq!(
        column(replays.iter().map(|row| &row["metadata"]), "replay"),
        json!([true, null])
    );

    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    assert_eq!(spend_all(&agent, "BUDGET_EXCEEDED").await, 2);
    let budget = agent.get_item("1").await.error()["budget"].take();
    assert_eq!([&budget["spent_calls"], &budget["remaining_calls"]], [4, 0]);
    assert_eq!(
        gateway.show("workspaces/acme/agents/runaway").await["budget_status"],
        json!([budget])
    );
}
