//! Turns a document into typed config, collecting a diagnostic with a path for every error.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::json::{member_path, nearest, truncate};

/// Bounds the size of the response to a hostile document.
const MAX_DIAGNOSTICS: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Diagnostic {
    pub path: String,
    pub message: String,
}

impl Diagnostic {
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            message: message.into(),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.is_empty() {
            f.write_str(&self.message)
        } else {
            write!(f, "{}: {}", self.path, self.message)
        }
    }
}

pub trait Decode: Sized {
    /// Returns as much as could be decoded, so that later checks can find more errors. Returns
    /// `None` only after it has reported a diagnostic.
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self>;
}

#[derive(Default)]
pub struct Reader {
    path: String,
    pub diagnostics: Vec<Diagnostic>,
    /// The keys that were asked for and not given.
    #[cfg(test)]
    pub absent: Vec<String>,
}

impl Reader {
    /// The value may be used only when there are no diagnostics.
    pub fn read<T: Decode>(value: &Value, path: &str) -> (Option<T>, Vec<Diagnostic>) {
        let mut reader = Self {
            path: path.to_owned(),
            ..Self::default()
        };
        let decoded = T::decode(value, &mut reader);
        (decoded, reader.diagnostics)
    }

    pub fn fail<T>(&mut self, message: impl Into<String>) -> Option<T> {
        self.report(message.into());
        None
    }

    #[cold]
    fn report(&mut self, message: String) {
        if self.diagnostics.len() < MAX_DIAGNOSTICS {
            self.diagnostics.push(Diagnostic::new(&self.path, message));
        }
    }

    pub fn expected<T>(&mut self, what: &str, got: &Value) -> Option<T> {
        self.fail(expected_message(what, got))
    }

    pub fn at<T>(&mut self, key: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        self.within(self.path_of(key), read)
    }

    #[inline(never)]
    fn path_of(&self, key: &str) -> String {
        member_path(&self.path, &truncate(key, 200))
    }

    pub fn at_index<T>(&mut self, index: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        self.within(format!("{}[{index}]", self.path), read)
    }

    fn within<T>(&mut self, path: String, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.path, path);
        let value = read(self);
        self.path = outer;
        value
    }

    /// A key with nothing after it is an empty mapping.
    fn mapping<'v>(&mut self, value: &'v Value) -> Option<&'v Map<String, Value>> {
        static EMPTY: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);
        match value {
            Value::Object(members) => Some(members),
            Value::Null => Some(&EMPTY),
            other => self.expected("a mapping", other),
        }
    }

    /// Reads a mapping with fixed keys. Any key that `read` does not ask for is an error.
    pub fn object<T>(
        &mut self,
        value: &Value,
        read: impl FnOnce(&mut Fields<'_>) -> Option<T>,
    ) -> Option<T> {
        let members = self.mapping(value)?;
        let mut fields = Fields {
            members,
            reader: self,
            known: Vec::new(),
        };
        let decoded = read(&mut fields);
        fields.refuse_unknown_keys();
        decoded
    }

    /// Reads a mapping whose keys the author chooses.
    pub fn entries<K: Ord, T: Decode>(
        &mut self,
        value: &Value,
        parse_key: impl Fn(&str) -> Result<K, String>,
    ) -> Option<BTreeMap<K, T>> {
        let mut entries = BTreeMap::new();
        for (key, member) in self.mapping(value)? {
            self.at(key, |reader| {
                let key = reader.ok_or_fail(parse_key(key));
                let member = T::decode(member, reader);
                if let (Some(key), Some(member)) = (key, member) {
                    entries.insert(key, member);
                }
            });
        }
        Some(entries)
    }

    /// Reads text and converts it with `parse`.
    pub fn parsed<T>(
        &mut self,
        value: &Value,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = String::decode(value, self)?;
        self.ok_or_fail(parse(&text))
    }

    fn ok_or_fail<T>(&mut self, parsed: Result<T, String>) -> Option<T> {
        match parsed {
            Ok(value) => Some(value),
            Err(message) => self.fail(message),
        }
    }

    /// Reads one of `words`, ignoring case.
    pub fn word<T: Copy>(&mut self, value: &Value, words: &[(&str, T)]) -> Option<T> {
        if let Some(text) = value.as_str() {
            for (word, meaning) in words {
                if text.eq_ignore_ascii_case(word) {
                    return Some(*meaning);
                }
            }
        }
        let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        self.expected(&format!("one of {}", words.join(", ")), value)
    }
}

#[cold]
fn expected_message(what: &str, got: &Value) -> String {
    match got {
        Value::Array(_) => format!("expected {what}, got a list"),
        Value::Object(_) => format!("expected {what}, got a mapping"),
        scalar => format!("expected {what}, got {}", truncate(&scalar.to_string(), 60)),
    }
}

