//! The first page: how the workspace is doing, and what waits. For a new one, how to begin.

use maud::html;

use super::layout::Page;
use super::show::{at_most, count, empty, items, money, number, percent, table, text, time};
use super::{PageContext, chart, inbox};
use crate::http::ApiError;

pub async fn page(visit: &PageContext<'_>) -> Result<Page, ApiError> {
    let has_any = async |path| Ok::<_, ApiError>(!items(&visit.get(path).await?).is_empty());
    let has_source = has_any("connections?limit=1").await?
        || has_any("mcp-servers?limit=1").await?
        || has_any("tools").await?;
    let agent = visit.get("agents?limit=1").await?;
    let try_out = items(&agent)
        .first()
        .map(|agent| format!("agents/{}/try", text(&agent["slug"])));
    let steps = [
        (
            has_source,
            "Connect an API",
            "Give its OpenAPI document, and each operation becomes a tool.",
            "new/connection",
        ),
        (
            try_out.is_some(),
            "Create an agent",
            "Pick the tools that it may use. It gets its own URL and key.",
            "new/agent",
        ),
        (
            has_any("usage/hourly?limit=1").await?,
            "Try a tool",
            "Call one from here, and see what it costs.",
            try_out.as_deref().unwrap_or("agents"),
        ),
    ];
    let since = (chrono::Utc::now() - chrono::TimeDelta::days(7)).format("%F");
    let (tools, waiting) = (
        visit
            .get(&format!("usage/totals?by=tool&since={since}"))
            .await?,
        inbox::waiting(visit).await?,
    );
    let waiting: Vec<_> = waiting
        .iter()
        .flat_map(|(_, cases)| items(cases))
        .take(5)
        .collect();
    let (charts, balance) = (chart::charts(visit, "").await?, visit.get("credits").await?);
    let body = html! {
        @if !steps[2].0 {
            ol.steps {
                @for (is_done, title, hint, path) in steps {
                    li.card.done[is_done] { a href={ "/dashboard/" (path) } { (title) } p.muted { (hint) } }
                }
            }
        }
        (charts)
        .columns {
            section {
                h2 { "Busiest tools this week" }
                (table(&["Tool", "Calls#", "Errors#", "p95#", "Spend#"], items(&tools).iter().take(8), empty("No calls yet", "They show up here within a second."), |tool| html! {
                    td { @if tool["key"] == "" { span.muted { "unknown tools" } } @else { code { (text(&tool["key"])) } } }
                    td.n { (count(number(&tool["calls"]))) } td.n { (percent(&tool["errors"], &tool["calls"])) }
                    td.n { (at_most(&tool["p95_ms_at_most"])) } td.n { (money(number(&tool["cost_cents"]))) }
                }))
            }
            section {
                h2 { "Waiting for you" }
                #latest.stack data-live {
                    @for case in &waiting {
                        a.card.brief id=(text(&case["id"])) href="/dashboard/inbox" { span { (text(&case["summary"])) } small { (time(&case["created_at"])) } }
                    }
                    @if waiting.is_empty() { #nothing { (empty("Nothing waits", "Approvals and questions appear here.")) } }
                }
            }
        }
    };
    let credits = html! { a.button href="/dashboard/usage/ledger" { "Credits: " strong { (money(number(&balance["balance_cents"]))) } } };
    Ok(Page::new("", "Overview", body).actions(credits))
}
