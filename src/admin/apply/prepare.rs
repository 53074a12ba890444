//! The slow half of an apply: fetches and compiles specs, carries secrets over, and checks sites and skills.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use url::Url;
use uuid::Uuid;

use super::Options;
use super::draft::{Draft, Previous, skip_warnings};
use super::kept_secrets::{carry_over, check_kept_secrets};
use crate::admin::Admin;
use crate::config::{
    Config, Diagnostic, Digest, McpServer, Slug, Source, SourceKind, Spec, WorkspaceId,
};
use crate::http::ApiError;
use crate::json::{check_density, decode_text, member_path};
use crate::openapi::{Catalog, MAX_SPEC_LEN, Misfit, SpecError};
use crate::providers::AuthScheme;
use crate::providers::api::{Catalogs, ResolvedSource, SourceState, SpecOrigin, StoredSource};
use crate::providers::remote::{Accepted, StoredServer};
use crate::sites;
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::users::accounts;
use crate::workspace::skills::Sandbox;

const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(60);
/// More than a request gets, because only two specs are compiled at once.
const SPEC_MEMORY_ALLOWANCE: usize = 128 << 20;
const MAX_SITE_DIAGNOSTICS: usize = 1_000;

#[derive(Default)]
pub struct Prepared {
    /// The caller's workspace, whose share of the gateway the preparation uses.
    workspace: WorkspaceId,
    /// The draft of each source, by path.
    pub(super) drafts: HashMap<String, Draft>,
    /// By path. A server whose config has an error is left out, so that it is never sent a request.
    pub(super) servers: HashMap<String, PreparedServer>,
    pub diagnostics: Vec<Diagnostic>,
    pub warnings: Vec<String>,
    /// Offline, a new override that matches no tool looks the same as a stored one whose tool has gone, so neither is
    /// an error.
    pub(super) is_offline: bool,
}

/// An MCP server as it will be after the write.
pub(super) struct PreparedServer {
    pub stored: StoredServer,
    /// Its config before the write, or `None` if it is new.
    pub before: Option<McpServer>,
}

impl PreparedServer {
    pub fn adds_overrides(&self) -> bool {
        let is_stored = |key| {
            self.before
                .as_ref()
                .is_some_and(|before| before.source.overrides.contains_key(key))
        };
        !self.stored.config.source.overrides.keys().all(is_stored)
    }
}

/// A data API or a connection of a config.
pub(super) struct NamedSource<'a> {
    pub path: String,
    /// `None` for a data API.
    workspace: Option<&'a Slug>,
    kind: SourceKind,
    slug: &'a Slug,
    pub source: &'a Source,
}

/// An MCP server of a config.
pub(super) struct NamedServer<'a> {
    path: String,
    workspace: &'a Slug,
    slug: &'a Slug,
    config: &'a McpServer,
}

pub(super) fn named_sources(config: &Config) -> Vec<NamedSource<'_>> {
    let mut sources = Vec::new();
    for (slug, source) in &config.data_apis {
        sources.push(NamedSource {
            path: format!("data_apis.{slug}"),
            workspace: None,
            kind: SourceKind::DataApi,
            slug,
            source,
        });
    }
    for (owner, workspace) in &config.workspaces {
        for (slug, source) in &workspace.connections {
            sources.push(NamedSource {
                path: format!("workspaces.{owner}.connections.{slug}"),
                workspace: Some(owner),
                kind: SourceKind::Connection,
                slug,
                source,
            });
        }
    }
    sources
}

pub(super) fn named_servers(config: &Config) -> Vec<NamedServer<'_>> {
    let mut servers = Vec::new();
    for (owner, workspace) in &config.workspaces {
        for (slug, server) in &workspace.mcp_servers {
            servers.push(NamedServer {
                path: format!("workspaces.{owner}.mcp_servers.{slug}"),
                workspace: owner,
                slug,
                config: server,
            });
        }
    }
    servers
}

impl Admin {
    pub(super) async fn prepare(
        &self,
        workspace: WorkspaceId,
        config: &Config,
        options: Options,
    ) -> Result<Prepared, ApiError> {
        let mut prepared =
            Prepared::check_sites_and_skills(config, workspace, &self.workspace_services.sandbox)
                .await;
        for named in named_servers(config) {
            self.prepare_server(named, &mut prepared).await?;
        }
        for named in named_sources(config) {
            self.prepare_source(&named, options, &mut prepared).await?;
        }
        self.check_guards(config, &mut prepared, options).await?;
        Ok(prepared)
    }

