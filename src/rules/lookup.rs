//! Finds the values that a path names in a call's arguments.

use crate::json::{Json, Kind};
use crate::openapi::may_collide;

#[derive(Clone, Copy)]
pub enum Found<'a> {
    /// Neither a list nor null.
    Value(Json<'a>),
    /// It is absent or null, or a list on the way to it is empty.
    Missing,
    /// The upstream may read something there that the rule cannot: the path ends early, or a key is spelt in another way.
    Unclear,
}

impl<'a> Found<'a> {
    pub fn value(self) -> Option<Json<'a>> {
        match self {
            Self::Value(value) => Some(value),
            Self::Missing | Self::Unclear => None,
        }
    }
}

/// Calls `visit` at least once, and once for each element of each list on the way. A key may have dots of its own.
pub fn for_each_value<'a>(value: Json<'a>, path: &str, visit: &mut impl FnMut(Found<'a>)) {
    match value.kind() {
        Kind::Null | Kind::Array { len: 0, .. } => visit(Found::Missing),
        Kind::Array { .. } => value
            .items()
            .for_each(|item| for_each_value(item, path, visit)),
        _ if path.is_empty() => visit(Found::Value(value)),
        Kind::Object { .. } => for_each_in_object(value, path, visit),
        _ => visit(Found::Unclear),
    }
}

fn for_each_in_object<'a>(object: Json<'a>, path: &str, visit: &mut impl FnMut(Found<'a>)) {
    let mut is_there = false;
    for (key, member) in object
        .members()
        .filter(|(key, _)| !starts_differently(key, path))
    {
        match after_key(path, key) {
            Some(rest) => for_each_value(member, rest, visit),
            None if may_collide(key, path) => visit(Found::Unclear),
            None => continue,
        }
        is_there = true;
    }
    if !is_there {
        visit(Found::Missing);
    }
}

/// It rules out most keys in a few instructions.
fn starts_differently(key: &str, path: &str) -> bool {
    let first_letter = |text: &str| {
        text.bytes()
            .next()
            .map(|byte| byte | 0x20)
            .filter(u8::is_ascii_lowercase)
    };
    matches!((first_letter(key), first_letter(path)), (Some(one), Some(other)) if one != other)
}

/// The rest of `path`, if that starts with `key`.
pub fn after_key<'a>(path: &'a str, key: &str) -> Option<&'a str> {
    match path.strip_prefix(key)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    }
}
