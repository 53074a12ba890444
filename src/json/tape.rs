//! A parsed JSON document as one flat array of borrowed nodes.
//!
//! simd-json does the parsing, but its parsed numbers are discarded. Each number is kept as the digits that the caller
//! wrote, found through the parser's structural index, so nothing is rounded on its way to an upstream.

use std::cell::RefCell;
use std::collections::HashSet;

use super::unicode::replace_lone_surrogates;
use serde_json::{Map, Value};
use simd_json::{Buffers, ErrorType, StaticNode};

/// The deepest nesting of arrays and objects in any document.
pub const MAX_DEPTH: usize = 128;
/// Exact comparison costs more than linear time in a number's digits and exponent, so both are bounded.
const MAX_NUMBER_LEN: usize = 400;
const MAX_EXPONENT: u32 = 999;
/// Larger inputs get buffers of their own, so that one big request does not pin memory to a thread.
const SHARED_BUFFER_LEN: usize = 64 * 1024;

thread_local! {
    static BUFFERS: RefCell<Buffers> = RefCell::new(Buffers::with_max_depth(4096, MAX_DEPTH));
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ParseError {
    #[error("not valid JSON")]
    Syntax,
    #[error("not valid UTF-8")]
    Encoding,
    #[error("nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("not valid JSON: a number is malformed or out of range")]
    Number,
}

/// `span` counts the nodes of all descendants. An object's members are laid out as key, value, key, value.
#[derive(Debug, Clone, Copy)]
pub enum Kind<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    String(&'a str),
    Array { len: usize, span: usize },
    Object { len: usize, span: usize },
}

#[derive(Debug)]
pub struct Tape<'a>(Vec<Kind<'a>>);

impl<'a> Tape<'a> {
    /// simd-json unescapes strings in place, so it works on a copy of `input` in `scratch`.
    pub fn parse(input: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<Self, ParseError> {
        scratch.clear();
        scratch.extend_from_slice(input);
        Self::parse_copy(input, scratch)
    }

    /// Parses an upstream's response. A lone surrogate, which truncated text can end in, is read as U+FFFD.
    pub fn parse_lossy(input: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<Self, ParseError> {
        scratch.clear();
        scratch.extend_from_slice(input);
        replace_lone_surrogates(scratch);
        Self::parse_copy(input, scratch)
    }

    fn parse_copy(input: &'a [u8], scratch: &'a mut [u8]) -> Result<Self, ParseError> {
        if input.len() <= SHARED_BUFFER_LEN {
            BUFFERS.with_borrow_mut(|buffers| Self::parse_with(input, scratch, buffers))
        } else {
            let mut buffers = Buffers::with_max_depth(input.len(), MAX_DEPTH);
            Self::parse_with(input, scratch, &mut buffers)
        }
    }

    fn parse_with(
        input: &'a [u8],
        copy: &'a mut [u8],
        buffers: &mut Buffers,
    ) -> Result<Self, ParseError> {
        let parsed = simd_json::to_tape_with_buffers(copy, buffers).map_err(parse_error)?;
        let mut numbers = Numbers {
            input,
            starts: buffers.structural_indexes(),
            next: 0,
        };
        let mut containers = 0;
        let mut result = Ok(());
        // A `map` that cannot fail reuses the tape's allocation, and is faster than one that can.
        let nodes = parsed
            .0
            .into_iter()
            .enumerate()
            .map(|(index, node)| match node {
                simd_json::Node::String(text) => Kind::String(text),
                simd_json::Node::Array { len, count } => {
                    containers += 1;
                    Kind::Array { len, span: count }
                }
                simd_json::Node::Object { len, count } => {
                    containers += 1;
                    Kind::Object { len, span: count }
                }
                simd_json::Node::Static(StaticNode::Null) => Kind::Null,
                simd_json::Node::Static(StaticNode::Bool(value)) => Kind::Bool(value),
                // Each earlier node has a token, and unless it is a container, a separator or a bracket after that.
                simd_json::Node::Static(_) => match numbers.next_from(2 * index - containers) {
                    Some(digits) => Kind::Number(digits),
                    None => {
                        result = Err(ParseError::Number);
                        Kind::Null
                    }
                },
            });
        let tape = Self(nodes.collect());
        result.map(|()| tape)
    }

    pub fn from_value(value: &'a Value) -> Self {
        let mut tape = Self(Vec::new());
        tape.push(value);
        tape
    }

    fn push(&mut self, value: &'a Value) {
        let index = self.0.len();
        // A placeholder, because a container's span is known only after its descendants are pushed.
        self.0.push(Kind::Null);
        self.0[index] = match value {
            Value::Null => Kind::Null,
            Value::Bool(value) => Kind::Bool(*value),
            Value::Number(number) => Kind::Number(number.as_str()),
            Value::String(text) => Kind::String(text),
            Value::Array(items) => {
                for item in items {
                    self.push(item);
                }
                Kind::Array {
                    len: items.len(),
                    span: self.0.len() - index - 1,
                }
            }
            Value::Object(members) => {
                for (key, member) in members {
                    self.0.push(Kind::String(key));
                    self.push(member);
                }
                Kind::Object {
                    len: members.len(),
                    span: self.0.len() - index - 1,
                }
            }
        };
    }

    pub fn root(&self) -> Json<'_> {
        Json(&self.0)
    }
}

/// A document's numbers, in the order in which its tape has them.
struct Numbers<'a, 'b> {
    input: &'a [u8],
    /// The offset of each token: simd-json's structural index.
    starts: &'b [u32],
    /// The token after the last number.
    next: usize,
}

impl<'a> Numbers<'a, '_> {
    /// The next number, which is known to have at least `earlier_tokens` before it. `None` if it exceeds the limits.
    fn next_from(&mut self, earlier_tokens: usize) -> Option<&'a str> {
        self.next = self.next.max(earlier_tokens);
        loop {
            let rest = self.input.get(*self.starts.get(self.next)? as usize..)?;
            self.next += 1;
            if let [b'-' | b'0'..=b'9', ..] = rest {
                return leading_number(rest);
            }
        }
    }
}

