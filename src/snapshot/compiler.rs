//! Compiles one workspace's changed rows, and again only those of its agents that a change can affect.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use uuid::Uuid;

use super::data_api::DataApis;
use super::registries::Registries;
use super::site::{Agents, ServedSite, compile_site, may_have_calls};
use super::skip_if_unreadable;
use super::workspace::{AgentCompiler, SharedTables, SourceKey, StoredAgent, Workspace};
use crate::config::{self, AgentId, NamePattern, Slug, WorkspaceId};
use crate::providers::remote::ServerState;
use crate::store::RuntimeKey;
use crate::store::StoreError;
use crate::store::resources::{Kind, Resource};
use crate::tool::{Agent, Toolset};
use crate::workspace::skills::Skill;

/// What has happened to one workspace's resources since it was last compiled.
#[derive(Default)]
pub struct Changes {
    /// These come before `rows`, which may use a deleted resource's slug, or restore it.
    pub deleted: HashSet<Uuid>,
    pub rows: HashMap<Uuid, ChangedRow>,
}

pub struct ChangedRow {
    pub row: Resource,
    /// An agent's keys, or a workspace's builder keys.
    pub keys: Box<[RuntimeKey]>,
}

impl ChangedRow {
    /// It reads only that key, so it works for a row that cannot be compiled too.
    pub fn is_disabled(&self) -> bool {
        #[derive(Deserialize)]
        struct Switch {
            enabled: bool,
        }
        self.row.body().is_ok_and(|switch: Switch| !switch.enabled)
    }
}

impl Changes {
    pub fn delete(&mut self, id: Uuid) {
        self.rows.remove(&id);
        self.deleted.insert(id);
    }

    pub fn extend(&mut self, later: Self) {
        for id in later.deleted {
            self.delete(id);
        }
        self.rows.extend(later.rows);
    }
}

/// What goes into the snapshot.
#[derive(Default)]
pub struct Compiled {
    pub agents: Vec<Arc<Agent>>,
    pub sites: Vec<ServedSite>,
    /// Only if they have changed.
    pub sources: Option<Sources>,
    /// All data APIs. Only the operator's job has them.
    pub data_apis: Option<imbl::HashMap<Slug, Arc<Toolset>>>,
}

pub struct Sources {
    pub toolsets: Arc<[Arc<Toolset>]>,
    /// It searches them. `None` if the workspace has no builder key.
    pub builder: Option<Arc<Agent>>,
}

pub struct Compiler {
    pub id: WorkspaceId,
    workspace: Workspace,
    /// The kind and slug of each source, skill and agent, for when it is deleted.
    slugs: HashMap<Uuid, (Kind, Slug)>,
    /// The agents to compile again. The Builder's id is the workspace's.
    stale: HashSet<Uuid>,
    tables: SharedTables,
    agents: Agents,
    /// The sites that have `calls`. Each is compiled again when it or one of its agents has changed.
    calling_sites: HashMap<Uuid, CallingSite>,
}

struct CallingSite {
    row: Resource,
    agents: HashSet<Slug>,
    is_stale: bool,
}

impl Compiler {
    pub fn new(id: WorkspaceId) -> Self {
        Self {
            id,
            workspace: Workspace::default(),
            slugs: HashMap::new(),
            stale: HashSet::new(),
            tables: SharedTables::new(),
            agents: Agents::new(),
            calling_sites: HashMap::new(),
        }
    }

