//! Agents' memories, with a mock embedder. `tests/e2e/run rank-memories` measures the real model.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

async fn call_memory_tool(agent: &Agent, tool: &str, arguments: Value) -> Outcome {
    agent.call(&format!("agnt_memory_{tool}"), arguments).await
}

async fn contents(agent: &Agent, tool: &str, arguments: Value) -> Value {
    let result = call_memory_tool(agent, tool, arguments).await.json();
    column(result["items"].as_array().unwrap(), "content")
}

/// A mock embedder, in whose vectors each dimension stands for a topic. It refuses a text that contains "poison", and
/// fails on one that contains "crash" or has over 1,000 bytes.
pub async fn embedder(is_up: Arc<AtomicBool>) -> Upstream {
    Upstream::start(move |request| {
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        let vector = |input: &str| {
            let topics = [["dog", "pet"], ["flight", "travel"], ["tea", "drink"]]
                .map(|words| f64::from(words.iter().any(|word| input.contains(word))));
            [&topics[..], &[0.1], &vec![0.0; text(&body["model"]).len()]].concat()
        };
        let data = body["input"]
            .as_array()
            .unwrap()
            .iter()
            .enumerate()
            .rev()
            .map(|(index, input)| json!({"index": index, "embedding": vector(text(input))}));
        let is_allowed = request.uri().path() == "/v1/embeddings"
            && request.headers()["authorization"] == "Bearer embed-key";
        let mut inputs = body["input"].as_array().unwrap().iter().map(text);
        let status = if body.to_string().contains("poison") {
            400
        } else if inputs.any(|input| input.len() > 1_000 || input.contains("crash")) {
            500
        } else if is_allowed && is_up.load(Relaxed) {
            200
        } else {
            503
        };
        respond(
            status,
            &[],
            json!({"data": Value::from_iter(data)}).to_string(),
        )
    })
    .await
}

pub fn with_embedder(setup: Setup, embedder: &Upstream, model: &str) -> Setup {
    let setup = setup.variable("TOOLGATE_EMBEDDINGS_URL", format!("{}/v1", embedder.url));
    setup
        .variable("TOOLGATE_EMBEDDINGS_MODEL", model)
        .variable("TOOLGATE_EMBEDDINGS_KEY", "embed-key")
}

#[tokio::test]
async fn an_agent_keeps_finds_and_forgets_its_own_memories() {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({})).await;
    let other = gateway
        .agent("other", json!({"memory_enabled": true}))
        .await;
    let builder = gateway.builder().await;
    let enabled = builder
        .call("enable_agent_memory", json!({"agent": "bot"}))
        .await;
    assert_eq!(enabled.json()["search"], "full_text");
    assert_eq!(agent.tools().await.len(), 6);
    assert_eq!(gateway.items("audit").await[0]["actor"], "builder");

    let store = json!([
        {"content": "Zoë lives in Oslo", "key": "home", "entities": ["Zoë"], "tags": ["Profile"]},
        {"content": "The invoices are paid monthly\0"},
        {"content": "Zoë's order is late", "entities": ["ZOË", "Acme"]},
    ]);
    let ids = call_memory_tool(&agent, "commit", json!({ "store": store }))
        .await
        .json()["stored"]
        .take();
    let moved = json!({"content": "Zoë lives in Bergen", "key": "home", "entities": ["zoë"], "tags": ["profile"]});
    assert_eq!(
        call_memory_tool(&agent, "remember", moved).await.json()["id"],
        ids[0]
    );
    assert_eq!(
        contents(&agent, "recall", json!({"key": "home"})).await,
        json!(["Zoë lives in Bergen"])
    );
    assert_eq!(
        contents(&agent, "recall", json!({"tags": ["PROFILE"]})).await,
        json!(["Zoë lives in Bergen"])
    );
    let cursor = call_memory_tool(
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
    let found = call_memory_tool(
        &agent,
        "search",
        json!({"query": "where does ZOË live? & | ! '"}),
    )
    .await
    .json();
    assert_eq!(found["mode"], "full_text", "{found}");
    assert!(found["note"].is_string(), "{found}");
    assert_eq!(found["items"][0]["key"], "home", "{found}");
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
    let outcome = call_memory_tool(&other, "forget", json!({"id": ids[0]})).await;
    assert_eq!(outcome.error_code(), "NOT_FOUND");
    let half = json!({"store": [{"content": "New"}], "retire": ["home", "nothing"]});
    let outcome = call_memory_tool(&agent, "commit", half).await;
    assert!(outcome.error_contains("`nothing`"));
    call_memory_tool(&agent, "forget", json!({"id": ids[1]}))
        .await
        .assert_success();
    assert_eq!(
        contents(&agent, "recall", json!({})).await,
        json!(["Zoë lives in Bergen", "Zoë's order is late"])
    );

    call_memory_tool(&other, "remember", json!({"content": "Mine"}))
        .await
        .assert_success();
    gateway
        .admin("DELETE workspaces/acme/agents/bot?purge", Value::Null)
        .await;
    let workspace = gateway.show("workspaces/acme").await;
    let workspace_path = format!("/tg_{}?", text(&workspace["id"]).replace('-', ""));
    let main_database = &gateway.setup.database;
    let main_path = format!("/{}?", main_database.text("current_database()").await);
    let workspace_database = Database {
        url: main_database.url.replace(&main_path, &workspace_path),
    };
    eventually("the purged agent's memories are deleted", async || {
        workspace_database
            .count("toolgate_memory.agent_memories")
            .await
            == 1
    })
    .await;
}

