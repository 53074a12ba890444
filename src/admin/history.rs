//! What has happened: the audit log, and a webhook endpoint's deliveries.

use uuid::Uuid;

use super::{Admin, Caller, Query};
use crate::http::{ApiError, Page};
use crate::store::audit::{self, AuditEntry};
use crate::store::outbox::{self, Delivery};
use crate::store::resources::Resource;

impl Admin {
    pub(super) async fn audit(
        &self,
        caller: &Caller,
        workspace: Option<Uuid>,
        query: &Query,
    ) -> Result<Page<AuditEntry>, ApiError> {
        if workspace.is_none() {
            caller.must_be_operator("read the whole audit log")?;
        }
        let paging = query.paging()?;
        let pool = &self.store().pool;
        let entries = audit::page(pool, workspace, paging.after, paging.fetch_limit()).await?;
        Ok(paging.page(entries, |entry| entry.id))
    }

    pub(super) async fn deliveries(
        &self,
        endpoint: &Resource,
        query: &Query,
    ) -> Result<Page<Delivery>, ApiError> {
        let paging = query.paging()?;
        let pool = &self.store().pool;
        let rows = outbox::page(pool, endpoint.id, paging.after, paging.fetch_limit()).await?;
        Ok(paging.page(rows, |delivery| (delivery.created_at, delivery.id)))
    }
}
