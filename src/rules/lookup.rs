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

/// A call's arguments, with the schema of its tool.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub root: Json<'a>,
    pub schema: &'a [u8],
}

impl<'a> Arguments<'a> {
    /// Calls `visit` at least once, and once for each element of each list on the way.
    pub fn for_each_value(self, path: &str, visit: &mut impl FnMut(Found<'a>)) {
        self.for_each_in(self.root, path, visit);
    }

    fn for_each_in(self, value: Json<'a>, path: &str, visit: &mut impl FnMut(Found<'a>)) {
        match value.kind() {
            Kind::Null | Kind::Array { len: 0, .. } => visit(Found::Missing),
            Kind::Array { .. } => value
                .items()
                .for_each(|item| self.for_each_in(item, path, visit)),
            _ if path.is_empty() => visit(Found::Value(value)),
            Kind::Object { .. } => self.for_each_in_object(value, path, visit),
            _ => visit(Found::Unclear),
        }
    }

    fn for_each_in_object(self, object: Json<'a>, path: &str, visit: &mut impl FnMut(Found<'a>)) {
        let dot = path.bytes().position(|byte| byte == b'.');
        let (first_key, rest) = dot.map_or((path, ""), |dot| (&path[..dot], &path[dot + 1..]));
        let mut is_there = false;
        for (key, member) in object
            .members()
            .filter(|(key, _)| !starts_differently(key, path))
        {
            if key == first_key {
                self.for_each_in(member, rest, visit);
            } else if let Some(rest) = after_key(path, key).filter(|_| self.is_declared(key)) {
                self.for_each_in(member, rest, visit);
            } else if may_collide(key, path) {
                visit(Found::Unclear);
            } else {
                continue;
            }
            is_there = true;
        }
        if !is_there {
            visit(Found::Missing);
        }
    }

    /// A key with dots of its own that the schema does not declare may be ignored upstream, and so hide that a value is missing.
    #[cold]
    fn is_declared(self, key: &str) -> bool {
        memchr::memmem::find(self.schema, format!(r#""{key}":"#).as_bytes()).is_some()
    }
}

/// It rules out most keys in a few instructions, by their first three letters.
#[inline]
fn starts_differently(key: &str, path: &str) -> bool {
    for (one, other) in std::iter::zip(key.bytes(), path.bytes()).take(3) {
        if !one.is_ascii_alphabetic() || !other.is_ascii_alphabetic() {
            return false;
        }
        if one | 0x20 != other | 0x20 {
            return true;
        }
    }
    false
}

/// The rest of `path`, if that starts with `key`.
pub fn after_key<'a>(path: &'a str, key: &str) -> Option<&'a str> {
    match path.strip_prefix(key)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    }
}