    /// After an error, it must be given the same changes again. A row that cannot be compiled is no error: it is logged,
    /// and what was served of it stays.
    pub async fn compile(
        &mut self,
        changes: &Changes,
        data_apis: &DataApis,
        registries: &Registries,
    ) -> Result<Compiled, StoreError> {
        for id in &changes.deleted {
            self.remove(*id, registries);
        }
        let mut compiled = Compiled::default();
        if self.id == WorkspaceId::OPERATOR {
            let mut toolsets = imbl::HashMap::new();
            for (slug, data_api) in data_apis {
                if let Some(toolset) = data_api.toolset(registries).await? {
                    toolsets.insert(slug.clone(), toolset);
                }
            }
            compiled.data_apis = Some(toolsets);
            return Ok(compiled);
        }
        for changed in changes.rows.values() {
            if let Err(error) = self.update(changed, &mut compiled, registries).await {
                skip_if_unreadable(&changed.row, error)?;
            }
        }
        self.update_data_apis(data_apis, registries).await?;
        self.compile_stale_agents(&mut compiled, registries);
        for site in self.calling_sites.values_mut().filter(|site| site.is_stale) {
            site.is_stale = false;
            match compile_site(&site.row, &self.agents, registries) {
                Ok(served) => compiled.sites.push(served),
                Err(error) => skip_if_unreadable(&site.row, error)?,
            }
        }
        Ok(compiled)
    }

    fn remove(&mut self, id: Uuid, registries: &Registries) {
        registries.rate_limiters.forget(id);
        registries.source_rates.forget(id);
        registries.concurrency.forget(id);
        registries.mcp_sessions.forget(id);
        self.workspace.agents.remove(&id);
        self.calling_sites.remove(&id);
        match self.slugs.remove(&id) {
            Some((Kind::Agent, slug)) => self.set_agent(slug, None),
            Some((Kind::Skill, slug)) => self.set_skill(slug, None),
            Some(key) => self.set_source(key, None),
            None => {}
        }
    }

    async fn update(
        &mut self,
        changed: &ChangedRow,
        compiled: &mut Compiled,
        registries: &Registries,
    ) -> Result<(), StoreError> {
        let ChangedRow { row, keys } = changed;
        let slug = row.slug.parse::<Slug>().map_err(StoreError::Unreadable)?;
        match row.kind {
            Kind::Workspace => {
                self.workspace.builder_keys = keys.clone();
                self.workspace.settings = row.body()?;
                self.stale.insert(row.id);
                self.stale.extend(self.workspace.agents.keys());
            }
            Kind::Connection | Kind::McpServer => {
                let toolset = registries.toolset(row).await?;
                if row.kind == Kind::McpServer {
                    let state: ServerState = row.state()?;
                    let names = state.names.into_iter().map(|assigned| assigned.name);
                    self.workspace
                        .server_names
                        .insert(slug.clone(), names.collect());
                }
                self.slugs.insert(row.id, (row.kind, slug.clone()));
                self.set_source((row.kind, slug), Some(toolset));
            }
            Kind::Agent => {
                // The last version that could be read is kept, but not its access.
                if let Some(old) = self.workspace.agents.get_mut(&row.id) {
                    old.keys = keys.clone();
                    old.config.enabled &= !changed.is_disabled();
                }
                let agent = StoredAgent {
                    config: row.body()?,
                    keys: keys.clone(),
                };
                self.workspace.agents.insert(row.id, agent);
                self.slugs.insert(row.id, (row.kind, slug));
                self.stale.insert(row.id);
            }
            Kind::Site if may_have_calls(row) => {
                let config: config::Site = row.body()?;
                let agents = config.gateway_calls().map(|(.., call)| call.agent.clone());
                let site = CallingSite {
                    row: row.clone(),
                    agents: agents.collect(),
                    is_stale: true,
                };
                self.calling_sites.insert(row.id, site);
            }
            Kind::Site => {
                self.calling_sites.remove(&row.id);
                compiled
                    .sites
                    .push(compile_site(row, &self.agents, registries)?);
            }
            Kind::Skill => {
                let skill = Skill::new(slug.clone(), row.body()?);
                self.slugs.insert(row.id, (row.kind, slug.clone()));
                self.set_skill(slug, Some(skill));
            }
            Kind::DataApi | Kind::Webhook | Kind::LeadList | Kind::Login => {}
        }
        Ok(())
    }

