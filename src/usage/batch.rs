//! A range of the spool prepared for PostgreSQL, and the transaction that stores it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BufMut;
use chrono::{DateTime, NaiveDate, Utc};
use serde::Serialize;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::account::{Bucket, Payer};
use super::alerts::Alerts;
use super::record::Row;
use super::sessions::Activity;
use super::source_health::Observations;
use super::spool::Segment;
use crate::config::{AgentId, Money, WorkspaceId};
use crate::json::{replace_nul, write_string};
use crate::mcp::FailureCode;
use crate::store::{BEGIN_WRITE, StoreError};

/// The upper bounds of the latency buckets; one more bucket holds the rest. Stored rollups depend on these.
pub const LATENCY_BOUNDS_MS: [u32; 26] = [
    1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 500, 750, 1_000, 1_500, 2_000,
    3_000, 5_000, 7_500, 10_000, 20_000, 30_000,
];
const HOUR: i64 = 3_600_000_000;
/// PostgreSQL counts microseconds from the year 2000.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

pub struct Batch {
    pub segment: Uuid,
    pub start: u64,
    pub end: u64,
    pub rows: usize,
    /// How many of its bytes in the spool are each workspace's.
    pub lengths: foldhash::HashMap<WorkspaceId, u64>,
    /// Sorted, as the rollups are, so that replicas lock rows in one order.
    pub debits: BTreeMap<(Payer, Bucket), Money>,
    sessions: Activity,
    alerts: Alerts,
    health: Observations,
    days: Vec<NaiveDate>,
    copy: Vec<u8>,
    rollups: String,
}

#[derive(Serialize)]
struct Rollup<'a> {
    workspace_id: WorkspaceId,
    hour: DateTime<Utc>,
    agent_id: AgentId,
    tool_name: &'a str,
    #[serde(flatten)]
    sums: &'a Sums,
    last_call_at: DateTime<Utc>,
}

#[derive(Default, Serialize)]
struct Sums {
    calls: u64,
    errors: u64,
    cost_cents: Money,
    latency_ms_sum: u64,
    latency_histogram: [u64; LATENCY_BOUNDS_MS.len() + 1],
    #[serde(skip)]
    last_call_at: i64,
}

impl Sums {
    fn add(&mut self, row: &Row<'_>) {
        self.calls += 1;
        self.errors += u64::from(!row.error_code.is_empty());
        self.cost_cents.0 += row.cost.0;
        self.latency_ms_sum += u64::from(row.latency_ms);
        let bucket = LATENCY_BOUNDS_MS.partition_point(|bound| *bound < row.latency_ms);
        self.latency_histogram[bucket] += 1;
        self.last_call_at = self.last_call_at.max(row.created_at);
    }
}

