//! Remote MCP servers that change, die or misbehave. `tests/e2e` calls servers built on the official SDKs.

mod calls;
mod legacy_sessions;
mod mock;
mod tool_lists;
