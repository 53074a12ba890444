//! Limits on the sizes and counts in a config.

use super::{KB, MB, admin_accepts, assert_limit, assert_limit_within, filler, numbered_object};
use crate::support::*;

#[tokio::test]
async fn each_kind_of_resource_is_limited_in_its_sizes_and_counts() {
    let gateway = Gateway::start().await;
    gateway.dba(json!({})).await;
    let put = async |path: &str, body| {
        admin_accepts(&gateway, &format!("PUT {path}?dry_run"), body).await
    };
    let api = |more| with(source("http://127.0.0.1:9"), more);
    let spec = |more| api(json!({"openapi": {"inline": with(json!({"openapi": "3.1.0"}), more)}}));
    assert_limit("a slug", 63, async |len| {
        put(&format!("agents/{}", filler(len)), json!({})).await
    })
    .await;
    assert_limit("patterns", 20_000, async |count| {
        put("agents/a", json!({"exclude_tools": vec!["agnt_*"; count]})).await
    })
    .await;
    let unmatched_patterns =
        |count| json!({"always_ask": Value::from_iter((0..count).map(|n| format!("later_{n}_*")))});
    assert_limit("patterns that match nothing", 100, async |count| {
        put("agents/a", unmatched_patterns(count)).await
    })
    .await;
    assert_limit("file patterns", 1_000, async |count| {
        put("agents/a", json!({"files": {"read": vec!["a"; count]}})).await
    })
    .await;
    let secret = |len| api(json!({"auth": {"type": "bearer", "secret": filler(len)}}));
    assert_limit("a secret", 16 * KB, async |len| {
        put("connections/a", secret(len)).await
    })
    .await;
    let has_its_tool = async |count: usize| {
        let parameters =
            Value::from_iter((0..count).map(|n| json!({"name": format!("p{n}"), "in": "query"})));
        let paths = json!({"/a": {"get": {"parameters": parameters}}, "/b": {"get": {}}});
        gateway
            .admin(
                "PUT workspaces/acme/connections/wide",
                spec(json!({ "paths": paths })),
            )
            .await;
        gateway.items("tools").await.len() == 2
    };
    assert_limit("parameters", 2_000, has_its_tool).await;
    let paths = |count| Value::from_iter((0..count).map(|n| (format!("/{n}"), json!({"get": {}}))));
    assert_limit("operations", 50_000, async |count| {
        put("connections/a", spec(json!({"paths": paths(count)}))).await
    })
    .await;

    let tool = |n: usize, more| {
        with(
            json!({"name": format!("t{n}"), "description": "d", "execute_js": "1"}),
            more,
        )
    };
    let site = async |count, more: Value| {
        put(
            "sites/a",
            json!({"tools": Value::from_iter((0..count).map(|n| tool(n, more.clone())))}),
        )
        .await
    };
    assert_limit("a site's tools", 1_000, async |count| {
        site(count, json!({})).await
    })
    .await;
    assert_limit("a script", 64 * KB, async |len| {
        site(1, json!({"execute_js": filler(len)})).await
    })
    .await;
    assert_limit("segments", 32, async |count| {
        site(1, json!({"path": "/a".repeat(count)})).await
    })
    .await;
    assert_limit_within("a site", 4 * MB, 64 * KB, async |len| {
        site(128, json!({"execute_js": filler(len / 128)})).await
    })
    .await;

    let code = |len: usize| format!("export default () => 1;{}", " ".repeat(len - 23));
    assert_limit("a skill", MB, async |len| {
        put("skills/a", json!({"description": "d", "source": code(len)})).await
    })
    .await;
    let list = |count| json!({"key_field": "n0", "fields": numbered_object(count, |_| json!("a"))});
    assert_limit("a list's fields", 500, async |count| {
        put("lead-lists/a", list(count)).await
    })
    .await;
}
