//! Users' own accounts: who can connect one, and whose is sent.

use std::collections::HashMap;

use super::company::*;
use crate::support::*;

async fn with_own_keys() -> Company {
    let company = Company::start().await;
    let auth = json!({"auth": {"type": "bearer", "per_user": true}});
    company.admin("PATCH connections/api", auth).await;
    company
}

async fn connect_link(agent: &Agent) -> String {
    let error = agent.get_item("1").await.error();
    assert_eq!(error["code"], "NOT_CONNECTED");
    text(&error["connect_url"]).to_owned()
}

async fn paste(browser: &Browser, link: &str, secret: &str) -> Page {
    let form = browser.open(link).await;
    browser
        .submit(&form, &[("action", "connect"), ("secret", secret)])
        .await
}

impl Company {
    /// The credential that the upstream gets in a call of `agent`.
    async fn sent_by(&self, agent: &Agent) -> String {
        agent.get_item("1").await.assert_success();
        let request = self.upstream.last();
        request.headers()["authorization"]
            .to_str()
            .unwrap()
            .replace("Bearer ", "")
    }
}

#[tokio::test]
async fn each_member_connects_their_own_account_and_a_link_cannot_be_passed_on() {
    let company = with_own_keys().await;
    let first = company.employee("first").await;
    let second = company.employee("second").await;
    let link = connect_link(&first.agent).await;
    assert_eq!(company.gateway.balance().await, "1000");
    second
        .browser
        .open(&link)
        .await
        .assert_shows(403, "not yours");
    paste(&second.browser, &link, "stolen")
        .await
        .assert_shows(403, "not yours");
    assert_eq!(paste(&company.browser(), &link, "stolen").await.status, 403);

    let form = first.browser.open(&link).await;
    for fact in ["acme", "api", "first@example.com"] {
        form.assert_shows(200, &format!("<bdi>{fact}</bdi>"));
    }
    paste(&first.browser, &link, "key-of-first")
        .await
        .assert_shows(200, "Connected: api");
    assert_eq!(company.sent_by(&first.agent).await, "key-of-first");
    let link = connect_link(&second.agent).await;
    paste(&second.browser, &link, " Bearer key-of-second ").await;
    assert_eq!(company.sent_by(&second.agent).await, "key-of-second");
    assert_eq!(company.sent_by(&first.agent).await, "key-of-first");

    let damaged = format!("{}A", link);
    second
        .browser
        .open(&damaged)
        .await
        .assert_shows(400, "expired");
    let shown = format!(
        "{:?}{:?}",
        company.gateway.items("accounts").await,
        company.gateway.items("audit").await
    );
    assert!(!(shown + &company.gateway.output()).contains("key-of"));
}

#[tokio::test]
async fn neither_a_call_with_no_user_nor_a_namesake_gets_a_members_account() {
    let company = with_own_keys().await;
    let member = company.employee("first").await.agent;
    let secret = json!({"secret": "key-of-first"});
    company
        .admin(
            "PUT connections/api/accounts/first@example.com",
            secret.clone(),
        )
        .await;
    assert_eq!(company.sent_by(&member).await, "key-of-first");

    let error = company.agent.get_item("1").await.error();
    assert_eq!(
        (text(&error["code"]), error.get("connect_url")),
        ("NOT_CONNECTED", None)
    );
    let id = company.gateway.items("users").await[0]["id"].take();
    for name in [
        "first@example.com",
        "member:first@example.com",
        "first",
        text(&id),
    ] {
        connect_link(&mint(&company.agent, json!({ "user": name })).await).await;
    }
    assert_eq!(company.upstream.count(), 1);
    for name in [
        "first@example.com",
        "unseen@example.com",
        "in-a-group@other.example",
    ] {
        let request = format!("PUT {WORKSPACE}/connections/api/accounts/{name}");
        company
            .gateway
            .admin_error(409, &request, secret.clone())
            .await;
    }
}

