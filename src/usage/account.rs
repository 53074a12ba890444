//! One payer's spending and lease, in memory. A cost is reserved before its call runs, so no spending limit is passed.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use chrono::{DateTime, NaiveDate, Utc};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::amount::Amount;
use super::lease::{Lease, OtherLeases, Renewal, Shortfall, Waiter};
use super::payer::{Bucket, Payer};
use super::spending::Spending;
use super::spending_limit::{BudgetStatus, SpendingLimit};
use crate::config::{Budget, Money};

/// Longer than a replica that has vanished still counts as live.
const MAX_LEASE_WAIT: Duration = Duration::from_secs(8);

/// The payers whose leases the writer is to renew.
#[derive(Default)]
pub struct RenewalQueue {
    pub(super) payers: Mutex<VecDeque<Payer>>,
    pub notify: Notify,
}

pub struct Account {
    pub(super) payer: Payer,
    renewals: Arc<RenewalQueue>,
    state: Mutex<State>,
    /// A call has used it without keeping a reference, as a rule's `up_to` does, since the idle accounts were last dropped.
    pub is_recent: AtomicBool,
}

#[derive(Default)]
struct State {
    spending: Spending,
    lease: Lease,
}

impl Account {
    pub(super) fn new(payer: Payer, renewals: Arc<RenewalQueue>) -> Self {
        let mut state = State::default();
        if let Payer::Workspace(_) = payer {
            state.spending.credited = Some(Money::ZERO);
        }
        Self {
            is_recent: AtomicBool::default(),
            payer,
            renewals,
            state: Mutex::new(state),
        }
    }

    /// Sets `cost` aside if it fits `budget` and the payer's balance, and returns the version of the lease that it is from.
    /// `None` if this replica has to lease more first.
    fn set_aside(
        &self,
        today: impl Fn() -> NaiveDate,
        cost: Amount,
        budget: &Budget,
    ) -> Result<Option<u32>, Shortfall> {
        // The clock is read under the lock, so no call can have been charged to a later day than this one sees.
        let state = &mut *self.state.lock();
        self.set_budget_in(state, budget);
        if state.spending.is_limited() {
            if let Some(limit) = state.spending.exceeded_by(cost, Amount::ZERO, today) {
                return Err(Shortfall::Exceeded(limit));
            }
            let leased = state.spending.limited_part(cost);
            if !state.lease.spare.covers(leased) {
                return Ok(None);
            }
            state.lease.spare -= leased;
            state.lease.is_idle = false;
            if !state.lease.spare.covers(state.lease.low_water_mark) {
                self.ask_for_renewal(state);
            }
        }
        state.spending.reserved += cost;
        Ok(Some(state.lease.version))
    }

    fn wait_for_lease(&self, cost: Amount) -> oneshot::Receiver<Result<(), Shortfall>> {
        let (outcome, receiver) = oneshot::channel();
        let state = &mut *self.state.lock();
        state.lease.is_idle = false;
        state.lease.waiters.push(Waiter {
            cost,
            recalled_at: None,
            outcome,
        });
        self.enqueue(state);
        self.renewals.notify.notify_one();
        receiver
    }

    /// Negative if a top-up was corrected after it had been spent.
    pub fn balance(&self) -> Money {
        let spending = &self.state.lock().spending;
        let balance = SpendingLimit::balance(spending.credited.unwrap_or_default());
        Money(spending.use_of(balance, today).remaining())
    }

    pub fn budget_statuses(&self, budget: &Budget) -> Vec<BudgetStatus> {
        let spending = &self.state.lock().spending;
        let status = |limit| spending.use_of(limit, today).status();
        SpendingLimit::of_budget(budget)
            .filter_map(status)
            .collect()
    }

    pub(super) fn set_budget(&self, budget: &Budget) {
        self.set_budget_in(&mut self.state.lock(), budget);
    }

    /// What was leased under another budget may not fit this one.
    fn set_budget_in(&self, state: &mut State, budget: &Budget) {
        if state.spending.budget != *budget {
            state.spending.budget = *budget;
            state.lease.is_idle = false;
            state.lease.void();
            self.ask_for_renewal(state);
        }
    }

    /// The sum of top-ups only grows, so its updates may arrive in any order.
    pub fn record_credited(&self, total: Money) {
        let state = &mut *self.state.lock();
        if state.spending.credited < Some(total) {
            state.spending.credited = Some(total);
            self.ask_for_renewal(state);
        }
    }

    /// Takes in a subtotal as the database has it, and gives what the database turns out to have lost. That stays spent.
    ///
    /// Only the writer calls this and [`Account::record_stored`], and never while it is unknown whether a batch was stored.
    pub(super) fn record_total(&self, bucket: Bucket, total: Amount) -> Money {
        let spending = &mut self.state.lock().spending;
        let change = spending.subtotal(bucket).stored.update(total);
        (Amount::ZERO - change).at_least_zero().money()
    }

