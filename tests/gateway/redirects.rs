//! No redirect, renewed token or broken connection makes a write happen twice, or somewhere else.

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
async fn a_write_is_repeated_at_the_new_location_only_after_307_or_308() {
    let upstream = Upstream::start(|request| {
        let status = request.uri().path().strip_prefix("/items/");
        match status {
            Some(status) => respond(status.parse().unwrap(), &[("location", "/items")], ""),
            None => respond(200, &[], ""),
        }
    })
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
                upstream.request_lines()[before + 1..],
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
        "/token" => {
            let number = tokens.fetch_add(1, SeqCst);
            let body = json!({"access_token": format!("token-{number}")});
            respond(200, &[], body.to_string())
        }
        "/items/1" => respond(303, &[("location", "/outcome")], ""),
        "/items/2" => respond(303, &[("location", "/broken")], ""),
        "/broken" => respond(500, &[], ""),
        _ if request.headers()["authorization"] == "Bearer token-0" => respond(401, &[], ""),
        _ => respond(200, &[], "created"),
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
        upstream.request_lines(),
        [
            "POST /token",
            "POST /items/1",
            "GET /outcome",
            "POST /token",
            "GET /outcome"
        ]
    );
    let outcome = write(&agent, "post", "2").await;
    assert!(outcome.error_contains("accepted the request, so do not repeat it"));
}

#[tokio::test]
async fn no_write_is_sent_again_after_its_connection_breaks() {
    let upstream = FlakyUpstream::never_responding().await;
    let gateway = Gateway::start().await;
    let agent = gateway.connected(writable(&upstream.url)).await;
    for method in WRITES {
        let outcome = write(&agent, method, "1").await;
        assert!(outcome.error_contains("may have acted"), "{method}");
    }
    assert_eq!(upstream.count(), WRITES.len());
}