#[tokio::test]
async fn embeddings_are_backfilled_after_an_outage_or_a_change_of_model() {
    let is_up = Arc::new(AtomicBool::new(true));
    let embedder = embedder(Arc::clone(&is_up)).await;
    let gateway = with_embedder(Setup::new().await, &embedder, "m")
        .start()
        .await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let store = json!([{"content": "Her dog is Rex"}, {"content": "The flight is AB123"}, {"content": "The flight is CD456"}]);
    call_memory_tool(&agent, "commit", json!({ "store": store }))
        .await
        .assert_success();
    let best = async |agent: &Agent, query| {
        contents(agent, "search", json!({"query": query, "limit": 1})).await[0].clone()
    };
    assert_eq!(best(&agent, "pet").await, "Her dog is Rex");
    assert_eq!(best(&agent, "travel ab123").await, "The flight is AB123");

    is_up.store(false, Relaxed);
    call_memory_tool(
        &agent,
        "commit",
        json!({"store": [{"content": "poison"}, {"content": "She likes green tea"}]}),
    )
    .await
    .assert_success();
    let found = call_memory_tool(&agent, "search", json!({"query": "green"}))
        .await
        .json();
    assert!(text(&found["note"]).contains("unreachable"), "{found}");
    assert_eq!(
        found["items"][0]["content"], "She likes green tea",
        "{found}"
    );
    is_up.store(true, Relaxed);
    eventually("it is found by meaning", async || {
        best(&agent, "drink").await == "She likes green tea"
    })
    .await;
    assert_eq!(best(&agent, "poisons").await, "poison");

    let gateway = with_embedder(gateway.stop(), &embedder, "wider")
        .start()
        .await;
    eventually("all are embedded anew", async || {
        best(&agent.at(&gateway), "pet").await == "Her dog is Rex"
    })
    .await;
}

#[tokio::test]
async fn a_text_that_the_embedder_fails_on_costs_only_itself_and_a_long_one_is_shortened() {
    let embedder = embedder(Arc::new(AtomicBool::new(true))).await;
    let gateway = with_embedder(Setup::new().await, &embedder, "m")
        .start()
        .await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let long = format!("Her dog is Rex.{}", " And so on.".repeat(300));
    let store = json!([{"content": "crash"}, {"content": long}, {"content": "green tea"}]);
    call_memory_tool(&agent, "commit", json!({ "store": store }))
        .await
        .assert_success();
    for (query, expected) in [("pet", &*long), ("drink", "green tea")] {
        eventually("it is found by meaning", async || {
            contents(&agent, "search", json!({"query": query, "limit": 1})).await[0] == expected
        })
        .await;
    }
    eventually("the log has the reason", async || {
        gateway.output().contains("refuses a text")
    })
    .await;
    assert!(gateway.output().contains("only its start is embedded"));
    assert!(!gateway.output().contains("the embedder fails"));
}

#[tokio::test]
async fn a_batch_that_is_over_the_embedders_quota_is_made_smaller() {
    let embedder = Upstream::start(|request| {
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        let count = body["input"].as_array().unwrap().len();
        let data = vec![json!({"embedding": [1, 0]}); count];
        respond(
            if count > 2 { 429 } else { 200 },
            &[],
            json!({ "data": data }).to_string(),
        )
    })
    .await;
    let gateway = with_embedder(Setup::new().await, &embedder, "m")
        .start()
        .await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let store = Value::from_iter((0..4).map(|n| json!({"content": format!("fact {n}")})));
    call_memory_tool(&agent, "commit", json!({ "store": store }))
        .await
        .assert_success();
    embedder.wait_for_requests(3).await;
    let sizes = embedder.requests().into_iter().map(|request| {
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        body["input"].as_array().unwrap().len()
    });
    assert_eq!(Vec::from_iter(sizes), [4, 2, 2]);
    assert!(!gateway.output().contains("the embedder fails"));
}

