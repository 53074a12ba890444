//! Rejects a write that adds a guard which matches no tool: a typo in `exclude_tools`, in `always_ask`, in a rule, or in the
//! key of an MCP server's override. A guard that is already stored is never an error, even if its tool has gone.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use uuid::Uuid;

use super::Options;
use super::prepare::{Prepared, PreparedServer};
use super::site_calls::SiteCallCheck;
use crate::admin::Admin;
use crate::admin::server_checks;
use crate::config::{Agent, Config, GuardCheck, Slug, Source, Workspace, WorkspaceSettings};
use crate::http::ApiError;
use crate::openapi::{Catalog, Misfit};
use crate::providers::api::StoredSource;
use crate::providers::remote::{self, Accepted, McpClient, StoredServer};
use crate::rules::{ToolInputs, check_added_rules};
use crate::store::resources::{Collection, Kind, Resource};

/// The workspace whose guards are checked.
struct Target<'a> {
    path: String,
    config: &'a Workspace,
    /// Those that the write names.
    data_apis: &'a BTreeMap<Slug, Source>,
    /// `None` if the workspace is new.
    id: Option<Uuid>,
    /// As they will be after the write.
    settings: WorkspaceSettings,
    /// By slug, the stored versions of the agents that have guards in `config`.
    stored_agents: HashMap<String, Agent>,
    options: Options,
}

impl Target<'_> {
    fn adds_agent_guards(&self) -> bool {
        self.config.agents.iter().any(|(slug, agent)| {
            let before = self.stored_agents.get(slug.as_str());
            let adds_rules = agent
                .rules
                .iter()
                .any(|rule| before.is_none_or(|before| !before.rules.contains(rule)));
            adds_rules || !agent.added_guards(before).is_empty()
        })
    }
}

/// The tools of a workspace's sources.
#[derive(Default)]
struct SourceTools {
    inputs: Vec<ToolInputs>,
    /// The prefixes of the MCP servers whose tools are not known yet.
    unknown_prefixes: Vec<String>,
    /// It is told of each tool.
    site_calls: SiteCallCheck,
}

impl Admin {
    pub(super) async fn check_guards(
        &self,
        config: &Config,
        prepared: &mut Prepared,
        options: Options,
    ) -> Result<(), ApiError> {
        for (slug, workspace) in &config.workspaces {
            if let Some(target) = self
                .load_target(slug, workspace, &config.data_apis, options)
                .await?
            {
                self.check_workspace(&target, prepared).await?;
            }
        }
        Ok(())
    }

