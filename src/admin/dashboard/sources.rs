//! Data APIs, connections and remote MCP servers.

use maud::{Markup, html};
use serde_json::Value;

use super::form::{self, Form, Kind, field};
use super::layout::Page;
use super::show::{
    badge, empty_state, items, list, next_page, plain_text, pluralize, price, table, text, time,
};
use super::{PageContext, inbox};
use crate::config;
use crate::http::ApiError;

#[derive(Clone, Copy, PartialEq)]
pub struct SourceType {
    noun: &'static str,
    /// The collection's name in the admin API.
    collection: &'static str,
    /// The path segment of its pages in the dashboard.
    url_segment: &'static str,
    /// The sidebar section that its pages belong to.
    section: &'static str,
}

pub const DATA_API: SourceType = SourceType {
    noun: "data API",
    collection: "data-apis",
    url_segment: "apis",
    section: "apis",
};
pub const CONNECTION: SourceType = SourceType {
    noun: "connection",
    collection: "connections",
    url_segment: "connections",
    section: "connections",
};
pub const SERVER: SourceType = SourceType {
    noun: "MCP server",
    collection: "mcp-servers",
    url_segment: "servers",
    section: "connections",
};

fn link(source_type: SourceType, source: &Value) -> Markup {
    html! { a href={ "/dashboard/" (source_type.url_segment) "/" (text(&source["slug"])) } { (text(&source["slug"])) } }
}

fn source_type_of(tool_name: &str) -> SourceType {
    if tool_name.starts_with("data_") {
        DATA_API
    } else if tool_name.starts_with("connection_") {
        CONNECTION
    } else {
        SERVER
    }
}

/// Returns those of `tools` that come from `source`.
fn tools_of<'a>(tools: &'a Value, source_type: SourceType, source: &Value) -> Vec<&'a Value> {
    items(tools)
        .iter()
        .filter(|tool| tool["source"] == source["slug"])
        .filter(|tool| source_type_of(text(&tool["name"])) == source_type)
        .collect()
}

/// Returns a sentence that names the agents which would lose any of `tools`.
async fn removal_warning(context: &PageContext<'_>, tools: &[&Value]) -> Result<String, ApiError> {
    let agents = context.get("agents?limit=1000").await?;
    let mut affected = Vec::new();
    for agent in items(&agents) {
        if let Ok(config) = serde_json::from_value::<config::Agent>(agent.clone())
            && tools.iter().any(|tool| config.selects(text(&tool["name"])))
        {
            affected.push(text(&agent["slug"]));
        }
    }
    if affected.is_empty() {
        return Ok("No agent of this workspace uses its tools.".into());
    }
    Ok(format!(
        "These agents will lose tools: {}.",
        affected.join(", ")
    ))
}

pub async fn data_apis(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let apis = context.get_global("data-apis?limit=1000").await?;
    let workspace = context
        .get_global(&format!("workspaces/{}", context.workspace))
        .await?;
    let request = form::save_request("workspaces", &workspace);
    let enabled = list(&workspace["data_apis"]);
    let mut cards = Vec::new();
    for api in items(&apis) {
        let tools = context
            .get_global(&format!("data-apis/{}/tools", text(&api["slug"])))
            .await?;
        let tools = tools_of(&tools, DATA_API, api);
        let is_enabled = enabled.contains(&api["slug"]);
        let mut toggled = enabled.to_vec();
        if is_enabled {
            toggled.retain(|slug| *slug != api["slug"]);
        } else {
            toggled.push(api["slug"].clone());
        }
        let toggled = Value::Array(toggled);
        let confirm = if is_enabled {
            Some(removal_warning(context, &tools).await?)
        } else {
            None
        };
        let toggle = html! { (form::hidden_json("data_apis", &toggled)) @if is_enabled { button { "Disable" } } @else { button.primary { "Enable" } } };
        cards.push(html! {
            article.card {
                header { h2 { (link(DATA_API, api)) } @if is_enabled { (badge("enabled")) } }
                p.muted { (pluralize(tools.len(), "tool")) " · " (price(&api["cost_cents"])) " for each call" }
                (Form { request: &request, confirm: confirm.as_deref(), ..Form::default() }.wrap(toggle))
            }
        });
    }
    let body = html! {
        @if cards.is_empty() { (empty_state("No data APIs are on offer", "The operator adds them. For an API with your own key, add a connection.")) }
        .tiles { @for card in cards { (card) } }
    };
    let add = html! { @if context.caller.is_operator() { a.button.primary href="/dashboard/new/api" { "Add a data API" } } };
    Ok(Page::new("apis", "Data APIs", body)
        .lead("They need no key of yours, and are paid for in credits.")
        .actions(add))
}