#[tokio::test]
async fn a_text_that_takes_the_embedder_too_long_is_embedded_by_its_start() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let address = raw_upstream(|mut stream| async move {
        let head = read_head(&mut stream).await.to_lowercase();
        let length = head
            .split("content-length: ")
            .nth(1)
            .unwrap()
            .lines()
            .next();
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        stream.read_exact(&mut body).await.unwrap();
        if body.len() > 1_000 {
            return std::future::pending().await;
        }
        let data = r#"{"data":[{"embedding":[1,0]}]}"#;
        let head = format!(
            "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}",
            data.len()
        );
        stream
            .write_all(format!("{head}\r\n\r\n{data}").as_bytes())
            .await
            .unwrap();
    })
    .await;
    let url = format!("http://{address}");
    let flags = ["--embeddings-url", &url, "--embeddings-model", "m"];
    let gateway = Setup::new().await.flags(&flags).start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    let store = json!({"store": [{"content": "slow ".repeat(500)}]});
    call_memory_tool(&agent, "commit", store)
        .await
        .assert_success();
    // The backfill gives a text 30 seconds.
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
    eventually("it is found by meaning", async || {
        contents(&agent, "search", json!({"query": "other"})).await[0].is_string()
    })
    .await;
}

#[tokio::test]
async fn a_model_that_changes_its_dimensions_under_one_name_finds_old_memories_and_its_pause_is_kept()
 {
    let size = Arc::new(std::sync::atomic::AtomicUsize::new(2));
    let shared = Arc::clone(&size);
    let embedder = Upstream::start(move |_| match shared.load(Relaxed) {
        0 => respond(
            429,
            &[("retry-after", "50")],
            r#"{"error":{"code":"insufficient_quota"}}"#,
        ),
        size => respond(
            200,
            &[],
            json!({"data": [{"embedding": vec![1; size]}]}).to_string(),
        ),
    })
    .await;
    let gateway = with_embedder(Setup::new().await, &embedder, "m")
        .start()
        .await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    call_memory_tool(&agent, "commit", json!({"store": [{"content": "tea"}]}))
        .await
        .assert_success();
    let is_found = async || contents(&agent, "search", json!({"query": "other"})).await[0] == "tea";
    size.store(3, Relaxed);
    eventually("it is found by meaning", is_found).await;

    size.store(0, Relaxed);
    assert!(!is_found().await);
    let requests = embedder.count();
    // Longer than the pause after any other failure.
    tokio::time::sleep(std::time::Duration::from_millis(2_100)).await;
    assert!(!is_found().await);
    assert_eq!(embedder.count(), requests);
    assert!(gateway.output().contains("429 insufficient_quota"));
}

fn with_local_model(setup: Setup, hub: &Upstream) -> Setup {
    let cache = setup.folder.path().join("cache");
    setup
        .variable("TOOLGATE_NO_LOCAL_MODEL", "false")
        .variable("TOOLGATE_CACHE_DIR", cache.display())
        .variable("HF_ENDPOINT", &hub.url)
}

#[tokio::test]
async fn without_the_right_model_from_the_hub_words_are_matched_and_the_result_says_so() {
    for status in [200, 503] {
        let hub = Upstream::start(move |_| respond(status, &[], "another file")).await;
        let gateway = with_local_model(Setup::new().await, &hub).start().await;
        gateway.admin("PUT workspaces/acme", json!({})).await;
        assert_eq!(hub.count(), 0);
        let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
        call_memory_tool(&agent, "remember", json!({"content": "A dog barks"}))
            .await
            .assert_success();
        let found = call_memory_tool(&agent, "search", json!({"query": "dogs"}))
            .await
            .json();
        assert_eq!(found["items"][0]["content"], "A dog barks");
        assert!(
            text(&found["note"]).contains("could not be downloaded"),
            "{found}"
        );
        assert_eq!(
            hub.request_lines(),
            ["GET /sentence-transformers/all-MiniLM-L6-v2/resolve/main/vocab.txt"]
        );
        assert!(!gateway.setup.folder.path().join("cache").exists());
    }
}

#[tokio::test]
async fn an_embeddings_api_wins_over_the_model_and_a_folder_without_it_stops_the_start() {
    let hub = Upstream::ok().await;
    let api = embedder(Arc::new(AtomicBool::new(true))).await;
    let setup = with_local_model(Setup::new().await, &hub);
    let error = setup
        .clone()
        .variable("TOOLGATE_MODEL_DIR", setup.folder.path().display())
        .startup_error();
    assert!(error.contains("has no vocab.txt"), "{error}");

    let gateway = with_embedder(setup, &api, "small").start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let agent = gateway.agent("bot", json!({"memory_enabled": true})).await;
    assert_eq!(
        call_memory_tool(&agent, "search", json!({"query": "pet"}))
            .await
            .json()["mode"],
        "hybrid"
    );
    assert_eq!(hub.count(), 0);
}
