//! What is being served: the tools of a workspace, an agent or a site, and trying one out.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Buf;
use chrono::{TimeDelta, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::route::FromFields;
use super::{Admin, Query};
use crate::config::{self, AgentId, Fields, Money, WorkspaceId};
use crate::http::{ApiError, List, parse_body};
use crate::json::{Tape, truncate};
use crate::snapshot::SiteState;
use crate::store::resources::Resource;
use crate::tool::{Agent, Tool, tokens_in};
use crate::usage::report::{self, By, Filter, Totals};

const MAX_DESCRIPTION_LEN: usize = 200;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Tool")]
pub struct ToolView {
    name: String,
    source: String,
    price_cents: Money,
    /// An estimate of what its definition takes of a model's context.
    tokens: usize,
    /// The start of its description.
    description: String,
    /// Only for the tool that `?schema=` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    input_schema: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentTool {
    #[serde(flatten)]
    tool: ToolView,
    /// The agent's calls of it in the last 30 days, or null if there were none.
    usage: Option<Totals>,
    built_in: bool,
    always_ask: bool,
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
        price_cents: tool.price,
        tokens: tokens_in(definition.len()),
        description: String::new(),
        input_schema: None,
    };
    if let Ok(tape) = Tape::parse(definition, &mut Vec::new()) {
        let text = |key| tape.root().get(key).and_then(|text| text.as_str());
        let description = text("description").or(text("title")).unwrap_or_default();
        view.description = truncate(description, MAX_DESCRIPTION_LEN).into_owned();
        if query.text("schema") == Some(&tool.name) {
            view.input_schema = tape
                .root()
                .get("inputSchema")
                .map(|schema| schema.to_value());
        }
    }
    view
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
        let tools = sources.iter().flat_map(|source| source.listing());
        Ok(describe_all(tools, query))
    }

    pub(super) fn data_api_tools(
        &self,
        api: &Resource,
        query: &Query,
    ) -> Result<List<ToolView>, ApiError> {
        let snapshot = self.snapshots.load();
        let toolset = snapshot.data_apis.get(api.slug.as_str());
        let toolset = toolset.ok_or_else(not_served)?;
        Ok(describe_all(toolset.listing(), query))
    }

    fn served_agent(&self, row: &Resource) -> Result<Arc<Agent>, ApiError> {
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
        let items = tools.items.into_iter().map(|tool| AgentTool {
            usage: usage.get(&tool.name).copied().cloned(),
            built_in: config::is_built_in(&tool.name),
            always_ask: agent.table.needs_approval.contains(tool.name.as_str()),
            tool,
        });
        let items = items.collect();
        Ok(List { items })
    }

    /// The call is approved, priced and logged as the agent's own.
    pub(super) async fn try_tool(
        &self,
        row: &Resource,
        call: TrialCall,
    ) -> Result<ToolResult, ApiError> {
        let agent = self.served_agent(row)?;
        if !agent.is_enabled {
            return Err(ApiError::forbidden("this agent is disabled"));
        }
        agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
        let result = self
            .invoker
            .run(agent.id, call.name, call.arguments)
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
        let path = query.text("path").unwrap_or("/").as_bytes();
        let mut body = site.compiled.at(path).body();
        let bytes = body.copy_to_bytes(body.remaining());
        parse_body(&bytes).map(SitePreview)
    }
}
