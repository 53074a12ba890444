//! A workspace's balance, top-ups and ledger.

use serde_json::{Value, json};

use super::{Admin, Caller, Query};
use crate::config::{Money, WorkspaceId};
use crate::http::{ApiError, read_fields};
use crate::store::resources::Resource;
use crate::usage::credits::{self, TopUpError};

impl Admin {
    pub(super) async fn credits(&self, workspace: &Resource) -> Result<Value, ApiError> {
        self.writer.catch_up().await;
        Ok(json!(
            credits::balance(&self.store().pool, WorkspaceId(workspace.id)).await?
        ))
    }

    /// The entries and the balance come from one database snapshot.
    pub(super) async fn ledger(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let (workspace, page) = (WorkspaceId(workspace.id), query.page()?);
        self.writer.catch_up().await;
        let db = &mut *self.store().read_only().await?;
        let entries =
            credits::ledger(&mut *db, workspace, page.after.as_ref(), page.wanted()).await?;
        let mut answer = page.answer(entries, |entry| {
            (entry.at, entry.idempotency_key.clone().unwrap_or_default())
        });
        answer["balance_cents"] = json!(credits::balance(db, workspace).await?.balance_cents);
        Ok(answer)
    }

    pub(super) async fn add_credits(
        &self,
        caller: &Caller,
        workspace: &Resource,
        body: &Value,
    ) -> Result<Value, ApiError> {
        caller.must_be_operator("add credits")?;
        let (amount, key) = read_fields(body, |fields| {
            match (
                fields.required::<Money>("amount_cents"),
                fields.line("idempotency_key", 200),
            ) {
                (Some(Money::ZERO), _) => fields.fail("`amount_cents` must be more than 0"),

                (amount, key) => amount.zip(key),
            }
        })?;
        self.writer.catch_up().await;
        let workspace = WorkspaceId(workspace.id);
        let balance = credits::top_up(self.store(), caller.actor(), workspace, amount, &key)
            .await
            .map_err(|error| match error {
                TopUpError::KeyReused(_) => ApiError::conflict(error.to_string()),
                TopUpError::TooMuch => ApiError::invalid(error.to_string()),
                TopUpError::Database(error) => error.into(),
            })?;
        self.parts
            .accounts
            .of(crate::usage::Payer::Workspace(workspace))
            .record_credited(balance.credited_cents);
        Ok(json!(balance))
    }
}
