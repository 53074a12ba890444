//! The list of agents, and an agent's Activity and Connect tabs.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::{chart, keys};
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind};
use crate::admin::dashboard::form::{self, Form};
use crate::admin::dashboard::layout::{Page, tabs};
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{
    badge, copyable, count, empty_state, items, latency_bound, list, money, number, percent,
    pluralize, text, time,
};
use crate::http::ApiError;

const TABS: [(&str, &str); 5] = [
    ("", "Activity"),
    ("/settings", "Tools and settings"),
    ("/rules", "Rules"),
    ("/try", "Try a tool"),
    ("/connect", "Connect"),
];

pub async fn list_page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let agents = List::new(context, "agent").fetch("agents").await?;
    let when_new = empty_state(
        "No agents yet",
        "An agent is a URL and a key, with the tools that you pick for it.",
    );
    let body = agents.table(&["Name", "Status", "Tools#", "Budget left#"], when_new, |agent| html! {
        td { a href=(context.url(&format!("agents/{}", text(&agent["slug"])))) { (text(&agent["slug"])) } }
        td { (badge(if agent["enabled"] == true { "enabled" } else { "disabled" })) }
        td.n { (count(number(&agent["tool_count"]))) }
        td.n {
            @for budget in list(&agent["budget_status"]) {
                div { (budget_left(budget)) }
            }
            @if agent["budget_status"].is_null() { span.muted { "No budget" } }
        }
    });
    let add = html! { a.button.primary href=(context.url("new/agent")) { "New agent" } };
    Ok(Page::new("agents", "Agents", body).actions(add))
}

pub fn budget_left(budget: &Value) -> Markup {
    html! { (amount(budget, "remaining")) " of " (amount(budget, "limit")) " " (period(budget)) }
}

/// In the budget's own unit. `name` is `limit`, `spent` or `remaining`.
fn amount(budget: &Value, name: &str) -> String {
    match budget.get(format!("{name}_calls")) {
        Some(calls) if calls == 1 => "1 call".into(),
        Some(calls) => format!("{} calls", count(number(calls))),
        None => money(&budget[format!("{name}_cents")]),
    }
}

fn period(budget: &Value) -> &'static str {
    if budget["period"] == "day" {
        "today"
    } else {
        "this month"
    }
}

pub fn tabbed_page(context: &PageContext<'_>, agent: &Value, tab: &str, body: Markup) -> Page {
    let name = text(&agent["slug"]);
    let consequence = "Its keys stop working at once. For seven days it can be restored with its memories, under Workspace. Its usage is kept.";
    let delete = Form::delete(&context.api_path("agents"), agent, "agent", consequence)
        .then_open(context.url("agents"));
    let body = html! { (tabs(context, &format!("agents/{name}"), &TABS, tab)) (body) };
    Page::new("agents", name, body).actions(delete.button("Delete"))
}

pub async fn activity(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let id = text(&agent["id"]);
    let tools = context.get(&format!("agents/{id}/tools")).await?;
    let body = html! {
        @if agent["budget_status"].is_array() {
            .tiles {
                @for budget in list(&agent["budget_status"]) {
                    p.card.figure {
                        span.muted { "Budget left " (period(budget)) }
                        strong { (amount(budget, "remaining")) }
                        small { (amount(budget, "spent")) " of " (amount(budget, "limit")) " spent. It renews " (time(&budget["resets_at"])) "." }
                    }
                }
            }
        }
        (chart::charts(context, id).await?)
        h2 { "Tools, over 30 days" }
        (unused_tools(context, &agent, items(&tools)))
        (tool_table(context, items(&tools)))
        h2 { "Sessions" }
        (sessions(context, &agent).await?)
    };
    Ok(tabbed_page(context, &agent, "", body))
}

fn unused_tools(context: &PageContext<'_>, agent: &Value, tools: &[Value]) -> Markup {
    let unused: Vec<_> = tools.iter().filter(|tool| tool["unused"] == true).collect();
    let names: Vec<_> = unused.iter().map(|tool| text(&tool["name"])).collect();
    let tokens = unused.iter().map(|tool| number(&tool["tokens"])).sum();
    let how_many = pluralize(unused.len(), "tool");
    let path = form::path_of(&context.api_path("agents"), agent);
    let form = Form::new("POST", &format!("{path}/remove-unused-tools?{}", form::precondition(agent)))
        .ask(
            format!("Remove {how_many} from {}?", text(&agent["slug"])),
            &format!("It can no longer call these, until you pick them again under Tools and settings:\n\n{}", names.join("\n")),
        )
        .done(format!("Removed {how_many}."));
    html! {
        @if !unused.is_empty() {
            .card.row {
                p {
                    strong { (how_many) " not used" }
                    span.muted { ", at " (count(tokens)) " tokens. A tool that it has had for less than a week is not counted." }
                }
                (form.wrap(html! { (form::hidden_json("tools", &json!(names))) button { "Remove unused tools" } }))
            }
        }
    }
}

