//! A range of the spool prepared for PostgreSQL, and the transaction that stores it.

use std::collections::BTreeSet;

use bytes::BufMut;
use chrono::NaiveDate;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::alerts::Alerts;
use super::amount::Amount;
use super::deferred::Deferred;
use super::payer::Payer;
use super::record::Row;
use super::sessions::Activity;
use super::source_health::Observations;
use super::spool::Segment;
use super::totals::{Debits, HourlyTotals};
use crate::config::WorkspaceId;
use crate::json::{replace_nul, write_string};
use crate::store::{BEGIN_WRITE, StoreError};

/// PostgreSQL counts microseconds from the year 2000.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

pub struct Batch {
    pub segment: Uuid,
    pub start: u64,
    pub end: u64,
    pub rows: usize,
    /// How many of its bytes in the spool are each workspace's.
    pub lengths: foldhash::HashMap<WorkspaceId, u64>,
    pub debits: Debits,
    hourly: HourlyTotals,
    /// What is left out of `debits` and `hourly`, and is added to the totals later.
    pub deferred: Option<Deferred>,
    sessions: Activity,
    alerts: Alerts,
    health: Observations,
    days: Vec<NaiveDate>,
    copy: Vec<u8>,
}

impl Batch {
    pub fn new(
        segment: Uuid,
        start: u64,
        end: u64,
        rows: &[Row<'_>],
        deferred: Option<Deferred>,
    ) -> Self {
        let budgeted = deferred.as_ref().map(|deferred| &deferred.budgeted);
        let mut batch = Self {
            segment,
            start,
            end,
            rows: rows.len(),
            lengths: Default::default(),
            debits: Debits::default(),
            hourly: HourlyTotals::default(),
            deferred: None,
            sessions: Activity::default(),
            alerts: Alerts::default(),
            health: Observations::of(rows),
            days: Vec::from_iter(BTreeSet::from_iter(rows.iter().map(Row::day))),
            copy: Vec::with_capacity(rows.len() * 256 + 32),
        };
        batch.copy.put_slice(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
        for row in rows {
            write_copy_row(&mut batch.copy, row);
            batch.sessions.add_call(row);
            batch.alerts.record_failure(row);
            batch.debits.add(Payer::Workspace(row.workspace), row);
            if let Some(user) = row.user {
                batch
                    .debits
                    .add(Payer::Caller(user.paired_with(row.agent.0)), row);
            }
            if let Some(token) = row.token {
                batch.debits.add(Payer::Caller(token), row);
            }
            if let Some(debit) = row.rule_debit {
                batch.debits.add_amount(
                    Payer::Caller(debit.payer),
                    row,
                    Amount::new(debit.amount, 0),
                );
            }
            if budgeted.is_none_or(|budgeted| budgeted.contains(&row.agent)) {
                batch.debits.add(Payer::Agent(row.agent), row);
                batch.alerts.record_agent_debit(row);
            }
            if deferred.is_none() {
                batch.hourly.add(row);
            }
        }
        batch.copy.put_i16(-1);
        batch.deferred = deferred;
        for (payer, ..) in batch.debits.iter() {
            if let Payer::Workspace(workspace) = payer {
                batch.alerts.record_workspace_debit(workspace);
            }
        }
        batch
    }

    /// Stores the batch if the segment's cursor is at the batch's start, and returns the cursor's new
    /// offset. It is idempotent, so it may be retried after any failure, even one during the commit.
    ///
    /// Its debits are taken off the leases of `replica`.
    pub async fn store(&self, db: &mut PgConnection, replica: Uuid) -> Result<u64, StoreError> {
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
        if let Some(deferred) = &self.deferred {
            deferred.store(&mut transaction).await?;
        }
        self.hourly.store(&mut transaction).await?;
        self.debits.store(&mut transaction, Some(replica)).await?;
        self.sessions.store(&mut transaction).await?;
        self.health.store(&mut transaction).await?;
        self.alerts.publish(&mut transaction).await?;
        transaction.commit().await?;
        Ok(self.end)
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
        if let Some(user) = row.user {
            out.put_slice(br#","user_id":""#);
            out.put_slice(user.0.hyphenated().encode_lower(&mut buffer).as_bytes());
            out.push(b'"');
        }
        let rest = [
            (r#","error_code":"#, row.error_code),
            (r#","error_message":"#, row.error_message),
            (r#","rule":"#, row.rule),
            (r#","site":"#, row.site),
            (r#","request_id":"#, row.request_id),
            (r#","session_id":"#, row.session),
            (r#","arguments":"#, row.arguments),
            (r#","result":"#, row.result),
        ];
        for (key, text) in rest.into_iter().filter(|(_, text)| !text.is_empty()) {
            out.put_slice(key.as_bytes());
            write_string(out, &replace_nul(text));
        }
        if row.is_replay {
            out.put_slice(br#","replay":true"#);
        }
        if let Ok(status) = row.upstream_status.parse::<u16>() {
            out.put_slice(br#","upstream_status":"#);
            crate::json::write(out, &status);
        }
        out.push(b'}');
    });
}
