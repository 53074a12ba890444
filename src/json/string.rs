//! Writes text as a JSON string. The text is usually JSON itself, where every fifth byte is a quote, so a branch for
//! each escape would mostly be mispredicted. Here one shuffle spreads eight bytes out around their backslashes.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16};

const BLOCK_LEN: usize = 256;
/// What a block can become, and what the last store may write beyond that.
const SCRATCH_LEN: usize = 6 * BLOCK_LEN + 16;

/// What each byte becomes: up to six bytes, and in the last place their number.
static SPELLINGS: [[u8; 8]; 256] = {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    const fn short(letter: u8) -> [u8; 8] {
        [b'\\', letter, 0, 0, 0, 0, 0, 2]
    }
    let (mut table, mut code) = ([[0; 8]; 256], 0);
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
const LETTERS: [u8; 16] = *b"\0\0\0\0\0\0\0\0btn\0fr\0\0";

/// For each set of escapes among eight bytes, the byte that goes to each place. `GAP` is where a backslash goes.
static SPREADS: [[u8; 16]; 256] = {
    const GAP: u8 = 0x80;
    let (mut table, mut at) = ([[GAP; 16]; 256], 0);
    while at < 256 * 8 {
        let (escapes, byte) = (at / 8, at % 8);
        table[escapes][byte + (escapes % (2 << byte)).count_ones() as usize] = byte as u8;
        at += 1;
    }
    table
};

/// Appends `text`, quoted.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    out.reserve(text.len() + 2);
    out.push(b'"');
    if text.len() <= 32
        && text
            .bytes()
            .all(|byte| SPELLINGS[usize::from(byte)][7] == 1)
    {
        out.extend_from_slice(text.as_bytes());
    } else {
        dispatch!(Level::new(), simd => escape(simd, out, text.as_bytes()));
    }
    out.push(b'"');
}

#[inline(always)]
fn escape<S: Simd>(simd: S, out: &mut Vec<u8>, text: &[u8]) {
    let mut scratch = [0; SCRATCH_LEN];
    for block in text.chunks(BLOCK_LEN) {
        let ((vectors, rest), mut len) = (block.as_chunks::<16>(), 0);
        for bytes in vectors {
            let plain = u8x16::load_array_ref(simd, bytes);
            let letters = u8x16::load_array(simd, LETTERS).swizzle_dyn_precise(plain);
            let is_control = plain.simd_lt(b' ');
            if (is_control & letters.simd_eq(0)).any_true() {
                len += spell(bytes, &mut scratch[len..]);
                continue;
            }
            let escapes = (is_control | plain.simd_eq(b'"') | plain.simd_eq(b'\\')).to_bitmask();
            // A gap is shuffled to zero, so the second exclusive or leaves a backslash there.
            let masked = is_control.select(letters, plain) ^ b'\\';
            for half in [0, 8] {
                let escapes = (escapes >> half) as u8;
                let spread = u8x16::load_array_ref(simd, &SPREADS[usize::from(escapes)]) + half;
                (masked.swizzle_dyn_precise(spread) ^ b'\\')
                    .store_slice(&mut scratch[len..len + 16]);
                len += 8 + escapes.count_ones() as usize;
            }
        }
        len += spell(rest, &mut scratch[len..]);
        out.extend_from_slice(&scratch[..len]);
    }
}

/// A byte at a time. Gives the length that they take.
fn spell(bytes: &[u8], out: &mut [u8]) -> usize {
    bytes.iter().fold(0, |len, byte| {
        let spelling = &SPELLINGS[usize::from(*byte)];
        out[len..len + 8].copy_from_slice(spelling);
        len + usize::from(spelling[7])
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_character_in_every_place_is_written_as_serde_json_writes_it() {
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
            }
        }
    }
}
