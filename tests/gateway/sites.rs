//! The site config endpoint, and the checks on saving a site.

use crate::support::*;

const PUT: &str = "PUT workspaces/acme/sites/shop";

fn tool(name: &str, more: Value) -> Value {
    with(
        json!({"name": name, "description": "Does it", "execute_js": "return 1"}),
        more,
    )
}

fn shop() -> Value {
    json!({
        "tools": [
            tool("searchProducts", json!({})),
            tool("addToCart", json!({"path": "/products/*", "exposed_to": ["https://partner.example"]})),
            tool("getReviews", json!({"path": "/café/**", "hints": {"read_only": false, "consequential": true}})),
            tool("hidden", json!({"enabled": false})),
        ],
        "form_tools": [{"name": "subscribe", "description": "Sign up", "selector": "form#news", "path": "/"}],
    })
}

/// Starts a gateway that has `site`. Returns it with the path of the site's config.
async fn start(site: Value) -> (Gateway, String) {
    let gateway = Gateway::start().await;
    gateway.admin("PUT workspaces/acme", json!({})).await;
    let created = gateway.admin(PUT, site).await;
    let path = format!("/api/sites/{}/config", text(&created["public_id"]));
    (gateway, path)
}

fn assert_public(response: &reqwest::Response, status: u16) {
    assert_eq!(response.status(), status);
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
    assert_eq!(
        response.headers()["access-control-expose-headers"],
        "ETag, Retry-After"
    );
}

#[tokio::test]
async fn a_path_gets_exactly_the_tools_whose_patterns_match() {
    let (gateway, config) = start(shop()).await;
    let (_, home) = read(gateway.get(&config).await).await;
    let expected = json!({
        "siteId": gateway.show("workspaces/acme/sites/shop").await["id"],
        "tools": [{
            "id": home["tools"][0]["id"], "name": "searchProducts", "description": "Does it", "inputSchema": {"type": "object", "properties": {}},
            "executeJs": "return 1", "exposedTo": [], "title": "Search products", "annotations": {"readOnlyHint": true},
        }],
        "formTools": [{"id": home["formTools"][0]["id"], "name": "subscribe", "description": "Sign up", "selector": "form#news", "autosubmit": false}],
        "pollInterval": 300,
    });
    assert_eq!(home, expected);
    let second_tool = async |path: &str| {
        let response = gateway.get(&format!("{config}?x=1&path={path}")).await;
        let (_, body) = read(response).await;
        body["tools"][1].clone()
    };
    assert_eq!(
        second_tool("%2Fproducts%2Fmug%2F%3Fcolor%3Dred").await["annotations"],
        json!({})
    );
    assert_eq!(
        second_tool("/caf%25C3%25A9/a/b").await["annotations"],
        json!({"consequentialHint": true, "untrustedContentHint": true})
    );
    assert_eq!(second_tool("/products").await, Value::Null);
    assert_eq!(second_tool("%FF%00").await, Value::Null);
}

#[tokio::test]
async fn the_etag_depends_on_the_body_alone() {
    let (gateway, config) = start(shop()).await;
    let etag = async |gateway: &Gateway, path| {
        gateway
            .get(&format!("{config}?path={path}"))
            .await
            .headers()["etag"]
            .to_str()
            .unwrap()
            .to_owned()
    };
    let first = etag(&gateway, "/").await;
    let url = format!("{}{config}", gateway.url);
    for (header, status) in [
        (first.clone(), 304),
        (format!("W/{first}"), 304),
        (format!("\"a\", {first}"), 304),
        ("*".into(), 304),
        ("\"a\"".into(), 200),
    ] {
        let response = gateway
            .client
            .get(&url)
            .header("if-none-match", header)
            .send()
            .await
            .unwrap();
        assert_public(&response, status);
        assert_eq!(response.headers()["etag"], first);
        assert_eq!(response.headers()["cache-control"], "public, max-age=60");
        assert_eq!(response.bytes().await.unwrap().is_empty(), status == 304);
    }

    let product = etag(&gateway, "/products/a").await;
    let mut edited = shop();
    let product_config = format!("{config}?path=/products/a");
    let (_, before) = read(gateway.get(&product_config).await).await;
    edited["tools"][1]["description"] = json!("Changed");
    gateway.admin(PUT, edited).await;
    let gateway = gateway.stop().start().await;
    assert_eq!(etag(&gateway, "/").await, first);
    assert_ne!(etag(&gateway, "/products/a").await, product);
    let (_, after) = read(gateway.get(&product_config).await).await;
    assert_eq!(after["tools"][1]["id"], before["tools"][1]["id"]);
}

