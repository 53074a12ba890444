//! Reads a part of a large result: a page, some fields, or what a search finds.

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value, json};

use super::WholeResult;
use super::preview::{len_within, shorten, start_within};
use crate::json::{Json, Kind, Tape, member_path, nearest, truncate};
use crate::openapi::Selection;

const DEFAULT_ITEMS: usize = 20;
const DEFAULT_TEXT_LEN: usize = 16 << 10;
/// How much of a text is shown on each side of a match.
const CONTEXT_LEN: usize = 120;
const SHORTENED: &str =
    "An entry was too large, and is shortened. Read it by its `path`, or pick `fields`.";

/// What is asked for.
pub struct Part<'a> {
    /// Such as `items[3].body`. Empty for the whole.
    pub path: &'a str,
    pub fields: &'a [String],
    pub search: Option<&'a str>,
    /// In entries, or in the bytes of a text.
    pub offset: usize,
    pub limit: Option<usize>,
    /// The most bytes that the entries may take.
    pub room: usize,
}

impl Part<'_> {
    /// An error is a message for the model.
    pub fn of(&self, result: &WholeResult) -> Result<Value, String> {
        let WholeResult::Text(text) = result else {
            return Err(
                "this result is binary; agnt_files_upload saves it as a file, given `result_id`"
                    .into(),
            );
        };
        let search = self.search.filter(|search| !search.is_empty());
        let search = search.map(|search| {
            RegexBuilder::new(&regex::escape(search))
                .case_insensitive(true)
                .build()
        });
        let search = search.transpose().map_err(|_| "`search` is too long")?;
        let mut scratch = Vec::new();
        let Ok(tape) = Tape::parse_lossy(text.as_bytes(), &mut scratch) else {
            if !self.path.is_empty() || !self.fields.is_empty() {
                return Err(
                    "this result is text and not JSON, so it has no `path` and no `fields`".into(),
                );
            }
            return Ok(self.of_text(text, search.as_ref()));
        };
        let value = value_at(tape.root(), self.path)?;
        let selection = Selection::new(self.fields);
        match (value.kind(), &search) {
            (Kind::String(text), search) => Ok(self.of_text(text, search.as_ref())),
            (Kind::Array { .. } | Kind::Object { .. }, Some(search)) => {
                self.of_matches(value, search, selection.as_ref())
            }
            (Kind::Array { .. }, None) => self.of_list(value, selection.as_ref()),
            (Kind::Object { .. }, None) => {
                with_fields(value, selection.as_ref(), |picked| self.of_object(picked))
            }
            _ => Ok(json!({"value": value.to_value()})),
        }
    }

    fn page_len(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_ITEMS)
    }

    /// As many of `entries`, which start at the offset, as fit. Each has the length of its label. Also returns what is said of the page.
    fn page<'a>(
        &self,
        entries: impl Iterator<Item = (usize, Json<'a>)>,
        total: usize,
    ) -> (Vec<Value>, Value) {
        let mut room = self.room;
        let mut values = Vec::new();
        let mut about = json!({ "total": total });
        for (label_len, entry) in entries {
            let left = room.saturating_sub(label_len + 24);
            let Some(len) = len_within(entry, left) else {
                if values.is_empty() {
                    values.push(shorten(entry, left));
                    about["note"] = SHORTENED.into();
                }
                break;
            };
            room = left - len;
            values.push(entry.to_value());
        }
        let end = self.offset.saturating_add(values.len());
        about["next_offset"] = (end < total).then_some(end).into();
        (values, about)
    }

    fn of_list(&self, list: Json<'_>, selection: Option<&Selection>) -> Result<Value, String> {
        let page_of = |list: Json<'_>| {
            let items = list.items().skip(self.offset).take(self.page_len());
            let (items, mut page) = self.page(items.map(|item| (0, item)), list.items().count());
            page["items"] = items.into();
            page
        };
        with_fields(list, selection, page_of)
    }

    fn of_object(&self, object: Json<'_>) -> Value {
        let members = || {
            object
                .members()
                .skip(self.offset)
                .take(self.limit.unwrap_or(usize::MAX))
        };
        let entries = members().map(|(key, member)| (key.len(), member));
        let (values, mut page) = self.page(entries, object.members().count());
        let keys = members().map(|(key, _)| truncate(key, self.room / 8).into_owned());
        page["value"] = Map::from_iter(keys.zip(values)).into();
        page
    }

    fn of_matches(
        &self,
        value: Json<'_>,
        search: &Regex,
        selection: Option<&Selection>,
    ) -> Result<Value, String> {
        let mut wanted = Vec::new();
        let mut total = 0_usize;
        for_each_match(
            value,
            &|| self.path.to_owned(),
            search,
            &mut |path, found| {
                if total
                    .checked_sub(self.offset)
                    .is_some_and(|index| index < self.page_len())
                {
                    wanted.push((truncate(&path(), self.room / 8).into_owned(), found));
                }
                total += 1;
            },
        );
        // A match that has none of the fields is still shown.
        let picked = wanted.iter().map(|(_, found)| {
            with_fields(*found, selection.filter(|_| found.is_object()), |picked| {
                picked.to_value()
            })
        });
        let picked = Vec::from_iter(picked.map(|picked| picked.unwrap_or_else(|_| json!({}))));
        let tapes = Vec::from_iter(picked.iter().map(Tape::from_value));
        let entries = wanted
            .iter()
            .zip(&tapes)
            .map(|((path, _), tape)| (path.len(), tape.root()));
        let (values, mut page) = self.page(entries, total);
        page["matches"] = wanted
            .iter()
            .zip(values)
            .map(|((path, _), value)| json!({"path": path, "value": value}))
            .collect();
        Ok(page)
    }

    fn of_text(&self, text: &str, search: Option<&Regex>) -> Value {
        let start = text.floor_char_boundary(self.offset);
        let Some(search) = search else {
            let len = self.limit.unwrap_or(DEFAULT_TEXT_LEN).max(6);
            let part = start_within(
                &text[start..text.floor_char_boundary(start.saturating_add(len))],
                self.room,
            );
            let end = start + part.len();
            return json!({"size": text.len(), "next_offset": (end < text.len()).then_some(end), "text": part});
        };
        let mut found = search
            .find_iter(&text[start..])
            .map(|found| start + found.start());
        let count = self.page_len().min(self.room / (3 * CONTEXT_LEN)).max(1);
        let in_context = |at: usize| {
            let from = text.floor_char_boundary(at.saturating_sub(CONTEXT_LEN));
            json!({"offset": from, "text": start_within(&text[from..], 2 * CONTEXT_LEN + 60)})
        };
        let matches = Value::from_iter(found.by_ref().take(count).map(in_context));
        json!({"total": search.find_iter(text).count(), "next_offset": found.next(), "matches": matches})
    }
}

