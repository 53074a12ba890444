//! Turns changed rows into the next snapshot, recompiling only what they touch.
//!
//! Taking in a row twice does no harm, so a reload that fails half way is simply run again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Site, Snapshot};
use crate::approvals::ApprovalSettings;
use crate::config::{self, AgentId, Digest, NamePattern, Slug, WorkspaceId, WorkspaceSettings};
use crate::providers::api::{self, Catalogs, ResolvedSource, StoredSource};
use crate::providers::remote::{self, McpClient, ServerState, SessionManagers, StoredServer};
use crate::providers::{BuiltIn, UpstreamAuth};
use crate::sites::CompiledSite;
use crate::store::resources::{Kind, Resource};
use crate::store::{Store, StoreError};
use crate::tool::{Agent, ConcurrencyLimits, RateLimiters, ToolTable, Toolset};
use crate::upstream::oauth::TokenStore;
use crate::usage::{Accounts, Payer};
use crate::workspace::skills::Skill;

/// What outlives snapshots.
pub struct Registries {
    pub store: Store,
    pub catalogs: Catalogs,
    pub token_store: TokenStore,
    pub rate_limiters: RateLimiters,
    pub concurrency: ConcurrencyLimits,
    pub accounts: Arc<Accounts>,
    pub mcp_sessions: SessionManagers,
    pub built_in: Arc<BuiltIn>,
    pub builder: Arc<Toolset>,
}

impl Registries {
    /// With no limits on its calls.
    pub async fn server_account(
        &self,
        stored: &StoredServer,
        db: &mut PgConnection,
    ) -> Result<UpstreamAuth, StoreError> {
        let access = stored
            .access()
            .map_err(|problem| StoreError::Unreadable(problem.to_string()))?;
        UpstreamAuth::open(
            stored.id,
            &stored.config.source,
            access,
            &self.token_store,
            db,
        )
        .await
    }

