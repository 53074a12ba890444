//! The stage rules: what the agent's policy decides for a call, and what that takes of a rule's `up_to`.

use std::sync::atomic::Ordering::Relaxed;

use chrono::NaiveDate;

use super::context::CallContext;
use crate::config::Verdict;
use crate::json::{Json, Tape};
use crate::mcp::{Delivery, Failure, FailureCode};
use crate::rules::{Decision, Policy, Subject};
use crate::tool::{Agent, Tool};
use crate::usage::{RuleDebit, RuleReservation};

/// The decision on one call. Most calls have no policy, and then this is empty.
#[derive(Default)]
pub struct Ruling(Option<Box<Ruled>>);

struct Ruled {
    verdict: Verdict,
    decided_by: String,
    denial: Option<Failure>,
    reservation: Option<RuleReservation>,
}

impl Ruling {
    /// With `has_begun`, the call is resumed in the middle, so it has been counted and approved before.
    pub async fn of(
        context: CallContext<'_>,
        agent: &Agent,
        tool: &Tool,
        policy: &Policy,
        arguments: Json<'_>,
        has_begun: bool,
    ) -> Result<Self, Failure> {
        let user = context
            .request
            .principal
            .access
            .as_ref()
            .and_then(|access| access.user.as_deref());
        let groups = user
            .filter(|_| policy.reads_groups())
            .and_then(|user| user.groups());
        let subject = Subject {
            name: user.map(|user| &*user.name),
            groups: groups.as_deref(),
        };
        let sent = tool.arguments_for(policy, arguments)?;
        let sent = sent.as_ref().map(Tape::from_value);
        let mut decision = policy.decide(
            tool.for_rules(sent.as_ref().map_or(arguments, Tape::root)),
            subject,
        );

        let mut reservation = None;
        if let Some(charge) = decision
            .charge
            .filter(|charge| !has_begun && !charge.amount.is_zero())
        {
            let payer = charge.payer(agent.id, user.map(|user| user.id));
            let reserve = async {
                let account = context.worker.users.account(agent.workspace, payer).await?;
                account.is_recent.store(true, Relaxed);
                RuleReservation::take(account, payer, charge.amount, &charge.budget()).await
            };
            // Boxed, so that it adds nothing to the size of the calls that have no `up_to`.
            reservation = Box::pin(reserve).await?;
            if reservation.is_none() {
                decision = policy.past_limit(decision);
            }
        }
        Ok(Self(Some(Box::new(Ruled {
            verdict: decision.verdict,
            decided_by: decision.decided_by.to_owned(),
            denial: (decision.verdict == Verdict::Deny).then(|| denial(&decision)),
            reservation,
        }))))
    }

    pub fn verdict(&self) -> Verdict {
        self.0
            .as_ref()
            .map_or(Verdict::Allow, |ruled| ruled.verdict)
    }

    pub fn decided_by(&self) -> &str {
        self.0.as_ref().map_or("", |ruled| &ruled.decided_by)
    }

    pub fn enforce(&self) -> Result<(), Failure> {
        self.0
            .as_ref()
            .and_then(|ruled| ruled.denial.clone())
            .map_or(Ok(()), Err)
    }

    /// What the call takes of its rule's `up_to`.
    pub fn debit(&self) -> Option<RuleDebit> {
        Some(self.0.as_ref()?.reservation.as_ref()?.debit)
    }

    /// Gives that back if the call has done nothing.
    pub fn settle(&mut self, failure: Option<&Failure>) {
        if let Some(ruled) = &mut self.0
            && failure.is_some_and(has_done_nothing)
        {
            ruled.reservation = None;
        }
    }

    /// `day` is that of the call's usage row.
    pub fn charge(self, day: NaiveDate) {
        if let Some(reservation) = self.0.and_then(|ruled| ruled.reservation) {
            reservation.charge(day);
        }
    }
}

/// Any other failure, such as a timeout, may have come after the upstream acted.
fn has_done_nothing(failure: &Failure) -> bool {
    // One that is suspended in the middle is not counted again when it goes on.
    if failure
        .suspension
        .as_ref()
        .is_some_and(|suspension| !suspension.frames.is_empty())
    {
        return false;
    }
    failure.delivery == Delivery::NotSent
        || failure.code == FailureCode::InputRequired
        || failure
            .upstream_status()
            .is_some_and(|status| status.is_client_error())
}

fn denial(decision: &Decision<'_>) -> Failure {
    let failure = Failure::new(FailureCode::DeniedByRule, decision.denial())
        .with("rule", decision.decided_by);
    match decision.reason {
        Some(reason) => failure.with("reason", reason),
        None => failure,
    }
}
