//! The connections that agents' calls use. They are apart from the admin API's, so that no agent can lock its owner out.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Executor, PgConnection, PgPool, Postgres};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Store, StoreError};

const SIZE: u32 = 8;
/// A burst of calls queues for this long. An outage is noticed much sooner.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(20);

pub struct CallPool {
    pool: PgPool,
    turns: Semaphore,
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
            turns: Semaphore::new(SIZE as usize),
            last_failure: Mutex::default(),
        }
    }

    pub async fn acquire(&self) -> Result<Lease<'_>, StoreError> {
        let queued_at = Instant::now();
        let turn = tokio::time::timeout(MAX_QUEUE_TIME, self.turns.acquire())
            .await
            .ok()
            .and_then(Result::ok);
        // One failure answers for all who were queued behind it.
        let turn = turn
            .filter(|_| *self.last_failure.lock() < Some(queued_at))
            .ok_or(StoreError::Timeout)?;
        let connection = self
            .pool
            .acquire()
            .await
            .inspect_err(|_| *self.last_failure.lock() = Some(Instant::now()))?;
        Ok(Lease {
            connection,
            _turn: turn,
        })
    }
}

pub struct Lease<'a> {
    connection: PoolConnection<Postgres>,
    _turn: SemaphorePermit<'a>,
}

impl Deref for Lease<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }
}
