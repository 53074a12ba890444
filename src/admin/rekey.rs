//! The end of a rotation of the secret key: after it, nothing is left that an earlier key opens.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::{Admin, Caller};
use crate::config::WorkspaceId;
use crate::http::ApiError;
use crate::store::audit::AuditEvent;
use crate::store::{ConfigTransaction, rekey};

#[derive(Serialize, JsonSchema)]
pub struct Rekeyed {
    /// How many values were encrypted again.
    encrypted: usize,
}

impl Admin {
    pub(super) async fn rekey(&self, caller: &Caller) -> Result<Rekeyed, ApiError> {
        caller.must_be_operator("rotate the secret key")?;
        self.workspace_services.databases.renew_passwords().await?;
        let mut edit =
            ConfigTransaction::begin(self.store(), caller.actor(), WorkspaceId::OPERATOR).await?;
        let encrypted = rekey::reseal(edit.db(), &self.store().cipher).await?;
        let rekeyed = Rekeyed { encrypted };
        edit.note(AuditEvent {
            workspace_id: None,
            action: "secrets.rekey",
            target: String::new(),
            detail: json!(rekeyed),
        });
        edit.commit().await?;
        Ok(rekeyed)
    }
}
