//! Writes text as a JSON string, with SIMD.
//!
//! The text is usually JSON itself, where every fifth byte is a quote, so a branch for each escape would mostly be
//! mispredicted. Instead, one shuffle moves eight bytes apart to make room for their backslashes.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16, u8x64};

/// A control character can become `\u0000`.
pub const MAX_GROWTH: usize = 6;
const VECTOR_LEN: usize = 64;
const BLOCK_LEN: usize = 4 * VECTOR_LEN;
/// The longest that a block can be when escaped, plus the bytes that the last vector store may write past its end.
const SCRATCH_LEN: usize = MAX_GROWTH * BLOCK_LEN + 16;

/// The escaped form of each byte, which is up to six bytes long. The last element is its length.
static ESCAPES: [[u8; 8]; 256] = {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    const fn short(letter: u8) -> [u8; 8] {
        [b'\\', letter, 0, 0, 0, 0, 0, 2]
    }
    let mut table = [[0; 8]; 256];
    let mut code = 0;
    while code < table.len() {
        table[code] = match code as u8 {
            byte @ (b'"' | b'\\') => short(byte),
            0x08 => short(b'b'),
            b'\t' => short(b't'),
            b'\n' => short(b'n'),
            0x0c => short(b'f'),
            b'\r' => short(b'r'),
            ..b' ' => [
                b'\\',
                b'u',
                b'0',
                b'0',
                HEX[code >> 4],
                HEX[code & 15],
                0,
                6,
            ],
            byte => [byte, 0, 0, 0, 0, 0, 0, 1],
        };
        code += 1;
    }
    table
};

/// The letters of the short escapes, by the codes of their control characters.
const ESCAPE_LETTERS: [u8; 16] = *b"\0\0\0\0\0\0\0\0btn\0fr\0\0";

/// Shuffle masks, indexed by a bitmask of which of eight bytes need a backslash. A mask gives the input index for each
/// output index, or `GAP` where a backslash goes.
static SHUFFLES: [[u8; 16]; 256] = {
    const GAP: u8 = 0x80;
    let mut table = [[GAP; 16]; 256];
    let mut escapes: usize = 0;
    while escapes < 256 {
        let mut index = 0;
        while index < 8 {
            // A byte moves right by one for each backslash up to and including its own.
            let backslashes = (escapes % (2 << index)).count_ones() as usize;
            table[escapes][index + backslashes] = index as u8;
            index += 1;
        }
        escapes += 1;
    }
    table
};

/// Appends `text`, quoted.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    out.push(b'"');
    if text.len() <= VECTOR_LEN && needs_no_escape(text.as_bytes()) {
        out.extend_from_slice(text.as_bytes());
    } else {
        write_escaped(out, text.as_bytes());
    }
    out.push(b'"');
}

/// For a text that is too short to pay for vectors. It tests eight bytes at a time.
fn needs_no_escape(text: &[u8]) -> bool {
    const ONES: u64 = u64::MAX / 0xff;
    let has_byte_below = |word: u64, limit: u8| {
        word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7) != 0
    };
    let has_byte = |word: u64, byte: u8| has_byte_below(word ^ (ONES * u64::from(byte)), 1);
    let is_plain = |bytes: &[u8; 8]| {
        let word = u64::from_ne_bytes(*bytes);
        !(has_byte_below(word, b' ') | has_byte(word, b'"') | has_byte(word, b'\\'))
    };
    match text.last_chunk() {
        Some(last) => is_plain(last) && text.as_chunks().0.iter().all(is_plain),
        None => text.iter().all(|byte| ESCAPES[usize::from(*byte)][7] == 1),
    }
}

/// Appends a part of a UTF-8 text, without quotes. The part may start or end inside a character.
pub fn write_escaped(out: &mut Vec<u8>, text: &[u8]) {
    dispatch!(Level::new(), simd => escape(simd, out, text));
}

/// The length of what [`write_escaped`] appends.
pub fn escaped_len(text: &[u8]) -> usize {
    dispatch!(Level::new(), simd => measure(simd, text))
}

/// What the bytes of one vector need.
struct Escapes<S: Simd> {
    /// A bit for each byte that gets a backslash.
    mask: u64,
    /// The vector, with a letter in place of each control character.
    bytes: u8x64<S>,
}

