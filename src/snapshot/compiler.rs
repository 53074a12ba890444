//! Turns changed rows into the next snapshot, and compiles again only the agents that a change can affect.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use uuid::Uuid;

use super::registries::Registries;
use super::workspace::{AgentCompiler, SourceKey, StoredAgent, Workspace};
use super::{Site, Snapshot};
use crate::config::{self, AgentId, Digest, NamePattern, Slug, WorkspaceId};
use crate::providers::remote::ServerState;
use crate::sites::CompiledSite;
use crate::store::StoreError;
use crate::store::resources::{Kind, Resource};
use crate::tool::Toolset;
use crate::workspace::skills::Skill;

#[derive(Serialize, Deserialize)]
pub struct SiteState {
    pub public_id: Arc<str>,
}

#[derive(Default)]
pub struct Compiler {
    draft: Snapshot,
    workspaces: HashMap<Uuid, Workspace>,
    /// Where each resource is, for when it is deleted.
    locations: HashMap<Uuid, ResourceLocation>,
    /// The agents to compile again, by workspace. A Builder's id is its workspace's.
    stale: HashMap<Uuid, HashSet<Uuid>>,
}

enum ResourceLocation {
    Workspace,
    DataApi(Slug),
    Source { workspace: Uuid, key: SourceKey },
    Agent { workspace: Uuid },
    Site(Arc<str>),
    Skill { workspace: Uuid, slug: Slug },
}

impl Compiler {
    /// Deletions come before the rows of the same reload, which may use a deleted resource's slug.
    pub fn remove(&mut self, id: Uuid, registries: &Registries) {
        registries.rate_limiters.forget(id);
        registries.concurrency.forget(id);
        registries.mcp_sessions.forget(id);
        let Some(location) = self.locations.remove(&id) else {
            return;
        };
        match location {
            ResourceLocation::Workspace => {
                self.workspaces.remove(&id);
                self.draft.sources.remove(&WorkspaceId(id));
                self.draft.builders.remove(&WorkspaceId(id));
            }
            ResourceLocation::DataApi(slug) => self.set_data_api(slug, None),
            ResourceLocation::Source { workspace, key } => self.set_source(workspace, key, None),
            ResourceLocation::Agent { workspace } => {
                if let Some(workspace) = self.workspaces.get_mut(&workspace) {
                    workspace.agents.remove(&id);
                }
                self.draft.agents.remove(&AgentId(id));
            }
            ResourceLocation::Site(public_id) => {
                self.draft.sites.remove(&public_id);
            }
            ResourceLocation::Skill { workspace, slug } => self.set_skill(workspace, slug, None),
        }
    }

    /// A row that cannot be compiled is [`StoreError::Unreadable`], and leaves what was served of it in place.
    pub async fn update(
        &mut self,
        row: &Resource,
        keys: Vec<Digest>,
        registries: &Registries,
        db: &mut PgConnection,
    ) -> Result<(), StoreError> {
        let workspace = row.workspace_id.unwrap_or(row.id);
        let slug = || row.slug.parse::<Slug>().map_err(StoreError::Unreadable);
        let location = match row.kind {
            Kind::Workspace => {
                let settings = row.body()?;
                let entry = self.workspaces.entry(workspace).or_default();
                entry.settings = settings;
                entry.builder_keys = keys.into();
                let stale = self.stale.entry(workspace).or_default();
                stale.insert(workspace);
                stale.extend(entry.agents.keys());
                ResourceLocation::Workspace
            }
            Kind::DataApi => {
                let toolset = registries.toolset(row, db).await?;
                self.set_data_api(slug()?, Some(toolset));
                ResourceLocation::DataApi(slug()?)
            }
            Kind::Connection | Kind::McpServer => {
                let toolset = registries.toolset(row, db).await?;
                let entry = self.workspaces.entry(workspace).or_default();
                if row.kind == Kind::McpServer {
                    let state: ServerState = row.state()?;
                    let names = state.names.into_iter().map(|assigned| assigned.name);
                    entry.server_names.insert(slug()?, names.collect());
                }
                let key = (row.kind, slug()?);
                self.set_source(workspace, key.clone(), Some(toolset));
                ResourceLocation::Source { workspace, key }
            }
            Kind::Agent => {
                let agent = StoredAgent {
                    config: row.body()?,
                    keys: keys.into(),
                };
                let entry = self.workspaces.entry(workspace).or_default();
                entry.agents.insert(row.id, agent);
                self.stale.entry(workspace).or_default().insert(row.id);
                ResourceLocation::Agent { workspace }
            }
            Kind::Site => {
                let config: config::Site = row.body()?;
                let SiteState { public_id } = row.state()?;
                let site = Site {
                    rate_limiter: registries.rate_limiters.of(row.id, &config.rate()),
                    compiled: CompiledSite::compile(row.id, &config),
                };
                self.draft
                    .sites
                    .insert(Arc::clone(&public_id), Arc::new(site));
                ResourceLocation::Site(public_id)
            }
            Kind::Skill => {
                let skill = Skill::new(slug()?, row.body()?);
                self.workspaces.entry(workspace).or_default();
                self.set_skill(workspace, slug()?, Some(skill));
                ResourceLocation::Skill {
                    workspace,
                    slug: slug()?,
                }
            }
            // These are read from PostgreSQL when they are used.
            Kind::Webhook | Kind::LeadList => return Ok(()),
        };
        self.locations.insert(row.id, location);
        Ok(())
    }

