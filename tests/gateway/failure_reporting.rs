//! What an operator can learn about a past failure from its usage row, its request id, the log and the metrics.

use crate::support::*;

/// The upstream responds to `/items/404` with that status, and echoes the request in the body.
async fn deploy(setup: Setup) -> (Gateway, Agent) {
    let upstream = Upstream::start(|request| {
        let id = request.uri().path().trim_start_matches("/items/");
        let status = id.parse().unwrap_or(200);
        respond(status, &[], format!("private {request:?}"))
    })
    .await;
    let gateway = setup.start().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    (gateway, agent)
}

fn request_id(response: &reqwest::Response) -> String {
    response.headers()["x-request-id"]
        .to_str()
        .unwrap()
        .to_owned()
}

#[tokio::test]
async fn a_failed_calls_row_has_the_upstreams_status_and_a_message_with_no_argument() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    for status in ["401", "404", "422"] {
        agent.get_item(status).await;
    }
    agent
        .call("connection_api_get", json!({"id": "1", "limit": "private"}))
        .await;
    let rows = gateway.usage("").await;
    let metadata = Vec::from_iter(rows.iter().map(|row| &row["metadata"]));
    assert_eq!(
        column(metadata.clone(), "upstream_status"),
        json!([null, 422, 404, 401])
    );
    assert_eq!(
        metadata[0]["error_message"],
        "GET /items/{id}: the arguments were refused"
    );
    let message = "GET /items/{id}: the upstream answered 401 Unauthorized";
    assert_eq!(metadata[3]["error_message"], message);
    assert!(!json!(rows).to_string().contains("private"));

    assert_eq!(gateway.usage("status=404").await, rows[2..3]);
    let listed = gateway
        .cli_json(&["usage", "list", "--status", "404"])
        .await;
    assert_eq!(listed["items"], json!(rows[2..3]));
    let csv = gateway.show("workspaces/acme/usage.csv?status=401").await;
    assert!(
        text(&csv).contains(&format!(r#","401","{message}","#)),
        "{csv}"
    );
    let recent = agent.call("agnt_usage_recent", json!({})).await.json()["items"][3].take();
    assert_eq!(recent["upstream_status"], 401);
    assert_eq!(recent["error_message"], message);
}

#[tokio::test]
async fn a_responses_request_id_is_in_its_calls_row() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let call = json!({"name": "connection_api_get", "arguments": {"id": "1"}});
    let own = agent
        .legacy("tools/call", call.clone())
        .header("x-request-id", "chosen")
        .send()
        .await
        .unwrap();
    let url = format!("{}/admin/v1/workspaces/acme/agents/bot/call", gateway.url);
    let trial = gateway
        .client
        .post(url)
        .bearer_auth(TOKEN)
        .json(&call)
        .send()
        .await
        .unwrap();
    let rows = gateway.usage("").await;
    assert_eq!(
        column(rows.iter().map(|row| &row["metadata"]), "request_id"),
        json!([request_id(&trial), request_id(&own)])
    );
    let filter = format!("request_id={}", request_id(&own));
    assert_eq!(gateway.usage(&filter).await, rows[1..]);

    let others = [
        gateway.get("/healthz").await,
        gateway.get("/nowhere").await,
        gateway.get("/snippet.js").await,
    ];
    let ids = std::collections::BTreeSet::from_iter(others.iter().chain([&own]).map(request_id));
    assert_eq!(ids.len(), 4, "{ids:?}");
    assert!(ids.iter().all(|id| id.len() == 16), "{ids:?}");
}

#[tokio::test]
async fn an_approved_call_runs_under_the_request_id_that_its_client_saw() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let asks = json!({"always_ask": ["connection_api_get"], "approval_wait_seconds": 0});
    gateway
        .admin("PATCH workspaces/acme/agents/bot", asks)
        .await;
    let call = json!({"name": "connection_api_get", "arguments": {"id": "404"}});
    let held = agent.legacy("tools/call", call).send().await.unwrap();
    let approval = gateway.items("approvals").await[0]["id"].take();
    let approve = format!("POST workspaces/acme/approvals/{}/approve", text(&approval));
    gateway.admin(&approve, Value::Null).await;
    let filter = format!("status=404&request_id={}", request_id(&held));
    eventually("it has run", async || {
        gateway.usage(&filter).await.len() == 1
    })
    .await;
}

