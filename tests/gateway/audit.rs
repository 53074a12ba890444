//! The audit log.

use crate::support::*;

#[tokio::test]
async fn every_change_key_top_up_and_decision_is_logged_once_with_no_secret() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let api = |secret: &str| {
        with(
            source(&upstream.url),
            json!({"auth": {"type": "bearer", "secret": secret}}),
        )
    };
    gateway
        .admin("PUT data-apis/weather", api("first-secret"))
        .await;
    let agent = gateway.connected(api("first-secret")).await;
    let key = gateway
        .admin("POST workspaces/acme/keys", json!({"scope": "workspace"}))
        .await;
    let question = agent
        .call("escalate_to_human", json!({"question": "Password?"}))
        .await
        .json()["escalation_id"]
        .take();
    let answer_request = format!(
        "POST workspaces/acme/escalations/{}/answer",
        text(&question)
    );
    let priced = with(api("second-secret"), json!({"cost_cents": 1}));
    // Each request is sent twice. The repeat changes nothing or is refused, so it must not be logged.
    for (request, body) in [
        ("PUT workspaces/acme/connections/api", priced),
        ("PUT workspaces/acme/agents/dry?dry_run", json!({})),
        (&answer_request, json!({"answer": "third-secret"})),
        ("DELETE workspaces/acme/agents/bot", Value::Null),
        (
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        ),
    ] {
        let (status, _) = gateway
            .request_as(text(&key["key"]), request, body.clone())
            .await;
        assert_eq!(status, 200, "{request}");
        gateway.request_as(text(&key["key"]), request, body).await;
    }
    gateway.top_up(5).await;
    gateway.top_up(5).await;

    let log = gateway.items("audit").await;
    let holder = format!("key:{}", text(&key["id"]));
    let summaries = log.iter().rev().map(|entry| {
        let target = text(&entry["target"]);
        // A long target ends with a dot and a UUID, which differs in each run.
        let target = if target.len() > 36 {
            &target[..target.len() - 37]
        } else {
            target
        };
        format!(
            "{} {} {target}",
            text(&entry["actor"]).replace(&holder, "holder"),
            text(&entry["action"])
        )
    });
    let expected = [
        "operator config.create workspaces.acme",
        "operator config.create connections.api",
        "operator config.create agents.bot",
        "operator key.create keys",
        "operator key.create keys",
        "holder config.update connections.api",
        "holder decision.answer escalations",
        "holder config.delete agents.bot",
        "holder key.revoke keys",
        "operator credits.add credits",
    ];
    assert_eq!(summaries.collect::<Vec<_>>(), expected);
    assert_eq!(
        log[4]["detail"],
        json!({"changed": ["cost_cents", "secrets"]})
    );
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    let full_log = gateway.show("audit").await;
    assert_eq!(
        full_log["items"].as_array().unwrap().len(),
        1 + expected.len() + 2
    );
    for secret in ["-secret", &agent.key, text(&key["key"])] {
        assert!(!full_log.to_string().contains(secret));
    }
}
