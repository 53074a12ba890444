//! YAML 1.2 to and from JSON values, built on parser events so that numbers stay exact and aliases stay bounded.

use std::collections::HashMap;

use granit_parser::{Event, Marker, Parser, ScalarStyle};
use serde::{Serialize, Serializer};
use serde_json::{Map, Number, Value};

use super::error::{DocumentError, Position};
use super::tape::{MAX_DEPTH, within_limits};
use super::{member_path, truncate};

/// Roughly the bytes of memory that anchors and aliases may add to a document.
pub(super) const MAX_ALIAS_WEIGHT: usize = 128 << 20;
const NODE_WEIGHT: usize = 128;
/// Text that is copied from a web page often has this character, which looks like a space.
const NO_BREAK_SPACE: char = '\u{a0}';
const NO_BREAK_ADVICE: &str =
    "this line has a no-break space, which YAML does not take for a space; retype its spaces";

/// The parser's anchor id for a node that has no anchor.
const NO_ANCHOR: usize = 0;

/// Whether a key may be given twice in one mapping. A vendor's spec may repeat keys, but a config may not.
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
    /// Roughly the bytes of memory that a copy takes.
    weight: usize,
    /// The levels of nesting in the value: 0 for a scalar.
    height: usize,
}

/// A collection whose end has not been read.
struct OpenCollection {
    node: Node,
    anchor: usize,
    /// The key whose value comes next.
    key: Option<String>,
    /// The values of merge keys (`<<`).
    merged: Vec<Value>,
}

pub fn read(text: &str, duplicate_keys: DuplicateKeys) -> Result<Value, DocumentError> {
    let mut builder = ValueBuilder {
        duplicate_keys,
        stack: Vec::new(),
        anchors: HashMap::new(),
        copied_weight: 0,
        root: Value::Null,
    };
    for event in Parser::new_from_str(text) {
        let (event, span) =
            event.map_err(|error| syntax_error(text, error.info(), (*error.marker()).into()))?;
        builder
            .handle_event(event)
            .map_err(|message| DocumentError {
                message,
                position: Some(span.start.into()),
            })?;
    }
    Ok(builder.root)
}

/// Builds a value from the parser's events.
struct ValueBuilder {
    duplicate_keys: DuplicateKeys,
    stack: Vec<OpenCollection>,
    anchors: HashMap<usize, Node>,
    /// The total weight of the nodes that were copied for anchors and aliases.
    copied_weight: usize,
    root: Value,
}

