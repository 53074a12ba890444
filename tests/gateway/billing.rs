//! Every call that gets a response is one usage row and is billed once, whatever fails. No replica overspends.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;

use crate::support::*;

fn spool_files(setup: &Setup, extension: &str) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(setup.folder.path().join("spool"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    files
        .filter(|path| path.extension().unwrap() == extension)
        .collect()
}

async fn assert_totals_agree(database: &Database) {
    let sums = [
        "sum(cost_cents) FROM usage_logs",
        "sum(cost_cents) FROM usage_hourly",
        "spent_cents FROM balances",
    ];
    let sums = join_all(sums.map(async |sum| database.text(&format!("SELECT {sum}")).await)).await;
    assert_eq!(sums[0], sums[1], "{sums:?}");
    assert_eq!(sums[1], sums[2], "{sums:?}");
    assert_eq!(
        database.text("SELECT sum(calls) FROM usage_hourly").await,
        database.count("usage_logs").await.to_string()
    );
}

#[tokio::test]
async fn twenty_clients_racing_for_the_last_credits_never_overspend() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 0.3})))
        .await;
    gateway.top_up(50).await;
    let race = (0..20).map(async |_| {
        let mut paid = 0;
        loop {
            let outcome = agent.get_item("1").await;
            if !outcome.is_success() {
                return (paid, outcome.error_code());
            }
            paid += 1;
        }
    });
    let results = join_all(race).await;
    for (_, code) in &results {
        assert_eq!(code, "INSUFFICIENT_CREDITS");
    }
    let paid: usize = results.iter().map(|(paid, _)| paid).sum();
    assert_eq!(paid, 166);
    assert_eq!(upstream.count(), 166);
    assert_eq!(gateway.balance().await, "0.2");
    assert_eq!(gateway.setup.database.count("usage_logs").await, 186);
    gateway.top_up(1).await;
    assert!(agent.get_item("1").await.is_success());
}

/// The calls whose responses reached a client.
#[derive(Clone, Default)]
struct CompletedCalls {
    paid: usize,
    unknown_tools: HashSet<String>,
}

/// Makes calls until the gateway stops responding.
///
/// Even-numbered clients make paid calls. The others call unknown tools, each under a new name. A usage row keeps an
/// unknown tool's name, so each of those calls can be looked up afterwards.
async fn call_until_killed(
    agent: Agent,
    round: usize,
    client: usize,
    completed: Arc<Mutex<CompletedCalls>>,
) {
    for call in 0..100_000 {
        let name = if client.is_multiple_of(2) {
            "connection_api_get".to_owned()
        } else {
            format!("mark_{round}_{client}_{call}")
        };
        let request = agent.legacy(
            "tools/call",
            json!({"name": name, "arguments": {"id": "1"}}),
        );
        let Ok(response) = request.send().await else {
            return;
        };
        let Ok(message) = response.json::<Value>().await else {
            return;
        };

        let mut completed = completed.lock().unwrap();
        if !message["error"]["code"].is_null() {
            completed.unknown_tools.insert(name);
        } else if Outcome(message["result"].clone()).is_success() {
            completed.paid += 1;
        }
    }
}

#[tokio::test]
async fn kill_9_under_load_loses_no_completed_call_and_bills_none_twice() {
    let mut gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.priced(&upstream, 1_000_000).await;
    let database = gateway.setup.database.clone();
    let completed = Arc::new(Mutex::new(CompletedCalls::default()));
    for round in 1..=4 {
        let mut clients = Vec::new();
        for client in 0..8 {
            let calls =
                call_until_killed(agent.at(&gateway), round, client, Arc::clone(&completed));
            clients.push(tokio::spawn(calls));
        }
        let stored = database.count("usage_logs").await;
        eventually("a batch is stored under load", async || {
            database.count("usage_logs").await > stored + 100
        })
        .await;
        upstream
            .wait_for_requests(upstream.count() + 17 * round)
            .await;
        let setup = gateway.kill_9();
        join_all(clients).await;
        gateway = setup.start().await;
    }

    let CompletedCalls {
        paid,
        unknown_tools,
    } = completed.lock().unwrap().clone();
    let billed = database.count("usage_logs WHERE status = 'success'").await;
    // A call can be recorded and then lose its response, but at most once for each client and kill.
    let most_billed = upstream.count().min(paid + 16);
    assert!(
        (paid..=most_billed).contains(&billed),
        "{paid} completed, {billed} billed"
    );
    let logged =
        database.text("SELECT string_agg(metadata ->> 'tool_name', ' ') FROM usage_logs WHERE status = 'error'").await;
    let distinct: HashSet<String> = logged.split(' ').map(str::to_owned).collect();
    assert!(!unknown_tools.is_empty());
    assert!(unknown_tools.is_subset(&distinct));
    assert_eq!(distinct.len(), logged.split(' ').count());
    assert_eq!(gateway.balance().await, (1_000_000 - billed).to_string());
    assert_totals_agree(&database).await;
}

