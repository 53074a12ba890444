//! Rejects a write that lets a site's visitors call what they may not.
//!
//! A stored `calls` never blocks a write that tightens its agent or changes its source. The site stops offering that tool.

use std::collections::{BTreeMap, HashMap, HashSet};

use sqlx::PgPool;
use uuid::Uuid;

use super::report::Report;
use crate::admin::Admin;
use crate::admin::site_usage::WithheldTool;
use crate::config::{
    Agent, Config, Diagnostic, GatewayCall, Override, Site, Slug, Source, Workspace,
};
use crate::http::ApiError;
use crate::json::truncate;
use crate::openapi::Catalog;
use crate::rules::{Policy, Rule};
use crate::sites::{Refusal, ToolTraits};
use crate::store::ConfigTransaction;
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::tool::is_read_only;

/// The `calls` that a write adds, and those whose agent's budget it changes.
#[derive(Default)]
pub struct SiteCallCheck {
    calls: Vec<CheckedCall>,
    /// As they will be after the write.
    agents: HashMap<Slug, Agent>,
    /// Of the tools that `calls` name.
    traits: HashMap<String, Option<ToolTraits>>,
}

/// By slug, the workspace's sites that have `calls`, and the agents that matter to them.
#[derive(Default)]
struct Stored {
    sites: HashMap<String, Site>,
    agents: HashMap<String, Agent>,
}

struct CheckedCall {
    path: String,
    call: GatewayCall,
    is_added: bool,
}

impl SiteCallCheck {
    /// `id` is `None` for a new workspace.
    pub async fn load(
        pool: &PgPool,
        path: &str,
        id: Option<Uuid>,
        config: &Workspace,
        prune: bool,
    ) -> Result<Self, ApiError> {
        let mut stored = Stored::default();
        if let Some(id) = id {
            for row in resources::sites_with_calls(pool, id).await? {
                stored.sites.insert(row.slug.clone(), row.body()?);
            }
            let calls = config
                .sites
                .values()
                .chain(stored.sites.values())
                .flat_map(Site::gateway_calls);
            let slugs: HashSet<_> = calls.map(|(.., call)| call.agent.as_str()).collect();
            if !slugs.is_empty() {
                for row in Collection::of(id, Kind::Agent)
                    .named(pool, &Vec::from_iter(slugs))
                    .await?
                {
                    stored.agents.insert(row.slug.clone(), row.body()?);
                }
            }
        }
        Ok(Self::new(path, config, &stored, prune))
    }

    /// With no server. It checks the `calls` whose agents are in the file.
    pub fn of_file(path: &str, config: &Workspace) -> Self {
        let mut check = Self::new(path, config, &Stored::default(), false);
        check
            .calls
            .retain(|checked| config.agents.contains_key(&checked.call.agent));
        check
    }

