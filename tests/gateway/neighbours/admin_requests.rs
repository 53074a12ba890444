//! Admin requests that are many, large or slow.

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{MB, Neighbours};
use crate::support::*;

#[tokio::test]
async fn announced_bodies_take_no_room_and_a_workspace_has_a_smaller_limit() {
    let both = Neighbours::start(&["--max-buffered-mb", "100"]).await;
    let authorization = format!("authorization: Bearer {}", both.noisy.key);
    let mut open = Vec::new();
    for _ in 0..4 {
        let mut stream = both
            .announce("POST /admin/v1/apply", &authorization, 64 * MB)
            .await;
        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 100"));
        open.push(stream);
    }
    let mut too_large = both
        .announce("POST /admin/v1/apply", &authorization, 64 * MB + 1)
        .await;
    assert!(read_head(&mut too_large).await.starts_with("HTTP/1.1 413"));
    assert_eq!(
        both.quiet.agent.get_item("120-8000000").await.text().len(),
        8_000_000
    );
    both.assert_others_are_served().await;
}

#[tokio::test]
async fn a_key_that_fills_its_share_can_be_revoked_and_its_stalled_requests_do_nothing() {
    let both = Neighbours::start(&[]).await;
    let new_key = json!({"scope": "workspace"});
    let (_, leaked) = both.as_noisy("POST keys", new_key.clone()).await;
    let authorization = format!("authorization: Bearer {}", text(&leaked["key"]));
    let body = new_key.to_string();
    let mut open = Vec::new();
    for request in ["POST keys", "PUT files/a"].repeat(130) {
        let request = request.replacen(' ', " /admin/v1/workspaces/acme/", 1);
        let mut stream = both.announce(&request, &authorization, body.len()).await;
        read_head(&mut stream).await;
        open.push(stream);
    }
    assert_eq!(both.as_noisy("GET keys", Value::Null).await.0, 503);
    let revocation = format!("DELETE keys/{}", text(&leaked["id"]));
    assert_eq!(both.as_noisy(&revocation, Value::Null).await.0, 200);

    for stream in &mut open[..2] {
        stream.write_all(body.as_bytes()).await.unwrap();
        let head = read_head(stream).await;
        assert!(head.starts_with("HTTP/1.1 401"), "{head}");
    }
    assert!(both.gateway.items("files").await.is_empty());
}

#[tokio::test]
async fn slow_uploads_and_stalled_sign_ins_lock_nobody_else_out() {
    let both = Neighbours::start(&[]).await;
    let authorization = format!("authorization: Bearer {}", both.noisy.key);
    let mut open = Vec::new();
    for number in 0..260 {
        let request = format!("PUT /admin/v1/workspaces/acme/files/{number}");
        let mut stream = both.announce(&request, &authorization, 1_000).await;
        read_head(&mut stream).await;
        open.push(stream);
    }
    assert_eq!(both.as_noisy("GET keys", Value::Null).await.0, 503);
    for _ in 0..300 {
        let mut stream = both
            .announce(
                "POST /dashboard/sign-in",
                "sec-fetch-site: same-origin",
                100,
            )
            .await;
        read_head(&mut stream).await;
        open.push(stream);
    }
    both.assert_others_are_served().await;
}

#[tokio::test]
async fn wrong_keys_wait_in_a_pool_of_their_own_and_a_new_replica_learns_the_right_ones() {
    let both = Neighbours::start(&[]).await;
    let replica = Setup::on(&both.gateway.setup.database).start().await;
    let status = async |key| {
        replica
            .request_as(key, "GET workspaces", Value::Null)
            .await
            .0
    };
    // A key's lookup reads its workspace too.
    let lock = both.hold("LOCK all_resources").await;
    let mut strangers: FuturesUnordered<_> = (0..100).map(|_| status("tgw_wrong")).collect();
    for _ in 0..36 {
        assert_eq!(strangers.next().await, Some(503));
    }
    let lookups = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE 'SELECT keys.id%'";
    let (owner, ()) = tokio::join!(status(&both.quiet.key), async {
        let database = &replica.setup.database;
        eventually("it is looked up beside a stranger's", async || {
            database.count(lookups).await == 2
        })
        .await;
        drop(lock);
    });
    assert_eq!(owner, 200);
    assert!(strangers.all(async |status| status == 401).await);
}

