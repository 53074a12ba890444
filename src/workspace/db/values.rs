//! Converts between JSON and PostgreSQL's text format, for any type. Numbers are copied as digits
//! and never computed with, so they stay exact.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use postgres_protocol::Oid;
use serde::Deserialize;
use serde_json::{Map, Number, Value};

use crate::json::Tape;

const MAX_NESTING: usize = 24;

/// Describes the types in `$1`, and all types that they are built from, each as a JSON [`Entry`].
pub const LOOKUP: &str = "WITH RECURSIVE wanted(id) AS (
        SELECT pg_catalog.unnest($1::pg_catalog.oid[])
        UNION SELECT part FROM wanted JOIN pg_catalog.pg_type ON oid = id, LATERAL (
            VALUES (typbasetype), (typelem)
            UNION ALL SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = typrelid AND attnum > 0) parts(part))
    SELECT json_build_object('id', id::bigint, 'name', typname, 'base', nullif(typbasetype, 0)::bigint, 'delimiter', typdelim,
        'element', CASE WHEN typinput = 'pg_catalog.array_in'::regproc THEN typelem::bigint END,
        'fields', (SELECT json_agg(json_build_array(attname, atttypid::bigint) ORDER BY attnum)
            FROM pg_catalog.pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped))
    FROM wanted JOIN pg_catalog.pg_type ON oid = id";

/// A type as the catalog describes it.
#[derive(Deserialize)]
pub struct Entry {
    id: Oid,
    name: String,
    /// The type under a domain.
    base: Option<Oid>,
    element: Option<Oid>,
    delimiter: char,
    fields: Option<Vec<(String, Oid)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Scalar {
    Bool,
    Number,
    Json,
    Timestamp,
    Text,
}

/// The built-in types that need no lookup, because their OIDs are the same on every server.
fn scalar(id: Oid) -> Option<Scalar> {
    Some(match id {
        // bool
        16 => Scalar::Bool,
        // int8, int2, int4, oid, float4, float8, numeric
        20 | 21 | 23 | 26 | 700 | 701 | 1700 => Scalar::Number,
        // json, jsonb
        114 | 3802 => Scalar::Json,
        // timestamp, timestamptz
        1114 | 1184 => Scalar::Timestamp,
        // bytea, name, text, bpchar, varchar, date, time, interval, uuid
        17 | 19 | 25 | 1042 | 1043 | 1082 | 1083 | 1186 | 2950 => Scalar::Text,
        _ => return None,
    })
}

enum TypeKind<'a> {
    Scalar(Scalar),
    /// The element type and the delimiter.
    Array(Oid, char),
    /// The fields are `None` for an anonymous `record`.
    Row(Option<&'a [(String, Oid)]>),
}

#[derive(Default)]
pub struct Types(HashMap<Oid, Entry>);

impl FromIterator<Entry> for Types {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        Self(entries.into_iter().map(|entry| (entry.id, entry)).collect())
    }
}

impl Types {
    pub fn needs_lookup(id: Oid) -> bool {
        scalar(id).is_none()
    }

