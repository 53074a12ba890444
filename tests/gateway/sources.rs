//! Saving data APIs and connections: their specs, secrets and names.

use std::sync::{Arc, Mutex};

use crate::support::*;

const PUT: &str = "PUT workspaces/acme/connections/api";

#[tokio::test]
async fn a_secret_is_kept_only_while_its_hosts_stay_the_same() {
    let gateway = Gateway::start().await;
    let home = Upstream::ok().await;
    let elsewhere = Upstream::ok().await;
    let bearer = |url: &str| with(source(url), json!({"auth": {"type": "bearer"}}));
    let agent = gateway.connected(bearer(&home.url)).await;
    assert_eq!(agent.get_item("1").await.error_code(), "NOT_CONNECTED");
    gateway
        .admin(
            PUT,
            with(
                source(&home.url),
                json!({"auth": {"type": "bearer", "secret": "first"}}),
            ),
        )
        .await;
    gateway
        .admin(PUT, bearer(&format!("{}/v2", home.url)))
        .await;

    let (status, response) = gateway.request(PUT, bearer(&elsewhere.url)).await;
    assert_eq!(status, 400, "{response}");
    assert!(
        response.to_string().contains("give the secret again"),
        "{response}"
    );
    assert!(agent.get_item("1").await.is_success());
    assert_eq!(home.last().uri(), "/v2/items/1");
    assert_eq!(home.last().headers()["authorization"], "Bearer first");
    for local in [
        json!({"auth": {"type": "bearer", "secret": {"env": "HOME"}}}),
        json!({"openapi": {"file": "Cargo.toml"}}),
    ] {
        assert_eq!(
            gateway.request(PUT, with(source(&home.url), local)).await.0,
            400
        );
    }
}

#[tokio::test]
async fn an_operations_own_server_gets_credentials_only_if_allowed() {
    let gateway = Gateway::start().await;
    let home = Upstream::ok().await;
    let files = Upstream::ok().await;
    let operation = json!({"operationId": "get", "servers": [{"url": files.url}]});
    let spec = json!({"openapi": "3.0.0", "servers": [{"url": home.url}], "paths": {"/{id}": {"get": operation}}});
    let config = json!({"openapi": {"inline": spec}, "auth": {"type": "bearer", "secret": "key"}, "allowed_hosts": [home.url]});
    let agent = gateway.connected(config.clone()).await;
    let response = gateway.admin(PUT, config.clone()).await;
    assert!(
        response["warnings"][0]
            .as_str()
            .unwrap()
            .contains("allowed_hosts")
    );
    assert!(agent.get_item("1").await.is_success());
    assert!(!files.last().headers().contains_key("authorization"));
    gateway
        .admin(
            PUT,
            with(config, json!({"allowed_hosts": [home.url, files.url]})),
        )
        .await;
    assert!(agent.get_item("1").await.is_success());
    assert!(files.last().headers().contains_key("authorization"));
}

