//! MCP servers that toolgate runs as processes, and all that servers have besides tools.

mod elicitation_sampling_and_logs;
mod import;
mod processes;
mod prompts_resources_and_apps;
mod sandbox;
pub mod server;
