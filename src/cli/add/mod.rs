//! `toolgate add`: works out what a source is, saves and tries it, gives it to an agent, and prints clients' settings.

mod auth;
mod clients;
mod detect;
mod save;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::{Value, json};
use url::Url;

use super::remote::Server;
use super::{print, printable};
use crate::config::Slug;

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).args(["source", "command"])))]
pub struct Command {
    /// An OpenAPI spec's URL or file, an MCP server's URL, or a preset: discord, netlify, notion or stripe
    source: Option<String>,
    /// The command that runs an MCP server
    #[arg(last = true)]
    command: Vec<String>,
    /// The source's slug, which its tools' names have [default: from its title or host]
    #[arg(long)]
    name: Option<Slug>,
    /// It is created if it is missing [default: the only one, or `default` if there is none]
    #[arg(long, env = "TOOLGATE_WORKSPACE")]
    workspace: Option<Slug>,
    /// The agent that gets the tools. It is created if it is missing
    #[arg(long, default_value = "assistant")]
    agent: Slug,
    /// How the source is signed in to [default: what its spec or its server says]
    #[arg(long, conflicts_with = "command")]
    auth: Option<AuthKind>,
    /// Send the secret in this header, as it is
    #[arg(long, value_name = "NAME", conflicts_with_all = ["auth", "command"])]
    key_header: Option<String>,
    /// Use OAuth, with a client that you have registered. The secret is that client's
    #[arg(long, value_name = "ID", conflicts_with_all = ["auth", "key_header", "command"])]
    client_id: Option<String>,
    /// Read the secret from this environment variable, and do not ask for it
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    secret_env: Option<String>,
    /// Read the secret from this file, or with - from standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["secret_env", "command"])]
    secret_file: Option<PathBuf>,
    /// Where the API is, in place of its spec's server
    #[arg(long, value_name = "URL", value_parser = super::serve::http_url, conflicts_with = "command")]
    base_url: Option<Url>,
    /// A URL or file to use in place of a preset's spec
    #[arg(long, conflicts_with = "command")]
    spec: Option<String>,
    /// Give the command this variable as a secret. It is asked for unless it is set here; repeatable
    #[arg(long, value_name = "NAME", conflicts_with = "source")]
    env: Vec<String>,
    /// Let the command also change the paths in its arguments
    #[arg(long, conflicts_with = "source")]
    allow_write: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(Clone, Copy, ValueEnum)]
enum AuthKind {
    None,
    Bearer,
    /// The secret is `name:password`
    Basic,
    /// Where the spec says
    #[value(name = "api_key", alias = "api-key")]
    ApiKey,
    Oauth2,
}

/// A source that is not saved yet.
struct NewSource {
    slug: Slug,
    is_mcp_server: bool,
    config: Value,
    /// The names and patterns that the agent gets.
    tools: Vec<String>,
    /// A tool that only says who is calling, and so tries the secret at no cost.
    trial_tool: Option<String>,
    /// The origin that is sent the secret, if that is known and may be a surprise.
    destination: Option<String>,
    /// What a person is asked for.
    secret_name: &'static str,
    /// The word that `Authorization` needs before the secret.
    scheme: Option<&'static str>,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let workspace = self.choose_workspace().await?;
        let mut source = self.detect().await?;
        self.refuse_taken_name(&workspace, &source).await?;
        self.complete_auth(&mut source)?;
        let added = self.save(&workspace, &source).await?;
        if self.json {
            let mut report = json!(added);
            report["client_config"] = clients::mcp_json("mcpServers", &added);
            return print(&format!("{report:#}\n"));
        }
        print(&printable(&clients::instructions(&added)))
    }
}

/// Says what `work` is, and then that it goes on.
async fn with_progress<T>(step: &str, work: impl Future<Output = T>) -> T {
    let is_terminal = std::io::stderr().is_terminal();
    let interval = Duration::from_secs(if is_terminal { 1 } else { 10 });
    eprint!("{}", printable(step));
    let mut work = pin!(work);
    loop {
        eprint!(".");
        if let Ok(outcome) = tokio::time::timeout(interval, &mut work).await {
            eprintln!();
            return outcome;
        }
    }
}
