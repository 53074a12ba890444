//! The use of a site's tools: charts, a row for each tool, and what keeps tools from its pages.

use std::collections::BTreeMap;

use chrono::{Days, Utc};
use maud::{Markup, html};
use serde_json::{Value, json};

use super::chart::{Bar, chart};
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::show::{count, empty_state, list, number, table, text, time};
use crate::http::ApiError;

const DAYS: u64 = 30;
const MAX_KINDS: usize = 3;

pub async fn section(context: &PageContext<'_>, site: &Value) -> Result<Markup, ApiError> {
    let usage = context
        .get(&format!("sites/{}/usage?days={DAYS}", text(&site["id"])))
        .await?;
    let chosen = context.query.text("tool");
    let mut by_tool: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
    for row in list(&usage["days"]) {
        by_tool.entry(text(&row["tool"])).or_default().push(row);
    }
    let charted = list(&usage["days"])
        .iter()
        .filter(|row| chosen.is_none_or(|tool| row["tool"] == tool));
    let tools = Vec::from_iter(by_tool.iter().map(|(tool, rows)| (*tool, totals(rows))));
    let no_calls = empty_state(
        "No calls yet",
        "They show here a few seconds after an agent has used a tool.",
    );
    let is_counted = usage["analytics"] == true;
    let no_calls = if is_counted {
        no_calls
    } else {
        html! {}
    };
    Ok(html! {
        #use.stack {
            h2 { "Use in the last " (DAYS) " days" @if let Some(tool) = chosen { ": " code { (tool) } } }
            p.muted {
                @if !is_counted { "Counting is switched off." }
                @else if usage["last_seen_at"].is_null() { "No page has loaded the tag yet." } @else { "The tag was last seen " (time(&usage["last_seen_at"])) }
                @if chosen.is_some() { " " a href=(context.here_with("tool", None)) { "Show all tools" } }
            }
            (missing_tools(&usage))
            @if !tools.is_empty() { (charts(&Vec::from_iter(charted))) }
            (table(&["Tool", "Calls#", "Failures#", "Average time#", "Latest errors"], &tools, no_calls, |(tool, totals)| html! {
                td { a href=(context.here_with("tool", Some(tool))) { code { (tool) } } }
                td.n { (count(number(&totals["calls"]))) }
                td.n { (count(number(&totals["errors"]))) }
                td.n { (millis(&totals["average_ms"])) }
                td { @for error in list(&usage["errors"]).iter().filter(|error| error["tool"] == *tool).take(MAX_KINDS) {
                    div { code { (text(&error["kind"])) } " " (time(&error["last_at"])) }
                } }
            }))
        }
    })
}

fn missing_tools(usage: &Value) -> Markup {
    let withheld = list(&usage["withheld"]);
    let unregistered = list(&usage["unregistered"]);
    html! {
        @if !withheld.is_empty() || !unregistered.is_empty() {
            .card.stack {
                strong { "Tools that pages have not got" }
                @for tool in withheld { div { code { (text(&tool["tool"])) } " is not offered: " (text(&tool["reason"])) } }
                @for tool in unregistered {
                    div {
                        code { (text(&tool["tool"])) } " was not registered: " (explain(text(&tool["kind"]))) ". "
                        span.muted { "Pages: " (count(number(&tool["count"]))) ", the last " (time(&tool["last_at"])) }
                    }
                }
            }
        }
    }
}

fn explain(kind: &str) -> &str {
    match kind {
        "CODE_NOT_LOADED" => "its code did not load; check the page's script-src",
        "NO_FORM" => "no form matches its selector",
        "SENSITIVE_FORM" => "its form has password or card inputs",
        "FORM_TAKEN" => "its form has a toolname already",
        "NAME_TAKEN" => "the page has a tool of that name",
        _ => "the browser refused it, as it does if the page has a tool of that name",
    }
}

/// Null if there are no rows.
fn totals(rows: &[&Value]) -> Value {
    let sum = |key| rows.iter().map(|row| number(&row[key])).sum::<f64>();
    if rows.is_empty() {
        return Value::Null;
    }
    json!({"calls": sum("calls"), "errors": sum("failures"), "average_ms": (sum("total_ms") / sum("calls")).round()})
}

fn millis(value: &Value) -> String {
    format!("{} ms", count(number(value)))
}

fn charts(rows: &[&Value]) -> Markup {
    let today = Utc::now().date_naive();
    let of_day = |days_ago| {
        let day = today - Days::new(days_ago);
        let key = day.to_string();
        let rows = Vec::from_iter(rows.iter().copied().filter(|row| row["day"] == key));
        (day.format("%-d %b").to_string(), totals(&rows))
    };
    let days = Vec::from_iter((0..DAYS).rev().map(of_day));
    let bars = Vec::from_iter(days.iter().map(|(label, totals)| Bar {
        label: label.clone(),
        totals,
    }));
    let overall = totals(rows);
    let whole_number = |value: &Value| count(number(value));
    html! {
        .charts {
            (chart("Calls", whole_number(&overall["calls"]), "calls", &bars, whole_number))
            (chart("Failures", whole_number(&overall["errors"]), "errors", &bars, whole_number))
            (chart("Average time", millis(&overall["average_ms"]), "average_ms", &bars, millis))
        }
    }
}
