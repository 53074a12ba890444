//! The admin API: applying, keys, and who may do what.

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
    let dry = gateway.admin("POST apply?dry_run=true", config()).await;
    assert_eq!(
        (&dry["keys"], gateway.show("export").await),
        (&json!([]), json!({"workspaces": {}}))
    );
    let first = gateway.admin("POST apply", config()).await;
    assert_eq!(
        (
            &first["changes"],
            first["changes"].as_array().unwrap().len()
        ),
        (&dry["changes"], 7)
    );
    assert_eq!(Agent::from(&first["keys"][0]).tools().await.len(), 4);
    // The other workspace has not enabled the data API.
    assert!(Agent::from(&first["keys"][1]).tools().await.is_empty());
    assert_eq!(
        first["warnings"],
        json!(["workspaces.other.agents.bot: `*` matches no tool"])
    );

    let (exported, revision) = (
        gateway.show("export").await,
        gateway
            .setup
            .database
            .text("SELECT revision FROM config_state")
            .await,
    );
    assert!(!exported.to_string().contains("very-secret"));
    for document in [config(), exported] {
        let again = gateway.admin("POST apply?prune=true", document).await;
        assert_eq!([&again["changes"], &again["keys"]], [&json!([]); 2]);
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
        assert!(
            put["id"] == shown["id"]
                && put.get("key").is_none()
                && !shown.to_string().contains("very-secret")
        );
    }
    assert_eq!(
        gateway
            .setup
            .database
            .text("SELECT revision FROM config_state")
            .await,
        revision
    );
}

#[tokio::test]
async fn all_mistakes_are_reported_and_nothing_is_half_applied() {
    let (gateway, mut bad) = (Gateway::start().await, config());
    bad["workspaces"]["acme"]["agents"]["bot"]["memory_enabled"] = json!("maybe");
    bad["workspaces"]["acme"]["connections"]["api"]["openapi"] = json!({"text": "<html>"});
    bad["workspaces"]["acme"]["sites"]["shop"]["tools"][0]["path"] = json!("no-slash");
    bad["workspaces"]["other"]["data_apis"] = json!(["missing"]);
    let (status, answer) = gateway.ask("POST apply", bad).await;
    assert_eq!(
        (status, &answer["error"]["code"]),
        (400, &json!("VALIDATION_ERROR"))
    );
    let paths = Value::from_iter(
        answer["error"]["problems"]
            .as_array()
            .unwrap()
            .iter()
            .map(|problem| problem["path"].clone()),
    );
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
    assert_eq!(
        gateway.setup.database.count("resources").await
            + gateway.setup.database.count("specs").await,
        0
    );
    assert_eq!(gateway.ask("POST apply?dryrun=true", config()).await.0, 400);
}

#[tokio::test]
async fn prune_deletes_what_is_not_named_but_no_workspace() {
    let gateway = Gateway::start().await;
    let agent = Agent::from(&gateway.admin("POST apply", config()).await["keys"][0]);
    assert_eq!(
        gateway.ask("DELETE data-apis/weather", Value::Null).await.0,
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
    assert_eq!(
        (
            agent.status().await,
            gateway.setup.database.count("specs").await
        ),
        (401, 0)
    );
    let left = gateway
        .setup
        .database
        .text("SELECT string_agg(slug, ' ' ORDER BY slug) FROM resources")
        .await;
    assert_eq!(left, "acme bot other second");
    let last = gateway.agent("last", json!({})).await;
    let page = gateway.show("workspaces/acme/agents?limit=1").await;
    let rest = gateway
        .show(&format!(
            "workspaces/acme/agents?cursor={}",
            page["next_cursor"].as_str().unwrap()
        ))
        .await;
    assert_eq!(
        json!([
            page["items"][0]["slug"],
            rest["items"][0]["slug"],
            rest["next_cursor"]
        ]),
        json!(["last", "second", null])
    );
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    assert_eq!(
        (
            last.status().await,
            gateway
                .ask("GET workspaces/acme/agents", Value::Null)
                .await
                .0
        ),
        (401, 404)
    );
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
    assert_eq!([old.status().await, new.status().await], [200, 200]);
    let listed = gateway.show("workspaces/acme/keys").await;
    let stored = gateway
        .setup
        .database
        .text("SELECT string_agg(keys::text, '') FROM keys")
        .await
        + &listed.to_string();
    assert!(!stored.contains(&old.key[10..]) && !stored.contains(&new.key[10..]));
    gateway
        .admin(
            &format!(
                "DELETE workspaces/acme/keys/{}",
                listed["items"][0]["id"].as_str().unwrap()
            ),
            Value::Null,
        )
        .await;
    assert_eq!([old.status().await, new.status().await], [401, 200]);
    assert_eq!(
        gateway
            .ask("POST workspaces/acme/keys", json!({"scope": "agent"}))
            .await
            .0,
        400
    );
}

#[tokio::test]
async fn a_workspace_key_reaches_only_its_own_workspace() {
    let gateway = Gateway::start().await;
    let applied = gateway.admin("POST apply", config()).await;
    let minted = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let (key, other) = (
        minted["key"].as_str().unwrap(),
        gateway.show("workspaces/other").await["id"].take(),
    );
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
        assert_eq!(gateway.ask_as(key, request, body).await.0, 403, "{request}");
    }
    let foreign_agent = format!(
        "workspaces/acme/agents/{}",
        applied["keys"][1]["id"].as_str().unwrap()
    );
    let foreign_key = format!(
        "workspaces/acme/keys/{}",
        gateway.show("workspaces/other/keys").await["items"][0]["id"]
            .as_str()
            .unwrap()
    );
    for path in [foreign_agent, foreign_key] {
        assert_eq!(
            gateway
                .ask_as(key, &format!("DELETE {path}"), Value::Null)
                .await
                .0,
            404
        );
    }
    for path in ["workspaces", "data-apis", "data-apis/weather"] {
        let (status, seen) = gateway
            .ask_as(key, &format!("GET {path}"), Value::Null)
            .await;
        assert!(
            status == 200
                && !seen.to_string().contains("other")
                && !seen.to_string().contains("base_url"),
            "{seen}"
        );
    }
    let (_, own) = gateway.ask_as(key, "GET export", Value::Null).await;
    assert_eq!(
        gateway.ask_as(key, "POST apply?prune=true", own).await.1["changes"],
        json!([])
    );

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
    assert_eq!(
        [
            metrics(key).await,
            metrics(agent_key).await,
            metrics(TOKEN).await
        ],
        [403, 401, 200]
    );
    assert_eq!(
        gateway
            .ask_as(agent_key, "GET workspaces/acme", Value::Null)
            .await
            .0,
        401
    );
    gateway
        .admin(
            &format!(
                "DELETE workspaces/acme/keys/{}",
                minted["id"].as_str().unwrap()
            ),
            Value::Null,
        )
        .await;
    assert_eq!(
        gateway
            .ask_as(key, "GET workspaces/acme", Value::Null)
            .await
            .0,
        401
    );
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
        .flat_map(|answer| answer["keys"].as_array().unwrap())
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

    // An edit that sends no notice.
    database.run("BEGIN; UPDATE config_state SET revision = revision + 1; DELETE FROM keys; UPDATE resources SET revision = (SELECT revision FROM config_state); COMMIT").await;
    eventually("the missed edit is repaired", async || {
        agent.status().await == 401
    })
    .await;
}
