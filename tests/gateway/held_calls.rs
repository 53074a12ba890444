//! A call that is approved after it has stopped waiting: it runs by itself, once, and its caller collects the result.

use futures_util::future::join_all;

use crate::support::*;

const POST: &str = "connection_api_post";

async fn deploy(gateway: &Gateway, vendor: &Upstream) -> Agent {
    gateway.priced(vendor, 100).await;
    let config = json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": 0});
    gateway.agent("buyer", config).await
}

/// Returns the failure's `approval_id` and `call_id`.
fn held(outcome: Outcome) -> (String, Value) {
    let error = outcome.error();
    assert_eq!(error["code"], "APPROVAL_REQUIRED", "{error}");
    assert!(error["call_id"].is_string(), "{error}");
    (
        text(&error["approval_id"]).into(),
        json!({"call_id": error["call_id"]}),
    )
}

/// Returns the approval once it says how its call has ended.
async fn approve_and_wait(gateway: &Gateway, id: &str) -> Value {
    gateway.approve(id).await;
    let show = async || {
        gateway
            .show(&format!("workspaces/acme/approvals/{id}"))
            .await
    };
    eventually("the call has ended", async || {
        show().await["outcome"].is_string()
    })
    .await;
    show().await
}

#[tokio::test]
async fn approving_runs_the_call_once_on_any_replica_and_only_its_caller_gets_the_result() {
    let first = Gateway::start().await;
    let vendor = Upstream::start(|_| respond(200, &[], "a private receipt")).await;
    let hooks = Upstream::ok().await;
    let agent = deploy(&first, &vendor).await;
    first
        .admin(
            "PUT workspaces/acme/webhooks/ops",
            json!({"url": hooks.url, "events": ["approval.ran"]}),
        )
        .await;
    let repeats = join_all((0..10).map(|_| agent.post_item("1"))).await;
    let (approval, call) = repeats.into_iter().map(held).next_back().unwrap();
    let database = first.setup.database.clone();
    assert_eq!(database.count("stored_calls").await, 1);
    let restarted = first.kill_9().start().await;
    let second = Setup::on(&database).start().await;

    let case = approve_and_wait(&second, &approval).await;
    assert_eq!([&case["status"], &case["outcome"]], ["used", "succeeded"]);
    hooks.wait_for_requests(1).await;
    let event: Value = serde_json::from_slice(hooks.last().body()).unwrap();
    assert_eq!(
        [&event["data"]["id"], &event["data"]["outcome"]],
        [&approval, "succeeded"]
    );
    assert!(!format!("{case}{event}").contains("receipt"));

    let agent = agent.at(&restarted);
    let key = restarted
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "buyer"}),
        )
        .await;
    let stranger = agent.with_key(&key["key"]);
    assert_eq!(
        stranger
            .call("agnt_call_result", call.clone())
            .await
            .error_code(),
        "NOT_FOUND"
    );
    let result = agent.post_item("1").await;
    assert_eq!(
        (result.text(), &result.0["_meta"]["toolgate/replay"]),
        ("a private receipt", &json!(true))
    );
    assert_eq!(
        agent.call("agnt_call_result", call).await.error_code(),
        "NOT_FOUND"
    );
    assert_ne!(held(agent.post_item("1").await).0, approval);
    assert_eq!(vendor.count(), 1);
    eventually("it is paid once", async || second.balance().await == "99").await;
}

#[tokio::test]
async fn it_runs_under_the_config_of_that_moment_and_never_against_a_decision() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let (approved, approved_call) = held(agent.post_item("1").await);
    let (denied, denied_call) = held(agent.post_item("2").await);
    let edit = async |patch| {
        gateway
            .admin("PATCH workspaces/acme/agents/buyer", patch)
            .await
    };

    edit(json!({"budget": {"cents_per_day": 0}})).await;
    let case = approve_and_wait(&gateway, &approved).await;
    assert_eq!(
        [&case["outcome"], &case["error_code"]],
        ["not_run", "BUDGET_EXCEEDED"]
    );
    assert_eq!(
        agent
            .call("agnt_call_result", approved_call)
            .await
            .error_code(),
        "BUDGET_EXCEEDED"
    );

    edit(json!({"budget": null, "always_ask": ["*_get"]})).await;
    gateway
        .admin(
            &format!("POST workspaces/acme/approvals/{denied}/deny"),
            json!({}),
        )
        .await;
    assert_eq!(
        agent
            .call("agnt_call_result", denied_call)
            .await
            .error_code(),
        "APPROVAL_DENIED"
    );
    assert_eq!(vendor.count(), 0);
}

