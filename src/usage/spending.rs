//! What each agent has spent, by day, in memory. A price is reserved before its call runs, so one replica never passes a budget.

use chrono::{Days, NaiveDate, NaiveTime, Utc};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::stored_total::StoredTotal;
use crate::config::{Budget, Money, Period};
use crate::mcp::{Failure, FailureCode};

#[derive(Default)]
pub struct BudgetTracker(Mutex<DailySpends>);

#[derive(Default)]
struct DailySpends {
    /// For calls in flight. It belongs to no day: a call is charged to the day on which it ends.
    reserved: i64,
    /// The last month's.
    days: Vec<DailySpend>,
}

/// News from the database changes only `stored`, so it never races with a call.
struct DailySpend {
    day: NaiveDate,
    by_us: i64,
    stored: StoredTotal,
}

impl DailySpends {
    fn of(&mut self, day: NaiveDate) -> &mut DailySpend {
        let place = self
            .days
            .iter()
            .rposition(|spend| spend.day == day)
            .unwrap_or_else(|| {
                self.days.retain(|spend| spend.day + Days::new(32) > day);
                self.days.push(DailySpend {
                    day,
                    by_us: 0,
                    stored: StoredTotal::default(),
                });
                self.days.len() - 1
            });
        &mut self.days[place]
    }

    fn statuses(&self, budget: &Budget, today: NaiveDate) -> impl Iterator<Item = BudgetStatus> {
        budget.limits().map(move |(period, limit)| {
            let days = period.around(today);
            let spends = self.days.iter().filter(|spend| days.contains(&spend.day));
            let spent = Money(
                self.reserved
                    + spends
                        .map(|spend| spend.by_us + spend.stored.spent_by_others)
                        .sum::<i64>(),
            );
            BudgetStatus {
                period,
                limit,
                spent,
                renews_on: days.end,
            }
        })
    }
}

/// Where an agent stands against one of its limits.
pub struct BudgetStatus {
    pub(super) period: Period,
    pub(super) limit: Money,
    pub(super) spent: Money,
    pub(super) renews_on: NaiveDate,
}

impl BudgetStatus {
    pub(super) fn left(&self) -> Money {
        Money((self.limit.0 - self.spent.0).max(0))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "period": self.period.name(),
            "limit_cents": self.limit,
            "spent_cents": self.spent,
            "remaining_cents": self.left(),
            "resets_at": self.renews_on.and_time(NaiveTime::MIN).and_utc(),
        })
    }

    fn refusal(&self, price: Money) -> Failure {
        let (left, limit, period, renews_on) =
            (self.left(), self.limit, self.period.name(), self.renews_on);
        let message = format!(
            "this call costs {price} cents, and {left} are left of your budget of {limit} for the {period}; \
            it starts afresh on {renews_on} at 00:00 UTC, or its owner can raise it"
        );
        Failure::new(FailureCode::BudgetExceeded, message).with("budget", self.to_json())
    }
}

impl BudgetTracker {
    /// A free call is never refused.
    pub fn reserve(&self, price: Money, budget: &Budget) -> Result<BudgetReservation<'_>, Failure> {
        self.reserve_on(|| Utc::now().date_naive(), price, budget)
    }

    fn reserve_on(
        &self,
        today: impl FnOnce() -> NaiveDate,
        price: Money,
        budget: &Budget,
    ) -> Result<BudgetReservation<'_>, Failure> {
        if !price.is_zero() {
            // The clock is read under the lock, so that no call can have been charged to a later day than this one sees.
            let mut spends = self.0.lock();
            if !budget.is_unlimited()
                && let Some(short) = spends
                    .statuses(budget, today())
                    .find(|standing| standing.left() < price)
            {
                return Err(short.refusal(price));
            }
            spends.reserved += price.0;
        }
        Ok(BudgetReservation {
            spending: self,
            price,
        })
    }

    pub fn statuses(&self, budget: &Budget) -> Vec<BudgetStatus> {
        self.0
            .lock()
            .statuses(budget, Utc::now().date_naive())
            .collect()
    }

    /// Only the writer calls this and [`BudgetTracker::record_stored`], and never while a batch's fate is unknown.
    pub(super) fn record_total(&self, day: NaiveDate, total: Money) {
        self.0.lock().of(day).stored.update(total.0);
    }

    pub(super) fn record_stored(&self, day: NaiveDate, debit: Money) {
        self.0.lock().of(day).stored.add_own(debit.0);
    }

    /// Those that a budget could still count.
    pub(super) fn days(&self) -> Vec<NaiveDate> {
        let oldest = Utc::now().date_naive() - Days::new(31);
        self.0
            .lock()
            .days
            .iter()
            .map(|spend| spend.day)
            .filter(|day| *day >= oldest)
            .collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.days().is_empty()
    }
}

/// Lets go of the price when dropped, unless it was spent.
pub struct BudgetReservation<'a> {
    spending: &'a BudgetTracker,
    price: Money,
}

impl BudgetReservation<'_> {
    /// `day` is that of the call's usage row.
    pub fn spend(mut self, day: NaiveDate) {
        let price = std::mem::take(&mut self.price).0;
        if price > 0 {
            let mut spends = self.spending.0.lock();
            spends.reserved -= price;
            spends.of(day).by_us += price;
        }
    }
}

impl Drop for BudgetReservation<'_> {
    fn drop(&mut self) {
        if !self.price.is_zero() {
            self.spending.0.lock().reserved -= self.price.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget {
        cents_per_day: Some(Money(10)),
        cents_per_month: Some(Money(25)),
    };

    fn day(text: &str) -> NaiveDate {
        text.parse().unwrap()
    }

    fn room(spending: &BudgetTracker, on: &str) -> i64 {
        (0..100)
            .take_while(|price| {
                spending
                    .reserve_on(|| day(on), Money(*price), &BUDGET)
                    .is_ok()
            })
            .last()
            .unwrap()
    }

    #[test]
    fn a_day_and_a_month_each_start_afresh() {
        let spending = BudgetTracker::default();
        for (on, left) in [
            ("2028-02-01", 10),
            ("2028-02-28", 10),
            ("2028-02-29", 5),
            ("2028-03-01", 10),
        ] {
            assert_eq!(room(&spending, on), left, "{on}");
            spending
                .reserve_on(|| day(on), Money(left), &BUDGET)
                .unwrap()
                .spend(day(on));
            assert_eq!(room(&spending, on), 0, "{on}");
        }
    }

    #[test]
    fn a_call_that_runs_past_midnight_counts_against_the_new_day() {
        let spending = BudgetTracker::default();
        let reserved = spending
            .reserve_on(|| day("2027-01-01"), Money(7), &BUDGET)
            .unwrap();
        assert_eq!(room(&spending, "2027-01-02"), 3);
        reserved.spend(day("2027-01-02"));
        assert_eq!(room(&spending, "2027-01-02"), 3);
    }

    #[test]
    fn our_own_spending_is_counted_once_and_others_is_learned() {
        let (spending, today) = (BudgetTracker::default(), day("2027-01-01"));
        spending
            .reserve_on(|| today, Money(3), &BUDGET)
            .unwrap()
            .spend(today);
        spending.record_stored(today, Money(3));
        spending.record_total(today, Money(3 + 2));
        assert_eq!(room(&spending, "2027-01-01"), 5);
    }
}
