//! A source's `max_concurrency`, divided among the live replicas by their demand.
//!
//! Each replica publishes how many permits it holds and wants, and all work out the same division from that. A replica gives
//! permits back as their calls end, and takes only those that nobody holds. Calls use a limiter in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use foldhash::HashMap;
use sqlx::{PgConnection, PgPool};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::membership::Replica;
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Permit, Share};
use crate::store;

/// Notices on it say that a replica lacks permits, or has given some back.
pub const PERMITS_CHANNEL: &str = "toolgate_permits";
const INTERVAL: Duration = Duration::from_millis(100);
/// So that a burst of notices causes few divisions.
const MIN_INTERVAL: Duration = Duration::from_millis(5);
const TIMEOUT: Duration = Duration::from_secs(3);
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '2s'; SET LOCAL synchronous_commit = off";
const LOCK: Uuid = Uuid::from_u128(u128::from_be_bytes(*b"source's permits"));

/// By source. They outlive snapshots, so the calls of an earlier config count against a later one.
pub struct ConcurrencyLimits {
    replica: Arc<Replica>,
    by_source: DashMap<Uuid, Arc<ConcurrencyLimit>>,
    /// Makes [`ConcurrencyLimits::keep_divided`] divide them now.
    pub notify: Arc<Notify>,
}

pub struct ConcurrencyLimit {
    /// For all replicas together.
    total: AtomicU64,
    /// Its capacity is this replica's part. The workspaces that share a data API are served in rotation.
    limiter: FairLimiter,
    notify: Arc<Notify>,
}

/// One replica's row for one source.
#[derive(Clone, Copy, Default, PartialEq)]
struct Holding {
    held: u64,
    wanted: u64,
}

/// This replica's rows, each with the `max_concurrency` for which it was written.
type Published = HashMap<Uuid, (Holding, u64)>;

impl ConcurrencyLimit {
    pub async fn acquire(&self, workspace: WorkspaceId) -> Permit<&FairLimiter> {
        if self.limiter.capacity() < self.total.load(Relaxed) && !self.limiter.has_room(workspace) {
            self.notify.notify_one();
        }
        self.limiter.acquire(workspace).await
    }
}