#[tokio::test]
async fn it_does_not_run_for_a_key_that_has_been_revoked() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let key = gateway
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "buyer"}),
        )
        .await;
    let (approval, _) = held(agent.with_key(&key["key"]).post_item("1").await);
    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", text(&key["id"])),
            Value::Null,
        )
        .await;
    assert_eq!(
        approve_and_wait(&gateway, &approval).await["outcome"],
        "not_run"
    );
    assert_eq!(vendor.count(), 0);
}

#[tokio::test]
async fn a_caller_can_withdraw_a_call_until_it_has_run() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let (approval, call) = held(agent.post_item("1").await);
    assert_eq!(
        agent.call("agnt_call_result", call.clone()).await.error()["approval_id"],
        approval
    );
    assert_eq!(
        agent.call("agnt_call_withdraw", call.clone()).await.json(),
        json!({"withdrawn": true})
    );
    let approve = format!("POST workspaces/acme/approvals/{approval}/approve");
    assert!(
        gateway
            .admin_error(409, &approve, json!({}))
            .await
            .contains("withdrawn")
    );
    assert_eq!(
        agent.call("agnt_call_result", call).await.error_code(),
        "CANCELLED"
    );
    assert_eq!(vendor.count(), 0);

    let (approval, call) = held(agent.post_item("1").await);
    approve_and_wait(&gateway, &approval).await;
    assert!(
        agent
            .call("agnt_call_withdraw", call)
            .await
            .error_contains("too late")
    );
}

#[tokio::test]
async fn a_withdrawal_leaves_another_sessions_identical_call_alone() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let (approval, call) = held(agent.post_item("1").await);
    let in_session = json!({"name": POST, "arguments": {"id": "1", "body": {}}, "_meta": {"toolgate/sessionId": "other"}});
    let order =
        async || Outcome(agent.rpc("tools/call", in_session.clone()).await.1["result"].take());
    assert_eq!(held(order().await).0, approval);
    agent
        .call("agnt_call_withdraw", call.clone())
        .await
        .assert_success();
    assert_eq!(
        approve_and_wait(&gateway, &approval).await["outcome"],
        "succeeded"
    );
    assert_eq!(
        agent.call("agnt_call_result", call).await.error_code(),
        "CANCELLED"
    );
    order().await.assert_success();
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn identical_calls_with_two_keys_need_two_approvals_and_each_runs_once() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let order = async |key: &str| {
        let params = json!({"name": POST, "arguments": {"id": "1", "body": {}}, "_meta": {"Idempotency-Key": key}});
        Outcome(agent.rpc("tools/call", params).await.1["result"].take())
    };
    let (first, _) = held(order("a").await);
    held(order("b").await);
    approve_and_wait(&gateway, &first).await;
    let second = gateway.pending_approval().await;
    assert_eq!(vendor.count(), 1);
    approve_and_wait(&gateway, &second).await;
    for key in ["a", "b", "a", "b"] {
        order(key).await.assert_success();
    }
    assert_eq!(vendor.count(), 2);
}

const CHECKOUT: &str = r#"
export default async function (input, tools) {
  const stamp = [Date.now(), +new Date(), Math.random(), performance.now()].join("-");
  await tools.call("connection_free_post", { id: "cart-" + stamp, body: {} });
  console.log("in the cart");
  try {
    for (const step of ["pay", "ship"]) await tools.call("connection_api_post", { id: `${step}-${stamp}`, body: {} });
  } catch (error) {
    throw new Error("stopped by " + error.code);
  }
  return stamp;
}"#;

