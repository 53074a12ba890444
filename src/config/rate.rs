//! The setting of a token bucket.

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::decode::number_text;
use super::{Decode, Reader};

const MAX: u32 = 1_000_000_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    /// May be a fraction, for a vendor's quota of a few calls a minute.
    per_second: Number,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    burst: Option<u32>,
}

impl RateLimit {
    pub fn of(per_second: u32) -> Self {
        Self {
            per_second: per_second.into(),
            burst: None,
        }
    }

    pub fn per_second(&self) -> f64 {
        self.per_second.as_f64().unwrap_or(1.0)
    }

    /// Two seconds' worth unless set.
    pub fn burst(&self) -> u32 {
        self.burst
            .unwrap_or((self.per_second() * 2.0).ceil() as u32)
    }
}

impl Decode for RateLimit {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            if !fields.has("per_second") {
                fields.fail::<()>("`per_second` is required");
            }
            let per_second = fields.with("per_second", |value, reader| {
                let in_range = |rate: &Number| {
                    rate.as_f64()
                        .is_some_and(|rate| (0.001..=MAX.into()).contains(&rate))
                };
                let rate = number_text(value)
                    .and_then(|text| text.parse().ok())
                    .filter(in_range);
                rate.or_else(|| reader.expected(&format!("a number from 0.001 to {MAX}"), value))
            });
            let burst = fields.integer("burst", 1..=MAX);
            let limit = Self {
                per_second: per_second?,
                burst,
            };
            // A bucket counts nanoseconds in 64 bits.
            if f64::from(limit.burst()) / limit.per_second() > f64::from(MAX) {
                return fields.fail("`burst` would take more than 30 years to refill at this rate");
            }
            Some(limit)
        })
    }
}
