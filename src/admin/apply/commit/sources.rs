//! Writes sources (data APIs, connections and MCP servers), and checks their prefixes.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use serde_json::{Value, json};
use sqlx::PgConnection;

use super::{Commit, Load, Section, agents_that_can_use};
use crate::admin::Admin;
use crate::admin::apply::report::{Change, ToolChanges};
use crate::admin::apply::rules::{self, PrefixOwner};
use crate::admin::apply::site_calls::rename_in_sites;
use crate::admin::server_checks;
use crate::config::{Agent, McpServer, Slug, Source, SourceKind};
use crate::http::ApiError;
use crate::providers::api::StoredSource;
use crate::providers::remote::{self, StoredServer};
use crate::store::resources::{Collection, Kind, Resource};

impl Commit<'_> {
    /// Writes and prunes a workspace's sources of one kind. Returns the remaining rows that `named` does not name.
    pub(super) async fn apply_workspace_sources<T>(
        &mut self,
        collection: Collection,
        parent: &str,
        named: &BTreeMap<Slug, T>,
    ) -> Result<Section, ApiError> {
        // The prefix of a named source has to be compared with those of all the others.
        let load = if self.options.prune || !named.is_empty() {
            Load::All
        } else {
            Load::Named
        };
        let mut section = self.load_section(collection, parent, named, load).await?;
        self.apply_sources(&mut section, named).await?;
        if self.options.prune {
            self.prune(&mut section).await?;
        }
        Ok(section)
    }

    /// Writes the sources in `named`, and removes their rows from `section`.
    pub(super) async fn apply_sources<T>(
        &mut self,
        section: &mut Section,
        named: &BTreeMap<Slug, T>,
    ) -> Result<(), ApiError> {
        for slug in named.keys() {
            self.apply_source(section, slug.as_str()).await?;
        }
        Ok(())
    }

    async fn apply_source(&mut self, section: &mut Section, slug: &str) -> Result<(), ApiError> {
        let collection = section.collection;
        let old = section.rows.remove(slug);
        let path = section.path_of(slug);
        let Some(draft) = self.prepared.drafts.get_mut(&path) else {
            return Ok(());
        };
        if !draft.follows(old.as_ref()) {
            self.is_stale = true;
            return Ok(());
        }
        let cipher = &self.admin.store().cipher;
        let is_changed = draft
            .write(&mut self.transaction, cipher, collection, slug)
            .await?;

        let has_no_tools_yet = old.as_ref().is_none_or(|row| row.spec_digest.is_none());
        let needs_fetch = is_changed || has_no_tools_yet || self.options.refresh;
        if collection.kind == Kind::McpServer && needs_fetch {
            server_checks::claim(self.transaction.db(), draft.id).await?;
            self.report.servers_to_fetch.push((path.clone(), draft.id));
        }

        if is_changed {
            let mut tools = std::mem::take(&mut draft.tools);
            let action = if old.is_some() { "update" } else { "create" };
            let voids_grant = draft.voids_grant;
            if self.options.update_agents && !tools.renamed.is_empty() {
                self.rename_in_agents(collection, slug, &tools.renamed)
                    .await?;
                self.rename_in_lists(collection, &tools.renamed).await?;
                tools.are_agents_updated = true;
            }
            if voids_grant {
                self.report.warnings.push(format!(
                    "{path}: its OAuth grant, or its users' accounts, are for other settings, so its calls fail until it is connected again"
                ));
            }
            let change = Change {
                voids_grant,
                ..Change::new(action, path, Some(tools))
            };
            self.report_change(collection, slug, change).await?;
        }
        Ok(())
    }

    async fn rename_in_agents(
        &mut self,
        collection: Collection,
        slug: &str,
        renamed: &BTreeMap<String, String>,
    ) -> Result<(), ApiError> {
        let mut rows = Vec::new();
        let mut workspaces = BTreeSet::new();
        for (path, row) in agents_that_can_use(self.transaction.db(), collection, slug).await? {
            workspaces.insert(row.owner().0);
            let before: Agent = row.body()?;
            let after = tokio::task::block_in_place(|| before.with_renamed_tools(renamed));
            if after != before {
                self.report.changes.push(Change::new("update", path, None));
                let body = json!(after).to_string();
                rows.push(Resource { body, ..row });
            }
        }
        for workspace in workspaces {
            rename_in_sites(&mut self.transaction, workspace, renamed).await?;
        }
        Ok(self.transaction.put(&rows).await?)
    }

    /// Lists of leads follow a rename. A skill's source cannot, so it gets a warning.
    async fn rename_in_lists(
        &mut self,
        collection: Collection,
        renamed: &BTreeMap<String, String>,
    ) -> Result<(), ApiError> {
        let Some(workspace) = collection.workspace else {
            return Ok(());
        };
        let lists = Collection::of(workspace, Kind::LeadList);
        for row in lists.all(self.transaction.db()).await? {
            let mut list: Value = row.body()?;
            if let Some(new_name) = list["tool"].as_str().and_then(|name| renamed.get(name)) {
                list["tool"] = json!(new_name);
                let body = list.to_string();
                self.transaction.put(&[Resource { body, ..row }]).await?;
            }
        }
        let skills = Collection::of(workspace, Kind::Skill);
        for row in skills.all(self.transaction.db()).await? {
            if let Some((old, new)) = renamed.iter().find(|(old, _)| row.body.contains(*old)) {
                let warning = format!(
                    "the skill `{}` mentions `{old}`, which is now `{new}`",
                    row.slug
                );
                self.report.warnings.push(warning);
            }
        }
        Ok(())
    }

    /// Checks the prefixes of `named` against each other, and against the sources that remain in `others`.
    pub(super) fn check_prefixes(
        &mut self,
        others: &Section,
        kind: SourceKind,
        named: &BTreeMap<Slug, Source>,
    ) {
        let mut owners = rules::prefix_owners(kind, named);
        for slug in others.rows.keys() {
            if let Ok(parsed) = slug.parse() {
                owners.push(PrefixOwner {
                    prefix: kind.prefix(&parsed),
                    slug: slug.clone(),
                    is_in_config: false,
                });
            }
        }
        self.conflicts
            .extend(rules::prefix_conflicts(&others.path, owners));
    }

    /// Like [`Self::check_prefixes`], for MCP servers, whose prefixes are configurable.
    pub(super) fn check_server_prefixes(
        &mut self,
        others: &Section,
        named: &BTreeMap<Slug, McpServer>,
    ) -> Result<(), ApiError> {
        let mut owners = Vec::new();
        for row in others.rows.values() {
            let server = StoredServer::read(row, &self.admin.store().cipher)?;
            owners.push(PrefixOwner {
                prefix: server.prefix(),
                slug: server.slug.to_string(),
                is_in_config: false,
            });
        }
        self.conflicts
            .extend(rules::server_conflicts(&others.path, named, owners));
        Ok(())
    }
}

impl Admin {
    /// The tool changes that deleting `row` causes, or `None` if it is not a source.
    pub(in crate::admin) async fn tools_removed_with(
        &self,
        db: &mut PgConnection,
        row: &Resource,
    ) -> Result<Option<ToolChanges>, ApiError> {
        let cipher = &self.store().cipher;
        match row.kind {
            Kind::DataApi | Kind::Connection => {
                let stored = StoredSource::read(row, cipher)?;
                let catalog = self.registries.catalogs.of(db, &stored).await.ok();
                let tools = catalog.iter().flat_map(|catalog| catalog.listing());
                Ok(Some(ToolChanges::between(tools, iter::empty())))
            }
            Kind::McpServer => {
                let stored = StoredServer::read(row, cipher)?;
                let accepted = stored.load_accepted(db).await?.unwrap_or_default();
                let catalog =
                    tokio::task::block_in_place(|| remote::Catalog::compile(&stored, &accepted));
                Ok(Some(ToolChanges::between(catalog.listing(), iter::empty())))
            }
            _ => Ok(None),
        }
    }
}
