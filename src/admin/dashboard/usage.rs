//! The usage log, the credit ledger and the audit log.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::form::{self, Form, Kind, field};
use super::layout::{Page, tabs};
use super::show::{badge, count, empty, items, money, next_page, number, plain, table, text, time};
use super::{PageContext, no_page};
use crate::config::random_token;
use crate::http::ApiError;

pub async fn page(visit: &PageContext<'_>, tab: &[&str]) -> Result<Page, ApiError> {
    let (tab, body) = match tab {
        [] => ("", calls(visit).await?),
        ["ledger"] => ("/ledger", ledger(visit).await?),
        ["audit"] => ("/audit", audit(visit).await?),
        _ => return Err(no_page()),
    };
    let views = tabs(
        "/dashboard/usage",
        &[
            ("", "Calls"),
            ("/ledger", "Credits"),
            ("/audit", "Audit log"),
        ],
        tab,
    );
    Ok(Page::new("usage", "Usage", html! { (views) (body) }))
}

async fn calls(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let (calls, agents) = (
        visit.get(&format!("usage?{}", visit.query.encode())).await,
        visit.get("agents?limit=1000").await?,
    );
    let given = Value::from_iter(
        ["agent", "tool", "status", "session"].map(|key| (key, visit.query.text(key))),
    );
    let names: Vec<_> = [("", "All")]
        .into_iter()
        .chain(
            items(&agents)
                .iter()
                .map(|agent| (text(&agent["slug"]), text(&agent["slug"]))),
        )
        .collect();
    let name_of = |id: &Value| {
        items(&agents)
            .iter()
            .find(|agent| agent["id"] == *id)
            .map_or("–", |agent| text(&agent["slug"]))
    };
    Ok(html! {
        form.filters {
            (field(&given, "agent", "Agent", Kind::Choice(&names)))
            (field(&given, "status", "Outcome, such as error or 401", Kind::Text))
            (field(&given, "tool", "Tool", Kind::Text)) (field(&given, "session", "Session", Kind::Text))
            @for (key, label) in [("since", "From"), ("until", "Before")] { label.field { span { (label) } input type="date" name=(key) value=[visit.query.text(key)]; } }
            button { "Filter" }
            a.button href={ (super::API) (visit.own("usage.csv?")) (visit.query.with("cursor", None).encode()) } download="usage.csv" { "Export CSV" }
        }
        @match &calls {
            Err(error) => p.mistake role="alert" { (error) },
            Ok(calls) => {
                (table(&["When", "Agent", "Tool", "Outcome", "Latency#", "Cost#"], items(calls), empty("No calls", "Every call that an agent makes is listed here."), |call| html! {
                    @let about = &call["metadata"];
                    td { (time(&call["created_at"])) } td { (name_of(&about["deployed_agent_id"])) } td { code { (text(&about["tool_name"])) } }
                    td {
                        (badge(about["error_code"].as_str().unwrap_or("success")))
                        @if let Some(message) = about["error_message"].as_str() { div.muted { (message) } }
                    }
                    td.n { (count(number(&call["latency_ms"]))) " ms" } td.n { (money(number(&call["cost_cents"]))) }
                }))
                (next_page(visit, calls))
            }
        }
    })
}

async fn ledger(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let ledger = visit.page("credits/ledger").await?;
    // The key is the page's own, so sending the form twice adds once.
    let top_up = html! {
        (form::fixed("idempotency_key", &json!(random_token::<8>("dashboard-"))))
        (field(&Value::Null, "amount_cents", "Amount, in cents", Kind::Number).required()) button.primary { "Add credits" }
    };
    Ok(html! {
        .card.row {
            p.figure { span.muted { "Balance" } strong { (money(number(&ledger["balance_cents"]))) } }
            @if visit.caller.is_operator() { (Form { request: &format!("POST {}", visit.own("credits")), class: "filters", ..Form::default() }.around(top_up)) }
        }
        (table(&["When", "What", "Amount#"], items(&ledger), empty("No credits yet", "Only tools with a price need them. The operator adds them."), |entry| html! {
            td { (time(&entry["at"])) }
            td { @if entry["kind"] == "top_up" { "Top-up " span.muted { (text(&entry["idempotency_key"])) } } @else { "Calls in this hour" } }
            td.n { (money(number(&entry["amount_cents"]))) }
        }))
        (next_page(visit, &ledger))
    })
}

async fn audit(visit: &PageContext<'_>) -> Result<Markup, ApiError> {
    let log = visit.page("audit").await?;
    Ok(html! {
        (table(&["When", "Who", "Did", "To", "Detail"], items(&log), empty("Nothing yet", "Every change and decision is listed here."), |entry| html! {
            td { (time(&entry["created_at"])) } td { (text(&entry["actor"])) } td { (text(&entry["action"])) } td { code { (text(&entry["target"])) } }
            td.muted { @for (key, value) in entry["detail"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) { div { (key) ": " (plain(value)) } } }
        }))
        (next_page(visit, &log))
    })
}
