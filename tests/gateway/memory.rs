//! Memory, with a made-up embedder. `tests/e2e/run rank-memories` measures a real one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

async fn memory(agent: &Agent, tool: &str, arguments: Value) -> Outcome {
    agent.call(&format!("agnt_memory_{tool}"), arguments).await
}

async fn contents(agent: &Agent, tool: &str, arguments: Value) -> Value {
    column(
        memory(agent, tool, arguments).await.json()["items"]
            .as_array()
            .unwrap(),
        "content",
    )
}

/// Each dimension is a topic. It refuses a text that holds "poison".
async fn embedder(is_up: Arc<AtomicBool>) -> Upstream {
    Upstream::start(move |request| {
        let asked: Value = serde_json::from_slice(request.body()).unwrap();
        let vector = |input: &str| {
            let topics = [["dog", "pet"], ["flight", "travel"], ["tea", "drink"]]
                .map(|words| f64::from(words.iter().any(|word| input.contains(word))));
            [&topics[..], &[0.1], &vec![0.0; text(&asked["model"]).len()]].concat()
        };
        let data = asked["input"]
            .as_array()
            .unwrap()
            .iter()
            .enumerate()
            .rev()
            .map(|(index, input)| json!({"index": index, "embedding": vector(text(input))}));
        let is_allowed = request.uri().path() == "/v1/embeddings"
            && request.headers()["authorization"] == "Bearer embed-key";
        let status = if asked.to_string().contains("poison") {
            400
        } else if is_allowed && is_up.load(Relaxed) {
            200
        } else {
            503
        };
        answer(
            status,
            &[],
            json!({"data": Value::from_iter(data)}).to_string(),
        )
    })
    .await
}

fn using(setup: Setup, embedder: &Upstream, model: &str) -> Setup {
    let setup = setup.variable("TOOLGATE_EMBEDDINGS_URL", format!("{}/v1", embedder.url));
    setup
        .variable("TOOLGATE_EMBEDDINGS_MODEL", model)
        .variable("TOOLGATE_EMBEDDINGS_KEY", "embed-key")
}

#[tokio::test]
async fn an_agent_keeps_finds_and_forgets_its_own_memories() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let (agent, other) = (
        gateway.agent("bot", json!({})).await,
        gateway
            .agent("other", json!({"memory_enabled": true}))
            .await,
    );
    assert_eq!(
        gateway
            .builder()
            .await
            .call("enable_agent_memory", json!({"agent": "bot"}))
            .await
            .json()["search"],
        "full_text"
    );
    assert_eq!(
        json!([
            agent.tools().await.len(),
            gateway.items("audit").await[0]["actor"]
        ]),
        json!([6, "builder"])
    );

    let store = json!([
        {"content": "Zoë lives in Oslo", "key": "home", "entities": ["Zoë"], "tags": ["Profile"]},
        {"content": "The invoices are paid monthly\0"},
        {"content": "Zoë's order is late", "entities": ["ZOË", "Acme"]},
    ]);
    let ids = memory(&agent, "commit", json!({ "store": store }))
        .await
        .json()["stored"]
        .take();
    let moved = json!({"content": "Zoë lives in Bergen", "key": "home", "entities": ["zoë"], "tags": ["profile"]});
    assert_eq!(memory(&agent, "remember", moved).await.json()["id"], ids[0]);
    assert_eq!(
        contents(&agent, "recall", json!({"key": "home"})).await,
        json!(["Zoë lives in Bergen"])
    );
    assert_eq!(
        contents(&agent, "recall", json!({"tags": ["PROFILE"]})).await,
        json!(["Zoë lives in Bergen"])
    );
    let cursor = memory(
        &agent,
        "recall_entity",
        json!({"entity": "Zoë", "limit": 1}),
    )
    .await
    .json()["next_cursor"]
        .take();
    assert_eq!(
        contents(
            &agent,
            "recall_entity",
            json!({"entity": "zoë", "cursor": cursor})
        )
        .await,
        json!(["Zoë's order is late"])
    );
    let found = memory(
        &agent,
        "search",
        json!({"query": "where does ZOË live? & | ! '"}),
    )
    .await
    .json();
    assert!(
        found["mode"] == "full_text"
            && found["note"].is_string()
            && found["items"][0]["key"] == "home",
        "{found}"
    );
    assert_eq!(
        contents(&agent, "search", json!({"query": "the"})).await,
        json!([])
    );

    for (tool, arguments) in [
        ("recall", json!({})),
        ("search", json!({"query": "Zoë"})),
        ("recall_entity", json!({"entity": "zoë"})),
    ] {
        assert_eq!(contents(&other, tool, arguments).await, json!([]));
    }
    assert_eq!(
        memory(&other, "forget", json!({"id": ids[0]})).await.code(),
        "NOT_FOUND"
    );
    let half = json!({"store": [{"content": "New"}], "retire": ["home", "nothing"]});
    assert!(memory(&agent, "commit", half).await.says("`nothing`"));
    memory(&agent, "forget", json!({"id": ids[1]})).await.json();
    assert_eq!(
        contents(&agent, "recall", json!({})).await,
        json!(["Zoë lives in Bergen", "Zoë's order is late"])
    );

    memory(&other, "remember", json!({"content": "Mine"}))
        .await
        .json();
    gateway
        .admin("DELETE workspaces/acme/agents/bot?purge", Value::Null)
        .await;
    let name = format!(
        "/tg_{}?",
        text(&gateway.show("workspaces/acme").await["id"]).replace('-', "")
    );
    let inside = Database {
        url: gateway.setup.database.url.replace(
            &format!(
                "/{}?",
                gateway.setup.database.text("current_database()").await
            ),
            &name,
        ),
    };
    eventually("its memories are deleted", async || {
        inside.count("toolgate_memory.agent_memories").await == 1
    })
    .await;
}

#[tokio::test]
async fn vectors_that_an_outage_or_another_model_leaves_missing_are_filled_in() {
    let is_up = Arc::new(AtomicBool::new(true));
    let embedder = embedder(Arc::clone(&is_up)).await;
    let gateway = using(Setup::new().await, &embedder, "m").start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let store = json!([{"content": "Her dog is Rex"}, {"content": "The flight is AB123"}, {"content": "The flight is CD456"}]);
    memory(&agent, "commit", json!({ "store": store }))
        .await
        .json();
    let best = async |agent: &Agent, query| {
        contents(agent, "search", json!({"query": query, "limit": 1})).await[0].clone()
    };
    assert_eq!(
        [
            best(&agent, "pet").await,
            best(&agent, "travel ab123").await
        ],
        ["Her dog is Rex", "The flight is AB123"]
    );

    is_up.store(false, Relaxed);
    memory(
        &agent,
        "commit",
        json!({"store": [{"content": "poison"}, {"content": "She likes green tea"}]}),
    )
    .await
    .json();
    let found = memory(&agent, "search", json!({"query": "green"}))
        .await
        .json();
    assert!(
        text(&found["note"]).contains("unreachable")
            && found["items"][0]["content"] == "She likes green tea",
        "{found}"
    );
    is_up.store(true, Relaxed);
    eventually("it is found by meaning", async || {
        best(&agent, "drink").await == "She likes green tea"
    })
    .await;
    assert_eq!(best(&agent, "poisons").await, "poison");

    let gateway = using(gateway.stop(), &embedder, "wider").start().await;
    eventually("all are embedded anew", async || {
        best(&agent.at(&gateway), "pet").await == "Her dog is Rex"
    })
    .await;
}
