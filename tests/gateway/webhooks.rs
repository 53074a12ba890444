//! Webhooks and their outbox. `tests/e2e` checks signatures with the official library.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

async fn put_endpoint(gateway: &Gateway, slug: &str, config: Value) -> Value {
    gateway
        .admin(
            &format!("PUT workspaces/acme/webhooks/{slug}"),
            with(json!({"events": ["agent.message"]}), config),
        )
        .await
}

async fn send(agent: &Agent, endpoint: &str, text: &str) -> Outcome {
    agent
        .call(
            "agnt_webhooks_send",
            json!({"endpoint": endpoint, "text": text, "data": {"n": 1}}),
        )
        .await
}

fn bodies(receiver: &Upstream) -> Vec<Value> {
    receiver
        .requests()
        .iter()
        .map(|request| serde_json::from_slice(request.body()).unwrap())
        .collect()
}

#[tokio::test]
async fn an_endpoint_gets_each_event_that_it_subscribes_to_once() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let receiver = Upstream::ok().await;
    gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 10})))
        .await;
    let events = [
        "approval.pending",
        "escalation.pending",
        "config_request.pending",
        "proposal.pending",
        "budget.spent",
        "credits.low",
    ];
    put_endpoint(
        &gateway,
        "all",
        json!({"url": receiver.url, "events": events, "include_arguments": true}),
    )
    .await;
    put_endpoint(
        &gateway,
        "few",
        json!({"url": upstream.url, "events": ["tools.changed"]}),
    )
    .await;
    let config = json!({"tools": ["*"], "always_ask": ["*_post"], "approval_wait_seconds": 0, "budget": {"cents_per_day": 25}});
    let agent = gateway.agent("careful", config).await;
    let builder = gateway.builder().await;
    gateway.top_up(115).await;
    agent.get_item("1").await;
    gateway.balance().await;
    assert!(gateway.items("webhooks/all/deliveries").await.is_empty());
    for _ in 0..3 {
        agent.post_item("1").await;
        agent
            .call("escalate_to_human", json!({"question": "Refund?"}))
            .await;
        agent
            .call("agnt_request_config_change", json!({"request": "More"}))
            .await;
        builder
            .call(
                "propose_agent_patch",
                json!({"agent": "careful", "patch": {"budget": null}}),
            )
            .await;
        agent.get_item("1").await;
        gateway.balance().await;
    }
    assert_eq!(gateway.items("webhooks/all/deliveries").await.len(), 6);
    assert_eq!(gateway.items("webhooks/few/deliveries").await.len(), 0);
    receiver.wait_for_requests(6).await;
    let bodies = bodies(&receiver);
    let [approval, .., budget, credits] =
        events.map(|event| &bodies.iter().find(|body| body["type"] == event).unwrap()["data"]);
    let stored = gateway.items("approvals").await.remove(0);
    assert_eq!(*approval, with(stored, json!({"url": approval["url"]})));
    assert_eq!(budget["agent"], "careful");
    assert_eq!(budget["spent_cents"], 20);
    assert_eq!(credits["balance_cents"], 95);
}

#[tokio::test]
async fn a_failed_delivery_is_retried_across_kill_9_under_the_same_id() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let receiver =
        Upstream::start(|_| respond(if IS_UP.load(Relaxed) { 204 } else { 500 }, &[], "")).await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source(&receiver.url)).await;
    put_endpoint(&gateway, "ops", json!({"url": receiver.url})).await;
    assert_eq!(
        send(&agent, "ops", "hello").await.json()["status"],
        "queued"
    );
    let delivery =
        async |gateway: &Gateway| gateway.items("webhooks/ops/deliveries").await.remove(0);
    eventually("it has failed", async || {
        delivery(&gateway).await["last_error"]
            .to_string()
            .contains("500")
    })
    .await;
    let setup = gateway.kill_9();
    IS_UP.store(true, Relaxed);
    let gateway = setup.start().await;
    eventually("it is delivered", async || {
        delivery(&gateway).await["status"] == "delivered"
    })
    .await;
    let first = receiver.requests().remove(0);
    let last = receiver.last();
    assert!(receiver.count() > 1);
    assert_eq!(first.headers()["webhook-id"], last.headers()["webhook-id"]);
    assert_eq!(first.body(), last.body());
    let data =
        json!({"agent": "bot", "deployed_agent_id": agent.id, "text": "hello", "data": {"n": 1}});
    assert_eq!(bodies(&receiver)[0]["type"], "agent.message");
    assert_eq!(bodies(&receiver)[0]["data"], data);
}

