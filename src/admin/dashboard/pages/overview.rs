//! The overview: the workspace's usage and pending cases, and setup steps until its first call.

use maud::html;

use super::{chart, inbox};
use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::layout::Page;
use crate::admin::dashboard::show::{
    count, empty_state, items, latency_bound, money, number, percent, pluralize, table, text, time,
};
use crate::http::ApiError;

struct SetupStep<'a> {
    is_done: bool,
    title: &'a str,
    hint: &'a str,
    path: &'a str,
}

pub async fn page(context: &PageContext<'_>) -> Result<Page, ApiError> {
    let has_any = async |path| Ok::<_, ApiError>(!items(&context.get(path).await?).is_empty());
    let has_source = has_any("connections?limit=1").await?
        || has_any("mcp-servers?limit=1").await?
        || has_any("tools").await?;
    let agents = context.get("agents?limit=1").await?;
    let try_tool_path = items(&agents)
        .first()
        .map(|agent| format!("agents/{}/try", text(&agent["slug"])));
    let has_calls = has_any("usage/hourly?limit=1").await?;
    let steps = [
        SetupStep {
            is_done: has_source,
            title: "Connect an API",
            hint: "Give its OpenAPI document, and each operation becomes a tool.",
            path: "new/connection",
        },
        SetupStep {
            is_done: try_tool_path.is_some(),
            title: "Create an agent",
            hint: "Pick the tools that it may use. It gets its own URL and key.",
            path: "new/agent",
        },
        SetupStep {
            is_done: has_calls,
            title: "Try a tool",
            hint: "Call one from here, and see what it costs.",
            path: try_tool_path.as_deref().unwrap_or("agents"),
        },
    ];
    let since = (chrono::Utc::now() - chrono::TimeDelta::days(7)).format("%F");
    let tools = context
        .get(&format!("usage/totals?by=tool&since={since}"))
        .await?;
    let waiting = context.get("inbox?limit=5").await?;
    let charts = chart::charts(context, "").await?;
    let balance = context.get("credits").await?;
    let body = html! {
        @if !has_calls {
            ol.steps {
                @for step in steps {
                    li.card.done[step.is_done] { a href=(context.url(step.path)) { (step.title) } p.muted { (step.hint) }
                        @if step.path == "new/connection" { (super::source_settings::preset_links(context)) } }
                }
            }
        }
        (charts)
        .columns {
            section {
                h2 { "Busiest tools this week" }
                (table(&["Tool", "Calls#", "Errors#", "p95#", "Spend#"], items(&tools).iter().take(8), empty_state("No calls yet", "They show up here within a second."), |tool| html! {
                    td { @if tool["key"] == "" { span.muted { "unknown tools" } } @else { code { (text(&tool["key"])) } } }
                    td.n { (count(number(&tool["calls"]))) } td.n { (percent(&tool["errors"], &tool["calls"])) }
                    td.n { (latency_bound(&tool["p95_ms_at_most"])) } td.n { (money(&tool["cost_cents"])) }
                }))
            }
            section {
                h2 { "Waiting for you" }
                #latest.stack data-live {
                    @for item in items(&waiting) {
                        a.card.brief href=(inbox::item_url(context, item)) { span.clamped { (text(&item["summary"])) } small { (time(&item["waiting_since"])) } }
                    }
                    @if waiting["waiting"] == 0 { (empty_state("Nothing waits", "Approvals, questions and changed tools appear here.")) }
                    @else { a href=(context.url("inbox")) { (pluralize(number(&waiting["waiting"]) as usize, "decision")) " in all" } }
                }
            }
        }
    };
    let credits = html! { a.button href=(context.url("usage/ledger")) { "Credits: " strong { (money(&balance["balance_cents"])) } } };
    Ok(Page::new("", "Overview", body).actions(credits))
}
