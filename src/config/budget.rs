//! What an agent may spend in a day and in a month.

use chrono::{Datelike, Days, Months, NaiveDate};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Decode, Money, Reader};

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cents_per_day: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cents_per_month: Option<Money>,
}

impl Budget {
    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    /// The month comes first: when both are spent, it is the one to wait for.
    pub fn limits(&self) -> impl Iterator<Item = (Period, Money)> + use<> {
        let limits = [
            (Period::Month, self.cents_per_month),
            (Period::Day, self.cents_per_day),
        ];
        limits
            .into_iter()
            .filter_map(|(period, limit)| Some((period, limit?)))
    }
}

impl Decode for Budget {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            Some(Self {
                cents_per_day: fields.never_empty("cents_per_day"),
                cents_per_month: fields.never_empty("cents_per_month"),
            })
        })
    }
}

/// A calendar day or month in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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

    /// The days of the one that holds `day`.
    pub fn around(self, day: NaiveDate) -> std::ops::Range<NaiveDate> {
        let first = day - Days::new(day.day0().into());
        match self {
            Self::Day => day..day + Days::new(1),
            Self::Month => first..first + Months::new(1),
        }
    }
}
