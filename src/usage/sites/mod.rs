//! The use of websites' tools. It is summed in memory and stored in the background, so a crash loses the last seconds.

mod report;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use chrono::{DateTime, NaiveDate, Utc};
use parking_lot::Mutex;
use serde_json::json;
use smallvec::SmallVec;
use sqlx::{PgPool, PgTransaction};
use tokio::time::timeout;
use uuid::Uuid;

pub use report::{SiteReport, report};

pub const RETENTION_DAYS: u32 = 90;
const STORE_INTERVAL: Duration = Duration::from_secs(5);
const STORE_DEADLINE: Duration = Duration::from_secs(10);
/// A site's polls are noted once in each such period.
const POLL_PERIOD: Duration = Duration::from_secs(300);
/// The sums that wait to be stored. Past these, what would start another is dropped.
const MAX_SUMS: usize = 100_000;
const MAX_SUMS_PER_SITE: usize = 2_000;

/// One call of a site's tool, or one failure to register it.
pub struct SiteEvent<'a> {
    pub tool: &'a str,
    pub is_call: bool,
    /// The kind of error, or empty for a success.
    pub error: &'static str,
    pub millis: u64,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    day: NaiveDate,
    tool: SmallVec<[u8; 32]>,
    is_call: bool,
    error: &'static str,
}

#[derive(Default)]
struct Sum {
    count: u64,
    total_ms: u64,
    last_at: DateTime<Utc>,
}

#[derive(Default)]
struct Unstored {
    sums: foldhash::HashMap<Uuid, foldhash::HashMap<Key, Sum>>,
    sum_count: usize,
    polls: HashMap<Uuid, DateTime<Utc>>,
}

pub struct SiteUsage {
    unstored: Mutex<Unstored>,
    /// The number of the present [`POLL_PERIOD`], from 1.
    period: AtomicU32,
    storing: tokio::sync::Mutex<()>,
}

impl Default for SiteUsage {
    fn default() -> Self {
        Self {
            unstored: Mutex::default(),
            period: AtomicU32::new(1),
            storing: tokio::sync::Mutex::default(),
        }
    }
}

impl SiteUsage {
    pub fn add(&self, site: Uuid, event: &SiteEvent<'_>) {
        let now = Utc::now();
        let key = Key {
            day: now.date_naive(),
            tool: SmallVec::from_slice(event.tool.as_bytes()),
            is_call: event.is_call,
            error: event.error,
        };
        let sum = Sum {
            count: 1,
            total_ms: event.millis,
            last_at: now,
        };
        self.unstored.lock().add(site, key, &sum);
    }

    /// `polled_in` is the site's own. Except once in a period, this only reads two numbers.
    #[inline]
    pub fn note_poll(&self, site: Uuid, polled_in: &AtomicU32) {
        let period = self.period.load(Relaxed);
        if polled_in.load(Relaxed) != period {
            polled_in.store(period, Relaxed);
            self.unstored.lock().polls.insert(site, Utc::now());
        }
    }

    pub async fn keep_stored(self: Arc<Self>, pool: PgPool) {
        let started = Instant::now();
        loop {
            tokio::time::sleep(STORE_INTERVAL).await;
            let periods = started.elapsed().as_secs() / POLL_PERIOD.as_secs();
            self.period.store(1 + periods as u32, Relaxed);
            self.store(&pool).await;
        }
    }

    /// What cannot be stored now waits for the next time.
    pub async fn store(&self, pool: &PgPool) {
        let _storing = self.storing.lock().await;
        let taken = std::mem::take(&mut *self.unstored.lock());
        if taken.sums.is_empty() && taken.polls.is_empty() {
            return;
        }
        if let Ok(Ok(transaction)) = timeout(STORE_DEADLINE, taken.write(pool)).await {
            // A commit that fails may have been made, so it is not tried again.
            if !matches!(
                timeout(STORE_DEADLINE, transaction.commit()).await,
                Ok(Ok(()))
            ) {
                tracing::warn!("the last seconds of the use of sites may not have been stored");
            }
            return;
        }
        let mut unstored = self.unstored.lock();
        for (site, sums) in taken.sums {
            for (key, sum) in sums {
                unstored.add(site, key, &sum);
            }
        }
        for (site, at) in taken.polls {
            unstored.polls.entry(site).or_insert(at);
        }
    }
}