impl ValueBuilder {
    fn handle_event(&mut self, event: Event<'_>) -> Result<(), String> {
        match event {
            Event::SequenceStart { anchor_id, .. } => {
                self.stack
                    .push(OpenCollection::new(Value::Array(Vec::new()), anchor_id));
            }
            Event::MappingStart { anchor_id, .. } => {
                self.stack
                    .push(OpenCollection::new(Value::Object(Map::new()), anchor_id));
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                if let Some(collection) = self.stack.pop() {
                    let (node, anchor) = collection.close();
                    self.add_node(node, anchor)?;
                }
            }
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let is_key = self.stack.last().is_some_and(OpenCollection::expects_key);
                if is_plain && is_key && value.starts_with(NO_BREAK_SPACE) {
                    return Err(NO_BREAK_ADVICE.into());
                }
                let is_text = !is_plain
                    || is_key
                    || tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let weight = NODE_WEIGHT + value.len();
                let value = if is_text {
                    Value::String(value.into_owned())
                } else {
                    plain_scalar(&value)
                };
                let node = Node {
                    value,
                    weight,
                    height: 0,
                };
                self.add_node(node, anchor_id)?;
            }
            Event::Alias { anchor_id, .. } => {
                let node = self
                    .anchors
                    .get(&anchor_id)
                    .ok_or("an alias refers to itself")?;
                let copy = copy_within_limit(node, &mut self.copied_weight)?;
                self.add_node(copy, NO_ANCHOR)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a complete node to the innermost open collection, or makes it the root.
    fn add_node(&mut self, node: Node, anchor: usize) -> Result<(), String> {
        if self.stack.len() + node.height > MAX_DEPTH {
            return Err(format!("nested more than {MAX_DEPTH} levels deep"));
        }
        if anchor != NO_ANCHOR {
            let copy = copy_within_limit(&node, &mut self.copied_weight)?;
            self.anchors.insert(anchor, copy);
        }
        match self.stack.last_mut() {
            Some(parent) => parent.add(node, self.duplicate_keys)?,
            None if self.root.is_null() => self.root = node.value,
            None if node.value.is_null() => {}
            None => return Err("the file holds more than one YAML document".into()),
        }
        Ok(())
    }
}

fn copy_within_limit(node: &Node, copied_weight: &mut usize) -> Result<Node, String> {
    *copied_weight += node.weight;
    if *copied_weight > MAX_ALIAS_WEIGHT {
        return Err("aliases expand to more than 128 MB".into());
    }
    Ok(node.clone())
}

/// Blames a no-break space if one is nearby. The parser may report an error one line late, so the previous line is
/// searched too.
fn syntax_error(text: &str, message: String, at: Position) -> DocumentError {
    let nearby_lines = text
        .lines()
        .zip(1..)
        .skip(at.line.saturating_sub(2))
        .take(2);
    for (line, number) in nearby_lines {
        if let Some(index) = line.chars().position(|letter| letter == NO_BREAK_SPACE) {
            return DocumentError {
                message: format!("{message}; {NO_BREAK_ADVICE}"),
                position: Some(Position {
                    line: number,
                    column: index + 1,
                }),
            };
        }
    }
    DocumentError {
        message,
        position: Some(at),
    }
}

impl OpenCollection {
    fn new(value: Value, anchor: usize) -> Self {
        Self {
            node: Node {
                value,
                weight: NODE_WEIGHT,
                height: 1,
            },
            anchor,
            key: None,
            merged: Vec::new(),
        }
    }

    fn expects_key(&self) -> bool {
        self.node.value.is_object() && self.key.is_none()
    }

    fn add(&mut self, child: Node, duplicate_keys: DuplicateKeys) -> Result<(), String> {
        self.node.weight += child.weight;
        self.node.height = self.node.height.max(child.height + 1);
        let pending_key = self.key.take();
        match (&mut self.node.value, pending_key, child.value) {
            (Value::Array(items), _, item) => items.push(item),
            (Value::Object(members), None, Value::String(key)) => {
                if duplicate_keys == DuplicateKeys::Refused && members.contains_key(&key) {
                    return Err(format!("the key `{}` is given twice", truncate(&key, 80)));
                }
                self.key = Some(key);
            }
            (_, Some(key), Value::Array(sources)) if key == "<<" => self.merged.extend(sources),
            (_, Some(key), source @ Value::Object(_)) if key == "<<" => self.merged.push(source),
            (Value::Object(members), Some(key), value) => {
                members.insert(key, value);
            }
            _ => {
                return Err(
                    "a key must be plain text; if this is a value with `{{`, put it in quotes"
                        .into(),
                );
            }
        }
        Ok(())
    }

    /// Applies the merge keys, and returns the node with its anchor.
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
        _ => parse_number(text).map_or_else(|| text.into(), Value::Number),
    }
}

/// A JSON number, or a fraction with no leading zero, such as `.5`.
fn parse_number(text: &str) -> Option<Number> {
    let is_number = text
        .starts_with(|first: char| first.is_ascii_digit() || first == '-' || first == '.')
        && text.parse::<f64>().is_ok_and(f64::is_finite)
        && within_limits(text);
    if !is_number {
        return None;
    }
    match text.strip_prefix('.') {
        Some(fraction) => format!("0.{fraction}").parse().ok(),
        None => text.parse().ok(),
    }
}

/// The position in `text` of each path, or else of its nearest ancestor. Paths are in the form of [`member_path`].
pub fn locate(text: &str, paths: &[&str]) -> Vec<Option<Position>> {
    /// What an open collection expects next.
    enum Next {
        Key,
        Value(String),
        Item(usize),
    }
    let mut found = vec![None; paths.len()];
    let mut record = |path: &str, at: Marker| {
        for (wanted, found) in paths.iter().zip(&mut found) {
            let rest = wanted.strip_prefix(path);
            let is_self_or_ancestor =
                rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']));
            if is_self_or_ancestor {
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
            Some((parent, next)) => match next {
                Next::Value(path) => {
                    let path = std::mem::take(path);
                    *next = Next::Key;
                    path
                }
                Next::Key => {
                    let path = member_path(parent, event.scalar().map_or("", |(key, _)| key));
                    record(&path, span.start);
                    *next = Next::Value(path.clone());
                    path
                }
                Next::Item(index) => {
                    let path = format!("{parent}[{index}]");
                    *index += 1;
                    record(&path, span.start);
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

/// Writes YAML that reads back as `value`. Falls back to JSON where the YAML writer would change the value, as it
/// would a 40-digit number.
pub fn to_yaml(value: &Value) -> String {
    if let Ok(text) = serde_saphyr::to_string(&NativeNumbers(value))
        && read(&text, DuplicateKeys::Refused).is_ok_and(|read_back| read_back == *value)
    {
        return text;
    }
    format!("{value:#}\n")
}

/// Serializes numbers as numbers. `Value` itself serializes them in a form that only serde_json understands.
struct NativeNumbers<'a>(&'a Value);

impl Serialize for NativeNumbers<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(NativeNumbers)),
            Value::Object(members) => serializer.collect_map(
                members
                    .iter()
                    .map(|(key, value)| (key, NativeNumbers(value))),
            ),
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
    fn a_mappings_own_keys_win_over_merged_keys() {
        assert_eq!(
            json("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}"),
            r#"{"a":{"p":1,"q":2},"b":{"q":3,"p":1}}"#
        );
    }

    #[test]
    fn endless_expansion_and_repeated_keys_are_refused() {
        let mut bomb = "a0: &a0 [x, x]\n".to_owned();
        for n in 1..60 {
            bomb += &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1);
        }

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
