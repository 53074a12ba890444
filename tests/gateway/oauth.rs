//! OAuth when the issuer or the database misbehaves. `tests/e2e` runs both flows against a real issuer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;

use crate::support::*;

/// An issuer of single-use refresh tokens, and an API that accepts only the newest access token.
#[derive(Default)]
struct Vendor {
    access: u32,
    refresh: u32,
    is_down: bool,
    keeps_refresh_token: bool,
    refuses_access: Option<u32>,
}

impl Vendor {
    fn handle_api_request(&self, request: &Request) -> Response {
        let is_current =
            request.headers()["authorization"] == format!("Bearer access-token-{}", self.access);
        let is_refused = self.refuses_access == Some(self.access);
        let status = if is_current && !is_refused { 200 } else { 401 };
        respond(status, &[], "")
    }

    fn handle_token_request(&mut self, request: &Request) -> Response {
        if self.is_down {
            return respond(503, &[], "");
        }
        let form: HashMap<_, _> = url::form_urlencoded::parse(request.body()).collect();
        if let Some(token) = form.get("refresh_token")
            && *token != format!("refresh-token-{}", self.refresh)
        {
            return respond(400, &[], r#"{"error":"invalid_grant"}"#);
        }
        self.access += 1;
        let mut tokens =
            json!({"access_token": format!("access-token-{}", self.access), "expires_in": "3600"});
        if !self.keeps_refresh_token {
            self.refresh += 1;
            tokens["refresh_token"] = json!(format!("refresh-token-{}", self.refresh));
        }
        respond(200, &[], tokens.to_string())
    }
}

async fn start_vendor() -> (Upstream, Arc<Mutex<Vendor>>) {
    let state = Arc::new(Mutex::new(Vendor::default()));
    let shared = Arc::clone(&state);
    let upstream = Upstream::start(move |request| {
        let mut vendor = shared.lock().unwrap();
        assert!(request.headers().contains_key("user-agent"));
        if request.uri().path() == "/token" {
            vendor.handle_token_request(request)
        } else {
            vendor.handle_api_request(request)
        }
    })
    .await;
    (upstream, state)
}

/// A connection whose OAuth endpoints come from its spec.
fn connection(url: &str) -> Value {
    let mut config = with(
        source(url),
        json!({"auth": {"type": "oauth2", "client_id": "us", "secret": "client-secret"}}),
    );
    let flows =
        json!({"authorizationCode": {"authorizationUrl": "/authorize", "tokenUrl": "/token"}});
    config["openapi"]["inline"]["components"] =
        json!({"securitySchemes": {"login": {"type": "oauth2", "flows": flows}}});
    config
}

async fn connect(gateway: &Gateway) {
    let link = gateway
        .admin("POST workspaces/acme/connections/api/connect", Value::Null)
        .await;
    let link = text(&link["connect_url"]);
    let browser = Browser::new(&[]);
    browser
        .open(link)
        .await
        .assert_shows(200, "<bdi>acme</bdi>");
    let state = &browser.confirm(link).await.parameters()["state"];
    let callback = format!("/oauth/callback?code=c&state={state}");
    // Only the browser that has confirmed can finish, and only once.
    assert_eq!(gateway.get(&callback).await.status(), 400);
    let callback = format!("{}{callback}", gateway.url);
    browser
        .open(&callback)
        .await
        .assert_shows(200, "Connected: api");
    assert_eq!(browser.open(link).await.status, 400);
}

fn refuse_access(vendor: &Mutex<Vendor>) {
    let mut vendor = vendor.lock().unwrap();
    vendor.refuses_access = Some(vendor.access);
}

#[tokio::test]
async fn twenty_calls_on_two_replicas_cause_one_refresh() {
    let first = Gateway::start().await;
    let (upstream, vendor) = start_vendor().await;
    let agent = first.connected(connection(&upstream.url)).await;
    assert_eq!(agent.get_item("1").await.error_code(), "NOT_CONNECTED");
    connect(&first).await;
    let second = Setup::on(&first.setup.database).start().await;
    refuse_access(&vendor);
    let calls = (0..20).map(async |n| {
        agent
            .at([&first, &second][n % 2])
            .get_item("1")
            .await
            .is_success()
    });
    assert_eq!(join_all(calls).await, [true; 20]);
    assert_eq!(vendor.lock().unwrap().access, 2);
    let stored = first
        .setup
        .database
        .text("SELECT encode(tokens, 'escape') FROM oauth_grants")
        .await;
    assert!(!stored.is_empty());
    assert!(!stored.contains("-token-"));
}

#[tokio::test]
async fn connecting_clears_the_health_that_earlier_calls_have_left() {
    let gateway = Gateway::start().await;
    let (upstream, _vendor) = start_vendor().await;
    let agent = gateway.connected(connection(&upstream.url)).await;
    let health = async || gateway.show("workspaces/acme/connections/api").await["health"].take();
    agent.get_item("1").await;
    eventually("the call is stored", async || {
        health().await["status"] == "not_connected"
    })
    .await;
    connect(&gateway).await;
    assert_eq!(health().await["status"], "unknown");
}

#[tokio::test]
async fn only_a_revocation_erases_a_grant() {
    let gateway = Gateway::start().await;
    let (upstream, vendor) = start_vendor().await;
    let agent = gateway.connected(connection(&upstream.url)).await;
    connect(&gateway).await;
    refuse_access(&vendor);
    vendor.lock().unwrap().is_down = true;
    assert_eq!(
        agent.get_item("1").await.error_code(),
        "UPSTREAM_UNAVAILABLE"
    );
    vendor.lock().unwrap().is_down = false;
    vendor.lock().unwrap().keeps_refresh_token = true;
    eventually("the issuer is asked again", async || {
        agent.get_item("1").await.is_success()
    })
    .await;
    refuse_access(&vendor);
    assert!(agent.get_item("1").await.is_success());

    refuse_access(&vendor);
    vendor.lock().unwrap().refresh = 0;
    assert_eq!(agent.get_item("1").await.error_code(), "NOT_CONNECTED");
    let status = gateway.show("workspaces/acme/connections/api").await["oauth"].take();
    assert_eq!(status["connected"], false, "{status}");
    assert!(
        status["reason"].as_str().unwrap().contains("invalid_grant"),
        "{status}"
    );
}

#[tokio::test]
async fn tokens_work_without_postgres_and_never_go_to_a_new_host() {
    let mut server = Server::start().await;
    let (upstream, _) = start_vendor().await;
    let elsewhere = Upstream::ok().await;
    let gateway = Setup::on(&server.database).start().await;
    let agent = gateway.connected(connection(&upstream.url)).await;
    connect(&gateway).await;
    server.stop();
    assert!(agent.get_item("1").await.is_success());
    server.restart().await;
    let mut moved = connection(&elsewhere.url);
    moved["auth"]["token_url"] = json!(format!("{}/token", upstream.url));
    gateway
        .admin("PUT workspaces/acme/connections/api", moved)
        .await;
    assert_eq!(agent.get_item("1").await.error_code(), "NOT_CONNECTED");
    assert_eq!(elsewhere.count(), 0);
}

#[tokio::test]
async fn an_issuer_that_wants_unencoded_basic_and_scopes_to_refresh_and_answers_with_a_form_works()
{
    let upstream = Upstream::start(|request| {
        let form: HashMap<_, _> = url::form_urlencoded::parse(request.body()).collect();
        let authorization = request.headers().get("authorization");
        match authorization.map(|value| value.to_str().unwrap()) {
            Some("Bearer renewed") => respond(200, &[], "{}"),
            // `us:a+b`
            Some("Basic dXM6YSti") if form.contains_key("code") => {
                respond(200, &[], "access_token=old&refresh_token=r")
            }
            Some("Basic dXM6YSti") if form.contains_key("scope") => {
                respond(200, &[], "access_token=renewed")
            }
            Some("Basic dXM6YSti") => respond(400, &[], "error=invalid_request"),
            _ => respond(401, &[], ""),
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let auth = json!({"type": "oauth2", "client_id": "us", "secret": "a+b", "scopes": ["read"]});
    let agent = gateway
        .connected(with(connection(&upstream.url), json!({ "auth": auth })))
        .await;
    connect(&gateway).await;
    agent.get_item("1").await.assert_success();
}

#[tokio::test]
async fn an_issuers_retry_after_is_kept_and_a_firewalls_page_is_an_outage() {
    let gateway = Gateway::start().await;
    for (status, requests) in [(429, 1), (403, 2)] {
        let issuer =
            Upstream::start(move |_| respond(status, &[("retry-after", "50")], "<html>")).await;
        let auth = json!({"type": "oauth2", "client_id": "us", "secret": "s", "flow": "client_credentials", "token_url": issuer.url});
        let config = with(source(&issuer.url), json!({ "auth": auth }));
        gateway
            .admin(
                "PUT workspaces/acme",
                json!({"connections": {"api": config}}),
            )
            .await;
        let agent = gateway
            .agent(&format!("bot{status}"), json!({"tools": ["*"]}))
            .await;
        for _ in 0..2 {
            assert_eq!(
                agent.get_item("1").await.error_code(),
                "UPSTREAM_UNAVAILABLE"
            );
            // Longer than the pause after any other failure.
            tokio::time::sleep(std::time::Duration::from_millis(1_100)).await;
        }
        assert_eq!(issuer.count(), requests);
    }
}
