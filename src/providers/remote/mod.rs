//! Remote MCP servers, whose tools are offered again under a prefix.
//!
//! Agents are served the accepted definitions, from PostgreSQL, so no list ever waits for a server. `exchange` is one
//! request to a server, `handshake` opens the `session` that it is sent in, and `pinning` decides what a new list changes.

mod call;
mod catalog;
mod exchange;
mod handshake;
mod listing;
mod pinning;
mod session;
mod stored;

use std::sync::Arc;

pub use catalog::Catalog;
pub use exchange::McpClient;
pub use pinning::{Accepted, Definitions, change_id};
pub use session::SessionManagers;
pub use stored::{ServerState, StoredServer};

use crate::openapi::Selection;
use crate::tool::{Tool, Toolset};
use call::RemoteTool;

pub fn toolset(stored: &StoredServer, catalog: Catalog, server: &Arc<McpClient>) -> Arc<Toolset> {
    let (provider, source): (Arc<str>, _) = (stored.slug.as_str().into(), &stored.config.source);
    let tools = catalog.entries.into_iter().map(|entry| Tool {
        name: entry.name,
        provider: Arc::clone(&provider),
        price: source.price(&entry.settings),
        definition: entry.definition,
        header_params: entry.listed_header_params,
        selection: Selection::new(&entry.settings.select),
        handler: Box::new(RemoteTool {
            server: Arc::clone(server),
            plan: entry.plan,
            argument_validator: entry.argument_validator,
            timeout: source.timeout(&entry.settings),
        }),
    });
    Toolset::new(stored.prefix(), catalog.definitions, tools)
}
