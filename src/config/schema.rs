//! The config file's JSON Schema, for editors and for the admin API's document.
//!
//! It is derived from the config's types, so their doc comments are what users read. It describes the canonical
//! form of each value, and the reader accepts more. A test compares its keys and bounds with the reader's.

use std::sync::LazyLock;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::Config;

pub fn schema() -> &'static Value {
    static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
        let mut schema = SchemaGenerator::default().into_root_schema_for::<Config>();
        schema.insert("title".into(), "toolgate config".into());
        schema.into()
    });
    &SCHEMA
}

/// The definitions that only the command line resolves. The server reads no file and no variable for a caller.
pub const LOCAL_FORMS: [&str; 2] = ["LocalFile", "LocalVariable"];

/// The content of a file.
#[derive(JsonSchema)]
#[schemars(transform = config_object)]
#[expect(dead_code, reason = "it is only described")]
pub(super) struct LocalFile {
    /// Relative to the config file.
    file: String,
}

/// The value of an environment variable.
#[derive(JsonSchema)]
#[schemars(transform = config_object)]
#[expect(dead_code, reason = "it is only described")]
pub(super) struct LocalVariable {
    env: String,
}

/// Text, or the file that it is in.
pub(super) fn text_or_file(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<LocalFile>()]})
}

/// Fits a struct's derived schema to the reader: unknown keys are errors, and an optional key is left out and not null.
pub(super) fn config_object(schema: &mut Schema) {
    schema.insert("additionalProperties".into(), false.into());
    for property in properties(schema).values_mut() {
        if let Value::Object(property) = property {
            remove_null(property);
            name_keys_by_pattern(property);
        }
    }
}

pub(super) fn properties(schema: &mut Schema) -> &mut Map<String, Value> {
    let properties = schema.ensure_object().entry("properties");
    match properties.or_insert_with(|| json!({})) {
        Value::Object(properties) => properties,
        _ => unreachable!("`properties` is an object in every schema"),
    }
}

fn remove_null(property: &mut Map<String, Value>) {
    if property.get("default") == Some(&Value::Null) {
        property.shift_remove("default");
    }
    if let Some(Value::Array(types)) = property.get("type")
        && let [only, null] = types.as_slice()
        && null == "null"
    {
        property["type"] = only.clone();
    }
    if let Some(Value::Array(values)) = property.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(forms)) = property.get_mut("anyOf") {
        forms.retain(|form| form["type"] != "null");
        if let [Value::Object(only)] = forms.as_mut_slice() {
            let only = std::mem::take(only);
            property.shift_remove("anyOf");
            property.extend(only);
        }
    }
}

/// Code generators understand `additionalProperties` as a map, and most ignore `patternProperties`.
fn name_keys_by_pattern(property: &mut Map<String, Value>) {
    if let Some(Value::Object(patterns)) = property.shift_remove("patternProperties") {
        for (pattern, values) in patterns {
            property.insert("propertyNames".into(), json!({"pattern": pattern}));
            property.insert("additionalProperties".into(), values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, Decode, Reader};

    /// A value with every key, the `variant`th of each choice, and the integers that `integer` returns.
    fn sample(part: &Value, variant: usize, integer: &impl Fn(&Value) -> Value) -> Value {
        let inner = |part| sample(part, variant, integer);
        let choice = |list: &Value| {
            let served = list
                .as_array()?
                .iter()
                .filter(|form| !form["$ref"].to_string().contains("/Local"));
            served.cycle().nth(variant).cloned()
        };
        if let Some(value) = choice(&part["examples"])
            .or(choice(&part["enum"]))
            .or(part.get("const").cloned())
        {
            return value;
        }
        let referred = part["$ref"]
            .as_str()
            .map(|target| schema().pointer(&target[1..]).unwrap().clone());
        if let Some(other) = referred
            .or(choice(&part["anyOf"]))
            .or(choice(&part["oneOf"]))
        {
            return sample(&other, variant, integer);
        }
        match (part["properties"].as_object(), part["type"].as_str()) {
            (Some(keys), _) => keys
                .iter()
                .map(|(key, part)| (key.clone(), inner(part)))
                .collect(),
            (_, Some("object")) => part
                .get("additionalProperties")
                .iter()
                .map(|part| ("name", inner(part)))
                .collect(),
            (_, Some("array")) => json!([inner(&part["items"])]),
            (_, Some("boolean")) => true.into(),
            (_, Some("integer")) => integer(part),
            (_, Some("number")) => 1.into(),
            _ => "name".into(),
        }
    }

    const PROCESS_KEYS: [&str; 6] = ["command", "args", "env", "cwd", "sandbox", "idle_seconds"];

    /// A whole config. A server has a `url` or a `command`, so the keys of the latter go to a second one.
    fn config(variant: usize, integer: &impl Fn(&Value) -> Value) -> Value {
        let mut config = sample(schema(), variant, integer);
        let servers = &mut config["workspaces"]["name"]["mcp_servers"];
        let remote = servers["name"].as_object_mut().unwrap();
        let process = PROCESS_KEYS.map(|key| (key, remote.shift_remove(key).unwrap()));
        servers["process"] = Value::from_iter(process);
        config
    }

    fn read(document: &Value) -> Reader {
        let mut reader = Reader::default();
        Config::decode(document, &mut reader);
        reader
    }

    #[test]
    fn the_schema_and_the_reader_know_the_same_keys() {
        for (variant, bound) in
            (0..7).flat_map(|variant| [(variant, "minimum"), (variant, "maximum")])
        {
            let document = config(variant, &|part| part[bound].clone());
            let reader = read(&document);
            assert!(
                jsonschema::is_valid(schema(), &document) && reader.diagnostics.is_empty(),
                "{:?}",
                reader.diagnostics
            );
            let is_other_form = |path: &&String| {
                let is_of_process = |key: &str| PROCESS_KEYS.iter().any(|own| key.starts_with(own));
                let after = |server| path.split_once(server).map(|(_, key)| key);
                path.contains(".openapi.")
                    || path.contains(".when.")
                    || path.contains(".up_to.")
                    || after("mcp_servers.name.").is_some_and(is_of_process)
                    || after("mcp_servers.process.").is_some_and(|key| !is_of_process(key))
            };
            assert_eq!(reader.absent.iter().find(|path| !is_other_form(path)), None);
        }
    }

    #[test]
    fn every_whole_number_is_refused_just_past_its_bounds() {
        for (bound, step) in [("minimum", -1), ("maximum", 1)] {
            let count = std::cell::Cell::new(0);
            let past = |part: &Value| {
                count.set(count.get() + 1);
                json!(part[bound].as_i64().unwrap() + step)
            };
            let diagnostics = read(&config(0, &past)).diagnostics;
            assert_eq!(diagnostics.len(), count.get(), "{diagnostics:#?}");
        }
    }
}
