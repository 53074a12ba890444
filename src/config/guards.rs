//! Finds typos in `exclude_tools`, `always_ask` and the `tools` of rules, each of which would leave a guard switched off.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Agent, Diagnostic, NamePattern, is_reserved};
use crate::json::nearest;

/// Comparing an entry that matches nothing with every tool is slow, so an agent may add only this many at once.
const MAX_UNMATCHED: usize = 100;
const MAX_DIAGNOSTICS: usize = 20;

impl Agent {
    /// Each list of tools that guards them, with its path.
    pub fn guards(&self) -> impl Iterator<Item = (String, &[NamePattern])> {
        let own = [
            ("exclude_tools".into(), &self.exclude_tools[..]),
            ("always_ask".into(), &self.always_ask[..]),
        ];
        let of_rules = self.rules.iter().enumerate();
        own.into_iter()
            .chain(of_rules.map(|(index, rule)| (format!("rules[{index}].tools"), &rule.tools[..])))
    }

    /// Returns the path and pattern of each guard that `before` lacks. A rule's place does not count.
    pub fn added_guards<'a>(&'a self, before: Option<&Self>) -> Vec<(String, &'a NamePattern)> {
        let key_of = |path: &str| path.split('[').next().unwrap_or_default().to_owned();
        let mut old = HashSet::new();
        for (path, patterns) in before.iter().flat_map(|before| before.guards()) {
            old.extend(
                patterns
                    .iter()
                    .map(|pattern| (key_of(&path), pattern.as_str())),
            );
        }
        let mut added = Vec::new();
        for (path, patterns) in self.guards() {
            for (index, pattern) in patterns.iter().enumerate() {
                if !old.contains(&(key_of(&path), pattern.as_str())) {
                    added.push((format!("{path}[{index}]"), pattern));
                }
            }
        }
        added
    }

    /// The lists that restrict the tools which they name.
    fn restrictions(&mut self) -> impl Iterator<Item = &mut Vec<NamePattern>> {
        let restricting = self.rules.iter_mut().filter(|rule| rule.restricts());
        [&mut self.exclude_tools, &mut self.always_ask]
            .into_iter()
            .chain(restricting.map(|rule| &mut rule.tools))
    }

    /// Adds a tool's `new` name to each guard that covers only its `old` one.
    pub fn follow_rename(&mut self, old: &str, new: &str) {
        for patterns in self.restrictions() {
            let covers = |name| patterns.iter().any(|pattern| pattern.matches(name));
            if covers(old) && !covers(new) {
                patterns.push(NamePattern(new.into()));
            }
        }
    }

    /// Makes each entry also cover the tools that `near_misses` returns for it. See [`NamePattern::near_misses`].
    ///
    /// An MCP server that is down when a guard is written cannot be asked for its tool names, and
    /// the guard must still apply.
    pub fn cover_near_misses(
        &mut self,
        mut near_misses: impl FnMut(&NamePattern) -> Option<Vec<NamePattern>>,
    ) {
        for patterns in self.restrictions() {
            let unmatched = patterns
                .iter()
                .filter(|pattern| !is_reserved(pattern.as_str()))
                .filter_map(&mut near_misses);
            let added: Vec<_> = unmatched.take(MAX_UNMATCHED).flatten().collect();
            patterns.extend(added);
        }
    }
}

impl NamePattern {
    /// Returns those of `tools` that the pattern nearly matches.
    pub fn near_misses<'t>(&self, tools: impl Iterator<Item = &'t str>) -> Vec<Self> {
        tools
            .filter(|name| is_near_miss(self, name))
            .map(|name| Self(name.into()))
            .collect()
    }
}

/// The tools that one workspace's guards can name.
pub struct GuardCheck<'a> {
    sources: BTreeSet<&'a str>,
    /// All built-in tools, whether or not an agent has enabled them.
    built_in: Vec<&'a str>,
    /// The prefixes of MCP servers whose tools are not known.
    pub unknown_prefixes: Vec<String>,
    /// Warnings about the accepted patterns that match no tool.
    pub warnings: Vec<String>,
    /// The source's tool that each pattern nearly matches. Many agents have the same patterns.
    near_misses: HashMap<Box<str>, Option<&'a str>>,
}

impl<'a> GuardCheck<'a> {
    pub fn new(
        sources: impl Iterator<Item = &'a str>,
        built_in: impl Iterator<Item = &'a str>,
    ) -> Self {
        Self {
            sources: sources.collect(),
            built_in: built_in.collect(),
            unknown_prefixes: Vec::new(),
            warnings: Vec::new(),
            near_misses: HashMap::new(),
        }
    }

