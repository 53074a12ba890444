//! The usage log, its hourly rollups, sessions and model usage.

use chrono::{DateTime, Utc};
use http::StatusCode;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Admin, Query};
use crate::config::WorkspaceId;
use crate::http::{ApiError, Response, csv_response};
use crate::mcp::FailureCode;
use crate::store::resources::{Collection, Kind, Resource};
use crate::usage::report::{self, By, Filter, LoggedCall};
use crate::usage::sessions::{self, Session};
use crate::usage::{LATENCY_BOUNDS_MS, model_usage};

const MAX_EXPORTED: i64 = 100_000;

impl Admin {
    pub(super) async fn usage(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let status = query.text("status").map(status_filter).transpose()?;
        let page = query.page()?;
        let filter = self.filter(workspace, query).await?;
        let calls = report::calls(
            &self.store().pool,
            &filter,
            status,
            page.after,
            page.wanted(),
        )
        .await?;
        Ok(page.answer(calls, LoggedCall::cursor))
    }

    pub(super) async fn hourly_usage(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page::<(DateTime<Utc>, Uuid, String)>()?;
        let filter = self.filter(workspace, query).await?;
        let before = page
            .after
            .as_ref()
            .map(|(hour, agent, tool)| (*hour, *agent, tool.as_str()));
        let hours = report::hours(&self.store().pool, &filter, before, page.wanted()).await?;
        let mut answer = page.answer(hours, |hour| {
            (hour.hour, hour.deployed_agent_id, hour.tool_name.clone())
        });
        answer["latency_bounds_ms"] = json!(LATENCY_BOUNDS_MS);
        Ok(answer)
    }

    pub(super) async fn export_usage(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Response, ApiError> {
        const COLUMNS: [&str; 12] = [
            "created_at",
            "deployed_agent_id",
            "tool_name",
            "provider_id",
            "status",
            "error_code",
            "cost_cents",
            "latency_ms",
            "session_id",
            "upstream_status",
            "error_message",
            "request_id",
        ];
        let (mut rows, mut query) = (
            vec![COLUMNS.map(str::to_owned)],
            query.with("limit", Some("1000")),
        );
        loop {
            let page = self.usage(workspace, &query).await?;
            rows.extend(page["items"].as_array().into_iter().flatten().map(|call| {
                COLUMNS.map(
                    |name| match call.get(name).unwrap_or(&call["metadata"][name]) {
                        Value::Number(number) => number.to_string(),
                        other => other.as_str().unwrap_or_default().to_owned(),
                    },
                )
            }));
            match page["next_cursor"].as_str() {
                None => return csv_response(rows),
                Some(_) if rows.len() as i64 > MAX_EXPORTED => {
                    return Err(ApiError::invalid(format!(
                        "an export holds at most {MAX_EXPORTED} rows; narrow it with `since` and `until`"
                    )));
                }
                next => query = query.with("cursor", next),
            }
        }
    }

    pub(super) async fn usage_totals(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let by = match query.text("by") {
            Some("tool") => By::Tool,
            Some("hour") => By::Hour,
            Some("day") => By::Day,
            None => By::Nothing,
            Some(_) => return Err(ApiError::invalid("`by`: expected tool, hour or day")),
        };
        let totals = report::totals(
            &self.store().pool,
            &self.filter(workspace, query).await?,
            by,
            Some(MAX_EXPORTED),
        )
        .await?;
        Ok(json!({"items": Value::from_iter(totals.iter().map(|sums| sums.to_json("key")))}))
    }

    pub(super) async fn sessions(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page()?;
        let filter = self.filter(workspace, query).await?;
        let found = sessions::page(
            &self.store().pool,
            filter.workspace,
            filter.agent,
            filter.session.as_deref(),
            page.after.as_ref(),
            page.wanted(),
        );
        Ok(page.answer(found.await?, Session::cursor))
    }

    pub(super) async fn compute_usage(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page()?;
        let filter = self.filter(workspace, query).await?;
        let found = model_usage::page(
            &self.store().pool,
            filter.workspace,
            filter.agent,
            filter.session.as_deref(),
            page.after,
            page.wanted(),
        );
        Ok(page.answer(found.await?, |report| report.id))
    }

    /// An agent's id is taken as it is, because its rows outlive it.
    pub(super) async fn agent_of(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Option<Uuid>, ApiError> {
        Ok(match query.text("agent").map(|name| (name, name.parse())) {
            Some((_, Ok(id))) => Some(id),
            Some((slug, Err(_))) => Some(
                self.find(Collection::of(workspace.id, Kind::Agent), slug)
                    .await?
                    .id,
            ),
            None => None,
        })
    }

    async fn filter(&self, workspace: &Resource, query: &Query) -> Result<Filter, ApiError> {
        let [tool, session] = ["tool", "session"].map(|name| query.text(name).map(str::to_owned));
        let (agent, since, until) = (
            self.agent_of(workspace, query).await?,
            query.time("since")?,
            query.time("until")?,
        );
        self.writer.catch_up().await;
        Ok(Filter {
            workspace: WorkspaceId(workspace.id),
            agent,
            tool,
            session,
            since,
            until,
        })
    }
}

/// `given` as the log spells it.
fn status_filter(given: &str) -> Result<&str, ApiError> {
    if given.parse::<StatusCode>().is_ok() {
        return Ok(given);
    }
    let mut statuses = ["success", "error"]
        .into_iter()
        .chain(FailureCode::ALL.map(FailureCode::as_str));
    statuses.find(|status| status.eq_ignore_ascii_case(given)).ok_or_else(|| {
        ApiError::invalid(
            "`status`: expected success, error, an error's code such as TIMEOUT, or an HTTP status such as 401",
        )
    })
}
