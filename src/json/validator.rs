//! JSON Schema validation straight on a [`Tape`](super::Tape), with no copy into `serde_json::Value`.

use std::borrow::Cow;

use jsonschema::json::{self, NodeIdentity};
use jsonschema::{Draft, JsonType, PatternOptions};
use serde_json::{Number, Value};

use super::explain::explain;
use super::tape::{Items, Json, Kind, Members};

const MAX_REPORTED_ERRORS: usize = 8;
const MAX_COMPILED_PATTERN: usize = 1 << 20;
/// Listing errors builds every one of them, so only the first error is reported for arguments with more nodes.
const MAX_NODES_TO_LIST: usize = 10_000;

pub struct Validator(jsonschema::Validator<Representation>);

impl Validator {
    /// Patterns run on the linear-time engine, so no argument can make one backtrack.
    pub fn new(schema: &Value) -> Result<Self, String> {
        jsonschema::options_for::<Representation>()
            .with_draft(Draft::Draft202012)
            .should_validate_formats(false)
            .with_pattern_options(PatternOptions::regex().size_limit(MAX_COMPILED_PATTERN))
            .build(schema)
            .map(Self)
            .map_err(|error| error.to_string())
    }

    pub fn accepts(&self, arguments: Json<'_>) -> bool {
        self.0.is_valid(arguments)
    }

    /// One sentence for each error: the argument, what was expected and what was given.
    pub fn errors(&self, arguments: Json<'_>) -> Vec<String> {
        if arguments.0.len() > MAX_NODES_TO_LIST {
            return match self.0.validate(arguments) {
                Ok(()) => Vec::new(),
                Err(error) => vec![explain(&error)],
            };
        }
        self.0
            .iter_errors(arguments)
            .take(MAX_REPORTED_ERRORS)
            .map(|error| explain(&error))
            .collect()
    }
}

pub fn pattern_compiles(pattern: &str) -> bool {
    Validator::new(&serde_json::json!({ "pattern": pattern })).is_ok()
}

/// Lets the `jsonschema` crate read tape nodes.
pub struct Representation;

impl json::Json for Representation {
    type Node<'a> = Json<'a>;
    type PreparedKey = Box<str>;
    type StringBuffer = ();

    // A lookup by key scans the object, so one pass over the members is cheaper than several lookups.
    const KEYS_PER_LOOKUP: usize = 64;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> Box<str> {
        key.into()
    }

    fn with_string_node<T>((): &mut (), string: &str, f: impl FnOnce(Json<'_>) -> T) -> T {
        f(Json(&[Kind::String(string)]))
    }
}

impl<'a> json::Node<'a, Representation> for Json<'a> {
    type Object = Self;
    type Array = Self;
    type Number = Digits<'a>;

    fn as_object(&self) -> Option<Self> {
        self.is_object().then_some(*self)
    }

    fn as_array(&self) -> Option<Self> {
        self.is_array().then_some(*self)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.as_str().map(Cow::Borrowed)
    }

    /// A character takes one to four bytes, so most texts need no counting.
    fn string_length_within(&self, min: u64, max: u64) -> Option<bool> {
        let text = self.as_str()?;
        let is_within = |len: usize| (min..=max).contains(&(len as u64));
        Some(
            (is_within(text.len()) && is_within(text.len().div_ceil(4)))
                || is_within(text.chars().count()),
        )
    }

    fn as_number(&self) -> Option<Digits<'a>> {
        if let Kind::Number(text) = self.kind() {
            Some(Digits(text))
        } else {
            None
        }
    }

    fn as_boolean(&self) -> Option<bool> {
        if let Kind::Bool(value) = self.kind() {
            Some(value)
        } else {
            None
        }
    }

    fn is_null(&self) -> bool {
        Json::is_null(*self)
    }

    fn json_type(&self) -> JsonType {
        match self.kind() {
            Kind::Null => JsonType::Null,
            Kind::Bool(_) => JsonType::Boolean,
            Kind::Number(_) => JsonType::Number,
            Kind::String(_) => JsonType::String,
            Kind::Array { .. } => JsonType::Array,
            Kind::Object { .. } => JsonType::Object,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        match self.kind() {
            Kind::String(text) => expected.as_str() == Some(text),
            _ => json::cmp::equal(&Json::to_value(*self), expected),
        }
    }

    fn to_value(&self) -> Cow<'a, Value> {
        Cow::Owned(Json::to_value(*self))
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.0.as_ptr().addr()))
    }
}

fn container_len(container: Json<'_>) -> usize {
    if let Kind::Array { len, .. } | Kind::Object { len, .. } = container.kind() {
        len
    } else {
        0
    }
}

impl<'a> json::Object<'a, Representation> for Json<'a> {
    type Node = Self;
    type MemberName = &'a str;
    type MembersIter = Members<'a>;

    fn len(&self) -> usize {
        container_len(*self)
    }

    fn get(&self, key: &Box<str>) -> Option<Self> {
        Json::get(*self, key)
    }

    fn members(&self) -> Members<'a> {
        Json::members(*self)
    }
}

impl<'a> json::Array<'a, Representation> for Json<'a> {
    type Node = Self;
    type ElementsIter = Items<'a>;

    fn len(&self) -> usize {
        container_len(*self)
    }

    fn elements(&self) -> Items<'a> {
        self.items()
    }
}

pub struct Digits<'a>(&'a str);

impl json::JsonNumber for Digits<'_> {
    fn as_u64(&self) -> Option<u64> {
        self.0.parse().ok()
    }

    fn as_i64(&self) -> Option<i64> {
        self.0.parse().ok()
    }

    fn as_f64(&self) -> Option<f64> {
        self.0.parse().ok().filter(|value: &f64| value.is_finite())
    }

    fn as_str(&self) -> Cow<'_, str> {
        Cow::Borrowed(self.0)
    }

    fn to_number(&self) -> Cow<'_, Number> {
        Cow::Owned(self.0.parse().unwrap_or_else(|_| Number::from(0)))
    }

    fn is_integer(&self) -> bool {
        !self.0.contains(['.', 'e', 'E']) || self.to_number().as_ref().is_integer()
    }
}
