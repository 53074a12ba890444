//! Prompts, resources and Apps, and the notices that they have changed.

use super::server::*;
use crate::support::*;

const NOTE: &str = "toolgate://local/note://1";

async fn result(agent: &Agent, method: &str, params: Value) -> Value {
    let (_, mut response) = agent.rpc(method, params).await;
    assert!(response["result"].is_object(), "{response}");
    response["result"].take()
}

#[tokio::test]
async fn an_agent_has_only_the_prompts_and_resources_that_it_picks() {
    let picks = json!({"prompts": ["local_gr*"], "resources": ["local", "second"], "tools": ["local_link"]});
    let (gateway, plain) = deploy(
        json!({"env": {"NAME": "first"}}),
        json!({"tools": ["local_link"]}),
    )
    .await;
    gateway
        .admin(
            "PUT workspaces/acme/mcp-servers/second",
            server(json!({"env": {"NAME": "second", "MODE": "modern"}})),
        )
        .await;
    let agent = gateway.agent("reader", picks).await;
    let typos = json!({"prompts": ["lcoal_*"], "resources": ["lcoal"]});
    let warnings = gateway
        .admin("PUT workspaces/acme/agents/typist", typos)
        .await["warnings"]
        .to_string();
    assert!(
        warnings.contains("matches no prompt") && warnings.contains("is no MCP server"),
        "{warnings}"
    );
    let offers = async |agent| {
        Vec::from_iter(
            result(agent, "initialize", json!({})).await["capabilities"]
                .as_object()
                .unwrap()
                .keys()
                .cloned(),
        )
    };
    assert_eq!(offers(&plain).await, ["tools"]);
    assert_eq!(
        offers(&agent).await,
        ["tools", "prompts", "resources", "completions"]
    );
    assert_eq!(
        plain.rpc("resources/read", json!({ "uri": NOTE })).await.1["error"]["code"],
        -32601
    );

    let list = async |method, key, id| {
        column(
            result(&agent, method, json!({})).await[key]
                .as_array()
                .unwrap(),
            id,
        )
    };
    assert_eq!(
        list("prompts/list", "prompts", "name").await,
        json!(["local_greet"])
    );
    assert_eq!(
        list("resources/list", "resources", "uri").await,
        json!([NOTE, "toolgate://second/note://1"])
    );
    assert_eq!(
        list(
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate"
        )
        .await[0],
        "toolgate://local/note://{id}"
    );

    let prompt = result(
        &agent,
        "prompts/get",
        json!({"name": "local_greet", "arguments": {"who": "you"}}),
    )
    .await;
    assert_eq!(prompt["messages"][0]["content"]["text"], "greet you");
    assert_eq!(
        agent
            .rpc("prompts/get", json!({"name": "local_hidden"}))
            .await
            .1["error"]["code"],
        -32602
    );
    let uri = "toolgate://second/note://7";
    assert_eq!(
        result(&agent, "resources/read", json!({ "uri": uri })).await["contents"],
        json!([{"uri": uri, "text": "second has note://7"}])
    );
    let completing = json!({"ref": {"type": "ref/prompt", "name": "local_greet"}, "argument": {"name": "who", "value": ""}});
    assert_eq!(
        result(&agent, "completion/complete", completing).await["completion"]["values"],
        json!(["greet"])
    );

    let missing = json!({"uri": "toolgate://local/note://missing"});
    assert_eq!(
        agent.rpc("resources/read", missing.clone()).await.1["error"]["code"],
        -32002
    );
    let error = Messages::of(agent.modern_with("resources/read", missing.clone(), json!({})))
        .await
        .next()
        .await;
    assert_eq!(
        (&error["error"]["code"], &error["error"]["data"]),
        (&json!(-32602), &missing)
    );

    let link = async |agent: &Agent| {
        Messages::of(agent.modern_with("tools/call", json!({"name": "local_link"}), json!({})))
            .await
            .next()
            .await
    };
    assert_eq!(link(&agent).await["result"]["content"][0]["uri"], NOTE);
    assert_eq!(
        link(&plain).await["result"]["content"][0]["uri"],
        "note://1"
    );
    eventually("reads are logged", async || {
        json!(gateway.usage("").await)
            .to_string()
            .contains("second resources/read")
    })
    .await;
    // A resource's size has changed since it was first listed.
    assert_eq!(
        gateway
            .admin(&format!("POST {SERVER}/refresh"), Value::Null)
            .await["health"]["pending_changes"],
        0
    );
}

