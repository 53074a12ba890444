//! Fails the write that adds a guard which would guard nothing: a typo in `exclude_tools`, in `always_ask`, or in the
//! key of an MCP server's override. What is already stored fails nothing, whatever has become of its tool.

use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::Options;
use super::prepare::{Prepared, PreparedServer};
use crate::admin::Admin;
use crate::admin::servers::checks;
use crate::config::{self, Config, GuardCheck, Slug, Workspace, WorkspaceSettings};
use crate::http::ApiError;
use crate::openapi::Misfit;
use crate::providers::api::StoredSource;
use crate::providers::remote::{self, Accepted, McpClient, SessionManagers, StoredServer};
use crate::store::resources::{Collection, Kind, Resource};

/// One workspace, as a write names it and as it is stored.
struct Subject<'a> {
    path: String,
    named: &'a Workspace,
    id: Option<Uuid>,
    settings: WorkspaceSettings,
    options: Options,
}

impl Admin {
    pub(super) async fn check_guards(
        &self,
        config: &Config,
        prepared: &mut Prepared,
        options: Options,
    ) -> Result<(), ApiError> {
        let pool = &self.store().pool;
        for (slug, named) in &config.workspaces {
            let guarded = named.agents.iter().filter(|(_, agent)| {
                !agent.exclude_tools.is_empty() || !agent.always_ask.is_empty()
            });
            let guarded: Vec<_> = guarded.map(|(slug, _)| slug.as_str()).collect();
            if guarded.is_empty()
                && named
                    .mcp_servers
                    .values()
                    .all(|server| server.source.overrides.is_empty())
            {
                continue;
            }
            let row = Collection::WORKSPACES
                .named(pool, &[slug.as_str()])
                .await?
                .pop();
            let mut before = HashMap::new();
            if let Some(row) = &row {
                for agent in Collection::of(row.id, Kind::Agent)
                    .named(pool, &guarded)
                    .await?
                {
                    before.insert(agent.slug.clone(), agent.body::<config::Agent>()?);
                }
            }
            let stored_settings = row.as_ref().map(Resource::body).transpose()?;
            let settings = named
                .settings
                .clone()
                .or(stored_settings)
                .unwrap_or_default();
            let subject = Subject {
                path: format!("workspaces.{slug}"),
                named,
                id: row.map(|row| row.id),
                settings,
                options,
            };
            self.check_workspace(&subject, &before, prepared).await?;
        }
        Ok(())
    }

    async fn check_workspace(
        &self,
        subject: &Subject<'_>,
        before: &HashMap<String, config::Agent>,
        prepared: &mut Prepared,
    ) -> Result<(), ApiError> {
        let agents = || {
            subject
                .named
                .agents
                .iter()
                .map(|(slug, agent)| (slug, agent, before.get(slug.as_str())))
        };
        let adds_guards = agents().any(|(_, agent, before)| !agent.added_guards(before).is_empty());
        let mut names = Vec::new();
        let mut unknown_prefixes = Vec::new();
        for (path, server) in self.servers_of(subject, prepared).await? {
            if !adds_guards && !server.adds_overrides() {
                continue;
            }
            let Some(offered) = self.offered_by(&server, subject.options).await? else {
                prepared.warnings.push(format!("{path}: its tools are not known yet, so names in guards and overrides were not checked against them"));
                unknown_prefixes.push(server.stored.prefix());
                continue;
            };
            let catalog =
                tokio::task::block_in_place(|| remote::Catalog::compile(&server.stored, &offered));
            prepared.report(
                &path,
                Misfit::added(
                    &catalog.misfits,
                    server
                        .before
                        .as_ref()
                        .map(|before| &before.source.overrides),
                ),
            );
            names.extend(catalog.listing().map(|(name, ..)| name.to_owned()));
        }
        if !adds_guards {
            return Ok(());
        }
        let Some(spec_tools) = self.spec_tools(subject, prepared).await? else {
            return Ok(());
        };
        names.extend(spec_tools);

        let built_in = &self.parts.built_in;
        let mut check = GuardCheck::new(
            names.iter().map(String::as_str),
            built_in.all().flat_map(|family| family.names()),
        );
        check.unknown_prefixes = unknown_prefixes;
        tokio::task::block_in_place(|| {
            for (slug, agent, before) in agents() {
                let path = format!("{}.agents.{slug}", subject.path);
                prepared.problems.extend(check.problems(
                    &path,
                    agent,
                    before,
                    &built_in.names_of(agent, &subject.settings),
                ));
            }
        });
        // A real write gives its warnings once the agents are served.
        if subject.options.dry_run {
            prepared.warnings.append(&mut check.warnings);
        }
        Ok(())
    }

