//! The usage log and its hourly rollups.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Admin, Query};
use crate::config::WorkspaceId;
use crate::http::ApiError;
use crate::mcp::FailureCode;
use crate::store::resources::{Collection, Kind, Resource};
use crate::usage::LATENCY_BOUNDS_MS;
use crate::usage::report::{self, Filter};

const PARAMETERS: [&str; 7] = ["status", "agent", "tool", "since", "until", "limit", "cursor"];

impl Admin {
    pub(super) async fn usage(&self, workspace: &Resource, query: &Query) -> Result<Value, ApiError> {
        query.allow(&PARAMETERS)?;
        let statuses = ["success", "error"].into_iter().chain(FailureCode::ALL.map(FailureCode::as_str));
        let status = query.text("status").map(|given| {
            let unknown = || ApiError::invalid("`status`: expected success, error, or an error's code such as TIMEOUT");
            statuses.into_iter().find(|status| status.eq_ignore_ascii_case(given)).ok_or_else(unknown)
        });
        let (status, page) = (status.transpose()?, query.page()?);
        let filter = self.filter(workspace, query).await?;
        let calls = report::calls(&self.store().pool, &filter, status, page.after, page.wanted()).await?;
        Ok(page.answer(calls, |call| (call.created_at, call.id)))
    }

    pub(super) async fn hourly_usage(&self, workspace: &Resource, query: &Query) -> Result<Value, ApiError> {
        query.allow(&PARAMETERS[1..])?;
        let page = query.page::<(DateTime<Utc>, Uuid, String)>()?;
        let filter = self.filter(workspace, query).await?;
        let before = page.after.as_ref().map(|(hour, agent, tool)| (*hour, *agent, tool.as_str()));
        let hours = report::hours(&self.store().pool, &filter, before, page.wanted()).await?;
        let mut answer = page.answer(hours, |hour| (hour.hour, hour.deployed_agent_id, hour.tool_name.clone()));
        answer["latency_bounds_ms"] = json!(LATENCY_BOUNDS_MS);
        Ok(answer)
    }

    /// An agent's id is taken as it is, because its rows outlive it.
    async fn filter(&self, workspace: &Resource, query: &Query) -> Result<Filter, ApiError> {
        let agent = match query.text("agent").map(|name| (name, name.parse())) {
            Some((_, Ok(id))) => Some(id),
            Some((slug, Err(_))) => Some(self.find(Collection::of(workspace.id, Kind::Agent), slug).await?.id),
            None => None,
        };
        let (tool, since, until) = (query.text("tool").map(str::to_owned), query.time("since")?, query.time("until")?);
        self.writer.catch_up().await;
        Ok(Filter { workspace: WorkspaceId(workspace.id), agent, tool, since, until })
    }
}
