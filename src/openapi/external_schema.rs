//! Normalizes a standalone schema, such as a remote MCP tool's, so that every client and model accepts it.
//!
//! A schema that is already portable is left unchanged. Any other goes through the same compiler as a spec's schemas.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::document::{Document, items, members};
use super::names::ArgumentNames;
use super::schema::{
    AdditionalProperties, Graph, Id, MAX_SCHEMA_LEN, Shape, Types, has_unlistable_enum,
    has_unlistable_pattern, is_refused_by_ajv, render,
};
use crate::json::{Validator, truncate};

const MAX_PORTABLE_DEPTH: usize = 24;
const FORBIDDEN_AT_ROOT: [&str; 6] = ["oneOf", "anyOf", "allOf", "enum", "const", "not"];
/// References, keywords of other dialects, and keywords whose validation cost has no bound.
const FORBIDDEN_KEYWORDS: [&str; 9] = [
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

pub struct NormalizedInput {
    /// Compact JSON.
    pub schema: Vec<u8>,
    /// The schema for `tools/list`, if that is not the one that is enforced.
    pub listed: Option<Vec<u8>>,
    /// For each renamed argument, the name that is listed and the original name.
    pub renamed: Vec<(String, String)>,
}

/// Use one for all the tools of a source, so that they share one limit on the work that their references can cause.
#[derive(Default)]
pub struct SchemaNormalizer {
    work: usize,
}

impl SchemaNormalizer {
    /// Removes the `hidden` arguments, which must exist. Illegal argument names are kept unless `sanitize_names` is
    /// set.
    pub fn input(
        &mut self,
        schema: &Value,
        hidden: &[&str],
        sanitize_names: bool,
    ) -> Result<NormalizedInput, String> {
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
        if hidden.is_empty() && json.len() <= MAX_SCHEMA_LEN && is_portable_root(&root) {
            return Ok(NormalizedInput {
                schema: json,
                listed: None,
                renamed: Vec::new(),
            });
        }
        let document = Document::of_schema(&root);
        let mut graph = Graph::new(&document);
        graph.add_work(self.work);
        let input = rebuild(&mut graph, &root, hidden, sanitize_names);
        self.work = graph.work();
        input
    }
}

fn rebuild<'d>(
    graph: &mut Graph<'d>,
    root: &'d Value,
    hidden: &[&str],
    sanitize_names: bool,
) -> Result<NormalizedInput, String> {
    let node = graph.node(root);
    let declared = graph.shape(node)?;
    if declared.types != Types::UNSPECIFIED && !declared.types.has(Types::OBJECT) {
        return Err("its arguments are not an object".into());
    }
    let mut shape = Shape {
        types: Types::OBJECT,
        choices: Vec::new(),
        ..Shape::clone(&declared)
    };
    merge_alternatives(graph, &mut shape)?;

    let mut names = ArgumentNames(
        shape
            .properties
            .iter()
            .map(|property| property.name.clone())
            .collect(),
    );
    if let Some(absent) = hidden.iter().find(|name| !names.0.contains(**name)) {
        return Err(format!(
            "its override fixes `{}`, which is not one of its arguments",
            truncate(absent, 80)
        ));
    }
    for name in hidden {
        shape.remove_property(name);
    }
    let mut renamed = Vec::new();
    if sanitize_names {
        renamed = rename_illegal_properties(&mut shape, &mut names);
    }
    let root = graph.add(shape);
    let rendered = render(graph, root, false)?;
    Ok(NormalizedInput {
        listed: rendered.listed(),
        schema: rendered.json,
        renamed,
    })
}

/// Returns the new and the original name of each property that was renamed.
fn rename_illegal_properties(
    shape: &mut Shape,
    names: &mut ArgumentNames,
) -> Vec<(String, String)> {
    let mut renamed = Vec::new();
    for property in &mut shape.properties {
        if ArgumentNames::sanitize(&property.name) == property.name {
            continue;
        }
        let new_name = names.allocate(&property.name, "arg");
        for required in &mut shape.required {
            if *required == property.name {
                required.clone_from(&new_name);
            }
        }
        let original_name = std::mem::replace(&mut property.name, new_name.clone());
        renamed.push((new_name, original_name));
    }
    renamed
}

/// Model APIs reject alternatives at the root, so the fields of all alternatives become optional properties.
fn merge_alternatives(graph: &mut Graph<'_>, shape: &mut Shape) -> Result<(), String> {
    let groups = std::mem::take(&mut shape.any_of);
    let mut pending: Vec<_> = groups.into_iter().flatten().rev().collect();
    let own_count = shape.properties.len();
    let mut seen = HashSet::new();
    while let Some(branch) = pending.pop() {
        let is_new = seen.insert(branch);
        if !is_new {
            continue;
        }
        let branch = graph.shape(branch)?;
        graph.add_work(branch.properties.len() * shape.properties.len() / 16);
        pending.extend(branch.any_of.iter().flatten().rev());
        let is_open = [shape.additional_properties, branch.additional_properties]
            .iter()
            .any(|additional| {
                matches!(
                    additional,
                    AdditionalProperties::Allowed | AdditionalProperties::Schema(_)
                )
            });
        shape.additional_properties = if is_open {
            AdditionalProperties::Allowed
        } else {
            AdditionalProperties::Unspecified
        };
        for property in &branch.properties {
            let Some(index) = shape
                .properties
                .iter()
                .position(|known| known.name == property.name)
            else {
                shape.properties.push(property.clone());
                continue;
            };
            // The root's own properties keep their schemas.
            let known = &mut shape.properties[index];
            if index >= own_count && known.schema != property.schema {
                known.schema = union(graph, known.schema, property.schema)?;
            }
        }
    }
    Ok(())
}

