//! Validates a call's arguments, and coerces the values that a model got wrong when the intended value is certain.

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
    /// String arguments for which a number or a boolean is accepted and converted.
    stringified_keys: Vec<Box<str>>,
    /// `None` accepts every undeclared field that the schema does not forbid.
    unlisted: Option<Unlisted>,
    compiled: OnceLock<Result<Compiled, String>>,
}

struct Compiled {
    validator: Validator,
    declared: DeclaredFields,
}

impl ArgumentValidator {
    pub fn new(schema: Bytes, stringified_keys: Vec<Box<str>>) -> Self {
        Self {
            schema,
            stringified_keys,
            ..Self::default()
        }
    }

    /// For an upstream's tool. Also rejects undeclared fields that look like mistakes, unless `settings` allow them.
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

    /// Compiles on first use, when an agent selects the tool, because most of a large spec is never used.
    fn compiled(&self) -> Result<&Compiled, &str> {
        let compiled = self.compiled.get_or_init(|| self.compile());
        compiled.as_ref().map_err(String::as_str)
    }

    fn compile(&self) -> Result<Compiled, String> {
        let mut scratch = Vec::new();
        let schema = Tape::parse(&self.schema, &mut scratch)
            .map_err(|error| error.to_string())?
            .root()
            .to_value();
        let declared = match self.unlisted {
            Some(_) => DeclaredFields::of(&[&schema]),
            None => DeclaredFields::default(),
        };
        Ok(Compiled {
            validator: Validator::new(&schema)?,
            declared,
        })
    }

    pub fn schema(&self) -> &Bytes {
        &self.schema
    }

    pub fn validator(&self) -> Result<&Validator, &str> {
        self.compiled().map(|compiled| &compiled.validator)
    }

    /// Returns `None` if the arguments are valid as given. Otherwise returns a coerced copy, which the caller must send
    /// in their place.
    pub fn check(&self, arguments: Json<'_>) -> Result<Option<Value>, String> {
        let Compiled {
            validator,
            declared,
        } = self.compiled()?;
        let check_undeclared = |arguments: Json<'_>| match &self.unlisted {
            Some(unlisted) => declared.check(arguments, unlisted),
            None => Ok(()),
        };
        if arguments.repeated_key().is_none() && validator.accepts(arguments) {
            check_undeclared(arguments)?;
            return Ok(None);
        }
        let coerced = self.coerce(arguments)?;
        let tape = Tape::from_value(&coerced);
        let errors = validator.errors(tape.root());
        if !errors.is_empty() {
            return Err(errors.join("; "));
        }
        check_undeclared(tape.root())?;
        Ok(Some(coerced))
    }

    /// Keeps the last of duplicate keys, parses JSON that was sent as a string, drops null arguments that the schema
    /// does not allow, and converts the scalars of `stringified_keys`.
    fn coerce(&self, arguments: Json<'_>) -> Result<Value, String> {
        let mut coerced = arguments.to_value();
        let mut scratch = Vec::new();
        let schema = Tape::parse(&self.schema, &mut scratch).map_err(|error| error.to_string())?;
        parse_quoted_json(&mut coerced, &[schema.root()]);
        if let Value::Object(members) = &mut coerced {
            let allows_null = |key: &str| {
                let types = property_schema(schema.root(), key).and_then(allowed_types);
                types.is_some_and(|types| types.has(Types::NULL))
            };
            members.retain(|key, value| !value.is_null() || allows_null(key));
            for key in &self.stringified_keys {
                if let Some(value @ (Value::Number(_) | Value::Bool(_))) = members.get_mut(&**key) {
                    *value = value.to_string().into();
                }
            }
        }
        Ok(coerced)
    }
}

/// Parses strings such as `"5"` or `"{\"a\":1}"`, at any depth, where none of `schemas` allows a string.
fn parse_quoted_json(value: &mut Value, schemas: &[Json<'_>]) {
    if let Value::String(text) = value {
        let Some(parsed) = parse_as_allowed_type(text, schemas) else {
            return;
        };
        *value = parsed;
    }
    let branches = with_alternatives(schemas);
    match value {
        Value::Array(items) => {
            let item_schemas: Vec<_> = branches
                .iter()
                .filter_map(|schema| schema.get("items"))
                .collect();
            if !item_schemas.is_empty() {
                for item in items {
                    parse_quoted_json(item, &item_schemas);
                }
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let member_schemas: Vec<_> = branches
                    .iter()
                    .filter_map(|schema| member_schema(*schema, key))
                    .collect();
                if !member_schemas.is_empty() {
                    parse_quoted_json(member, &member_schemas);
                }
            }
        }
        _ => {}
    }
}

/// `None` if one of `schemas` allows a string, or if `text` is not JSON of a type that they allow.
fn parse_as_allowed_type(text: &str, schemas: &[Json<'_>]) -> Option<Value> {
    let allowed = types_allowed_by_any(schemas.iter().copied())?;
    if allowed.has(Types::STRING) {
        return None;
    }
    let mut scratch = Vec::new();
    let tape = Tape::parse(text.as_bytes(), &mut scratch).ok()?;
    let parsed = tape.root().to_value();
    allowed.has(Types::of(&parsed)).then_some(parsed)
}

/// `schemas`, followed by the branches of their `anyOf` and `allOf` at any depth.
fn with_alternatives<'a>(schemas: &[Json<'a>]) -> Vec<Json<'a>> {
    let mut branches = schemas.to_vec();
    let mut next = 0;
    while let Some(schema) = branches.get(next).copied() {
        for key in ["anyOf", "allOf"] {
            if let Some(list) = schema.get(key) {
                branches.extend(list.items());
            }
        }
        next += 1;
    }
    branches
}

fn property_schema<'a>(schema: Json<'a>, key: &str) -> Option<Json<'a>> {
    schema.get("properties")?.get(key)
}

/// The schema that applies to the member `key`, from `properties` or else from `additionalProperties`.
fn member_schema<'a>(schema: Json<'a>, key: &str) -> Option<Json<'a>> {
    let additional = || {
        schema
            .get("additionalProperties")
            .filter(|schema| schema.is_object())
    };
    property_schema(schema, key).or_else(additional)
}

/// `None` if the schema allows any type.
fn allowed_types(schema: Json<'_>) -> Option<Types> {
    if let Some(declared) = schema.get("type") {
        let mut types = declared.as_str().map_or(Types::UNSPECIFIED, Types::named);
        for name in declared.items().filter_map(Json::as_str) {
            types = types | Types::named(name);
        }
        return Some(types);
    }
    if let Some(choices) = schema.get("enum") {
        let mut types = Types::UNSPECIFIED;
        for choice in choices.items() {
            types = types | Types::of(&choice.to_value());
        }
        return Some(types);
    }
    types_allowed_by_any(schema.get("anyOf")?.items())
}

/// `None` if one of the schemas allows any type.
fn types_allowed_by_any<'a>(schemas: impl Iterator<Item = Json<'a>>) -> Option<Types> {
    let mut types = Types::UNSPECIFIED;
    for schema in schemas {
        types = types | allowed_types(schema)?;
    }
    Some(types)
}
