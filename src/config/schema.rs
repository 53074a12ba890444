//! The config file's JSON Schema, for editors and for the admin API's document. The reader does not use it.

use std::sync::LazyLock;

use serde_json::Value;

use crate::json::{DuplicateKeys, read_document};

pub fn schema() -> &'static Value {
    #[expect(clippy::expect_used, reason = "a test reads it")]
    static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
        read_document(include_str!("schema.yaml"), DuplicateKeys::Refused).expect("our own YAML")
    });
    &SCHEMA
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::{Config, Decode, Reader};

    /// A value with every key, the `turn`th of each choice, and whole numbers at the bound that `pick` gives.
    fn sample(part: &Value, turn: usize, pick: &impl Fn(&Value) -> Value) -> Value {
        let inner = |part| sample(part, turn, pick);
        let choice = |list: &Value| {
            let served = list
                .as_array()?
                .iter()
                .filter(|form| !form["$ref"].to_string().contains("/local_"));
            served.cycle().nth(turn).cloned()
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
        if let Some(other) = referred.or(choice(&part["anyOf"])) {
            return sample(&other, turn, pick);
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
            (_, Some("integer")) => pick(part),
            (_, Some("number")) => 1.into(),
            _ => "name".into(),
        }
    }

    fn read(document: &Value) -> Reader {
        let mut reader = Reader::default();
        Config::decode(document, &mut reader);
        reader
    }

    #[test]
    fn the_schema_and_the_reader_know_the_same_keys() {
        for (turn, bound) in (0..7).flat_map(|turn| [(turn, "minimum"), (turn, "maximum")]) {
            let document = sample(schema(), turn, &|part| part[bound].clone());
            let reader = read(&document);
            assert!(
                jsonschema::is_valid(schema(), &document) && reader.problems.is_empty(),
                "{:?}",
                reader.problems
            );
            let is_other_form = |path: &&String| path.contains(".openapi.");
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
            let problems = read(&sample(schema(), 0, &past)).problems;
            assert_eq!(problems.len(), count.get(), "{problems:#?}");
        }
    }
}
