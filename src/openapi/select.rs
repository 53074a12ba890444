//! `select`: keeps only the named fields of a JSON result, to save the model's context.

use crate::json::{Json, Tape, write_string};

/// A tree of field names. A node with no children keeps its whole value.
#[derive(Debug, Default)]
pub struct Selection(Vec<(String, Selection)>);

impl Selection {
    /// Paths are dotted and pass through arrays, so `data.id` and `data[].id` mean the same.
    pub fn new(paths: &[String]) -> Option<Self> {
        let steps = |path: &String| -> Vec<String> {
            let path = path.replace("[]", "").replace("[*]", "");
            let steps = path.trim().trim_start_matches("$.").split('.').filter(|step| !step.is_empty());
            steps.take(crate::json::MAX_DEPTH).map(str::to_owned).collect()
        };
        let mut paths: Vec<_> = paths.iter().map(steps).filter(|steps| !steps.is_empty()).collect();
        // Longest first, so that a shorter path, which keeps more, has the last word.
        paths.sort_by_key(|steps| std::cmp::Reverse(steps.len()));
        let mut root = Self::default();
        for steps in paths {
            let leaf = steps.into_iter().fold(&mut root, |node, step| {
                let at = node.0.iter().position(|(name, _)| *name == step).unwrap_or(node.0.len());
                if at == node.0.len() {
                    node.0.push((step, Self::default()));
                }
                &mut node.0[at].1
            });
            leaf.0.clear();
        }
        Some(root).filter(|root| !root.0.is_empty())
    }

    /// `None` when `body` is not JSON, which then passes whole.
    pub fn apply(&self, body: &str) -> Option<String> {
        let (mut scratch, mut out) = (Vec::new(), Vec::new());
        self.write(Tape::parse(body.as_bytes(), &mut scratch).ok()?.root(), &mut out);
        String::from_utf8(out).ok()
    }

    fn write(&self, value: Json<'_>, out: &mut Vec<u8>) {
        let brackets = match () {
            () if value.is_array() && !self.0.is_empty() => b"[]",
            () if value.is_object() && !self.0.is_empty() => b"{}",
            () => return value.write(out),
        };
        out.push(brackets[0]);
        for item in value.items() {
            self.write(item, out);
            out.push(b',');
        }
        for (key, member) in value.members() {
            if let Some((_, inner)) = self.0.iter().find(|(name, _)| name == key || name == "*") {
                write_string(out, key);
                out.push(b':');
                inner.write(member, out);
                out.push(b',');
            }
        }
        out.pop_if(|last| *last == b',');
        out.push(brackets[1]);
    }
}

#[cfg(test)]
mod tests {
    use super::Selection;

    #[test]
    fn only_named_fields_stay_with_their_digits() {
        let paths = ["data[].id", "data.owner.name", "meta", "meta.page", "missing.x"].map(str::to_owned);
        let body = r#"{"data":[{"id":9007199254740995,"x":1,"owner":{"name":"a","y":2}},{"owner":null}],"meta":{"n":1.10},"z":0}"#;
        let kept = r#"{"data":[{"id":9007199254740995,"owner":{"name":"a"}},{"owner":null}],"meta":{"n":1.10}}"#;
        assert_eq!(Selection::new(&paths).unwrap().apply(body).unwrap(), kept);
        assert_eq!(Selection::new(&paths).unwrap().apply("plain text"), None);
    }
}
