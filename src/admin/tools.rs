//! What is being served: the tools of a workspace, an agent or a site, and trying one out.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Buf;
use chrono::{TimeDelta, Utc};
use serde_json::{Value, json};

use super::{Admin, Query, Request};
use crate::config::{self, AgentId, WorkspaceId};
use crate::http::{ApiError, parse_body, read_fields};
use crate::json::{Tape, truncate};
use crate::snapshot::SiteState;
use crate::store::resources::Resource;
use crate::tool::{Agent, Tool, tokens_in};
use crate::usage::report::{self, By, Filter};

/// With its schema if it is the one that `?schema=` names.
fn describe((tool, definition): (&Tool, &[u8]), query: &Query) -> Value {
    let mut view = json!({"name": tool.name, "source": tool.provider, "price_cents": tool.price, "tokens": tokens_in(definition.len())});
    if let Ok(tape) = Tape::parse(definition, &mut Vec::new()) {
        let text = |key| tape.root().get(key).and_then(|text| text.as_str());
        view["description"] = json!(truncate(
            text("description").or(text("title")).unwrap_or_default(),
            200
        ));
        if query.text("schema") == Some(&tool.name) {
            view["input_schema"] = tape
                .root()
                .get("inputSchema")
                .map(|schema| schema.to_value())
                .unwrap_or_default();
        }
    }
    view
}

fn listed<'a>(
    tools: impl Iterator<Item = (&'a Tool, &'a [u8])>,
    query: &Query,
) -> Result<Value, ApiError> {
    Ok(Value::from_iter([(
        "items",
        tokio::task::block_in_place(|| Value::from_iter(tools.map(|tool| describe(tool, query)))),
    )]))
}

fn not_served() -> ApiError {
    ApiError::unavailable("this replica does not serve it yet")
}

impl Admin {
    pub(super) fn tools(&self, workspace: &Resource, query: &Query) -> Result<Value, ApiError> {
        let sources = self
            .snapshots
            .load()
            .sources
            .get(&WorkspaceId(workspace.id))
            .cloned()
            .ok_or_else(not_served)?;
        listed(sources.iter().flat_map(|source| source.listing()), query)
    }

    pub(super) fn data_api_tools(&self, api: &Resource, query: &Query) -> Result<Value, ApiError> {
        let toolset = self
            .snapshots
            .load()
            .data_apis
            .get(api.slug.as_str())
            .cloned()
            .ok_or_else(not_served)?;
        listed(toolset.listing(), query)
    }

    fn served_agent(&self, row: &Resource) -> Result<Arc<Agent>, ApiError> {
        self.snapshots
            .load()
            .agents
            .get(&AgentId(row.id))
            .cloned()
            .ok_or_else(not_served)
    }

    /// Each with its use over the last 30 days, if it has had any.
    pub(super) async fn agent_tools(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let agent = self.served_agent(row)?;
        let sources = self
            .snapshots
            .load()
            .sources
            .get(&agent.workspace)
            .cloned()
            .unwrap_or_default();
        let toolsets = sources.iter().chain(self.parts.built_in.all());
        let has = |tool: &Tool| {
            agent
                .table
                .tools
                .get(&tool.name)
                .is_some_and(|own| std::ptr::eq(&**own, tool))
        };
        let mut answer = listed(
            toolsets
                .flat_map(|toolset| toolset.listing())
                .filter(|(tool, _)| has(tool)),
            query,
        )?;

        self.writer.catch_up().await;
        let filter = Filter {
            since: Some(Utc::now() - TimeDelta::days(30)),
            ..Filter::of(agent.workspace, Some(row.id))
        };
        let totals = report::totals(&self.store().pool, &filter, By::Tool, None).await?;
        let totals: HashMap<_, _> = totals
            .iter()
            .map(|sums| (sums.key.as_str(), sums))
            .collect();
        for tool in answer["items"].as_array_mut().into_iter().flatten() {
            let name = tool["name"].as_str().unwrap_or_default().to_owned();
            tool["usage"] = json!(totals.get(name.as_str()).map(|sums| sums.to_json("key")));
            (tool["built_in"], tool["always_ask"]) = (
                config::is_built_in(&name).into(),
                agent.table.needs_approval.contains(name.as_str()).into(),
            );
        }
        Ok(answer)
    }

    /// It is approved, priced and logged as the agent's own.
    pub(super) async fn try_tool(
        &self,
        row: &Resource,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (name, arguments) = read_fields(&request.body, |fields| {
            let arguments = fields.optional("arguments").unwrap_or(json!({}));
            Some((fields.required::<String>("name")?, arguments))
        })?;
        let agent = self.served_agent(row)?;
        if !agent.is_enabled {
            return Err(ApiError::forbidden("this agent is disabled"));
        }
        agent.rate_limiter.take().map_err(ApiError::rate_limited)?;
        parse_body(&self.runner.run(agent.id, name, arguments).await?)
    }

    /// What a visitor of `?path=` is given.
    pub(super) fn preview_site(&self, row: &Resource, query: &Query) -> Result<Value, ApiError> {
        let SiteState { public_id } = row.state()?;
        let site = self
            .snapshots
            .load()
            .sites
            .get(&public_id)
            .cloned()
            .ok_or_else(not_served)?;
        let path = query.text("path").unwrap_or("/").as_bytes();
        let mut body = site.answers.at(path).body();
        parse_body(&body.copy_to_bytes(body.remaining()))
    }
}