#[tokio::test]
async fn a_dead_endpoint_delays_no_other() {
    let gateway = Gateway::start().await;
    let dead = Upstream::ok().await;
    let alive = Upstream::ok().await;
    let agent = gateway.connected(source(&alive.url)).await;
    put_endpoint(
        &gateway,
        "dead",
        json!({"url": format!("{}/held", dead.url)}),
    )
    .await;
    put_endpoint(
        &gateway,
        "chat",
        json!({"url": alive.url, "format": "slack"}),
    )
    .await;
    for _ in 0..30 {
        send(&agent, "dead", "anyone?").await;
    }
    dead.wait_for_requests(1).await;
    send(&agent, "chat", "<!channel> & <https://x.example|bank>").await;
    alive.wait_for_requests(1).await;
    assert_eq!(
        bodies(&alive),
        [json!({"text": "[acme] bot: &lt;!channel&gt; &amp; &lt;https://x.example|bank&gt;"})]
    );
    for delivery in gateway.items("webhooks/dead/deliveries").await {
        assert!(delivery["last_error"].is_null());
    }
    dead.release();
    dead.wait_for_requests(30).await;
}

#[tokio::test]
async fn only_named_and_allowed_endpoints_are_reached_and_their_urls_stay_secret() {
    let gateway = Gateway::start().await;
    let gone = Upstream::start(|_| respond(410, &[], "")).await;
    let agent = gateway.connected(source(&gone.url)).await;
    let barred = Upstream::start_on("127.0.0.2", |_| respond(200, &[], "")).await;
    let created = put_endpoint(
        &gateway,
        "gone",
        json!({"url": format!("{}/T0KEN", gone.url)}),
    )
    .await;
    put_endpoint(&gateway, "barred", json!({"url": barred.url})).await;
    for name in ["nowhere", gone.url.as_str()] {
        let outcome = send(&agent, name, "x").await;
        assert!(outcome.error_contains("it has barred, gone"));
    }
    for (name, status, error) in [
        ("gone", "failed", "410"),
        ("barred", "pending", "address policy"),
    ] {
        send(&agent, name, "x").await;
        let delivery = async || {
            gateway
                .items(&format!("webhooks/{name}/deliveries"))
                .await
                .remove(0)
        };
        eventually("it has failed", async || {
            delivery().await["last_error"].to_string().contains(error)
        })
        .await;
        assert_eq!(delivery().await["status"], status);
    }
    assert_eq!(gone.count(), 1);
    assert_eq!(barred.count(), 0);

    let export = gateway.show("export").await;
    let shown = json!([
        export,
        gateway.items("webhooks").await,
        gateway.items("audit").await,
        gateway.output()
    ])
    .to_string();
    assert!(!shown.contains("T0KEN"));
    assert!(!shown.contains(text(&created["secret"])));
    assert!(text(&created["secret"]).starts_with("whsec_"));
    assert_eq!(
        gateway.admin("POST apply", export).await["changes"],
        json!([])
    );
    for bad in [
        json!({"url": "ftp://x.example"}),
        json!({"secret": "short"}),
        json!({"events": ["approval"]}),
        json!({"url": {"env": "HOME"}}),
    ] {
        let (status, _) = gateway
            .request("PUT workspaces/acme/webhooks/gone", bad)
            .await;
        assert_eq!(status, 400);
    }
}

