//! An agent's `writes` and `rules`, which decide whether a call is allowed, waits for a person, or is denied.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value, json};

use super::schema::config_object;
use super::{Condition, Decode, FieldPath, Money, NamePattern, Reader};

const MAX_RULES: usize = 200;
const MAX_CONDITIONS: usize = 20;
const MAX_PATTERNS_PER_RULE: usize = 200;
const MAX_NAME_LEN: usize = 64;
const MAX_REASON_LEN: usize = 1_000;
/// In `when`, these stand for the caller's user and for that user's groups.
pub const USER_KEY: &str = "$user";
pub const GROUPS_KEY: &str = "$groups";

/// From the least strict to the strictest.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    Allow,
    Ask,
    Deny,
}

impl Decode for Verdict {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.word(
            value,
            &[
                ("allow", Self::Allow),
                ("ask", Self::Ask),
                ("deny", Self::Deny),
            ],
        )
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = config_object, extend("examples" = [
    {"name": "small", "tools": ["*"], "when": {"amount": {"lt": 5}}, "then": "allow", "reason": "Small", "up_to": {"sum": "amount", "per_day": 9}}
]))]
pub struct Rule {
    /// What usage rows call it. By default that is its place, such as `rules[0]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub tools: Vec<NamePattern>,
    /// By the path of an argument, or by `$user` or `$groups`. All must hold.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, ConditionForms>")]
    pub when: BTreeMap<FieldPath, Condition>,
    pub then: Verdict,
    /// What the model is told of a denial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub up_to: Option<UpTo>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it is only described")]
enum ConditionForms {
    Tests(Box<Condition>),
    Equals(super::Operand),
    In(Vec<super::Operand>),
}

/// How much a rule allows in a calendar day or month, in UTC.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = config_object)]
pub struct UpTo {
    /// The argument that is added up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sum: Option<FieldPath>,
    /// Counts calls, in place of a `sum`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub count: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<f64>")]
    pub per_day: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<f64>")]
    pub per_month: Option<Money>,
    /// Gives each user that much, and not the whole agent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub per_user: bool,
}

impl Rule {
    pub fn covers(&self, tool: &str) -> bool {
        self.tools.iter().any(|pattern| pattern.matches(tool))
    }

    /// Whether a call can fare worse with it than without it.
    pub fn restricts(&self) -> bool {
        self.then != Verdict::Allow || self.up_to.is_some()
    }

    /// `index` is its place among its agent's rules.
    pub fn label(&self, index: usize) -> String {
        self.name
            .clone()
            .unwrap_or_else(|| format!("rules[{index}]"))
    }

    /// The conditions on arguments.
    pub fn argument_conditions(&self) -> impl Iterator<Item = (&FieldPath, &Condition)> {
        self.when.iter().filter(|(path, _)| !is_about_user(path))
    }

    /// What its `up_to` has used belongs to this, and so outlasts a change of its amounts or of its place.
    pub fn limit_identity(&self) -> String {
        let sum = self.up_to.as_ref().map(|up_to| &up_to.sum);
        match &self.name {
            Some(name) => json!([name, sum]).to_string(),
            None => json!([self.tools, self.when, sum]).to_string(),
        }
    }

