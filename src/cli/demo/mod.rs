//! `toolgate demo`: the real gateway, with a sample workspace and a shop for it to call.

mod shop;

use anyhow::Context;
use http::Method;
use serde_json::{Value, json};

use super::serve::{ServeFlags, serve};
use crate::admin::{Admin, Caller};
use crate::app::App;
use crate::config::random_token;
use crate::http::ApiError;
use crate::json::{DuplicateKeys, read_document};
use shop::Shop;

const USER: &str = "you";
const SITE: &str = "workspaces/demo/sites/shop";
const TOP_UP_CENTS: i64 = 1_000;

pub async fn run(mut flags: ServeFlags) -> anyhow::Result<()> {
    let shop = Shop::start()
        .await
        .context("cannot start the demo's shop")?;
    flags.allow_egress.push(shop.address.into());
    serve(flags.settings("toolgate-demo"), async |app| {
        configure(app, &shop).await
    })
    .await
}

async fn get(admin: &Admin, path: &str) -> Result<Value, ApiError> {
    admin
        .call_internal(&Caller::Operator, Method::GET, path, Value::Null)
        .await
}

async fn post(admin: &Admin, path: &str, body: Value) -> Result<Value, ApiError> {
    admin
        .call_internal(&Caller::Operator, Method::POST, path, body)
        .await
}

/// Makes real calls, one of which fails, so that the dashboard has something to show. None changes the shop.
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
        let path = format!("workspaces/demo/agents/{agent}/call");
        post(admin, &path, json!({"name": name, "arguments": arguments})).await?;
    }
    Ok(())
}

async fn configure(app: &App, shop: &Shop) -> anyhow::Result<()> {
    let admin = &app.control.admin;
    let shop_url = format!("http://{}", shop.address);
    let mut config = read_document(include_str!("config.yaml"), DuplicateKeys::Refused)?;
    for path in [
        "/data_apis/catalog",
        "/workspaces/demo/connections/shop",
        "/workspaces/demo/connections/shop_own",
    ] {
        let source = config
            .pointer_mut(path)
            .context("the demo's config lacks a source")?;
        source["openapi"] = json!({"text": shop::SPEC});
        source["base_url"] = json!(shop_url);
        if source["auth"]["per_user"] != true {
            source["auth"]["secret"] = json!(shop.key);
        }
    }
    // People edit the site to watch the shop's page follow, so it is written only once. The shop's port is new each time.
    let origins =
        json!({"origins": [shop_url, format!("http://localhost:{}", shop.address.port())]});
    let sites = &mut config["workspaces"]["demo"]["sites"];
    sites["shop"]["origins"] = origins["origins"].clone();
    if get(admin, SITE).await.is_ok() {
        admin
            .call_internal(&Caller::Operator, Method::PATCH, SITE, origins)
            .await?;
        *sites = json!({});
    }
    post(admin, "apply?reset", config).await?;

    revoke_keys(admin).await?;
    remove_users(admin).await?;
    top_up_if_low(admin).await?;
    let shopper = create_key(admin, json!({"agent": "shopper"})).await?;
    let support = create_key(admin, json!({"agent": "support"})).await?;
    let assistant = create_key(admin, json!({"agent": "assistant", "user": USER})).await?;
    let site = get(admin, SITE).await?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    shop.set_snippet(
        &text(&site["snippet"]),
        &admin.public_url,
        &text(&site["public_id"]),
    )?;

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
        ("ASSISTANT_URL", text(&assistant["mcp_url"])),
        ("USER_KEY", text(&assistant["key"])),
        ("USERS_SHOP_KEY", shop.key_of(USER)),
    ];
    let mut guide = include_str!("guide.txt").to_owned();
    for (name, value) in &values {
        guide = guide.replace(&format!("<{name}>"), value);
    }
    super::print(&guide)
}

/// Revokes the keys of earlier runs. A key is shown only once, so each run creates new ones to print.
async fn revoke_keys(admin: &Admin) -> anyhow::Result<()> {
    delete_all(admin, "keys").await
}

/// Their accounts have the keys of an earlier run's shop.
async fn remove_users(admin: &Admin) -> anyhow::Result<()> {
    delete_all(admin, "users").await
}

async fn delete_all(admin: &Admin, collection: &str) -> anyhow::Result<()> {
    let page = get(admin, &format!("workspaces/demo/{collection}")).await?;
    for item in page["items"].as_array().into_iter().flatten() {
        if let Some(id) = item["id"].as_str() {
            let path = format!("workspaces/demo/{collection}/{id}");
            admin
                .call_internal(&Caller::Operator, Method::DELETE, &path, Value::Null)
                .await?;
        }
    }
    Ok(())
}

async fn create_key(admin: &Admin, mut body: Value) -> Result<Value, ApiError> {
    body["scope"] = json!("agent");
    post(admin, "workspaces/demo/keys", body).await
}

async fn top_up_if_low(admin: &Admin) -> anyhow::Result<()> {
    let credits = get(admin, "workspaces/demo/credits").await?;
    let balance = credits["balance_cents"].as_f64();
    if balance.is_none_or(|cents| cents < 100.0) {
        let top_up =
            json!({"amount_cents": TOP_UP_CENTS, "idempotency_key": random_token::<8>("demo-")});
        post(admin, "workspaces/demo/credits", top_up).await?;
    }
    Ok(())
}
