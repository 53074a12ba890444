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
    if buffer_permit.is_some_and(|permit| !permit.allows(COPIES * bytes.len() + parsed_len)) {
        return Err(ApiError::unavailable(NO_ROOM));
    }
    if is_csv {
        Ok(text.into())
    } else {
        parse_body(bytes)
    }
}
