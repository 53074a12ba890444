//! What an agent may spend in a day and in a month.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::{Decode, Money, Reader};

const MAX_CALLS: u32 = 4_000_000_000;

/// What an agent may spend in a calendar day and month, in UTC.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "Money::amount_schema")]
    pub cents_per_day: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "Money::amount_schema")]
    pub cents_per_month: Option<Money>,
    /// Calls of any tool count, from the time that this is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_CALLS))]
    pub calls_per_day: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_CALLS))]
    pub calls_per_month: Option<u32>,
}

impl Budget {
    pub const UNLIMITED: Self = Self {
        cents_per_day: None,
        cents_per_month: None,
        calls_per_day: None,
        calls_per_month: None,
    };

    pub fn is_unlimited(&self) -> bool {
        *self == Self::UNLIMITED
    }

    pub fn limits_calls(&self) -> bool {
        self.calls_per_day.is_some() || self.calls_per_month.is_some()
    }
}

impl Decode for Budget {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            fields.refuse_empty("calls_per_day");
            fields.refuse_empty("calls_per_month");
            Some(Self {
                cents_per_day: fields.never_empty("cents_per_day"),
                cents_per_month: fields.never_empty("cents_per_month"),
                calls_per_day: fields.integer("calls_per_day", 0..=MAX_CALLS),
                calls_per_month: fields.integer("calls_per_month", 0..=MAX_CALLS),
            })
        })
    }
}
