//! What a rule's `when` asks of one value.

use std::cmp::Ordering;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::schema::config_object;
use super::{Decode, Fields, Reader, TextPattern, number_text};
use crate::json::Decimal;

const MAX_CHOICES: usize = 10_000;

#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Operand {
    Text(String),
    Number(Number),
    Bool(bool),
}

impl Operand {
    fn of(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Some(Self::Text(text.clone())),
            Value::Number(number) => {
                Decimal::parse(number.as_str()).map(|_| Self::Number(number.clone()))
            }
            Value::Bool(value) => Some(Self::Bool(*value)),
            _ => None,
        }
    }

    /// Its type's name in JSON Schema.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Text(_) => "string",
            Self::Number(_) => "number",
            Self::Bool(_) => "boolean",
        }
    }

    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Number(one), Self::Number(other)) => compare(one, other).is_eq(),
            _ => self == other,
        }
    }
}

fn compare(one: &Number, other: &Number) -> Ordering {
    match (Decimal::parse(one.as_str()), Decimal::parse(other.as_str())) {
        (Some(one), Some(other)) => one.compare(other),
        _ => one.as_str().cmp(other.as_str()),
    }
}

// A derived untagged enum cannot read an exact number.
impl<'de> Deserialize<'de> for Operand {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::of(&Value::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("not an operand"))
    }
}

impl Decode for Operand {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        Self::of(value).or_else(|| reader.expected("text, a number, true or false", value))
    }
}

/// Tests of one value, which must all hold. A value by itself stands for `eq`, and a list for `in`.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object, extend("examples" = [{"gt": 500}]))]
pub struct Condition {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eq: Option<Operand>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub neq: Option<Operand>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gt: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gte: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lt: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lte: Option<Number>,
    #[serde(rename = "in", skip_serializing_if = "Option::is_none")]
    pub among: Option<Vec<Operand>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_in: Option<Vec<Operand>>,
    /// For `allow` it must match the whole text, and for `ask` and `deny` any part.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matches: Option<TextPattern>,
    /// Whether the value is there. With `true`, a missing one does not match even for `ask` and `deny`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exists: Option<bool>,
}

/// One end of a range of numbers.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    pub number: &'a Number,
    /// How a value inside the range compares with `number`.
    pub inside: Ordering,
    pub is_inclusive: bool,
}

impl Bound<'_> {
    /// For a value that compares in this way with the bound's number.
    pub fn admits(self, order: Ordering) -> bool {
        order == self.inside || (self.is_inclusive && order.is_eq())
    }

    fn implies(self, other: Bound<'_>) -> bool {
        let order = compare(self.number, other.number);
        self.inside == other.inside
            && (other.admits(order) || (order.is_eq() && !self.is_inclusive))
    }
}

