//! Rules that span resources. They need no database, so `toolgate check` uses them too.

use std::collections::{BTreeMap, HashSet};

use crate::config::{Agent, Diagnostic, McpServer, Slug, SourceKind, is_reserved};

/// A source's prefix, its slug, and whether the config at hand names it.
pub type PrefixOwner = (String, String, bool);

/// No pattern for one source may catch another's tools. `section` is the path of the collection.
pub fn prefix_conflicts(section: &str, mut claims: Vec<PrefixOwner>) -> Vec<Diagnostic> {
    claims.sort();
    // One server may go without a prefix. It then gives way to the others, tool by tool.
    let overlaps = |first: &str, second: &str| {
        second.starts_with(first) && (first == second || !first.is_empty())
    };
    let overlapping = claims
        .windows(2)
        .filter(|pair| overlaps(&pair[0].0, &pair[1].0) && (pair[0].2 || pair[1].2));
    let problems = overlapping.map(|pair| {
        let (ours, theirs) = if pair[1].2 {
            (&pair[1].1, &pair[0].1)
        } else {
            (&pair[0].1, &pair[1].1)
        };
        let message = format!(
            "`{}*` would match the tools of both `{ours}` and `{theirs}`; rename one",
            pair[0].0
        );
        Diagnostic::new(format!("{section}.{ours}"), message)
    });
    problems.collect()
}

pub fn claims<T>(kind: SourceKind, named: &BTreeMap<Slug, T>) -> Vec<PrefixOwner> {
    named
        .keys()
        .map(|slug| (kind.prefix(slug), slug.to_string(), true))
        .collect()
}

/// `others` are the servers that stay beside the named ones.
pub fn server_conflicts(
    section: &str,
    named: &BTreeMap<Slug, McpServer>,
    others: Vec<PrefixOwner>,
) -> Vec<Diagnostic> {
    let claims: Vec<_> = named
        .iter()
        .map(|(slug, server)| (server.prefix(slug), slug.to_string(), true))
        .collect();
    let reserved = claims
        .iter()
        .filter(|(prefix, ..)| is_reserved(prefix))
        .map(|(prefix, slug, _)| {
            let message =
                format!("names that start with `{prefix}` are reserved; set another `prefix`");
            Diagnostic::new(format!("{section}.{slug}"), message)
        });
    reserved
        .chain(prefix_conflicts(section, [&claims[..], &others].concat()))
        .collect()
}

/// `tools` are those that the agent ends up with.
pub fn pick_warnings(
    path: &str,
    agent: &Agent,
    tools: &HashSet<&str>,
) -> impl Iterator<Item = String> {
    agent
        .warnings(tools)
        .into_iter()
        .map(move |warning| format!("{path}: {warning}"))
}
