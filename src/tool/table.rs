//! One agent's tools: the table that listing, searching and calling all read.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::content::AgentContent;
use super::policies::policies;
use super::search::{ToolPosition, rank};
use super::{Tool, Toolset};
use crate::config::{self, Digest, NamePattern};
use crate::http::Rope;
use crate::http::gzip::Gzipped;
use crate::json::Tape;
use crate::mcp::{Call, list_rope};
use crate::rules::Policy;

pub struct ToolTable {
    pub tools: HashMap<Arc<str>, Arc<Tool>>,
    /// Only of the tools that have a call which is not simply allowed.
    policies: HashMap<Arc<str>, Policy>,
    /// Whether any of its calls can wait for approval.
    pub has_held_calls: bool,
    /// Only if nothing alters its results.
    lists_output_schemas: bool,
    /// The `tools/list` response up to its id, as slices of the toolsets' definitions.
    pub list: Rope,
    /// Built when a client first accepts gzip.
    pub gzipped_list: OnceLock<Gzipped>,
    pub content: Option<AgentContent>,
    /// Whether any of its calls can reach an MCP server.
    pub has_servers: bool,
    /// After how long a call's client is told that it is still running. `None` if every client waits for its call's end.
    pub call_wait: Option<Duration>,
    /// Whether any of its calls can become an MCP task.
    pub offers_tasks: bool,
    list_digest: OnceLock<Digest>,
    listed: Vec<ToolSubset>,
    /// The tools that only Apps' pages call. They are listed only to a client that shows Apps.
    for_pages: Vec<ToolSubset>,
    /// With tool search, the tools that search can find but `tools/list` leaves out.
    unlisted: Vec<ToolSubset>,
    /// The prefixes of the workspace's sources that start with another, and those others. Usually there are none.
    nested_prefixes: Vec<String>,
}

pub const DEFAULT_CALL_WAIT: Duration = Duration::from_secs(45);
/// An agent has it if it has a `call_wait` or held calls. A token that is narrowed keeps it.
pub const CALL_RESULT_TOOL: &str = "agnt_call_result";
/// An agent has it if it has held calls. A token that is narrowed keeps it.
pub const WITHDRAW_TOOL: &str = "agnt_call_withdraw";
/// An agent has it unless its results are never cut. A token that is narrowed keeps it.
pub const RESULT_READ_TOOL: &str = "agnt_result_read";
/// The tools with which a model finds and calls the others. A token that is narrowed keeps them.
const SEARCH_TOOLS_PREFIX: &str = "agnt_tools_";

/// Some of the tools of a toolset.
#[derive(Clone)]
struct ToolSubset {
    toolset: Arc<Toolset>,
    /// Indices into the toolset's tools, sorted.
    indices: Vec<usize>,
}

