//! What an agent may spend in a day and in a month.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schema::config_object;
use super::{Decode, Money, Reader};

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
}

impl Budget {
    pub const UNLIMITED: Self = Self {
        cents_per_day: None,
        cents_per_month: None,
    };

    pub fn is_unlimited(&self) -> bool {
        *self == Self::UNLIMITED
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
