//! Finds what `redact.patterns` asks for in a text.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use regex::Regex;

use super::clues::Clue;
use crate::config::{ReadyPattern, TextPattern};

const EMAIL: &str = r"[\p{L}\p{N}._%+'-]+(?:@|%40)[\p{L}\p{N}-]+(?:\.[\p{L}\p{N}-]+)*\.\p{L}{2,}";
const MIN_EMAIL_LEN: usize = "a@b.cd".len();
/// The prefixes that issuers give keys. A class of more than ten letters would make the search for them three times as slow.
const DISTINCT_PREFIXES: &str =
    r"[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|AIza|shp(?:at|ss|ca)_";
/// Those that the middle of an ordinary name may have too.
const SHORT_PREFIXES: &str = r"sk-|xapp-|npm_|hf_|tg[abcorsuw]_";
/// What may come before a key: also an escape of JSON, of a URL or of a terminal.
const BOUNDARY: &str = r"\b|\\[nrt]|%[[:xdigit:]]{2}|\[[0-9;]{0,20}m";
const GOOGLE_TOKEN: &str = r"ya29\.[\w.-]{15,}[\w-]";
const AWS_KEY: &str = r"(?:AKIA|ASIA)[A-Z0-9]{16}";
const PRIVATE_KEY: &str =
    r"-----BEGIN[A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,30}-----(?su:.*?)(?:-----END[A-Z ]{0,60}-----|\z)";
/// It can fail far from its start. As a part of [`KEY_REGEX`], it would be followed that far again for each match of another part.
const JSON_WEB_TOKEN: &str = r"(?-u)eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*";
/// Finding all matches of some expressions takes quadratic time. Past this, the rest of the text counts as a match.
const MAX_SEARCH_TIME: Duration = Duration::from_secs(5);
const MATCHES_PER_CLOCK_READING: usize = 16;
const MIN_KEY_LEN: usize = 19;
const CARD_SEPARATORS: [&str; 4] = [" ", "-", "\u{a0}", "\u{202f}"];
const CARD_DIGITS: Range<usize> = 13..20;

type Compiled = Result<Regex, regex::Error>;
static EMAIL_REGEX: LazyLock<Compiled> = LazyLock::new(|| Regex::new(EMAIL));
static KEY_REGEX: LazyLock<Compiled> = LazyLock::new(|| {
    Regex::new(&format!(
        r"(?-u)(?:(?:{BOUNDARY}|_)(?:{DISTINCT_PREFIXES})|(?:{BOUNDARY})(?:{SHORT_PREFIXES}))[\w-]{{16,}}|{GOOGLE_TOKEN}|{AWS_KEY}|{PRIVATE_KEY}"
    ))
});
static KEY_CLUE: LazyLock<Compiled> = LazyLock::new(|| {
    Regex::new(&format!(
        "{DISTINCT_PREFIXES}|{SHORT_PREFIXES}|ya29|AKIA|ASIA|-BEGIN|eyJ"
    ))
});
static TOKEN_REGEX: LazyLock<Compiled> = LazyLock::new(|| Regex::new(JSON_WEB_TOKEN));

pub enum Pattern {
    Card,
    Email(Regex),
    Key([Regex; 2]),
    Custom(Regex),
}

impl Pattern {
    pub fn new(pattern: &TextPattern) -> Result<Self, regex::Error> {
        Ok(match ReadyPattern::of(pattern) {
            Some(ReadyPattern::Card) => Self::Card,
            Some(ReadyPattern::Email) => Self::Email(EMAIL_REGEX.clone()?),
            Some(ReadyPattern::Key) => Self::Key([KEY_REGEX.clone()?, TOKEN_REGEX.clone()?]),
            None => Self::Custom(pattern.anywhere()?),
        })
    }

    pub fn clue(&self) -> Clue {
        match self {
            Self::Card => Clue::Found(|text, from| Some(digit_run(text, from)?.start)),
            Self::Email(_) => {
                Clue::Found(|text, from| Some(from + memchr::memchr2(b'@', b'%', &text[from..])?))
            }
            Self::Key(_) => KEY_CLUE.clone().map_or(Clue::Anywhere, Clue::Text),
            Self::Custom(regex) => Clue::of_prefixes(regex),
        }
    }

    /// No shorter text has a match.
    fn min_len(&self) -> usize {
        match self {
            Self::Card => CARD_DIGITS.start,
            Self::Email(_) => MIN_EMAIL_LEN,
            Self::Key(_) => MIN_KEY_LEN,
            Self::Custom(_) => 1,
        }
    }

