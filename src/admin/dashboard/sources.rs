//! Data APIs, connections and remote MCP servers.

use maud::{Markup, html};
use serde_json::Value;

use super::form::{self, Form, Kind, field};
use super::layout::Page;
use super::show::{badge, counted, empty, items, list, next_page, plain, price, table, text, time};
use super::{PageContext, inbox};
use crate::config;
use crate::http::ApiError;

#[derive(Clone, Copy, PartialEq)]
pub struct Sort {
    noun: &'static str,
    /// In the admin API, and among the pages.
    collection: &'static str,
    pages: &'static str,
    section: &'static str,
}

pub const DATA_API: Sort = Sort {
    noun: "data API",
    collection: "data-apis",
    pages: "apis",
    section: "apis",
};
pub const CONNECTION: Sort = Sort {
    noun: "connection",
    collection: "connections",
    pages: "connections",
    section: "connections",
};
pub const SERVER: Sort = Sort {
    noun: "MCP server",
    collection: "mcp-servers",
    pages: "servers",
    section: "connections",
};

fn link(sort: Sort, source: &Value) -> Markup {
    html! { a href={ "/dashboard/" (sort.pages) "/" (text(&source["slug"])) } { (text(&source["slug"])) } }
}

/// Those of the workspace's `tools` that are this source's.
fn tools_of<'a>(tools: &'a Value, sort: Sort, source: &Value) -> Vec<&'a Value> {
    let sort_of = |name: &str| {
        [
            ("data_", DATA_API),
            ("connection_", CONNECTION),
            ("", SERVER),
        ]
        .into_iter()
        .find(|(start, _)| name.starts_with(start))
    };
    items(tools)
        .iter()
        .filter(|tool| {
            tool["source"] == source["slug"]
                && sort_of(text(&tool["name"])).is_some_and(|(_, its)| its == sort)
        })
        .collect()
}

/// What deleting or disabling these tools would cost.
async fn dependents(visit: &PageContext<'_>, tools: &[&Value]) -> Result<String, ApiError> {
    let picks_any = |agent: &&Value| {
        serde_json::from_value::<config::Agent>((*agent).clone())
            .is_ok_and(|agent| tools.iter().any(|tool| agent.selects(text(&tool["name"]))))
    };
    let users: Value = items(&visit.get("agents?limit=1000").await?)
        .iter()
        .filter(picks_any)
        .map(|agent| agent["slug"].clone())
        .collect();
    Ok(match list(&users) {
        [] => "No agent of this workspace uses its tools.".into(),
        _ => format!("These agents will lose tools: {}.", plain(&users)),
    })
}

pub async fn data_apis(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let (apis, workspace) = (
        visit.top("data-apis?limit=1000").await?,
        visit
            .top(&format!("workspaces/{}", visit.workspace))
            .await?,
    );
    let (request, enabled) = (
        form::saving("workspaces", &workspace),
        list(&workspace["data_apis"]),
    );
    let mut cards = Vec::new();
    for api in items(&apis) {
        let tools = visit
            .top(&format!("data-apis/{}/tools", text(&api["slug"])))
            .await?;
        let (is_enabled, tools) = (
            enabled.contains(&api["slug"]),
            tools_of(&tools, DATA_API, api),
        );
        let then: Value = enabled
            .iter()
            .filter(|slug| **slug != api["slug"])
            .chain((!is_enabled).then_some(&api["slug"]))
            .cloned()
            .collect();
        let confirm = if is_enabled {
            Some(dependents(visit, &tools).await?)
        } else {
            None
        };
        let switch = html! { (form::fixed("data_apis", &then)) @if is_enabled { button { "Disable" } } @else { button.primary { "Enable" } } };
        cards.push(html! {
            article.card {
                header { h2 { (link(DATA_API, api)) } @if is_enabled { (badge("enabled")) } }
                p.muted { (counted(tools.len(), "tool")) " · " (price(&api["cost_cents"])) " for each call" }
                (Form { request: &request, confirm: confirm.as_deref(), ..Form::default() }.around(switch))
            }
        });
    }
    let body = html! {
        @if cards.is_empty() { (empty("No data APIs are on offer", "The operator adds them. For an API with your own key, add a connection.")) }
        .tiles { @for card in cards { (card) } }
    };
    let add = html! { @if visit.caller.is_operator() { a.button.primary href="/dashboard/new/api" { "Add a data API" } } };
    Ok(Page::new("apis", "Data APIs", body)
        .lead("They need no key of yours, and are paid for in credits.")
        .actions(add))
}

