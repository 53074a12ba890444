//! Sessions, model usage and the observability tools.

use futures_util::future::join_all;

use crate::support::*;

async fn call_in_session(agent: &Agent, session: &str, id: &str) -> Outcome {
    let params = json!({"name": "connection_api_get", "arguments": { "id": id }, "_meta": {"toolgate/sessionId": session}});
    let (_, mut response) = agent.rpc("tools/call", params).await;
    Outcome(response["result"].take())
}

async fn report_model_usage(gateway: &Gateway, agent: &Agent, body: Value) -> (u16, Value) {
    let url = format!("{}/runtime/agents/{}/compute-usage", gateway.url, agent.id);
    let request = gateway.client.post(url).bearer_auth(&agent.key).json(&body);
    read(request.send().await.unwrap()).await
}

#[tokio::test]
async fn a_session_sums_its_calls_and_the_model_usage_that_is_reported_once() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
    let agent = gateway
        .connected(with(source(&upstream.url), json!({"cost_cents": 2})))
        .await;
    gateway.top_up(100).await;
    call_in_session(&agent, "chat \"1\"", "1").await;
    let by_header = agent
        .modern("tools/call", json!({"name": "connection_api_get"}))
        .header("Toolgate-Session-Id", "chat \"1\"");
    by_header.send().await.unwrap();
    agent.get_item("1").await;
    for bad in ["a\0", &"x".repeat(257)] {
        let outcome = call_in_session(&agent, bad, "1").await;
        assert!(outcome.error_contains("a session's id"));
    }
    assert_eq!(
        column(&gateway.usage("session=chat+%221%22").await, "status"),
        json!(["error", "success"])
    );

    let model_usage = json!({"session_id": "chat \"1\"", "idempotency_key": "turn-1", "model": "m", "input_tokens": 900, "output_tokens": 40, "cost_cents": 0.1 + 0.2});
    let responses =
        join_all((0..10).map(|_| report_model_usage(&gateway, &agent, model_usage.clone()))).await;
    for response in &responses {
        let (status, _) = response;
        assert_eq!(*status, 200, "{responses:?}");
        assert_eq!(*response, responses[0]);
    }
    for (change, status) in [
        (json!({"idempotency_key": "turn-2"}), 200),
        (json!({"input_tokens": 901}), 409),
        (json!({"input_tokens": -1}), 400),
        (json!({"model": null}), 400),
    ] {
        assert_eq!(
            report_model_usage(&gateway, &agent, with(model_usage.clone(), change))
                .await
                .0,
            status
        );
    }
    let (status, _) =
        report_model_usage(&gateway, &agent.with_key(&json!("wrong")), model_usage).await;
    assert_eq!(status, 401);

    let [session] = &gateway.items("sessions?agent=bot").await[..] else {
        panic!("one session")
    };
    assert_eq!(session["calls"], 2);
    assert_eq!(session["errors"], 1);
    assert_eq!(session["cost_cents"], 2);
    assert_eq!(session["input_tokens"], 1_800);
    assert_eq!(session["output_tokens"], 80);
    assert_eq!(session["model_cost_cents"], json!(0.6));
    assert_eq!(gateway.items("compute-usage").await.len(), 2);
    assert_eq!(gateway.usage("").await.len(), 5);
    assert_eq!(gateway.balance().await, "96");
}

#[tokio::test]
async fn an_observer_reads_payloads_only_of_agents_that_opt_in() {
    let upstream = Upstream::start(|request| {
        let authorization = &request.headers()["authorization"];
        let body = format!("{authorization:?} {}", "é".repeat(9_000));
        respond(200, &[("content-type", "text/plain")], body)
    })
    .await;
    let gateway = Gateway::start().await;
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
    assert_eq!(observer.tools().await.len(), 4);
    assert_eq!(quiet.tools().await.len(), 2);
    call_in_session(&quiet, "a", "private").await;
    call_in_session(&open, "b", "first\0").await;
    call_in_session(&open, "b", "second").await;
    open.call("connection_api_get", json!({})).await;

    let observe = async |tool: &str, arguments| {
        observer
            .call(&format!("agnt_observability_{tool}"), arguments)
            .await
    };
    let items = async |tool, arguments, key| {
        let result = observe(tool, arguments).await.json();
        column(result["items"].as_array().unwrap(), key)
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
    let page = observe("read_session", json!({"session_id": "b", "limit": 1}))
        .await
        .json();
    let call = &page["items"][0];
    let result = text(&page["items"][0]["result"]);
    assert_eq!(call["arguments"], r#"{"id":"second"}"#);
    assert!(result.len() <= 8_192);
    assert!(result.ends_with("é…"));
    assert!(!result.contains("the-api-secret"));
    let rest = json!({"session_id": "b", "cursor": page["next_cursor"]});
    assert_eq!(
        items("read_session", rest, "arguments").await,
        json!([r#"{"id":"first\u0000"}"#])
    );
    let outcome = observe("read_session", json!({"session_id": "c"})).await;
    assert_eq!(outcome.error_code(), "NOT_FOUND");
    let outcome = observe("list_sessions", json!({"cursor": "x"})).await;
    assert_eq!(outcome.error_code(), "INVALID_ARGUMENTS");
    let stats = observe("tool_stats", json!({"agent": "open"})).await.json()["items"][0].take();
    assert_eq!(stats["tool_name"], "connection_api_get");
    assert_eq!(stats["calls"], 3);
    assert_eq!(stats["errors"], 1);
    assert!(stats["p50_ms_at_most"].as_u64().unwrap() <= stats["p95_ms_at_most"].as_u64().unwrap());
}
