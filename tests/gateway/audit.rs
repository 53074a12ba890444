//! The audit log.

use crate::support::*;

#[tokio::test]
async fn every_change_key_top_up_and_decision_is_logged_once_with_no_secret() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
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
    let answer = format!(
        "POST workspaces/acme/escalations/{}/answer",
        text(&question)
    );
    let dearer = with(api("second-secret"), json!({"cost_cents": 1}));
    // Each is sent twice: what changes nothing, or is refused, leaves no entry.
    for (request, body) in [
        ("PUT workspaces/acme/connections/api", dearer),
        ("PUT workspaces/acme/agents/dry?dry_run", json!({})),
        (&answer, json!({"answer": "third-secret"})),
        ("DELETE workspaces/acme/agents/bot", Value::Null),
        (
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        ),
    ] {
        assert_eq!(
            gateway
                .ask_as(text(&key["key"]), request, body.clone())
                .await
                .0,
            200,
            "{request}"
        );
        gateway.ask_as(text(&key["key"]), request, body).await;
    }
    gateway.top_up(5).await;
    gateway.top_up(5).await;

    let log = gateway.items("audit").await;
    let holder = format!("key:{}", text(&key["id"]));
    let told = log.iter().rev().map(|entry| {
        let target = text(&entry["target"]);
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
    assert_eq!(told.collect::<Vec<_>>(), expected);
    assert_eq!(
        log[4]["detail"],
        json!({"changed": ["cost_cents", "secrets"]})
    );
    gateway.admin("DELETE workspaces/acme", Value::Null).await;
    let whole = gateway.show("audit").await;
    assert_eq!(
        whole["items"].as_array().unwrap().len(),
        1 + expected.len() + 2
    );
    assert!(
        ["-secret", &agent.key, text(&key["key"])]
            .iter()
            .all(|secret| !whole.to_string().contains(secret))
    );
}
