//! Path patterns, matched segment by segment against a page's pathname.

use percent_encoding::percent_decode;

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
            return Err("a path pattern starts with `/`, as in /products/*, and has no host".into());
        }
        if pattern.contains(['?', '#']) {
            return Err("a path pattern has no query or fragment: only the pathname is matched".into());
        }
        let mut parsed = Vec::new();
        for segment in segments(pattern.as_bytes()) {
            match segment {
                b"" => return Err("a path pattern has no empty segment (`//`)".into()),
                b"**" | [b'[', b'[', b'.', b'.', b'.', .., b']', b']'] => parsed.push(Segment::Any),
                [b'[', b'.', b'.', b'.', .., b']'] => parsed.extend([Segment::One, Segment::Any]),
                b"*" | [b'[', .., b']'] => parsed.push(Segment::One),
                [b':', ..] | [b'{', .., b'}'] => return Err("write a variable segment as `*` or `[name]`".into()),
                _ if segment.iter().any(|byte| b"*[]".contains(byte)) => {
                    return Err("`*`, `**` and `[name]` stand for whole segments, as in /products/*".into());
                }
                _ => parsed.push(Segment::Literal(percent_decode(segment).collect())),
            }
        }
        if parsed.len() > MAX_SEGMENTS {
            return Err(format!("a path pattern has at most {MAX_SEGMENTS} segments"));
        }
        Ok(Self(parsed.into()))
    }

    /// `path` is as [`pathname`] gives it. The time is linear in the path: only the latest `**` is ever retried.
    pub fn matches(&self, path: &[u8]) -> bool {
        let (mut wanted, mut given) = (&self.0[..], segments(path));
        let mut retry = None;
        loop {
            match wanted {
                [Segment::Any] => return true,
                [Segment::Any, rest @ ..] => {
                    wanted = rest;
                    retry = Some((rest, given.clone()));
                    continue;
                }
                _ => {}
            }
            match (wanted.split_first(), given.next()) {
                (next, None) => return next.is_none(),
                (Some((next, rest)), Some(segment)) if next.accepts(segment) => wanted = rest,
                _ => {
                    let Some((rest, from)) = &mut retry else { return false };
                    from.next();
                    (wanted, given) = (*rest, from.clone());
                }
            }
        }
    }
}

impl Segment {
    fn accepts(&self, segment: &[u8]) -> bool {
        match self {
            Self::Literal(text) => percent_decode(segment).eq(text.iter().copied()),
            Self::One | Self::Any => !segment.is_empty(),
        }
    }
}

/// `path` without its query and fragment.
pub fn pathname(path: &[u8]) -> &[u8] {
    &path[..memchr::memchr2(b'?', b'#', path).unwrap_or(path.len())]
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let path = path.strip_prefix(b"/").unwrap_or(path);
    let path = path.strip_suffix(b"/").unwrap_or(path);
    path.split(|&byte| byte == b'/').skip(usize::from(path.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_segments() {
        let table: [(&str, &[&str], &[&str]); 9] = [
            ("", &["/", "/a/b"], &[]),
            ("/", &["/", "", "/?a=/b"], &["/a"]),
            ("/contact", &["/contact", "/contact/", "/contact#x"], &["/contact/us", "/contact-us", "/Contact"]),
            ("/products/*", &["/products/shoes", "/products/a%2Fb"], &["/products", "/products/shoes/blue"]),
            ("/products/[slug]/", &["/products/shoes"], &["/products/", "/products//"]),
            ("/blog/**", &["/blog", "/blog/2026/post"], &["/blogs", "/"]),
            ("/**/edit/*", &["/edit/1", "/a/edit/edit/1"], &["/a/edit", "/edit/1/2"]),
            ("/docs/[...rest]", &["/docs/a", "/docs/a/b"], &["/docs"]),
            ("/café", &["/caf%C3%A9", "/caf%c3%a9", "/café"], &["/cafe"]),
        ];
        for (pattern, matching, others) in table {
            let parsed = PathPattern::parse(pattern).unwrap();
            for path in matching.iter().chain(others) {
                assert_eq!(parsed.matches(pathname(path.as_bytes())), matching.contains(path), "{pattern} on {path}");
            }
        }
    }

    #[test]
    fn patterns_that_would_never_match_are_refused() {
        for pattern in ["products", "https://a.example/x", "/a?b=1", "/prod*", "/a//b", "/u/:id", "/u/{id}", "/u/[id"] {
            assert!(PathPattern::parse(pattern).is_err(), "{pattern}");
        }
    }
}
