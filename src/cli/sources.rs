//! `toolgate source`: lists a workspace's sources, and reviews the tools that its MCP servers have changed.

use std::fmt::Write;

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::remote::{list, print_warnings, text};
use super::target::{Column, Target};
use crate::config::Slug;

const COLUMNS: [Column; 5] = [
    ("SOURCE", "/slug"),
    ("KIND", "/kind"),
    ("HEALTH", "/health/status"),
    ("TOOLS", "/tool_count"),
    ("TO REVIEW", "/health/pending_changes"),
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
    /// List the connections, the MCP servers and the enabled data APIs
    List,
    /// Show an MCP server's new and changed tools, which wait to be accepted
    Changes { source: Slug },
    /// Accept changes, and so serve those tools
    Accept {
        source: Slug,
        /// The ids of the changes, from `source changes`
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        ids: Vec<String>,
        /// Accept all that wait, also those that have come since you looked
        #[arg(long)]
        all: bool,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { action, target } = self;
        let workspace = target.path().await?;
        match action {
            Action::List => target.print_list(&sources(&target, &workspace).await?, &COLUMNS),
            Action::Changes { source } => {
                let changes = target
                    .server()
                    .list_all(&format!("{workspace}/mcp-servers/{source}/changes?"))
                    .await?;
                target.print(
                    &json!({ "items": changes }),
                    &describe_changes(&source, &changes)?,
                )
            }
            Action::Accept { source, ids, all } => {
                let body = if all {
                    json!({"all": true})
                } else {
                    json!({ "changes": ids })
                };
                let path = format!("{workspace}/mcp-servers/{source}/accept");
                let accepted = target.server().send(Method::POST, &path, &body).await?;
                print_warnings(&accepted);
                target.print(
                    &accepted,
                    &format!(
                        "accepted; changes that still wait: {}\n",
                        accepted["pending_changes"]
                    ),
                )
            }
        }
    }
}

async fn sources(target: &Target, workspace: &str) -> anyhow::Result<Vec<Value>> {
    let server = target.server();
    let connections = server
        .list_all(&format!("{workspace}/connections?"))
        .await?;
    let mcp_servers = server
        .list_all(&format!("{workspace}/mcp-servers?"))
        .await?;
    let mut data_apis = Vec::new();
    for slug in list(&server.get(workspace).await?["data_apis"]) {
        data_apis.push(
            server
                .get(&format!("data-apis/{}?brief", text(slug)))
                .await?,
        );
    }
    let mut all = Vec::new();
    for (kind, sources) in [
        ("connection", connections),
        ("mcp_server", mcp_servers),
        ("data_api", data_apis),
    ] {
        for mut source in sources {
            source["kind"] = kind.into();
            all.push(source);
        }
    }
    Ok(all)
}

fn describe_changes(source: &Slug, changes: &[Value]) -> Result<String, std::fmt::Error> {
    if changes.is_empty() {
        return Ok("no changes wait\n".into());
    }
    let mut out = String::new();
    for change in changes {
        writeln!(
            out,
            "{} {} (id {})",
            text(&change["change"]),
            change["tool"],
            text(&change["id"])
        )?;
        for difference in list(&change["diff"]) {
            writeln!(
                out,
                "  {}: {} -> {}",
                difference["path"], difference["accepted"], difference["offered"]
            )?;
        }
    }
    writeln!(
        out,
        "To accept some, run: toolgate source accept {source} ID..."
    )?;
    Ok(out)
}
