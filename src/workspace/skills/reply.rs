//! Converts a tool's output or failure into the value that a skill receives.

use serde_json::{Number, Value};

use crate::json::{ParseError, Tape};
use crate::mcp::{Content, Failure, FailureCode, Output, as_text};

/// Returns `{"value": ...}` or `{"error": ...}`. The value is the result of `tools.call`, or that
/// of `tools.callAll` if `wants_blocks` is set.
pub fn to_skill(outcome: Result<Output, Failure>, wants_blocks: bool) -> Value {
    match outcome.and_then(|output| output_value(&output, wants_blocks)) {
        Ok(mut value) => {
            keep_digits(&mut value);
            Value::from_iter([("value", value)])
        }
        Err(failure) => Value::from_iter([("error", error_value(&failure))]),
    }
}

fn error_value(failure: &Failure) -> Value {
    let mut error = failure.to_json();
    if let Some(result) = failure.relayed_result() {
        error["body"] = relayed_value(result, false).unwrap_or_default();
        keep_digits(&mut error["body"]);
    }
    error
}

fn output_value(output: &Output, wants_blocks: bool) -> Result<Value, Failure> {
    let (body, headers) = match output {
        Output::Content { body, headers } => (body, headers),
        Output::Relayed(result) => {
            let unreadable = |error| {
                Failure::new(
                    FailureCode::UpstreamError,
                    format!("the tool ran, but its result is {error}"),
                )
            };
            return relayed_value(result, wants_blocks).map_err(unreadable);
        }
    };
    let body = match body {
        Content::Text(bytes) => text_value(&as_text(bytes)),
        other => block_value(other.to_block()),
    };
    // `tools.call` never includes the headers. An API's last page has no `Link` header, and must
    // have the same shape as the pages before it.
    if !wants_blocks {
        return Ok(body);
    }
    match headers.as_deref() {
        Some(headers) => Ok(Value::Array(vec![body, text_value(headers)])),
        None => Ok(Value::Array(vec![body])),
    }
}

/// Converts a remote server's result. Unless `wants_blocks` is set, this prefers its structured
/// content, then its only block, then the list of its blocks.
fn relayed_value(result: &[u8], wants_blocks: bool) -> Result<Value, ParseError> {
    let mut result = parse(result)?;
    let blocks = result["content"]
        .as_array_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    let mut blocks: Vec<_> = blocks.into_iter().map(block_value).collect();
    let structured = result["structuredContent"].take();
    if wants_blocks {
        return Ok(blocks.into());
    }
    if !structured.is_null() {
        return Ok(structured);
    }
    match &mut blocks[..] {
        [] => Ok(Value::Null),
        [only] => Ok(only.take()),
        _ => Ok(blocks.into()),
    }
}

fn block_value(block: Value) -> Value {
    block["text"].as_str().map(text_value).unwrap_or(block)
}

/// Parses `text` if it is JSON, and otherwise keeps it as a string.
fn text_value(text: &str) -> Value {
    parse(text.as_bytes()).unwrap_or_else(|_| text.into())
}

/// For what a skill has written.
pub fn parse_exactly(json: &str) -> Result<Value, ParseError> {
    Tape::parse(json.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_value())
}

fn parse(json: &[u8]) -> Result<Value, ParseError> {
    Tape::parse_lossy(json, &mut Vec::new()).map(|tape| tape.root().to_value())
}

/// Replaces each integer that JavaScript would round, such as a 64-bit id, with a string.
pub fn keep_digits(value: &mut Value) {
    match value {
        Value::Number(number) if is_unsafe_integer(number) => {
            *value = number.to_string().into();
        }
        Value::Array(items) => items.iter_mut().for_each(keep_digits),
        Value::Object(members) => members.values_mut().for_each(keep_digits),
        _ => {}
    }
}

fn is_unsafe_integer(number: &Number) -> bool {
    let is_integer = !number.as_str().contains(['.', 'e', 'E']);
    is_integer && number.as_i64().is_none_or(|n| n.unsigned_abs() >= 1 << 53)
}