    /// Returns `None` if the workspace's config has no guards, and nothing that a site's `calls` depend on.
    async fn load_target<'a>(
        &self,
        slug: &Slug,
        config: &'a Workspace,
        data_apis: &'a BTreeMap<Slug, Source>,
        options: Options,
    ) -> Result<Option<Target<'a>>, ApiError> {
        let guarded_agents: Vec<_> = config
            .agents
            .iter()
            .filter(|(_, agent)| agent.guards().any(|(_, patterns)| !patterns.is_empty()))
            .map(|(slug, _)| slug.as_str())
            .collect();
        let has_overrides = config
            .mcp_servers
            .values()
            .any(|server| !server.source.overrides.is_empty());
        let has_site_calls = config
            .sites
            .values()
            .any(|site| site.gateway_calls().next().is_some());
        if config.agents.is_empty() && !has_overrides && !has_site_calls {
            return Ok(None);
        }

        let pool = &self.store().pool;
        let row = Collection::WORKSPACES
            .named(pool, &[slug.as_str()])
            .await?
            .pop();
        let mut stored_agents = HashMap::new();
        if let Some(row) = &row {
            let agents = Collection::of(row.id, Kind::Agent);
            for agent in agents.named(pool, &guarded_agents).await? {
                stored_agents.insert(agent.slug.clone(), agent.body()?);
            }
        }
        let stored_settings = row.as_ref().map(Resource::body).transpose()?;
        let settings = config.settings.clone().or(stored_settings);
        Ok(Some(Target {
            path: format!("workspaces.{slug}"),
            config,
            data_apis,
            id: row.map(|row| row.id),
            settings: settings.unwrap_or_default(),
            stored_agents,
            options,
        }))
    }

    async fn check_workspace(
        &self,
        target: &Target<'_>,
        prepared: &mut Prepared,
    ) -> Result<(), ApiError> {
        let adds_agent_guards = target.adds_agent_guards();
        let pool = &self.store().pool;
        let site_calls = SiteCallCheck::load(
            pool,
            &target.path,
            target.id,
            target.config,
            target.options.prune,
        )
        .await?;
        let needs_tools = adds_agent_guards || !site_calls.is_empty();
        if !needs_tools && target.config.mcp_servers.is_empty() {
            return Ok(());
        }
        let mut tools = SourceTools {
            site_calls,
            ..SourceTools::default()
        };
        for (path, server) in self.servers_after_write(target, prepared).await? {
            if needs_tools || server.adds_overrides() {
                self.check_overrides(&path, &server, target.options, prepared, &mut tools)
                    .await?;
            }
        }
        if !needs_tools {
            return Ok(());
        }
        let Some(specs) = self.specs_after_write(target, prepared).await? else {
            return Ok(());
        };
        for (source, catalog) in &specs {
            tools.inputs.extend(ToolInputs::of_catalog(catalog));
            tools.site_calls.add_catalog(source, catalog);
        }
        prepared
            .diagnostics
            .extend(tools.site_calls.diagnostics(&tools.unknown_prefixes));
        if adds_agent_guards {
            self.check_agents(target, tools, prepared);
        }
        Ok(())
    }

    /// Checks the overrides that the write adds to an MCP server, and adds the server's tools to `tools`.
    async fn check_overrides(
        &self,
        path: &str,
        server: &PreparedServer,
        options: Options,
        prepared: &mut Prepared,
        tools: &mut SourceTools,
    ) -> Result<(), ApiError> {
        let Some(offered) = self.offered_tools(server, options).await? else {
            prepared.warnings.push(format!(
                "{path}: its tools are not known yet, so names in guards and overrides were not checked against them"
            ));
            tools.unknown_prefixes.push(server.stored.prefix());
            return Ok(());
        };
        let catalog =
            tokio::task::block_in_place(|| remote::Catalog::compile(&server.stored, &offered));
        let old_overrides = server
            .before
            .as_ref()
            .map(|before| &before.source.overrides);
        prepared.add_diagnostics(path, Misfit::added(&catalog.misfits, old_overrides));
        tools.inputs.extend(catalog.inputs());
        for ((name, _, definition), settings) in catalog.listing().zip(catalog.settings()) {
            tools
                .site_calls
                .add_tool(name, definition, &server.stored.config.source, settings);
        }
        Ok(())
    }

    fn check_agents(&self, target: &Target<'_>, mut tools: SourceTools, prepared: &mut Prepared) {
        let built_in = &self.registries.built_in;
        let source_count = tools.inputs.len();
        tools.inputs.extend(built_in.inputs());
        let mut check = GuardCheck::new(
            tools.inputs[..source_count]
                .iter()
                .map(|tool| tool.name.as_str()),
            built_in.all().flat_map(|provider| provider.names()),
        );
        check.unknown_prefixes = tools.unknown_prefixes;
        tokio::task::block_in_place(|| {
            for (slug, agent) in &target.config.agents {
                let path = format!("{}.agents.{slug}", target.path);
                let before = target.stored_agents.get(slug.as_str());
                let built_in_tools = built_in.names_of(agent, &target.settings);
                let diagnostics = check.diagnostics(&path, agent, before, &built_in_tools);
                prepared.diagnostics.extend(diagnostics);
                let (mistakes, warnings) = check_added_rules(&path, agent, before, &tools.inputs);
                prepared.diagnostics.extend(mistakes);
                prepared.warnings.extend(warnings);
            }
        });
        // A real write takes these warnings from the snapshot, once its agents are published.
        if target.options.dry_run {
            prepared.warnings.append(&mut check.warnings);
        }
    }

    /// The workspace's rows of one kind that the write neither names nor prunes.
    async fn untouched_rows<T>(
        &self,
        target: &Target<'_>,
        kind: Kind,
        named: &BTreeMap<Slug, T>,
    ) -> sqlx::Result<Vec<Resource>> {
        if target.options.prune {
            return Ok(Vec::new());
        }
        let Some(id) = target.id else {
            return Ok(Vec::new());
        };
        let mut rows = Collection::of(id, kind).all(&self.store().pool).await?;
        rows.retain(|row| !named.contains_key(row.slug.as_str()));
        Ok(rows)
    }

    /// The workspace's connections and data APIs after the write, each with its tools.
    ///
    /// Returns `None` if a connection in the config has an error of its own, so that its tools are unknown.
    async fn specs_after_write(
        &self,
        target: &Target<'_>,
        prepared: &Prepared,
    ) -> Result<Option<Vec<(Source, Arc<Catalog>)>>, ApiError> {
        let store = self.store();
        let drafted_catalog = |path: String| prepared.drafts.get(&path)?.catalog.clone();

        let mut catalogs = Vec::new();
        for (slug, source) in &target.config.connections {
            match drafted_catalog(format!("{}.connections.{slug}", target.path)) {
                Some(catalog) => catalogs.push((source.clone(), catalog)),
                None => return Ok(None),
            }
        }
        let mut rows = self
            .untouched_rows(target, Kind::Connection, &target.config.connections)
            .await?;
        for slug in &target.settings.data_apis {
            match target
                .data_apis
                .get(slug)
                .cloned()
                .zip(drafted_catalog(format!("data_apis.{slug}")))
            {
                Some(drafted) => catalogs.push(drafted),
                None => rows.extend(
                    Collection::DATA_APIS
                        .named(&store.pool, &[slug.as_str()])
                        .await?,
                ),
            }
        }
        for row in rows {
            let stored = StoredSource::read(&row, &store.cipher)?;
            if let Ok(catalog) = self.registries.catalogs.of(&store.pool, &stored).await {
                catalogs.push((stored.source, catalog));
            }
        }
        Ok(Some(catalogs))
    }

    /// The workspace's MCP servers, each with its path. Those in the config are moved out of `prepared`.
    async fn servers_after_write(
        &self,
        target: &Target<'_>,
        prepared: &mut Prepared,
    ) -> Result<Vec<(String, PreparedServer)>, ApiError> {
        let named = &target.config.mcp_servers;
        let path_of = |slug: &str| format!("{}.mcp_servers.{slug}", target.path);
        let mut servers = Vec::new();
        for slug in named.keys() {
            let server = prepared.servers.remove_entry(&path_of(slug.as_str()));
            servers.extend(server);
        }
        for row in self.untouched_rows(target, Kind::McpServer, named).await? {
            let stored = StoredServer::read(&row, &self.store().cipher)?;
            let before = Some(stored.config.clone());
            servers.push((path_of(&row.slug), PreparedServer { stored, before }));
        }
        Ok(servers)
    }

    /// An MCP server's tools, including those that wait to be accepted, or `None` if they are not known.
    ///
    /// A server that is new, or has a new URL or command, is asked for its tools, except in a dry run.
    async fn offered_tools(
        &self,
        server: &PreparedServer,
        options: Options,
    ) -> Result<Option<Accepted>, ApiError> {
        let pool = &self.store().pool;
        let stored = &server.stored;
        let mut offered = stored.load_accepted(pool).await?;
        if let Some(offered) = &mut offered {
            let waiting = server_checks::waiting(pool, stored.id).await?;
            offered.accept(waiting);
        }

        let is_same_server = server
            .before
            .as_ref()
            .is_some_and(|before| before.is_same_server(&stored.config));
        let is_current = offered.is_some() && is_same_server;
        // An OAuth grant is stored with its source, so there is none for a config that is not saved yet.
        let needs_grant = stored.config.source.auth.oauth().is_some();
        if is_current || needs_grant || options.dry_run {
            return Ok(offered);
        }

        // The connection returns to the pool at the end of this statement, before the server is contacted.
        let auth = self
            .registries
            .server_auth(stored, &mut *pool.acquire().await?)
            .await;
        if let Ok(auth) = auth
            && let Ok(client) = McpClient::for_listing(stored, auth, &self.registries.mcp_sessions)
            && let Ok(listing) = client.list_tools(&self.client).await
        {
            offered.get_or_insert_default().accept(listing.definitions);
        }
        Ok(offered)
    }
}