impl Batch {
    pub fn new(segment: Uuid, start: u64, end: u64, rows: &[Row<'_>]) -> Self {
        let mut copy = Vec::with_capacity(rows.len() * 240 + 32);
        copy.put_slice(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
        let mut hours: BTreeMap<_, Sums> = BTreeMap::new();
        let mut sessions = Activity::default();
        let mut alerts = Alerts::default();
        for row in rows {
            write_copy_row(&mut copy, row);
            sessions.add_call(row);
            alerts.record_failure(row);
            let tool = if row.error_code == FailureCode::UnknownTool.as_str() {
                ""
            } else {
                row.tool
            };
            let key = (row.workspace, row.created_at / HOUR, row.agent, tool);
            hours.entry(key).or_default().add(row);
        }
        copy.put_i16(-1);

        let time = |micros| DateTime::from_timestamp_micros(micros).unwrap_or_default();
        let mut debits = BTreeMap::<_, Money>::new();
        let mut days = BTreeSet::new();
        let mut rollups = Vec::new();
        for (&(workspace_id, hour, agent_id, tool_name), sums) in &hours {
            let hour = time(hour * HOUR);
            let last_call_at = time(sums.last_call_at);
            if !sums.cost_cents.is_zero() {
                for payer in [Payer::Workspace(workspace_id), Payer::Agent(agent_id)] {
                    let bucket = payer.bucket(hour.date_naive());
                    debits.entry((payer, bucket)).or_default().0 += sums.cost_cents.0;
                }
                alerts.record_debit(workspace_id, agent_id, hour.date_naive());
            }
            days.insert(hour.date_naive());
            rollups.push(Rollup {
                workspace_id,
                hour,
                agent_id,
                tool_name,
                sums,
                last_call_at,
            });
        }
        let rollups = serde_json::to_string(&rollups).unwrap_or_default();
        Self {
            segment,
            start,
            end,
            rows: rows.len(),
            lengths: Default::default(),
            debits,
            sessions,
            alerts,
            health: Observations::of(rows),
            days: days.into_iter().collect(),
            copy,
            rollups,
        }
    }

    /// Stores the batch if the segment's cursor is at the batch's start, and returns the cursor's new
    /// offset. It is idempotent, so it may be retried after any failure, even one during the commit.
    pub async fn store(&self, db: &mut PgConnection) -> Result<u64, StoreError> {
        // Outside the transaction, so that a new day's lock on the table is held for a moment only.
        sqlx::query("SELECT ensure_usage_partition(day) FROM unnest($1) day")
            .bind(&self.days)
            .execute(&mut *db)
            .await?;
        let mut transaction = db.begin_with(BEGIN_WRITE).await?;
        let lock = sqlx::query_scalar(
            "INSERT INTO spool_cursors VALUES ($1, $2) ON CONFLICT (segment) DO UPDATE SET segment = $1 RETURNING stored_bytes",
        );
        let stored: i64 = lock
            .bind(self.segment)
            .bind(Segment::START.cast_signed())
            .fetch_one(&mut *transaction)
            .await?;
        if stored.cast_unsigned() != self.start {
            transaction.rollback().await?;
            return Ok(stored.cast_unsigned());
        }
        let advance = sqlx::query("UPDATE spool_cursors SET stored_bytes = $2 WHERE segment = $1");
        advance
            .bind(self.segment)
            .bind(self.end.cast_signed())
            .execute(&mut *transaction)
            .await?;
        let mut copy = transaction
            .copy_in_raw(
                "COPY usage_logs (id, workspace_id, created_at, latency_ms, cost_cents, provider_id, status, metadata)
                FROM STDIN (FORMAT binary)",
            )
            .await?;
        for chunk in self.copy.chunks(256 << 10) {
            copy.send(chunk).await?;
        }
        copy.finish().await?;
        sqlx::query(
            "INSERT INTO usage_hourly AS old SELECT * FROM json_populate_recordset(NULL::usage_hourly, $1::json)
            ON CONFLICT (workspace_id, hour, agent_id, tool_name) DO UPDATE SET
                calls = old.calls + excluded.calls,
                errors = old.errors + excluded.errors,
                cost_cents = old.cost_cents + excluded.cost_cents,
                latency_ms_sum = old.latency_ms_sum + excluded.latency_ms_sum,
                latency_histogram = ARRAY(SELECT a + b FROM unnest(old.latency_histogram, excluded.latency_histogram) AS t(a, b)),
                last_call_at = greatest(old.last_call_at, excluded.last_call_at)",
        )
        .bind(&self.rollups)
        .execute(&mut *transaction)
        .await?;
        self.store_debits(&mut transaction).await?;
        self.sessions.store(&mut transaction).await?;
        self.health.store(&mut transaction).await?;
        self.alerts.publish(&mut transaction).await?;
        transaction.commit().await?;
        Ok(self.end)
    }

    async fn store_debits(&self, db: &mut PgConnection) -> sqlx::Result<()> {
        let mut payers = Vec::new();
        let mut days = Vec::new();
        let mut amounts = Vec::new();
        for (&(payer, bucket), amount) in &self.debits {
            payers.push(payer.id());
            days.push(bucket.day());
            amounts.push(amount.0);
        }
        // Workspaces have no day, and agents have one.
        let statements = [
            "INSERT INTO balances AS old (workspace_id, spent_cents)
            SELECT id, units * 0.0001 FROM unnest($1, $2, $3) AS t(id, day, units) WHERE day IS NULL
            ON CONFLICT (workspace_id) DO UPDATE SET spent_cents = old.spent_cents + excluded.spent_cents, changed_by = DEFAULT",
            "INSERT INTO agent_spending AS old (agent_id, day, spent_cents)
            SELECT id, day, units * 0.0001 FROM unnest($1, $2, $3) AS t(id, day, units) WHERE day IS NOT NULL
            ON CONFLICT (agent_id, day) DO UPDATE SET spent_cents = old.spent_cents + excluded.spent_cents, changed_by = DEFAULT",
        ];
        for statement in statements {
            let query = sqlx::query(statement)
                .bind(&payers)
                .bind(&days)
                .bind(&amounts);
            query.execute(&mut *db).await?;
        }
        Ok(())
    }
}

/// One tuple of PostgreSQL's binary `COPY` format: a count of fields, then each with its length.
fn write_copy_row(out: &mut Vec<u8>, row: &Row<'_>) {
    fn field(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        out.put_u32(0);
        let start = out.len();
        write(out);
        let len = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    }
    out.put_i16(8);
    field(out, |out| out.put_slice(row.id.as_bytes()));
    field(out, |out| out.put_slice(row.workspace.0.as_bytes()));
    field(out, |out| out.put_i64(row.created_at - POSTGRES_EPOCH));
    field(out, |out| out.put_u32(row.latency_ms));
    // A numeric is its count of digits, the weight of the first, a sign and a scale, then digits in base 10,000.
    field(out, |out| {
        for header in [5, 3, 0, 4] {
            out.put_u16(header);
        }
        for exponent in (0..5).rev() {
            let digit = row.cost.0 / 10_000_i64.pow(exponent) % 10_000;
            out.put_u16(digit as u16);
        }
    });
    field(out, |out| out.put_slice(row.provider.as_bytes()));
    let status = if row.error_code.is_empty() {
        "success"
    } else {
        "error"
    };
    field(out, |out| out.put_slice(status.as_bytes()));
    field(out, |out| {
        out.put_slice(b"\x01{\"tool_name\":");
        // PostgreSQL rejects NUL in JSON, and one rejected row would block its batch forever.
        write_string(out, &replace_nul(row.tool));
        out.put_slice(b",\"deployed_agent_id\":\"");
        let mut buffer = Uuid::encode_buffer();
        let agent_id = row.agent.0.hyphenated().encode_lower(&mut buffer);
        out.put_slice(agent_id.as_bytes());
        out.push(b'"');
        let rest = [
            (r#","error_code":"#, row.error_code),
            (r#","error_message":"#, row.error_message),
            (r#","request_id":"#, row.request_id),
            (r#","session_id":"#, row.session),
            (r#","arguments":"#, row.arguments),
            (r#","result":"#, row.result),
        ];
        for (key, text) in rest.into_iter().filter(|(_, text)| !text.is_empty()) {
            out.put_slice(key.as_bytes());
            write_string(out, &replace_nul(text));
        }
        if let Ok(status) = row.upstream_status.parse::<u16>() {
            out.put_slice(br#","upstream_status":"#);
            crate::json::write(out, &status);
        }
        out.push(b'}');
    });
}
