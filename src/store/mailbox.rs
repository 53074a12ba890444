//! Carries what a client sends to one replica over to the replica that waits for it, such as the answer to a question.
//!
//! A key has entries by name. A watcher gets each entry at least once, also one that was put before it began to watch.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::PgExecutor;
use tokio::sync::mpsc;
use uuid::Uuid;

use super::{CallPool, Cipher, Store, StoreError, with_timeout};
use crate::config::{Digest, WorkspaceId};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Longer than a put takes to commit, so that no poll misses one.
const RECENT: Duration = Duration::from_secs(5);
pub const MAX_ENTRIES_PER_KEY: usize = 100;
/// Past this, the caller's oldest are dropped.
const MAX_ENTRIES_PER_CALLER: i64 = 10_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    /// `None` withdraws the entry.
    pub value: Option<String>,
}

pub struct Mailbox {
    store: Store,
    pool: Arc<CallPool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watchers: HashMap<Digest, Vec<mpsc::Sender<Entry>>>,
    /// The keys whose earlier entries have yet to be read.
    unread: Vec<[u8; 32]>,
}

pub struct Watch {
    mailbox: Arc<Mailbox>,
    key: Digest,
    entries: mpsc::Receiver<Entry>,
}

impl Watch {
    pub async fn next(&mut self) -> Option<Entry> {
        self.entries.recv().await
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.entries.close();
        let watchers = &mut self.mailbox.state.lock().watchers;
        if let Some(of_key) = watchers.get_mut(&self.key) {
            of_key.retain(|watcher| !watcher.is_closed());
            if of_key.is_empty() {
                watchers.remove(&self.key);
            }
        }
    }
}

fn sealed_for(key: Digest) -> Uuid {
    Uuid::new_v5(&Uuid::max(), &key.0)
}

impl Mailbox {
    pub fn new(store: Store, pool: Arc<CallPool>) -> Self {
        Self {
            store,
            pool,
            state: Mutex::default(),
        }
    }

    pub fn cipher(&self) -> &Cipher {
        &self.store.cipher
    }

    pub fn watch(self: &Arc<Self>, key: Digest) -> Watch {
        let (watcher, entries) = mpsc::channel(2 * MAX_ENTRIES_PER_KEY);
        let mut state = self.state.lock();
        state.watchers.entry(key).or_default().push(watcher);
        state.unread.push(key.0);
        Watch {
            mailbox: Arc::clone(self),
            key,
            entries,
        }
    }

    /// Returns whether this replica has a watcher.
    fn deliver(&self, key: Digest, entry: &Entry) -> bool {
        let state = self.state.lock();
        let watchers = state.watchers.get(&key);
        for watcher in watchers.into_iter().flatten() {
            let _ = watcher.try_send(entry.clone());
        }
        watchers.is_some()
    }

    /// Returns false if the key has too many entries. A watcher on this replica gets the entry even while PostgreSQL is down.
    pub async fn put(
        &self,
        workspace: WorkspaceId,
        caller: Digest,
        key: Digest,
        entry: Entry,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        let is_delivered = self.deliver(key, &entry);
        match with_timeout(self.store_entry(workspace, caller, key, &entry, lifetime)).await {
            Err(_) if is_delivered => Ok(true),
            outcome => outcome,
        }
    }

    async fn store_entry(
        &self,
        workspace: WorkspaceId,
        caller: Digest,
        key: Digest,
        entry: &Entry,
        lifetime: Duration,
    ) -> Result<bool, StoreError> {
        let upsert = sqlx::query(
            "WITH oldest AS (DELETE FROM mailbox WHERE ctid = ANY(ARRAY(SELECT ctid FROM mailbox
                WHERE caller = $7 AND key <> $1 ORDER BY updated_at DESC OFFSET $8)))
            INSERT INTO mailbox SELECT $1, $2, $3, now(), now() + $4, $7
                WHERE (SELECT count(*) FROM mailbox WHERE key = $1 AND name_hash <> $2 AND expires_at > now() + $5) < $6
            ON CONFLICT (key, name_hash) DO UPDATE SET value = $3, updated_at = now(), expires_at = excluded.expires_at",
        );
        // One that is withdrawn stays only until every replica has seen that.
        let lifetime = if entry.value.is_some() {
            lifetime
        } else {
            RECENT
        };
        let stored = upsert
            .bind(key.0)
            .bind(Digest::of(&entry.name).0)
            .bind(self.cipher().seal(sealed_for(key), entry))
            .bind(lifetime)
            .bind(RECENT)
            .bind(MAX_ENTRIES_PER_KEY as i64)
            .bind(caller.0)
            .bind(MAX_ENTRIES_PER_CALLER)
            .execute(&mut *self.pool.acquire(workspace).await?)
            .await?;
        Ok(stored.rows_affected() > 0)
    }

    /// The entries that have not been withdrawn.
    pub async fn read(
        &self,
        workspace: WorkspaceId,
        key: Digest,
    ) -> Result<Vec<Entry>, StoreError> {
        let select = sqlx::query_scalar(
            "SELECT value FROM mailbox WHERE key = $1 AND expires_at > now() ORDER BY updated_at",
        );
        let mut db = self.pool.acquire(workspace).await?;
        let rows: Vec<Vec<u8>> = with_timeout(select.bind(key.0).fetch_all(&mut *db)).await?;
        let entries = rows
            .iter()
            .filter_map(|sealed| self.cipher().open::<Entry>(sealed_for(key), sealed).ok());
        Ok(entries.filter(|entry| entry.value.is_some()).collect())
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if with_timeout(self.poll()).await.is_err() {
                let mut state = self.state.lock();
                state.unread = state.watchers.keys().map(|key| key.0).collect();
            }
        }
    }

    async fn poll(&self) -> sqlx::Result<()> {
        let mut keys = std::mem::take(&mut self.state.lock().unread);
        if self.state.lock().watchers.is_empty() {
            return Ok(());
        }
        let recent =
            sqlx::query_scalar("SELECT DISTINCT key FROM mailbox WHERE updated_at > now() - $1");
        keys.extend::<Vec<[u8; 32]>>(recent.bind(RECENT).fetch_all(&self.store.pool).await?);
        keys.retain(|key| self.state.lock().watchers.contains_key(&Digest(*key)));
        if keys.is_empty() {
            return Ok(());
        }
        let select = sqlx::query_as(
            "SELECT key, value FROM mailbox WHERE key = ANY($1) AND expires_at > now()",
        );
        let rows: Vec<([u8; 32], Vec<u8>)> = select.bind(keys).fetch_all(&self.store.pool).await?;
        for (key, sealed) in rows {
            let key = Digest(key);
            if let Ok(entry) = self.cipher().open(sealed_for(key), &sealed) {
                self.deliver(key, &entry);
            }
        }
        Ok(())
    }
}

pub async fn forget_old(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM mailbox WHERE expires_at < now()")
        .execute(db)
        .await?;
    Ok(())
}
