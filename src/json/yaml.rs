//! YAML 1.2 to and from JSON values, built on parser events so that numbers stay exact and aliases stay bounded.

use std::collections::HashMap;

use granit_parser::{Event, Marker, Parser, ScalarStyle};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::error::{DocumentError, Position};
use super::tape::{MAX_DEPTH, within_limits};
use super::{member_path, truncate};

/// Roughly the bytes of memory that anchors and aliases may add to a document.
const MAX_ALIAS_WEIGHT: usize = 128 << 20;
const NODE_WEIGHT: usize = 128;
/// Text that is copied from a web page often has these, and they look like spaces.
const NO_BREAK: char = '\u{a0}';
const NO_BREAK_ADVICE: &str =
    "this line has a no-break space, which YAML does not take for a space; retype its spaces";

/// Whether a key may be given twice in one mapping. A vendor's spec is taken as it is; our own config is not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DuplicateKeys {
    LastWins,
    Refused,
}

impl From<Marker> for Position {
    fn from(marker: Marker) -> Self {
        Self {
            line: marker.line(),
            column: marker.col() + 1,
        }
    }
}

#[derive(Clone)]
struct Node {
    value: Value,
    weight: usize,
    height: usize,
}

/// A collection whose end has not been read.
struct Open {
    node: Node,
    anchor: usize,
    key: Option<String>,
    merged: Vec<Value>,
}

pub fn read(text: &str, duplicate_keys: DuplicateKeys) -> Result<Value, DocumentError> {
    let mut stack: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut copied = 0;
    let mut root = Value::Null;
    for event in Parser::new_from_str(text) {
        let (event, span) =
            event.map_err(|error| syntax_error(text, error.info(), (*error.marker()).into()))?;
        let fail = |message: String| DocumentError {
            message,
            position: Some(span.start.into()),
        };
        let mut charge = |weight: usize| {
            copied += weight;
            if copied > MAX_ALIAS_WEIGHT {
                Err(fail("aliases expand to more than 128 MB".into()))
            } else {
                Ok(())
            }
        };
        let open = |value, anchor| Open {
            node: Node {
                value,
                weight: NODE_WEIGHT,
                height: 1,
            },
            anchor,
            key: None,
            merged: Vec::new(),
        };
        let (node, anchor) = match event {
            Event::SequenceStart { anchor_id, .. } => {
                stack.push(open(Value::Array(Vec::new()), anchor_id));
                continue;
            }
            Event::MappingStart { anchor_id, .. } => {
                stack.push(open(Value::Object(Map::new()), anchor_id));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => match stack.pop() {
                Some(finished) => finished.close(),
                None => continue,
            },
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let weight = NODE_WEIGHT + value.len();
                let (is_plain, is_key) = (
                    matches!(style, ScalarStyle::Plain { .. }),
                    stack.last().is_some_and(Open::wants_key),
                );
                if is_plain && is_key && value.starts_with(NO_BREAK) {
                    return Err(fail(NO_BREAK_ADVICE.into()));
                }
                let is_text = !is_plain
                    || is_key
                    || tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let value = if is_text {
                    Value::String(value.into_owned())
                } else {
                    plain_scalar(&value)
                };
                (
                    Node {
                        value,
                        weight,
                        height: 0,
                    },
                    anchor_id,
                )
            }
            Event::Alias { anchor_id, .. } => {
                let node = anchors
                    .get(&anchor_id)
                    .ok_or_else(|| fail("an alias refers to itself".into()))?;
                charge(node.weight)?;
                (node.clone(), 0)
            }
            _ => continue,
        };
        if stack.len() + node.height > MAX_DEPTH {
            return Err(fail(format!("nested more than {MAX_DEPTH} levels deep")));
        }
        if anchor != 0 {
            charge(node.weight)?;
            anchors.insert(anchor, node.clone());
        }
        match stack.last_mut() {
            Some(parent) => parent.add(node, duplicate_keys).map_err(fail)?,
            None if root.is_null() => root = node.value,
            None if node.value.is_null() => {}
            None => return Err(fail("the file holds more than one YAML document".into())),
        }
    }
    Ok(root)
}

