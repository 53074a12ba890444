//! The keywords of a schema that hold no other schema. Each is kept only in a form that 2020-12 accepts.

use std::collections::{HashMap, HashSet};

use serde_json::{Number, Value};

use super::{Shape, Types};
use crate::json::{self, pattern_compiles};
use crate::openapi::description::plain;
use crate::openapi::document::{is_true, items};

pub const MAX_DESCRIPTION_LEN: usize = 2_000;
const MAX_EXAMPLE_LEN: usize = 80;
const MAX_PATTERN_LEN: usize = 2_000;
const COUNTS: [&str; 6] = [
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
];
const DROPPED: [&str; 6] = [
    "not",
    "if",
    "contains",
    "dependentSchemas",
    "dependentRequired",
    "propertyNames",
];

/// Reads the schemas in `parts`, which all apply at once. Where two give the same bound, the outermost wins.
pub fn read<'d>(parts: &[&'d Value], patterns: &mut HashMap<&'d str, bool>) -> Shape {
    let first = |key: &str| parts.iter().find_map(|part| part.get(key));
    let mut shape = Shape::of(types(parts));
    shape.description = first("description")
        .and_then(Value::as_str)
        .map_or_else(String::new, describe);
    shape.choices = choices(parts, shape.types);
    if is_nullable(parts) {
        shape.types = if shape.types == Types::UNSAID {
            shape.types
        } else {
            shape.types | Types::NULL
        };
        if !shape.choices.is_empty() && !shape.choices.contains(&Value::Null) {
            shape.choices.push(Value::Null);
        }
    }
    // The title of a constant is its meaning.
    if let (true, [_], Some(Value::String(title))) = (
        shape.description.is_empty(),
        &shape.choices[..],
        first("title"),
    ) {
        shape.description = describe(title);
    }

    let format = first("format")
        .and_then(Value::as_str)
        .filter(|format| (1..=64).contains(&format.len()));
    shape.is_file = format == Some("binary")
        || first("type").is_some_and(|name| name == "file")
        || (first("contentMediaType").is_some()
            && first("contentEncoding").is_none_or(|name| name == "binary"));
    let out = &mut shape.constraints;
    if let Some(format) = format.filter(|_| !shape.is_file) {
        member(out, "format", format);
    }
    let sides = [
        ("minimum", "exclusiveMinimum", 1),
        ("maximum", "exclusiveMaximum", -1),
    ];
    for ((inclusive, exclusive, inwards), end) in sides.into_iter().zip(&mut shape.range) {
        let own = first(exclusive).and_then(number);
        let is_exclusive = own.is_some() || first(exclusive).is_some_and(is_true);
        if let Some(bound) = own.or_else(|| first(inclusive).and_then(number)) {
            member(
                out,
                if is_exclusive { exclusive } else { inclusive },
                &bound,
            );
            *end = bound
                .as_i64()
                .and_then(|bound| bound.checked_add(inwards * i64::from(is_exclusive)));
        }
    }
    if let Some(step) = first("multipleOf")
        .and_then(number)
        .filter(|step| step.as_f64().is_some_and(|step| step > 0.0))
    {
        member(out, "multipleOf", &step);
    }
    for key in COUNTS {
        first(key)
            .and_then(number)
            .and_then(|count| count.as_u64())
            .iter()
            .for_each(|count| member(out, key, count));
    }
    if first("uniqueItems").is_some_and(is_true) {
        member(out, "uniqueItems", &true);
    }
    if let Some(pattern) = first("pattern").and_then(Value::as_str) {
        let is_literal = pattern.starts_with("/^");
        let usable =
            || pattern.len() <= MAX_PATTERN_LEN && !is_literal && pattern_compiles(pattern);
        if *patterns.entry(pattern).or_insert_with(usable) {
            member(out, "pattern", pattern);
        } else {
            shape
                .repairs
                .push("a `pattern` that the validator cannot run is left to the upstream");
        }
    }
    if DROPPED.iter().any(|key| first(key).is_some()) {
        shape
            .repairs
            .push("conditions such as `not` and `if` are left to the upstream");
    }

    let fitting = |value: &Value| {
        let value = as_declared(value, shape.types);
        let fits = shape.types.allows(&value)
            && (shape.choices.is_empty() || shape.choices.contains(&value));
        let is_small = value
            .as_str()
            .map_or(!value.is_object() && !value.is_array(), |text| {
                text.len() <= 1_000
            });
        (fits && is_small && !value.is_null()).then_some(value)
    };
    let default = first("default").and_then(fitting);
    let example = first("example")
        .or_else(|| first("examples")?.get(0))
        .and_then(fitting);
    let example = example.filter(|example| {
        example
            .as_str()
            .is_some_and(|text| text.len() <= MAX_EXAMPLE_LEN)
    });
    match (&default, example) {
        (Some(default), _) => member(&mut shape.annotations, "default", default),
        (None, Some(example)) if shape.choices.is_empty() => {
            member(&mut shape.annotations, "examples", &[example])
        }
        _ => {}
    }
    if first("deprecated").is_some_and(is_true) {
        member(&mut shape.annotations, "deprecated", &true);
    }
    Shape { default, ..shape }
}

