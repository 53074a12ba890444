//! The control plane: the admin API under `/admin/v1`. Every write to the config goes through `apply`.

mod access;
pub mod apply;
mod credits;
mod keys;
mod oauth;
mod query;
mod resources;
mod routes;
mod servers;
mod usage;
mod view;

use std::sync::Arc;

pub use access::Caller;
pub use query::Query;
pub use routes::Request;

use crate::config::Digest;
use crate::http::ApiError;
use crate::snapshot::{Parts, Published};
use crate::store::Store;
use crate::upstream::{Client, Egress};
use crate::usage::WriterHandle;

pub struct Admin {
    pub parts: Arc<Parts>,
    pub published: Arc<Published>,
    pub egress: Egress,
    /// For listing remote servers' tools.
    pub client: Client,
    pub writer: WriterHandle,
    pub token: Digest,
    /// Without a slash at its end.
    pub public_url: String,
}

impl Admin {
    fn store(&self) -> &Store {
        &self.parts.store
    }

    /// A write answers only once this replica serves it.
    async fn served(&self, revision: i64) -> Result<(), ApiError> {
        if self.published.reach(revision).await {
            return Ok(());
        }
        Err(ApiError::unavailable("the change is saved, but this replica does not serve it yet"))
    }

    fn mcp_url(&self, agent: uuid::Uuid) -> String {
        format!("{}/runtime/agents/{agent}/mcp", self.public_url)
    }
}
