//! The names that only toolgate may set in a request: those that an override fixes, and those of credentials.

use std::sync::Arc;

use super::Location;
use crate::json::truncate;

/// Each name has the location in which toolgate sets it, if the name is a parameter's.
#[derive(Debug, Default, Clone)]
pub struct ReservedNames(Vec<(Arc<str>, Option<Location>)>);

impl ReservedNames {
    pub fn of<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        Self(names.map(|name| (name.as_str().into(), None)).collect())
    }

    pub fn add(&mut self, name: &str, location: Option<Location>) {
        self.0.push((name.into(), location));
    }

    pub fn has(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|(reserved, _)| may_collide(reserved, name))
    }

    /// Checks a name that an argument puts in the request. The spec declares that argument as `declared`.
    ///
    /// A parameter that the spec declares stays an argument when the same name is fixed in another location.
    pub fn check(
        &self,
        name: &str,
        declared: &str,
        location: Option<Location>,
    ) -> Result<(), String> {
        let forbids = |(reserved, reserved_location): &(Arc<str>, Option<Location>)| {
            let is_same_location = reserved_location.is_some() && *reserved_location == location;
            if name == declared {
                return is_same_location && is_within(name, reserved) && is_within(reserved, name);
            }
            may_collide(reserved, name) && (is_same_location || !is_within(declared, reserved))
        };
        if self.0.iter().any(forbids) {
            Err(reserved_name_error(name))
        } else {
            Ok(())
        }
    }

    /// Runs [`Self::check`] on each name in encoded `name=value` pairs.
    pub fn check_pairs(
        &self,
        pairs: &str,
        declared: &str,
        location: Option<Location>,
    ) -> Result<(), String> {
        if self.0.is_empty() {
            return Ok(());
        }
        pair_names(pairs).try_for_each(|name| self.check(&name, declared, location))
    }
}

pub fn pair_names(pairs: &str) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
    let names = pairs
        .split(['&', ';'])
        .filter_map(|pair| pair.split('=').next())
        .filter(|name| !name.is_empty());
    names.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy())
}

/// Rejects a key that some server would confuse with `fixed`. The key `fixed` itself is allowed, because toolgate
/// overwrites its value.
pub fn refuse_other_spellings<'a>(
    mut keys: impl Iterator<Item = &'a str>,
    fixed: &str,
) -> Result<(), String> {
    match keys.find(|key| *key != fixed && may_collide(key, fixed)) {
        Some(key) => Err(reserved_name_error(key)),
        None => Ok(()),
    }
}

pub fn reserved_name_error(name: &str) -> String {
    format!(
        "`{}` is set by the gateway, and no argument can set it; leave it out",
        truncate(name, 80)
    )
}

/// Whether some server would let a value under one name replace or extend that under the other.
#[inline]
pub fn may_collide(one: &str, other: &str) -> bool {
    !starts_differently(one, other) && (is_within(one, other) || is_within(other, one))
}

/// Whether two names differ within their first two letters. It rules out most collisions in a few instructions.
#[inline]
pub fn starts_differently(one: &str, other: &str) -> bool {
    let letter = |name: &str, index: usize| {
        let lowercase = name.as_bytes().get(index)? | 0x20;
        lowercase.is_ascii_lowercase().then_some(lowercase)
    };
    for index in 0..2 {
        match (letter(one, index), letter(other, index)) {
            (Some(one), Some(other)) if one == other => {}
            (Some(_), Some(_)) => return true,
            _ => return false,
        }
    }
    false
}

/// Whether `name` is `outer` or a part of it, as `a[b]` and `a.b` are of `a`.
///
/// Go and ASP.NET ignore the letter case of a name, and PHP reads its dots and spaces as underscores.
pub(super) fn is_within(name: &str, outer: &str) -> bool {
    fn normalize(name: &str) -> impl Iterator<Item = char> {
        name.trim()
            .chars()
            .filter(|letter| *letter != ']')
            .flat_map(char::to_uppercase)
            .flat_map(char::to_lowercase)
    }
    // Most names differ within their leading letters and digits, which need no normalizing.
    for (index, one) in name.bytes().enumerate() {
        match outer.as_bytes().get(index) {
            Some(other) if one.is_ascii_alphanumeric() && other.is_ascii_alphanumeric() => {
                if !one.eq_ignore_ascii_case(other) {
                    return false;
                }
            }
            _ => break,
        }
    }
    let is_separator = |letter| matches!(letter, '[' | '.' | '_' | ' ');
    let mut rest = normalize(name);
    for expected in normalize(outer) {
        let Some(letter) = rest.next() else {
            return false;
        };
        let is_match = letter == expected || (is_separator(letter) && is_separator(expected));
        if !is_match {
            return false;
        }
    }
    matches!(rest.next(), None | Some('[' | '.' | '\0'))
}
