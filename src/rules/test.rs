//! Applies one condition of a rule to a call.

use regex::Regex;

use super::lookup::Found;
use crate::config::{Condition, Operand, Verdict};
use crate::json::{Decimal, Json, Kind, Tape};

pub struct Test {
    condition: Condition,
    /// `None` also for one that does not compile.
    pattern: Option<Regex>,
    /// Its rule allows, so every value must be known to pass. Otherwise it is enough that one may.
    needs_all: bool,
    tests_value: bool,
    tests_equality: bool,
    tests_order: bool,
}

/// As an upstream may read it: without the white space around it, and a whole number without its plus and leading zeros.
#[inline]
fn plain_form(text: &str) -> &str {
    let text = text.trim_ascii();
    let digits = text.strip_prefix('+').unwrap_or(text);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return text;
    }
    let zeros = digits.len() - digits.trim_start_matches('0').len();
    &digits[zeros.min(digits.len() - 1)..]
}

/// `None` for a value of another type, and for text that differs only in its form. Text that is a number counts as that number.
fn equals(value: Json<'_>, operand: &Operand) -> Option<bool> {
    match (value.kind(), operand) {
        (Kind::String(text), Operand::Text(other)) if text == other => Some(true),
        (Kind::String(text), Operand::Text(other)) => {
            (plain_form(text) != plain_form(other)).then_some(false)
        }
        (Kind::Bool(value), Operand::Bool(other)) => Some(value == *other),
        (Kind::Number(text) | Kind::String(text), Operand::Number(other)) => Some(
            Decimal::parse(text)?
                .compare(Decimal::parse(other.as_str())?)
                .is_eq(),
        ),
        _ => None,
    }
}

/// `None` if that cannot be told.
fn is_among(operands: &[Operand], equals: impl Fn(&Operand) -> Option<bool>) -> Option<bool> {
    let mut is_among = Some(false);
    for operand in operands {
        match equals(operand) {
            Some(true) => return Some(true),
            Some(false) => {}
            None => is_among = None,
        }
    }
    is_among
}

impl Test {
    pub fn new(condition: &Condition, verdict: Verdict) -> Self {
        let needs_all = verdict == Verdict::Allow;
        let pattern = condition.matches.as_ref().and_then(|pattern| {
            let compiled = if needs_all {
                pattern.whole()
            } else {
                pattern.anywhere()
            };
            compiled.ok()
        });
        Self {
            condition: condition.clone(),
            pattern,
            needs_all,
            tests_value: condition.type_name().is_some(),
            tests_equality: condition.required().is_some()
                || condition.forbidden().next().is_some(),
            tests_order: condition.bounds().next().is_some(),
        }
    }

    /// `None` if that cannot be told.
    fn passes(&self, value: Json<'_>, equals: impl Fn(&Operand) -> Option<bool>) -> Option<bool> {
        let condition = &self.condition;
        let mut passes = true;
        if self.tests_equality {
            if let Some(required) = condition.required() {
                passes &= is_among(required, &equals)?;
            }
            if let Some(forbidden) = &condition.neq {
                passes &= !equals(forbidden)?;
            }
            if let Some(forbidden) = &condition.not_in {
                passes &= !is_among(forbidden, &equals)?;
            }
        }
        if self.tests_order {
            let number = Decimal::parse(value.scalar_text()?)?;
            for bound in condition.bounds() {
                passes &= bound.admits(number.compare(Decimal::parse(bound.number.as_str())?));
            }
        }
        if condition.matches.is_some() {
            let pattern = self.pattern.as_ref()?;
            let text = value.as_str()?;
            let plain = plain_form(text);
            passes &= pattern.is_match(text)
                || (!self.needs_all && plain.len() < text.len() && pattern.is_match(plain));
        }
        Some(passes)
    }

    fn matches(
        &self,
        found: Found<'_>,
        equals: impl Fn(Json<'_>, &Operand) -> Option<bool>,
    ) -> bool {
        let passes = match (found, self.condition.exists) {
            (Found::Unclear, _) | (Found::Missing, None) => None,
            (Found::Missing, Some(must_exist)) => Some(!must_exist),
            (Found::Value(_), Some(false)) => Some(false),
            (Found::Value(value), _) => self.passes(value, |operand| equals(value, operand)),
        };
        passes.unwrap_or(!self.needs_all)
    }

    /// Whether it matches before any of an argument's values has been seen.
    pub fn matches_at_first(&self) -> bool {
        self.needs_all
    }

    /// Whether it matches once one more of the argument's values has been seen.
    pub fn matches_after(&self, matched: bool, found: Found<'_>) -> bool {
        let is_decided = matched != self.needs_all;
        if is_decided {
            matched
        } else {
            self.matches(found, equals)
        }
    }

    /// The letter case of an email address does not count.
    pub fn matches_user(&self, name: Option<&str>) -> bool {
        let Some(name) = name else {
            return self.matches(Found::Missing, equals);
        };
        let is_user = |value: Json<'_>, operand: &Operand| match operand {
            Operand::Text(other) if name.contains('@') => Some(name.eq_ignore_ascii_case(other)),
            _ => equals(value, operand),
        };
        self.matches(Found::Value(Tape::from_value(&name.into()).root()), is_user)
    }

    /// A user passes if they are in some group that the condition asks for, and in none that it forbids.
    pub fn matches_groups(&self, groups: Option<&[String]>) -> bool {
        let condition = &self.condition;
        let Some(groups) = groups else {
            return self.matches(Found::Missing, equals);
        };
        if !self.tests_value {
            return condition.exists == Some(!groups.is_empty());
        }
        let is_in =
            |operand: &Operand| matches!(operand, Operand::Text(name) if groups.contains(name));
        let has_match = match (&condition.matches, &self.pattern) {
            (None, _) => true,
            (Some(_), None) => !self.needs_all,
            (Some(_), Some(pattern)) => groups.iter().any(|group| pattern.is_match(group)),
        };
        has_match
            && condition
                .required()
                .is_none_or(|required| required.iter().any(is_in))
            && !condition.forbidden().any(is_in)
    }
}
