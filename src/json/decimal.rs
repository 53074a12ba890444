//! Compares JSON numbers exactly, whatever their spelling.

use std::cmp::Ordering;

use super::within_limits;

/// The number 0.DIGITS × 10^`magnitude`. Its digits are `whole` and then `fraction`, and the first of them is not zero.
#[derive(Debug, Clone, Copy)]
pub struct Decimal<'a> {
    /// -1, 0 or 1.
    sign: i8,
    magnitude: i32,
    whole: &'a [u8],
    fraction: &'a [u8],
}

fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

impl<'a> Decimal<'a> {
    /// `None` unless `text` is a JSON number. Servers disagree on what others mean, such as `010` or `1,000`.
    pub fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
        let (mut whole, mut rest) = split_digits(unsigned);
        match whole {
            [] | [b'0', _, ..] => return None,
            [b'0'] => whole = &[],
            _ => {}
        }
        let mut fraction: &[u8] = &[];
        if let [b'.', after_point @ ..] = rest {
            (fraction, rest) = split_digits(after_point);
            fraction.first()?;
        }
        let exponent: i32 = match rest {
            [] => 0,
            [b'e' | b'E', digits @ ..] if within_limits(text) => {
                str::from_utf8(digits).ok()?.parse().ok()?
            }
            _ => return None,
        };
        let mut magnitude = i32::try_from(whole.len()).ok()? + exponent;
        while let ([], [b'0', after_zero @ ..]) = (whole, fraction) {
            fraction = after_zero;
            magnitude -= 1;
        }
        let sign = match (whole, fraction) {
            ([], []) => 0,
            _ if text.starts_with('-') => -1,
            _ => 1,
        };
        Some(Self {
            sign,
            magnitude,
            whole,
            fraction,
        })
    }

    fn len(self) -> usize {
        self.whole.len() + self.fraction.len()
    }

    /// Zero past the last one.
    fn digit(self, index: usize) -> u8 {
        let digit = self
            .whole
            .get(index)
            .or_else(|| self.fraction.get(index - self.whole.len()));
        digit.map_or(0, |digit| digit - b'0')
    }

    /// In units of 10^-`decimals`, rounded up. Zero if it is negative, and `None` if it is too large.
    pub fn to_units(self, decimals: i32) -> Option<i64> {
        if self.sign <= 0 {
            return Some(0);
        }
        let whole_len = usize::try_from(self.magnitude + decimals).unwrap_or(0);
        let mut units = 0_i64;
        for index in 0..whole_len {
            units = units
                .checked_mul(10)?
                .checked_add(self.digit(index).into())?;
        }
        let has_rest = (whole_len..self.len()).any(|index| self.digit(index) > 0);
        units.checked_add(has_rest.into())
    }

    pub fn compare(self, other: Decimal<'_>) -> Ordering {
        let by_size = || {
            let by_digits = || {
                let mut digits = (0..self.len().max(other.len()))
                    .map(|index| self.digit(index).cmp(&other.digit(index)));
                digits
                    .find(|order| order.is_ne())
                    .unwrap_or(Ordering::Equal)
            };
            self.magnitude.cmp(&other.magnitude).then_with(by_digits)
        };
        match self.sign {
            sign if sign != other.sign || sign == 0 => sign.cmp(&other.sign),
            1 => by_size(),
            _ => by_size().reverse(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_ordered_by_value() {
        let ascending: [&[&str]; 9] = [
            &["-1e3", "-1000.0"],
            &["-0.5", "-5E-1"],
            &["0", "-0", "0.00", "0e9"],
            &["1e-999"],
            &["0.05", "5e-2", "0.0005e2"],
            &["500", "5e2", "500.000"],
            &["500.0000000000000000000001"],
            &["501", "5.01e2", "5.01E+2", "50100e-2"],
            &["9007199254740993"],
        ];
        let ranked = || {
            ascending
                .iter()
                .enumerate()
                .flat_map(|(rank, texts)| texts.iter().map(move |text| (rank, *text)))
        };
        for (rank, text) in ranked() {
            for (other_rank, other) in ranked() {
                let order = Decimal::parse(text)
                    .unwrap()
                    .compare(Decimal::parse(other).unwrap());
                assert_eq!(order, rank.cmp(&other_rank), "{text} {other}");
            }
        }
    }

    #[test]
    fn only_json_numbers_are_read() {
        for text in [
            "", "-", "010", "+1", " 1", "1 ", "1.", ".5", "1,000", "0x10", "1e", "1e1000", "NaN",
            "１",
        ] {
            assert!(Decimal::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn units_are_rounded_up_and_never_negative() {
        for (text, units) in [
            ("1.5", Some(15_000)),
            ("1e-9", Some(1)),
            ("0.00011", Some(2)),
            ("-7", Some(0)),
            ("1e15", None),
        ] {
            assert_eq!(Decimal::parse(text).unwrap().to_units(4), units, "{text}");
        }
    }
}
