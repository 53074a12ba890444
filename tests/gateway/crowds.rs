//! The limits of `docs/limits.md` on how much runs or stays open at once, each with one more than it allows.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::Executor;
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// The count reaches `limit`, and is no higher a moment later.
async fn settles_at(limit: usize, count: impl AsyncFn() -> usize) {
    eventually(&format!("there are {limit}"), async || {
        count().await >= limit
    })
    .await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(count().await, limit);
}

/// An agent in each of `count` workspaces.
async fn tenants(gateway: &Gateway, count: usize, workspace: Value, agent: Value) -> Vec<Agent> {
    let mut agents = Vec::new();
    for number in 0..count {
        gateway
            .admin(&format!("PUT workspaces/w{number}"), workspace.clone())
            .await;
        agents.push(Agent::from(
            &gateway
                .admin(&format!("PUT workspaces/w{number}/agents/a"), agent.clone())
                .await,
        ));
    }
    agents
}

#[tokio::test]
async fn of_idle_upstream_connections() {
    let (opened, wave) = (
        Arc::new(AtomicUsize::new(0)),
        Arc::new(tokio::sync::Barrier::new(513)),
    );
    let counter = Arc::clone(&opened);
    let upstream = raw(move |mut stream| {
        counter.fetch_add(1, Relaxed);
        let wave = Arc::clone(&wave);
        async move {
            while !read_head(&mut stream).await.is_empty() {
                wave.wait().await;
                stream.write_all(b"HTTP/1.1 204 X\r\n\r\n").await.unwrap();
            }
        }
    });
    let mut setup = Setup::new().await;
    setup.arguments[2] = "1".into();
    let gateway = setup.start().await;
    let agent = gateway
        .connected(source(&format!("http://{}", upstream.await)))
        .await;
    let clients = [(); 3].map(|()| plain_client().http2_prior_knowledge().build().unwrap());
    let call = agent
        .legacy(
            "tools/call",
            json!({"name": "connection_api_get", "arguments": {"id": "1"}}),
        )
        .build()
        .unwrap();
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
async fn of_the_servers_that_one_apply_fetches() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let servers: Value = (0..17)
        .map(|n| {
            (
                format!("s{n}"),
                json!({"url": format!("{}/{n}/held", upstream.url)}),
            )
        })
        .collect();
    let asked = async || {
        std::collections::HashSet::<_>::from_iter(
            upstream.seen().iter().map(|request| request.uri().clone()),
        )
        .len()
    };
    tokio::join!(
        gateway.admin("PUT workspaces/acme", json!({ "mcp_servers": servers })),
        async {
            settles_at(16, asked).await;
            upstream.release();
        }
    );
    assert_eq!(asked().await, 17);
}

#[tokio::test]
async fn of_skills_in_all_workspaces() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let skill = json!({"description": "d", "source": "export default (_, tools) => tools.call('connection_api_get', {id: 'held'})"});
    let workspace = json!({"connections": {"api": source(&upstream.url)}, "skills": {"s": skill}});
    let agents = tenants(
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
        settles_at(32, async || upstream.count()).await;
        upstream.release();
    });
}

#[tokio::test]
async fn of_connections_to_all_workspaces_databases() {
    let server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    let agents = tenants(
        &gateway,
        11,
        json!({}),
        json!({"workspace_db": {"enabled": true}}),
    )
    .await;
    for agent in &agents {
        agent.sql("SELECT 1").await.json();
    }
    let sleepers = "pg_stat_activity WHERE wait_event = 'PgSleep'";
    let calls = join_all((0..41).map(|n| agents[n % 11].sql("SELECT pg_sleep(99)")));
    let mut last_used = Instant::now();
    let wake = async {
        settles_at(40, async || server.database.count(sleepers).await).await;
        last_used = Instant::now();
        loop {
            server
                .database
                .run(&format!("SELECT pg_cancel_backend(pid) FROM {sleepers}"))
                .await;
        }
    };
    tokio::select! { _ = calls => {}, () = wake => {} }

    let open = async || {
        server
            .database
            .count("pg_stat_activity WHERE starts_with(usename, 'tg_')")
            .await
    };
    eventually("the excess is closed", async || open().await <= 16).await;
    settles_at(16, open).await;
    eventually("the rest are", async || open().await == 0).await;
    assert!(last_used.elapsed().as_secs() >= 20);
}

#[tokio::test]
async fn of_the_two_pools() {
    let server = Server::start().await;
    let gateway = Setup::on(&server.database).start().await;
    let agent = gateway.dba(json!({})).await;
    let mut holder = server.database.connect().await;
    holder.execute("BEGIN; LOCK cases, top_ups").await.unwrap();
    let blocked = async |table: &str| {
        server
            .database
            .count(&format!(
                "pg_locks WHERE NOT granted AND relation = '{table}'::regclass"
            ))
            .await
    };
    let calls = join_all(
        (0..9).map(|n| agent.call("escalate_to_human", json!({"question": format!("{n}?")}))),
    );
    tokio::join!(calls, async {
        settles_at(8, async || blocked("cases").await).await;
        tokio::join!(join_all((0..16).map(|n| gateway.top_up(n + 1))), async {
            // The sixteenth connection listens for edits.
            settles_at(15, async || blocked("top_ups").await).await;
            holder.execute("COMMIT").await.unwrap();
        });
    });
}
