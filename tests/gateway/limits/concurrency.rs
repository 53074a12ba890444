//! Limits on how much runs or stays open at once. Each test starts one more than the limit allows.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::Executor;
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Asserts that the count reaches `limit`, and is no higher a moment later.
async fn assert_settles_at(limit: usize, count: impl AsyncFn() -> usize) {
    eventually(&format!("there are {limit}"), async || {
        count().await >= limit
    })
    .await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(count().await, limit);
}

/// Creates `count` workspaces with one agent each.
async fn create_workspaces(
    gateway: &Gateway,
    count: usize,
    workspace: Value,
    agent: Value,
) -> Vec<Agent> {
    let mut agents = Vec::new();
    for number in 0..count {
        gateway
            .admin(&format!("PUT workspaces/w{number}"), workspace.clone())
            .await;
        let created = gateway
            .admin(&format!("PUT workspaces/w{number}/agents/a"), agent.clone())
            .await;
        agents.push(Agent::from(&created));
    }
    agents
}

#[tokio::test]
async fn a_worker_keeps_at_most_512_idle_connections_to_an_upstream() {
    let opened = Arc::new(AtomicUsize::new(0));
    // The upstream responds only once it has all 513 calls, so each call needs its own connection.
    let barrier = Arc::new(tokio::sync::Barrier::new(513));
    let counter = Arc::clone(&opened);
    let address = raw_upstream(move |mut stream| {
        counter.fetch_add(1, Relaxed);
        let barrier = Arc::clone(&barrier);
        async move {
            while !read_head(&mut stream).await.is_empty() {
                barrier.wait().await;
                stream.write_all(b"HTTP/1.1 204 X\r\n\r\n").await.unwrap();
            }
        }
    })
    .await;
    let gateway = with_one_worker(Setup::new().await).start().await;
    let agent = gateway
        .connected(source(&format!("http://{address}")))
        .await;
    let clients = [(); 3].map(|()| plain_client().http2_prior_knowledge().build().unwrap());
    let call = agent
        .legacy(
            "tools/call",
            json!({"name": "connection_api_get", "arguments": {"id": "1"}}),
        )
        .build()
        .unwrap();
    // The pool keeps 512 connections of the first round, so the second round opens only one.
    for expected in [513, 514] {
        join_all((0..513).map(async |n| {
            clients[n % 3]
                .execute(call.try_clone().unwrap())
                .await
                .unwrap()
        }))
        .await;
        assert_eq!(opened.load(Relaxed), expected);
    }
}

#[tokio::test]
async fn an_apply_fetches_at_most_16_mcp_servers_at_once() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let servers: Value = (0..17)
        .map(|n| {
            (
                format!("s{n}"),
                json!({"url": format!("{}/{n}/held", upstream.url)}),
            )
        })
        .collect();
    let fetched = async || {
        let requests = upstream.requests();
        let uris: HashSet<_> = requests.iter().map(|request| request.uri()).collect();
        uris.len()
    };
    let apply = gateway.admin("PUT workspaces/acme", json!({ "mcp_servers": servers }));
    let observe = async {
        assert_settles_at(16, fetched).await;
        upstream.release();
    };
    tokio::join!(apply, observe);
    assert_eq!(fetched().await, 17);
}

#[tokio::test]
async fn at_most_32_skills_run_at_once_across_workspaces() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let skill = json!({"description": "d", "source": "export default (_, tools) => tools.call('connection_api_get', {id: 'held'})"});
    let workspace = json!({"connections": {"api": source(&upstream.url)}, "skills": {"s": skill}});
    let agents = create_workspaces(
        &gateway,
        5,
        workspace,
        json!({"tools": ["*"], "code_execution": {"enabled": true, "skills": ["s"]}}),
    )
    .await;
    let runs = join_all(
        (0..33).map(|n| agents[n % 5].call("agnt_typescript_run_skill", json!({"skill": "s"}))),
    );
    tokio::join!(runs, async {
        assert_settles_at(32, async || upstream.count()).await;
        upstream.release();
    });
}

