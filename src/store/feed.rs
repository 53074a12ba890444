//! The change feed: what a replica has not seen yet, and notices that there is some.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::postgres::PgListener;
use sqlx::{Connection, PgConnection, Postgres, Transaction};
use tokio::sync::Notify;
use uuid::Uuid;

use super::resources::{Resource, select};
use super::{BEGIN_READ, Store, StoreError, with_timeout};
use crate::config::Digest;

pub const CHANNEL: &str = "toolgate_config";
const PAGE: i64 = 1_000;

/// Rings a channel's bell for each notice from any replica. One can be lost, so it only hastens a check that happens anyway.
pub async fn listen(store: &Store, bells: &[(&str, &Notify)]) {
    let channels: Vec<_> = bells.iter().map(|(channel, _)| *channel).collect();
    loop {
        if let Ok(mut listener) = PgListener::connect_with(&store.pool).await
            && listener.listen_all(channels.iter().copied()).await.is_ok()
        {
            while let Ok(notice) = listener.try_recv().await {
                // No notice stands for a new connection, which may have missed any.
                let is_meant = |channel: &str| {
                    notice
                        .as_ref()
                        .is_none_or(|notice| notice.channel() == channel)
                };
                bells
                    .iter()
                    .filter(|(channel, _)| is_meant(channel))
                    .for_each(|(_, notify)| notify.notify_one());
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn revision(db: &mut PgConnection) -> Result<i64, StoreError> {
    with_timeout(sqlx::query_scalar("SELECT revision FROM config_state").fetch_one(db)).await
}

/// Everything after one revision, read from a single database snapshot, so it never holds half an edit.
pub struct Changes<'c> {
    transaction: Transaction<'c, Postgres>,
    pub revision: i64,
    after: (i64, Uuid),
}

impl<'c> Changes<'c> {
    /// Also gives the ids of the resources that were deleted.
    pub async fn since(
        db: &'c mut PgConnection,
        seen: i64,
    ) -> Result<(Self, Vec<Uuid>), StoreError> {
        let mut transaction = with_timeout(db.begin_with(BEGIN_READ)).await?;
        let revision = revision(&mut transaction).await?;
        let deleted =
            sqlx::query_scalar("SELECT id FROM deleted_resources WHERE revision > $1 AND $1 > 0");
        let deleted = with_timeout(deleted.bind(seen).fetch_all(&mut *transaction)).await?;
        Ok((
            Self {
                transaction,
                revision,
                after: (seen, Uuid::max()),
            },
            deleted,
        ))
    }

    pub fn db(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    /// Empty at the end.
    pub async fn next_page(&mut self) -> Result<Vec<Resource>, StoreError> {
        let query = select!("WHERE (revision, id) > ($1, $2) ORDER BY revision, id LIMIT $3");
        let page: Vec<Resource> = with_timeout(
            query
                .bind(self.after.0)
                .bind(self.after.1)
                .bind(PAGE)
                .fetch_all(self.db()),
        )
        .await?;
        self.after = page
            .last()
            .map_or(self.after, |last| (last.revision, last.id));
        Ok(page)
    }

    /// The keys of agents, and the builder keys of workspaces.
    pub async fn runtime_keys(
        &mut self,
        owners: &[Uuid],
    ) -> Result<HashMap<Uuid, Vec<Digest>>, StoreError> {
        let mut keys: HashMap<_, Vec<_>> = HashMap::new();
        if !owners.is_empty() {
            let query = sqlx::query_as(
                "SELECT coalesce(agent_id, workspace_id), hash FROM keys
                WHERE agent_id = ANY($1) OR (workspace_id = ANY($1) AND scope = 'builder')",
            )
            .bind(owners);
            let rows: Vec<(Uuid, [u8; 32])> = with_timeout(query.fetch_all(self.db())).await?;
            rows.into_iter()
                .for_each(|(owner, hash)| keys.entry(owner).or_default().push(Digest(hash)));
        }
        Ok(keys)
    }

    pub async fn finish(self) -> Result<(), StoreError> {
        with_timeout(self.transaction.commit()).await
    }
}
