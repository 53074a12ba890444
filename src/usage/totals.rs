//! What some calls add to the hourly totals and to their payers' spending, and the statements that add it.
//!
//! Rows are written in the order of their keys, so that replicas lock them in one order.

use chrono::{DateTime, Utc};
use foldhash::HashMap;
use sqlx::{AssertSqlSafe, PgConnection};
use uuid::Uuid;

use super::amount::Amount;
use super::payer::{Bucket, Payer};
use super::record::Row;
use crate::config::{AgentId, Money, UserId, WorkspaceId};
use crate::json::replace_nul;
use crate::mcp::FailureCode;

/// The upper bounds of the latency buckets; one more bucket holds the rest. Stored rollups depend on these.
pub const LATENCY_BOUNDS_MS: [u32; 26] = [
    1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 500, 750, 1_000, 1_500, 2_000,
    3_000, 5_000, 7_500, 10_000, 20_000, 30_000,
];
const BUCKETS: usize = LATENCY_BOUNDS_MS.len() + 1;
const HOUR: i64 = 3_600_000_000;

/// The workspace, the hours since 1970, the agent and the tool.
pub fn hourly_key<'a>(row: &Row<'a>) -> (WorkspaceId, i64, AgentId, &'a str) {
    let is_unknown = row.error_code == FailureCode::UnknownTool.as_str();
    let tool = if is_unknown { "" } else { row.tool };
    (row.workspace, row.created_at / HOUR, row.agent, tool)
}

#[derive(Default)]
pub struct HourlyTotals {
    of_all: Rollup,
    of_users: Rollup,
}

/// The parts of an [`hourly_key`], and in the table `user_hourly` the user.
type RollupKey = (WorkspaceId, i64, AgentId, Box<str>, Option<UserId>);

#[derive(Default)]
struct Rollup(HashMap<RollupKey, Sums>);

#[derive(Default)]
struct Sums {
    calls: i64,
    errors: i64,
    cost: Money,
    latency_ms_sum: i64,
    latency_histogram: [i32; BUCKETS],
    last_call_at: i64,
}

impl HourlyTotals {
    pub fn add(&mut self, row: &Row<'_>) {
        self.of_all.add(row, None);
        if row.user.is_some() {
            self.of_users.add(row, row.user);
        }
    }

    pub async fn store(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        self.of_all.store(db, "usage_hourly", "").await?;
        self.of_users.store(db, "user_hourly", ", user_id").await
    }
}

impl Rollup {
    fn add(&mut self, row: &Row<'_>, user: Option<UserId>) {
        let (workspace, hour, agent, tool) = hourly_key(row);
        let sums = self
            .0
            .entry((workspace, hour, agent, replace_nul(tool).into(), user))
            .or_default();
        sums.calls += 1;
        sums.errors += i64::from(!row.error_code.is_empty());
        sums.cost.0 += row.cost.0;
        sums.latency_ms_sum += i64::from(row.latency_ms);
        let bucket = LATENCY_BOUNDS_MS.partition_point(|bound| *bound < row.latency_ms);
        sums.latency_histogram[bucket] += 1;
        sums.last_call_at = sums.last_call_at.max(row.created_at);
    }

    async fn store(
        &self,
        db: &mut PgConnection,
        table: &str,
        user_column: &str,
    ) -> sqlx::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut rows = Vec::from_iter(&self.0);
        rows.sort_unstable_by_key(|(key, _)| *key);
        let (keys, sums): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let time = |micros| DateTime::<Utc>::from_timestamp_micros(micros).unwrap_or_default();
        let column = |field: fn(&Sums) -> i64| Vec::from_iter(sums.iter().copied().map(field));
        let histograms = Vec::from_iter(
            sums.iter()
                .flat_map(|sums| sums.latency_histogram)
                .map(i64::from),
        );

