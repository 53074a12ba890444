//! `redact`: no masked value comes out, by any route.

use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::remote_mcp::mock::{MockServer, rpc_error, rpc_result};
use crate::support::*;

const FIELD_VALUE: &str = "fieldsecret";
const CARD: &str = "4242424242424242";

fn masking() -> Value {
    json!({
        "tools": ["*"],
        "redact": {"fields": ["**.email"], "patterns": ["card"]},
        "record_payloads": true,
        "max_result_kb": 2,
        "logs": true,
        "code_execution": {"enabled": true, "scripts": true},
        "rate_limit": {"per_second": 1_000_000},
    })
}

fn assert_clean(route: &str, shown: &impl ToString) {
    let shown = shown.to_string();
    assert!(
        !shown.contains(FIELD_VALUE) && !shown.contains(&CARD[2..]),
        "{route}: {shown}"
    );
}

/// JSON texts with a secret somewhere in them. Some are large, and some are cut short.
fn documents() -> impl Strategy<Value = String> {
    let leaf = prop::sample::select(vec![
        format!(r#"{{"email":"{FIELD_VALUE}"}}"#),
        format!(r#"{{"E\u006dail":{{"work":["{FIELD_VALUE}"]}}}}"#),
        format!(r#"{{"email":"{FIELD_VALUE}","email":null}}"#),
        format!(r#"{{"pan":{CARD}}}"#),
        format!(r#"["paid with\n\u0034{}."]"#, &CARD[1..]),
        format!(r#"{{"{CARD}":true}}"#),
    ]);
    let nested = (leaf, prop::collection::vec(0..4_u8, 0..4)).prop_map(|(leaf, wrappers)| {
        wrappers
            .into_iter()
            .fold(leaf, |inner, wrapper| match wrapper {
                0 => format!("[1, {inner}]"),
                1 => format!(r#"{{"data": {inner}}}"#),
                2 => json!({ "quoted": inner }).to_string(),
                _ => format!(
                    r#"{{"first": {inner}, "padding": "{}"}}"#,
                    "x".repeat(3_000)
                ),
            })
    });
    (nested, prop::bool::weighted(0.15))
        .prop_map(|(document, is_cut)| document[..document.len() - usize::from(is_cut)].to_owned())
}

#[tokio::test]
async fn no_masked_value_comes_out_by_any_route() {
    let document = Arc::new(Mutex::new(String::new()));
    let current = {
        let document = Arc::clone(&document);
        move || document.lock().unwrap().clone()
    };
    let body = current.clone();
    let vendor = Upstream::start(move |request| {
        let status = request
            .uri()
            .path()
            .rsplit('/')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        respond(
            status,
            &[
                ("content-type", "application/json"),
                ("location", &format!("/cards/{CARD}")),
            ],
            body(),
        )
    })
    .await;
    let server = MockServer::start().await;
    server.stub("tools/call", move |message| {
        let text = current();
        let parsed = serde_json::from_str::<Value>(&text).unwrap_or_default();
        let block = json!({"type": "text", "text": text});
        match message["params"]["arguments"]["n"].as_u64().unwrap() {
            0 => rpc_result(message, json!({"content": [block], "structuredContent": {"result": parsed}, "_meta": {"a/b": parsed}})),
            1 => rpc_result(message, json!({"content": [block], "isError": true})),
            2 => rpc_result(message, json!({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": text}}]})),
            _ => rpc_error(200, message, json!({"code": 1, "message": text, "data": parsed})),
        }
    });
    let (gateway, unmasked) = server.deploy(json!({})).await;
    gateway
        .admin("PUT workspaces/acme/connections/api", source(&vendor.url))
        .await;
    let agent = gateway.agent("masked", masking()).await;

    let calls = [200, 422].map(|status| ("connection_api_get", json!({"id": status.to_string()})));
    let calls = Vec::from_iter(
        calls
            .into_iter()
            .chain((0..4).map(|n| ("far_list_issues", json!({ "n": n })))),
    );
    let mut runner = TestRunner::deterministic();
    let mut previews = 0;
    for round in 0..40 {
        *document.lock().unwrap() = documents().new_tree(&mut runner).unwrap().current();
        for (index, (tool, arguments)) in calls.iter().enumerate() {
            let keyed = json!({"name": tool, "arguments": arguments, "_meta": {"Idempotency-Key": format!("{round} {index}")}});
            let (_, response) = agent.rpc("tools/call", keyed.clone()).await;
            assert_clean("the response", &response);
            assert_clean("a replay", &agent.rpc("tools/call", keyed).await.1);
            let preview: Value = serde_json::from_str(
                response["result"]["content"][0]["text"]
                    .as_str()
                    .unwrap_or_default(),
            )
            .unwrap_or_default();
            if preview["result_id"].is_string() {
                previews += 1;
                for search in [FIELD_VALUE, CARD] {
                    let found = agent
                        .call(
                            "agnt_result_read",
                            json!({"result_id": preview["result_id"], "search": search}),
                        )
                        .await;
                    assert_eq!(found.json()["total"], 0);
                }
            }
        }
        // A script could carry a value past the masks, so it must never get one.
        let code = format!(
            "const seen = await Promise.all({}.map(([name, args]) => tools.callAll(name, args).catch((error) => [error, error.message])));
            return ['{FIELD_VALUE}', '4242' + '42424242'].some((secret) => JSON.stringify(seen).includes(secret))",
            json!(calls)
        );
        assert_eq!(
            agent
                .call("agnt_typescript_run", json!({ "code": code }))
                .await
                .json()["result"],
            false
        );

        let name = format!("{round}.json");
        agent
            .call(
                "agnt_files_upload",
                json!({"name": name, "tool": calls[0].0, "arguments": calls[0].1}),
            )
            .await;
        assert_clean(
            "a saved file",
            &unmasked
                .call("agnt_files_read", json!({ "name": name }))
                .await
                .0,
        );
    }
    assert!(previews > 20, "{previews}");
    gateway.usage("").await;
    let recorded = gateway
        .setup
        .database
        .text("SELECT string_agg(metadata ->> 'result', ' ') FROM usage_logs")
        .await;
    assert!(recorded.contains("[masked]"));
    assert_clean("the usage log", &recorded);
}

#[tokio::test]
async fn what_cannot_be_masked_is_withheld_and_a_servers_notices_are_masked_too() {
    let vendor = Upstream::start(|request| match request.uri().path() {
        "/items/csv" => respond(
            200,
            &[("content-type", "text/csv")],
            format!("id,email\n1,{FIELD_VALUE}"),
        ),
        "/items/image" => respond(200, &[("content-type", "image/png")], &b"\x89PNG\r\n"[..]),
        _ => respond(
            200,
            &[("content-type", "text/plain")],
            format!("paid by {CARD}"),
        ),
    })
    .await;
    let server = MockServer::start().await;
    server.stub("tools/call", |message| {
        let progress = json!({"progressToken": message["params"]["_meta"]["progressToken"], "progress": 1, "message": CARD});
        let events = [
            json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress}),
            json!({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "error", "data": {"email": FIELD_VALUE}}}),
            json!({"jsonrpc": "2.0", "id": message["id"], "result": {"content": []}}),
        ];
        respond(200, &[("content-type", "text/event-stream")], events.map(|event| format!("data: {event}\n\n")).concat())
    });
    let (gateway, _) = server.deploy(json!({})).await;
    gateway
        .admin("PUT workspaces/acme/connections/api", source(&vendor.url))
        .await;
    let agent = gateway.agent("masked", masking()).await;
    for id in ["csv", "image"] {
        assert!(agent.get_item(id).await.text().contains("withheld"), "{id}");
    }
    assert_eq!(agent.get_item("text").await.text(), "paid by [masked]");

    let call = agent.legacy(
        "tools/call",
        json!({"name": "far_list_issues", "_meta": {"progressToken": 1}}),
    );
    let stream = call
        .header("accept", "application/json, text/event-stream")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert_eq!(stream.matches("[masked]").count(), 2, "{stream}");
    assert_clean("notices", &stream);
}

#[tokio::test]
async fn masks_hold_for_a_failing_row_a_file_and_a_result_that_was_stored_before_them() {
    let gateway = Gateway::start().await;
    let agent = gateway.dba(json!({})).await;
    let table = format!(
        "CREATE TABLE users (email text, age int CHECK (age > 0)); INSERT INTO users VALUES ('{FIELD_VALUE}', 1)"
    );
    agent.migrate(&table).await.assert_success();
    let file = json!({"name": "users.csv", "text": format!("id,email\n1,{FIELD_VALUE}")});
    agent.call("agnt_files_upload", file).await.assert_success();
    let keyed = async || {
        let params = json!({"name": "agnt_db_select", "arguments": {"table": "users"}});
        let request = agent
            .legacy("tools/call", params)
            .header("idempotency-key", "one");
        read(request.send().await.unwrap()).await.1.to_string()
    };
    assert!(keyed().await.contains(FIELD_VALUE));

    gateway
        .admin(
            "PATCH workspaces/acme/agents/dba",
            json!({"redact": {"fields": ["**.email"]}}),
        )
        .await;
    let failed = agent.migrate("UPDATE users SET age = 0").await;
    assert_eq!(failed.error()["sqlstate"], "23514");
    let file = agent
        .call("agnt_files_read", json!({"name": "users.csv"}))
        .await;
    for shown in [keyed().await, failed.0.to_string(), file.0.to_string()] {
        assert!(
            shown.contains("[masked]") && !shown.contains(FIELD_VALUE),
            "{shown}"
        );
    }
}
