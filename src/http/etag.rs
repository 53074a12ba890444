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
        let (pairs, _) = text[3..27].as_chunks_mut();
        for (pair, byte) in pairs.iter_mut().zip(self.0.to_le_bytes()) {
            *pair = [byte & 15, byte >> 4].map(|digit| b"0123456789abcdef"[usize::from(digit)]);
        }
        let text = BUFFER.with_borrow_mut(|buffer| {
            buffer.extend_from_slice(&text[if is_weak { 0 } else { 2 }..]);
            buffer.split().freeze()
        });
        #[expect(clippy::expect_used, reason = "quoted hex is a header value")]
        HeaderValue::from_maybe_shared(text).expect("an entity tag")
    }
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
}
