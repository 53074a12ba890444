//! Lists of leads.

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
        answer(
            200,
            &[("content-type", "application/json")],
            json!({"data": {"people": *offered.lock().unwrap()}}).to_string(),
        )
    });
    let (gateway, upstream) = (Gateway::start().await, upstream.await);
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

async fn prospect(agent: &Agent, tool: &str, arguments: Value) -> Outcome {
    agent
        .call(
            &format!("agnt_prospect_{tool}"),
            with(json!({"list": "people"}), arguments),
        )
        .await
}

async fn import(gateway: &Gateway, file: impl Into<reqwest::Body>) -> (u16, Value) {
    read(
        gateway
            .client
            .post(format!("{}/admin/v1/{LIST}/leads.csv", gateway.url))
            .bearer_auth(TOKEN)
            .body(file)
            .send()
            .await
            .unwrap(),
    )
    .await
}

#[tokio::test]
async fn a_refresh_merges_by_key_and_keeps_status_and_notes() {
    let (gateway, agent, people) = deploy().await;
    assert_eq!(
        prospect(&agent, "refresh", json!({})).await.json()["added"],
        2
    );
    prospect(
        &agent,
        "update_lead",
        json!({"key": "Ann@x.example", "status": "Contacted", "notes": "Call Monday"}),
    )
    .await
    .json();
    *people.lock().unwrap() = json!([
        person("ANN@x.example", "Ann Lee"),
        person("cy@x.example", "Cy\0"),
        person("cy@x.example", "Cy")
    ]);
    let merged = json!({"added": 1, "updated": 1, "unchanged": 0, "total": 3, "skipped": 0});
    assert_eq!(prospect(&agent, "refresh", json!({})).await.json(), merged);

    let keys = async |filter| {
        column(
            prospect(&agent, "leads", filter).await.json()["items"]
                .as_array()
                .unwrap(),
            "key",
        )
    };
    let first = prospect(&agent, "leads", json!({"limit": 1})).await.json();
    let ann = &first["items"][0];
    assert_eq!(
        json!([
            ann["status"],
            ann["notes"],
            ann["fields"]["name"],
            ann["fields"]["size"]
        ]),
        json!(["contacted", "Call Monday", "Ann Lee", "12"])
    );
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
    assert_eq!(
        agent.call("agnt_prospect_lists", json!({})).await.json()["items"][0]["statuses"],
        json!({"new": 2, "contacted": 1})
    );
    assert_eq!(
        prospect(
            &agent,
            "update_lead",
            json!({"key": "nobody", "status": "won"})
        )
        .await
        .code(),
        "NOT_FOUND"
    );

    *people.lock().unwrap() = json!([person("di@x.example", "Di"), {"name": "Ed"}]);
    assert!(
        prospect(&agent, "refresh", json!({}))
            .await
            .says("item 2 of the result has no `email`")
    );
    assert_eq!(gateway.items("lead-lists/people/leads").await.len(), 3);
    gateway
        .admin(
            &format!("PUT {LIST}"),
            with(list(), json!({"skip_keyless": true})),
        )
        .await;
    assert_eq!(
        prospect(&agent, "refresh", json!({})).await.json()["skipped"],
        1
    );
    assert_eq!(
        gateway
            .ask(
                &format!("PUT {LIST}"),
                with(list(), json!({"key_field": "name"}))
            )
            .await
            .0,
        409
    );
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
    prospect(&agent, "refresh", json!({})).await.json();
    let rows = gateway.usage("").await;
    assert_eq!(
        json!([column(&rows, "provider_id"), column(&rows, "cost_cents")]),
        json!([["prospector", "api"], [0, 3]])
    );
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
        assert_eq!(
            prospect(&gateway.agent(slug, config).await, "refresh", json!({}))
                .await
                .code(),
            code
        );
    }
    assert_eq!(gateway.balance().await, "97");
    assert_eq!(
        gateway
            .ask(
                &format!("PUT {LIST}"),
                with(list(), json!({"tool": "agnt_prospect_refresh"}))
            )
            .await
            .0,
        400
    );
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
            .ask_as(
                text(&key),
                "POST apply?reset",
                json!({"workspaces": { "acme": body }}),
            )
            .await
            .0
    };
    assert_eq!(
        [
            put(json!({"features": []})).await,
            put(json!({})).await,
            put(json!({"features": ["prospector"]})).await
        ],
        [403, 200, 200]
    );
    assert_eq!(agent.tools().await.len(), 6);
    gateway.admin("PUT workspaces/acme", json!({})).await;
    assert_eq!(
        (
            put(json!({"features": ["prospector"]})).await,
            agent.tools().await.len()
        ),
        (403, 2)
    );
}

#[tokio::test]
async fn an_export_holds_no_formula_and_imports_back_unchanged() {
    let (gateway, agent, _) = deploy().await;
    prospect(&agent, "refresh", json!({})).await.json();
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
        let (status, answer) = import(&gateway, bad).await;
        assert!(
            status == 400 && answer.to_string().contains(cause),
            "{answer}"
        );
    }
    assert_eq!(gateway.items("lead-lists/people/leads").await.len(), 3);
}