/// The parser may notice a line late, so the one before is looked at too.
fn syntax_error(text: &str, message: String, at: Position) -> DocumentError {
    let near = text
        .lines()
        .zip(1..)
        .skip(at.line.saturating_sub(2))
        .take(2);
    let mut pasted = near.filter_map(|(line, number)| {
        Some((number, line.chars().position(|letter| letter == NO_BREAK)?))
    });
    match pasted.next() {
        Some((line, column)) => DocumentError {
            message: format!("{message}; {NO_BREAK_ADVICE}"),
            position: Some(Position {
                line,
                column: column + 1,
            }),
        },
        None => DocumentError {
            message,
            position: Some(at),
        },
    }
}

impl Open {
    fn wants_key(&self) -> bool {
        self.node.value.is_object() && self.key.is_none()
    }

    fn add(&mut self, child: Node, duplicate_keys: DuplicateKeys) -> Result<(), String> {
        self.node.weight += child.weight;
        self.node.height = self.node.height.max(child.height + 1);
        match (&mut self.node.value, self.key.take(), child.value) {
            (Value::Array(items), _, item) => items.push(item),
            (Value::Object(members), None, Value::String(key)) => {
                if duplicate_keys == DuplicateKeys::Refused && members.contains_key(&key) {
                    return Err(format!("the key `{}` is given twice", truncate(&key, 80)));
                }
                self.key = Some(key);
            }
            (_, Some(key), Value::Array(sources)) if key == "<<" => self.merged.extend(sources),
            (_, Some(key), source @ Value::Object(_)) if key == "<<" => self.merged.push(source),
            (Value::Object(members), Some(key), value) => drop(members.insert(key, value)),
            _ => {
                return Err(
                    "a key must be plain text; if this is a value with `{{`, put it in quotes"
                        .into(),
                );
            }
        }
        Ok(())
    }

    fn close(mut self) -> (Node, usize) {
        if let Value::Object(members) = &mut self.node.value {
            for source in self.merged {
                let Value::Object(source) = source else {
                    continue;
                };
                for (key, value) in source {
                    members.entry(key).or_insert(value);
                }
            }
        }
        (self.node, self.anchor)
    }
}

/// `NO`, `on`, dates and `007` stay text, as their authors meant.
fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => Value::Bool(true),
        "false" | "False" | "FALSE" => Value::Bool(false),
        _ => {
            let is_number = text
                .starts_with(|first: char| first.is_ascii_digit() || first == '-' || first == '.')
                && text.parse::<f64>().is_ok_and(f64::is_finite)
                && within_limits(text);
            let number = match text.strip_prefix('.') {
                _ if !is_number => None,
                Some(fraction) => format!("0.{fraction}").parse().ok(),
                None => text.parse().ok(),
            };
            number.map_or_else(|| text.into(), Value::Number)
        }
    }
}

/// Where `path` (as [`member_path`] spells it) stands in `text`, or else its nearest ancestor.
pub fn locate(text: &str, paths: &[&str]) -> Vec<Option<Position>> {
    enum Next {
        Key,
        Value(String),
        Item(usize),
    }
    let mut found = vec![None; paths.len()];
    let mut note = |path: &str, at: Marker| {
        for (wanted, found) in paths.iter().zip(&mut found) {
            if wanted
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            {
                *found = Some(at.into());
            }
        }
    };
    let mut stack: Vec<(String, Next)> = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            stack.pop();
        }
        if !event.is_node() {
            continue;
        }
        let path = match stack.last_mut() {
            None => String::new(),
            Some((parent, next)) => match std::mem::replace(next, Next::Key) {
                Next::Value(path) => path,
                Next::Key => {
                    let path = member_path(parent, event.scalar().map_or("", |(key, _)| key));
                    note(&path, span.start);
                    *next = Next::Value(path.clone());
                    path
                }
                Next::Item(index) => {
                    *next = Next::Item(index + 1);
                    let path = format!("{parent}[{index}]");
                    note(&path, span.start);
                    path
                }
            },
        };
        match event {
            Event::MappingStart { .. } => stack.push((path, Next::Key)),
            Event::SequenceStart { .. } => stack.push((path, Next::Item(0))),
            _ => {}
        }
    }
    found
}