        // Bucket by bucket, because a subquery for each row takes several times as long.
        let added = (1..=BUCKETS)
            .map(|at| format!("old.latency_histogram[{at}] + excluded.latency_histogram[{at}]"));
        let added = Vec::from_iter(added).join(", ");
        let statement = format!(
            "INSERT INTO {table} AS old
            SELECT workspace_id, hour, agent_id, tool_name, calls, errors, units * 0.0001, latency_ms_sum,
                ($10::bigint[])[(n - 1) * {BUCKETS} + 1 : n * {BUCKETS}], last_call_at{user_column}
            FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $11) WITH ORDINALITY
                AS t(workspace_id, hour, agent_id, tool_name, calls, errors, units, latency_ms_sum, last_call_at, user_id, n)
            ON CONFLICT (workspace_id, hour, agent_id, tool_name{user_column}) DO UPDATE SET
                calls = old.calls + excluded.calls,
                errors = old.errors + excluded.errors,
                cost_cents = old.cost_cents + excluded.cost_cents,
                latency_ms_sum = old.latency_ms_sum + excluded.latency_ms_sum,
                latency_histogram = ARRAY[{added}],
                last_call_at = greatest(old.last_call_at, excluded.last_call_at)"
        );
        sqlx::query(AssertSqlSafe(statement))
            .bind(Vec::from_iter(
                keys.iter().map(|(workspace, ..)| workspace.0),
            ))
            .bind(Vec::from_iter(
                keys.iter().map(|(_, hour, ..)| time(hour * HOUR)),
            ))
            .bind(Vec::from_iter(keys.iter().map(|(_, _, agent, ..)| agent.0)))
            .bind(Vec::from_iter(keys.iter().map(|(.., tool, _)| &**tool)))
            .bind(column(|sums| sums.calls))
            .bind(column(|sums| sums.errors))
            .bind(column(|sums| sums.cost.0))
            .bind(column(|sums| sums.latency_ms_sum))
            .bind(Vec::from_iter(
                sums.iter().map(|sums| time(sums.last_call_at)),
            ))
            .bind(histograms)
            .bind(Vec::from_iter(
                keys.iter().map(|(.., user)| user.map(|user| user.0)),
            ))
            .execute(db)
            .await?;
        Ok(())
    }
}

type Debit = (Payer, Bucket, Amount);

#[derive(Default)]
pub struct Debits(HashMap<(Payer, Bucket), Amount>);

impl Debits {
    pub fn add(&mut self, payer: Payer, row: &Row<'_>) {
        let is_counted = row.is_counted && !matches!(payer, Payer::Workspace(_));
        self.add_amount(payer, row, Amount::new(row.cost, is_counted.into()));
    }

    pub fn add_amount(&mut self, payer: Payer, row: &Row<'_>, amount: Amount) {
        if !amount.is_zero() {
            *self.0.entry((payer, payer.bucket(row.day()))).or_default() += amount;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Debit> {
        self.0
            .iter()
            .map(|(&(payer, bucket), amount)| (payer, bucket, *amount))
    }

    /// Takes them off the leases of `replica` too, if they were spent under those.
    pub async fn store(&self, db: &mut PgConnection, replica: Option<Uuid>) -> sqlx::Result<()> {
        let mut debits = Vec::from_iter(self.iter());
        debits.sort_unstable_by_key(|(payer, bucket, _)| (*payer, *bucket));
        let is_same_kind = |(one, ..): &Debit, (other, ..): &Debit| one.kind() == other.kind();
        for debits in debits.chunk_by(is_same_kind) {
            let (first_payer, ..) = debits[0];
            let insert = match first_payer {
                Payer::Workspace(_) => "INSERT INTO balances AS old (workspace_id, spent_cents) SELECT id, cents FROM debits
                    ON CONFLICT (workspace_id) DO UPDATE SET spent_cents = old.spent_cents + excluded.spent_cents, changed_by = DEFAULT",
                Payer::Agent(_) => "INSERT INTO agent_spending AS old (agent_id, day, spent_cents, calls) SELECT * FROM debits
                    ON CONFLICT (agent_id, day) DO UPDATE
                        SET spent_cents = old.spent_cents + excluded.spent_cents, calls = old.calls + excluded.calls, changed_by = DEFAULT",
                Payer::Caller(_) => "INSERT INTO caller_spending AS old (payer_id, day, spent_cents, calls) SELECT * FROM debits
                    ON CONFLICT (payer_id, day) DO UPDATE
                        SET spent_cents = old.spent_cents + excluded.spent_cents, calls = old.calls + excluded.calls, changed_by = DEFAULT",
            };
            let statement = format!(
                "WITH debits AS (SELECT id, day, units * 0.0001 AS cents, calls FROM unnest($1, $2, $3, $4) AS t(id, day, units, calls)),
                    lowered AS (UPDATE leases SET cents = greatest(leases.cents - spent.cents, 0), calls = greatest(leases.calls - spent.calls, 0)
                        FROM (SELECT id, sum(cents) AS cents, sum(calls) AS calls FROM debits GROUP BY id) spent
                        WHERE payer_id = spent.id AND payer_kind = $5 AND replica_id = $6)
                {insert}"
            );
            sqlx::query(AssertSqlSafe(statement))
                .bind(Vec::from_iter(debits.iter().map(|(payer, ..)| payer.id())))
                .bind(Vec::from_iter(
                    debits.iter().map(|(_, bucket, _)| bucket.day()),
                ))
                .bind(Vec::from_iter(
                    debits.iter().map(|(.., amount)| amount.money().0),
                ))
                .bind(Vec::from_iter(
                    debits.iter().map(|(.., amount)| amount.calls()),
                ))
                .bind(first_payer.kind())
                .bind(replica)
                .execute(&mut *db)
                .await?;
        }
        Ok(())
    }
}
