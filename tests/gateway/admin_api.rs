//! The admin API: applying a config, managing keys, and authorization.

use futures_util::future::join_all;

use crate::support::*;

fn config() -> Value {
    let keyed = with(
        source("http://127.0.0.1:9"),
        json!({"auth": {"type": "bearer", "secret": "very-secret"}, "cost_cents": 0.25}),
    );
    let site = json!({"tools": [{"name": "find", "description": "Find \u{0} it", "execute_js": "return 1"}]});
    let acme = json!({"data_apis": ["weather"], "connections": {"api": keyed}, "agents": {"bot": {"tools": ["*"]}}, "sites": {"shop": site}});
    json!({"data_apis": {"weather": keyed}, "workspaces": {"acme": acme, "other": {"agents": {"bot": {"tools": ["*"]}}}}})
}

#[tokio::test]
async fn applying_again_or_applying_an_export_changes_nothing() {
    let gateway = Gateway::start().await;
    let preview = gateway.admin("POST apply?dry_run=true", config()).await;
    assert_eq!(preview["keys"], json!([]));
    assert_eq!(gateway.show("export").await, json!({"workspaces": {}}));
    let first = gateway.admin("POST apply", config()).await;
    assert_eq!(first["changes"], preview["changes"]);
    assert_eq!(first["changes"].as_array().unwrap().len(), 7);
    assert_eq!(Agent::from(&first["keys"][0]).tools().await.len(), 4);
    // The other workspace has not enabled the data API.
    assert!(Agent::from(&first["keys"][1]).tools().await.is_empty());
    assert_eq!(
        first["warnings"],
        json!(["workspaces.other.agents.bot: `*` matches no tool"])
    );

    let exported = gateway.show("export").await;
    let database = &gateway.setup.database;
    let revision = database.text("SELECT revision FROM config_state").await;
    assert!(!exported.to_string().contains("very-secret"));
    for document in [config(), exported] {
        let again = gateway.admin("POST apply?prune=true", document).await;
        assert_eq!(again["changes"], json!([]));
        assert_eq!(again["keys"], json!([]));
    }
    for path in [
        "data-apis/weather",
        "workspaces/acme",
        "workspaces/acme/connections/api",
        "workspaces/acme/agents/bot",
        "workspaces/acme/sites/shop",
    ] {
        let shown = gateway.show(path).await;
        let put = gateway.admin(&format!("PUT {path}"), shown.clone()).await;
        assert_eq!(put["id"], shown["id"]);
        assert!(put.get("key").is_none());
        assert!(!shown.to_string().contains("very-secret"));
    }
    let revision_after = database.text("SELECT revision FROM config_state").await;
    assert_eq!(revision_after, revision);
}

#[tokio::test]
async fn all_errors_are_reported_and_nothing_is_half_applied() {
    let gateway = Gateway::start().await;
    let mut bad = config();
    bad["workspaces"]["acme"]["agents"]["bot"]["memory_enabled"] = json!("maybe");
    bad["workspaces"]["acme"]["connections"]["api"]["openapi"] = json!({"text": "<html>"});
    bad["workspaces"]["acme"]["sites"]["shop"]["tools"][0]["path"] = json!("no-slash");
    bad["workspaces"]["other"]["data_apis"] = json!(["missing"]);
    let (status, response) = gateway.request("POST apply", bad).await;
    assert_eq!(status, 400);
    assert_eq!(response["error"]["code"], "VALIDATION_ERROR");
    let paths = column(response["error"]["problems"].as_array().unwrap(), "path");
    let expected = [
        "acme.agents.bot.memory_enabled",
        "acme.sites.shop.tools[0].path",
        "acme.connections.api.openapi",
        "other.data_apis[0]",
    ];
    assert_eq!(
        paths,
        json!(expected.map(|path| format!("workspaces.{path}")))
    );
    assert_eq!(gateway.setup.database.count("resources").await, 0);
    assert_eq!(gateway.setup.database.count("specs").await, 0);
    assert_eq!(
        gateway.request("POST apply?dryrun=true", config()).await.0,
        400
    );
}

