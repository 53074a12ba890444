//! Keeps a change of names from freeing a tool that needs approval or is excluded.
//!
//! A tool is known by what it stands for upstream, so a new `name`, `prefix` or slug is caught alike.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use super::commit::Commit;
use super::report::ToolChanges;
use crate::config::{self, Diagnostic};
use crate::http::ApiError;
use crate::store::deleted;
use crate::store::resources::{self, Collection, Kind};

const MAX_NAMED: usize = 20;

impl Commit<'_> {
    /// To be called when all is written, so that agents are read as this apply leaves them.
    pub(super) async fn check_renames(&mut self) -> Result<(), ApiError> {
        let db = self.edit.db();
        let mut touched = BTreeMap::<_, (_, Vec<&ToolChanges>)>::new();
        let changes = || {
            self.report
                .changes
                .iter()
                .filter_map(|change| Some((&change.path, change.tools.as_ref()?)))
        };
        if changes().all(|(_, tools)| tools.departed.is_empty()) {
            return Ok(());
        }
        for (path, tools) in changes() {
            let workspaces = match path.split('.').collect::<Vec<_>>()[..] {
                ["data_apis", slug] => resources::workspaces_enabling(&mut *db, slug).await?,
                [_, slug, ..] => Collection::WORKSPACES.named(&mut *db, &[slug]).await?,
                _ => Vec::new(),
            };
            workspaces.into_iter().for_each(|row| {
                touched
                    .entry(row.slug)
                    .or_insert((row.id, Vec::new()))
                    .1
                    .push(tools)
            });
        }
        // A data API that is pruned has no workspace left, but may have come back under another slug.
        let orphans =
            self.report.changes.iter().filter(|change| {
                change.action == "delete" && change.path.starts_with("data_apis.")
            });
        let orphans: Vec<_> = orphans.filter_map(|change| change.tools.as_ref()).collect();

        for (workspace, (id, sources)) in touched {
            let arrived = arrivals(&sources);
            for row in Collection::of(id, Kind::Agent).all(&mut *db).await? {
                let agent: config::Agent = row.body()?;
                let path = format!("workspaces.{workspace}.agents.{}", row.slug);
                let (mut freed, mut gone) = (Vec::new(), Vec::new());
                for (old, origin) in sources
                    .iter()
                    .chain(&orphans)
                    .flat_map(|tools| &tools.departed)
                {
                    match arrived.get(origin.as_str()) {
                        Some(names) => freed.extend(
                            names
                                .iter()
                                .filter_map(|new| lost_guard(&agent, &path, old, new)),
                        ),
                        None if agent.requires_approval(old) && agent.selects(old) => {
                            gone.push(old)
                        }
                        None => {}
                    }
                }
                self.conflicts.extend(freed.into_iter().take(MAX_NAMED));
                self.report.warnings.extend(gone.iter().take(MAX_NAMED).map(|old| {
                    format!("{path}.always_ask: `{old}` is gone; if it comes back under another name, add that name")
                }));
            }
        }
        self.rename_guards_of_deleted_agents().await
    }

    /// Nobody can edit a deleted agent, so its guards follow their tools, and hold when it is restored.
    async fn rename_guards_of_deleted_agents(&mut self) -> Result<(), ApiError> {
        let mut by_workspace = BTreeMap::<_, Vec<&ToolChanges>>::new();
        for change in &self.report.changes {
            let workspace = change
                .path
                .strip_prefix("workspaces.")
                .and_then(|rest| rest.split('.').next());
            by_workspace
                .entry(workspace)
                .or_default()
                .extend(&change.tools);
        }
        for (workspace, sources) in by_workspace {
            let arrived = arrivals(&sources);
            let departed = sources.iter().flat_map(|tools| &tools.departed);
            let renamed: Vec<_> = departed
                .filter_map(|(old, origin)| Some((old, arrived.get(origin.as_str())?)))
                .collect();
            if renamed.is_empty() {
                continue;
            }
            for (id, body) in deleted::agents(self.edit.db(), workspace).await? {
                let mut agent: config::Agent =
                    serde_json::from_str(&body).map_err(ApiError::internal)?;
                for (old, names) in &renamed {
                    names.iter().for_each(|new| agent.follow_rename(old, new));
                }
                deleted::set_body(self.edit.db(), id, &json!(agent)).await?;
            }
        }
        Ok(())
    }
}

/// The new names, by what each stands for upstream.
fn arrivals<'a>(sources: &[&'a ToolChanges]) -> HashMap<&'a str, Vec<&'a str>> {
    let mut arrived = HashMap::<_, Vec<_>>::new();
    for (name, origin) in sources.iter().flat_map(|tools| &tools.arrived) {
        arrived
            .entry(origin.as_str())
            .or_default()
            .push(name.as_str());
    }
    arrived
}

/// For the agent at `path`, and a tool whose name changes from `old` to `new`.
fn lost_guard(agent: &config::Agent, path: &str, old: &str, new: &str) -> Option<Diagnostic> {
    let (key, guard) = if agent.excludes(old) {
        ("exclude_tools", "be excluded")
    } else if agent.requires_approval(old) && !agent.requires_approval(new) {
        ("always_ask", "need approval")
    } else {
        return None;
    };
    let message = format!(
        "`{old}` would become `{new}`, and no longer {guard}; add the new name in the same write"
    );
    agent
        .selects(new)
        .then(|| Diagnostic::new(format!("{path}.{key}"), message))
}
