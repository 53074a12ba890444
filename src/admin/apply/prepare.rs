//! The slow half of an apply: fetches and compiles specs, carries secrets over, and checks sites.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use uuid::Uuid;

use super::report::ToolChanges;
use super::{Options, rules};
use crate::admin::Admin;
use crate::config::{Auth, Config, Digest, HeaderSetting, Problem, Slug, Source, SourceKind, Spec};
use crate::families::api::{Blueprint, Catalogs, SourceState, SpecOrigin, StoredSource};
use crate::http::ApiError;
use crate::json::{decode_text, member_path};
use crate::openapi::{Catalog, MAX_SPEC_LEN, SpecError};
use crate::sites;
use crate::store::resources::{self, Collection, Kind};

const MAX_SKIP_WARNINGS: usize = 100;

#[derive(Default)]
pub struct Prepared {
    /// By path.
    pub(super) sources: HashMap<String, PreparedSource>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
}

pub(super) struct PreparedSource {
    pub stored: StoredSource,
    /// The row that this was worked out from, and its revision.
    pub earlier: Option<(StoredSource, i64)>,
    pub document: Arc<str>,
    pub catalog: Arc<Catalog>,
    pub tools: ToolChanges,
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
            Named { path, workspace: Some(owner), kind: SourceKind::Connection, slug, source }
        })
    });
    data_apis.chain(connections).collect()
}

impl Admin {
    pub(super) async fn prepare(&self, config: &Config, options: Options) -> Result<Prepared, ApiError> {
        let pool = &self.store().pool;
        let mut prepared = Prepared::with_sites_checked(config);
        for named in sources(config) {
            let collection = match named.workspace {
                None => Some(Collection::DATA_APIS),
                Some(slug) => {
                    let workspace = Collection::WORKSPACES.named(pool, &[slug.as_str()]).await?.pop();
                    workspace.map(|workspace| Collection::of(workspace.id, Kind::Connection))
                }
            };
            let row = match collection {
                Some(collection) => collection.named(pool, &[named.slug.as_str()]).await?.pop(),
                None => None,
            };
            let earlier =
                row.map(|row| StoredSource::read(&row, &self.store().cipher).map(|stored| (stored, row.revision)));
            let earlier = earlier.transpose()?;

            let document = match (&named.source.openapi, &earlier) {
                (None, _) => continue,
                (Some(Spec::Inline(text) | Spec::Text(text)), _) => Arc::clone(text),
                (Some(Spec::Url(url)), Some((earlier, _)))
                    if !options.refresh && earlier.state.spec == SpecOrigin::Url(url.clone()) =>
                {
                    resources::spec(pool, earlier.spec).await?.into()
                }
                (Some(Spec::Url(url)), _) => {
                    let bytes = self.egress.download(&url.url, MAX_SPEC_LEN).await.map_err(|error| error.to_string());
                    match bytes.and_then(|bytes| decode_text(&bytes).map(Arc::from).map_err(|error| error.to_string()))
                    {
                        Ok(text) => text,
                        Err(cause) => {
                            prepared.problems.push(Problem::new(
                                format!("{}.openapi.url", named.path),
                                format!("cannot fetch the spec: {cause}"),
                            ));
                            continue;
                        }
                    }
                }
            };
            let old_catalog = match &earlier {
                Some((earlier, _)) => self.parts.catalogs.of(pool, earlier).await.ok(),
                None => None,
            };
            prepared.add_source(&self.parts.catalogs, &named, document, earlier, old_catalog.as_deref()).await;
        }
        Ok(prepared)
    }
}

impl Prepared {
    fn with_sites_checked(config: &Config) -> Self {
        let sites = config
            .workspaces
            .iter()
            .flat_map(|(owner, workspace)| workspace.sites.iter().map(move |site| (owner, site)));
        let problems =
            sites.flat_map(|(owner, (slug, site))| sites::check(site, &format!("workspaces.{owner}.sites.{slug}")));
        Self { problems: tokio::task::block_in_place(|| problems.take(1_000).collect()), ..Self::default() }
    }

