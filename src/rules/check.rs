//! Finds the rules that could never apply as meant, because no tool of theirs has the argument that they name.

use bytes::Bytes;
use serde_json::Value;

use super::lookup::{PathTree, after_key};
use crate::config::{Agent, Condition, Diagnostic, FieldPath, Operand, Rule, Verdict, is_built_in};
use crate::json::{Json, Kind, Tape, member_path, nearest};
use crate::openapi::Catalog;

/// What can be sent to a tool.
pub struct ToolInputs {
    pub name: String,
    pub schema: Bytes,
    /// The arguments that toolgate fills in.
    pub presets: Option<Value>,
}

impl ToolInputs {
    pub fn of_catalog(catalog: &Catalog) -> impl Iterator<Item = Self> {
        catalog.operations.iter().map(|operation| Self {
            name: operation.name.to_string(),
            schema: operation.argument_validator.schema().clone(),
            presets: operation.presets(),
        })
    }
}

/// What a tool has at a path.
#[derive(Default)]
struct Declared<'a> {
    schemas: Vec<Json<'a>>,
    /// Anything can be sent there.
    is_open: bool,
    /// The paths that exist where this one stops matching.
    alternatives: Vec<String>,
}

fn type_names(schema: Json<'_>) -> impl Iterator<Item = &str> {
    let declared = schema.get("type");
    let listed = declared.into_iter().flat_map(Json::items);
    declared.into_iter().chain(listed).filter_map(Json::as_str)
}

impl<'a> Declared<'a> {
    /// `rest` is the end of `path` that is still to be found in `schema`.
    fn find(&mut self, schema: Json<'a>, path: &str, rest: &str) {
        let lists = ["anyOf", "oneOf", "allOf"]
            .into_iter()
            .filter_map(|key| schema.get(key));
        let inner = Vec::from_iter(lists.flat_map(Json::items).chain(schema.get("items")));
        for inner in &inner {
            self.find(*inner, path, rest);
        }
        let is_declared = ["type", "properties", "enum", "const"]
            .iter()
            .any(|key| schema.get(key).is_some());
        let has_type = |name| type_names(schema).any(|declared| declared == name);
        if inner.is_empty() && (!is_declared || has_type("array")) {
            self.is_open = true;
        } else if rest.is_empty() {
            self.schemas.push(schema);
        } else if schema.get("properties").is_some() || (has_type("object") && inner.is_empty()) {
            self.find_in_object(schema, path, rest);
        }
    }

    fn find_in_object(&mut self, schema: Json<'a>, path: &str, rest: &str) {
        let properties = || schema.get("properties").into_iter().flat_map(Json::members);
        let mut is_property = false;
        for (key, property) in properties() {
            if let Some(after) = after_key(rest, key) {
                is_property = true;
                self.find(property, path, after);
            }
        }
        if is_property {
            return;
        }
        let after = rest.split_once('.').map_or("", |(_, after)| after);
        match schema.get("additionalProperties") {
            Some(values) if values.is_object() && properties().next().is_none() => {
                self.find(values, path, after)
            }
            Some(flag) if matches!(flag.kind(), Kind::Bool(false)) => {}
            // Most specs let any key pass beside those that they declare, and a typo is the likelier cause of one.
            _ => self.is_open |= properties().next().is_none(),
        }
        let start = &path[..path.len() - rest.len()];
        self.alternatives
            .extend(properties().map(|(key, _)| format!("{start}{key}")));
    }
}

/// Amounts are often declared as text with a format or a pattern.
fn can_have_type(schema: Json<'_>, wanted: &str) -> bool {
    let is_numeric_text = || {
        let format = schema
            .get("format")
            .and_then(Json::as_str)
            .unwrap_or_default();
        ["decimal", "int", "number", "float", "double", "money"]
            .iter()
            .any(|word| format.contains(word))
            || schema.get("pattern").is_some()
    };
    schema.get("type").is_none()
        || type_names(schema).any(|name| match (name, wanted) {
            ("integer", "number") => true,
            ("string", "number") => is_numeric_text(),
            _ => name == wanted,
        })
}

fn can_have_value(schema: Json<'_>, operand: &Operand) -> bool {
    match (schema.get("enum"), operand) {
        (Some(choices), Operand::Text(text)) => {
            choices.items().any(|choice| choice.as_str() == Some(text))
        }
        _ => true,
    }
}

/// One thing that a rule needs of a tool.
struct Need<'a> {
    /// Where the rule says so.
    key: String,
    path: &'a FieldPath,
    type_name: Option<&'static str>,
    operands: Vec<&'a Operand>,
}