    /// Sets or removes a compiled agent, and marks the sites that call it.
    fn set_agent(&mut self, slug: Slug, agent: Option<Arc<Agent>>) {
        for site in self.calling_sites.values_mut() {
            site.is_stale |= site.agents.contains(&slug);
        }
        match agent {
            Some(agent) => self.agents.insert(slug, agent),
            None => self.agents.remove(&slug),
        };
    }

    /// Sets or removes a skill, and marks the agents that name it.
    fn set_skill(&mut self, slug: Slug, skill: Option<Skill>) {
        for (id, agent) in &self.workspace.agents {
            if agent.config.code_execution.skills.contains(&slug) {
                self.stale.insert(*id);
            }
        }
        match skill {
            Some(skill) => self.workspace.skills.insert(slug, Arc::new(skill)),
            None => self.workspace.skills.remove(&slug),
        };
    }

    /// Sets or removes a connection or an MCP server.
    fn set_source(&mut self, key: SourceKey, new: Option<Arc<Toolset>>) {
        let old = match new.clone() {
            Some(toolset) => self.workspace.sources.insert(key, toolset),
            None => self.workspace.sources.remove(&key),
        };
        self.mark_agents_selecting(old.as_ref(), new.as_ref());
    }

    async fn update_data_apis(
        &mut self,
        data_apis: &DataApis,
        registries: &Registries,
    ) -> Result<(), StoreError> {
        let enabled = BTreeSet::from_iter(self.workspace.settings.data_apis.clone());
        self.workspace
            .data_apis
            .retain(|slug, _| enabled.contains(slug));
        for slug in enabled {
            let new = match data_apis.get(&slug) {
                Some(data_api) => data_api.toolset(registries).await?,
                None => None,
            };
            let old = match new.clone() {
                Some(toolset) => self.workspace.data_apis.insert(slug, toolset),
                None => self.workspace.data_apis.remove(&slug),
            };
            if old.as_ref().map(Arc::as_ptr) != new.as_ref().map(Arc::as_ptr) {
                self.mark_agents_selecting(old.as_ref(), new.as_ref());
            }
        }
        Ok(())
    }

    /// Marks the Builder, and the agents that could select a tool of a source as it was or as it is now.
    fn mark_agents_selecting(&mut self, old: Option<&Arc<Toolset>>, new: Option<&Arc<Toolset>>) {
        let may_match = |pattern: &NamePattern| {
            let mut versions = old.into_iter().chain(new);
            versions.any(|source| pattern.may_match_prefix(&source.prefix))
        };
        self.stale.insert(self.id.0);
        for (id, agent) in &self.workspace.agents {
            let config = &agent.config;
            if config.tools.iter().chain(&config.prompts).any(may_match)
                || !config.resources.is_empty()
            {
                self.stale.insert(*id);
            }
        }
    }

    fn compile_stale_agents(&mut self, compiled: &mut Compiled, registries: &Registries) {
        let stale = std::mem::take(&mut self.stale);
        let has_new_sources = stale.contains(&self.id.0);
        if has_new_sources {
            self.tables.clear();
        } else if self.tables.len() > 2 * self.workspace.agents.len() {
            self.tables.retain(|_, table| table.strong_count() > 0);
        }
        let sources = self.workspace.all_sources();
        let mut compiler = AgentCompiler::new(self.id, &self.workspace, &sources, registries);
        for id in &stale {
            if let Some(stored) = self.workspace.agents.get(id) {
                compiled
                    .agents
                    .push(compiler.agent(AgentId(*id), stored, &mut self.tables));
            }
        }
        if has_new_sources {
            let builder = compiler.builder();
            compiled.sources = Some(Sources {
                toolsets: sources.into(),
                builder,
            });
        }
        for agent in &compiled.agents {
            if let Some((_, slug)) = self.slugs.get(&agent.id.0) {
                self.set_agent(slug.clone(), Some(Arc::clone(agent)));
            }
        }
    }
}
