//! Path patterns, matched segment by segment against a page's pathname.

use std::ops::Range;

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
        let pattern = &pattern.as_bytes()[trimmed(pattern.as_bytes())];
        for segment in pattern
            .split(|byte| *byte == b'/')
            .skip(pattern.is_empty().into())
        {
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

/// A site's patterns, packed so that a poll of a site that is not in the processor's cache reads few lines of memory.
pub struct Patterns {
    /// Each pattern's steps, after their number.
    steps: Box<[Step]>,
    literals: Box<[u8]>,
}

#[derive(Clone, Copy)]
enum Step {
    Count(u8),
    Literal { start: u32, len: u16 },
    One,
    Any,
}

/// A set of patterns, by their places. It holds as many as a site can have without allocating.
pub struct Matching(SmallVec<[u64; 16]>);

impl Matching {
    pub fn has(&self, place: u16) -> bool {
        self.0[usize::from(place / 64)] >> (place % 64) & 1 == 1
    }
}

impl Patterns {
    pub fn new(patterns: &[PathPattern]) -> Self {
        let (mut steps, mut literals) = (Vec::new(), Vec::new());
        for PathPattern(segments) in patterns {
            steps.push(Step::Count(segments.len() as u8));
            steps.extend(segments.iter().map(|segment| match segment {
                Segment::Literal(text) => {
                    let start = literals.len() as u32;
                    literals.extend_from_slice(text);
                    // No request's head has room for a longer one.
                    Step::Literal {
                        start,
                        len: text.len().try_into().unwrap_or(u16::MAX),
                    }
                }
                Segment::One => Step::One,
                Segment::Any => Step::Any,
            }));
        }
        Self {
            steps: steps.into(),
            literals: literals.into(),
        }
    }

    /// Any query or fragment of `path` is ignored.
    pub fn matching(&self, path: &[u8]) -> Matching {
        let path = &path[..memchr::memchr2(b'?', b'#', path).unwrap_or(path.len())];
        let mut text = SmallVec::<[u8; 256]>::from_slice(path);
        let trimmed = trimmed(path);
        let is_root = trimmed.is_empty();
        let given = text[trimmed]
            .split_mut(|byte| *byte == b'/')
            .skip(is_root.into())
            .map(|segment| {
                let len = if segment.contains(&b'%') {
                    percent_decode_in_place(segment)
                } else {
                    segment.len()
                };
                &segment[..len]
            });
        let given: SmallVec<[&[u8]; MAX_SEGMENTS]> = given.collect();

        let (mut matching, mut steps, mut place) = (Matching(SmallVec::new()), &self.steps[..], 0);
        while let [Step::Count(count), rest @ ..] = steps {
            let wanted;
            (wanted, steps) = rest.split_at((*count).into());
            if place % 64 == 0 {
                matching.0.push(0);
            }
            matching.0[place / 64] |= u64::from(self.matches(wanted, &given)) << (place % 64);
            place += 1;
        }
        matching
    }

    /// The time is linear in the path: only the latest `**` is ever retried.
    fn matches(&self, mut wanted: &[Step], mut given: &[&[u8]]) -> bool {
        let accepts = |step: &Step, segment: &[u8]| match *step {
            Step::Literal { start, len } => {
                self.literals[start as usize..][..len.into()] == *segment
            }
            _ => !segment.is_empty(),
        };
        let mut retry: Option<(&[Step], &[&[u8]])> = None;
        loop {
            (wanted, given) = match (wanted, given, retry) {
                ([Step::Any], ..) => return true,
                ([Step::Any, rest @ ..], ..) => *retry.insert((rest, given)),
                (_, [], _) => return wanted.is_empty(),
                ([step, rest @ ..], [segment, later @ ..], _) if accepts(step, segment) => {
                    (rest, later)
                }
                (.., Some((rest, [_, later @ ..]))) => *retry.insert((rest, later)),
                _ => return false,
            }
        }
    }
}

/// Where `path` is without the slashes at its ends.
fn trimmed(path: &[u8]) -> Range<usize> {
    let start = usize::from(path.starts_with(b"/"));
    start..path.len() - usize::from(path[start..].ends_with(b"/"))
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
                    parsed.matching(path.as_bytes()).has(0),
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
