//! No redirect, renewed token or broken connection makes a write happen twice, or somewhere else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::support::*;

const WRITES: [&str; 4] = ["delete", "put", "patch", "post"];

fn writable(url: &str) -> Value {
    let item = Value::from_iter(WRITES.map(|method| (method, json!({ "operationId": method }))));
    source_of(url, json!({"/items/{id}": item}))
}

async fn write(agent: &Agent, method: &str, id: &str) -> Outcome {
    agent
        .call(&format!("connection_api_{method}"), json!({ "id": id }))
        .await
}

#[tokio::test]
async fn a_write_is_sent_on_only_after_307_or_308() {
    let upstream = Upstream::start(
        |request| match request.uri().path().strip_prefix("/items/") {
            Some(status) => answer(status.parse().unwrap(), &[("location", "/items")], ""),
            None => answer(200, &[], ""),
        },
    )
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(writable(&upstream.url)).await;
    for method in WRITES {
        let verb = method.to_uppercase();
        for (status, next) in [
            ("301", None),
            ("302", None),
            ("303", Some("GET")),
            ("307", Some(&*verb)),
            ("308", Some(&verb)),
        ] {
            let before = upstream.count();
            assert_eq!(
                write(&agent, method, status).await.is_success(),
                next.is_some(),
                "{method} {status}"
            );
            let followed = Vec::from_iter(next.map(|next| format!("{next} /items")));
            assert_eq!(
                upstream.lines()[before + 1..],
                followed,
                "{method} {status}"
            );
        }
    }
}

#[tokio::test]
async fn a_401_after_a_303_repeats_only_the_refused_hop() {
    let tokens = AtomicUsize::new(0);
    let upstream = Upstream::start(move |request| match request.uri().path() {
        "/token" => answer(
            200,
            &[],
            json!({"access_token": format!("token-{}", tokens.fetch_add(1, SeqCst))}).to_string(),
        ),
        "/items/1" => answer(303, &[("location", "/outcome")], ""),
        "/items/2" => answer(303, &[("location", "/broken")], ""),
        "/broken" => answer(500, &[], ""),
        _ if request.headers()["authorization"] == "Bearer token-0" => answer(401, &[], ""),
        _ => answer(200, &[], "created"),
    })
    .await;
    let token_url = format!("{}/token", upstream.url);
    let auth = json!({"type": "oauth2", "flow": "client_credentials", "client_id": "a", "secret": "b", "token_url": token_url});
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(writable(&upstream.url), json!({ "auth": auth })))
        .await;
    assert_eq!(write(&agent, "post", "1").await.text(), "created");
    assert_eq!(
        upstream.lines(),
        [
            "POST /token",
            "POST /items/1",
            "GET /outcome",
            "POST /token",
            "GET /outcome"
        ]
    );
    assert!(
        write(&agent, "post", "2")
            .await
            .says("accepted the request, so do not repeat it")
    );
}

#[tokio::test]
async fn no_write_is_sent_again_after_its_connection_breaks() {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = Arc::clone(&count);
    let address = raw(move |mut stream| {
        let seen = Arc::clone(&seen);
        async move {
            read_head(&mut stream).await;
            seen.fetch_add(1, SeqCst);
        }
    })
    .await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(writable(&format!("http://{address}")))
        .await;
    for method in WRITES {
        assert!(
            write(&agent, method, "1").await.says("may have acted"),
            "{method}"
        );
    }
    assert_eq!(count.load(SeqCst), WRITES.len());
}
