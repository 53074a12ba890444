//! Describes JSON in a given number of bytes: by a shortened copy that is still JSON, and by its shape.

use serde_json::{Map, Value};

use crate::json::{Json, Kind, escaped_len};

/// The least that a member of a shortened object gets, with its key.
const MIN_MEMBER_LEN: usize = 48;
const MAX_SHAPE_DEPTH: usize = 6;
/// How many values at one place a shape is read from.
const MAX_SAMPLES: usize = 50;
const MAX_SHAPE_KEYS: usize = 100;

/// The length of `value` as JSON. `None` if that is more than `limit`.
pub fn len_within(value: Json<'_>, limit: usize) -> Option<usize> {
    let mut len = match value.kind() {
        Kind::String(text) => return text_len_within(text, limit),
        Kind::Array { .. } | Kind::Object { .. } => 2,
        _ => value.scalar_text().unwrap_or("null").len(),
    };
    for item in value.items() {
        len += 1 + len_within(item, limit.checked_sub(len)?)?;
    }
    for (key, member) in value.members() {
        len += 2 + text_len_within(key, limit)?;
        len += len_within(member, limit.checked_sub(len)?)?;
    }
    (len <= limit).then_some(len)
}

fn text_len_within(text: &str, limit: usize) -> Option<usize> {
    let len = (text.len() <= limit).then(|| 2 + escaped_len(text.as_bytes()));
    len.filter(|len| *len <= limit)
}

/// A start of `text` that takes at most `limit` bytes in a JSON string, and ends between characters.
pub fn start_within(text: &str, limit: usize) -> &str {
    let mut start = &text[..text.floor_char_boundary(limit)];
    loop {
        let len = escaped_len(start.as_bytes());
        if len <= limit {
            return start;
        }
        start = &start[..start.floor_char_boundary(start.len() * limit / len)];
    }
}

/// Lists lose their last items, texts their ends, and objects their last members.
pub fn shorten(value: Json<'_>, limit: usize) -> Value {
    if len_within(value, limit).is_some() {
        return value.to_value();
    }
    match value.kind() {
        Kind::Array { .. } => shorten_list(value, limit),
        Kind::Object { .. } => shorten_object(value, limit),
        _ => format!(
            "{}…",
            start_within(
                value.scalar_text().unwrap_or_default(),
                limit.saturating_sub(5)
            )
        )
        .into(),
    }
}

fn shorten_list(list: Json<'_>, limit: usize) -> Value {
    let mut room = limit.saturating_sub(2);
    let mut items = Vec::new();
    for item in list.items() {
        let Some(len) = len_within(item, room) else {
            if items.is_empty() && room >= MIN_MEMBER_LEN {
                items.push(shorten(item, room));
            }
            break;
        };
        room = room.saturating_sub(len + 1);
        items.push(item.to_value());
    }
    items.into()
}

/// Small members stay whole, so that a `total` or a cursor is seen behind a long list. The large ones share the rest.
fn shorten_object(object: Json<'_>, limit: usize) -> Value {
    let room = limit.saturating_sub(2);
    let members = Vec::from_iter(object.members().take(room / MIN_MEMBER_LEN));
    let even_share = room / members.len().max(1);
    let key_len = |key: &str| 4 + escaped_len(key.as_bytes());
    let small_len = |(key, member): &(&str, Json<'_>)| {
        Some(key_len(key) + len_within(*member, even_share.checked_sub(key_len(key))?)?)
    };
    let small_lens = Vec::from_iter(members.iter().filter_map(small_len));
    let large_share =
        (room - small_lens.iter().sum::<usize>()) / (members.len() - small_lens.len()).max(1);
    let mut shortened = Map::new();
    for (key, member) in members {
        let share = large_share.max(even_share).saturating_sub(key_len(key));
        if share >= 8 {
            shortened.insert(key.to_owned(), shorten(member, share));
        }
    }
    shortened.into()
}

/// Such as `{total: number, items: {id: number, tags: string[]}[2000]}`, as deep as `limit` allows.
pub fn shape(value: Json<'_>, limit: usize) -> String {
    let mut shape = String::new();
    for depth in 0..=MAX_SHAPE_DEPTH {
        let deeper = shape_of_all(&[value], depth);
        if escaped_len(deeper.as_bytes()) > limit || deeper == shape {
            break;
        }
        shape = deeper;
    }
    shape
}

fn shape_of_all(values: &[Json<'_>], depth: usize) -> String {
    let mut forms: Vec<String> = Vec::new();
    let mut kinds = Vec::new();
    for value in values {
        let kind = std::mem::discriminant(&value.kind());
        if kinds.contains(&kind) {
            continue;
        }
        kinds.push(kind);
        forms.push(match value.kind() {
            Kind::Null => "null".into(),
            Kind::Bool(_) => "boolean".into(),
            Kind::Number(_) => "number".into(),
            Kind::String(_) => "string".into(),
            Kind::Array { len, .. } if values.len() == 1 => {
                format!("{}[{len}]", shape_of_items(values, depth))
            }
            Kind::Array { .. } => format!("{}[]", shape_of_items(values, depth)),
            Kind::Object { .. } if depth == 0 => "object".into(),
            Kind::Object { .. } => shape_of_objects(values, depth - 1),
        });
    }
    forms.join("|")
}

fn shape_of_items(lists: &[Json<'_>], depth: usize) -> String {
    let items = Vec::from_iter(lists.iter().flat_map(|list| list.items()).take(MAX_SAMPLES));
    let shape = shape_of_all(&items, depth);
    let is_union = items.iter().any(|item| {
        std::mem::discriminant(&item.kind()) != std::mem::discriminant(&items[0].kind())
    });
    if is_union {
        format!("({shape})")
    } else {
        shape
    }
}

fn shape_of_objects(objects: &[Json<'_>], depth: usize) -> String {
    let mut by_key: Vec<(&str, Vec<Json<'_>>)> = Vec::new();
    let mut has_more = false;
    for (key, member) in objects
        .iter()
        .flat_map(|object| object.members().take(MAX_SHAPE_KEYS + 1))
    {
        match by_key.iter().position(|(known, _)| *known == key) {
            Some(index) => by_key[index].1.push(member),
            None if by_key.len() < MAX_SHAPE_KEYS => by_key.push((key, vec![member])),
            None => has_more = true,
        }
    }
    let mut members = Vec::from_iter(
        by_key
            .iter()
            .map(|(key, values)| format!("{key}: {}", shape_of_all(values, depth))),
    );
    members.extend(has_more.then(|| "…".to_owned()));
    format!("{{{}}}", members.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::Tape;

    #[test]
    fn a_shortened_value_fits_and_keeps_its_small_members() {
        let items = Vec::from_iter(
            (0..500).map(|id| json!({"id": id, "note": "\"é\n".repeat(id), "tags": ["a", null]})),
        );
        let value = json!({"items": items, "text": "\u{1}".repeat(9_000), "total": 500});
        let tape = Tape::from_value(&value);
        for limit in (200..9_000).step_by(97) {
            let shortened = shorten(tape.root(), limit);
            assert!(shortened.to_string().len() <= limit, "{limit}");
            assert_eq!(shortened["total"], 500);
        }
        assert_eq!(
            shape(tape.root(), 200),
            "{items: {id: number, note: string, tags: (string|null)[]}[500], text: string, total: number}"
        );
        assert_eq!(
            shape(tape.root(), 60),
            "{items: object[500], text: string, total: number}"
        );
    }
}
