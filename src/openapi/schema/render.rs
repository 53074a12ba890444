//! Writes a tool's `inputSchema`, with every reference inlined, in as much detail as fits.
//!
//! An attempt stops at the size limit, so the cost does not depend on how far the schema would have expanded.

use std::collections::BTreeSet;

use super::keywords::{MAX_DESCRIPTION_LEN, write_member};
use super::listed::{UNLISTED_ENUM, UNLISTED_PATTERN, make_listable};
use super::{AdditionalProperties, Graph, Id, Shape, Types};
use crate::json::{Tape, truncate, write_string};

pub const MAX_SCHEMA_LEN: usize = 32_000;
/// One schema level takes up to four levels of JSON, and the result must stay within parsers' depth limits.
const MAX_LEVELS: usize = 24;
/// How many times a recursive schema is expanded along one path.
const MAX_RECURSION: usize = 2;
/// The levels of the tool's arguments and of the body's own fields.
const TOP_LEVELS: usize = 2;
const CYCLE_HINT: &str = "Nests again, with the same fields as above.";
const FILE_HINT: &str = "The file's bytes in base64. To give its type or name, or plain text, use a data URL: \
    data:image/png;name=a.png;base64,iVBO... or data:text/csv;name=a.csv,x,y. For a file of the workspace, give file:NAME";

#[derive(Default)]
pub struct Rendered {
    pub json: Vec<u8>,
    pub repairs: BTreeSet<&'static str>,
    /// The names of the read-only properties that were left out, at any depth.
    pub read_only: BTreeSet<String>,
}

impl Rendered {
    /// The schema for `tools/list`, if that is not the one that is enforced.
    pub fn listed(&self) -> Option<Vec<u8>> {
        if !self.repairs.contains(UNLISTED_PATTERN) && !self.repairs.contains(UNLISTED_ENUM) {
            return None;
        }
        let mut scratch = Vec::new();
        let mut schema = Tape::parse(&self.json, &mut scratch)
            .ok()?
            .root()
            .to_value();
        make_listable(&mut schema);
        Some(schema.to_string().into())
    }
}

/// How much of a schema one attempt writes.
#[derive(Clone, Copy)]
struct Detail {
    top_description_len: usize,
    deep_description_len: usize,
    max_choices: usize,
    levels: usize,
}

impl Detail {
    const fn new(
        top_description_len: usize,
        deep_description_len: usize,
        max_choices: usize,
    ) -> Self {
        Self {
            top_description_len,
            deep_description_len,
            max_choices,
            levels: MAX_LEVELS,
        }
    }
}

/// Tried first, in order. These keep every level and only shorten descriptions.
const FULL_DEPTH_ATTEMPTS: [Detail; 3] = [
    Detail::new(MAX_DESCRIPTION_LEN, MAX_DESCRIPTION_LEN, usize::MAX),
    Detail::new(400, 160, usize::MAX),
    Detail::new(200, 60, usize::MAX),
];

/// Tried next, each with the fewest levels that it may keep. Dropping descriptions and long enums is better than
/// dropping the body's fields.
const REDUCED_DEPTH_ATTEMPTS: [(Detail, usize); 3] = [
    (Detail::new(160, 0, usize::MAX), TOP_LEVELS),
    (Detail::new(60, 0, 100), TOP_LEVELS),
    (Detail::new(0, 0, 0), 1),
];

