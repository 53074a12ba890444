//! `select`: keeps only the named fields of a JSON result. It fails closed: what it cannot read is withheld.

use std::collections::BTreeSet;

use crate::json::{Json, Tape, member_path, truncate, write_string};

const MAX_NAMED_FIELDS: usize = 50;

/// A tree of field names. A node with no children keeps its whole value.
#[derive(Debug, Default)]
pub struct Selection(Vec<(String, Selection)>);

/// Why a body gives no selected fields. The model is shown this error instead of the body.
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
        let mut paths: Vec<_> = paths
            .iter()
            .map(|path| split_path(path))
            .filter(|keys| !keys.is_empty())
            .collect();
        if paths.is_empty() {
            return None;
        }
        // Longest first, so that a shorter path, which keeps more, replaces the longer paths below it.
        paths.sort_by_key(|keys| std::cmp::Reverse(keys.len()));
        let mut root = Self::default();
        for keys in paths {
            let mut node = &mut root;
            for key in keys {
                node = node.child_or_insert(key);
            }
            node.0.clear();
        }
        Some(root)
    }

    fn child_or_insert(&mut self, key: String) -> &mut Self {
        let index = match self.0.iter().position(|(name, _)| *name == key) {
            Some(index) => index,
            None => {
                self.0.push((key, Self::default()));
                self.0.len() - 1
            }
        };
        &mut self.0[index].1
    }

    pub fn apply(&self, body: &str) -> Result<String, SelectError> {
        let mut scratch = Vec::new();
        let tape = Tape::parse_lossy(body.as_bytes(), &mut scratch)
            .map_err(|_| SelectError::Unreadable)?;
        self.apply_to(tape.root())
    }

    pub fn apply_to(&self, value: Json<'_>) -> Result<String, SelectError> {
        if !self.applies_to(value) {
            return Err(SelectError::Unreadable);
        }
        let mut out = Vec::new();
        let kept = self.write(value, &mut out);
        if kept == 0 {
            // An empty list is a valid result, so a path is wrong only if the result has other fields.
            let mut fields = BTreeSet::new();
            self.collect_available_fields(value, "", &mut fields);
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

    /// A scalar has no fields, so only a leaf of the selection applies to it.
    fn applies_to(&self, value: Json<'_>) -> bool {
        self.0.is_empty() || value.scalar_text().is_none()
    }

    /// Writes the selected fields, and returns the number of values that were kept whole.
    fn write(&self, value: Json<'_>, out: &mut Vec<u8>) -> usize {
        if self.0.is_empty() || value.is_null() {
            value.write(out);
            return usize::from(self.0.is_empty());
        }
        let mut kept = 0;
        out.push(if value.is_array() { b'[' } else { b'{' });
        for item in value.items().filter(|item| self.applies_to(*item)) {
            kept += self.write(item, out);
            out.push(b',');
        }
        for (key, member) in value.members() {
            if let Some(child) = self.child(key).filter(|child| child.applies_to(member)) {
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

    /// Collects the fields that the result has at the points where the selected paths stop matching.
    fn collect_available_fields(&self, value: Json<'_>, path: &str, fields: &mut BTreeSet<String>) {
        if value.scalar_text().is_some() && fields.len() < MAX_NAMED_FIELDS {
            let name = if path.is_empty() { "[]" } else { path };
            fields.insert(name.to_owned());
        }
        for item in value.items() {
            self.collect_available_fields(item, path, fields);
        }
        let has_no_match = value.members().all(|(key, _)| self.child(key).is_none());
        for (key, member) in value.members() {
            if fields.len() >= MAX_NAMED_FIELDS {
                return;
            }
            let path = member_path(path, &truncate(key, 80));
            match self.child(key) {
                Some(child) => child.collect_available_fields(member, &path, fields),
                None if has_no_match => {
                    fields.insert(path);
                }
                None => {}
            }
        }
    }
}

fn split_path(path: &str) -> Vec<String> {
    let path = path.replace("[]", "").replace("[*]", "");
    let path = path.trim().trim_start_matches("$.");
    let keys = path.split('.').filter(|key| !key.is_empty());
    keys.take(crate::json::MAX_DEPTH)
        .map(str::to_owned)
        .collect()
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
    fn a_path_that_matches_nothing_is_an_error_but_an_empty_list_is_not() {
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
