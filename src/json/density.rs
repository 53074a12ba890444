//! Estimates the memory that a document takes once it is parsed, so that one of tiny values can be refused first.

use serde::de::IgnoredAny;

use super::error::DocumentError;
use super::yaml::MAX_ALIAS_WEIGHT;

/// How many times its own length a document's values may take. Real specs take 3 to 12 times.
const MAX_GROWTH: usize = 12;
/// The bytes that a value and a key take, with their nodes in the parser.
const VALUE_WEIGHT: usize = 112;
const KEY_WEIGHT: usize = 80;
const COLLECTION_WEIGHT: usize = 64;

/// Returns the estimate, unless that is more than `allowance` plus [`MAX_GROWTH`] times the text's length.
pub fn check_density(text: &str, allowance: usize) -> Result<usize, DocumentError> {
    let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
    // In YAML, only a parser can tell which characters are inside strings, so all of them count.
    let estimate = if is_json {
        json_weight(text)
    } else {
        yaml_weight(text)
    };
    if estimate > allowance + MAX_GROWTH * text.len() {
        let message = format!(
            "it has too many small values for its size, and would take about {} MB of memory; split it up",
            estimate >> 20
        );
        return Err(DocumentError {
            message,
            position: None,
        });
    }
    let may_have_aliases = !is_json && may_start_node(text, b'&') && may_start_node(text, b'*');
    Ok(if may_have_aliases {
        estimate + MAX_ALIAS_WEIGHT
    } else {
        estimate
    })
}

/// Whether `indicator` is anywhere that YAML could take it for the start of an anchor or an alias.
fn may_start_node(text: &str, indicator: u8) -> bool {
    let mut pairs = text.as_bytes().windows(2);
    text.as_bytes().first() == Some(&indicator)
        || pairs.any(|pair| pair[1] == indicator && b" \t\r\n[{,:?".contains(&pair[0]))
}

/// The weight of what follows this character, if it is outside a string.
fn weight(byte: u8) -> usize {
    match byte {
        b',' => VALUE_WEIGHT,
        b':' => KEY_WEIGHT,
        b'{' | b'[' => COLLECTION_WEIGHT + VALUE_WEIGHT,
        _ => 0,
    }
}

fn yaml_weight(text: &str) -> usize {
    let pairs = text.as_bytes().windows(2);
    let weights = pairs.map(|pair| match pair {
        b"\r\n" => 0,
        [b'\n' | b'\r', _] => VALUE_WEIGHT,
        [b'-' | b'?', b' ' | b'\t'] => COLLECTION_WEIGHT,
        _ => weight(pair[0]),
    });
    weights.sum()
}

fn json_weight(text: &str) -> usize {
    let mut total = 0;
    let mut is_in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => {
                bytes.next();
            }
            _ if is_in_string => {}
            _ => total += weight(byte),
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_yaml_with_an_alias_is_expected_to_expand() {
        let expands = |text| check_density(text, 1 << 20).unwrap() > MAX_ALIAS_WEIGHT;
        assert!(expands("a: &x [1]\nb: *x"));
        assert!(!expands("url: http://a.example/?b&c\ntools: [\"*\"]"));
    }

    #[test]
    fn tiny_values_are_refused_and_the_same_characters_in_a_json_string_are_not() {
        let tiny = format!("[{}1]", r#"{"a":1},"#.repeat(1_000));
        for text in [
            &tiny,
            &format!("a: 5\"\nb: {tiny}"),
            &"- - - a\n".repeat(1_000),
        ] {
            assert!(check_density(text, 0).is_err());
            assert!(check_density(text, 1 << 20).is_ok());
        }
        let quoted = serde_json::json!([tiny]).to_string();
        assert_eq!(
            check_density(&quoted, 0).unwrap(),
            COLLECTION_WEIGHT + VALUE_WEIGHT
        );
    }
}
