//! The names that only toolgate may set in a request: those that an override fixes, and those of credentials.

use std::sync::Arc;

use super::Location;
use crate::json::truncate;

/// Each with the part of the request in which toolgate sets it, if that is a parameter.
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
    /// A parameter that the spec declares stays an argument when the same name is fixed in another part.
    pub fn check(
        &self,
        name: &str,
        declared: &str,
        location: Option<Location>,
    ) -> Result<(), String> {
        let forbids = |(reserved, place): &(Arc<str>, Option<Location>)| {
            let is_same_part = place.is_some() && *place == location;
            if name == declared {
                return is_same_part && is_within(name, reserved) && is_within(reserved, name);
            }
            may_collide(reserved, name) && (is_same_part || !is_within(declared, reserved))
        };
        if self.0.iter().any(forbids) {
            Err(refusal(name))
        } else {
            Ok(())
        }
    }

    /// The same, for each name in encoded `name=value` pairs.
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

/// For the keys of an object in which toolgate overwrites `fixed` itself.
pub fn refuse_other_spellings<'a>(
    mut keys: impl Iterator<Item = &'a str>,
    fixed: &str,
) -> Result<(), String> {
    keys.find(|key| *key != fixed && may_collide(key, fixed))
        .map_or(Ok(()), |key| Err(refusal(key)))
}

pub fn refusal(name: &str) -> String {
    format!(
        "`{}` is set by the gateway, and no argument can set it; leave it out",
        truncate(name, 80)
    )
}

/// Whether some server would let a value under one name replace or extend that under the other.
fn may_collide(one: &str, other: &str) -> bool {
    is_within(one, other) || is_within(other, one)
}

/// Whether `name` is `outer` or a part of it, as `a[b]` and `a.b` are of `a`.
///
/// Go and ASP.NET ignore the letter case of a name, and PHP reads its dots and spaces as underscores.
fn is_within(name: &str, outer: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.trim()
            .chars()
            .filter(|letter| *letter != ']')
            .flat_map(char::to_uppercase)
            .flat_map(char::to_lowercase)
    }
    let is_separator = |letter| matches!(letter, '[' | '.' | '_' | ' ');
    let mut rest = letters(name);
    let starts_alike = letters(outer).all(|wanted| {
        rest.next().is_some_and(|letter| {
            letter == wanted || (is_separator(letter) && is_separator(wanted))
        })
    });
    starts_alike && matches!(rest.next(), None | Some('[' | '.' | '\0'))
}
