//! Constraints that toolgate enforces, but cannot list as they are, because a client or a model's API would then refuse
//! the whole list of tools.

use std::collections::HashSet;

use oxc_allocator::Allocator;
use oxc_regular_expression::{LiteralParser, Options};
use serde_json::{Map, Value};

pub const UNLISTED_PATTERN: &str =
    "a `pattern` that JavaScript refuses is listed in another spelling, or only enforced";
pub const UNLISTED_ENUM: &str = "an `enum` that has the empty string is listed in the description";

/// Whether JavaScript compiles it with the `u` flag, as the validators of MCP's TypeScript SDK do.
pub fn compiles_in_javascript(pattern: &str) -> bool {
    // Modifiers such as `(?i:a)` are newer than most runtimes.
    let has_modifiers = pattern
        .split("(?")
        .skip(1)
        .any(|rest| rest.starts_with(['i', 'm', 's', '-']));
    let allocator = Allocator::default();
    let parser = LiteralParser::new(&allocator, pattern, Some("u"), Options::default());
    !has_modifiers && parser.parse().is_ok()
}

/// Whether any object in `schema` has a pattern that does not compile in JavaScript.
pub fn has_unlistable_pattern(schema: &Value) -> bool {
    any_object(schema, &|object| {
        let pattern = object.get("pattern").and_then(Value::as_str);
        let by_pattern = object.get("patternProperties").and_then(Value::as_object);
        let keys = by_pattern.into_iter().flat_map(Map::keys);
        let mut patterns = keys.map(String::as_str).chain(pattern);
        patterns.any(|pattern| !compiles_in_javascript(pattern))
    })
}

pub fn has_unlistable_enum(schema: &Value) -> bool {
    any_object(schema, &has_empty_choice)
}

/// Ajv, the validator of MCP's TypeScript SDK, is stricter than JSON Schema about these keywords.
pub fn is_refused_by_ajv(schema: &Value) -> bool {
    any_object(schema, &|object| {
        let is_nullable = object.get("nullable").is_some_and(Value::is_boolean);
        let has_bad_enum = object
            .get("enum")
            .and_then(Value::as_array)
            .is_some_and(|choices| {
                choices.is_empty() || HashSet::<&Value>::from_iter(choices).len() < choices.len()
            });
        let has_old_id = object.get("id").is_some_and(Value::is_string);
        (is_nullable && !object.contains_key("type")) || has_bad_enum || has_old_id
    })
}

/// Tests `schema` and what may be a schema inside it, under any keyword.
fn any_object(schema: &Value, test: &impl Fn(&Map<String, Value>) -> bool) -> bool {
    let object = match schema {
        Value::Object(object) => object,
        Value::Array(items) => return items.iter().any(|item| any_object(item, test)),
        _ => return false,
    };
    let is_in_member = |(keyword, member): (&String, &Value)| match (keyword.as_str(), member) {
        ("const" | "default" | "enum" | "example" | "examples", _) => false,
        (
            "properties" | "patternProperties" | "dependentSchemas" | "dependencies" | "$defs"
            | "definitions",
            Value::Object(by_name),
        ) => by_name.values().any(|named| any_object(named, test)),
        _ => any_object(member, test),
    };
    test(object) || object.iter().any(is_in_member)
}

fn has_empty_choice(schema: &Map<String, Value>) -> bool {
    let choices = schema.get("enum").and_then(Value::as_array);
    choices.is_some_and(|choices| choices.contains(&"".into()))
}

/// Rewrites a schema that `render` has written. The result allows at least what the schema does.
pub fn make_listable(schema: &mut Value) {
    let Value::Object(schema) = schema else {
        return;
    };
    respell_pattern(schema);
    describe_enum(schema);
    for (key, member) in schema {
        match (key.as_str(), member) {
            ("properties", Value::Object(properties)) => {
                properties.values_mut().for_each(make_listable)
            }
            ("anyOf" | "allOf", Value::Array(branches)) => {
                branches.iter_mut().for_each(make_listable)
            }
            ("items" | "additionalProperties", subschema) => make_listable(subschema),
            _ => {}
        }
    }
}

fn respell_pattern(schema: &mut Map<String, Value>) {
    let Some(Value::String(pattern)) = schema.get_mut("pattern") else {
        return;
    };
    if compiles_in_javascript(pattern) {
        return;
    }
    *pattern = without_needless_escapes(pattern);
    if !compiles_in_javascript(pattern) {
        schema.shift_remove("pattern");
    }
}

/// Under the `u` flag, only a character with a meaning may be escaped.
fn without_needless_escapes(pattern: &str) -> String {
    let mut out = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            out.push(character);
            continue;
        }
        match characters.next() {
            // It has a meaning only in a class, and this spelling is valid in and out of one.
            Some('-') => out.push_str(r"\x2d"),
            Some(plain) if r##" !"#%&',:;=@_`~"##.contains(plain) => out.push(plain),
            escaped => out.extend(['\\'].into_iter().chain(escaped)),
        }
    }
    out
}

fn describe_enum(schema: &mut Map<String, Value>) {
    if !has_empty_choice(schema) {
        return;
    }
    let choices = schema.shift_remove("enum").unwrap_or_default();
    let description = schema.get("description").and_then(Value::as_str);
    let description = format!("{} One of {choices}.", description.unwrap_or_default());
    schema.insert("description".into(), description.trim_start().into());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_and_names_are_not_taken_for_keywords() {
        let sound = serde_json::json!({"examples": [{"id": "a"}], "properties": {"enum": {"default": {"id": "a"}}}});
        assert!(!is_refused_by_ajv(&sound));
        assert!(is_refused_by_ajv(
            &serde_json::json!({"properties": {"default": {"id": "a"}}})
        ));
    }
}