fn parse_error(error: simd_json::Error) -> ParseError {
    match error.error() {
        ErrorType::DepthLimitExceeded => ParseError::TooDeep,
        ErrorType::InvalidUtf8 => ParseError::Encoding,
        ErrorType::InvalidNumber | ErrorType::InvalidExponent | ErrorType::Overflow => {
            ParseError::Number
        }
        _ => ParseError::Syntax,
    }
}

/// The number that `rest` starts with, unless that number exceeds the limits.
fn leading_number(rest: &[u8]) -> Option<&str> {
    let len = rest
        .iter()
        .take_while(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E'))
        .count();
    let text = std::str::from_utf8(&rest[..len]).ok()?;
    within_limits(text).then_some(text)
}

/// Whether a number's length and exponent are small enough for exact comparison.
pub fn within_limits(number: &str) -> bool {
    let exponent_marker = number
        .bytes()
        .position(|byte| byte.eq_ignore_ascii_case(&b'e'));
    let exponent = exponent_marker.map_or(Ok(0), |at| number[at + 1..].parse());
    number.len() <= MAX_NUMBER_LEN
        && exponent.is_ok_and(|exponent: i32| exponent.unsigned_abs() <= MAX_EXPONENT)
}

/// One value of a [`Tape`]: its node, followed by those of its descendants.
#[derive(Debug, Clone, Copy)]
pub struct Json<'a>(pub(super) &'a [Kind<'a>]);

impl<'a> Json<'a> {
    pub const EMPTY_OBJECT: Json<'static> = Json(&[Kind::Object { len: 0, span: 0 }]);

    #[inline]
    pub fn kind(self) -> Kind<'a> {
        self.0.first().copied().unwrap_or(Kind::Null)
    }

    /// The number of values and keys in it, with itself.
    pub fn node_count(self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        if let Kind::String(text) = self.kind() {
            Some(text)
        } else {
            None
        }
    }

    pub fn is_null(self) -> bool {
        matches!(self.kind(), Kind::Null)
    }

    #[inline]
    pub fn is_object(self) -> bool {
        matches!(self.kind(), Kind::Object { .. })
    }

    #[inline]
    pub fn is_array(self) -> bool {
        matches!(self.kind(), Kind::Array { .. })
    }

    /// A string, number or boolean as it is written outside JSON.
    #[inline]
    pub fn scalar_text(self) -> Option<&'a str> {
        match self.kind() {
            Kind::String(text) | Kind::Number(text) => Some(text),
            Kind::Bool(value) => Some(if value { "true" } else { "false" }),
            _ => None,
        }
    }

    /// Empty unless this is an array.
    #[inline]
    pub fn items(self) -> Items<'a> {
        Items(if self.is_array() { &self.0[1..] } else { &[] })
    }

    /// Empty unless this is an object.
    #[inline]
    pub fn members(self) -> Members<'a> {
        Members(Items(if self.is_object() { &self.0[1..] } else { &[] }))
    }

    /// The last member of that name, as in [`Json::to_value`].
    pub fn get(self, key: &str) -> Option<Json<'a>> {
        self.members()
            .filter(|(name, _)| *name == key)
            .last()
            .map(|(_, value)| value)
    }

    /// A key that occurs twice in one object, at any depth.
    pub fn repeated_key(self) -> Option<&'a str> {
        for (index, node) in self.0.iter().enumerate() {
            if let &Kind::Object { len, span } = node
                && len >= 2
            {
                let object = Json(&self.0[index..=index + span]);
                if let Some(key) = object.repeated_own_key(len) {
                    return Some(key);
                }
            }
        }
        None
    }

    /// A key that occurs twice among this object's `len` members.
    fn repeated_own_key(self, len: usize) -> Option<&'a str> {
        /// Up to this many keys are compared pairwise, which needs no allocation.
        const MAX_PAIRWISE: usize = 16;
        if len > MAX_PAIRWISE {
            let mut seen = HashSet::with_capacity(len);
            for (key, _) in self.members() {
                let is_new = seen.insert(key);
                if !is_new {
                    return Some(key);
                }
            }
            return None;
        }
        // Keys are compared only if their lengths and last bytes have chosen the same bit.
        let mut seen = 0_u64;
        for (index, (key, _)) in self.members().enumerate() {
            let last_byte = key.bytes().last().unwrap_or_default();
            let bit = 1 << ((7 * key.len() + usize::from(last_byte)) % 64);
            if seen & bit != 0
                && self
                    .members()
                    .take(index)
                    .any(|(earlier, _)| earlier == key)
            {
                return Some(key);
            }
            seen |= bit;
        }
        None
    }

    /// Appends the value as compact JSON.
    pub fn write(self, out: &mut Vec<u8>) {
        match self.kind() {
            Kind::String(text) => super::write_string(out, text),
            Kind::Array { .. } => {
                out.push(b'[');
                for (index, item) in self.items().enumerate() {
                    if index > 0 {
                        out.push(b',');
                    }
                    item.write(out);
                }
                out.push(b']');
            }
            Kind::Object { .. } => {
                out.push(b'{');
                for (index, (key, value)) in self.members().enumerate() {
                    if index > 0 {
                        out.push(b',');
                    }
                    super::write_string(out, key);
                    out.push(b':');
                    value.write(out);
                }
                out.push(b'}');
            }
            _ => out.extend_from_slice(self.scalar_text().unwrap_or("null").as_bytes()),
        }
    }

    /// A scalar's own text, and compact JSON for anything else.
    pub fn text(self) -> std::borrow::Cow<'a, str> {
        self.scalar_text()
            .map_or_else(|| self.to_json().into(), Into::into)
    }

    pub fn to_json(self) -> String {
        let mut out = Vec::new();
        self.write(&mut out);
        String::from_utf8(out).unwrap_or_default()
    }

    pub fn to_value(self) -> Value {
        match self.kind() {
            Kind::Null => Value::Null,
            Kind::Bool(value) => value.into(),
            Kind::Number(text) => text.parse().map_or(Value::Null, Value::Number),
            Kind::String(text) => text.into(),
            // With exact capacities, because a collection that grows by itself has room for at least four values.
            Kind::Array { len, .. } => {
                let mut items = Vec::with_capacity(len);
                items.extend(self.items().map(Json::to_value));
                Value::Array(items)
            }
            Kind::Object { len, .. } => {
                let mut members = Map::with_capacity(len);
                for (key, value) in self.members() {
                    members.insert(key.to_owned(), value.to_value());
                }
                Value::Object(members)
            }
        }
    }
}

