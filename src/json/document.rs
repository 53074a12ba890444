//! Reads a config file or a spec, in YAML or JSON, into one value.

use std::borrow::Cow;

use serde_json::Value;

use super::tape::Tape;
use super::yaml::{self, Position};

#[derive(Debug, thiserror::Error)]
#[error("{}{message}", .position.map(|at| format!("line {}, column {}: ", at.line, at.column)).unwrap_or_default())]
pub struct DocumentError {
    pub message: String,
    pub position: Option<Position>,
}

/// UTF-8, or UTF-16 with a byte order mark, which is what YAML allows.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, DocumentError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text),
        _ => Err(DocumentError { message: "the text is not UTF-8: save the file as UTF-8".into(), position: None }),
    }
}

/// Whether a key may be given twice in one mapping. A vendor's spec is taken as it is; our own config is not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeats {
    LastWins,
    Refused,
}

pub fn read_document(text: &str, repeats: Repeats) -> Result<Value, DocumentError> {
    let text = text.trim_start_matches('\u{feff}');
    // JSON is YAML too, and the YAML reader knows lines. This is only the fast way through good JSON.
    if text.trim_start().starts_with('{')
        && let Ok(tape) = Tape::parse(text.as_bytes(), &mut Vec::new())
        && (repeats == Repeats::LastWins || tape.root().repeated_key().is_none())
    {
        return Ok(tape.root().to_value());
    }
    yaml::read(text, repeats)
}
