//! An agent's `redact`, applied to one text. It fails closed: what may hold a field that it cannot find is an error.

use std::borrow::Cow;

use regex::Regex;

use super::field_matcher::{FieldMatcher, Position};
use super::patterns::Pattern;
use crate::config::{FieldPath, Redact};
use crate::json::{Json, Kind, Tape, write_string};

pub(super) const MASKED: &str = "[masked]";
/// How deeply JSON that is quoted in a string is followed.
const MAX_QUOTING: u8 = 4;

#[derive(Debug, PartialEq)]
pub struct Unmaskable;

pub struct Mask {
    pub config: Redact,
    fields: FieldMatcher,
    /// Finds a field's name where it is a key or a heading, in text that is not JSON.
    field_names: Option<Regex>,
    patterns: Vec<Pattern>,
    min_match_len: usize,
    /// A pattern does not compile, so nothing can be masked.
    is_broken: bool,
}

fn field_names(paths: &[FieldPath]) -> Result<Regex, regex::Error> {
    let name_of = |path: &FieldPath| {
        let name = path
            .keys()
            .filter(|key| !key.trim_matches('*').is_empty())
            .last();
        regex::escape(name.unwrap_or_default()).replace(r"\*", "[[:word:]]*")
    };
    let names = Vec::from_iter(paths.iter().map(name_of)).join("|");
    let tag = format!("<(?:[[:word:]]+:)?(?:{names})");
    let key = format!(r#"(?:{names})[ *_`\\]*["':=>]"#);
    // A whole cell, so that a sentence which ends in the name is none.
    let heading = format!(
        r"(?:^|[,;|\t(\[]|  )[ *_`\x{{feff}}]*[[:word:].]*(?:{names})[ *_`]*(?:[,;|\t\r)\]]|  |$)"
    );
    Regex::new(&format!("(?im){tag}|{key}|{heading}"))
}

fn looks_like_json(text: &str) -> bool {
    matches!(
        text.as_bytes().trim_ascii_start().first(),
        Some(b'{' | b'[' | b'"')
    )
}

fn may_quote_json(text: &str) -> bool {
    looks_like_json(text) || (text.contains('{') && text.contains('"'))
}

/// Whether a string in JSON may be a document of its own, such as CSV, XML, YAML or a query.
fn may_be_document(text: &str) -> bool {
    memchr::memchr3(b'\n', b'<', b'=', text.as_bytes()).is_some() || text.contains(": ")
}

fn has_ascii_escape(text: &str) -> bool {
    text.split(r"\u00")
        .skip(1)
        .any(|code| code.starts_with(['2', '3', '4', '5', '6', '7']))
}

impl Mask {
    /// `None` if it masks nothing.
    pub fn new(config: &Redact) -> Option<Self> {
        if config.is_empty() {
            return None;
        }
        let patterns = Vec::from_iter(config.patterns.iter().flat_map(Pattern::new));
        let has_fields = !config.fields.is_empty();
        let field_names = has_fields
            .then(|| field_names(&config.fields).ok())
            .flatten();
        Some(Self {
            is_broken: patterns.len() < config.patterns.len()
                || (has_fields && field_names.is_none()),
            config: config.clone(),
            fields: FieldMatcher::new(&config.fields),
            field_names,
            min_match_len: patterns
                .iter()
                .map(Pattern::min_len)
                .min()
                .unwrap_or(usize::MAX),
            patterns,
        })
    }

    /// For a whole text, which may be JSON. It is borrowed if nothing in it is masked.
    pub fn document<'a>(&self, text: &'a str) -> Result<Cow<'a, str>, Unmaskable> {
        self.document_at(text, self.fields.at_root(), 0)
    }

    fn document_at<'a>(
        &self,
        text: &'a str,
        position: &[u16],
        quoting: u8,
    ) -> Result<Cow<'a, str>, Unmaskable> {
        if self.is_broken || quoting > MAX_QUOTING {
            return Err(Unmaskable);
        }
        if looks_like_json(text) {
            let mut scratch = Vec::new();
            if let Ok(tape) = Tape::parse_lossy(text.as_bytes(), &mut scratch) {
                let mut writer = Writer {
                    mask: self,
                    out: Vec::with_capacity(text.len()),
                    quoting,
                    has_masked: false,
                };
                writer.write(tape.root(), position);
                if !writer.has_masked {
                    return Ok(text.into());
                }
                return String::from_utf8(writer.out)
                    .map(Cow::Owned)
                    .map_err(|_| Unmaskable);
            }
        }
        // It may quote JSON, in which an escape can hide a name or a match.
        if has_ascii_escape(text) {
            return Err(Unmaskable);
        }
        if self.names_field(text) {
            return Err(Unmaskable);
        }
        Ok(self.patterns_in(text))
    }

    pub(super) fn has_fields(&self) -> bool {
        self.field_names.is_some()
    }

    fn names_field(&self, text: &str) -> bool {
        self.field_names
            .as_ref()
            .is_some_and(|names| names.is_match(text))
    }

    /// Applies only the patterns.
    pub fn patterns_in<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut found = Vec::new();
        for pattern in &self.patterns {
            pattern.find_all(text, &mut found);
        }
        if found.is_empty() {
            return text.into();
        }
        found.sort_unstable_by_key(|range| range.start);
        let mut masked = String::with_capacity(text.len());
        let mut end = 0;
        for range in found {
            if range.start >= end {
                masked.push_str(&text[end..range.start]);
                masked.push_str(MASKED);
            }
            end = end.max(range.end);
        }
        masked.push_str(&text[end..]);
        masked.into()
    }
}

