//! Checks a call's arguments, and mends the mistakes that models make when their meaning is certain.

use std::sync::OnceLock;

use bytes::Bytes;
use serde_json::Value;

use super::schema::Types;
use crate::json::{Json, Tape, Validator};

#[derive(Default)]
pub struct Checker {
    schema: Bytes,
    /// Arguments that the schema calls strings, and for which a number or a boolean will do.
    as_text: Vec<Box<str>>,
    validator: OnceLock<Result<Validator, String>>,
}

impl Checker {
    pub fn new(schema: Bytes, as_text: Vec<Box<str>>) -> Self {
        Self { schema, as_text, validator: OnceLock::new() }
    }

    /// Compiled when an agent first picks the tool: most of a large spec is never used.
    pub fn validator(&self) -> Result<&Validator, &str> {
        let compile = || {
            let mut scratch = Vec::new();
            let schema = Tape::parse(&self.schema, &mut scratch).map_err(|error| error.to_string())?;
            Validator::new(&schema.root().to_value())
        };
        self.validator.get_or_init(compile).as_ref().map_err(String::as_str)
    }

    /// `None` when the arguments are good as they came; otherwise a mended copy, which is then what must be sent.
    pub fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, String> {
        let validator = self.validator()?;
        if arguments.repeated_key().is_none() && validator.accepts(arguments) {
            return Ok(None);
        }
        let mut mended = arguments.to_value();
        let mut scratch = Vec::new();
        let schema = Tape::parse(&self.schema, &mut scratch).map_err(|error| error.to_string())?;
        decode_text(&mut mended, &[schema.root()]);
        if let Value::Object(members) = &mut mended {
            let takes_null = |key: &str| {
                let property = schema.root().get("properties").and_then(|properties| properties.get(key));
                property.and_then(types).is_some_and(|types| types.has(Types::NULL))
            };
            members.retain(|key, value| !value.is_null() || takes_null(key));
            for key in &self.as_text {
                if let Some(value @ (Value::Number(_) | Value::Bool(_))) = members.get_mut(&**key) {
                    *value = value.to_string().into();
                }
            }
        }
        let faults = validator.faults(Tape::from_value(&mended).root());
        if faults.is_empty() { Ok(Some(mended)) } else { Err(faults.join("; ")) }
    }
}

/// Decodes `"5"` or `"{\"a\":1}"` where none of `schemas` allows a string.
fn decode_text(value: &mut Value, schemas: &[Json<'_>]) {
    if let Value::String(text) = value {
        let allowed =
            schemas.iter().map(|schema| types(*schema)).try_fold(Types::UNSAID, |all, types| Some(all | types?));
        let Some(allowed) = allowed.filter(|allowed| !allowed.has(Types::STRING)) else { return };
        let decoded = Tape::parse(text.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_value());
        match decoded {
            Ok(decoded) if allowed.has(Types::of(&decoded)) => *value = decoded,
            _ => return,
        }
    }
    let mut branches = schemas.to_vec();
    let mut next = 0;
    while let Some(schema) = branches.get(next).copied() {
        branches.extend(["anyOf", "allOf"].into_iter().filter_map(|key| schema.get(key)).flat_map(Json::items));
        next += 1;
    }
    match value {
        Value::Array(items) => {
            let inner: Vec<_> = branches.iter().filter_map(|schema| schema.get("items")).collect();
            items.iter_mut().filter(|_| !inner.is_empty()).for_each(|item| decode_text(item, &inner));
        }
        Value::Object(members) => {
            for (key, member) in members {
                let inner = branches.iter().filter_map(|schema| {
                    let named = schema.get("properties").and_then(|properties| properties.get(key));
                    named.or_else(|| schema.get("additionalProperties").filter(|extra| extra.is_object()))
                });
                let inner: Vec<_> = inner.collect();
                if !inner.is_empty() {
                    decode_text(member, &inner);
                }
            }
        }
        _ => {}
    }
}

/// `None` when the schema takes any type.
fn types(schema: Json<'_>) -> Option<Types> {
    if let Some(names) = schema.get("type") {
        let names = names.as_str().into_iter().chain(names.items().filter_map(Json::as_str));
        return Some(names.map(Types::named).fold(Types::UNSAID, |all, types| all | types));
    }
    if let Some(choices) = schema.get("enum") {
        return Some(choices.items().fold(Types::UNSAID, |all, choice| all | Types::of(&choice.to_value())));
    }
    schema.get("anyOf")?.items().try_fold(Types::UNSAID, |all, branch| Some(all | types(branch)?))
}
