//! A site's tools that call an agent's.

use std::net::Ipv4Addr;

use futures_util::future::join_all;

use crate::support::*;

const ORIGIN: &str = "https://shop.example";
pub const SITE: &str = "workspaces/acme/sites/shop";
const BOT: &str = "PATCH workspaces/acme/agents/bot";

fn calls(name: &str, tool: &str, more: Value) -> Value {
    json!({"name": name, "calls": with(json!({"agent": "bot", "tool": format!("connection_api_{tool}")}), more)})
}

fn site_of(tools: Value) -> Value {
    json!({"origins": ["https://Shop.Example:443/"], "tools": tools})
}

pub struct Shop {
    pub gateway: Gateway,
    pub base: String,
}

impl Shop {
    /// It has the tools `find` and `order`, and `settings`.
    async fn start(setup: Setup, source: Value, settings: Value) -> Self {
        let gateway = setup.start().await;
        gateway.connected(source).await;
        gateway
            .admin(BOT, json!({"budget": {"calls_per_day": 1_000}}))
            .await;
        let tools = json!([
            calls("find", "get", json!({})),
            calls("order", "post", json!({"allow_writes": true})),
            {"name": "scroll", "description": "Scrolls", "execute_js": "const signal = 1"},
        ]);
        let site = gateway
            .admin(&format!("PUT {SITE}"), with(site_of(tools), settings))
            .await;
        let base = format!("/api/sites/{}", text(&site["public_id"]));
        Self { gateway, base }
    }

    pub async fn of(vendor: &Upstream) -> Self {
        Self::start(Setup::new().await, source(&vendor.url), json!({})).await
    }

    /// From the address 127.1.0.0 plus `visitor`.
    pub fn post(&self, visitor: u32, path: &str, body: &Value) -> reqwest::RequestBuilder {
        let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + visitor);
        let client = plain_client()
            .local_address(Some(address.into()))
            .build()
            .unwrap();
        client
            .post(format!("{}{}/{path}", self.gateway.url, self.base))
            .body(body.to_string())
    }

    pub async fn send(&self, visitor: u32, path: &str, body: Value) -> (u16, Value) {
        read(
            self.post(visitor, path, &body)
                .header("origin", ORIGIN)
                .send()
                .await
                .unwrap(),
        )
        .await
    }

    pub async fn find(&self, id: &str) -> (u16, Value) {
        self.send(1, "tools/find/call", json!({ "id": id })).await
    }

    pub async fn tools(&self) -> Vec<Value> {
        let (_, config) = read(self.gateway.get(&format!("{}/config", self.base)).await).await;
        config["tools"].as_array().unwrap().clone()
    }

    pub async fn usage(&self) -> Value {
        self.gateway.show(&format!("{SITE}/usage")).await
    }
}