#[tokio::test]
async fn prune_deletes_unlisted_resources_but_no_workspace() {
    let gateway = Gateway::start().await;
    let agent = Agent::from(&gateway.admin("POST apply", config()).await["keys"][0]);
    assert_eq!(
        gateway
            .request("DELETE data-apis/weather", Value::Null)
            .await
            .0,
        409
    );
    gateway
        .admin("PUT workspaces/acme", json!({"agents": {"second": {}}}))
        .await;
    assert_eq!(
        agent.tools().await,
        ["connection_api_get", "connection_api_post"]
    );

    gateway
        .admin(
            "POST apply?prune=true",
            json!({"workspaces": {"acme": {"agents": {"second": {}}}}}),
        )
        .await;
    assert_eq!(agent.ping_status().await, 401);
    assert_eq!(gateway.setup.database.count("specs").await, 0);
    let remaining = gateway
        .setup
        .database
        .text("SELECT string_agg(slug, ' ' ORDER BY slug) FROM resources")
        .await;
    assert_eq!(remaining, "acme bot other second");
    let last = gateway.agent("last", json!({})).await;
    let page = gateway.show("workspaces/acme/agents?limit=1").await;
    let rest = gateway
        .show(&format!(
            "workspaces/acme/agents?cursor={}",
            page["next_cursor"].as_str().unwrap()
        ))
        .await;
    assert_eq!(page["items"][0]["slug"], "last");
    assert_eq!(rest["items"][0]["slug"], "second");
    assert_eq!(rest["next_cursor"], Value::Null);
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    assert_eq!(last.ping_status().await, 401);
    let (status, _) = gateway
        .request("GET workspaces/acme/agents", Value::Null)
        .await;
    assert_eq!(status, 404);
}

#[tokio::test]
async fn keys_rotate_with_no_downtime_and_are_stored_as_hashes() {
    let gateway = Gateway::start().await;
    let old = gateway.connected(source("http://127.0.0.1:9")).await;
    let added = gateway
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "bot"}),
        )
        .await;
    let new = old.with_key(&added["key"]);
    assert_eq!(old.ping_status().await, 200);
    assert_eq!(new.ping_status().await, 200);
    let listed = gateway.show("workspaces/acme/keys").await;
    let stored = gateway
        .setup
        .database
        .text("SELECT string_agg(keys::text, '') FROM keys")
        .await;
    let stored_and_listed = stored + &listed.to_string();
    assert!(!stored_and_listed.contains(&old.key[10..]));
    assert!(!stored_and_listed.contains(&new.key[10..]));
    gateway
        .admin(
            &format!(
                "DELETE workspaces/acme/keys/{}",
                listed["items"][0]["id"].as_str().unwrap()
            ),
            Value::Null,
        )
        .await;
    assert_eq!(old.ping_status().await, 401);
    assert_eq!(new.ping_status().await, 200);
    let (status, _) = gateway
        .request("POST workspaces/acme/keys", json!({"scope": "agent"}))
        .await;
    assert_eq!(status, 400);
}

