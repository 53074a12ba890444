//! Every answered call is one row and is billed once, whatever fails; and no replica overspends.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;

use crate::support::*;

fn spool_files(setup: &Setup, ending: &str) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(setup.folder.path().join("spool"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    files
        .filter(|path| path.extension().unwrap() == ending)
        .collect()
}

async fn assert_books_agree(database: &Database) {
    let sums = [
        "sum(cost_cents) FROM usage_logs",
        "sum(cost_cents) FROM usage_hourly",
        "spent_cents FROM balances",
    ];
    let sums = join_all(sums.map(async |sum| database.text(&format!("SELECT {sum}")).await)).await;
    assert!(sums[0] == sums[1] && sums[1] == sums[2], "{sums:?}");
    assert_eq!(
        database.text("SELECT sum(calls) FROM usage_hourly").await,
        database.count("usage_logs").await.to_string()
    );
}

#[tokio::test]
async fn twenty_clients_racing_for_the_last_credits_never_overspend() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 0.3})))
        .await;
    gateway.top_up(50).await;
    let race = (0..20).map(async |_| {
        let mut paid = 0;
        loop {
            match agent.get("1").await {
                outcome if outcome.is_success() => paid += 1,
                outcome => break (paid, outcome.code()),
            }
        }
    });
    let results = join_all(race).await;
    assert!(
        results
            .iter()
            .all(|(_, code)| code == "INSUFFICIENT_CREDITS")
    );
    assert_eq!(
        (
            results.iter().map(|(paid, _)| paid).sum::<usize>(),
            upstream.count()
        ),
        (166, 166)
    );
    assert_eq!(gateway.balance().await, "0.2");
    assert_eq!(gateway.setup.database.count("usage_logs").await, 186);
    gateway.top_up(1).await;
    assert!(agent.get("1").await.is_success());
}

#[tokio::test]
async fn kill_9_under_load_loses_no_answered_call_and_bills_none_twice() {
    let (mut gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway.priced(&upstream, 1_000_000).await;
    // A row keeps an unknown tool's name, so half of the clients name each call, and each can be looked for.
    let answered = Arc::new(Mutex::new((0, HashSet::new())));
    for round in 1..=4 {
        let clients: Vec<_> = (0..8)
            .map(|client| {
                let (agent, answered) = (agent.at(&gateway), Arc::clone(&answered));
                tokio::spawn(async move {
                    for call in 0..100_000 {
                        let name = if client % 2 == 0 {
                            "connection_api_get".to_owned()
                        } else {
                            format!("mark_{round}_{client}_{call}")
                        };
                        let request = agent.legacy(
                            "tools/call",
                            json!({"name": name, "arguments": {"id": "1"}}),
                        );
                        let Ok(answer) =
                            async { request.send().await?.json::<Value>().await }.await
                        else {
                            return;
                        };
                        let mut answered = answered.lock().unwrap();
                        match &answer["error"]["code"] {
                            Value::Null => {
                                answered.0 +=
                                    usize::from(Outcome(answer["result"].clone()).is_success())
                            }
                            _ => drop(answered.1.insert(name)),
                        }
                    }
                })
            })
            .collect();
        let (database, stored) = (
            gateway.setup.database.clone(),
            gateway.setup.database.count("usage_logs").await,
        );
        eventually("a batch is stored under load", async || {
            database.count("usage_logs").await > stored + 100
        })
        .await;
        upstream.reaches(upstream.count() + 17 * round).await;
        let setup = gateway.kill_9();
        join_all(clients).await;
        gateway = setup.start().await;
    }

    let (database, (paid, marks)) = (&gateway.setup.database, answered.lock().unwrap().clone());
    let billed = database.count("usage_logs WHERE status = 'success'").await;
    // A call can be recorded and then lose its answer, but at most one for each client and kill.
    assert!(
        paid <= billed && billed <= upstream.count().min(paid + 16),
        "{paid} answered, {billed} billed"
    );
    let logged =
        database.text("SELECT string_agg(metadata ->> 'tool_name', ' ') FROM usage_logs WHERE status = 'error'").await;
    let distinct: HashSet<String> = logged.split(' ').map(str::to_owned).collect();
    assert!(
        !marks.is_empty()
            && marks.is_subset(&distinct)
            && distinct.len() == logged.split(' ').count()
    );
    assert_eq!(gateway.balance().await, (1_000_000 - billed).to_string());
    assert_books_agree(database).await;
}

#[tokio::test]
async fn lists_calls_and_polls_go_on_while_postgres_is_stopped() {
    let (mut server, upstream) = (Server::start().await, Upstream::ok().await);
    let gateway = Setup::on(&server.database).start().await;
    let agent = gateway.priced(&upstream, 5).await;
    let site = gateway
        .admin("PUT workspaces/acme/sites/shop", json!({}))
        .await;
    server.stop();

    assert_eq!(agent.tools().await.len(), 2);
    for _ in 0..5 {
        assert!(agent.get("1").await.is_success());
    }
    assert_eq!(agent.get("1").await.code(), "INSUFFICIENT_CREDITS");
    assert_eq!(
        gateway
            .get(&format!(
                "/api/sites/{}/config",
                site["public_id"].as_str().unwrap()
            ))
            .await
            .status(),
        200
    );
    eventually("the outage is seen", async || {
        gateway.metrics().await.contains("toolgate_database_up 0")
    })
    .await;
    assert_eq!(
        read(gateway.get("/readyz").await).await,
        (200, json!({"status": "ready", "database": "unreachable"}))
    );
    assert_eq!(
        gateway
            .ask("PUT workspaces/acme/agents/late", json!({}))
            .await
            .0,
        503
    );

    server.restart().await;
    eventually("the rows arrive", async || {
        server.database.count("usage_logs").await == 6
    })
    .await;
    assert_eq!(gateway.balance().await, "0");
    assert_eq!(gateway.agent("late", json!({})).await.status().await, 200);
}

#[tokio::test]
async fn a_full_spool_refuses_calls_and_drops_none() {
    let gateway = Setup::new()
        .await
        .flags(&["--spool-limit-mb", "1"])
        .start()
        .await;
    let (agent, database) = (
        gateway.connected(source("http://127.0.0.1:9")).await,
        &gateway.setup.database,
    );
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    let batch = vec![
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "x".repeat(128)}});
        32
    ];
    let mut answered = 0;
    while gateway.get("/readyz").await.status() == 200 {
        let answers = agent
            .post()
            .json(&batch)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        answered += answers.matches("unknown tool").count();
        assert!(answered < 10_000);
    }
    assert_eq!(agent.rpc("tools/call", json!({"name": "x"})).await.0, 503);
    assert_eq!(agent.tools().await.len(), 2);
    database
        .run("ALTER TABLE away RENAME TO spool_cursors")
        .await;
    eventually("it is ready again", async || {
        gateway.get("/readyz").await.status() == 200
    })
    .await;
    eventually("every row arrives", async || {
        database.count("usage_logs").await == answered
    })
    .await;
}

