//! Gives tools and arguments legal, distinct names. A tool's name stays with its operation permanently.

use std::collections::{HashMap, HashSet};

use heck::ToSnakeCase;
use serde::{Deserialize, Serialize};

use crate::config::{Digest, hex};

pub const MAX_NAME_LEN: usize = 64;
/// The names of removed operations stay reserved, so that an agent's selection never comes to mean a different tool.
const MAX_RETIRED: usize = 50_000;

/// A tool's name, and the operation that it belongs to. These are stored with the source.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignedName {
    pub name: String,
    pub route: String,
    pub id: Option<String>,
    /// The key of the operation's override, if that key is an id or a route that the operation no longer has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub override_key: Option<String>,
}

pub struct Unnamed<'a> {
    pub route: &'a str,
    pub id: Option<&'a str>,
    /// The full name that an override asks for.
    pub renamed: Option<String>,
}

/// Returns the previous name of each operation, and the previous names that match no operation.
pub fn match_previous_names<'p>(
    operations: &[Unnamed<'_>],
    previous: &'p [AssignedName],
) -> (Vec<Option<&'p AssignedName>>, Vec<&'p AssignedName>) {
    let mut unmatched: Vec<Option<&AssignedName>> = previous.iter().map(Some).collect();
    let mut matched: Vec<Option<&AssignedName>> = vec![None; operations.len()];
    // Match on both the id and the route first, and then on whichever of them a new version left unchanged.
    for match_on in [MatchOn::IdAndRoute, MatchOn::Id, MatchOn::Route] {
        // Each list is in reverse order, so that `pop` gives the earliest name.
        let mut indices: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, name) in unmatched.iter().enumerate().rev() {
            if let Some(name) = *name
                && let Some(key) = match_on.key(name.id.as_deref(), &name.route)
            {
                indices.entry(key).or_default().push(index);
            }
        }
        for (operation, name) in operations.iter().zip(&mut matched) {
            if name.is_some() {
                continue;
            }
            let Some(key) = match_on.key(operation.id, operation.route) else {
                continue;
            };
            let index = indices.get_mut(&key).and_then(Vec::pop);
            if let Some(index) = index {
                *name = unmatched[index].take();
            }
        }
    }
    (matched, unmatched.into_iter().flatten().collect())
}

#[derive(Clone, Copy)]
enum MatchOn {
    IdAndRoute,
    Id,
    Route,
}

impl MatchOn {
    /// `None` if there is nothing to match on.
    fn key<'a>(
        self,
        id: Option<&'a str>,
        route: &'a str,
    ) -> Option<(Option<&'a str>, Option<&'a str>)> {
        match self {
            Self::IdAndRoute => Some((id, Some(route))),
            Self::Id if id.is_none() => None,
            Self::Id => Some((id, None)),
            Self::Route => Some((None, Some(route))),
        }
    }
}

/// Returns a name for each operation, in order, followed by the retired names. An operation that an override renames
/// is assigned a name too, so it gets its old name back when the override is removed.
pub fn assign_names(
    prefix: &str,
    operations: &[Unnamed<'_>],
    previous: &[AssignedName],
) -> Vec<AssignedName> {
    let (matched, retired) = match_previous_names(operations, previous);
    let mut taken: HashSet<String> = previous
        .iter()
        .map(|previous| previous.name.clone())
        .collect();
    taken.extend(
        operations
            .iter()
            .filter_map(|operation| operation.renamed.clone()),
    );
    let mut assigned = Vec::with_capacity(operations.len() + retired.len().min(MAX_RETIRED));
    for (operation, previous) in operations.iter().zip(matched) {
        let name = match previous {
            Some(previous) => previous.name.clone(),
            None => allocate_tool_name(prefix, operation, &mut taken),
        };
        assigned.push(AssignedName {
            name,
            route: operation.route.to_owned(),
            id: operation.id.map(str::to_owned),
            override_key: None,
        });
    }
    assigned.extend(retired.into_iter().take(MAX_RETIRED).cloned());
    assigned
}

/// The operation's id or route in snake case. A name that is taken or too long gets a hash of the route as its suffix.
fn allocate_tool_name(
    prefix: &str,
    operation: &Unnamed<'_>,
    taken: &mut HashSet<String>,
) -> String {
    /// An underscore and six hex digits.
    const SUFFIX_LEN: usize = 7;
    let snake_case = |text: &str| {
        text.replace(|letter: char| !letter.is_ascii(), " ")
            .to_snake_case()
    };
    let from_id = operation
        .id
        .map(snake_case)
        .filter(|words| !words.is_empty());
    let words = from_id.unwrap_or_else(|| snake_case(operation.route));
    let preferred = format!("{prefix}{}", if words.is_empty() { "tool" } else { &words });
    let is_available =
        !taken.contains(&preferred) || operation.renamed.as_ref() == Some(&preferred);
    if preferred.len() <= MAX_NAME_LEN && is_available {
        taken.insert(preferred.clone());
        return preferred;
    }
    let stem = preferred[..preferred.len().min(MAX_NAME_LEN - SUFFIX_LEN)].trim_end_matches('_');
    let hashed = (0_u32..).map(|attempt| {
        let digest = Digest::of_parts([operation.route.as_bytes(), &attempt.to_be_bytes()]);
        format!("{stem}_{}", hex(&digest.0[..3]))
    });
    take_first_free(hashed, taken)
}

fn take_first_free(
    mut candidates: impl Iterator<Item = String>,
    taken: &mut HashSet<String>,
) -> String {
    let name = candidates
        .find(|name| !taken.contains(name))
        .unwrap_or_default();
    taken.insert(name.clone());
    name
}

/// The argument names in use in one tool.
#[derive(Default)]
pub struct ArgumentNames(pub HashSet<String>);

impl ArgumentNames {
    /// Model APIs accept only names that match `[a-zA-Z0-9_.-]{1,64}`.
    pub fn sanitize(name: &str) -> String {
        let name = name
            .replace("<=", "_lte")
            .replace(">=", "_gte")
            .replace('<', "_lt")
            .replace('>', "_gt");
        let words =
            name.split(|letter: char| !letter.is_ascii_alphanumeric() && !"_.-".contains(letter));
        let key = words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("_");
        if key.is_empty() {
            "param".to_owned()
        } else {
            key[..key.len().min(64)].to_owned()
        }
    }

    /// Takes the sanitized `name`. If that is in use, appends `suffix`, and then a number too.
    pub fn allocate(&mut self, name: &str, suffix: &str) -> String {
        let key = Self::sanitize(name);
        let stem = &key[..key.len().min(50)];
        let preferred = [key.clone(), format!("{stem}_{suffix}")];
        let numbered = (2..).map(|count| format!("{stem}_{suffix}{count}"));
        take_first_free(preferred.into_iter().chain(numbered), &mut self.0)
    }
}