pub async fn connections(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let (connections, servers, tools) = (
        visit.page("connections").await?,
        visit.get("mcp-servers?limit=1000").await?,
        visit.get("tools").await?,
    );
    let body = html! {
        h2 { "APIs" }
        (table(&["Name", "Health", "Signs in with", "Tools#", "Price#"], items(&connections), empty("No API is connected", "All that you need is its OpenAPI document."), |source| html! {
            td { (link(CONNECTION, source)) } td { (badge(text(&source["health"]["status"]))) } td { (source["auth"]["type"].as_str().unwrap_or("none").replace('_', " ")) }
            td.n { (tools_of(&tools, CONNECTION, source).len()) } td.n { (price(&source["cost_cents"])) }
        }))
        (next_page(visit, &connections))
        h2 { "MCP servers" }
        (table(&["Name", "Health", "Checked", "Tools#"], items(&servers), empty("No MCP server is connected", "A vendor's server gets the same checks and log as every other tool."), |server| html! {
            @let health = &server["health"];
            td { (link(SERVER, server)) }
            td { (badge(text(&health["status"]))) @if health["pending_changes"] != 0 { " " span.badge.warn { (health["pending_changes"]) " to review" } } }
            td { (time(&health["checked_at"])) } td.n { (health["tools"]) }
        }))
    };
    let add = html! { a.button href="/dashboard/new/server" { "Add an MCP server" } a.button.primary href="/dashboard/new/connection" { "Connect an API" } };
    Ok(Page::new("connections", "Connections", body)
        .lead("APIs and servers that are called with your own credentials.")
        .actions(add))
}

pub async fn one(
    visit: &PageContext<'_>,
    sort: Sort,
    name: Option<&str>,
) -> Result<Page, ApiError> {
    let collection = if sort == DATA_API {
        sort.collection.into()
    } else {
        visit.own(sort.collection)
    };
    let Some(name) = name else {
        return Ok(Page::new(
            sort.section,
            format!("New {}", sort.noun),
            settings(visit, sort, &collection, &Value::Null),
        ));
    };
    let path = format!("{collection}/{name}");
    let source = visit.top(&path).await?;
    let tools = if sort == DATA_API {
        visit.top(&format!("{path}/tools")).await?
    } else {
        visit.get("tools").await?
    };
    let (tools, may_edit) = (
        tools_of(&tools, sort, &source),
        sort != DATA_API || visit.caller.is_operator(),
    );
    let changes = if sort == SERVER {
        visit.top(&format!("{path}/changes")).await?
    } else {
        Value::Null
    };
    let (oauth, health) = (&source["oauth"], &source["health"]);
    let body = html! {
        #standing.stack data-live {
            @if oauth.is_object() {
                @let state = if oauth["connected"] == true { "connected" } else { "not_connected" };
                .card.row id=(state) {
                    p { strong { "OAuth " } (badge(state)) " " span.muted { (text(&oauth["reason"])) } }
                    @if oauth["connected"] == true { (form::delete("Disconnect", &format!("{path}/connect"), "Its calls will fail until it is connected again.", None)) }
                    @else if oauth["redirect_uri"].is_string() || sort == SERVER { (form::button("Connect", &format!("POST {path}/connect"))) }
                }
            }
            @if health.is_object() {
                .card.row id={ "health-" (text(&health["status"])) } {
                    p { strong { "Health " } (badge(text(&health["status"]))) " " span.muted { (text(&health["error"])) " " @if health["warnings"].is_array() { (plain(&health["warnings"])) } } }
                }
            }
            @for change in items(&changes) {
                article.card.case id=(text(&change["id"])) {
                    header { h2 { "The server has " (text(&change["change"])) " " code { (text(&change["tool"])) } } }
                    @for part in list(&change["diff"]) { p { code { (text(&part["path"])) } } (inbox::difference(&part["accepted"], &part["offered"])) }
                    (Form { request: &format!("POST {path}/accept"), ..Form::default() }.around(html! { (form::fixed("changes", &change["id"])) button.primary { "Accept" } }))
                }
            }
        }
        h2 { (counted(tools.len(), "tool")) }
        .scroll tabindex="0" {
            (table(&["Tool", "Does", "Tokens#", "Price#"], &tools, empty("It has no tools yet", "They appear once it can be reached."), |tool| html! {
                td { code { (text(&tool["name"])) } } td.muted { (text(&tool["description"])) } td.n { (tool["tokens"]) } td.n { (price(&tool["price_cents"])) }
            }))
        }
        @if may_edit { h2 { "Settings" } (settings(visit, sort, &collection, &source)) }
    };
    let consequence = dependents(visit, &tools).await?;
    let actions = html! {
        @if may_edit {
            @if sort == SERVER || source["openapi"]["url"].is_string() { (form::button("Fetch again", &format!("POST {path}/refresh"))) }
            (form::delete("Delete", &path, &consequence, Some(&format!("/dashboard/{}", sort.section))))
        }
    };
    Ok(Page::new(sort.section, text(&source["slug"]), body).actions(actions))
}

