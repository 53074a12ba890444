//! Results that are escaped piece by piece as their client reads them.

use crate::support::*;

/// Its characters of several bytes fall across the ends of pieces. It ends with a byte that is not UTF-8.
fn long_body() -> Vec<u8> {
    let text = "{\"é\\😀\": \"\u{1}\t\n".repeat(40_000);
    [text.as_bytes(), b"\xff"].concat()
}

#[tokio::test]
async fn a_long_text_arrives_whole_alone_in_a_batch_and_in_http2() {
    let gateway = Gateway::start().await;
    let upstream = Upstream::start(|_| {
        respond(
            200,
            &[("content-type", "text/plain"), ("link", "<next>")],
            long_body(),
        )
    })
    .await;
    gateway.connected(source(&upstream.url)).await;
    let agent = gateway
        .agent(
            "recorded",
            json!({"tools": ["*"], "record_payloads": true, "max_result_kb": 16_384}),
        )
        .await;
    let expected = String::from_utf8_lossy(&long_body()).into_owned();
    let call = |id: u8| json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "connection_api_get", "arguments": {"id": "1"}}});
    let check = |response: &Value| {
        let content = &response["result"]["content"];
        assert!(content[0]["text"] == expected);
        assert!(text(&content[1]["text"]).contains("<next>"));
    };

    let http2 = plain_client().http2_prior_knowledge().build().unwrap();
    for client in [client(), http2] {
        let request = client
            .post(&agent.url)
            .bearer_auth(&agent.key)
            .json(&call(1));
        let response = request.send().await.unwrap();
        let announced = response.content_length();
        let body = response.bytes().await.unwrap();
        assert_eq!(announced, Some(body.len() as u64));
        check(&serde_json::from_slice(&body).unwrap());
    }
    let batch = agent.post().json(&[call(1), call(2)]);
    let (_, responses) = read(batch.send().await.unwrap()).await;
    check(&responses[0]);
    check(&responses[1]);

    let rows = gateway.usage("").await;
    let recorded = text(&rows[0]["metadata"]["result"]);
    assert!(
        recorded.contains(r#""text":"{\"é\\😀\": \"\u0001\t\n{"#),
        "{recorded}"
    );
    assert!(recorded.ends_with('…'));
}
