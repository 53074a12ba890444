//! Writes text as a JSON string. The text is usually JSON itself, where every fifth byte is a quote, so a branch for
//! each escape would mostly be mispredicted. Here every byte takes the same steps.

const BLOCK_LEN: usize = 64;
/// Over what a block can become, and a power of two, so that a remainder shows the compiler that a store is in bounds.
const SCRATCH_LEN: usize = 512;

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
            ..b' ' => [b'\\', b'u', b'0', b'0', HEX[code >> 4], HEX[code & 15], 0, 6],
            byte => [byte, 0, 0, 0, 0, 0, 0, 1],
        };
        code += 1;
    }
    table
};

/// With no early exit, this compiles to vector instructions.
fn is_plain(bytes: &[u8]) -> bool {
    !bytes.iter().fold(false, |found, byte| found | (*byte < b' ') | (*byte == b'"') | (*byte == b'\\'))
}

/// Appends `text`, quoted.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    out.reserve(text.len() + 2);
    out.push(b'"');
    if text.len() <= BLOCK_LEN && is_plain(text.as_bytes()) {
        out.extend_from_slice(text.as_bytes());
    } else {
        let mut scratch = [0; SCRATCH_LEN + 8];
        let (blocks, rest) = text.as_bytes().as_chunks::<BLOCK_LEN>();
        for block in blocks {
            out.extend_from_slice(if is_plain(block) { block } else { spell(block, &mut scratch) });
        }
        out.extend_from_slice(spell(rest, &mut scratch));
    }
    out.push(b'"');
}

#[inline]
fn spell<'s>(block: &[u8], scratch: &'s mut [u8; SCRATCH_LEN + 8]) -> &'s [u8] {
    let mut len = 0;
    for byte in block {
        let spelling = &SPELLINGS[usize::from(*byte)];
        scratch[len % SCRATCH_LEN..][..8].copy_from_slice(spelling);
        len += usize::from(spelling[7]);
    }
    &scratch[..len]
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_character_in_every_place_is_written_as_serde_json_writes_it() {
        for letter in ('\0'..='\u{80}').chain(['é', '\u{2028}', '😀']) {
            let alone = (0..140).map(|at| format!("{}{letter}{}", "a".repeat(at), "b".repeat(at % 70)));
            for text in alone.chain([String::new(), letter.to_string().repeat(200)]) {
                let mut out = Vec::new();
                super::write_string(&mut out, &text);
                assert_eq!(out, serde_json::to_vec(&text).unwrap());
            }
        }
    }
}
