//! A call's price, set aside from every spending limit that applies to it, or from none.

use chrono::NaiveDate;

use super::account::{Account, Reserved};
use crate::config::{Budget, Money};
use crate::mcp::Failure;

/// It is released when dropped, unless it was charged.
pub struct Reservation<'a> {
    agent: Reserved<'a>,
    workspace: Reserved<'a>,
}

impl<'a> Reservation<'a> {
    pub fn take(
        price: Money,
        agent: &'a Account,
        budget: &Budget,
        workspace: &'a Account,
    ) -> Result<Self, Failure> {
        let reserve = |account: &'a Account, budget| {
            let reserved = account.reserve(price, budget);
            reserved.map_err(|exceeded| exceeded.into_failure(price))
        };
        let agent = reserve(agent, budget)?;
        let workspace = reserve(workspace, &Budget::UNLIMITED)?;
        Ok(Self { agent, workspace })
    }

    pub fn price(&self) -> Money {
        self.workspace.price()
    }

    /// `day` is that of the call's usage row.
    pub fn charge(self, day: NaiveDate) {
        self.agent.charge(day);
        self.workspace.charge(day);
    }
}
