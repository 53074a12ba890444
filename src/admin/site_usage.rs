//! What the owner of a site sees of its use.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::{Admin, Query};
use crate::config::Site;
use crate::http::{ApiError, boxed};
use crate::snapshot::SiteState;
use crate::store::resources::Resource;
use crate::usage::sites::{RETENTION_DAYS, SiteReport, report};

const DEFAULT_DAYS: u32 = 30;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SiteUsage")]
pub struct SiteUsageView {
    /// Whether its use is being counted.
    analytics: bool,
    #[serde(flatten)]
    report: SiteReport,
    /// The tools with `calls` that pages are not given now.
    withheld: Vec<WithheldTool>,
}

#[derive(Serialize, JsonSchema)]
pub struct WithheldTool {
    pub tool: String,
    pub agent: String,
    pub reason: String,
}

impl Admin {
    pub(super) async fn site_usage(
        &self,
        row: &Resource,
        query: &Query,
    ) -> Result<SiteUsageView, ApiError> {
        let days = query
            .text("days")
            .map_or(Some(DEFAULT_DAYS), |days| days.parse().ok());
        let days = days.filter(|days| (1..=RETENTION_DAYS).contains(days));
        let days = days.ok_or_else(|| {
            ApiError::invalid(format!("`days` is a number from 1 to {RETENTION_DAYS}"))
        })?;
        let pool = &self.store().pool;
        // As a task, so that the sums of all sites are not lost with this request.
        let usage = Arc::clone(&self.site_usage);
        let own_pool = pool.clone();
        tokio::spawn(boxed(async move { usage.store(&own_pool).await }))
            .await
            .map_err(ApiError::internal)?;
        Ok(SiteUsageView {
            analytics: row.body::<Site>()?.analytics,
            report: report(pool, row.id, days).await?,
            withheld: self.withheld_tools(row)?,
        })
    }

    pub(super) fn withheld_tools(&self, site: &Resource) -> Result<Vec<WithheldTool>, ApiError> {
        let SiteState { public_id } = site.state()?;
        let snapshot = self.snapshots.load();
        let calls = snapshot
            .sites
            .get(&public_id)
            .and_then(|site| site.calls.as_ref());
        let withheld = calls.iter().flat_map(|calls| &calls.withheld);
        Ok(withheld
            .map(|withheld| WithheldTool {
                tool: withheld.tool.clone(),
                agent: withheld.agent.to_string(),
                reason: withheld.refusal.to_string(),
            })
            .collect())
    }
}