    /// Checks the guards that `before` lacks.
    pub fn diagnostics(
        &mut self,
        path: &str,
        agent: &Agent,
        before: Option<&Agent>,
        enabled_built_in: &[&'a str],
    ) -> Vec<Diagnostic> {
        let mut diagnostics = Vec::new();
        let mut unmatched = 0;
        for (key, pattern) in agent.added_guards(before) {
            // `*_delete_*` is not a typo for `agnt_db_delete` if the agent has no database.
            let built_in = if pattern.stem().is_empty() {
                enabled_built_in.to_vec()
            } else {
                self.built_in.clone()
            };
            if self.matches_source(pattern)
                || built_in.iter().any(|name| pattern.matches(name))
                || self.may_match_unknown(pattern)
            {
                continue;
            }
            unmatched += 1;
            if unmatched > MAX_UNMATCHED {
                diagnostics.push(Diagnostic::new(
                    path,
                    format!("a write may add at most {MAX_UNMATCHED} patterns that match no tool"),
                ));
                break;
            }
            if let Some(intended) = self.intended_tool(pattern, &built_in) {
                let message = format!(
                    "`{}` matches no tool, so it would guard nothing; the nearest is `{intended}`",
                    pattern.as_str()
                );
                diagnostics.push(Diagnostic::new(format!("{path}.{key}"), message));
            } else if self.warnings.len() < MAX_DIAGNOSTICS {
                self.warnings.push(format!(
                    "{path}.{key}: `{}` matches no tool yet",
                    pattern.as_str()
                ));
            }
            if diagnostics.len() == MAX_DIAGNOSTICS {
                break;
            }
        }
        diagnostics
    }

    fn matches_source(&self, pattern: &NamePattern) -> bool {
        let stem = pattern.stem();
        let from_stem = self
            .sources
            .range::<str, _>((std::ops::Bound::Included(stem), std::ops::Bound::Unbounded));
        from_stem
            .take_while(|name| name.starts_with(stem))
            .any(|name| pattern.matches(name))
    }

    fn may_match_unknown(&self, pattern: &NamePattern) -> bool {
        let is_for_servers = !pattern.stem().is_empty() && !is_reserved(pattern.as_str());
        is_for_servers
            && self
                .unknown_prefixes
                .iter()
                .any(|prefix| pattern.may_match_prefix(prefix))
    }

    /// Returns the tool that `pattern` is probably a typo for. An exact name must belong to a tool.
    /// A wildcard may be meant for tools that a later spec adds, so only a near miss counts for it.
    fn intended_tool(&mut self, pattern: &NamePattern, built_in: &[&'a str]) -> Option<&'a str> {
        let text = pattern.as_str();
        let sources = self.sources.iter().copied();
        let near = |names: &mut dyn Iterator<Item = &'a str>| {
            nearest(text, names.filter(|name| is_near_miss(pattern, name)))
        };
        let in_sources = *self
            .near_misses
            .entry(text.into())
            .or_insert_with(|| near(&mut sources.clone()));
        let near_miss = in_sources.or_else(|| near(&mut built_in.iter().copied()));
        if text.contains('*') {
            near_miss
        } else {
            near_miss.or_else(|| nearest(text, sources.chain(built_in.iter().copied())))
        }
    }
}

/// Whether the pattern would match with a prefix added, with more words after it, or after one
/// edit. Long words may need two edits.
fn is_near_miss(pattern: &NamePattern, name: &str) -> bool {
    const MIN_LETTERS: usize = 4;
    const MIN_LETTERS_FOR_TWO_EDITS: usize = 6;
    let text = pattern.as_str();
    let words = || text.split(['_', '*']);
    if words().map(str::len).sum::<usize>() < MIN_LETTERS {
        return false;
    }
    if name
        .match_indices('_')
        .any(|(at, _)| pattern.matches(&name[at + 1..]) || pattern.matches(&name[..at]))
    {
        return true;
    }
    let unmatched_letters: usize = words()
        .filter(|word| !name.split('_').any(|own| own == *word))
        .map(str::len)
        .sum();
    let max_edits = if unmatched_letters >= MIN_LETTERS_FOR_TWO_EDITS {
        2
    } else {
        1
    };
    edit_distance(text.as_bytes(), name.as_bytes()) <= max_edits
}

/// The fewest insertions, deletions, substitutions and transpositions that make `pattern` match
/// `name`.
fn edit_distance(pattern: &[u8], name: &[u8]) -> usize {
    // Each row has the distances from one prefix of the pattern to every prefix of the name.
    let mut last: Vec<_> = (0..=name.len()).collect();
    let mut before_last = last.clone();
    let mut row = last.clone();
    for (at, wanted) in pattern.iter().enumerate() {
        row[0] = last[0] + usize::from(*wanted != b'*');
        for (column, letter) in name.iter().enumerate() {
            if *wanted == b'*' {
                row[column + 1] = last[column + 1].min(row[column]);
                continue;
            }
            let changed = last[column] + usize::from(wanted != letter);
            row[column + 1] = changed.min(last[column + 1] + 1).min(row[column] + 1);
            if at > 0 && column > 0 && *wanted == name[column - 1] && pattern[at - 1] == *letter {
                row[column + 1] = row[column + 1].min(before_last[column - 1] + 1);
            }
        }
        std::mem::swap(&mut before_last, &mut last);
        std::mem::swap(&mut last, &mut row);
    }
    last[name.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typo_is_distinguished_from_a_pattern_for_future_tools() {
        let tools = [
            "connection_crm_delete_user",
            "connection_crm_get_user",
            "connection_crm_post_refund",
        ];
        let intended = |text: &str| {
            tools
                .into_iter()
                .find(|name| is_near_miss(&NamePattern(text.into()), name))
        };
        for typo in [
            "*_delte_*",
            "*_deleet_*",
            "conection_crm_dlete_*",
            "crm_delete_*",
            "*_delete",
            "connection_crm_delete_user_*",
            "*deleteuser",
        ] {
            assert_eq!(intended(typo), Some(tools[0]), "{typo}");
        }
        for pattern in [
            "connection_crm_put_*",
            "*_patch_*",
            "*_create_*",
            "connection_billing_*",
            "*_remove_*",
            "z*",
        ] {
            assert_eq!(intended(pattern), None, "{pattern}");
        }
    }
}
