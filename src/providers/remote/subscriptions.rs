//! Which clients follow which resources of a server. It outlasts the server's sessions.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::mcp::{Failure, FailureCode};
use crate::tool::{Event, Peer};

const MAX_RESOURCES: usize = 10_000;

#[derive(Default)]
pub(super) struct Subscriptions {
    /// By the server's own URI.
    resources: Mutex<BTreeMap<String, Subscribers>>,
    /// Told of each resource that had no subscriber before.
    pub added: Notify,
}

struct Subscribers {
    clients_uri: String,
    peers: Vec<Weak<Peer>>,
}

impl Subscriptions {
    /// It lasts as long as `peer`.
    pub fn add(&self, uri: &str, clients_uri: String, peer: &Arc<Peer>) -> Result<(), Failure> {
        let mut resources = self.resources.lock();
        if !resources.contains_key(uri) {
            if resources.len() == MAX_RESOURCES {
                return Err(Failure::new(
                    FailureCode::RateLimited,
                    "too many of this server's resources are subscribed to",
                ));
            }
            self.added.notify_one();
        }
        let new = Subscribers {
            clients_uri,
            peers: Vec::new(),
        };
        resources
            .entry(uri.to_owned())
            .or_insert(new)
            .peers
            .push(Arc::downgrade(peer));
        Ok(())
    }

    pub fn announce(&self, uri: &str) {
        let resources = self.resources.lock();
        let Some(subscribers) = resources.get(uri) else {
            return;
        };
        for peer in subscribers.peers.iter().filter_map(Weak::upgrade) {
            let _ = peer
                .events
                .try_send(Event::ResourceUpdated(subscribers.clients_uri.clone()));
        }
    }

    /// Forgets the clients that have gone, and returns the resources that are left with none.
    pub fn remove_unused(&self) -> Vec<String> {
        let mut resources = self.resources.lock();
        for subscribers in resources.values_mut() {
            subscribers.peers.retain(|peer| peer.strong_count() > 0);
        }
        let unused = resources.extract_if(.., |_, subscribers| subscribers.peers.is_empty());
        unused.map(|(uri, _)| uri).collect()
    }

    pub fn uris(&self) -> Vec<String> {
        self.resources.lock().keys().cloned().collect()
    }

    pub fn is_used(&self) -> bool {
        let resources = self.resources.lock();
        let mut peers = resources
            .values()
            .flat_map(|subscribers| &subscribers.peers);
        peers.any(|peer| peer.strong_count() > 0)
    }
}
