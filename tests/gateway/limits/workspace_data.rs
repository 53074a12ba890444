//! Limits on how much a workspace stores.

use super::{MB, assert_limit, send_expect_continue};
use crate::support::*;

#[tokio::test]
async fn a_file_is_limited_in_size() {
    let gateway = Gateway::start().await;
    gateway.dba(json!({"quotas": {"files_mb": 200_000}})).await;
    let gets_100_continue = async |len| {
        let mut stream =
            send_expect_continue(&gateway, "PUT /admin/v1/workspaces/acme/files/a", len).await;
        read_head(&mut stream).await.starts_with("HTTP/1.1 100")
    };
    assert_limit("a file", 80_000 * MB, gets_100_continue).await;
}

/// SQL inserts all rows but the last, because so many requests would be slow.
#[tokio::test]
async fn files_deliveries_escalations_and_leads_are_limited_in_number() {
    let gateway = Gateway::start().await;
    let children = json!({"webhooks": {"ops": {"url": "http://127.0.0.2:9", "events": ["agent.message"]}}, "lead_lists": {"people": {"key_field": "id"}}});
    let agent = gateway.dba(children).await;
    let fill = async |insert: &str, slug: &str, count: usize| {
        let sql = format!(
            "INSERT INTO {insert} FROM resources, generate_series(1, {count} - 1) n WHERE slug = '{slug}'"
        );
        gateway.setup.database.run(&sql).await;
    };
    let works = async |tool: &str, arguments| agent.call(tool, arguments).await.is_success();

    fill(
        "files SELECT gen_random_uuid(), id, n, 'stored', 0, ''",
        "acme",
        100_000,
    )
    .await;
    assert_limit("files", 100_000, async |n| {
        works(
            "agnt_files_upload",
            json!({"name": format!("a{n}"), "text": "x"}),
        )
        .await
    })
    .await;
    fill(
        "webhook_deliveries (endpoint_id, event, summary, data, due_at) SELECT id, '', '', '', now() + '1 day'",
        "ops",
        10_000,
    )
    .await;
    assert_limit("undelivered", 10_000, async |_| {
        works(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": "x"}),
        )
        .await
    })
    .await;
    let cases =
        "cases (id, workspace_id, agent_id, topic, fingerprint, summary, detail, expires_at)
        SELECT gen_random_uuid(), workspace_id, id, 'escalation', '', '', '{}', now() + '1 day'";
    fill(cases, "dba", 100).await;
    assert_limit("questions", 100, async |n| {
        works("escalate_to_human", json!({"question": format!("{n}?")})).await
    })
    .await;
    fill("leads SELECT id, n, '{}'", "people", 250_000).await;
    let url = format!(
        "{}/admin/v1/workspaces/acme/lead-lists/people/leads.csv",
        gateway.url
    );
    let adds = async |n| {
        let request = gateway.client.post(&url).bearer_auth(TOKEN);
        let response = request.body(format!("id\na{n}")).send().await.unwrap();
        response.status() == 200
    };
    assert_limit("leads", 250_000, adds).await;
    let adds_to = async |megabytes| {
        gateway.setup.database.run("TRUNCATE leads").await;
        let leads = format!(
            "leads (list_id, key, fields, notes) SELECT id, n, '{{}}', repeat('x', {MB} - 64)"
        );
        fill(&leads, "people", megabytes + 1).await;
        adds(0).await
    };
    assert_limit("a list's text", 128, adds_to).await;
}
