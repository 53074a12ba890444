//! Escalations, config requests and the Builder's proposals.

use crate::support::*;

async fn deploy() -> (Gateway, Upstream, Agent, Agent) {
    let (gateway, upstream) = (Gateway::start().await, Upstream::ok().await);
    let api = with(
        source(&upstream.url),
        json!({"auth": {"type": "bearer", "secret": "the-api-secret"}}),
    );
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"connections": { "api": api }}),
        )
        .await;
    let agent = gateway
        .agent(
            "bot",
            json!({"tools": ["connection_api_get"], "always_ask": ["escalate_*"], "approval_wait_seconds": 0}),
        )
        .await;
    let builder = gateway.builder().await;
    (gateway, upstream, agent, builder)
}

async fn propose(builder: &Agent, patch: Value) -> Outcome {
    builder
        .call(
            "propose_agent_patch",
            json!({"agent": "bot", "patch": patch}),
        )
        .await
}

#[tokio::test]
async fn every_agent_has_the_free_tools_unless_it_excludes_them() {
    let (gateway, _upstream, agent, _) = deploy().await;
    assert_eq!(agent.all_tools().await[1..], ALWAYS);
    let bare = gateway
        .agent(
            "bare",
            json!({"exclude_tools": ["agnt_*"], "budget": {"cents_per_day": 0}}),
        )
        .await;
    assert_eq!(bare.all_tools().await, ["escalate_to_human"]);
    assert!(
        bare.call("escalate_to_human", json!({"question": "Why?"}))
            .await
            .is_success()
    );
    agent.get("1").await;
    agent.call("connection_api_get", json!({})).await;
    let recent = agent.call("agnt_usage_recent", json!({})).await.json();
    assert_eq!(
        column(recent["items"].as_array().unwrap(), "error_code"),
        json!(["INVALID_ARGUMENTS", null])
    );
}

#[tokio::test]
async fn a_person_answers_a_question_and_only_its_agent_reads_it() {
    let (gateway, ..) = deploy().await;
    let (agent, other) = (
        gateway.agent("asker", json!({})).await,
        gateway.agent("other", json!({})).await,
    );
    let ask = async |agent: &Agent, arguments| agent.call("escalate_to_human", arguments).await;
    let id = ask(
        &agent,
        json!({"question": "Refund\u{1b}[2J\nit?", "context": "Order 7"}),
    )
    .await
    .json()["escalation_id"]
        .take();
    let listed = gateway
        .cli(&["escalation", "list", "--workspace", "acme"])
        .await
        .unwrap();
    assert!(
        listed.lines().count() == 2 && listed.ends_with("asker asks: Refund\u{fffd}[2J it?\n"),
        "{listed}"
    );
    assert!(
        gateway
            .cli(&["escalation", "show", text(&id), "--workspace", "acme"])
            .await
            .unwrap()
            .contains("Order 7")
    );
    assert_eq!(
        gateway
            .ask(
                &format!("POST workspaces/acme/escalations/{}/answer", text(&id)),
                json!({})
            )
            .await
            .0,
        400
    );
    let answer = [
        "escalation",
        "answer",
        text(&id),
        "Yes, half",
        "--workspace",
        "acme",
    ];
    gateway.cli(&answer).await.unwrap();
    assert!(
        gateway
            .cli(&answer)
            .await
            .unwrap_err()
            .contains("already decided, by operator")
    );
    let by_id = json!({ "escalation_id": id });
    assert_eq!(
        ask(&agent, by_id.clone()).await.json(),
        json!({"escalation_id": id, "status": "answered", "answer": "Yes, half"})
    );
    assert_eq!(
        [
            ask(&other, by_id).await.code(),
            ask(&agent, json!({})).await.code()
        ],
        ["NOT_FOUND", "INVALID_ARGUMENTS"]
    );
}

