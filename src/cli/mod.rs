//! The command line.

mod add;
mod agents;
mod apply;
mod backup;
mod cases;
mod config_file;
mod credits;
mod decide;
mod deleted;
mod demo;
mod doctor;
mod import;
mod inspect;
mod keys;
mod manual;
mod remote;
mod replicas;
mod serve;
mod site_usage;
mod sources;
mod target;
mod tools;
mod usage;
mod users;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::approvals::CaseKind;
use crate::config::Slug;
use cases::{Approval, CaseCommand, Escalation, Review};
use remote::Server;
use serve::ServeFlags;

/// Gives AI agents their tools: an MCP endpoint for each agent, and WebMCP config for each website.
#[derive(Parser)]
#[command(name = "toolgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to standard error [default: text on a terminal, otherwise json]
    #[arg(long, global = true, env = "TOOLGATE_LOG_FORMAT")]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a sample workspace, shop API and shop page, and print what to try
    Demo(ServeFlags),
    /// Run the gateway
    Serve {
        /// A config file to apply at start
        #[arg(long, env = "TOOLGATE_CONFIG", value_name = "FILE")]
        config: Option<PathBuf>,
        /// Let that file win where it and a person have changed the same thing
        #[arg(long, env = "TOOLGATE_FORCE", requires = "config")]
        force: bool,
        #[command(flatten)]
        flags: ServeFlags,
    },
    /// Give an agent the tools of an API or an MCP server, and print the settings for clients
    Add(Box<add::Command>),
    /// Send a config file to a running server, and print what changes
    Apply(apply::Command),
    /// Add the MCP servers of a client's config file, and print the entry that replaces them
    Import(import::Command),
    /// Print the config as a file that `apply` accepts, without secrets
    Export(Server),
    /// List, stop and start agents
    Agent(agents::Command),
    /// List sources, and review the tools that they have changed
    Source(sources::Command),
    /// List tools, and call one
    Tool(tools::Command),
    /// Read, follow and export the log of calls
    Usage(usage::Command),
    /// Show and add a workspace's credits
    Credits(credits::Command),
    /// Check what a running server depends on, and say what to do about each failure
    Doctor(doctor::Command),
    /// Write the databases and the files to one file, also while toolgate is serving
    Backup(backup::Command),
    /// Restore a backup into an empty data folder or database. It needs the secret key
    Restore(backup::Command),
    /// Manage agent, builder and workspace keys
    Key(keys::Command),
    /// List and remove users, and manage their clients and accounts
    User(users::Command),
    /// List, restore and erase deleted workspaces, agents and lists of leads
    Deleted(deleted::Command),
    /// Show what an agent's rules decide for a call, without making it
    Decide(decide::Command),
    /// Show the use of a site's tools
    SiteUsage(site_usage::Command),
    /// List, approve and deny held calls
    Approval(CaseCommand<Approval>),
    /// List and answer agents' questions
    Escalation(CaseCommand<Escalation>),
    /// List, accept and reject agents' config requests
    Request(CaseCommand<Review>),
    /// List, accept and reject the Builder's proposals
    Proposal(CaseCommand<Review>),
    /// Print the link at which a person grants a connection or an MCP server its OAuth access
    Connect {
        workspace: Slug,
        source: Slug,
        /// The source is an MCP server, even if a connection has the same slug
        #[arg(long)]
        mcp_server: bool,
        #[command(flatten)]
        server: Server,
    },
    /// List the replicas, and release what a vanished one has leased
    Replica(replicas::Command),
    /// Encrypt all stored credentials again, with the first key of the server's TOOLGATE_SECRET_KEY
    Rekey(Server),
    /// Validate a config file offline. Its secrets need not be available
    Check {
        file: PathBuf,
        /// Fail on a warning too, such as a guard that matches no tool
        #[arg(long)]
        strict: bool,
    },
    /// Show the connection tools that a spec would give, offline
    Openapi {
        spec: PathBuf,
        /// The connection's slug, which is part of each tool's name
        #[arg(long)]
        slug: Slug,
        /// Print the tools as `tools/list` would
        #[arg(long)]
        json: bool,
    },
    /// Print the config file's JSON Schema, for editors
    Schema,
    /// Print the manual page
    Manual,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    start_logging(cli.log_format);
    let Err(error) = run_command(cli.command) else {
        return ExitCode::SUCCESS;
    };
    if let Some(Exit(code)) = error.downcast_ref() {
        return ExitCode::from(*code);
    }
    if error.is::<ReaderLeft>() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

/// Ends a command that has printed its result, with this exit code.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
struct Exit(u8);

/// Nobody reads the output any more, as when it goes to `head`.
#[derive(Debug, thiserror::Error)]
#[error("the output is closed")]
struct ReaderLeft;

