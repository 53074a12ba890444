//! The usage log, the credit ledger and the audit log.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::form::{self, Form, Kind, field};
use super::layout::{Page, tabs};
use super::show::{
    badge, count, empty_state, items, money, next_page, number, plain_text, table, text, time,
};
use super::{PageContext, page_not_found};
use crate::config::random_token;
use crate::http::ApiError;

pub async fn page(context: &PageContext<'_>, tab: &[&str]) -> Result<Page, ApiError> {
    let (tab, body) = match tab {
        [] => ("", calls(context).await?),
        ["ledger"] => ("/ledger", ledger(context).await?),
        ["audit"] => ("/audit", audit(context).await?),
        _ => return Err(page_not_found()),
    };
    let tab_bar = tabs(
        "/dashboard/usage",
        &[
            ("", "Calls"),
            ("/ledger", "Credits"),
            ("/audit", "Audit log"),
        ],
        tab,
    );
    Ok(Page::new("usage", "Usage", html! { (tab_bar) (body) }))
}

async fn calls(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    // An invalid filter is shown under the form instead of failing the page.
    let calls = context
        .get(&format!("usage?{}", context.query.encode()))
        .await;
    let agents = context.get("agents?limit=1000").await?;
    let filters = Value::from_iter(
        ["agent", "tool", "status", "session", "request_id"]
            .map(|key| (key, context.query.text(key))),
    );
    let mut agent_choices = vec![("", "All")];
    for agent in items(&agents) {
        let slug = text(&agent["slug"]);
        agent_choices.push((slug, slug));
    }
    let agent_name = |id: &Value| {
        items(&agents)
            .iter()
            .find(|agent| agent["id"] == *id)
            .map_or("–", |agent| text(&agent["slug"]))
    };
    Ok(html! {
        form.filters {
            (field(&filters, "agent", "Agent", Kind::Choice(&agent_choices)))
            (field(&filters, "status", "Outcome, such as error or 401", Kind::Text))
            (field(&filters, "tool", "Tool", Kind::Text)) (field(&filters, "session", "Session", Kind::Text))
            (field(&filters, "request_id", "Request id", Kind::Text))
            @for (key, label) in [("since", "From"), ("until", "Before")] { label.field { span { (label) } input type="date" name=(key) value=[context.query.text(key)]; } }
            button { "Filter" }
            a.button href={ (super::API_PREFIX) (context.workspace_path("usage.csv?")) (context.query.with("cursor", None).encode()) } download="usage.csv" { "Export CSV" }
        }
        @match &calls {
            Err(error) => p.mistake role="alert" { (error) },
            Ok(calls) => {
                (table(&["When", "Agent", "Tool", "Outcome", "Latency#", "Cost#"], items(calls), empty_state("No calls", "Every call that an agent makes is listed here."), |call| html! {
                    @let metadata = &call["metadata"];
                    td { (time(&call["created_at"])) } td { (agent_name(&metadata["deployed_agent_id"])) } td { code { (text(&metadata["tool_name"])) } }
                    td {
                        (badge(metadata["error_code"].as_str().unwrap_or("success")))
                        @if let Some(status) = metadata["upstream_status"].as_u64() { " HTTP " (status) }
                        @if let Some(message) = metadata["error_message"].as_str() {
                            div.muted { (message) }
                            @if let Some(id) = metadata["request_id"].as_str() { div.muted { "Request " code { (id) } } }
                        }
                    }
                    td.n { (count(number(&call["latency_ms"]))) " ms" } td.n { (money(number(&call["cost_cents"]))) }
                }))
                (next_page(context, calls))
            }
        }
    })
}

async fn ledger(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let ledger = context.get_page("credits/ledger").await?;
    // The idempotency key is generated with the page, so submitting the form twice adds the credits once.
    let top_up = html! {
        (form::hidden_json("idempotency_key", &json!(random_token::<8>("dashboard-"))))
        (field(&Value::Null, "amount_cents", "Amount, in cents", Kind::Number).required()) button.primary { "Add credits" }
    };
    Ok(html! {
        .card.row {
            p.figure { span.muted { "Balance" } strong { (money(number(&ledger["balance_cents"]))) } }
            @if context.caller.is_operator() { (Form { request: &format!("POST {}", context.workspace_path("credits")), class: "filters", ..Form::default() }.wrap(top_up)) }
        }
        (table(&["When", "What", "Amount#"], items(&ledger), empty_state("No credits yet", "Only tools with a price need them. The operator adds them."), |entry| html! {
            td { (time(&entry["at"])) }
            td { @if entry["kind"] == "top_up" { "Top-up " span.muted { (text(&entry["idempotency_key"])) } } @else { "Calls in this hour" } }
            td.n { (money(number(&entry["amount_cents"]))) }
        }))
        (next_page(context, &ledger))
    })
}

async fn audit(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let log = context.get_page("audit").await?;
    Ok(html! {
        (table(&["When", "Who", "Did", "To", "Detail"], items(&log), empty_state("Nothing yet", "Every change and decision is listed here."), |entry| html! {
            td { (time(&entry["created_at"])) } td { (text(&entry["actor"])) } td { (text(&entry["action"])) } td { code { (text(&entry["target"])) } }
            td.muted { @for (key, value) in entry["detail"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) { div { (key) ": " (plain_text(value)) } } }
        }))
        (next_page(context, &log))
    })
}
