//! Large lists and configs, for clients that accept gzip.

use std::io::Read;

use reqwest::RequestBuilder;

use crate::support::*;

/// Repeats a request until its response is compressed. Every response must decode to the uncompressed body.
async fn assert_eventually_compressed(request: impl Fn() -> RequestBuilder) {
    let accepting = async |codings: &str| {
        request()
            .header("accept-encoding", codings)
            .send()
            .await
            .unwrap()
    };
    let plain = accepting("br, gzip;q=0").await.text().await.unwrap();
    eventually("the response is compressed", async || {
        let response = accepting("br, GZip").await;
        let coding = response.headers().get("content-encoding");
        let is_compressed = coding.is_some_and(|coding| coding == "gzip");
        let body = response.bytes().await.unwrap();
        let mut decoded = String::new();
        if is_compressed {
            let mut decoder = flate2::read::GzDecoder::new(&body[..]);
            decoder.read_to_string(&mut decoded).unwrap();
        } else {
            decoded = String::from_utf8(body.to_vec()).unwrap();
        }
        assert_eq!(decoded, plain);
        is_compressed && body.len() < plain.len() / 2
    })
    .await;
    assert_eq!(request().send().await.unwrap().text().await.unwrap(), plain);
}

#[tokio::test]
async fn a_large_list_is_compressed_with_each_callers_id_until_it_changes() {
    let gateway = Gateway::start().await;
    for memory_enabled in [true, false] {
        let config = json!({"memory_enabled": memory_enabled, "workspace_db": {"enabled": true}});
        gateway.admin("PUT workspaces/acme", json!({})).await;
        gateway
            .admin("PUT workspaces/acme/agents/bot", config)
            .await;
        let shown = gateway.show("workspaces/acme/agents/bot").await;
        let key = gateway
            .admin(
                "POST workspaces/acme/keys",
                json!({"scope": "agent", "agent": "bot"}),
            )
            .await;
        for id in [json!(1), json!("another")] {
            let list = json!({"jsonrpc": "2.0", "id": id, "method": "tools/list"});
            assert_eventually_compressed(|| {
                gateway
                    .client
                    .post(text(&shown["mcp_url"]))
                    .bearer_auth(text(&key["key"]))
                    .json(&list)
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_large_site_config_is_compressed_and_both_its_etags_revalidate() {
    let gateway = Gateway::start().await;
    let tool = |name: &str, path, len| json!({"name": name, "description": "Does", "path": path, "execute_js": format!("// {}", name.repeat(len))});
    let tools = [
        tool("a", "/a", 9_000),
        tool("b", "/b", 9_000),
        tool("small", "", 1),
    ];
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let site = gateway
        .admin("PUT workspaces/acme/sites/shop", json!({ "tools": tools }))
        .await;
    let poll = |path: &str| {
        gateway.client.get(format!(
            "{}/api/sites/{}/config?path={path}",
            gateway.url,
            text(&site["public_id"])
        ))
    };
    for path in ["/a", "/b"] {
        assert_eventually_compressed(|| poll(path)).await;
    }
    let tag = poll("/a").send().await.unwrap().headers()["etag"]
        .to_str()
        .unwrap()
        .to_owned();
    let tags = [("identity", tag.clone()), ("gzip", format!("W/{tag}"))];
    for (coding, expected_tag) in &tags {
        for (_, cached_tag) in &tags {
            let response = poll("/a")
                .header("accept-encoding", *coding)
                .header("if-none-match", cached_tag)
                .send()
                .await
                .unwrap();
            let header = |name| {
                response
                    .headers()
                    .get(name)
                    .map(|value| value.to_str().unwrap())
            };
            assert_eq!(response.status(), 304);
            assert_eq!(header("etag"), Some(expected_tag.as_str()));
            assert_eq!(header("vary"), Some("Accept-Encoding"));
            assert_eq!(header("content-encoding"), None);
        }
    }
    let small = poll("/")
        .header("accept-encoding", "gzip")
        .send()
        .await
        .unwrap();
    assert!(!small.headers().contains_key("vary"));
}
