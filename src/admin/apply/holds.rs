//! Keeps a change of names from freeing a tool that needs approval.
//!
//! A tool is known by what it stands for upstream, so a new `name`, `prefix` or slug is caught alike.

use std::collections::{BTreeMap, HashMap};

use super::commit::Commit;
use super::report::ToolChanges;
use crate::config::{self, Problem};
use crate::http::ApiError;
use crate::store::resources::{self, Collection, Kind};

const MAX_NAMED: usize = 20;

impl Commit<'_> {
    /// To be called when all is written, so that agents are read as this apply leaves them.
    pub(super) async fn check_holds(&mut self) -> Result<(), ApiError> {
        let db = self.edit.db();
        let mut touched = BTreeMap::<_, (_, Vec<&ToolChanges>)>::new();
        let changes = || self.report.changes.iter().filter_map(|change| Some((&change.path, change.tools.as_ref()?)));
        if changes().all(|(_, tools)| tools.departed.is_empty()) {
            return Ok(());
        }
        for (path, tools) in changes() {
            let workspaces = match path.split('.').collect::<Vec<_>>()[..] {
                ["data_apis", slug] => resources::workspaces_enabling(&mut *db, slug).await?,
                [_, slug, ..] => Collection::WORKSPACES.named(&mut *db, &[slug]).await?,
                _ => Vec::new(),
            };
            workspaces
                .into_iter()
                .for_each(|row| touched.entry(row.slug).or_insert((row.id, Vec::new())).1.push(tools));
        }
        // A data API that is pruned has no workspace left, but may have come back under another slug.
        let orphans = self
            .report
            .changes
            .iter()
            .filter(|change| change.action == "delete" && change.path.starts_with("data_apis."));
        let orphans: Vec<_> = orphans.filter_map(|change| change.tools.as_ref()).collect();

        for (workspace, (id, sources)) in touched {
            let mut arrived = HashMap::<_, Vec<_>>::new();
            sources
                .iter()
                .flat_map(|tools| &tools.arrived)
                .for_each(|(name, origin)| arrived.entry(origin).or_default().push(name));
            for row in Collection::of(id, Kind::Agent).all(&mut *db).await? {
                let (agent, path): (config::Agent, _) =
                    (row.body()?, format!("workspaces.{workspace}.agents.{}.always_ask", row.slug));
                let held =
                    sources.iter().chain(&orphans).flat_map(|tools| &tools.departed).filter(|(old, _)| agent.asks(old));
                let (mut freed, mut gone) = (Vec::new(), Vec::new());
                for (old, origin) in held {
                    match arrived.get(origin) {
                        Some(names) => freed.extend(
                            names.iter().filter(|new| agent.picks(new) && !agent.asks(new)).map(|new| (old, new)),
                        ),
                        None => gone.extend(agent.picks(old).then_some(old)),
                    }
                }
                self.conflicts.extend(freed.iter().take(MAX_NAMED).map(|(old, new)| {
                    Problem::new(
                        &path,
                        format!("`{old}` would become `{new}`, and no longer need approval; add the new name"),
                    )
                }));
                self.report.warnings.extend(
                    gone.iter().take(MAX_NAMED).map(|old| {
                        format!("{path}: `{old}` is gone; if it comes back under another name, add that name")
                    }),
                );
            }
        }
        Ok(())
    }
}
