//! The prospector: lead lists, their refresh from a tool, and CSV import and export.

use std::sync::{Arc, Mutex};

use crate::support::*;

const LIST: &str = "workspaces/acme/lead-lists/people";

fn list() -> Value {
    let fields = json!({"email": "contact.emails[0]", "name": "name", "size": "company.size"});
    json!({"tool": "connection_api_get", "arguments": {"id": "people"}, "items": "data.people", "key_field": "email", "fields": fields})
}

fn person(email: &str, name: &str) -> Value {
    json!({"name": name, "contact": {"emails": [email]}, "company": {"size": 12}})
}

async fn deploy() -> (Gateway, Agent, Arc<Mutex<Value>>) {
    let people = Arc::new(Mutex::new(json!([
        person("ann@x.example", "Ann"),
        person("bo@x.example", "Bo")
    ])));
    let offered = Arc::clone(&people);
    let upstream = Upstream::start(move |_| {
        let body = json!({"data": {"people": *offered.lock().unwrap()}});
        respond(
            200,
            &[("content-type", "application/json")],
            body.to_string(),
        )
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 3})))
        .await;
    assert_eq!(agent.tools().await.len(), 2);
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"features": ["prospector"], "lead_lists": {"people": list()}}),
        )
        .await;
    gateway.top_up(100).await;
    (gateway, agent, people)
}

async fn call_prospector(agent: &Agent, tool: &str, arguments: Value) -> Outcome {
    agent
        .call(
            &format!("agnt_prospect_{tool}"),
            with(json!({"list": "people"}), arguments),
        )
        .await
}

async fn import(gateway: &Gateway, file: impl Into<reqwest::Body>) -> (u16, Value) {
    let url = format!("{}/admin/v1/{LIST}/leads.csv", gateway.url);
    let request = gateway.client.post(url).bearer_auth(TOKEN).body(file);
    read(request.send().await.unwrap()).await
}

#[tokio::test]
async fn a_refresh_merges_by_key_and_keeps_status_and_notes() {
    let (gateway, agent, people) = deploy().await;
    assert_eq!(
        call_prospector(&agent, "refresh", json!({})).await.json()["added"],
        2
    );
    call_prospector(
        &agent,
        "update_lead",
        json!({"key": "Ann@x.example", "status": "Contacted", "notes": "Call Monday"}),
    )
    .await
    .assert_success();
    *people.lock().unwrap() = json!([
        person("ANN@x.example", "Ann Lee"),
        person("cy@x.example", "Cy\0"),
        person("cy@x.example", "Cy")
    ]);
    let merged = json!({"added": 1, "updated": 1, "unchanged": 0, "total": 3, "skipped": 0});
    assert_eq!(
        call_prospector(&agent, "refresh", json!({})).await.json(),
        merged
    );

    let keys = async |filter| {
        let leads = call_prospector(&agent, "leads", filter).await.json();
        column(leads["items"].as_array().unwrap(), "key")
    };
    let first = call_prospector(&agent, "leads", json!({"limit": 1}))
        .await
        .json();
    let ann = &first["items"][0];
    assert_eq!(ann["status"], "contacted");
    assert_eq!(ann["notes"], "Call Monday");
    assert_eq!(ann["fields"]["name"], "Ann Lee");
    assert_eq!(ann["fields"]["size"], "12");
    assert_eq!(
        keys(json!({"cursor": first["next_cursor"]})).await,
        json!(["bo@x.example", "cy@x.example"])
    );
    for filter in [
        json!({"status": "contacted"}),
        json!({"search": "MONDAY"}),
        json!({"search": "lee"}),
        json!({"fields": {"Name": "ann lee"}}),
    ] {
        assert_eq!(keys(filter).await, json!(["ann@x.example"]));
    }
    assert_eq!(keys(json!({"search": "%"})).await, json!([]));
    let outcome = agent.call("agnt_prospect_lists", json!({})).await;
    assert_eq!(
        outcome.json()["items"][0]["statuses"],
        json!({"new": 2, "contacted": 1})
    );
    let outcome = call_prospector(
        &agent,
        "update_lead",
        json!({"key": "nobody", "status": "won"}),
    )
    .await;
    assert_eq!(outcome.error_code(), "NOT_FOUND");

    *people.lock().unwrap() = json!([person("di@x.example", "Di"), {"name": "Ed"}]);
    let outcome = call_prospector(&agent, "refresh", json!({})).await;
    assert!(outcome.error_contains("item 2 of the result has no `email`"));
    assert_eq!(gateway.items("lead-lists/people/leads").await.len(), 3);
    gateway
        .admin(
            &format!("PUT {LIST}"),
            with(list(), json!({"skip_keyless": true})),
        )
        .await;
    assert_eq!(
        call_prospector(&agent, "refresh", json!({})).await.json()["skipped"],
        1
    );
    let (status, _) = gateway
        .request(
            &format!("PUT {LIST}"),
            with(list(), json!({"key_field": "name"})),
        )
        .await;
    assert_eq!(status, 409);
    gateway.admin("PUT workspaces/acme?prune", json!({})).await;
    gateway
        .admin(
            &format!("DELETE {LIST}/leads?key=bo@x.example"),
            Value::Null,
        )
        .await;
    assert_eq!(gateway.items("lead-lists/people/leads").await.len(), 3);
}

