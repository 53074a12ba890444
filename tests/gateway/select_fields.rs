//! `select` lets nothing through but the fields that it names.

use crate::support::*;

async fn selected(body: &'static str, media_type: &'static str, path: &str) -> String {
    let upstream =
        Upstream::start(move |_| respond(200, &[("content-type", media_type)], body)).await;
    let gateway = Gateway::start().await;
    let agent = gateway
        .connected(with(
            source(&upstream.url),
            json!({"overrides": {"get": {"select": [path]}}}),
        ))
        .await;
    agent.get_item("1").await.text().to_owned()
}

#[tokio::test]
async fn a_lone_surrogate_does_not_bypass_select() {
    assert_eq!(
        selected(
            r#"{"id":1,"bio":"cut \ud83d","ssn":"078"}"#,
            "application/json",
            "id"
        )
        .await,
        r#"{"id":1}"#
    );
}

#[tokio::test]
async fn an_unparsable_body_is_withheld() {
    for media_type in ["application/json", "application/octet-stream"] {
        let text = selected(r#"{"id":1,"ssn":"078""#, media_type, "id").await;
        assert!(text.contains("withheld"), "{text}");
        assert!(!text.contains("078"), "{text}");
    }
}

#[tokio::test]
async fn a_path_that_matches_nothing_says_so_and_names_the_fields() {
    assert_eq!(
        selected(r#"{"number":7,"title":"a"}"#, "application/json", "numbr").await,
        "The call succeeded, but this tool's `select` matched nothing. The result has the fields: number, title."
    );
}