/// A schema that allows what either schema allows. If `first` is already a union, its branches are reused.
fn union(graph: &mut Graph<'_>, first: Id, second: Id) -> Result<Id, String> {
    let first_shape = graph.shape(first)?;
    let is_union = first_shape.types == Types::UNSPECIFIED && first_shape.any_of.len() == 1;
    let mut branches = if is_union {
        first_shape.any_of[0].clone()
    } else {
        vec![first]
    };
    branches.push(second);
    Ok(graph.add(Shape {
        any_of: vec![branches],
        ..Shape::default()
    }))
}

fn is_portable_root(root: &Value) -> bool {
    root["type"] == "object"
        && FORBIDDEN_AT_ROOT.iter().all(|key| root.get(key).is_none())
        && members(&root["properties"]).all(|(key, _)| ArgumentNames::sanitize(key) == key)
        && is_portable(root, MAX_PORTABLE_DEPTH)
        && Validator::new(root).is_ok()
        && !has_unlistable_pattern(root)
        && !has_unlistable_enum(root)
        && !is_refused_by_ajv(root)
}

fn is_portable(schema: &Value, levels: usize) -> bool {
    let is_array =
        schema["type"] == "array" || items(&schema["type"]).iter().any(|name| name == "array");
    schema.is_object()
        && levels > 0
        && FORBIDDEN_KEYWORDS
            .iter()
            .all(|key| schema.get(key).is_none())
        && (!is_array || schema.get("items").is_some())
        && subschemas(schema).all(|subschema| is_portable(subschema, levels - 1))
}

fn subschemas(schema: &Value) -> impl Iterator<Item = &Value> {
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
    let additional = schema
        .get("additionalProperties")
        .filter(|additional| !additional.is_boolean());
    let named = named.into_iter().flatten().map(|(_, subschema)| subschema);
    named
        .chain(listed.into_iter().flatten())
        .chain(single.into_iter().flatten())
        .chain(additional)
}

/// The `outputSchema`, if clients of every MCP version accept it. Unlike an input schema it cannot be loosened, so any
/// other is dropped.
pub fn sound_output(schema: &Value) -> Option<Value> {
    let mut schema = schema.clone();
    schema.as_object_mut()?.shift_remove("$schema");
    let is_portable = schema["type"] == "object" && schema.to_string().len() <= MAX_SCHEMA_LEN;
    let compiles = || {
        Validator::new(&schema).is_ok()
            && !has_unlistable_pattern(&schema)
            && !is_refused_by_ajv(&schema)
    };
    (is_portable && compiles()).then_some(schema)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn normalize(schema: Value, hidden: &[&str]) -> Result<(Value, Vec<(String, String)>), String> {
        let input = SchemaNormalizer::default().input(&schema, hidden, true)?;
        let schema = serde_json::from_slice(&input.listed.unwrap_or(input.schema)).unwrap();
        assert!(is_portable_root(&schema), "{schema}");
        Ok((schema, input.renamed))
    }

    #[test]
    fn what_the_typescript_sdks_validator_refuses_is_not_listed() {
        let with = |property| json!({"type": "object", "properties": {"a": property}});
        let repeating = with(json!({"type": "string", "enum": ["a", "a", "b"]}));
        let (listed, _) = normalize(repeating.clone(), &[]).unwrap();
        assert_eq!(listed["properties"]["a"]["enum"], json!(["a", "b"]));
        for refused in [
            repeating,
            with(json!({"nullable": true})),
            with(json!({"enum": []})),
            with(json!({"id": "a"})),
        ] {
            assert_eq!(sound_output(&refused), None, "{refused}");
        }
        assert!(sound_output(&with(json!({"type": "string", "nullable": true}))).is_some());
    }

    #[test]
    fn a_portable_schema_is_left_unchanged() {
        let zone = json!({"title": "Zone", "description": "As in <b>x</b>", "oneOf": [{"const": 1}], "x-mcp-header": "Z"});
        let schema = json!({"type": "object", "properties": { "zone": zone }, "additionalProperties": false});
        let mut draft_7 = schema.clone();
        draft_7["$schema"] = json!("http://json-schema.org/draft-07/schema#");
        assert_eq!(normalize(draft_7, &[]).unwrap().0, schema);
        assert_eq!(
            normalize(Value::Null, &[]).unwrap().0,
            json!({"type": "object", "properties": {}})
        );
    }

    #[test]
    fn what_clients_refuse_is_repaired() {
        let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}});
        let properties = json!({"any": true, "list": {"type": "array"}, "tree": {"$ref": "#/$defs/node"}, "$top": {"type": "integer"}, "top": {}});
        let (schema, renamed) = normalize(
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
    fn a_pattern_or_an_enum_that_a_client_refuses_is_not_listed() {
        let properties = json!({"a": {"pattern": r"^\:$"}, "b": {"enum": ["", "x"]}});
        let offered = json!({"type": "object", "properties": properties});
        let (schema, _) = normalize(offered.clone(), &[]).unwrap();
        assert_eq!(
            schema["properties"],
            json!({"a": {"pattern": "^:$"}, "b": {"description": r#"One of ["","x"]."#}})
        );
        assert_eq!(sound_output(&offered), None);
    }

    #[test]
    fn alternatives_at_the_root_become_optional_arguments() {
        let branch = |kind: &str| json!({"properties": {"by": {"const": kind}, kind: {"type": "string"}}, "required": [kind]});
        let (schema, _) = normalize(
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
            assert!(normalize(schema, &[]).unwrap_err().contains(reason));
        }
        assert!(
            normalize(json!({}), &["team"])
                .unwrap_err()
                .contains("`team`")
        );
    }
}
