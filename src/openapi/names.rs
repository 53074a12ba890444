//! Names of tools and arguments: legal and distinct. A tool's is tied to its operation for good.

use std::collections::{HashMap, HashSet};

use heck::ToSnakeCase;
use serde::{Deserialize, Serialize};

use crate::config::{Digest, hex};

pub const MAX_NAME_LEN: usize = 64;
/// Names of operations that are gone stay reserved, so that an agent's pick never comes to mean something else.
const MAX_RETIRED: usize = 50_000;

/// A name that was given, and the operation it belongs to. These are stored with the source.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignedName {
    pub name: String,
    pub route: String,
    pub id: Option<String>,
    /// The key of its override, where that is an id or a route that the operation no longer has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub override_key: Option<String>,
}

pub struct Unnamed<'a> {
    pub route: &'a str,
    pub id: Option<&'a str>,
    /// The full name that an override asks for.
    pub renamed: Option<String>,
}

/// The earlier pin of each operation, and then those that are left over.
pub fn match_pins<'p>(
    operations: &[Unnamed<'_>],
    earlier: &'p [AssignedName],
) -> (Vec<Option<&'p AssignedName>>, Vec<&'p AssignedName>) {
    let mut unclaimed: Vec<Option<&AssignedName>> = earlier.iter().map(Some).collect();
    let mut matched: Vec<Option<&AssignedName>> = vec![None; operations.len()];
    // An operation is known by its id and route, or failing that by whichever of them a new version left alone.
    for (by_id, by_route) in [(true, true), (true, false), (false, true)] {
        let mut places: HashMap<_, Vec<usize>> = HashMap::new();
        for (place, pin) in unclaimed
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(place, pin)| Some((place, (*pin)?)))
        {
            let key = (
                pin.id.as_deref().filter(|_| by_id),
                by_route.then_some(pin.route.as_str()),
            );
            places.entry(key).or_default().push(place);
        }
        places.remove(&(None, None));
        for (operation, pin) in operations
            .iter()
            .zip(&mut matched)
            .filter(|(_, pin)| pin.is_none())
        {
            let key = (
                operation.id.filter(|_| by_id),
                by_route.then_some(operation.route),
            );
            *pin = places
                .get_mut(&key)
                .and_then(Vec::pop)
                .and_then(|place| unclaimed[place].take());
        }
    }
    (matched, unclaimed.into_iter().flatten().collect())
}

/// A pin for each operation, in their order, followed by the retired ones. A renamed operation keeps its pin too, so
/// it has its old name again when the override goes.
pub fn assign_names(
    prefix: &str,
    operations: &[Unnamed<'_>],
    earlier: &[AssignedName],
) -> Vec<AssignedName> {
    let (matched, retired) = match_pins(operations, earlier);
    let mut taken: HashSet<String> = earlier.iter().map(|pin| pin.name.clone()).collect();
    taken.extend(
        operations
            .iter()
            .filter_map(|operation| operation.renamed.clone()),
    );
    let current = operations
        .iter()
        .zip(matched)
        .map(|(operation, pin)| AssignedName {
            name: pin.map_or_else(
                || fresh(prefix, operation, &mut taken),
                |pin| pin.name.clone(),
            ),
            route: operation.route.to_owned(),
            id: operation.id.map(str::to_owned),
            override_key: None,
        });
    current
        .chain(retired.into_iter().take(MAX_RETIRED).cloned())
        .collect()
}

fn fresh(prefix: &str, operation: &Unnamed<'_>, taken: &mut HashSet<String>) -> String {
    let snake = |text: &str| {
        text.replace(|letter: char| !letter.is_ascii(), " ")
            .to_snake_case()
    };
    let words = operation
        .id
        .map(snake)
        .filter(|words| !words.is_empty())
        .unwrap_or_else(|| snake(operation.route));
    let plain = format!("{prefix}{}", if words.is_empty() { "tool" } else { &words });
    if plain.len() <= MAX_NAME_LEN
        && (taken.insert(plain.clone()) || operation.renamed.as_ref() == Some(&plain))
    {
        return plain;
    }
    let stem = plain[..plain.len().min(MAX_NAME_LEN - 7)].trim_end_matches('_');
    let hashed = (0_u32..).map(|attempt| {
        let digest = Digest::of_parts([operation.route.as_bytes(), &attempt.to_be_bytes()]);
        format!("{stem}_{}", hex(&digest.0[..3]))
    });
    hashed
        .into_iter()
        .find(|name| taken.insert(name.clone()))
        .unwrap_or_default()
}

/// The argument names in use. Models' APIs accept only `[a-zA-Z0-9_.-]{1,64}`.
pub struct Keys(pub HashSet<String>);

impl Keys {
    pub fn legal(name: &str) -> String {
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

    pub fn claim(&mut self, name: &str, place: &str) -> String {
        let key = Self::legal(name);
        let stem = &key[..key.len().min(50)];
        let candidates = [key.clone(), format!("{stem}_{place}")];
        let numbered = (2..).map(|count| format!("{stem}_{place}{count}"));
        candidates
            .into_iter()
            .chain(numbered)
            .find(|key| self.0.insert(key.clone()))
            .unwrap_or_default()
    }
}