/// Writes JSON with its masks.
struct Writer<'a> {
    mask: &'a Mask,
    out: Vec<u8>,
    quoting: u8,
    has_masked: bool,
}

impl Writer<'_> {
    #[inline]
    fn write(&mut self, value: Json<'_>, position: &[u16]) {
        match value.kind() {
            Kind::Object { .. } => self.write_object(value, position),
            Kind::Array { .. } => self.write_array(value, position),
            Kind::String(text) if may_quote_json(text) => self.write_quoted_json(text, position),
            Kind::String(text) if may_be_document(text) && self.mask.names_field(text) => {
                self.write_masked(MASKED)
            }
            Kind::String(text) => self.write_text(text),
            Kind::Number(digits)
                if digits.len() >= self.mask.min_match_len
                    && self.mask.patterns_in(digits) != digits =>
            {
                self.write_masked(MASKED)
            }
            _ => self
                .out
                .extend_from_slice(value.scalar_text().unwrap_or("null").as_bytes()),
        }
    }

    fn write_array(&mut self, array: Json<'_>, position: &[u16]) {
        let mut inside = Position::from_slice(position);
        if self
            .mask
            .fields
            .advance_to_items(position, |step| add_step(&mut inside, step))
        {
            return self.write_masked(MASKED);
        }
        self.out.push(b'[');
        for item in array.items() {
            self.write(item, &inside);
            self.out.push(b',');
        }
        self.close(b']');
    }

    fn write_object(&mut self, object: Json<'_>, position: &[u16]) {
        self.out.push(b'{');
        let mut inside = Position::new();
        for (key, member) in object.members() {
            self.write_text(key);
            self.out.push(b':');
            inside.clear();
            let is_field = self
                .mask
                .fields
                .advance(position, key, |step| add_step(&mut inside, step));
            if is_field && !member.is_null() {
                self.write_masked(MASKED);
            } else {
                self.write(member, &inside);
            }
            self.out.push(b',');
        }
        self.close(b'}');
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }

    /// A path may lead into it, or start at its root.
    #[cold]
    fn write_quoted_json(&mut self, text: &str, position: &[u16]) {
        let mut inside = Position::from_slice(position);
        for step in self.mask.fields.at_root() {
            add_step(&mut inside, *step);
        }
        match self.mask.document_at(text, &inside, self.quoting + 1) {
            Ok(Cow::Borrowed(text)) => write_string(&mut self.out, text),
            Ok(Cow::Owned(masked)) => self.write_masked(&masked),
            Err(Unmaskable) => self.write_masked(MASKED),
        }
    }

    #[inline]
    fn write_text(&mut self, text: &str) {
        if text.len() >= self.mask.min_match_len
            && let Cow::Owned(masked) = self.mask.patterns_in(text)
        {
            return self.write_masked(&masked);
        }
        write_string(&mut self.out, text);
    }

    fn write_masked(&mut self, masked: &str) {
        self.has_masked = true;
        write_string(&mut self.out, masked);
    }
}