#[tokio::test]
async fn a_proposal_shows_its_effect_and_has_none_until_it_is_accepted() {
    let (gateway, _upstream, agent, builder) = deploy().await;
    let patch = json!({"tools": ["*_post", "nothing_*"], "always_ask": null, "budget": {"cents_per_day": 1.5}});
    let (mut proposal, rival) = (
        propose(&builder, patch).await.json(),
        propose(&builder, json!({"enabled": false})).await.json(),
    );
    let (id, rival) = (proposal["proposal_id"].take(), text(&rival["proposal_id"]));
    let effect = json!({
        "proposal_id": null, "status": "pending", "tools_added": ["connection_api_post"], "tools_removed": ["connection_api_get"],
        "approvals_lifted": ["escalate_to_human"], "warnings": ["`nothing_*` matches no tool"],
    });
    assert_eq!(
        (proposal, agent.tools().await),
        (effect, vec!["connection_api_get".to_owned()])
    );

    // A new key is no change to the agent.
    gateway
        .admin(
            "POST workspaces/acme/keys",
            json!({"scope": "agent", "agent": "bot"}),
        )
        .await;
    gateway
        .cli(&["proposal", "accept", text(&id), "--workspace", "acme"])
        .await
        .unwrap();
    assert_eq!(agent.tools().await, ["connection_api_post"]);
    assert_eq!(
        gateway
            .admin("POST apply", gateway.show("export").await)
            .await["changes"],
        json!([])
    );
    let conflict = gateway
        .cli(&["proposal", "accept", rival, "--workspace", "acme"])
        .await
        .unwrap_err();
    assert!(
        conflict.contains("has changed since") && conflict.contains("CONFLICT"),
        "{conflict}"
    );
    gateway
        .cli(&[
            "proposal",
            "reject",
            rival,
            "--reason",
            "stale",
            "--workspace",
            "acme",
        ])
        .await
        .unwrap();
    assert_eq!(
        builder
            .call("list_proposals", json!({"status": "rejected"}))
            .await
            .json()["items"][0]["reason"],
        "stale"
    );

    for (patch, cause) in [
        (json!({"tool": ["x"]}), "patch.tool: unknown key"),
        (json!({"approval_wait_seconds": 46}), "0 to 45"),
        (json!({"enabled": true}), "changes nothing"),
    ] {
        assert!(propose(&builder, patch).await.says(cause), "{cause}");
    }
    assert_eq!(gateway.items("proposals").await.len(), 2);
}

#[tokio::test]
async fn the_builder_sees_every_tool_but_no_secret_and_can_call_or_decide_nothing() {
    let (gateway, upstream, agent, builder) = deploy().await;
    gateway
        .admin(
            "PUT workspaces/acme/connections/late",
            source(&upstream.url),
        )
        .await;
    gateway
        .admin(
            "PUT workspaces/acme/agents/bot",
            json!({"tools": ["connection_api_*"]}),
        )
        .await;
    agent.get("1").await;
    let request = agent
        .call(
            "agnt_request_config_change",
            json!({"request": "Let me write"}),
        )
        .await
        .json()["request_id"]
        .take();
    let read = async |name, arguments| builder.call(name, arguments).await.json();
    let seen = [
        read("list_agents", json!({})).await,
        read("get_agent", json!({"agent": "bot"})).await,
        read("search_tools", json!({"query": "connection_late_post"})).await,
        read("list_unused_tools", json!({"agent": "bot"})).await,
        read("list_config_requests", json!({})).await,
    ];
    let found = json!([
        seen[0]["items"][0]["agent"],
        seen[1]["config"]["tools"],
        seen[2]["tools"][0]["name"],
        seen[3]["unused"],
        seen[4]["items"][0]["id"]
    ]);
    assert_eq!(
        found,
        json!([
            "bot",
            ["connection_api_*"],
            "connection_late_post",
            ["connection_api_post"],
            request
        ])
    );
    assert!(!json!(seen).to_string().contains("the-api-secret"));

    assert_eq!(
        builder
            .rpc("tools/call", json!({"name": "connection_api_get"}))
            .await
            .1["error"]["code"],
        -32602
    );
    let accept = format!(
        "POST workspaces/acme/config-requests/{}/accept",
        text(&request)
    );
    assert_eq!(
        gateway.ask_as(&builder.key, &accept, Value::Null).await.0,
        401
    );
    assert_eq!(
        [
            agent.with_key(&json!(builder.key)).status().await,
            builder.with_key(&json!(agent.key)).status().await
        ],
        [401, 401]
    );
    gateway
        .cli(&[
            "request",
            "reject",
            text(&request),
            "--reason",
            "no",
            "--workspace",
            "acme",
        ])
        .await
        .unwrap();
    assert_eq!(
        agent
            .call(
                "agnt_request_config_change",
                json!({ "request_id": request })
            )
            .await
            .json()["reason"],
        "no"
    );

    let second = gateway
        .cli(&["key", "add", "--builder", "--workspace", "acme"])
        .await
        .unwrap();
    gateway
        .admin(
            &format!("DELETE workspaces/acme/keys/{}", builder.id),
            Value::Null,
        )
        .await;
    assert_eq!(
        [
            builder.status().await,
            builder.with_key(&json!(second.trim())).status().await
        ],
        [401, 200]
    );
}