enum RenderError {
    TooLong,
    Invalid(String),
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
        match writer.write_schema(root) {
            Ok(()) => Ok(Some(writer.rendered)),
            Err(RenderError::TooLong) => Ok(None),
            Err(RenderError::Invalid(reason)) => Err(reason),
        }
    };
    for detail in FULL_DEPTH_ATTEMPTS {
        if let Some(rendered) = attempt(detail)? {
            return Ok(rendered);
        }
    }
    for (detail, min_levels) in REDUCED_DEPTH_ATTEMPTS {
        // Binary search for the most levels that fit.
        let mut low = min_levels;
        let mut high = MAX_LEVELS;
        let mut best = None;
        while low <= high {
            let levels = low.midpoint(high);
            match attempt(Detail { levels, ..detail })? {
                Some(rendered) => {
                    best = Some(rendered);
                    low = levels + 1;
                }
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
    /// The schemas that enclose the one being written.
    path: Vec<Id>,
    rendered: Rendered,
}

impl Writer<'_, '_> {
    /// Every member is written with a comma after it, and `close` removes the last comma.
    fn write_schema(&mut self, id: Id) -> Result<(), RenderError> {
        let shape = self.graph.shape(id).map_err(RenderError::Invalid)?;
        self.rendered.repairs.extend(&shape.repairs);
        self.open("", b'{');

        let has_children =
            !shape.properties.is_empty() || shape.items.is_some() || !shape.any_of.is_empty();
        let is_cycle = self.path.iter().filter(|outer| **outer == id).count() >= MAX_RECURSION;
        let is_truncated = is_cycle || self.path.len() >= self.detail.levels;
        if is_truncated && has_children {
            self.rendered.repairs.insert(if is_cycle {
                "a schema that holds itself is cut; deeper values can still be sent"
            } else {
                "the deepest levels are left open to fit 32 KB; they can still be sent"
            });
        }
        let types = if is_truncated {
            self.union_types(&shape, 2)?
        } else {
            shape.types
        };
        self.write_own_keywords(&shape, types, is_cycle)?;
        if !is_truncated {
            self.path.push(id);
            self.write_children(&shape)?;
            self.path.pop();
        }
        if types.has(Types::ARRAY) && (is_truncated || shape.items.is_none()) {
            self.rendered.json.extend_from_slice(br#""items":{},"#);
        }
        self.close(b'}');
        // The root has no comma after it.
        if self.path.is_empty() {
            self.rendered.json.pop();
        }
        self.check_len()
    }

    /// The types to give a truncated schema: its own, or else those of its alternatives.
    fn union_types(&mut self, shape: &Shape, levels: usize) -> Result<Types, RenderError> {
        const MAX_BRANCHES: usize = 16;
        let Some(branches) = shape.any_of.first() else {
            return Ok(shape.types);
        };
        if shape.types != Types::UNSPECIFIED || levels == 0 || branches.len() > MAX_BRANCHES {
            return Ok(shape.types);
        }
        let mut types = Types::UNSPECIFIED;
        for branch in branches {
            let branch = self.graph.shape(*branch).map_err(RenderError::Invalid)?;
            match self.union_types(&branch, levels - 1)? {
                Types::UNSPECIFIED => return Ok(Types::UNSPECIFIED),
                more => types = types | more,
            }
        }
        Ok(types)
    }

    fn write_own_keywords(
        &mut self,
        shape: &Shape,
        types: Types,
        is_cycle: bool,
    ) -> Result<(), RenderError> {
        let Rendered {
            json: out, repairs, ..
        } = &mut self.rendered;
        let mut names = types.names();
        match (names.next(), names.next()) {
            (None, _) => {}
            (Some(only), None) => write_member(out, "type", only),
            _ => write_member(out, "type", &types.names().collect::<Vec<_>>()),
        }
        let is_top = self.path.len() <= TOP_LEVELS;
        let limit = if is_top {
            self.detail.top_description_len
        } else {
            self.detail.deep_description_len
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
            write_member(
                out,
                "description",
                format!("{description} {FILE_HINT}").trim_start(),
            );
            write_member(out, "contentEncoding", "base64");
            return Ok(());
        }
        if !description.is_empty() {
            write_member(out, "description", &description);
        }
        if shape.choices.len() > self.detail.max_choices.min(MAX_SCHEMA_LEN) {
            repairs.insert("a long `enum` is left to the upstream to fit 32 KB");
        } else if !shape.choices.is_empty() {
            write_member(out, "enum", &shape.choices);
            if shape.choices.iter().any(|choice| choice == "") {
                repairs.insert(UNLISTED_ENUM);
            }
        }
        out.extend_from_slice(&shape.constraints);
        if limit > 0 {
            out.extend_from_slice(&shape.annotations);
        }
        self.check_len()
    }

    fn write_children(&mut self, shape: &Shape) -> Result<(), RenderError> {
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
                self.write_keyed(":", property.schema)?;
            }
            self.close(b'}');
        }
        if !shape.required.is_empty() {
            write_member(&mut self.rendered.json, "required", &shape.required);
        }
        match shape.additional_properties {
            AdditionalProperties::Allowed
                if !shape.properties.is_empty() || !shape.any_of.is_empty() =>
            {
                write_member(&mut self.rendered.json, "additionalProperties", &true);
            }
            AdditionalProperties::Unspecified | AdditionalProperties::Allowed => {}
            AdditionalProperties::Forbidden => {
                write_member(&mut self.rendered.json, "additionalProperties", &false)
            }
            AdditionalProperties::Schema(schema) => {
                self.write_keyed(r#""additionalProperties":"#, schema)?
            }
        }
        if let Some(schema) = shape.items {
            self.write_keyed(r#""items":"#, schema)?;
        }
        self.write_alternatives(&shape.any_of)
    }

    /// An object can have only one `anyOf`, so any further groups go inside an `allOf`.
    fn write_alternatives(&mut self, groups: &[Vec<Id>]) -> Result<(), RenderError> {
        let Some((first, others)) = groups.split_first() else {
            return Ok(());
        };
        self.write_any_of(first)?;
        if !others.is_empty() {
            self.open(r#""allOf":"#, b'[');
            for branches in others {
                self.open("", b'{');
                self.write_any_of(branches)?;
                self.close(b'}');
            }
            self.close(b']');
        }
        Ok(())
    }

    fn write_any_of(&mut self, branches: &[Id]) -> Result<(), RenderError> {
        self.open(r#""anyOf":"#, b'[');
        for branch in branches {
            self.write_schema(*branch)?;
        }
        self.close(b']');
        Ok(())
    }

    fn write_keyed(&mut self, key: &str, schema: Id) -> Result<(), RenderError> {
        self.rendered.json.extend_from_slice(key.as_bytes());
        self.write_schema(schema)
    }

    fn open(&mut self, key: &str, bracket: u8) {
        self.rendered.json.extend_from_slice(key.as_bytes());
        self.rendered.json.push(bracket);
    }

    fn close(&mut self, bracket: u8) {
        self.rendered.json.pop_if(|last| *last == b',');
        self.rendered.json.extend([bracket, b',']);
    }

    fn check_len(&self) -> Result<(), RenderError> {
        if self.rendered.json.len() > MAX_SCHEMA_LEN {
            Err(RenderError::TooLong)
        } else {
            Ok(())
        }
    }
}