pub fn describe(html: &str) -> String {
    plain(html, MAX_DESCRIPTION_LEN)
}

/// `nullable` is honoured in every version, because documents that say 3.1 still use it.
pub fn is_nullable(parts: &[&Value]) -> bool {
    parts
        .iter()
        .any(|part| is_true(&part["nullable"]) || is_true(&part["x-nullable"]))
}

pub fn member<T: serde::Serialize + ?Sized>(out: &mut Vec<u8>, key: &str, value: &T) {
    json::write_string(out, key);
    out.push(b':');
    json::write(out, value);
    out.push(b',');
}

fn number(value: &Value) -> Option<Number> {
    let number = value
        .as_number()
        .cloned()
        .or_else(|| value.as_str().filter(|text| text.len() < 30)?.parse().ok());
    number
        .filter(|number| {
            number
                .as_f64()
                .is_some_and(|value| value == 0.0 || value.is_normal())
        })
        .filter(|number| json::within_limits(number.as_str()))
}

fn types(parts: &[&Value]) -> Types {
    let declared = parts.iter().map(|part| {
        let names = [&part["type"]].into_iter().chain(items(&part["type"]));
        let named = names
            .map(|name| name.as_str().map_or(Types::UNSAID, Types::named))
            .fold(Types::UNSAID, |a, b| a | b);
        // An unquoted `null` in a YAML list of types.
        if items(&part["type"]).contains(&Value::Null) {
            named | Types::NULL
        } else {
            named
        }
    });
    let narrowed = |a: Types, b| if a & b == Types::UNSAID { a } else { a & b };
    let has = |key| parts.iter().any(|part| part.get(key).is_some());
    match declared
        .filter(|types| *types != Types::UNSAID)
        .reduce(narrowed)
    {
        Some(types) => types,
        None if has("anyOf") || has("oneOf") => Types::UNSAID,
        None if has("properties") => Types::OBJECT,
        None if has("items") => Types::ARRAY,
        None => Types::UNSAID,
    }
}

fn choices(parts: &[&Value], types: Types) -> Vec<Value> {
    let lists = parts.iter().map(|part| {
        part.get("const")
            .map_or(items(&part["enum"]), std::slice::from_ref)
    });
    let narrowest = lists
        .filter(|list| !list.is_empty())
        .min_by_key(|list| list.len())
        .unwrap_or_default();
    let mut seen = HashSet::new();
    let choices = narrowest.iter().map(|choice| as_declared(choice, types));
    choices
        .filter(|choice| types.allows(choice) && seen.insert(choice.to_string()))
        .collect()
}

/// `{type: string, enum: [1]}` means "1", and `{type: integer, default: "1"}` means 1.
fn as_declared(value: &Value, types: Types) -> Value {
    match value {
        _ if types.allows(value) => value.clone(),
        Value::Number(_) | Value::Bool(_) if types.has(Types::STRING) => value.to_string().into(),
        Value::String(text) if text == "true" || text == "false" => (text == "true").into(),
        _ => number(value).map_or_else(|| value.clone(), Value::Number),
    }
}