    /// The rows of one kind that the write leaves as they are.
    async fn unnamed<T>(
        &self,
        subject: &Subject<'_>,
        kind: Kind,
        named: &BTreeMap<Slug, T>,
    ) -> sqlx::Result<Vec<Resource>> {
        let Some(id) = subject.id.filter(|_| !subject.options.prune) else {
            return Ok(Vec::new());
        };
        let mut rows = Collection::of(id, kind).all(&self.store().pool).await?;
        rows.retain(|row| !named.contains_key(row.slug.as_str()));
        Ok(rows)
    }

    /// Those of its connections and data APIs, as the write leaves them. `None` if one of them has a mistake of its own.
    async fn spec_tools(
        &self,
        subject: &Subject<'_>,
        prepared: &Prepared,
    ) -> Result<Option<Vec<String>>, ApiError> {
        let pool = &self.store().pool;
        let drafted = |path: String| {
            prepared
                .sources
                .get(&path)
                .and_then(|draft| draft.catalog.clone())
        };
        let connections = subject
            .named
            .connections
            .keys()
            .map(|slug| drafted(format!("{}.connections.{slug}", subject.path)));
        let Some(mut catalogs) = connections.collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let mut rows = self
            .unnamed(subject, Kind::Connection, &subject.named.connections)
            .await?;
        for slug in &subject.settings.data_apis {
            match drafted(format!("data_apis.{slug}")) {
                Some(catalog) => catalogs.push(catalog),
                None => rows.extend(Collection::DATA_APIS.named(pool, &[slug.as_str()]).await?),
            }
        }
        for row in rows {
            catalogs.extend(
                self.parts
                    .catalogs
                    .of(pool, &StoredSource::read(&row, &self.store().cipher)?)
                    .await
                    .ok(),
            );
        }
        Ok(Some(
            catalogs
                .iter()
                .flat_map(|catalog| catalog.listing())
                .map(|(name, ..)| name.to_owned())
                .collect(),
        ))
    }

    /// Each after its path.
    async fn servers_of(
        &self,
        subject: &Subject<'_>,
        prepared: &mut Prepared,
    ) -> Result<Vec<(String, PreparedServer)>, ApiError> {
        let path = |slug: &str| format!("{}.mcp_servers.{slug}", subject.path);
        let named = subject
            .named
            .mcp_servers
            .keys()
            .filter_map(|slug| prepared.servers.remove_entry(&path(slug.as_str())));
        let mut servers: Vec<_> = named.collect();
        for row in self
            .unnamed(subject, Kind::McpServer, &subject.named.mcp_servers)
            .await?
        {
            let stored = StoredServer::read(&row, &self.store().cipher)?;
            servers.push((
                path(&row.slug),
                PreparedServer {
                    before: Some(stored.config.clone()),
                    stored,
                },
            ));
        }
        Ok(servers)
    }

    /// Its tools, with those that wait to be accepted. A server that is new, or at a new URL, is asked, but not in a dry run.
    async fn offered_by(
        &self,
        server: &PreparedServer,
        options: Options,
    ) -> Result<Option<Accepted>, ApiError> {
        let (pool, stored) = (&self.store().pool, &server.stored);
        let is_at_same_url = server
            .before
            .as_ref()
            .is_some_and(|before| before.url == stored.config.url);
        let mut offered = stored.load_accepted(pool).await?;
        if let Some(offered) = &mut offered {
            offered.accept(checks::waiting(pool, stored.id).await?);
        }
        // A grant is stored with its source, so there is none for a config that is not saved yet.
        let may_ask = !options.dry_run && stored.config.source.auth.oauth().is_none();
        if !may_ask || (offered.is_some() && is_at_same_url) {
            return Ok(offered);
        }
        let account = self
            .parts
            .server_account(stored, &mut *pool.acquire().await?)
            .await;
        if let Ok(server) =
            account.and_then(|account| McpClient::new(stored, account, &SessionManagers::default()))
            && let Ok(listing) = server.list(&self.client).await
        {
            offered.get_or_insert_default().accept(listing.definitions);
        }
        Ok(offered)
    }
}
