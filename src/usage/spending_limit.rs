//! A spending limit: an amount that may be spent in a period. A workspace's balance is one, and so is each budget of an agent.

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;

use crate::config::{Budget, Money};
use crate::mcp::{Failure, FailureCode};

#[derive(Debug, Clone, Copy)]
pub struct SpendingLimit {
    pub amount: Money,
    /// `None` for a balance, which is never renewed.
    pub period: Option<Period>,
}

impl SpendingLimit {
    /// The month comes first, because it is the one to wait for when both are spent.
    pub fn of_budget(budget: &Budget) -> impl Iterator<Item = Self> + use<> {
        let amounts = [
            (Period::Month, budget.cents_per_month),
            (Period::Day, budget.cents_per_day),
        ];
        amounts.into_iter().filter_map(|(period, amount)| {
            Some(Self {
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

/// How much of one budget is spent.
#[derive(Debug, Serialize, JsonSchema)]
pub struct BudgetStatus {
    pub period: Period,
    pub limit_cents: Money,
    pub spent_cents: Money,
    pub remaining_cents: Money,
    pub resets_at: DateTime<Utc>,
}

impl BudgetStatus {
    /// For the period that contains `day`.
    pub fn new(period: Period, day: NaiveDate, limit: Money, spent: Money) -> Self {
        Self {
            period,
            limit_cents: limit,
            spent_cents: spent,
            remaining_cents: Money((limit.0 - spent.0).max(0)),
            resets_at: period.around(day).end.and_time(NaiveTime::MIN).and_utc(),
        }
    }
}

/// The limit that a price does not fit.
#[derive(Debug)]
pub enum LimitExceeded {
    Balance { available: Money },
    Budget(BudgetStatus),
}

impl LimitExceeded {
    pub fn into_failure(self, price: Money) -> Failure {
        match self {
            Self::Balance { available } => {
                let message = format!(
                    "this call costs {price} cents and the workspace has {available}; ask its owner to add credits"
                );
                Failure::new(FailureCode::InsufficientCredits, message)
            }
            Self::Budget(status) => {
                let message = format!(
                    "this call costs {price} cents, and {} are left of your budget of {} for the {}; \
                    it starts afresh on {} at 00:00 UTC, or its owner can raise it",
                    status.remaining_cents,
                    status.limit_cents,
                    status.period.name(),
                    status.resets_at.date_naive(),
                );
                Failure::new(FailureCode::BudgetExceeded, message)
                    .with("budget", serde_json::json!(status))
            }
        }
    }
}