impl ConcurrencyLimits {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self {
            replica,
            by_source: DashMap::new(),
            notify: Arc::default(),
        }
    }

    pub fn of(&self, source: Uuid, total: u32) -> Arc<ConcurrencyLimit> {
        let new = || {
            Arc::new(ConcurrencyLimit {
                total: 0.into(),
                limiter: FairLimiter::new(0, Share::All),
                notify: Arc::clone(&self.notify),
            })
        };
        let limit = Arc::clone(&self.by_source.entry(source).or_insert_with(new));
        let total = u64::from(total);
        limit.total.store(total, Relaxed);
        if self.replica.is_alone() || total < limit.limiter.capacity() {
            limit.limiter.resize(total);
        }
        limit
    }

    pub fn forget(&self, source: Uuid) {
        self.by_source.remove(&source);
    }

    pub async fn keep_divided(self: Arc<Self>, pool: PgPool) {
        let mut membership = self.replica.membership();
        let mut published = Published::default();
        loop {
            sleep(MIN_INTERVAL).await;
            let _ = timeout(INTERVAL, self.notify.notified()).await;
            let has_changed = membership != self.replica.membership();
            if has_changed {
                membership = self.replica.membership();
                published.clear();
            }
            if membership.live == 1 {
                if has_changed {
                    self.resize_all(|limit| limit.total.load(Relaxed));
                }
            } else if !matches!(
                timeout(TIMEOUT, self.divide(&pool, &mut published)).await,
                Ok(Ok(()))
            ) {
                published.clear();
                // Calls go on while PostgreSQL is down.
                self.resize_all(|limit| limit.limiter.capacity().max(1));
                sleep(INTERVAL).await;
            }
        }
    }

    fn resize_all(&self, capacity: impl Fn(&ConcurrencyLimit) -> u64) {
        for limit in &self.by_source {
            limit.limiter.resize(capacity(&limit));
        }
    }

    /// The sources that any replica uses, or whose row is out of date.
    async fn unsettled(
        &self,
        pool: &PgPool,
        published: &Published,
    ) -> sqlx::Result<Vec<(Uuid, Arc<ConcurrencyLimit>)>> {
        if self.by_source.is_empty() {
            return Ok(Vec::new());
        }
        let select = sqlx::query_scalar(
            "SELECT DISTINCT source_id FROM source_permits WHERE wanted > 0 AND replica_id IN (SELECT id FROM live_replicas) ORDER BY 1",
        );
        let in_use: Vec<Uuid> = select.fetch_all(pool).await?;
        let is_unsettled = |source: &Uuid, limit: &ConcurrencyLimit| {
            let total = published.get(source).map(|(_, total)| *total);
            total != Some(limit.total.load(Relaxed))
                || limit.limiter.demand() > 0
                || in_use.binary_search(source).is_ok()
        };
        let unsettled = self
            .by_source
            .iter()
            .filter(|entry| is_unsettled(entry.key(), entry));
        Ok(unsettled
            .map(|entry| (*entry.key(), Arc::clone(&entry)))
            .collect())
    }

    async fn divide(&self, pool: &PgPool, published: &mut Published) -> sqlx::Result<()> {
        let limits = self.unsettled(pool, published).await?;
        if limits.is_empty() {
            return Ok(());
        }
        let mut transaction = pool.begin_with(BEGIN).await?;
        store::lock(&mut transaction, LOCK).await?;
        let sources = Vec::from_iter(limits.iter().map(|(source, _)| *source));
        let others = Others::read(&mut transaction, self.replica.id, &sources).await?;

        let mut capacities = Vec::new();
        let mut changed = Vec::new();
        let mut concerns_others = false;
        for (source, limit) in &limits {
            let total = limit.total.load(Relaxed);
            let wanted = limit.limiter.demand();
            let capacity = others.capacity_left(*source, total, wanted);
            // A capacity falls before that is published, and rises only afterwards.
            limit.limiter.resize(capacity.min(limit.limiter.capacity()));
            let held = capacity.max(limit.limiter.in_use());
            let holding = Holding { held, wanted };
            let earlier = published.insert(*source, (holding, total));
            let earlier = earlier.map(|(holding, _)| holding);
            if earlier != Some(holding) {
                changed.push((*source, holding));
                concerns_others |=
                    wanted > held || earlier.is_some_and(|earlier| held < earlier.held);
            }
            capacities.push(capacity);
        }
        publish(&mut transaction, self.replica.id, &changed, concerns_others).await?;
        transaction.commit().await?;
        for ((_, limit), capacity) in limits.iter().zip(capacities) {
            limit.limiter.resize(capacity);
        }
        Ok(())
    }
}

/// The other live replicas, and what they hold.
struct Others {
    /// Of all live replicas, in the same order on each.
    ids: Vec<Uuid>,
    own_index: usize,
    /// It rises every second, so that replicas take turns at permits that do not divide evenly.
    turn: usize,
    /// By source and replica.
    holdings: HashMap<(Uuid, Uuid), Holding>,
}

impl Others {
    async fn read(db: &mut PgConnection, own_id: Uuid, sources: &[Uuid]) -> sqlx::Result<Self> {
        let select = sqlx::query_as(
            "SELECT ARRAY(SELECT id FROM live_replicas UNION SELECT $1 ORDER BY 1), floor(extract(epoch FROM now()))::bigint",
        );
        let (ids, turn): (Vec<Uuid>, i64) = select.bind(own_id).fetch_one(&mut *db).await?;
        let select = sqlx::query_as(
            "SELECT source_id, replica_id, held, wanted FROM source_permits WHERE replica_id = ANY($1) AND replica_id <> $2 AND source_id = ANY($3)",
        );
        let rows: Vec<(Uuid, Uuid, i64, i64)> = select
            .bind(&ids)
            .bind(own_id)
            .bind(sources)
            .fetch_all(db)
            .await?;
        let holdings = rows.into_iter().map(|(source, replica, held, wanted)| {
            let holding = Holding {
                held: held.cast_unsigned(),
                wanted: wanted.cast_unsigned(),
            };
            ((source, replica), holding)
        });
        Ok(Self {
            own_index: ids.partition_point(|id| *id < own_id),
            ids,
            turn: turn as usize,
            holdings: holdings.collect(),
        })
    }

