//! MCP servers that toolgate runs as processes, and all that servers have besides tools.

mod content;
mod import;
mod processes;
mod questions;
mod sandbox;
pub mod server;
