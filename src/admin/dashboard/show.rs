//! How values are shown. maud escapes all of them.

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

pub fn items(answer: &Value) -> &[Value] {
    list(&answer["items"])
}

/// Only for drawing and rounding. Nothing is charged from it.
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

/// A string as it is, a list with commas, null as nothing, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
        other => other.to_string(),
    }
}

pub fn count(value: f64) -> String {
    let digits = format!("{:.0}", value.abs());
    let groups = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

pub fn counted(number: usize, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number as f64),
        if number == 1 { "" } else { "s" }
    )
}

/// Dollars, or cents for less than one.
pub fn money(cents: f64) -> String {
    let (sign, whole) = (if cents < 0.0 { "−" } else { "" }, cents.abs().round());
    if cents.abs() < 100.0 {
        return format!("{sign}{}¢", (cents.abs() * 1e4).round() / 1e4);
    }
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

/// The bound of a histogram's bucket.
pub fn at_most(milliseconds: &Value) -> String {
    if milliseconds.is_null() {
        "> 30 s".into()
    } else {
        format!("≤ {} ms", count(number(milliseconds)))
    }
}

pub fn size(bytes: &Value) -> String {
    let units = [(30, "GB"), (20, "MB"), (10, "KB")]
        .map(|(shift, unit)| (number(bytes) / f64::from(1 << shift), unit));
    units
        .iter()
        .find(|(size, _)| *size >= 1.0)
        .map_or(format!("{} B", number(bytes)), |(size, unit)| {
            format!("{size:.1} {unit}")
        })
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

/// Letters that turn or hide text are spelled out, so that a person reads what a program would.
pub fn json(value: &Value) -> Markup {
    let hides = |letter| matches!(letter, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}');
    let shown = format!("{value:#}")
        .chars()
        .map(|letter| {
            if hides(letter) {
                letter.escape_unicode().to_string()
            } else {
                letter.into()
            }
        })
        .collect::<String>();
    html! { pre tabindex="0" { (shown) } }
}

pub fn copyable(label: &str, content: &str) -> Markup {
    html! { .copyable { span { (label) } button type="button" data-copy { "Copy" } pre tabindex="0" { (content) } } }
}

pub fn empty(title: &str, hint: &str) -> Markup {
    html! { .empty { strong { (title) } p { (hint) } } }
}

/// A heading that ends in `#` is of a column of numbers, whose cells have the class `n`.
pub fn table<T>(
    headings: &[&str],
    rows: impl IntoIterator<Item = T>,
    none: Markup,
    cells: impl Fn(T) -> Markup,
) -> Markup {
    let rows: Vec<_> = rows.into_iter().map(cells).collect();
    if rows.is_empty() {
        return none;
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

pub fn next_page(visit: &PageContext<'_>, answer: &Value) -> Markup {
    html! {
        @if let cursor @ Some(_) = answer["next_cursor"].as_str() {
            p { a.button href={ "?" (visit.query.with("cursor", cursor).encode()) } { "Next page" } }
        }
    }
}
