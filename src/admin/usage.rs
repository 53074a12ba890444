//! The usage log, its hourly rollups, sessions and model usage.

use chrono::{DateTime, SecondsFormat, Utc};
use futures_util::future::BoxFuture;
use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::PgPool;
use uuid::Uuid;

use super::content::CsvFile;
use super::export::Pages;
use super::{Admin, Caller, Query};
use crate::config::WorkspaceId;
use crate::http::{ApiError, List, Page, csv_lines};
use crate::mcp::FailureCode;
use crate::store::resources::{Collection, Kind, Resource};
use crate::usage::LATENCY_BOUNDS_MS;
use crate::usage::model_usage::{self, StoredModelUsage};
use crate::usage::report::{self, By, Filter, HourlyUsage, LoggedCall, Totals};
use crate::usage::sessions::{self, Session};

const EXPORT_PAGE_SIZE: i64 = 1_000;
const MAX_TOTALS: i64 = 100_000;
const CSV_COLUMNS: [&str; 17] = [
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
    "agent",
    "user",
    "user_id",
    "rule",
    "site",
];

#[derive(Serialize, JsonSchema)]
pub struct HourlyPage {
    #[serde(flatten)]
    page: Page<HourlyUsage>,
    /// The upper bounds of the buckets of `latency_histogram`, which has one more for the rest.
    latency_bounds_ms: &'static [u32],
}

/// In the order of [`CSV_COLUMNS`].
fn csv_row(call: LoggedCall) -> [String; 17] {
    fn text(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    [
        call.created_at.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        text(call.metadata.deployed_agent_id),
        call.metadata.tool_name,
        call.provider_id,
        call.status,
        text(call.metadata.error_code),
        call.cost_cents.to_string(),
        call.latency_ms.to_string(),
        text(call.metadata.session_id),
        text(call.metadata.upstream_status),
        text(call.metadata.error_message),
        text(call.metadata.request_id),
        text(call.agent),
        text(call.user),
        text(call.metadata.user_id),
        text(call.metadata.rule),
        text(call.metadata.site),
    ]
}

struct UsagePages {
    filter: Filter,
    status: Option<String>,
    before: Option<(DateTime<Utc>, Uuid)>,
}

impl Pages for UsagePages {
    fn next<'a>(&'a mut self, pool: &'a PgPool) -> BoxFuture<'a, Result<Vec<u8>, ApiError>> {
        Box::pin(async move {
            let status = self.status.as_deref();
            let listing = report::calls(&self.filter, status, self.before, EXPORT_PAGE_SIZE);
            let calls = listing.fetch(pool).await?;
            self.before = calls.last().map(LoggedCall::cursor).or(self.before);
            csv_lines(calls.into_iter().map(csv_row))
        })
    }
}

impl Admin {
    pub(super) async fn usage(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Page<LoggedCall>, ApiError> {
        let status = query.trimmed("status").map(status_filter).transpose()?;
        let filter = self.filter(caller, workspace, query).await?;
        let listing =
            |before: Option<&_>, limit| report::calls(&filter, status, before.copied(), limit);
        self.page(query, listing, LoggedCall::cursor).await
    }

    pub(super) async fn hourly_usage(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<HourlyPage, ApiError> {
        let filter = self.filter(caller, workspace, query).await?;
        let listing = |before: Option<&(_, _, String)>, limit| {
            let before = before.map(|(hour, agent, tool)| (*hour, *agent, tool.as_str()));
            report::hours(&filter, before, limit)
        };
        let sort_key =
            |hour: &HourlyUsage| (hour.hour, hour.deployed_agent_id, hour.tool_name.clone());
        let page = self.page(query, listing, sort_key).await?;
        Ok(HourlyPage {
            page,
            latency_bounds_ms: &LATENCY_BOUNDS_MS,
        })
    }

    pub(super) async fn export_usage(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<CsvFile, ApiError> {
        let status = query.trimmed("status").map(status_filter).transpose()?;
        let pages = UsagePages {
            status: status.map(str::to_owned),
            filter: self.filter(caller, workspace, query).await?,
            before: None,
        };
        self.export_csv(caller, csv_lines([CSV_COLUMNS])?, pages)
            .await
    }

    pub(super) async fn usage_totals(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<List<Totals>, ApiError> {
        let by = match query.text("by") {
            Some("tool") => By::Tool,
            Some("user") => By::User,
            Some("hour") => By::Hour,
            Some("day") => By::Day,
            None => By::Nothing,
            Some(_) => return Err(ApiError::invalid("`by`: expected tool, user, hour or day")),
        };
        let filter = self.filter(caller, workspace, query).await?;
        let items = report::totals(&self.store().pool, &filter, by, Some(MAX_TOTALS)).await?;
        Ok(List { items })
    }

    pub(super) async fn sessions(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Page<Session>, ApiError> {
        let agent = self.agent_of(workspace, query).await?;
        let workspace = WorkspaceId(workspace.id);
        let id = query.text("session");
        let search = query.search()?;
        self.writer.catch_up().await;
        let listing = |before: Option<&_>, limit| {
            sessions::listing(workspace, agent, None, id, search, before, limit)
        };
        self.page(query, listing, Session::cursor).await
    }

    pub(super) async fn compute_usage(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Page<StoredModelUsage>, ApiError> {
        let paging = query.paging()?;
        let found = model_usage::page(
            &self.store().pool,
            WorkspaceId(workspace.id),
            self.agent_of(workspace, query).await?,
            query.text("session"),
            paging.after,
            paging.fetch_limit(),
        );
        Ok(paging.page(found.await?, |usage| usage.id))
    }

    /// An agent's id is taken as it is, because its rows outlive it.
    pub(super) async fn agent_of(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Option<Uuid>, ApiError> {
        let Some(name) = query.trimmed("agent") else {
            return Ok(None);
        };
        if let Ok(id) = name.parse() {
            return Ok(Some(id));
        }
        let agents = Collection::of(workspace.id, Kind::Agent);
        Ok(Some(self.find(agents, name).await?.id))
    }

    async fn filter(
        &self,
        caller: &Caller,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Filter, ApiError> {
        let id = WorkspaceId(workspace.id);
        let agents = match query.trimmed("agent") {
            Some(pattern) if pattern.contains('*') => {
                Some(report::agents_named(&self.store().pool, id, pattern).await?)
            }
            _ => self
                .agent_of(workspace, query)
                .await?
                .map(|agent| vec![agent]),
        };
        let filter = Filter {
            workspace: id,
            agents,
            users: self.users_filter(caller, workspace.id, query).await?,
            tool: query.trimmed("tool").map(str::to_owned),
            session: query.text("session").map(str::to_owned),
            request_id: query.trimmed("request_id").map(str::to_owned),
            since: query.time("since")?,
            until: query.time("until")?,
        };
        self.writer.catch_up().await;
        Ok(filter)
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