    /// This replica's fair part of `total`, as far as the others do not hold it.
    fn capacity_left(&self, source: Uuid, total: u64, own_demand: u64) -> u64 {
        let holding = |id: &Uuid| {
            self.holdings
                .get(&(source, *id))
                .copied()
                .unwrap_or_default()
        };
        let mut demands = Vec::from_iter(self.ids.iter().map(|id| holding(id).wanted));
        demands[self.own_index] = own_demand;
        let held: u64 = self.ids.iter().map(|id| holding(id).held).sum();
        fair_parts(total, &demands, self.turn)[self.own_index].min(total.saturating_sub(held))
    }
}

async fn publish(
    db: &mut PgConnection,
    replica: Uuid,
    rows: &[(Uuid, Holding)],
    notifies: bool,
) -> sqlx::Result<()> {
    let column = |field: fn(&Holding) -> u64| {
        Vec::from_iter(rows.iter().map(|(_, holding)| field(holding).cast_signed()))
    };
    let upsert = sqlx::query(
        "WITH written AS (INSERT INTO source_permits SELECT source_id, $1, held, wanted FROM unnest($2, $3, $4) AS t(source_id, held, wanted)
            ON CONFLICT (replica_id, source_id) DO UPDATE SET held = excluded.held, wanted = excluded.wanted)
        SELECT pg_notify($5, '') WHERE $6",
    );
    let upsert = upsert
        .bind(replica)
        .bind(Vec::from_iter(rows.iter().map(|(source, _)| *source)))
        .bind(column(|holding| holding.held))
        .bind(column(|holding| holding.wanted))
        .bind(PERMITS_CHANNEL)
        .bind(notifies);
    upsert.execute(db).await.map(drop)
}

/// Meets the demands evenly, starting at the index `first`, and then spreads the rest evenly.
fn fair_parts(total: u64, demands: &[u64], first: usize) -> Vec<u64> {
    let count = demands.len();
    let mut parts = vec![0; count];
    let mut left = total;
    while left > 0 {
        let in_turn = (0..count).map(|offset| (first + offset) % count);
        let unmet = Vec::from_iter(in_turn.filter(|index| parts[*index] < demands[*index]));
        let Some(each) = left.checked_div(unmet.len() as u64) else {
            break;
        };
        for index in unmet {
            let added = each.max(1).min(demands[index] - parts[index]).min(left);
            parts[index] += added;
            left -= added;
        }
    }
    for (index, part) in parts.iter_mut().enumerate() {
        let added = left.div_ceil((count - index) as u64);
        *part += added;
        left -= added;
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::fair_parts;

    #[test]
    fn demands_are_met_evenly_and_the_rest_is_spread() {
        assert_eq!(fair_parts(10, &[0, 0, 0], 1), [4, 3, 3]);
        assert_eq!(fair_parts(10, &[0, 50, 0], 0), [0, 10, 0]);
        assert_eq!(fair_parts(10, &[2, 50, 50], 0), [2, 4, 4]);
        assert_eq!(fair_parts(10, &[0, 4, 0], 0), [2, 6, 2]);
    }

    #[test]
    fn replicas_take_turns_at_a_single_permit() {
        let turns = [0, 1, 2].map(|first| fair_parts(1, &[1, 9, 0], first));
        assert_eq!(turns, [[1, 0, 0], [0, 1, 0], [1, 0, 0]]);
    }
}
