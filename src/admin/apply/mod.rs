//! Applies a config atomically.
//!
//! `merge` first combines a file with what people have changed since the last one. `prepare` does the slow work, such
//! as fetching and compiling specs, without a lock. `commit` then compares and writes in one short transaction.

mod agent_tools;
mod commit;
mod draft;
mod guards;
mod kept_secrets;
mod logins;
mod merge;
mod offline;
mod prepare;
mod report;
mod rules;
mod site_calls;

use std::borrow::Cow;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use serde_json::Value;

use commit::Committed;
pub use commit::{agents_that_can_use, check_widened_patterns, data_api_in_use};
pub(super) use draft::{Draft, Previous};
use merge::Merged;
pub use offline::check_offline;
pub use report::{Change, Kept, MintedKey, MintedSecret, Report, ToolChanges};

use super::server_checks::MAX_FETCHES;
use super::{Admin, Caller, Query};
use crate::config::{AgentId, Config, Diagnostic, Reader};
use crate::http::ApiError;
use crate::store::resources::Kind;
use crate::usage;

/// How many times a write is attempted while concurrent edits of the same resource invalidate it.
pub(super) const ATTEMPTS: usize = 5;
pub(super) const CHANGED_MEANWHILE: &str =
    "someone else has changed this since you read it; read it again";
/// For each agent.
const MAX_MISSING_WARNINGS: usize = 20;

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    pub dry_run: bool,
    /// Deletes what the config does not name: the children of its workspaces, and data APIs. Never a workspace.
    pub prune: bool,
    /// Erases what is pruned, so that it cannot be restored.
    pub purge: bool,
    /// Exempts data APIs and the operator's login from `prune`.
    pub spare_data_apis: bool,
    /// The config comes from a file, not from a person's edit, and so is merged with people's changes.
    pub is_file: bool,
    /// The file wins where it and a person have changed the same thing.
    pub force: bool,
    /// The file wins everywhere.
    pub reset: bool,
    /// Fetches specs and remote servers' tools again, rather than use the stored ones.
    pub refresh: bool,
    /// Where a tool is renamed, agents keep it, with its guards, under the new name.
    pub update_agents: bool,
    /// The request writes one resource, of this kind.
    pub only: Option<Kind>,
    /// A precondition: the version that that resource must have. A version of `None` means that it must not exist yet.
    pub expected: Option<Option<u64>>,
}

impl Options {
    pub(super) fn from_query(query: &Query) -> Result<Self, ApiError> {
        Ok(Self {
            dry_run: query.flag("dry_run")?,
            prune: query.flag("prune")?,
            purge: query.flag("purge")?,
            refresh: query.flag("refresh")?,
            force: query.flag("force")?,
            reset: query.flag("reset")?,
            update_agents: query.flag("update_agents")?,
            ..Self::default()
        })
    }
}

impl Admin {
    pub async fn apply_document(
        &self,
        caller: &Caller,
        document: Value,
        options: Options,
    ) -> Result<Report, ApiError> {
        let (config, diagnostics) = Reader::read::<Config>(&document, "");
        drop(document);
        let options = Options {
            is_file: true,
            ..options
        };
        self.apply(caller, config.unwrap_or_default(), diagnostics, options)
            .await
    }