#[tokio::test]
async fn a_body_or_a_spec_of_tiny_objects_is_refused_before_it_is_parsed() {
    let both = Neighbours::start(&[]).await;
    let tiny = format!(r#"{{"x":[{}1]}}"#, r#"{"a":1},"#.repeat(MB));
    let url = format!("{}/admin/v1/apply", both.gateway.url);
    for body in [tiny.clone(), format!("yaml: {tiny}")] {
        let request = both
            .gateway
            .client
            .post(&url)
            .bearer_auth(&both.noisy.key)
            .body(body);
        let (status, response) = read(request.send().await.unwrap()).await;
        assert_eq!(status, 413, "{response}");
    }
    let (status, response) = both
        .as_noisy("PUT connections/tiny", json!({"openapi": {"text": tiny}}))
        .await;
    assert_eq!(status, 400);
    assert!(
        response.to_string().contains("too many small values"),
        "{response}"
    );
}

#[tokio::test]
async fn a_workspaces_body_has_at_most_200_000_values_outside_its_specs() {
    let both = Neighbours::start(&[]).await;
    let inline =
        json!({"openapi": "3.1.0", "paths": {"/a": {"get": {}}}, "x-many": vec![1; 200_000]});
    let source = json!({"openapi": {"inline": inline}, "base_url": "http://127.0.0.1:9"});
    let (status, response) = both.as_noisy("PUT connections/large", source.clone()).await;
    assert_eq!(status, 200, "{response}");
    let skill = json!({"description": "d", "source": "", "input_schema": source});
    let (status, response) = both.as_noisy("PUT skills/large", skill).await;
    assert_eq!(status, 413, "{response}");
}

#[tokio::test]
async fn slow_admin_reads_leave_connections_for_others_reads_and_inserts() {
    let both = Neighbours::start(&[]).await;
    both.quiet
        .agent
        .migrate("CREATE TABLE t (n int)")
        .await
        .assert_success();
    let lock = both.hold("LOCK leads").await;
    let reads =
        join_all((0..30).map(|_| both.as_noisy("GET lead-lists/people/leads", Value::Null)));
    let (reads, ()) = tokio::join!(reads, async {
        both.wait_for_blocked_statements(2).await;
        let insert = json!({"table": "t", "rows": [{"n": 1}]});
        both.quiet.agent.db("insert", insert).await.assert_success();
        both.assert_others_are_served().await;
        drop(lock);
    });
    assert!(reads.iter().all(|(status, _)| *status == 200));
}

/// Adds usage rows that are a millisecond apart, and numbered in `latency_ms`.
async fn add_usage(gateway: &Gateway, count: usize) {
    let rows = format!(
        "INSERT INTO usage_logs SELECT gen_random_uuid(), workspace_id, date_trunc('hour', created_at) + n * interval '1 ms',
            n, 0, provider_id, status, metadata FROM usage_logs, generate_series(1, {count}) n"
    );
    assert_eq!(gateway.usage("").await.len(), 1);
    gateway.setup.database.run(&rows).await;
}

#[tokio::test]
async fn an_export_of_any_length_has_each_row_once() {
    let both = Neighbours::start(&[]).await;
    both.noisy.agent.get_item("1").await;
    add_usage(&both.gateway, 101_500).await;
    let csv = both.gateway.show("workspaces/acme/usage.csv").await;
    let lines: std::collections::HashSet<_> = text(&csv).lines().collect();
    assert_eq!(lines.len(), 101_502);
    assert_eq!(text(&csv).lines().count(), 101_502);
}

#[tokio::test]
async fn unread_exports_hold_no_connection_and_one_that_fails_is_cut_off() {
    let both = Neighbours::start(&[]).await;
    both.noisy.agent.get_item("1").await;
    add_usage(&both.gateway, 100_000).await;
    let authorization = format!("authorization: Bearer {}", both.noisy.key);
    let mut unread = Vec::new();
    for status in [200, 200, 200, 200, 503] {
        let request = "GET /admin/v1/workspaces/acme/usage.csv";
        let mut stream = both.announce(request, &authorization, 0).await;
        assert!(
            read_head(&mut stream)
                .await
                .contains(&format!(" {status} "))
        );
        unread.push(stream);
    }
    assert_eq!(both.as_noisy("GET usage?limit=1", Value::Null).await.0, 200);
    both.assert_others_are_served().await;

    both.gateway
        .setup
        .database
        .run("ALTER TABLE usage_hourly RENAME TO away")
        .await;
    let mut received = Vec::new();
    unread[0].read_to_end(&mut received).await.unwrap();
    assert!(!received.ends_with(b"\r\n0\r\n\r\n"));
    both.gateway
        .setup
        .database
        .run("ALTER TABLE away RENAME TO usage_hourly")
        .await;
}
