//! A call's price, set aside from every limit that applies to it, or from none.

use chrono::NaiveDate;

use super::spending::{BudgetReservation, BudgetTracker};
use super::wallet::{CreditReservation, Wallet};
use crate::config::{Budget, Money};
use crate::mcp::{Failure, FailureCode};

/// It is given back when dropped, unless it was charged.
pub struct Reservation<'a> {
    credits: CreditReservation<'a>,
    budget: BudgetReservation<'a>,
}

impl<'a> Reservation<'a> {
    pub fn take(
        price: Money,
        wallet: &'a Wallet,
        spending: &'a BudgetTracker,
        budget: &Budget,
    ) -> Result<Self, Failure> {
        let budget = spending.reserve(price, budget)?;
        let credits = wallet.reserve(price).ok_or_else(|| {
            let available = wallet.available();
            let message = format!(
                "this call costs {price} cents and the workspace has {available}; ask its owner to add credits"
            );
            Failure::new(FailureCode::InsufficientCredits, message)
        })?;
        Ok(Self { credits, budget })
    }

    pub fn price(&self) -> Money {
        self.credits.price()
    }

    /// `day` is that of the call's usage row.
    pub fn charge(self, day: NaiveDate) {
        self.credits.spend();
        self.budget.spend(day);
    }
}
