//! Decides from an agent's `always_ask`, `rules` and `writes` whether a call is allowed, waits for a person, or is denied.
//!
//! What a rule cannot be sure of counts against the call: it matches `ask` and `deny`, and does not match `allow`.

mod check;
mod lookup;
mod test;

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;
use uuid::Uuid;

pub use check::{ToolInputs, check_added_rules};
use lookup::PathTree;
pub use lookup::{Arguments, after_key};
use test::Test;

use crate::config::{
    self, AgentId, Budget, FieldPath, GROUPS_KEY, Money, USER_KEY, UpTo, UserId, Verdict,
};
use crate::json::Decimal;

/// The name under which `writes` decides.
const WRITES: &str = "writes";
/// Those of [`Money`], in which an `up_to` is counted.
const DECIMALS: i32 = 4;

/// The user for whom a call is made.
#[derive(Clone, Copy, Default)]
pub struct Subject<'a> {
    pub name: Option<&'a str>,
    /// `None` unless they have signed in at a provider.
    pub groups: Option<&'a [String]>,
}

pub struct Rule {
    pub label: String,
    pub config: config::Rule,
    argument_tests: Vec<(FieldPath, Arc<Test>)>,
    user_test: Option<Test>,
    groups_test: Option<Test>,
    /// The path of its `up_to.sum`.
    sum: Option<PathTree>,
    limit_identity: String,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.label == other.label && self.config == other.config
    }
}

impl Rule {
    pub fn compile_all(agent: &config::Agent) -> Vec<Arc<Self>> {
        let compile = |(index, rule): (usize, &config::Rule)| {
            let argument_tests = rule
                .argument_conditions()
                .map(|(path, condition)| (path.clone(), Arc::new(Test::new(condition, rule.then))));
            let test_of = |key: &str| {
                let (_, condition) = rule.when.iter().find(|(path, _)| path.as_str() == key)?;
                Some(Test::new(condition, rule.then))
            };
            let sum = rule.up_to.as_ref().and_then(|up_to| up_to.sum.as_ref());
            Arc::new(Self {
                label: rule.label(index),
                config: rule.clone(),
                argument_tests: argument_tests.collect(),
                user_test: test_of(USER_KEY),
                groups_test: test_of(GROUPS_KEY),
                sum: sum.map(|path| PathTree::of([(0, path.as_str())])),
                limit_identity: rule.limit_identity(),
            })
        };
        agent.rules.iter().enumerate().map(compile).collect()
    }

    fn matches_subject(&self, subject: Subject<'_>) -> bool {
        self.user_test
            .as_ref()
            .is_none_or(|test| test.matches_user(subject.name))
            && self
                .groups_test
                .as_ref()
                .is_none_or(|test| test.matches_groups(subject.groups))
    }

    fn argument_paths(&self) -> impl Iterator<Item = &FieldPath> {
        let sum = self.config.up_to.iter().flat_map(|up_to| &up_to.sum);
        self.config
            .argument_conditions()
            .map(|(path, _)| path)
            .chain(sum)
    }
}

/// The tests of arguments in a policy's rules, in their order. A path's id is the index of its test.
struct ArgumentTests {
    tests: Vec<Arc<Test>>,
    paths: PathTree,
}

impl ArgumentTests {
    fn of(rules: &[Arc<Rule>]) -> Self {
        let all = || rules.iter().flat_map(|rule| &rule.argument_tests);
        Self {
            tests: all().map(|(_, test)| Arc::clone(test)).collect(),
            paths: PathTree::of(all().map(|(path, _)| path.as_str()).enumerate()),
        }
    }

    /// Whether each matches.
    fn run(&self, arguments: Arguments<'_>) -> SmallVec<[bool; 32]> {
        let mut matches =
            SmallVec::from_iter(self.tests.iter().map(|test| test.matches_at_first()));
        arguments.for_each_value(&self.paths, &mut |index, found| {
            matches[index] = self.tests[index].matches_after(matches[index], found);
        });
        matches
    }
}

