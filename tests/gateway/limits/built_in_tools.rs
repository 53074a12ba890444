//! Limits on skills, memories, webhook messages, SQL and approvals.

use super::{KB, MB, assert_limit, assert_limit_within, filler, numbered_object};
use crate::support::*;

#[tokio::test]
async fn skills_memories_and_webhook_messages_are_limited() {
    let gateway = Gateway::start().await;
    let endpoint = Upstream::ok().await;
    let code = "export default async ({len, calls = 0, depth = 0, heap = 0}, tools) => {
        new Uint8Array(heap);
        if (depth) await tools.call('agnt_typescript_run_skill', {skill: 's', input: {depth: depth - 1}});
        while (calls--) await tools.call('agnt_skill_manifest', {});
        return 'x'.repeat(len) }";
    // On a busy machine, a thousand calls can outlast the default timeout.
    let workspace = json!({"webhooks": {"ops": {"url": endpoint.url, "events": ["agent.message"]}}, "skills": {"s": {"description": "d", "source": code, "timeout_seconds": 55}}});
    gateway.admin("PUT workspaces/acme", workspace).await;
    let agent = gateway
        .agent(
            "a",
            json!({"memory_enabled": true, "code_execution": {"enabled": true, "skills": ["s"]}}),
        )
        .await;
    let works = async |tool: &str, arguments| agent.call(tool, arguments).await.is_success();

    let skill = async |input| {
        works(
            "agnt_typescript_run_skill",
            json!({"skill": "s", "input": input}),
        )
        .await
    };
    assert_limit_within("a skill's result", MB, 64, async |len| {
        skill(json!({ "len": len })).await
    })
    .await;
    assert_limit_within("a skill's memory", 128 * MB, 2 * MB, async |heap| {
        skill(json!({ "heap": heap })).await
    })
    .await;
    assert_limit("nested skills", 4, async |depth| {
        skill(json!({ "depth": depth })).await
    })
    .await;
    assert_limit("a skill's calls", 1_000, async |calls| {
        let arguments = json!({"skill": "s", "input": {"calls": calls}});
        let mut result = agent
            .call("agnt_typescript_run_skill", arguments.clone())
            .await;
        // A timeout shows only that other tests had the cores.
        if result.0.to_string().contains("TIMEOUT") {
            result = agent.call("agnt_typescript_run_skill", arguments).await;
        }
        result.is_success()
    })
    .await;
    assert_limit("a memory", 8_000, async |len| {
        works("agnt_memory_remember", json!({"content": filler(len)})).await
    })
    .await;
    assert_limit("a commit", 200, async |count| {
        works(
            "agnt_memory_commit",
            json!({"store": vec![json!({"content": "a"}); count]}),
        )
        .await
    })
    .await;
    assert_limit_within("a message", 64 * KB, 64, async |len| {
        works(
            "agnt_webhooks_send",
            json!({"endpoint": "ops", "text": filler(len)}),
        )
        .await
    })
    .await;
}

#[tokio::test]
async fn sql_results_writes_and_temporary_files_are_limited() {
    let gateway = Gateway::start().await;
    let dba = gateway.dba(json!({})).await;
    let dba = dba.with_whole_results(&gateway).await;
    let is_complete = async |sql: String| dba.sql(&sql).await.0.to_string().contains("last");
    assert_limit("rows", 1_000, async |count| {
        is_complete(format!(
            "SELECT CASE n WHEN {count} THEN 'last' END FROM generate_series(1, {count}) n"
        ))
        .await
    })
    .await;
    assert_limit_within("a result", MB, KB, async |len| {
        is_complete(format!("SELECT repeat('x', {len}) || 'last'")).await
    })
    .await;
    let spills = async |megabytes| {
        let rows = format!(
            "SELECT lpad(n::text, {MB}, repeat('x', {MB})) FROM generate_series(1, {megabytes}) n"
        );
        dba.sql(&format!(
            "WITH t AS MATERIALIZED ({rows}) SELECT count(*) FROM t"
        ))
        .await
        .is_success()
    };
    assert_limit_within("temporary files", 1_024, 8, spills).await;
    dba.migrate("CREATE TABLE t (n0 int, n1 int, n2 int, n3 int)")
        .await
        .assert_success();
    let inserts = async |values: usize, width: usize| {
        let rows = Value::from_iter(
            vec![(); values]
                .chunks(width)
                .map(|row| numbered_object(row.len(), |_| json!(1))),
        );
        dba.db("insert", json!({"table": "t", "rows": rows}))
            .await
            .is_success()
    };
    assert_limit("written rows", 10_000, async |count| {
        inserts(count, 1).await
    })
    .await;
    assert_limit("values", 30_000, async |count| inserts(count, 4).await).await;
}

#[tokio::test]
async fn approvals_are_limited_in_size_and_depth_and_cases_expire() {
    let gateway = Gateway::start().await;
    gateway.connected(source("http://127.0.0.2:9")).await;
    let agent = gateway
        .agent(
            "a",
            json!({"tools": ["*"], "always_ask": ["*_post"], "approval_wait_seconds": 0}),
        )
        .await;
    let is_stored = async |body| {
        let outcome = agent
            .call("connection_api_post", json!({"id": "1", "body": body}))
            .await;
        outcome.error_code() == "APPROVAL_REQUIRED"
    };
    assert_limit_within("an approval's size", MB, KB, async |len| {
        is_stored(json!({"a": filler(len)})).await
    })
    .await;
    assert_limit_within("an approval's depth", 100, 3, async |depth| {
        let nested = (0..depth).fold(json!(1), |inner, _| json!({ "a": inner }));
        is_stored(nested).await
    })
    .await;
    agent
        .call("escalate_to_human", json!({"question": "?"}))
        .await
        .assert_success();
    let lifetimes = "SELECT array_agg(DISTINCT expires_at - created_at ORDER BY expires_at - created_at) FROM cases";
    assert_eq!(
        gateway.setup.database.text(lifetimes).await,
        r#"{"1 day","30 days"}"#
    );
}
