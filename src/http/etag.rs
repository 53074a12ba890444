//! Entity tags and `If-None-Match` (RFC 9110, section 13.1.2).

use http::header::IF_NONE_MATCH;
use http::{HeaderMap, HeaderValue};

use crate::config::{Digest, hex};

/// Depends on the bytes alone, so every replica and every restart agrees on it.
pub fn etag_of(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> HeaderValue {
    let tag = format!("\"{}\"", hex(&Digest::of_parts(pieces).0[..12]));
    #[expect(clippy::expect_used, reason = "quoted hex is a header value")]
    HeaderValue::try_from(tag).expect("an entity tag")
}

/// Whether the caller already holds the representation tagged `etag`. The comparison is weak: a CDN that
/// compresses an answer puts `W/` before its tag.
pub fn is_fresh(headers: &HeaderMap, etag: &HeaderValue) -> bool {
    headers.get_all(IF_NONE_MATCH).iter().any(|list| list == etag || names(list.as_bytes(), etag.as_bytes()))
}

fn names(list: &[u8], etag: &[u8]) -> bool {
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
    use super::names;

    #[test]
    fn weak_listed_and_wildcard_tags_match() {
        for list in [r#""ab""#, r#"W/"ab""#, r#""x" , W/"ab","y""#, r#""x,y","ab""#, "*", r#",,"ab""#] {
            assert!(names(list.as_bytes(), br#""ab""#), "{list}");
        }
        for list in ["", "ab", r#""abc""#, r#""*""#, r#""x,*,y""#, r#"w/"ab""#, r#""ab"#] {
            assert!(!names(list.as_bytes(), br#""ab""#), "{list}");
        }
    }
}