    /// `diagnostics` come from reading `config`. They are reported together with those that the apply finds.
    ///
    /// The future is boxed because it is large, and each caller would compile its own copy.
    pub(super) fn apply<'a>(
        &'a self,
        caller: &'a Caller,
        config: Config,
        diagnostics: Vec<Diagnostic>,
        mut options: Options,
    ) -> BoxFuture<'a, Result<Report, ApiError>> {
        Box::pin(async move {
            authorize(caller, &config)?;
            if !caller.is_operator() {
                options.spare_data_apis = true;
            }
            if !options.dry_run {
                self.prepare_budgets(&config).await?;
            }
            for _ in 0..ATTEMPTS {
                if let Some(report) = self
                    .try_apply(caller, &config, &diagnostics, options)
                    .await?
                {
                    return Ok(report);
                }
            }
            Err(ApiError::conflict(
                "others keep editing the same resources; try again",
            ))
        })
    }

    /// A new budget counts what its agent has already spent, so no spending may still be deferred when it is served.
    async fn prepare_budgets(&self, config: &Config) -> Result<(), ApiError> {
        let workspaces = config.workspaces.values();
        let mut agents = workspaces.flat_map(|workspace| workspace.agents.values());
        let has_budget = agents.any(|agent| !agent.budget.is_unlimited());
        if has_budget && usage::has_deferred_totals(&self.store().pool).await? {
            self.writer.catch_up().await;
            self.writer.catch_up_balances().await;
        }
        Ok(())
    }

    /// Returns `None`, with nothing written, if a concurrent edit has invalidated this attempt.
    async fn try_apply(
        &self,
        caller: &Caller,
        config: &Config,
        diagnostics: &[Diagnostic],
        options: Options,
    ) -> Result<Option<Report>, ApiError> {
        let mut config = Cow::Borrowed(config);
        let mut merged = Merged::default();
        if options.is_file && diagnostics.is_empty() {
            merged = self.merge(caller, config.to_mut(), options).await?;
        }

        let mut prepared = self.prepare(caller.workspace(), &config, options).await?;
        prepared
            .diagnostics
            .splice(0..0, diagnostics.iter().cloned());
        self.check_logins(caller, &config, &mut prepared).await;

        let committed = self
            .commit(caller, &config, &mut prepared, &merged, options)
            .await?;
        let Some(Committed {
            mut report,
            revision,
        }) = committed
        else {
            return Ok(None);
        };
        report.kept = merged.kept;
        report.warnings.append(&mut merged.warnings);

        if let Some(revision) = revision {
            // `prepared` keeps its catalogs alive until the reloader has taken them over.
            if let Err(error) = self.wait_published(revision).await {
                // An error would lose the new keys and secrets, which are shown only once.
                report.warnings.push(error.to_string());
                return Ok(Some(report));
            }
            self.fetch_server_tools(&mut report).await?;
            self.add_agent_warnings(&config, &mut report);
            if let Err(error) = self.warn_of_withheld_tools(&config, &mut report).await {
                report.warnings.push(error.to_string());
            }
        } else {
            self.describe_pruned_data(&mut report).await?;
            let changed = report.changes.iter().map(|change| &change.path);
            report.fields = changed
                .filter_map(|path| merged.field_changes.remove_entry(path))
                .collect();
            if options.is_file {
                self.add_agent_tools(&config, &mut report).await?;
            }
        }
        Ok(Some(report))
    }

    /// Fetches the tools of the MCP servers that were saved, and adds the changes to `report`.
    async fn fetch_server_tools(&self, report: &mut Report) -> Result<(), ApiError> {
        let servers = std::mem::take(&mut report.servers_to_fetch);
        let fetches = servers
            .into_iter()
            .map(|(path, id)| async move { (path, self.refresh_server(id).await) });
        let fetched: Vec<_> = futures_util::stream::iter(fetches)
            .buffered(MAX_FETCHES)
            .collect()
            .await;
        for (path, outcome) in fetched {
            let (tools, warnings) = outcome?;
            let new_warnings: Vec<_> = warnings
                .into_iter()
                .map(|warning| format!("{path}: {warning}"))
                .filter(|warning| !report.warnings.contains(warning))
                .collect();
            report.warnings.extend(new_warnings);
            report.add_fetched(path, tools);
        }
        Ok(())
    }

    /// Warns of skills and tool patterns that match nothing in the published snapshot.
    fn add_agent_warnings(&self, config: &Config, report: &mut Report) {
        let snapshot = self.snapshots.load();
        let saved_agents = std::mem::take(&mut report.agents);
        let agent_configs = config
            .workspaces
            .values()
            .flat_map(|workspace| workspace.agents.values());
        for ((path, id), agent_config) in saved_agents.into_iter().zip(agent_configs) {
            let Some(agent) = snapshot.agents.get(&AgentId(id)) else {
                continue;
            };
            let missing_skills = agent_config
                .code_execution
                .skills
                .iter()
                .filter(|slug| agent.skills.iter().all(|skill| skill.slug != **slug));
            for slug in missing_skills.take(MAX_MISSING_WARNINGS) {
                report
                    .warnings
                    .push(format!("{path}: the workspace has no skill `{slug}`"));
            }
            let unmatched = agent.table.unmatched_content(agent_config);
            report.warnings.extend(
                unmatched
                    .take(MAX_MISSING_WARNINGS)
                    .map(|warning| format!("{path}: {warning}")),
            );
            let tools = agent.table.tools.keys().map(|name| &**name).collect();
            report
                .warnings
                .extend(rules::selection_warnings(&path, agent_config, &tools));
            let sources = snapshot
                .sources
                .get(&agent.workspace)
                .into_iter()
                .flat_map(|sources| sources.iter());
            let prefixes = Vec::from_iter(sources.map(|source| source.prefix.as_str()));
            report
                .warnings
                .extend(rules::guard_warnings(&path, agent_config, &prefixes));
        }
    }

    /// Adds to a dry run's report the data that would be deleted with each pruned resource.
    async fn describe_pruned_data(&self, report: &mut Report) -> Result<(), ApiError> {
        for pruned in &report.pruned {
            let data = self.data_of(pruned.collection, pruned.id).await?;
            report.changes[pruned.change_index].data = data;
        }
        Ok(())
    }
}

/// Only the operator edits data APIs and the login of all workspaces, and a workspace's key edits only that workspace.
fn authorize(caller: &Caller, config: &Config) -> Result<(), ApiError> {
    if config.login.is_some() {
        caller.must_be_operator("set the operator's login")?;
    }
    if !config.data_apis.is_empty() {
        caller.must_be_operator("edit data APIs")?;
    }
    if let Caller::Workspace { slug, .. } = caller
        && config.workspaces.keys().any(|named| named.as_str() != slug)
    {
        return Err(ApiError::forbidden(format!(
            "this key reaches only the workspace `{slug}`"
        )));
    }
    Ok(())
}
