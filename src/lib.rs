//! toolgate gives AI agents their tools: an MCP endpoint for each agent, and WebMCP config for each website.
//!
//! The product is the binary. `docs/architecture.md` is the map of this crate.

mod admin;
mod app;
mod approvals;
mod backup;
mod cli;
mod config;
mod gateway;
#[cfg(feature = "harness")]
#[doc(hidden)]
pub mod harness;
mod http;
mod json;
mod mcp;
mod openapi;
mod providers;
mod replicas;
mod results;
mod rules;
mod sandbox;
mod server;
mod sites;
mod snapshot;
mod store;
mod stored_calls;
mod tool;
mod upstream;
mod usage;
mod users;
mod workspace;

/// Runs the command that the process's arguments name.
pub fn run() -> std::process::ExitCode {
    // Before the command line is parsed or a thread is started: this is paid for by every run of a skill.
    let first = std::env::args_os().nth(1).unwrap_or_default();
    match first.to_str() {
        Some(workspace::skills::RUNNER_ARGUMENT) => workspace::skills::runner::main(),
        Some(sandbox::SUPERVISOR_ARGUMENT) => sandbox::supervisor::main(),
        _ => cli::run(),
    }
}