impl ToolSubset {
    fn new(
        toolset: &Arc<Toolset>,
        indices: impl IntoIterator<Item = usize>,
        keep: impl Fn(&str) -> bool,
    ) -> Self {
        let indices = indices
            .into_iter()
            .filter(|index| keep(&toolset.tools[*index].name))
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

/// The tools of `sources` that the agent selects and does not exclude.
fn selected_subsets(config: &config::Agent, sources: &[&Arc<Toolset>]) -> Vec<ToolSubset> {
    let subsets = sources.iter().map(|toolset| {
        let indices = matching_indices(config, toolset, sources);
        let rivals = if indices.is_empty() {
            Vec::new()
        } else {
            rivals_of(toolset, sources)
        };
        ToolSubset::new(toolset, indices, |name| {
            !config.excludes(name) && !is_shadowed(name, toolset, &rivals)
        })
    });
    subsets
        .filter(|subset| !subset.indices.is_empty())
        .collect()
}

fn take_tools_for_pages(selected: &mut [ToolSubset]) -> Vec<ToolSubset> {
    let mut taken = Vec::new();
    for ToolSubset { toolset, indices } in selected {
        let for_pages = indices.extract_if(.., |index| {
            toolset.is_only_for_pages(&toolset.tools[*index].name)
        });
        taken.push(ToolSubset::new(toolset, for_pages, |_| true));
    }
    taken.retain(|subset| !subset.indices.is_empty());
    taken
}

fn call_wait(config: &config::Agent, selected: &[ToolSubset]) -> Option<Duration> {
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    let mut timeouts = selected
        .iter()
        .flat_map(ToolSubset::tools)
        .filter_map(|tool| tool.handler.timeout());
    let has_long_tools = timeouts.any(config::is_long);
    config
        .call_wait_seconds
        .map(seconds)
        .or(has_long_tools.then_some(DEFAULT_CALL_WAIT))
}

/// The tools of `built_in` that the agent does not exclude, and has a use for.
fn built_in_subsets(
    config: &config::Agent,
    built_in: &[&Arc<Toolset>],
    call_wait: Option<Duration>,
) -> Vec<ToolSubset> {
    let has_held_calls = config.may_ask();
    let has_use_for = |name: &str| match name {
        CALL_RESULT_TOOL => has_held_calls || call_wait.is_some(),
        WITHDRAW_TOOL => has_held_calls,
        RESULT_READ_TOOL => config.max_result_len().is_some(),
        _ => true,
    };
    built_in
        .iter()
        .map(|toolset| {
            ToolSubset::new(toolset, 0..toolset.tools.len(), |name| {
                !config.excludes(name) && has_use_for(name)
            })
        })
        .collect()
}

/// The other sources whose tools can have the same names as those of `toolset`. A server with no prefix is no rival: it
/// always gives way.
fn rivals_of<'a>(toolset: &Toolset, sources: &[&'a Arc<Toolset>]) -> Vec<&'a Toolset> {
    let is_rival = |other: &&Toolset| {
        let is_nested =
            other.prefix.starts_with(&toolset.prefix) || toolset.prefix.starts_with(&other.prefix);
        is_nested && !other.prefix.is_empty() && other.prefix != toolset.prefix
    };
    sources
        .iter()
        .map(|source| &***source)
        .filter(is_rival)
        .collect()
}

/// Whether a tool is left out, so that a pattern or a call that is meant for another source cannot reach it. That is so if
/// its server has no prefix and its name has another source's, or if another source has a tool of its name.
fn is_shadowed(name: &str, toolset: &Toolset, rivals: &[&Toolset]) -> bool {
    rivals.iter().any(|rival| {
        name.starts_with(&rival.prefix)
            && (toolset.prefix.is_empty() || rival.by_name.contains_key(name))
    })
}

fn nested_prefixes(sources: &[&Arc<Toolset>]) -> Vec<String> {
    let mut prefixes = Vec::from_iter(sources.iter().map(|source| source.prefix.as_str()));
    prefixes.retain(|prefix| !prefix.is_empty());
    prefixes.sort_unstable();
    let mut nested = Vec::new();
    for (index, outer) in prefixes.iter().enumerate() {
        let inner = prefixes[index + 1..]
            .iter()
            .take_while(|other| other.starts_with(outer));
        nested.extend(inner.flat_map(|inner| [outer.to_string(), inner.to_string()]));
    }
    nested
}