    async fn prepare_server(
        &self,
        named: NamedServer<'_>,
        prepared: &mut Prepared,
    ) -> Result<(), ApiError> {
        let store = self.store();
        let row = self
            .source_row(Some(named.workspace), Kind::McpServer, named.slug)
            .await?;
        let stored = row
            .as_ref()
            .map(|row| StoredServer::read(row, &store.cipher))
            .transpose()?;
        if prepared.workspace != WorkspaceId::OPERATOR {
            refuse_process_change(&named, stored.as_ref().map(|stored| &stored.config))?;
        }
        if let Some(sandbox) = named.config.process.sandbox.settings()
            && let Err(reason) = self.registries.mcp_sessions.launcher().check(&sandbox)
        {
            prepared.add_diagnostics(&named.path, [Diagnostic::new("sandbox", reason)]);
            return Ok(());
        }
        let Some((row, stored)) = row.zip(stored) else {
            prepared.add_server(named, None, None);
            return Ok(());
        };
        let accepted = stored.load_accepted(&store.pool).await?;
        let previous = Previous {
            stored,
            revision: row.revision,
        };
        let path = named.path.clone();
        prepared.add_server(named, Some(&previous), accepted.as_ref());
        self.check_grant(&row, &path, prepared).await
    }

    /// Notes whether the draft at `path` voids a grant that a person has given to the source `row`.
    async fn check_grant(
        &self,
        row: &Resource,
        path: &str,
        prepared: &mut Prepared,
    ) -> Result<(), ApiError> {
        let Some(draft) = prepared.drafts.get_mut(path) else {
            return Ok(());
        };
        if let Ok(old) = self.account_setup(row).await
            && draft.account_settings != Some(old.settings)
        {
            draft.voids_grant = accounts::exist(&self.store().pool, row.id, old.settings).await?;
        }
        // A stored source that no longer resolves has no working grant, and this write may be what repairs it.
        let Ok(AuthScheme::OAuth(old)) = self.oauth_scheme(row).await else {
            return Ok(());
        };
        if old.authorization_url.is_some() && draft.oauth_digest != Some(old.digest) {
            let status = self
                .registries
                .token_store
                .status(row.id, Some(&old))
                .await?;
            draft.voids_grant |= status.connected;
        }
        Ok(())
    }

    async fn prepare_source(
        &self,
        named: &NamedSource<'_>,
        options: Options,
        prepared: &mut Prepared,
    ) -> Result<(), ApiError> {
        let store = self.store();
        let row = self
            .source_row(named.workspace, Kind::Connection, named.slug)
            .await?;
        let previous = match &row {
            Some(row) => Some(Previous {
                stored: StoredSource::read(row, &store.cipher)?,
                revision: row.revision,
            }),
            None => None,
        };
        let old = previous.as_ref().map(|previous| &previous.stored);

        let document = match (&named.source.openapi, old) {
            (None, _) => return Ok(()),
            (Some(Spec::Inline(text) | Spec::Text(text)), _) => Arc::clone(text),
            (Some(Spec::Url(url)), Some(old))
                if !options.refresh && old.state.spec == SpecOrigin::Url(url.clone()) =>
            {
                resources::spec(&store.pool, old.spec).await?.into()
            }
            (Some(Spec::Url(url)), _) => match self.download_spec(&url.url).await {
                Ok(text) => text,
                Err(cause) => {
                    prepared.diagnostics.push(Diagnostic::new(
                        format!("{}.openapi.url", named.path),
                        format!("cannot fetch the spec: {cause}"),
                    ));
                    return Ok(());
                }
            },
        };
        let catalogs = &self.registries.catalogs;
        let old_catalog = match old {
            Some(old) => catalogs.of(&store.pool, old).await.ok(),
            None => None,
        };
        prepared
            .add_source(catalogs, named, document, previous, old_catalog.as_deref())
            .await;
        if let Some(row) = &row {
            self.check_grant(row, &named.path, prepared).await?;
        }
        Ok(())
    }

    async fn download_spec(&self, url: &Url) -> Result<Arc<str>, String> {
        let download = self.egress.download(url, DOWNLOAD_DEADLINE, MAX_SPEC_LEN);
        let bytes = download.await.map_err(|error| error.to_string())?;
        let text = decode_text(&bytes).map_err(|error| error.to_string())?;
        Ok(text.into())
    }

