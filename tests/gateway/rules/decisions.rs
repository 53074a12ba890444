use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{REFUND, deploy, refund, shop, verdict};
use crate::support::*;
use crate::users::company::{Company, mint};

#[tokio::test]
async fn writes_covers_every_tool_that_is_not_known_to_be_read_only() {
    let vendor = Upstream::ok().await;
    let (gateway, agent) = deploy(
        &vendor,
        json!({"writes": "deny", "code_execution": {"enabled": true, "scripts": true}}),
    )
    .await;
    let mut grown = shop(&vendor);
    grown["openapi"]["inline"]["paths"]["/later"] = json!({"delete": {"operationId": "later"}});
    gateway
        .admin("PUT workspaces/acme/connections/api", grown)
        .await;
    for (tool, arguments, expected) in [
        ("connection_api_list", json!({}), "allow"),
        (REFUND, json!({}), "deny"),
        ("connection_api_later", json!({}), "deny"),
        (
            "agnt_files_upload",
            json!({"name": "a", "text": "a"}),
            "deny",
        ),
        ("agnt_files_list", json!({}), "allow"),
        ("agnt_typescript_run", json!({"code": "return 1"}), "allow"),
    ] {
        assert_eq!(verdict(&agent, tool, arguments).await, expected, "{tool}");
    }
    assert_eq!(vendor.request_lines(), ["GET /refunds"]);

    gateway
        .admin(
            "PATCH workspaces/acme/agents/support",
            json!({"writes": "ask"}),
        )
        .await;
    assert_eq!(refund(&agent, 1).await, "ask");
    gateway.approve(&gateway.pending_approval().await).await;
    assert_eq!(refund(&agent, 1).await, "allow");
    assert_eq!(vendor.count(), 2);
}

