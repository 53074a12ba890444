//! Follows the paths of `redact.fields` down a document, all at once.

use smallvec::SmallVec;

use crate::config::{FieldPath, matches_wildcards};

/// The paths' steps, one path after another.
pub struct FieldMatcher {
    steps: Vec<Step>,
    at_root: Position,
}

struct Step {
    key: KeyPattern,
    is_last: bool,
}

/// In lower case. The letter case of a key does not count.
enum KeyPattern {
    Exact(String),
    Wildcards(String),
    AnyDepth,
}

/// The steps that the next key can match.
pub type Position = SmallVec<[u16; 12]>;

impl FieldMatcher {
    pub fn new(paths: &[FieldPath]) -> Self {
        let mut steps = Vec::new();
        let mut at_root = Position::new();
        for path in paths {
            at_root.push(steps.len() as u16);
            let mut keys = path.keys().map(str::to_lowercase).peekable();
            while let Some(key) = keys.next() {
                let key = match key.as_str() {
                    "**" => KeyPattern::AnyDepth,
                    text if text.contains('*') => KeyPattern::Wildcards(key),
                    _ => KeyPattern::Exact(key),
                };
                steps.push(Step {
                    key,
                    is_last: keys.peek().is_none(),
                });
            }
        }
        Self { steps, at_root }
    }

    pub fn at_root(&self) -> &[u16] {
        &self.at_root
    }

    /// As [`Self::advance`], for the steps that people write for a list's elements: `*`, and an index, which stands for all.
    pub fn advance_to_items(&self, position: &[u16], mut visit: impl FnMut(u16)) -> bool {
        for &first in position {
            let mut steps = (first..).zip(&self.steps[usize::from(first)..]);
            let Some((index, step)) =
                steps.find(|(_, step)| step.is_last || !matches!(step.key, KeyPattern::AnyDepth))
            else {
                continue;
            };
            let is_for_items = match &step.key {
                KeyPattern::Exact(key) => key.bytes().all(|byte| byte.is_ascii_digit()),
                KeyPattern::Wildcards(pattern) => pattern == "*",
                KeyPattern::AnyDepth => false,
            };
            if is_for_items && step.is_last {
                return true;
            }
            if is_for_items {
                visit(index + 1);
            }
        }
        false
    }

    /// Returns whether a path ends at `key`. Otherwise it has given `visit` each step of the position inside that member.
    #[inline]
    pub fn advance(&self, position: &[u16], key: &str, mut visit: impl FnMut(u16)) -> bool {
        for &first in position {
            for (index, step) in (first..).zip(&self.steps[usize::from(first)..]) {
                let matches = match &step.key {
                    KeyPattern::Exact(name) if key.is_ascii() => name.eq_ignore_ascii_case(key),
                    KeyPattern::Exact(name) => *name == key.to_lowercase(),
                    KeyPattern::Wildcards(pattern) => {
                        matches_wildcards(pattern, &key.to_lowercase())
                    }
                    KeyPattern::AnyDepth if step.is_last => true,
                    KeyPattern::AnyDepth => {
                        visit(index);
                        continue;
                    }
                };
                if matches && step.is_last {
                    return true;
                }
                if matches {
                    visit(index + 1);
                }
                break;
            }
        }
        false
    }
}
