//! The setting of a token bucket.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::decode::number_text;
use super::schema::config_object;
use super::{Decode, Reader};

const MIN_PER_SECOND: f64 = 0.001;
const MAX: u32 = 1_000_000_000;

/// A token bucket. A source's is shared by all replicas, and an agent's or a site's is for each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object)]
pub struct RateLimit {
    /// May be a fraction, for a vendor's quota of a few calls a minute.
    #[schemars(range(min = MIN_PER_SECOND, max = MAX))]
    per_second: Number,
    /// By default two seconds' worth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = MAX))]
    burst: Option<u32>,
}

impl RateLimit {
    pub fn of(per_second: u32) -> Self {
        Self {
            per_second: per_second.into(),
            burst: None,
        }
    }

    pub fn with_burst(self, burst: u32) -> Self {
        Self {
            burst: Some(burst),
            ..self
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
                        .is_some_and(|rate| (MIN_PER_SECOND..=MAX.into()).contains(&rate))
                };
                let rate = number_text(value)
                    .and_then(|text| text.parse().ok())
                    .filter(in_range);
                rate.or_else(|| {
                    reader.expected(&format!("a number from {MIN_PER_SECOND} to {MAX}"), value)
                })
            });
            let burst = fields.integer("burst", 1..=MAX);
            let limit = Self {
                per_second: per_second?,
                burst,
            };
            // The rate limiter counts nanoseconds in 64 bits.
            if f64::from(limit.burst()) / limit.per_second() > f64::from(MAX) {
                return fields.fail("`burst` would take more than 30 years to refill at this rate");
            }
            Some(limit)
        })
    }
}
