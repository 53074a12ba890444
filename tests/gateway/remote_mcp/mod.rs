//! Remote MCP servers that change, die or misbehave. `tests/e2e` calls servers built on the official SDKs.

mod calls;
mod issuers;
mod legacy_sessions;
pub mod mock;
mod odd_servers;
mod tool_lists;
