//! Reads an admin request's body, within its caller's limits.

use serde_json::Value;

use super::Caller;
use crate::http::{ApiError, BufferPermit, NO_ROOM, parse_body};
use crate::json::{check_density, decode_text};

/// The memory that any body may take once it is parsed, however short it is.
const MEMORY_ALLOWANCE: usize = 32 << 20;
/// As it arrived, as values, and as config.
const COPIES: usize = 3;
const BYTES_PER_CSV_CELL: usize = 80;
/// In a workspace's body. An apply holds several copies of each value, except of those in a spec.
const MAX_VALUES: usize = 200_000;
const BYTES_PER_APPLIED_VALUE: usize = 600;

pub fn max_len(caller: &Caller) -> usize {
    // The operator has room for the largest spec as JSON text, or for a hundred thousand sites.
    if caller.is_operator() {
        256 << 20
    } else {
        64 << 20
    }
}

/// Counts what the parsed body will take, before it is parsed. A CSV file becomes one string.
pub fn decode(
    caller: &Caller,
    path: &str,
    bytes: &[u8],
    buffer_permit: Option<&BufferPermit>,
) -> Result<Value, ApiError> {
    let is_csv = path.ends_with("/leads.csv");
    let text = decode_text(bytes).map_err(|error| ApiError::invalid(error.to_string()))?;
    let parsed_len = if is_csv {
        let cells = text
            .split([',', ';', '\t', '|', '\n', '\r'])
            .filter(|cell| !cell.is_empty());
        cells.count() * BYTES_PER_CSV_CELL
    } else {
        let estimate = check_density(&text, MEMORY_ALLOWANCE);
        estimate.map_err(|error| ApiError::too_large(format!("the body is refused: {error}")))?
    };
    let needed = COPIES * bytes.len() + parsed_len;
    let reserve = |len| match buffer_permit {
        Some(permit) if !permit.allows(len) => Err(ApiError::unavailable(NO_ROOM)),
        _ => Ok(()),
    };
    reserve(needed)?;
    if is_csv {
        return Ok(text.into());
    }
    let body = parse_body(bytes)?;
    if !caller.is_operator() {
        let values = count_values(&body);
        if values > MAX_VALUES {
            return Err(ApiError::too_large(format!(
                "the body has more than {MAX_VALUES} values outside its specs; split it up"
            )));
        }
        reserve(needed + values * BYTES_PER_APPLIED_VALUE)?;
    }
    Ok(body)
}

/// Leaves out inline specs. The keys of a schema or of arguments are the caller's own, so those hold no spec.
fn count_values(body: &Value) -> usize {
    let mut count = 0;
    let mut unvisited = vec![(body, true)];
    while let Some((value, may_hold_specs)) = unvisited.pop() {
        count += 1;
        if let Value::Array(items) = value {
            unvisited.extend(items.iter().map(|item| (item, false)));
        }
        for (key, member) in value.as_object().into_iter().flatten() {
            let is_spec = may_hold_specs && key == "openapi" && is_inline_spec(member);
            if !is_spec {
                let is_free_form = matches!(key.as_str(), "input_schema" | "arguments");
                unvisited.push((member, may_hold_specs && !is_free_form));
            }
        }
    }
    count
}

fn is_inline_spec(value: &Value) -> bool {
    value
        .as_object()
        .is_some_and(|members| members.len() == 1 && members.contains_key("inline"))
}