fn list_of(subsets: &[ToolSubset], with_output_schemas: bool) -> Rope {
    let mut pieces = Vec::new();
    for subset in subsets {
        let definitions = &subset.toolset.definitions;
        let mut ranges = Vec::new();
        for tool in subset.tools() {
            let Some(schema) = tool.output_schema.as_ref().filter(|_| with_output_schemas) else {
                ranges.push(tool.definition.clone());
                continue;
            };
            // It goes before the definition's closing brace.
            let brace = tool.definition.end - 1;
            ranges.push(tool.definition.start..brace);
            pieces.extend(Rope::slices(definitions, ranges.drain(..)));
            pieces.extend([Bytes::from_static(br#","outputSchema":"#), schema.clone()]);
            ranges.push(brace..brace + 1);
        }
        pieces.extend(Rope::slices(definitions, ranges));
    }
    list_rope("tools", pieces)
}

impl ToolTable {
    /// The tools that an agent with this config would have.
    pub fn names(
        config: &config::Agent,
        sources: &[&Arc<Toolset>],
        built_in: &[&Arc<Toolset>],
    ) -> BTreeSet<Arc<str>> {
        let selected = selected_subsets(config, sources);
        let built_in = built_in_subsets(config, built_in, call_wait(config, &selected));
        selected
            .iter()
            .chain(&built_in)
            .flat_map(ToolSubset::tools)
            .map(|tool| Arc::clone(&tool.name))
            .collect()
    }

    /// The length of the definitions that `tools/list` would have for an agent with this config, tool by tool.
    pub fn listed_lens(
        config: &config::Agent,
        sources: &[&Arc<Toolset>],
        built_in: &[&Arc<Toolset>],
    ) -> Vec<usize> {
        let selected = selected_subsets(config, sources);
        let mut listed = built_in_subsets(config, built_in, call_wait(config, &selected));
        if !config.tool_search {
            listed.extend(selected);
        }
        let tools = listed.iter().flat_map(ToolSubset::tools);
        tools.map(|tool| tool.definition.len() - 1).collect()
    }

    /// The Builder's table. The Builder can call only `builder_tools`. It can find every tool of `sources`, but not call it.
    pub fn of_builder(sources: &[&Arc<Toolset>], builder_tools: &Arc<Toolset>) -> Self {
        let searchable = sources.iter().map(|toolset| {
            toolset.search_index();
            let rivals = rivals_of(toolset, sources);
            ToolSubset::new(toolset, 0..toolset.tools.len(), |name| {
                !is_shadowed(name, toolset, &rivals)
            })
        });
        Self {
            unlisted: searchable.collect(),
            ..Self::new(&config::Agent::default(), &[], &[builder_tools])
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
        let mut selected = selected_subsets(config, sources);
        let has_server_tools = selected
            .iter()
            .any(|subset| subset.toolset.content.is_some());
        let call_wait = call_wait(config, &selected);
        let mut for_pages = take_tools_for_pages(&mut selected);
        // A host shows a tool's page only if that tool is listed.
        if config.tool_search {
            let with_page = selected.iter().map(|ToolSubset { toolset, indices }| {
                ToolSubset::new(toolset, indices.clone(), |name| toolset.has_page(name))
            });
            for_pages.extend(with_page.filter(|subset| !subset.indices.is_empty()));
        }
        let (mut listed, unlisted) = if config.tool_search {
            (Vec::new(), selected)
        } else {
            (selected, Vec::new())
        };
        listed.extend(built_in_subsets(config, built_in, call_wait));

        // Validators and search indexes are slow to build, so they are built now rather than during a call.
        let mut tools = HashMap::default();
        for tool in listed
            .iter()
            .chain(&unlisted)
            .chain(&for_pages)
            .flat_map(ToolSubset::tools)
        {
            if let Err(error) = tool.handler.argument_validator().validator() {
                tracing::error!(tool = %tool.name, error, "a tool's schema does not compile; its calls are refused");
            }
            tools.insert(Arc::clone(&tool.name), Arc::clone(tool));
        }
        for subset in &unlisted {
            subset.toolset.search_index();
        }
        let subsets = || listed.iter().chain(&unlisted).chain(&for_pages);
        let in_toolsets = subsets().flat_map(|subset| {
            subset
                .indices
                .iter()
                .map(|index| (&*subset.toolset, *index))
        });
        let policies = policies(config, in_toolsets);
        let has_held_calls = policies.values().any(Policy::may_ask);
        let lists_output_schemas = config.max_result_len().is_none() && config.redact.is_empty();
        let content = AgentContent::new(config, sources, &tools);
        Self {
            has_servers: has_server_tools || content.is_some(),
            offers_tasks: call_wait.is_some()
                || has_held_calls
                || tools.values().any(|tool| tool.handler.may_make_task()),
            call_wait,
            content,
            list_digest: OnceLock::new(),
            for_pages,
            tools,
            policies,
            has_held_calls,
            lists_output_schemas,
            list: list_of(&listed, lists_output_schemas),
            gzipped_list: OnceLock::new(),
            listed,
            unlisted,
            nested_prefixes: nested_prefixes(sources),
        }
    }

    /// What runs `call`.
    pub fn tool_for(&self, call: Call<'_>) -> Option<&Arc<Tool>> {
        if call.is_for_tool {
            return self.tools.get(call.name);
        }
        self.content.as_ref()?.handlers.get(call.name)
    }

    /// A warning for each of the agent's `prompts` and `resources` that gives it nothing.
    pub fn unmatched_content<'a>(
        &'a self,
        config: &'a config::Agent,
    ) -> impl Iterator<Item = String> {
        let content = self.content.as_ref();
        let prompts = config
            .prompts
            .iter()
            .filter(move |pattern| content.is_none_or(|content| !content.has_prompt(pattern)));
        let servers = config
            .resources
            .iter()
            .filter(move |slug| content.is_none_or(|content| !content.reads(slug.as_str())));
        let prompts = prompts.map(|pattern| format!("`{}` matches no prompt", pattern.as_str()));
        prompts.chain(
            servers
                .map(|slug| format!("`{slug}` in `resources` is no MCP server of the workspace")),
        )
    }

    /// `None` if every call of the tool is allowed.
    pub fn policy(&self, name: &str) -> Option<&Policy> {
        self.policies.get(name)
    }

    /// The one that the tool would have under `config`.
    pub fn policy_under(&self, config: &config::Agent, name: &str) -> Option<Policy> {
        policies(config, self.locate(name).into_iter()).remove(name)
    }

    /// Whether a call of the tool can wait for approval.
    pub fn may_ask(&self, name: &str) -> bool {
        self.has_held_calls && self.policy(name).is_some_and(Policy::may_ask)
    }

    /// Its toolset, and its index there.
    fn locate(&self, name: &str) -> Option<(&Toolset, usize)> {
        [&self.listed, &self.unlisted, &self.for_pages]
            .into_iter()
            .find_map(|subsets| {
                let position = find(subsets, name)?;
                Some((&*subsets[position.subset].toolset, position.tool))
            })
    }

    /// As in `tools/list`.
    pub fn definition(&self, name: &str) -> Option<&[u8]> {
        self.locate(name)
            .map(|(toolset, index)| toolset.definition(index))
    }

    pub fn is_read_only(&self, name: &str) -> bool {
        self.locate(name)
            .is_some_and(|(toolset, index)| toolset.is_read_only(index))
    }

    pub fn is_only_for_pages(&self, name: &str) -> bool {
        self.locate(name)
            .is_some_and(|(toolset, _)| toolset.is_only_for_pages(name))
    }

    pub fn has_tools_for_pages(&self) -> bool {
        !self.for_pages.is_empty()
    }

    /// It changes when any client's list does.
    pub fn list_digest(&self) -> Digest {
        *self
            .list_digest
            .get_or_init(|| Digest::of_parts(self.custom_list(None, true).pieces()))
    }

    /// Whether a token that is narrowed to `patterns` keeps the tool `name`.
    pub fn keeps(&self, patterns: &[NamePattern], name: &str) -> bool {
        let mut subsets = self
            .listed
            .iter()
            .chain(&self.unlisted)
            .chain(&self.for_pages);
        subsets.any(|subset| {
            subset.toolset.by_name.contains_key(name)
                && self.selects(patterns, &subset.toolset, name)
        })
    }

    fn selects(&self, patterns: &[NamePattern], toolset: &Toolset, name: &str) -> bool {
        let selects = |pattern: &NamePattern| {
            let source = || pattern.source_among(self.nested_prefixes.iter().map(String::as_str));
            pattern.matches(name) && source().is_none_or(|prefix| prefix == toolset.prefix)
        };
        name.starts_with(SEARCH_TOOLS_PREFIX)
            || matches!(name, CALL_RESULT_TOOL | WITHDRAW_TOOL | RESULT_READ_TOOL)
            || patterns.iter().any(selects)
    }

    fn narrow(&self, subsets: &[ToolSubset], patterns: &[NamePattern]) -> Vec<ToolSubset> {
        let narrow = |ToolSubset { toolset, indices }: &ToolSubset| {
            ToolSubset::new(toolset, indices.iter().copied(), |name| {
                self.selects(patterns, toolset, name)
            })
        };
        subsets.iter().map(narrow).collect()
    }

    /// [`ToolTable::list`] for a token that is narrowed to `patterns`, or for a client that shows Apps.
    pub fn custom_list(&self, patterns: Option<&[NamePattern]>, shows_apps: bool) -> Rope {
        let mut subsets = self.listed.clone();
        if shows_apps {
            subsets.extend_from_slice(&self.for_pages);
        }
        match patterns {
            Some(patterns) => list_of(&self.narrow(&subsets, patterns), self.lists_output_schemas),
            None => list_of(&subsets, self.lists_output_schemas),
        }
    }

    /// The definitions of the unlisted tools that match `query` best. A tool with exactly that name comes first. With
    /// `patterns`, only the tools that they pick are found.
    pub fn search(&self, query: &str, limit: usize, patterns: Option<&[NamePattern]>) -> Value {
        let narrowed = patterns.map(|patterns| self.narrow(&self.unlisted, patterns));
        let subsets = narrowed.as_ref().unwrap_or(&self.unlisted);
        let indexes: Vec<_> = subsets
            .iter()
            .map(|subset| (subset.toolset.search_index(), &subset.indices[..]))
            .collect();
        let exact_match = find(subsets, query.trim());
        let other_matches = rank(&indexes, query, limit)
            .into_iter()
            .filter(|position| Some(*position) != exact_match);
        let definitions = exact_match
            .into_iter()
            .chain(other_matches)
            .take(limit)
            .filter_map(|position| definition_at(subsets, position));
        json!({"tools": Value::from_iter(definitions)})
    }
}

fn find(subsets: &[ToolSubset], name: &str) -> Option<ToolPosition> {
    for (subset_index, subset) in subsets.iter().enumerate() {
        if let Some(&tool) = subset.toolset.by_name.get(name)
            && subset.indices.binary_search(&tool).is_ok()
        {
            return Some(ToolPosition {
                subset: subset_index,
                tool,
            });
        }
    }
    None
}

fn definition_at(subsets: &[ToolSubset], position: ToolPosition) -> Option<Value> {
    let toolset = &subsets[position.subset].toolset;
    let mut scratch = Vec::new();
    let tape = Tape::parse(toolset.definition(position.tool), &mut scratch).ok()?;
    Some(tape.root().to_value())
}

/// The indices of the tools that the agent's `tools` pick from `toolset`, which is one of `sources`.
fn matching_indices(
    config: &config::Agent,
    toolset: &Toolset,
    sources: &[&Arc<Toolset>],
) -> BTreeSet<usize> {
    let mut indices = BTreeSet::new();
    for pattern in &config.tools {
        if !pattern.may_match_prefix(&toolset.prefix) {
            continue;
        }
        let source = pattern.source_among(sources.iter().map(|source| source.prefix.as_str()));
        if source.is_some_and(|prefix| prefix != toolset.prefix) {
            continue;
        }
        let has_wildcard = pattern.stem() != pattern.as_str();
        if has_wildcard {
            for (index, tool) in toolset.tools.iter().enumerate() {
                if pattern.matches(&tool.name) {
                    indices.insert(index);
                }
            }
        } else if let Some(&index) = toolset.by_name.get(pattern.as_str()) {
            indices.insert(index);
        }
    }
    indices
}
