//! Shows what an agent's rules decide for a sample call, without making it.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Admin;
use super::route::FromFields;
use crate::config::{self, Fields, Money, Reader, Rule, UserId, Verdict};
use crate::http::ApiError;
use crate::json::{Tape, nearest, truncate};
use crate::mcp::Failure;
use crate::rules::{Charge, Subject, check_added_rules};
use crate::store::resources::Resource;
use crate::tool::Agent;
use crate::usage::BudgetStatus;
use crate::users;

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct SampleCall {
    /// The tool's name.
    name: String,
    #[schemars(default, with = "Map<String, Value>")]
    arguments: Value,
    /// The name of the user for whom it is made.
    user: Option<String>,
    /// In place of that user's own.
    groups: Option<Vec<String>>,
    /// In place of the agent's own.
    #[schemars(with = "Option<Verdict>")]
    writes: Option<Value>,
    /// In place of the agent's own.
    #[schemars(with = "Option<Vec<Rule>>")]
    rules: Option<Value>,
}

impl FromFields for SampleCall {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let arguments = fields.optional("arguments").unwrap_or(json!({}));
        let user = fields.optional("user");
        let groups = fields.optional("groups");
        let writes = fields.optional("writes");
        let has_no_rules = fields.is_null("rules");
        let rules = fields.optional("rules").or(has_no_rules.then(|| json!([])));
        let name = fields.required("name")?;
        Some(Self {
            name,
            arguments,
            user,
            groups,
            writes,
            rules,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct RuleDecision {
    verdict: Verdict,
    /// The rule's name, `writes` or `always_ask`. Null if none of them had a say.
    decided_by: Option<String>,
    reason: Option<String>,
    /// The rule would allow it, but for its `up_to`.
    past_limit: bool,
    /// What it would take of the rule's `up_to`.
    #[schemars(with = "Option<f64>")]
    amount: Option<Money>,
    /// What is left of that before it.
    #[schemars(with = "Option<f64>")]
    remaining: Option<Money>,
    /// As the rules see them.
    #[schemars(with = "Map<String, Value>")]
    arguments: Value,
}

/// The agent's config with the sample's own `writes` and `rules`. `None` if it has neither.
fn draft_of(
    row: &Resource,
    agent: &Agent,
    sample: &SampleCall,
) -> Result<Option<config::Agent>, ApiError> {
    if sample.writes.is_none() && sample.rules.is_none() {
        return Ok(None);
    }
    let stored: config::Agent = row.body()?;
    let mut document = json!(stored);
    for (key, value) in [("writes", &sample.writes), ("rules", &sample.rules)] {
        if let Some(value) = value {
            document[key] = value.clone();
        }
    }
    let (draft, mut mistakes) = Reader::read::<config::Agent>(&document, "");
    let draft = draft.unwrap_or_default();
    let inputs = Vec::from_iter(agent.table.tools.values().map(|tool| tool.inputs()));
    mistakes.extend(check_added_rules("", &draft, Some(&stored), &inputs).0);
    if !mistakes.is_empty() {
        return Err(ApiError::problems(mistakes));
    }
    Ok(Some(draft))
}

impl Admin {
    pub(super) async fn decide_sample(
        &self,
        row: &Resource,
        sample: SampleCall,
    ) -> Result<RuleDecision, ApiError> {
        let agent = self.served_agent(row)?;
        let Some(tool) = agent.table.tools.get(&*sample.name) else {
            let nearest = nearest(&sample.name, agent.table.tools.keys().map(|name| &**name))
                .unwrap_or_default();
            return Err(ApiError::invalid(format!(
                "the agent has no tool `{}`; the nearest is `{nearest}`",
                truncate(&sample.name, 128)
            )));
        };
        let draft = tokio::task::block_in_place(|| draft_of(row, &agent, &sample))?;
        let drafted = draft.map(|draft| agent.table.policy_under(&draft, &tool.name));
        let policy = drafted
            .as_ref()
            .map_or(agent.table.policy(&tool.name), Option::as_ref);

        let refused = |failure: Failure| {
            ApiError::invalid(format!(
                "the call would be refused before any rule is read: {}",
                failure.message
            ))
        };
        let coerced = tool
            .check(Tape::from_value(&sample.arguments).root())
            .map_err(refused)?;
        let checked = Tape::from_value(coerced.as_ref().unwrap_or(&sample.arguments));
        if policy.is_some_and(|policy| policy.reads_arguments) {
            tool.handler
                .refuse_shadowing(checked.root())
                .map_err(refused)?;
        }
        let arguments = tool.handler.as_sent(checked.root()).map_err(refused)?;

        let mut user = None;
        if let Some(name) = &sample.user {
            user = users::rows::named(&self.store().pool, agent.workspace, name)
                .await?
                .pop();
        }
        let own_groups = user
            .as_ref()
            .and_then(|user| Some(&user.profile.as_ref()?.groups[..]));
        let subject = Subject {
            name: sample.user.as_deref(),
            groups: sample.groups.as_deref().or(own_groups),
        };
        let mut decision = policy
            .map(|policy| {
                policy.decide(tool.for_rules(Tape::from_value(&arguments).root()), subject)
            })
            .unwrap_or_default();
        let charge = decision.charge;
        let mut remaining = None;
        if let Some((policy, charge)) = policy.zip(charge) {
            let unknown = || {
                Some(UserId::of_application(
                    agent.workspace,
                    sample.user.as_deref()?,
                ))
            };
            remaining = self
                .remaining_of(
                    &agent,
                    charge,
                    user.as_ref().map(|user| UserId(user.id)).or_else(unknown),
                )
                .await?;
            if remaining.is_some_and(|remaining| remaining < charge.amount) {
                decision = policy.past_limit(decision);
            }
        }
        let decided_by = match decision.decided_by {
            _ if decision.is_raised => Some("always_ask"),
            "" => None,
            rule => Some(rule),
        };
        Ok(RuleDecision {
            verdict: decision.verdict,
            decided_by: decided_by.map(str::to_owned),
            reason: decision.reason.map(str::to_owned),
            past_limit: decision.is_past_limit,
            amount: charge.map(|charge| charge.amount),
            remaining,
            arguments,
        })
    }

    async fn remaining_of(
        &self,
        agent: &Agent,
        charge: Charge<'_>,
        user: Option<UserId>,
    ) -> Result<Option<Money>, ApiError> {
        self.writer.catch_up_balances().await;
        let account = self
            .users
            .account(agent.workspace, charge.payer(agent.id, user))
            .await?;
        let remaining = |status| match status {
            BudgetStatus::Money {
                remaining_cents, ..
            } => Some(remaining_cents),
            BudgetStatus::Calls { .. } => None,
        };
        Ok(account
            .budget_statuses(&charge.budget())
            .into_iter()
            .filter_map(remaining)
            .min())
    }
}