#[tokio::test]
async fn accounts_are_managed_by_the_api_on_every_replica_and_never_go_to_a_new_host() {
    let company = with_own_keys().await;
    let replica = Setup::on(&company.gateway.setup.database).start().await;
    let user = mint(&company.agent, json!({"user": "team/7"}))
        .await
        .at(&replica);
    connect_link(&user).await;
    let account = "connections/api/accounts/team%2F7";
    for secret in ["old-key", "new-key"] {
        company
            .admin(&format!("PUT {account}"), json!({ "secret": secret }))
            .await;
        eventually("the key is sent", async || {
            user.get_item("1").await.is_success() && company.sent_by(&user).await == secret
        })
        .await;
    }
    assert_eq!(
        company.admin(&format!("GET {account}"), Value::Null).await["connected"],
        true
    );
    company
        .admin(&format!("DELETE {account}"), Value::Null)
        .await;
    eventually("the key is gone", async || {
        !user.get_item("1").await.is_success()
    })
    .await;

    company
        .admin(&format!("PUT {account}"), json!({"secret": "a-key"}))
        .await;
    let elsewhere = Upstream::ok().await;
    company
        .admin("PATCH connections/api", json!({"base_url": elsewhere.url}))
        .await;
    connect_link(&user.at(&company.gateway)).await;
    assert_eq!(elsewhere.count(), 0);
    assert_eq!(
        company.admin(&format!("GET {account}"), Value::Null).await["connected"],
        false
    );
}

#[tokio::test]
async fn an_application_confirms_its_users_account_with_its_key() {
    let company = with_own_keys().await;
    let user = mint(&company.agent, json!({"user": "first"})).await;
    let link = connect_link(&user).await;
    company
        .browser()
        .open(&link)
        .await
        .assert_shows(409, "connect_return_url");
    let return_url = json!({"connect_return_url": "https://app.example/connected?tab=1"});
    company.admin("PATCH agents/assistant", return_url).await;
    let other_agent = company.gateway.agent("other", json!({})).await;
    let code_in = async |browser: &Browser| {
        let returned = browser.open(&link).await;
        assert!(
            returned
                .url
                .as_str()
                .starts_with("https://app.example/connected?tab=1&")
        );
        returned.parameters().remove("connect_code").unwrap()
    };
    let confirm = async |agent: &Agent, code: &str, user: &str| {
        let request = client().post(agent.url.replace("/mcp", "/accounts/confirm"));
        let request = request
            .bearer_auth(&agent.key)
            .json(&json!({"connect_code": code, "user": user}));
        read(request.send().await.unwrap()).await
    };

    let own = company.browser();
    let code = code_in(&own).await;
    assert_eq!(confirm(&user, &code, "first").await.0, 403);
    assert_eq!(confirm(&other_agent, &code, "first").await.0, 404);
    assert_eq!(confirm(&company.agent, &code, "second").await.0, 403);
    assert_eq!(confirm(&company.agent, &code, "first").await.0, 404);
    let code = code_in(&own).await;
    let (start, unopened) = link.rsplit_once('/').unwrap();
    assert_eq!(confirm(&company.agent, unopened, "first").await.0, 404);
    assert_eq!(own.open(&format!("{start}/{code}")).await.status, 303);

    // Someone who has seen the link lures its user to the application, with a code from their own browser.
    let lure = code_in(&company.browser()).await;
    let (_, confirmed) = confirm(&company.agent, &lure, "first").await;
    let lured = paste(&own, text(&confirmed["continue_url"]), "lured").await;
    lured.assert_shows(403, "another browser");
    assert!(lured.url.path().starts_with("/oauth/outcome/"));

    let (_, confirmed) = confirm(&company.agent, &code, "first").await;
    let url = text(&confirmed["continue_url"]);
    let passed_on = paste(&company.browser(), url, "passed-on").await;
    passed_on.assert_shows(403, "another browser");
    connect_link(&user).await;
    own.open(url).await.assert_shows(200, "<bdi>first</bdi>");
    let done = paste(&own, url, "key-of-first").await;
    let reloaded = own.open(done.url.as_str()).await;
    reloaded.assert_shows(200, "Connected: api");
    assert_eq!(company.sent_by(&user).await, "key-of-first");
}

