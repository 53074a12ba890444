//! Rules that span resources. They need no database, so `toolgate check` uses them too.

use std::collections::{BTreeMap, HashSet};

use crate::config::{Agent, Diagnostic, McpServer, Slug, SourceKind, is_reserved};

/// A source, and the prefix of its tools' names. Owners sort by prefix.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct PrefixOwner {
    pub prefix: String,
    pub slug: String,
    /// False for a source that is only stored.
    pub is_in_config: bool,
}

pub fn prefix_owners<T>(kind: SourceKind, named: &BTreeMap<Slug, T>) -> Vec<PrefixOwner> {
    named
        .keys()
        .map(|slug| PrefixOwner {
            prefix: kind.prefix(slug),
            slug: slug.to_string(),
            is_in_config: true,
        })
        .collect()
}

/// Sources whose tools cannot be told apart. `section` is the path of the collection.
pub fn prefix_conflicts(section: &str, mut owners: Vec<PrefixOwner>) -> Vec<Diagnostic> {
    owners.sort();
    let mut conflicts = Vec::new();
    for (first, second) in owners.iter().zip(owners.iter().skip(1)) {
        if !overlaps(&first.prefix, &second.prefix) {
            continue;
        }
        let (ours, theirs) = if second.is_in_config {
            (&second.slug, &first.slug)
        } else if first.is_in_config {
            (&first.slug, &second.slug)
        } else {
            continue;
        };
        let message = format!(
            "`{}*` would match the tools of both `{ours}` and `{theirs}`; rename one",
            first.prefix
        );
        conflicts.push(Diagnostic::new(format!("{section}.{ours}"), message));
    }
    conflicts
}

/// In a workspace, one prefix may start with another. Among data APIs it may not, because a workspace that enables only
/// one of the two would read a pattern differently.
fn overlaps(first: &str, second: &str) -> bool {
    first == second || (first.starts_with("data_") && second.starts_with(first))
}

/// For the source at `path`, which shares the name `tool` with the source `other`.
pub fn duplicate_tool(path: String, other: &str, tool: &str) -> Diagnostic {
    Diagnostic::new(
        path,
        format!(
            "`{other}` also has a tool `{tool}`; give one of them another `name` in `overrides`"
        ),
    )
}

/// A guard's pattern matches the tools of every source, unlike one in `tools`.
pub fn guard_warnings(path: &str, agent: &Agent, prefixes: &[&str]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (list, guards) in agent.guards() {
        for guard in guards {
            let Some(own) = guard.source_among(prefixes.iter().copied()) else {
                continue;
            };
            let is_also_matched = |other: &&&str| {
                other.len() > own.len() && other.starts_with(own) && guard.may_match_prefix(other)
            };
            if let Some(other) = prefixes.iter().find(is_also_matched) {
                let guard = guard.as_str();
                warnings.push(format!("{path}: `{guard}` in `{list}` matches both `{own}*` and `{other}*`, the tools of two sources"));
            }
        }
    }
    warnings
}

/// Reserved and overlapping prefixes of MCP servers. `others` are the stored servers that remain beside the named ones.
pub fn server_conflicts(
    section: &str,
    named: &BTreeMap<Slug, McpServer>,
    others: Vec<PrefixOwner>,
) -> Vec<Diagnostic> {
    let mut conflicts = Vec::new();
    let mut owners = others;
    for (slug, server) in named {
        let prefix = server.prefix(slug);
        if is_reserved(&prefix) {
            let message =
                format!("names that start with `{prefix}` are reserved; set another `prefix`");
            conflicts.push(Diagnostic::new(format!("{section}.{slug}"), message));
        }
        owners.push(PrefixOwner {
            prefix,
            slug: slug.to_string(),
            is_in_config: true,
        });
    }
    conflicts.extend(prefix_conflicts(section, owners));
    conflicts
}

/// Warnings about the tool patterns of the agent at `path`. `tools` are the tools that the agent ends up with.
pub fn selection_warnings(
    path: &str,
    agent: &Agent,
    tools: &HashSet<&str>,
) -> impl Iterator<Item = String> {
    agent
        .warnings(tools)
        .into_iter()
        .map(move |warning| format!("{path}: {warning}"))
}