#[tokio::test]
async fn the_first_rule_that_matches_decides_and_is_named() {
    let vendor = Upstream::ok().await;
    let rules = json!([
        {"tools": [REFUND], "when": {"body.amount": {"gt": 500}}, "then": "deny", "reason": "Ask finance"},
        {"name": "small", "tools": [REFUND], "when": {"body.amount": {"lte": 20}}, "then": "allow"},
    ]);
    let (gateway, agent) = deploy(&vendor, json!({"writes": "ask", "rules": rules})).await;
    let denial = agent
        .call(REFUND, json!({"body": {"amount": 501}}))
        .await
        .error();
    assert_eq!(
        [&denial["code"], &denial["reason"], &denial["rule"]],
        ["DENIED_BY_RULE", "Ask finance", "rules[0]"]
    );
    assert_eq!(
        [refund(&agent, 500).await, refund(&agent, 20).await],
        ["ask", "allow"]
    );
    let rows = gateway.usage("").await;
    assert_eq!(
        column(rows.iter().map(|row| &row["metadata"]), "rule"),
        json!(["small", "writes", "rules[0]"])
    );

    gateway
        .admin(
            "PATCH workspaces/acme/agents/support",
            json!({"always_ask": [REFUND]}),
        )
        .await;
    assert_eq!(
        [refund(&agent, 19).await, refund(&agent, 502).await],
        ["ask", "deny"]
    );
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn an_approved_call_is_denied_by_a_rule_that_has_come_meanwhile() {
    let vendor = Upstream::ok().await;
    let (gateway, agent) = deploy(&vendor, json!({"writes": "ask"})).await;
    let held = agent.call(REFUND, json!({})).await.error();
    gateway
        .admin(
            "PATCH workspaces/acme/agents/support",
            json!({"rules": [{"tools": [REFUND], "then": "deny"}], "always_ask": ["*_list"]}),
        )
        .await;
    gateway.approve(text(&held["approval_id"])).await;
    let result = agent
        .call("agnt_call_result", json!({"call_id": held["call_id"]}))
        .await;
    assert_eq!(
        (result.error_code(), vendor.count()),
        (json!("DENIED_BY_RULE"), 0)
    );
}

#[tokio::test]
async fn what_a_rule_cannot_be_sure_of_counts_against_the_call() {
    let vendor = Upstream::ok().await;
    let (gateway, denying) = deploy(&vendor, json!({"rules": [{"tools": [REFUND], "when": {"body.items.price": {"gt": 5}}, "then": "deny"}]})).await;
    let allow =
        json!([{"tools": [REFUND], "when": {"body.items[].price": {"lte": 5}}, "then": "allow"}]);
    let allowing = gateway
        .agent(
            "other",
            json!({"tools": ["*"], "writes": "deny", "rules": allow}),
        )
        .await;
    for (body, expected) in [
        (json!({"items": [{"price": 1}, {"price": 5}]}), "allow"),
        (json!({"items": [{"price": 1}, {"price": 6}]}), "deny"),
        (json!({"items": [{"price": 1}, {"sku": "a"}]}), "deny"),
        (json!({"items": []}), "deny"),
        (json!({}), "deny"),
    ] {
        for agent in [&denying, &allowing] {
            assert_eq!(
                verdict(agent, REFUND, json!({ "body": body })).await,
                expected,
                "{body}"
            );
        }
    }

    let optional = json!([{"tools": [REFUND], "when": {"body.force": {"exists": true, "eq": true}}, "then": "deny"}]);
    gateway
        .admin(
            "PATCH workspaces/acme/agents/support",
            json!({ "rules": optional }),
        )
        .await;
    for (body, expected) in [
        (json!({}), "allow"),
        (json!({"force": false}), "allow"),
        (json!({"force": "true"}), "deny"),
    ] {
        assert_eq!(
            verdict(&denying, REFUND, json!({ "body": body })).await,
            expected,
            "{body}"
        );
    }
}

#[tokio::test]
async fn rules_see_defaults_fixed_arguments_and_plain_file_names() {
    let vendor = Upstream::ok().await;
    let rules = json!([
        {"tools": [REFUND], "when": {"mode": "live", "body.currency": "eur"}, "then": "allow"},
        {"tools": ["agnt_files_get"], "when": {"name": {"matches": "^secret/"}}, "then": "deny"},
    ]);
    let (gateway, agent) = deploy(&vendor, json!({"writes": "deny", "rules": rules})).await;
    assert_eq!(refund(&agent, 1).await, "deny");
    let fixed = json!({"overrides": {"refund": {"arguments": {"body.currency": "eur"}}}});
    gateway
        .admin("PATCH workspaces/acme/connections/api", fixed)
        .await;
    assert_eq!(refund(&agent, 1).await, "allow");
    assert_eq!(
        verdict(&agent, REFUND, json!({"mode": "test"})).await,
        "deny"
    );
    assert_eq!(
        verdict(&agent, "agnt_files_get", json!({"name": " ./secret/a"})).await,
        "deny"
    );
}

/// The JSON text of arguments in which `body.amount` or `limit` is given `number`, perhaps beside a harmless value.
fn spellings() -> impl Strategy<Value = String> {
    let number = (490..520_u32, 0..8_usize).prop_map(|(n, form)| {
        let forms = [
            format!("{n}"),
            format!("{n}.0"),
            format!("{}.{:02}e2", n / 100, n % 100),
            format!("{n}000E-3"),
            format!("\"{n}\""),
            format!("\" {n}\""),
            format!("\"0{n}\""),
            format!("[1,{n}]"),
        ];
        forms[form].clone()
    });
    let key = prop::sample::select(vec![
        "amount",
        "amount",
        "\\u0061mount",
        "Amount",
        "AMOUNT ",
        "amount[]",
        "amount.x",
    ]);
    (number, key, 0..7_usize).prop_map(|(number, key, form)| {
        let body = format!(r#"{{"{key}":{number}}}"#);
        let forms = [
            format!(r#"{{"limit":1,"body":{body}}}"#),
            format!(r#"{{"limit":1,"body":{}}}"#, json!(body)),
            format!(r#"{{"limit":1,"body":{{"amount":1,"{key}":{number}}}}}"#),
            format!(r#"{{"limit":1,"body":{{"{key}":{number},"amount":1}}}}"#),
            format!(r#"{{"limit":1,"body":{{"amount":1}},"body":{body}}}"#),
            format!(r#"{{"limit":{number},"body":{{"amount":1}}}}"#),
            format!(r#"{{"limit":1,"filter":{{"LIMIT":{number}}},"body":{{"amount":1}}}}"#),
        ];
        forms[form].clone()
    })
}

/// Every number that the most lenient server could read in the request.
fn numbers_in(request: &Request) -> Vec<f64> {
    let text = format!(
        "{} {}",
        request.uri(),
        String::from_utf8_lossy(request.body())
    )
    .replace("%2B", "+");
    let words = text.split(|letter: char| !letter.is_ascii_digit() && !".eE+-".contains(letter));
    words.filter_map(|word| word.parse().ok()).collect()
}

#[tokio::test]
async fn no_spelling_of_an_argument_gets_past_a_rule() {
    let vendor = Upstream::ok().await;
    let deny = |path: &str| json!({"tools": [REFUND], "when": {path: {"gt": 500}}, "then": "deny"});
    let (gateway, denying) = deploy(
        &vendor,
        json!({"rules": [deny("body.amount"), deny("limit")]}),
    )
    .await;
    let allow = json!([{"tools": [REFUND], "when": {"body.amount": {"lte": 500}, "limit": {"lte": 500}}, "then": "allow"}]);
    let allowing = gateway
        .agent(
            "other",
            json!({"tools": ["*"], "writes": "deny", "rules": allow}),
        )
        .await;
    gateway
        .admin(
            "PATCH workspaces/acme/connections/api",
            json!({"overrides": {"refund": {"allow_undeclared_fields": true}}}),
        )
        .await;

    let mut runner = TestRunner::deterministic();
    for _ in 0..400 {
        let arguments = spellings().new_tree(&mut runner).unwrap().current();
        let message = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{REFUND}","arguments":{arguments}}}}}"#
        );
        for agent in [&denying, &allowing] {
            let response = agent
                .post()
                .header("content-type", "application/json")
                .body(message.clone())
                .send()
                .await
                .unwrap();
            assert_eq!(response.status(), 200, "{arguments}");
        }
    }
    assert!(vendor.count() > 80, "{}", vendor.count());
    for request in vendor.requests() {
        assert!(
            numbers_in(&request).iter().all(|number| *number <= 500.0),
            "{request:?}"
        );
    }
}

#[tokio::test]
async fn a_rule_tests_the_user_and_their_groups() {
    let company = Company::start().await;
    let rules = json!([
        {"tools": ["agnt_files_list"], "when": {"$user": "Banned@Example.com"}, "then": "deny"},
        {"tools": ["agnt_files_list"], "when": {"$groups": ["finance", "audit"]}, "then": "allow"},
        {"tools": ["agnt_files_list"], "then": "ask"},
    ]);
    company
        .admin(
            "PATCH agents/assistant",
            json!({"rules": rules, "approval_wait_seconds": 0}),
        )
        .await;
    let signed_in = async |name: &str, groups: Value| {
        let claims = json!({"sub": name, "email": format!("{name}@example.com"), "email_verified": true, "groups": groups});
        company.sign_in(claims).await.agent
    };
    for (caller, expected) in [
        (
            signed_in("clerk", json!(["staff", "finance"])).await,
            "allow",
        ),
        (signed_in("intern", json!(["staff"])).await, "ask"),
        (signed_in("banned", json!(["finance"])).await, "deny"),
        (
            mint(&company.agent, json!({"user": "customer"})).await,
            "ask",
        ),
        (company.agent.clone(), "deny"),
    ] {
        assert_eq!(
            verdict(&caller, "agnt_files_list", json!({})).await,
            expected
        );
    }
}

#[tokio::test]
async fn text_that_an_upstream_reads_alike_and_undeclared_keys_with_dots_fail_closed() {
    let vendor = Upstream::ok().await;
    let deny = |when: Value| json!({"rules": [{"tools": [REFUND], "when": when, "then": "deny"}]});
    let (gateway, agent) = deploy(&vendor, json!({})).await;
    let sku = |sku: &str| json!({"body": {"items": [{"sku": sku}]}});
    let decoy = json!({"body": {"amount": 1, "items.price": 1}});
    for (when, allowed, denied) in [
        (
            json!({"mode": "prod"}),
            json!({"mode": "test"}),
            json!({"mode": " prod"}),
        ),
        (json!({"body.items.sku": ["1", "2"]}), sku("10"), sku("+02")),
        (
            json!({"body.items.sku": {"matches": "^0$"}}),
            sku("10"),
            sku("00"),
        ),
        (
            json!({"body.items.price": {"gt": 5}}),
            json!({"body": {"items": [{"price": 1}]}}),
            decoy,
        ),
    ] {
        gateway
            .admin("PATCH workspaces/acme/agents/support", deny(when))
            .await;
        assert_eq!(verdict(&agent, REFUND, allowed).await, "allow");
        let verdict = verdict(&agent, REFUND, denied.clone()).await;
        assert!(
            verdict == "deny" || verdict == "INVALID_ARGUMENTS",
            "{denied}"
        );
    }
}