/// `None` if a control character has no short escape. That takes six bytes, which a shuffle has no room for.
#[inline(always)]
fn short_escapes<S: Simd>(simd: S, bytes: &[u8; VECTOR_LEN]) -> Option<Escapes<S>> {
    let input = u8x64::load_array_ref(simd, bytes);
    let is_control = input.simd_lt(b' ');
    let mask = (is_control | input.simd_eq(b'"') | input.simd_eq(b'\\')).to_bitmask();
    if !is_control.any_true() {
        return Some(Escapes { mask, bytes: input });
    }
    let letters = u8x16::load_array(simd, ESCAPE_LETTERS);
    let table = letters.combine(letters).combine(letters.combine(letters));
    let letters = table.swizzle_dyn_within_blocks(input & 15);
    let has_no_letter = letters.simd_eq(0) | input.simd_gt(15);
    if (is_control & has_no_letter).any_true() {
        return None;
    }
    let bytes = is_control.select(letters, input);
    Some(Escapes { mask, bytes })
}

#[inline(always)]
fn measure<S: Simd>(simd: S, text: &[u8]) -> usize {
    let (vectors, rest) = text.as_chunks::<VECTOR_LEN>();
    let mut len = measure_scalar(rest);
    for bytes in vectors {
        len += match short_escapes(simd, bytes) {
            Some(escapes) => VECTOR_LEN + escapes.mask.count_ones() as usize,
            None => measure_scalar(bytes),
        };
    }
    len
}

fn measure_scalar(bytes: &[u8]) -> usize {
    let lengths = bytes.iter().map(|byte| ESCAPES[usize::from(*byte)][7]);
    lengths.map(usize::from).sum()
}

#[inline(always)]
fn escape<S: Simd>(simd: S, out: &mut Vec<u8>, text: &[u8]) {
    let mut scratch = [0; SCRATCH_LEN];
    for block in text.chunks(BLOCK_LEN) {
        let (vectors, rest) = block.as_chunks::<VECTOR_LEN>();
        let mut len = 0;
        for bytes in vectors {
            len += match short_escapes(simd, bytes) {
                Some(escapes) => insert_backslashes(simd, escapes, &mut scratch[len..]),
                None => escape_scalar(bytes, &mut scratch[len..]),
            };
        }
        len += escape_scalar(rest, &mut scratch[len..]);
        out.extend_from_slice(&scratch[..len]);
    }
}

/// Returns the length of the output.
#[inline(always)]
fn insert_backslashes<S: Simd>(simd: S, escapes: Escapes<S>, out: &mut [u8]) -> usize {
    let out = &mut out[..2 * VECTOR_LEN];
    // The two XORs cancel out for the input's bytes. A gap is shuffled to zero, so the second XOR makes it a backslash.
    let masked: [u8; VECTOR_LEN] = (escapes.bytes ^ b'\\').into();
    let (quarters, _) = masked.as_chunks::<16>();
    let mut len = 0;
    for (index, mask) in escapes.mask.to_le_bytes().into_iter().enumerate() {
        let input = u8x16::load_array_ref(simd, &quarters[index / 2]);
        let half = (index % 2 * 8) as u8;
        let shuffle = u8x16::load_array_ref(simd, &SHUFFLES[usize::from(mask)]) + half;
        let escaped = input.swizzle_dyn_precise(shuffle) ^ b'\\';
        if let Some(slot) = out[len..].first_chunk_mut() {
            escaped.store_array(slot);
        }
        len += 8 + mask.count_ones() as usize;
    }
    len
}

/// Escapes one byte at a time, and returns the length of the output.
fn escape_scalar(bytes: &[u8], out: &mut [u8]) -> usize {
    let mut len = 0;
    for byte in bytes {
        let escaped = &ESCAPES[usize::from(*byte)];
        if let Some(slot) = out[len..].first_chunk_mut() {
            *slot = *escaped;
        }
        len += usize::from(escaped[7]);
    }
    len
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_character_at_every_offset_is_written_as_serde_json_writes_it() {
        let eight = |escapes: usize| {
            (0..8).map(move |at| [b"abcdefgh", b"\"\\\n\t\r\x08\x0c\""][escapes >> at & 1][at])
        };
        let mixed = String::from_utf8(
            (0..256)
                .flat_map(|escapes| eight(escapes).chain(eight(255 - escapes)))
                .collect(),
        )
        .unwrap();
        for letter in ('\0'..='\u{80}').chain(['é', '\u{2028}', '😀']) {
            let alone =
                (0..300).map(|at| format!("{}{letter}{}", "a".repeat(at), "b".repeat(at % 70)));
            for text in alone.chain([String::new(), letter.to_string().repeat(600), mixed.clone()])
            {
                let mut out = Vec::new();
                super::write_string(&mut out, &text);
                assert_eq!(out, serde_json::to_vec(&text).unwrap());
                assert_eq!(
                    out.len(),
                    super::escaped_len(text.as_bytes()) + r#""""#.len()
                );
            }
        }
    }
}