fn with_fields<T>(
    value: Json<'_>,
    selection: Option<&Selection>,
    read: impl FnOnce(Json<'_>) -> T,
) -> Result<T, String> {
    let Some(selection) = selection else {
        return Ok(read(value));
    };
    let picked = selection.apply_to(value).map_err(|error| match error {
        crate::openapi::SelectError::NoMatch(fields) => {
            format!("`fields` matches nothing. There are: {}", fields.join(", "))
        }
        crate::openapi::SelectError::Unreadable => "`fields` needs an object or a list".into(),
    })?;
    let mut scratch = Vec::new();
    let tape = Tape::parse(picked.as_bytes(), &mut scratch).map_err(|error| error.to_string())?;
    Ok(read(tape.root()))
}

fn contains(value: Json<'_>, search: &Regex) -> bool {
    value
        .scalar_text()
        .is_some_and(|text| search.is_match(text))
        || value.items().any(|item| contains(item, search))
        || value.members().any(|(_, member)| contains(member, search))
}

type LazyPath<'a> = &'a dyn Fn() -> String;

/// A match is the whole item of the outermost list that it is in, or else a single value.
fn for_each_match<'a>(
    value: Json<'a>,
    path: LazyPath<'_>,
    search: &Regex,
    visit: &mut dyn FnMut(LazyPath<'_>, Json<'a>),
) {
    if value
        .scalar_text()
        .is_some_and(|text| search.is_match(text))
    {
        visit(path, value);
    }
    for (index, item) in value
        .items()
        .enumerate()
        .filter(|(_, item)| contains(*item, search))
    {
        visit(&|| format!("{}[{index}]", path()), item);
    }
    for (key, member) in value.members() {
        for_each_match(member, &|| member_path(&path(), key), search, visit);
    }
}

fn value_at<'a>(root: Json<'a>, path: &str) -> Result<Json<'a>, String> {
    let mut value = root;
    let mut rest = path.trim().trim_start_matches('$');
    loop {
        rest = rest.trim_start_matches(['.', '[', ']']);
        if rest.is_empty() {
            return Ok(value);
        }
        let (step, after) = rest.split_at(rest.find(['.', '[', ']']).unwrap_or(rest.len()));
        let is_whole_key = |after: &&str| after.is_empty() || after.starts_with(['.', '[']);
        // A key may have dots of its own.
        let by_key = value.members().find_map(|(key, member)| {
            Some((
                member,
                rest.strip_prefix(key)
                    .filter(|after| !key.is_empty() && is_whole_key(after))?,
            ))
        });
        let by_index = || Some((value.items().nth(step.parse().ok()?)?, after));
        (value, rest) = by_key
            .or_else(by_index)
            .ok_or_else(|| missing(value, step))?;
    }
}

fn missing(parent: Json<'_>, step: &str) -> String {
    let hint = match parent.kind() {
        Kind::Array { len, .. } => {
            format!("; that is a list of {len}, so give an index such as [0], or use `fields`")
        }
        _ => {
            let keys = parent
                .members()
                .map(|(key, _)| key)
                .filter(|key| key.len() <= 200)
                .take(1_000);
            nearest(step, keys)
                .map(|key| format!("; the nearest is `{key}`"))
                .unwrap_or_default()
        }
    };
    format!("`path` leads to nothing at `{}`{hint}", truncate(step, 80))
}
