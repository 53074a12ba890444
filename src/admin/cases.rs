//! Listing and deciding approvals, escalations, config requests and proposals.

use serde_json::{Value, json};

use super::{Admin, Query, Request};
use crate::approvals::case_store::CaseStore;
use crate::approvals::{CaseKind, Status};
use crate::config::{self, WorkspaceId};
use crate::http::{ApiError, read_fields};
use crate::providers::builder::Proposal;
use crate::store::resources::{self, Resource};
use crate::store::{BEGIN_WRITE, ConfigTransaction};

const MAX_REPLY_LEN: usize = 64 << 10;

fn case_store(workspace: &Resource, topic: CaseKind) -> CaseStore {
    CaseStore {
        workspace: WorkspaceId(workspace.id),
        topic,
    }
}

/// An answer is required, and a reason is not.
fn reply(topic: CaseKind, request: &Request<'_>) -> Result<Option<String>, ApiError> {
    let name = topic.reply_name();
    read_fields(&request.body, |fields| {
        match fields
            .optional::<String>(name)
            .filter(|text| !text.trim().is_empty())
        {
            Some(text) if text.len() > MAX_REPLY_LEN => {
                fields.fail(format!("`{name}` is at most {} KB", MAX_REPLY_LEN >> 10))
            }
            None if topic == CaseKind::Escalation => fields.fail(format!("`{name}` is required")),
            text => Some(text),
        }
    })
}

impl Admin {
    pub(super) async fn cases(
        &self,
        workspace: &Resource,
        topic: CaseKind,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let status = query
            .text("status")
            .map(|given| serde_json::from_value(json!(given.to_lowercase())))
            .transpose();
        let status = status.map_err(|error| ApiError::invalid(format!("`status`: {error}")))?;
        let (agent, page) = (self.agent_of(workspace, query).await?, query.page()?);
        let cases = case_store(workspace, topic)
            .page(&self.store().pool, agent, status, page.after, page.wanted())
            .await?;
        Ok(page.answer_with(cases, |case| case.id, |case| case.to_json()))
    }

    pub(super) async fn case(
        &self,
        workspace: &Resource,
        topic: CaseKind,
        id: &str,
    ) -> Result<Value, ApiError> {
        let case_store = case_store(workspace, topic);
        Ok(case_store
            .find(&self.store().pool, id)
            .await?
            .ok_or_else(|| case_store.missing())?
            .to_json())
    }

    pub(super) async fn decide(
        &self,
        workspace: &Resource,
        topic: CaseKind,
        id: &str,
        verdict: Status,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (reply, mut transaction) = (
            reply(topic, &request)?,
            self.store().pool.begin_with(BEGIN_WRITE).await?,
        );
        let case = case_store(workspace, topic)
            .decide(
                &mut transaction,
                request.caller.actor(),
                id,
                verdict,
                reply.as_deref(),
            )
            .await?;
        transaction.commit().await?;
        Ok(case.to_json())
    }

    /// The decision, the agent's new config and the request that it answers are one transaction.
    pub(super) async fn accept_proposal(
        &self,
        workspace: &Resource,
        id: &str,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (reason, actor) = (reply(CaseKind::Proposal, &request)?, request.caller.actor());
        let mut edit = ConfigTransaction::begin(self.store(), actor).await?;
        let case = case_store(workspace, CaseKind::Proposal)
            .decide(edit.db(), actor, id, Status::Accepted, reason.as_deref())
            .await?;
        let proposal: Proposal =
            serde_json::from_str(&json!(case.detail()).to_string()).map_err(ApiError::internal)?;
        let row = resources::by_id(edit.db(), case.agent_id).await?;
        let row = row.filter(|row| {
            row.body::<config::Agent>()
                .is_ok_and(|now| now == proposal.before)
        });
        let row = row.ok_or_else(|| {
            ApiError::conflict(
                "the agent has changed since this was proposed; ask for a new proposal",
            )
        })?;
        if proposal.after.memory_enabled {
            self.workspace_services
                .memories
                .install(WorkspaceId(workspace.id))
                .await?;
        }
        edit.put(&[Resource {
            body: json!(proposal.after).to_string(),
            ..row
        }])
        .await?;

        let requests = case_store(workspace, CaseKind::ConfigRequest);
        if let Some(id) = proposal.request_id.map(|id| id.to_string())
            && requests
                .find(edit.db(), &id)
                .await?
                .is_some_and(|request| request.status == Status::Pending)
        {
            let reason = reason
                .as_deref()
                .unwrap_or("your config was changed; list your tools again");
            requests
                .decide(edit.db(), actor, &id, Status::Accepted, Some(reason))
                .await?;
        }
        self.wait_published(edit.commit().await?).await?;
        Ok(case.to_json())
    }
}
