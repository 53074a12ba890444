//! Turns a tool's result into leads.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::Update;
use crate::config::{FieldName, LeadList};
use crate::json::{Json, ParseError, Tape, truncate};
use crate::mcp::{Content, Output, as_text};

pub struct Found {
    pub leads: Vec<Update>,
    /// Items that were left out for having no key.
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
                .map_err(|error| unreadable(&error))?;
            map(list, &[body.root()])
        }
        Output::Content {
            body: Content::Notice(notice),
            ..
        } => Err(format!("the tool gave no JSON: {notice}")),
        Output::Content { .. } => Err("the tool's result is not text".into()),
    }
}

fn unreadable(error: &ParseError) -> String {
    format!("the tool's result is {error}")
}

/// Its structured content is read if it has any, and otherwise each block of JSON text.
fn leads_of_relayed(list: &LeadList, result: &[u8]) -> Result<Found, String> {
    let mut scratch = Vec::new();
    let result = Tape::parse_lossy(result, &mut scratch).map_err(|error| unreadable(&error))?;
    if let Some(structured) = result
        .root()
        .get("structuredContent")
        .filter(|content| !content.is_null())
    {
        return map(list, &[structured]);
    }
    let blocks = result
        .root()
        .get("content")
        .into_iter()
        .flat_map(Json::items);
    let mut texts: Vec<_> = blocks
        .filter_map(|block| Some((block.get("text")?.as_str()?, Vec::new())))
        .collect();
    let tapes: Vec<_> = texts
        .iter_mut()
        .map(|(text, scratch)| Tape::parse_lossy(text.as_bytes(), scratch))
        .collect();
    let bodies: Vec<_> = tapes.iter().flatten().map(Tape::root).collect();
    match tapes.first() {
        Some(Err(error)) if bodies.is_empty() => Err(unreadable(error)),
        _ => map(list, &bodies),
    }
}

fn map(list: &LeadList, bodies: &[Json<'_>]) -> Result<Found, String> {
    let arrays: Vec<_> = bodies
        .iter()
        .filter_map(|body| follow(*body, &list.items))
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
    let (mut leads, mut skipped) = (BTreeMap::new(), 0);
    for (index, item) in arrays.into_iter().flat_map(Json::items).enumerate() {
        let fields: Vec<_> = if list.fields.is_empty() {
            item.members()
                .filter_map(|(name, value)| Some((unmapped(name)?, text(value))))
                .collect()
        } else {
            list.fields
                .iter()
                .filter_map(|(name, path)| Some((name.clone(), text(follow(item, path)?))))
                .collect()
        };
        let key = fields
            .iter()
            .find(|(name, text)| *name == list.key && !text.trim().is_empty())
            .map(|(_, key)| key.clone());
        let key = match key {
            Some(key) => key,
            None if list.skip_keyless => {
                skipped += 1;
                continue;
            }
            None => {
                let hint = "the list's owner can correct its mapping, or set `skip_keyless`";
                return Err(format!(
                    "item {} of the result has no `{}`, which is the key; {hint}",
                    index + 1,
                    list.key
                ));
            }
        };
        let lead = Update::new(&key, fields)
            .map_err(|fault| format!("item {} of the result {fault}", index + 1))?;
        match leads.entry(lead.key.clone()) {
            Entry::Vacant(place) => drop(place.insert(lead)),
            Entry::Occupied(mut first) => drop(first.get_mut().absorb(lead)),
        }
    }
    Ok(Found {
        leads: leads.into_values().collect(),
        skipped,
    })
}

/// A vendor's own `status` must not pass for the lead's.
fn unmapped(member: &str) -> Option<FieldName> {
    let name = FieldName::of(member)?;
    if name.is_reserved() {
        FieldName::of(&format!("source_{name}"))
    } else {
        Some(name)
    }
}

/// `a.b[0].c`, which may also be spelled `$.a.b.0.c`. A `[]` or `[*]` at the end stands for the array itself.
fn follow<'a>(value: Json<'a>, path: &str) -> Option<Json<'a>> {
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

fn text(value: Json<'_>) -> String {
    if value.is_null() {
        String::new()
    } else {
        value.text().into_owned()
    }
}
