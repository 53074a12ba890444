//! Writes an operation's tool definition, as `tools/list` returns it.

use std::ops::Range;

use http::Method;
use serde_json::{Map, Value};

use super::operation::RawOperation;
use crate::config::Override;
use crate::json;

/// Appends a comma and the definition. Returns the range of `schema` in `out`.
pub fn write_definition(
    out: &mut Vec<u8>,
    name: &str,
    raw: &RawOperation<'_>,
    settings: &Override,
    schema: &[u8],
    may_be_task: bool,
) -> Range<usize> {
    out.extend_from_slice(br#",{"name":"#);
    json::write_string(out, name);
    let title = raw.summary();
    if (1..=80).contains(&title.len()) && settings.description.is_none() {
        out.extend_from_slice(br#","title":"#);
        json::write_string(out, &title);
    }
    out.extend_from_slice(br#","description":"#);
    match &settings.description {
        Some(description) => json::write_string(out, description),
        None => json::write_string(out, &raw.description()),
    }
    out.extend_from_slice(br#","inputSchema":"#);
    let schema_start = out.len();
    out.extend_from_slice(schema);
    let schema_range = schema_start..out.len();
    out.extend_from_slice(br#","annotations":"#);
    json::write(out, &annotations(&raw.method, settings));
    if may_be_task {
        out.extend_from_slice(br#","execution":{"taskSupport":"optional"}"#);
    }
    out.push(b'}');
    schema_range
}

/// The hints that the override gives, or else those that the method implies.
fn annotations(method: &Method, settings: &Override) -> Map<String, Value> {
    let overridden = |key: &str| settings.annotations.get(key).copied();
    let is_read_only = overridden("read_only").unwrap_or(method.is_safe());
    let mut hints = Map::new();
    for (key, hint) in &Override::HINTS {
        let implied = match *key {
            "read_only" => Some(is_read_only),
            "destructive" if is_read_only => Some(false),
            // A POST may do anything, so it keeps MCP's default, which is destructive.
            "destructive" if method == Method::POST => None,
            "destructive" => Some(true),
            "idempotent" => Some(is_read_only || method.is_idempotent()),
            _ => None,
        };
        if let Some(value) = overridden(key).or(implied) {
            hints.insert((*hint).to_owned(), value.into());
        }
    }
    hints
}
