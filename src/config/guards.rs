//! Finds typos in `exclude_tools` and `always_ask`, each of which would leave a guard switched off.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Agent, Diagnostic, NamePattern, is_reserved};
use crate::json::nearest;

/// Comparing an entry that matches nothing with every tool is slow, so an agent may add only this many at once.
const MAX_IDLE: usize = 100;
const MAX_PROBLEMS: usize = 20;

impl Agent {
    fn guards(&self) -> [(&'static str, &[NamePattern]); 2] {
        [
            ("exclude_tools", &self.exclude_tools),
            ("always_ask", &self.always_ask),
        ]
    }

    /// The entries that `before` lacks, each after its path.
    pub fn added_guards<'a>(&'a self, before: Option<&Self>) -> Vec<(String, &'a NamePattern)> {
        let mut added = Vec::new();
        for (list, (key, patterns)) in self.guards().into_iter().enumerate() {
            let old: HashSet<_> = before
                .iter()
                .flat_map(|before| before.guards()[list].1)
                .map(NamePattern::as_str)
                .collect();
            let new = patterns
                .iter()
                .enumerate()
                .filter(|(_, pattern)| !old.contains(pattern.as_str()));
            added.extend(new.map(|(index, pattern)| (format!("{key}[{index}]"), pattern)));
        }
        added
    }

    /// Adds a tool's `new` name to each guard that covers only its `old` one.
    pub fn follow_rename(&mut self, old: &str, new: &str) {
        for patterns in [&mut self.exclude_tools, &mut self.always_ask] {
            let covers = |name| patterns.iter().any(|pattern| pattern.matches(name));
            if covers(old) && !covers(new) {
                patterns.push(NamePattern(new.into()));
            }
        }
    }

    /// Makes each entry also cover the tools that `meant` gives for it. See [`NamePattern::near_misses`].
    ///
    /// An MCP server that is down when a guard is written cannot be asked for its names, and the guard must still hold.
    pub fn cover_near_misses(
        &mut self,
        mut meant: impl FnMut(&NamePattern) -> Option<Vec<NamePattern>>,
    ) {
        for patterns in [&mut self.exclude_tools, &mut self.always_ask] {
            let idle = patterns
                .iter()
                .filter(|pattern| !is_reserved(pattern.as_str()))
                .filter_map(&mut meant);
            let added: Vec<_> = idle.take(MAX_IDLE).flatten().collect();
            patterns.extend(added);
        }
    }
}

impl NamePattern {
    /// Those of `tools` that it nearly names.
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
    /// All of them, whether or not an agent has switched them on.
    built_in: Vec<&'a str>,
    /// The prefixes of MCP servers whose tools are not known.
    pub unknown_prefixes: Vec<String>,
    /// About the accepted patterns that match no tool.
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

    /// What is wrong with the entries that `before` lacks. `own` are the built-in tools that the agent has.
    pub fn problems(
        &mut self,
        path: &str,
        agent: &Agent,
        before: Option<&Agent>,
        own: &[&'a str],
    ) -> Vec<Diagnostic> {
        let mut problems = Vec::new();
        let mut idle = 0;
        for (key, pattern) in agent.added_guards(before) {
            // `*_delete_*` is no slip for `agnt_db_delete` where there is no database.
            let built_in = if pattern.stem().is_empty() {
                own.to_vec()
            } else {
                self.built_in.clone()
            };
            if self.matches_source(pattern)
                || built_in.iter().any(|name| pattern.matches(name))
                || self.may_match_unknown(pattern)
            {
                continue;
            }
            idle += 1;
            if idle > MAX_IDLE {
                problems.push(Diagnostic::new(
                    path,
                    format!("a write may add at most {MAX_IDLE} patterns that match no tool"),
                ));
                break;
            }
            if let Some(meant) = self.meant_by(pattern, &built_in) {
                let message = format!(
                    "`{}` matches no tool, so it would guard nothing; the nearest is `{meant}`",
                    pattern.as_str()
                );
                problems.push(Diagnostic::new(format!("{path}.{key}"), message));
            } else if self.warnings.len() < MAX_PROBLEMS {
                self.warnings.push(format!(
                    "{path}.{key}: `{}` matches no tool yet",
                    pattern.as_str()
                ));
            }
            if problems.len() == MAX_PROBLEMS {
                break;
            }
        }
        problems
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
                .any(|prefix| pattern.may_reach(prefix))
    }

    /// A name must be some tool's. A pattern may wait for tools that a later spec adds, unless it is a near miss.
    fn meant_by(&mut self, pattern: &NamePattern, built_in: &[&'a str]) -> Option<&'a str> {
        let (text, sources) = (pattern.as_str(), self.sources.iter().copied());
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

/// Whether the pattern would match with its source's prefix, with more words after it, with one slip mended, or with two in long words.
fn is_near_miss(pattern: &NamePattern, name: &str) -> bool {
    const MIN_LETTERS: usize = 4;
    const MIN_LETTERS_FOR_TWO_SLIPS: usize = 6;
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
    let foreign_letters: usize = words()
        .filter(|word| !name.split('_').any(|own| own == *word))
        .map(str::len)
        .sum();
    edit_distance(text.as_bytes(), name.as_bytes())
        <= if foreign_letters >= MIN_LETTERS_FOR_TWO_SLIPS {
            2
        } else {
            1
        }
}

/// The fewest letters to add, drop, change or swap with a neighbour so that `pattern` matches `name`.
fn edit_distance(pattern: &[u8], name: &[u8]) -> usize {
    // Each row has the distances from one start of the pattern to every start of the name.
    let mut last: Vec<_> = (0..=name.len()).collect();
    let mut before_last = last.clone();
    let mut row = last.clone();
    for (at, wanted) in pattern.iter().enumerate() {
        row[0] = last[0] + usize::from(*wanted != b'*');
        for (place, letter) in name.iter().enumerate() {
            if *wanted == b'*' {
                row[place + 1] = last[place + 1].min(row[place]);
                continue;
            }
            let changed = last[place] + usize::from(wanted != letter);
            row[place + 1] = changed.min(last[place + 1] + 1).min(row[place] + 1);
            if at > 0 && place > 0 && *wanted == name[place - 1] && pattern[at - 1] == *letter {
                row[place + 1] = row[place + 1].min(before_last[place - 1] + 1);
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
    fn a_slip_is_told_from_a_pattern_that_waits_for_later_tools() {
        let tools = [
            "connection_crm_delete_user",
            "connection_crm_get_user",
            "connection_crm_post_refund",
        ];
        let meant = |text: &str| {
            tools
                .into_iter()
                .find(|name| is_near_miss(&NamePattern(text.into()), name))
        };
        for slip in [
            "*_delte_*",
            "*_deleet_*",
            "conection_crm_dlete_*",
            "crm_delete_*",
            "*_delete",
            "connection_crm_delete_user_*",
            "*deleteuser",
        ] {
            assert_eq!(meant(slip), Some(tools[0]), "{slip}");
        }
        for waiting in [
            "connection_crm_put_*",
            "*_patch_*",
            "*_create_*",
            "connection_billing_*",
            "*_remove_*",
            "z*",
        ] {
            assert_eq!(meant(waiting), None, "{waiting}");
        }
    }
}
