//! Finds the places in a JSON text at which a mask may apply. One search of the whole text spares most strings their own.

use regex::Regex;
use regex_syntax::hir::literal::{Extractor, Literal};
use smallvec::SmallVec;

/// What the text of a JSON string has if there is something to mask in it.
#[derive(Clone)]
pub enum Clue {
    /// Nothing rules a string out.
    Anywhere,
    /// Its matches have no character that JSON escapes.
    Text(Regex),
    /// Gives the start of the first, from an offset on.
    Found(fn(&[u8], usize) -> Option<usize>),
}

impl Clue {
    /// Such an escape can hide any other clue.
    pub const UNICODE_ESCAPE: Self =
        Self::Found(|text, from| Some(from + memchr::memmem::find(&text[from..], br"\u")?));

    /// The texts that each match of `regex` starts with, if it has any.
    pub fn of_prefixes(regex: &Regex) -> Self {
        let is_never_escaped = |byte: &&u8| byte.is_ascii_graphic() && !br#""\/"#.contains(byte);
        let plain_start = |prefix: &Literal| {
            let start: String = prefix
                .as_bytes()
                .iter()
                .take_while(is_never_escaped)
                .map(|byte| char::from(*byte))
                .collect();
            (!start.is_empty()).then_some(start)
        };
        let parsed = regex_syntax::parse(regex.as_str()).ok();
        let prefixes = parsed.map(|parsed| Extractor::new().extract(&parsed));
        Self::any_of(
            prefixes.and_then(|prefixes| prefixes.literals()?.iter().map(plain_start).collect()),
        )
    }

    /// Letter case does not count. `None` stands for texts that are not known.
    pub fn any_of(texts: Option<Vec<String>>) -> Self {
        let escaped =
            texts.map(|texts| Vec::from_iter(texts.iter().map(|text| regex::escape(text))));
        let regex =
            escaped.and_then(|texts| Regex::new(&format!("(?i-u){}", texts.join("|"))).ok());
        regex.map_or(Self::Anywhere, Self::Text)
    }

    fn first_from(&self, text: &str, from: usize) -> usize {
        let found = match self {
            Self::Anywhere => Some(from),
            Self::Text(regex) => regex.find_at(text, from).map(|found| found.start()),
            Self::Found(find) => find(text.as_bytes(), from),
        };
        found.unwrap_or(usize::MAX)
    }
}

/// Follows the clues through one text, from its start to its end.
pub struct Clues<'a> {
    text: &'a str,
    /// Each with its next offset.
    next: SmallVec<[(&'a Clue, usize); 8]>,
    nearest: usize,
}

impl<'a> Clues<'a> {
    pub fn new(clues: &'a [Clue], text: &'a str) -> Self {
        let next = clues
            .iter()
            .map(|clue| (clue, clue.first_from(text, 0)))
            .collect();
        let mut clues = Self {
            text,
            next,
            nearest: 0,
        };
        clues.advance(0);
        clues
    }

    /// The offset of the first clue at or after `from`, which must not decrease from one call to the next.
    #[inline]
    pub fn first_from(&mut self, from: usize) -> usize {
        if self.nearest < from {
            self.advance(from);
        }
        self.nearest
    }

    fn advance(&mut self, from: usize) {
        self.nearest = usize::MAX;
        for (clue, offset) in &mut self.next {
            if *offset < from {
                *offset = clue.first_from(self.text, from);
            }
            self.nearest = self.nearest.min(*offset);
        }
    }
}
