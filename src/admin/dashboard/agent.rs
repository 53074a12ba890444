//! Agents: the list, what one uses, how to connect to it, and trying its tools.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::form::{self, Field, Form, Kind};
use super::layout::{Page, tabs};
use super::show::{
    at_most, badge, copyable, count, counted, empty, items, list, money, next_page, number,
    percent, plain, price, table, text, time,
};
use super::{PageContext, chart, workspace};
use crate::admin::Query;
use crate::config;
use crate::http::ApiError;

pub async fn list_page(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let agents = visit.page("agents").await?;
    let body = html! {
        (table(&["Name", "Status", "Tools", "Daily budget#"], items(&agents), empty("No agents yet", "An agent is a URL and a key, with the tools that you pick for it."), |agent| html! {
            td { a href={ "/dashboard/agents/" (text(&agent["slug"])) } { (text(&agent["slug"])) } }
            td { (badge(if agent["enabled"] == true { "enabled" } else { "disabled" })) }
            td { code { (crate::json::truncate(&plain(&agent["tools"]), 120)) } }
            td.n { @if let Some(cents) = agent["budget"]["cents_per_day"].as_f64() { (money(cents)) } @else { "–" } }
        }))
        (next_page(visit, &agents))
    };
    Ok(Page::new("agents", "Agents", body)
        .actions(html! { a.button.primary href="/dashboard/new/agent" { "New agent" } }))
}

pub fn framed(visit: &PageContext<'_>, agent: &Value, tab: &str, body: Markup) -> Page {
    let (name, views) = (
        text(&agent["slug"]),
        [
            ("", "Activity"),
            ("/settings", "Tools and settings"),
            ("/try", "Try a tool"),
            ("/connect", "Connect"),
        ],
    );
    let consequence = "Its keys stop working at once. For seven days it can be restored with its memories, under Workspace. Its usage is kept.";
    let body = html! { (tabs(&format!("/dashboard/agents/{name}"), &views, tab)) (body) };
    Page::new("agents", name, body).actions(form::delete(
        "Delete",
        &visit.own(&format!("agents/{name}")),
        consequence,
        Some("/dashboard/agents"),
    ))
}

/// Takes the tools out of `tools`, or where a pattern picks them, excludes them.
fn removal(visit: &PageContext<'_>, agent: &Value, names: &[&str], label: &str) -> Markup {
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
    let fields = html! { (form::fixed("tools", &json!(config.tools))) (form::fixed("exclude_tools", &excluded.collect())) button { (label) } };
    Form {
        request: &form::saving(&visit.own("agents"), agent),
        class: "inline",
        ..Form::default()
    }
    .around(fields)
}

pub async fn activity(visit: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = visit.get(&format!("agents/{name}")).await?;
    let name = text(&agent["slug"]);
    let (tools, sessions) = (
        visit.get(&format!("agents/{name}/tools")).await?,
        visit
            .get(&format!("sessions?agent={name}&limit=20"))
            .await?,
    );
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
    let body = html! {
        (chart::charts(visit, name).await?)
        h2 { "Tools, over 30 days" }
        @if !unused.is_empty() {
            .card.row {
                p { strong { (counted(unused.len(), "tool")) " not used" } span.muted { ", and listed at " (count(unused.iter().map(|tool| number(&tool["tokens"])).sum())) " tokens in every conversation." } }
                (removal(visit, &agent, &names, "Remove unused tools"))
            }
        }
        (table(&["Tool", "Calls#", "Errors#", "p50#", "p95#", "Spend#", "Last used", "Tokens#"], shown, empty("It has picked no tools", "Pick some under Tools and settings."), |tool| html! {
            @let usage = &tool["usage"];
            td { code { (text(&tool["name"])) } @if tool["always_ask"] == true { " " (badge("asks first")) } }
            td.n { (count(number(&usage["calls"]))) }
            @if usage.is_null() { @for _ in 0..4 { td.n.muted { "–" } } td { (badge("unused")) } } @else {
                td.n { (percent(&usage["errors"], &usage["calls"])) } td.n { (at_most(&usage["p50_ms_at_most"])) } td.n { (at_most(&usage["p95_ms_at_most"])) }
                td.n { (money(number(&usage["cost_cents"]))) } td { (time(&usage["last_call_at"])) }
            }
            td.n { (count(number(&tool["tokens"]))) }
        }))
        h2 { "Latest sessions" }
        (table(&["Session", "Started", "Calls#", "Errors#", "Tool spend#", "Tokens in#", "Tokens out#", "Model cost#"], items(&sessions),
            empty("No sessions", "A runtime names its conversations with the header Toolgate-Session-Id."), |session| html! {
            td { a href={ "/dashboard/usage?" (Query::default().with("session", session["session_id"].as_str()).encode()) } { (text(&session["session_id"])) } }
            td { (time(&session["started_at"])) }
            @for key in ["calls", "errors", "cost_cents", "input_tokens", "output_tokens", "model_cost_cents"] {
                td.n { (if key.ends_with("cents") { money } else { count }(number(&session[key]))) }
            }
        }))
    };
    Ok(framed(visit, &agent, "", body))
}

