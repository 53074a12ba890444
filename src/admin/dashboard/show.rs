//! Formats JSON values for display. maud escapes all of them.

use chrono::{DateTime, Utc};
use maud::{Markup, html};
use serde_json::Value;

use super::PageContext;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn items(response: &Value) -> &[Value] {
    list(&response["items"])
}

/// For display only. A float is not exact enough to compute charges with.
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

/// A string as it is, a list with commas, null as nothing, and anything else as JSON.
pub fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain_text)).join(", "),
        other => other.to_string(),
    }
}

/// A whole number with thousands separators.
pub fn count(value: f64) -> String {
    let digits = format!("{:.0}", value.abs());
    let groups = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

pub fn pluralize(number: usize, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number as f64),
        if number == 1 { "" } else { "s" }
    )
}

/// Formats as dollars, or as cents below one dollar.
pub fn money(cents: f64) -> String {
    let sign = if cents < 0.0 { "−" } else { "" };
    if cents.abs() < 100.0 {
        return format!("{sign}{}¢", (cents.abs() * 1e4).round() / 1e4);
    }
    let whole = cents.abs().round();
    format!(
        "{sign}${}.{:02.0}",
        count((whole / 100.0).floor()),
        whole % 100.0
    )
}

pub fn price(cents: &Value) -> String {
    if number(cents) == 0.0 {
        "Free".into()
    } else {
        money(number(cents))
    }
}

pub fn percent(part: &Value, whole: &Value) -> String {
    format!(
        "{}%",
        (number(part) * 1e3 / number(whole).max(1.0)).round() / 10.0
    )
}

/// The upper bound of a latency histogram's bucket. Null is the overflow bucket.
pub fn latency_bound(milliseconds: &Value) -> String {
    if milliseconds.is_null() {
        "> 30 s".into()
    } else {
        format!("≤ {} ms", count(number(milliseconds)))
    }
}

pub fn size(bytes: &Value) -> String {
    let bytes = number(bytes);
    for (shift, unit) in [(30, "GB"), (20, "MB"), (10, "KB")] {
        let size = bytes / f64::from(1 << shift);
        if size >= 1.0 {
            return format!("{size:.1} {unit}");
        }
    }
    format!("{bytes} B")
}

pub fn time(value: &Value) -> Markup {
    let Ok(at) = text(value).parse::<DateTime<Utc>>() else {
        return html! { "–" };
    };
    let shown = match (Utc::now() - at).num_minutes() {
        0 => "just now".into(),
        minutes @ 1..60 => format!("{minutes} min ago"),
        _ => at.format("%-d %b %Y, %H:%M UTC").to_string(),
    };
    html! { time datetime=(text(value)) title=(at.format("%F %T UTC")) { (shown) } }
}

pub fn badge(status: &str) -> Markup {
    let tone = match status {
        "ok" | "success" | "connected" | "enabled" | "delivered" => "good",
        "pending" | "unknown" | "not_connected" | "unused" | "asks first" | "APPROVAL_REQUIRED"
        | "disabled" => "warn",
        "down" | "failed" => "bad",
        code if code.starts_with(char::is_uppercase) => "bad",
        _ => "",
    };
    html! { span.badge.(tone) { (status.replace('_', " ").to_lowercase()) } }
}

/// Pretty-prints `value` with invisible characters escaped, so that a person sees what a program would read.
pub fn json(value: &Value) -> Markup {
    let mut shown = String::new();
    for character in format!("{value:#}").chars() {
        if crate::json::is_invisible(character) {
            shown.extend(character.escape_unicode());
        } else {
            shown.push(character);
        }
    }
    html! { pre tabindex="0" { (shown) } }
}

pub fn copyable(label: &str, content: &str) -> Markup {
    html! { .copyable { span { (label) } button type="button" data-copy { "Copy" } pre tabindex="0" { (content) } } }
}

pub fn empty_state(title: &str, hint: &str) -> Markup {
    html! { .empty { strong { (title) } p { (hint) } } }
}

/// A heading that ends in `#` marks a numeric column, whose cells have the class `n`.
pub fn table<T>(
    headings: &[&str],
    rows: impl IntoIterator<Item = T>,
    if_empty: Markup,
    cells: impl Fn(T) -> Markup,
) -> Markup {
    let rows: Vec<_> = rows.into_iter().map(cells).collect();
    if rows.is_empty() {
        return if_empty;
    }
    html! {
        .table tabindex="0" {
            table {
                thead { tr { @for heading in headings {
                    @if heading.is_empty() { td {} } @else { th.n[heading.ends_with('#')] { (heading.trim_end_matches('#')) } }
                } } }
                tbody { @for row in rows { tr { (row) } } }
            }
        }
    }
}

pub fn next_page(context: &PageContext<'_>, response: &Value) -> Markup {
    html! {
        @if let cursor @ Some(_) = response["next_cursor"].as_str() {
            p { a.button href={ "?" (context.query.with("cursor", cursor).encode()) } { "Next page" } }
        }
    }
}
