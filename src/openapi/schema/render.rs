//! Writes a tool's `inputSchema`, with every reference inlined, in as much detail as fits.
//!
//! An attempt stops at the size limit, so the cost does not depend on how far the schema would have expanded.

use std::collections::BTreeSet;

use super::keywords::{MAX_DESCRIPTION_LEN, member};
use super::{Extra, Graph, Id, Shape, Types};
use crate::json::{truncate, write_string};

pub const MAX_SCHEMA_LEN: usize = 32_000;
/// A level is up to four levels of JSON, and the whole must stay under what parsers take.
const MAX_LEVELS: usize = 24;
/// How often a schema is spelled out inside itself.
const MAX_RECURSION: usize = 2;
/// The arguments and the body's own fields.
const TOP_LEVELS: usize = 2;
const CYCLE_HINT: &str = "Nests again, with the same fields as above.";
const FILE_HINT: &str = "The file's bytes in base64. To give its type or name, or plain text, use a data URL: \
    data:image/png;name=a.png;base64,iVBO... or data:text/csv;name=a.csv,x,y";

#[derive(Default)]
pub struct Rendered {
    pub json: Vec<u8>,
    pub repairs: BTreeSet<&'static str>,
    /// The names of the read-only properties that were left out, at any depth.
    pub read_only: BTreeSet<String>,
}

#[derive(Clone, Copy)]
struct Detail {
    top_description: usize,
    deep_description: usize,
    max_choices: usize,
    levels: usize,
}

enum Stop {
    TooLong,
    Broken(String),
}

/// `takes_files` says that binary strings are decoded before they are sent, as in a multipart body.
pub fn render(graph: &mut Graph<'_>, root: Id, takes_files: bool) -> Result<Rendered, String> {
    let mut attempt = |detail| {
        let rendered = Rendered::default();
        let mut writer = Writer {
            graph,
            detail,
            takes_files,
            path: Vec::new(),
            rendered,
        };
        match writer.schema(root) {
            Ok(()) => Ok(Some(writer.rendered)),
            Err(Stop::TooLong) => Ok(None),
            Err(Stop::Broken(reason)) => Err(reason),
        }
    };
    let detail = |top_description, deep_description, max_choices| Detail {
        top_description,
        deep_description,
        max_choices,
        levels: MAX_LEVELS,
    };
    for (top, deep) in [
        (MAX_DESCRIPTION_LEN, MAX_DESCRIPTION_LEN),
        (400, 160),
        (200, 60),
    ] {
        if let Some(rendered) = attempt(detail(top, deep, usize::MAX))? {
            return Ok(rendered);
        }
    }
    // Each of these keeps the most levels that fit, and gives way to the next rather than lose the body's fields.
    let sparse = [
        (detail(160, 0, usize::MAX), TOP_LEVELS),
        (detail(60, 0, 100), TOP_LEVELS),
        (detail(0, 0, 0), 1),
    ];
    for (detail, fewest) in sparse {
        let (mut low, mut high, mut best) = (fewest, MAX_LEVELS, None);
        while low <= high {
            let levels = low.midpoint(high);
            match attempt(Detail { levels, ..detail })? {
                Some(rendered) => (best, low) = (Some(rendered), levels + 1),
                None => high = levels - 1,
            }
        }
        if let Some(rendered) = best {
            return Ok(rendered);
        }
    }
    Err("its parameters alone do not fit in a schema of 32 KB".into())
}

struct Writer<'g, 'd> {
    graph: &'g mut Graph<'d>,
    detail: Detail,
    takes_files: bool,
    path: Vec<Id>,
    rendered: Rendered,
}

