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

/// A pattern for one source's tools must not match another's. `section` is the path of the collection.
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

/// One MCP server may have an empty prefix. Where one of its tools has the name of another source's, the other wins.
fn overlaps(first: &str, second: &str) -> bool {
    if first.is_empty() {
        return second.is_empty();
    }
    second.starts_with(first)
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
