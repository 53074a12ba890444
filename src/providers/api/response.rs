//! Turns an upstream's response into a tool's output. A text body passes through as bytes, and is never parsed.

use std::borrow::Cow;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::{Map, Value, json};

use crate::http::offload;
use crate::json::truncate;
use crate::mcp::{Content, Failure, FailureCode, Output, as_text};
use crate::upstream::{Redactor, Reply};

const MAX_ERROR_BODY_LEN: usize = 16 * 1024;

/// The response headers that a model needs in order to find a created resource, the next page, or the time to retry.
fn is_passed(header: &str) -> bool {
    matches!(
        header,
        "content-disposition"
            | "content-location"
            | "content-range"
            | "link"
            | "location"
            | "operation-location"
            | "retry-after"
            | "x-next-cursor"
            | "x-next-page"
            | "x-total"
            | "x-total-count"
            | "x-total-pages"
    )
}

pub async fn to_output(reply: &Reply, redactors: &[&Redactor]) -> Result<Output, Failure> {
    let body = content_of(reply, redactors).await;
    let headers = passed_headers(reply, redactors);
    if !reply.status.is_success() {
        return Err(upstream_failure(reply, &body, headers));
    }
    let body = if reply.body.is_empty() {
        Content::Notice(format!("{} (no body)", reply.status))
    } else {
        body
    };
    let headers = if headers.is_empty() {
        None
    } else {
        Some(json!({"status": reply.status.as_u16(), "headers": headers}).to_string())
    };
    Ok(Output::Content { body, headers })
}

fn upstream_failure(reply: &Reply, body: &Content, headers: Map<String, Value>) -> Failure {
    let body = match body {
        Content::Text(bytes) => truncate(&as_text(bytes), MAX_ERROR_BODY_LEN).into_owned(),
        _ => format!("({} bytes of binary data)", reply.body.len()),
    };
    let message = format!("the upstream answered {}", reply.status);
    let mut failure = Failure::new(FailureCode::UpstreamError, message)
        .with("status", reply.status.as_u16())
        .with("body", body);
    if let Some(Value::String(header)) = headers.get(RETRY_AFTER.as_str()) {
        // The header is either a number of seconds or a date.
        let retry_after = match header.parse::<u64>() {
            Ok(seconds) => json!(seconds),
            Err(_) => json!(header),
        };
        failure = failure.with("retry_after", retry_after);
    }
    if headers.is_empty() {
        failure
    } else {
        failure.with("headers", headers)
    }
}

async fn content_of(reply: &Reply, redactors: &[&Redactor]) -> Content {
    offload::before_scanning(reply.body.len()).await;
    let content_type = reply
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let (media_type, parameters) = content_type.split_once(';').unwrap_or((content_type, ""));
    let media_type = media_type.trim();
    if is_text(&reply.body, media_type, parameters) {
        let text = to_utf8(&reply.body, parameters).await;
        return Content::Text(redact(text, redactors));
    }
    offload::before_copying(reply.body.len()).await;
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

/// If the media type does not decide, a body is text if it has a charset or is printable UTF-8.
fn is_text(body: &[u8], media_type: &str, parameters: &str) -> bool {
    const TEXT_SUFFIXES: [&str; 5] = ["json", "xml", "yaml", "javascript", "urlencoded"];
    const BINARY_PREFIXES: [&str; 6] = [
        "image/",
        "audio/",
        "video/",
        "font/",
        "application/pdf",
        "application/octet-stream",
    ];
    let has_prefix = |prefix: &str| {
        media_type
            .get(..prefix.len())
            .is_some_and(|head| head.eq_ignore_ascii_case(prefix))
    };
    if has_prefix("application/json")
        || has_prefix("text/")
        || TEXT_SUFFIXES
            .iter()
            .any(|suffix| media_type.ends_with(suffix))
    {
        return true;
    }
    if BINARY_PREFIXES.into_iter().any(has_prefix) {
        return false;
    }
    let is_printable = |byte: &u8| *byte >= b' ' || byte.is_ascii_whitespace();
    parameters.contains("charset")
        || (body.iter().all(is_printable) && std::str::from_utf8(body).is_ok())
}

/// A body that is valid UTF-8 already is not copied.
async fn to_utf8(body: &Bytes, parameters: &str) -> Bytes {
    let charset = parameters.split(';').find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        if !name.trim().eq_ignore_ascii_case("charset") {
            return None;
        }
        let label = value.trim().trim_matches('"');
        Encoding::for_label(label.as_bytes())
    });
    let encoding = charset.unwrap_or(UTF_8);
    let is_utf8 = encoding == UTF_8 && Encoding::for_bom(body).is_none();
    if is_utf8 && Encoding::utf8_valid_up_to(body) == body.len() {
        return body.clone();
    }
    offload::before_copying(body.len()).await;
    let (text, _, _) = encoding.decode(body);
    text.into_owned().into()
}

pub fn redact(bytes: Bytes, redactors: &[&Redactor]) -> Bytes {
    let mut redacted = Cow::Borrowed(&bytes[..]);
    for redactor in redactors {
        redacted = redactor.redact(redacted);
    }
    match redacted {
        Cow::Borrowed(_) => bytes,
        Cow::Owned(changed) => changed.into(),
    }
}

fn passed_headers(reply: &Reply, redactors: &[&Redactor]) -> Map<String, Value> {
    let mut passed = Map::new();
    for name in reply.headers.keys() {
        if !is_passed(name.as_str()) {
            continue;
        }
        let values: Vec<_> = reply
            .headers
            .get_all(name)
            .iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()))
            .collect();
        let value = redact(values.join(", ").into(), redactors);
        passed.insert(name.to_string(), as_text(&value).into());
    }
    passed
}
