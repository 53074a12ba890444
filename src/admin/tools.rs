//! What is being served: the tools of a workspace, an agent or a site, and trying one out.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Buf;
use chrono::{TimeDelta, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::route::FromFields;
use super::{Admin, Caller, Query};
use crate::config::{self, AgentId, Fields, McpServer, Money, Reader, SourceKind, WorkspaceId};
use crate::http::{ApiError, List, parse_body};
use crate::json::{Tape, truncate};
use crate::snapshot::SiteState;
use crate::store::resources::{Kind, Resource};
use crate::store::tool_grants::NewTools;
use crate::tool::{Agent, Tool, ToolTable, Toolset, tokens_in};
use crate::usage::report::{self, By, Filter, Totals};

const MAX_DESCRIPTION_LEN: usize = 200;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Tool")]
pub struct ToolView {
    pub name: String,
    source: String,
    /// In a workspace's list, what the names of its source's tools start with.
    #[serde(skip_serializing_if = "Option::is_none")]
    prefix: Option<String>,
    price_cents: Money,
    /// An estimate of what its definition takes of a model's context.
    tokens: usize,
    /// The start of its description, or all of it for the tool that `?schema=` names.
    description: String,
    /// Its key in its source's `overrides`.
    #[serde(skip_serializing_if = "Option::is_none")]
    override_key: Option<String>,
    /// Only for the tool that `?schema=` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    input_schema: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentTool {
    #[serde(flatten)]
    pub tool: ToolView,
    /// The agent's calls of it in the last 30 days, or null if there were none.
    usage: Option<Totals>,
    built_in: bool,
    always_ask: bool,
    /// It has had no call in the last 30 days, and the agent has had it for at least seven.
    pub unused: bool,
}

/// What an agent's `tools/list` would hold.
#[derive(Serialize, JsonSchema)]
pub struct ListEstimate {
    /// How many tools it selects from sources.
    selected: usize,
    /// How many tools it lists, built-in ones included.
    listed: usize,
    tokens: usize,
}

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct TrialCall {
    /// The tool's name.
    name: String,
    #[schemars(default, with = "Map<String, Value>")]
    arguments: Value,
}

impl FromFields for TrialCall {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let arguments = fields.optional("arguments").unwrap_or(json!({}));
        let name = fields.required("name")?;
        Some(Self { name, arguments })
    }
}

/// The result of MCP's `tools/call`, as the agent would get it.
#[derive(Serialize, JsonSchema)]
#[schemars(extend(
    "type" = "object",
    "properties" = {"content": {"type": "array", "items": {"type": "object"}}, "isError": {"type": "boolean"}},
))]
pub struct ToolResult(Value);

/// The config that the snippet gets on one page of a site.
#[derive(Serialize, JsonSchema)]
#[schemars(extend(
    "type" = "object",
    "required" = ["siteId", "tools", "formTools", "pollInterval"],
    "properties" = {
        "siteId": {"type": "string"},
        "tools": {"type": "array", "items": {"type": "object"}},
        "formTools": {"type": "array", "items": {"type": "object"}},
        "pollInterval": {"type": "integer"}
    },
))]
pub struct SitePreview(Value);

fn describe(tool: &Tool, definition: &[u8], query: &Query) -> ToolView {
    let mut view = ToolView {
        name: tool.name.to_string(),
        source: tool.provider.to_string(),
        prefix: None,
        price_cents: tool.price,
        tokens: tokens_in(definition.len()),
        description: String::new(),
        override_key: tool.handler.override_key().map(str::to_owned),
        input_schema: None,
    };
    if let Ok(tape) = Tape::parse(definition, &mut Vec::new()) {
        let text = |key| tape.root().get(key).and_then(|text| text.as_str());
        let description = text("description").or(text("title")).unwrap_or_default();
        view.description = first_words(description);
        if query.text("schema") == Some(&tool.name) {
            description.clone_into(&mut view.description);
            view.input_schema = tape
                .root()
                .get("inputSchema")
                .map(|schema| schema.to_value());
        }
    }
    view
}

