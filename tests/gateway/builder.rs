//! The Builder and its proposals.

use crate::support::*;

async fn deploy() -> (Gateway, Upstream, Agent, Agent) {
    let gateway = Gateway::start().await;
    let upstream = Upstream::ok().await;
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
async fn a_proposal_shows_its_effect_and_has_none_until_it_is_accepted() {
    let (gateway, _upstream, agent, builder) = deploy().await;
    let patch = json!({"tools": ["*_post", "nothing_*"], "always_ask": null, "budget": {"cents_per_day": 1.5}});
    let mut proposal = propose(&builder, patch).await.json();
    let rival = propose(&builder, json!({"enabled": false})).await.json();
    let id = proposal["proposal_id"].take();
    let rival = text(&rival["proposal_id"]);
    let effect = json!({
        "proposal_id": null, "status": "pending", "tools_added": ["connection_api_post"],
        "tools_removed": ["agnt_call_result", "agnt_call_withdraw", "connection_api_get"],
        "approvals_lifted": ["escalate_to_human"], "warnings": ["`nothing_*` matches no tool"],
    });
    assert_eq!(proposal, effect);
    assert_eq!(
        agent.tools().await,
        [
            "connection_api_get",
            "agnt_call_result",
            "agnt_call_withdraw"
        ]
    );

    // Adding a key does not count as a change to the agent, so the proposal stays valid.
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
    let response = gateway
        .admin("POST apply", gateway.show("export").await)
        .await;
    assert_eq!(response["changes"], json!([]));
    let conflict = gateway
        .cli(&["proposal", "accept", rival, "--workspace", "acme"])
        .await
        .unwrap_err();
    assert!(conflict.contains("has changed since"), "{conflict}");
    assert!(conflict.contains("CONFLICT"), "{conflict}");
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
    let outcome = builder
        .call("list_proposals", json!({"status": "rejected"}))
        .await;
    assert_eq!(outcome.json()["items"][0]["reason"], "stale");

    for (patch, cause) in [
        (json!({"tool": ["x"]}), "patch.tool: unknown key"),
        (json!({"approval_wait_seconds": 46}), "0 to 45"),
        (json!({"enabled": true}), "changes nothing"),
    ] {
        assert!(
            propose(&builder, patch).await.error_contains(cause),
            "{cause}"
        );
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
    agent.get_item("1").await;
    let request = agent
        .call(
            "agnt_request_config_change",
            json!({"request": "Let me write"}),
        )
        .await
        .json()["request_id"]
        .take();
    let call = async |name, arguments| builder.call(name, arguments).await.json();
    let agents = call("list_agents", json!({})).await;
    assert_eq!(agents["items"][0]["agent"], "bot");
    let bot = call("get_agent", json!({"agent": "bot"})).await;
    assert_eq!(bot["config"]["tools"], json!(["connection_api_*"]));
    let found = call("search_tools", json!({"query": "connection_late_post"})).await;
    assert_eq!(found["tools"][0]["name"], "connection_late_post");
    let unused = call("list_unused_tools", json!({"agent": "bot"})).await;
    assert_eq!(unused["unused"], json!(["connection_api_post"]));
    let requests = call("list_config_requests", json!({})).await;
    assert_eq!(requests["items"][0]["id"], request);
    for result in [agents, bot, found, unused, requests] {
        assert!(!result.to_string().contains("the-api-secret"));
    }

    let (_, response) = builder
        .rpc("tools/call", json!({"name": "connection_api_get"}))
        .await;
    assert_eq!(response["error"]["code"], -32602);
    let accept = format!(
        "POST workspaces/acme/config-requests/{}/accept",
        text(&request)
    );
    assert_eq!(
        gateway
            .request_as(&builder.key, &accept, Value::Null)
            .await
            .0,
        401
    );
    assert_eq!(agent.with_key(&json!(builder.key)).ping_status().await, 401);
    assert_eq!(builder.with_key(&json!(agent.key)).ping_status().await, 401);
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
    let outcome = agent
        .call(
            "agnt_request_config_change",
            json!({ "request_id": request }),
        )
        .await;
    assert_eq!(outcome.json()["reason"], "no");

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
    assert_eq!(builder.ping_status().await, 401);
    assert_eq!(
        builder.with_key(&json!(second.trim())).ping_status().await,
        200
    );
}
