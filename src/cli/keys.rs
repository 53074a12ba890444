//! `toolgate key`: mints, lists and revokes keys.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::remote::{Server, text};
use super::target::Workspace;
use super::{print, printable};
use crate::config::Slug;

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    workspace: Workspace,
}

#[derive(Subcommand)]
enum Action {
    /// Mint a key and print it, once
    Add(NewKey),
    /// List a workspace's keys and its agents'
    List,
    /// Revoke a key at once
    Revoke {
        /// The key's id, from `key list`
        id: Uuid,
    },
}

#[derive(Args)]
struct NewKey {
    /// The agent that the key is for; with neither this nor --builder, the key administers the workspace
    #[arg(long)]
    agent: Option<Slug>,
    /// Mint a key for the workspace's Builder
    #[arg(long, conflicts_with = "agent")]
    builder: bool,
    /// What the key is for
    #[arg(long)]
    name: Option<String>,
    /// The user as whom an agent's key calls
    #[arg(long, requires = "agent")]
    user: Option<String>,
    /// When the key stops working: a date, or a time such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME")]
    expires_at: Option<String>,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let server = &self.workspace.server;
        let path = format!("{}/keys", self.workspace.path().await?);
        match self.action {
            Action::Add(key) => add(server, &path, key).await,
            Action::List => {
                let keys = server.list_all(&format!("{path}?")).await?;
                print(&printable(&table(&keys)))
            }
            Action::Revoke { id } => {
                server
                    .send(Method::DELETE, &format!("{path}/{id}"), &Value::Null)
                    .await?;
                print(&format!("revoked {id}\n"))
            }
        }
    }
}

async fn add(server: &Server, path: &str, key: NewKey) -> anyhow::Result<()> {
    let scope = if key.agent.is_some() {
        "agent"
    } else if key.builder {
        "builder"
    } else {
        "workspace"
    };
    let mut body =
        json!({"scope": scope, "agent": key.agent, "name": key.name, "expires_at": key.expires_at});
    if let Some(user) = key.user {
        body["user"] = user.into();
    }
    let added = server.send(Method::POST, path, &body).await?;
    let endpoint = added["mcp_url"].as_str().map(|url| format!(" for {url}"));
    eprintln!(
        "Added key {}{}. It is shown only now.",
        text(&added["id"]),
        endpoint.unwrap_or_default()
    );
    print(&format!("{}\n", text(&added["key"])))
}

fn table(keys: &[Value]) -> String {
    const COLUMNS: [(&str, &str); 9] = [
        ("ID", "id"),
        ("STARTS", "hint"),
        ("CREATED (UTC)", "created_at"),
        ("SCOPE", "scope"),
        ("AGENT", "agent"),
        ("LAST USED", "last_used_at"),
        ("EXPIRES", "expires_at"),
        ("USER", "user"),
        ("NAME", "name"),
    ];
    let mut out = row(COLUMNS.map(|(heading, _)| heading));
    for key in keys {
        out += &row(COLUMNS.map(|(_, field)| text(&key[field])));
    }
    out
}

fn row([id, hint, created, scope, agent, used, expires, user, name]: [&str; 9]) -> String {
    format!(
        "{id:36}  {hint:10}  {created:19.19}  {scope:9}  {agent:16}  {used:16.16}  {expires:16.16}  {user:12}  {name}\n"
    )
}
