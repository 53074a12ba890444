//! Checks a call's arguments, and mends the mistakes that models make when their meaning is certain.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use bytes::Bytes;
use serde_json::Value;

use super::schema::Types;
use super::undeclared::{DeclaredFields, Unlisted};
use crate::config::Override;
use crate::json::{Json, Tape, Validator};

#[derive(Default)]
pub struct ArgumentValidator {
    schema: Bytes,
    /// Arguments that the schema calls strings, and for which a number or a boolean will do.
    as_text: Vec<Box<str>>,
    /// `None` lets every undeclared field through that the schema does not forbid.
    unlisted: Option<Unlisted>,
    compiled: OnceLock<Result<Compiled, String>>,
}

struct Compiled {
    validator: Validator,
    declared: DeclaredFields,
}

impl ArgumentValidator {
    pub fn new(schema: Bytes, as_text: Vec<Box<str>>) -> Self {
        Self {
            schema,
            as_text,
            ..Self::default()
        }
    }

    /// For an upstream's tool: it also refuses undeclared fields that look like mistakes, unless `settings` allow them.
    pub fn refusing_undeclared(self, settings: &Override, read_only: BTreeSet<String>) -> Self {
        let fixed = settings
            .arguments
            .keys()
            .filter_map(|key| key.rsplit('.').next())
            .map(str::to_owned)
            .collect();
        Self {
            unlisted: (!settings.allow_undeclared_fields).then_some(Unlisted { fixed, read_only }),
            ..self
        }
    }

    /// Compiled when an agent first picks the tool: most of a large spec is never used.
    fn compiled(&self) -> Result<&Compiled, &str> {
        let compile = || {
            let mut scratch = Vec::new();
            let schema = Tape::parse(&self.schema, &mut scratch)
                .map_err(|error| error.to_string())?
                .root()
                .to_value();
            let declared = self
                .unlisted
                .as_ref()
                .map(|_| DeclaredFields::of(&[&schema]))
                .unwrap_or_default();
            Ok(Compiled {
                validator: Validator::new(&schema)?,
                declared,
            })
        };
        self.compiled
            .get_or_init(compile)
            .as_ref()
            .map_err(String::as_str)
    }

    pub fn validator(&self) -> Result<&Validator, &str> {
        self.compiled().map(|compiled| &compiled.validator)
    }

    /// `None` when the arguments are good as they came; otherwise a mended copy, which is then what must be sent.
    pub fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, String> {
        let Compiled {
            validator,
            declared,
        } = self.compiled()?;
        let check_undeclared = |arguments: Json<'_>| {
            self.unlisted
                .as_ref()
                .map_or(Ok(()), |unlisted| declared.check(arguments, unlisted))
        };
        if arguments.repeated_key().is_none() && validator.accepts(arguments) {
            return check_undeclared(arguments).map(|()| None);
        }
        let mut coerced = arguments.to_value();
        let mut scratch = Vec::new();
        let schema = Tape::parse(&self.schema, &mut scratch).map_err(|error| error.to_string())?;
        decode_text(&mut coerced, &[schema.root()]);
        if let Value::Object(members) = &mut coerced {
            let takes_null = |key: &str| {
                let property = schema
                    .root()
                    .get("properties")
                    .and_then(|properties| properties.get(key));
                property
                    .and_then(types)
                    .is_some_and(|types| types.has(Types::NULL))
            };
            members.retain(|key, value| !value.is_null() || takes_null(key));
            for key in &self.as_text {
                if let Some(value @ (Value::Number(_) | Value::Bool(_))) = members.get_mut(&**key) {
                    *value = value.to_string().into();
                }
            }
        }
        let tape = Tape::from_value(&coerced);
        let faults = validator.errors(tape.root());
        if !faults.is_empty() {
            return Err(faults.join("; "));
        }
        check_undeclared(tape.root())?;
        Ok(Some(coerced))
    }
}

/// Decodes `"5"` or `"{\"a\":1}"` where none of `schemas` allows a string.
fn decode_text(value: &mut Value, schemas: &[Json<'_>]) {
    if let Value::String(text) = value {
        let allowed = schemas
            .iter()
            .map(|schema| types(*schema))
            .try_fold(Types::UNSAID, |all, types| Some(all | types?));
        let Some(allowed) = allowed.filter(|allowed| !allowed.has(Types::STRING)) else {
            return;
        };
        let decoded =
            Tape::parse(text.as_bytes(), &mut Vec::new()).map(|tape| tape.root().to_value());
        match decoded {
            Ok(decoded) if allowed.has(Types::of(&decoded)) => *value = decoded,
            _ => return,
        }
    }
    let mut branches = schemas.to_vec();
    let mut next = 0;
    while let Some(schema) = branches.get(next).copied() {
        branches.extend(
            ["anyOf", "allOf"]
                .into_iter()
                .filter_map(|key| schema.get(key))
                .flat_map(Json::items),
        );
        next += 1;
    }
    match value {
        Value::Array(items) => {
            let inner: Vec<_> = branches
                .iter()
                .filter_map(|schema| schema.get("items"))
                .collect();
            items
                .iter_mut()
                .filter(|_| !inner.is_empty())
                .for_each(|item| decode_text(item, &inner));
        }
        Value::Object(members) => {
            for (key, member) in members {
                let inner = branches.iter().filter_map(|schema| {
                    let named = schema
                        .get("properties")
                        .and_then(|properties| properties.get(key));
                    named.or_else(|| {
                        schema
                            .get("additionalProperties")
                            .filter(|extra| extra.is_object())
                    })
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
        let names = names
            .as_str()
            .into_iter()
            .chain(names.items().filter_map(Json::as_str));
        return Some(
            names
                .map(Types::named)
                .fold(Types::UNSAID, |all, types| all | types),
        );
    }
    if let Some(choices) = schema.get("enum") {
        return Some(choices.items().fold(Types::UNSAID, |all, choice| {
            all | Types::of(&choice.to_value())
        }));
    }
    schema
        .get("anyOf")?
        .items()
        .try_fold(Types::UNSAID, |all, branch| Some(all | types(branch)?))
}
