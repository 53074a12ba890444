//! The usage log, with its filters and its export.

use chrono::NaiveDate;
use http::Method;
use maud::{Markup, html};
use serde_json::Value;
use uuid::Uuid;

use crate::admin::Query;
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::field::{Field, Kind};
use crate::admin::dashboard::list::List;
use crate::admin::dashboard::show::{
    badge, count, empty_state, money, number, text, time, verbatim,
};
use crate::admin::route::Reply;
use crate::config::Slug;
use crate::http::{ApiError, Response};

pub const EXPORT_PATH: &str = "/dashboard/usage.csv";
pub const HEADINGS: [&str; 6] = ["When", "Agent", "Tool", "Outcome", "Latency#", "Cost#"];
/// The name, label and kind of each filter.
const FILTERS: [(&str, &str, Kind<'_>); 8] = [
    ("agent", "Agent", Kind::Text),
    ("user", "User", Kind::Text),
    ("tool", "Tool", Kind::Text),
    ("status", "Outcome", Kind::Text),
    ("session", "Session", Kind::Text),
    ("request_id", "Request id", Kind::Text),
    ("from", "From day (UTC)", Kind::Date),
    ("to", "To day (UTC)", Kind::Date),
];

/// The page's filters, as the admin API takes them.
async fn api_query(context: &PageContext<'_>) -> Result<String, ApiError> {
    let given = |name| context.query.trimmed(name);
    let as_part = |text: &str| format!("*{}*", text.to_lowercase());
    let day = |name| {
        let day = given(name).map(str::parse::<NaiveDate>).transpose();
        day.map_err(|_| ApiError::invalid("a day is written as 2026-01-31"))
    };
    let first_day = day("from")?;
    let last_day = day("to")?;
    if first_day
        .zip(last_day)
        .is_some_and(|(first, last)| first > last)
    {
        return Err(ApiError::invalid("the first day is after the last"));
    }
    let until = last_day
        .and_then(|day| day.succ_opt())
        .map(|day| day.to_string());
    let agent = match given("agent") {
        Some(name) if names_one_agent(context, name).await => Some(name.to_owned()),
        name => name.map(as_part),
    };
    let query = Query::default()
        .with("agent", agent.as_deref())
        .with("tool", given("tool").map(as_part).as_deref())
        .with("user", given("user"))
        .with("status", given("status"))
        .with("session", given("session"))
        .with("request_id", given("request_id"))
        .with("since", given("from"))
        .with("until", until.as_deref());
    Ok(query.encode())
}

/// A whole name means that agent alone, and not the others whose names contain it.
async fn names_one_agent(context: &PageContext<'_>, name: &str) -> bool {
    name.parse::<Uuid>().is_ok()
        || (name.parse::<Slug>().is_ok() && context.get(&format!("agents/{name}")).await.is_ok())
}

pub async fn export(context: &PageContext<'_>) -> Result<Response, ApiError> {
    let target = context.api_path(&format!("usage.csv?{}", api_query(context).await?));
    match context
        .admin
        .reply_to(context.caller, Method::GET, &target, Value::Null)
        .await?
    {
        Reply::Other(file) => Ok(file),
        Reply::Json(_) => Err(ApiError::internal("an export is no file")),
    }
}

async fn fetch<'a>(context: &'a PageContext<'a>) -> Result<List<'a>, ApiError> {
    let target = format!("usage?{}", api_query(context).await?);
    List::new(context, "call").fetch(&target).await
}

pub async fn tab(context: &PageContext<'_>) -> Result<Markup, ApiError> {
    let fields = html! {
        @for (name, label, kind) in FILTERS { (Field::new(name, label, kind).value(context.query.text(name))) }
        button { "Filter" }
        button formaction=(EXPORT_PATH) { "Export CSV" }
    };
    let names = FILTERS.map(|(name, ..)| name);
    let is_filtered = names
        .iter()
        .any(|name| context.query.trimmed(name).is_some());
    let when_new = if is_filtered {
        empty_state("No calls match", "Try fewer filters.")
    } else {
        empty_state("No calls", "Every call that an agent makes is listed here.")
    };
    Ok(html! {
        (context.query_form(&[&names[..], &["cursor"]].concat(), fields))
        small { "Agent and Tool take a part of a name, in which * matches anything. Outcome takes success, error, a code such as TIMEOUT, or a status such as 401. Both days are included." }
        // An invalid filter is shown under the form instead of failing the page.
        @match fetch(context).await {
            Err(error) => p.note.bad role="alert" { (error) },
            Ok(calls) => {
                (calls.total())
                (calls.rows(&HEADINGS, when_new, cells))
            }
        }
    })
}

pub fn cells(call: &Value) -> Markup {
    let metadata = &call["metadata"];
    let id = text(&metadata["deployed_agent_id"]);
    let payloads = [
        ("Arguments", &metadata["arguments"]),
        ("Result", &metadata["result"]),
    ];
    html! {
        td { (time(&call["created_at"])) }
        td title=(id) { (call["agent"].as_str().unwrap_or(id)) @if call["agent_is_deleted"] == true { " " (badge("deleted")) }
            @if let Some(user) = call["user"].as_str() { .muted.call-user { "for " (user) @if call["user_is_member"] == false { ", an application's user" } } }
        }
        td { code { (text(&metadata["tool_name"])) } }
        td {
            (badge(metadata["error_code"].as_str().unwrap_or("success")))
            @if let Some(status) = metadata["upstream_status"].as_u64() { " HTTP " (status) }
            @if let Some(rule) = metadata["rule"].as_str() { .muted { "Decided by " code { (rule) } } }
            @if let Some(message) = metadata["error_message"].as_str() {
                .muted { (message) }
                @if let Some(id) = metadata["request_id"].as_str() { .muted { "Request " code { (id) } } }
            }
            @if payloads.iter().any(|(_, payload)| payload.is_string()) {
                details {
                    summary { "Arguments and result" }
                    @for (label, payload) in payloads { small { (label) } (verbatim(text(payload))) }
                }
            }
        }
        td.n { (count(number(&call["latency_ms"]))) " ms" } td.n { (money(&call["cost_cents"])) }
    }
}