#[inline]
fn add_step(position: &mut Position, step: u16) {
    if !position.contains(&step) {
        position.push(step);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn mask(config: Value, text: &str) -> Result<String, Unmaskable> {
        let mask = Mask::new(&serde_json::from_value(config).unwrap()).unwrap();
        mask.document(text).map(Cow::into_owned)
    }

    #[test]
    fn a_path_passes_through_lists_and_quoted_json() {
        let fields =
            json!({"fields": ["**.email", "user.*_token", "top", "all.*.sku", "one.0.sku"]});
        for (text, masked) in [
            (
                r#"{"a":[{"Email":{"b":1},"n":1.10}]}"#,
                r#"{"a":[{"Email":"[masked]","n":1.10}]}"#,
            ),
            (
                r#"{"\u0065mail":1,"email":2}"#,
                r#"{"email":"[masked]","email":"[masked]"}"#,
            ),
            (
                r#"[{"user":{"id_token":1,"token":2},"id_token":3}]"#,
                r#"[{"user":{"id_token":"[masked]","token":2},"id_token":3}]"#,
            ),
            (
                r#"{"a":{"top":1},"b":"{\"top\":2}"}"#,
                r#"{"a":{"top":1},"b":"{\"top\":\"[masked]\"}"}"#,
            ),
            (r#"{"cut":"{\"email\":\"a"}"#, r#"{"cut":"[masked]"}"#),
            (r#"["invalid: {\"email\":\"a\"}"]"#, r#"["[masked]"]"#),
            (r#"{ "email": null }"#, r#"{ "email": null }"#),
            ("Sent an email to Ann", "Sent an email to Ann"),
            (
                "Check your email, then the email",
                "Check your email, then the email",
            ),
            (
                r#"["id,email\n1,a","<email>a","email: a","/u?email=a","email"]"#,
                r#"["[masked]","[masked]","[masked]","[masked]","email"]"#,
            ),
            (
                r#"{"all":[{"sku":1}],"one":[{"sku":2}]}"#,
                r#"{"all":[{"sku":"[masked]"}],"one":[{"sku":"[masked]"}]}"#,
            ),
        ] {
            assert_eq!(mask(fields.clone(), text).unwrap(), masked);
        }
    }

    #[test]
    fn other_text_that_names_a_field_cannot_be_masked() {
        for text in [
            "id,email\n1,a",
            "<x:email kind='a'>a</x:email>",
            "**Email**: a",
            r#"{"email":"a"#,
            r#"{"\u0065mail":"a"#,
            r#"error 1: {"\u0065mail":"a"}"#,
            "email=a&b=c",
            "id  email  age\n1   a      2",
            "\u{feff}Email;id\r\na;1",
            "{\"email\":1}\n{}",
        ] {
            assert_eq!(
                mask(json!({"fields": ["**.email"]}), text),
                Err(Unmaskable),
                "{text}"
            );
        }
    }

    #[test]
    fn ready_patterns_mask_their_kind_and_leave_lookalikes() {
        let ready = json!({"patterns": ["card", "email", "key"]});
        let key = |prefix: &str| format!("{prefix}{}", "A1".repeat(18));
        for secret in [
            "4242424242424242",
            "4242 4242 4242 4242",
            "3782-822463-10005",
            "zoë.o'neil+a@mail.example.com",
            "a%40example.com",
            &key("ghp_"),
            &key("sk_live_"),
            &key("tga_"),
        ] {
            for lead in 0..14 {
                let lead = "x".repeat(lead);
                assert_eq!(
                    mask(ready.clone(), &format!("{lead} 7 {secret} 12")).unwrap(),
                    format!("{lead} 7 [masked] 12")
                );
            }
        }
        for plain in [
            "4242424242424241",
            "1767225600002",
            "0.4242424242424242",
            "react@18.2.0",
            "risk-assessment-of-the-year",
            "2027-01-02 10:00",
        ] {
            assert_eq!(mask(ready.clone(), plain).unwrap(), plain);
        }
        assert_eq!(
            mask(ready, r#"{"a\u0040b.cd":4242424242424242}"#).unwrap(),
            r#"{"[masked]":"[masked]"}"#
        );
    }

    #[test]
    fn keys_among_the_starts_of_tokens_are_each_found() {
        let text = "eyJAKIA0000000000000000".repeat(40_000);
        assert_eq!(
            mask(json!({"patterns": ["key"]}), &text).unwrap(),
            "eyJ[masked]".repeat(40_000)
        );
    }

    #[test]
    fn matches_that_overlap_are_masked_whole() {
        assert_eq!(
            mask(json!({"patterns": ["ab+c", "c+d"]}), "abccd!").unwrap(),
            "[masked]!"
        );
    }
}