#[tokio::test]
async fn a_refresh_calls_as_the_agent_with_its_permissions_and_price() {
    let (gateway, agent, _) = deploy().await;
    call_prospector(&agent, "refresh", json!({}))
        .await
        .assert_success();
    let rows = gateway.usage("").await;
    assert_eq!(column(&rows, "provider_id"), json!(["prospector", "api"]));
    assert_eq!(column(&rows, "cost_cents"), json!([0, 3]));
    for (slug, config, code) in [
        ("lacking", json!({}), "NOT_FOUND"),
        (
            "broke",
            json!({"tools": ["*"], "budget": {"cents_per_day": 2}}),
            "BUDGET_EXCEEDED",
        ),
        (
            "asking",
            json!({"tools": ["*"], "always_ask": ["*_get"], "approval_wait_seconds": 0}),
            "APPROVAL_REQUIRED",
        ),
    ] {
        let agent = gateway.agent(slug, config).await;
        let outcome = call_prospector(&agent, "refresh", json!({})).await;
        assert_eq!(outcome.error_code(), code);
    }
    assert_eq!(gateway.balance().await, "97");
    let (status, _) = gateway
        .request(
            &format!("PUT {LIST}"),
            with(list(), json!({"tool": "agnt_prospect_refresh"})),
        )
        .await;
    assert_eq!(status, 400);
}

#[tokio::test]
async fn only_the_operator_sets_the_feature() {
    let (gateway, agent, _) = deploy().await;
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await["key"]
        .take();
    let put = async |body| {
        gateway
            .request_as(
                text(&key),
                "POST apply?reset",
                json!({"workspaces": { "acme": body }}),
            )
            .await
            .0
    };
    assert_eq!(put(json!({"features": []})).await, 403);
    assert_eq!(put(json!({})).await, 200);
    assert_eq!(put(json!({"features": ["prospector"]})).await, 200);
    assert_eq!(agent.tools().await.len(), 6);
    gateway.admin("PUT workspaces/acme", json!({})).await;
    assert_eq!(put(json!({"features": ["prospector"]})).await, 403);
    assert_eq!(agent.tools().await.len(), 2);
}

#[tokio::test]
async fn a_csv_export_escapes_formulas_and_imports_back_unchanged() {
    let (gateway, agent, _) = deploy().await;
    call_prospector(&agent, "refresh", json!({}))
        .await
        .assert_success();
    let sheet = "Leads\r\n\r\nE-Mail;NAME;Phone;Status;Notes\r\nann@x.example;;+47 1;Won;\"=SUM(A1)\n\"\"x\"\"\"\r\n@zoë;Zoë;;;\r\n";
    let utf16: Vec<_> = format!("\u{feff}{sheet}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(
        import(&gateway, utf16).await.1,
        json!({"added": 1, "updated": 1, "unchanged": 0, "total": 3})
    );
    let file = gateway
        .client
        .get(format!("{}/admin/v1/{LIST}/leads.csv", gateway.url))
        .bearer_auth(TOKEN)
        .send()
        .await
        .unwrap();
    let file = file.bytes().await.unwrap();
    let expected = r#""email","name","phone","size","status","notes"
"'@zoë","Zoë","","","new",""
"ann@x.example","Ann","'+47 1","12","won","'=SUM(A1)
""x"""
"bo@x.example","Bo","","12","new",""
"#;
    assert_eq!(file, format!("\u{feff}{expected}"));
    assert_eq!(import(&gateway, file).await.1["unchanged"], 3);

    for (bad, cause) in [
        (
            &b"email,name\nnew@x.example,New\n,Nameless"[..],
            "line 3 has no `email`",
        ),
        (b"email,name\na@x,Zo\xeb", "UTF-8"),
    ] {
        let (status, response) = import(&gateway, bad).await;
        assert_eq!(status, 400, "{response}");
        assert!(response.to_string().contains(cause), "{response}");
    }
    assert_eq!(gateway.items("lead-lists/people/leads").await.len(), 3);
}
