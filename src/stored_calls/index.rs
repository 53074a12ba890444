//! Which calls without a key may have a row. A call asks PostgreSQL only if it is among them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::RwLock;

use crate::config::AgentId;

#[derive(Default)]
pub(super) struct Index {
    by_agent: RwLock<HashMap<AgentId, HashMap<i64, Entry>>>,
    has_any: AtomicBool,
}

struct Entry {
    added_at: Instant,
    expires_at: Instant,
    /// How many such calls this replica has lost, and has not finished storing.
    unstored: usize,
}

impl Index {
    pub fn has_agent(&self, agent: AgentId) -> bool {
        self.has_any.load(Relaxed) && self.by_agent.read().contains_key(&agent)
    }

    pub fn has(&self, agent: AgentId, fingerprint: i64) -> bool {
        let by_agent = self.by_agent.read();
        by_agent
            .get(&agent)
            .is_some_and(|entries| entries.contains_key(&fingerprint))
    }

    pub fn add(&self, agent: AgentId, fingerprint: i64, expires_at: Instant) {
        self.update(agent, fingerprint, expires_at, 0);
    }

    /// Until [`Index::end_storing`], the entry stays although no row may be found for it.
    pub fn begin_storing(&self, agent: AgentId, fingerprint: i64) {
        self.update(agent, fingerprint, Instant::now(), 1);
    }

    pub fn end_storing(&self, agent: AgentId, fingerprint: i64, expires_at: Instant) {
        self.update(agent, fingerprint, expires_at, -1);
    }

    fn update(&self, agent: AgentId, fingerprint: i64, expires_at: Instant, unstored: isize) {
        let added_at = Instant::now();
        let mut by_agent = self.by_agent.write();
        let new = Entry {
            added_at,
            expires_at,
            unstored: 0,
        };
        let entry = by_agent
            .entry(agent)
            .or_default()
            .entry(fingerprint)
            .or_insert(new);
        entry.added_at = added_at;
        entry.expires_at = entry.expires_at.max(expires_at);
        entry.unstored = entry.unstored.saturating_add_signed(unstored);
        self.has_any.store(true, Relaxed);
    }

    /// For a search that began at `searched_at` and found no row. Returns false if there may be one by now.
    pub fn remove(&self, agent: AgentId, fingerprint: i64, searched_at: Instant) -> bool {
        let mut by_agent = self.by_agent.write();
        let Some(entries) = by_agent.get_mut(&agent) else {
            return true;
        };
        if entries
            .get(&fingerprint)
            .is_some_and(|entry| entry.unstored > 0 || entry.added_at >= searched_at)
        {
            return false;
        }
        entries.remove(&fingerprint);
        true
    }

    pub fn forget_expired(&self) {
        let now = Instant::now();
        let mut by_agent = self.by_agent.write();
        by_agent.retain(|_, entries| {
            entries.retain(|_, entry| entry.unstored > 0 || entry.expires_at > now);
            !entries.is_empty()
        });
        self.has_any.store(!by_agent.is_empty(), Relaxed);
    }
}
