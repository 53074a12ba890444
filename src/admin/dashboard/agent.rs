//! The list of agents, and an agent's Activity, Connect and Try a tool tabs.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::form::{self, Field, Form, Kind};
use super::layout::{Page, tabs};
use super::show::{
    badge, copyable, count, empty_state, items, latency_bound, list, money, next_page, number,
    percent, plain_text, pluralize, price, table, text, time,
};
use super::{PageContext, chart, workspace};
use crate::admin::Query;
use crate::config;
use crate::http::ApiError;

const TABS: [(&str, &str); 4] = [
    ("", "Activity"),
    ("/settings", "Tools and settings"),
    ("/try", "Try a tool"),
    ("/connect", "Connect"),
];

pub async fn list_page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let agents = context.get_page("agents").await?;
    let body = html! {
        (table(&["Name", "Status", "Tools", "Daily budget#"], items(&agents), empty_state("No agents yet", "An agent is a URL and a key, with the tools that you pick for it."), |agent| html! {
            td { a href={ "/dashboard/agents/" (text(&agent["slug"])) } { (text(&agent["slug"])) } }
            td { (badge(if agent["enabled"] == true { "enabled" } else { "disabled" })) }
            td { code { (crate::json::truncate(&plain_text(&agent["tools"]), 120)) } }
            td.n { @if let Some(cents) = agent["budget"]["cents_per_day"].as_f64() { (money(cents)) } @else { "–" } }
        }))
        (next_page(context, &agents))
    };
    Ok(Page::new("agents", "Agents", body)
        .actions(html! { a.button.primary href="/dashboard/new/agent" { "New agent" } }))
}

pub fn tabbed_page(context: &PageContext<'_>, agent: &Value, tab: &str, body: Markup) -> Page {
    let name = text(&agent["slug"]);
    let consequence = "Its keys stop working at once. For seven days it can be restored with its memories, under Workspace. Its usage is kept.";
    let body = html! { (tabs(&format!("/dashboard/agents/{name}"), &TABS, tab)) (body) };
    Page::new("agents", name, body).actions(form::delete(
        "Delete",
        &context.workspace_path(&format!("agents/{name}")),
        consequence,
        Some("/dashboard/agents"),
    ))
}

/// A form that removes `names` from the agent's `tools`, and excludes those that a pattern still selects.
fn remove_tools_form(
    context: &PageContext<'_>,
    agent: &Value,
    names: &[&str],
    label: &str,
) -> Markup {
    let Ok(mut config) = serde_json::from_value::<config::Agent>(agent.clone()) else {
        return html! {};
    };
    config
        .tools
        .retain(|pattern| !names.contains(&pattern.as_str()));
    let excluded = config
        .exclude_tools
        .iter()
        .map(|pattern| pattern.as_str())
        .chain(names.iter().copied().filter(|name| config.selects(name)));
    let fields = html! { (form::hidden_json("tools", &json!(config.tools))) (form::hidden_json("exclude_tools", &excluded.collect())) button { (label) } };
    Form {
        request: &form::save_request(&context.workspace_path("agents"), agent),
        class: "inline",
        ..Form::default()
    }
    .wrap(fields)
}

pub async fn activity(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let name = text(&agent["slug"]);
    let tools = context.get(&format!("agents/{name}/tools")).await?;
    let sessions = context
        .get(&format!("sessions?agent={name}&limit=20"))
        .await?;
    let mut shown: Vec<_> = items(&tools)
        .iter()
        .filter(|tool| tool["built_in"] == false || tool["usage"].is_object())
        .collect();
    shown.sort_by_key(|tool| std::cmp::Reverse(tool["usage"]["calls"].as_u64()));
    let unused: Vec<_> = shown
        .iter()
        .filter(|tool| tool["usage"].is_null())
        .collect();
    let names: Vec<_> = unused.iter().map(|tool| text(&tool["name"])).collect();
    let unused_tokens = unused.iter().map(|tool| number(&tool["tokens"])).sum();
    let body = html! {
        (chart::charts(context, name).await?)
        h2 { "Tools, over 30 days" }
        @if !unused.is_empty() {
            .card.row {
                p { strong { (pluralize(unused.len(), "tool")) " not used" } span.muted { ", and listed at " (count(unused_tokens)) " tokens in every conversation." } }
                (remove_tools_form(context, &agent, &names, "Remove unused tools"))
            }
        }
        (table(&["Tool", "Calls#", "Errors#", "p50#", "p95#", "Spend#", "Last used", "Tokens#"], shown, empty_state("It has picked no tools", "Pick some under Tools and settings."), |tool| html! {
            @let usage = &tool["usage"];
            td { code { (text(&tool["name"])) } @if tool["always_ask"] == true { " " (badge("asks first")) } }
            td.n { (count(number(&usage["calls"]))) }
            @if usage.is_null() { @for _ in 0..4 { td.n.muted { "–" } } td { (badge("unused")) } } @else {
                td.n { (percent(&usage["errors"], &usage["calls"])) } td.n { (latency_bound(&usage["p50_ms_at_most"])) } td.n { (latency_bound(&usage["p95_ms_at_most"])) }
                td.n { (money(number(&usage["cost_cents"]))) } td { (time(&usage["last_call_at"])) }
            }
            td.n { (count(number(&tool["tokens"]))) }
        }))
        h2 { "Latest sessions" }
        (table(&["Session", "Started", "Calls#", "Errors#", "Tool spend#", "Tokens in#", "Tokens out#", "Model cost#"], items(&sessions),
            empty_state("No sessions", "A runtime names its conversations with the header Toolgate-Session-Id."), |session| html! {
            td { a href={ "/dashboard/usage?" (Query::default().with("session", session["session_id"].as_str()).encode()) } { (text(&session["session_id"])) } }
            td { (time(&session["started_at"])) }
            @for key in ["calls", "errors", "cost_cents", "input_tokens", "output_tokens", "model_cost_cents"] {
                @let value = number(&session[key]);
                td.n { @if key.ends_with("cents") { (money(value)) } @else { (count(value)) } }
            }
        }))
    };
    Ok(tabbed_page(context, &agent, "", body))
}