async fn deploy_checkout(gateway: &Gateway, vendor: &Upstream, wait: u32) -> Agent {
    deploy(gateway, vendor).await;
    gateway
        .admin("PUT workspaces/acme/connections/free", source(&vendor.url))
        .await;
    let skill = json!({"description": "Buys.", "source": CHECKOUT, "timeout_seconds": 2});
    gateway
        .admin("PUT workspaces/acme/skills/checkout", skill)
        .await;
    let skills = json!({"enabled": true, "skills": ["checkout"]});
    let config = json!({"tools": ["*"], "always_ask": [POST], "approval_wait_seconds": wait, "code_execution": skills});
    gateway.agent("shopper", config).await
}

async fn check_out(agent: &Agent) -> Outcome {
    agent
        .call("agnt_typescript_run_skill", json!({"skill": "checkout"}))
        .await
}

#[tokio::test]
async fn a_skill_goes_on_after_a_restart_with_the_same_clock_and_random_numbers() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy_checkout(&gateway, &vendor, 0).await;
    let (pay, call) = held(check_out(&agent).await);
    assert_eq!(held(check_out(&agent).await), (pay.clone(), call));

    let gateway = gateway.kill_9().start().await;
    approve_and_wait(&gateway, &pay).await;
    approve_and_wait(&gateway, &gateway.pending_approval().await).await;
    let result = check_out(&agent.at(&gateway)).await.json();
    assert_eq!(result["console"], json!(["in the cart"]));
    let expected = ["cart", "pay", "ship"]
        .map(|step| format!("POST /items/{step}-{}", text(&result["result"])));
    assert_eq!(vendor.request_lines(), expected);
}

#[tokio::test]
async fn a_skills_deadline_stops_while_it_waits_and_its_failure_names_its_writes() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy_checkout(&gateway, &vendor, 45).await;
    let decide = async {
        let pay = gateway.pending_approval().await;
        tokio::time::sleep(std::time::Duration::from_millis(2_500)).await;
        approve_and_wait(&gateway, &pay).await;
        let deny = format!(
            "POST workspaces/acme/approvals/{}/deny",
            gateway.pending_approval().await
        );
        gateway.admin(&deny, json!({})).await;
    };
    let (outcome, ()) = tokio::join!(check_out(&agent), decide);
    assert!(
        outcome.error_contains("stopped by APPROVAL_DENIED"),
        "{}",
        outcome.0
    );
    let writes = outcome.error()["writes"].take();
    assert_eq!(
        column(writes.as_array().unwrap(), "tool"),
        json!(["connection_free_post", POST])
    );
}

#[tokio::test]
async fn a_skill_that_was_edited_or_withdrawn_meanwhile_makes_no_further_call() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy_checkout(&gateway, &vendor, 0).await;
    let (_, call) = held(check_out(&agent).await);
    agent
        .call("agnt_call_withdraw", call.clone())
        .await
        .assert_success();
    let error = agent.call("agnt_call_result", call).await.error();
    assert_eq!(
        [&error["code"], &error["writes"][0]["outcome"]],
        ["CANCELLED", "succeeded"]
    );

    let (pay, _) = held(check_out(&agent).await);
    let edit = json!({"source": CHECKOUT.replace("cart-", "basket-")});
    gateway
        .admin("PATCH workspaces/acme/skills/checkout", edit)
        .await;
    assert_eq!(approve_and_wait(&gateway, &pay).await["outcome"], "not_run");
    assert!(
        check_out(&agent)
            .await
            .error_contains("has changed while it waited")
    );
    assert_eq!(vendor.count(), 2);
}

