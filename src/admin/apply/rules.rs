//! Rules that span resources. They need no database, so `toolgate check` uses them too.

use std::collections::HashSet;

use crate::config::{Agent, NamePattern, Problem, Slug, SourceKind};

/// OpenAI's API refuses a request with more.
const COMMON_TOOL_LIMIT: usize = 128;

/// No pattern for one source may catch another's tools. `section` is the path of the collection.
pub fn prefix_conflicts<'a>(
    kind: SourceKind,
    section: &str,
    named: impl Iterator<Item = &'a Slug>,
    others: impl Iterator<Item = Slug>,
) -> Vec<Problem> {
    let slugs = named.map(|slug| (slug.clone(), true)).chain(others.map(|slug| (slug, false)));
    let mut sources: Vec<_> = slugs.map(|(slug, is_named)| (kind.prefix(&slug), slug, is_named)).collect();
    sources.sort();
    let overlapping = sources.windows(2).filter(|pair| pair[1].0.starts_with(&pair[0].0) && (pair[0].2 || pair[1].2));
    let problems = overlapping.map(|pair| {
        let (ours, theirs) = if pair[1].2 { (&pair[1].1, &pair[0].1) } else { (&pair[0].1, &pair[1].1) };
        let message = format!("`{}*` would match the tools of both `{ours}` and `{theirs}`; rename one", pair[0].0);
        Problem::new(format!("{section}.{ours}"), message)
    });
    problems.collect()
}

/// `picked` are the tools that the agent ends up with.
pub fn pick_warnings(path: &str, agent: &Agent, picked: &HashSet<&str>) -> Vec<String> {
    let is_idle = |pattern: &&NamePattern| {
        let text = pattern.as_str();
        let is_wild = pattern.stem() != text;
        !(picked.contains(text) || agent.excludes(text) || (is_wild && picked.iter().any(|name| pattern.matches(name))))
    };
    let idle = agent
        .tools
        .iter()
        .filter(is_idle)
        .take(20)
        .map(|pattern| format!("{path}: `{}` matches no tool", pattern.as_str()));
    let crowded = (picked.len() > COMMON_TOOL_LIMIT)
        .then(|| format!("{path}: it has {} tools, and some models take at most {COMMON_TOOL_LIMIT}", picked.len()));
    idle.chain(crowded).collect()
}
