//! Elicitation, sampling and logs, between clients and servers of either generation.

use super::server::*;
use crate::support::*;

fn answer(round: usize) -> Value {
    json!({"action": "accept", "content": { "round": round }})
}

fn texts_of(response: &Value) -> Value {
    serde_json::from_str(text(&response["result"]["content"][0]["text"])).unwrap()
}

async fn call_in_session(agent: &Agent, tool: &str, capabilities: Value) -> Messages {
    let session = open_session(agent, capabilities).await;
    Messages::of(
        agent
            .legacy("tools/call", json!({ "name": tool }))
            .header("mcp-session-id", session),
    )
    .await
}

async fn reply(agent: &Agent, question: &Value, result: Value) {
    let message = json!({"jsonrpc": "2.0", "id": question["id"], "result": result});
    assert_eq!(
        agent.post().json(&message).send().await.unwrap().status(),
        202
    );
}

/// Each of these calls `local_ask` at `first`, and sends its answers to `second`.
async fn ask_as_legacy(first: &Agent, second: &Agent) -> Value {
    let mut messages = call_in_session(first, "local_ask", json!({"elicitation": {}})).await;
    for round in 0..2 {
        let question = messages.next().await;
        assert_eq!(question["params"]["message"], "Go on?", "{question}");
        reply(second, &question, answer(round)).await;
    }
    texts_of(&messages.next().await)
}

async fn ask_as_modern(first: &Agent, second: &Agent) -> Value {
    let send = async |agent: &Agent, params| {
        Messages::of(agent.modern_with("tools/call", params, json!({"elicitation": {}})))
            .await
            .next()
            .await
    };
    let mut response = send(first, json!({"name": "local_ask"})).await;
    for round in 0..2 {
        let result = &response["result"];
        let requests = result["inputRequests"]
            .as_object()
            .unwrap_or_else(|| panic!("{response}"));
        let answers = Value::from_iter(requests.keys().map(|key| (key, answer(round))));
        response = send(second, json!({"name": "local_ask", "inputResponses": answers, "requestState": result["requestState"]})).await;
    }
    texts_of(&response)
}

#[tokio::test]
async fn a_call_that_asks_twice_is_approved_and_paid_once_between_any_generations_and_replicas() {
    for mode in ["legacy", "modern"] {
        let config = json!({"always_ask": ["local_ask"], "approval_wait_seconds": 20});
        let (gateway, agent) =
            deploy(json!({"env": {"MODE": mode}, "cost_cents": 1}), config).await;
        gateway.top_up(100).await;
        let other = Setup::on(&gateway.setup.database).start().await;
        let elsewhere = agent.at(&other);
        let approve = async || gateway.approve(&gateway.pending_approval().await).await;
        let expected = json!([answer(0), answer(1)]);
        assert_eq!(
            tokio::join!(ask_as_legacy(&agent, &elsewhere), approve()).0,
            expected
        );
        assert_eq!(
            tokio::join!(ask_as_modern(&agent, &elsewhere), approve()).0,
            expected
        );
        gateway
            .admin(
                "PATCH workspaces/acme/agents/bot",
                json!({"always_ask": []}),
            )
            .await;
        assert_eq!(ask_as_modern(&agent, &agent).await, expected);
        eventually("three calls are paid", async || {
            gateway.balance().await == "97"
        })
        .await;
    }
}

#[tokio::test]
async fn the_time_that_a_person_takes_is_no_part_of_the_timeout_and_nobody_else_can_answer() {
    let (gateway, agent) = deploy(json!({"timeout_seconds": 1}), json!({})).await;
    let other = gateway.agent("other", json!({"tools": ["*"]})).await;
    let mut messages = call_in_session(&agent, "local_ask", json!({"elicitation": {}})).await;
    for round in 0..2 {
        let question = messages.next().await;
        reply(&other, &question, json!({"action": "decline"})).await;
        tokio::time::sleep(std::time::Duration::from_millis(1_200)).await;
        reply(&agent, &question, answer(round)).await;
    }
    assert_eq!(
        texts_of(&messages.next().await),
        json!([answer(0), answer(1)])
    );
}

#[tokio::test]
async fn a_question_or_a_log_line_whose_call_is_not_certain_reaches_nobody() {
    let (gateway, agent) = deploy(json!({}), json!({"logs": true})).await;
    assert_eq!(
        call_in_session(&agent, "local_log", json!({}))
            .await
            .next()
            .await["params"]["data"],
        "a line"
    );

    let other = gateway.agent("other", json!({"tools": ["*"]})).await;
    let ask = async {
        gateway.wait_for_calls_in_flight(1).await;
        call_in_session(&agent, "local_ask", json!({"elicitation": {}}))
            .await
            .next()
            .await
    };
    let (_, response) = tokio::join!(run(&other, "sleep", json!({"seconds": 3})), ask);
    assert!(
        text(&texts_of(&response)[0]["message"]).contains("cannot tell which call"),
        "{response}"
    );
    assert!(
        call_in_session(&agent, "local_log", json!({}))
            .await
            .next()
            .await["result"]
            .is_object()
    );
}

#[tokio::test]
async fn a_question_just_after_another_callers_call_reaches_nobody() {
    let (gateway, agent) = deploy(json!({}), json!({})).await;
    let other = gateway.agent("other", json!({"tools": ["*"]})).await;
    run(&other, "sleep", json!({"seconds": 0})).await;
    let mut messages = call_in_session(&agent, "local_ask", json!({"elicitation": {}})).await;
    let response = messages.next().await;
    assert!(
        text(&texts_of(&response)[0]["message"]).contains("cannot tell which call"),
        "{response}"
    );
}

#[tokio::test]
async fn a_question_that_a_client_has_left_does_not_block_its_next_call() {
    let (_gateway, agent) = deploy(json!({}), json!({})).await;
    for _ in 0..2 {
        let request = agent.modern_with(
            "tools/call",
            json!({"name": "local_ask"}),
            json!({"elicitation": {}}),
        );
        assert_eq!(
            Messages::of(request).await.next().await["result"]["resultType"],
            "input_required"
        );
    }
}

#[tokio::test]
async fn sampling_and_logs_need_the_agents_permission() {
    let (gateway, agent) = deploy(json!({}), json!({})).await;
    let sample = async || call_in_session(&agent, "local_sample", json!({"sampling": {}})).await;
    assert!(text(&texts_of(&sample().await.next().await)["message"]).contains("does not allow"));
    assert!(
        call_in_session(&agent, "local_log", json!({"sampling": {}}))
            .await
            .next()
            .await["result"]
            .is_object()
    );

    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"sampling": true}),
        )
        .await;
    let mut messages = sample().await;
    reply(&agent, &messages.next().await, json!({"model": "m"})).await;
    assert_eq!(texts_of(&messages.next().await), json!({"model": "m"}));
}