#[derive(Clone)]
pub struct Items<'a>(&'a [Kind<'a>]);

impl<'a> Iterator for Items<'a> {
    type Item = Json<'a>;

    #[inline]
    fn next(&mut self) -> Option<Json<'a>> {
        let len = match self.0.first()? {
            Kind::Array { span, .. } | Kind::Object { span, .. } => span + 1,
            _ => 1,
        };
        let (item, rest) = self.0.split_at_checked(len)?;
        self.0 = rest;
        Some(Json(item))
    }
}

#[derive(Clone)]
pub struct Members<'a>(Items<'a>);

impl<'a> Iterator for Members<'a> {
    type Item = (&'a str, Json<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let Items([Kind::String(key), rest @ ..]) = self.0 else {
            return None;
        };
        self.0 = Items(rest);
        let value = self.0.next()?;
        Some((key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(text: &str) -> Result<String, ParseError> {
        Tape::parse(text.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_json())
    }

    #[test]
    fn numbers_keep_their_digits() {
        let text = r#"{"a\"1":"-2","n":[9007199254740995,123456789012345678901234567890,-0,1.10,1E+2,0.1234567890123456789012]}"#;
        assert_eq!(round_trip(text).unwrap(), text);
        assert_eq!(
            round_trip(" 18446744073709551616 ").unwrap(),
            "18446744073709551616"
        );
    }

    #[test]
    fn a_number_is_found_after_any_nesting() {
        let values = [
            "1",
            "[]",
            "{}",
            "[2]",
            r#"{"a":3}"#,
            r#"[[4,"5"],[[]],6]"#,
            r#""7,\"8""#,
            "null",
        ];
        for one in values {
            for two in values {
                for three in values {
                    let text = format!(r#"[{one},{{"k":{two},"l":[[{three},-9]]}},10,{one}]"#);
                    assert_eq!(round_trip(&text).unwrap(), text);
                }
            }
        }
    }

    #[test]
    fn only_lone_surrogates_are_replaced() {
        let text = br#"{"\udc00":["a\ud83d","\ud83d\ud83d\ude00","\\ud83d",1.10]}"#;
        let read = Tape::parse_lossy(text, &mut Vec::new()).map(|tape| tape.root().to_json());
        assert_eq!(
            read.unwrap(),
            "{\"\u{fffd}\":[\"a\u{fffd}\",\"\u{fffd}😀\",\"\\\\ud83d\",1.10]}"
        );
    }

    #[test]
    fn limits_are_exact() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(round_trip(&nested(MAX_DEPTH)).is_ok());
        assert_eq!(round_trip(&nested(MAX_DEPTH + 1)), Err(ParseError::TooDeep));
        assert!(round_trip("1e-999").is_ok());
        assert_eq!(round_trip("1e-1000"), Err(ParseError::Number));
        assert_eq!(
            round_trip(&format!("0.{}", "1".repeat(MAX_NUMBER_LEN))),
            Err(ParseError::Number)
        );
    }

    #[test]
    fn a_repeated_key_is_found_at_any_depth_and_the_last_wins() {
        let wide: String = (0..40).map(|n| format!(r#""k{n}":{{"x":1}},"#)).collect();
        for (text, repeated) in [
            (r#"{"a":1,"b":[{"c":1,"\u0063":2}]}"#.to_owned(), Some("c")),
            (format!(r#"{{{wide}"k7":0}}"#), Some("k7")),
            (format!(r#"{{{wide}"":0}}"#), None),
        ] {
            let mut scratch = Vec::new();
            assert_eq!(
                Tape::parse(text.as_bytes(), &mut scratch)
                    .unwrap()
                    .root()
                    .repeated_key(),
                repeated
            );
        }
        let mut scratch = Vec::new();
        let tape = Tape::parse(br#"{"a":1,"a":2}"#, &mut scratch).unwrap();
        assert_eq!(tape.root().get("a").unwrap().text(), "2");
        assert_eq!(tape.root().to_value().to_string(), r#"{"a":2}"#);
    }
}
