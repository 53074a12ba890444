//! Every schema of a document, shaped once and only when something asks for it.
//!
//! A node is the set of schemas that apply at one place, after `$ref` and `allOf` are followed. Equal sets are one
//! node, so references that would expand without end stay as small as the document.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::keywords::{self, describe, is_nullable};
use super::{Extra, Id, Property, Shape, Types};
use crate::openapi::document::{Document, is_true, items, members};
use crate::openapi::undeclared::allows_other_fields;

/// The most schemas that may be merged into one, and the most merging that one document may ask for.
const MAX_PARTS: usize = 512;
const MAX_WORK: usize = 20_000_000;

enum Node<'d> {
    Parts(Vec<&'d Value>),
    Shaped(Rc<Shape>),
    Broken(String),
}

pub struct Graph<'d> {
    document: &'d Document<'d>,
    nodes: Vec<(Node<'d>, bool)>,
    by_parts: HashMap<Vec<*const Value>, Id>,
    patterns: HashMap<&'d str, bool>,
    /// The named schemas that extend a base through `allOf`.
    heirs: HashMap<*const Value, Vec<&'d Value>>,
    work: usize,
}

impl<'d> Graph<'d> {
    pub fn new(document: &'d Document<'d>) -> Self {
        let mut heirs: HashMap<_, Vec<_>> = HashMap::new();
        for (_, schema) in members(document.schemas()) {
            for base in items(&schema["allOf"])
                .iter()
                .filter_map(|part| document.target(part["$ref"].as_str()?).ok())
            {
                heirs
                    .entry(std::ptr::from_ref(base))
                    .or_default()
                    .push(schema);
            }
        }
        Self {
            document,
            nodes: Vec::new(),
            by_parts: HashMap::new(),
            patterns: HashMap::new(),
            heirs,
            work: 0,
        }
    }

    /// Counts work that was done on other documents of the same source, and gives the sum so far.
    pub fn add_work(&mut self, work: usize) -> usize {
        self.work += work;
        self.work
    }

    pub fn is_exhausted(&self) -> bool {
        self.work > MAX_WORK
    }

    pub fn node(&mut self, schema: &'d Value) -> Id {
        self.merged(vec![schema])
    }

    pub fn add(&mut self, shape: Shape) -> Id {
        self.work += 8 + shape.properties.len() + shape.choices.len();
        self.push(Node::Shaped(Rc::new(shape)), false)
    }

    /// `id` with a description from outside the schema, such as its parameter's.
    pub fn described(&mut self, id: Id, description: &Value) -> Result<Id, String> {
        let Some(description) = description
            .as_str()
            .map(describe)
            .filter(|text| !text.is_empty())
        else {
            return Ok(id);
        };
        let shape = self.shape(id)?;
        Ok(if shape.description == description {
            id
        } else {
            self.add(Shape {
                description,
                ..Shape::clone(&shape)
            })
        })
    }

    pub fn shape(&mut self, id: Id) -> Result<Rc<Shape>, String> {
        let parts = match &self.nodes[id.0].0 {
            Node::Shaped(shape) => return Ok(Rc::clone(shape)),
            Node::Broken(reason) => return Err(reason.clone()),
            Node::Parts(_) if self.is_exhausted() => {
                return Err("the spec's schemas expand too far".into());
            }
            Node::Parts(parts) => parts.clone(),
        };
        let shape = Rc::new(self.expand(&parts));
        self.nodes[id.0].0 = Node::Shaped(Rc::clone(&shape));
        Ok(shape)
    }

    fn push(&mut self, node: Node<'d>, is_read_only: bool) -> Id {
        self.nodes.push((node, is_read_only));
        Id(self.nodes.len() - 1)
    }

