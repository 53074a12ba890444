//! Path patterns, matched segment by segment against a page's pathname.

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use crate::http::percent_decode_in_place;

const MAX_SEGMENTS: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
enum Segment {
    /// Percent-decoded.
    Literal(Box<[u8]>),
    /// `*` or `[name]`.
    One,
    /// `**`: any number of segments, or none.
    Any,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathPattern(Box<[Segment]>);

impl PathPattern {
    pub fn parse(pattern: &str) -> Result<Self, String> {
        let pattern = pattern.trim();
        if pattern.is_empty() {
            return Ok(Self([Segment::Any].into()));
        }
        if !pattern.starts_with('/') {
            return Err(
                "a path pattern starts with `/`, as in /products/*, and has no host".into(),
            );
        }
        if pattern.contains(['?', '#']) {
            return Err(
                "a path pattern has no query or fragment: only the pathname is matched".into(),
            );
        }
        let mut parsed = Vec::new();
        for segment in segments_of(pattern.as_bytes()) {
            match segment {
                b"" => return Err("a path pattern has no empty segment (`//`)".into()),
                b"**" | [b'[', b'[', b'.', b'.', b'.', .., b']', b']'] => parsed.push(Segment::Any),
                [b'[', b'.', b'.', b'.', .., b']'] => parsed.extend([Segment::One, Segment::Any]),
                b"*" | [b'[', .., b']'] => parsed.push(Segment::One),
                [b':', ..] | [b'{', .., b'}'] => {
                    return Err("write a variable segment as `*` or `[name]`".into());
                }
                _ if segment.iter().any(|byte| b"*[]".contains(byte)) => {
                    return Err(
                        "`*`, `**` and `[name]` stand for whole segments, as in /products/*".into(),
                    );
                }
                _ => parsed.push(Segment::Literal(percent_decode(segment).collect())),
            }
        }
        if parsed.len() > MAX_SEGMENTS {
            return Err(format!(
                "a path pattern has at most {MAX_SEGMENTS} segments"
            ));
        }
        Ok(Self(parsed.into()))
    }
}

/// A site's patterns, packed into two arrays so that polling a site that is not in the CPU cache reads few cache lines.
pub struct Patterns {
    /// For each pattern, a `Step::Count` followed by that many steps.
    steps: Box<[Step]>,
    literals: Box<[u8]>,
}

#[derive(Clone, Copy)]
enum Step {
    /// A pattern with no `**` is exact: it matches only paths with this many segments.
    Count {
        count: u8,
        is_exact: bool,
    },
    Literal {
        start: u32,
        len: u16,
    },
    One,
    Any,
}

/// A bit set of pattern indices. Its inline capacity covers the most patterns that a site can have.
pub struct MatchSet(SmallVec<[u64; 16]>);

impl MatchSet {
    #[inline]
    pub fn contains(&self, index: u16) -> bool {
        self.0.as_slice()[usize::from(index / 64)] >> (index % 64) & 1 == 1
    }
}

impl Patterns {
    pub fn new(patterns: &[PathPattern]) -> Self {
        let mut steps = Vec::new();
        let mut literals = Vec::new();
        for PathPattern(segments) in patterns {
            steps.push(Step::Count {
                count: segments.len() as u8,
                is_exact: !segments.contains(&Segment::Any),
            });
            for segment in segments {
                let step = match segment {
                    Segment::Literal(text) => {
                        let start = literals.len() as u32;
                        literals.extend_from_slice(text);
                        // A request's head is too small for a longer segment, so the cut cannot cause a match.
                        let len = text.len().try_into().unwrap_or(u16::MAX);
                        Step::Literal { start, len }
                    }
                    Segment::One => Step::One,
                    Segment::Any => Step::Any,
                };
                steps.push(step);
            }
        }
        Self {
            steps: steps.into(),
            literals: literals.into(),
        }
    }

    /// Any query or fragment of `path` is ignored.
    pub fn matching(&self, path: &[u8]) -> MatchSet {
        let mut decoded = SmallVec::<[u8; 256]>::new();
        let mut segments = SmallVec::<[&[u8]; MAX_SEGMENTS]>::new();
        if memchr::memchr3(b'?', b'#', b'%', path).is_none() {
            for segment in segments_of(path) {
                segments.push(segment);
            }
            return self.matching_segments(&segments);
        }
        let path_len = memchr::memchr2(b'?', b'#', path).unwrap_or(path.len());
        let path = trimmed(&path[..path_len]);
        if !path.is_empty() {
            decoded.extend_from_slice(path);
            for segment in decoded.split_mut(|byte| *byte == b'/') {
                let len = percent_decode_in_place(segment, b'+');
                segments.push(&segment[..len]);
            }
        }
        self.matching_segments(&segments)
    }