#[tokio::test]
async fn a_torn_spool_is_replayed_before_any_call_and_replaying_it_twice_bills_once() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let (agent, database) = (
        gateway.priced(&upstream, 3).await,
        gateway.setup.database.clone(),
    );
    assert!(agent.get("1").await.is_success() && gateway.balance().await == "2");
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    assert!(agent.get("2").await.is_success() && agent.get("3").await.is_success());
    let setup = gateway.kill_9();
    database
        .run("ALTER TABLE away RENAME TO spool_cursors")
        .await;
    let segment = spool_files(&setup, "spool").remove(0);
    let backup = std::fs::read(&segment).unwrap();
    std::fs::OpenOptions::new()
        .append(true)
        .open(&segment)
        .unwrap()
        .write_all(&backup[20..60])
        .unwrap();

    let gateway = setup.start().await;
    assert_eq!(
        agent.at(&gateway).get("4").await.code(),
        "INSUFFICIENT_CREDITS"
    );
    assert_eq!(spool_files(&gateway.setup, "damaged").len(), 1);
    let setup = gateway.stop();
    std::fs::write(&segment, backup).unwrap();
    let gateway = setup.start().await;
    assert_eq!(
        (gateway.balance().await, database.count("usage_logs").await),
        ("0".to_owned(), 4)
    );
    assert_books_agree(&database).await;
}

#[tokio::test]
async fn replicas_learn_of_each_others_spending_and_top_ups() {
    let (first, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = first.priced(&upstream, 2).await;
    let second = Setup::on(&first.setup.database).start().await;
    assert!(agent.get("1").await.is_success() && agent.at(&second).get("1").await.is_success());
    // Each balance that is read makes its replica store its rows and read the other's.
    assert_eq!(
        [
            first.balance().await,
            second.balance().await,
            first.balance().await
        ][1..],
        ["0", "0"]
    );
    assert_eq!(
        [
            agent.get("1").await.code(),
            agent.at(&second).get("1").await.code()
        ],
        ["INSUFFICIENT_CREDITS"; 2]
    );
    first.top_up(1).await;
    eventually("the other replica has the top-up", async || {
        agent.at(&second).get("1").await.is_success()
    })
    .await;
}

#[tokio::test]
async fn a_top_up_counts_once_however_often_it_is_sent() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let send = async |amount: Value| {
        gateway
            .ask(
                "POST workspaces/acme/credits",
                json!({"amount_cents": amount, "idempotency_key": "k"}),
            )
            .await
    };
    for (status, answer) in join_all((0..8).map(|_| send(json!(10.0001)))).await {
        assert_eq!(
            (status, answer["balance_cents"].to_string()),
            (200, "10.0001".to_owned())
        );
    }
    assert_eq!(
        [
            send(json!(11)).await.0,
            send(json!(-1)).await.0,
            send(json!(0)).await.0,
            send(json!(0.00001)).await.0
        ],
        [409, 400, 400, 400]
    );
}
