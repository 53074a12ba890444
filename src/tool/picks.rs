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

pub struct Picks {
    pub tools: HashMap<Arc<str>, Arc<Tool>>,
    /// Those whose calls wait for approval.
    pub held: HashSet<Arc<str>>,
    /// The `tools/list` answer up to its id, as slices of its toolsets' definitions.
    pub list: Rope,
    /// Made when a client first accepts it.
    pub gzipped_list: OnceLock<Gzipped>,
    /// With tool search, the tools that are found and not listed.
    unlisted: Vec<Shelf>,
}

/// Some tools of a toolset, by their places in order.
struct Shelf {
    toolset: Arc<Toolset>,
    places: Vec<usize>,
}

impl Shelf {
    fn new(toolset: &Arc<Toolset>, places: impl IntoIterator<Item = usize>, keeps: impl Fn(&str) -> bool) -> Self {
        let places = places.into_iter().filter(|place| keeps(&toolset.tools[*place].name)).collect();
        Self { toolset: Arc::clone(toolset), places }
    }

    fn tools(&self) -> impl Iterator<Item = &Arc<Tool>> {
        self.places.iter().map(|place| &self.toolset.tools[*place])
    }
}

/// What the agent picks from `sources`, and all of `built_in` that it does not exclude.
fn shelves(config: &config::Agent, sources: &[&Arc<Toolset>], built_in: &[&Arc<Toolset>]) -> [Vec<Shelf>; 2] {
    let picked = sources.iter().map(|toolset| {
        Shelf::new(toolset, matching(config, toolset), |name| {
            !config.excludes(name) && !is_shadowed(name, toolset, sources)
        })
    });
    let built_in =
        built_in.iter().map(|family| Shelf::new(family, 0..family.tools.len(), |name| !config.excludes(name)));
    [picked.filter(|shelf| !shelf.places.is_empty()).collect(), built_in.collect()]
}

/// A server with no prefix must not answer to a pattern that is meant for another.
fn is_shadowed(name: &str, toolset: &Toolset, sources: &[&Arc<Toolset>]) -> bool {
    let mut prefixes = sources.iter().map(|other| &other.prefix).filter(|prefix| !prefix.is_empty());
    toolset.prefix.is_empty() && prefixes.any(|prefix| name.starts_with(prefix))
}

impl Picks {
    /// The tools that an agent with this config would have.
    pub fn names(config: &config::Agent, sources: &[&Arc<Toolset>], built_in: &[&Arc<Toolset>]) -> BTreeSet<Arc<str>> {
        shelves(config, sources, built_in)
            .iter()
            .flatten()
            .flat_map(Shelf::tools)
            .map(|tool| Arc::clone(&tool.name))
            .collect()
    }

    /// The Builder's: it calls only `family`, and finds but cannot call every tool of `sources`.
    pub fn of_builder(sources: &[&Arc<Toolset>], family: &Arc<Toolset>) -> Self {
        let whole = sources.iter().map(|toolset| {
            toolset.index();
            Shelf::new(toolset, 0..toolset.tools.len(), |name| !is_shadowed(name, toolset, sources))
        });
        Self { unlisted: whole.collect(), ..Self::new(&config::Agent::default(), &[], &[family]) }
    }

    /// The sources that [`Picks::search`] looks in.
    pub fn searched(&self) -> Vec<&Arc<Toolset>> {
        self.unlisted.iter().map(|shelf| &shelf.toolset).collect()
    }

    pub fn new(config: &config::Agent, sources: &[&Arc<Toolset>], built_in: &[&Arc<Toolset>]) -> Self {
        let [picked, built_in] = shelves(config, sources, built_in);
        let (mut listed, unlisted) = if config.tool_search { (Vec::new(), picked) } else { (picked, Vec::new()) };
        listed.extend(built_in);

        // What is slow is done now, off the call path.
        let mut tools = HashMap::default();
        for tool in listed.iter().chain(&unlisted).flat_map(Shelf::tools) {
            if let Err(error) = tool.handler.checker().validator() {
                tracing::error!(tool = %tool.name, error, "a tool's schema does not compile; its calls are refused");
            }
            tools.insert(Arc::clone(&tool.name), Arc::clone(tool));
        }
        for shelf in &unlisted {
            shelf.toolset.index();
        }
        let definitions = listed.iter().flat_map(|shelf| {
            Rope::slices(&shelf.toolset.definitions, shelf.tools().map(|tool| tool.definition.clone()))
        });
        let held = tools.keys().filter(|name| config.asks(name)).cloned().collect();
        Self { tools, held, list: list_rope(definitions.collect()), gzipped_list: OnceLock::new(), unlisted }
    }

    /// The definitions of the unlisted tools that fit `query` best.
    pub fn search(&self, query: &str, limit: usize) -> Value {
        let shelves: Vec<_> = self.unlisted.iter().map(|shelf| (shelf.toolset.index(), &shelf.places[..])).collect();
        let named = self.unlisted.iter().enumerate().find_map(|(at, shelf)| {
            let place = *shelf.toolset.by_name.get(query.trim())?;
            shelf.places.binary_search(&place).is_ok().then_some((at, place))
        });
        let ranked = rank(&shelves, query, limit).into_iter().filter(|found| Some(*found) != named);
        let found = named.into_iter().chain(ranked).take(limit).filter_map(|(at, place)| {
            Some(Tape::parse(self.unlisted[at].toolset.definition(place), &mut Vec::new()).ok()?.root().to_value())
        });
        json!({"tools": Value::from_iter(found)})
    }
}

fn matching(config: &config::Agent, toolset: &Toolset) -> BTreeSet<usize> {
    let mut places = BTreeSet::new();
    for pattern in config.tools.iter().filter(|pattern| pattern.may_reach(&toolset.prefix)) {
        if pattern.stem() == pattern.as_str() {
            places.extend(toolset.by_name.get(pattern.as_str()));
        } else {
            places.extend((0..toolset.tools.len()).filter(|place| pattern.matches(&toolset.tools[*place].name)));
        }
    }
    places
}
