//! One agent's tools: the table that listing, searching and calling all read.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use serde_json::{Value, json};

use super::search::rank;
use super::{Tool, Toolset};
use crate::config;
use crate::http::Rope;
use crate::http::gzip::Gzipped;
use crate::json::Tape;
use crate::mcp::list_rope;

pub struct ToolTable {
    pub tools: HashMap<Arc<str>, Arc<Tool>>,
    /// Those whose calls wait for approval.
    pub needs_approval: HashSet<Arc<str>>,
    /// The `tools/list` answer up to its id, as slices of its toolsets' definitions.
    pub list: Rope,
    /// Made when a client first accepts it.
    pub gzipped_list: OnceLock<Gzipped>,
    /// With tool search, the tools that are found and not listed.
    unlisted: Vec<ToolSubset>,
}

/// Some tools of a toolset, by their places in order.
struct ToolSubset {
    toolset: Arc<Toolset>,
    indices: Vec<usize>,
}

impl ToolSubset {
    fn new(
        toolset: &Arc<Toolset>,
        indices: impl IntoIterator<Item = usize>,
        keeps: impl Fn(&str) -> bool,
    ) -> Self {
        let indices = indices
            .into_iter()
            .filter(|index| keeps(&toolset.tools[*index].name))
            .collect();
        Self {
            toolset: Arc::clone(toolset),
            indices,
        }
    }

    fn tools(&self) -> impl Iterator<Item = &Arc<Tool>> {
        self.indices.iter().map(|index| &self.toolset.tools[*index])
    }
}

/// What the agent picks from `sources`, and all of `built_in` that it does not exclude.
fn subsets(
    config: &config::Agent,
    sources: &[&Arc<Toolset>],
    built_in: &[&Arc<Toolset>],
) -> [Vec<ToolSubset>; 2] {
    let picked = sources.iter().map(|toolset| {
        ToolSubset::new(toolset, matching(config, toolset), |name| {
            !config.excludes(name) && !is_shadowed(name, toolset, sources)
        })
    });
    let built_in = built_in.iter().map(|family| {
        ToolSubset::new(family, 0..family.tools.len(), |name| !config.excludes(name))
    });
    [
        picked.filter(|subset| !subset.indices.is_empty()).collect(),
        built_in.collect(),
    ]
}

/// A server with no prefix must not answer to a pattern that is meant for another.
fn is_shadowed(name: &str, toolset: &Toolset, sources: &[&Arc<Toolset>]) -> bool {
    let mut prefixes = sources
        .iter()
        .map(|other| &other.prefix)
        .filter(|prefix| !prefix.is_empty());
    toolset.prefix.is_empty() && prefixes.any(|prefix| name.starts_with(prefix))
}

impl ToolTable {
    /// The tools that an agent with this config would have.
    pub fn names(
        config: &config::Agent,
        sources: &[&Arc<Toolset>],
        built_in: &[&Arc<Toolset>],
    ) -> BTreeSet<Arc<str>> {
        subsets(config, sources, built_in)
            .iter()
            .flatten()
            .flat_map(ToolSubset::tools)
            .map(|tool| Arc::clone(&tool.name))
            .collect()
    }

    /// The Builder's: it calls only `family`, and finds but cannot call every tool of `sources`.
    pub fn of_builder(sources: &[&Arc<Toolset>], family: &Arc<Toolset>) -> Self {
        let whole = sources.iter().map(|toolset| {
            toolset.index();
            ToolSubset::new(toolset, 0..toolset.tools.len(), |name| {
                !is_shadowed(name, toolset, sources)
            })
        });
        Self {
            unlisted: whole.collect(),
            ..Self::new(&config::Agent::default(), &[], &[family])
        }
    }

    /// The sources that [`ToolTable::search`] looks in.
    pub fn searched(&self) -> Vec<&Arc<Toolset>> {
        self.unlisted.iter().map(|subset| &subset.toolset).collect()
    }

    pub fn new(
        config: &config::Agent,
        sources: &[&Arc<Toolset>],
        built_in: &[&Arc<Toolset>],
    ) -> Self {
        let [picked, built_in] = subsets(config, sources, built_in);
        let (mut listed, unlisted) = if config.tool_search {
            (Vec::new(), picked)
        } else {
            (picked, Vec::new())
        };
        listed.extend(built_in);

        // What is slow is done now, off the call path.
        let mut tools = HashMap::default();
        for tool in listed.iter().chain(&unlisted).flat_map(ToolSubset::tools) {
            if let Err(error) = tool.handler.argument_validator().validator() {
                tracing::error!(tool = %tool.name, error, "a tool's schema does not compile; its calls are refused");
            }
            tools.insert(Arc::clone(&tool.name), Arc::clone(tool));
        }
        for subset in &unlisted {
            subset.toolset.index();
        }
        let definitions = listed.iter().flat_map(|subset| {
            Rope::slices(
                &subset.toolset.definitions,
                subset.tools().map(|tool| tool.definition.clone()),
            )
        });
        let needs_approval = tools
            .keys()
            .filter(|name| config.requires_approval(name))
            .cloned()
            .collect();
        Self {
            tools,
            needs_approval,
            list: list_rope(definitions.collect()),
            gzipped_list: OnceLock::new(),
            unlisted,
        }
    }

    /// The definitions of the unlisted tools that fit `query` best.
    pub fn search(&self, query: &str, limit: usize) -> Value {
        let subsets: Vec<_> = self
            .unlisted
            .iter()
            .map(|subset| (subset.toolset.index(), &subset.indices[..]))
            .collect();
        let named = self.unlisted.iter().enumerate().find_map(|(at, subset)| {
            let index = *subset.toolset.by_name.get(query.trim())?;
            subset
                .indices
                .binary_search(&index)
                .is_ok()
                .then_some((at, index))
        });
        let ranked = rank(&subsets, query, limit)
            .into_iter()
            .filter(|found| Some(*found) != named);
        let found = named
            .into_iter()
            .chain(ranked)
            .take(limit)
            .filter_map(|(at, index)| {
                Some(
                    Tape::parse(self.unlisted[at].toolset.definition(index), &mut Vec::new())
                        .ok()?
                        .root()
                        .to_value(),
                )
            });
        json!({"tools": Value::from_iter(found)})
    }
}

fn matching(config: &config::Agent, toolset: &Toolset) -> BTreeSet<usize> {
    let mut indices = BTreeSet::new();
    for pattern in config
        .tools
        .iter()
        .filter(|pattern| pattern.may_reach(&toolset.prefix))
    {
        if pattern.stem() == pattern.as_str() {
            indices.extend(toolset.by_name.get(pattern.as_str()));
        } else {
            indices.extend(
                (0..toolset.tools.len())
                    .filter(|index| pattern.matches(&toolset.tools[*index].name)),
            );
        }
    }
    indices
}