pub async fn connections(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let connections = context.get_page("connections").await?;
    let servers = context.get("mcp-servers?limit=1000").await?;
    let tools = context.get("tools").await?;
    let body = html! {
        h2 { "APIs" }
        (table(&["Name", "Health", "Signs in with", "Tools#", "Price#"], items(&connections), empty_state("No API is connected", "All that you need is its OpenAPI document."), |source| html! {
            td { (link(CONNECTION, source)) } td { (badge(text(&source["health"]["status"]))) } td { (source["auth"]["type"].as_str().unwrap_or("none").replace('_', " ")) }
            td.n { (tools_of(&tools, CONNECTION, source).len()) } td.n { (price(&source["cost_cents"])) }
        }))
        (next_page(context, &connections))
        h2 { "MCP servers" }
        (table(&["Name", "Health", "Checked", "Tools#"], items(&servers), empty_state("No MCP server is connected", "A vendor's server gets the same checks and log as every other tool."), |server| html! {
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

/// The page of the source `name`, or without a name the form that creates one.
pub async fn detail_page(
    context: &PageContext<'_>,
    source_type: SourceType,
    name: Option<&str>,
) -> Result<Page, ApiError> {
    let collection = if source_type == DATA_API {
        source_type.collection.into()
    } else {
        context.workspace_path(source_type.collection)
    };
    let Some(name) = name else {
        return Ok(Page::new(
            source_type.section,
            format!("New {}", source_type.noun),
            settings(context, source_type, &collection, &Value::Null),
        ));
    };
    let path = format!("{collection}/{name}");
    let source = context.get_global(&path).await?;
    let tools = if source_type == DATA_API {
        context.get_global(&format!("{path}/tools")).await?
    } else {
        context.get("tools").await?
    };
    let tools = tools_of(&tools, source_type, &source);
    let may_edit = source_type != DATA_API || context.caller.is_operator();
    let changes = if source_type == SERVER {
        context.get_global(&format!("{path}/changes")).await?
    } else {
        Value::Null
    };
    let oauth = &source["oauth"];
    let health = &source["health"];
    let body = html! {
        #status.stack data-live {
            @if oauth.is_object() {
                @let state = if oauth["connected"] == true { "connected" } else { "not_connected" };
                .card.row id=(state) {
                    p { strong { "OAuth " } (badge(state)) " " span.muted { (text(&oauth["reason"])) } }
                    @if oauth["connected"] == true { (form::delete("Disconnect", &format!("{path}/connect"), "Its calls will fail until it is connected again.", None)) }
                    @else if oauth["redirect_uri"].is_string() || source_type == SERVER { (form::button("Connect", &format!("POST {path}/connect"))) }
                }
            }
            @if health.is_object() {
                .card.row id={ "health-" (text(&health["status"])) } {
                    p { strong { "Health " } (badge(text(&health["status"]))) " " span.muted { (text(&health["error"])) " " @if health["warnings"].is_array() { (plain_text(&health["warnings"])) } } }
                }
            }
            @for change in items(&changes) {
                article.card.case id=(text(&change["id"])) {
                    header { h2 { "The server has " (text(&change["change"])) " " code { (text(&change["tool"])) } } }
                    @for part in list(&change["diff"]) { p { code { (text(&part["path"])) } } (inbox::diff(&part["accepted"], &part["offered"])) }
                    (Form { request: &format!("POST {path}/accept"), ..Form::default() }.wrap(html! { (form::hidden_json("changes", &change["id"])) button.primary { "Accept" } }))
                }
            }
        }
        h2 { (pluralize(tools.len(), "tool")) }
        .scroll tabindex="0" {
            (table(&["Tool", "Does", "Tokens#", "Price#"], &tools, empty_state("It has no tools yet", "They appear once it can be reached."), |tool| html! {
                td { code { (text(&tool["name"])) } } td.muted { (text(&tool["description"])) } td.n { (tool["tokens"]) } td.n { (price(&tool["price_cents"])) }
            }))
        }
        @if may_edit { h2 { "Settings" } (settings(context, source_type, &collection, &source)) }
    };
    let consequence = removal_warning(context, &tools).await?;
    let actions = html! {
        @if may_edit {
            @if source_type == SERVER || source["openapi"]["url"].is_string() { (form::button("Fetch again", &format!("POST {path}/refresh"))) }
            (form::delete("Delete", &path, &consequence, Some(&format!("/dashboard/{}", source_type.section))))
        }
    };
    Ok(Page::new(source_type.section, text(&source["slug"]), body).actions(actions))
}

fn settings(
    context: &PageContext<'_>,
    source_type: SourceType,
    collection: &str,
    source: &Value,
) -> Markup {
    const AUTH_TYPES: [(&str, &str); 5] = [
        ("none", "Nothing"),
        ("bearer", "Bearer token"),
        ("api_key", "API key"),
        ("basic", "User and password"),
        ("oauth2", "OAuth"),
    ];
    const API_KEY_LOCATIONS: [(&str, &str); 4] = [
        ("", "As the document says"),
        ("header", "A header"),
        ("query", "The query"),
        ("cookie", "A cookie"),
    ];
    const OAUTH_FLOWS: [(&str, &str); 3] = [
        ("", "As the document says"),
        ("authorization_code", "A person signs in"),
        ("client_credentials", "Client credentials"),
    ];
    let input = |name, label, kind| field(source, name, label, kind);
    let request = form::save_request(collection, source);
    let created_page = format!("/dashboard/{}/{{slug}}", source_type.url_segment);
    let callback = format!(
        "Register {}/oauth/callback with the vendor.",
        context.admin.public_url
    );
    let fields = html! {
        .fields {
            (form::slug(source))
            @if source_type == SERVER {
                (input("url", "Its URL", Kind::Text).required())
                (input("pinning", "Review changes first", Kind::Switch).with_default(true).hint("New and changed tools wait for you."))
            } @else {
                .contents data-sparse {
                    (input("openapi.url", "URL of its OpenAPI document", Kind::Text))
                    (input("openapi.text", "Or upload the document", Kind::File).hint("JSON or YAML."))
                }
                (input("base_url", "Base URL", Kind::Text).hint("Leave empty to use the document's own."))
            }
            (input("cost_cents", "Price of a call, in cents", Kind::Number).with_default(0).required())
        }
        .fields {
            (input("auth.type", "Signs in with", Kind::Choice(&AUTH_TYPES)))
            .contents data-when="auth.type basic" { (input("auth.username", "User", Kind::Text)) }
            .contents data-when="auth.type oauth2" { (input("auth.client_id", "Client id", Kind::Text).hint(&callback)) }
            .contents data-when="auth.type bearer api_key basic oauth2" {
                (input("auth.secret", "Secret", Kind::Secret).hint(if source.is_null() { "It is stored encrypted, and never shown again." } else { "Leave empty to keep it." }))
            }
            .contents data-when="auth.type api_key" { (input("auth.in", "Sent in", Kind::Choice(&API_KEY_LOCATIONS))) (input("auth.name", "Under the name", Kind::Text).hint("Leave empty to use the document's.")) }
            .contents data-when="auth.type oauth2" {
                (input("auth.scopes", "Scopes", Kind::List))
                @if source_type != SERVER {
                    (input("auth.flow", "Flow", Kind::Choice(&OAUTH_FLOWS))) (input("auth.authorization_url", "Authorization URL", Kind::Text)) (input("auth.token_url", "Token URL", Kind::Text))
                }
            }
        }
        .actions { button.primary { "Save" } @if source_type != SERVER { button data-request={ (request) "&dry_run" } { "Preview tools" } } }
    };
    Form {
        request: &request,
        redirect_to: source.is_null().then_some(&created_page),
        class: "card",
        ..Form::default()
    }
    .wrap(fields)
}