    /// The row of a workspace's source of this `kind`, or of a data API if `workspace` is `None`.
    async fn source_row(
        &self,
        workspace: Option<&Slug>,
        kind: Kind,
        slug: &Slug,
    ) -> sqlx::Result<Option<Resource>> {
        let pool = &self.store().pool;
        let collection = match workspace {
            None => Collection::DATA_APIS,
            Some(owner) => {
                let rows = Collection::WORKSPACES
                    .named(pool, &[owner.as_str()])
                    .await?;
                let Some(workspace) = rows.last() else {
                    return Ok(None);
                };
                Collection::of(workspace.id, kind)
            }
        };
        Ok(collection.named(pool, &[slug.as_str()]).await?.pop())
    }
}

impl Prepared {
    /// Starts a preparation with the diagnostics of the config's sites and skills.
    pub(super) async fn check_sites_and_skills(
        config: &Config,
        caller: WorkspaceId,
        sandbox: &Sandbox,
    ) -> Self {
        let mut diagnostics = tokio::task::block_in_place(|| check_sites(config));
        for (owner, workspace) in &config.workspaces {
            for (slug, skill) in &workspace.skills {
                let path = format!("workspaces.{owner}.skills.{slug}");
                diagnostics.extend(sandbox.check(caller, skill, &path).await);
            }
        }
        Self {
            workspace: caller,
            diagnostics,
            ..Self::default()
        }
    }

    /// Compiles a source's spec, which is `document`. Adds its draft if that succeeds, and its diagnostics in any case.
    pub(super) async fn add_source(
        &mut self,
        catalogs: &Catalogs,
        named: &NamedSource<'_>,
        document: Arc<str>,
        previous: Option<Previous<StoredSource>>,
        old_catalog: Option<&Catalog>,
    ) {
        let path = &named.path;
        let old = previous.as_ref().map(|previous| &previous.stored);
        let mut stored = new_stored_source(self.workspace, named, &document, old);
        let is_new_spec = old.is_none_or(|old| old.spec != stored.spec);
        if is_new_spec && let Err(error) = check_density(&document, SPEC_MEMORY_ALLOWANCE) {
            self.add_diagnostics(path, [Diagnostic::new("openapi", error.to_string())]);
            return;
        }
        let kept_secrets = match old {
            Some(old) => stored.source.keep_secrets(&old.source),
            None => Vec::new(),
        };
        let (catalog, resolved) = match compile(catalogs, &stored, &document).await {
            Ok(compiled) => compiled,
            Err(diagnostics) => {
                self.add_diagnostics(path, diagnostics);
                return;
            }
        };

        if let Some(old) = old {
            let diagnostics = check_kept_secrets(kept_secrets, &old.state.hosts, &resolved.hosts);
            self.add_diagnostics(path, diagnostics);
        }
        self.add_diagnostics(path, resolved.hazard);
        if !self.is_offline {
            let old_overrides = old.map(|old| &old.source.overrides);
            self.add_diagnostics(path, Misfit::added(&catalog.misfits, old_overrides));
        }
        let warnings = skip_warnings(&catalog.skipped)
            .chain(Misfit::warnings(&catalog.misfits))
            .chain(resolved.warnings);
        self.warnings
            .extend(warnings.map(|warning| format!("{path}: {warning}")));

        stored.state.names = catalog.pins.clone();
        let account_settings = resolved
            .auth_scheme
            .account_settings(&stored.source, &resolved.hosts);
        stored.state.hosts = resolved.hosts;
        let mut draft =
            Draft::of_source(previous.as_ref(), old_catalog, &stored, catalog, document);
        draft.oauth_digest = resolved.auth_scheme.oauth_digest();
        draft.account_settings = account_settings;
        self.drafts.insert(path.clone(), draft);
    }