#[tokio::test]
async fn a_visitors_call_is_one_of_the_agent_and_its_row_names_the_site() {
    let headers = [("content-type", "application/json"), ("x-total-count", "7")];
    let vendor =
        Upstream::start(move |_| respond(200, &headers, r#"{"email":"a@b.example"}"#)).await;
    let api = with(
        source(&vendor.url),
        json!({"auth": {"type": "bearer", "secret": "vendor-key"}, "cost_cents": 1}),
    );
    let shop = Shop::start(Setup::new().await, api, json!({})).await;
    shop.gateway.top_up(5).await;
    let rule = json!({"tools": ["connection_api_get"], "when": {"id": "hidden"}, "then": "deny", "reason": "Confidential"});
    shop.gateway
        .admin(
            BOT,
            json!({"redact": {"fields": ["email"]}, "rules": [rule]}),
        )
        .await;

    let (status, result) = shop.find("1").await;
    assert_eq!(
        (status, &result["content"]),
        (
            200,
            &json!([{"type": "text", "text": r#"{"email":"[masked]"}"#}])
        )
    );
    assert_eq!(
        vendor.last().headers()["authorization"],
        "Bearer vendor-key"
    );
    assert_eq!(shop.gateway.usage("").await[0]["metadata"]["site"], "shop");
    assert_eq!(shop.gateway.balance().await, "4");

    let denied = json!({"error": {"code": "DENIED_BY_RULE", "message": "the site does not allow this call"}});
    assert_eq!(shop.find("hidden").await, (403, denied));
    let metadata = &shop.gateway.usage("").await[0]["metadata"];
    assert_eq!(
        (&metadata["site"], &metadata["rule"]),
        (&json!("shop"), &json!("rules[0]"))
    );
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn a_tool_follows_the_one_that_it_calls_and_is_withheld_once_that_is_unsafe() {
    let vendor = Upstream::ok().await;
    let shop = Shop::of(&vendor).await;
    let tools = shop.tools().await;
    assert_eq!(
        tools[0]["inputSchema"]["properties"]["limit"]["maximum"],
        100
    );
    assert_eq!(
        column(&tools[..2], "annotations"),
        json!([{"readOnlyHint": true}, {"consequentialHint": true}])
    );
    assert!(
        !json!(tools[..2]).to_string().contains("connection_api")
            && tools[0].get("executeJs").is_none()
    );

    let overrides = json!({"overrides": {"get": {"description": "Finds an item"}}});
    shop.gateway
        .admin("PATCH workspaces/acme/connections/api", overrides)
        .await;
    let shop = Shop {
        gateway: shop.gateway.stop().start().await,
        ..shop
    };
    assert_eq!(shop.tools().await[0]["description"], "Finds an item");

    let asks = shop.gateway.admin(BOT, json!({"writes": "ask"})).await;
    assert!(
        asks["warnings"]
            .to_string()
            .contains("does not offer `order`"),
        "{asks}"
    );
    assert_eq!(
        column(&shop.tools().await, "name"),
        json!(["find", "scroll"])
    );
    assert_eq!(
        shop.send(1, "tools/order/call", json!({"id": "1", "body": {}}))
            .await
            .0,
        404
    );
    assert_eq!(
        column(shop.usage().await["withheld"].as_array().unwrap(), "tool"),
        json!(["order"])
    );

    for (change, status) in [
        (json!({"enabled": false}), 404),
        (json!({"enabled": true}), 200),
    ] {
        shop.gateway.admin(BOT, change).await;
        assert_eq!(shop.find("1").await.0, status);
    }
    shop.gateway
        .admin("DELETE workspaces/acme/agents/bot", Value::Null)
        .await;
    assert_eq!(shop.find("1").await.0, 404);
    eventually("the tool is gone", async || shop.tools().await.len() == 1).await;
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn a_save_refuses_what_visitors_may_not_call() {
    let vendor = Upstream::ok().await;
    let shop = Shop::of(&vendor).await;
    let own = with(
        source(&vendor.url),
        json!({"auth": {"type": "bearer", "per_user": true}}),
    );
    let priced = with(source(&vendor.url), json!({"cost_cents": 1}));
    let counted = json!({"tools": ["*"], "budget": {"calls_per_day": 5}});
    let in_cents = json!({"tools": ["*"], "budget": {"cents_per_day": 5}});
    let config = |agent: &Value, tool: &str| {
        let site = site_of(json!([{"name": "it", "calls": {"agent": "new", "tool": tool}}]));
        json!({"workspaces": {"other": {"connections": {"api": source(&vendor.url), "own": own, "paid": priced}, "agents": {"new": agent}, "sites": {"new": site}}}})
    };
    for (agent, tool, expected) in [
        (&counted, "connection_api_post", "allow_writes"),
        (&counted, "connection_own_get", "user's own account"),
        (&counted, "connection_api_gte", "no such tool"),
        (
            &counted,
            "agnt_credits_balance",
            "only the tools of sources",
        ),
        (
            &with(counted.clone(), json!({"always_ask": ["*_get"]})),
            "connection_api_get",
            "may ask a person",
        ),
        (
            &with(counted.clone(), json!({"exclude_tools": ["*_get"]})),
            "connection_api_get",
            "no such tool",
        ),
        (
            &json!({"tools": ["*"]}),
            "connection_paid_get",
            "needs a `budget`",
        ),
        (&in_cents, "connection_api_get", "calls_per_day"),
    ] {
        let error = shop
            .gateway
            .admin_error(400, "POST apply", config(agent, tool))
            .await;
        assert!(
            error.contains("sites.new.tools[0].calls") && error.contains(expected),
            "{error}"
        );
    }
    shop.gateway
        .admin("POST apply", config(&in_cents, "connection_paid_get"))
        .await;

    let put = format!("PUT {SITE}");
    let find = json!([calls("find", "get", json!({}))]);
    for (request, body, expected) in [
        (BOT, json!({"budget": null}), "needs a `budget`"),
        (&put, json!({ "tools": find }), "origins"),
        (
            &put,
            json!({"tools": find, "origins": ["https://shop.example/cart"]}),
            "no path",
        ),
        (&put, json!({"tools": find, "origins": ["*"]}), "no path"),
        (
            &put,
            site_of(json!([calls("find", "get", json!({"agent": "nobody"}))])),
            "no such agent",
        ),
        (
            &put,
            site_of(json!([{"name": "find", "description": "Finds"}])),
            "execute_js",
        ),
    ] {
        let error = shop.gateway.admin_error(400, request, body).await;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn only_the_sites_origins_and_tools_get_through_and_errors_tell_nothing() {
    let vendor = Upstream::start(|_| respond(500, &[], "secret trace")).await;
    let api = with(source(&vendor.url), json!({"cost_cents": 1}));
    let shop = Shop::start(Setup::new().await, api, json!({})).await;
    for origin in [
        None,
        Some("null"),
        Some("https://shop.example.evil.example"),
        Some("http://shop.example"),
    ] {
        let mut request = shop.post(1, "tools/find/call", &json!({"id": "1"}));
        if let Some(origin) = origin {
            request = request.header("origin", origin);
        }
        assert_eq!(request.send().await.unwrap().status(), 403);
    }
    for name in ["connection_api_get", "scroll", "", "../find"] {
        assert_eq!(
            shop.send(1, &format!("tools/{name}/call"), json!({}))
                .await
                .0,
            404
        );
    }
    let error = |code, message| json!({"error": {"code": code, "message": message}});
    assert_eq!(
        shop.find("1").await,
        (
            503,
            error(
                "UNAVAILABLE",
                "the tool is not available now; try again later"
            )
        )
    );
    assert_eq!(vendor.count(), 0);
    shop.gateway.top_up(5).await;
    assert_eq!(
        shop.find("1").await,
        (502, error("UPSTREAM_ERROR", "the tool has failed"))
    );

    let (status, invalid) = shop
        .send(1, "tools/find/call", json!({"id": "1", "limit": 101}))
        .await;
    assert!(status == 400 && text(&invalid["error"]["message"]).contains("limit"));
    assert_eq!(shop.send(1, "tools/find/call", json!([])).await.0, 400);
    assert_eq!(shop.find(&"x".repeat(300_000)).await.0, 413);
    let kinds = column(shop.usage().await["errors"].as_array().unwrap(), "kind");
    assert_eq!(
        kinds,
        json!([
            "INVALID_ARGUMENTS",
            "UPSTREAM_ERROR",
            "INSUFFICIENT_CREDITS",
            "FORBIDDEN"
        ])
    );
}

#[tokio::test]
async fn a_sites_own_schema_is_enforced_and_no_workspace_file_can_be_named() {
    let vendor = Upstream::ok().await;
    let body = json!({"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}});
    let item = json!({"get": {"operationId": "get"}, "post": {"operationId": "post", "requestBody": body}});
    let shop = Shop::start(
        Setup::new().await,
        source_of(&vendor.url, json!({"/items/{id}": item})),
        json!({}),
    )
    .await;
    let writer = shop.gateway.agent("writer", json!({})).await;
    writer
        .call(
            "agnt_files_upload",
            json!({"name": "plan.txt", "text": "secret"}),
        )
        .await
        .assert_success();
    assert_eq!(
        shop.send(
            1,
            "tools/order/call",
            json!({"id": "1", "body": "file:plan.txt"})
        )
        .await
        .0,
        400
    );

    let schema =
        json!({"input_schema": {"type": "object", "properties": {"id": {"enum": ["mug"]}}}});
    shop.gateway
        .admin(
            &format!("PUT {SITE}"),
            site_of(json!([with(calls("find", "get", json!({})), schema)])),
        )
        .await;
    assert_eq!(
        [shop.find("mug").await.0, shop.find("salaries").await.0],
        [200, 400]
    );
    assert_eq!(vendor.request_lines(), ["GET /items/mug"]);
}

#[tokio::test]
async fn each_address_has_its_own_rate_and_all_share_the_budget() {
    let vendor = Upstream::ok().await;
    let setup = Setup::new().await.flags(&["--trusted-proxy", "127.1.0.9"]);
    let limit = json!({"visitor_rate_limit": {"per_second": 0.001, "burst": 1}});
    let shop = Shop::start(setup, source(&vendor.url), limit).await;
    shop.gateway
        .admin(BOT, json!({"budget": {"calls_per_day": 20}}))
        .await;
    let status = async |visitor, forwarded_for: &str| {
        let request = shop
            .post(visitor, "tools/find/call", &json!({"id": "1"}))
            .header("origin", ORIGIN);
        request
            .header("x-forwarded-for", forwarded_for)
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!(
        [status(1, "192.0.2.1").await, status(1, "192.0.2.2").await],
        [200, 429]
    );
    assert_eq!(
        [
            status(9, "192.0.2.1").await,
            status(9, "192.0.2.2").await,
            status(9, "192.0.2.3, 192.0.2.2").await
        ],
        [200, 200, 429]
    );

    let statuses = join_all((100..160).map(|visitor| status(visitor, ""))).await;
    assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 17);
    assert_eq!(vendor.count(), 20);
    assert_eq!(shop.tools().await.len(), 3);
}

#[tokio::test]
async fn a_lost_write_is_collected_only_with_its_visitors_key() {
    let vendor = Upstream::start(|_| respond(200, &[], uuid::Uuid::new_v4().to_string())).await;
    let shop = Shop::of(&vendor).await;
    let order = json!({"id": "held", "body": {}});
    let keyed = "tools/order/call?idempotency_key=k1";
    for (count, path) in [(1, keyed), (2, "tools/order/call")] {
        tokio::select! {
            _ = shop.send(1, path, order.clone()) => panic!("the vendor holds it"),
            () = vendor.wait_for_requests(count) => {}
        }
    }
    vendor.release();
    shop.gateway.wait_for_calls_in_flight(0).await;

    let result =
        async |visitor, path| shop.send(visitor, path, order.clone()).await.1["content"].clone();
    let collected = result(1, keyed).await;
    assert!(collected.is_array());
    assert_eq!(
        (result(1, keyed).await, vendor.count()),
        (collected.clone(), 2)
    );
    assert_ne!(result(2, keyed).await, collected);
    result(1, "tools/order/call").await;
    assert_eq!(vendor.count(), 4);
}

#[tokio::test]
async fn a_sites_own_schema_hides_what_it_leaves_out_and_holds_after_coercion() {
    let vendor = Upstream::ok().await;
    let shop = Shop::of(&vendor).await;
    for (properties, limit) in [
        (json!({"id": {}}), json!(5)),
        (json!({"id": {}, "limit": {"maximum": 10}}), json!("50")),
    ] {
        let tool = with(
            calls("find", "get", json!({})),
            json!({"input_schema": {"type": "object", "properties": properties}}),
        );
        shop.gateway
            .admin(&format!("PUT {SITE}"), site_of(json!([tool])))
            .await;
        assert_eq!(shop.find("1").await.0, 200);
        assert_eq!(
            shop.send(1, "tools/find/call", json!({"id": "1", "limit": limit}))
                .await
                .0,
            400
        );
    }
}

#[tokio::test]
async fn a_write_that_was_cut_off_is_unknown_to_each_repeat_with_its_random_key_from_any_address() {
    let vendor = FlakyUpstream::never_responding().await;
    let shop = Shop::start(Setup::new().await, source(&vendor.url), json!({})).await;
    let path = format!("tools/order/call?idempotency_key={}", uuid::Uuid::new_v4());
    for visitor in [1, 1, 2] {
        let (status, body) = shop
            .send(visitor, &path, json!({"id": "1", "body": {}}))
            .await;
        assert_eq!(
            (status, &body["error"]["code"]),
            (502, &json!("OUTCOME_UNKNOWN"))
        );
    }
    assert_eq!(vendor.count(), 1);
}

#[tokio::test]
async fn a_preview_has_no_headers_and_a_call_that_waited_is_not_sent_once_its_tool_is_off() {
    let vendor =
        Upstream::start(|_| respond(200, &[("x-total-count", "7")], "x".repeat(200_000))).await;
    let api = with(source(&vendor.url), json!({"max_concurrency": 1}));
    let shop = Shop::start(Setup::new().await, api, json!({})).await;
    let switch_off = async {
        vendor.wait_for_requests(1).await;
        let change = async {
            shop.gateway.wait_for_calls_in_flight(2).await;
            shop.gateway.admin(&format!("PUT {SITE}"), json!({})).await;
            vendor.release();
        };
        tokio::join!(shop.find("queued"), change).0
    };
    let ((_, preview), (status, _)) = tokio::join!(shop.find("held"), switch_off);
    assert!(
        preview.to_string().contains("truncated") && !preview.to_string().contains("x-total-count")
    );
    assert_eq!((status, vendor.count()), (503, 1));
}

#[tokio::test]
async fn calls_follow_a_renamed_tool_and_are_checked_offline() {
    let vendor = Upstream::ok().await;
    let shop = Shop::of(&vendor).await;
    let rename = json!({"overrides": {"get": {"name": "fetch"}}});
    shop.gateway
        .admin(
            "PATCH workspaces/acme/connections/api?update_agents",
            rename,
        )
        .await;
    assert_eq!(shop.find("1").await.0, 200);

    let site = site_of(json!([calls("find", "get", json!({}))]));
    let workspace = json!({"connections": {"api": source(&vendor.url)}, "agents": {"bot": {"tools": ["*"]}}, "sites": {"shop": site}});
    let folder = tempfile::tempdir().unwrap();
    let file = save_with_bom(
        folder.path(),
        "config.json",
        &json!({"workspaces": {"acme": workspace}}).to_string(),
    );
    let output = command().args(["check", &file]).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("needs a `budget`"),
        "{output:?}"
    );
}
