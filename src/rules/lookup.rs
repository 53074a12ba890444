//! Finds the values that a path names in a call's arguments.

use crate::json::{Json, Kind};
use crate::openapi::{may_collide, starts_differently};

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
        let mut is_there = false;
        for (key, member) in object.members() {
            if starts_differently(key, path) {
                continue;
            }
            if let Some(rest) = after_key(path, key).filter(|_| self.is_read_upstream(key)) {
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
    #[inline]
    fn is_read_upstream(self, key: &str) -> bool {
        key.bytes().all(|byte| byte != b'.') || self.is_declared(key)
    }

    #[cold]
    fn is_declared(self, key: &str) -> bool {
        memchr::memmem::find(self.schema, format!(r#""{key}":"#).as_bytes()).is_some()
    }
}

/// The rest of `path`, if that starts with `key`.
#[inline]
pub fn after_key<'a>(path: &'a str, key: &str) -> Option<&'a str> {
    match path.strip_prefix(key)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    }
}
