//! Balances in memory. A price is taken out before its call runs, so one replica never spends more than there is.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use dashmap::DashMap;
use parking_lot::Mutex;

use super::Spending;
use crate::config::{AgentId, Cents, WorkspaceId};

/// Outlives snapshots, which point straight at its wallets.
#[derive(Default)]
pub struct Wallets {
    workspaces: DashMap<WorkspaceId, Arc<Wallet>>,
    agents: DashMap<AgentId, Arc<Spending>>,
}

impl Wallets {
    pub fn of(&self, workspace: WorkspaceId) -> Arc<Wallet> {
        Arc::clone(&self.workspaces.entry(workspace).or_default())
    }

    pub fn spending_of(&self, agent: AgentId) -> Arc<Spending> {
        Arc::clone(&self.agents.entry(agent).or_default())
    }

    pub fn forget(&self, agent: AgentId) {
        self.agents.remove(&agent);
    }
}

/// `available` is what was credited, less what others spent, less what this run spent or holds. News from the
/// database moves it by differences only, so it never races with a reservation.
#[derive(Default)]
pub struct Wallet {
    available: AtomicI64,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    credited: i64,
    /// By other replicas and earlier runs.
    spent_by_others: i64,
    /// The part of the database's total that this run put there.
    stored_by_us: i64,
}

impl Wallet {
    /// A free call is never refused, even when other replicas have overdrawn the balance.
    pub fn reserve(&self, price: Cents) -> Option<Reservation<'_>> {
        if !price.is_zero() {
            self.available
                .fetch_update(Relaxed, Relaxed, |available| (available >= price.0).then(|| available - price.0))
                .ok()?;
        }
        Some(Reservation { wallet: self, price })
    }

    pub fn available(&self) -> Cents {
        Cents(self.available.load(Relaxed))
    }

    /// The total only grows, so news of it may come in any order.
    pub fn note_credited(&self, total: Cents) {
        let mut books = self.books.lock();
        let added = (total.0 - books.credited).max(0);
        books.credited += added;
        self.available.fetch_add(added, Relaxed);
    }

    /// Only the writer calls this and [`Wallet::note_stored`], and never while a batch's fate is unknown.
    pub(super) fn note_spent(&self, total: Cents) {
        let mut books = self.books.lock();
        let by_others = total.0 - books.stored_by_us;
        self.available.fetch_sub(by_others - std::mem::replace(&mut books.spent_by_others, by_others), Relaxed);
    }

    pub(super) fn note_stored(&self, debit: Cents) {
        self.books.lock().stored_by_us += debit.0;
    }
}

/// Gives the price back when dropped, unless it was spent.
pub struct Reservation<'a> {
    wallet: &'a Wallet,
    price: Cents,
}

impl Reservation<'_> {
    pub fn price(&self) -> Cents {
        self.price
    }

    pub fn spend(mut self) {
        self.price = Cents::ZERO;
    }
}

impl Drop for Reservation<'_> {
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
        wallet.note_credited(Cents(100));
        wallet.reserve(Cents(30)).unwrap().spend();
        let held = wallet.reserve(Cents(50)).unwrap();
        wallet.note_stored(Cents(30));
        wallet.note_spent(Cents(30 + 15));
        wallet.note_credited(Cents(90));
        assert_eq!(wallet.available(), Cents(5));
        assert!(wallet.reserve(Cents(6)).is_none());
        drop(held);
        assert_eq!(wallet.available(), Cents(55));
    }
}