#[tokio::test]
async fn a_key_that_the_vendor_refuses_is_listed_with_that_reason_until_it_is_replaced_or_works() {
    let company = with_own_keys().await;
    let requests = std::sync::atomic::AtomicU8::new(0);
    let vendor = Upstream::start(move |_| {
        let earlier = requests.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        respond(if earlier < 2 { 401 } else { 200 }, &[], "{}")
    })
    .await;
    company
        .admin("PATCH connections/api", json!({"base_url": vendor.url}))
        .await;
    let user = mint(&company.agent, json!({"user": "first"})).await;
    let account = "connections/api/accounts/first";
    let put = async || {
        company
            .admin(&format!("PUT {account}"), json!({"secret": "a-key"}))
            .await
    };
    put().await;
    connect_link(&user).await;
    let listed = company.admin(&format!("GET {account}"), Value::Null).await;
    assert!(text(&listed["reason"]).starts_with("the vendor refused it"));
    assert_eq!(put().await["reason"], Value::Null);
    connect_link(&user).await;
    user.get_item("1").await.assert_success();
    let listed = company.admin(&format!("GET {account}"), Value::Null).await;
    assert_eq!(listed["reason"], Value::Null);
}

#[tokio::test]
async fn oauth_accounts_are_connected_and_renewed_for_each_user() {
    let vendor = Upstream::start(|request| {
        let form: HashMap<_, _> = url::form_urlencoded::parse(request.body()).collect();
        let tokens = match (form.get("code"), form.get("refresh_token")) {
            (Some(name), _) => json!({"access_token": "stale", "refresh_token": name}),
            (_, Some(name)) => json!({"access_token": format!("renewed-{name}")}),
            _ => {
                let token = request.headers()["authorization"].to_str().unwrap();
                let status = if token == "Bearer stale" { 401 } else { 200 };
                return respond(status, &[], token.replace("Bearer renewed-", "I am "));
            }
        };
        respond(200, &[], tokens.to_string())
    })
    .await;
    let company = Company::start().await;
    let url = &vendor.url;
    let auth = json!({"type": "oauth2", "client_id": "us", "per_user": true, "authorization_url": url, "token_url": url});
    company
        .admin(
            "PATCH connections/api",
            json!({"base_url": url, "auth": auth}),
        )
        .await;

    let mut agents = Vec::new();
    for name in ["first", "second"] {
        let Employee { browser, agent, .. } = company.employee(name).await;
        let at_vendor = browser
            .confirm(&connect_link(&agent).await)
            .await
            .parameters();
        let callback = format!(
            "{}?code={name}&state={}",
            at_vendor["redirect_uri"], at_vendor["state"]
        );
        assert_eq!(company.browser().open(&callback).await.status, 400);
        browser
            .open(&callback)
            .await
            .assert_shows(200, "Connected: api");
        agents.push((name, agent));
    }
    for (name, agent) in agents.iter().chain(&agents) {
        assert_eq!(agent.get_item("1").await.text(), format!("I am {name}"));
    }
    let is_renewal =
        |request: &&Request| String::from_utf8_lossy(request.body()).contains("refresh_token=");
    assert_eq!(vendor.requests().iter().filter(is_renewal).count(), 2);
}

#[tokio::test]
async fn a_client_that_takes_url_elicitation_gets_the_link_as_one() {
    let company = with_own_keys().await;
    let agent = company.employee("first").await.agent;
    let call = json!({"name": "connection_api_get", "arguments": {"id": "1"}});
    let capabilities = json!({"elicitation": {"url": {}}});

    let initialize = json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": {"name": "test", "version": "1"}});
    let initialized = agent.legacy("initialize", initialize).send().await.unwrap();
    let request = agent.legacy("tools/call", call.clone());
    let request = request.header("mcp-session-id", &initialized.headers()["mcp-session-id"]);
    let (_, legacy) = read(request.send().await.unwrap()).await;
    assert_eq!(legacy["error"]["code"], -32042);
    assert!(text(&legacy["error"]["data"]["elicitations"][0]["url"]).contains("/oauth/connect/"));

    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": capabilities});
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": with(call.clone(), json!({ "_meta": meta }))});
    let request = agent.modern("tools/call", call).json(&message);
    let (_, modern) = read(request.send().await.unwrap()).await;
    assert_eq!(modern["result"]["resultType"], "input_required");
    assert!(modern.to_string().contains("/oauth/connect/"));
    assert_eq!(company.upstream.count(), 0);
}