impl Unstored {
    fn add(&mut self, site: Uuid, key: Key, added: &Sum) {
        let sums = self.sums.entry(site).or_default();
        let len = sums.len();
        if (len >= MAX_SUMS_PER_SITE || self.sum_count >= MAX_SUMS) && !sums.contains_key(&key) {
            return;
        }
        let sum = sums.entry(key).or_default();
        sum.count += added.count;
        sum.total_ms += added.total_ms;
        sum.last_at = sum.last_at.max(added.last_at);
        self.sum_count += sums.len() - len;
    }

    /// The joins leave out deleted sites. Replicas lock the rows in one order.
    async fn write(&self, pool: &PgPool) -> sqlx::Result<PgTransaction<'static>> {
        let mut rows = Vec::new();
        for (site, sums) in &self.sums {
            rows.extend(sums.iter().map(|(key, sum)| {
                json!({
                    "site_id": site, "day": key.day, "tool": String::from_utf8_lossy(&key.tool), "is_call": key.is_call,
                    "error": key.error, "count": sum.count, "total_ms": sum.total_ms, "last_at": sum.last_at,
                })
            }));
        }
        let mut transaction = pool.begin().await?;
        let add_sums = sqlx::query(
            "INSERT INTO site_usage AS old
            SELECT new.* FROM json_populate_recordset(NULL::site_usage, $1::json) new JOIN resources ON id = site_id
            ORDER BY site_id, day, tool, is_call, error
            ON CONFLICT (site_id, day, tool, is_call, error) DO UPDATE SET count = old.count + excluded.count,
                total_ms = old.total_ms + excluded.total_ms, last_at = greatest(old.last_at, excluded.last_at)",
        );
        add_sums
            .bind(json!(rows).to_string())
            .execute(&mut *transaction)
            .await?;
        let (sites, times): (Vec<Uuid>, Vec<DateTime<Utc>>) = self.polls.iter().unzip();
        let set_polls = sqlx::query(
            "INSERT INTO site_polls AS old
            SELECT site_id, last_at FROM unnest($1::uuid[], $2::timestamptz[]) new(site_id, last_at) JOIN resources ON id = site_id
            ORDER BY site_id
            ON CONFLICT (site_id) DO UPDATE SET last_at = greatest(old.last_at, excluded.last_at)",
        );
        set_polls
            .bind(sites)
            .bind(times)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction)
    }
}

pub async fn forget_old(pool: &PgPool) -> sqlx::Result<()> {
    let delete =
        sqlx::query("DELETE FROM site_usage WHERE day < (now() AT TIME ZONE 'UTC')::date - $1");
    delete
        .bind(RETENTION_DAYS.cast_signed())
        .execute(pool)
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_that_has_its_share_of_sums_still_adds_to_them_and_leaves_room_for_others() {
        let usage = SiteUsage::default();
        let add = |site, tool: usize| {
            let tool = &tool.to_string();
            usage.add(
                Uuid::from_u128(site),
                &SiteEvent {
                    tool,
                    is_call: true,
                    error: "",
                    millis: 1,
                },
            );
        };
        (0..2 * MAX_SUMS_PER_SITE).for_each(|tool| add(1, tool));
        add(1, 0);
        add(2, 0);
        let unstored = usage.unstored.lock();
        assert_eq!(unstored.sum_count, MAX_SUMS_PER_SITE + 1);
        let calls: u64 = unstored.sums[&Uuid::from_u128(1)]
            .values()
            .map(|sum| sum.count)
            .sum();
        assert_eq!(calls, MAX_SUMS_PER_SITE as u64 + 1);
    }
}
