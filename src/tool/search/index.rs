//! The inverted index of one toolset's tools.

use foldhash::HashMap;
use serde_json::Value;

use super::lexicon::{Action, LEXICON, terms};

// The weight of a term, by the best field in which it occurs.
const NAME_WEIGHT: f32 = 1.0;
const SUMMARY_WEIGHT: f32 = 0.7;
const ARGUMENTS_WEIGHT: f32 = 0.3;
const DESCRIPTION_WEIGHT: f32 = 0.25;

const MAX_TEXT_LEN: usize = 1_000;
const MAX_ARGUMENTS: usize = 200;
const MAX_ENUM_VALUES: usize = 12;
/// Each term of a name has a bit in a `u32`.
const MAX_NAME_TERMS: usize = 32;

pub struct Index {
    postings: HashMap<Box<str>, Vec<Posting>>,
    tools: Vec<IndexedTool>,
    /// The terms of the source's slug.
    pub(super) source_terms: Vec<String>,
}

pub(super) struct Posting {
    tool_index: u32,
    pub weight: f32,
    /// The term's bit among the terms of the tool's name, or 0 if the name does not contain the term.
    pub name_bit: u32,
}

impl Posting {
    pub fn tool_index(&self) -> usize {
        self.tool_index as usize
    }
}

pub(super) struct IndexedTool {
    pub action: Action,
    /// The weight of each term of the name, by its bit. A term that most of the toolset's names contain weighs little.
    name_weights: Box<[f32]>,
}

impl IndexedTool {
    /// The share of the name's weight that the terms with these bits have, from 0 to 1.
    pub fn name_coverage(&self, covered_bits: u32) -> f32 {
        let covered: f32 = self
            .name_weights
            .iter()
            .enumerate()
            .filter(|(bit, _)| covered_bits & (1 << bit) != 0)
            .map(|(_, weight)| weight)
            .sum();
        let total: f32 = self.name_weights.iter().sum();
        (covered / total.max(f32::EPSILON)).min(1.0)
    }
}

impl Index {
    /// `definitions` are those of `tools/list`. The tools' names start with `prefix`.
    pub fn new<'a>(prefix: &str, definitions: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut postings: HashMap<Box<str>, Vec<Posting>> = HashMap::default();
        let mut names = Vec::new();
        for (tool_index, definition) in (0..).zip(definitions) {
            let (name, term_weights) = analyze(prefix, definition);
            for (term, weight) in term_weights {
                let position_in_name = name.terms.iter().position(|name_term| *name_term == term);
                let posting = Posting {
                    tool_index,
                    weight,
                    name_bit: position_in_name.map_or(0, |bit| 1 << bit),
                };
                postings.entry(term.into()).or_default().push(posting);
            }
            names.push(name);
        }

        let slug = ["connection_", "data_"]
            .iter()
            .find_map(|kind| prefix.strip_prefix(kind))
            .unwrap_or(prefix);
        Self {
            postings,
            tools: weigh_names(&names),
            source_terms: terms(slug)
                .filter(|term| LEXICON.is_subject(term))
                .collect(),
        }
    }

    pub(super) fn postings(&self, term: &str) -> &[Posting] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }

    pub(super) fn tool(&self, tool_index: usize) -> &IndexedTool {
        &self.tools[tool_index]
    }
}

/// A tool's name, as what the tool does and what it does that to.
struct AnalyzedName {
    action: Action,
    /// The distinct subject terms.
    terms: Vec<String>,
}

