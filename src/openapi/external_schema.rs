//! Schemas that come with no spec around them, as a remote MCP tool's do, held to the same rules as our own.
//!
//! One that already keeps the rules is left as it is. Any other goes through the compiler of a spec's schemas.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::document::{Document, items, members};
use super::names::Keys;
use super::schema::{Extra, Graph, MAX_SCHEMA_LEN, Shape, Types, render};
use crate::json::{Validator, truncate};

const MAX_SOUND_DEPTH: usize = 24;
const NOT_AT_ROOT: [&str; 6] = ["oneOf", "anyOf", "allOf", "enum", "const", "not"];
/// References, keywords of other dialects, and those whose cost has no bound.
const NOWHERE: [&str; 9] = [
    "$ref",
    "$dynamicRef",
    "$defs",
    "definitions",
    "$id",
    "$schema",
    "nullable",
    "unevaluatedProperties",
    "unevaluatedItems",
];

pub struct Input {
    /// Compact JSON.
    pub schema: Vec<u8>,
    /// Each argument that is listed under another name, and its own.
    pub renamed: Vec<(String, String)>,
}

/// One for all the tools of a source, which share a bound on the work that their references may cause.
#[derive(Default)]
pub struct SchemaNormalizer {
    work: usize,
}

impl SchemaNormalizer {
    /// `hidden` arguments are taken out, and must exist. Without `renames`, illegal argument names stay.
    pub fn input(
        &mut self,
        schema: &Value,
        hidden: &[&str],
        renames: bool,
    ) -> Result<Input, String> {
        let mut root = match schema {
            Value::Object(members) => members.clone(),
            Value::Null => Map::new(),
            _ => return Err("its `inputSchema` is not an object".into()),
        };
        root.shift_remove("$schema");
        if root.get("$ref").is_none() {
            root.entry("type").or_insert("object".into());
            root.entry("properties").or_insert(Map::new().into());
        }
        let root = Value::Object(root);
        let json = root.to_string().into_bytes();
        if hidden.is_empty() && json.len() <= MAX_SCHEMA_LEN && is_sound_root(&root) {
            return Ok(Input {
                schema: json,
                renamed: Vec::new(),
            });
        }
        let document = Document::of_schema(&root);
        let mut graph = Graph::new(&document);
        graph.add_work(self.work);
        let input = rebuild(&mut graph, &root, hidden, renames);
        self.work = graph.add_work(0);
        input
    }
}

fn rebuild<'d>(
    graph: &mut Graph<'d>,
    root: &'d Value,
    hidden: &[&str],
    renames: bool,
) -> Result<Input, String> {
    let node = graph.node(root);
    let declared = graph.shape(node)?;
    if declared.types != Types::UNSAID && !declared.types.has(Types::OBJECT) {
        return Err("its arguments are not an object".into());
    }
    let mut shape = Shape {
        types: Types::OBJECT,
        choices: Vec::new(),
        ..Shape::clone(&declared)
    };
    merge_alternatives(graph, &mut shape)?;

    let mut keys = Keys(
        shape
            .properties
            .iter()
            .map(|property| property.name.clone())
            .collect(),
    );
    if let Some(absent) = hidden.iter().find(|name| !keys.0.contains(**name)) {
        return Err(format!(
            "its override fixes `{}`, which is not one of its arguments",
            truncate(absent, 80)
        ));
    }
    shape
        .properties
        .retain(|property| !hidden.contains(&&*property.name));
    shape.required.retain(|name| !hidden.contains(&&**name));
    let mut renamed = Vec::new();
    for property in shape
        .properties
        .iter_mut()
        .filter(|property| renames && Keys::legal(&property.name) != property.name)
    {
        let key = keys.claim(&property.name, "arg");
        shape
            .required
            .iter_mut()
            .filter(|name| **name == property.name)
            .for_each(|name| name.clone_from(&key));
        renamed.push((key.clone(), std::mem::replace(&mut property.name, key)));
    }
    let root = graph.add(shape);
    Ok(Input {
        schema: render(graph, root, false)?.json,
        renamed,
    })
}

/// Models' APIs refuse alternatives at the root, so their fields are offered side by side, all optional.
fn merge_alternatives(graph: &mut Graph<'_>, shape: &mut Shape) -> Result<(), String> {
    let mut pending: Vec<_> = std::mem::take(&mut shape.any_of)
        .into_iter()
        .flatten()
        .rev()
        .collect();
    let (own, mut seen) = (shape.properties.len(), HashSet::new());
    while let Some(branch) = pending.pop() {
        if !seen.insert(branch) {
            continue;
        }
        let branch = graph.shape(branch)?;
        graph.add_work(branch.properties.len() * shape.properties.len() / 16);
        pending.extend(branch.any_of.iter().flatten().rev());
        let is_open = [shape.extra, branch.extra]
            .iter()
            .any(|extra| matches!(extra, Extra::Anything | Extra::Only(_)));
        shape.extra = if is_open {
            Extra::Anything
        } else {
            Extra::Unsaid
        };
        for property in &branch.properties {
            match shape
                .properties
                .iter()
                .position(|known| known.name == property.name)
            {
                None => shape.properties.push(property.clone()),
                Some(at) if at < own || shape.properties[at].schema == property.schema => {}
                Some(at) => {
                    let earlier = graph.shape(shape.properties[at].schema)?;
                    let is_union = earlier.types == Types::UNSAID && earlier.any_of.len() == 1;
                    let mut branches = if is_union {
                        earlier.any_of[0].clone()
                    } else {
                        vec![shape.properties[at].schema]
                    };
                    branches.push(property.schema);
                    shape.properties[at].schema = graph.add(Shape {
                        any_of: vec![branches],
                        ..Shape::default()
                    });
                }
            }
        }
    }
    Ok(())
}

