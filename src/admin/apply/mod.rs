//! Applies a config, whole or not at all.
//!
//! A file is first merged with what people have changed since the last one. `prepare` does all that is slow, such as fetching and compiling specs, and holds no lock. `commit` then compares
//! and writes in one short transaction.

mod commit;
mod draft;
mod guards;
mod merge;
mod prepare;
mod renames;
mod report;
mod rules;
mod webhooks;

use std::borrow::Cow;

use futures_util::StreamExt;
use serde_json::Value;

pub use commit::check_disabled;
pub(super) use draft::{Draft, Previous};
use merge::Merged;
pub use prepare::check_offline;
pub use report::{Kept, Report, ToolChanges};

use super::servers::MAX_FETCHES;
use super::{Admin, Caller, Query};
use crate::config::{AgentId, Config, Diagnostic, Reader};
use crate::http::ApiError;
use crate::store::resources::Kind;

/// How often to prepare again when someone else edits the same resource meanwhile.
pub(super) const ATTEMPTS: usize = 5;

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    pub dry_run: bool,
    /// Deletes what the config does not name: the children of its workspaces, and data APIs. Never a workspace.
    pub prune: bool,
    /// Erases what is pruned, so that it cannot be restored.
    pub purge: bool,
    pub spare_data_apis: bool,
    /// It is a file that is applied, and not a person's edit.
    pub is_file: bool,
    /// The file wins where it and a person have changed the same thing.
    pub force: bool,
    /// The file wins everywhere.
    pub reset: bool,
    /// Fetches specs and remote servers' tools again, rather than use the stored ones.
    pub refresh: bool,
    /// The version that the one resource of this kind must have, or with `None` that there must be none yet.
    pub expected: Option<(Kind, Option<u64>)>,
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
        let (config, problems) =
            tokio::task::block_in_place(move || Reader::read::<Config>(&document, ""));
        self.apply(
            caller,
            config.unwrap_or_default(),
            problems,
            Options {
                is_file: true,
                ..options
            },
        )
        .await
    }

    /// `problems` are those found in reading `config`. They are reported together with all that is found here.
    pub(super) async fn apply(
        &self,
        caller: &Caller,
        config: Config,
        problems: Vec<Diagnostic>,
        options: Options,
    ) -> Result<Report, ApiError> {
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
        let options = Options {
            spare_data_apis: options.spare_data_apis || !caller.is_operator(),
            ..options
        };
        for _ in 0..ATTEMPTS {
            let mut config = Cow::Borrowed(&config);
            let mut merged = Merged::default();
            if options.is_file && problems.is_empty() {
                merged = self.merge(caller, config.to_mut(), options).await?;
            }
            let mut prepared = self.prepare(&config, options).await?;
            prepared.problems.splice(0..0, problems.iter().cloned());
            let Some((mut report, revision)) = self
                .commit(caller, &config, &mut prepared, &merged, options)
                .await?
            else {
                continue;
            };
            report.kept = merged.kept;
            report.warnings.append(&mut merged.warnings);
            if let Some(revision) = revision {
                // `prepared` keeps its catalogs alive until the reloader has taken them over.
                self.wait_published(revision).await?;
                self.fetch_servers(&mut report).await?;
                self.warn_of_picks(&config, &mut report);
            } else {
                for (change, collection, id) in std::mem::take(&mut report.pruned) {
                    report.changes[change].data = self.data_of(collection, id).await?;
                }
            }
            return Ok(report);
        }
        Err(ApiError::conflict(
            "others keep editing the same resources; try again",
        ))
    }

    async fn fetch_servers(&self, report: &mut Report) -> Result<(), ApiError> {
        let fetches = std::mem::take(&mut report.servers)
            .into_iter()
            .map(|(path, id)| async move { (path, self.refresh_server(id).await) });
        let fetched: Vec<_> = futures_util::stream::iter(fetches)
            .buffered(MAX_FETCHES)
            .collect()
            .await;
        for (path, outcome) in fetched {
            let (tools, warnings) = outcome?;
            let warnings = warnings
                .into_iter()
                .map(|warning| format!("{path}: {warning}"));
            let fresh: Vec<_> = warnings
                .filter(|warning| !report.warnings.contains(warning))
                .collect();
            report.warnings.extend(fresh);
            report.add_fetched(path, tools);
        }
        Ok(())
    }

    fn warn_of_picks(&self, config: &Config, report: &mut Report) {
        let snapshot = self.snapshots.load();
        let configs = config
            .workspaces
            .values()
            .flat_map(|workspace| workspace.agents.values());
        for ((path, id), config) in std::mem::take(&mut report.agents).into_iter().zip(configs) {
            if let Some(agent) = snapshot.agents.get(&AgentId(id)) {
                let missing = config
                    .code_execution
                    .skills
                    .iter()
                    .filter(|slug| agent.skills.iter().all(|skill| skill.slug != **slug));
                report.warnings.extend(
                    missing
                        .take(20)
                        .map(|slug| format!("{path}: the workspace has no skill `{slug}`")),
                );
                report.warnings.extend(rules::pick_warnings(
                    &path,
                    config,
                    &agent.table.tools.keys().map(|name| &**name).collect(),
                ));
            }
        }
    }
}
