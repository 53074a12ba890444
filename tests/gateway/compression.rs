//! Large lists and configs, for clients that accept gzip.

use std::io::Read;

use reqwest::RequestBuilder;

use crate::support::*;

/// Asks until the answer is compressed. Every answer on the way must hold what the plain one does.
async fn comes_compressed(ask: impl Fn() -> RequestBuilder) {
    let plain = ask()
        .header("accept-encoding", "br, gzip;q=0")
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    eventually("the answer is compressed", async || {
        let answer = ask()
            .header("accept-encoding", "br, GZip")
            .send()
            .await
            .unwrap();
        let is_compressed = answer
            .headers()
            .get("content-encoding")
            .is_some_and(|coding| coding == "gzip");
        let (body, mut text) = (answer.bytes().await.unwrap(), String::new());
        match is_compressed {
            true => flate2::read::GzDecoder::new(&body[..])
                .read_to_string(&mut text)
                .unwrap(),
            false => (&body[..]).read_to_string(&mut text).unwrap(),
        };
        assert_eq!(text, plain);
        is_compressed && body.len() < plain.len() / 2
    })
    .await;
    assert_eq!(ask().send().await.unwrap().text().await.unwrap(), plain);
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
            comes_compressed(|| {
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
async fn a_large_config_is_compressed_and_either_forms_tag_is_fresh() {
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
        comes_compressed(|| poll(path)).await;
    }
    let tag = poll("/a").send().await.unwrap().headers()["etag"]
        .to_str()
        .unwrap()
        .to_owned();
    let tags = [("identity", tag.clone()), ("gzip", format!("W/{tag}"))];
    for (coding, own) in &tags {
        for (_, held) in &tags {
            let answer = poll("/a")
                .header("accept-encoding", *coding)
                .header("if-none-match", held)
                .send()
                .await
                .unwrap();
            let header = |name| {
                answer
                    .headers()
                    .get(name)
                    .map(|value| value.to_str().unwrap())
            };
            let got = (
                answer.status().as_u16(),
                header("etag"),
                header("vary"),
                header("content-encoding"),
            );
            assert_eq!(got, (304, Some(&**own), Some("Accept-Encoding"), None));
        }
    }
    assert!(
        !poll("/")
            .header("accept-encoding", "gzip")
            .send()
            .await
            .unwrap()
            .headers()
            .contains_key("vary")
    );
}