#[tokio::test]
async fn an_edit_on_another_replica_and_a_servers_own_notice_are_announced() {
    let (gateway, agent) = deploy(json!({"pinning": false}), json!({})).await;
    let other = Setup::on(&gateway.setup.database).start().await;
    let wanted = json!({"notifications": {"toolsListChanged": true}});
    let mut listening = Messages::of(agent.at(&other).modern_with(
        "subscriptions/listen",
        wanted,
        json!({}),
    ))
    .await;
    assert_eq!(
        listening.next().await["method"],
        "notifications/subscriptions/acknowledged"
    );
    let mut legacy = Messages::of(client().get(agent.at(&other).url).bearer_auth(&agent.key)).await;

    run(&agent, "add", json!({"name": "fresh"})).await;
    for stream in [&mut listening, &mut legacy] {
        assert_eq!(
            stream.next().await["method"],
            "notifications/tools/list_changed"
        );
    }
    assert!(
        agent
            .at(&other)
            .tools()
            .await
            .contains(&"local_fresh".to_owned())
    );
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"prompts": ["local_*"]}),
        )
        .await;
    assert_eq!(
        legacy.next().await["method"],
        "notifications/prompts/list_changed"
    );
    gateway
        .admin("DELETE workspaces/acme/agents/bot", Value::Null)
        .await;
    assert!(listening.next().await["result"].is_object());
    assert_eq!(listening.next().await, Value::Null);
}

#[tokio::test]
async fn a_subscription_passes_between_generations_and_outlasts_the_process() {
    for mode in ["legacy", "modern"] {
        let (_gateway, agent) = deploy(
            json!({"env": {"MODE": mode}}),
            json!({"resources": ["local"]}),
        )
        .await;
        let wanted =
            json!({"notifications": {"resourceSubscriptions": [NOTE, "toolgate://other/a"]}});
        let mut listening =
            Messages::of(agent.modern_with("subscriptions/listen", wanted, json!({}))).await;
        assert_eq!(
            listening.next().await["params"]["notifications"],
            json!({"resourceSubscriptions": [NOTE]})
        );
        let session = open_session(&agent, json!({})).await;
        let mut legacy = Messages::of(
            client()
                .get(&agent.url)
                .bearer_auth(&agent.key)
                .header("mcp-session-id", &session),
        )
        .await;
        let subscribe = agent.legacy(
            "resources/subscribe",
            json!({"uri": "toolgate://local/note://2"}),
        );
        assert!(
            Messages::of(subscribe.header("mcp-session-id", &session))
                .await
                .next()
                .await["result"]
                .is_object()
        );

        for _ in 0..2 {
            for (stream, uri) in [(&mut listening, "note://1"), (&mut legacy, "note://2")] {
                eventually("the server has it", async || {
                    run(&agent, "touch", json!({ "uri": uri })).await == true
                })
                .await;
                assert_eq!(
                    stream.next().await["params"]["uri"],
                    format!("toolgate://local/{uri}")
                );
            }
            agent.call("local_die", json!({"log": "log"})).await;
        }
    }
}

#[tokio::test]
async fn an_apps_page_is_readable_and_calls_its_servers_tools_by_their_own_names() {
    let (gateway, agent) = deploy(json!({}), json!({"tools": ["local_show", "local_press"]})).await;
    assert_eq!(agent.tools().await, ["local_show"]);
    let apps = json!({"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}});
    let listed = Messages::of(agent.modern_with("tools/list", json!({}), apps))
        .await
        .next()
        .await;
    let tool = |name: &str| {
        listed["result"]["tools"]
            .as_array()
            .unwrap()
            .iter()
            .find(|tool| tool["name"] == name)
            .unwrap()
            .clone()
    };
    assert_eq!(
        tool("local_press")["_meta"]["ui"]["visibility"],
        json!(["app"])
    );
    let page = &tool("local_show")["_meta"]["ui"]["resourceUri"];
    assert_eq!(page, "ui://toolgate/local/page");
    assert_eq!(
        result(&agent, "resources/read", json!({ "uri": page })).await["contents"][0]["text"],
        "None has ui://page"
    );
    assert_eq!(
        agent.rpc("resources/read", json!({ "uri": NOTE })).await.1["error"]["code"],
        -32002
    );
    assert_eq!(agent.call("press", json!({})).await.json(), "pressed");
    assert_eq!(
        agent.rpc("tools/call", json!({"name": "echo"})).await.1["error"]["code"],
        -32602
    );

    let minting = client()
        .post(agent.url.replace("/mcp", "/tokens"))
        .bearer_auth(&agent.key);
    let (_, minted) = read(
        minting
            .json(&json!({"tools": ["local_press"]}))
            .send()
            .await
            .unwrap(),
    )
    .await;
    let narrowed = agent.with_key(&minted["token"]);
    assert_eq!(
        narrowed
            .rpc("resources/read", json!({ "uri": page }))
            .await
            .1["error"]["code"],
        -32002
    );
    gateway
        .admin(
            "PATCH workspaces/acme/agents/bot",
            json!({"tool_search": true}),
        )
        .await;
    let apps = json!({"extensions": {"io.modelcontextprotocol/ui": {}}});
    let listed = Messages::of(agent.modern_with("tools/list", json!({}), apps))
        .await
        .next()
        .await;
    assert!(listed.to_string().contains("local_show"));
}
