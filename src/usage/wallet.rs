//! Balances in memory. A price is taken out before its call runs, so one replica never spends more than there is.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use chrono::NaiveDate;
use dashmap::DashMap;
use parking_lot::Mutex;

use super::BudgetTracker;
use super::stored_total::StoredTotal;
use crate::config::{AgentId, Money, WorkspaceId};

/// Outlives snapshots, which point straight at its wallets.
#[derive(Default)]
pub struct Wallets {
    workspaces: DashMap<WorkspaceId, Arc<Wallet>>,
    agents: DashMap<AgentId, Arc<BudgetTracker>>,
}

impl Wallets {
    pub fn of(&self, workspace: WorkspaceId) -> Arc<Wallet> {
        Arc::clone(&self.workspaces.entry(workspace).or_default())
    }

    pub fn spending_of(&self, agent: AgentId) -> Arc<BudgetTracker> {
        Arc::clone(&self.agents.entry(agent).or_default())
    }

    /// Forgets deleted agents, but not before their budgets would have: a restored one goes on where it was.
    pub fn forget_idle(&self) {
        self.agents
            .retain(|_, spending| Arc::strong_count(spending) > 1 || !spending.is_idle());
    }

    pub(super) fn workspaces(&self) -> Vec<WorkspaceId> {
        self.workspaces.iter().map(|entry| *entry.key()).collect()
    }

    /// Each agent with each recent day on which it is known to have spent.
    pub(super) fn spending_days(&self) -> Vec<(AgentId, NaiveDate)> {
        let days = |agent: AgentId, spending: &BudgetTracker| {
            spending.days().into_iter().map(move |day| (agent, day))
        };
        self.agents
            .iter()
            .flat_map(|entry| days(*entry.key(), entry.value()))
            .collect()
    }
}

/// `available` is what was credited, less what others spent, less what this run spent or holds. News from the
/// database moves it by differences only, so it never races with a reservation.
#[derive(Default)]
pub struct Wallet {
    available: AtomicI64,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    credited: i64,
    spent: StoredTotal,
}

impl Wallet {
    /// A free call is never refused, even when other replicas have overdrawn the balance.
    pub fn reserve(&self, price: Money) -> Option<CreditReservation<'_>> {
        if !price.is_zero() {
            self.available
                .fetch_update(Relaxed, Relaxed, |available| {
                    (available >= price.0).then(|| available - price.0)
                })
                .ok()?;
        }
        Some(CreditReservation {
            wallet: self,
            price,
        })
    }

    pub fn available(&self) -> Money {
        Money(self.available.load(Relaxed))
    }

    /// The total only grows, so news of it may come in any order.
    pub fn record_credited(&self, total: Money) {
        let mut totals = self.totals.lock();
        let added = (total.0 - totals.credited).max(0);
        totals.credited += added;
        self.available.fetch_add(added, Relaxed);
    }

    /// Only the writer calls this and [`Wallet::record_stored`], and never while a batch's fate is unknown.
    ///
    /// Gives what the database turns out to have lost. That stays spent.
    pub(super) fn record_spent(&self, total: Money) -> Money {
        let change = self.totals.lock().spent.update(total.0);
        self.available.fetch_sub(change.max(0), Relaxed);
        Money((-change).max(0))
    }

    pub(super) fn record_stored(&self, debit: Money) {
        self.totals.lock().spent.add_own(debit.0);
    }
}

/// Gives the price back when dropped, unless it was spent.
pub struct CreditReservation<'a> {
    wallet: &'a Wallet,
    price: Money,
}

impl CreditReservation<'_> {
    pub fn price(&self) -> Money {
        self.price
    }

    pub fn spend(mut self) {
        self.price = Money::ZERO;
    }
}

impl Drop for CreditReservation<'_> {
    fn drop(&mut self) {
        if !self.price.is_zero() {
            self.wallet.available.fetch_add(self.price.0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_spending_is_counted_once_and_others_is_learned() {
        let wallet = Wallet::default();
        wallet.record_credited(Money(100));
        wallet.reserve(Money(30)).unwrap().spend();
        let held = wallet.reserve(Money(50)).unwrap();
        wallet.record_stored(Money(30));
        wallet.record_spent(Money(30 + 15));
        wallet.record_credited(Money(90));
        assert_eq!(wallet.available(), Money(5));
        assert!(wallet.reserve(Money(6)).is_none());
        drop(held);
        assert_eq!(wallet.available(), Money(55));
    }
}
