//! `toolgate tool`: lists tools, and calls one as an agent.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::Exit;
use super::remote::list;
use super::target::{Column, Target};
use crate::config::Slug;

const COLUMNS: [Column; 3] = [
    ("TOOL", "/name"),
    ("CENTS", "/price_cents"),
    ("DESCRIPTION", "/description"),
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
    /// List the tools of the workspace's sources
    List {
        /// List those that this agent has
        #[arg(long)]
        agent: Option<Slug>,
    },
    /// Call a tool. It is checked, priced and logged as the agent's own call
    Call {
        #[arg(long)]
        agent: Slug,
        tool: String,
        /// A JSON object
        #[arg(default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
        arguments: Map<String, Value>,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { action, target } = self;
        let workspace = target.path().await?;
        match action {
            Action::List { agent } => {
                let owner = agent.map_or(workspace.clone(), |agent| {
                    format!("{workspace}/agents/{agent}")
                });
                let tools = target.server().get(&format!("{owner}/tools")).await?;
                target.print_list(list(&tools["items"]), &COLUMNS)
            }
            Action::Call {
                agent,
                tool,
                arguments,
            } => {
                let call = json!({"name": tool, "arguments": arguments});
                let path = format!("{workspace}/agents/{agent}/call");
                let result = target.server().send(Method::POST, &path, &call).await?;
                target.print(&result, &result_text(&result))?;
                if result["isError"] == true {
                    return Err(Exit(1).into());
                }
                Ok(())
            }
        }
    }
}

/// A line for each block of a `tools/call` result.
pub fn result_text(result: &Value) -> String {
    let line = |block: &Value| match block["text"].as_str() {
        Some(text) => format!("{text}\n"),
        None => format!(
            "(a block of the type {}, which --json prints)\n",
            block["type"]
        ),
    };
    list(&result["content"]).iter().map(line).collect()
}
