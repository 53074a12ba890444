//! Matches overrides to operations, even after a vendor has renamed an operation, and reports those that do not match.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use super::names::{AssignedName, MAX_NAME_LEN, Unnamed};
use crate::config::{Diagnostic, Override};
use crate::json::{nearest, truncate};

/// The most mismatches that are reported. Only these get a hint, because a hint takes a scan of every operation.
const MAX_HINTS: usize = 20;

/// An override, or one of its fixed arguments, that matches nothing in the spec.
///
/// The config write that adds the override fails. Once the override is stored, this is only a warning: otherwise a
/// vendor could block a new version of its spec by dropping an operation.
pub struct Misfit {
    key: String,
    argument: Option<(String, Value)>,
    message: String,
}

impl Misfit {
    fn new(key: &str, message: String) -> Self {
        Self {
            key: key.to_owned(),
            argument: None,
            message,
        }
    }

    /// One for each of `keys`, which are the keys of overrides that name no `noun` among `known`.
    pub fn of_idle<'a>(
        keys: impl Iterator<Item = &'a String>,
        noun: &str,
        known: impl Iterator<Item = &'a str> + Clone,
    ) -> Vec<Self> {
        let misfits = keys.enumerate().map(|(index, key)| {
            let nearest = if index < MAX_HINTS {
                nearest(key, known.clone())
            } else {
                None
            };
            let hint = nearest
                .map(|known| format!("; the nearest is `{known}`"))
                .unwrap_or_default();
            let message = format!(
                "the override `{}` names no {noun}{hint}",
                truncate(key, 200)
            );
            Self::new(key, message)
        });
        misfits.collect()
    }

    pub fn warnings(misfits: &[Self]) -> impl Iterator<Item = String> {
        misfits
            .iter()
            .take(MAX_HINTS)
            .map(|misfit| misfit.message.clone())
    }

    /// The diagnostics for those that the `stored` overrides do not already have. Their paths are relative to the
    /// source.
    pub fn added(misfits: &[Self], stored: Option<&BTreeMap<String, Override>>) -> Vec<Diagnostic> {
        misfits
            .iter()
            .filter(|misfit| !stored.is_some_and(|stored| misfit.is_in(stored)))
            .take(MAX_HINTS)
            .map(Self::diagnostic)
            .collect()
    }

    fn is_in(&self, overrides: &BTreeMap<String, Override>) -> bool {
        let Some(settings) = overrides.get(&self.key) else {
            return false;
        };
        match &self.argument {
            Some((name, value)) => settings.arguments.get(name) == Some(value),
            None => true,
        }
    }

    fn diagnostic(&self) -> Diagnostic {
        let key = truncate(&self.key, 200);
        let path = match &self.argument {
            Some((name, _)) => format!("overrides.{key}.arguments.{name}"),
            None => format!("overrides.{key}"),
        };
        Diagnostic::new(path, &self.message)
    }
}

pub struct Overrides<'a> {
    /// Each operation's override, with its key in the config.
    pub found: Vec<Option<(&'a String, &'a Override)>>,
    pub errors: Vec<Diagnostic>,
    pub misfits: Vec<Misfit>,
}

impl<'a> Overrides<'a> {
    /// `previous_names` has the name that each operation was assigned in the last version of the spec.
    pub fn find(
        all: &'a BTreeMap<String, Override>,
        operations: &[Unnamed<'_>],
        previous_names: &[Option<&AssignedName>],
    ) -> Self {
        let mut found = Vec::new();
        let mut misfits = Vec::new();
        for (operation, previous) in operations.iter().zip(previous_names) {
            let mut matches =
                candidate_keys(operation, *previous).filter_map(|key| all.get_key_value(key));
            let first = matches.next();
            found.push(first);
            let Some((key, _)) = first else {
                continue;
            };
            if let Some((other, _)) = matches.find(|(other, _)| *other != key) {
                let message = format!(
                    "the overrides `{key}` and `{other}` are for one operation, and only the first applies; merge them"
                );
                misfits.push(Misfit::new(key, message.clone()));
                misfits.push(Misfit::new(other, message));
            }
            let is_current_key = key == operation.route || Some(key.as_str()) == operation.id;
            if !is_current_key {
                let current = operation.id.unwrap_or(operation.route);
                let message = format!(
                    "the operation of the override `{key}` is now `{current}`; give it that key"
                );
                misfits.push(Misfit::new(key, message));
            }
        }
        let applied_keys = found.iter().flatten().map(|(key, _)| *key);
        let reported_keys = misfits.iter().map(|misfit| &misfit.key);
        let matched_keys: BTreeSet<_> = applied_keys.chain(reported_keys).collect();
        let unmatched_keys = all.keys().filter(|key| !matched_keys.contains(key));
        let operation_keys = operations
            .iter()
            .map(|operation| operation.id.unwrap_or(operation.route));
        let unmatched = Misfit::of_idle(unmatched_keys, "operation", operation_keys);
        misfits.extend(unmatched);
        Self {
            found,
            errors: Vec::new(),
            misfits,
        }
    }

    /// Reports the names that overrides have made too long, or the same as another tool's.
    pub fn check_names(&mut self, names: &[&str], routes: &[String]) {
        let mut owners = HashMap::new();
        for (index, name) in names.iter().enumerate() {
            if name.len() > MAX_NAME_LEN {
                self.add_error(
                    index,
                    "name",
                    format!(
                        "`{}` is longer than {MAX_NAME_LEN} characters",
                        truncate(name, 200)
                    ),
                );
            }
            let previous_owner = owners.insert(name, index);
            if let Some(other) = previous_owner {
                let is_renamed =
                    self.found[index].is_some_and(|(_, settings)| settings.name.is_some());
                let (renamed, owner) = if is_renamed {
                    (index, other)
                } else {
                    (other, index)
                };
                self.add_error(
                    renamed,
                    "name",
                    format!("`{name}` is already the name of {}", routes[owner]),
                );
            }
        }
    }

    pub fn add_error(&mut self, operation: usize, key: &str, message: String) {
        self.errors.push(Diagnostic::new(
            format!("overrides.{}.{key}", self.key(operation)),
            message,
        ));
    }

    /// Records a fixed argument that would have no effect.
    pub fn add_ineffective_argument(&mut self, operation: usize, name: String, reason: &str) {
        let Some((key, settings)) = self.found[operation] else {
            return;
        };
        let message = format!("the override `{key}` fixes `{name}`, {reason}");
        let argument = settings
            .arguments
            .get(&name)
            .map(|value| (name, value.clone()));
        self.misfits.push(Misfit {
            key: key.clone(),
            argument,
            message,
        });
    }

    fn key(&self, operation: usize) -> &str {
        self.found[operation].map_or("", |(key, _)| key)
    }
}

/// The keys under which an operation's override may be written, in order of precedence.
fn candidate_keys<'k>(
    operation: &Unnamed<'k>,
    previous: Option<&'k AssignedName>,
) -> impl Iterator<Item = &'k str> {
    let keys = [
        Some(operation.route),
        operation.id,
        previous.and_then(|previous| previous.override_key.as_deref()),
        previous.map(|previous| previous.route.as_str()),
        previous.and_then(|previous| previous.id.as_deref()),
    ];
    keys.into_iter().flatten()
}