    async fn toolset(
        &self,
        row: &Resource,
        db: &mut PgConnection,
    ) -> Result<Arc<Toolset>, StoreError> {
        if row.kind == Kind::McpServer {
            let stored = StoredServer::read(row, &self.store.cipher)?;
            let accepted = stored.load_accepted(&mut *db).await?.unwrap_or_default();
            let catalog =
                tokio::task::block_in_place(|| remote::Catalog::compile(&stored, &accepted));
            let account = self.server_account(&stored, db).await?;
            let account = account.limited(
                stored.id,
                &stored.config.source,
                &self.rate_limiters,
                &self.concurrency,
            );
            return Ok(remote::toolset(
                &stored,
                catalog,
                &McpClient::new(&stored, account, &self.mcp_sessions)?,
            ));
        }
        let stored = StoredSource::read(row, &self.store.cipher)?;
        let catalog = self.catalogs.of(&mut *db, &stored).await?;
        let ResolvedSource {
            targets,
            access,
            hazard,
            ..
        } = ResolvedSource::new(&stored, &catalog)
            .map_err(|problem| StoreError::Unreadable(problem.to_string()))?;
        let account =
            UpstreamAuth::open(stored.id, &stored.source, access, &self.token_store, db).await?;
        let account = account.limited(
            stored.id,
            &stored.source,
            &self.rate_limiters,
            &self.concurrency,
        );
        if let Some(hazard) = &hazard {
            tracing::error!(source = row.slug, id = %row.id, "a source's calls are refused: {hazard}");
        }
        Ok(api::toolset(
            &stored,
            api::Upstream {
                catalog,
                targets,
                account,
                hazard,
            },
        ))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SiteState {
    pub public_id: Arc<str>,
}

/// In this order, sources are listed.
type SourceKey = (Kind, Slug);

#[derive(Default)]
pub struct Compiler {
    draft: Snapshot,
    workspaces: HashMap<Uuid, Workspace>,
    /// Where each resource is, for when it is deleted.
    locations: HashMap<Uuid, ResourceLocation>,
    /// Agents to compile again, after their workspace's id. A Builder's id is its workspace's.
    stale: HashSet<(Uuid, Uuid)>,
}

#[derive(Default)]
struct Workspace {
    settings: WorkspaceSettings,
    builder_keys: Box<[Digest]>,
    skills: HashMap<Slug, Arc<Skill>>,
    sources: BTreeMap<SourceKey, Arc<Toolset>>,
    /// Every name that each MCP server's tools have had.
    server_names: HashMap<Slug, Vec<String>>,
    agents: HashMap<Uuid, (config::Agent, Box<[Digest]>)>,
}

impl Workspace {
    /// The MCP servers' tools that a guard nearly names. `None` if it matches a tool, also one that has gone.
    fn near_misses(
        &self,
        guard: &NamePattern,
        sources: &[&Arc<Toolset>],
    ) -> Option<Vec<NamePattern>> {
        let former = self.server_names.values().flatten().map(String::as_str);
        if sources
            .iter()
            .flat_map(|source| source.names())
            .chain(former)
            .any(|name| guard.matches(name))
        {
            return None;
        }
        let servers = self
            .sources
            .iter()
            .filter(|((kind, _), _)| *kind == Kind::McpServer);
        Some(guard.near_misses(servers.flat_map(|(_, server)| server.names())))
    }
}

enum ResourceLocation {
    Workspace,
    Source {
        workspace: Option<Uuid>,
        key: SourceKey,
    },
    Agent {
        workspace: Uuid,
    },
    Site(Arc<str>),
    Skill {
        workspace: Uuid,
        slug: Slug,
    },
}

impl Compiler {
    /// Deletions come before the rows of the same reload, which may use a deleted resource's slug.
    pub fn remove(&mut self, id: Uuid, parts: &Registries) {
        parts.rate_limiters.forget(id);
        parts.concurrency.forget(id);
        parts.mcp_sessions.forget(id);
        match self.locations.remove(&id) {
            Some(ResourceLocation::Workspace) => {
                self.workspaces.remove(&id);
                self.draft.sources.remove(&WorkspaceId(id));
                self.draft.builders.remove(&WorkspaceId(id));
            }
            Some(ResourceLocation::Source { workspace, key }) => {
                self.set_source(workspace, &key, None)
            }
            Some(ResourceLocation::Agent { workspace }) => {
                self.workspaces
                    .get_mut(&workspace)
                    .map(|workspace| workspace.agents.remove(&id));
                self.draft.agents.remove(&AgentId(id));
            }
            Some(ResourceLocation::Site(public_id)) => drop(self.draft.sites.remove(&public_id)),
            Some(ResourceLocation::Skill { workspace, slug })
                if self.workspaces.contains_key(&workspace) =>
            {
                self.set_skill(workspace, &slug, None)
            }
            Some(ResourceLocation::Skill { .. }) | None => {}
        }
    }

    /// A row that cannot be compiled is [`StoreError::Unreadable`], and leaves what was served of it in place.
    pub async fn update(
        &mut self,
        row: &Resource,
        keys: Vec<Digest>,
        parts: &Registries,
        db: &mut PgConnection,
    ) -> Result<(), StoreError> {
        let workspace = row.workspace_id.unwrap_or(row.id);
        let place = match row.kind {
            Kind::Workspace => {
                let (settings, entry) = (row.body()?, self.workspaces.entry(row.id).or_default());
                (entry.settings, entry.builder_keys) = (settings, keys.into());
                self.stale.extend(
                    entry
                        .agents
                        .keys()
                        .chain([&row.id])
                        .map(|agent| (row.id, *agent)),
                );
                ResourceLocation::Workspace
            }
            Kind::DataApi | Kind::Connection | Kind::McpServer => {
                let key = (row.kind, row.slug.parse().map_err(StoreError::Unreadable)?);
                self.set_source(row.workspace_id, &key, Some(parts.toolset(row, db).await?));
                if row.kind == Kind::McpServer {
                    let names = row
                        .state::<ServerState>()?
                        .names
                        .into_iter()
                        .map(|pin| pin.name)
                        .collect();
                    self.workspaces
                        .entry(workspace)
                        .or_default()
                        .server_names
                        .insert(key.1.clone(), names);
                }
                ResourceLocation::Source {
                    workspace: row.workspace_id,
                    key,
                }
            }
            Kind::Agent => {
                self.workspaces
                    .entry(workspace)
                    .or_default()
                    .agents
                    .insert(row.id, (row.body()?, keys.into()));
                self.stale.insert((workspace, row.id));
                ResourceLocation::Agent { workspace }
            }
            Kind::Site => {
                let (config, SiteState { public_id }): (config::Site, _) =
                    (row.body()?, row.state()?);
                let site = Site {
                    rate_limiter: parts.rate_limiters.of(row.id, &config.rate()),
                    answers: CompiledSite::compile(row.id, &config),
                };
                self.draft
                    .sites
                    .insert(Arc::clone(&public_id), Arc::new(site));
                ResourceLocation::Site(public_id)
            }
            Kind::Skill => {
                let slug: Slug = row.slug.parse().map_err(StoreError::Unreadable)?;
                self.set_skill(
                    workspace,
                    &slug,
                    Some(Skill::new(slug.clone(), row.body()?)),
                );
                ResourceLocation::Skill { workspace, slug }
            }
            // These are read from PostgreSQL when they are used.
            Kind::Webhook | Kind::LeadList => return Ok(()),
        };
        self.locations.insert(row.id, place);
        Ok(())
    }

    /// Sets or removes a skill, and marks the agents that name it.
    fn set_skill(&mut self, id: Uuid, slug: &Slug, skill: Option<Skill>) {
        let workspace = self.workspaces.entry(id).or_default();
        workspace.skills.remove(slug);
        workspace
            .skills
            .extend(skill.map(|skill| (slug.clone(), Arc::new(skill))));
        let users = workspace
            .agents
            .iter()
            .filter(|(_, (agent, _))| agent.code_execution.skills.contains(slug));
        self.stale.extend(users.map(|(agent, _)| (id, *agent)));
    }

    /// Sets or removes a source, with no `workspace` a data API, and marks the agents that could pick from it.
    fn set_source(
        &mut self,
        workspace: Option<Uuid>,
        key: &SourceKey,
        toolset: Option<Arc<Toolset>>,
    ) {
        let old = match (workspace, toolset.clone()) {
            (None, Some(toolset)) => self.draft.data_apis.insert(key.1.clone(), toolset),
            (None, None) => self.draft.data_apis.remove(&key.1),
            (Some(id), Some(toolset)) => self
                .workspaces
                .entry(id)
                .or_default()
                .sources
                .insert(key.clone(), toolset),
            (Some(id), None) => self
                .workspaces
                .get_mut(&id)
                .and_then(|workspace| workspace.sources.remove(key)),
        };
        let users: Vec<_> = match workspace {
            Some(id) => self.workspaces.get_key_value(&id).into_iter().collect(),
            None => self
                .workspaces
                .iter()
                .filter(|(_, user)| user.settings.data_apis.contains(&key.1))
                .collect(),
        };
        let reaches = |pick: &NamePattern| {
            old.iter()
                .chain(&toolset)
                .any(|source| pick.may_reach(&source.prefix))
        };
        for (id, user) in users {
            let picking = user
                .agents
                .iter()
                .filter(|(_, (agent, _))| agent.tools.iter().any(reaches));
            self.stale.extend(
                picking
                    .map(|(agent, _)| agent)
                    .chain([id])
                    .map(|agent| (*id, *agent)),
            );
        }
    }

    pub fn finish(&mut self, revision: i64, parts: &Registries) -> Snapshot {
        // Many agents have the same guards.
        let mut near_misses = HashMap::new();
        for (workspace_id, id) in std::mem::take(&mut self.stale) {
            let Some(workspace) = self.workspaces.get(&workspace_id) else {
                continue;
            };
            let mut enabled: Vec<_> = workspace.settings.data_apis.iter().collect();
            enabled.sort();
            enabled.dedup();
            let enabled = enabled
                .into_iter()
                .filter_map(|slug| self.draft.data_apis.get(slug));
            let sources: Vec<_> = enabled.chain(workspace.sources.values()).collect();
            let (agent, owner) = (AgentId(id), WorkspaceId(workspace_id));
            if id == workspace_id {
                self.draft
                    .sources
                    .insert(owner, sources.iter().copied().cloned().collect());
            }
            let compile = |config: &config::Agent, keys: &[Digest], table| {
                Arc::new(Agent {
                    id: agent,
                    workspace: owner,
                    keys: keys.into(),
                    is_enabled: config.enabled,
                    records_payloads: config.record_payloads,
                    rate_limiter: parts.rate_limiters.of(id, &config.rate()),
                    budget: config.budget,
                    account: parts.accounts.of(Payer::Agent(agent)),
                    workspace_account: parts.accounts.of(Payer::Workspace(owner)),
                    approvals: ApprovalSettings::of(config),
                    database: config.workspace_db,
                    files: config.files.clone(),
                    quotas: workspace.settings.quotas,
                    skills: config
                        .code_execution
                        .skills
                        .iter()
                        .filter_map(|slug| workspace.skills.get(slug).cloned())
                        .collect(),
                    table,
                })
            };
            if let Some((config, keys)) = workspace.agents.get(&id) {
                let config = &mut config.clone();
                let mut seen = HashSet::new();
                config.code_execution.skills.retain(|slug| {
                    workspace.skills.contains_key(slug) && seen.insert(slug.clone())
                });
                if !workspace.server_names.is_empty() {
                    config.cover_near_misses(|guard| {
                        let known = near_misses.entry((workspace_id, guard.as_str().to_owned()));
                        known
                            .or_insert_with(|| workspace.near_misses(guard, &sources))
                            .clone()
                    });
                }
                let table = ToolTable::new(
                    config,
                    &sources,
                    &parts.built_in.of(config, &workspace.settings),
                );
                self.draft
                    .agents
                    .insert(agent, compile(config, keys, table));
            } else if id == workspace_id && workspace.builder_keys.is_empty() {
                self.draft.builders.remove(&owner);
            } else if id == workspace_id {
                let config = config::Agent {
                    enabled: true,
                    ..config::Agent::default()
                };
                let table = ToolTable::of_builder(&sources, &parts.builder);
                self.draft
                    .builders
                    .insert(owner, compile(&config, &workspace.builder_keys, table));
            }
        }
        self.draft.revision = revision;
        self.draft.clone()
    }
}
