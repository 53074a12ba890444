//! Calls that are large, or that wait for the database.

use futures_util::future::join_all;

use super::Neighbours;
use crate::support::*;

#[tokio::test]
async fn a_long_text_needs_no_room_for_its_escaped_form() {
    let both = Neighbours::start(&["--max-buffered-mb", "20"]).await;
    let agent = &both.noisy.agent;
    // Escaped, these control characters are 18 MB.
    assert_eq!(agent.get_item("1-3000000").await.text().len(), 3_000_000);
    let too_long = agent.get_item("120-16000000").await;
    assert_eq!(too_long.error_code(), "UNAVAILABLE");
    both.assert_others_are_served().await;
}

#[tokio::test]
async fn unread_batches_of_a_large_list_take_no_copies_of_it() {
    let both = Neighbours::start(&["--max-buffered-mb", "20"]).await;
    let operation = json!({"get": {"description": "x".repeat(1_900)}});
    let paths = Value::from_iter((0..550).map(|n| (format!("/{n}"), operation.clone())));
    both.as_noisy("PUT connections/wide", source_of(&both.upstream.url, paths))
        .await;
    let batch = vec![json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}); 32];
    let mut unread = Vec::new();
    for _ in 0..8 {
        unread.push(both.noisy.agent.post().json(&batch).send().await.unwrap());
    }
    for tenant in [&both.noisy, &both.quiet] {
        assert_eq!(
            tenant.agent.get_item("120-4000000").await.text().len(),
            4_000_000
        );
    }
    let whole = unread.pop().unwrap().bytes().await.unwrap();
    assert!(whole.len() > 32_000_000 && whole.starts_with(b"[{") && whole.ends_with(b"}]"));
}

fn with_unknown_arguments(count: usize) -> Value {
    let mut arguments = Value::from_iter((0..count).map(|n| (format!("a{n}"), 1)));
    arguments["id"] = json!("1");
    arguments
}

#[tokio::test]
async fn the_worker_serves_others_while_a_large_call_is_validated() {
    let both = Neighbours::start(&[]).await;
    let large = both
        .noisy
        .agent
        .call("connection_api_get", with_unknown_arguments(280_000));
    // The call never waits, so only a worker that is free can see it in flight.
    let (outcome, ()) = tokio::join!(large, both.gateway.wait_for_calls_in_flight(1));
    assert_eq!(outcome.error_code(), "INVALID_ARGUMENTS");
    assert!(outcome.0.to_string().len() < 1_000);
}

#[tokio::test]
async fn a_request_counts_at_its_parsed_size() {
    let both = Neighbours::start(&["--max-buffered-mb", "20"]).await;
    let status = async |body| {
        let call = json!({"name": "connection_api_post", "arguments": {"id": "1", "body": body}});
        both.noisy.agent.call_status(call).await
    };
    assert_eq!(status(json!("x".repeat(1_000_000))).await, 200);
    assert_eq!(status(json!(vec![1; 500_000])).await, 503);
    assert_eq!(both.upstream.count(), 1);
}

#[tokio::test]
async fn a_large_call_whose_caller_hangs_up_is_cancelled_if_free_and_billed_if_priced() {
    let both = Neighbours::start(&[]).await;
    let Neighbours {
        gateway,
        upstream,
        noisy,
        ..
    } = &both;
    let hang_up_once_sent = async |count| {
        // A read, because a write to an API is never cancelled.
        let read = json!({"name": "connection_api_get", "arguments": {"id": "held"}, "padding": "x".repeat(100_000)});
        let call = noisy.agent.modern("tools/call", read);
        tokio::select! {
            _ = call.send() => panic!("the held call ended"),
            () = upstream.wait_for_requests(count) => {}
        }
    };
    hang_up_once_sent(1).await;
    gateway.wait_for_calls_in_flight(0).await;
    eventually("it is recorded", async || {
        gateway.usage("status=CANCELLED").await.len() == 1
    })
    .await;

    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"cost_cents": 1}),
        )
        .await;
    gateway.top_up(10).await;
    hang_up_once_sent(2).await;
    gateway.wait_for_calls_in_flight(1).await;
    upstream.release();
    eventually("it is billed", async || gateway.balance().await == "9").await;
}

#[tokio::test]
async fn slow_searches_of_leads_leave_connections_for_held_calls() {
    let both = Neighbours::start(&[]).await;
    let held = json!({"always_ask": ["connection_api_post"], "approval_wait_seconds": 0});
    both.gateway
        .admin("PATCH workspaces/quiet/agents/bot", held)
        .await;
    let lock = both.hold("LOCK leads").await;
    let search = |_| {
        both.noisy.agent.call(
            "agnt_prospect_leads",
            json!({"list": "people", "search": "a"}),
        )
    };
    tokio::join!(join_all((0..48).map(search)), async {
        both.gateway.wait_for_calls_in_flight(48).await;
        both.wait_for_blocked_statements(3).await;
        assert_eq!(
            both.quiet.agent.post_item("1").await.error_code(),
            "APPROVAL_REQUIRED"
        );
        drop(lock);
    });
}

#[tokio::test]
async fn calls_that_wait_for_approval_leave_room_for_others_to_wait() {
    let both = Neighbours::start(&["--max-calls", "20"]).await;
    for slug in ["acme", "quiet"] {
        let held = json!({"always_ask": ["connection_api_post"], "approval_wait_seconds": 45});
        both.gateway
            .admin(&format!("PATCH workspaces/{slug}/agents/bot"), held)
            .await;
    }
    let mut calls = Vec::new();
    // Of ten places, one workspace gets eight.
    for (tenant, count, waiting) in [(&both.noisy, 10, 8), (&both.quiet, 1, 9)] {
        for _ in 0..count {
            let agent = tenant.agent.clone();
            calls.push(tokio::spawn(async move { agent.post_item("1").await }));
        }
        eventually("the rest have ended", async || {
            calls.iter().filter(|call| call.is_finished()).count() == 2
        })
        .await;
        both.gateway.wait_for_calls_in_flight(waiting).await;
    }
    calls.iter().for_each(tokio::task::JoinHandle::abort);
}

#[tokio::test]
async fn large_payloads_fill_only_their_own_share_of_the_spool() {
    let both = Neighbours::start(&["--spool-limit-mb", "1"]).await;
    both.as_noisy("PATCH agents/bot", json!({"record_payloads": true}))
        .await;
    let database = &both.gateway.setup.database;
    database
        .run("ALTER TABLE spool_cursors RENAME TO away")
        .await;
    let call = json!({"name": "connection_api_post", "arguments": {"id": "120-9000", "body": "x".repeat(9_000)}});
    let is_refused = async || both.noisy.agent.call_status(call.clone()).await == 503;
    eventually("its share is full", is_refused).await;
    for _ in 0..100 {
        assert!(both.quiet.agent.get_item("1").await.is_success());
    }
    database
        .run("ALTER TABLE away RENAME TO spool_cursors")
        .await;
    eventually("it is served again", async || !is_refused().await).await;
}
