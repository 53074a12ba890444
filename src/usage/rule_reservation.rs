//! What a call has set aside of a rule's `up_to`. That is a budget whose unit is the rule's own, kept as if it were money.

use std::sync::Arc;

use chrono::NaiveDate;
use uuid::Uuid;

use super::account::{Account, Reserved};
use super::amount::Amount;
use super::lease::Shortfall;
use super::record::RuleDebit;
use super::reservation::lease_unavailable;
use crate::config::{Budget, Money};
use crate::mcp::Failure;

/// It is released if it is dropped without being charged.
pub struct RuleReservation {
    pub debit: RuleDebit,
    reserved: Reserved<Arc<Account>>,
}

impl RuleReservation {
    /// `None` if `amount` does not fit `budget`.
    pub async fn take(
        account: Arc<Account>,
        payer: Uuid,
        amount: Money,
        budget: &Budget,
    ) -> Result<Option<Self>, Failure> {
        match Reserved::take(account, Amount::new(amount, 0), budget).await {
            Ok(reserved) => Ok(Some(Self {
                debit: RuleDebit { payer, amount },
                reserved,
            })),
            Err(Shortfall::Exceeded(_) | Shortfall::Stranded(_)) => Ok(None),
            Err(Shortfall::Unavailable) => Err(lease_unavailable()),
        }
    }

    /// `day` is that of the call's usage row.
    pub fn charge(mut self, day: NaiveDate) {
        self.reserved.charge(Amount::new(self.debit.amount, 0), day);
    }
}
