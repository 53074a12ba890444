//! Publishes `budget.spent` and `credits.low` in the transaction that stores the calls that caused them.

use std::collections::{BTreeMap, BTreeSet};

use chrono::NaiveDate;
use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use super::amount::{Amount, Unit};
use super::credits;
use super::record::{CALLER_BUDGET_SPENT, Row};
use super::spending_limit::{LimitUse, SpendingLimit};
use crate::config::{self, AgentId, Event, Money, WorkspaceId, WorkspaceSettings};
use crate::mcp::FailureCode;
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources;
use crate::store::{BEGIN_WRITE, Store};

/// The workspaces and agents that were charged or rejected in one batch. A value is `true` if a call
/// was rejected for lack of credits or budget.
#[derive(Default)]
pub struct Alerts {
    workspaces: BTreeMap<WorkspaceId, bool>,
    agents: BTreeMap<(WorkspaceId, AgentId, NaiveDate), bool>,
}

impl Alerts {
    pub fn record_workspace_debit(&mut self, workspace: WorkspaceId) {
        self.workspaces.entry(workspace).or_default();
    }

    pub fn record_agent_debit(&mut self, row: &Row<'_>) {
        if !row.cost.is_zero() || row.is_counted {
            self.agents
                .entry((row.workspace, row.agent, row.day()))
                .or_default();
        }
    }

    pub fn record_failure(&mut self, row: &Row<'_>) {
        if row.error_code == FailureCode::InsufficientCredits.as_str() {
            self.workspaces.insert(row.workspace, true);
        } else if row.error_code == FailureCode::BudgetExceeded.as_str()
            && !row.error_message.ends_with(CALLER_BUDGET_SPENT)
        {
            self.agents
                .insert((row.workspace, row.agent, row.day()), true);
        }
    }

    /// Must be called after the batch's debits are stored.
    pub async fn publish(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let mut workspace_ids = BTreeSet::new();
        workspace_ids.extend(self.workspaces.keys().map(|workspace| workspace.0));
        workspace_ids.extend(self.agents.keys().map(|(workspace, ..)| workspace.0));
        let workspace_ids = Vec::from_iter(workspace_ids);
        if workspace_ids.is_empty() {
            return Ok(());
        }
        let listening =
            BTreeSet::from_iter(outbox::listening(db, &workspace_ids, Event::CreditsLow).await?);
        for (workspace, was_rejected) in &self.workspaces {
            if listening.contains(&workspace.0) {
                publish_credits_low(db, *workspace, *was_rejected).await?;
            }
        }
        let listening =
            BTreeSet::from_iter(outbox::listening(db, &workspace_ids, Event::BudgetSpent).await?);
        for (&(workspace, agent, day), was_rejected) in &self.agents {
            if listening.contains(&workspace.0) {
                publish_budget_spent(db, workspace.0, agent.0, day, *was_rejected).await?;
            }
        }
        Ok(())
    }
}

/// For a debit that no call has made.
pub async fn alert_if_credits_low(store: &Store, workspace: WorkspaceId) -> sqlx::Result<()> {
    let mut alerts = Alerts::default();
    alerts.record_workspace_debit(workspace);
    let mut transaction = store.pool.begin_with(BEGIN_WRITE).await?;
    alerts.publish(&mut transaction).await?;
    transaction.commit().await
}

/// Publishes at most once between two top-ups.
async fn publish_credits_low(
    db: &mut PgConnection,
    workspace: WorkspaceId,
    was_rejected: bool,
) -> sqlx::Result<()> {
    let row = resources::by_id(&mut *db, workspace.0).await?;
    let Some(settings) = row.and_then(|row| row.body::<WorkspaceSettings>().ok()) else {
        return Ok(());
    };
    let balance = credits::balance(&mut *db, workspace).await?;
    let threshold = settings.low_credits();
    if balance.balance_cents >= threshold && !was_rejected {
        return Ok(());
    }
    let event = OutboxEvent {
        workspace: workspace.0,
        event: Event::CreditsLow,
        summary: format!("Credits are low: {} cents are left.", balance.balance_cents),
        data: json!({"balance_cents": balance.balance_cents, "low_credits_cents": threshold}),
    };
    let key = format!("credits/{}/{}", workspace.0, balance.topped_up);
    outbox::publish_once(db, &key, &event).await
}

/// Publishes at most once for each period and limit.
async fn publish_budget_spent(
    db: &mut PgConnection,
    workspace: Uuid,
    agent: Uuid,
    day: NaiveDate,
    was_rejected: bool,
) -> sqlx::Result<()> {
    let Some(row) = resources::by_id(&mut *db, agent).await? else {
        return Ok(());
    };
    let budget = row.body::<config::Agent>().unwrap_or_default().budget;
    let mut uses = Vec::new();
    for limit in SpendingLimit::of_budget(&budget) {
        let Some(period) = limit.period else { continue };
        let days = period.around(day);
        let sum = sqlx::query_as(
            "SELECT (coalesce(sum(spent_cents), 0) * 10000)::bigint, coalesce(sum(calls), 0)::bigint
            FROM agent_spending WHERE agent_id = $1 AND day >= $2 AND day < $3",
        );
        let sum = sum.bind(agent).bind(days.start).bind(days.end);
        let (money, calls) = sum.fetch_one(&mut *db).await?;
        uses.push(LimitUse {
            limit,
            used: Amount::new(money, calls)[limit.unit],
            renews_on: Some(days.end),
        });
    }
    // A call can be too dear for a budget of money that is not used up. A budget of calls rejects one only at its end.
    let is_spent = |limit_use: &LimitUse| {
        limit_use.remaining() <= 0 || (was_rejected && limit_use.limit.unit == Unit::Money)
    };
    let tightest = uses
        .into_iter()
        .filter(is_spent)
        .min_by_key(|limit_use| limit_use.remaining().max(0));
    let Some(
        limit_use @ LimitUse {
            limit:
                SpendingLimit {
                    unit,
                    amount,
                    period: Some(period),
                },
            used,
            renews_on: Some(renews_on),
        },
    ) = tightest
    else {
        return Ok(());
    };
    let period = period.name();
    let (spent, limit) = match unit {
        Unit::Money => (
            format!("{} of {} cents", Money(used), Money(amount)),
            Money(amount).to_string(),
        ),
        Unit::Calls => (
            format!("{used} of {amount} calls"),
            format!("{amount} calls"),
        ),
    };
    let mut data = json!(limit_use.status());
    data["agent"] = json!(row.slug);
    data["deployed_agent_id"] = json!(agent);
    let event = OutboxEvent {
        workspace,
        event: Event::BudgetSpent,
        summary: format!(
            "{} has reached its budget for the {period}: {spent} are spent.",
            row.slug
        ),
        data,
    };
    let key = format!("budget/{agent}/{period}/{renews_on}/{limit}");
    outbox::publish_once(db, &key, &event).await
}