    async fn add_source(
        &mut self,
        catalogs: &Catalogs,
        named: &Named<'_>,
        document: Arc<str>,
        earlier: Option<(StoredSource, i64)>,
        old_catalog: Option<&Catalog>,
    ) {
        let old = earlier.as_ref().map(|(old, _)| old);
        let origin = match &named.source.openapi {
            Some(Spec::Url(url)) => SpecOrigin::Url(url.clone()),
            Some(Spec::Inline(_)) => SpecOrigin::Inline,
            _ => SpecOrigin::Text,
        };
        let mut stored = StoredSource {
            id: old.map_or_else(Uuid::new_v4, |old| old.id),
            kind: named.kind,
            slug: named.slug.clone(),
            source: Source { openapi: None, ..named.source.clone() },
            state: SourceState {
                spec: origin,
                hosts: Vec::new(),
                names: old.map(|old| old.state.names.clone()).unwrap_or_default(),
            },
            spec: Digest::of(&*document),
        };
        let kept = old.map(|old| keep_secrets(&mut stored.source, &old.source)).unwrap_or_default();
        let outcome = match catalogs.compile(stored.spec, &document, stored.shaping()).await {
            Ok(catalog) => {
                Blueprint::new(&stored, &catalog).map(|blueprint| (catalog, blueprint)).map_err(|problem| vec![problem])
            }
            Err(SpecError::Overrides(problems)) => Err(problems),
            Err(error) => Err(vec![Problem::new("openapi", error.to_string())]),
        };
        let mut report =
            |problem: Problem| self.problems.push(Problem { path: member_path(&named.path, &problem.path), ..problem });
        let (catalog, blueprint) = match outcome {
            Ok(compiled) => compiled,
            Err(problems) => return problems.into_iter().for_each(report),
        };
        if let Some(host) = old.and_then(|old| blueprint.hosts.iter().find(|host| !old.state.hosts.contains(host))) {
            let message = format!("give the secret again: it would now be sent to {host}");
            kept.into_iter().for_each(|path| report(Problem::new(path, &message)));
        }
        (stored.state.names, stored.state.hosts) = (catalog.pins.clone(), blueprint.hosts);

        let skipped = catalog
            .skipped
            .iter()
            .take(MAX_SKIP_WARNINGS)
            .map(|skip| format!("skipped {}: {}", skip.operation, skip.reason));
        let more =
            catalog.skipped.len().checked_sub(MAX_SKIP_WARNINGS + 1).map(|more| format!("skipped {} more", more + 1));
        let warnings = skipped.chain(more).chain(catalog.warnings.iter().cloned()).chain(blueprint.warnings);
        self.warnings.extend(warnings.map(|warning| format!("{}: {warning}", named.path)));
        let tools = ToolChanges::between(old_catalog, Some(&catalog));
        self.sources.insert(named.path.clone(), PreparedSource { stored, earlier, document, catalog, tools });
    }
}

/// Fills in the secrets that `new` leaves out, and gives their paths.
fn keep_secrets(new: &mut Source, old: &Source) -> Vec<String> {
    let mut kept = Vec::new();
    let is_same_use =
        matches!(new.auth, Auth::Oauth2(_)) == matches!(old.auth, Auth::Oauth2(_)) && new.auth != Auth::None;
    if is_same_use && new.secrets.auth.is_none() && old.secrets.auth.is_some() {
        new.secrets.auth.clone_from(&old.secrets.auth);
        kept.push("auth.secret".to_owned());
    }
    for (name, secret) in &old.secrets.headers {
        if new.headers.get(name) == Some(&HeaderSetting::Secret {}) && !new.secrets.headers.contains_key(name) {
            new.secrets.headers.insert(name.clone(), secret.clone());
            kept.push(format!("headers.{name}"));
        }
    }
    kept
}

/// All that can be checked with no server and no network.
pub async fn check_offline(config: &Config) -> Prepared {
    let (catalogs, mut prepared) = (Catalogs::default(), Prepared::with_sites_checked(config));
    for named in sources(config) {
        match &named.source.openapi {
            Some(Spec::Inline(text) | Spec::Text(text)) => {
                prepared.add_source(&catalogs, &named, Arc::clone(text), None, None).await
            }
            Some(Spec::Url(_)) => {
                prepared.warnings.push(format!("{}: a spec from a URL is not checked offline", named.path))
            }
            None => {}
        }
    }
    prepared.problems.extend(rules::prefix_conflicts(
        SourceKind::DataApi,
        "data_apis",
        config.data_apis.keys(),
        std::iter::empty(),
    ));
    for (owner, workspace) in &config.workspaces {
        let section = format!("workspaces.{owner}.connections");
        prepared.problems.extend(rules::prefix_conflicts(
            SourceKind::Connection,
            &section,
            workspace.connections.keys(),
            std::iter::empty(),
        ));
        let enabled = workspace.settings.iter().flat_map(|settings| &settings.data_apis);
        let elsewhere = enabled.clone().filter(|slug| !config.data_apis.contains_key(*slug));
        prepared.warnings.extend(elsewhere.map(|slug| {
            format!("workspaces.{owner}: the data API `{slug}` is not in this file, so the server must have it")
        }));

        let paths = enabled
            .map(|slug| format!("data_apis.{slug}"))
            .chain(workspace.connections.keys().map(|slug| format!("{section}.{slug}")));
        let Some(sources) = paths.map(|path| prepared.sources.get(&path)).collect::<Option<Vec<_>>>() else { continue };
        for (slug, agent) in &workspace.agents {
            let names = sources.iter().flat_map(|source| &source.catalog.operations).map(|operation| &*operation.name);
            let picked: HashSet<_> = names.filter(|name| agent.picks(name)).collect();
            prepared.warnings.extend(rules::pick_warnings(
                &format!("workspaces.{owner}.agents.{slug}"),
                agent,
                &picked,
            ));
        }
    }
    prepared
}