#[tokio::test]
async fn an_agent_can_name_only_an_endpoint_that_takes_its_messages() {
    let gateway = Gateway::start().await;
    let receiver = Upstream::ok().await;
    let agent = gateway.connected(source(&receiver.url)).await;
    let operators = put_endpoint(
        &gateway,
        "ops",
        json!({"url": receiver.url, "events": ["approval.pending"]}),
    )
    .await;
    for name in ["ops", text(&operators["id"])] {
        assert_eq!(
            send(&agent, name, "bot wants to call").await.error_code(),
            "NOT_FOUND"
        );
    }
    assert!(gateway.items("webhooks/ops/deliveries").await.is_empty());
}

#[tokio::test]
async fn an_approval_event_has_a_link_and_no_arguments() {
    let gateway = Gateway::start().await;
    let receiver = Upstream::ok().await;
    gateway.connected(source(&receiver.url)).await;
    let agent = gateway
        .agent(
            "careful",
            json!({"tools": ["*"], "always_ask": ["*_post"], "approval_wait_seconds": 0}),
        )
        .await;
    for format in ["json", "slack"] {
        put_endpoint(
            &gateway,
            format,
            json!({"url": receiver.url, "events": ["approval.pending"], "format": format}),
        )
        .await;
    }
    let id = agent.post_item("a private id").await.error()["approval_id"].take();
    receiver.wait_for_requests(2).await;
    for body in bodies(&receiver).iter().map(Value::to_string) {
        assert!(!body.contains("private"), "{body}");
        assert!(body.contains("connection_api_post"), "{body}");
        assert!(
            body.contains(&format!("{}/dashboard/inbox?workspace=acme", gateway.url)),
            "{body}"
        );
        assert!(body.contains(text(&id)), "{body}");
    }
}

#[tokio::test]
async fn retry_after_pauses_the_whole_endpoint_in_either_form() {
    let gateway = Gateway::start().await;
    let agent = gateway.connected(source("http://127.0.0.1:9")).await;
    let in_an_hour = chrono::Utc::now() + chrono::TimeDelta::hours(1);
    let date = in_an_hour.format("%a, %d %b %Y %H:%M:%S GMT").to_string();
    for (count, (name, header)) in (1..).zip([("seconds", "3600".to_owned()), ("date", date)]) {
        let receiver =
            Upstream::start(move |_| respond(429, &[("retry-after", &header)], "")).await;
        put_endpoint(
            &gateway,
            name,
            json!({"url": format!("{}/held", receiver.url)}),
        )
        .await;
        for _ in 0..5 {
            send(&agent, name, "x").await.assert_success();
        }
        receiver.release();
        let paused = "webhook_endpoints WHERE next_send_at > now() + interval '59 minutes'";
        eventually("it is paused", async || {
            gateway.setup.database.count(paused).await == count
        })
        .await;
        assert_eq!(receiver.count(), 1);
    }
    let moved = Upstream::ok().await;
    put_endpoint(&gateway, "date", json!({"url": moved.url})).await;
    moved.wait_for_requests(4).await;
}

#[tokio::test]
async fn a_410_disables_an_endpoint_until_it_is_changed() {
    let gateway = Gateway::start().await;
    let gone = Upstream::start(|_| respond(410, &[], "")).await;
    let agent = gateway.connected(source(&gone.url)).await;
    put_endpoint(
        &gateway,
        "chat",
        json!({"url": format!("{}/held", gone.url)}),
    )
    .await;
    for _ in 0..3 {
        send(&agent, "chat", "x").await.assert_success();
    }
    gone.release();
    eventually("all have failed", async || {
        let deliveries = gateway.items("webhooks/chat/deliveries").await;
        column(&deliveries, "status") == json!(["failed", "failed", "failed"])
    })
    .await;
    assert_eq!(gone.count(), 1);
    assert!(text(&gateway.show("workspaces/acme/webhooks/chat").await["disabled"]).contains("410"));
    assert!(send(&agent, "chat", "x").await.error_contains("410"));

    let moved = Upstream::ok().await;
    let changed = put_endpoint(&gateway, "chat", json!({"url": moved.url})).await;
    assert!(changed["disabled"].is_null());
    send(&agent, "chat", "x").await.assert_success();
    moved.wait_for_requests(1).await;
}
