//! Turns changed rows into the next snapshot, recompiling only what they touch.
//!
//! Taking in a row twice does no harm, so a reload that fails half way is simply run again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use uuid::Uuid;

use super::agent::Picks;
use super::{Agent, Site, Snapshot};
use crate::config::{self, AgentId, Digest, Slug, SourceKind, WorkspaceId, WorkspaceSettings};
use crate::families::api::{self, Access, Blueprint, Catalogs, StoredSource};
use crate::sites::Answers;
use crate::store::resources::{Kind, Resource};
use crate::store::{Store, StoreError};
use crate::tool::{Buckets, Toolset};
use crate::upstream::oauth::{Grant, Vault};
use crate::usage::Wallets;

/// What outlives snapshots.
pub struct Parts {
    pub store: Store,
    pub catalogs: Catalogs,
    pub vault: Vault,
    pub buckets: Buckets,
    pub wallets: Arc<Wallets>,
}

#[derive(Serialize, Deserialize)]
pub struct SiteState {
    pub public_id: Arc<str>,
}

#[derive(Default)]
pub struct Compiler {
    draft: Snapshot,
    data_apis: HashMap<Slug, Toolset>,
    workspaces: HashMap<Uuid, Workspace>,
    /// Where each resource is, for when it is deleted.
    places: HashMap<Uuid, Place>,
    /// Agents to compile again, after their workspace's id.
    stale: HashSet<(Uuid, Uuid)>,
}

#[derive(Default)]
struct Workspace {
    settings: WorkspaceSettings,
    connections: BTreeMap<Slug, Toolset>,
    agents: HashMap<Uuid, (config::Agent, Box<[Digest]>)>,
}

enum Place {
    Workspace,
    Source { workspace: Option<Uuid>, slug: Slug },
    Agent { workspace: Uuid },
    Site(Arc<str>),
}

impl Compiler {
    /// Deletions come before the rows of the same reload, which may use a deleted resource's slug.
    pub fn remove(&mut self, id: Uuid, parts: &Parts) {
        parts.buckets.forget(id);
        match self.places.remove(&id) {
            Some(Place::Workspace) => drop(self.workspaces.remove(&id)),
            Some(Place::Source { workspace, slug }) => self.set_source(workspace, slug, None),
            Some(Place::Agent { workspace }) => {
                self.workspaces.get_mut(&workspace).map(|workspace| workspace.agents.remove(&id));
                self.draft.agents.remove(&AgentId(id));
            }
            Some(Place::Site(public_id)) => drop(self.draft.sites.remove(&public_id)),
            None => {}
        }
    }

    /// A row that cannot be compiled is [`StoreError::Unreadable`], and leaves what was served of it in place.
    pub async fn update(
        &mut self,
        row: &Resource,
        keys: Vec<Digest>,
        parts: &Parts,
        db: &mut PgConnection,
    ) -> Result<(), StoreError> {
        let workspace = row.workspace_id.unwrap_or(row.id);
        let place = match row.kind {
            Kind::Workspace => {
                let (settings, entry) = (row.body()?, self.workspaces.entry(row.id).or_default());
                entry.settings = settings;
                self.stale.extend(entry.agents.keys().map(|agent| (row.id, *agent)));
                Place::Workspace
            }
            Kind::DataApi | Kind::Connection => {
                let stored = StoredSource::read(row, &parts.store.cipher)?;
                let toolset = compile_source(&stored, parts, db).await?;
                self.set_source(row.workspace_id, stored.slug.clone(), Some(toolset));
                Place::Source { workspace: row.workspace_id, slug: stored.slug }
            }
            Kind::Agent => {
                self.workspaces.entry(workspace).or_default().agents.insert(row.id, (row.body()?, keys.into()));
                self.stale.insert((workspace, row.id));
                Place::Agent { workspace }
            }
            Kind::Site => {
                let (config, SiteState { public_id }): (config::Site, _) = (row.body()?, row.state()?);
                let site = Site {
                    bucket: parts.buckets.of(row.id, &config.rate()),
                    answers: Answers::compile(row.id, &config),
                };
                self.draft.sites.insert(Arc::clone(&public_id), Arc::new(site));
                Place::Site(public_id)
            }
        };
        self.places.insert(row.id, place);
        Ok(())
    }

    /// Sets or removes a connection, or with no `workspace` a data API, and marks the agents that could pick from it.
    fn set_source(&mut self, workspace: Option<Uuid>, slug: Slug, toolset: Option<Toolset>) {
        let prefix = workspace.map_or(SourceKind::DataApi, |_| SourceKind::Connection).prefix(&slug);
        let users: Vec<_> = match workspace {
            Some(id) => self.workspaces.get_key_value(&id).into_iter().collect(),
            None => self.workspaces.iter().filter(|(_, user)| user.settings.data_apis.contains(&slug)).collect(),
        };
        for (id, user) in users {
            let picking =
                user.agents.iter().filter(|(_, (agent, _))| agent.tools.iter().any(|pick| pick.may_reach(&prefix)));
            self.stale.extend(picking.map(|(agent, _)| (*id, *agent)));
        }
        match (workspace, toolset) {
            (None, Some(toolset)) => self.data_apis.insert(slug, toolset),
            (None, None) => self.data_apis.remove(&slug),
            (Some(id), Some(toolset)) => self.workspaces.entry(id).or_default().connections.insert(slug, toolset),
            (Some(id), None) => self.workspaces.get_mut(&id).and_then(|workspace| workspace.connections.remove(&slug)),
        };
    }

    pub fn finish(&mut self, revision: i64, parts: &Parts) -> Snapshot {
        for (workspace_id, id) in std::mem::take(&mut self.stale) {
            let Some(workspace) = self.workspaces.get(&workspace_id) else { continue };
            let Some((config, keys)) = workspace.agents.get(&id) else { continue };
            let mut enabled: Vec<_> = workspace.settings.data_apis.iter().collect();
            enabled.sort();
            enabled.dedup();
            let toolsets =
                enabled.into_iter().filter_map(|slug| self.data_apis.get(slug)).chain(workspace.connections.values());
            let agent = Agent {
                id: AgentId(id),
                workspace: WorkspaceId(workspace_id),
                keys: keys.clone(),
                is_enabled: config.enabled,
                bucket: parts.buckets.of(id, &config.rate()),
                wallet: parts.wallets.of(WorkspaceId(workspace_id)),
                picks: Picks::new(config, toolsets),
            };
            self.draft.agents.insert(agent.id, Arc::new(agent));
        }
        self.draft.revision = revision;
        self.draft.clone()
    }
}

async fn compile_source(stored: &StoredSource, parts: &Parts, db: &mut PgConnection) -> Result<Toolset, StoreError> {
    let catalog = parts.catalogs.of(&mut *db, stored).await?;
    let blueprint = Blueprint::new(stored, &catalog).map_err(|problem| StoreError::Unreadable(problem.to_string()))?;
    let grant = match &blueprint.access {
        Access::OAuth(client) => Some(Grant::load(&parts.vault, db, stored.id, (**client).clone()).await?),
        _ => None,
    };
    Ok(api::toolset(stored, &catalog, blueprint, grant, &parts.buckets))
}
