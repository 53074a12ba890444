//! Announces spent budgets and low credits, in the transaction that stores the calls behind them.

use std::collections::{BTreeMap, BTreeSet};

use chrono::NaiveDate;
use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use super::credits;
use super::record::Row;
use super::spending_limit::{BudgetStatus, SpendingLimit};
use crate::config::{self, AgentId, Event, Money, WorkspaceId, WorkspaceSettings};
use crate::mcp::FailureCode;
use crate::store::outbox::{self, OutboxEvent};
use crate::store::resources;

/// Who, in one batch, paid or was refused. The flag says that they were refused.
#[derive(Default)]
pub struct Alerts {
    workspaces: BTreeMap<WorkspaceId, bool>,
    agents: BTreeMap<(WorkspaceId, AgentId, NaiveDate), bool>,
}

impl Alerts {
    pub fn note_debit(&mut self, workspace: WorkspaceId, agent: AgentId, day: NaiveDate) {
        self.workspaces.entry(workspace).or_default();
        self.agents.entry((workspace, agent, day)).or_default();
    }

    pub fn note_failure(&mut self, row: &Row<'_>) {
        if row.error_code == FailureCode::InsufficientCredits.as_str() {
            self.workspaces.insert(row.workspace, true);
        } else if row.error_code == FailureCode::BudgetExceeded.as_str() {
            self.agents
                .insert((row.workspace, row.agent, row.day()), true);
        }
    }

    /// To be called once the batch's debits are in.
    pub async fn raise(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let everyone = self
            .workspaces
            .keys()
            .chain(self.agents.keys().map(|(workspace, ..)| workspace));
        let everyone = Vec::from_iter(BTreeSet::from_iter(everyone.map(|workspace| workspace.0)));
        if everyone.is_empty() {
            return Ok(());
        }
        let listening =
            BTreeSet::from_iter(outbox::listening(db, &everyone, Event::CreditsLow).await?);
        for (workspace, was_refused) in self
            .workspaces
            .iter()
            .filter(|(workspace, _)| listening.contains(&workspace.0))
        {
            low_credits(db, *workspace, *was_refused).await?;
        }
        let listening =
            BTreeSet::from_iter(outbox::listening(db, &everyone, Event::BudgetSpent).await?);
        for (&(workspace, agent, day), was_refused) in &self.agents {
            if listening.contains(&workspace.0) {
                spent_budget(db, workspace.0, agent.0, day, *was_refused).await?;
            }
        }
        Ok(())
    }
}

/// Once between two top-ups.
async fn low_credits(
    db: &mut PgConnection,
    workspace: WorkspaceId,
    was_refused: bool,
) -> sqlx::Result<()> {
    let row = resources::by_id(&mut *db, workspace.0).await?;
    let Some(settings) = row.and_then(|row| row.body::<WorkspaceSettings>().ok()) else {
        return Ok(());
    };
    let (balance, mark) = (
        credits::balance(&mut *db, workspace).await?,
        settings.low_credits(),
    );
    if balance.balance_cents >= mark && !was_refused {
        return Ok(());
    }
    let notice = OutboxEvent {
        workspace: workspace.0,
        event: Event::CreditsLow,
        summary: format!("Credits are low: {} cents are left.", balance.balance_cents),
        data: json!({"balance_cents": balance.balance_cents, "low_credits_cents": mark}),
    };
    outbox::publish_once(
        db,
        &format!("credits/{}/{}", workspace.0, balance.credited_cents),
        &notice,
    )
    .await
}

/// Once for each period and limit.
async fn spent_budget(
    db: &mut PgConnection,
    workspace: Uuid,
    agent: Uuid,
    day: NaiveDate,
    was_refused: bool,
) -> sqlx::Result<()> {
    let Some(row) = resources::by_id(&mut *db, agent).await? else {
        return Ok(());
    };
    let budget = row.body::<config::Agent>().unwrap_or_default().budget;
    let mut statuses = Vec::new();
    for SpendingLimit { amount, period } in SpendingLimit::of_budget(&budget) {
        let Some(period) = period else { continue };
        let days = period.around(day);
        let sum = sqlx::query_scalar(
            "SELECT (coalesce(sum(spent_cents), 0) * 10000)::bigint FROM agent_spending WHERE agent_id = $1 AND day >= $2 AND day < $3",
        );
        let sum = sum.bind(agent).bind(days.start).bind(days.end);
        let spent = Money(sum.fetch_one(&mut *db).await?);
        statuses.push(BudgetStatus::new(period, day, amount, spent));
    }
    let tightest = statuses.iter().min_by_key(|status| status.remaining_cents);
    let Some(status) = tightest else {
        return Ok(());
    };
    if !was_refused && !status.remaining_cents.is_zero() {
        return Ok(());
    }
    let period = status.period.name();
    let limit = status.limit_cents;
    let mut data = json!(status);
    data["agent"] = json!(row.slug);
    data["deployed_agent_id"] = json!(agent);
    let summary = format!(
        "{} has reached its budget for the {period}: {} of {limit} cents are spent.",
        row.slug, status.spent_cents
    );
    let event = OutboxEvent {
        workspace,
        event: Event::BudgetSpent,
        summary,
        data,
    };
    let renews_on = status.resets_at.date_naive();
    let key = format!("budget/{agent}/{period}/{renews_on}/{limit}");
    outbox::publish_once(db, &key, &event).await
}
