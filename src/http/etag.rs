//! Entity tags and `If-None-Match` (RFC 9110, section 13.1.2).

use std::cell::RefCell;

use bytes::BytesMut;
use http::header::IF_NONE_MATCH;
use http::{HeaderMap, HeaderValue};

use crate::config::Digest;

/// Depends on a body's bytes alone, so every replica and every restart agrees on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tag(u128);

impl Tag {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes::Buf::get_u128(&mut &Digest::of(bytes).0[..]))
    }

    /// The tag of this part and then that one, which spares hashing a body that is made of known parts.
    pub fn then(self, next: Self) -> Self {
        const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        Self(self.0.rotate_left(64).wrapping_mul(ODD) ^ next.0)
    }

    /// It is cut from a buffer of this thread, which is used again once the values in it have been sent.
    pub fn to_header(self, is_weak: bool) -> HeaderValue {
        thread_local!(static BUFFER: RefCell<BytesMut> = RefCell::new(BytesMut::with_capacity(4 << 10)));
        let mut text = *br#"W/"........................""#;
        let (groups, _) = text[3..27].as_chunks_mut();
        for (index, group) in groups.iter_mut().enumerate() {
            *group = hex_digits((self.0 >> (32 * index)) as u32);
        }
        let text = BUFFER.with_borrow_mut(|buffer| {
            buffer.extend_from_slice(&text[if is_weak { 0 } else { 2 }..]);
            buffer.split().freeze()
        });
        #[expect(clippy::expect_used, reason = "quoted hex is a header value")]
        HeaderValue::from_maybe_shared(text).expect("an entity tag")
    }
}

/// The hex digits of `value`, the lowest first. All eight are converted at once, each in its own byte.
#[inline]
pub(super) fn hex_digits(value: u32) -> [u8; 8] {
    const EACH_BYTE: u64 = 0x0101_0101_0101_0101;
    let mut digits = u64::from(value);
    digits = (digits | digits << 16) & 0x0000_ffff_0000_ffff;
    digits = (digits | digits << 8) & 0x00ff_00ff_00ff_00ff;
    digits = (digits | digits << 4) & (0x0f * EACH_BYTE);
    let is_letter = ((digits + 6 * EACH_BYTE) >> 4) & EACH_BYTE;
    let text = digits + u64::from(b'0') * EACH_BYTE + u64::from(b'a' - b'0' - 10) * is_letter;
    text.to_le_bytes()
}

/// Whether the caller already holds the representation tagged `etag`. The comparison is weak: a CDN that
/// compresses a response puts `W/` before its tag.
pub fn is_fresh(headers: &HeaderMap, etag: &HeaderValue) -> bool {
    let opaque = etag
        .as_bytes()
        .strip_prefix(b"W/")
        .unwrap_or(etag.as_bytes());
    headers
        .get_all(IF_NONE_MATCH)
        .iter()
        .any(|list| list == etag || list_contains(list.as_bytes(), opaque))
}

fn list_contains(list: &[u8], etag: &[u8]) -> bool {
    let mut quoted = false;
    let mut tags = list.split(|&byte| {
        quoted ^= byte == b'"';
        byte == b',' && !quoted
    });
    tags.any(|tag| {
        let tag = tag.trim_ascii();
        tag == b"*" || tag.strip_prefix(b"W/").unwrap_or(tag) == etag
    })
}

#[cfg(test)]
mod tests {
    use super::list_contains;

    #[test]
    fn weak_listed_and_wildcard_tags_match() {
        for list in [
            r#""ab""#,
            r#"W/"ab""#,
            r#""x" , W/"ab","y""#,
            r#""x,y","ab""#,
            "*",
            r#",,"ab""#,
        ] {
            assert!(list_contains(list.as_bytes(), br#""ab""#), "{list}");
        }
        for list in [
            "",
            "ab",
            r#""abc""#,
            r#""*""#,
            r#""x,*,y""#,
            r#"w/"ab""#,
            r#""ab"#,
        ] {
            assert!(!list_contains(list.as_bytes(), br#""ab""#), "{list}");
        }
    }

    #[test]
    fn a_tag_is_its_low_24_hex_digits_in_reverse() {
        let header = super::Tag(0xffff_ffff_0123_4567_89ab_cdef_00f9_a00a).to_header(false);
        assert_eq!(header, r#""a00a9f00fedcba9876543210""#);
    }
}
