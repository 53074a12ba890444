//! The top level of a JSON-RPC message, or of each in a batch, read piece by piece in bounded memory.

/// Far more than the messages of a batch have beside their `params`.
const MAX_LEN: usize = 8 << 10;
const MAX_WHOLE_LEN: usize = 1 << 10;

/// Collects a long document without what its nested values hold: `{"a":{"b":1},"c":2}` gives `{"a":{},"c":2}`.
/// A short one is also kept whole.
#[derive(Default)]
pub struct Outline {
    start: Vec<u8>,
    kept: Vec<u8>,
    /// A batch's own brackets do not count.
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Outline {
    pub fn extend(&mut self, piece: &[u8]) {
        let room = MAX_WHOLE_LEN - self.start.len();
        self.start.extend(piece.iter().take(room));
        for &byte in piece {
            let depth_before = self.depth;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => self.is_escaped = byte == b'\\',
                b'[' if self.depth == 0 => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.depth.min(depth_before) <= 1 && self.kept.len() < MAX_LEN {
                self.kept.push(byte);
            }
        }
    }

    /// `None` if the document is not short.
    pub fn whole(&self) -> Option<&[u8]> {
        (self.start.len() < MAX_WHOLE_LEN).then_some(&self.start)
    }

    /// It is not JSON if the document was not, or if its top level was too long.
    pub fn text(&self) -> &[u8] {
        &self.kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_level_is_kept_wherever_the_text_is_cut() {
        let message = r#"{"a":{"id":"}\"\\","b":[{}]},"id":"[\"","c":[1]}"#;
        let top = r#"{"a":{},"id":"[\"","c":[]}"#;
        let batch = |member| format!("[{member},{member}]");
        for (text, expected) in [(message.into(), top.into()), (batch(message), batch(top))] {
            for size in 1..=text.len() {
                let mut outline = Outline::default();
                text.as_bytes()
                    .chunks(size)
                    .for_each(|piece| outline.extend(piece));
                assert_eq!(outline.text(), expected.as_bytes());
                assert_eq!(outline.whole(), Some(text.as_bytes()));
            }
        }
    }
}