    /// Notes that this replica has added `debit` to a subtotal in the database.
    pub(super) fn record_stored(&self, bucket: Bucket, debit: Amount) {
        self.state
            .lock()
            .spending
            .subtotal(bucket)
            .stored
            .add_own(debit);
    }

    /// The buckets that a limit could still count.
    pub(super) fn buckets(&self) -> Vec<Bucket> {
        let today = today();
        let spending = &self.state.lock().spending;
        let buckets = spending.subtotals.iter().map(|subtotal| subtotal.bucket);
        buckets.filter(|bucket| !bucket.is_expired(today)).collect()
    }

    /// Whether a new account would be no different.
    pub(super) fn is_empty(&self) -> bool {
        let has_balance = self.state.lock().spending.credited.is_some();
        !has_balance && self.buckets().is_empty()
    }

    /// For an account that nobody uses. Returns whether it can be dropped: the database has all of its charges, and no lease.
    pub(super) fn retire(&self) -> bool {
        let state = &mut *self.state.lock();
        if !Amount::ZERO.covers(state.spending.unstored()) {
            return false;
        }
        state.lease.is_idle = true;
        if state.lease.has_row {
            self.enqueue(state);
        }
        !state.lease.has_row && !state.lease.is_due
    }

    /// Has its lease renewed, if it has or needs one.
    pub fn renew_soon(&self) {
        self.ask_for_renewal(&mut self.state.lock());
    }

    /// For a replica whose leases the database has lost.
    pub(super) fn forget_lease(&self) {
        self.state.lock().lease.void();
    }

    fn ask_for_renewal(&self, state: &mut State) {
        if !state.lease.is_due && (state.lease.has_row || state.spending.is_limited()) {
            self.enqueue(state);
            self.renewals.notify.notify_one();
        }
    }

    fn enqueue(&self, state: &mut State) {
        if !state.lease.is_due {
            state.lease.is_due = true;
            self.renewals.payers.lock().push_back(self.payer);
        }
    }

    /// For an account that has been taken from the queue, and whose totals were read together with `others`.
    pub(super) fn begin_renewal(
        &self,
        others: OtherLeases,
        replicas: u32,
        now: DateTime<Utc>,
    ) -> Renewal {
        let state = &mut *self.state.lock();
        state.lease.is_due = false;
        state.lease.renew(&state.spending, others, replicas, now)
    }

    /// For a renewal that has been committed.
    pub(super) fn end_renewal(&self, renewal: Renewal) {
        let state = &mut *self.state.lock();
        state.lease.has_row = renewal.total.is_some();
        if state.lease.version == renewal.version {
            state.lease.spare += renewal.added;
        }
        for waiter in renewal.served {
            let _ = waiter.outcome.send(Ok(()));
        }
        if !state.lease.waiters.is_empty() {
            self.enqueue(state);
        }
    }

    /// For an account that has been taken from the queue, and whose renewal has failed. It is tried again later.
    pub(super) fn fail_renewal(&self) {
        let state = &mut *self.state.lock();
        state.lease.waiters.clear();
        state.lease.is_due = false;
        self.enqueue(state);
    }
}

fn today() -> NaiveDate {
    Utc::now().date_naive()
}

/// A cost that is set aside in one account. What has not been charged of it is released when this is dropped.
pub struct Reserved<A: Deref<Target = Account>> {
    account: A,
    cost: Amount,
    lease_version: u32,
}

impl<A: Deref<Target = Account> + Clone> Reserved<A> {
    /// `None` if this replica has to lease more first.
    pub fn try_take(account: A, cost: Amount, budget: &Budget) -> Result<Option<Self>, Shortfall> {
        Self::try_take_on(today, account, cost, budget)
    }

    fn try_take_on(
        today: impl Fn() -> NaiveDate,
        account: A,
        cost: Amount,
        budget: &Budget,
    ) -> Result<Option<Self>, Shortfall> {
        let lease_version = account.set_aside(today, cost, budget)?;
        Ok(lease_version.map(|lease_version| Self {
            account,
            cost,
            lease_version,
        }))
    }

    /// Like [`Reserved::try_take`], but waits for a larger lease.
    pub async fn take(account: A, cost: Amount, budget: &Budget) -> Result<Self, Shortfall> {
        let deadline = tokio::time::Instant::now() + MAX_LEASE_WAIT;
        loop {
            if let Some(reserved) = Self::try_take(account.clone(), cost, budget)? {
                return Ok(reserved);
            }
            match tokio::time::timeout_at(deadline, account.wait_for_lease(cost)).await {
                Ok(Ok(outcome)) => outcome?,
                _ => return Err(Shortfall::Unavailable),
            }
        }
    }

