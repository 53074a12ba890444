//! A tool's output or failure as the value that a skill is given.

use serde_json::Value;

use crate::json::{ParseError, Tape};
use crate::mcp::{Content, Failure, FailureCode, Output, as_text};

/// `value` is what `tools.call` gives, and with `wants_blocks` what `tools.callAll` does.
pub fn to_skill(outcome: Result<Output, Failure>, wants_blocks: bool) -> Value {
    let failure = match outcome.and_then(|output| output_value(&output, wants_blocks)) {
        Ok(mut value) => {
            keep_digits(&mut value);
            return Value::from_iter([("value", value)]);
        }
        Err(failure) => failure,
    };
    let mut error = failure.to_json();
    if let Some(result) = failure.relayed_result() {
        error["body"] = relayed_value(result, false).unwrap_or_default();
        keep_digits(&mut error["body"]);
    }
    Value::from_iter([("error", error)])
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
    // An API's last page has no `Link`, and must not come in another shape than the pages before it.
    if !wants_blocks {
        return Ok(body);
    }
    Ok([body]
        .into_iter()
        .chain(headers.as_deref().map(text_value))
        .collect())
}

/// Its structured content, or else its one block, or else the list of them.
fn relayed_value(result: &[u8], wants_blocks: bool) -> Result<Value, ParseError> {
    let mut result = parse(result)?;
    let blocks = result["content"]
        .as_array_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    let mut blocks: Vec<_> = blocks.into_iter().map(block_value).collect();
    Ok(
        match (result["structuredContent"].take(), &mut blocks[..]) {
            _ if wants_blocks => blocks.into(),
            (Value::Null, []) => Value::Null,
            (Value::Null, [only]) => only.take(),
            (Value::Null, _) => blocks.into(),
            (structured, _) => structured,
        },
    )
}

fn block_value(block: Value) -> Value {
    block["text"].as_str().map(text_value).unwrap_or(block)
}

/// Text that is JSON is parsed.
fn text_value(text: &str) -> Value {
    parse(text.as_bytes()).unwrap_or_else(|_| text.into())
}

fn parse(json: &[u8]) -> Result<Value, ParseError> {
    Tape::parse_lossy(json, &mut Vec::new()).map(|tape| tape.root().to_value())
}

/// An integer that JavaScript would round, such as a 64-bit id, becomes a string.
pub fn keep_digits(value: &mut Value) {
    match value {
        Value::Number(number)
            if !number.as_str().contains(['.', 'e', 'E'])
                && number.as_i64().is_none_or(|n| n.unsigned_abs() >= 1 << 53) =>
        {
            *value = number.to_string().into();
        }
        Value::Array(items) => items.iter_mut().for_each(keep_digits),
        Value::Object(members) => members.values_mut().for_each(keep_digits),
        _ => {}
    }
}
