//! `toolgate demo`: the real gateway, with a sample workspace and a shop for it to call.

mod shop;

use anyhow::Context;
use http::Method;
use serde_json::{Value, json};

use super::serve::{ServeFlags, serve};
use crate::admin::{Admin, Caller};
use crate::app::App;
use crate::config::random_token;
use crate::json::{DuplicateKeys, read_document};
use shop::Shop;

const CREDITS: i64 = 1_000;

pub async fn run(mut flags: ServeFlags) -> anyhow::Result<()> {
    let shop = Shop::start()
        .await
        .context("cannot start the demo's shop")?;
    flags.allow_egress.push(shop.address.into());
    serve(flags.settings("toolgate-demo"), async |app| {
        set_up(app, &shop).await
    })
    .await
}

async fn call_internal(
    admin: &Admin,
    method: Method,
    path: &str,
    body: Value,
) -> anyhow::Result<Value> {
    Ok(admin
        .call_internal(&Caller::Operator, method, path, body)
        .await?)
}

/// Real calls, a failed one among them, so that the dashboard has something to show. None changes the shop.
async fn make_calls(admin: &Admin) -> anyhow::Result<()> {
    let searches = ["mug", "kettle", "", "tea", "steel", "mug"].map(|query| {
        (
            "shopper",
            "data_catalog_search_products",
            json!({ "query": query }),
        )
    });
    let others = [
        (
            "shopper",
            "data_catalog_get_product",
            json!({"id": "kettle"}),
        ),
        (
            "shopper",
            "data_catalog_get_product",
            json!({"id": "toaster"}),
        ),
        ("support", "connection_shop_list_orders", json!({})),
        (
            "support",
            "escalate_to_human",
            json!({"question": "A customer's kettle arrived dented. May I send another for free?"}),
        ),
    ];
    for (agent, name, arguments) in searches.into_iter().chain(others) {
        call_internal(
            admin,
            Method::POST,
            &format!("workspaces/demo/agents/{agent}/call"),
            json!({"name": name, "arguments": arguments}),
        )
        .await?;
    }
    Ok(())
}

async fn set_up(app: &App, shop: &Shop) -> anyhow::Result<()> {
    let admin = &app.control.admin;
    let shop_url = format!("http://{}", shop.address);
    let mut config = read_document(include_str!("config.yaml"), DuplicateKeys::Refused)?;
    for path in ["/data_apis/catalog", "/workspaces/demo/connections/shop"] {
        let source = config
            .pointer_mut(path)
            .context("the demo's config lacks a source")?;
        source["openapi"] = json!({"text": shop::SPEC});
        source["base_url"] = json!(shop_url);
        source["auth"]["secret"] = json!(shop.key);
    }
    call_internal(admin, Method::POST, "apply?reset", config).await?;

    let keys = call_internal(admin, Method::GET, "workspaces/demo/keys", Value::Null).await?;
    for id in keys["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|key| key["id"].as_str())
    {
        call_internal(
            admin,
            Method::DELETE,
            &format!("workspaces/demo/keys/{id}"),
            Value::Null,
        )
        .await?;
    }
    let balance = call_internal(admin, Method::GET, "workspaces/demo/credits", Value::Null).await?;
    if balance["balance_cents"]
        .as_f64()
        .is_none_or(|balance| balance < 100.0)
    {
        let top_up =
            json!({"amount_cents": CREDITS, "idempotency_key": random_token::<8>("demo-")});
        call_internal(admin, Method::POST, "workspaces/demo/credits", top_up).await?;
    }
    let shopper = call_internal(
        admin,
        Method::POST,
        "workspaces/demo/keys",
        json!({"scope": "agent", "agent": "shopper"}),
    )
    .await?;
    let support = call_internal(
        admin,
        Method::POST,
        "workspaces/demo/keys",
        json!({"scope": "agent", "agent": "support"}),
    )
    .await?;
    let site = call_internal(
        admin,
        Method::GET,
        "workspaces/demo/sites/shop",
        Value::Null,
    )
    .await?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    shop.open(&text(&site["snippet"]));

    make_calls(admin).await?;

    let values = [
        (
            "DASHBOARD",
            format!("{}{}", app.admin_url, admin.login_state.one_time_link()),
        ),
        ("GATEWAY", admin.public_url.clone()),
        ("ADMIN_URL", app.admin_url.clone()),
        ("ADMIN_TOKEN", app.admin_token.clone()),
        ("SHOP_URL", shop_url),
        ("SITE_ID", text(&site["public_id"])),
        ("SHOPPER_URL", text(&shopper["mcp_url"])),
        ("SHOPPER_KEY", text(&shopper["key"])),
        ("SUPPORT_URL", text(&support["mcp_url"])),
        ("SUPPORT_KEY", text(&support["key"])),
    ];
    let guide = include_str!("guide.txt").to_owned();
    super::print(&values.iter().fold(guide, |guide, (name, value)| {
        guide.replace(&format!("<{name}>"), value)
    }))
}
