//! A regular expression in the config. Matching one takes time in proportion to the text.

use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Decode, Reader};

const MAX_LEN: usize = 1_000;
const MAX_COMPILED_LEN: usize = 2 << 20;

/// A regular expression, with no look-around and no back-reference.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TextPattern(Box<str>);

impl TextPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// It matches anywhere in a text.
    pub fn anywhere(&self) -> Result<Regex, regex::Error> {
        compile(&self.0)
    }

    /// It matches only a whole text.
    pub fn whole(&self) -> Result<Regex, regex::Error> {
        compile(&format!(r"\A(?:{})\z", self.0))
    }
}

fn compile(text: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(text).size_limit(MAX_COMPILED_LEN).build()
}

impl Decode for TextPattern {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.parsed(value, |text| {
            if !(1..=MAX_LEN).contains(&text.len()) {
                return Err(format!("a pattern has 1 to {MAX_LEN} bytes"));
            }
            let pattern = Self(text.into());
            let Err(error) = pattern.anywhere().and_then(|_| pattern.whole()) else {
                return Ok(pattern);
            };
            let report = error.to_string();
            let cause = report
                .lines()
                .last()
                .unwrap_or_default()
                .trim_start_matches("error: ");
            Err(format!(
                "it is no regular expression ({cause}); `.*` stands for any text"
            ))
        })
    }
}
