//! A spending limit: an amount that may be spent in a period. A workspace's balance is one, and so is each budget of an agent.

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;

use super::amount::Unit;
use crate::config::{Budget, Money};
use crate::mcp::{Failure, FailureCode};

#[derive(Debug, Clone, Copy)]
pub struct SpendingLimit {
    pub unit: Unit,
    pub amount: i64,
    /// `None` for a balance, which is never renewed.
    pub period: Option<Period>,
}

impl SpendingLimit {
    pub fn balance(credited: Money) -> Self {
        Self {
            unit: Unit::Money,
            amount: credited.0,
            period: None,
        }
    }

    /// The months come first, because they are the ones to wait for when a day is spent too.
    pub fn of_budget(budget: &Budget) -> impl Iterator<Item = Self> + use<> {
        let money = |amount: Option<Money>| amount.map(|amount| amount.0);
        let calls = |amount: Option<u32>| amount.map(i64::from);
        let amounts = [
            (Period::Month, Unit::Money, money(budget.cents_per_month)),
            (Period::Month, Unit::Calls, calls(budget.calls_per_month)),
            (Period::Day, Unit::Money, money(budget.cents_per_day)),
            (Period::Day, Unit::Calls, calls(budget.calls_per_day)),
        ];
        amounts.into_iter().filter_map(|(period, unit, amount)| {
            Some(Self {
                unit,
                amount: amount?,
                period: Some(period),
            })
        })
    }
}

/// A calendar day or month in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Day,
    Month,
}

impl Period {
    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }

    /// The days of the period that contains `day`.
    pub fn around(self, day: NaiveDate) -> std::ops::Range<NaiveDate> {
        match self {
            Self::Day => day..day + Days::new(1),
            Self::Month => {
                let first = day - Days::new(day.day0().into());
                first..first + Months::new(1)
            }
        }
    }
}

/// How much of a limit is used.
#[derive(Debug, Clone, Copy)]
pub struct LimitUse {
    pub limit: SpendingLimit,
    pub used: i64,
    /// `None` for a balance.
    pub renews_on: Option<NaiveDate>,
}

impl LimitUse {
    /// Negative if the limit has been lowered below what is spent.
    pub fn remaining(&self) -> i64 {
        self.limit.amount - self.used
    }

    /// `None` for a balance.
    pub fn status(&self) -> Option<BudgetStatus> {
        let period = self.limit.period?;
        let resets_at = self.renews_on?.and_time(NaiveTime::MIN).and_utc();
        let remaining = self.remaining().max(0);
        Some(match self.limit.unit {
            Unit::Money => BudgetStatus::Money {
                period,
                limit_cents: Money(self.limit.amount),
                spent_cents: Money(self.used),
                remaining_cents: Money(remaining),
                resets_at,
            },
            Unit::Calls => BudgetStatus::Calls {
                period,
                limit_calls: self.limit.amount,
                spent_calls: self.used,
                remaining_calls: remaining,
                resets_at,
            },
        })
    }

    /// For a call that costs `price`, and does not fit.
    pub fn into_failure(self, price: Money) -> Failure {
        let left = Money(self.remaining());
        let Some((period, renews_on)) = self.limit.period.zip(self.renews_on) else {
            let message = format!(
                "this call costs {price} cents and the workspace has {left}; ask its owner to add credits"
            );
            return Failure::new(FailureCode::InsufficientCredits, message);
        };
        let period = period.name();
        let limit = self.limit.amount;
        let cause = match self.limit.unit {
            Unit::Money => format!(
                "this call costs {price} cents, and {} are left of your budget of {} for the {period}",
                left.max(Money::ZERO),
                Money(limit)
            ),
            Unit::Calls => format!("your budget of {limit} calls for the {period} is used up"),
        };
        let message = format!(
            "{cause}; it starts afresh on {renews_on} at 00:00 UTC, or its owner can raise it"
        );
        Failure::new(FailureCode::BudgetExceeded, message)
            .with("budget", serde_json::json!(self.status()))
    }
}

/// How much of one budget is spent.
#[derive(Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum BudgetStatus {
    Money {
        period: Period,
        limit_cents: Money,
        spent_cents: Money,
        remaining_cents: Money,
        resets_at: DateTime<Utc>,
    },
    Calls {
        period: Period,
        limit_calls: i64,
        spent_calls: i64,
        remaining_calls: i64,
        resets_at: DateTime<Utc>,
    },
}
