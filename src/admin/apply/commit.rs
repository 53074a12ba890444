//! The short half of an apply: under the config lock, compares each resource with its row and writes what differs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use uuid::Uuid;

use super::merge::{Merged, NewBaseline};
use super::prepare::Prepared;
use super::report::{Change, Loss, MintedKey, Report, ToolChanges};
use super::{Options, rules};
use crate::admin::access::missing;
use crate::admin::servers::checks;
use crate::admin::{Admin, Caller};
use crate::config::{
    self, Config, Diagnostic, Feature, KeyScope, Slug, Source, SourceKind, Workspace, WorkspaceId,
    WorkspaceSettings, random_token,
};
use crate::http::ApiError;
use crate::providers::api::StoredSource;
use crate::providers::remote::{self, StoredServer};
use crate::snapshot::SiteState;
use crate::store::keys::{self, NewKey};
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::store::{ConfigTransaction, baselines, deleted};
use crate::workspace::leads::Leads;

pub(super) struct Commit<'a> {
    pub admin: &'a Admin,
    pub edit: ConfigTransaction,
    prepared: &'a mut Prepared,
    merged: &'a Merged,
    options: Options,
    pub report: Report,
    pub conflicts: Vec<Diagnostic>,
    workspace_ids: HashMap<Slug, Uuid>,
    /// A resource was edited after it was merged or prepared.
    is_stale: bool,
    /// Workspaces in which a changed agent has memory.
    needs_memory: BTreeSet<Uuid>,
}

/// A collection, its path in the config, and those of its rows that matter to this apply.
pub(super) struct Section {
    pub collection: Collection,
    pub path: String,
    pub rows: HashMap<String, Resource>,
}

impl Admin {
    /// `None` when the apply has to be prepared again. There is no revision after a dry run.
    pub(super) async fn commit(
        &self,
        caller: &Caller,
        config: &Config,
        prepared: &mut Prepared,
        merged: &Merged,
        options: Options,
    ) -> Result<Option<(Report, Option<i64>)>, ApiError> {
        let report = Report {
            dry_run: options.dry_run,
            warnings: std::mem::take(&mut prepared.warnings),
            ..Report::default()
        };
        let edit = ConfigTransaction::begin(self.store(), caller.actor()).await?;
        let mut commit = Commit {
            admin: self,
            edit,
            prepared,
            merged,
            options,
            report,
            conflicts: merged.conflicts.clone(),
            workspace_ids: HashMap::new(),
            is_stale: false,
            needs_memory: BTreeSet::new(),
        };

        let mut data_apis = commit
            .section(Collection::DATA_APIS, "", &config.data_apis, true)
            .await?;
        let known = data_apis
            .rows
            .keys()
            .cloned()
            .chain(config.data_apis.keys().map(ToString::to_string))
            .collect::<Vec<_>>();
        commit.sources(&mut data_apis, &config.data_apis).await?;
        let mut workspaces = commit
            .section(Collection::WORKSPACES, "", &config.workspaces, false)
            .await?;
        for (slug, workspace) in &config.workspaces {
            let row = workspaces.rows.get(slug.as_str());
            match caller {
                Caller::Workspace { id, .. } if row.is_none_or(|row| row.id != *id) => {
                    caller.must_be_operator("create workspaces")?
                }
                _ => {
                    commit
                        .workspace(caller, &mut workspaces, slug, workspace, &known)
                        .await?
                }
            }
        }
        if options.prune && !options.spare_data_apis {
            commit.prune(&mut data_apis).await?;
        }
        commit.check_prefixes(&data_apis, SourceKind::DataApi, &config.data_apis);

        commit.check_renames().await?;
        commit.save_baselines().await?;

        let Commit {
            mut edit,
            prepared,
            mut report,
            conflicts,
            is_stale,
            needs_memory,
            ..
        } = commit;
        if !prepared.problems.is_empty() {
            return Err(ApiError::problems(
                std::mem::take(&mut prepared.problems)
                    .into_iter()
                    .chain(conflicts)
                    .collect(),
            ));
        }
        if !conflicts.is_empty() && !is_stale {
            return Err(ApiError::conflicts(conflicts));
        }
        Ok(match (is_stale, options.dry_run) {
            (true, _) => None,
            (false, false) => {
                // First, so that the tools never appear without their table.
                for workspace in needs_memory {
                    self.workspace_services
                        .memories
                        .install(WorkspaceId(workspace))
                        .await?;
                    // An edit that is idle for too long is ended.
                    sqlx::Connection::ping(edit.db()).await?;
                }
                Some((report, Some(edit.commit().await?)))
            }
            (false, true) => {
                report.keys.clear();
                report.secrets.clear();
                Some((report, None))
            }
        })
    }
}

