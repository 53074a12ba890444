//! The frame of the pages that a person sees while signing in or connecting an account. They have no scripts.

use std::sync::LazyLock;

use base64::prelude::*;
use http::{HeaderValue, StatusCode, header};
use maud::{Markup, PreEscaped, html};

use crate::admin::document::document;
use crate::config::Digest;
use crate::http::{ApiError, Response, typed_response};

/// It is inline, because the dashboard's files may be on another listener.
const STYLE: &str = include_str!("../dashboard/assets/style.css");

/// It has no `form-action`, which Chromium would apply to every redirect that follows a form.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Digest::of(STYLE).0);
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; base-uri 'none'; frame-ancestors 'none'"
    )
});

pub fn render(status: StatusCode, title: &str, content: Markup) -> Response {
    let head = html! { style { (PreEscaped(STYLE)) } };
    let body = html! { main.entrance { .brand { "toolgate" } .card { h1 { (title) } (content) } } };
    typed_response(
        status,
        HeaderValue::from_static("text/html; charset=utf-8"),
        document(title, head, body).0.into_bytes(),
    )
}

/// What a page is about, as pairs of a label and a value.
pub fn facts(facts: &[(&str, &str)]) -> Markup {
    html! { dl.facts { @for (label, value) in facts { dt { (label) } dd { bdi { (value) } } } } }
}

pub fn of_error(error: &ApiError) -> Response {
    let message = error.to_string();
    let mut letters = message.chars();
    let first = letters.next().map(|letter| letter.to_ascii_uppercase());
    render(
        error.status,
        "That did not work",
        html! { p role="alert" { @if let Some(first) = first { (first) } (letters.as_str()) "." } },
    )
}

pub fn secured(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
