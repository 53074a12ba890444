//! The end of a rotation of the secret key: after it, nothing is left that an earlier key opens.

use serde_json::{Value, json};

use super::{Admin, Caller};
use crate::http::ApiError;
use crate::store::audit::AuditEvent;
use crate::store::{ConfigTransaction, rekey};

impl Admin {
    pub(super) async fn rekey(&self, caller: &Caller) -> Result<Value, ApiError> {
        caller.must_be_operator("rotate the secret key")?;
        self.workspace_services.databases.renew_passwords().await?;
        let mut edit = ConfigTransaction::begin(self.store(), caller.actor()).await?;
        let answer = json!({"encrypted": rekey::reseal(edit.db(), &self.store().cipher).await?});
        edit.note(AuditEvent {
            workspace_id: None,
            action: "secrets.rekey",
            target: String::new(),
            detail: answer.clone(),
        });
        edit.commit().await?;
        Ok(answer)
    }
}
