//! Turns a tool's result into leads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::Update;
use crate::config::{FieldName, LeadList};
use crate::json::{Json, ParseError, Tape, truncate};
use crate::mcp::{Content, Output, as_text};

pub struct Found {
    pub leads: Vec<Update>,
    /// The number of items that were skipped because they have no key.
    pub skipped: usize,
}

pub fn leads_of(list: &LeadList, output: &Output) -> Result<Found, String> {
    match output {
        Output::Relayed(result) => leads_of_relayed(list, result),
        Output::Content {
            body: Content::Text(bytes),
            ..
        } => {
            let text = as_text(bytes);
            let mut scratch = Vec::new();
            let body = Tape::parse_lossy(text.as_bytes(), &mut scratch)
                .map_err(|error| parse_error_message(&error))?;
            leads_of_bodies(list, &[body.root()])
        }
        Output::Content {
            body: Content::Notice(notice),
            ..
        } => Err(format!("the tool gave no JSON: {notice}")),
        Output::Content { .. } => Err("the tool's result is not text".into()),
    }
}

fn parse_error_message(error: &ParseError) -> String {
    format!("the tool's result is {error}")
}

/// Reads a remote server's result: its structured content if it has any, and otherwise each text
/// block that contains JSON.
fn leads_of_relayed(list: &LeadList, result: &[u8]) -> Result<Found, String> {
    let mut scratch = Vec::new();
    let result =
        Tape::parse_lossy(result, &mut scratch).map_err(|error| parse_error_message(&error))?;
    if let Some(structured) = result
        .root()
        .get("structuredContent")
        .filter(|content| !content.is_null())
    {
        return leads_of_bodies(list, &[structured]);
    }
    let blocks = result
        .root()
        .get("content")
        .into_iter()
        .flat_map(Json::items);
    // Each text gets its own scratch buffer, because its tape borrows from that buffer.
    let mut texts: Vec<_> = blocks
        .filter_map(|block| Some((block.get("text")?.as_str()?, Vec::new())))
        .collect();
    let tapes: Vec<_> = texts
        .iter_mut()
        .map(|(text, scratch)| Tape::parse_lossy(text.as_bytes(), scratch))
        .collect();
    let bodies: Vec<_> = tapes.iter().flatten().map(Tape::root).collect();
    match tapes.first() {
        Some(Err(error)) if bodies.is_empty() => Err(parse_error_message(error)),
        _ => leads_of_bodies(list, &bodies),
    }
}

fn leads_of_bodies(list: &LeadList, bodies: &[Json<'_>]) -> Result<Found, String> {
    let arrays: Vec<_> = bodies
        .iter()
        .filter_map(|body| resolve_path(*body, &list.items))
        .filter(|items| items.is_array())
        .collect();
    if arrays.is_empty() {
        let keys: Vec<_> = bodies
            .iter()
            .take(1)
            .flat_map(|body| body.members())
            .map(|(key, _)| truncate(key, 60))
            .take(20)
            .collect();
        return Err(format!(
            "`items` is `{}`, where the result has no array; its top-level keys are {keys:?}",
            list.items
        ));
    }
    let mut leads = BTreeMap::new();
    let mut skipped = 0;
    for (index, item) in arrays.into_iter().flat_map(Json::items).enumerate() {
        let number = index + 1;
        let fields = fields_of(list, item);
        let key = fields
            .iter()
            .find(|(name, text)| *name == list.key && !text.trim().is_empty())
            .map(|(_, key)| key.clone());
        let Some(key) = key else {
            if list.skip_keyless {
                skipped += 1;
                continue;
            }
            let hint = "the list's owner can correct its mapping, or set `skip_keyless`";
            return Err(format!(
                "item {number} of the result has no `{}`, which is the key; {hint}",
                list.key
            ));
        };
        let lead = Update::new(&key, fields)
            .map_err(|error| format!("item {number} of the result {error}"))?;
        match leads.entry(lead.key.clone()) {
            Entry::Vacant(slot) => {
                slot.insert(lead);
            }
            // Conflicts between duplicates are not errors here: the first item wins.
            Entry::Occupied(mut first) => {
                first.get_mut().merge(lead);
            }
        }
    }
    Ok(Found {
        leads: leads.into_values().collect(),
        skipped,
    })
}

/// An item's fields by the list's mapping, or all of its members if the list has no mapping.
fn fields_of(list: &LeadList, item: Json<'_>) -> Vec<(FieldName, String)> {
    let mut fields = Vec::new();
    if list.fields.is_empty() {
        for (member, value) in item.members() {
            if let Some(name) = default_field_name(member) {
                fields.push((name, field_text(value)));
            }
        }
    } else {
        for (name, path) in &list.fields {
            if let Some(value) = resolve_path(item, path) {
                fields.push((name.clone(), field_text(value)));
            }
        }
    }
    fields
}

/// A reserved name gets a prefix, so that a vendor's own `status` is not mistaken for the lead's.
fn default_field_name(member: &str) -> Option<FieldName> {
    let name = FieldName::of(member)?;
    if name.is_reserved() {
        FieldName::of(&format!("source_{name}"))
    } else {
        Some(name)
    }
}

/// Resolves a path such as `a.b[0].c`, which may also be written `$.a.b.0.c`. A trailing `[]` or
/// `[*]` means the array itself.
fn resolve_path<'a>(value: Json<'a>, path: &str) -> Option<Json<'a>> {
    let path = path.trim();
    if let Some(member) = value.get(path) {
        return Some(member);
    }
    let mut steps = path
        .trim_start_matches('$')
        .split(['.', '[', ']'])
        .filter(|step| !matches!(*step, "" | "*"));
    steps.try_fold(value, |value, step| {
        value
            .get(step)
            .or_else(|| value.items().nth(step.parse().ok()?))
    })
}

fn field_text(value: Json<'_>) -> String {
    if value.is_null() {
        String::new()
    } else {
        value.text().into_owned()
    }
}