#[tokio::test]
async fn workspace_database_connections_are_capped_and_closed_when_idle() {
    let server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    let agents = create_workspaces(
        &gateway,
        11,
        json!({}),
        json!({"workspace_db": {"enabled": true, "timeout_seconds": 55}}),
    )
    .await;
    for agent in &agents {
        agent.sql("SELECT 1").await.assert_success();
    }
    let sleepers = "pg_stat_activity WHERE wait_event = 'PgSleep'";
    // One at a time, because on a busy machine many logins at once outlast the pool's timeout.
    let sleeping = tokio::sync::watch::Sender::new(0);
    let calls = join_all((0..41).map(async |n| {
        let mut count = sleeping.subscribe();
        count.wait_for(|count| *count >= n).await.unwrap();
        agents[n % 11].sql("SELECT pg_sleep(99)").await
    }));
    let count_sleepers = async || server.database.count(sleepers).await;
    let mut last_used = Instant::now();
    let cancel_sleepers = async {
        for count in 1..=40 {
            eventually("it sleeps", async || count_sleepers().await >= count).await;
            sleeping.send_replace(count);
        }
        assert_settles_at(40, count_sleepers).await;
        last_used = Instant::now();
        loop {
            server
                .database
                .run(&format!("SELECT pg_cancel_backend(pid) FROM {sleepers}"))
                .await;
        }
    };
    tokio::select! { _ = calls => {}, () = cancel_sleepers => {} }

    let open = async || {
        server
            .database
            .count("pg_stat_activity WHERE starts_with(usename, 'tg_')")
            .await
    };
    eventually("the excess is closed", async || open().await <= 16).await;
    assert_settles_at(16, open).await;
    eventually("the idle connections are closed", async || {
        open().await == 0
    })
    .await;
    assert!(last_used.elapsed().as_secs() >= 20);
}

#[tokio::test]
async fn the_call_pool_and_the_admin_pool_have_separate_limits() {
    let server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    gateway.dba(json!({})).await;
    let agents = create_workspaces(&gateway, 3, json!({}), json!({})).await;
    let mut lock_holder = server.database.connect().await;
    lock_holder
        .execute("BEGIN; LOCK cases, top_ups")
        .await
        .unwrap();
    let blocked = async |table: &str| {
        server
            .database
            .count(&format!(
                "pg_locks WHERE NOT granted AND relation = '{table}'::regclass"
            ))
            .await
    };
    // One at a time, because on a busy machine many logins at once outlast the pool's timeout.
    let waiting = tokio::sync::watch::Sender::new(0);
    let calls = (0..9).map(async |n| {
        waiting
            .subscribe()
            .wait_for(|count| *count >= n)
            .await
            .unwrap();
        let question = json!({"question": format!("{n}?")});
        agents[n % 3].call("escalate_to_human", question).await
    });
    tokio::join!(join_all(calls), async {
        for count in 1..=8 {
            eventually("it waits", async || blocked("cases").await >= count).await;
            waiting.send_replace(count);
        }
        assert_settles_at(8, async || blocked("cases").await).await;
        let connected = tokio::sync::watch::Sender::new(0);
        let top_ups = (0..24).map(async |n| {
            connected
                .subscribe()
                .wait_for(|count| *count >= n)
                .await
                .unwrap();
            let top_up = json!({"amount_cents": 1, "idempotency_key": n.to_string()});
            gateway
                .request("POST workspaces/acme/credits", top_up)
                .await
        });
        tokio::join!(join_all(top_ups), async {
            // The last connection listens for edits.
            for count in 1..=23 {
                eventually("it waits", async || blocked("top_ups").await >= count).await;
                connected.send_replace(count);
            }
            assert_settles_at(23, async || blocked("top_ups").await).await;
            lock_holder.execute("COMMIT").await.unwrap();
        });
    });
}