#[tokio::test]
async fn doctor_warns_of_a_connection_whose_latest_calls_are_all_refused() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let has_warning = async || {
        gateway.balance().await;
        let diagnosis = gateway
            .admin("POST workspaces/acme/doctor", Value::Null)
            .await;
        diagnosis
            .to_string()
            .contains("all of its latest calls failed")
    };
    for status in ["200", "403", "403", "403", "403"] {
        agent.get_item(status).await;
    }
    assert!(!has_warning().await);
    agent.get_item("403").await;
    assert!(has_warning().await);
}

#[tokio::test]
async fn an_internal_error_is_logged_with_its_request_id() {
    let (gateway, _) = deploy(Setup::new().await).await;
    gateway
        .setup
        .database
        .run("ALTER TABLE audit_log RENAME TO away")
        .await;
    let response = gateway
        .client
        .get(format!("{}/admin/v1/audit", gateway.url))
        .bearer_auth(TOKEN)
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 500);
    eventually("it is logged", async || {
        gateway.output().contains(&request_id(&response))
    })
    .await;
}

#[tokio::test]
async fn rejected_requests_are_logged_with_the_reason_at_a_bounded_rate() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let stranger = agent.with_key(&json!("tga_wrong"));
    let started = std::time::Instant::now();
    let first = request_id(&stranger.legacy("ping", json!({})).send().await.unwrap());
    for _ in 0..300 {
        stranger.ping_status().await;
    }
    let max_lines = 10 + 5 * (started.elapsed().as_secs() as usize + 1);
    let output = gateway.output();
    let lines = Vec::from_iter(
        output
            .lines()
            .filter(|line| line.contains("rejected a request")),
    );
    assert!(lines.len() <= max_lines, "{output}");
    assert!(!output.contains("tga_wrong"), "{output}");
    for part in [&first, &agent.id, "401", "its key is wrong or revoked"] {
        assert!(lines[0].contains(part), "{output}");
    }
}

#[tokio::test]
async fn a_scrapers_token_reads_each_sources_metrics_and_nothing_else() {
    let setup = Setup::new()
        .await
        .variable("TOOLGATE_METRICS_TOKEN", "scraper");
    let (gateway, agent) = deploy(setup).await;
    for status in ["200", "200", "500"] {
        agent.get_item(status).await;
    }
    let refused = agent.call("connection_api_get", json!({})).await;
    assert_eq!(refused.error_code(), "INVALID_ARGUMENTS");
    let scrape = async |token| {
        let request = gateway.client.get(format!("{}/metrics", gateway.url));
        read(request.bearer_auth(token).send().await.unwrap()).await
    };
    let (_, metrics) = scrape("scraper").await;
    let labels = format!(
        r#"{{workspace_id={},kind="connection",source="api"}}"#,
        gateway.show("workspaces/acme").await["id"]
    );
    for (name, value) in [
        ("calls_total", 3),
        ("errors_total", 1),
        ("call_duration_seconds_count", 3),
    ] {
        assert!(
            text(&metrics).contains(&format!("\ntoolgate_source_{name}{labels} {value}\n")),
            "{metrics}"
        );
    }
    assert_eq!(scrape("other").await.0, 401);
    let (status, _) = gateway
        .request_as("scraper", "GET workspaces", Value::Null)
        .await;
    assert_eq!(status, 401);
}

#[tokio::test]
async fn a_connections_health_follows_its_calls_and_a_refused_credential_raises_one_event() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let receiver = Upstream::ok().await;
    gateway
        .admin(
            "PUT workspaces/acme/webhooks/ops",
            json!({"url": receiver.url, "events": ["source.unauthorized"]}),
        )
        .await;
    let health = async || {
        // Reading the balance makes the replica store its rows.
        gateway.balance().await;
        gateway.show("workspaces/acme/connections/api").await["health"].take()
    };
    assert_eq!(health().await["status"], "unknown");
    for (id, status) in [
        ("200", "ok"),
        ("503", "down"),
        ("", "down"),
        ("403", "down"),
        ("200", "ok"),
        ("401", "not_connected"),
        ("429", "not_connected"),
        ("404", "not_connected"),
        ("401", "not_connected"),
    ] {
        agent.get_item(id).await;
        assert_eq!(health().await["status"], status, "{id}");
    }
    let error = "GET /items/{id}: the upstream answered 401 Unauthorized";
    assert_eq!(health().await["error"], json!(error));
    assert_eq!(gateway.items("webhooks/ops/deliveries").await.len(), 1);
    receiver.wait_for_requests(1).await;
    let data = serde_json::from_slice::<Value>(receiver.last().body()).unwrap()["data"].take();
    assert_eq!(
        data,
        json!({"source": "api", "kind": "connection", "error": error})
    );

    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"auth": {"type": "bearer", "secret": "new"}}),
        )
        .await;
    assert_eq!(health().await["status"], "unknown");

    // The new credential fails too, which is a new event. If it then works only at times, there is one an hour.
    let age = "UPDATE source_health SET announced_at = announced_at - interval '1 hour';
        UPDATE all_resources SET updated_at = updated_at - interval '1 hour'";
    for (has_hour_passed, expected) in [(false, 2), (false, 2), (true, 3)] {
        if has_hour_passed {
            gateway.setup.database.run(age).await;
        }
        agent.get_item("200").await;
        health().await;
        agent.get_item("401").await;
        health().await;
        assert_eq!(
            gateway.items("webhooks/ops/deliveries").await.len(),
            expected
        );
    }
}

