//! Responses that are compressed once and sent many times, even if each ends in bytes of its own (RFC 1951 and 1952).

use std::io::Write;

use bytes::{BufMut, Bytes};
use flate2::Compression;
use flate2::write::DeflateEncoder;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Body, Rope};

/// Smaller responses fit a few packets as they are.
pub const MIN_LEN: usize = 4 << 10;
pub const ENCODED: (HeaderName, HeaderValue) = (CONTENT_ENCODING, HeaderValue::from_static("gzip"));
/// The magic number, deflate, no flags, no time, and an unknown system.
const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

/// A gzip stream up to its last block.
#[derive(Clone)]
pub struct Gzipped {
    start: Rope,
    checksum: u32,
    plain_len: usize,
}

impl Gzipped {
    pub fn of(pieces: &[Bytes]) -> Self {
        let plain = pieces.concat();
        let mut encoder = DeflateEncoder::new(HEADER.to_vec(), Compression::default());
        // A flush ends on a whole byte, where another block can follow.
        let written = encoder.write_all(&plain).and_then(|()| encoder.flush());
        debug_assert!(written.is_ok());
        let start = Rope::new([Bytes::copy_from_slice(encoder.get_ref())]);
        Self {
            start,
            checksum: crc32fast::hash(&plain),
            plain_len: plain.len(),
        }
    }

    pub fn size(&self) -> usize {
        self.start.size()
    }

    /// `tail` goes in stored blocks, which are not compressed.
    pub fn followed_by(&self, tail: &[u8]) -> Body {
        let mut end = Vec::with_capacity(tail.len() + 16);
        let mut rest = tail;
        loop {
            let len = u16::try_from(rest.len()).unwrap_or(u16::MAX);
            let (block, later) = rest.split_at(len.into());
            end.put_u8(later.is_empty().into());
            end.put_u16_le(len);
            end.put_u16_le(!len);
            end.put_slice(block);
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
        let mut checksum = crc32fast::Hasher::new_with_initial(self.checksum);
        checksum.update(tail);
        end.put_u32_le(checksum.finalize());
        end.put_u32_le((self.plain_len + tail.len()) as u32);
        Body::shared(&self.start, end.into())
    }
}

pub fn is_accepted(headers: &HeaderMap) -> bool {
    let mut lists = headers.get_all(ACCEPT_ENCODING).iter();
    lists.any(|list| list.to_str().is_ok_and(|list| list.split(',').any(is_gzip)))
}

fn is_gzip(coding: &str) -> bool {
    let (name, weight) = coding.split_once(';').unwrap_or((coding, ""));
    let is_refused = weight
        .trim()
        .strip_prefix("q=")
        .is_some_and(|weight| weight.parse() == Ok(0.0_f32));
    name.trim().eq_ignore_ascii_case("gzip") && !is_refused
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use bytes::Buf;

    use super::*;

    #[test]
    fn any_tail_makes_one_whole_stream() {
        let start = "tool ".repeat(2_000);
        let gzipped = Gzipped::of(&[start.clone().into(), "s".into()]);
        assert!(gzipped.size() < 200);
        for tail in [0, 1, 65_535, 65_536, 140_000].map(|len| "7".repeat(len)) {
            let mut stream = gzipped.followed_by(tail.as_bytes()).reader();
            let mut plain = String::new();
            flate2::bufread::GzDecoder::new(&mut stream)
                .read_to_string(&mut plain)
                .unwrap();
            assert_eq!(
                (plain, stream.get_ref().remaining()),
                (format!("{start}s{tail}"), 0)
            );
        }
    }
}
