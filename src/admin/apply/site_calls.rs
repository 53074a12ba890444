//! Rejects a write that lets a site's visitors call what they may not.
//!
//! A stored `calls` never blocks a write that tightens its agent or changes its source. The site stops offering that tool.

use std::collections::{HashMap, HashSet};

use sqlx::PgPool;
use uuid::Uuid;

use super::report::Report;
use crate::admin::Admin;
use crate::config::{
    Agent, Config, Diagnostic, GatewayCall, Override, Site, Slug, Source, Workspace,
};
use crate::http::ApiError;
use crate::json::truncate;
use crate::rules::{Policy, Rule};
use crate::sites::{Refusal, ToolTraits, is_read_only};
use crate::store::resources::{self, Collection, Kind};

/// The `calls` that a write adds, and those whose agent's budget it changes.
#[derive(Default)]
pub struct SiteCallCheck {
    calls: Vec<CheckedCall>,
    /// As they will be after the write.
    agents: HashMap<Slug, Agent>,
    /// Of the tools that `calls` name.
    traits: HashMap<String, Option<ToolTraits>>,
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
        let mut stored_sites = HashMap::new();
        if let Some(id) = id {
            for row in resources::sites_with_calls(pool, id).await? {
                stored_sites.insert(row.slug.clone(), row.body::<Site>()?);
            }
        }
        let named = config
            .sites
            .iter()
            .map(|(slug, site)| (slug.as_str(), site));
        let untouched = stored_sites
            .iter()
            .map(|(slug, site)| (slug.as_str(), site));
        let untouched = untouched.filter(|(slug, _)| !prune && !config.sites.contains_key(*slug));

        let mut check = Self::default();
        for (slug, site) in named.chain(untouched) {
            let before = stored_sites
                .get(slug)
                .into_iter()
                .flat_map(Site::gateway_calls);
            let before = Vec::from_iter(
                before
                    .filter(|(_, tool, _)| tool.enabled)
                    .map(|(.., call)| call),
            );
            for (index, _, call) in site.gateway_calls().filter(|(_, tool, _)| tool.enabled) {
                check.calls.push(CheckedCall {
                    path: format!("{path}.sites.{slug}.tools[{index}].calls"),
                    call: call.clone(),
                    is_added: !before.contains(&call),
                });
            }
        }

        let slugs: HashSet<_> = check
            .calls
            .iter()
            .map(|checked| checked.call.agent.as_str())
            .collect();
        let mut stored_agents = HashMap::new();
        if let Some(id) = id.filter(|_| !slugs.is_empty()) {
            for row in Collection::of(id, Kind::Agent)
                .named(pool, &Vec::from_iter(slugs))
                .await?
            {
                stored_agents.insert(row.slug.clone(), row.body::<Agent>()?);
            }
        }
        check.calls.retain(|CheckedCall { call, is_added, .. }| {
            let old = stored_agents.get(call.agent.as_str());
            let new = config.agents.get(&call.agent);
            *is_added
                || old
                    .zip(new)
                    .is_some_and(|(old, new)| old.budget != new.budget)
        });
        for CheckedCall { call, .. } in &check.calls {
            let kept = stored_agents.get(call.agent.as_str()).filter(|_| !prune);
            if let Some(agent) = config.agents.get(&call.agent).or(kept) {
                check
                    .agents
                    .entry(call.agent.clone())
                    .or_insert_with(|| agent.clone());
            }
            check.traits.insert(call.tool.clone(), None);
        }
        Ok(check)
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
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
            let refusal = self.refusal(call)?;
            let may_appear = refusal == Refusal::NoTool
                && unknown_prefixes
                    .iter()
                    .any(|prefix| call.tool.starts_with(prefix));
            let message = format!(
                "`{}` of the agent `{}`: {refusal}",
                truncate(&call.tool, 128),
                call.agent
            );
            (!may_appear && (*is_added || refusal == Refusal::NoBudget))
                .then(|| Diagnostic::new(path, message))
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
        let slugs = Vec::from_iter(config.workspaces.keys().map(Slug::as_str));
        for workspace in Collection::WORKSPACES.named(pool, &slugs).await? {
            for site in resources::sites_with_calls(pool, workspace.id).await? {
                let path = format!("workspaces.{}.sites.{}", workspace.slug, site.slug);
                for withheld in self.withheld_tools(&site)? {
                    report.warnings.push(format!(
                        "{path}: pages do not get `{}`: {}",
                        withheld.tool, withheld.reason
                    ));
                }
            }
        }
        Ok(())
    }
}
