//! Money: cents with four decimals, stored as an integer.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Number, Value};

use super::decode::number_text;
use super::{Decode, Reader};

/// Ten-thousandths of a cent.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub i64);

impl Money {
    pub const ZERO: Self = Self(0);
    pub const SCALE: i64 = 10_000;
    /// The largest price or top-up: ten billion dollars.
    pub const MAX: Self = Self(1_000_000_000_000 * Self::SCALE);

    /// An amount from zero to [`Money::MAX`] with at most four decimals, in any spelling of a JSON number.
    pub fn parse(text: &str) -> Option<Self> {
        Self::nearest(text)
            .filter(|(_, is_exact)| *is_exact)
            .map(|(amount, _)| amount)
    }

    /// Like [`Money::parse`], but rounds extra decimals. Also returns whether the amount is exact.
    pub fn nearest(text: &str) -> Option<(Self, bool)> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let fraction = fraction.trim_end_matches('0');
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let shift = exponent.parse::<i16>().ok()? as isize + 4 - fraction.len() as isize;
        let power = 10_u128.saturating_pow(shift.unsigned_abs().try_into().ok()?);
        let (units, rest) = if shift < 0 {
            (digits / power, digits % power)
        } else {
            (digits.checked_mul(power)?, 0)
        };
        let rounds_up = rest > 0 && rest >= power / 2;
        let rounded = units + u128::from(rounds_up);
        let amount = Self(rounded.try_into().ok()?);
        (amount <= Self::MAX).then_some((amount, rest == 0))
    }

    pub fn is_zero(&self) -> bool {
        self.0 == 0
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.0 < 0 { "-" } else { "" };
        let whole = (self.0 / Self::SCALE).abs();
        let fraction = (self.0 % Self::SCALE).abs();
        let text = format!("{sign}{whole}.{fraction:04}");
        f.write_str(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_string()
            .parse::<Number>()
            .map_err(ser::Error::custom)?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(Number::deserialize(deserializer)?.as_str())
            .ok_or_else(|| de::Error::custom("not cents"))
    }
}

impl JsonSchema for Money {
    fn schema_name() -> Cow<'static, str> {
        "Cents".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "number", "description": "An amount in cents, with at most four decimals."})
    }
}

impl Money {
    /// The schema of an amount that a person writes, which, unlike a balance, cannot be negative.
    pub fn amount_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Self::json_schema(generator);
        schema.insert("minimum".into(), 0.into());
        schema.insert("maximum".into(), (Self::MAX.0 / Self::SCALE).into());
        schema
    }
}

impl Decode for Money {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        number_text(value).and_then(Self::parse).or_else(|| {
            reader.expected(
                "an amount of cents from 0 to 1e12, with at most four decimals",
                value,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_exact() {
        for (text, units, shown) in [
            ("2", 20_000, "2"),
            ("0.0001", 1, "0.0001"),
            ("1e-4", 1, "0.0001"),
            ("100.50000", 1_005_000, "100.5"),
        ] {
            assert_eq!(Money::parse(text), Some(Money(units)));
            assert_eq!(Money(units).to_string(), shown);
        }
        assert_eq!(
            [
                Money(-5_000).to_string(),
                Money(0).to_string(),
                Money(100_000).to_string()
            ],
            ["-0.5", "0", "10"]
        );
        for text in ["0.00001", "-1", "1,5", "", "1e13", "1e999"] {
            assert_eq!(Money::parse(text), None, "{text}");
        }
        for (text, units) in [
            ("0.30000000000000004", 3_000),
            ("0.00005", 1),
            ("4.9e-5", 0),
            ("1e-300", 0),
        ] {
            assert_eq!(Money::nearest(text), Some((Money(units), false)), "{text}");
        }
    }
}
