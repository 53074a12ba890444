//! Replaces values in a JSON text, and copies the rest of it as it is.

use std::borrow::Cow;

use crate::json::write_string;

/// The values must be replaced in their order.
pub struct JsonEdits<'a> {
    text: &'a str,
    out: Vec<u8>,
    /// Up to here, `text` is in `out`.
    copied: usize,
}

impl<'a> JsonEdits<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            out: Vec::new(),
            copied: 0,
        }
    }

    /// The end of the value or the key that starts there.
    pub fn end_of(&self, start: usize) -> Option<usize> {
        let text = self.text.as_bytes();
        if *text.get(start)? != b'"' {
            let mut values = serde_json::Deserializer::from_slice(&text[start..])
                .into_iter::<serde::de::IgnoredAny>();
            values.next()?.ok()?;
            return Some(start + values.byte_offset());
        }
        let mut end = start + 1;
        loop {
            end += memchr::memchr2(b'"', b'\\', text.get(end..)?)?;
            if text[end] == b'"' {
                return Some(end + 1);
            }
            end += 2;
        }
    }

    /// The start of the value whose key starts there.
    pub fn value_after(&self, key: usize) -> Option<usize> {
        let after_key = self.text.get(self.end_of(key)?..)?;
        let value = after_key
            .trim_ascii_start()
            .strip_prefix(':')?
            .trim_ascii_start();
        Some(self.text.len() - value.len())
    }

    /// Puts a string in place of the value or the key that starts there.
    pub fn replace(&mut self, start: usize, new: &str) -> Option<()> {
        let kept = self.text.get(self.copied..start)?;
        if self.out.is_empty() {
            self.out.reserve(self.text.len() + new.len());
        }
        self.out.extend_from_slice(kept.as_bytes());
        write_string(&mut self.out, new);
        self.copied = self.end_of(start)?;
        Some(())
    }

    /// It is borrowed if nothing was replaced.
    pub fn finish(mut self) -> Option<Cow<'a, str>> {
        if self.out.is_empty() {
            return Some(self.text.into());
        }
        self.out
            .extend_from_slice(self.text.get(self.copied..)?.as_bytes());
        String::from_utf8(self.out).ok().map(Cow::Owned)
    }
}