fn tool_table(context: &PageContext<'_>, tools: &[Value]) -> Markup {
    let is_shown = |tool: &&Value| tool["built_in"] == false || tool["usage"].is_object();
    let mut shown: Vec<_> = tools.iter().filter(is_shown).collect();
    shown.sort_by_key(|tool| std::cmp::Reverse(tool["usage"]["calls"].as_u64()));
    let headings = [
        "Tool",
        "Calls#",
        "Errors#",
        "p50#",
        "p95#",
        "Spend#",
        "Last used",
        "Tokens#",
    ];
    let when_new = empty_state(
        "It has picked no tools",
        "Pick some under Tools and settings.",
    );
    List::new(context, "tool").of_tools(shown, 50).table(&headings, when_new, |tool| html! {
        @let usage = &tool["usage"];
        td { code { (text(&tool["name"])) } @if tool["always_ask"] == true { " " (badge("asks first")) } }
        td.n { (count(number(&usage["calls"]))) }
        @if usage.is_null() {
            @for _ in 0..4 { td.n.muted { "–" } }
            td { (badge(if tool["unused"] == true { "unused" } else { "new" })) }
        } @else {
            td.n { (percent(&usage["errors"], &usage["calls"])) }
            td.n { (latency_bound(&usage["p50_ms_at_most"])) } td.n { (latency_bound(&usage["p95_ms_at_most"])) }
            td.n { (money(&usage["cost_cents"])) } td { (time(&usage["last_call_at"])) }
        }
        td.n { (count(number(&tool["tokens"]))) }
    })
}

async fn sessions(context: &PageContext<'_>, agent: &Value) -> Result<Markup, ApiError> {
    let target = format!("sessions?agent={}&limit=20", text(&agent["id"]));
    let sessions = List::new(context, "session")
        .prefixed("session_")
        .fetch(&target)
        .await?;
    let headings = [
        "Session",
        "Started",
        "Calls#",
        "Errors#",
        "Tool spend#",
        "Tokens in#",
        "Tokens out#",
        "Model cost#",
    ];
    let when_new = empty_state(
        "No sessions",
        "A runtime names its conversations with the header Toolgate-Session-Id.",
    );
    Ok(sessions.table(&headings, when_new, |session| html! {
        @let id = text(&session["session_id"]);
        td { a href=(context.url_with("usage", &[("agent", text(&agent["slug"])), ("session", id)])) { (id) } }
        td { (time(&session["started_at"])) }
        @for key in ["calls", "errors", "cost_cents", "input_tokens", "output_tokens", "model_cost_cents"] {
            td.n { @if key.ends_with("cents") { (money(&session[key])) } @else { (count(number(&session[key]))) } }
        }
    }))
}

pub async fn connect(context: &PageContext<'_>, name: &str) -> Result<Page, ApiError> {
    let agent = context.get(&format!("agents/{name}")).await?;
    let keys = List::new(context, "key")
        .fetch(&format!("keys?agent={}", text(&agent["id"])))
        .await?;
    let name = text(&agent["slug"]);
    let url = text(&agent["mcp_url"]);
    let server = json!({"type": "http", "url": url, "headers": {"Authorization": "Bearer KEY"}});
    let add_key = html! { (form::hidden_json("scope", &json!("agent"))) (form::hidden_json("agent", &agent["id"]))
        (keys::optional_fields()) (Field::new("user", "Calls as the user (optional)", Kind::Text)) button.primary { "Add a key" }
    };
    let body = html! {
        .card.stack {
            (copyable("MCP URL", url))
            @if agent["sign_in"] == true { p.muted { "Members need only this URL: their client asks them to sign in. A key works too." } }
            (copyable("Claude Code", &format!("claude mcp add --transport http {name} {url} --header 'Authorization: Bearer KEY'")))
            (copyable("Cursor and most other clients", &format!("{:#}", json!({"mcpServers": { name: server }}))))
        }
        .heading {
            div { h2 { "Keys" } p.muted { "To rotate with no downtime: add a key, deploy it, and revoke the old one." } }
        }
        (Form::new("POST", &context.api_path("keys")).key(name).class("filters card").done("Added a key.").wrap(add_key))
        (keys::table(context, &keys))
    };
    Ok(tabbed_page(context, &agent, "/connect", body))
}
