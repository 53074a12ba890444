//! The connections that agents' calls use. They are apart from the admin API's, so that no agent can lock its owner out.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Executor, PgConnection, PgPool, Postgres};

use super::{Store, StoreError};
use crate::config::WorkspaceId;
use crate::http::{FairLimiter, Permit, Share, pin_in_place};

const SIZE: u32 = 8;
const MAX_PER_WORKSPACE: u64 = 3;
/// A burst of calls queues for this long. An outage is noticed much sooner.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(20);

pub struct CallPool {
    pool: PgPool,
    limiter: FairLimiter,
    last_failure: Mutex<Option<Instant>>,
}

impl CallPool {
    pub fn new(store: &Store) -> Self {
        let options = store
            .pool
            .options()
            .clone()
            .max_connections(SIZE)
            .after_connect(|db, _| {
                Box::pin(async move { db.execute("SET statement_timeout = '20s'").await.map(drop) })
            });
        let pool = options.connect_lazy_with((*store.pool.connect_options()).clone());
        Self {
            pool,
            limiter: FairLimiter::new(SIZE.into(), Share::Fixed(MAX_PER_WORKSPACE)),
            last_failure: Mutex::default(),
        }
    }

    pub async fn acquire(&self, workspace: WorkspaceId) -> Result<CallConnection<'_>, StoreError> {
        let queued_at = Instant::now();
        let permit = tokio::time::timeout(MAX_QUEUE_TIME, self.limiter.acquire(workspace))
            .await
            .map_err(|_| StoreError::Timeout)?;
        // After one failure to connect, all who were queued behind it fail at once.
        if *self.last_failure.lock() >= Some(queued_at) {
            return Err(StoreError::Timeout);
        }
        // sqlx's future is 13 KB. Unboxed, it would be part of every caller's future.
        let connection = pin_in_place(|| self.pool.acquire())
            .await
            .inspect_err(|_| *self.last_failure.lock() = Some(Instant::now()))?;
        Ok(CallConnection {
            connection,
            _permit: permit,
        })
    }
}

pub struct CallConnection<'a> {
    connection: PoolConnection<Postgres>,
    _permit: Permit<&'a FairLimiter>,
}

impl Deref for CallConnection<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for CallConnection<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }
}
