//! The next snapshot. Revoked keys, disabled agents, deletions, logins and members go into it as soon as they are read. Everything else
//! waits until its workspace has been compiled.

use std::collections::HashMap;
use std::sync::Arc;

use uuid::Uuid;

use super::compiler::{ChangedRow, Changes, Compiled};
use super::data_api::{DataApi, DataApis};
use super::site::ServedSite;
use super::{Backlog, Snapshot};
use crate::config::{AgentId, Members, Slug, WorkspaceId, WorkspaceSettings};
use crate::store::RuntimeKey;
use crate::store::resources::{Kind, Resource};
use crate::tool::Agent;

#[derive(Default)]
pub struct Draft {
    pub snapshot: Snapshot,
    /// The revision that is being read.
    pub reading: i64,
    pub data_apis: DataApis,
    /// What has been read, and is in no job yet.
    pub pending: HashMap<WorkspaceId, Changes>,
    /// Each resource's workspace. A workspace's is itself.
    owners: HashMap<Uuid, WorkspaceId>,
    /// Those of the sites that are served.
    public_ids: HashMap<Uuid, Arc<str>>,
    enabled_data_apis: HashMap<WorkspaceId, Vec<Slug>>,
}

impl Draft {
    pub fn delete(&mut self, id: Uuid) {
        let Some(owner) = self.owners.remove(&id) else {
            return;
        };
        self.changes_of(owner).delete(id);
        self.snapshot.people.remove(owner, id);
        self.snapshot.agents.remove(&AgentId(id));
        self.snapshot.builders.remove(&WorkspaceId(id));
        self.snapshot.sources.remove(&WorkspaceId(id));
        self.enabled_data_apis.remove(&WorkspaceId(id));
        if let Some(public_id) = self.public_ids.remove(&id) {
            self.snapshot.sites.remove(&public_id);
        }
        if owner == WorkspaceId::OPERATOR {
            self.delete_data_api(id);
        }
    }

    fn delete_data_api(&mut self, id: Uuid) {
        let found = self
            .data_apis
            .iter()
            .find(|(_, data_api)| data_api.row.id == id)
            .map(|(slug, _)| slug.clone());
        if let Some(slug) = found {
            self.data_apis.remove(&slug);
            self.mark_users_of(&slug);
        }
    }

    pub fn update(&mut self, changed: ChangedRow) {
        let row = &changed.row;
        let mut owner = row.owner();
        match row.kind {
            // These are read from PostgreSQL when they are used.
            Kind::Webhook | Kind::LeadList => return,
            Kind::Login => {
                self.owners.insert(row.id, owner);
                return self.snapshot.people.set_login(row);
            }
            Kind::DataApi => return self.update_data_api(changed.row),
            Kind::Workspace => {
                owner = WorkspaceId(row.id);
                let mut members = Members::default();
                if let Ok(settings) = row.body::<WorkspaceSettings>() {
                    members = settings.members;
                    self.enabled_data_apis.insert(owner, settings.data_apis);
                }
                self.snapshot.people.set_members(owner, members);
                if let Some(builder) = self.snapshot.builders.get_mut(&owner) {
                    restrict(builder, &changed);
                }
            }
            Kind::Agent => {
                if let Some(agent) = self.snapshot.agents.get_mut(&AgentId(row.id)) {
                    restrict(agent, &changed);
                }
            }
            Kind::Connection | Kind::McpServer | Kind::Site | Kind::Skill => {}
        }
        self.owners.insert(row.id, owner);
        self.changes_of(owner).rows.insert(changed.row.id, changed);
    }

    fn update_data_api(&mut self, row: Resource) {
        let Ok(slug) = row.slug.parse::<Slug>() else {
            return;
        };
        self.owners.insert(row.id, WorkspaceId::OPERATOR);
        let previous = self.data_apis.get(&slug).map(Arc::as_ref);
        let data_api = DataApi::new(row, previous, self.snapshot.data_apis.get(&slug));
        self.data_apis.insert(slug.clone(), Arc::new(data_api));
        self.mark_users_of(&slug);
    }

    /// Makes sure that each workspace which enables the data API gets a job, as well as the operator.
    fn mark_users_of(&mut self, data_api: &Slug) {
        let mut users = vec![WorkspaceId::OPERATOR];
        for (workspace, enabled) in &self.enabled_data_apis {
            if enabled.contains(data_api) {
                users.push(*workspace);
            }
        }
        for workspace in users {
            self.changes_of(workspace);
        }
    }

    fn changes_of(&mut self, workspace: WorkspaceId) -> &mut Changes {
        let new = Backlog {
            served: self.snapshot.revision,
            latest: self.reading,
        };
        self.snapshot
            .compiling
            .entry(workspace)
            .or_insert(new)
            .latest = self.reading;
        self.pending.entry(workspace).or_default()
    }

    pub fn exists(&self, workspace: WorkspaceId) -> bool {
        self.owners.contains_key(&workspace.0)
    }

    pub fn add_site(&mut self, owner: WorkspaceId, served: ServedSite) {
        self.owners.insert(served.id, owner);
        self.public_ids
            .insert(served.id, Arc::clone(&served.public_id));
        self.snapshot.sites.insert(served.public_id, served.site);
    }

    /// Adds what a job has compiled from `revision`, less what has been revoked, disabled or deleted since.
    pub fn add_compiled(&mut self, workspace: WorkspaceId, revision: i64, compiled: Compiled) {
        for agent in compiled.agents {
            if let Some(agent) = self.still_allowed(agent) {
                self.snapshot.agents.insert(agent.id, agent);
            }
        }
        for site in compiled.sites {
            if self.owners.contains_key(&site.id) {
                self.add_site(workspace, site);
            }
        }
        if let Some(sources) = compiled.sources
            && self.exists(workspace)
        {
            self.snapshot.sources.insert(workspace, sources.toolsets);
            match sources
                .builder
                .and_then(|builder| self.still_allowed(builder))
            {
                Some(builder) => self.snapshot.builders.insert(workspace, builder),
                None => self.snapshot.builders.remove(&workspace),
            };
        }
        if let Some(data_apis) = compiled.data_apis {
            self.snapshot.data_apis = data_apis;
        }
        if !self.pending.contains_key(&workspace) {
            self.snapshot.compiling.remove(&workspace);
        } else if let Some(backlog) = self.snapshot.compiling.get_mut(&workspace) {
            backlog.served = revision;
        }
    }

    fn still_allowed(&self, mut agent: Arc<Agent>) -> Option<Arc<Agent>> {
        let id = agent.id.0;
        let pending = self.pending.get(&agent.workspace);
        if let Some(newer) = pending.and_then(|changes| changes.rows.get(&id)) {
            restrict(&mut agent, newer);
        }
        self.owners.contains_key(&id).then_some(agent)
    }
}

/// Takes from a compiled agent or Builder the access that its newer row no longer gives. It grants nothing.
fn restrict(agent: &mut Arc<Agent>, newer: &ChangedRow) {
    let is_disabled = newer.is_disabled();
    let is_kept = |key: &&RuntimeKey| newer.keys.iter().any(|kept| kept.digest == key.digest);
    let keys: Box<[_]> = agent.keys.iter().filter(is_kept).cloned().collect();
    if is_disabled || keys.len() < agent.keys.len() {
        let agent = Arc::make_mut(agent);
        agent.keys = keys;
        agent.is_enabled &= !is_disabled;
    }
}