/// Returns the tool's name, and the weight of every term in its definition.
fn analyze(prefix: &str, definition: &[u8]) -> (AnalyzedName, HashMap<String, f32>) {
    let tool: Value = serde_json::from_slice(definition).unwrap_or_default();
    let text_of = |key: &str| {
        let text = tool[key].as_str().unwrap_or_default();
        &text[..text.floor_char_boundary(MAX_TEXT_LEN)]
    };
    let name = text_of("name").strip_prefix(prefix).unwrap_or_default();
    let description = text_of("description");
    let first_sentence = description.split(['.', '\n']).next().unwrap_or_default();
    let summary = format!("{} {first_sentence}", text_of("title"));
    let arguments = argument_words(&tool["inputSchema"]);

    // In descending order of weight, because a term keeps the first weight that it gets.
    let fields = [
        (name, NAME_WEIGHT),
        (&summary, SUMMARY_WEIGHT),
        (&arguments, ARGUMENTS_WEIGHT),
        (description, DESCRIPTION_WEIGHT),
    ];
    let mut term_weights = HashMap::default();
    for (field, weight) in fields {
        for term in terms(field) {
            term_weights.entry(term).or_insert(weight);
        }
    }
    let name = AnalyzedName {
        action: action_of(name, &summary, &tool["annotations"]),
        terms: name_terms(name),
    };
    (name, term_weights)
}

fn name_terms(name: &str) -> Vec<String> {
    let mut distinct = Vec::new();
    for term in terms(without_hash(name)) {
        if LEXICON.is_subject(&term) && distinct.len() < MAX_NAME_TERMS && !distinct.contains(&term)
        {
            distinct.push(term);
        }
    }
    distinct
}

/// Weighs each term of each name by its inverse frequency among the names.
fn weigh_names(names: &[AnalyzedName]) -> Vec<IndexedTool> {
    let mut frequencies: HashMap<&str, f32> = HashMap::default();
    for term in names.iter().flat_map(|name| &name.terms) {
        *frequencies.entry(term).or_default() += 1.0;
    }
    let weight_of = |term: &String| (1.0 + names.len() as f32 / frequencies[term.as_str()]).ln();
    let tools = names.iter().map(|name| IndexedTool {
        action: name.action,
        name_weights: name.terms.iter().map(weight_of).collect(),
    });
    tools.collect()
}

/// A name that was too long has been truncated and given a hash, which no query could cover.
fn without_hash(name: &str) -> &str {
    let is_hash = |end: &str| end.len() == 6 && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    match name.rsplit_once('_') {
        Some((rest, end)) if is_hash(end) => rest,
        _ => name,
    }
}

/// The names and enum values of the arguments, both at the top level and in `body`.
fn argument_words(schema: &Value) -> String {
    let levels = [
        &schema["properties"],
        &schema["properties"]["body"]["properties"],
    ];
    let arguments = levels
        .into_iter()
        .filter_map(Value::as_object)
        .flatten()
        .take(MAX_ARGUMENTS);
    let mut words = Vec::new();
    for (name, schema) in arguments {
        if let Some(values) = schema["enum"].as_array()
            && values.len() <= MAX_ENUM_VALUES
        {
            words.extend(values.iter().filter_map(Value::as_str));
        }
        words.push(name.as_str());
    }
    words.join(" ")
}

/// A name that is generated from a route has only an HTTP method as its verb, so the summary's verb is used as well.
fn action_of(name: &str, summary: &str, annotations: &Value) -> Action {
    let name_action = terms(name).find_map(|term| LEXICON.verb_action(&term));
    let summary_action = terms(summary)
        .next()
        .and_then(|verb| LEXICON.verb_action(&verb));
    let is_plural = name.ends_with('s') && !name.ends_with("us");
    let is_list = name_action == Some(Action::List)
        || is_plural
        || summary.contains("list")
        || summary_action == Some(Action::List);
    let is_read_only = annotations["readOnlyHint"].as_bool();
    match (is_read_only, name_action.or(summary_action)) {
        (Some(true), _) | (None, Some(Action::Read | Action::List)) if is_list => Action::List,
        (Some(true), _) => Action::Read,
        (Some(false), Some(Action::Read | Action::List)) => Action::Other,
        (_, Some(Action::Other)) => summary_action.unwrap_or(Action::Other),
        (_, action) => action.unwrap_or(Action::Other),
    }
}