#[tokio::test]
async fn lists_calls_and_polls_go_on_while_postgres_is_stopped() {
    let mut server = Server::start().await;
    let upstream = Upstream::ok().await;
    let gateway = Setup::on(&server.database).start().await;
    let agent = gateway.priced(&upstream, 10).await;
    let site = gateway
        .admin("PUT workspaces/acme/sites/shop", json!({}))
        .await;
    server.stop();

    assert_eq!(agent.tools().await.len(), 2);
    for _ in 0..5 {
        assert!(agent.get_item("1").await.is_success());
    }
    assert_eq!(agent.get_item("1").await.error_code(), "UNAVAILABLE");
    let config_path = format!("/api/sites/{}/config", text(&site["public_id"]));
    assert_eq!(gateway.get(&config_path).await.status(), 200);
    eventually("the outage is seen", async || {
        gateway.metrics().await.contains("toolgate_database_up 0")
    })
    .await;
    let (status, readiness) = read(gateway.get("/readyz").await).await;
    assert_eq!(status, 200);
    assert_eq!(
        readiness,
        json!({"status": "ready", "database": "unreachable"})
    );
    let (status, _) = gateway
        .request("PUT workspaces/acme/agents/late", json!({}))
        .await;
    assert_eq!(status, 503);

    server.restart().await;
    eventually("the rows arrive", async || {
        server.database.count("usage_logs").await == 6
    })
    .await;
    assert_eq!(gateway.balance().await, "5");
    assert_eq!(
        gateway.agent("late", json!({})).await.ping_status().await,
        200
    );
}

#[tokio::test]
async fn a_full_spool_refuses_calls_and_drops_none() {
    let gateway = Setup::new()
        .await
        .flags(&["--spool-limit-mb", "1"])
        .start()
        .await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    let database = &gateway.setup.database;
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "x".repeat(128)}});
    let batch = vec![call; 32];
    let mut completed = 0;
    loop {
        let request = agent.post().json(&batch);
        let responses = request.send().await.unwrap().text().await.unwrap();
        completed += responses.matches("unknown tool").count();
        assert!(completed < 10_000);
        if responses.contains("spool is full") {
            break;
        }
    }
    assert_eq!(agent.call_status(json!({"name": "x"})).await, 503);
    assert_eq!(agent.tools().await.len(), 2);
    database
        .run("ALTER TABLE away RENAME TO spool_cursors")
        .await;
    eventually("every row arrives", async || {
        database.count("usage_logs").await == completed
    })
    .await;
    eventually("it is served again", async || {
        agent.rpc("tools/call", json!({"name": "x"})).await.0 == 200
    })
    .await;
}

#[tokio::test]
async fn a_torn_spool_is_replayed_before_any_call_and_replaying_it_twice_bills_once() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway.priced(&upstream, 3).await;
    let database = gateway.setup.database.clone();
    assert!(agent.get_item("1").await.is_success());
    assert_eq!(gateway.balance().await, "2");
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    assert!(agent.get_item("2").await.is_success());
    assert!(agent.get_item("3").await.is_success());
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
        agent.at(&gateway).get_item("4").await.error_code(),
        "INSUFFICIENT_CREDITS"
    );
    assert_eq!(spool_files(&gateway.setup, "damaged").len(), 1);
    let setup = gateway.stop();
    std::fs::write(&segment, backup).unwrap();
    let gateway = setup.start().await;
    assert_eq!(gateway.balance().await, "0");
    assert_eq!(database.count("usage_logs").await, 4);
    assert_totals_agree(&database).await;
}

#[tokio::test]
async fn replicas_learn_of_each_others_spending_and_top_ups() {
    let first = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = first.priced(&upstream, 2).await;
    let second = Setup::on(&first.setup.database).start().await;
    assert!(agent.get_item("1").await.is_success());
    assert!(agent.at(&second).get_item("1").await.is_success());
    // Reading the balance makes a replica store its own rows and read the other replica's.
    first.balance().await;
    assert_eq!(second.balance().await, "0");
    assert_eq!(first.balance().await, "0");
    assert_eq!(
        agent.get_item("1").await.error_code(),
        "INSUFFICIENT_CREDITS"
    );
    assert_eq!(
        agent.at(&second).get_item("1").await.error_code(),
        "INSUFFICIENT_CREDITS"
    );
    first.top_up(1).await;
    eventually("the other replica has the top-up", async || {
        agent.at(&second).get_item("1").await.is_success()
    })
    .await;
}

#[tokio::test]
async fn a_top_up_counts_once_however_often_it_is_sent() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let send = async |amount: Value| {
        gateway
            .request(
                "POST workspaces/acme/credits",
                json!({"amount_cents": amount, "idempotency_key": "k"}),
            )
            .await
    };
    for (status, response) in join_all((0..8).map(|_| send(json!(10.0001)))).await {
        assert_eq!(status, 200);
        assert_eq!(response["balance_cents"].to_string(), "10.0001");
    }
    assert_eq!(send(json!(11)).await.0, 409);
    assert_eq!(send(json!(-1)).await.0, 400);
    assert_eq!(send(json!(0)).await.0, 400);
    assert_eq!(send(json!(0.00001)).await.0, 400);
}