/// What an allowed call takes of its rule's `up_to`.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub amount: Money,
    pub up_to: &'a UpTo,
    identity: &'a str,
}

impl Charge<'_> {
    /// The id of the account that it is added to.
    pub fn payer(&self, agent: AgentId, user: Option<UserId>) -> Uuid {
        let of_agent = Uuid::new_v5(&agent.0, self.identity.as_bytes());
        match user {
            Some(user) if self.up_to.per_user => user.paired_with(of_agent),
            _ => of_agent,
        }
    }

    pub fn budget(&self) -> Budget {
        Budget {
            cents_per_day: self.up_to.per_day,
            cents_per_month: self.up_to.per_month,
            ..Budget::UNLIMITED
        }
    }
}

/// `None` if a value is missing or is no number. A negative one adds nothing.
fn sum(arguments: Arguments<'_>, path: &PathTree) -> Option<Money> {
    let mut total = Some(0_i64);
    arguments.for_each_value(path, &mut |_, found| {
        let units = || Decimal::parse(found.value()?.scalar_text()?)?.to_units(DECIMALS);
        total = total.and_then(|total| total.checked_add(units()?));
    });
    total.map(Money).filter(|total| *total <= Money::MAX)
}

#[derive(Clone, Copy, Default)]
pub struct Decision<'a> {
    pub verdict: Verdict,
    /// The rule's name, or `writes`. Empty if neither had a say.
    pub decided_by: &'a str,
    pub reason: Option<&'a str>,
    /// The verdict holds only if this fits. Otherwise [`Policy::past_limit`] does.
    pub charge: Option<Charge<'a>>,
    pub is_past_limit: bool,
    /// It would be allowed, but for `always_ask`.
    pub is_raised: bool,
}

/// All that decides the calls of one tool by one agent.
pub struct Policy {
    rules: Vec<Arc<Rule>>,
    /// Built for the first call, because most of an agent's tools have none.
    argument_tests: OnceLock<ArgumentTests>,
    /// For a call that no rule matches.
    default: Verdict,
    verdict_past_limit: Verdict,
    always_asks: bool,
    /// A rule reads an argument that toolgate fills in or rewrites.
    pub reads_presets: bool,
    pub reads_arguments: bool,
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        let settings = |policy: &Self| {
            (
                policy.default,
                policy.verdict_past_limit,
                policy.always_asks,
                policy.reads_presets,
            )
        };
        self.rules == other.rules && settings(self) == settings(other)
    }
}

impl Policy {
    /// `None` if every call of `tool` is allowed. `rules` are all of the agent's.
    pub fn of(
        agent: &config::Agent,
        rules: &[Arc<Rule>],
        tool: &str,
        is_write: impl FnOnce() -> bool,
        sets: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let rules = Vec::from_iter(
            rules
                .iter()
                .filter(|rule| rule.config.covers(tool))
                .cloned(),
        );
        let follows_writes = agent.writes != Verdict::Allow && is_write();
        let always_asks = agent.requires_approval(tool);
        if rules.is_empty() && !follows_writes && !always_asks {
            return None;
        }
        let paths = || rules.iter().flat_map(|rule| rule.argument_paths());
        let reads_presets = paths().any(|path| sets(path.as_str()));
        let reads_arguments = paths().next().is_some();
        Some(Self {
            default: if follows_writes {
                agent.writes
            } else {
                Verdict::Allow
            },
            verdict_past_limit: agent.verdict_past_limit(),
            always_asks,
            reads_presets,
            reads_arguments,
            rules,
            argument_tests: OnceLock::new(),
        })
    }

