//! Calls, errors, latency and spend over time, drawn from the hourly sums.

use chrono::{TimeDelta, Utc};
use maud::{Markup, html};
use serde_json::Value;

use super::PageContext;
use super::show::{at_most, count, items, money, number, percent};
use crate::http::ApiError;

/// Each with its name, its number of bars, and the hours in one.
const RANGES: [(&str, &str, i32, i64); 3] = [
    ("24h", "24 hours", 24, 1),
    ("7d", "7 days", 7, 24),
    ("30d", "30 days", 30, 24),
];

/// Of the workspace, or of one agent, over the range that `?range=` names.
pub async fn charts(visit: &PageContext<'_>, agent: &str) -> Result<Markup, ApiError> {
    let (range, _, bars, hours) = RANGES
        .into_iter()
        .find(|(range, ..)| visit.query.text("range") == Some(range))
        .unwrap_or(RANGES[0]);
    let (by, key, label) = if hours == 1 {
        ("hour", "%FT%H:00:00Z", "%a %H:00")
    } else {
        ("day", "%F", "%-d %b")
    };
    let now = Utc::now();
    let times: Vec<_> = (0..bars)
        .rev()
        .map(|back| now - TimeDelta::hours(hours) * back)
        .collect();
    let sums = format!("usage/totals?agent={agent}&since={}", times[0].format(key));
    let (all, each) = (
        visit.get(&sums).await?,
        visit.get(&format!("{sums}&by={by}")).await?,
    );
    let bar = |at: &chrono::DateTime<Utc>| {
        items(&each)
            .iter()
            .find(|sums| sums["key"] == at.format(key).to_string())
    };
    let bars: Vec<_> = times
        .iter()
        .map(|at| {
            (
                at.format(label).to_string(),
                bar(at).unwrap_or(&Value::Null),
            )
        })
        .collect();

    let (all, is_idle) = (&all["items"][0], items(&all).is_empty());
    let unless_idle = |text: String| if is_idle { "–".into() } else { text };
    let milliseconds = |value| format!("{} ms", count(value));
    Ok(html! {
        nav.segments aria-label="Range" {
            @for (other, name, ..) in RANGES { a href={ "?range=" (other) } aria-current=[(other == range).then_some("page")] { (name) } }
        }
        .charts {
            (chart("Calls", count(number(&all["calls"])), "calls", &bars, count))
            (chart("Errors", unless_idle(percent(&all["errors"], &all["calls"])), "errors", &bars, count))
            (chart("Latency, p95", unless_idle(at_most(&all["p95_ms_at_most"])), "p95_ms_at_most", &bars, milliseconds))
            (chart("Spend", money(number(&all["cost_cents"])), "cost_cents", &bars, money))
        }
    })
}

fn chart(
    title: &str,
    headline: String,
    field: &str,
    bars: &[(String, &Value)],
    show: impl Fn(f64) -> String,
) -> Markup {
    // A latency past the last bucket has no bound.
    let height = |sums: &Value| {
        if sums.is_object() && sums[field].is_null() {
            30_000.0
        } else {
            number(&sums[field])
        }
    };
    let peak = bars
        .iter()
        .map(|(_, sums)| height(sums))
        .fold(0.0, f64::max);
    html! {
        figure.card.chart.(field) {
            figcaption { span.muted { (title) } strong { (headline) } @if peak > 0.0 { small { "peak " (show(peak)) } } }
            svg viewBox={ "0 0 " (bars.len() * 10) " 100" } preserveAspectRatio="none" role="img" aria-label={ (title) " over time" } {
                @for (place, (when, sums)) in bars.iter().enumerate() {
                    @let tall = (height(sums) / peak * 100.0).max(2.0);
                    rect.none[height(sums) == 0.0] x=(place * 10 + 1) y=(100.0 - tall) width="8" height=(tall) { title { (when) ": " (show(height(sums))) } }
                }
            }
            .axis title="In UTC" { @for (when, _) in [bars.first(), bars.last()].into_iter().flatten() { small { (when) } } }
        }
    }
}
