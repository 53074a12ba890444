//! BERT's uncased WordPiece tokenizer.

use std::collections::HashMap;

use anyhow::Context;
use regex::Regex;
use unicode_normalization::UnicodeNormalization;

/// With the two that mark the start and the end. The model was made for no more.
const MAX_TOKENS: usize = 256;
const MAX_WORD_LETTERS: usize = 100;
const MAX_TEXT_LEN: usize = 32 << 10;

pub struct Tokenizer {
    /// A piece that continues a word starts with `##`.
    pieces: HashMap<String, usize>,
    start: usize,
    end: usize,
    unknown: usize,
    /// Accents and control characters.
    ignored: Regex,
    /// Each punctuation mark and each Chinese character is a word.
    word: Regex,
}

impl Tokenizer {
    /// A piece's token is the index of its line in `vocabulary`.
    pub fn new(vocabulary: &str) -> anyhow::Result<Self> {
        let pieces: HashMap<_, _> = vocabulary.lines().map(str::to_owned).zip(0..).collect();
        let token = |name: &str| {
            pieces
                .get(name)
                .copied()
                .with_context(|| format!("the vocabulary has no {name}"))
        };
        let alone = r"\p{P}[:punct:]\p{Unified_Ideograph}";
        Ok(Self {
            start: token("[CLS]")?,
            end: token("[SEP]")?,
            unknown: token("[UNK]")?,
            ignored: Regex::new(r"[\p{Mn}\p{Cc}\p{Cf}\x{fffd}--\t\n\r]")?,
            word: Regex::new(&format!(r"[{alone}]|[^\s{alone}]+"))?,
            pieces,
        })
    }

    /// Those of the text's start, if it is long.
    pub fn tokens(&self, text: &str) -> Vec<usize> {
        let text = &text[..text.floor_char_boundary(MAX_TEXT_LEN)];
        let decomposed: String = text.to_lowercase().nfd().collect();
        let plain = self.ignored.replace_all(&decomposed, "");
        let words = self.word.find_iter(&plain);
        let of_words =
            words.flat_map(|word| self.split(word.as_str()).unwrap_or(vec![self.unknown]));
        let mut tokens = vec![self.start];
        tokens.extend(of_words.take(MAX_TOKENS - 2));
        tokens.push(self.end);
        tokens
    }

    /// Takes the longest piece at each step. `None` if a part of the word is in no piece.
    fn split(&self, word: &str) -> Option<Vec<usize>> {
        if word.chars().count() > MAX_WORD_LETTERS {
            return None;
        }
        let mut tokens = Vec::new();
        let mut rest = word;
        while !rest.is_empty() {
            let mark = if tokens.is_empty() { "" } else { "##" };
            let (token, len) = (1..=rest.len()).rev().find_map(|len| {
                let token = self.pieces.get(&format!("{mark}{}", rest.get(..len)?))?;
                Some((*token, len))
            })?;
            tokens.push(token);
            rest = &rest[len..];
        }
        Some(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_lose_their_case_and_accents_and_are_split_into_the_longest_pieces() {
        let vocabulary = [
            "[UNK]", "[CLS]", "[SEP]", "zoe", "'", "s", "pay", "pa", "##ment", "##s", "$", "5",
            "中",
        ];
        let tokenizer = Tokenizer::new(&vocabulary.join("\n")).unwrap();
        let pieces = |text: &str| {
            Vec::from_iter(
                tokenizer
                    .tokens(text)
                    .into_iter()
                    .map(|token| vocabulary[token]),
            )
            .join(" ")
        };
        assert_eq!(
            pieces("ZOË's\tPay\u{200b}ments\0 $5 payx 中中"),
            "[CLS] zoe ' s pay ##ment ##s $ 5 [UNK] 中 中 [SEP]"
        );
        assert_eq!(pieces(""), "[CLS] [SEP]");
        assert_eq!(pieces(&"s".repeat(101)), "[CLS] [UNK] [SEP]");
        assert_eq!(tokenizer.tokens(&"s ".repeat(100_000)).len(), MAX_TOKENS);
    }
}