fn settings(visit: &PageContext<'_>, sort: Sort, collection: &str, source: &Value) -> Markup {
    const AUTH: [(&str, &str); 5] = [
        ("none", "Nothing"),
        ("bearer", "Bearer token"),
        ("api_key", "API key"),
        ("basic", "User and password"),
        ("oauth2", "OAuth"),
    ];
    const PLACES: [(&str, &str); 4] = [
        ("", "As the document says"),
        ("header", "A header"),
        ("query", "The query"),
        ("cookie", "A cookie"),
    ];
    const FLOWS: [(&str, &str); 3] = [
        ("", "As the document says"),
        ("authorization_code", "A person signs in"),
        ("client_credentials", "Client credentials"),
    ];
    let at = |name, label, kind| field(source, name, label, kind);
    let (request, then) = (
        form::saving(collection, source),
        format!("/dashboard/{}/{{slug}}", sort.pages),
    );
    let callback = format!(
        "Register {}/oauth/callback with the vendor.",
        visit.admin.public_url
    );
    let fields = html! {
        .fields {
            (form::slug(source))
            @if sort == SERVER {
                (at("url", "Its URL", Kind::Text).required())
                (at("pinning", "Review changes first", Kind::Switch).or(true).hint("New and changed tools wait for you."))
            } @else {
                .contents data-sparse {
                    (at("openapi.url", "URL of its OpenAPI document", Kind::Text))
                    (at("openapi.text", "Or upload the document", Kind::File).hint("JSON or YAML."))
                }
                (at("base_url", "Base URL", Kind::Text).hint("Leave empty to use the document's own."))
            }
            (at("cost_cents", "Price of a call, in cents", Kind::Number).or(0).required())
        }
        .fields {
            (at("auth.type", "Signs in with", Kind::Choice(&AUTH)))
            .contents data-when="auth.type basic" { (at("auth.username", "User", Kind::Text)) }
            .contents data-when="auth.type oauth2" { (at("auth.client_id", "Client id", Kind::Text).hint(&callback)) }
            .contents data-when="auth.type bearer api_key basic oauth2" {
                (at("auth.secret", "Secret", Kind::Secret).hint(if source.is_null() { "It is stored encrypted, and never shown again." } else { "Leave empty to keep it." }))
            }
            .contents data-when="auth.type api_key" { (at("auth.in", "Sent in", Kind::Choice(&PLACES))) (at("auth.name", "Under the name", Kind::Text).hint("Leave empty to use the document's.")) }
            .contents data-when="auth.type oauth2" {
                (at("auth.scopes", "Scopes", Kind::List))
                @if sort != SERVER {
                    (at("auth.flow", "Flow", Kind::Choice(&FLOWS))) (at("auth.authorization_url", "Authorization URL", Kind::Text)) (at("auth.token_url", "Token URL", Kind::Text))
                }
            }
        }
        .actions { button.primary { "Save" } @if sort != SERVER { button data-request={ (request) "&dry_run" } { "Preview tools" } } }
    };
    Form {
        request: &request,
        then: source.is_null().then_some(&then),
        class: "card",
        ..Form::default()
    }
    .around(fields)
}
