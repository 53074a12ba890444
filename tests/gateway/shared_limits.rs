//! A source's `rate_limit` and `max_concurrency` on three replicas.

use futures_util::future::join_all;

use crate::support::*;

async fn three_replicas(
    database: &Database,
    upstream: &Upstream,
    limits: Value,
) -> (Vec<Gateway>, Vec<Agent>) {
    let first = Setup::on(database).start().await;
    let agent = first.connected(with(source(&upstream.url), limits)).await;
    let mut replicas = vec![first];
    for _ in 0..2 {
        replicas.push(Setup::on(database).start().await);
    }
    // Each writes its row once it knows of the others.
    eventually("the permits are divided", async || {
        database
            .text("SELECT count(*) = 3 AND max(held) - min(held) <= 1 FROM source_permits")
            .await
            == "true"
    })
    .await;
    let agents = replicas.iter().map(|replica| agent.at(replica)).collect();
    (replicas, agents)
}

async fn count_admitted(agents: &[Agent], calls: usize) -> usize {
    let outcomes = join_all(
        agents
            .iter()
            .cycle()
            .take(calls)
            .map(|agent| agent.get_item("1")),
    )
    .await;
    for outcome in outcomes.iter().filter(|outcome| !outcome.is_success()) {
        assert_eq!(outcome.error_code(), "RATE_LIMITED");
    }
    count_successes(&outcomes)
}

fn burst_of(burst: u32) -> Value {
    json!({"rate_limit": {"per_second": 0.001, "burst": burst}, "max_concurrency": 300})
}

#[tokio::test]
async fn a_burst_is_the_same_on_three_replicas_as_on_one() {
    // The first is too small for a replica to keep tokens in stock.
    for (burst, replicas_called) in [(5, 3), (5, 1), (60, 3)] {
        let upstream = Upstream::ok().await;
        let (_replicas, agents) =
            three_replicas(&Database::fresh().await, &upstream, burst_of(burst)).await;
        assert_eq!(
            count_admitted(&agents[..replicas_called], 210).await,
            burst as usize
        );
    }
}

#[tokio::test]
async fn in_an_outage_each_replica_has_its_part_of_a_rate_limit() {
    let mut server = Server::start().await;
    let upstream = Upstream::ok().await;
    let (_replicas, agents) = three_replicas(&server.database, &upstream, burst_of(6)).await;
    server.stop();
    assert_eq!(count_admitted(&agents, 30).await, 6);
}

#[tokio::test]
async fn no_more_calls_run_at_once_than_on_one_replica_wherever_they_arrive() {
    for (limit, replicas_called) in [(1, 3), (4, 3), (4, 1)] {
        let upstream = Upstream::ok().await;
        let database = Database::fresh().await;
        let (_replicas, agents) =
            three_replicas(&database, &upstream, json!({ "max_concurrency": limit })).await;
        let called = agents[..replicas_called].iter().cycle().take(9);
        let calls = join_all(called.map(|agent| agent.get_item("held")));
        let release = async {
            eventually("all calls run or wait", async || {
                database
                    .text("SELECT sum(wanted) FROM source_permits")
                    .await
                    == "9"
            })
            .await;
            upstream.wait_for_requests(limit).await;
            assert_eq!(upstream.count(), limit);
            upstream.release();
        };
        let (outcomes, ()) = tokio::join!(calls, release);
        assert_eq!(count_successes(&outcomes), 9);
    }
}