    /// Whether it matches every call that `later` is meant for.
    fn shadows(&self, later: &Self) -> bool {
        // Only a wildcard matches the `*` in a pattern.
        let has_all_tools = later
            .tools
            .iter()
            .all(|pattern| self.covers(pattern.as_str()));
        let is_implied = |(path, condition): (&FieldPath, &Condition)| {
            later
                .when
                .get(path)
                .is_some_and(|narrower| narrower.implies(condition))
        };
        has_all_tools && self.when.iter().all(is_implied)
    }
}

/// Whether a call may fare better under `new`. It cannot if that only adds denials.
pub fn loosens_rules(old: &[Rule], new: &[Rule]) -> bool {
    let mut old = old.iter().peekable();
    let adds_others = new
        .iter()
        .any(|rule| old.next_if_eq(&rule).is_none() && rule.then != Verdict::Deny);
    adds_others || old.next().is_some()
}

fn is_about_user(path: &FieldPath) -> bool {
    matches!(path.as_str(), USER_KEY | GROUPS_KEY)
}

fn read_when(value: &Value, reader: &mut Reader) -> Option<BTreeMap<FieldPath, Condition>> {
    let earlier_mistakes = reader.diagnostics.len();
    let when: BTreeMap<_, Condition> = reader.entries(value, FieldPath::of_argument)?;
    if reader.diagnostics.len() > earlier_mistakes {
        return None;
    }
    if Some(when.len()) != value.as_object().map(|given| given.len()) {
        return reader.fail("two of its paths mean the same");
    }
    if when.len() > MAX_CONDITIONS {
        return reader.fail(format!("it has at most {MAX_CONDITIONS} paths"));
    }
    let is_not_text =
        |condition: &Condition| condition.type_name().is_some_and(|name| name != "string");
    match when
        .iter()
        .find(|(path, condition)| is_about_user(path) && is_not_text(condition))
    {
        Some((path, _)) => reader.fail(format!(
            "`{path}` is text; put what it is compared with in quotes"
        )),
        None => Some(when),
    }
}

impl Decode for Rule {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let earlier_mistakes = reader.diagnostics.len();
        let rule = reader.object(value, |fields| {
            let name: Option<String> = fields.optional("name");
            let tools = fields.required::<Vec<_>>("tools");
            fields.refuse_empty("when");
            let when = fields.with("when", read_when).unwrap_or_default();
            let then = fields.required("then");
            let reason: Option<String> = fields.optional("reason");
            let up_to = fields.never_empty("up_to");
            let rule = Self {
                name,
                tools: tools?,
                when,
                then: then?,
                reason,
                up_to,
            };
            let is_name = |name: &String| {
                (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control)
            };
            if !(1..=MAX_PATTERNS_PER_RULE).contains(&rule.tools.len()) {
                fields.fail(format!(
                    "`tools` has 1 to {MAX_PATTERNS_PER_RULE} names or patterns"
                ))
            } else if !rule.name.iter().all(is_name) {
                fields.fail(format!("`name` is one line of 1 to {MAX_NAME_LEN} bytes"))
            } else if rule
                .reason
                .iter()
                .any(|reason| reason.len() > MAX_REASON_LEN)
            {
                fields.fail(format!("`reason` has at most {MAX_REASON_LEN} bytes"))
            } else if rule.up_to.is_some() && rule.then != Verdict::Allow {
                fields.fail("`up_to` limits what a rule allows, so it needs `then: allow`")
            } else {
                Some(rule)
            }
        });
        // A rule that has lost a part would seem to shadow others.
        rule.filter(|_| reader.diagnostics.len() == earlier_mistakes)
    }
}

struct LimitAmount(Money);

impl Decode for LimitAmount {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        let amount = Money::parse(Number::decode(value, reader)?.as_str());
        amount.map(Self).or_else(|| {
            reader.expected(
                &format!(
                    "a number from 0 to {}, with at most four decimals",
                    Money::MAX
                ),
                value,
            )
        })
    }
}

impl Decode for UpTo {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        reader.object(value, |fields| {
            let has_amount = fields.has("per_day") || fields.has("per_month");
            let has_sum = fields.has("sum");
            let up_to = Self {
                sum: fields.with("sum", |value, reader| {
                    reader.parsed(value, FieldPath::of_argument)
                }),
                count: fields.or_default("count"),
                per_day: fields
                    .never_empty("per_day")
                    .map(|LimitAmount(amount)| amount),
                per_month: fields
                    .never_empty("per_month")
                    .map(|LimitAmount(amount)| amount),
                per_user: fields.or_default("per_user"),
            };
            if has_sum == up_to.count {
                return fields
                    .fail("give either `sum`, with the path of an argument, or `count: true`");
            }
            if !has_amount {
                return fields.fail("give `per_day`, `per_month` or both");
            }
            Some(up_to)
        })
    }
}

/// An agent's rules, of which none is hidden by an earlier one.
pub(super) struct Rules(pub Vec<Rule>);