impl Writer<'_, '_> {
    /// Every member is written with a comma after it, and `close` takes the last one back.
    fn schema(&mut self, id: Id) -> Result<(), Stop> {
        let shape = self.graph.shape(id).map_err(Stop::Broken)?;
        self.rendered.repairs.extend(&shape.repairs);
        self.open("", b'{');

        let has_children =
            !shape.properties.is_empty() || shape.items.is_some() || !shape.any_of.is_empty();
        let is_cycle = self.path.iter().filter(|outer| **outer == id).count() >= MAX_RECURSION;
        let is_cut = is_cycle || self.path.len() >= self.detail.levels;
        if is_cut && has_children {
            self.rendered.repairs.insert(if is_cycle {
                "a schema that holds itself is cut; deeper values can still be sent"
            } else {
                "the deepest levels are left open to fit 32 KB; they can still be sent"
            });
        }
        let types = if is_cut {
            self.outline(&shape, 2)?
        } else {
            shape.types
        };
        self.own_keywords(&shape, types, is_cycle)?;
        if !is_cut {
            self.path.push(id);
            self.children(&shape)?;
            self.path.pop();
        }
        if types.has(Types::ARRAY) && (is_cut || shape.items.is_none()) {
            self.rendered.json.extend_from_slice(br#""items":{},"#);
        }
        self.close(b'}');
        if self.path.is_empty() {
            self.rendered.json.pop();
        }
        self.check_len()
    }

    /// The types that a schema allows, which for one that is cut are those of its alternatives.
    fn outline(&mut self, shape: &Shape, levels: usize) -> Result<Types, Stop> {
        const MAX_BRANCHES: usize = 16;
        let is_union = |branches: &&Vec<Id>| {
            shape.types == Types::UNSAID && levels > 0 && branches.len() <= MAX_BRANCHES
        };
        let mut types = shape.types;
        for branch in shape.any_of.first().filter(is_union).into_iter().flatten() {
            let branch = self.graph.shape(*branch).map_err(Stop::Broken)?;
            match self.outline(&branch, levels - 1)? {
                Types::UNSAID => return Ok(Types::UNSAID),
                more => types = types | more,
            }
        }
        Ok(types)
    }

    fn own_keywords(&mut self, shape: &Shape, types: Types, is_cycle: bool) -> Result<(), Stop> {
        let Rendered {
            json: out, repairs, ..
        } = &mut self.rendered;
        let mut names = types.names();
        match (names.next(), names.next()) {
            (None, _) => {}
            (Some(only), None) => member(out, "type", only),
            _ => member(out, "type", &types.names().collect::<Vec<_>>()),
        }
        let is_top = self.path.len() <= TOP_LEVELS;
        let limit = if is_top {
            self.detail.top_description
        } else {
            self.detail.deep_description
        };
        if shape.description.len() > limit {
            repairs.insert("descriptions are shortened to fit 32 KB");
        }
        let description = match limit {
            0 => "".into(),
            _ if is_cycle => CYCLE_HINT.into(),
            _ => truncate(&shape.description, limit),
        };
        if shape.is_file && self.takes_files {
            member(
                out,
                "description",
                format!("{description} {FILE_HINT}").trim_start(),
            );
            member(out, "contentEncoding", "base64");
            return Ok(());
        }
        if !description.is_empty() {
            member(out, "description", &description);
        }
        if shape.choices.len() > self.detail.max_choices.min(MAX_SCHEMA_LEN) {
            repairs.insert("a long `enum` is left to the upstream to fit 32 KB");
        } else if !shape.choices.is_empty() {
            member(out, "enum", &shape.choices);
        }
        out.extend_from_slice(&shape.constraints);
        out.extend_from_slice(if limit > 0 { &shape.annotations } else { &[] });
        self.check_len()
    }

    fn children(&mut self, shape: &Shape) -> Result<(), Stop> {
        let is_root = self.path.len() == 1;
        for name in &shape.read_only {
            if !self.rendered.read_only.contains(name) {
                self.rendered.read_only.insert(name.clone());
            }
        }
        if is_root || !shape.properties.is_empty() {
            self.open(r#""properties":"#, b'{');
            for property in &shape.properties {
                write_string(&mut self.rendered.json, &property.name);
                self.keyed(":", property.schema)?;
            }
            self.close(b'}');
        }
        if !shape.required.is_empty() {
            member(&mut self.rendered.json, "required", &shape.required);
        }
        match shape.extra {
            Extra::Anything if !shape.properties.is_empty() || !shape.any_of.is_empty() => {
                member(&mut self.rendered.json, "additionalProperties", &true);
            }
            Extra::Unsaid | Extra::Anything => {}
            Extra::Nothing => member(&mut self.rendered.json, "additionalProperties", &false),
            Extra::Only(schema) => self.keyed(r#""additionalProperties":"#, schema)?,
        }
        if let Some(schema) = shape.items {
            self.keyed(r#""items":"#, schema)?;
        }
        if let Some(branches) = shape.any_of.first() {
            self.open(r#""anyOf":"#, b'[');
            branches
                .iter()
                .try_for_each(|branch| self.schema(*branch))?;
            self.close(b']');
        }
        if shape.any_of.len() > 1 {
            self.open(r#""allOf":"#, b'[');
            for branches in &shape.any_of[1..] {
                self.open(r#"{"anyOf":"#, b'[');
                branches
                    .iter()
                    .try_for_each(|branch| self.schema(*branch))?;
                self.close(b']');
                self.close(b'}');
            }
            self.close(b']');
        }
        Ok(())
    }

    fn keyed(&mut self, key: &str, schema: Id) -> Result<(), Stop> {
        self.rendered.json.extend_from_slice(key.as_bytes());
        self.schema(schema)
    }

    fn open(&mut self, key: &str, bracket: u8) {
        self.rendered.json.extend_from_slice(key.as_bytes());
        self.rendered.json.push(bracket);
    }

    fn close(&mut self, bracket: u8) {
        self.rendered.json.pop_if(|last| *last == b',');
        self.rendered.json.extend([bracket, b',']);
    }

    fn check_len(&self) -> Result<(), Stop> {
        if self.rendered.json.len() > MAX_SCHEMA_LEN {
            Err(Stop::TooLong)
        } else {
            Ok(())
        }
    }
}