    fn merged(&mut self, schemas: Vec<&'d Value>) -> Id {
        let parts = match self.flatten(schemas) {
            Ok(parts) => parts,
            Err(reason) => return self.push(Node::Broken(reason), false),
        };
        let key: Vec<_> = parts.iter().map(|part| std::ptr::from_ref(*part)).collect();
        if let Some(known) = self.by_parts.get(&key) {
            return *known;
        }
        self.work += 8;
        let is_read_only = parts.iter().any(|part| is_true(&part["readOnly"]));
        let id = self.push(Node::Parts(parts), is_read_only);
        self.by_parts.insert(key, id);
        id
    }

    /// Outermost first, without the wrappers that say nothing but `$ref`.
    fn flatten(&mut self, mut pending: Vec<&'d Value>) -> Result<Vec<&'d Value>, String> {
        pending.reverse();
        let mut seen: Vec<&'d Value> = Vec::new();
        while let Some(schema) = pending.pop() {
            self.work += 1;
            if seen.len() > MAX_PARTS || self.is_exhausted() {
                return Err(format!("a schema merges more than {MAX_PARTS} others"));
            }
            if seen.iter().any(|known| std::ptr::eq(*known, schema)) {
                continue;
            }
            seen.push(schema);
            pending.extend(items(&schema["allOf"]).iter().rev());
            pending.extend(
                schema["$ref"]
                    .as_str()
                    .map(|reference| self.document.target(reference))
                    .transpose()?,
            );
        }
        seen.retain(|schema| members(schema).any(|(key, _)| key != "$ref"));
        Ok(seen)
    }

    fn expand(&mut self, parts: &[&'d Value]) -> Shape {
        let mut shape = keywords::read(parts, &mut self.patterns);
        self.work += parts
            .iter()
            .map(|part| items(&part["enum"]).len())
            .sum::<usize>();
        self.add_alternatives(parts, &mut shape);
        self.add_properties(parts, &mut shape);
        let each: Vec<_> = parts
            .iter()
            .map(|part| &part["items"])
            .filter(|schema| schema.is_object())
            .collect();
        let is_tuple = parts
            .iter()
            .any(|part| part["items"].is_array() || part["prefixItems"].is_array());
        shape.items = (!each.is_empty() && !is_tuple).then(|| self.merged(each));
        if shape.types.has(Types::ARRAY) && shape.items.is_none() {
            shape
                .repairs
                .push("an array with no schema for its `items` takes any");
        }
        shape
    }

    /// `oneOf` becomes `anyOf`: vendors' alternatives overlap, and more so once some are cut short.
    fn add_alternatives(&mut self, parts: &[&'d Value], shape: &mut Shape) {
        for group in parts
            .iter()
            .flat_map(|part| [items(&part["oneOf"]), items(&part["anyOf"])])
        {
            // A subtype that extends its own union has already chosen.
            if group.is_empty() || group.iter().any(|branch| self.is_among(branch, parts)) {
                continue;
            }
            let mut branches: Vec<_> = group
                .iter()
                .filter(|branch| **branch != false)
                .map(|b| self.node(b))
                .collect();
            branches.extend(is_nullable(parts).then(|| self.add(Shape::of(Types::NULL))));
            shape
                .any_of
                .extend(Some(branches).filter(|branches| !branches.is_empty()));
        }
    }

    fn is_among(&self, schema: &'d Value, parts: &[&'d Value]) -> bool {
        self.document
            .follow(schema)
            .is_ok_and(|schema| parts.iter().any(|part| std::ptr::eq(*part, schema)))
    }

    fn add_properties(&mut self, parts: &[&'d Value], shape: &mut Shape) {
        let mut hidden = HashSet::new();
        for (name, schemas) in by_name(parts.iter().copied()) {
            // `required: true` on a property is draft 3, and still common.
            let asks_for_itself = schemas.iter().any(|schema| schema["required"] == true);
            let is_forbidden = schemas.iter().any(|schema| **schema == false);
            let schema = self.merged(schemas);
            if is_forbidden || self.nodes[schema.0].1 {
                hidden.insert(name);
                shape.read_only.push(name.to_owned());
            } else {
                shape.add_property(name, schema, asks_for_itself);
            }
        }
        let required = parts
            .iter()
            .flat_map(|part| items(&part["required"]))
            .filter_map(Value::as_str);
        shape.required.extend(
            required
                .filter(|name| !hidden.contains(name))
                .map(str::to_owned),
        );
        let mut seen = HashSet::new();
        shape.required.retain(|name| seen.insert(name.clone()));
        if shape.any_of.is_empty() {
            self.add_subtype_fields(parts, shape);
        }

        let named: HashSet<&str> = shape
            .properties
            .iter()
            .map(|property| property.name.as_str())
            .collect();
        let is_named_in_full = shape.any_of.is_empty()
            && shape
                .required
                .iter()
                .all(|name| named.contains(name.as_str()))
            && parts
                .iter()
                .all(|part| part.get("patternProperties").is_none());
        shape.extra = match parts
            .iter()
            .find_map(|part| part.get("additionalProperties"))
        {
            Some(Value::Bool(false)) if is_named_in_full => Extra::Nothing,
            Some(schema) if is_named_in_full && members(schema).next().is_some() => {
                Extra::Only(self.node(schema))
            }
            _ if parts.iter().any(|part| allows_other_fields(part)) => Extra::Anything,
            _ => Extra::Unsaid,
        };
    }

    /// A base with a `discriminator` stands for any of its subtypes, so their fields are offered, all optional.
    fn add_subtype_fields(&mut self, parts: &[&'d Value], shape: &mut Shape) {
        let Some(base) = parts
            .iter()
            .find(|part| part.get("discriminator").is_some())
        else {
            return;
        };
        let mapped = members(&base["discriminator"]["mapping"]).filter_map(|(_, target)| {
            let target = target.as_str()?;
            self.document
                .schemas()
                .get(target)
                .or_else(|| self.document.target(target).ok())
        });
        let mut subtypes: Vec<_> = mapped
            .filter(|subtype| !std::ptr::eq(*subtype, *base))
            .collect();
        let mut bases = vec![*base];
        while let Some(base) = bases.pop().filter(|_| subtypes.len() < MAX_PARTS) {
            let heirs = self
                .heirs
                .get(&std::ptr::from_ref(base))
                .into_iter()
                .flatten();
            subtypes.extend(heirs.clone());
            bases.extend(heirs);
        }
        if subtypes.iter().any(|subtype| self.is_among(subtype, parts)) {
            return;
        }
        let fields: Vec<_> = subtypes
            .into_iter()
            .flat_map(|sub| self.flatten(vec![sub]).unwrap_or_default())
            .collect();
        let own: HashSet<_> = by_name(parts.iter().copied())
            .into_iter()
            .map(|(name, _)| name)
            .collect();
        for (name, schemas) in by_name(fields.into_iter())
            .into_iter()
            .filter(|(name, _)| !own.contains(name))
        {
            let mut branches: Vec<_> = schemas
                .into_iter()
                .map(|schema| self.node(schema))
                .collect();
            branches.retain(|branch| !self.nodes[branch.0].1);
            branches.dedup();
            let schema = match branches[..] {
                [] => continue,
                [only] => only,
                _ => self.add(Shape {
                    any_of: vec![branches],
                    ..Shape::default()
                }),
            };
            shape.properties.push(Property {
                name: name.to_owned(),
                schema,
            });
        }
    }
}

/// Each property's schemas across `parts`, in order of first mention.
fn by_name<'d>(parts: impl Iterator<Item = &'d Value>) -> Vec<(&'d str, Vec<&'d Value>)> {
    let mut places = HashMap::new();
    let mut named: Vec<(&str, Vec<&Value>)> = Vec::new();
    for (name, schema) in parts.flat_map(|part| members(&part["properties"])) {
        let place = *places.entry(name).or_insert(named.len());
        if place == named.len() {
            named.push((name, Vec::new()));
        }
        named[place].1.push(schema);
    }
    named
}
