//! An upstream's answer as a tool's result. A text body passes through as bytes, and is never built into a tree.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::{Map, Value, json};

use crate::json::clip;
use crate::mcp::{Content, Failure, FailureCode, write_success};
use crate::openapi::Selection;
use crate::upstream::{Mask, Reply};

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

pub fn write_result(
    out: &mut Vec<u8>,
    reply: &Reply,
    masks: &[&Mask],
    selection: Option<&Selection>,
) -> Result<(), Failure> {
    let content_type = reply.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let (media_type, parameters) = content_type.split_once(';').unwrap_or((content_type, ""));
    let text = text_of(&reply.body, media_type.trim(), parameters).map(|text| hide(text, masks));
    let headers = passed_headers(reply, masks);

    if !reply.status.is_success() {
        let body = text.map_or_else(
            || format!("({} bytes of binary data)", reply.body.len()),
            |text| clip(&text, MAX_ERROR_BODY_LEN).into(),
        );
        let failure = Failure::new(FailureCode::UpstreamError, format!("the upstream answered {}", reply.status));
        let mut failure = failure.with("status", reply.status.as_u16()).with("body", body);
        if let Some(Value::String(wait)) = headers.get(RETRY_AFTER.as_str()) {
            failure = failure.with("retry_after", wait.parse::<u64>().map_or_else(|_| json!(wait), Value::from));
        }
        return Err(if headers.is_empty() { failure } else { failure.with("headers", headers) });
    }

    let media_type = Some(media_type.trim()).filter(|name| !name.is_empty()).unwrap_or("application/octet-stream");
    let is_media = media_type.starts_with("image/") || media_type.starts_with("audio/");
    let mut bytes = Cow::Borrowed(&reply.body[..]);
    let text = match (text, selection) {
        _ if bytes.is_empty() => Some(format!("{} (no body)", reply.status).into()),
        (Some(text), None) => Some(text),
        (Some(text), Some(selection)) => Some(select(selection, &text).into()),
        // JSON that is labelled as plain bytes has fields too.
        (None, Some(selection)) if !is_media => {
            Some(select(selection, &hide(String::from_utf8_lossy(&reply.body), masks)).into())
        }
        (None, _) => {
            bytes = masks.iter().fold(bytes, |bytes, mask| mask.hide(bytes));
            None
        }
    };
    let body = text.as_deref().map_or(Content::Binary { media_type, bytes: &bytes }, Content::Text);
    let extra = (!headers.is_empty()).then(|| json!({"status": reply.status.as_u16(), "headers": headers}).to_string());
    write_success(out, [body].into_iter().chain(extra.as_deref().map(Content::Text)));
    Ok(())
}

fn select(selection: &Selection, body: &str) -> String {
    selection.apply(body).unwrap_or_else(|error| error.to_string())
}

/// `None` for a body that is not text. One with no telling type is text if it reads as UTF-8.
fn text_of<'a>(body: &'a [u8], media_type: &str, parameters: &str) -> Option<Cow<'a, str>> {
    let has_start = |start: &str| media_type.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start));
    let is_text = has_start("application/json")
        || has_start("text/")
        || ["json", "xml", "yaml", "javascript", "urlencoded"].iter().any(|end| media_type.ends_with(end));
    if !is_text {
        let is_binary = ["image/", "audio/", "video/", "font/", "application/pdf", "application/octet-stream"]
            .into_iter()
            .any(has_start);
        let is_plain = || !body.iter().any(|byte| *byte < b' ' && !byte.is_ascii_whitespace());
        if is_binary || !(parameters.contains("charset") || (is_plain() && std::str::from_utf8(body).is_ok())) {
            return None;
        }
    }
    let charset = parameters.split(';').find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        name.trim()
            .eq_ignore_ascii_case("charset")
            .then(|| Encoding::for_label(value.trim().trim_matches('"').as_bytes()))?
    });
    Some(charset.unwrap_or(UTF_8).decode(body).0)
}

fn hide<'a>(text: Cow<'a, str>, masks: &[&Mask]) -> Cow<'a, str> {
    match masks.iter().fold(Cow::Borrowed(text.as_bytes()), |bytes, mask| mask.hide(bytes)) {
        Cow::Borrowed(_) => text,
        Cow::Owned(masked) => String::from_utf8_lossy(&masked).into_owned().into(),
    }
}

fn passed_headers(reply: &Reply, masks: &[&Mask]) -> Map<String, Value> {
    let names = reply.headers.keys().filter(|name| PASSED_HEADERS.contains(&name.as_str()));
    let joined = names.map(|name| {
        let values: Vec<_> =
            reply.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        (name.to_string(), hide(values.join(", ").into(), masks).into())
    });
    joined.collect()
}
