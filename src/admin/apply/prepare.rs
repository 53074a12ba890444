//! The slow half of an apply: fetches and compiles specs, carries secrets over, and checks sites and skills.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::draft::{Draft, Previous, skip_warnings};
use super::{Options, rules};
use crate::admin::Admin;
use crate::config::{
    Config, Diagnostic, Digest, GuardCheck, McpServer, Slug, Source, SourceKind, Spec,
};
use crate::http::ApiError;
use crate::json::{decode_text, member_path};
use crate::openapi::{Catalog, MAX_SPEC_LEN, Misfit, SpecError};
use crate::providers::BuiltIn;
use crate::providers::api::{
    Catalogs, ResolvedSource, SourceState, SpecOrigin, StoredSource, is_among,
};
use crate::providers::remote::{Accepted, StoredServer};
use crate::sites;
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::workspace::skills;

const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Prepared {
    /// By path.
    pub(super) sources: HashMap<String, Draft>,
    /// By path. One that has a mistake is left out, so that it is never sent a request.
    pub(super) servers: HashMap<String, PreparedServer>,
    pub problems: Vec<Diagnostic>,
    pub warnings: Vec<String>,
    /// Offline there is no telling what a write adds from what was stored before its tool went away.
    is_offline: bool,
}

/// An MCP server as a write leaves it.
pub(super) struct PreparedServer {
    pub stored: StoredServer,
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

/// Each source of a config, with its workspace if it has one.
struct Named<'a> {
    path: String,
    workspace: Option<&'a Slug>,
    kind: SourceKind,
    slug: &'a Slug,
    source: &'a Source,
}

fn sources(config: &Config) -> Vec<Named<'_>> {
    let data_apis = config.data_apis.iter().map(|(slug, source)| Named {
        path: format!("data_apis.{slug}"),
        workspace: None,
        kind: SourceKind::DataApi,
        slug,
        source,
    });
    let connections = config.workspaces.iter().flat_map(|(owner, workspace)| {
        workspace.connections.iter().map(move |(slug, source)| {
            let path = format!("workspaces.{owner}.connections.{slug}");
            Named {
                path,
                workspace: Some(owner),
                kind: SourceKind::Connection,
                slug,
                source,
            }
        })
    });
    data_apis.chain(connections).collect()
}

fn servers(config: &Config) -> Vec<(String, &Slug, &Slug, &McpServer)> {
    let servers = config.workspaces.iter().flat_map(|(owner, workspace)| {
        let path = move |slug| format!("workspaces.{owner}.mcp_servers.{slug}");
        workspace
            .mcp_servers
            .iter()
            .map(move |(slug, server)| (path(slug), owner, slug, server))
    });
    servers.collect()
}

impl Admin {
    /// The row of a source in a workspace, or with none of a data API.
    async fn source_row(
        &self,
        workspace: Option<&Slug>,
        kind: Kind,
        slug: &Slug,
    ) -> sqlx::Result<Option<Resource>> {
        let pool = &self.store().pool;
        let collection = match workspace {
            None => Collection::DATA_APIS,
            Some(owner) => match Collection::WORKSPACES
                .named(pool, &[owner.as_str()])
                .await?
                .pop()
            {
                Some(workspace) => Collection::of(workspace.id, kind),
                None => return Ok(None),
            },
        };
        Ok(collection.named(pool, &[slug.as_str()]).await?.pop())
    }

    pub(super) async fn prepare(
        &self,
        config: &Config,
        options: Options,
    ) -> Result<Prepared, ApiError> {
        let (pool, cipher) = (&self.store().pool, &self.store().cipher);
        let mut prepared = Prepared::with_scripts_checked(config).await;
        for (path, owner, slug, server) in servers(config) {
            let (mut earlier, mut accepted) = (None, None);
            if let Some(row) = self.source_row(Some(owner), Kind::McpServer, slug).await? {
                let stored = StoredServer::read(&row, cipher)?;
                accepted = stored.load_accepted(pool).await?;
                earlier = Some(Previous {
                    stored,
                    revision: row.revision,
                });
            }
            prepared.add_server(path, slug, server, earlier.as_ref(), accepted.as_ref());
        }
        for named in sources(config) {
            let row = self
                .source_row(named.workspace, Kind::Connection, named.slug)
                .await?;
            let read = |row: Resource| {
                StoredSource::read(&row, cipher).map(|stored| Previous {
                    stored,
                    revision: row.revision,
                })
            };
            let earlier = row.map(read).transpose()?;

            let document = match (&named.source.openapi, &earlier) {
                (None, _) => continue,
                (Some(Spec::Inline(text) | Spec::Text(text)), _) => Arc::clone(text),
                (
                    Some(Spec::Url(url)),
                    Some(Previous {
                        stored: earlier, ..
                    }),
                ) if !options.refresh && earlier.state.spec == SpecOrigin::Url(url.clone()) => {
                    resources::spec(pool, earlier.spec).await?.into()
                }
                (Some(Spec::Url(url)), _) => {
                    let bytes = self
                        .egress
                        .download(&url.url, DOWNLOAD_DEADLINE, MAX_SPEC_LEN)
                        .await
                        .map_err(|error| error.to_string());
                    match bytes.and_then(|bytes| {
                        decode_text(&bytes)
                            .map(Arc::from)
                            .map_err(|error| error.to_string())
                    }) {
                        Ok(text) => text,
                        Err(cause) => {
                            prepared.problems.push(Diagnostic::new(
                                format!("{}.openapi.url", named.path),
                                format!("cannot fetch the spec: {cause}"),
                            ));
                            continue;
                        }
                    }
                }
            };
            let old_catalog = match &earlier {
                Some(earlier) => self.parts.catalogs.of(pool, &earlier.stored).await.ok(),
                None => None,
            };
            prepared
                .add_source(
                    &self.parts.catalogs,
                    &named,
                    document,
                    earlier,
                    old_catalog.as_deref(),
                )
                .await;
        }
        self.check_guards(config, &mut prepared, options).await?;
        Ok(prepared)
    }
}

