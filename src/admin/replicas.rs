//! The replicas, and the release of what a vanished one has leased.

use serde_json::json;

use super::{Admin, Caller};
use crate::http::{ApiError, List};
use crate::replicas::runs::{self, ReplicaView};
use crate::store::BEGIN_WRITE;
use crate::store::audit::{self, AuditEvent};

impl Admin {
    pub(super) async fn replicas(&self, caller: &Caller) -> Result<List<ReplicaView>, ApiError> {
        caller.must_be_operator("list replicas")?;
        let items = runs::list(&self.store().pool, None).await?;
        Ok(List { items })
    }

    pub(super) async fn release_replica(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<ReplicaView, ApiError> {
        caller.must_be_operator("release a replica")?;
        let unknown = || ApiError::not_found("there is no replica with that id");
        let id = id.trim().parse().map_err(|_| unknown())?;
        let mut transaction = self.store().pool.begin_with(BEGIN_WRITE).await?;
        let replica = runs::list(&mut *transaction, Some(id)).await?.pop();
        let replica = replica.ok_or_else(unknown)?;
        if !runs::release(&mut *transaction, id).await? {
            return Err(ApiError::conflict(
                "this replica is running, and gives back what it has leased when it stops",
            ));
        }
        let event = AuditEvent {
            workspace_id: None,
            action: "replica.release",
            target: format!("replicas.{id}"),
            detail: json!(replica),
        };
        audit::record(&mut transaction, caller.actor(), &[event]).await?;
        transaction.commit().await?;
        Ok(replica)
    }
}