    fn kind_of(&self, id: Oid) -> TypeKind<'_> {
        // A domain has the format of its base type.
        let bases = std::iter::successors(Some(id), |id| self.0.get(id)?.base);
        let id = bases.last().unwrap_or(id);
        if let Some(scalar) = scalar(id) {
            return TypeKind::Scalar(scalar);
        }
        let Some(entry) = self.0.get(&id) else {
            return TypeKind::Scalar(Scalar::Text);
        };
        if let Some(element) = entry.element {
            return TypeKind::Array(element, entry.delimiter);
        }
        if let Some(fields) = &entry.fields {
            return TypeKind::Row(Some(fields));
        }
        match entry.name.as_str() {
            "record" => TypeKind::Row(None),
            "vector" | "halfvec" => TypeKind::Scalar(Scalar::Json),
            _ => TypeKind::Scalar(Scalar::Text),
        }
    }

    /// Formats `value` as the type `id`. `None` is NULL. A string is taken as the type's own text
    /// format, so `"{1,2}"` is accepted for an array.
    pub fn to_text(&self, value: &Value, id: Oid) -> Option<String> {
        let text = match (value, self.kind_of(id)) {
            (Value::Null, _) => return None,
            // Models often pass a JSON document as a string, and the next arm takes that as it is.
            // Any other string is stored as a JSON string.
            (Value::String(text), TypeKind::Scalar(Scalar::Json)) if !is_json_document(text) => {
                value.to_string()
            }
            (Value::String(text), _) => text.clone(),
            (Value::Array(items), TypeKind::Array(element, delimiter)) => {
                self.array_to_text(items, id, element, delimiter)
            }
            (Value::Object(members), TypeKind::Row(Some(fields)))
                if has_only_fields(members, fields) =>
            {
                self.row_to_text(members, fields)
            }
            (other, _) => other.to_string(),
        };
        Some(text)
    }

    fn array_to_text(&self, items: &[Value], array: Oid, element: Oid, delimiter: char) -> String {
        // In an array of JSON, a nested array is an element. In any other, it is a dimension.
        let has_json_elements = matches!(self.kind_of(element), TypeKind::Scalar(Scalar::Json));
        let mut texts = Vec::with_capacity(items.len());
        for item in items {
            let text = if item.is_array() && !has_json_elements {
                self.to_text(item, array)
            } else {
                self.to_text(item, element).map(quote)
            };
            texts.push(text.unwrap_or_else(|| "NULL".into()));
        }
        format!("{{{}}}", texts.join(&delimiter.to_string()))
    }

    fn row_to_text(&self, members: &Map<String, Value>, fields: &[(String, Oid)]) -> String {
        let mut texts = Vec::with_capacity(fields.len());
        for (name, id) in fields {
            let text = members.get(name).and_then(|value| self.to_text(value, *id));
            // In a row, NULL is written as nothing.
            texts.push(text.map(quote).unwrap_or_default());
        }
        format!("({})", texts.join(","))
    }

    /// Parses `text` as the type `id`. Field names make the JSON longer than the text, so their
    /// lengths are subtracted from `bytes_left`. Once that is no longer positive, the result must be
    /// discarded.
    pub fn to_json(&self, text: &str, id: Oid, bytes_left: &mut isize) -> Value {
        self.parse_value(text, id, bytes_left, 0)
            .unwrap_or_else(|| text.into())
    }

    /// Returns `None` for a value that is best left as text, such as `NaN`.
    fn parse_value(
        &self,
        text: &str,
        id: Oid,
        bytes_left: &mut isize,
        depth: usize,
    ) -> Option<Value> {
        if depth > MAX_NESTING {
            return None;
        }
        match self.kind_of(id) {
            TypeKind::Scalar(Scalar::Text) => None,
            TypeKind::Scalar(Scalar::Bool) => Some((text == "t").into()),
            TypeKind::Scalar(Scalar::Number) => text.parse::<Number>().ok().map(Value::Number),
            TypeKind::Scalar(Scalar::Json) => parse_json(text),
            // Sessions are in UTC, and only a timestamp with a time zone has an offset.
            TypeKind::Scalar(Scalar::Timestamp) => {
                Some(text.replacen(' ', "T", 1).replace("+00", "Z").into())
            }
            TypeKind::Array(element, delimiter) => {
                // Skips explicit bounds, as in `[0:1]={1,2}`.
                let start = text.find('{')?;
                let mut chars = text[start..].chars().peekable();
                let mut convert = |item| self.parse_nested(item, element, bytes_left, depth);
                read_array(&mut chars, delimiter, &mut convert)
            }
            TypeKind::Row(fields) => {
                let mut chars = text.strip_prefix('(')?.chars().peekable();
                let cells = row_cells(&mut chars);
                let Some(fields) = fields else {
                    return Some(cells.collect());
                };
                let mut members = Map::new();
                for ((name, id), cell) in fields.iter().zip(cells) {
                    *bytes_left -= name.len().cast_signed();
                    let value = self.parse_nested(cell, *id, bytes_left, depth);
                    members.insert(name.clone(), value);
                }
                Some(members.into())
            }
        }
    }

    /// Parses an element or a field of a value that is at `depth`. `None` is NULL.
    fn parse_nested(
        &self,
        text: Option<String>,
        id: Oid,
        bytes_left: &mut isize,
        depth: usize,
    ) -> Value {
        let Some(text) = text else {
            return Value::Null;
        };
        if *bytes_left <= 0 {
            return text.into();
        }
        let parsed = self.parse_value(&text, id, bytes_left, depth + 1);
        parsed.unwrap_or_else(|| text.into())
    }
}

/// Quotes an element of an array or a field of a row.
fn quote(text: String) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn has_only_fields(members: &Map<String, Value>, fields: &[(String, Oid)]) -> bool {
    members
        .keys()
        .all(|key| fields.iter().any(|(name, _)| name == key))
}

fn is_json_document(text: &str) -> bool {
    parse_json(text).is_some_and(|json| json.is_object() || json.is_array())
}

fn parse_json(text: &str) -> Option<Value> {
    Tape::parse(text.as_bytes(), &mut Vec::new())
        .ok()
        .map(|tape| tape.root().to_value())
}

/// Reads an array, starting at its opening brace. The recursion is bounded, because PostgreSQL
/// allows at most six dimensions.
fn read_array(
    chars: &mut Peekable<Chars<'_>>,
    delimiter: char,
    convert: &mut dyn FnMut(Option<String>) -> Value,
) -> Option<Value> {
    let mut items = Vec::new();
    loop {
        // The opening brace, a delimiter, or the closing brace.
        let punctuation = chars.next()?;
        if punctuation == '}' {
            break;
        }
        let item = match chars.peek() {
            // The array is empty.
            Some('}') => {
                chars.next();
                break;
            }
            Some('{') => read_array(chars, delimiter, convert)?,
            _ => {
                let (text, is_quoted) = read_item(chars, [delimiter, '}']);
                if !is_quoted && text == "NULL" {
                    convert(None)
                } else {
                    convert(Some(text))
                }
            }
        };
        items.push(item);
    }
    Some(items.into())
}

/// The fields of a row, starting after its opening parenthesis. `None` is NULL.
fn row_cells(chars: &mut Peekable<Chars<'_>>) -> impl Iterator<Item = Option<String>> {
    std::iter::from_fn(move || {
        let (text, is_quoted) = read_item(chars, [',', ')']);
        // Every field ends with a comma or the closing parenthesis.
        chars.next()?;
        let cell = if !is_quoted && text.is_empty() {
            None
        } else {
            Some(text)
        };
        Some(cell)
    })
}

/// Reads an element or a field up to one of `ends`. Also returns whether it was quoted.
fn read_item(chars: &mut Peekable<Chars<'_>>, ends: [char; 2]) -> (String, bool) {
    let is_quoted = chars.next_if_eq(&'"').is_some();
    if !is_quoted {
        let text = std::iter::from_fn(|| chars.next_if(|c| !ends.contains(c)));
        return (text.collect(), false);
    }
    let text = std::iter::from_fn(|| match chars.next()? {
        '\\' => chars.next(),
        // A doubled quote is a literal one. A single quote character ends the item.
        '"' => chars.next_if_eq(&'"'),
        c => Some(c),
    });
    (text.collect(), true)
}
