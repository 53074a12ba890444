//! Sessions, model usage and the observability tools.

use futures_util::future::join_all;

use crate::support::*;

async fn call_in(agent: &Agent, session: &str, id: &str) -> Outcome {
    let params = json!({"name": "connection_api_get", "arguments": { "id": id }, "_meta": {"toolgate/sessionId": session}});
    Outcome(agent.rpc("tools/call", params).await.1["result"].take())
}

async fn report(gateway: &Gateway, agent: &Agent, body: Value) -> (u16, Value) {
    let url = format!("{}/runtime/agents/{}/compute-usage", gateway.url, agent.id);
    read(
        gateway
            .client
            .post(url)
            .bearer_auth(&agent.key)
            .json(&body)
            .send()
            .await
            .unwrap(),
    )
    .await
}

#[tokio::test]
async fn a_session_sums_its_calls_and_the_model_usage_that_is_reported_once() {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 2})))
        .await;
    gateway.top_up(100).await;
    call_in(&agent, "chat \"1\"", "1").await;
    let by_header = agent
        .modern("tools/call", json!({"name": "connection_api_get"}))
        .header("Toolgate-Session-Id", "chat \"1\"");
    by_header.send().await.unwrap();
    agent.get("1").await;
    for bad in ["a\0", &"x".repeat(257)] {
        assert!(call_in(&agent, bad, "1").await.says("a session's id"));
    }
    assert_eq!(
        column(&gateway.usage("session=chat+%221%22").await, "status"),
        json!(["error", "success"])
    );

    let turn = json!({"session_id": "chat \"1\"", "idempotency_key": "turn-1", "model": "m", "input_tokens": 900, "output_tokens": 40, "cost_cents": 0.1 + 0.2});
    let answers = join_all((0..10).map(|_| report(&gateway, &agent, turn.clone()))).await;
    assert!(
        answers
            .iter()
            .all(|answer| answer.0 == 200 && *answer == answers[0]),
        "{answers:?}"
    );
    for (change, status) in [
        (json!({"idempotency_key": "turn-2"}), 200),
        (json!({"input_tokens": 901}), 409),
        (json!({"input_tokens": -1}), 400),
        (json!({"model": null}), 400),
    ] {
        assert_eq!(
            report(&gateway, &agent, with(turn.clone(), change)).await.0,
            status
        );
    }
    assert_eq!(
        report(&gateway, &agent.with_key(&json!("wrong")), turn)
            .await
            .0,
        401
    );

    let [session] = &gateway.items("sessions?agent=bot").await[..] else {
        panic!("one session")
    };
    let sums = [
        "calls",
        "errors",
        "cost_cents",
        "input_tokens",
        "output_tokens",
        "model_cost_cents",
    ]
    .map(|key| &session[key]);
    assert_eq!(json!(sums), json!([2, 1, 2, 1_800, 80, 0.6]));
    assert_eq!(
        (
            gateway.items("compute-usage").await.len(),
            gateway.usage("").await.len(),
            gateway.balance().await
        ),
        (2, 5, "96".into())
    );
}

#[tokio::test]
async fn an_observer_reads_payloads_only_of_agents_that_opt_in() {
    let upstream = Upstream::start(|request| {
        answer(
            200,
            &[("content-type", "text/plain")],
            format!(
                "{:?} {}",
                request.headers()["authorization"],
                "é".repeat(9_000)
            ),
        )
    });
    let (gateway, upstream) = (Gateway::start().await, upstream.await);
    let quiet = gateway
        .connected(with(
            source(&upstream.url),
            json!({"auth": {"type": "bearer", "secret": "the-api-secret"}}),
        ))
        .await;
    let open = gateway
        .agent("open", json!({"tools": ["*"], "record_payloads": true}))
        .await;
    let observer = gateway
        .agent("observer", json!({"observability_enabled": true}))
        .await;
    assert_eq!(
        (observer.tools().await.len(), quiet.tools().await.len()),
        (4, 2)
    );
    call_in(&quiet, "a", "private").await;
    call_in(&open, "b", "first\0").await;
    call_in(&open, "b", "second").await;
    open.call("connection_api_get", json!({})).await;

    let look = async |tool: &str, arguments| {
        observer
            .call(&format!("agnt_observability_{tool}"), arguments)
            .await
    };
    let items = async |tool, arguments, key| {
        column(
            look(tool, arguments).await.json()["items"]
                .as_array()
                .unwrap(),
            key,
        )
    };
    assert_eq!(
        items("list_agents", json!({}), "agent").await,
        json!(["bot", "observer", "open"])
    );
    assert_eq!(
        items("list_sessions", json!({}), "session_id").await,
        json!(["b", "a"])
    );
    assert_eq!(
        items("list_sessions", json!({"agent": "bot"}), "session_id").await,
        json!(["a"])
    );
    assert_eq!(
        items("read_session", json!({"session_id": "a"}), "arguments").await,
        json!([null])
    );
    let page = look("read_session", json!({"session_id": "b", "limit": 1}))
        .await
        .json();
    let (call, result) = (&page["items"][0], text(&page["items"][0]["result"]));
    assert!(
        call["arguments"] == r#"{"id":"second"}"#
            && result.len() <= 8_192
            && result.ends_with("é…")
            && !result.contains("the-api-secret")
    );
    let rest = json!({"session_id": "b", "cursor": page["next_cursor"]});
    assert_eq!(
        items("read_session", rest, "arguments").await,
        json!([r#"{"id":"first\u0000"}"#])
    );
    assert_eq!(
        look("read_session", json!({"session_id": "c"}))
            .await
            .code(),
        "NOT_FOUND"
    );
    assert_eq!(
        look("list_sessions", json!({"cursor": "x"})).await.code(),
        "INVALID_ARGUMENTS"
    );
    let stats = look("tool_stats", json!({"agent": "open"})).await.json()["items"][0].take();
    assert_eq!(
        json!([stats["tool_name"], stats["calls"], stats["errors"]]),
        json!(["connection_api_get", 3, 1])
    );
    assert!(stats["p50_ms_at_most"].as_u64().unwrap() <= stats["p95_ms_at_most"].as_u64().unwrap());
}
