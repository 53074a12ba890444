//! An upstream's answer as a tool's result. A text body passes through as bytes, and is never built into a tree.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::{Map, Value, json};

use crate::json::truncate;
use crate::mcp::{Content, Failure, FailureCode, Output, as_text};
use crate::upstream::{Redactor, Reply};

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;
/// What a model needs to go on: to find what it made, the next page, or when to ask again.
const PASSED_HEADERS: [&str; 12] = [
    "content-disposition",
    "content-location",
    "content-range",
    "link",
    "location",
    "operation-location",
    "retry-after",
    "x-next-cursor",
    "x-next-page",
    "x-total",
    "x-total-count",
    "x-total-pages",
];

pub fn to_output(reply: &Reply, redactors: &[&Redactor]) -> Result<Output, Failure> {
    let body = content_of(reply, redactors);
    let headers = passed_headers(reply, redactors);
    if !reply.status.is_success() {
        return Err(upstream_failure(reply, &body, headers));
    }
    let body = if reply.body.is_empty() {
        Content::Notice(format!("{} (no body)", reply.status))
    } else {
        body
    };
    let headers = (!headers.is_empty())
        .then(|| json!({"status": reply.status.as_u16(), "headers": headers}).to_string());
    Ok(Output::Content { body, headers })
}

fn upstream_failure(reply: &Reply, body: &Content, headers: Map<String, Value>) -> Failure {
    let body = match body {
        Content::Text(bytes) => truncate(&as_text(bytes), MAX_ERROR_BODY_LEN).into_owned(),
        _ => format!("({} bytes of binary data)", reply.body.len()),
    };
    let failure = Failure::new(
        FailureCode::UpstreamError,
        format!("the upstream answered {}", reply.status),
    );
    let mut failure = failure
        .with("status", reply.status.as_u16())
        .with("body", body);
    if let Some(Value::String(wait)) = headers.get(RETRY_AFTER.as_str()) {
        failure = failure.with(
            "retry_after",
            wait.parse::<u64>()
                .map_or_else(|_| json!(wait), Value::from),
        );
    }
    if headers.is_empty() {
        failure
    } else {
        failure.with("headers", headers)
    }
}

fn content_of(reply: &Reply, redactors: &[&Redactor]) -> Content {
    let content_type = reply
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let (media_type, parameters) = content_type.split_once(';').unwrap_or((content_type, ""));
    let media_type = media_type.trim();
    if is_text(&reply.body, media_type, parameters) {
        return Content::Text(redact(to_utf8(&reply.body, parameters), redactors));
    }
    let media_type = if media_type.is_empty() {
        "application/octet-stream"
    } else {
        media_type
    };
    Content::Binary {
        media_type: media_type.to_owned(),
        bytes: redact(reply.body.clone(), redactors),
    }
}

/// A body with no telling type is text if it reads as UTF-8.
fn is_text(body: &[u8], media_type: &str, parameters: &str) -> bool {
    const TEXT_ENDINGS: [&str; 5] = ["json", "xml", "yaml", "javascript", "urlencoded"];
    const BINARY_STARTS: [&str; 6] = [
        "image/",
        "audio/",
        "video/",
        "font/",
        "application/pdf",
        "application/octet-stream",
    ];
    let has_start = |start: &str| {
        media_type
            .get(..start.len())
            .is_some_and(|head| head.eq_ignore_ascii_case(start))
    };
    if has_start("application/json")
        || has_start("text/")
        || TEXT_ENDINGS.iter().any(|end| media_type.ends_with(end))
    {
        return true;
    }
    if BINARY_STARTS.into_iter().any(has_start) {
        return false;
    }
    let is_printable = |byte: &u8| *byte >= b' ' || byte.is_ascii_whitespace();
    parameters.contains("charset")
        || (body.iter().all(is_printable) && std::str::from_utf8(body).is_ok())
}

/// A body that is UTF-8 already is not copied.
fn to_utf8(body: &Bytes, parameters: &str) -> Bytes {
    let charset = parameters.split(';').find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        name.trim()
            .eq_ignore_ascii_case("charset")
            .then(|| Encoding::for_label(value.trim().trim_matches('"').as_bytes()))?
    });
    let encoding = charset.unwrap_or(UTF_8);
    if encoding == UTF_8 && Encoding::for_bom(body).is_none() {
        return body.clone();
    }
    encoding.decode(body).0.into_owned().into()
}

fn redact(bytes: Bytes, redactors: &[&Redactor]) -> Bytes {
    match redactors
        .iter()
        .fold(Cow::Borrowed(&bytes[..]), |bytes, redactor| {
            redactor.redact(bytes)
        }) {
        Cow::Borrowed(_) => bytes,
        Cow::Owned(masked) => masked.into(),
    }
}

fn passed_headers(reply: &Reply, redactors: &[&Redactor]) -> Map<String, Value> {
    let names = reply
        .headers
        .keys()
        .filter(|name| PASSED_HEADERS.contains(&name.as_str()));
    let joined = names.map(|name| {
        let values: Vec<_> = reply
            .headers
            .get_all(name)
            .iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()))
            .collect();
        let value = redact(values.join(", ").into(), redactors);
        (name.to_string(), as_text(&value).into())
    });
    joined.collect()
}