impl Condition {
    pub fn bounds(&self) -> impl Iterator<Item = Bound<'_>> {
        let all = [
            (&self.gt, Ordering::Greater, false),
            (&self.gte, Ordering::Greater, true),
            (&self.lt, Ordering::Less, false),
            (&self.lte, Ordering::Less, true),
        ];
        all.into_iter()
            .filter_map(|(number, inside, is_inclusive)| {
                Some(Bound {
                    number: number.as_ref()?,
                    inside,
                    is_inclusive,
                })
            })
    }

    /// The only values that can pass, if it names them.
    pub fn required(&self) -> Option<&[Operand]> {
        self.eq
            .as_ref()
            .map(std::slice::from_ref)
            .or(self.among.as_deref())
    }

    pub fn forbidden(&self) -> impl Iterator<Item = &Operand> {
        self.neq.iter().chain(self.not_in.iter().flatten())
    }

    fn type_names(&self) -> impl Iterator<Item = &'static str> {
        let operands = self
            .required()
            .into_iter()
            .flatten()
            .chain(self.forbidden());
        let of_bounds = self.bounds().map(|_| "number");
        let of_pattern = self.matches.iter().map(|_| "string");
        operands
            .map(Operand::type_name)
            .chain(of_bounds)
            .chain(of_pattern)
    }

    /// The JSON Schema type that it tests. `None` if it tests only `exists`.
    pub fn type_name(&self) -> Option<&'static str> {
        self.type_names().next()
    }

    /// It leaves out `matches`.
    fn admits(&self, value: &Operand) -> bool {
        let is_within = |bound: Bound<'_>| matches!(value, Operand::Number(number) if bound.admits(compare(number, bound.number)));
        self.required()
            .is_none_or(|required| required.iter().any(|one| one.equals(value)))
            && !self.forbidden().any(|one| one.equals(value))
            && self.bounds().all(is_within)
    }

    /// Whether every value that passes this one is known to pass `other`.
    pub(super) fn implies(&self, other: &Self) -> bool {
        if self == other {
            return true;
        }
        if self.exists == Some(false)
            || other.exists == Some(false)
            || (other.matches.is_some() && other.matches != self.matches)
        {
            return false;
        }
        if let Some(required) = self.required() {
            return required.iter().all(|value| other.admits(value));
        }
        other.required().is_none()
            && other
                .forbidden()
                .all(|value| self.type_name() == Some(value.type_name()) && !self.admits(value))
            && other
                .bounds()
                .all(|theirs| self.bounds().any(|ours| ours.implies(theirs)))
    }

    fn mistake(&self) -> Option<&'static str> {
        let is_below = |low: Bound<'_>, high: Bound<'_>| {
            low.admits(compare(high.number, low.number))
                && high.admits(compare(low.number, high.number))
        };
        let ends = |inside| self.bounds().filter(move |bound| bound.inside == inside);
        let has_range =
            ends(Ordering::Greater).all(|low| ends(Ordering::Less).all(|high| is_below(low, high)));
        let has_value = self
            .required()
            .is_none_or(|required| required.iter().any(|value| self.admits(value)));
        if *self == Self::default() {
            Some("it tests nothing; give it a value, or a test such as `gt`")
        } else if self.eq.is_some() && self.among.is_some() {
            Some("give either `eq` or `in`")
        } else if self.type_names().any(|name| Some(name) != self.type_name()) {
            Some("it mixes types; compare with only text, only numbers, or only true and false")
        } else if !has_range
            || !has_value
            || (self.exists == Some(false) && self.type_name().is_some())
        {
            Some("no value can pass all of these tests")
        } else {
            None
        }
    }

    fn of_fields(fields: &mut Fields<'_>) -> Self {
        Self {
            eq: fields.never_empty("eq"),
            neq: fields.never_empty("neq"),
            gt: fields.never_empty("gt"),
            gte: fields.never_empty("gte"),
            lt: fields.never_empty("lt"),
            lte: fields.never_empty("lte"),
            among: fields.never_empty("in").map(|Choices(choices)| choices),
            not_in: fields.never_empty("not_in").map(|Choices(choices)| choices),
            matches: fields.never_empty("matches"),
            exists: fields.never_empty("exists"),
        }
    }
}

struct Choices(Vec<Operand>);

impl Decode for Choices {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let choices: Vec<_> = Vec::decode(value, reader)?;
        if !(1..=MAX_CHOICES).contains(&choices.len()) {
            return reader.fail(format!("expected 1 to {MAX_CHOICES} values"));
        }
        Some(Self(choices))
    }
}

impl Decode for Number {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let text = number_text(value).filter(|text| Decimal::parse(text).is_some());
        text.and_then(|text| text.parse().ok())
            .or_else(|| reader.expected("a number", value))
    }
}

impl Decode for Condition {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let earlier_mistakes = reader.diagnostics.len();
        let mut condition = Self::default();
        match value {
            Value::Object(_) | Value::Null => {
                condition = reader.object(value, |fields| Some(Self::of_fields(fields)))?
            }
            Value::Array(_) => condition.among = Some(Choices::decode(value, reader)?.0),
            _ => condition.eq = Some(Operand::decode(value, reader)?),
        }
        if reader.diagnostics.len() > earlier_mistakes {
            return None;
        }
        match condition.mistake() {
            Some(mistake) => reader.fail(mistake),
            None => Some(condition),
        }
    }
}
