//! The issuers of protected servers, with the habits of real ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::mock::{JSON, SERVER, rpc_result, tool};
use crate::support::*;

#[derive(Default)]
struct State {
    /// The issuer's path and its metadata, in which `ORIGIN` is replaced. With none, the server publishes nothing.
    metadata: Option<(&'static str, Value)>,
    scope: &'static str,
    /// What a call needs beyond that.
    call_scope: Option<&'static str>,
    /// The registration of each client, or null once it is forgotten. A client's id is its index.
    clients: Vec<Value>,
    /// Added to each registration's response.
    registered: Value,
    token_response: Option<Value>,
}

fn json_response(status: u16, body: &Value) -> Response {
    respond(status, &[JSON], body.to_string())
}

/// Fails if a name comes twice.
fn parameters(encoded: &str) -> HashMap<String, String> {
    let pairs = Vec::from_iter(url::form_urlencoded::parse(encoded.as_bytes()).into_owned());
    let by_name = HashMap::from_iter(pairs.clone());
    assert_eq!(by_name.len(), pairs.len(), "{encoded}");
    by_name
}

impl State {
    fn handle(&mut self, request: &Request) -> Response {
        let origin = format!("http://{}", request.headers()["host"].to_str().unwrap());
        let path = request.uri().path();
        match (path, &self.metadata) {
            ("/mcp", _) => self.serve(request),
            ("/register", _) => {
                self.clients
                    .push(serde_json::from_slice(request.body()).unwrap());
                let client = json!({"client_id": (self.clients.len() - 1).to_string()});
                json_response(201, &with(client, self.registered.clone()))
            }
            ("/token", _) => self.issue(request),
            ("/.well-known/oauth-protected-resource", Some((issuer, _))) => json_response(
                200,
                &json!({"authorization_servers": [format!("{origin}{issuer}")]}),
            ),
            (_, Some((issuer, metadata)))
                if path == format!("{issuer}/.well-known/openid-configuration") =>
            {
                respond(
                    200,
                    &[JSON],
                    metadata.to_string().replace("ORIGIN", &origin),
                )
            }
            _ => respond(404, &[], ""),
        }
    }

    /// A code, and the token that it brings, is the scope that was granted.
    fn issue(&self, request: &Request) -> Response {
        let query = request.uri().query().unwrap_or_default();
        let form = parameters(&format!(
            "{query}&{}",
            String::from_utf8_lossy(request.body())
        ));
        let Some(client) = form.get("client_id") else {
            return json_response(400, &json!({"error": "invalid_request"}));
        };
        if self.clients[client.parse::<usize>().unwrap()].is_null() {
            return json_response(400, &json!({"error": "invalid_client"}));
        }
        let usual = json!({"access_token": form["code"].replace(' ', "+")});
        json_response(200, self.token_response.as_ref().unwrap_or(&usual))
    }

