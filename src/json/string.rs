//! Writes text as a JSON string, with SIMD.
//!
//! The text is usually JSON itself, where every fifth byte is a quote, so a branch for each escape would mostly be
//! mispredicted. Instead, one shuffle moves eight bytes apart to make room for their backslashes.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16};

const BLOCK_LEN: usize = 256;
/// The longest that a block can be when escaped, plus the bytes that the last vector store may write past its end.
const SCRATCH_LEN: usize = 6 * BLOCK_LEN + 16;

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
    out.reserve(text.len() + 2);
    out.push(b'"');
    let needs_no_escape = |byte: u8| ESCAPES[usize::from(byte)][7] == 1;
    if text.len() <= 32 && text.bytes().all(needs_no_escape) {
        out.extend_from_slice(text.as_bytes());
    } else {
        dispatch!(Level::new(), simd => escape(simd, out, text.as_bytes()));
    }
    out.push(b'"');
}

/// At least the length of `text` when it is escaped. It is exact unless that has tabs or carriage returns.
pub fn max_escaped_len(text: &str) -> usize {
    // Without branches, and summed in bytes, so that it compiles to vector instructions.
    let growth = |byte: &u8| {
        let has_short_escape = (*byte == b'"') | (*byte == b'\\') | (*byte == b'\n');
        let has_long_escape = (*byte < b' ') & (*byte != b'\n');
        u8::from(has_short_escape) + 5 * u8::from(has_long_escape)
    };
    let growth_of = |bytes: &[u8]| usize::from(bytes.iter().map(growth).sum::<u8>());
    let (blocks, rest) = text.as_bytes().as_chunks::<48>();
    let in_blocks: usize = blocks.iter().map(|block| growth_of(block)).sum();
    text.len() + in_blocks + growth_of(rest)
}

#[inline(always)]
fn escape<S: Simd>(simd: S, out: &mut Vec<u8>, text: &[u8]) {
    let mut scratch = [0; SCRATCH_LEN];
    for block in text.chunks(BLOCK_LEN) {
        let (vectors, rest) = block.as_chunks::<16>();
        let mut len = 0;
        for bytes in vectors {
            let input = u8x16::load_array_ref(simd, bytes);
            let letters = u8x16::load_array(simd, ESCAPE_LETTERS).swizzle_dyn_precise(input);
            let is_control = input.simd_lt(b' ');
            // A control character with no short escape takes six bytes, which a shuffle has no room for.
            if (is_control & letters.simd_eq(0)).any_true() {
                len += escape_scalar(bytes, &mut scratch[len..]);
                continue;
            }
            let escapes = (is_control | input.simd_eq(b'"') | input.simd_eq(b'\\')).to_bitmask();
            // The two XORs cancel out for the input's bytes. A gap is shuffled to zero, so the second XOR makes it a
            // backslash.
            let masked = is_control.select(letters, input) ^ b'\\';
            for half in [0, 8] {
                let escapes = (escapes >> half) as u8;
                let shuffle = u8x16::load_array_ref(simd, &SHUFFLES[usize::from(escapes)]) + half;
                let escaped = masked.swizzle_dyn_precise(shuffle) ^ b'\\';
                escaped.store_slice(&mut scratch[len..len + 16]);
                len += 8 + escapes.count_ones() as usize;
            }
        }
        len += escape_scalar(rest, &mut scratch[len..]);
        out.extend_from_slice(&scratch[..len]);
    }
}

/// Escapes one byte at a time, and returns the length of the output.
fn escape_scalar(bytes: &[u8], out: &mut [u8]) -> usize {
    let mut len = 0;
    for byte in bytes {
        let escaped = &ESCAPES[usize::from(*byte)];
        out[len..len + 8].copy_from_slice(escaped);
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
                assert!(out.len() <= super::max_escaped_len(&text) + r#""""#.len());
            }
        }
    }
}
