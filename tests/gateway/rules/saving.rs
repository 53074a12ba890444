use super::{REFUND, deploy, refund, shop};
use crate::support::*;

const AGENT: &str = "workspaces/acme/agents/support";

#[tokio::test]
async fn a_rule_that_could_never_apply_fails_the_write_that_adds_it() {
    let vendor = Upstream::ok().await;
    let (gateway, _) = deploy(&vendor, json!({})).await;
    let deny = |when: Value| json!([{"tools": [REFUND], "when": when, "then": "deny"}]);
    for (rules, cause) in [
        (
            deny(json!({"body.amout": {"gt": 5}})),
            "the nearest is `body.amount`",
        ),
        (
            deny(json!({"amount": {"gt": 5}})),
            "has no argument `amount`",
        ),
        (deny(json!({"body.amount.cents": 5})), "has no argument"),
        (
            deny(json!({"body.currency": {"gt": 5}})),
            "has the type string",
        ),
        (deny(json!({"body.items": "a"})), "has the type"),
        (deny(json!({"body.currency": "EUR"})), "is never"),
        (
            json!([{"tools": ["connection_api_refnud"], "then": "deny"}]),
            "the nearest is `connection_api_refund`",
        ),
        (
            json!([{"tools": ["*"], "then": "allow"}, {"tools": [REFUND], "then": "deny"}]),
            "would never apply",
        ),
        (
            json!([{"tools": [REFUND], "then": "allow", "up_to": {"sum": "body.force", "per_day": 1}}]),
            "has the type boolean",
        ),
    ] {
        let error = gateway
            .admin_error(400, &format!("PATCH {AGENT}"), json!({ "rules": rules }))
            .await;
        assert!(error.contains(cause), "{rules}: {error}");
    }
    gateway
        .admin(
            &format!("PATCH {AGENT}"),
            json!({"rules": deny(json!({"filter.anything": 1}))}),
        )
        .await;
}

#[tokio::test]
async fn a_rule_keeps_failing_closed_when_its_argument_goes_or_its_tool_is_renamed() {
    let vendor = Upstream::ok().await;
    let rules = json!([{"tools": [REFUND], "when": {"body.amount": {"gt": 500}}, "then": "deny"}]);
    let (gateway, agent) = deploy(&vendor, json!({ "rules": rules })).await;
    let renamed: Value = shop(&vendor)
        .to_string()
        .replace(r#""amount""#, r#""total""#)
        .parse()
        .unwrap();
    gateway
        .admin("PUT workspaces/acme/connections/api", renamed)
        .await;
    gateway
        .admin(&format!("PATCH {AGENT}"), json!({"max_result_kb": 50}))
        .await;
    assert_eq!(
        super::verdict(&agent, REFUND, json!({"body": {"total": 1}})).await,
        "deny"
    );

    let rename = json!({"overrides": {"refund": {"name": "repay"}}});
    let error = gateway
        .admin_error(409, "PATCH workspaces/acme/connections/api", rename.clone())
        .await;
    assert!(
        error.contains("no longer be covered by its rule"),
        "{error}"
    );
    gateway
        .admin(
            "PATCH workspaces/acme/connections/api?update_agents",
            rename,
        )
        .await;
    assert_eq!(
        super::verdict(&agent, "connection_api_repay", json!({})).await,
        "deny"
    );
}

#[tokio::test]
async fn a_sample_call_shows_its_decision_and_makes_no_call() {
    let vendor = Upstream::ok().await;
    let rules = json!([{"tools": [REFUND], "then": "allow", "up_to": {"sum": "body.amount", "per_day": 100}}]);
    let (gateway, agent) = deploy(&vendor, json!({ "rules": rules })).await;
    assert_eq!(refund(&agent, 70).await, "allow");
    let decide = async |arguments: &str| {
        gateway
            .cli(&["decide", "acme", "support", REFUND, arguments])
            .await
    };
    assert_eq!(
        decide("{body: {amount: '30'}}").await.unwrap(),
        "allow: decided by rules[0]\nup_to: it counts 30, and 30 is left\narguments: {\"body\":{\"amount\":30},\"mode\":\"live\"}\n"
    );
    assert!(
        decide("{body: {amount: 31}}")
            .await
            .unwrap()
            .starts_with("ask: it does not fit the up_to of rules[0]")
    );
    assert!(
        decide("{body: {amount: many}}")
            .await
            .unwrap_err()
            .contains("would be refused")
    );

    let draft = json!({"name": REFUND, "rules": null, "writes": "deny"});
    let decision = gateway.admin(&format!("POST {AGENT}/decide"), draft).await;
    assert_eq!(
        [&decision["verdict"], &decision["decided_by"]],
        ["deny", "writes"]
    );
    assert_eq!(
        (refund(&agent, 30).await, vendor.count()),
        ("allow".into(), 2)
    );
}