impl Decode for Rules {
    fn decode(value: &Value, reader: &mut Reader) -> Option<Self> {
        if value
            .as_array()
            .is_some_and(|rules| rules.len() > MAX_RULES)
        {
            return reader.fail(format!("an agent has at most {MAX_RULES} rules"));
        }
        let rules: Vec<Rule> = Vec::decode(value, reader)?;
        for (index, rule) in rules.iter().enumerate() {
            let earlier = &rules[..index];
            if let Some(other) = earlier.iter().position(|other| other.shadows(rule)) {
                let message = format!(
                    "it would never apply, because `rules[{other}]` matches its calls first; put it before that one"
                );
                reader.at_index(index, |reader| reader.fail::<()>(message));
            } else if rule.name.is_some() && earlier.iter().any(|other| other.name == rule.name) {
                reader.at_index(index, |reader| {
                    reader.fail::<()>("an earlier rule has the same `name`")
                });
            }
        }
        Some(Self(rules))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mistakes(rules: Value) -> String {
        let (_, diagnostics) = Reader::read::<Rules>(&rules, "rules");
        Vec::from_iter(diagnostics.iter().map(ToString::to_string)).join("\n")
    }

    #[test]
    fn a_rule_is_refused_if_an_earlier_one_takes_all_of_its_calls() {
        for (first, second, is_shadowed) in [
            (json!({}), json!({"a": 1}), true),
            (json!({"a": 1}), json!({}), false),
            (json!({"a": {"gt": 100}}), json!({"a": {"gt": 500}}), true),
            (json!({"a": {"gt": 500}}), json!({"a": {"gt": 100}}), false),
            (json!({"a": {"gt": 5}}), json!({"a": {"gte": 5}}), false),
            (
                json!({"a": {"gte": 5}}),
                json!({"a": {"gt": 5.0}, "b": "x"}),
                true,
            ),
            (json!({"a": {"lt": 5}}), json!({"a": [1, 4]}), true),
            (json!({"a": {"lt": 5}}), json!({"a": [1, 5]}), false),
            (
                json!({"a": {"neq": "x"}}),
                json!({"a": {"not_in": ["x", "y"]}}),
                true,
            ),
            (
                json!({"a": {"matches": "x"}}),
                json!({"a": {"matches": "y"}}),
                false,
            ),
            (json!({"a": {"exists": false}}), json!({"a": true}), false),
            (json!({"a": {"exists": true}}), json!({"a": true}), true),
        ] {
            let rules = json!([{"tools": ["shop_*"], "when": first, "then": "ask"}, {"tools": ["shop_a*"], "when": second, "then": "deny"}]);
            let found = mistakes(rules);
            assert_eq!(
                found.starts_with("rules[1]: it would never apply"),
                is_shadowed,
                "{first} {second} {found}"
            );
        }
        assert_eq!(
            mistakes(
                json!([{"tools": ["shop_a*"], "then": "ask"}, {"tools": ["shop_*"], "then": "deny"}])
            ),
            ""
        );
    }

    #[test]
    fn a_condition_that_nothing_can_pass_is_refused() {
        for (when, cause) in [
            (json!({"a": {"gt": 5, "lte": 5}}), "no value can pass"),
            (json!({"a": {"eq": 1, "neq": 1.0}}), "no value can pass"),
            (json!({"a": {"gt": "five"}}), "expected a number"),
            (json!({"a": {"gt": null}}), "it is empty"),
            (json!({"a": {"greater": 5}}), "unknown key"),
            (json!({"a": null}), "it tests nothing"),
            (json!({"a": []}), "expected 1 to"),
            (json!({"a": [1, "b"]}), "it mixes types"),
            (json!({"a": {"matches": "*@x"}}), "no regular expression"),
            (json!({"a[0].b": 1}), "has an index"),
            (json!({"a.*": 1}), "has a wildcard"),
            (json!({"a[].b": 1, "a.b": 2}), "mean the same"),
            (json!({"$user": 7}), "is text"),
        ] {
            let found = mistakes(json!([{"tools": ["*"], "when": when, "then": "deny"}]));
            assert!(found.contains(cause), "{when}: {found}");
        }
    }
}
