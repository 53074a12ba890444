//! Formats JSON values for display. maud escapes all of them.

use chrono::{DateTime, Utc};
use maud::{Markup, html};
use serde_json::Value;

use crate::config::Money;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub fn items(response: &Value) -> &[Value] {
    list(&response["items"])
}

/// For counts, and for the heights of bars. A float is not exact enough for money.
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
    with_separators(&format!("{:.0}", value.abs()))
}

fn with_separators(digits: &str) -> String {
    let groups = digits.as_bytes().rchunks(3).rev();
    Vec::from_iter(groups.map(String::from_utf8_lossy)).join(",")
}

pub fn plural(noun: &str) -> String {
    match noun.strip_suffix("ry") {
        Some(stem) => format!("{stem}ries"),
        None => format!("{noun}s"),
    }
}

pub fn pluralize(number: usize, noun: &str) -> String {
    if number == 1 {
        return format!("1 {noun}");
    }
    format!("{} {}", count(number as f64), plural(noun))
}

/// An amount of cents as the admin API writes it, with a sign and at most four decimals. Anything else is zero.
pub fn cents(value: &Value) -> Money {
    let digits = value.as_number().map_or("0", |number| number.as_str());
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    Money(format!("{whole}{fraction:0<4}").parse().unwrap_or_default())
}

/// Exactly, with no rounding: as dollars, or as cents below one dollar.
pub fn money(value: &Value) -> String {
    const DOLLAR: i64 = 100 * Money::SCALE;
    let Money(units) = cents(value);
    let sign = if units < 0 { "−" } else { "" };
    let units = units.abs();
    if units < DOLLAR {
        return format!("{sign}{}¢", Money(units));
    }
    let dollars = with_separators(&(units / DOLLAR).to_string());
    let fraction = format!("{:06}", units % DOLLAR);
    format!("{sign}${dollars}.{:0<2}", fraction.trim_end_matches('0'))
}

pub fn price(value: &Value) -> String {
    if cents(value).is_zero() {
        return "Free".into();
    }
    money(value)
}

/// Who a log or a case says has acted. `name` is the start of their key, if they used one.
pub fn actor(actor: &Value, name: &Value) -> String {
    match (name.as_str(), text(actor)) {
        (Some(name), actor) if actor.starts_with("user:") => name.into(),
        (Some(name), _) => format!("the key {name}…"),
        (None, "operator") => "the operator".into(),
        (None, "builder") => "the Builder".into(),
        (None, "connect_link") => "a connect link".into(),
        (None, other) => other.into(),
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
        "ok" | "success" | "connected" | "enabled" | "delivered" | "approved" | "used"
        | "succeeded" | "answered" | "accepted" => "good",
        "pending" | "unknown" | "off" | "expired" | "unused" | "asks first"
        | "APPROVAL_REQUIRED" | "disabled" => "warn",
        "down" | "failed" | "not_connected" | "not_run" | "broken" | "denied" | "rejected" => "bad",
        code if code.starts_with(char::is_uppercase) => "bad",
        _ => "",
    };
    html! { span.badge.(tone) { (status.replace('_', " ").to_lowercase()) } }
}

pub fn json(value: &Value) -> Markup {
    verbatim(&format!("{value:#}"))
}

/// With invisible characters escaped, so that a person sees what a program would read.
pub fn verbatim(text: &str) -> Markup {
    let mut shown = String::new();
    for character in text.chars() {
        if crate::json::is_invisible(character) {
            shown.extend(character.escape_unicode());
        } else {
            shown.push(character);
        }
    }
    html! { pre tabindex="0" { (shown) } }
}

pub fn diff(before: &Value, after: &Value) -> Markup {
    html! { .diff { .before { small { "Before" } (json(before)) } .after { small { "After" } (json(after)) } } }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn money_is_never_rounded() {
        for (cents, shown) in [
            ("1000", "$10.00"),
            ("-100.5", "−$1.005"),
            ("899.5", "$8.995"),
            ("-0.0001", "−0.0001¢"),
            ("99.9999", "99.9999¢"),
            ("99999999999999.9999", "$999,999,999,999.999999"),
        ] {
            assert_eq!(money(&serde_json::from_str(cents).unwrap()), shown);
        }
    }
}
