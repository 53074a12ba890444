//! Finds the tools that each agent would gain and lose in a dry run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::report::{AgentToolChanges, Change, Report};
use crate::admin::Admin;
use crate::config::{Agent, Config, Workspace, WorkspaceId, WorkspaceSettings};
use crate::http::ApiError;
use crate::snapshot::Snapshot;
use crate::store::resources::{self, Collection, Kind};

const DATA_APIS: &str = "data_apis.";
const WORKSPACES: &str = "workspaces.";

/// A workspace, before or after the apply.
#[derive(Default, Clone)]
struct State {
    settings: WorkspaceSettings,
    /// The names of its sources' tools.
    tools: BTreeSet<String>,
    agents: BTreeMap<String, Agent>,
}

impl State {
    /// `changes` are those of the whole apply, and `path` is the start of this workspace's.
    fn after(
        &self,
        config: Option<&Workspace>,
        changes: &[Change],
        path: &str,
        snapshot: &Snapshot,
    ) -> Self {
        let mut after = self.clone();
        if let Some(config) = config {
            after.settings = config.settings.clone().unwrap_or(after.settings);
            after.agents.extend(
                config
                    .agents
                    .iter()
                    .map(|(slug, agent)| (slug.to_string(), agent.clone())),
            );
        }
        let data_api_tools = |settings: &WorkspaceSettings| {
            let toolsets = settings
                .data_apis
                .iter()
                .filter_map(|slug| snapshot.data_apis.get(slug));
            BTreeSet::from_iter(
                toolsets
                    .flat_map(|toolset| toolset.names())
                    .map(str::to_owned),
            )
        };
        after.tools = &after.tools - &data_api_tools(&self.settings);
        after.tools.extend(data_api_tools(&after.settings));

        let mut added = Vec::new();
        for change in changes {
            let own_path = change.path.strip_prefix(path);
            let agent = own_path.and_then(|path| path.strip_prefix("agents."));
            if let Some(slug) = agent.filter(|_| change.action == "delete") {
                after.agents.remove(slug);
            }
            let data_api = change.path.strip_prefix(DATA_APIS);
            let is_enabled = after
                .settings
                .data_apis
                .iter()
                .any(|slug| Some(slug.as_str()) == data_api);
            if let Some(tools) = change
                .tools
                .as_ref()
                .filter(|_| own_path.is_some() || is_enabled)
            {
                for name in &tools.removed {
                    after.tools.remove(name);
                }
                added.extend(tools.added.iter().cloned());
            }
        }
        // Last, because a tool may move from one source to another.
        after.tools.extend(added);
        after
    }
}

/// Nothing is asked of a server in a dry run.
fn warn_of_unasked_servers(report: &mut Report) {
    for (path, fields) in &report.fields {
        let is_another = fields
            .iter()
            .any(|field| ["url", "command", "args"].contains(&&*field.key));
        if is_another && path.contains(".mcp_servers.") {
            report.warnings.push(format!("{path}: it has not been asked for its tools, so agents may gain more than this shows"));
        }
    }
}

impl Admin {
    pub(super) async fn add_agent_tools(
        &self,
        config: &Config,
        report: &mut Report,
    ) -> Result<(), ApiError> {
        let snapshot = Arc::clone(&self.snapshots.load());
        for slug in self.affected_workspaces(&report.changes).await? {
            let path = format!("{WORKSPACES}{slug}.");
            let before = self.stored_state(&slug, &snapshot).await?;
            let after = before.after(
                config.workspaces.get(slug.as_str()),
                &report.changes,
                &path,
                &snapshot,
            );
            let has_same_tools = before.tools == after.tools && before.settings == after.settings;
            for (name, agent) in &after.agents {
                let old_agent = before.agents.get(name);
                if has_same_tools && old_agent == Some(agent) {
                    continue;
                }
                let new = self.tools_of(agent, &after);
                let old = match old_agent {
                    Some(agent) => self.tools_of(agent, &before),
                    // The built-in tools that every agent has are no news.
                    None => &self.tools_of(&Agent::default(), &after) & &new,
                };
                if old != new {
                    report.agent_tools.push(AgentToolChanges {
                        agent: format!("{path}agents.{name}"),
                        gains: new.difference(&old).map(ToString::to_string).collect(),
                        loses: old.difference(&new).map(ToString::to_string).collect(),
                    });
                }
            }
        }
        warn_of_unasked_servers(report);
        Ok(())
    }

    /// Their slugs.
    async fn affected_workspaces(&self, changes: &[Change]) -> sqlx::Result<BTreeSet<String>> {
        let mut slugs = BTreeSet::new();
        for change in changes {
            if let Some(rest) = change.path.strip_prefix(WORKSPACES) {
                slugs.extend(rest.split('.').next().map(str::to_owned));
            } else if let Some(data_api) = change.path.strip_prefix(DATA_APIS) {
                let rows = resources::workspaces_enabling(&self.store().pool, data_api).await?;
                slugs.extend(rows.into_iter().map(|row| row.slug));
            }
        }
        Ok(slugs)
    }

    async fn stored_state(&self, slug: &str, snapshot: &Snapshot) -> Result<State, ApiError> {
        let pool = &self.store().pool;
        let Some(row) = Collection::WORKSPACES.find(pool, slug).await? else {
            return Ok(State::default());
        };
        let mut agents = BTreeMap::new();
        for agent in Collection::of(row.id, Kind::Agent).all(pool).await? {
            agents.insert(agent.slug.clone(), agent.body()?);
        }
        let sources = snapshot
            .sources
            .get(&WorkspaceId(row.id))
            .into_iter()
            .flat_map(|sources| sources.iter());
        Ok(State {
            settings: row.body()?,
            tools: sources
                .flat_map(|toolset| toolset.names())
                .map(str::to_owned)
                .collect(),
            agents,
        })
    }

    fn tools_of<'a>(&'a self, agent: &Agent, workspace: &'a State) -> BTreeSet<&'a str> {
        let selected = workspace
            .tools
            .iter()
            .map(String::as_str)
            .filter(|name| agent.selects(name));
        let built_in = self
            .registries
            .built_in
            .names_of(agent, &workspace.settings);
        let built_in = built_in.into_iter().filter(|name| !agent.excludes(name));
        tokio::task::block_in_place(|| selected.chain(built_in).collect())
    }
}
