//! A workspace's balance, top-ups, corrections and ledger.

use schemars::JsonSchema;
use serde::Serialize;

use super::paging::page_on;
use super::route::FromFields;
use super::{Admin, Caller, Query};
use crate::config::{Fields, Money, WorkspaceId};
use crate::http::{ApiError, Page};
use crate::store::resources::Resource;
use crate::usage::credits::{self, Balance, Correction, CreditError, LedgerEntry};
use crate::usage::{self, Payer};

const MAX_KEY_LEN: usize = 200;
const MAX_REASON_LEN: usize = 1_000;

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct TopUp {
    #[schemars(schema_with = "Money::amount_schema")]
    amount_cents: Money,
    /// A top-up that is sent again with the same key is added once.
    #[schemars(length(min = 1, max = MAX_KEY_LEN))]
    idempotency_key: String,
}

impl FromFields for TopUp {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let amount_cents = read_amount(fields);
        let idempotency_key = fields.line("idempotency_key", MAX_KEY_LEN);
        Some(Self {
            amount_cents: amount_cents?,
            idempotency_key: idempotency_key?,
        })
    }
}

impl FromFields for Correction {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let top_up = fields.line("top_up", MAX_KEY_LEN);
        let amount_cents = read_amount(fields);
        let reason = fields.line("reason", MAX_REASON_LEN);
        let idempotency_key = fields.line("idempotency_key", MAX_KEY_LEN);
        Some(Self {
            top_up: top_up?,
            amount_cents: amount_cents?,
            reason: reason?,
            idempotency_key: idempotency_key?,
        })
    }
}

fn read_amount(fields: &mut Fields<'_>) -> Option<Money> {
    let amount: Money = fields.required("amount_cents")?;
    if amount.is_zero() {
        return fields.fail("`amount_cents` must be more than 0");
    }
    Some(amount)
}

fn to_api_error(error: CreditError) -> ApiError {
    match error {
        CreditError::KeyReused(_)
        | CreditError::CorrectionKeyReused
        | CreditError::CorrectedMeanwhile
        | CreditError::MoreThanTopUp(_) => ApiError::conflict(error.to_string()),
        CreditError::TooMuch | CreditError::UnknownTopUp => ApiError::invalid(error.to_string()),
        CreditError::Database(error) => error.into(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct LedgerPage {
    #[serde(flatten)]
    page: Page<LedgerEntry>,
    balance_cents: Money,
}

impl Admin {
    pub(super) async fn credits(&self, workspace: &Resource) -> Result<Balance, ApiError> {
        self.writer.catch_up_balances().await;
        Ok(credits::balance(&self.store().pool, WorkspaceId(workspace.id)).await?)
    }

    /// The entries and the balance come from one database snapshot.
    pub(super) async fn ledger(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<LedgerPage, ApiError> {
        let workspace = WorkspaceId(workspace.id);
        let search = query.search()?;
        self.writer.catch_up_balances().await;
        let db = &mut *self.store().read_only().await?;
        let listing = |before: Option<&_>, limit| credits::ledger(workspace, search, before, limit);
        let sort_key =
            |entry: &LedgerEntry| (entry.at, entry.idempotency_key.clone().unwrap_or_default());
        let page = page_on(db, query, listing, sort_key).await?;
        let balance_cents = credits::balance(db, workspace).await?.balance_cents;
        Ok(LedgerPage {
            page,
            balance_cents,
        })
    }

    pub(super) async fn add_credits(
        &self,
        caller: &Caller,
        workspace: &Resource,
        top_up: TopUp,
    ) -> Result<Balance, ApiError> {
        self.writer.catch_up_balances().await;
        let workspace = WorkspaceId(workspace.id);
        let amount = top_up.amount_cents;
        let key = &top_up.idempotency_key;
        let balance = credits::top_up(self.store(), caller.actor(), workspace, amount, key)
            .await
            .map_err(to_api_error)?;
        let account = self.registries.accounts.of(Payer::Workspace(workspace));
        account.record_credited(balance.topped_up);
        // This replica's writer leases a part of it now.
        self.writer.catch_up_balances().await;
        Ok(balance)
    }

    pub(super) async fn correct_credits(
        &self,
        caller: &Caller,
        workspace: &Resource,
        correction: Correction,
        query: &Query,
    ) -> Result<Balance, ApiError> {
        self.writer.catch_up_balances().await;
        let workspace = WorkspaceId(workspace.id);
        let expected = query.money("if_version")?;
        let made = correction.make(self.store(), caller.actor(), workspace, expected);
        let balance = made.await.map_err(to_api_error)?;
        usage::alert_if_credits_low(self.store(), workspace).await?;
        // This replica's writer reads the debit now and recalls leases that no longer fit, so that no later call spends
        // what was taken back.
        self.registries
            .accounts
            .of(Payer::Workspace(workspace))
            .renew_soon();
        self.writer.catch_up_balances().await;
        Ok(balance)
    }
}