impl<'a> Need<'a> {
    fn all_of(rule: &'a Rule) -> Vec<Self> {
        let of_condition = |(path, condition): (&'a FieldPath, &'a Condition)| Self {
            key: format!("when.{path}"),
            path,
            type_name: condition.type_name(),
            operands: condition
                .required()
                .into_iter()
                .flatten()
                .chain(condition.forbidden())
                .collect(),
        };
        let of_sum = |path| Self {
            key: "up_to.sum".into(),
            path,
            type_name: Some("number"),
            operands: Vec::new(),
        };
        let sum = rule.up_to.iter().flat_map(|up_to| &up_to.sum);
        rule.argument_conditions()
            .map(of_condition)
            .chain(sum.map(of_sum))
            .collect()
    }

    /// What keeps `tool` from meeting it.
    fn mistake(&self, tool: &ToolInputs, schema: Json<'_>) -> Option<String> {
        let Self { path, .. } = self;
        let name = &tool.name;
        if tool
            .presets
            .as_ref()
            .is_some_and(|presets| has_value_at(presets, path.as_str()))
        {
            return None;
        }
        let mut declared = Declared::default();
        declared.find(schema, path.as_str(), path.as_str());
        if declared.is_open {
            return None;
        }
        if declared.schemas.is_empty() {
            let nearest = nearest(
                path.as_str(),
                declared.alternatives.iter().map(String::as_str),
            );
            let hint = nearest.map(|nearest| format!("; the nearest is `{nearest}`"));
            return Some(format!(
                "`{name}` has no argument `{path}`{}",
                hint.unwrap_or_default()
            ));
        }
        let wanted = self.type_name?;
        let fitting = Vec::from_iter(
            declared
                .schemas
                .iter()
                .filter(|schema| can_have_type(**schema, wanted)),
        );
        if fitting.is_empty() {
            let has = declared
                .schemas
                .iter()
                .flat_map(|schema| type_names(*schema))
                .next();
            return Some(format!(
                "`{path}` of `{name}` has the type {}, and the rule takes it for a {wanted}",
                has.unwrap_or_default()
            ));
        }
        let is_possible = |operand: &&&Operand| {
            fitting
                .iter()
                .any(|schema| can_have_value(**schema, operand))
        };
        let impossible = self.operands.iter().find(|operand| !is_possible(operand))?;
        Some(format!(
            "`{path}` of `{name}` is never {}",
            serde_json::json!(impossible)
        ))
    }
}

fn has_value_at(presets: &Value, path: &str) -> bool {
    let mut has_value = false;
    let schema = presets.to_string();
    let presets = Tape::from_value(presets);
    // They are toolgate's own, so all their keys count as declared.
    let presets = super::Arguments {
        root: presets.root(),
        schema: schema.as_bytes(),
    };
    presets.for_each_value(&PathTree::of([(0, path)]), &mut |_, found| {
        has_value |= found.value().is_some()
    });
    has_value
}

/// The key of the rule that does not fit `tool`, and why.
fn misfit(needs: &[Need<'_>], tool: &ToolInputs) -> Option<(String, String)> {
    let mut scratch = Vec::new();
    let schema = Tape::parse(&tool.schema, &mut scratch).ok()?;
    needs
        .iter()
        .find_map(|need| Some((need.key.clone(), need.mistake(tool, schema.root())?)))
}

/// Checks the rules that `before` lacks against `tools`, which include all that the agent at `path` has. Returns the
/// mistakes, and warnings about the rules that fit only some of their tools.
pub fn check_added_rules(
    path: &str,
    agent: &Agent,
    before: Option<&Agent>,
    tools: &[ToolInputs],
) -> (Vec<Diagnostic>, Vec<String>) {
    let mut mistakes = Vec::new();
    let mut warnings = Vec::new();
    for (index, rule) in agent.rules.iter().enumerate() {
        let needs = Need::all_of(rule);
        if needs.is_empty() || before.is_some_and(|before| before.rules.contains(rule)) {
            continue;
        }
        let mut covered = Vec::from_iter(tools.iter().filter(|tool| rule.covers(&tool.name)));
        // A rule may be written before its agent is given the tool.
        let has = |tool: &&ToolInputs| agent.selects(&tool.name) || is_built_in(&tool.name);
        if covered.iter().any(has) {
            covered.retain(has);
        }
        let misfits = Vec::from_iter(covered.iter().filter_map(|tool| misfit(&needs, tool)));
        let Some((key, cause)) = misfits.first() else {
            continue;
        };
        let path = member_path(path, &format!("rules[{index}].{key}"));
        if misfits.len() == covered.len() {
            mistakes.push(Diagnostic::new(path, cause));
        } else if rule.then != Verdict::Allow {
            let count = misfits.len();
            warnings.push(format!("{path}: the rule does not fit {count} of its tools, and so may match all of their calls: {cause}"));
        }
    }
    (mistakes, warnings)
}
