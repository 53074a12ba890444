//! Checks a config with no server and no network, for `toolgate check`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::prepare::{Prepared, named_servers, named_sources};
use super::rules;
use super::site_calls::SiteCallCheck;
use crate::config::{
    Config, Diagnostic, GuardCheck, Slug, SourceKind, Spec, Workspace, WorkspaceId,
};
use crate::openapi::Catalog;
use crate::providers::BuiltIn;
use crate::providers::api::Catalogs;
use crate::rules::{ToolInputs, check_added_rules};
use crate::workspace::skills::Sandbox;

pub async fn check_offline(config: &Config) -> Prepared {
    let mut prepared =
        Prepared::check_sites_and_skills(config, WorkspaceId::OPERATOR, &Sandbox::default()).await;
    prepared.is_offline = true;
    compile_sources(config, &mut prepared).await;

    let owners = rules::prefix_owners(SourceKind::DataApi, &config.data_apis);
    prepared
        .diagnostics
        .extend(rules::prefix_conflicts("data_apis", owners));

    let built_in = BuiltIn::new();
    for (slug, workspace) in &config.workspaces {
        check_prefixes(slug, workspace, &mut prepared);
        for data_api in enabled_data_apis(workspace) {
            if !config.data_apis.contains_key(data_api) {
                prepared.warnings.push(format!(
                    "workspaces.{slug}: the data API `{data_api}` is not in this file, so the server must have it"
                ));
            }
        }
        check_duplicate_tools(slug, workspace, &mut prepared);
        // Tool patterns can be checked only if the tools of every source are known.
        if let Some(catalogs) = all_catalogs(slug, workspace, &prepared) {
            let warnings = agent_warnings(slug, workspace, &catalogs, &built_in);
            let refused_calls = site_call_warnings(slug, workspace, config, &catalogs);
            prepared.warnings.extend(warnings);
            prepared.warnings.extend(refused_calls);
        }
    }
    prepared
}

async fn compile_sources(config: &Config, prepared: &mut Prepared) {
    let catalogs = Catalogs::default();
    for named in named_sources(config) {
        match &named.source.openapi {
            Some(Spec::Inline(text) | Spec::Text(text)) => {
                prepared
                    .add_source(&catalogs, &named, Arc::clone(text), None, None)
                    .await;
            }
            Some(Spec::Url(_)) => prepared.warnings.push(format!(
                "{}: a spec from a URL is not checked offline",
                named.path
            )),
            None => {}
        }
    }
    for named in named_servers(config) {
        prepared.add_server(named, None, None);
    }
}

fn check_prefixes(slug: &Slug, workspace: &Workspace, prepared: &mut Prepared) {
    let section = format!("workspaces.{slug}.connections");
    let owners = rules::prefix_owners(SourceKind::Connection, &workspace.connections);
    prepared
        .diagnostics
        .extend(rules::prefix_conflicts(&section, owners));

    let section = format!("workspaces.{slug}.mcp_servers");
    let conflicts = rules::server_conflicts(&section, &workspace.mcp_servers, Vec::new());
    prepared.diagnostics.extend(conflicts);
}

fn check_duplicate_tools(slug: &Slug, workspace: &Workspace, prepared: &mut Prepared) {
    let mut owners = HashMap::new();
    for connection in workspace.connections.keys() {
        let path = format!("workspaces.{slug}.connections.{connection}");
        let Some(catalog) = prepared
            .drafts
            .get(&path)
            .and_then(|draft| draft.catalog.clone())
        else {
            continue;
        };
        let mut names = catalog.operations.iter().map(|operation| &operation.name);
        if let Some((name, other)) =
            names.find_map(|name| Some((name, owners.insert(Arc::clone(name), connection)?)))
        {
            prepared
                .diagnostics
                .push(rules::duplicate_tool(path, other.as_str(), name));
        }
    }
}

fn enabled_data_apis(workspace: &Workspace) -> impl Iterator<Item = &Slug> {
    workspace
        .settings
        .iter()
        .flat_map(|settings| &settings.data_apis)
}

/// The catalog of each of the workspace's sources, or `None` if the tools of one are not known offline.
fn all_catalogs<'a>(
    slug: &Slug,
    workspace: &Workspace,
    prepared: &'a Prepared,
) -> Option<Vec<&'a Catalog>> {
    if !workspace.mcp_servers.is_empty() {
        return None;
    }
    let data_apis = enabled_data_apis(workspace).map(|data_api| format!("data_apis.{data_api}"));
    let connections = workspace
        .connections
        .keys()
        .map(|connection| format!("workspaces.{slug}.connections.{connection}"));
    data_apis
        .chain(connections)
        .map(|path| prepared.drafts.get(&path)?.catalog.as_deref())
        .collect()
}

/// `catalogs` are in the order of [`all_catalogs`].
fn site_call_warnings(
    slug: &Slug,
    workspace: &Workspace,
    config: &Config,
    catalogs: &[&Catalog],
) -> Vec<String> {
    let mut check = SiteCallCheck::of_file(&format!("workspaces.{slug}"), workspace);
    let data_apis =
        enabled_data_apis(workspace).filter_map(|data_api| config.data_apis.get(data_api));
    for (source, catalog) in data_apis
        .chain(workspace.connections.values())
        .zip(catalogs)
    {
        check.add_catalog(source, catalog);
    }
    check.diagnostics(&[]).iter().map(refusal_warning).collect()
}

fn refusal_warning(diagnostic: &Diagnostic) -> String {
    format!("{diagnostic}. `apply` refuses this unless it is already stored")
}

/// Warnings about guards and tool patterns that match nothing.
fn agent_warnings(
    slug: &Slug,
    workspace: &Workspace,
    catalogs: &[&Catalog],
    built_in: &BuiltIn,
) -> Vec<String> {
    let source_tools = catalogs
        .iter()
        .flat_map(|catalog| &catalog.operations)
        .map(|operation| &*operation.name);
    let all_built_in_tools = built_in.all().flat_map(|provider| provider.names());
    let mut guards = GuardCheck::new(source_tools.clone(), all_built_in_tools);
    let settings = workspace.settings.clone().unwrap_or_default();
    let inputs = catalogs
        .iter()
        .flat_map(|catalog| ToolInputs::of_catalog(catalog));
    let inputs = Vec::from_iter(inputs.chain(built_in.inputs()));

    let mut warnings = Vec::new();
    for (agent_slug, agent) in &workspace.agents {
        let path = format!("workspaces.{slug}.agents.{agent_slug}");
        let built_in_tools = built_in.names_of(agent, &settings);
        let (mistakes, of_rules) = check_added_rules(&path, agent, None, &inputs);
        warnings.extend(of_rules);
        for diagnostic in guards
            .diagnostics(&path, agent, None, &built_in_tools)
            .into_iter()
            .chain(mistakes)
        {
            warnings.push(refusal_warning(&diagnostic));
        }

        let mut selected: HashSet<_> = source_tools
            .clone()
            .filter(|name| agent.selects(name))
            .collect();
        selected.extend(
            built_in_tools
                .into_iter()
                .filter(|name| !agent.excludes(name)),
        );
        warnings.extend(rules::selection_warnings(&path, agent, &selected));
    }
    warnings
}