#[tokio::test]
async fn a_skill_whose_client_has_left_is_found_by_its_repeat_though_that_client_takes_tasks() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy_checkout(&gateway, &vendor, 0).await;
    let waits_first = CHECKOUT.replace(r#""cart-" + stamp"#, r#""held""#);
    gateway
        .admin(
            "PATCH workspaces/acme/skills/checkout",
            json!({"source": waits_first, "timeout_seconds": 55}),
        )
        .await;
    // A budget of calls makes the skill outlast its client.
    gateway
        .admin(
            "PATCH workspaces/acme/agents/shopper",
            json!({"budget": {"calls_per_day": 99}}),
        )
        .await;
    let run = json!({"name": "agnt_typescript_run_skill", "arguments": {"skill": "checkout"}});
    let capabilities = json!({"extensions": {"io.modelcontextprotocol/tasks": {}}});
    tokio::select! {
        _ = agent.modern_with("tools/call", run, capabilities).send() => panic!("it has not waited for the vendor"),
        () = vendor.wait_for_requests(1) => {}
    }
    let database = &gateway.setup.database;
    eventually("the loss is stored", async || {
        database.count("stored_calls").await == 1
    })
    .await;
    vendor.release();
    gateway.wait_for_calls_in_flight(0).await;
    held(check_out(&agent).await);
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn of_two_repeats_that_wait_for_an_approved_call_neither_runs_it_again() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let (approval, _) = held(agent.post_item("held").await);
    gateway.approve(&approval).await;
    vendor.wait_for_requests(1).await;
    let release = async {
        gateway.wait_for_calls_in_flight(3).await;
        // Both have looked for it by the time that a later lookup returns.
        agent
            .call("agnt_call_result", json!({"call_id": approval}))
            .await;
        vendor.release();
    };
    let (one, other, ()) = tokio::join!(agent.post_item("held"), agent.post_item("held"), release);
    let refused = if one.is_success() {
        other
    } else {
        other.assert_success();
        one
    };
    assert_eq!(refused.error_code(), "OUTCOME_UNKNOWN");
    assert_eq!(gateway.items("approvals").await.len(), 1);
}

#[tokio::test]
async fn a_skill_names_its_writes_if_it_cannot_be_resumed_and_those_of_a_skill_that_it_has_called()
{
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy_checkout(&gateway, &vendor, 0).await;
    let outer =
        "export default (_, tools) => tools.call('agnt_typescript_run_skill', {skill: 'checkout'})";
    gateway
        .admin(
            "PUT workspaces/acme/skills/outer",
            json!({"description": "Delegates.", "source": outer}),
        )
        .await;
    let edit = async |patch| {
        gateway
            .admin("PATCH workspaces/acme/agents/shopper", patch)
            .await
    };
    edit(json!({"code_execution": {"skills": ["checkout", "outer"]}})).await;
    let (pay, call) = held(
        agent
            .call("agnt_typescript_run_skill", json!({"skill": "outer"}))
            .await,
    );
    edit(json!({"enabled": false})).await;
    approve_and_wait(&gateway, &pay).await;
    edit(json!({"enabled": true})).await;
    let error = agent.call("agnt_call_result", call).await.error();
    assert!(
        text(&error["message"]).starts_with("the skill cannot go on"),
        "{error}"
    );
    assert_eq!(
        column(error["writes"].as_array().unwrap(), "tool"),
        json!(["connection_free_post"])
    );
}

#[tokio::test]
async fn it_runs_as_its_user_though_their_token_has_expired_meanwhile() {
    let gateway = Gateway::start().await;
    let vendor = Upstream::ok().await;
    let agent = deploy(&gateway, &vendor).await;
    let mint = async || {
        let request = client()
            .post(agent.url.replace("/mcp", "/tokens"))
            .bearer_auth(&agent.key);
        let (_, minted) = read(request.json(&json!({"user": "bob"})).send().await.unwrap()).await;
        agent.with_key(&minted["token"])
    };
    let (approval, _) = held(mint().await.post_item("1").await);
    let expire =
        "UPDATE user_grants SET expires_at = now(); UPDATE user_tokens SET expires_at = now()";
    gateway.setup.database.run(expire).await;
    // A replica deletes what has expired when it starts.
    let _other = Setup::on(&gateway.setup.database).start().await;
    assert_eq!(
        approve_and_wait(&gateway, &approval).await["outcome"],
        "succeeded"
    );
    mint().await.post_item("1").await.assert_success();
    eventually(
        "the run and the replay are logged as the user's",
        async || column(&gateway.usage("status=success").await, "user") == json!(["bob", "bob"]),
    )
    .await;
    assert_eq!(vendor.count(), 1);
}