pub async fn connect(visit: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let (agent, keys) = (
        visit.get(&format!("agents/{name}")).await?,
        visit.get("keys?limit=1000").await?,
    );
    let (name, url) = (text(&agent["slug"]), text(&agent["mcp_url"]));
    let server = json!({"type": "http", "url": url, "headers": {"Authorization": "Bearer KEY"}});
    let add = html! { (form::fixed("scope", &json!("agent"))) (form::fixed("agent", &agent["slug"])) button.primary { "Add a key" } };
    let body = html! {
        .card.stack {
            (copyable("MCP URL", url))
            (copyable("Claude Code", &format!("claude mcp add --transport http {name} {url} --header 'Authorization: Bearer KEY'")))
            (copyable("Cursor and most other clients", &format!("{:#}", json!({"mcpServers": { name: server }}))))
        }
        .heading {
            div { h2 { "Keys" } p.muted { "To rotate with no downtime: add a key, deploy it, and revoke the old one." } }
            (Form { request: &format!("POST {}", visit.own("keys")), class: "inline", ..Form::default() }.around(add))
        }
        (workspace::key_table(visit, items(&keys).iter().filter(|key| key["agent"] == name)))
    };
    Ok(framed(visit, &agent, "/connect", body))
}

pub async fn try_out(visit: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = visit.get(&format!("agents/{name}")).await?;
    let tools_with = async |chosen| {
        visit
            .get(&format!(
                "agents/{name}/tools?{}",
                Query::default().with("schema", Some(chosen)).encode()
            ))
            .await
    };
    let all = tools_with("").await?;
    let chosen = visit
        .query
        .text("tool")
        .unwrap_or(text(&all["items"][0]["name"]));
    let tools = tools_with(chosen).await?;
    let call = |tool: &Value| {
        let schema = &tool["input_schema"];
        let fields = html! {
            p.muted { (text(&tool["description"])) }
            (form::fixed("name", &tool["name"]))
            .fields data-sparse {
                @for (key, property) in schema["properties"].as_object().into_iter().flatten() { (argument(key, property, list(&schema["required"]).contains(&json!(key)))) }
            }
            .actions { button.primary { "Call it" } span.muted { "A real call, made as this agent. Price: " (price(&tool["price_cents"])) } }
        };
        Form {
            request: &format!("POST {}", visit.own(&format!("agents/{name}/call"))),
            class: "card",
            ..Form::default()
        }
        .around(fields)
    };
    let body = html! {
        form.filters {
            label.field { span { "Tool" } select name="tool" { @for tool in items(&tools) { option selected[tool["name"] == chosen] { (text(&tool["name"])) } } } }
            button { "Open" }
        }
        @if let Some(tool) = items(&tools).iter().find(|tool| tool["name"] == chosen) { (call(tool)) }
    };
    Ok(framed(visit, &agent, "/try", body))
}

/// Numbers and booleans are sent as text, which the gateway's own check reads as what the schema asks for.
fn argument(key: &str, schema: &Value, is_required: bool) -> Markup {
    let choices = if schema["type"] == "boolean" {
        vec!["true".into(), "false".into()]
    } else {
        Vec::from_iter(list(&schema["enum"]).iter().map(plain))
    };
    let choices: Vec<_> = [("", "")]
        .into_iter()
        .chain(
            choices
                .iter()
                .map(|choice| (choice.as_str(), choice.as_str())),
        )
        .collect();
    let kind = match text(&schema["type"]) {
        _ if choices.len() > 1 => Kind::Choice(&choices),
        "string" => Kind::Text,
        "integer" | "number" => Kind::Number,
        _ => Kind::Json,
    };
    let members: Value = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|members| members.keys().cloned())
        .take(30)
        .collect();
    let shape = if kind == Kind::Json {
        format!(" JSON. {}", plain(&members))
    } else {
        String::new()
    };
    let hint = format!(
        "{}{shape}",
        crate::json::truncate(text(&schema["description"]), 200)
    );
    let name = format!("arguments.{}", key.replace('%', "%25").replace('.', "%2E"));
    html! { (Field { name, label: key, kind, value: Value::Null, hint: hint.trim(), is_required }) }
}