    fn matching_segments(&self, segments: &[&[u8]]) -> MatchSet {
        let mut matching = MatchSet(SmallVec::new());
        let mut remaining = &self.steps[..];
        while !remaining.is_empty() {
            let mut word = 0;
            for bit in 0..u64::BITS {
                let [Step::Count { count, is_exact }, rest @ ..] = remaining else {
                    break;
                };
                let (steps, later) = rest.split_at(usize::from(*count));
                let may_match = !is_exact || steps.len() == segments.len();
                word |= u64::from(may_match && self.matches(steps, segments)) << bit;
                remaining = later;
            }
            matching.0.push(word);
        }
        matching
    }

    /// Takes time linear in the path, because it only ever backtracks to the latest `**`.
    fn matches(&self, mut steps: &[Step], mut segments: &[&[u8]]) -> bool {
        let accepts = |step: &Step, segment: &[u8]| match *step {
            Step::Literal { start, len } => {
                self.literals[start as usize..][..len.into()] == *segment
            }
            _ => !segment.is_empty(),
        };
        // The steps after the latest `**`, and the segments that this `**` has not consumed.
        let mut backtrack: Option<(&[Step], &[&[u8]])> = None;
        loop {
            match (steps, segments) {
                ([Step::Any], _) => return true,
                ([Step::Any, rest @ ..], _) => {
                    steps = rest;
                    backtrack = Some((steps, segments));
                }
                (_, []) => return steps.is_empty(),
                ([step, rest @ ..], [segment, later @ ..]) if accepts(step, segment) => {
                    steps = rest;
                    segments = later;
                }
                _ => {
                    // A mismatch: let the latest `**` consume one more segment, and try again from there.
                    let Some((rest, [_, later @ ..])) = backtrack else {
                        return false;
                    };
                    steps = rest;
                    segments = later;
                    backtrack = Some((steps, segments));
                }
            }
        }
    }
}

/// Without a leading and a trailing slash.
fn trimmed(path: &[u8]) -> &[u8] {
    let path = path.strip_prefix(b"/").unwrap_or(path);
    path.strip_suffix(b"/").unwrap_or(path)
}

fn segments_of(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let path = trimmed(path);
    let mut segments = path.split(|byte| *byte == b'/');
    // The root has no segments, but splitting it gives one empty segment.
    if path.is_empty() {
        segments.next();
    }
    segments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_segments() {
        let table: [(&str, &[&str], &[&str]); 9] = [
            ("", &["/", "/a/b"], &[]),
            ("/", &["/", "", "/?a=/b"], &["/a"]),
            (
                "/contact",
                &["/contact", "/contact/", "/contact#x"],
                &["/contact/us", "/contact-us", "/Contact"],
            ),
            (
                "/products/*",
                &["/products/shoes", "/products/a%2Fb"],
                &["/products", "/products/shoes/blue"],
            ),
            (
                "/products/[slug]/",
                &["/products/shoes"],
                &["/products/", "/products//"],
            ),
            ("/blog/**", &["/blog", "/blog/2026/post"], &["/blogs", "/"]),
            (
                "/**/edit/*",
                &["/edit/1", "/a/edit/edit/1"],
                &["/a/edit", "/edit/1/2"],
            ),
            ("/docs/[...rest]", &["/docs/a", "/docs/a/b"], &["/docs"]),
            ("/café", &["/caf%C3%A9", "/caf%c3%a9", "/café"], &["/cafe"]),
        ];
        for (pattern, matching, others) in table {
            let parsed = Patterns::new(&[PathPattern::parse(pattern).unwrap()]);
            for path in matching.iter().chain(others) {
                assert_eq!(
                    parsed.matching(path.as_bytes()).contains(0),
                    matching.contains(path),
                    "{pattern} on {path}"
                );
            }
        }
    }

    #[test]
    fn patterns_that_would_never_match_are_refused() {
        for pattern in [
            "products",
            "https://a.example/x",
            "/a?b=1",
            "/prod*",
            "/a//b",
            "/u/:id",
            "/u/{id}",
            "/u/[id",
        ] {
            assert!(PathPattern::parse(pattern).is_err(), "{pattern}");
        }
    }
}