#[tokio::test]
async fn a_workspace_key_reaches_only_its_own_workspace() {
    let gateway = Gateway::start().await;
    let applied = gateway.admin("POST apply", config()).await;
    let minted = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let key = minted["key"].as_str().unwrap();
    let other = gateway.show("workspaces/other").await["id"].take();
    let by_id = format!("GET workspaces/{}/agents", other.as_str().unwrap());
    for (request, body) in [
        ("PUT workspaces/new", json!({})),
        ("PUT workspaces/other", json!({})),
        ("DELETE workspaces/acme", json!({})),
        ("PUT data-apis/mine", source("http://127.0.0.1:9")),
        ("DELETE data-apis/weather", json!({})),
        ("POST data-apis/weather/connect", json!({})),
        (
            "POST workspaces/acme/credits",
            json!({"amount_cents": 1, "idempotency_key": "k"}),
        ),
        ("POST apply", json!({"workspaces": {"other": {}}})),
        (
            "POST apply",
            json!({"data_apis": {"mine": source("http://127.0.0.1:9")}}),
        ),
        ("POST workspaces/other/keys", json!({"scope": "workspace"})),
        ("GET workspaces/other/usage", json!({})),
        ("GET workspaces/nowhere/usage", json!({})),
        (&by_id, json!({})),
    ] {
        assert_eq!(
            gateway.request_as(key, request, body).await.0,
            403,
            "{request}"
        );
    }
    let foreign_agent = format!(
        "workspaces/acme/agents/{}",
        applied["keys"][1]["id"].as_str().unwrap()
    );
    let other_keys = gateway.show("workspaces/other/keys").await;
    let foreign_key = format!(
        "workspaces/acme/keys/{}",
        text(&other_keys["items"][0]["id"])
    );
    for path in [foreign_agent, foreign_key] {
        let (status, _) = gateway
            .request_as(key, &format!("DELETE {path}"), Value::Null)
            .await;
        assert_eq!(status, 404);
    }
    for path in ["workspaces", "data-apis", "data-apis/weather"] {
        let (status, response) = gateway
            .request_as(key, &format!("GET {path}"), Value::Null)
            .await;
        assert_eq!(status, 200, "{response}");
        assert!(!response.to_string().contains("other"), "{response}");
        assert!(!response.to_string().contains("base_url"), "{response}");
    }
    let (_, own) = gateway.request_as(key, "GET export", Value::Null).await;
    let (_, response) = gateway.request_as(key, "POST apply?prune=true", own).await;
    assert_eq!(response["changes"], json!([]));

    let metrics = async |token| {
        gateway
            .client
            .get(format!("{}/metrics", gateway.url))
            .bearer_auth(token)
            .send()
            .await
            .unwrap()
            .status()
    };
    let agent_key = applied["keys"][0]["key"].as_str().unwrap();
    assert_eq!(metrics(key).await, 403);
    assert_eq!(metrics(agent_key).await, 401);
    assert_eq!(metrics(TOKEN).await, 200);
    let (status, _) = gateway
        .request_as(agent_key, "GET workspaces/acme", Value::Null)
        .await;
    assert_eq!(status, 401);
    gateway
        .admin(
            &format!(
                "DELETE workspaces/acme/keys/{}",
                minted["id"].as_str().unwrap()
            ),
            Value::Null,
        )
        .await;
    let (status, _) = gateway
        .request_as(key, "GET workspaces/acme", Value::Null)
        .await;
    assert_eq!(status, 401);
}

#[tokio::test]
async fn no_request_sees_half_an_edit() {
    let gateway = Gateway::start().await;
    let version = |n: u32| {
        let acme = json!({"connections": {format!("v{n}"): source("http://127.0.0.1:9")}, "agents": {"bot": {"tools": [format!("connection_v{n}_*")]}}});
        json!({"workspaces": { "acme": acme }})
    };
    let agent = Agent::from(&gateway.admin("POST apply", version(0)).await["keys"][0]);
    let edits = async {
        for n in 1..20 {
            gateway.admin("POST apply?prune=true", version(n)).await;
            assert_eq!(agent.tools().await[0], format!("connection_v{n}_get"));
        }
    };
    let reads = async {
        loop {
            assert_eq!(agent.tools().await.len(), 2);
        }
    };
    tokio::select! {
        () = edits => {}
        () = reads => {}
    }
}

#[tokio::test]
async fn replicas_start_together_and_follow_each_others_edits() {
    let database = Database::fresh().await;
    let (first, second) = tokio::join!(Setup::on(&database).start(), Setup::on(&database).start());
    let applies = join_all(
        [&first, &second, &first].map(async |gateway| gateway.admin("POST apply", config()).await),
    )
    .await;
    let minted: Vec<_> = applies
        .iter()
        .flat_map(|response| response["keys"].as_array().unwrap())
        .collect();
    assert_eq!(minted.len(), 2);
    let agent = Agent::from(minted[0]).at(&second);
    first
        .admin(
            "PUT workspaces/acme/agents/bot",
            json!({"tools": ["data_weather_get"]}),
        )
        .await;
    eventually("the edit arrives", async || {
        agent.tools().await == ["data_weather_get"]
    })
    .await;

    // This edit sends no NOTIFY, so the replica has to find it by polling.
    database.run("BEGIN; UPDATE config_state SET revision = revision + 1; DELETE FROM keys; UPDATE resources SET revision = (SELECT revision FROM config_state); COMMIT").await;
    eventually("the missed edit is repaired", async || {
        agent.ping_status().await == 401
    })
    .await;
}