    pub fn find_all(&self, text: &str, found: &mut Vec<Range<usize>>) {
        match self {
            _ if text.len() < self.min_len() => {}
            Self::Card => find_cards(text.as_bytes(), found),
            Self::Email(_) if memchr::memchr2(b'@', b'%', text.as_bytes()).is_none() => {}
            Self::Email(regex) | Self::Custom(regex) => find_matches(regex, text, found),
            Self::Key(regexes) => regexes
                .iter()
                .for_each(|regex| find_matches(regex, text, found)),
        }
    }
}

fn find_matches(regex: &Regex, text: &str, found: &mut Vec<Range<usize>>) {
    let mut started = None;
    for (count, range) in (1..).zip(regex.find_iter(text).map(|found| found.range())) {
        if count % MATCHES_PER_CLOCK_READING == 0
            && started.get_or_insert_with(Instant::now).elapsed() > MAX_SEARCH_TIME
        {
            return found.push(range.start..text.len());
        }
        if !range.is_empty() {
            found.push(range);
        }
    }
}

/// From that offset on, the first run of digits and of the bytes of [`CARD_SEPARATORS`] that is long enough for a card's number.
fn digit_run(text: &[u8], from: usize) -> Option<Range<usize>> {
    let is_part = |byte: &u8| {
        matches!(
            byte,
            b'0'..=b'9' | b' ' | b'-' | 0xc2 | 0xa0 | 0xe2 | 0x80 | 0xaf
        )
    };
    let mut start = from;
    // Each window is read from its end, so most bytes are not looked at.
    while let Some(other) = text
        .get(start..start + CARD_DIGITS.start)?
        .iter()
        .rposition(|byte| !is_part(byte))
    {
        start += other + 1;
    }
    Some(
        start
            ..start
                + text[start..]
                    .iter()
                    .take_while(|byte| is_part(byte))
                    .count(),
    )
}

fn find_cards(text: &[u8], found: &mut Vec<Range<usize>>) {
    let mut searched = 0;
    while let Some(run) = digit_run(text, searched) {
        let starts = run.start..=run.end - CARD_DIGITS.start;
        found.extend(starts.filter_map(|start| card_at(text, start)));
        searched = run.end;
    }
}

/// The longest number of a card that starts there: groups of three or more digits, with a network's first digit and a
/// valid check digit.
fn card_at(text: &[u8], start: usize) -> Option<Range<usize>> {
    let is_inside_other = match text[..start] {
        [.., b'0'..=b'9', b'.'] => true,
        // An escape, such as `\n`, `%3D` or a terminal's `[1m`.
        [.., b'\\', _]
        | [.., b'%', _, _]
        | [.., b'[' | b';', b'0'..=b'9', b'm']
        | [.., b'[' | b';', _, b'0'..=b'9', b'm'] => false,
        [.., last] => last.is_ascii_alphanumeric(),
        [] => false,
    };
    if is_inside_other || !matches!(text[start], b'2'..=b'6') {
        return None;
    }
    let mut longest = None;
    let mut group_start = start;
    let mut digit_count = 0;
    loop {
        let group_len = text[group_start..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        let end = group_start + group_len;
        digit_count += group_len;
        if group_len < 3
            || digit_count >= CARD_DIGITS.end
            || text.get(end).is_some_and(u8::is_ascii_alphabetic)
        {
            return longest;
        }
        if CARD_DIGITS.contains(&digit_count) && passes_luhn_check(&text[start..end]) {
            longest = Some(start..end);
        }
        let mut separators = CARD_SEPARATORS.iter();
        let Some(separator) =
            separators.find(|separator| text[end..].starts_with(separator.as_bytes()))
        else {
            return longest;
        };
        group_start = end + separator.len();
    }
}

fn passes_luhn_check(number: &[u8]) -> bool {
    const DOUBLED: [u8; 10] = [0, 2, 4, 6, 8, 1, 3, 5, 7, 9];
    let digits = number
        .iter()
        .rev()
        .filter(|byte| byte.is_ascii_digit())
        .map(|byte| byte - b'0');
    let weighted = digits.enumerate().map(|(index, digit)| {
        if index % 2 == 0 {
            digit
        } else {
            DOUBLED[usize::from(digit)]
        }
    });
    weighted.map(u32::from).sum::<u32>() % 10 == 0
}
