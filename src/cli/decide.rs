//! `toolgate decide`: shows what an agent's rules decide for a sample call.

use anyhow::Context;
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::remote::{Server, text};
use super::{print, printable};
use crate::config::Slug;
use crate::json::{DuplicateKeys, read_document};

#[derive(Args)]
pub struct Command {
    workspace: Slug,
    agent: Slug,
    tool: String,
    /// As JSON or YAML
    #[arg(default_value = "{}")]
    arguments: String,
    /// The user for whom the call is made
    #[arg(long)]
    user: Option<String>,
    /// A group of that user, in place of their own. It can be repeated
    #[arg(long = "group", value_name = "GROUP")]
    groups: Option<Vec<String>>,
    /// Print the admin API's response
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let arguments = read_document(&self.arguments, DuplicateKeys::LastWins)
            .context("cannot read the arguments")?;
        let sample = json!({"name": self.tool, "arguments": arguments, "user": self.user, "groups": self.groups});
        let path = format!("workspaces/{}/agents/{}/decide", self.workspace, self.agent);
        let decision = self.server.send(Method::POST, &path, &sample).await?;
        if self.json {
            return print(&format!("{decision:#}\n"));
        }
        print(&printable(&describe(&decision)))
    }
}

fn describe(decision: &Value) -> String {
    let verdict = text(&decision["verdict"]);
    let mut out = match decision["decided_by"].as_str() {
        None => format!("{verdict}: no rule matches\n"),
        Some(rule) if decision["past_limit"] == true => {
            format!("{verdict}: it does not fit the up_to of {rule}\n")
        }
        Some(rule) => format!("{verdict}: decided by {rule}\n"),
    };
    if let Some(reason) = decision["reason"].as_str() {
        out += &format!("reason: {reason}\n");
    }
    if !decision["amount"].is_null() {
        out += &format!(
            "up_to: it counts {}, and {} is left\n",
            decision["amount"], decision["remaining"]
        );
    }
    out + &format!("arguments: {}\n", decision["arguments"])
}