fn first_words(description: &str) -> String {
    let start = truncate(description, MAX_DESCRIPTION_LEN);
    match start.rsplit_once(char::is_whitespace) {
        Some((words, _)) if description.len() > MAX_DESCRIPTION_LEN => format!("{words}…"),
        _ => start.into_owned(),
    }
}

fn describe_all<'a>(
    tools: impl Iterator<Item = (&'a Tool, &'a [u8])>,
    query: &Query,
) -> List<ToolView> {
    let views = tools.map(|(tool, definition)| describe(tool, definition, query));
    let items = tokio::task::block_in_place(|| views.collect());
    List { items }
}

fn not_served() -> ApiError {
    ApiError::unavailable("this replica does not serve it yet")
}

impl Admin {
    pub(super) fn tools(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<List<ToolView>, ApiError> {
        let snapshot = self.snapshots.load();
        let sources = snapshot.sources.get(&WorkspaceId(workspace.id));
        let sources = sources.ok_or_else(not_served)?;
        let mut items = Vec::new();
        for source in sources.iter() {
            let views = describe_all(source.listing(), query).items.into_iter();
            items.extend(views.map(|view| ToolView {
                prefix: Some(source.prefix.clone()),
                ..view
            }));
        }
        Ok(List { items })
    }

    /// `None` if `row` is no source, or this replica does not serve it.
    pub(super) fn served_toolset(&self, row: &Resource) -> Result<Option<Arc<Toolset>>, ApiError> {
        let snapshot = self.snapshots.load();
        let slug = || row.slug.parse().map_err(ApiError::internal);
        let prefix = match row.kind {
            Kind::DataApi => return Ok(snapshot.data_apis.get(row.slug.as_str()).cloned()),
            Kind::Connection => SourceKind::Connection.prefix(&slug()?),
            Kind::McpServer => row.body::<McpServer>()?.prefix(&slug()?),
            _ => return Ok(None),
        };
        let mut sources = snapshot
            .sources
            .get(&row.owner())
            .into_iter()
            .flat_map(|sources| sources.iter());
        Ok(sources.find(|toolset| toolset.prefix == prefix).cloned())
    }

    pub(super) fn source_tools(
        &self,
        source: &Resource,
        query: &Query,
    ) -> Result<List<ToolView>, ApiError> {
        let toolset = self.served_toolset(source)?;
        let tools = toolset.iter().flat_map(|toolset| toolset.listing());
        Ok(describe_all(tools, query))
    }

    /// `agent` is a config that has not been saved. What is wrong in it is ignored.
    pub(super) fn estimate_list(
        &self,
        workspace: &Resource,
        agent: &Value,
    ) -> Result<ListEstimate, ApiError> {
        let (agent, _) = Reader::read::<config::Agent>(agent, "");
        let agent = agent.unwrap_or_default();
        let sources = self
            .snapshots
            .load()
            .sources
            .get(&WorkspaceId(workspace.id))
            .cloned();
        let sources = sources.ok_or_else(not_served)?;
        let sources: Vec<_> = sources.iter().collect();
        let built_in = self.registries.built_in.of(&agent, &workspace.body()?);
        Ok(tokio::task::block_in_place(|| {
            let lens = ToolTable::listed_lens(&agent, &sources, &built_in);
            ListEstimate {
                selected: ToolTable::names(&agent, &sources, &[]).len(),
                listed: lens.len(),
                tokens: lens.into_iter().map(tokens_in).sum(),
            }
        }))
    }

    pub(super) fn served_agent(&self, row: &Resource) -> Result<Arc<Agent>, ApiError> {
        let snapshot = self.snapshots.load();
        let agent = snapshot.agents.get(&AgentId(row.id));
        agent.cloned().ok_or_else(not_served)
    }

    pub(super) async fn agent_tools(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<List<AgentTool>, ApiError> {
        let agent = self.served_agent(row)?;
        let sources = self.snapshots.load().sources.get(&agent.workspace).cloned();
        let sources = sources.unwrap_or_default();
        let agent_has = |tool: &Tool| {
            let own = agent.table.tools.get(&tool.name);
            own.is_some_and(|own| std::ptr::eq(&**own, tool))
        };
        let toolsets = sources.iter().chain(self.registries.built_in.all());
        let tools = toolsets.flat_map(|toolset| toolset.listing());
        let tools = describe_all(tools.filter(|(tool, _)| agent_has(tool)), query);

        self.writer.catch_up().await;
        let filter = Filter {
            since: Some(Utc::now() - TimeDelta::days(30)),
            ..Filter::of(agent.workspace, Some(row.id))
        };
        let totals = report::totals(&self.store().pool, &filter, By::Tool, None).await?;
        let usage: HashMap<_, _> = totals.iter().map(|totals| (&totals.key, totals)).collect();
        let new_tools = NewTools::of(&self.store().pool, row).await?;
        let items = tools.items.into_iter().map(|tool| {
            let usage = usage.get(&tool.name).copied().cloned();
            let built_in = config::is_built_in(&tool.name);
            AgentTool {
                unused: usage.is_none()
                    && !built_in
                    && !new_tools.contains(&tool.name, &tool.source),
                usage,
                built_in,
                always_ask: agent
                    .table
                    .policy(&tool.name)
                    .is_some_and(|policy| policy.mildest_verdict() == config::Verdict::Ask),
                tool,
            }
        });
        let items = items.collect();
        Ok(List { items })
    }

    /// The call is approved, priced and logged as the agent's own. A member who makes it is its user.
    pub(super) async fn try_tool(
        &self,
        caller: &Caller,
        row: &Resource,
        call: TrialCall,
    ) -> Result<ToolResult, ApiError> {
        let agent = self.served_agent(row)?;
        if !agent.is_enabled {
            return Err(ApiError::forbidden("this agent is disabled"));
        }
        agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
        let mut access = None;
        if let Some(user) = caller.user() {
            let loaded = self
                .users
                .load_member(agent.workspace, agent.id, user)
                .await?;
            access = Some(loaded.ok_or_else(|| ApiError::forbidden("you have been removed"))?);
        }
        let result = self
            .invoker
            .run(agent.id, access, call.name, call.arguments)
            .await?;
        parse_body(&result).map(ToolResult)
    }

    /// What a visitor of `?path=` is given.
    pub(super) fn preview_site(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<SitePreview, ApiError> {
        let SiteState { public_id } = row.state()?;
        let snapshot = self.snapshots.load();
        let site = snapshot.sites.get(&public_id).ok_or_else(not_served)?;
        let path = pathname(query.trimmed("path").unwrap_or("/"));
        let mut body = site.compiled.at(path.as_bytes()).body();
        let bytes = body.copy_to_bytes(body.remaining());
        parse_body(&bytes).map(SitePreview)
    }
}

/// The part of what a person has typed that a page reports. They may have pasted a whole URL, with or without its scheme.
fn pathname(typed: &str) -> &str {
    let address = typed.split(['?', '#']).next().unwrap_or_default();
    if address.starts_with('/') {
        return address;
    }
    let after_scheme = address.split_once("://").map(|(_, rest)| rest);
    let rest = after_scheme.unwrap_or(address);
    let (first, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let is_host = after_scheme.is_some() || first.contains(['.', ':']) || first == "localhost";
    if is_host { path } else { rest }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_takes_the_path_of_whatever_is_pasted() {
        for typed in [
            "/a/b",
            "/a/b?c=/d",
            "https://shop.example/a/b#top",
            "shop.example/a/b",
            "localhost:3000/a/b",
            "a/b",
        ] {
            assert_eq!(pathname(typed).trim_start_matches('/'), "a/b", "{typed}");
        }
        assert_eq!(pathname("https://shop.example"), "");
    }
}
