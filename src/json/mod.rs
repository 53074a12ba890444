//! JSON with exact numbers: parsing on the call path, validation, and reading the YAML or JSON that people write.

mod decimal;
mod density;
mod document;
mod error;
mod explain;
mod input_schema;
mod outline;
mod string;
mod tape;
mod unicode;
mod validator;
mod yaml;

pub use decimal::Decimal;
pub use density::check_density;
pub use document::{decode_text, merge, merge_to_depth, read_document};
pub use error::DocumentError;
pub use input_schema::check_input_schema;
pub use outline::Outline;
pub use string::{MAX_GROWTH, escaped_len, write_escaped, write_string};
pub use tape::{Json, Kind, MAX_DEPTH, ParseError, Tape, within_limits};
pub use unicode::with_valid_unicode;
pub use validator::{Validator, pattern_compiles};
pub use yaml::{DuplicateKeys, locate, to_yaml};

/// Appends a value whose serialization cannot fail: strings, numbers, and maps with string keys.
pub fn write<T: serde::Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) {
    let written = serde_json::to_writer(out, value);
    debug_assert!(written.is_ok());
}

/// The path of `key` inside `parent`, in the form that error messages use: `a.b[2].c`.
pub fn member_path(parent: &str, key: &str) -> String {
    if parent.is_empty() {
        key.to_owned()
    } else {
        format!("{parent}.{key}")
    }
}

/// The longest prefix of `text` that fits in `limit` bytes, with an ellipsis when something was cut.
pub fn truncate(text: &str, limit: usize) -> std::borrow::Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let end = text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end]).into()
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = truncate(word, 128).to_lowercase();
    let similarity = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    candidates
        .into_iter()
        .map(|name| (similarity(name), name))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// Whether `word` looks like a typo of `name`: the two differ in case or separators, or by a letter or two.
pub fn is_near_miss(word: &str, name: &str) -> bool {
    const MAX_EDITS: usize = 2;
    if word.len() > 2 * name.len() + MAX_EDITS {
        return false;
    }
    let normalize = |text: &str| text.to_lowercase().replace(['_', '-', ' '], "");
    let word = normalize(word);
    let name = normalize(name);
    let allowed_edits = (word.len().max(name.len()) / 3).min(MAX_EDITS);
    word.len().abs_diff(name.len()) <= allowed_edits
        && strsim::osa_distance(&word, &name) <= allowed_edits
}

/// Zero-width, bidirectional and tag characters, which can hide or reorder text.
pub fn is_invisible(character: char) -> bool {
    matches!(
        character,
        '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}'
    )
}

/// Replaces each NUL with U+FFFD, because PostgreSQL cannot store NUL in text.
pub fn replace_nul(text: &str) -> std::borrow::Cow<'_, str> {
    if text.contains('\0') {
        text.replace('\0', "\u{fffd}").into()
    } else {
        text.into()
    }
}
