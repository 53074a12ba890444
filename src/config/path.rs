//! A path to values inside JSON, such as `body.items.price`. It passes through lists.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Decode, Reader};
use crate::json::truncate;

const MAX_LEN: usize = 500;
const MAX_KEYS: usize = 32;

/// Keys with dots between them. `items[].id` and `$.items[*].id` both mean `items.id`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct FieldPath(Box<str>);

impl FieldPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }

    /// The path of one argument, which has no wildcard.
    pub fn of_argument(text: &str) -> Result<Self, String> {
        let path: Self = text.parse()?;
        if path.0.contains('*') {
            return Err(format!(
                "`{path}` has a wildcard; name each key, as in `body.items.price`"
            ));
        }
        Ok(path)
    }
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.trim().replace("[]", "").replace("[*]", "");
        let plain = plain.trim_start_matches("$.");
        let shown = truncate(text, 80);
        let is_index = |part: &str| part.starts_with(|first: char| first.is_ascii_digit());
        if plain.split('[').skip(1).any(is_index) {
            return Err(format!(
                "`{shown}` has an index; leave it out, because a path stands for every element of a list"
            ));
        }
        let is_key =
            |key: &str| !key.is_empty() && key.trim() == key && !key.contains(char::is_control);
        if plain.len() > MAX_LEN
            || plain.split('.').count() > MAX_KEYS
            || !plain.split('.').all(is_key)
        {
            return Err(format!(
                "`{shown}` is no path: that is up to {MAX_KEYS} keys with dots between them, such as `body.amount`"
            ));
        }
        Ok(Self(plain.into()))
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Decode for FieldPath {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, str::parse)
    }
}
