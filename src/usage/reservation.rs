//! A call's cost, set aside from every spending limit that applies to it, or from none.

use std::sync::Arc;

use chrono::NaiveDate;

use super::account::{Account, Reserved};
use super::amount::Amount;
use super::lease::Shortfall;
use super::record::CALLER_BUDGET_SPENT;
use super::spending_limit::LimitUse;
use crate::config::{Budget, Money};
use crate::mcp::{Delivery, Failure, FailureCode};

#[derive(Default)]
pub struct CallerAccounts {
    /// What the user has spent through this agent.
    pub user: Option<Arc<Account>>,
    /// Only of a token that has a budget, which is this account's balance.
    pub token: Option<Arc<Account>>,
}

/// The accounts that pay for a call, and their budgets.
pub struct Payers<'a, 'b> {
    pub agent: &'a Account,
    pub workspace: &'a Account,
    pub caller: Option<&'a CallerAccounts>,
    pub budget: &'b Budget,
    pub user_budget: &'b Budget,
}

/// In the order in which they are asked. Every call asks in this order, so no two wait for each other.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Agent,
    Workspace,
    User,
    Token,
}

impl<'a> Payers<'a, '_> {
    pub fn limit_calls(&self) -> bool {
        let has_user = self.caller.is_some_and(|caller| caller.user.is_some());
        self.budget.limits_calls() || (has_user && self.user_budget.limits_calls())
    }

    fn roles(&self) -> &'static [Role] {
        match self.caller {
            None => &[Role::Agent, Role::Workspace],
            Some(_) => &[Role::Agent, Role::Workspace, Role::User, Role::Token],
        }
    }

    /// The account in `role`, its budget, and what it has to reserve of `cost`. `None` if that is nothing.
    fn share(&self, role: Role, cost: Amount) -> Option<(&'a Account, &Budget, Amount)> {
        let (account, budget, part) = match role {
            Role::Agent => (self.agent, self.budget, cost),
            Role::Workspace => (
                self.workspace,
                &Budget::UNLIMITED,
                Amount::new(cost.money(), 0),
            ),
            Role::User => (self.caller?.user.as_deref()?, self.user_budget, cost),
            Role::Token => (self.caller?.token.as_deref()?, &Budget::UNLIMITED, cost),
        };
        (!part.is_zero()).then_some((account, budget, part))
    }
}

/// What has not been charged of it is released when it is dropped.
#[derive(Default)]
pub struct Reservation<'a> {
    cost: Amount,
    /// By [`Role`].
    parts: [Option<Reserved<&'a Account>>; 4],
}

impl<'a> Reservation<'a> {
    /// `None` if this replica has to lease more first.
    pub fn try_take(cost: Amount, payers: &Payers<'a, '_>) -> Result<Option<Self>, Failure> {
        let mut reservation = Self {
            cost,
            ..Self::default()
        };
        for &role in payers.roles() {
            if let Some((account, budget, part)) = payers.share(role, cost) {
                let reserved = Reserved::try_take(account, part, budget);
                match reserved.map_err(|shortfall| failure(shortfall, role, cost))? {
                    None => return Ok(None),
                    reserved => reservation.parts[role as usize] = reserved,
                }
            }
        }
        Ok(Some(reservation))
    }

    /// Like [`Reservation::try_take`], but waits for larger leases.
    pub async fn take(cost: Amount, payers: &Payers<'a, '_>) -> Result<Self, Failure> {
        let mut reservation = Self {
            cost,
            ..Self::default()
        };
        for &role in payers.roles() {
            if let Some((account, budget, part)) = payers.share(role, cost) {
                let reserved = Reserved::take(account, part, budget).await;
                let reserved = reserved.map_err(|shortfall| failure(shortfall, role, cost))?;
                reservation.parts[role as usize] = Some(reserved);
            }
        }
        Ok(reservation)
    }

    /// Only a success is paid for. A failure counts as a call if it was sent.
    pub fn due_after(&self, failure: Option<&Failure>) -> Amount {
        match failure {
            None => self.cost,
            Some(failure) if failure.delivery == Delivery::NotSent => Amount::ZERO,
            Some(_) => Amount::new(Money::ZERO, self.cost.calls()),
        }
    }

    /// `day` is that of the call's usage row.
    pub fn charge(mut self, amount: Amount, day: NaiveDate) {
        for part in self.parts.iter_mut().flatten() {
            part.charge(amount, day);
        }
    }
}

#[cold]
fn failure(shortfall: Shortfall, role: Role, cost: Amount) -> Failure {
    let price = cost.money();
    let exceeded = |limit: LimitUse| match role {
        Role::Agent | Role::Workspace => limit.into_failure(price),
        Role::User => limit.into_failure(price).logged_as(CALLER_BUDGET_SPENT),
        Role::Token => token_budget_spent(price, Money(limit.remaining().max(0))),
    };
    match shortfall {
        Shortfall::Exceeded(limit) => exceeded(limit),
        Shortfall::Stranded(limit) => {
            let mut failure = exceeded(limit);
            failure.message.push_str(". More is held by a replica of toolgate that has vanished, which the operator can release");
            failure
        }
        Shortfall::Unavailable => lease_unavailable(),
    }
}

pub(super) fn lease_unavailable() -> Failure {
    let message = "this replica has spent its part of a balance or a budget, and cannot lease more now; nothing was run. Try again";
    Failure::new(FailureCode::Unavailable, message).loggable()
}

fn token_budget_spent(price: Money, left: Money) -> Failure {
    let message = format!(
        "this call costs {price} cents, and {left} are left of your token's budget, which is not renewed"
    );
    Failure::new(FailureCode::BudgetExceeded, message).logged_as(CALLER_BUDGET_SPENT)
}