fn is_sound_root(root: &Value) -> bool {
    root["type"] == "object"
        && NOT_AT_ROOT.iter().all(|key| root.get(key).is_none())
        && members(&root["properties"]).all(|(key, _)| Keys::legal(key) == key)
        && is_sound(root, MAX_SOUND_DEPTH)
        && Validator::new(root).is_ok()
}

fn is_sound(schema: &Value, levels: usize) -> bool {
    let is_array =
        schema["type"] == "array" || items(&schema["type"]).iter().any(|name| name == "array");
    let named = [
        "properties",
        "patternProperties",
        "dependentSchemas",
        "dependencies",
    ]
    .map(|key| members(&schema[key]));
    let listed = ["anyOf", "oneOf", "allOf", "prefixItems"].map(|key| items(&schema[key]));
    let single = [
        "items",
        "not",
        "if",
        "then",
        "else",
        "contains",
        "propertyNames",
        "contentSchema",
    ]
    .map(|key| schema.get(key));
    let extra = schema
        .get("additionalProperties")
        .filter(|extra| !extra.is_boolean());
    let named = named.into_iter().flatten().map(|(_, inner)| inner);
    let mut inner = named
        .chain(listed.into_iter().flatten())
        .chain(single.into_iter().flatten())
        .chain(extra);
    schema.is_object()
        && levels > 0
        && NOWHERE.iter().all(|key| schema.get(key).is_none())
        && (!is_array || schema.get("items").is_some())
        && inner.all(|inner| is_sound(inner, levels - 1))
}

/// An `outputSchema` that clients of both eras accept. It cannot be loosened like an input's, so any other is dropped.
pub fn sound_output(schema: &Value) -> Option<Value> {
    let mut schema = schema.clone();
    schema.as_object_mut()?.shift_remove("$schema");
    let is_sound = schema["type"] == "object" && schema.to_string().len() <= MAX_SCHEMA_LEN;
    (is_sound && Validator::new(&schema).is_ok()).then_some(schema)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn coerced(schema: Value, hidden: &[&str]) -> Result<(Value, Vec<(String, String)>), String> {
        let input = SchemaNormalizer::default().input(&schema, hidden, true)?;
        let schema = serde_json::from_slice(&input.schema).unwrap();
        assert!(is_sound_root(&schema), "{schema}");
        Ok((schema, input.renamed))
    }

    #[test]
    fn a_sound_schema_is_left_as_it_is() {
        let zone = json!({"title": "Zone", "description": "As in <b>x</b>", "oneOf": [{"const": 1}], "x-mcp-header": "Z"});
        let schema = json!({"type": "object", "properties": { "zone": zone }, "additionalProperties": false});
        let mut draft_7 = schema.clone();
        draft_7["$schema"] = json!("http://json-schema.org/draft-07/schema#");
        assert_eq!(coerced(draft_7, &[]).unwrap().0, schema);
        assert_eq!(
            coerced(Value::Null, &[]).unwrap().0,
            json!({"type": "object", "properties": {}})
        );
    }

    #[test]
    fn what_clients_refuse_is_repaired() {
        let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}});
        let properties = json!({"any": true, "list": {"type": "array"}, "tree": {"$ref": "#/$defs/node"}, "$top": {"type": "integer"}, "top": {}});
        let (schema, renamed) = coerced(
            json!({"properties": properties, "required": ["$top"], "$defs": { "node": node }}),
            &[],
        )
        .unwrap();
        assert_eq!(renamed, [("top_arg".into(), "$top".into())]);
        assert_eq!(schema["required"], json!(["top_arg"]));
        assert_eq!(
            schema["properties"]["tree"]["properties"]["next"]["type"],
            "object"
        );
    }

    #[test]
    fn alternatives_at_the_root_become_optional_arguments() {
        let branch = |kind: &str| json!({"properties": {"by": {"const": kind}, kind: {"type": "string"}}, "required": [kind]});
        let (schema, _) = coerced(
            json!({"oneOf": [branch("id"), branch("name"), branch("url")]}),
            &["url"],
        )
        .unwrap();
        let by = json!({"anyOf": [{"enum": ["id"]}, {"enum": ["name"]}, {"enum": ["url"]}]});
        assert_eq!(
            schema,
            json!({"type": "object", "properties": {"by": by, "id": {"type": "string"}, "name": {"type": "string"}}})
        );
    }

    #[test]
    fn what_cannot_be_repaired_is_refused_with_its_reason() {
        for (schema, reason) in [
            (json!({"type": "string"}), "not an object"),
            (json!([]), "not an object"),
            (
                json!({"properties": {"a": {"$ref": "https://schemas.example/a"}}}),
                "never opened",
            ),
        ] {
            assert!(coerced(schema, &[]).unwrap_err().contains(reason));
        }
        assert!(
            coerced(json!({}), &["team"])
                .unwrap_err()
                .contains("`team`")
        );
    }
}