    /// Adds an MCP server's draft and diagnostics.
    ///
    /// Its tools are fetched after the commit, so that a server which is down can be saved, and a dry run sends no request.
    pub(super) fn add_server(
        &mut self,
        named: NamedServer<'_>,
        previous: Option<&Previous<StoredServer>>,
        accepted: Option<&Accepted>,
    ) {
        let path = named.path;
        let mut stored = StoredServer {
            id: Uuid::new_v4(),
            workspace: self.workspace,
            slug: named.slug.clone(),
            config: named.config.clone(),
            state: Default::default(),
            accepted: None,
        };
        let mut diagnostics = match previous {
            Some(previous) => carry_over(&mut stored, &previous.stored),
            None => Vec::new(),
        };
        let mut secret_warning = None;
        let mut oauth_digest = None;
        let mut account_settings = None;
        match stored.auth_scheme() {
            Ok(scheme) => {
                secret_warning = scheme.missing_secret(&stored.config.source);
                oauth_digest = scheme.oauth_digest();
                account_settings = stored.account_settings(&scheme);
                diagnostics.extend(scheme.check_per_user(&stored.config.source).err());
            }
            Err(diagnostic) => diagnostics.push(diagnostic),
        }
        let mut draft = tokio::task::block_in_place(|| {
            Draft::of_server(previous, accepted, &mut stored, accepted)
        });
        draft.oauth_digest = oauth_digest;
        draft.account_settings = account_settings;

        let tool_warnings = stored.state.warnings.iter().map(String::as_str);
        for warning in tool_warnings.chain(secret_warning) {
            self.warnings.push(format!("{path}: {warning}"));
        }
        if diagnostics.is_empty() {
            let before = previous.map(|previous| previous.stored.config.clone());
            self.servers
                .insert(path.clone(), PreparedServer { stored, before });
        }
        self.add_diagnostics(&path, diagnostics);
        self.drafts.insert(path, draft);
    }

    /// The paths of `diagnostics` are relative to `path`.
    pub(super) fn add_diagnostics(
        &mut self,
        path: &str,
        diagnostics: impl IntoIterator<Item = Diagnostic>,
    ) {
        for mut diagnostic in diagnostics {
            diagnostic.path = member_path(path, &diagnostic.path);
            self.diagnostics.push(diagnostic);
        }
    }
}

fn check_sites(config: &Config) -> Vec<Diagnostic> {
    let all_sites = config
        .workspaces
        .iter()
        .flat_map(|(owner, workspace)| workspace.sites.iter().map(move |site| (owner, site)));
    let diagnostics = all_sites.flat_map(|(owner, (slug, site))| {
        sites::check(site, &format!("workspaces.{owner}.sites.{slug}"))
    });
    diagnostics.take(MAX_SITE_DIAGNOSTICS).collect()
}

/// Takes the id and the assigned tool names from `old`. The hosts are known only once the spec is compiled.
fn new_stored_source(
    workspace: WorkspaceId,
    named: &NamedSource<'_>,
    document: &str,
    old: Option<&StoredSource>,
) -> StoredSource {
    let origin = match &named.source.openapi {
        Some(Spec::Url(url)) => SpecOrigin::Url(url.clone()),
        Some(Spec::Inline(_)) => SpecOrigin::Inline,
        _ => SpecOrigin::Text,
    };
    StoredSource {
        id: old.map_or_else(Uuid::new_v4, |old| old.id),
        workspace: old.map_or(workspace, |old| old.workspace),
        kind: named.kind,
        slug: named.slug.clone(),
        source: Source {
            openapi: None,
            ..named.source.clone()
        },
        state: SourceState {
            spec: origin,
            hosts: Vec::new(),
            names: old.map(|old| old.state.names.clone()).unwrap_or_default(),
        },
        spec: Digest::of(document),
    }
}

async fn compile(
    catalogs: &Catalogs,
    stored: &StoredSource,
    document: &Arc<str>,
) -> Result<(Arc<Catalog>, ResolvedSource), Vec<Diagnostic>> {
    let compiled = catalogs
        .compile(
            stored.workspace,
            stored.spec,
            document,
            stored.compile_options(),
        )
        .await;
    let catalog = match compiled {
        Ok(catalog) => catalog,
        Err(SpecError::Overrides(diagnostics)) => return Err(diagnostics),
        Err(error) => return Err(vec![Diagnostic::new("openapi", error.to_string())]),
    };
    let resolved = ResolvedSource::new(stored, &catalog).map_err(|diagnostic| vec![diagnostic])?;
    Ok((catalog, resolved))
}

/// A command is code on the operator's machine. A workspace may change such a server's other keys, and may delete it.
fn refuse_process_change(named: &NamedServer<'_>, old: Option<&McpServer>) -> Result<(), ApiError> {
    let new = named.config;
    let is_unchanged =
        old.is_some_and(|old| old.process == new.process) && new.source.secrets.env.is_empty();
    let is_process = |server: &McpServer| server.process.command.is_some();
    if is_unchanged || !(is_process(new) || old.is_some_and(is_process)) {
        return Ok(());
    }
    Err(ApiError::forbidden(format!(
        "{}: only the operator may set `command`, `args`, `env`, `cwd`, `sandbox` or `idle_seconds`",
        named.path
    )))
}