    /// Charges at most what is reserved. `day` is that of the call's usage row.
    pub fn charge(&mut self, amount: Amount, day: NaiveDate) {
        let amount = amount.min(self.cost);
        if amount.is_zero() {
            return;
        }
        let bucket = self.account.payer.bucket(day);
        let spending = &mut self.account.state.lock().spending;
        spending.reserved -= amount;
        spending.subtotal(bucket).charged_here += amount;
        self.cost -= amount;
    }
}

impl<A: Deref<Target = Account>> Drop for Reserved<A> {
    fn drop(&mut self) {
        if !self.cost.is_zero() {
            let state = &mut *self.account.state.lock();
            state.spending.reserved -= self.cost;
            if state.lease.version == self.lease_version {
                state.lease.spare += state.spending.limited_part(self.cost);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::config::{AgentId, WorkspaceId};

    const BUDGET: Budget = Budget {
        cents_per_day: Some(Money(10)),
        cents_per_month: Some(Money(25)),
        ..Budget::UNLIMITED
    };

    fn day(text: &str) -> NaiveDate {
        text.parse().unwrap()
    }

    fn money(units: i64) -> Amount {
        Amount::new(Money(units), 0)
    }

    /// Its lease is no limit.
    fn account(payer: Payer, budget: &Budget) -> Account {
        let account = Account::new(payer, Arc::default());
        account.set_budget(budget);
        account.state.lock().lease.spare = money(1_000);
        account
    }

    fn agent() -> Account {
        account(Payer::Agent(AgentId(Uuid::nil())), &BUDGET)
    }

    fn reserve<'a>(account: &'a Account, on: &str, price: i64) -> Option<Reserved<&'a Account>> {
        Reserved::try_take_on(|| day(on), account, money(price), &BUDGET).ok()?
    }

    fn highest_price(account: &Account, on: &str) -> i64 {
        let fits = |price: &i64| reserve(account, on, *price).is_some();
        (0..100).take_while(fits).last().unwrap()
    }

    #[test]
    fn a_day_and_a_month_each_start_afresh() {
        let account = agent();
        for (on, left) in [
            ("2028-02-01", 10),
            ("2028-02-28", 10),
            ("2028-02-29", 5),
            ("2028-03-01", 10),
        ] {
            assert_eq!(highest_price(&account, on), left, "{on}");
            reserve(&account, on, left)
                .unwrap()
                .charge(money(left), day(on));
            assert_eq!(highest_price(&account, on), 0, "{on}");
        }
    }

    #[test]
    fn a_call_that_runs_past_midnight_counts_against_the_new_day() {
        let account = agent();
        let mut reserved = reserve(&account, "2027-01-01", 7).unwrap();
        assert_eq!(highest_price(&account, "2027-01-02"), 3);
        reserved.charge(money(7), day("2027-01-02"));
        drop(reserved);
        assert_eq!(highest_price(&account, "2027-01-02"), 3);
    }

    #[test]
    fn a_budget_counts_our_own_spending_once_and_learns_of_other_replicas() {
        let account = agent();
        let today = day("2027-01-01");
        reserve(&account, "2027-01-01", 3)
            .unwrap()
            .charge(money(3), today);
        account.record_stored(Bucket::Day(today), money(3));
        account.record_total(Bucket::Day(today), money(3 + 2));
        assert_eq!(highest_price(&account, "2027-01-01"), 5);
    }

    #[test]
    fn a_balance_counts_our_own_spending_once_and_learns_of_other_replicas() {
        let account = account(
            Payer::Workspace(WorkspaceId(Uuid::nil())),
            &Budget::UNLIMITED,
        );
        let reserve = |price| {
            Reserved::try_take(&account, money(price), &Budget::UNLIMITED).map(Option::unwrap)
        };
        assert!(reserve(1).is_err());
        account.record_credited(Money(100));
        reserve(30).unwrap().charge(money(30), today());
        let reserved = reserve(50).unwrap();
        account.record_stored(Bucket::AllTime, money(30));
        account.record_total(Bucket::AllTime, money(30 + 15));
        account.record_credited(Money(90));
        assert_eq!(account.balance(), Money(5));
        assert!(reserve(6).is_err());
        drop(reserved);
        assert_eq!(account.balance(), Money(55));
    }

    #[test]
    fn a_lease_is_void_under_another_budget() {
        let lower = Budget {
            cents_per_day: Some(Money(9)),
            ..BUDGET
        };
        let account = agent();
        let in_flight = reserve(&account, "2027-01-01", 5).unwrap();
        assert!(
            Reserved::try_take(&account, money(1), &lower)
                .unwrap()
                .is_none()
        );
        drop(in_flight);
        assert!(
            Reserved::try_take(&account, money(1), &lower)
                .unwrap()
                .is_none()
        );
    }
}
