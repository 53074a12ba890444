//! A workspace's config as the reloader keeps it, and how its agents are compiled from that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};

use uuid::Uuid;

use super::registries::Registries;
use crate::approvals::ApprovalSettings;
use crate::config::{self, AgentId, Digest, NamePattern, Slug, WorkspaceId, WorkspaceSettings};
use crate::results::Mask;
use crate::store::RuntimeKey;
use crate::store::resources::Kind;
use crate::tool::{Agent, ToolTable, Toolset};
use crate::usage::Payer;
use crate::workspace::skills::Skill;

/// Sources are listed in this key's order.
pub type SourceKey = (Kind, Slug);

/// The tables over a workspace's present sources, by a digest of what selects their tools. Agents that select alike
/// share one, and a change to anything else of an agent keeps it.
pub type SharedTables = HashMap<Digest, Weak<ToolTable>>;

#[derive(Default)]
pub struct Workspace {
    pub settings: WorkspaceSettings,
    pub builder_keys: Box<[RuntimeKey]>,
    pub skills: HashMap<Slug, Arc<Skill>>,
    /// Those that it has enabled.
    pub data_apis: BTreeMap<Slug, Arc<Toolset>>,
    pub sources: BTreeMap<SourceKey, Arc<Toolset>>,
    /// Every name that each MCP server's tools have had.
    pub server_names: HashMap<Slug, Vec<String>>,
    pub agents: HashMap<Uuid, StoredAgent>,
}

pub struct StoredAgent {
    pub config: config::Agent,
    pub keys: Box<[RuntimeKey]>,
}

impl Workspace {
    /// The data APIs that it has enabled, and then its own sources.
    pub fn all_sources(&self) -> Vec<Arc<Toolset>> {
        self.data_apis
            .values()
            .chain(self.sources.values())
            .cloned()
            .collect()
    }

    /// The MCP servers' tools that a guard nearly names. `None` if it matches a tool, also one that has gone.
    fn near_misses(
        &self,
        guard: &NamePattern,
        sources: &[&Arc<Toolset>],
    ) -> Option<Vec<NamePattern>> {
        let current = sources.iter().flat_map(|source| source.names());
        let former = self.server_names.values().flatten().map(String::as_str);
        if current.chain(former).any(|name| guard.matches(name)) {
            return None;
        }
        let servers = self
            .sources
            .iter()
            .filter(|((kind, _), _)| *kind == Kind::McpServer);
        Some(guard.near_misses(servers.flat_map(|(_, server)| server.names())))
    }
}

pub struct AgentCompiler<'a> {
    id: WorkspaceId,
    workspace: &'a Workspace,
    sources: Vec<&'a Arc<Toolset>>,
    registries: &'a Registries,
    /// By guard, since many agents have the same guards.
    near_misses: HashMap<String, Option<Vec<NamePattern>>>,
}

impl<'a> AgentCompiler<'a> {
    pub fn new(
        id: WorkspaceId,
        workspace: &'a Workspace,
        sources: &'a [Arc<Toolset>],
        registries: &'a Registries,
    ) -> Self {
        Self {
            id,
            workspace,
            sources: sources.iter().collect(),
            registries,
            near_misses: HashMap::new(),
        }
    }

    pub fn agent(
        &mut self,
        id: AgentId,
        stored: &StoredAgent,
        tables: &mut SharedTables,
    ) -> Arc<Agent> {
        let workspace = self.workspace;
        let mut config = stored.config.clone();
        let mut seen = HashSet::new();
        let skills = &mut config.code_execution.skills;
        skills.retain(|slug| workspace.skills.contains_key(slug) && seen.insert(slug.clone()));
        if !workspace.server_names.is_empty() {
            config.cover_near_misses(|guard| {
                let cached = self.near_misses.entry(guard.as_str().to_owned());
                cached
                    .or_insert_with(|| workspace.near_misses(guard, &self.sources))
                    .clone()
            });
        }
        let built_in = self.registries.built_in.of(&config, &workspace.settings);
        let key = selection_digest(&config, &built_in);
        let table = tables.get(&key).and_then(Weak::upgrade);
        let table =
            table.unwrap_or_else(|| Arc::new(ToolTable::new(&config, &self.sources, &built_in)));
        tables.insert(key, Arc::downgrade(&table));
        self.assemble(id, &config, &stored.keys, table)
    }

    /// `None` if the workspace has no builder key.
    pub fn builder(&self) -> Option<Arc<Agent>> {
        let keys = &self.workspace.builder_keys;
        if keys.is_empty() {
            return None;
        }
        let config = config::Agent {
            enabled: true,
            ..config::Agent::with_whole_results()
        };
        let table = ToolTable::of_builder(&self.sources, &self.registries.builder);
        Some(self.assemble(AgentId(self.id.0), &config, keys, Arc::new(table)))
    }

    fn assemble(
        &self,
        id: AgentId,
        config: &config::Agent,
        keys: &[RuntimeKey],
        table: Arc<ToolTable>,
    ) -> Arc<Agent> {
        let accounts = &self.registries.accounts;
        let skills = config.code_execution.skills.iter();
        let skills = skills.filter_map(|slug| self.workspace.skills.get(slug).cloned());
        Arc::new(Agent {
            id,
            workspace: self.id,
            keys: keys.into(),
            is_enabled: config.enabled,
            records_payloads: config.record_payloads,
            rate_limiter: self.registries.rate_limiters.of(id.0, &config.rate()),
            budget: config.budget,
            user_budget: config.user_budget,
            allows_sampling: config.sampling,
            gets_logs: config.logs,
            has_sign_in: config.sign_in,
            account: accounts.register_agent(id, &config.budget),
            workspace_account: accounts.of(Payer::Workspace(self.id)),
            approvals: ApprovalSettings::of(config),
            database: config.workspace_db,
            files: config.files.clone(),
            quotas: self.workspace.settings.quotas,
            mask: Mask::new(&config.redact).map(Arc::new),
            max_result_len: config.max_result_len(),
            skills: skills.collect(),
            table,
        })
    }
}

/// Covers all that [`ToolTable::new`] reads, except the sources.
fn selection_digest(config: &config::Agent, built_in: &[&Arc<Toolset>]) -> Digest {
    let built_in = Vec::from_iter(built_in.iter().map(|toolset| toolset.names().next()));
    let patterns = [
        &config.tools,
        &config.exclude_tools,
        &config.always_ask,
        &config.prompts,
    ];
    let mut bytes = Vec::new();
    crate::json::write(
        &mut bytes,
        &(
            patterns,
            &config.resources,
            config.tool_search,
            config.call_wait_seconds,
            (config.writes, &config.rules),
            (config.max_result_len().is_some(), config.redact.is_empty()),
            built_in,
        ),
    );
    Digest::of(bytes)
}
