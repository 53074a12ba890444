//! An agent's `redact`, applied to one text. It fails closed: what may hold a field that it cannot find is an error.

use std::borrow::Cow;

use regex::Regex;

use super::clues::{Clue, Clues};
use super::field_matcher::{FieldMatcher, Position};
use super::json_edits::JsonEdits;
use super::patterns::Pattern;
use crate::config::{FieldPath, Redact};
use crate::json::{Json, Kind, Tape};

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
    /// Of its fields and of its patterns.
    clues: Vec<Clue>,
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
    let tag = format!(r"<(?:[[:word:]]+:)?(?:{names})|>\s*(?:{names})\s*<|^#+ *(?:{names})[ \r]*$");
    let key = format!(r#"(?:{names})[ *_`\\]*(?:["':=>]|%(?:22|27|3[ad]|5d))"#);
    // A whole cell, so that a sentence which ends in the name is none.
    let heading = format!(
        r"(?:^|[,;|\t(\[]|  )[ *_`\x{{feff}}]*[[:word:].]*(?:{names})[ *_`]*(?:[,;|\t\r)\]]|  |$)"
    );
    Regex::new(&format!("(?im){tag}|{key}|{heading}"))
}

/// A part of each path's last key.
fn field_clue(paths: &[FieldPath]) -> Clue {
    let part_of = |path: &FieldPath| {
        let parts = path
            .keys()
            .last()?
            .split(|letter: char| !letter.is_ascii_alphabetic());
        parts
            .max_by_key(|part| part.len())
            .filter(|part| !part.is_empty())
            .map(str::to_owned)
    };
    Clue::any_of(paths.iter().map(part_of).collect())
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
    text.contains(['\n', '\r', '<', '=', ':', '%'])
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
        let mut clues = vec![Clue::UNICODE_ESCAPE];
        clues.extend(has_fields.then(|| field_clue(&config.fields)));
        clues.extend(patterns.iter().map(Pattern::clue));
        Some(Self {
            is_broken: patterns.len() < config.patterns.len()
                || (has_fields && field_names.is_none()),
            config: config.clone(),
            fields: FieldMatcher::new(&config.fields),
            field_names,
            clues,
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
            let mut scratch = Vec::with_capacity(text.len());
            let scratch_address = scratch.as_ptr() as usize;
            if let Ok(tape) = Tape::parse_lossy(text.as_bytes(), &mut scratch) {
                let mut walk = Walk {
                    mask: self,
                    text,
                    scratch_address,
                    clues: Clues::new(&self.clues, text),
                    edits: JsonEdits::new(text),
                    quoting,
                };
                walk.value(tape.root(), position, text.len())
                    .ok_or(Unmaskable)?;
                return walk.edits.finish().ok_or(Unmaskable);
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

/// Masks one JSON text. Its methods return `None` for a value that must be masked, and that they cannot find in the text.
struct Walk<'a, 'text> {
    mask: &'a Mask,
    text: &'text str,
    /// That of the copy in which the strings were unescaped. Each still starts where it does in `text`.
    scratch_address: usize,
    clues: Clues<'a>,
    edits: JsonEdits<'text>,
    quoting: u8,
}

impl Walk<'_, '_> {
    /// Where a key or a string of the tape has its opening quote.
    #[inline]
    fn start_of(&self, string: &str) -> Option<usize> {
        let start = (string.as_ptr() as usize).checked_sub(self.scratch_address + 1)?;
        (*self.text.as_bytes().get(start)? == b'"').then_some(start)
    }

    /// Whether a key or a string has a clue.
    #[inline]
    fn is_suspect(&mut self, string: &str) -> Option<bool> {
        let start = self.start_of(string)?;
        let clue = self.clues.first_from(start);
        // Before its first `\u`, which is a clue, a string takes at most twice its length.
        Some(clue <= start + 2 * string.len() + 1 && clue < self.edits.end_of(start)?)
    }

    /// The value ends before the offset `limit`.
    #[inline]
    fn value(&mut self, value: Json<'_>, position: &[u16], limit: usize) -> Option<()> {
        match value.kind() {
            Kind::Object { .. } => self.object(value, position, limit),
            Kind::Array { .. } => self.array(value, position, limit),
            Kind::String(text) if self.is_suspect(text)? => self.string(text, position),
            Kind::Number(digits) => self.number(digits),
            _ => Some(()),
        }
    }

    fn array(&mut self, array: Json<'_>, position: &[u16], limit: usize) -> Option<()> {
        let mut inside = Position::from_slice(position);
        if self
            .mask
            .fields
            .advance_to_items(position, |step| add_step(&mut inside, step))
        {
            return None;
        }
        array
            .items()
            .try_for_each(|item| self.value(item, &inside, limit))
    }

    /// It passes over the members that have no clue, with all that is nested in them.
    fn object(&mut self, object: Json<'_>, position: &[u16], limit: usize) -> Option<()> {
        let mut members = object.members();
        let Some(mut member) = members.next() else {
            return Some(());
        };
        let mut clue = self.clues.first_from(self.start_of(member.0)?);
        for next in members {
            let next_start = self.start_of(next.0)?;
            if clue < next_start {
                self.member(member, position, next_start)?;
                clue = self.clues.first_from(next_start);
            }
            member = next;
        }
        if clue < limit {
            self.member(member, position, limit)?;
        }
        Some(())
    }

    fn member(
        &mut self,
        (key, value): (&str, Json<'_>),
        position: &[u16],
        limit: usize,
    ) -> Option<()> {
        let fields = &self.mask.fields;
        if self.is_suspect(key)? {
            self.patterns_in(key)?;
        }
        let mut inside = Position::new();
        let is_field = fields.advance(position, key, |step| add_step(&mut inside, step))
            || (value.is_array() && fields.advance_to_items(&inside, drop));
        if is_field && !value.is_null() {
            let start = self.edits.value_after(self.start_of(key)?)?;
            return self.edits.replace(start, MASKED);
        }
        self.value(value, &inside, limit)
    }

    #[inline]
    fn number(&mut self, digits: &str) -> Option<()> {
        let start = (digits.as_ptr() as usize).checked_sub(self.text.as_ptr() as usize)?;
        if self.clues.first_from(start) < start + digits.len()
            && self.mask.patterns_in(digits) != digits
        {
            return self.edits.replace(start, MASKED);
        }
        Some(())
    }

    fn string(&mut self, text: &str, position: &[u16]) -> Option<()> {
        let masked = if may_quote_json(text) {
            // A path may lead into it, or start at its root.
            let mut inside = Position::from_slice(position);
            for step in self.mask.fields.at_root() {
                add_step(&mut inside, *step);
            }
            self.mask.document_at(text, &inside, self.quoting + 1)
        } else if has_ascii_escape(text) || (may_be_document(text) && self.mask.names_field(text)) {
            Err(Unmaskable)
        } else {
            return self.patterns_in(text);
        };
        match masked {
            Ok(Cow::Borrowed(_)) => Some(()),
            Ok(Cow::Owned(masked)) => self.edits.replace(self.start_of(text)?, &masked),
            Err(Unmaskable) => self.edits.replace(self.start_of(text)?, MASKED),
        }
    }

    fn patterns_in(&mut self, string: &str) -> Option<()> {
        match self.mask.patterns_in(string) {
            Cow::Borrowed(_) => Some(()),
            Cow::Owned(masked) => self.edits.replace(self.start_of(string)?, &masked),
        }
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
                r#"{"\u0065mail":"[masked]","email":"[masked]"}"#,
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
    fn a_string_that_names_a_field_in_any_notation_is_masked_whole() {
        for text in [
            "bad row {'ssn':'1'}",
            "ssn:1",
            "id,ssn\r1,1",
            "<th>SSN</th><td>1</td>",
            "## SSN\n1",
            "user%5Bssn%5D=1",
            r#"x: ["\u0073sn"]"#,
        ] {
            let masked = mask(json!({"fields": ["**.ssn"]}), &json!([text]).to_string());
            assert_eq!(masked.unwrap(), r#"["[masked]"]"#, "{text}");
        }
    }

    #[test]
    fn an_index_can_follow_any_depth_and_no_letters_case_counts() {
        let text = r#"[{"pin":1},{"a":[{"pin":2}],"TÉLÉPHONE":3}]"#;
        let masked = r#"[{"pin":"[masked]"},{"a":[{"pin":"[masked]"}],"TÉLÉPHONE":"[masked]"}]"#;
        assert_eq!(
            mask(json!({"fields": ["**.0.pin", "**.téléphone"]}), text).unwrap(),
            masked
        );
    }

    #[test]
    fn keys_and_cards_are_found_after_escapes() {
        let ready = || json!({"patterns": ["card", "key"]});
        let key = format!("sk_live_{}", "A1".repeat(12));
        let token = format!("ya29.c.{}.A1A1", "A1".repeat(12));
        for before in ["a%20", "a%3D", "\u{1b}[1m", "\u{1b}[0;32m", "api_key_"] {
            for secret in [
                &key,
                &token,
                "4242424242424242",
                "4242\u{a0}4242\u{202f}4242 4242",
            ] {
                let masked = mask(ready(), &format!("{before}{secret}.")).unwrap();
                assert!(masked.ends_with("[masked]."), "{masked}");
                assert!(!masked.contains("A1") && !masked.contains("42"), "{masked}");
            }
        }
        for plain in [
            "task_test_with_a_rather_long_name",
            "use_hf_transfer_for_large_files",
        ] {
            assert_eq!(mask(ready(), plain).unwrap(), plain);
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
    fn a_value_is_found_wherever_escapes_and_white_space_put_it() {
        let key = format!("ghp_{}", "A1".repeat(18));
        for (config, secret) in [
            (json!({"patterns": ["card"]}), "4242 4242 4242 4242"),
            (json!({"patterns": ["email"]}), "a@b.cd"),
            (json!({"patterns": ["key"]}), &key),
            (json!({"patterns": ["key"]}), "eyJaaaaaaaaa.eyJb.c"),
            (json!({"patterns": [r"(?i)acc-\d+"]}), "ACC-12"),
            (json!({"patterns": [r"/\d+|\d{4}"]}), "/12"),
        ] {
            let escaped: String = secret
                .chars()
                .map(|letter| format!(r"\u{:04x}", letter as u32))
                .collect();
            for spelling in [secret.to_owned(), secret.replace('/', r"\/"), escaped] {
                for count in 0..40 {
                    let lead = r#"\""#.repeat(count);
                    let text = |value: &str| {
                        format!("{{ \"\" : [ \"\", \"{lead}{value}\" ] ,\n\"{value}\": 1 }}")
                    };
                    assert_eq!(
                        mask(config.clone(), &text(&spelling)).unwrap(),
                        text(MASKED)
                    );
                }
            }
        }
        let text = r#"{ "a\"" : "\ud83d", "email" : [ {"b": "]"}, -1e3 ] , "c": 2 }"#;
        let masked = r#"{ "a\"" : "\ud83d", "email" : "[masked]" , "c": 2 }"#;
        assert_eq!(mask(json!({"fields": ["email"]}), text).unwrap(), masked);
    }

    #[test]
    fn matches_that_overlap_are_masked_whole() {
        assert_eq!(
            mask(json!({"patterns": ["ab+c", "c+d"]}), "abccd!").unwrap(),
            "[masked]!"
        );
    }
}
