//! The commands that list, show and decide cases: approvals, escalations, config requests and proposals.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::remote::text;
use super::target::Workspace;
use super::{print, printable};
use crate::approvals::CaseKind;
use crate::config::Slug;
use crate::json::to_yaml;

#[derive(Args)]
pub struct CaseCommand<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    workspace: Workspace,
}

#[derive(Subcommand)]
pub enum ReadCommand {
    /// List them, newest first
    List {
        /// Those with this status, or `all`
        #[arg(long, default_value = "pending")]
        status: Slug,
    },
    /// Print all of one
    Show { id: Uuid },
}

#[derive(Args)]
pub struct Decision {
    id: Uuid,
    /// Why; the agent can read it
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Subcommand)]
pub enum Approval {
    #[command(flatten)]
    ReadCommand(ReadCommand),
    /// Let that exact call run once
    Approve(Decision),
    /// Refuse the call
    Deny(Decision),
}

#[derive(Subcommand)]
pub enum Escalation {
    #[command(flatten)]
    ReadCommand(ReadCommand),
    /// Give the answer that the agent will read
    Answer { id: Uuid, answer: String },
}

#[derive(Subcommand)]
pub enum Review {
    #[command(flatten)]
    ReadCommand(ReadCommand),
    /// Accept it; a proposal then takes effect, and a request is only marked
    Accept(Decision),
    /// Reject it
    Reject(Decision),
}

pub enum Action {
    ReadCommand(ReadCommand),
    Decide(&'static str, Decision),
}

impl From<Approval> for Action {
    fn from(command: Approval) -> Self {
        match command {
            Approval::ReadCommand(command) => Self::ReadCommand(command),
            Approval::Approve(decision) => Self::Decide("approve", decision),
            Approval::Deny(decision) => Self::Decide("deny", decision),
        }
    }
}

impl From<Escalation> for Action {
    fn from(command: Escalation) -> Self {
        match command {
            Escalation::ReadCommand(command) => Self::ReadCommand(command),
            Escalation::Answer { id, answer } => Self::Decide(
                "answer",
                Decision {
                    id,
                    reason: Some(answer),
                },
            ),
        }
    }
}

impl From<Review> for Action {
    fn from(command: Review) -> Self {
        match command {
            Review::ReadCommand(command) => Self::ReadCommand(command),
            Review::Accept(decision) => Self::Decide("accept", decision),
            Review::Reject(decision) => Self::Decide("reject", decision),
        }
    }
}

impl<C: Subcommand + Into<Action>> CaseCommand<C> {
    pub async fn run(self, kind: CaseKind) -> anyhow::Result<()> {
        let server = &self.workspace.server;
        let path = format!("{}/{}", self.workspace.path().await?, kind.section());
        let output = match self.command.into() {
            Action::ReadCommand(ReadCommand::List { status }) => {
                let status = match status.as_str() {
                    "all" => "",
                    status => status,
                };
                let cases = server.list_all(&format!("{path}?status={status}&")).await?;
                table(&cases)
            }
            Action::ReadCommand(ReadCommand::Show { id }) => {
                let case = server.get(&format!("{path}/{id}")).await?;
                to_yaml(&case)
            }
            Action::Decide(verb, Decision { id, reason }) => {
                let body = json!({kind.reply_name(): reason});
                let case = server
                    .send(Method::POST, &format!("{path}/{id}/{verb}"), &body)
                    .await?;
                format!("{} {id}\n", text(&case["status"]))
            }
        };
        print(&printable(&output))
    }
}

fn table(cases: &[Value]) -> String {
    let row = |[id, created, status, summary]: [&str; 4]| {
        // An agent writes the summary, and could forge another row with a newline.
        let summary = summary.replace('\n', " ");
        format!("{id:36}  {created:19.19}  {status:9}  {summary}\n")
    };
    let mut out = row(["ID", "CREATED (UTC)", "STATUS", "SUMMARY"]);
    for case in cases {
        let status = if case["outcome"].is_string() {
            "outcome"
        } else {
            "status"
        };
        out += &row(["id", "created_at", status, "summary"].map(|field| text(&case[field])));
    }
    out
}
