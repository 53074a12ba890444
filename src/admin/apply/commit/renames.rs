//! Keeps a tool that needs approval, or is excluded, from losing that guard when it is renamed.
//!
//! A tool is identified by its origin, which is what it calls upstream. So a rename is found whether it comes from a
//! new `name`, `prefix` or slug.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use super::Commit;
use crate::admin::apply::report::{Change, ToolChanges};
use crate::config::{Agent, Diagnostic};
use crate::http::ApiError;
use crate::store::deleted;
use crate::store::resources::{self, Collection, Kind};

/// The most conflicts, and the most warnings, that are reported for one agent.
const MAX_PER_AGENT: usize = 20;

/// The tools' new names, by origin.
type NewNames<'a> = HashMap<&'a str, Vec<&'a str>>;

/// The tool changes of an apply, grouped by the owner of their source.
#[derive(Default)]
struct ChangedSources<'a> {
    /// Each with its slug. It includes the pruned ones.
    data_apis: Vec<(&'a str, &'a ToolChanges)>,
    pruned_data_apis: Vec<&'a ToolChanges>,
    /// Connections and MCP servers, by the slug of their workspace.
    by_workspace: BTreeMap<&'a str, Vec<&'a ToolChanges>>,
}

/// A workspace, and the changes of the sources that its agents can use.
struct AffectedWorkspace<'a> {
    id: Uuid,
    sources: Vec<&'a ToolChanges>,
}

impl<'a> ChangedSources<'a> {
    fn group(changes: &'a [Change]) -> Self {
        let mut grouped = Self::default();
        for change in changes {
            let Some(tools) = &change.tools else {
                continue;
            };
            let mut segments = change.path.split('.');
            let section = segments.next();
            let Some(slug) = segments.next() else {
                continue;
            };
            if section == Some("data_apis") {
                grouped.data_apis.push((slug, tools));
                if change.action == "delete" {
                    grouped.pruned_data_apis.push(tools);
                }
            } else {
                grouped.by_workspace.entry(slug).or_default().push(tools);
            }
        }
        grouped
    }

    /// By slug. A data API affects every workspace that enables it.
    async fn affected_workspaces(
        &self,
        db: &mut PgConnection,
    ) -> sqlx::Result<BTreeMap<String, AffectedWorkspace<'a>>> {
        let mut affected = BTreeMap::new();
        let mut add = |slug: String, id: Uuid, sources: &[&'a ToolChanges]| {
            let workspace = affected.entry(slug).or_insert(AffectedWorkspace {
                id,
                sources: Vec::new(),
            });
            workspace.sources.extend_from_slice(sources);
        };
        for (slug, tools) in &self.data_apis {
            for row in resources::workspaces_enabling(&mut *db, slug).await? {
                add(row.slug, row.id, &[*tools]);
            }
        }
        for (slug, sources) in &self.by_workspace {
            for row in Collection::WORKSPACES.named(&mut *db, &[slug]).await? {
                add(row.slug, row.id, sources);
            }
        }
        Ok(affected)
    }
}

