//! Splits what a server writes on its standard output into lines, each of which may be a message.

use std::borrow::Cow;

/// It buffers at most one line. The caller must limit [`LineReader::buffered_len`].
#[derive(Default)]
pub struct LineReader {
    partial: Vec<u8>,
}

impl LineReader {
    /// The next whole line, or `None` once `input` is consumed.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let Some(end) = memchr::memchr(b'\n', input) else {
            self.partial.extend_from_slice(input);
            *input = &[];
            return None;
        };
        let line = &input[..end];
        *input = &input[end + 1..];
        if self.partial.is_empty() {
            return Some(Cow::Borrowed(line));
        }
        self.partial.extend_from_slice(line);
        Some(Cow::Owned(std::mem::take(&mut self.partial)))
    }

    pub fn buffered_len(&self) -> usize {
        self.partial.len()
    }
}