impl Prepared {
    async fn with_scripts_checked(config: &Config) -> Self {
        let sites = config
            .workspaces
            .iter()
            .flat_map(|(owner, workspace)| workspace.sites.iter().map(move |site| (owner, site)));
        let problems = sites.flat_map(|(owner, (slug, site))| {
            sites::check(site, &format!("workspaces.{owner}.sites.{slug}"))
        });
        let mut problems: Vec<_> = tokio::task::block_in_place(|| problems.take(1_000).collect());
        for (owner, workspace) in &config.workspaces {
            for (slug, skill) in &workspace.skills {
                problems.extend(
                    skills::check(skill, &format!("workspaces.{owner}.skills.{slug}")).await,
                );
            }
        }
        Self {
            problems,
            ..Self::default()
        }
    }

    async fn add_source(
        &mut self,
        catalogs: &Catalogs,
        named: &Named<'_>,
        document: Arc<str>,
        earlier: Option<Previous<StoredSource>>,
        old_catalog: Option<&Catalog>,
    ) {
        let old = earlier.as_ref().map(|earlier| &earlier.stored);
        let origin = match &named.source.openapi {
            Some(Spec::Url(url)) => SpecOrigin::Url(url.clone()),
            Some(Spec::Inline(_)) => SpecOrigin::Inline,
            _ => SpecOrigin::Text,
        };
        let mut stored = StoredSource {
            id: old.map_or_else(Uuid::new_v4, |old| old.id),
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
            spec: Digest::of(&*document),
        };
        let kept = old
            .map(|old| stored.source.keep_secrets(&old.source))
            .unwrap_or_default();
        let outcome = match catalogs
            .compile(stored.spec, &document, stored.compile_options())
            .await
        {
            Ok(catalog) => ResolvedSource::new(&stored, &catalog)
                .map(|resolved| (catalog, resolved))
                .map_err(|problem| vec![problem]),
            Err(SpecError::Overrides(problems)) => Err(problems),
            Err(error) => Err(vec![Diagnostic::new("openapi", error.to_string())]),
        };
        let (catalog, resolved) = match outcome {
            Ok(compiled) => compiled,
            Err(problems) => return self.report(&named.path, problems),
        };
        self.report(
            &named.path,
            old.map(|old| misdirected(kept, &old.state.hosts, &resolved.hosts))
                .unwrap_or_default(),
        );
        self.report(&named.path, Vec::from_iter(resolved.hazard));
        if !self.is_offline {
            self.report(
                &named.path,
                Misfit::added(&catalog.misfits, old.map(|old| &old.source.overrides)),
            );
        }
        (stored.state.names, stored.state.hosts) = (catalog.pins.clone(), resolved.hosts);

        let warnings = skip_warnings(&catalog.skipped)
            .chain(Misfit::warnings(&catalog.misfits))
            .chain(resolved.warnings);
        self.warnings
            .extend(warnings.map(|warning| format!("{}: {warning}", named.path)));
        self.sources.insert(
            named.path.clone(),
            Draft::of_source(earlier.as_ref(), old_catalog, &stored, catalog, document),
        );
    }

    /// Its tools are fetched after the commit, so that a server which is down can be saved, and a dry run calls nobody.
    fn add_server(
        &mut self,
        path: String,
        slug: &Slug,
        config: &McpServer,
        earlier: Option<&Previous<StoredServer>>,
        accepted: Option<&Accepted>,
    ) {
        let mut stored = StoredServer {
            id: Uuid::new_v4(),
            slug: slug.clone(),
            config: config.clone(),
            state: <_>::default(),
            accepted: None,
        };
        let mut problems = Vec::new();
        if let Some(Previous { stored: old, .. }) = earlier {
            (stored.id, stored.state, stored.accepted) = (old.id, old.state.clone(), old.accepted);
            let kept = stored.config.source.keep_secrets(&old.config.source);
            problems = misdirected(kept, &old.hosts(), &stored.hosts());
            if stored.prefix() != old.prefix() {
                stored.state.names.clear();
            }
            stored.state.oauth.take_if(|_| {
                (&config.url, &config.source.auth) != (&old.config.url, &old.config.source.auth)
            });
            stored.config.source.secrets.registered = stored
                .state
                .oauth
                .as_ref()
                .and(old.config.source.secrets.registered.clone());
        }
        let missing_secret = stored
            .access()
            .map(|access| access.missing_secret(&stored.config.source));
        problems.extend(missing_secret.clone().err());
        let draft = tokio::task::block_in_place(|| {
            Draft::of_server(earlier, accepted, &mut stored, accepted)
        });
        let warnings = stored
            .state
            .warnings
            .iter()
            .map(String::as_str)
            .chain(missing_secret.ok().flatten());
        self.warnings
            .extend(warnings.map(|warning| format!("{path}: {warning}")));
        if problems.is_empty() {
            let before = earlier.map(|earlier| earlier.stored.config.clone());
            self.servers
                .insert(path.clone(), PreparedServer { stored, before });
        }
        self.report(&path, problems);
        self.sources.insert(path, draft);
    }