    /// The verdicts that a call can get.
    fn verdicts(&self) -> impl Iterator<Item = Verdict> {
        let rules = || self.rules.iter().map(|rule| &rule.config);
        let past_limits = rules()
            .filter(|rule| rule.up_to.is_some())
            .map(|_| self.verdict_past_limit);
        let default = rules()
            .all(|rule| !rule.when.is_empty())
            .then_some(self.default);
        let all = rules()
            .map(|rule| rule.then)
            .chain(past_limits)
            .chain(default);
        all.map(|verdict| self.at_least(verdict))
    }

    pub fn may_ask(&self) -> bool {
        self.verdicts().any(|verdict| verdict == Verdict::Ask)
    }

    /// The least strict verdict that a call can get.
    pub fn mildest_verdict(&self) -> Verdict {
        self.verdicts().min().unwrap_or_default()
    }

    /// Whether its calls are decided by their user's groups.
    pub fn reads_groups(&self) -> bool {
        self.rules.iter().any(|rule| rule.groups_test.is_some())
    }

    fn at_least(&self, verdict: Verdict) -> Verdict {
        if self.always_asks {
            verdict.max(Verdict::Ask)
        } else {
            verdict
        }
    }

    fn first_match(&self, arguments: Arguments<'_>, subject: Subject<'_>) -> Option<&Rule> {
        let tests = self
            .argument_tests
            .get_or_init(|| ArgumentTests::of(&self.rules));
        let matches = tests.run(arguments);
        let mut rest = matches.as_slice();
        for rule in &self.rules {
            let own;
            (own, rest) = rest.split_at(rule.argument_tests.len());
            if own.iter().all(|matches| *matches) && rule.matches_subject(subject) {
                return Some(rule);
            }
        }
        None
    }

    /// `arguments` are as they will be sent.
    pub fn decide(&self, arguments: Arguments<'_>, subject: Subject<'_>) -> Decision<'_> {
        let Some(rule) = self.first_match(arguments, subject) else {
            return Decision {
                verdict: self.at_least(self.default),
                is_raised: self.at_least(self.default) > self.default,
                decided_by: if self.default == Verdict::Allow {
                    ""
                } else {
                    WRITES
                },
                ..Decision::default()
            };
        };
        let decision = Decision {
            verdict: self.at_least(rule.config.then),
            is_raised: self.at_least(rule.config.then) > rule.config.then,
            decided_by: &rule.label,
            reason: rule.config.reason.as_deref(),
            ..Decision::default()
        };
        let Some(up_to) = &rule.config.up_to else {
            return decision;
        };
        let amount = match &rule.sum {
            _ if up_to.per_user && subject.name.is_none() => None,
            Some(path) => sum(arguments, path),
            None => Some(Money(Money::SCALE)),
        };
        let fits = |amount: &Money| {
            [up_to.per_day, up_to.per_month]
                .into_iter()
                .flatten()
                .all(|limit| *amount <= limit)
        };
        match amount.filter(fits) {
            Some(amount) => Decision {
                charge: Some(Charge {
                    amount,
                    up_to,
                    identity: &rule.limit_identity,
                }),
                ..decision
            },
            None => self.past_limit(decision),
        }
    }

    /// For a decision whose charge does not fit.
    pub fn past_limit<'a>(&self, decision: Decision<'a>) -> Decision<'a> {
        Decision {
            verdict: self.verdict_past_limit,
            charge: None,
            is_past_limit: true,
            is_raised: false,
            ..decision
        }
    }
}

impl Decision<'_> {
    /// What the model is told if its call is denied.
    pub fn denial(&self) -> String {
        let cause = match self.decided_by {
            rule if self.is_past_limit => {
                format!("this call does not fit what the rule `{rule}` allows in a day or a month")
            }
            WRITES => "you may not make calls that can change something".to_owned(),
            rule => format!("the rule `{rule}` denies this call"),
        };
        match self.reason {
            Some(reason) => format!("{cause}, so nothing was sent: {reason}"),
            None => format!("{cause}, so nothing was sent"),
        }
    }
}