impl Commit<'_> {
    /// Call this after every resource is written, so that it reads the agents as this apply leaves them.
    pub(super) async fn check_renames(&mut self) -> Result<(), ApiError> {
        let changes = &self.report.changes;
        let has_old_names = changes
            .iter()
            .filter_map(|change| change.tools.as_ref())
            .any(|tools| !tools.old_names.is_empty());
        if !has_old_names {
            return Ok(());
        }
        let changed = ChangedSources::group(changes);
        let db = self.transaction.db();

        for (slug, workspace) in changed.affected_workspaces(db).await? {
            let new_names = new_names_by_origin(&workspace.sources);
            // No workspace enables a pruned data API, but its tools may have come back under another slug.
            let mut sources = workspace.sources;
            sources.extend(&changed.pruned_data_apis);

            let agents = Collection::of(workspace.id, Kind::Agent);
            for row in agents.all(&mut *db).await? {
                let path = format!("workspaces.{slug}.agents.{}", row.slug);
                let findings = check_agent(&row.body()?, &path, &sources, &new_names);
                self.conflicts.extend(findings.conflicts);
                self.report.warnings.extend(findings.warnings);
            }
        }

        let data_apis: Vec<_> = changed.data_apis.iter().map(|(_, tools)| *tools).collect();
        rename_guards_of_deleted_agents(db, None, &data_apis).await?;
        for (slug, sources) in &changed.by_workspace {
            rename_guards_of_deleted_agents(db, Some(slug), sources).await?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Findings {
    /// Renames that would lift one of the agent's guards.
    conflicts: Vec<Diagnostic>,
    /// Tools that needed approval, and are gone.
    warnings: Vec<String>,
}

fn check_agent(
    agent: &Agent,
    path: &str,
    sources: &[&ToolChanges],
    new_names: &NewNames<'_>,
) -> Findings {
    let mut findings = Findings::default();
    for old in sources.iter().flat_map(|tools| &tools.old_names) {
        let name = &old.name;
        if let Some(renamed_to) = new_names.get(old.origin.as_str()) {
            let lost = renamed_to
                .iter()
                .filter_map(|new| lost_guard(agent, path, name, new));
            findings.conflicts.extend(lost);
        } else if agent.requires_approval(name)
            && agent.selects(name)
            && findings.warnings.len() < MAX_PER_AGENT
        {
            findings.warnings.push(format!(
                "{path}.always_ask: `{name}` is gone; if it comes back under another name, add that name"
            ));
        }
    }
    findings.conflicts.truncate(MAX_PER_AGENT);
    findings
}

/// Nobody can edit a deleted agent, so its guards follow the renamed tools, and still apply when it is restored.
///
/// A `workspace` of `None` means every workspace.
async fn rename_guards_of_deleted_agents(
    db: &mut PgConnection,
    workspace: Option<&str>,
    sources: &[&ToolChanges],
) -> Result<(), ApiError> {
    let new_names = new_names_by_origin(sources);
    let mut renames = Vec::new();
    for old in sources.iter().flat_map(|tools| &tools.old_names) {
        if let Some(renamed_to) = new_names.get(old.origin.as_str()) {
            renames.push((&old.name, renamed_to));
        }
    }
    if renames.is_empty() {
        return Ok(());
    }
    for (id, body) in deleted::agents(&mut *db, workspace).await? {
        let mut agent: Agent = serde_json::from_str(&body).map_err(ApiError::internal)?;
        for (old, renamed_to) in &renames {
            for new in *renamed_to {
                agent.follow_rename(old, new);
            }
        }
        deleted::set_body(&mut *db, id, &json!(agent)).await?;
    }
    Ok(())
}

fn new_names_by_origin<'a>(sources: &[&'a ToolChanges]) -> NewNames<'a> {
    let mut by_origin = NewNames::new();
    for new in sources.iter().flat_map(|tools| &tools.new_names) {
        by_origin.entry(&new.origin).or_default().push(&new.name);
    }
    by_origin
}

/// The conflict, if renaming the tool `old` to `new` would lift a guard of the agent at `path`.
fn lost_guard(agent: &Agent, path: &str, old: &str, new: &str) -> Option<Diagnostic> {
    let (key, guard) = if agent.excludes(old) {
        ("exclude_tools", "be excluded")
    } else if agent.requires_approval(old) && !agent.requires_approval(new) {
        ("always_ask", "need approval")
    } else if agent
        .rules
        .iter()
        .any(|rule| rule.restricts() && rule.covers(old) && !rule.covers(new))
    {
        ("rules", "be covered by its rule")
    } else {
        return None;
    };
    if !agent.selects(new) {
        return None;
    }
    let message = format!(
        "`{old}` would become `{new}`, and no longer {guard}; add the new name in the same write"
    );
    Some(Diagnostic::new(format!("{path}.{key}"), message))
}
