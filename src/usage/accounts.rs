//! The accounts of all payers. They outlive snapshots, which point straight at them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dashmap::DashMap;
use foldhash::HashSet;
use parking_lot::Mutex;
use uuid::Uuid;

use super::account::{Account, RenewalQueue};
use super::payer::{Bucket, Payer};
use super::record::Row;
use super::totals::Debits;
use crate::config::{AgentId, Budget};

#[derive(Default)]
pub struct Accounts {
    by_payer: DashMap<Payer, Arc<Account>>,
    /// Those of [`Payer::Caller`] that are loaded.
    pub(super) callers: DashMap<Uuid, Arc<Account>>,
    /// The agents that have a budget. Other replicas must learn of their spending at once.
    budgeted: Mutex<HashSet<AgentId>>,
    /// An agent has been given a budget since this was last cleared.
    pub(super) has_new_budget: AtomicBool,
    pub renewals: Arc<RenewalQueue>,
}

impl Accounts {
    /// Notes whether the agent has a budget, and returns its account.
    pub fn register_agent(&self, agent: AgentId, budget: &Budget) -> Arc<Account> {
        let mut budgeted = self.budgeted.lock();
        if budget.is_unlimited() {
            budgeted.remove(&agent);
        } else if budgeted.insert(agent) {
            self.has_new_budget.store(true, Relaxed);
        }
        let account = self.of(Payer::Agent(agent));
        account.set_budget(budget);
        account
    }

    pub(super) fn budgeted_among(&self, rows: &[Row<'_>]) -> HashSet<AgentId> {
        let mut agents: HashSet<_> = rows.iter().map(|row| row.agent).collect();
        let budgeted = self.budgeted.lock();
        agents.retain(|agent| budgeted.contains(agent));
        agents
    }

    pub fn of(&self, payer: Payer) -> Arc<Account> {
        let new = || Arc::new(Account::new(payer, Arc::clone(&self.renewals)));
        Arc::clone(&self.by_payer.entry(payer).or_insert_with(new))
    }

    /// `None` if its account is not in memory.
    pub(super) fn find(&self, payer: Payer) -> Option<Arc<Account>> {
        match payer {
            Payer::Caller(id) => self.callers.get(&id).as_deref().cloned(),
            _ => self.by_payer.get(&payer).as_deref().cloned(),
        }
    }

    /// The accounts of workspaces and agents.
    pub(super) fn for_each_resident(&self, visit: impl Fn(&Account)) {
        self.by_payer.iter().for_each(|account| visit(&account));
    }

    pub(super) fn for_each(&self, visit: impl Fn(&Account)) {
        self.for_each_resident(&visit);
        self.callers.iter().for_each(|account| visit(&account));
    }

    /// Forgets deleted agents once no budget could count their spending, so a restored agent goes on where it was.
    pub fn forget_unused(&self) {
        self.by_payer.retain(|_, account| {
            Arc::strong_count(account) > 1 || !account.is_empty() || !account.retire()
        });
        let is_known = |agent: &AgentId| self.by_payer.contains_key(&Payer::Agent(*agent));
        self.budgeted.lock().retain(is_known);
    }

    /// Notes that this replica's `debits` are now in the database's totals.
    pub(super) fn record_stored(&self, debits: &Debits) {
        for (payer, bucket, debit) in debits.iter() {
            let account = match payer {
                Payer::Caller(_) => self.find(payer),
                _ => Some(self.of(payer)),
            };
            if let Some(account) = account {
                account.record_stored(bucket, debit);
            }
        }
    }

    /// Every subtotal that a limit could still count.
    pub(super) fn subtotals(&self) -> Vec<(Payer, Bucket)> {
        let mut subtotals = Vec::new();
        for entry in &self.by_payer {
            let buckets = entry.value().buckets().into_iter();
            subtotals.extend(buckets.map(|bucket| (*entry.key(), bucket)));
        }
        subtotals
    }
}
