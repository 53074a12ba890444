//! `toolgate agent`: lists, stops and starts agents.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::remote::{print_warnings, text};
use super::target::{Column, Target};
use crate::config::Slug;

const COLUMNS: [Column; 4] = [
    ("AGENT", "/slug"),
    ("ENABLED", "/enabled"),
    ("TOOLS", "/tool_count"),
    ("URL", "/mcp_url"),
];

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// List them, with their URLs
    List,
    /// Refuse all of an agent's calls. It keeps its keys and data
    Stop { agent: Slug },
    /// Serve an agent that was stopped
    Start { agent: Slug },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { action, target } = self;
        let agents = format!("{}/agents", target.path().await?);
        let (agent, is_enabled, done) = match action {
            Action::List => {
                return target.print_list(
                    &target.server().list_all(&format!("{agents}?")).await?,
                    &COLUMNS,
                );
            }
            Action::Stop { agent } => (agent, false, "stopped"),
            Action::Start { agent } => (agent, true, "started"),
        };
        // A patch with no version would create an agent whose name is mistyped.
        let stored = target.server().get(&format!("{agents}/{agent}")).await?;
        let path = format!("{agents}/{agent}?if_version={}", text(&stored["version"]));
        let saved = target
            .server()
            .send(Method::PATCH, &path, &json!({ "enabled": is_enabled }))
            .await?;
        print_warnings(&saved);
        target.print(&saved, &format!("{done} {agent}\n"))
    }
}