    fn new(path: &str, config: &Workspace, stored: &Stored, prune: bool) -> Self {
        let named = config
            .sites
            .iter()
            .map(|(slug, site)| (slug.as_str(), site));
        let untouched = stored
            .sites
            .iter()
            .map(|(slug, site)| (slug.as_str(), site));
        let untouched = untouched.filter(|(slug, _)| !prune && !config.sites.contains_key(*slug));

        let mut check = Self::default();
        for (slug, site) in named.chain(untouched) {
            let before = stored
                .sites
                .get(slug)
                .into_iter()
                .flat_map(Site::gateway_calls);
            let before = Vec::from_iter(
                before
                    .filter(|(_, tool, _)| tool.enabled)
                    .map(|(.., call)| call),
            );
            for (index, _, call) in site.gateway_calls().filter(|(_, tool, _)| tool.enabled) {
                let old_agent = stored.agents.get(call.agent.as_str());
                let new_agent = config.agents.get(&call.agent);
                let is_added = !before.contains(&call);
                if !is_added
                    && old_agent
                        .zip(new_agent)
                        .is_none_or(|(old, new)| old.budget == new.budget)
                {
                    continue;
                }
                if let Some(agent) = new_agent.or(old_agent.filter(|_| !prune)) {
                    check
                        .agents
                        .entry(call.agent.clone())
                        .or_insert_with(|| agent.clone());
                }
                check.traits.insert(call.tool.clone(), None);
                let path = format!("{path}.sites.{slug}.tools[{index}].calls");
                check.calls.push(CheckedCall {
                    path,
                    call: call.clone(),
                    is_added,
                });
            }
        }
        check
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn add_catalog(&mut self, source: &Source, catalog: &Catalog) {
        for operation in &catalog.operations {
            self.add_tool(
                &operation.name,
                catalog.definition(operation),
                source,
                &operation.settings,
            );
        }
    }

    /// Tells it of one of the tools that the workspace has after the write.
    pub fn add_tool(
        &mut self,
        name: &str,
        definition: &[u8],
        source: &Source,
        settings: &Override,
    ) {
        if let Some(traits) = self.traits.get_mut(name) {
            *traits = Some(ToolTraits {
                is_read_only: is_read_only(definition),
                needs_account: source.auth.is_per_user(),
                has_price: !source.price(settings).is_zero(),
                may_ask: false,
            });
        }
    }

    /// `unknown_prefixes` are those of the MCP servers whose tools are not known yet.
    pub fn diagnostics(&self, unknown_prefixes: &[String]) -> Vec<Diagnostic> {
        let diagnostic = |CheckedCall {
                              path,
                              call,
                              is_added,
                          }: &CheckedCall| {
            let mut refusal = self.refusal(call)?;
            if refusal == Refusal::NoTool
                && unknown_prefixes
                    .iter()
                    .any(|prefix| call.tool.starts_with(prefix))
            {
                self.agents
                    .get(&call.agent)
                    .filter(|agent| agent.budget.is_unlimited())?;
                refusal = Refusal::NoBudget;
            }
            let message = format!(
                "`{}` of the agent `{}`: {refusal}",
                truncate(&call.tool, 128),
                call.agent
            );
            (*is_added || refusal == Refusal::NoBudget).then(|| Diagnostic::new(path, message))
        };
        self.calls.iter().filter_map(diagnostic).collect()
    }

    fn refusal(&self, call: &GatewayCall) -> Option<Refusal> {
        let Some(agent) = self.agents.get(&call.agent) else {
            return Some(Refusal::NoAgent);
        };
        let traits = self.traits.get(&call.tool).copied().flatten();
        let traits = traits.filter(|_| agent.selects(&call.tool)).map(|traits| {
            let policy = Policy::of(
                agent,
                &Rule::compile_all(agent),
                &call.tool,
                || !traits.is_read_only,
                |_| false,
            );
            ToolTraits {
                may_ask: policy.as_ref().is_some_and(Policy::may_ask),
                ..traits
            }
        });
        Refusal::of(call, traits, &agent.budget)
    }
}

impl Admin {
    /// For a write that is served.
    pub(super) async fn warn_of_withheld_tools(
        &self,
        config: &Config,
        report: &mut Report,
    ) -> Result<(), ApiError> {
        let pool = &self.store().pool;
        for (slug, written) in &config.workspaces {
            let has_sources = !written.connections.is_empty()
                || !written.mcp_servers.is_empty()
                || written.settings.is_some();
            let Some(workspace) = Collection::WORKSPACES
                .named(pool, &[slug.as_str()])
                .await?
                .pop()
            else {
                continue;
            };
            for row in resources::sites_with_calls(pool, workspace.id).await? {
                let site = row.slug.as_str();
                for WithheldTool {
                    tool,
                    agent,
                    reason,
                } in self.withheld_tools(&row)?
                {
                    if has_sources
                        || written.sites.contains_key(site)
                        || written.agents.contains_key(agent.as_str())
                    {
                        report.warnings.push(format!("workspaces.{slug}.sites.{site}: the site `{site}` does not offer `{tool}`: {reason}"));
                    }
                }
            }
        }
        Ok(())
    }
}

/// Gives the `calls` of a workspace's sites their tools' new names.
pub(super) async fn rename_in_sites(
    transaction: &mut ConfigTransaction,
    workspace: Uuid,
    renamed: &BTreeMap<String, String>,
) -> Result<(), ApiError> {
    for row in resources::sites_with_calls(transaction.db(), workspace).await? {
        let before: Site = row.body()?;
        let mut site = before.clone();
        for call in site.tools.iter_mut().filter_map(|tool| tool.calls.as_mut()) {
            if let Some(new_name) = renamed.get(&call.tool) {
                call.tool.clone_from(new_name);
            }
        }
        if site != before {
            let body = serde_json::to_string(&site).map_err(ApiError::internal)?;
            transaction.put(&[Resource { body, ..row }]).await?;
        }
    }
    Ok(())
}
