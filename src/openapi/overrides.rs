//! Finds each operation's override, also after a vendor has renamed the operation, and what is wrong with the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use super::names::{AssignedName, MAX_NAME_LEN, Unnamed};
use crate::config::{Diagnostic, Override};
use crate::json::{nearest, truncate};

/// How many misfits are compared with every operation, to name the nearest.
const MAX_HINTS: usize = 20;

/// An override, or one of its fixed arguments, that fits nothing.
///
/// It fails the write that adds it. Later it is a warning, or a vendor could block a new version by dropping an operation.
pub struct Misfit {
    key: String,
    argument: Option<(String, Value)>,
    message: String,
}

impl Misfit {
    /// For the overrides `keys`, which name no `noun` among `known`.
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
            Self {
                key: key.clone(),
                argument: None,
                message,
            }
        });
        misfits.collect()
    }

    pub fn warnings(misfits: &[Self]) -> impl Iterator<Item = String> {
        misfits
            .iter()
            .take(MAX_HINTS)
            .map(|misfit| misfit.message.clone())
    }

    /// Those that are not among the `stored` overrides. Their paths are relative to the source.
    pub fn added(misfits: &[Self], stored: Option<&BTreeMap<String, Override>>) -> Vec<Diagnostic> {
        let is_stored = |misfit: &Self| {
            let settings = stored.and_then(|stored| stored.get(&misfit.key));
            settings.is_some_and(|settings| {
                misfit
                    .argument
                    .as_ref()
                    .is_none_or(|(name, value)| settings.arguments.get(name) == Some(value))
            })
        };
        let problems = misfits
            .iter()
            .filter(|misfit| !is_stored(misfit))
            .take(MAX_HINTS)
            .map(|misfit| {
                let argument = misfit
                    .argument
                    .as_ref()
                    .map(|(name, _)| format!(".arguments.{name}"))
                    .unwrap_or_default();
                Diagnostic::new(
                    format!("overrides.{}{argument}", truncate(&misfit.key, 200)),
                    &misfit.message,
                )
            });
        problems.collect()
    }
}

pub struct Overrides<'a> {
    /// Each operation's override, with its key in the config.
    pub found: Vec<Option<(&'a String, &'a Override)>>,
    pub problems: Vec<Diagnostic>,
    pub misfits: Vec<Misfit>,
}

impl<'a> Overrides<'a> {
    /// `earlier` has the pin that each operation had in the last version of the spec.
    pub fn find(
        all: &'a BTreeMap<String, Override>,
        operations: &[Unnamed<'_>],
        earlier: &[Option<&AssignedName>],
    ) -> Self {
        let mut found = Vec::new();
        let mut misfits = Vec::new();
        for (operation, pin) in operations.iter().zip(earlier) {
            let former = pin.iter().flat_map(|pin| {
                [
                    pin.override_key.as_deref(),
                    Some(&*pin.route),
                    pin.id.as_deref(),
                ]
            });
            let keys = [Some(operation.route), operation.id]
                .into_iter()
                .chain(former)
                .flatten();
            let mut fitting = keys.filter_map(|key| all.get_key_value(key));
            let first = fitting.next();
            if let Some((key, _)) = first
                && let Some((other, _)) = fitting.find(|(other, _)| *other != key)
            {
                let message = format!(
                    "the overrides `{key}` and `{other}` are for one operation, and only the first applies; merge them"
                );
                misfits.extend([key, other].map(|key| Misfit {
                    key: key.clone(),
                    argument: None,
                    message: message.clone(),
                }));
            }
            if let Some((key, _)) = first
                .filter(|(key, _)| *key != operation.route && Some(key.as_str()) != operation.id)
            {
                let current = operation.id.unwrap_or(operation.route);
                let message = format!(
                    "the operation of the override `{key}` is now `{current}`; give it that key"
                );
                misfits.push(Misfit {
                    key: key.clone(),
                    argument: None,
                    message,
                });
            }
            found.push(first);
        }
        let known: BTreeSet<_> = found
            .iter()
            .flatten()
            .map(|(key, _)| *key)
            .chain(misfits.iter().map(|misfit| &misfit.key))
            .collect();
        let idle = all.keys().filter(|key| !known.contains(key));
        let idle = Misfit::of_idle(
            idle,
            "operation",
            operations
                .iter()
                .map(|operation| operation.id.unwrap_or(operation.route)),
        );
        misfits.extend(idle);
        Self {
            found,
            problems: Vec::new(),
            misfits,
        }
    }

    pub fn check_names(&mut self, names: &[&str], routes: &[String]) {
        let mut owners = HashMap::new();
        for (index, name) in names.iter().enumerate() {
            if name.len() > MAX_NAME_LEN {
                self.report(
                    index,
                    "name",
                    format!(
                        "`{}` is longer than {MAX_NAME_LEN} characters",
                        truncate(name, 200)
                    ),
                );
            }
            if let Some(other) = owners.insert(name, index) {
                let is_renamed =
                    self.found[index].is_some_and(|(_, settings)| settings.name.is_some());
                let (renamed, owner) = if is_renamed {
                    (index, other)
                } else {
                    (other, index)
                };
                self.report(
                    renamed,
                    "name",
                    format!("`{name}` is already the name of {}", routes[owner]),
                );
            }
        }
    }

    pub fn report(&mut self, operation: usize, key: &str, message: String) {
        self.problems.push(Diagnostic::new(
            format!("overrides.{}.{key}", self.key(operation)),
            message,
        ));
    }

    /// Notes a fixed argument that would fix nothing.
    pub fn idle_argument(&mut self, operation: usize, name: String, why: &str) {
        let Some((key, settings)) = self.found[operation] else {
            return;
        };
        let message = format!("the override `{key}` fixes `{name}`, {why}");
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