#[tokio::test]
async fn a_spec_from_a_url_is_stored_and_fetched_again_only_on_request() {
    let document = Arc::new(Mutex::new(
        "openapi: 3.0.0\npaths: {/a: {get: {}}, /b: {get: {}}}",
    ));
    let served = Arc::clone(&document);
    let vendor = Upstream::start(move |_| respond(200, &[], *served.lock().unwrap())).await;
    let gateway = Gateway::start().await;
    let config = json!({"openapi": {"url": format!("{}/spec.yaml", vendor.url)}});
    let agent = gateway.connected(config.clone()).await;
    assert!(vendor.last().headers().contains_key("user-agent"));

    *document.lock().unwrap() = "<!doctype html><title>Down for maintenance</title>";
    gateway
        .admin(PUT, with(config, json!({"timeout_seconds": 5})))
        .await;
    let gateway = gateway.stop().start().await;
    assert_eq!(vendor.count(), 1);
    let (status, response) = gateway
        .request("POST workspaces/acme/connections/api/refresh", Value::Null)
        .await;
    assert_eq!(status, 400, "{response}");
    assert!(response.to_string().contains("HTML page"), "{response}");

    *document.lock().unwrap() =
        "openapi: 3.0.0\npaths: {/a: {get: {summary: New}}, /c: {get: {}}, /d: {$ref: other.yaml}}";
    let preview = gateway
        .admin(
            "POST workspaces/acme/connections/api/refresh?dry_run=true",
            Value::Null,
        )
        .await;
    let [a, b, c] = ["a", "b", "c"].map(|path| format!("connection_api_get_{path}"));
    let lost_by = json!([{"agent": "workspaces.acme.agents.bot", "tools": [b]}]);
    assert_eq!(
        preview["changes"][0]["tools"],
        json!({"added": [c], "changed": [a], "removed": [b], "lost_by": lost_by})
    );
    assert!(
        preview["warnings"][0]
            .as_str()
            .unwrap()
            .contains("skipped /d")
    );
    assert_eq!(agent.at(&gateway).tools().await, [&*a, &b]);
    gateway
        .admin("POST workspaces/acme/connections/api/refresh", Value::Null)
        .await;
    assert_eq!(agent.at(&gateway).tools().await, [a, c]);
}

#[tokio::test]
async fn prefixes_that_overlap_are_a_conflict() {
    let gateway = Gateway::start().await;
    let put = async |slug: &str| {
        gateway
            .request(
                &format!("PUT data-apis/{slug}"),
                source("http://127.0.0.1:9"),
            )
            .await
            .0
    };
    assert_eq!(put("weather_pro").await, 200);
    assert_eq!(put("weatherly").await, 200);
    assert_eq!(put(&"long".repeat(15)).await, 200);
    assert_eq!(put("weather").await, 409);
    assert_eq!(put("weather-pro").await, 409);
    assert_eq!(put("weather_pro_max").await, 409);
}

#[tokio::test]
async fn an_override_sets_a_tools_price_and_selects_its_fields() {
    let upstream =
        Upstream::start(|_| respond(200, &[], r#"{"data": [{"id": 1, "noise": 2}], "more": 3}"#))
            .await;
    let gateway = Gateway::start().await;
    let overrides =
        json!({"cost_cents": 1, "overrides": {"get": {"select": ["data.id"], "cost_cents": 5}}});
    let agent = gateway
        .connected(with(source(&upstream.url), overrides))
        .await;
    gateway.top_up(10).await;
    assert_eq!(agent.get_item("1").await.text(), r#"{"data":[{"id":1}]}"#);
    let outcome = agent.call("connection_api_post", json!({"id": "1"})).await;
    assert_eq!(
        outcome.text(),
        r#"{"data": [{"id": 1, "noise": 2}], "more": 3}"#
    );
    assert_eq!(gateway.balance().await, "4");
}

#[tokio::test]
async fn a_credential_goes_over_http_only_to_a_url_that_the_user_wrote() {
    let gateway = Gateway::start().await;
    let plain = Upstream::ok().await;
    let config = |servers: Value| {
        let mut config =
            json!({"openapi": source("")["openapi"], "auth": {"type": "bearer", "secret": "key"}});
        config["openapi"]["inline"]["servers"] = servers;
        config
    };
    let secure = raw_upstream(async |stream| drop(stream)).await;
    let agent = gateway
        .connected(config(
            json!([{"url": plain.url}, {"url": format!("https://{secure}")}]),
        ))
        .await;
    assert_eq!(
        agent.get_item("1").await.error_code(),
        "UPSTREAM_UNAVAILABLE"
    );
    assert_eq!(plain.count(), 0);

    let only_plain = config(json!([{"url": plain.url}, {"url": "https://127.0.0.2:9"}]));
    let error = gateway.admin_error(400, PUT, only_plain.clone()).await;
    assert!(error.contains("unencrypted"));
    gateway
        .admin(PUT, with(only_plain, json!({"base_url": plain.url})))
        .await;
    assert!(agent.get_item("1").await.is_success());
    assert_eq!(plain.last().headers()["authorization"], "Bearer key");
}
