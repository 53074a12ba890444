//! MCP servers, at a URL or run as a process, whose tools, prompts and resources are re-exported under a prefix.
//!
//! Agents are served the accepted definitions from PostgreSQL, so no list waits for a server. `pinning` decides which
//! changes to them need an admin's acceptance.
//!
//! A request goes from `call` or `content` through `server` (whose account, how long), `rounds` (input that the server
//! asks for), `tasks` (if the server makes one), `handshake` (an open `session`, in the version that `negotiation` finds) and `exchange` (one JSON-RPC
//! request) to `transport` or `stdin`. What a server sends on a stream that all calls share, from `stdio` or an
//! `event_stream`, goes through `inbound` to the request that is `in_flight`.

mod call;
mod caller;
mod catalog;
mod client;
mod content;
mod error;
mod event_stream;
mod exchange;
mod follower;
mod handshake;
mod in_flight;
mod inbound;
mod listing;
mod negotiation;
mod pinning;
mod processes;
mod rounds;
mod server;
mod session;
mod session_manager;
mod stdin;
mod stdio;
mod stored;
mod subscriptions;
mod tasks;
mod transport;

use std::sync::Arc;

pub use catalog::Catalog;
pub use client::McpClient;
pub use listing::Listing;
pub use pinning::{Accepted, Definitions, PendingChange, change_id};
pub use session_manager::SessionManagers;
pub use stored::{ServerState, StoredServer};

use crate::openapi::Selection;
use crate::providers::user_accounts::UserAccounts;
use crate::tool::{ServerContent, Tool, Toolset};
use call::RemoteTool;
use server::Server;

/// With `has_tasks`, the server may make a task of any call.
pub fn toolset(
    stored: &StoredServer,
    catalog: Catalog,
    has_tasks: bool,
    mcp_client: &Arc<McpClient>,
    user_accounts: Option<UserAccounts<McpClient>>,
) -> Arc<Toolset> {
    let provider: Arc<str> = stored.slug.as_str().into();
    let server = Arc::new(Server {
        mcp_client: Arc::clone(mcp_client),
        user_accounts,
        uris: stored.uris(),
        has_tasks,
    });
    let content = ServerContent {
        uris: stored.uris(),
        prompts: catalog.lists.prompts,
        resources: catalog.lists.resources,
        templates: catalog.lists.templates,
        app_tools: catalog.app_tools,
        handlers: content::handlers(stored, &server).collect(),
    };
    let source = &stored.config.source;
    let tools = catalog.tools.into_iter().map(|tool| Tool {
        name: tool.name,
        provider: Arc::clone(&provider),
        price: source.price(&tool.settings),
        definition: tool.definition,
        output_schema: tool.output_schema,
        header_params: tool.listed_header_params,
        selection: Selection::new(&tool.settings.select),
        handler: Box::new(RemoteTool {
            server: Arc::clone(&server),
            plan: tool.plan,
            relisted: Default::default(),
            argument_validator: tool.argument_validator,
            timeout: source.timeout(&tool.settings),
        }),
    });
    Toolset::with_content(stored.prefix(), catalog.definitions, tools, Some(content))
}
