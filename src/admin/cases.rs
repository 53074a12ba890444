//! Listing and deciding approvals, escalations, config requests and proposals.

use serde_json::{Value, json};

use super::{Admin, Query, Request};
use crate::approvals::docket::Docket;
use crate::approvals::{Status, Topic};
use crate::config::{self, WorkspaceId};
use crate::families::builder::Proposal;
use crate::http::{ApiError, read_fields};
use crate::store::resources::{self, Resource};
use crate::store::{BEGIN_WRITE, Edit};

const MAX_REPLY_LEN: usize = 64 << 10;

fn docket(workspace: &Resource, topic: Topic) -> Docket {
    Docket { workspace: WorkspaceId(workspace.id), topic }
}

/// An answer is required, and a reason is not.
fn reply(topic: Topic, request: &Request<'_>) -> Result<Option<String>, ApiError> {
    let name = topic.reply_name();
    read_fields(&request.body, |fields| match fields.optional::<String>(name).filter(|text| !text.trim().is_empty()) {
        Some(text) if text.len() > MAX_REPLY_LEN => {
            fields.fail(format!("`{name}` is at most {} KB", MAX_REPLY_LEN >> 10))
        }
        None if topic == Topic::Escalation => fields.fail(format!("`{name}` is required")),
        text => Some(text),
    })
}

impl Admin {
    pub(super) async fn cases(&self, workspace: &Resource, topic: Topic, query: &Query) -> Result<Value, ApiError> {
        let status = query.text("status").map(|given| serde_json::from_value(json!(given.to_lowercase()))).transpose();
        let status = status.map_err(|error| ApiError::invalid(format!("`status`: {error}")))?;
        let (agent, page) = (self.agent_of(workspace, query).await?, query.page()?);
        let cases = docket(workspace, topic).page(&self.store().pool, agent, status, page.after, page.wanted()).await?;
        Ok(page.answer_with(cases, |case| case.id, |case| case.to_json()))
    }

    pub(super) async fn case(&self, workspace: &Resource, topic: Topic, id: &str) -> Result<Value, ApiError> {
        let docket = docket(workspace, topic);
        Ok(docket.find(&self.store().pool, id).await?.ok_or_else(|| docket.missing())?.to_json())
    }

    pub(super) async fn decide(
        &self,
        workspace: &Resource,
        topic: Topic,
        id: &str,
        verdict: Status,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let (reply, mut transaction) = (reply(topic, &request)?, self.store().pool.begin_with(BEGIN_WRITE).await?);
        let case = docket(workspace, topic)
            .decide(&mut transaction, request.caller.actor(), id, verdict, reply.as_deref())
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
        let (reason, actor) = (reply(Topic::Proposal, &request)?, request.caller.actor());
        let mut edit = Edit::begin(self.store(), actor).await?;
        let case = docket(workspace, Topic::Proposal)
            .decide(edit.db(), actor, id, Status::Accepted, reason.as_deref())
            .await?;
        let proposal: Proposal = serde_json::from_str(&json!(case.detail()).to_string()).map_err(ApiError::internal)?;
        let row = resources::by_id(edit.db(), case.agent_id).await?;
        let row = row.filter(|row| row.body::<config::Agent>().is_ok_and(|now| now == proposal.before));
        let row = row.ok_or_else(|| {
            ApiError::conflict("the agent has changed since this was proposed; ask for a new proposal")
        })?;
        if proposal.after.memory_enabled {
            self.workbench.memories.install(WorkspaceId(workspace.id)).await?;
        }
        edit.put(&[Resource { body: json!(proposal.after).to_string(), ..row }]).await?;

        let requests = docket(workspace, Topic::ConfigRequest);
        if let Some(id) = proposal.request_id.map(|id| id.to_string())
            && requests.find(edit.db(), &id).await?.is_some_and(|request| request.status == Status::Pending)
        {
            let reason = reason.as_deref().unwrap_or("your config was changed; list your tools again");
            requests.decide(edit.db(), actor, &id, Status::Accepted, Some(reason)).await?;
        }
        self.served(edit.commit().await?).await?;
        Ok(case.to_json())
    }
}
