//! The accounts of all payers. They outlive snapshots, which point straight at them.

use std::sync::Arc;

use dashmap::DashMap;

use super::account::{Account, Bucket, Payer};

#[derive(Default)]
pub struct Accounts(DashMap<Payer, Arc<Account>>);

impl Accounts {
    pub fn of(&self, payer: Payer) -> Arc<Account> {
        let new = || Arc::new(Account::new(payer));
        Arc::clone(&self.0.entry(payer).or_insert_with(new))
    }

    /// Forgets deleted agents once no budget could count their spending, so a restored agent goes on where it was.
    pub fn forget_unused(&self) {
        self.0
            .retain(|_, account| Arc::strong_count(account) > 1 || !account.is_empty());
    }

    /// Every subtotal that a limit could still count.
    pub(super) fn subtotals(&self) -> Vec<(Payer, Bucket)> {
        let mut subtotals = Vec::new();
        for entry in &self.0 {
            let buckets = entry.value().buckets().into_iter();
            subtotals.extend(buckets.map(|bucket| (*entry.key(), bucket)));
        }
        subtotals
    }
}
