//! Reads a config file or a spec, in YAML or JSON, into one value.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::error::DocumentError;
use super::tape::Tape;
use super::yaml::{self, DuplicateKeys};

/// UTF-8, or UTF-16 with a byte order mark, which is what YAML allows.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, DocumentError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text),
        _ => Err(DocumentError {
            message: "the text is not UTF-8: save the file as UTF-8".into(),
            position: None,
        }),
    }
}

pub fn read_document(text: &str, duplicate_keys: DuplicateKeys) -> Result<Value, DocumentError> {
    let text = text.trim_start_matches('\u{feff}');
    // JSON is YAML too, and the YAML reader knows lines. Good JSON only goes the faster way.
    let read_json = |text: &str| {
        let mut scratch = Vec::new();
        let tape = Tape::parse(text.as_bytes(), &mut scratch).ok()?;
        let is_refused =
            duplicate_keys == DuplicateKeys::Refused && tape.root().repeated_key().is_some();
        Some(if is_refused {
            yaml::read(text, duplicate_keys)
        } else {
            Ok(tape.root().to_value())
        })
    };
    // YAML would take a comment of JavaScript's for a part of the next key.
    let without_comments = || {
        let mut text = text.to_owned();
        json_strip_comments::strip(&mut text)
            .ok()
            .and_then(|()| read_json(&text))
    };
    let json = text
        .trim_start()
        .starts_with(['{', '/'])
        .then(|| read_json(text).or_else(without_comments));
    json.flatten()
        .unwrap_or_else(|| yaml::read(text, duplicate_keys))
}

/// Applies a merge patch, as in RFC 7386.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        return patch.clone_into(target);
    };
    let mut members = if let Value::Object(members) = target.take() {
        members
    } else {
        Map::new()
    };
    for (key, change) in changes {
        match change {
            Value::Null => drop(members.shift_remove(key)),
            change => merge(members.entry(key).or_insert(Value::Null), change),
        }
    }
    *target = members.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_as_editors_allow_it_reads_like_clean_json() {
        let read = |text| {
            read_document(text, DuplicateKeys::Refused)
                .map_or_else(|error| error.to_string(), |value| value.to_string())
        };
        for text in [
            "// top\n{\"a\": \"x://y\",\n // why\n \"b\": [1,], /* end */}",
            "{a: x://y, b: [1]}",
        ] {
            assert_eq!(read(text), r#"{"a":"x://y","b":[1]}"#);
        }
        assert_eq!(
            read("{\"a\": 1, // one\n\"a\": 2}"),
            "line 2, column 1: the key `a` is given twice"
        );
    }

    #[test]
    fn a_pasted_no_break_space_is_named() {
        for text in ["a: 1\nb:\u{a0}2\nc: 3", "a:\n\u{a0}\u{a0}b: 1"] {
            let error = read_document(text, DuplicateKeys::LastWins)
                .unwrap_err()
                .to_string();
            assert!(
                error.starts_with("line 2") && error.contains("no-break space"),
                "{error}"
            );
        }
        assert_eq!(
            read_document("a: Voir\u{a0}:\u{a0}b", DuplicateKeys::LastWins).unwrap()["a"],
            "Voir\u{a0}:\u{a0}b"
        );
    }
}
