//! `select`: keeps only the named fields of a JSON result. It fails closed: what it cannot read is withheld.

use std::collections::BTreeSet;

use crate::json::{Json, Tape, member_path, truncate, write_string};

const MAX_NAMED_FIELDS: usize = 50;

/// A tree of field names. A node with no children keeps its whole value.
#[derive(Debug, Default)]
pub struct Selection(Vec<(String, Selection)>);

/// Why a body gives no selected fields. The model is shown this in the body's place.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SelectError {
    #[error(
        "The call succeeded. Its result is withheld: this tool's `select` needs a JSON object or array, and it is none."
    )]
    Unreadable,
    #[error("The call succeeded, but this tool's `select` matched nothing. The result has the fields: {}.", .0.join(", "))]
    NoMatch(Vec<String>),
}

impl Selection {
    /// Paths are dotted and pass through arrays, so `data.id` and `data[].id` mean the same.
    pub fn new(paths: &[String]) -> Option<Self> {
        let steps = |path: &String| -> Vec<String> {
            let path = path.replace("[]", "").replace("[*]", "");
            let steps = path
                .trim()
                .trim_start_matches("$.")
                .split('.')
                .filter(|step| !step.is_empty());
            steps
                .take(crate::json::MAX_DEPTH)
                .map(str::to_owned)
                .collect()
        };
        let mut paths: Vec<_> = paths
            .iter()
            .map(steps)
            .filter(|steps| !steps.is_empty())
            .collect();
        // Longest first, so that a shorter path, which keeps more, has the last word.
        paths.sort_by_key(|steps| std::cmp::Reverse(steps.len()));
        let mut root = Self::default();
        for steps in paths {
            let leaf = steps.into_iter().fold(&mut root, |node, step| {
                let at = node
                    .0
                    .iter()
                    .position(|(name, _)| *name == step)
                    .unwrap_or(node.0.len());
                if at == node.0.len() {
                    node.0.push((step, Self::default()));
                }
                &mut node.0[at].1
            });
            leaf.0.clear();
        }
        Some(root).filter(|root| !root.0.is_empty())
    }

    pub fn apply(&self, body: &str) -> Result<String, SelectError> {
        let mut scratch = Vec::new();
        let tape = Tape::parse_lossy(body.as_bytes(), &mut scratch)
            .map_err(|_| SelectError::Unreadable)?;
        self.apply_to(tape.root())
    }

    pub fn apply_to(&self, value: Json<'_>) -> Result<String, SelectError> {
        if !self.fits(value) {
            return Err(SelectError::Unreadable);
        }
        let mut out = Vec::new();
        if self.write(value, &mut out) == 0 {
            // A list with no items is an answer, and no sign of a wrong path.
            let mut fields = BTreeSet::new();
            self.find_misses(value, "", &mut fields);
            if !fields.is_empty() {
                return Err(SelectError::NoMatch(fields.into_iter().collect()));
            }
        }
        String::from_utf8(out).map_err(|_| SelectError::Unreadable)
    }

    fn child(&self, key: &str) -> Option<&Self> {
        self.0
            .iter()
            .find(|(name, _)| name == key || name == "*")
            .map(|(_, child)| child)
    }

    /// A string or a number has none of the fields that a longer path asks for.
    fn fits(&self, value: Json<'_>) -> bool {
        self.0.is_empty() || value.scalar_text().is_none()
    }

    /// Gives the number of values that were kept whole.
    fn write(&self, value: Json<'_>, out: &mut Vec<u8>) -> usize {
        if self.0.is_empty() || value.is_null() {
            value.write(out);
            return usize::from(self.0.is_empty());
        }
        let mut kept = 0;
        out.push(if value.is_array() { b'[' } else { b'{' });
        for item in value.items().filter(|item| self.fits(*item)) {
            kept += self.write(item, out);
            out.push(b',');
        }
        for (key, member) in value.members() {
            if let Some(child) = self.child(key).filter(|child| child.fits(member)) {
                write_string(out, key);
                out.push(b':');
                kept += child.write(member, out);
                out.push(b',');
            }
        }
        out.pop_if(|last| *last == b',');
        out.push(if value.is_array() { b']' } else { b'}' });
        kept
    }

    /// Collects the fields of the objects in which a path ends too soon.
    fn find_misses(&self, value: Json<'_>, path: &str, fields: &mut BTreeSet<String>) {
        if value.scalar_text().is_some() && fields.len() < MAX_NAMED_FIELDS {
            fields.insert(if path.is_empty() {
                "[]".to_owned()
            } else {
                path.to_owned()
            });
        }
        for item in value.items() {
            self.find_misses(item, path, fields);
        }
        let is_miss = value.members().all(|(key, _)| self.child(key).is_none());
        for (key, member) in value.members() {
            if fields.len() >= MAX_NAMED_FIELDS {
                return;
            }
            let path = member_path(path, &truncate(key, 80));
            match self.child(key) {
                Some(child) => child.find_misses(member, &path, fields),
                None if is_miss => drop(fields.insert(path)),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(paths: &[&str], body: &str) -> Result<String, SelectError> {
        Selection::new(&Vec::from_iter(paths.iter().map(|path| (*path).to_owned())))
            .unwrap()
            .apply(body)
    }

    #[test]
    fn only_named_fields_stay_with_their_digits() {
        let paths = [
            "data[].id",
            "data.owner.name",
            "meta",
            "meta.page",
            "missing.x",
        ];
        let body = r#"{"data":[{"id":9007199254740995,"x":1,"owner":{"name":"a","y":2}},{"owner":null}],"meta":{"n":1.10},"z":0}"#;
        let kept = r#"{"data":[{"id":9007199254740995,"owner":{"name":"a"}},{"owner":null}],"meta":{"n":1.10}}"#;
        assert_eq!(select(&paths, body).unwrap(), kept);
    }

    #[test]
    fn what_is_not_selected_never_passes() {
        for body in [
            "plain text",
            r#"{"id":1,"ssn":"2""#,
            r#""{\"ssn\":2}""#,
            "{\"id\":1}\n{\"id\":2}",
        ] {
            assert_eq!(
                select(&["id"], body),
                Err(SelectError::Unreadable),
                "{body}"
            );
        }
        assert_eq!(
            select(&["id", "owner.name"], r#"{"id":1,"owner":"ann, ssn 2"}"#).unwrap(),
            r#"{"id":1}"#
        );
    }

    #[test]
    fn a_path_that_matches_nothing_is_told_from_an_empty_list() {
        let fields = |names: &[&str]| {
            Err(SelectError::NoMatch(
                names.iter().map(|name| (*name).to_owned()).collect(),
            ))
        };
        assert_eq!(
            select(&["data.numbr"], r#"{"data":[{"number":1,"a":2}],"z":0}"#),
            fields(&["data.a", "data.number"])
        );
        assert_eq!(select(&["id.x"], r#"{"id":1}"#), fields(&["id"]));
        assert_eq!(
            select(&["data.id"], r#"{"data":[],"z":0}"#).unwrap(),
            r#"{"data":[]}"#
        );
    }
}