pub struct Fields<'a> {
    members: &'a Map<String, Value>,
    reader: &'a mut Reader,
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    /// `None` when the key is absent, null or invalid.
    pub fn with<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&Value, &mut Reader) -> Option<T>,
    ) -> Option<T> {
        let value = self.ask_for(key)?;
        self.reader.at(key, |reader| read(value, reader))
    }

    #[inline(never)]
    fn ask_for(&mut self, key: &'static str) -> Option<&'a Value> {
        self.known.push(key);
        #[cfg(test)]
        if !self.has(key) {
            self.reader.absent.push(member_path(&self.reader.path, key));
        }
        self.members.get(key).filter(|value| !value.is_null())
    }

    fn refuse_unknown_keys(self) {
        let keys = self.members.keys();
        let unknown = keys.filter(|key| !self.known.contains(&key.as_str()));
        for key in unknown.take(MAX_DIAGNOSTICS) {
            let hint = nearest(key, self.known.iter().copied())
                .map(|key| format!("; the nearest known key is `{key}`"));
            let message = format!("unknown key{}", hint.unwrap_or_default());
            self.reader.at(key, |reader| reader.report(message));
        }
    }

    pub fn optional<T: Decode>(&mut self, key: &'static str) -> Option<T> {
        self.with(key, T::decode)
    }

    /// For a price, a limit or a switch whose default is the less safe value. A template whose variable is not set
    /// leaves its key empty, and that must not silently select the default.
    pub fn never_empty<T: Decode>(&mut self, key: &'static str) -> Option<T> {
        self.refuse_empty(key);
        self.optional(key)
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.members.get(key).is_some_and(Value::is_null)
    }

    pub fn refuse_empty(&mut self, key: &str) {
        if self.is_null(key) {
            self.reader.at(key, |reader| {
                reader.fail::<()>("it is empty; give it a value, or leave the key out")
            });
        }
    }

    pub fn or_default<T: Decode + Default>(&mut self, key: &'static str) -> T {
        self.optional(key).unwrap_or_default()
    }

    pub fn required<T: Decode>(&mut self, key: &'static str) -> Option<T> {
        if !self.has(key) {
            self.fail::<()>(format!("`{key}` is required"));
        }
        self.optional(key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.members.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn integer(&mut self, key: &'static str, range: RangeInclusive<u32>) -> Option<u32> {
        self.with(key, |value, reader| {
            let number =
                number_text(value).and_then(|text| text.trim_end_matches(".0").parse().ok());
            number.filter(|number| range.contains(number)).or_else(|| {
                reader.expected(
                    &format!("a whole number from {} to {}", range.start(), range.end()),
                    value,
                )
            })
        })
    }

    /// One line of text, such as an id that the caller chooses.
    pub fn line(&mut self, key: &'static str, max_len: usize) -> Option<String> {
        let text = self.required::<String>(key)?;
        if (1..=max_len).contains(&text.len()) && !text.contains(char::is_control) {
            return Some(text);
        }
        self.fail(format!("`{key}` is one line of 1 to {max_len} bytes"))
    }

    pub fn fail<T>(&mut self, message: impl Into<String>) -> Option<T> {
        self.reader.fail(message)
    }
}

/// A number's digits, quoted or not.
pub fn number_text(value: &Value) -> Option<&str> {
    value
        .as_number()
        .map(serde_json::Number::as_str)
        .or_else(|| value.as_str().map(str::trim))
}

impl Decode for Value {
    fn decode(value: &Value, _: &mut Reader) -> Option<Self> {
        Some(value.clone())
    }
}

impl Decode for String {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) if !number.as_str().contains(['.', 'e', 'E']) => {
                Some(number.to_string())
            }
            other => reader.expected("text (put it in quotes)", other),
        }
    }
}

impl Decode for bool {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        match value.as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on") => Some(true),
            Some("false" | "no" | "off") => Some(false),
            _ => value
                .as_bool()
                .or_else(|| reader.expected("true or false", value)),
        }
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        match value {
            Value::Array(items) => {
                let mut decoded = Vec::with_capacity(items.len());
                for (index, item) in items.iter().enumerate() {
                    decoded.push(reader.at_index(index, |reader| T::decode(item, reader)));
                }
                // One invalid item fails the list, so that an index in a later diagnostic is still the
                // index in the file.
                decoded.into_iter().collect()
            }
            Value::String(_) => T::decode(value, reader).map(|only| vec![only]),
            other => reader.expected("a list", other),
        }
    }
}

impl<T: Decode> Decode for BTreeMap<String, T> {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.entries(value, |key| Ok(key.to_owned()))
    }
}