    fn serve(&self, request: &Request) -> Response {
        let Some(token) = request.headers().get("authorization") else {
            let challenge = format!(r#"Bearer scope="{}""#, self.scope);
            return respond(401, &[("www-authenticate", &challenge)], "");
        };
        let message: Value = serde_json::from_slice(request.body()).unwrap();
        let lacking = self
            .call_scope
            .filter(|scope| !token.to_str().unwrap().contains(scope));
        match (text(&message["method"]), lacking) {
            ("server/discover", _) => {
                rpc_result(&message, json!({"supportedVersions": ["2026-07-28"]}))
            }
            ("tools/list", _) => rpc_result(&message, json!({"tools": [tool("act", "")]})),
            (_, Some(scope)) => {
                let challenge = format!(r#"Bearer error="insufficient_scope", scope="{scope}""#);
                respond(403, &[("www-authenticate", &challenge)], "")
            }
            _ => rpc_result(&message, json!({"content": [], "isError": false})),
        }
    }
}

struct Protected {
    state: Arc<Mutex<State>>,
    upstream: Upstream,
    gateway: Gateway,
    browser: Browser,
    agent: Agent,
}

impl Protected {
    async fn start(metadata: Option<(&'static str, Value)>) -> Self {
        let state = Arc::new(Mutex::new(State {
            metadata,
            scope: "read",
            registered: json!({}),
            ..State::default()
        }));
        let shared = Arc::clone(&state);
        let upstream = Upstream::start(move |request| shared.lock().unwrap().handle(request)).await;
        let gateway = Gateway::start().await;
        let server = json!({"url": format!("{}/mcp", upstream.url), "auth": {"type": "oauth2"}});
        gateway
            .admin(
                "PUT workspaces/acme",
                json!({"mcp_servers": { "far": server }}),
            )
            .await;
        let agent = gateway.agent("bot", json!({"tools": ["*"]})).await;
        Self {
            state,
            upstream,
            gateway,
            browser: Browser::new(&[]),
            agent,
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
    }

    /// The parameters of a new link.
    async fn link(&self) -> HashMap<String, String> {
        let link = self
            .gateway
            .admin(&format!("POST {SERVER}/connect"), Value::Null)
            .await;
        let at_vendor = self.browser.confirm(text(&link["connect_url"])).await;
        let link = parameters(at_vendor.url.query().unwrap());
        let client: usize = link["client_id"].parse().unwrap();
        assert_eq!(
            self.state.lock().unwrap().clients[client]["scope"],
            link["scope"]
        );
        link
    }

    /// Returns the callback's page.
    async fn open(&self, link: &HashMap<String, String>) -> String {
        let callback = format!(
            "{}?state={}&code={}",
            link["redirect_uri"], link["state"], link["scope"]
        );
        self.browser.open(&callback).await.text
    }

    async fn connect(&self) {
        let page = self.open(&self.link().await).await;
        assert!(page.contains("Connected: far"), "{page}");
        assert!(self.call().await.is_success());
    }

    async fn call(&self) -> Outcome {
        self.agent.call("far_act", json!({})).await
    }
}

#[tokio::test]
async fn an_issuer_for_any_tenant_connects_and_another_issuer_does_not() {
    let metadata = |issuer: &str| {
        let metadata = json!({
            "issuer": issuer,
            "authorization_endpoint": "ORIGIN/authorize?p=policy&response_type=code&scope=x",
            "token_endpoint": "ORIGIN/token?grant_type=authorization_code",
            "registration_endpoint": "ORIGIN/register",
        });
        Some(("/organizations/v2.0", metadata))
    };
    let server = Protected::start(metadata("ORIGIN/{tenantid}/v2.0")).await;
    assert_eq!(server.link().await["p"], "policy");
    server.connect().await;

    server.change(|state| state.metadata = metadata("http://other.example/{tenantid}/v2.0"));
    let link = format!("POST {SERVER}/connect");
    let error = server.gateway.admin_error(400, &link, Value::Null).await;
    assert!(error.contains("names another issuer"), "{error}");
}

#[tokio::test]
async fn with_no_metadata_the_default_endpoints_are_used_and_slacks_answers_are_read() {
    let server = Protected::start(None).await;
    server.change(|state| {
        state.token_response = Some(json!({"ok": false, "error": "bad_redirect_uri"}))
    });
    let page = server.open(&server.link().await).await;
    assert!(page.contains("bad_redirect_uri"), "{page}");
    server.change(|state| {
        state.token_response = Some(json!({"ok": true, "authed_user": {"access_token": "user"}}))
    });
    server.connect().await;
}

#[tokio::test]
async fn a_grant_stays_until_a_link_with_other_scopes_is_used() {
    let server = Protected::start(None).await;
    server.connect().await;
    server.change(|state| state.scope = "issues");
    let link = server.link().await;
    assert_eq!(link["scope"], "issues");
    assert!(server.call().await.is_success());

    assert!(server.open(&link).await.contains("Connected: far"));
    server.change(|state| state.call_scope = Some("issues"));
    assert!(server.call().await.is_success());
}

#[tokio::test]
async fn a_link_with_other_scopes_is_void_once_the_server_has_another_url() {
    let server = Protected::start(None).await;
    server.connect().await;
    server.change(|state| state.scope = "issues");
    let link = server.link().await;
    let moved =
        json!({"url": format!("{}/mcp?other", server.upstream.url), "auth": {"type": "oauth2"}});
    server.gateway.admin(&format!("PUT {SERVER}"), moved).await;
    let page = server.open(&link).await;
    assert!(page.contains("settings have changed"), "{page}");
}

#[tokio::test]
async fn a_call_that_lacks_a_scope_makes_the_next_link_ask_for_it() {
    let server = Protected::start(None).await;
    server.connect().await;
    server.change(|state| state.call_scope = Some("write"));
    assert_eq!(server.call().await.error_code(), "NOT_CONNECTED");
    assert_eq!(server.link().await["scope"], "read write");
    server.connect().await;
}

#[tokio::test]
async fn a_client_that_is_forgotten_or_has_expired_is_registered_again() {
    let server = Protected::start(None).await;
    assert_eq!(server.link().await["client_id"], "0");
    assert_eq!(server.link().await["client_id"], "0");
    server.change(|state| {
        state.clients[0] = Value::Null;
        state.registered = json!({"client_secret": "s", "client_secret_expires_at": 1});
    });
    assert_eq!(server.link().await["client_id"], "1");
    server.change(|state| state.registered["client_secret_expires_at"] = json!(0));
    assert_eq!(server.link().await["client_id"], "2");
    server.connect().await;
    assert_eq!(server.link().await["client_id"], "2");
}

#[tokio::test]
async fn a_server_that_guards_only_calls_and_whose_second_issuer_has_no_refresh_gets_a_link() {
    let upstream = Upstream::start(|request| {
        let origin = format!("http://{}", request.headers()["host"].to_str().unwrap());
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        match request.uri().path() {
            "/mcp" if body["method"] == "tools/call" => {
                let challenge = format!(r#"Bearer resource_metadata="{origin}/resource""#);
                respond(401, &[("www-authenticate", &challenge)], "")
            }
            "/mcp" => rpc_result(&body, json!({"supportedVersions": ["2026-07-28"], "tools": []})),
            "/resource" => json_response(200, &json!({"authorization_servers": [format!("{origin}/gone"), format!("{origin}/second")]})),
            "/.well-known/oauth-authorization-server/second" => {
                let metadata = json!({
                    "issuer": format!("{origin}/second"),
                    "authorization_endpoint": origin,
                    "token_endpoint": origin,
                    "registration_endpoint": format!("{origin}/clients"),
                    "code_challenge_methods_supported": ["S256"],
                });
                json_response(200, &metadata)
            }
            "/clients" if body["grant_types"] == json!(["authorization_code"]) => json_response(201, &json!({"client_id": "a"})),
            _ => respond(400, &[], ""),
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let server = json!({"url": format!("{}/mcp", upstream.url), "auth": {"type": "oauth2"}});
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"mcp_servers": { "far": server }}),
        )
        .await;
    let link = gateway
        .admin(&format!("POST {SERVER}/connect"), Value::Null)
        .await;
    let at_vendor = Browser::new(&[]).confirm(text(&link["connect_url"])).await;
    assert_eq!(at_vendor.parameters()["client_id"], "a");
}

#[tokio::test]
async fn a_code_that_comes_to_another_issuers_redirect_uri_is_not_redeemed() {
    let server = Protected::start(None).await;
    let name = server.upstream.url.replace("http://", "").replace(':', "_");
    let base = format!("{}/oauth", server.gateway.url);
    let own = format!("{base}/issuers/{name}/callback");
    for other in ["callback", "issuers/honest.example/callback"] {
        let mut link = server.link().await;
        assert_eq!(link["redirect_uri"], own);
        link.insert("redirect_uri".into(), format!("{base}/{other}"));
        server.change(|state| state.token_response = Some(json!({"error": "was_redeemed"})));
        let page = server.open(&link).await;
        assert!(page.contains("redirect URI of another"), "{page}");
    }
    server.change(|state| state.token_response = None);
    server.connect().await;
    let registered = server.state.lock().unwrap().clients[0].clone();
    assert_eq!(registered["redirect_uris"], json!([own]));

    let document_url = format!("{base}/issuers/{name}/client.json");
    let response = client().get(&document_url).send().await.unwrap();
    let document: Value = response.json().await.unwrap();
    assert_eq!(document["client_id"], document_url);
    assert_eq!(document["redirect_uris"], json!([own]));
}

#[tokio::test]
async fn a_client_made_by_hand_refuses_an_answer_that_names_another_host_and_can_have_its_own_redirect_uri()
 {
    let server = Protected::start(None).await;
    let origin = &server.upstream.url;
    server.change(|state| state.clients = vec![json!({"scope": "read"})]);
    let configure = async |own_redirect_uri: bool| {
        let auth = json!({
            "type": "oauth2", "client_id": "0", "scopes": ["read"], "own_redirect_uri": own_redirect_uri,
            "authorization_url": format!("{origin}/authorize"), "token_url": format!("{origin}/token"),
        });
        let patch = format!("PATCH {SERVER}");
        server.gateway.admin(&patch, json!({ "auth": auth })).await
    };
    let answer_from = async |iss: &str| {
        let mut link = server.link().await;
        link.insert("scope".into(), format!("read&iss={iss}"));
        server.open(&link).await
    };
    let shared = format!("{}/oauth/callback", server.gateway.url);
    assert_eq!(configure(false).await["oauth"]["redirect_uri"], shared);
    let page = answer_from("https://honest.example").await;
    assert!(page.contains("on another host"), "{page}");
    assert!(answer_from(origin).await.contains("Connected: far"));

    let view = configure(true).await;
    assert_eq!(view["oauth"]["connected"], true);
    let mut link = server.link().await;
    assert_eq!(view["oauth"]["redirect_uri"], link["redirect_uri"]);
    link.insert("redirect_uri".into(), shared);
    assert!(server.open(&link).await.contains("redirect URI of another"));
    assert!(
        answer_from("https://alias.example")
            .await
            .contains("Connected: far")
    );
}
