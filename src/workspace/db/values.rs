//! Between JSON and PostgreSQL's text, for any type. Digits are copied and never computed with, so they stay exact.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use postgres_protocol::Oid;
use serde::Deserialize;
use serde_json::{Number, Value};

use crate::json::Tape;

const MAX_NESTING: usize = 24;

/// Each type in `$1` and all that they are made of, as a JSON [`Entry`].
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

#[derive(Deserialize)]
pub struct Entry {
    id: Oid,
    name: String,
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

/// The types that need no lookup. Their ids are the same on every server.
fn scalar(id: Oid) -> Option<Scalar> {
    Some(match id {
        16 => Scalar::Bool,
        20 | 21 | 23 | 26 | 700 | 701 | 1700 => Scalar::Number,
        114 | 3802 => Scalar::Json,
        1114 | 1184 => Scalar::Timestamp,
        17 | 19 | 25 | 1042 | 1043 | 1082 | 1083 | 1186 | 2950 => Scalar::Text,
        _ => return None,
    })
}

enum Form<'a> {
    Scalar(Scalar),
    Array(Oid, char),
    /// A row that has no named type has no fields.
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

    fn form(&self, id: Oid) -> Form<'_> {
        let chain = std::iter::successors(Some(id), |id| self.0.get(id)?.base);
        let id = chain.last().unwrap_or(id);
        match (scalar(id), self.0.get(&id)) {
            (Some(scalar), _) => Form::Scalar(scalar),
            (
                _,
                Some(Entry {
                    element: Some(element),
                    delimiter,
                    ..
                }),
            ) => Form::Array(*element, *delimiter),
            (
                _,
                Some(Entry {
                    fields: Some(fields),
                    ..
                }),
            ) => Form::Row(Some(fields)),
            (_, Some(Entry { name, .. })) if name == "record" => Form::Row(None),
            (_, Some(Entry { name, .. })) if name == "vector" || name == "halfvec" => {
                Form::Scalar(Scalar::Json)
            }
            _ => Form::Scalar(Scalar::Text),
        }
    }

    /// `None` is NULL. A string is the type's own text, so `"{1,2}"` will do for an array.
    pub fn to_text(&self, value: &Value, id: Oid) -> Option<String> {
        let quoted =
            |text: String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
        Some(match (value, self.form(id)) {
            (Value::Null, _) => return None,
            // Models often write a document out. Any other string is a JSON string.
            (Value::String(text), Form::Scalar(Scalar::Json))
                if parse(text).is_none_or(|json| !json.is_object() && !json.is_array()) =>
            {
                value.to_string()
            }
            (Value::String(text), _) => text.clone(),
            (Value::Array(items), Form::Array(element, delimiter)) => {
                let holds_arrays = !matches!(self.form(element), Form::Scalar(Scalar::Json));
                let item = |item: &Value| match item {
                    Value::Array(_) if holds_arrays => self.to_text(item, id),
                    _ => self.to_text(item, element).map(quoted),
                };
                let items: Vec<_> = items
                    .iter()
                    .map(|one| item(one).unwrap_or_else(|| "NULL".into()))
                    .collect();
                format!("{{{}}}", items.join(&delimiter.to_string()))
            }
            (Value::Object(members), Form::Row(Some(fields)))
                if members
                    .keys()
                    .all(|key| fields.iter().any(|(name, _)| name == key)) =>
            {
                let field =
                    |(name, id): &(String, Oid)| self.to_text(members.get(name)?, *id).map(quoted);
                format!(
                    "({})",
                    Vec::from_iter(fields.iter().map(|one| field(one).unwrap_or_default()))
                        .join(",")
                )
            }
            (other, _) => other.to_string(),
        })
    }

    /// The names of fields are taken out of `room`. Once that is used up, the result is not to be used.
    pub fn to_json(&self, text: &str, id: Oid, room: &mut isize) -> Value {
        self.nested(text, id, room, 0)
            .unwrap_or_else(|| text.into())
    }

    /// `None` for what is best left as text, such as `NaN`.
    fn nested(&self, text: &str, id: Oid, room: &mut isize, depth: usize) -> Option<Value> {
        let mut inner = |text: Option<String>, id, name_len: usize| {
            *room -= name_len.cast_signed();
            let convert = |text: String| {
                (*room > 0)
                    .then(|| self.nested(&text, id, room, depth + 1))
                    .flatten()
                    .unwrap_or(text.into())
            };
            text.map_or(Value::Null, convert)
        };
        match self.form(id) {
            _ if depth > MAX_NESTING => None,
            Form::Scalar(Scalar::Text) => None,
            Form::Scalar(Scalar::Bool) => Some((text == "t").into()),
            Form::Scalar(Scalar::Number) => text.parse::<Number>().ok().map(Value::Number),
            Form::Scalar(Scalar::Json) => parse(text),
            // Sessions are in UTC, and only a timestamp with a zone has an offset.
            Form::Scalar(Scalar::Timestamp) => {
                Some(text.replacen(' ', "T", 1).replace("+00", "Z").into())
            }
            Form::Array(element, delimiter) => {
                let mut letters = text[text.find('{')?..].chars().peekable();
                array(&mut letters, delimiter, &mut |text| inner(text, element, 0))
            }
            Form::Row(fields) => {
                let mut letters = text.strip_prefix('(')?.chars().peekable();
                let cells = std::iter::from_fn(|| {
                    let (cell, is_quoted) = item(&mut letters, [',', ')']);
                    letters
                        .next()
                        .map(|_| (is_quoted || !cell.is_empty()).then_some(cell))
                });
                Some(match fields {
                    Some(fields) => fields
                        .iter()
                        .zip(cells)
                        .map(|((name, id), cell)| (name.clone(), inner(cell, *id, name.len())))
                        .collect(),
                    None => cells.collect(),
                })
            }
        }
    }
}

fn parse(text: &str) -> Option<Value> {
    Tape::parse(text.as_bytes(), &mut Vec::new())
        .ok()
        .map(|tape| tape.root().to_value())
}

/// From its opening brace. PostgreSQL has at most six dimensions.
fn array(
    letters: &mut Peekable<Chars<'_>>,
    delimiter: char,
    convert: &mut dyn FnMut(Option<String>) -> Value,
) -> Option<Value> {
    let mut items = Vec::new();
    while letters.next()? != '}' && letters.next_if_eq(&'}').is_none() {
        items.push(if letters.peek() == Some(&'{') {
            array(letters, delimiter, convert)?
        } else {
            let (text, is_quoted) = item(letters, [delimiter, '}']);
            convert((is_quoted || text != "NULL").then_some(text))
        });
    }
    Some(items.into())
}

/// An element or a field, up to one of `ends`, and whether it was in quotes.
fn item(letters: &mut Peekable<Chars<'_>>, ends: [char; 2]) -> (String, bool) {
    if letters.next_if_eq(&'"').is_none() {
        return (
            std::iter::from_fn(|| letters.next_if(|letter| !ends.contains(letter))).collect(),
            false,
        );
    }
    let text = std::iter::from_fn(|| match letters.next()? {
        '\\' => letters.next(),
        '"' => letters.next_if_eq(&'"'),
        letter => Some(letter),
    });
    (text.collect(), true)
}
