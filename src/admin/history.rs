//! What has happened: the audit log, and a webhook endpoint's deliveries.

use serde_json::Value;
use uuid::Uuid;

use super::{Admin, Caller, Query};
use crate::http::ApiError;
use crate::store::resources::Resource;
use crate::store::{audit, outbox};

impl Admin {
    pub(super) async fn audit(
        &self,
        caller: &Caller,
        workspace: Option<Uuid>,
        query: &Query,
    ) -> Result<Value, ApiError> {
        if workspace.is_none() {
            caller.must_be_operator("read the whole audit log")?;
        }
        let page = query.page()?;
        Ok(page.answer(
            audit::page(&self.store().pool, workspace, page.after, page.wanted()).await?,
            |entry| entry.id,
        ))
    }

    pub(super) async fn deliveries(
        &self,
        endpoint: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page()?;
        let deliveries =
            outbox::page(&self.store().pool, endpoint.id, page.after, page.wanted()).await?;
        Ok(page.answer(deliveries, |delivery| (delivery.created_at, delivery.id)))
    }
}
