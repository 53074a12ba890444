//! A workspace's balance and top-ups.

use serde_json::{Value, json};

use super::query::read_fields;
use super::{Admin, Caller};
use crate::config::{Cents, WorkspaceId};
use crate::http::ApiError;
use crate::store::resources::Resource;
use crate::usage::credits::{self, TopUpError};

impl Admin {
    pub(super) async fn credits(&self, workspace: &Resource) -> Result<Value, ApiError> {
        self.writer.catch_up().await;
        Ok(json!(credits::balance(&self.store().pool, WorkspaceId(workspace.id)).await?))
    }

    pub(super) async fn add_credits(
        &self,
        caller: &Caller,
        workspace: &Resource,
        body: &Value,
    ) -> Result<Value, ApiError> {
        caller.must_be_operator("add credits")?;
        let (amount, key) = read_fields(body, |fields| {
            match (fields.required::<Cents>("amount_cents"), fields.required::<String>("idempotency_key")) {
                (Some(Cents::ZERO), _) => fields.fail("`amount_cents` must be more than 0"),
                (_, Some(key)) if !(1..=200).contains(&key.len()) || key.contains(char::is_control) => {
                    fields.fail("`idempotency_key` is one line of 1 to 200 bytes")
                }
                (amount, key) => amount.zip(key),
            }
        })?;
        self.writer.catch_up().await;
        let workspace = WorkspaceId(workspace.id);
        let balance = credits::top_up(self.store(), workspace, amount, &key).await.map_err(|error| match error {
            TopUpError::KeyReused(_) => ApiError::conflict(error.to_string()),
            TopUpError::TooMuch => ApiError::invalid(error.to_string()),
            TopUpError::Database(error) => error.into(),
        })?;
        self.parts.wallets.of(workspace).note_credited(balance.credited_cents);
        Ok(json!(balance))
    }
}