pub async fn connect(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let keys = context.get("keys?limit=1000").await?;
    let name = text(&agent["slug"]);
    let url = text(&agent["mcp_url"]);
    let server = json!({"type": "http", "url": url, "headers": {"Authorization": "Bearer KEY"}});
    let add_key = html! { (form::hidden_json("scope", &json!("agent"))) (form::hidden_json("agent", &agent["slug"])) button.primary { "Add a key" } };
    let body = html! {
        .card.stack {
            (copyable("MCP URL", url))
            (copyable("Claude Code", &format!("claude mcp add --transport http {name} {url} --header 'Authorization: Bearer KEY'")))
            (copyable("Cursor and most other clients", &format!("{:#}", json!({"mcpServers": { name: server }}))))
        }
        .heading {
            div { h2 { "Keys" } p.muted { "To rotate with no downtime: add a key, deploy it, and revoke the old one." } }
            (Form { request: &format!("POST {}", context.workspace_path("keys")), class: "inline", ..Form::default() }.wrap(add_key))
        }
        (workspace::key_table(context, items(&keys).iter().filter(|key| key["agent"] == name)))
    };
    Ok(tabbed_page(context, &agent, "/connect", body))
}

pub async fn try_tool(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let list_with_schema_of = async |tool| {
        let query = Query::default().with("schema", Some(tool)).encode();
        context.get(&format!("agents/{name}/tools?{query}")).await
    };
    let without_schemas = list_with_schema_of("").await?;
    let first_tool = text(&without_schemas["items"][0]["name"]);
    let chosen = context.query.text("tool").unwrap_or(first_tool);
    let tools = list_with_schema_of(chosen).await?;
    let call_form = |tool: &Value| {
        let schema = &tool["input_schema"];
        let fields = html! {
            p.muted { (text(&tool["description"])) }
            (form::hidden_json("name", &tool["name"]))
            .fields data-sparse {
                @for (key, property) in schema["properties"].as_object().into_iter().flatten() { (argument_field(key, property, list(&schema["required"]).contains(&json!(key)))) }
            }
            .actions { button.primary { "Call it" } span.muted { "A real call, made as this agent. Price: " (price(&tool["price_cents"])) } }
        };
        Form {
            request: &format!(
                "POST {}",
                context.workspace_path(&format!("agents/{name}/call"))
            ),
            class: "card",
            ..Form::default()
        }
        .wrap(fields)
    };
    let body = html! {
        form.filters {
            label.field { span { "Tool" } select name="tool" { @for tool in items(&tools) { option selected[tool["name"] == chosen] { (text(&tool["name"])) } } } }
            button { "Open" }
        }
        @if let Some(tool) = items(&tools).iter().find(|tool| tool["name"] == chosen) { (call_form(tool)) }
    };
    Ok(tabbed_page(context, &agent, "/try", body))
}

/// Numbers and booleans are sent as strings. The gateway's argument validator coerces them to the schema's type.
fn argument_field(key: &str, schema: &Value, is_required: bool) -> Markup {
    let allowed_values = if schema["type"] == "boolean" {
        vec!["true".into(), "false".into()]
    } else {
        Vec::from_iter(list(&schema["enum"]).iter().map(plain_text))
    };
    let mut choices = vec![("", "")];
    for value in &allowed_values {
        choices.push((value.as_str(), value.as_str()));
    }
    let kind = match text(&schema["type"]) {
        _ if choices.len() > 1 => Kind::Choice(&choices),
        "string" => Kind::Text,
        "integer" | "number" => Kind::Number,
        _ => Kind::Json,
    };
    let properties: Value = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|properties| properties.keys().cloned())
        .take(30)
        .collect();
    let mut hint = crate::json::truncate(text(&schema["description"]), 200).to_string();
    if kind == Kind::Json {
        hint += &format!(" JSON. {}", plain_text(&properties));
    }
    let name = format!("arguments.{}", key.replace('%', "%25").replace('.', "%2E"));
    html! { (Field { name, label: key, kind, value: Value::Null, hint: hint.trim(), is_required }) }
}