#[tokio::test]
async fn an_outage_just_after_a_refused_credential_does_not_hide_it() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let receiver = Upstream::ok().await;
    let webhook = json!({"url": receiver.url, "events": ["source.unauthorized"]});
    gateway
        .admin("PUT workspaces/acme/webhooks/ops", webhook)
        .await;
    agent.get_item("401").await;
    agent.get_item("500").await;
    eventually("the event arrives", async || receiver.count() == 1).await;
    let event: Value = serde_json::from_slice(receiver.last().body()).unwrap();
    assert!(text(&event["data"]["error"]).ends_with("401 Unauthorized"));
    eventually("the outage shows", async || {
        let connection = gateway.show("workspaces/acme/connections/api").await;
        connection["health"]["status"] == "down"
    })
    .await;
}

#[tokio::test]
async fn a_data_apis_refused_credential_is_logged_for_the_operator() {
    let upstream = Upstream::start(|_| respond(401, &[], "")).await;
    let gateway = Gateway::start().await;
    gateway
        .admin("PUT data-apis/shared", source(&upstream.url))
        .await;
    gateway
        .admin("PUT workspaces/acme", json!({"data_apis": ["shared"]}))
        .await;
    let agent = gateway.agent("bot", json!({"tools": ["*"]})).await;
    agent.call("data_shared_get", json!({"id": "1"})).await;
    eventually("it is logged", async || {
        gateway.output().contains("a data API has no credential")
    })
    .await;
}

#[tokio::test]
async fn each_kind_of_rejection_is_logged_with_its_cause() {
    let (gateway, agent) = deploy(Setup::new().await).await;
    let limited = gateway
        .agent(
            "limited",
            json!({"rate_limit": {"per_second": 0.001, "burst": 1}}),
        )
        .await;
    let ping = json!({"jsonrpc": "2.0", "id": 1, "method": "ping"});
    let post = |url: String| gateway.client.post(url).json(&ping);
    let unknown_agent = agent.url.replace(&agent.id, &uuid::Uuid::nil().to_string());
    for (request, cause) in [
        (post(agent.url.clone()), "it has no key"),
        (
            post(unknown_agent).bearer_auth(&agent.key),
            "there is no such agent",
        ),
        (agent.post().body("{"), "it is not a valid MCP message"),
        (limited.post().json(&[&ping, &ping]), "too many requests"),
        (
            post(format!("{}/admin/v1/apply", gateway.url)),
            "it has no valid admin token",
        ),
    ] {
        let id = request_id(&request.send().await.unwrap());
        let is_its_line = |line: &str| line.contains(&id) && line.contains(cause);
        eventually(cause, async || gateway.output().lines().any(is_its_line)).await;
    }
}

#[tokio::test]
async fn a_401_after_a_redirect_is_not_attributed_to_the_source() {
    let other = Upstream::start(|_| respond(401, &[], "")).await;
    let upstream = Upstream::start(move |request| {
        let status = if request.method() == "POST" { 303 } else { 302 };
        respond(status, &[("location", &other.url)], "")
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    agent.get_item("1").await;
    agent.post_item("1").await;
    let rows = gateway.usage("").await;
    let messages = [
        "POST /items/{id}: the upstream accepted the request, and fetching its outcome failed",
        "GET /items/{id}: it failed at another host, to which the upstream redirected it",
    ];
    assert_eq!(
        column(rows.iter().map(|row| &row["metadata"]), "error_message"),
        json!(messages)
    );
    assert_eq!(
        gateway.show("workspaces/acme/connections/api").await["health"]["status"],
        "unknown"
    );
}

#[tokio::test]
async fn a_redirect_loop_is_named_in_the_row() {
    let upstream = Upstream::start(|_| respond(302, &[("location", "/again")], "")).await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&upstream.url)).await;
    agent.get_item("1").await;
    assert_eq!(
        gateway.usage("").await[0]["metadata"]["error_message"],
        "GET /items/{id}: the upstream redirects more than 5 times"
    );
}