    /// Sets or removes a skill, and marks the agents that name it.
    fn set_skill(&mut self, id: Uuid, slug: Slug, skill: Option<Skill>) {
        let Some(workspace) = self.workspaces.get_mut(&id) else {
            return;
        };
        let stale = self.stale.entry(id).or_default();
        for (agent_id, agent) in &workspace.agents {
            if agent.config.code_execution.skills.contains(&slug) {
                stale.insert(*agent_id);
            }
        }
        match skill {
            Some(skill) => workspace.skills.insert(slug, Arc::new(skill)),
            None => workspace.skills.remove(&slug),
        };
    }

    /// Sets or removes a connection or an MCP server.
    fn set_source(&mut self, id: Uuid, key: SourceKey, new: Option<Arc<Toolset>>) {
        let Some(workspace) = self.workspaces.get_mut(&id) else {
            return;
        };
        let old = match new.clone() {
            Some(toolset) => workspace.sources.insert(key, toolset),
            None => workspace.sources.remove(&key),
        };
        let stale = self.stale.entry(id).or_default();
        stale.insert(id);
        stale.extend(agents_selecting(workspace, &old, &new));
    }

    fn set_data_api(&mut self, slug: Slug, new: Option<Arc<Toolset>>) {
        let old = match new.clone() {
            Some(toolset) => self.draft.data_apis.insert(slug.clone(), toolset),
            None => self.draft.data_apis.remove(&slug),
        };
        for (id, workspace) in &self.workspaces {
            if workspace.settings.data_apis.contains(&slug) {
                let stale = self.stale.entry(*id).or_default();
                stale.insert(*id);
                stale.extend(agents_selecting(workspace, &old, &new));
            }
        }
    }

    pub fn finish(&mut self, revision: i64, registries: &Registries) -> Snapshot {
        for (id, stale) in self.stale.drain() {
            let Some(workspace) = self.workspaces.get(&id) else {
                continue;
            };
            let workspace_id = WorkspaceId(id);
            let sources = workspace.all_sources(&self.draft.data_apis);
            let mut compiler = AgentCompiler::new(workspace_id, workspace, &sources, registries);
            for agent_id in &stale {
                if let Some(stored) = workspace.agents.get(agent_id) {
                    let agent = compiler.agent(AgentId(*agent_id), stored);
                    self.draft.agents.insert(agent.id, agent);
                }
            }
            if stale.contains(&id) {
                match compiler.builder() {
                    Some(builder) => self.draft.builders.insert(workspace_id, builder),
                    None => self.draft.builders.remove(&workspace_id),
                };
                self.draft.sources.insert(workspace_id, sources.into());
            }
        }
        self.draft.revision = revision;
        self.draft.clone()
    }
}

/// The agents that could select a tool of a source, as it was or as it is now.
fn agents_selecting(
    workspace: &Workspace,
    old: &Option<Arc<Toolset>>,
    new: &Option<Arc<Toolset>>,
) -> impl Iterator<Item = Uuid> {
    let may_match = move |pattern: &NamePattern| {
        old.iter()
            .chain(new)
            .any(|source| pattern.may_match_prefix(&source.prefix))
    };
    workspace
        .agents
        .iter()
        .filter(move |(_, agent)| agent.config.tools.iter().any(may_match))
        .map(|(id, _)| *id)
}