#[tokio::test]
async fn a_remote_server_has_a_session_for_each_account() {
    // A session is named after whoever opened it, and a call's result is that name.
    let server = Upstream::start(|request| {
        let message: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let header = |name| request.headers().get(name).map_or("nobody", |value| value.to_str().unwrap());
        let result = match message["method"].as_str() {
            Some("initialize") => json!({"protocolVersion": "2025-11-25", "capabilities": {}}),
            Some("tools/list") => json!({"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]}),
            Some("tools/call") => json!({"content": [{"type": "text", "text": header("mcp-session-id")}], "isError": false}),
            Some("server/discover") => return respond(400, &[], ""),
            _ => return respond(202, &[], ""),
        };
        let session = header("authorization").replace("Bearer key", "session");
        let headers = [("content-type", "application/json"), ("mcp-session-id", &session)];
        respond(200, &headers, json!({"jsonrpc": "2.0", "id": message["id"], "result": result}).to_string())
    })
    .await;
    let company = Company::start().await;
    let config = json!({"url": server.url, "auth": {"type": "bearer", "secret": "for-listing", "per_user": true}});
    company.admin("PUT mcp-servers/far", config).await;
    let first = mint(&company.agent, json!({"user": "first"})).await;
    let second = mint(&company.agent, json!({"user": "second"})).await;
    let whoami = async |agent: &Agent| agent.call("far_whoami", json!({})).await;
    for agent in [&company.agent, &first] {
        assert_eq!(whoami(agent).await.error_code(), "NOT_CONNECTED");
    }
    for (name, agent, secret) in [
        ("first", &first, "key-1"),
        ("second", &second, "key-2"),
        ("first", &first, "key-3"),
    ] {
        company
            .admin(
                &format!("PUT mcp-servers/far/accounts/{name}"),
                json!({ "secret": secret }),
            )
            .await;
        assert_eq!(whoami(agent).await.text(), secret.replace("key", "session"));
    }
    let requests = server.count();
    let other_source = json!({"auth": {"type": "bearer", "per_user": true}});
    company.admin("PATCH connections/api", other_source).await;
    company
        .admin(
            "PUT connections/api/accounts/second",
            json!({"secret": "unrelated"}),
        )
        .await;
    assert_eq!(whoami(&second).await.text(), "session-2");
    let is_handshake =
        |request: &Request| String::from_utf8_lossy(request.body()).contains("initialize");
    assert!(!server.requests()[requests..].iter().any(is_handshake));
}

#[tokio::test]
async fn a_name_that_looks_like_an_id_or_has_a_prefix_never_gets_anothers_account() {
    let company = with_own_keys().await;
    let secret = || json!({"secret": "a-key"});
    let account = company
        .admin("PUT connections/api/accounts/5", secret())
        .await;
    let id = text(&account["user_id"]);
    for name in [id, "app:5"] {
        mint(&company.agent, json!({ "user": name })).await;
    }
    let put = |user: &str| format!("PUT {WORKSPACE}/connections/api/accounts/{user}");
    company
        .gateway
        .admin_error(409, &put("app:5"), secret())
        .await;
    assert_eq!(
        company.gateway.admin(&put("app:app:5"), secret()).await["user"],
        "app:5"
    );
    assert_eq!(company.gateway.admin(&put(id), secret()).await["user"], "5");
    company
        .admin(&format!("DELETE users/{id}"), Value::Null)
        .await;
    company.gateway.admin_error(404, &put(id), secret()).await;
}

#[tokio::test]
async fn a_skill_that_fails_for_want_of_an_account_passes_on_the_link() {
    let company = with_own_keys().await;
    let source = "export default (_, tools) => tools.call('connection_api_get', {id: '1'})";
    company
        .admin(
            "PUT skills/read",
            json!({"description": "Reads", "source": source}),
        )
        .await;
    let skills = json!({"code_execution": {"enabled": true, "skills": ["read"]}});
    company.admin("PATCH agents/assistant", skills).await;
    let Employee { agent, browser, .. } = company.employee("first").await;
    let run = async || {
        agent
            .call("agnt_typescript_run_skill", json!({"skill": "read"}))
            .await
    };
    paste(
        &browser,
        text(&run().await.error()["connect_url"]),
        "key-of-first",
    )
    .await;
    run().await.assert_success();
}
