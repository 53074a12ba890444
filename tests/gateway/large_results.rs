//! `max_result_kb`: previews, and `agnt_result_read`.

use crate::remote_mcp::mock::{MockServer, rpc_result, tool};
use crate::support::*;

fn issues() -> Value {
    let issue = |id: usize| json!({"id": id, "title": format!("Issue number {id}"), "user": {"login": "reporter"}, "body": "é\"".repeat(40)});
    json!({"items": Value::from_iter((0..2_000).map(issue)), "total": 2_000})
}

async fn vendor() -> Upstream {
    Upstream::start(|request| match request.uri().path() {
        "/items/text" => respond(
            200,
            &[("content-type", "text/plain")],
            "é\n".repeat(40_000) + "Needle",
        ),
        "/items/pdf" => respond(
            200,
            &[("content-type", "application/pdf")],
            vec![0; 200_000],
        ),
        "/items/png" => respond(
            200,
            &[("content-type", "image/png")],
            [&b"\x89PNG"[..], &[0; 200_000]].concat(),
        ),
        _ => respond(
            200,
            &[
                ("content-type", "application/json"),
                ("x-total-count", "2000"),
            ],
            issues().to_string(),
        ),
    })
    .await
}

#[tokio::test]
async fn a_large_result_is_previewed_and_read_in_parts_on_any_replica_by_its_caller_alone() {
    let gateway = Gateway::start().await;
    let vendor = vendor().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    let outcome = agent.get_item("issues").await;
    let preview = outcome.json();
    assert!(outcome.0.to_string().len() < 16_000);
    assert_eq!(
        preview["shape"],
        "{items: {id: number, title: string, user: {login: string}, body: string}[2000], total: number}"
    );
    assert_eq!(
        (
            &preview["preview"]["total"],
            &preview["preview"]["items"][3]
        ),
        (&json!(2_000), &issues()["items"][3])
    );
    assert!(text(&outcome.0["content"][1]["text"]).contains("x-total-count"));

    let replica = Setup::on(&gateway.setup.database).start().await;
    let id = json!({"result_id": preview["result_id"]});
    let read = async |part: Value| {
        agent
            .at(&replica)
            .call("agnt_result_read", with(part, id.clone()))
            .await
    };
    let mut items = Vec::new();
    let mut offset = json!(0);
    while !offset.is_null() {
        let page = read(json!({"path": "items", "offset": offset, "limit": 5_000}))
            .await
            .json();
        items.extend_from_slice(page["items"].as_array().unwrap());
        offset = page["next_offset"].clone();
    }
    assert_eq!(Value::from(items), issues()["items"]);
    let found = read(json!({"search": "NUMBER 1234", "fields": ["id", "user.login"]}))
        .await
        .json();
    assert_eq!(
        found["matches"],
        json!([{"path": "items[1234]", "value": {"id": 1234, "user": {"login": "reporter"}}}])
    );
    assert_eq!(
        read(json!({"path": "items[7].title"})).await.json()["text"],
        "Issue number 7"
    );
    assert!(
        read(json!({"path": "itmes"}))
            .await
            .error_contains("the nearest is `items`")
    );
    assert_eq!(vendor.count(), 1);

    let key = gateway
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "bot"}),
        )
        .await;
    assert_eq!(
        agent
            .with_key(&key["key"])
            .at(&replica)
            .call("agnt_result_read", id.clone())
            .await
            .error_code(),
        "NOT_FOUND"
    );
    let database = &gateway.setup.database;
    assert_eq!(
        database
            .count("large_results WHERE position('reporter' IN result) > 0")
            .await,
        0
    );
    database
        .run("UPDATE large_results SET expires_at = now()")
        .await;
    assert_eq!(read(json!({})).await.error_code(), "NOT_FOUND");
}

#[tokio::test]
async fn text_and_binary_results_fit_too_and_an_image_stays_an_image() {
    let gateway = Gateway::start().await;
    let vendor = vendor().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    let id = json!({"result_id": agent.get_item("text").await.json()["result_id"]});
    let found = agent
        .call(
            "agnt_result_read",
            with(json!({"search": "needle"}), id.clone()),
        )
        .await
        .json();
    let rest = agent
        .call(
            "agnt_result_read",
            with(json!({"offset": found["matches"][0]["offset"]}), id),
        )
        .await
        .json();
    assert!(text(&rest["text"]).ends_with("é\nNeedle") && rest["next_offset"].is_null());

    let preview = agent.get_item("pdf").await.json();
    let file = agent
        .call(
            "agnt_files_upload",
            json!({"name": "a", "result_id": preview["result_id"]}),
        )
        .await
        .json();
    assert_eq!(
        (&file["size"], &file["content_type"]),
        (&json!(200_000), &json!("application/pdf"))
    );
    assert_eq!(agent.get_item("png").await.0["content"][0]["type"], "image");
}

#[tokio::test]
async fn the_oldest_make_room_and_a_preview_says_if_its_result_is_not_kept() {
    let gateway = Gateway::start().await;
    let vendor = vendor().await;
    let agent = gateway.connected(source(&vendor.url)).await;
    gateway
        .admin(
            "PATCH workspaces/acme",
            json!({"quotas": {"stored_calls_mb": 1}}),
        )
        .await;
    for _ in 0..12 {
        assert!(agent.get_item("text").await.json()["result_id"].is_string());
    }
    assert_eq!(gateway.setup.database.count("large_results").await, 6);
    gateway
        .admin(
            "PATCH workspaces/acme",
            json!({"quotas": {"stored_calls_mb": 0}}),
        )
        .await;
    let preview = agent.get_item("text").await.json();
    assert!(
        preview["result_id"].is_null() && text(&preview["note"]).contains("could not be kept"),
        "{preview}"
    );
}

#[tokio::test]
async fn an_output_schema_is_listed_only_if_nothing_can_break_it() {
    let server = MockServer::start().await;
    let schema = json!({"type": "object", "required": ["items"]});
    server.set_tools(json!([
        with(tool("list", ""), json!({ "outputSchema": schema })),
        tool("other", "")
    ]));
    server.stub("tools/call", |message| {
        let is_error = message["params"]["arguments"]["n"] == 1;
        rpc_result(message, json!({"content": [{"type": "text", "text": issues().to_string()}], "structuredContent": issues(), "isError": is_error}))
    });
    let (gateway, agent) = server.deploy(json!({})).await;
    for n in [0, 1] {
        let outcome = agent.call("far_list", json!({ "n": n })).await;
        assert!(outcome.0.to_string().len() < 16_000 && outcome.0["isError"] == (n == 1));
        let preview = text(&outcome.0["content"][0]["text"]);
        assert!(preview.contains(r#""shape":"{items: "#), "{preview}");
    }
    for (settings, listed) in [
        (json!({}), Value::Null),
        (json!({"max_result_kb": 16_384}), schema),
        (json!({"redact": {"patterns": ["card"]}}), Value::Null),
    ] {
        gateway
            .admin("PATCH workspaces/acme/agents/bot", settings)
            .await;
        let (_, list) = agent.rpc("tools/list", json!({})).await;
        assert_eq!(list["result"]["tools"][0]["outputSchema"], listed);
    }
}
