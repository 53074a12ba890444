//! What one payer has spent and reserved, as far as this replica knows, and the limits on that.

use chrono::NaiveDate;

use super::amount::{Amount, Unit};
use super::payer::Bucket;
use super::spending_limit::{LimitUse, SpendingLimit};
use super::stored_total::StoredTotal;
use crate::config::{Budget, Money};

#[derive(Default)]
pub struct Spending {
    /// The sum of all top-ups. `None` for a payer that has no balance.
    pub credited: Option<Money>,
    pub budget: Budget,
    /// For calls in flight. It belongs to no bucket, because a call is charged to the day on which it ends.
    pub reserved: Amount,
    pub subtotals: Vec<Subtotal>,
}

/// Updates from the database change only `stored`, so they cannot undo a charge that has yet to be stored.
pub struct Subtotal {
    pub bucket: Bucket,
    pub charged_here: Amount,
    pub stored: StoredTotal,
}

impl Spending {
    pub fn subtotal(&mut self, bucket: Bucket) -> &mut Subtotal {
        let is_wanted = |subtotal: &Subtotal| subtotal.bucket == bucket;
        if let Some(index) = self.subtotals.iter().rposition(is_wanted) {
            return &mut self.subtotals[index];
        }
        if let Bucket::Day(day) = bucket {
            self.subtotals.retain(|old| !old.bucket.is_expired(day));
        }
        // There can be a great many accounts, and most have one subtotal.
        self.subtotals.reserve_exact(1);
        self.subtotals.push_mut(Subtotal {
            bucket,
            charged_here: Amount::ZERO,
            stored: StoredTotal::default(),
        })
    }

    pub fn is_limited(&self) -> bool {
        self.credited.is_some() || !self.budget.is_unlimited()
    }

    pub fn limits(&self) -> impl Iterator<Item = SpendingLimit> + use<> {
        SpendingLimit::of_budget(&self.budget).chain(self.credited.map(SpendingLimit::balance))
    }

    /// The part of `amount` whose unit has a limit.
    pub fn limited_part(&self, amount: Amount) -> Amount {
        let budget = &self.budget;
        let limits_money = self
            .credited
            .or(budget.cents_per_day)
            .or(budget.cents_per_month)
            .is_some();
        Amount::of_each(|unit| match unit {
            Unit::Money if limits_money => amount[unit],
            Unit::Calls if budget.limits_calls() => amount[unit],
            _ => 0,
        })
    }

    /// Counts what is reserved, and what was spent in the limit's period. `today` is called only if it has one.
    pub fn use_of(&self, limit: SpendingLimit, today: impl Fn() -> NaiveDate) -> LimitUse {
        let days = limit.period.map(|period| period.around(today()));
        let counts = |subtotal: &&Subtotal| match (&days, subtotal.bucket) {
            (Some(days), Bucket::Day(day)) => days.contains(&day),
            _ => true,
        };
        let counted = self.subtotals.iter().filter(counts);
        let spent: Amount = counted
            .map(|subtotal| subtotal.charged_here + subtotal.stored.spent_by_others)
            .sum();
        LimitUse {
            limit,
            used: (self.reserved + spent)[limit.unit],
            renews_on: days.map(|days| days.end),
        }
    }

    /// The first limit that `cost` does not fit, if `also_used` is taken from each as well.
    pub fn exceeded_by(
        &self,
        cost: Amount,
        also_used: Amount,
        today: impl Fn() -> NaiveDate,
    ) -> Option<LimitUse> {
        let exceeded = |limit: SpendingLimit| {
            let mut limit_use = self.use_of(limit, &today);
            limit_use.used += also_used[limit.unit];
            (cost[limit.unit] > limit_use.remaining().max(0)).then_some(limit_use)
        };
        if self.budget.is_unlimited() {
            return exceeded(SpendingLimit::balance(self.credited?));
        }
        self.limits().find_map(exceeded)
    }

    /// What the tightest limit of each unit leaves. Zero for a unit that has none.
    pub fn remaining(&self, today: NaiveDate) -> Amount {
        Amount::of_each(|unit| {
            let limits = self.limits().filter(|limit| limit.unit == unit);
            let remaining = limits.map(|limit| self.use_of(limit, || today).remaining());
            remaining.min().unwrap_or_default()
        })
    }

    /// What was charged here, and is not in the database yet.
    pub fn unstored(&self) -> Amount {
        let subtotals = self.subtotals.iter();
        subtotals
            .map(|subtotal| subtotal.charged_here - subtotal.stored.added_here)
            .sum()
    }
}