/// YAML that reads back as `value`. Where the writer cannot manage that, as with a 40-digit number, it is JSON.
pub fn to_yaml(value: &Value) -> String {
    serde_saphyr::to_string(&Plain(value))
        .ok()
        .filter(|text| read(text, DuplicateKeys::Refused).is_ok_and(|again| again == *value))
        .unwrap_or_else(|| format!("{value:#}\n"))
}

/// Hands numbers to a serializer as numbers; `Value` itself passes them in a form that only serde_json knows.
struct Plain<'a>(&'a Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Plain)),
            Value::Object(members) => {
                serializer.collect_map(members.iter().map(|(key, value)| (key, Plain(value))))
            }
            Value::Number(number) => match number.as_i128() {
                Some(integer) => serializer.serialize_i128(integer),
                None => serializer.serialize_f64(number.as_f64().unwrap_or_default()),
            },
            other => other.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(text: &str) -> String {
        read(text, DuplicateKeys::Refused)
            .map_or_else(|error| error.to_string(), |value| value.to_string())
    }

    #[test]
    fn scalars_are_read_as_their_author_meant() {
        assert_eq!(
            json(
                "200: [NO, on, 007, 2020-01-02, 1.10, .5, 123456789012345678901234567890, ~, '1', True]"
            ),
            r#"{"200":["NO","on","007","2020-01-02",1.10,0.5,123456789012345678901234567890,null,"1",true]}"#
        );
    }

    #[test]
    fn merge_keys_yield_to_a_mappings_own() {
        assert_eq!(
            json("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}"),
            r#"{"a":{"p":1,"q":2},"b":{"q":3,"p":1}}"#
        );
    }

    #[test]
    fn endless_expansion_and_repeated_keys_are_refused() {
        let mut bomb = "a0: &a0 [x, x]\n".to_owned();
        (1..60).for_each(|n| bomb += &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
        assert!(json(&bomb).contains("aliases expand"));
        // The anchor's own copy counts too.
        let copies = |count: usize| {
            format!(
                "a: &a {}\nb: [{}]",
                "x".repeat(1_048_000),
                "*a, ".repeat(count - 1)
            )
        };
        assert_eq!(
            [128, 129].map(|count| read(&copies(count), DuplicateKeys::Refused).is_ok()),
            [true, false]
        );
        assert!(json("a: &a [*a]").contains("alias"));
        assert_eq!(
            json("a: 1\nb: 2\na: 3"),
            "line 3, column 1: the key `a` is given twice"
        );
    }

    #[test]
    fn a_path_is_located_at_its_key_or_nearest_ancestor() {
        let found = locate(
            "a:\n  list:\n    - x\n    - k: 1\n  listing: 2\n",
            &["a.list[1].k", "a.list[0].no", "b"],
        );
        assert_eq!(
            found,
            [
                Some(Position { line: 4, column: 7 }),
                Some(Position { line: 3, column: 7 }),
                None
            ]
        );
    }

    #[test]
    fn written_yaml_reads_back() {
        for text in [
            r#"{"a":["true","1"," x\n\ty ",0.25,{}]}"#,
            r#"{"n":1.000000000000000000001}"#,
        ] {
            let value: Value = serde_json::from_str(text).unwrap();
            assert_eq!(
                read(&to_yaml(&value), DuplicateKeys::Refused).unwrap(),
                value
            );
        }
    }
}
