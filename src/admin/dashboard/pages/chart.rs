//! Calls, errors, latency and spend over time, drawn from the hourly rollups.

use chrono::{TimeDelta, Utc};
use maud::{Markup, html};
use serde_json::Value;

use crate::admin::dashboard::context::PageContext;
use crate::admin::dashboard::show::{count, items, latency_bound, money, number, percent};
use crate::http::ApiError;

struct TimeRange {
    /// The value of `?range=`.
    id: &'static str,
    label: &'static str,
    bar_count: i32,
    hours_per_bar: i64,
}

const RANGES: [TimeRange; 3] = [
    TimeRange {
        id: "24h",
        label: "24 hours",
        bar_count: 24,
        hours_per_bar: 1,
    },
    TimeRange {
        id: "7d",
        label: "7 days",
        bar_count: 7,
        hours_per_bar: 24,
    },
    TimeRange {
        id: "30d",
        label: "30 days",
        bar_count: 30,
        hours_per_bar: 24,
    },
];

pub struct Bar<'a> {
    pub label: String,
    /// Null if there were no calls in the bar's period.
    pub totals: &'a Value,
}

/// The charts of one agent, or of the workspace if `agent` is empty, over the range in `?range=`.
pub async fn charts(context: &PageContext<'_>, agent: &str) -> Result<Markup, ApiError> {
    let range = RANGES
        .iter()
        .find(|range| context.query.text("range") == Some(range.id))
        .unwrap_or(&RANGES[0]);
    let (group_by, key_format, label_format) = if range.hours_per_bar == 1 {
        ("hour", "%FT%H:00:00Z", "%a %H:00")
    } else {
        ("day", "%F", "%-d %b")
    };
    let now = Utc::now();
    let times: Vec<_> = (0..range.bar_count)
        .rev()
        .map(|bars_ago| now - TimeDelta::hours(range.hours_per_bar) * bars_ago)
        .collect();
    let target = format!(
        "usage/totals?agent={agent}&since={}",
        times[0].format(key_format)
    );
    let overall = context.get(&target).await?;
    let by_period = context.get(&format!("{target}&by={group_by}")).await?;

    let mut bars = Vec::new();
    for time in &times {
        let key = time.format(key_format).to_string();
        let totals = items(&by_period).iter().find(|totals| totals["key"] == key);
        bars.push(Bar {
            label: time.format(label_format).to_string(),
            totals: totals.unwrap_or(&Value::Null),
        });
    }

    let totals = &overall["items"][0];
    let is_idle = items(&overall).is_empty();
    let unless_idle = |text: String| if is_idle { "–".into() } else { text };
    let whole_number = |value: &Value| count(number(value));
    Ok(html! {
        nav.segments aria-label="Range" {
            @for option in &RANGES { a href=(context.here_with("range", Some(option.id))) aria-current=[(option.id == range.id).then_some("page")] { (option.label) } }
        }
        .charts {
            (chart("Calls", count(number(&totals["calls"])), "calls", &bars, whole_number))
            (chart("Errors", unless_idle(percent(&totals["errors"], &totals["calls"])), "errors", &bars, whole_number))
            (chart("Latency, p95", unless_idle(latency_bound(&totals["p95_ms_at_most"])), "p95_ms_at_most", &bars, latency_bound))
            (chart("Spend", money(&totals["cost_cents"]), "cost_cents", &bars, money))
        }
    })
}

pub fn chart(
    title: &str,
    headline: String,
    field: &str,
    bars: &[Bar<'_>],
    format_value: impl Fn(&Value) -> String,
) -> Markup {
    let value_of = |bar: &Bar<'_>| {
        // A latency beyond the histogram's last bucket is null. It is drawn at that bucket's bound.
        if bar.totals.is_object() && bar.totals[field].is_null() {
            30_000.0
        } else {
            number(&bar.totals[field])
        }
    };
    let label_of = |bar: &Bar<'_>| {
        if bar.totals.is_null() {
            "no calls".into()
        } else {
            format_value(&bar.totals[field])
        }
    };
    let highest = bars
        .iter()
        .max_by(|a, b| value_of(a).total_cmp(&value_of(b)));
    let peak = highest.map_or(0.0, value_of);
    html! {
        figure.card.chart.(field) {
            figcaption { span.muted { (title) } strong { (headline) } small { @if let Some(bar) = highest.filter(|_| peak > 0.0) { "peak " (label_of(bar)) } } }
            svg viewBox={ "0 0 " (bars.len() * 10) " 100" } preserveAspectRatio="none" role="img" aria-label={ (title) " over time" } {
                @for (index, bar) in bars.iter().enumerate() {
                    @let value = value_of(bar);
                    @let height = (value / peak * 100.0).max(2.0);
                    rect.none[value == 0.0] x=(index * 10 + 1) y=(100.0 - height) width="8" height=(height) { title { (bar.label) ": " (label_of(bar)) } }
                }
            }
            .axis title="In UTC" { @for bar in [bars.first(), bars.last()].into_iter().flatten() { small { (bar.label) } } }
        }
    }
}