/// `Err` names the workspaces that still enable the data API.
pub async fn check_disabled(
    edit: &mut ConfigTransaction,
    data_api: &str,
) -> sqlx::Result<Result<(), String>> {
    let users: Vec<_> = resources::workspaces_enabling(edit.db(), data_api)
        .await?
        .into_iter()
        .take(10)
        .map(|row| row.slug)
        .collect();
    Ok(if users.is_empty() {
        Ok(())
    } else {
        Err(format!(
            "the data API `{data_api}` is still enabled in {}",
            users.join(", ")
        ))
    })
}

impl Commit<'_> {
    /// Loads the rows that `named` names, or with `whole` all of them.
    async fn section<T>(
        &mut self,
        collection: Collection,
        parent: &str,
        named: &BTreeMap<Slug, T>,
        whole: bool,
    ) -> sqlx::Result<Section> {
        let rows = match whole {
            true => collection.all(self.edit.db()).await?,
            false if named.is_empty() => Vec::new(),
            false => {
                collection
                    .named(
                        self.edit.db(),
                        &Vec::from_iter(named.keys().map(Slug::as_str)),
                    )
                    .await?
            }
        };
        let rows: HashMap<_, _> = rows
            .into_iter()
            .map(|row| (row.slug.clone(), row))
            .collect();
        let path = format!("{parent}{}", collection.kind.section());
        self.is_stale |= named.keys().any(|slug| {
            let merged_with = self.merged.revisions.get(&format!("{path}.{slug}"));
            merged_with.is_some_and(|revision| {
                *revision != rows.get(slug.as_str()).map(|row| row.revision)
            })
        });
        if let Some((_, expected)) = self
            .options
            .expected
            .filter(|(kind, _)| *kind == collection.kind)
        {
            for slug in named
                .keys()
                .filter(|slug| rows.get(slug.as_str()).map(Resource::version) != expected)
            {
                let message = if expected.is_some() {
                    "someone else has changed this since you read it; read it again"
                } else {
                    "that name is taken"
                };
                self.conflicts
                    .push(Diagnostic::new(format!("{path}.{slug}"), message));
            }
        }
        let new = Vec::from_iter(
            named
                .keys()
                .map(Slug::as_str)
                .filter(|slug| !rows.contains_key(*slug)),
        );
        if collection.kind.is_restorable() && !new.is_empty() {
            for slug in deleted::namesakes(self.edit.db(), collection, &new).await? {
                let warning = "this is a new one; a deleted one of that name still has its data, see `toolgate deleted list`";
                self.report
                    .warnings
                    .push(format!("{path}.{slug}: {warning}"));
            }
        }
        Ok(Section {
            collection,
            path,
            rows,
        })
    }

    async fn save_baselines(&mut self) -> sqlx::Result<()> {
        let rows = self.merged.baselines.iter().filter_map(
            |NewBaseline {
                 workspace,
                 kind,
                 slug,
                 baseline,
             }| {
                let workspace = match workspace {
                    Some(workspace) => Some(*self.workspace_ids.get(workspace)?),
                    None => None,
                };
                Some((
                    baselines::id_of(workspace, *kind, slug.as_str()),
                    workspace,
                    baseline,
                ))
            },
        );
        baselines::put(
            self.edit.db(),
            &self.admin.store().cipher,
            &Vec::from_iter(rows),
        )
        .await?;
        for new in self
            .merged
            .baselines
            .iter()
            .filter(|new| new.kind == Kind::Workspace)
        {
            if let Some(id) = self.workspace_ids.get(&new.slug) {
                baselines::claim_slug(self.edit.db(), *id, new.slug.as_str()).await?;
            }
        }
        baselines::forget(self.edit.db(), &self.merged.obsolete).await
    }

    async fn workspace(
        &mut self,
        caller: &Caller,
        all: &mut Section,
        slug: &Slug,
        workspace: &Workspace,
        data_apis: &[String],
    ) -> Result<(), ApiError> {
        let parent = format!("workspaces.{slug}.");
        let id = match &workspace.settings {
            None => {
                all.rows
                    .get(slug.as_str())
                    .ok_or_else(|| missing(Collection::WORKSPACES, slug.as_str()))?
                    .id
            }
            Some(settings) => {
                let unknown = settings
                    .data_apis
                    .iter()
                    .enumerate()
                    .filter(|(_, api)| !data_apis.iter().any(|known| known == api.as_str()));
                let unknown = unknown.map(|(at, api)| {
                    Diagnostic::new(
                        format!("{parent}data_apis[{at}]"),
                        format!("there is no data API `{api}`"),
                    )
                });
                self.prepared.problems.extend(unknown);
                let mut settings = settings.clone();
                if let Some(old) = all
                    .rows
                    .get(slug.as_str())
                    .filter(|_| !caller.is_operator())
                {
                    let WorkspaceSettings {
                        features, quotas, ..
                    } = old.body()?;
                    if (workspace.names_features && settings.features != features)
                        || (workspace.names_quotas && settings.quotas != quotas)
                    {
                        caller.must_be_operator("set features and quotas")?;
                    }
                    (settings.features, settings.quotas) = (features, quotas);
                }
                if !workspace.lead_lists.is_empty()
                    && !settings.features.contains(&Feature::Prospector)
                {
                    self.report.warnings.push(format!(
                        "{parent}lead_lists: agents see these only with `features: [prospector]`"
                    ));
                }
                let (id, row) = self.plain(all, slug, &settings, || "{}".into())?;
                self.edit.put(row.as_slice()).await?;
                id
            }
        };
        self.workspace_ids.insert(slug.clone(), id);
        let prune = self.options.prune;

        let connections = self
            .own_sources(
                Collection::of(id, Kind::Connection),
                &parent,
                &workspace.connections,
            )
            .await?;
        self.check_prefixes(&connections, SourceKind::Connection, &workspace.connections);
        let servers = self
            .own_sources(
                Collection::of(id, Kind::McpServer),
                &parent,
                &workspace.mcp_servers,
            )
            .await?;
        let others = servers
            .rows
            .values()
            .map(|row| StoredServer::read(row, &self.admin.store().cipher));
        let others =
            others.map(|other| other.map(|other| (other.prefix(), other.slug.to_string(), false)));
        self.conflicts.extend(rules::server_conflicts(
            &servers.path,
            &workspace.mcp_servers,
            others.collect::<Result<_, _>>()?,
        ));

        let mut agents = self
            .section(
                Collection::of(id, Kind::Agent),
                &parent,
                &workspace.agents,
                prune,
            )
            .await?;
        let (mut rows, mut minted) = (Vec::new(), Vec::new());
        for (name, agent) in &workspace.agents {
            let (is_new, path) = (
                !agents.rows.contains_key(name.as_str()),
                format!("{}.{name}", agents.path),
            );
            let (agent_id, row) = self.plain(&mut agents, name, agent, || "{}".into())?;
            if is_new {
                let key = NewKey::mint(KeyScope::Agent, id, Some(agent_id));
                let (workspace, agent, mcp_url) = (
                    slug.to_string(),
                    name.to_string(),
                    self.admin.mcp_url(agent_id),
                );
                self.report.keys.push(MintedKey {
                    path: path.clone(),
                    workspace,
                    agent,
                    id: agent_id,
                    key: key.key.clone(),
                    mcp_url,
                });
                minted.push(key);
            }
            self.report.agents.push((path, agent_id));
            self.needs_memory
                .extend((agent.memory_enabled && row.is_some()).then_some(id));
            rows.extend(row);
        }
        let mut sites = self
            .section(
                Collection::of(id, Kind::Site),
                &parent,
                &workspace.sites,
                prune,
            )
            .await?;
        for (name, site) in &workspace.sites {
            let state = || {
                serde_json::json!(SiteState {
                    public_id: random_token::<12>("site_").into()
                })
                .to_string()
            };
            rows.extend(self.plain(&mut sites, name, site, state)?.1);
        }
        let mut lists = self
            .section(
                Collection::of(id, Kind::LeadList),
                &parent,
                &workspace.lead_lists,
                prune,
            )
            .await?;
        for (name, list) in &workspace.lead_lists {
            self.check_key(&lists, name, list).await?;
            rows.extend(self.plain(&mut lists, name, list, || "{}".into())?.1);
        }
        let mut skills = self
            .section(
                Collection::of(id, Kind::Skill),
                &parent,
                &workspace.skills,
                prune,
            )
            .await?;
        for (name, skill) in &workspace.skills {
            rows.extend(self.plain(&mut skills, name, skill, || "{}".into())?.1);
        }
        let mut webhooks = self
            .section(
                Collection::of(id, Kind::Webhook),
                &parent,
                &workspace.webhooks,
                prune,
            )
            .await?;
        for (name, webhook) in &workspace.webhooks {
            rows.extend(self.webhook(&mut webhooks, name, webhook)?);
        }
        self.edit.put(&rows).await?;
        keys::insert(&mut self.edit, &minted).await?;
        for section in [
            &mut agents,
            &mut sites,
            &mut lists,
            &mut skills,
            &mut webhooks,
        ] {
            self.prune(section).await?;
        }
        Ok(())
    }

    /// Leads are stored under their keys, so another key would mix two kinds in one list.
    async fn check_key(
        &mut self,
        lists: &Section,
        slug: &Slug,
        list: &config::LeadList,
    ) -> Result<(), ApiError> {
        if let Some(old) = lists.rows.get(slug.as_str())
            && old.body::<config::LeadList>()?.key != list.key
            && Leads(old.id).exist(self.edit.db()).await?
        {
            let message =
                "a list that has leads keeps its key; export them, and import them into a new list";
            self.conflicts.push(Diagnostic::new(
                format!("{}.{slug}.key_field", lists.path),
                message,
            ));
        }
        Ok(())
    }

    /// Takes a resource that is only its body out of `section`. Gives its id, and its row if that has to be written.
    fn plain(
        &mut self,
        section: &mut Section,
        slug: &Slug,
        body: &impl Serialize,
        new_state: impl FnOnce() -> String,
    ) -> Result<(Uuid, Option<Resource>), ApiError> {
        let body = serde_json::to_string(body).map_err(ApiError::internal)?;
        let old = section.rows.remove(slug.as_str());
        let action = if old.is_some() { "update" } else { "create" };
        let row = match old {
            Some(old) if old.body == body => return Ok((old.id, None)),
            Some(old) => Resource { body, ..old },
            None => section
                .collection
                .new_row(Uuid::new_v4(), slug.as_str(), body, new_state()),
        };
        self.report.changes.push(Change::new(
            action,
            format!("{}.{slug}", section.path),
            None,
        ));
        Ok((row.id, Some(row)))
    }

    /// Takes the sources in `named` out of `section`.
    async fn sources<T>(
        &mut self,
        section: &mut Section,
        named: &BTreeMap<Slug, T>,
    ) -> Result<(), ApiError> {
        for slug in named.keys() {
            let (old, path) = (
                section.rows.remove(slug.as_str()),
                format!("{}.{slug}", section.path),
            );
            let Some(draft) = self.prepared.sources.get_mut(&path) else {
                continue;
            };
            if !draft.follows(old.as_ref()) {
                self.is_stale = true;
                continue;
            }
            let is_changed = draft
                .write(
                    &mut self.edit,
                    &self.admin.store().cipher,
                    section.collection,
                    slug.as_str(),
                )
                .await?;
            let is_unlisted = old.as_ref().is_none_or(|row| row.spec_digest.is_none());
            if section.collection.kind == Kind::McpServer
                && (is_changed || is_unlisted || self.options.refresh)
            {
                checks::claim(self.edit.db(), draft.id).await?;
                self.report.servers.push((path.clone(), draft.id));
            }
            if is_changed {
                let mut tools = std::mem::take(&mut draft.tools);
                self.find_losses(section.collection, slug.as_str(), &mut tools)
                    .await?;
                self.report.changes.push(Change::new(
                    if old.is_some() { "update" } else { "create" },
                    path,
                    Some(tools),
                ));
            }
        }
        Ok(())
    }

    /// Applies a workspace's sources of one kind, and gives the rows that stay beside them.
    async fn own_sources<T>(
        &mut self,
        collection: Collection,
        parent: &str,
        named: &BTreeMap<Slug, T>,
    ) -> Result<Section, ApiError> {
        let mut section = self
            .section(
                collection,
                parent,
                named,
                self.options.prune || !named.is_empty(),
            )
            .await?;
        self.sources(&mut section, named).await?;
        if self.options.prune {
            self.prune(&mut section).await?;
        }
        Ok(section)
    }

    /// Notes the agents that pick a tool which goes.
    async fn find_losses(
        &mut self,
        collection: Collection,
        slug: &str,
        tools: &mut ToolChanges,
    ) -> Result<(), ApiError> {
        let workspaces = match collection.workspace {
            _ if tools.removed.is_empty() => return Ok(()),
            Some(id) => Vec::from_iter(resources::by_id(self.edit.db(), id).await?),
            None => resources::workspaces_enabling(self.edit.db(), slug).await?,
        };
        for workspace in workspaces {
            for row in Collection::of(workspace.id, Kind::Agent)
                .all(self.edit.db())
                .await?
            {
                let agent: config::Agent = row.body()?;
                let lost: Vec<_> = tools
                    .removed
                    .iter()
                    .filter(|name| agent.selects(name))
                    .cloned()
                    .collect();
                let agent = format!("workspaces.{}.agents.{}", workspace.slug, row.slug);
                tools
                    .lost_by
                    .extend((!lost.is_empty()).then_some(Loss { agent, tools: lost }));
            }
        }
        Ok(())
    }

    /// `section` holds the sources that stay beside the named ones.
    fn check_prefixes(
        &mut self,
        section: &Section,
        kind: SourceKind,
        named: &BTreeMap<Slug, Source>,
    ) {
        let mut claims = rules::claims(kind, named);
        claims.extend(
            section
                .rows
                .keys()
                .filter_map(|slug| Some((kind.prefix(&slug.parse().ok()?), slug.clone(), false))),
        );
        self.conflicts
            .extend(rules::prefix_conflicts(&section.path, claims));
    }

    /// The removal of all of a row's tools, if it is a source.
    async fn tools_of(&mut self, row: &Resource) -> Result<Option<ToolChanges>, ApiError> {
        let (cipher, none) = (&self.admin.store().cipher, std::iter::empty());
        Ok(match row.kind {
            Kind::DataApi | Kind::Connection => {
                let catalog = self
                    .admin
                    .parts
                    .catalogs
                    .of(self.edit.db(), &StoredSource::read(row, cipher)?)
                    .await
                    .ok();
                Some(ToolChanges::between(
                    catalog.iter().flat_map(|catalog| catalog.listing()),
                    none,
                ))
            }
            Kind::McpServer => {
                let stored = StoredServer::read(row, cipher)?;
                let accepted = stored
                    .load_accepted(self.edit.db())
                    .await?
                    .unwrap_or_default();
                let catalog =
                    tokio::task::block_in_place(|| remote::Catalog::compile(&stored, &accepted));
                Some(ToolChanges::between(catalog.listing(), none))
            }
            _ => None,
        })
    }

    /// Deletes what is left in `section`, except data APIs that a workspace still enables, and lists that have leads.
    async fn prune(&mut self, section: &mut Section) -> Result<(), ApiError> {
        let mut doomed = Vec::new();
        for (slug, row) in BTreeMap::from_iter(std::mem::take(&mut section.rows)) {
            if row.kind == Kind::DataApi
                && let Err(reason) = check_disabled(&mut self.edit, &slug).await?
            {
                self.report.warnings.push(format!("not pruned: {reason}"));
                section.rows.insert(slug, row);
                continue;
            }
            if row.kind == Kind::LeadList && Leads(row.id).exist(self.edit.db()).await? {
                self.report.warnings.push(format!(
                    "not pruned: {}.{slug} has leads, which no file holds; delete it by name",
                    section.path
                ));
                continue;
            }
            let mut tools = self.tools_of(&row).await?;
            if let Some(tools) = &mut tools {
                self.find_losses(section.collection, &slug, tools).await?;
            }
            if row.kind.is_restorable() {
                self.report
                    .pruned
                    .push((self.report.changes.len(), section.collection, row.id));
            }
            self.report.changes.push(Change::new(
                "delete",
                format!("{}.{slug}", section.path),
                tools,
            ));
            doomed.push(row);
        }
        match self.options.purge {
            true => Ok(self
                .edit
                .purge(&Vec::from_iter(doomed.iter().map(|row| row.id)))
                .await?),
            false => Ok(self.edit.delete(&doomed).await?),
        }
    }
}
