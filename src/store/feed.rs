//! The change feed: reads the config changes that a replica has not seen yet, and listens for
//! notifications of new ones.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use sqlx::postgres::PgListener;
use sqlx::{Connection, PgConnection, Postgres, Transaction};
use tokio::sync::Notify;
use uuid::Uuid;

use super::RuntimeKey;
use super::resources::{Resource, select};
use super::{BEGIN_READ, Store, StoreError, with_timeout};
use crate::config::Digest;

pub const CHANNEL: &str = "toolgate_config";
const PAGE_SIZE: i64 = 1_000;

/// Wakes a channel's subscriber whenever any replica sends `NOTIFY` on that channel. Notifications
/// can be lost, so subscribers must also poll: this only makes them react sooner.
pub async fn listen(store: &Store, subscribers: &[(&str, &Notify)]) {
    let channels: Vec<_> = subscribers.iter().map(|(channel, _)| *channel).collect();
    loop {
        // After any error, connect again.
        let _ = forward_notifications(store, &channels, subscribers).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn forward_notifications(
    store: &Store,
    channels: &[&str],
    subscribers: &[(&str, &Notify)],
) -> sqlx::Result<Infallible> {
    let mut listener = PgListener::connect_with(&store.pool).await?;
    listener.listen_all(channels.iter().copied()).await?;
    loop {
        let notification = listener.try_recv().await?;
        for (channel, notify) in subscribers {
            let should_wake = match &notification {
                Some(notification) => notification.channel() == *channel,
                // The listener reconnected, and may have missed a notification on any channel.
                None => true,
            };
            if should_wake {
                notify.notify_one();
            }
        }
    }
}

pub async fn revision(db: &mut PgConnection) -> Result<i64, StoreError> {
    with_timeout(sqlx::query_scalar("SELECT revision FROM config_state").fetch_one(db)).await
}

/// All changes after one revision. They are read from a single database snapshot, so they never
/// include half of a config transaction.
pub struct Changes<'c> {
    transaction: Transaction<'c, Postgres>,
    pub revision: i64,
    /// The revision and id of the last row that was read.
    cursor: (i64, Uuid),
}

impl<'c> Changes<'c> {
    /// Begins reading the changes after revision `seen`. Also returns the ids of the resources that
    /// were deleted since then.
    pub async fn since(
        db: &'c mut PgConnection,
        seen: i64,
    ) -> Result<(Self, Vec<Uuid>), StoreError> {
        let mut transaction = with_timeout(db.begin_with(BEGIN_READ)).await?;
        // After a restore or a large apply, the table may have no statistics yet. PostgreSQL would
        // then sort all of it for each page, where `resources_by_revision` has the order.
        let no_sorts = sqlx::raw_sql("SET LOCAL enable_sort = off");
        with_timeout(no_sorts.execute(&mut *transaction)).await?;
        let revision = revision(&mut transaction).await?;
        let deleted =
            sqlx::query_scalar("SELECT id FROM deleted_resources WHERE revision > $1 AND $1 > 0");
        let deleted = with_timeout(deleted.bind(seen).fetch_all(&mut *transaction)).await?;
        let changes = Self {
            transaction,
            revision,
            cursor: (seen, Uuid::max()),
        };
        Ok((changes, deleted))
    }

    fn db(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    /// Returns an empty page when all changes have been read.
    pub async fn next_page(&mut self) -> Result<Vec<Resource>, StoreError> {
        let query = select!("WHERE (revision, id) > ($1, $2) ORDER BY revision, id LIMIT $3");
        let (revision, id) = self.cursor;
        let query = query.bind(revision).bind(id).bind(PAGE_SIZE);
        let page: Vec<Resource> = with_timeout(query.fetch_all(self.db())).await?;
        if let Some(last) = page.last() {
            self.cursor = (last.revision, last.id);
        }
        Ok(page)
    }

    /// The keys of each of `owners`: an agent's keys, or a workspace's builder keys.
    pub async fn runtime_keys(
        &mut self,
        owners: &[Uuid],
    ) -> Result<HashMap<Uuid, Vec<RuntimeKey>>, StoreError> {
        let mut keys: HashMap<_, Vec<_>> = HashMap::new();
        if !owners.is_empty() {
            let query = sqlx::query_as(
                "SELECT coalesce(agent_id, workspace_id), hash, expires_at, user_id IS NOT NULL FROM keys
                WHERE agent_id = ANY($1) OR (workspace_id = ANY($1) AND scope = 'builder')",
            )
            .bind(owners);
            let rows: Vec<(Uuid, _, _, _)> = with_timeout(query.fetch_all(self.db())).await?;
            for (owner, hash, expires_at, has_user) in rows {
                keys.entry(owner).or_default().push(RuntimeKey {
                    digest: Digest(hash),
                    expires_at,
                    has_user,
                    used_in_round: 0.into(),
                });
            }
        }
        Ok(keys)
    }

    pub async fn finish(self) -> Result<(), StoreError> {
        with_timeout(self.transaction.commit()).await
    }
}