#[tokio::test]
async fn every_response_has_cors_headers_and_each_site_has_its_own_rate_limit() {
    let (gateway, config) = start(json!({"rate_limit": {"per_second": 0.001, "burst": 3}})).await;
    let url = format!("{}{config}", gateway.url);
    let body = gateway.get(&config).await.bytes().await.unwrap();
    let length = body.len().to_string();
    for client in [
        client(),
        reqwest::Client::builder()
            .no_proxy()
            .http2_prior_knowledge()
            .build()
            .unwrap(),
    ] {
        let head = client.head(&url).send().await.unwrap();
        assert_public(&head, 200);
        assert_eq!(head.headers()["content-length"], length);
        assert!(head.bytes().await.unwrap().is_empty());
    }
    let limited = gateway.get(&config).await;
    assert_public(&limited, 429);
    assert!(limited.headers().contains_key("retry-after"));
    assert_eq!(read(limited).await.1["error"]["code"], "RATE_LIMITED");
    let preflight = gateway.client.request(http::Method::OPTIONS, &url);
    assert_public(&preflight.send().await.unwrap(), 204);
    assert_public(&gateway.client.post(&url).send().await.unwrap(), 405);

    let other = gateway
        .admin("PUT workspaces/acme/sites/other", json!({}))
        .await;
    let other_config = format!("/api/sites/{}/config", text(&other["public_id"]));
    assert_public(&gateway.get(&other_config).await, 200);
    gateway
        .admin("DELETE workspaces/acme/sites/shop", Value::Null)
        .await;
    assert_public(&gateway.get(&config).await, 404);
}

#[tokio::test]
async fn a_module_is_immutable_only_under_its_own_version() {
    let (gateway, config) = start(json!({"tools": [tool("a", json!({"execute_js": "a"}))]})).await;
    let id = read(gateway.get(&config).await).await.1["tools"][0]["id"].take();
    let module = config.replace("config", &format!("tools/{}.js", id.as_str().unwrap()));
    for (version, caching) in [
        ("2.e40c292c", "public, max-age=31536000, immutable"),
        ("0", "no-cache"),
    ] {
        let response = gateway.get(&format!("{module}?v={version}")).await;
        assert_public(&response, 200);
        assert_eq!(response.headers()["cache-control"], caching);
        assert_eq!(
            response.text().await.unwrap(),
            "export default (args, { signal, toolgate } = {}) => (async function (args) { a\n})(args);\n"
        );
    }
    let other = gateway
        .admin("PUT workspaces/acme/sites/other", json!({}))
        .await;
    let foreign = format!(
        "/api/sites/{}/tools/{}.js",
        other["public_id"].as_str().unwrap(),
        id.as_str().unwrap()
    );
    assert_public(&gateway.get(&foreign).await, 404);
}

#[tokio::test]
async fn a_site_that_a_browser_would_refuse_is_not_saved() {
    let (gateway, config) = start(shop()).await;
    let before = read(gateway.get(&config).await).await;
    let bad = json!({
        "tools": [
            tool("has space", json!({"description": " ", "path": "/a*", "input_schema": {"type": "object", "required": 1}})),
            tool("twice", json!({"execute_js": "let a\nreturn (", "exposed_to": ["*", "a.example", "http://a.example", "http://localhost:1"]})),
        ],
        "form_tools": [{"name": "twice", "description": "d", "selector": ""}],
    });
    let (status, response) = gateway.request(PUT, bad).await;
    let problems = response["error"]["problems"].as_array().unwrap();
    let found: Vec<_> = problems
        .iter()
        .map(|problem| {
            problem["path"]
                .as_str()
                .unwrap()
                .replace("workspaces.acme.sites.shop.", "")
        })
        .collect();
    let expected = "tools[0].name tools[0].description tools[0].path tools[0].input_schema tools[1].execute_js tools[1].exposed_to[0] \
        tools[1].exposed_to[1] tools[1].exposed_to[2] form_tools[0].name form_tools[0].selector";
    assert_eq!(status, 400);
    assert_eq!(found.join(" "), expected);
    assert!(
        problems[4]["message"]
            .as_str()
            .unwrap()
            .starts_with("line 2:")
    );
    assert_eq!(read(gateway.get(&config).await).await, before);
}
