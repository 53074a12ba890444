//! Reads what has been spent and credited on any replica, and gives that to the accounts.

use std::collections::HashMap;

use sqlx::PgConnection;
use uuid::Uuid;

use super::Accounts;
use super::amount::Amount;
use super::caller_spending::{self, DayTotal};
use super::payer::{Bucket, Payer};
use crate::config::{AgentId, Money, WorkspaceId};

impl Accounts {
    /// Reads what transactions from `horizon` on have changed, and the totals of `callers`. Zero reads all. Every transaction
    /// older than the horizon that this returns has been seen.
    pub(super) async fn read_balances(
        &self,
        db: &mut PgConnection,
        horizon: i64,
        callers: &[Uuid],
        is_alone: bool,
    ) -> sqlx::Result<i64> {
        let mut spent = HashMap::new();
        if horizon == 0 {
            // This reads every row, so one that is missing has been lost.
            for subtotal in self.subtotals() {
                spent.insert(subtotal, Amount::ZERO);
            }
        }

        // The query returns a row even if no balance has changed, to carry the horizon.
        type Balance = (i64, Option<Uuid>, Option<Money>, Option<Money>);
        let query = sqlx::query_as(
            "SELECT horizon::text::bigint, workspace_id, (credited_cents * 10000)::bigint, (spent_cents * 10000)::bigint
            FROM pg_snapshot_xmin(pg_current_snapshot()) horizon LEFT JOIN balances ON changed_by >= $1::text::xid8",
        );
        let balances: Vec<Balance> = query.bind(horizon).fetch_all(&mut *db).await?;
        let mut next_horizon = horizon;
        let mut credited = Vec::new();
        for (row_horizon, workspace, all_credited, all_spent) in balances {
            next_horizon = row_horizon;
            if let (Some(workspace), Some(all_credited), Some(all_spent)) =
                (workspace, all_credited, all_spent)
            {
                let payer = Payer::Workspace(WorkspaceId(workspace));
                spent.insert((payer, Bucket::AllTime), Amount::new(all_spent, 0));
                credited.push((payer, all_credited));
            }
        }

        let query = sqlx::query_as(
            "SELECT agent_id, day, (spent_cents * 10000)::bigint, calls FROM agent_spending
            WHERE changed_by >= $1::text::xid8 AND day > current_date - 33",
        );
        // Planned anew each time, because a plan for any horizon would read the whole table.
        let query = query.bind(horizon).persistent(false);
        let rows: Vec<DayTotal> = query.fetch_all(&mut *db).await?;
        for (agent, day, money, calls) in rows {
            let payer = Payer::Agent(AgentId(agent));
            spent.insert((payer, Bucket::Day(day)), Amount::new(money, calls));
        }
        // A lone replica would only read back its own debits, and there is one for each busy user.
        if horizon == 0 || !is_alone {
            self.record_caller_totals(self.changed_caller_totals(db, horizon).await?);
        }
        self.record_caller_totals(caller_spending::totals_of(db, callers).await?);

        // Debits come first. The other way round, a call could spend credit that is already gone.
        for ((payer, bucket), total) in spent {
            let lost = self.of(payer).record_total(bucket, total);
            log_lost_spending(payer, lost, "this replica still counts it as spent");
        }
        for (payer, total) in credited {
            self.of(payer).record_credited(total);
        }
        Ok(next_horizon)
    }
}

/// Agents are left out, because what they spend is also their workspace's.
pub fn log_lost_spending(payer: Payer, lost: Money, remedy: &str) {
    if let Payer::Workspace(workspace) = payer
        && !lost.is_zero()
    {
        tracing::error!(
            workspace = %workspace.0,
            lacking_cents = %lost,
            "the database lacks spending that it had, as after a failover to a copy that is behind; {remedy}"
        );
    }
}