fn run_command(command: Command) -> anyhow::Result<()> {
    // The control plane's runtime. Requests are served by the workers, which have their own.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("control")
        .thread_stack_size(8 << 20)
        .enable_all()
        .build()?;
    let result = runtime.block_on(command.run());
    runtime.shutdown_background();
    result
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Demo(flags) => demo::run(flags).await,
            Self::Serve {
                config,
                force,
                flags,
            } => serve::run(config.as_deref(), force, flags).await,
            Self::Add(command) => command.run().await,
            Self::Apply(command) => command.run().await,
            Self::Agent(command) => command.run().await,
            Self::Source(command) => command.run().await,
            Self::Tool(command) => command.run().await,
            Self::Usage(command) => command.run().await,
            Self::Credits(command) => command.run().await,
            Self::Doctor(command) => command.run().await,
            Self::Backup(command) => command.back_up().await,
            Self::Restore(command) => command.restore().await,
            Self::Manual => print(&String::from_utf8(manual::render(Cli::command())?)?),
            Self::Import(command) => command.run().await,
            Self::Export(server) => server.export().await,
            Self::Key(command) => command.run().await,
            Self::Connect {
                workspace,
                source,
                mcp_server,
                server,
            } => server.connect(&workspace, &source, mcp_server).await,
            Self::User(command) => command.run().await,
            Self::Decide(command) => command.run().await,
            Self::SiteUsage(command) => command.run().await,
            Self::Deleted(command) => command.run().await,
            Self::Approval(command) => command.run(CaseKind::Approval).await,
            Self::Escalation(command) => command.run(CaseKind::Escalation).await,
            Self::Request(command) => command.run(CaseKind::ConfigRequest).await,
            Self::Proposal(command) => command.run(CaseKind::Proposal).await,
            Self::Replica(command) => command.run().await,
            Self::Rekey(server) => server.rekey().await,
            Self::Schema => print(&format!("{:#}\n", crate::config::schema())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "toolgate", &mut script);
                print(&String::from_utf8(script)?)
            }
            Self::Check { file, strict } => inspect::check(&file, strict).await,
            Self::Openapi { spec, slug, json } => inspect::openapi(&spec, &slug, json),
        }
    }
}

fn start_logging(format: Option<LogFormat>) {
    let is_terminal = std::io::stderr().is_terminal();
    let filter = EnvFilter::try_from_env("TOOLGATE_LOG")
        .unwrap_or_else(|_| EnvFilter::new("error,toolgate=info"));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_target(false);
    // Otherwise a failed write, as on a full disk, panics in the thread that logs.
    let logs = logs.log_internal_errors(false);
    let default_format = if is_terminal {
        LogFormat::Text
    } else {
        LogFormat::Json
    };
    match format.unwrap_or(default_format) {
        LogFormat::Text => logs.with_ansi(is_terminal).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// Prints a command's result. It is no error if nobody reads it.
fn print(text: &str) -> anyhow::Result<()> {
    match print_part(text.as_bytes()) {
        Err(error) if error.is::<ReaderLeft>() => Ok(()),
        result => result,
    }
}

/// For a command that prints for as long as somebody reads.
fn print_part(bytes: &[u8]) -> anyhow::Result<()> {
    match std::io::stdout().write_all(bytes) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        result => Ok(result?),
    }
}

/// From this call on, `SIGINT` and `SIGTERM` complete the future instead of ending the process.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// A first signal cancels the token, so that the command can clean up. A second one ends the process.
fn cancel_on_signal() -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    let first_signal = stop_signal()?;
    let canceller = token.clone();
    tokio::spawn(async move {
        first_signal.await;
        let second_signal = stop_signal();
        canceller.cancel();
        let notice = "Stopping, and cleaning up. Press Ctrl-C again to stop at once, and leave what is half done.";
        let _ = writeln!(std::io::stderr(), "{notice}");
        if let Ok(second_signal) = second_signal {
            second_signal.await;
            std::process::exit(1);
        }
    });
    Ok(token)
}

/// Secrets come from the environment, because any user can read a command line. An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Replaces control and invisible characters, so that text from a spec, a server or an agent can neither control the
/// terminal nor hide from the reader.
fn printable(text: &str) -> String {
    let is_unsafe = |character: char| {
        (character.is_control() && character != '\n') || crate::json::is_invisible(character)
    };
    text.replace(is_unsafe, "\u{fffd}")
}

fn warn(warning: &str) {
    eprintln!("warning: {}", printable(warning));
}

#[cfg(test)]
mod tests {
    #[test]
    fn printed_text_has_no_control_or_invisible_characters() {
        let printed = super::printable("a\u{1b}b\u{202e}c\u{200b}d\u{e0041}\né");
        assert_eq!(printed, "a\u{fffd}b\u{fffd}c\u{fffd}d\u{fffd}\né");
    }
}