    /// The problems' paths are relative to `path`.
    pub(super) fn report(&mut self, path: &str, problems: Vec<Diagnostic>) {
        self.problems
            .extend(problems.into_iter().map(|problem| Diagnostic {
                path: member_path(path, &problem.path),
                ..problem
            }));
    }
}

/// A secret that a write leaves out is kept only while it goes to the same hosts.
fn misdirected(kept: Vec<String>, old_hosts: &[String], hosts: &[String]) -> Vec<Diagnostic> {
    let Some(host) = hosts.iter().find(|host| !is_among(host, old_hosts)) else {
        return Vec::new();
    };
    kept.into_iter()
        .map(|path| {
            Diagnostic::new(
                path,
                format!("give the secret again: it would now be sent to {host}"),
            )
        })
        .collect()
}

/// All that can be checked with no server and no network.
pub async fn check_offline(config: &Config) -> Prepared {
    let (catalogs, mut prepared) = (
        Catalogs::default(),
        Prepared::with_scripts_checked(config).await,
    );
    prepared.is_offline = true;
    for named in sources(config) {
        match &named.source.openapi {
            Some(Spec::Inline(text) | Spec::Text(text)) => {
                prepared
                    .add_source(&catalogs, &named, Arc::clone(text), None, None)
                    .await
            }
            Some(Spec::Url(_)) => prepared.warnings.push(format!(
                "{}: a spec from a URL is not checked offline",
                named.path
            )),
            None => {}
        }
    }
    for (path, _, slug, server) in servers(config) {
        prepared.add_server(path, slug, server, None, None);
    }
    prepared.problems.extend(rules::prefix_conflicts(
        "data_apis",
        rules::claims(SourceKind::DataApi, &config.data_apis),
    ));
    let built_in = BuiltIn::new();
    for (owner, workspace) in &config.workspaces {
        let section = format!("workspaces.{owner}.connections");
        prepared.problems.extend(rules::prefix_conflicts(
            &section,
            rules::claims(SourceKind::Connection, &workspace.connections),
        ));
        prepared.problems.extend(rules::server_conflicts(
            &format!("workspaces.{owner}.mcp_servers"),
            &workspace.mcp_servers,
            Vec::new(),
        ));
        let enabled = workspace
            .settings
            .iter()
            .flat_map(|settings| &settings.data_apis);
        let elsewhere = enabled
            .clone()
            .filter(|slug| !config.data_apis.contains_key(*slug));
        prepared.warnings.extend(elsewhere.map(|slug| {
            format!("workspaces.{owner}: the data API `{slug}` is not in this file, so the server must have it")
        }));

        let paths = enabled.map(|slug| format!("data_apis.{slug}")).chain(
            workspace
                .connections
                .keys()
                .map(|slug| format!("{section}.{slug}")),
        );
        // Picks can be judged only where every source's tools are known.
        let catalogs = paths
            .map(|path| prepared.sources.get(&path)?.catalog.as_ref())
            .collect::<Option<Vec<_>>>();
        let Some(catalogs) = catalogs.filter(|_| workspace.mcp_servers.is_empty()) else {
            continue;
        };
        let names = catalogs
            .iter()
            .flat_map(|catalog| &catalog.operations)
            .map(|operation| &*operation.name);
        let mut guards = GuardCheck::new(
            names.clone(),
            built_in.all().flat_map(|family| family.names()),
        );
        for (slug, agent) in &workspace.agents {
            let path = format!("workspaces.{owner}.agents.{slug}");
            let own = built_in.names_of(agent, &workspace.settings.clone().unwrap_or_default());
            let misspelt = guards.problems(&path, agent, None, &own);
            prepared.warnings.extend(misspelt.iter().map(|problem| {
                format!("{problem}. `apply` refuses this unless it is already stored")
            }));
            let own = own.into_iter().filter(|name| !agent.excludes(name));
            let picked: HashSet<_> = names
                .clone()
                .filter(|name| agent.selects(name))
                .chain(own)
                .collect();
            prepared
                .warnings
                .extend(rules::pick_warnings(&path, agent, &picked));
        }
    }
    prepared
}
