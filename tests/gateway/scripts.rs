//! Code that the model writes, and calls that run side by side.

use crate::support::*;

const RUN: &str = "agnt_typescript_run";

async fn deploy(vendor: &Upstream, settings: Value) -> (Gateway, Agent) {
    let gateway = Gateway::start().await;
    gateway.priced(vendor, 100).await;
    let config = json!({"tools": ["*"], "approval_wait_seconds": 0, "code_execution": {"enabled": true, "scripts": true}});
    let agent = gateway.agent("coder", with(config, settings)).await;
    (gateway, agent)
}

async fn run(agent: &Agent, code: &str) -> Outcome {
    agent.call(RUN, json!({ "code": code })).await
}

#[tokio::test]
async fn a_script_gets_whole_results_and_each_of_its_calls_goes_through_every_stage() {
    let vendor = Upstream::start(|_| respond(200, &[], json!(vec![7; 100_000]).to_string())).await;
    let (gateway, agent) = deploy(&vendor, json!({"writes": "deny"})).await;
    let body = "const all: number[] = await tools.call('connection_api_get', {id: 'a'});\nreturn all.length";
    for code in [
        body.to_owned(),
        format!("export default async (_: any, tools: any) => {{ {body} }}"),
    ] {
        assert_eq!(run(&agent, &code).await.json()["result"], 100_000);
    }
    let error = run(
        &agent,
        "console.log('before');\n\nawait tools.call('connection_api_post', {id: 'a'})",
    )
    .await
    .error();
    assert!(
        text(&error["message"]).contains("DENIED_BY_RULE"),
        "{error}"
    );
    assert_eq!(
        (&error["line"], &error["console"]),
        (&json!(3), &json!(["before"]))
    );
    assert_eq!(
        run(&agent, "const a = 1;\nreturn a +").await.error()["code"],
        "SKILL_ERROR"
    );
    assert_eq!((gateway.balance().await, vendor.count()), ("98".into(), 2));

    let declarations = agent
        .call(
            "agnt_typescript_declarations",
            json!({"tools": ["*_api_get"]}),
        )
        .await;
    assert!(
        declarations
            .text()
            .contains(r#""connection_api_get": { args: { id: string"#),
        "{}",
        declarations.text()
    );
    gateway
        .admin(
            "PATCH workspaces/acme/agents/coder",
            json!({"code_execution": {"scripts": false}}),
        )
        .await;
    assert!(!agent.all_tools().await.contains(&RUN.to_owned()));
}

#[tokio::test]
async fn calls_run_side_by_side_within_a_bound() {
    let vendor = Upstream::ok().await;
    let (gateway, agent) = deploy(&vendor, json!({})).await;
    let code = "const all = await Promise.all(Array.from({length: 20}, () => tools.call('connection_api_get', {id: 'held'}))); return all.length";
    let watch = async {
        vendor.wait_for_requests(8).await;
        gateway.wait_for_calls_in_flight(9).await;
        assert_eq!(vendor.count(), 8);
        vendor.release();
    };
    let (outcome, ()) = tokio::join!(run(&agent, code), watch);
    assert_eq!(
        (&outcome.json()["result"], vendor.count()),
        (&json!(20), 20)
    );
}

#[tokio::test]
async fn a_script_that_fails_waits_for_the_writes_in_flight_and_names_them() {
    let vendor = Upstream::ok().await;
    let (_gateway, agent) = deploy(&vendor, json!({})).await;
    let code = "await Promise.all([tools.call('connection_api_post', {id: 'held'}), tools.call('nothing')])";
    let release = async {
        vendor.wait_for_requests(1).await;
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        vendor.release();
    };
    let (outcome, ()) = tokio::join!(run(&agent, code), release);
    assert_eq!(
        column(outcome.error()["writes"].as_array().unwrap(), "outcome"),
        json!(["succeeded"])
    );
}

#[tokio::test]
async fn parallel_calls_are_resumed_in_their_order_after_each_approval_and_none_is_made_twice() {
    let vendor =
        Upstream::start(|request| respond(200, &[], json!(request.uri().path()).to_string())).await;
    let (gateway, agent) = deploy(&vendor, json!({"writes": "ask"})).await;
    // What is posted depends on the order in which the reads have ended.
    let code = "const order: string[] = [];
        const read = (id: string) => tools.call('connection_api_get', {id}).then(() => order.push(id));
        await Promise.all([read('held'), read('quick')]);
        const post = (id: string) => tools.call('connection_api_post', {id: `${id}-${order.join('-')}`});
        return Promise.all([post('a'), read('beside'), post('b')])";
    let release = async {
        vendor.wait_for_requests(2).await;
        gateway.wait_for_calls_in_flight(2).await;
        vendor.release();
    };
    let (outcome, ()) = tokio::join!(run(&agent, code), release);
    let call = json!({"call_id": outcome.error()["call_id"]});

    let gateway = gateway.kill_9().start().await;
    let agent = agent.at(&gateway);
    for posts in 1..=2 {
        gateway.approve(&gateway.pending_approval().await).await;
        vendor.wait_for_requests(3 + posts).await;
    }
    assert_eq!(
        agent.call("agnt_call_result", call).await.json()["result"],
        json!(["/items/a-quick-held", 3, "/items/b-quick-held"])
    );
    assert_eq!(
        (
            vendor.count(),
            gateway.items("approvals?status=used").await.len()
        ),
        (5, 2)
    );
}

#[tokio::test]
async fn calls_that_are_not_awaited_are_all_made_and_their_failure_is_the_scripts() {
    let vendor = Upstream::start(|request| {
        respond(
            if request.uri().path() == "/items/bad" {
                402
            } else {
                200
            },
            &[],
            "{}",
        )
    })
    .await;
    let (_gateway, agent) = deploy(&vendor, json!({})).await;
    let post_twice = |id| {
        format!(
            "[1].forEach(async () => {{ for (const id of ['a', '{id}']) await tools.call('connection_api_post', {{id}}) }}); return 1"
        )
    };
    assert_eq!(
        (
            run(&agent, &post_twice("b")).await.json()["result"].clone(),
            vendor.count()
        ),
        (json!(1), 2)
    );
    let error = run(&agent, &post_twice("bad")).await.error();
    assert!(text(&error["message"]).contains("not awaited"), "{error}");
    assert_eq!(
        column(error["writes"].as_array().unwrap(), "outcome"),
        json!(["succeeded", "failed"])
    );
    let caught_later = "const call = tools.call('nothing'); await tools.call('connection_api_get', {id: 'a'}); return call.catch(() => 2)";
    assert_eq!(run(&agent, caught_later).await.json()["result"], 2);
}

#[tokio::test]
async fn an_approved_call_is_made_though_a_call_beside_it_has_failed() {
    // The read fails after the write is held, or while that still waits for its approval.
    for (wait, read) in [(0, "held"), (1, "quick")] {
        let vendor = Upstream::start(|request| {
            respond(if request.method() == "GET" { 500 } else { 200 }, &[], "{}")
        })
        .await;
        let (gateway, agent) = deploy(
            &vendor,
            json!({"writes": "ask", "approval_wait_seconds": wait}),
        )
        .await;
        let code = format!(
            "await Promise.all([tools.call('connection_api_post', {{id: 'a'}}), tools.call('connection_api_get', {{id: '{read}'}})])"
        );
        let release = async {
            gateway.pending_approval().await;
            vendor.release();
        };
        let (outcome, ()) = tokio::join!(run(&agent, &code), release);
        let call = json!({"call_id": outcome.error()["call_id"]});
        gateway.approve(&gateway.pending_approval().await).await;
        let error = agent.call("agnt_call_result", call).await.error();
        assert_eq!(
            column(error["writes"].as_array().unwrap(), "outcome"),
            json!(["succeeded"]),
            "{error}"
        );
        assert_eq!(vendor.count(), 2);
    }
}

#[tokio::test]
async fn a_failures_console_fits_the_limit_on_results() {
    let (_gateway, agent) = deploy(&Upstream::ok().await, json!({"max_result_kb": 2})).await;
    let error = run(
        &agent,
        "for (let n = 0; n < 5000; n++) console.log(n); throw 1",
    )
    .await
    .error();
    assert!(
        error.to_string().len() < 2_048 && error["console"][0] == "0",
        "{error}"
    );
}
