//! The words of one toolset's tools, inverted.

use foldhash::HashMap;
use serde_json::Value;

use super::lexicon::{Action, LEXICON, terms};

/// What a word counts for, by the best place where it stands.
const IN_NAME: f32 = 1.0;
const IN_SUMMARY: f32 = 0.7;
const IN_DESCRIPTION: f32 = 0.25;
const IN_ARGUMENTS: f32 = 0.3;
const MAX_TEXT_LEN: usize = 1_000;
const MAX_ARGUMENTS: usize = 200;

pub struct Index {
    postings: HashMap<Box<str>, Vec<Posting>>,
    entries: Vec<Entry>,
    /// The words of the source's slug.
    pub(super) source: Vec<String>,
}

pub(super) struct Posting {
    place: u32,
    pub weight: f32,
    /// The word's bit among those of the tool's name, or 0.
    pub in_name: u32,
}

impl Posting {
    pub fn place(&self) -> usize {
        self.place as usize
    }
}

pub(super) struct Entry {
    pub action: Action,
    /// How much each word of the name says, by its bit. A word that most of the toolset's names have says little.
    name: Box<[f32]>,
}

impl Entry {
    /// From 0 to 1.
    pub fn coverage(&self, covered: u32) -> f32 {
        let found = self
            .name
            .iter()
            .enumerate()
            .filter(|(bit, _)| covered >> bit & 1 == 1)
            .map(|(_, share)| share);
        (found.sum::<f32>() / self.name.iter().sum::<f32>().max(f32::EPSILON)).min(1.0)
    }
}

impl Index {
    /// `definitions` are entries of `tools/list`, whose names start with `prefix`.
    pub fn new<'a>(prefix: &str, definitions: impl Iterator<Item = &'a [u8]>) -> Self {
        let slug = ["connection_", "data_"]
            .iter()
            .find_map(|family| prefix.strip_prefix(family))
            .unwrap_or(prefix);
        let (mut postings, mut names) = (HashMap::<Box<str>, Vec<_>>::default(), Vec::new());
        for (place, definition) in (0..).zip(definitions) {
            let tool: Value = serde_json::from_slice(definition).unwrap_or_default();
            let text = |key: &str| {
                tool[key]
                    .as_str()
                    .map_or("", |text| &text[..text.floor_char_boundary(MAX_TEXT_LEN)])
            };
            let (name, description) = (
                text("name").strip_prefix(prefix).unwrap_or_default(),
                text("description"),
            );
            let summary = format!(
                "{} {}",
                text("title"),
                description.split(['.', '\n']).next().unwrap_or_default()
            );

            let mut subject: Vec<String> = Vec::new();
            for term in terms(without_hash(name)).filter(|term| LEXICON.is_subject(term)) {
                subject.extend((subject.len() < 32 && !subject.contains(&term)).then_some(term));
            }
            let mut weights: HashMap<String, f32> = HashMap::default();
            let arguments = argument_names(&tool["inputSchema"]);
            let fields = [
                (name, IN_NAME),
                (&summary, IN_SUMMARY),
                (&arguments, IN_ARGUMENTS),
                (description, IN_DESCRIPTION),
            ];
            for (field, weight) in fields {
                terms(field).for_each(|term| _ = weights.entry(term).or_insert(weight));
            }
            for (term, weight) in weights {
                let in_name = subject
                    .iter()
                    .position(|word| *word == term)
                    .map_or(0, |bit| 1 << bit);
                postings.entry(term.into()).or_default().push(Posting {
                    place,
                    weight,
                    in_name,
                });
            }
            names.push((subject, action_of(name, &summary, &tool["annotations"])));
        }

        let mut counts: HashMap<&str, f32> = HashMap::default();
        names
            .iter()
            .flat_map(|(subject, _)| subject)
            .for_each(|term| *counts.entry(term).or_default() += 1.0);
        let says = |term: &String| (1.0 + names.len() as f32 / counts[term.as_str()]).ln();
        let entries = names.iter().map(|(subject, action)| Entry {
            action: *action,
            name: subject.iter().map(says).collect(),
        });
        Self {
            postings,
            entries: entries.collect(),
            source: terms(slug)
                .filter(|term| LEXICON.is_subject(term))
                .collect(),
        }
    }

    pub(super) fn postings(&self, term: &str) -> &[Posting] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }

    pub(super) fn entry(&self, place: usize) -> &Entry {
        &self.entries[place]
    }
}

/// A name that was too long ends in a part of a word and a hash, which no request could account for.
fn without_hash(name: &str) -> &str {
    let is_hash = |end: &str| end.len() == 6 && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    match name.rsplit_once('_') {
        Some((rest, end)) if is_hash(end) => rest,
        _ => name,
    }
}

/// Those at the top and in `body`, with the choices that they offer.
fn argument_names(schema: &Value) -> String {
    let levels = [
        &schema["properties"],
        &schema["properties"]["body"]["properties"],
    ];
    let arguments = levels
        .into_iter()
        .filter_map(Value::as_object)
        .flatten()
        .take(MAX_ARGUMENTS);
    let words = arguments.flat_map(|(name, schema)| {
        let choices = schema["enum"]
            .as_array()
            .filter(|choices| choices.len() <= 12);
        choices
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .chain([name.as_str()])
    });
    words.collect::<Vec<_>>().join(" ")
}

/// A name that is made from a route says only `get` or `post`, and the summary then says more.
fn action_of(name: &str, summary: &str, hints: &Value) -> Action {
    let named = terms(name).find_map(|term| LEXICON.plain_action(&term));
    let told = terms(summary)
        .next()
        .and_then(|verb| LEXICON.plain_action(&verb));
    let is_list = named == Some(Action::List)
        || (name.ends_with('s') && !name.ends_with("us"))
        || summary.contains("list")
        || told == Some(Action::List);
    match (hints["readOnlyHint"].as_bool(), named.or(told)) {
        (Some(true), _) | (None, Some(Action::Read | Action::List)) if is_list => Action::List,
        (Some(true), _) => Action::Read,
        (Some(false), Some(Action::Read | Action::List)) => Action::Other,
        (_, Some(Action::Other)) => told.unwrap_or(Action::Other),
        (_, action) => action.unwrap_or(Action::Other),
    }
}
