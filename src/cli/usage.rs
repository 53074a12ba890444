//! `toolgate usage`: reads, follows and exports the usage log.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Context;
use chrono::{DateTime, TimeDelta, Utc};
use clap::{Args, Subcommand, value_parser};
use reqwest::Method;
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::remote::{ErrorResponse, list, text};
use super::target::{Column, Target, cell};
use super::{print_part, printable, warn};

const COLUMNS: [Column; 9] = [
    ("TIME", "/created_at"),
    ("AGENT", "/agent"),
    ("USER", "/user"),
    ("TOOL", "/metadata/tool_name"),
    ("STATUS", "/status"),
    ("CENTS", "/cost_cents"),
    ("MS", "/latency_ms"),
    ("ERROR", "/metadata/error_code"),
    ("MESSAGE", "/metadata/error_message"),
];
const PAGE_SIZE: u32 = 500;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Replicas store their rows a little late, so each poll reads this far behind the newest row again.
const OVERLAP: TimeDelta = TimeDelta::seconds(5);

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
struct Filter {
    /// Only this agent's calls
    #[arg(long, global = true)]
    agent: Option<String>,
    /// Only this user's calls
    #[arg(long, global = true)]
    user: Option<String>,
    /// Only calls of this tool
    #[arg(long, global = true)]
    tool: Option<String>,
    /// Only calls that ended in this way: success, error, a failure code, or an upstream's status such as 401
    #[arg(long, global = true)]
    status: Option<String>,
    /// Only this session's calls
    #[arg(long, global = true)]
    session: Option<String>,
    /// Only the calls of the request whose response had this X-Request-Id
    #[arg(long, global = true, value_name = "ID")]
    request_id: Option<String>,
}

#[derive(Args)]
struct Period {
    /// A date, or a time such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List the latest calls, newest first
    List {
        #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=i64::from(PAGE_SIZE)))]
        limit: u32,
        #[command(flatten)]
        period: Period,
    },
    /// Print each new call. With --json, each is one line of JSON
    Follow,
    /// Print all calls as CSV. With --json, each is one line of JSON
    Export(Period),
}

fn encode<const N: usize>(pairs: [(&str, &Option<String>); N]) -> String {
    let given = pairs
        .into_iter()
        .filter_map(|(key, value)| Some((key, value.as_ref()?)));
    Serializer::new(String::new()).extend_pairs(given).finish()
}

impl Period {
    fn query(&self) -> String {
        encode([("since", &self.since), ("until", &self.until)])
    }
}

fn time_of(call: &Value) -> Option<DateTime<Utc>> {
    call["created_at"].as_str()?.parse().ok()
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self {
            action,
            filter,
            target,
        } = self;
        let usage = format!("{}/usage", target.path().await?);
        let filter = encode([
            ("agent", &filter.agent),
            ("user", &filter.user),
            ("tool", &filter.tool),
            ("status", &filter.status),
            ("session", &filter.session),
            ("request_id", &filter.request_id),
        ]);
        match action {
            Action::List { limit, period } => {
                let page = target
                    .server()
                    .get(&format!(
                        "{usage}?{filter}&{}&limit={limit}",
                        period.query()
                    ))
                    .await?;
                target.print_list(list(&page["items"]), &COLUMNS)
            }
            Action::Follow => follow(&target, &format!("{usage}?{filter}")).await,
            Action::Export(period) if target.json => {
                let path = format!("{usage}?{filter}&{}&limit={PAGE_SIZE}&", period.query());
                let print_page = |calls: &[Value]| {
                    calls
                        .iter()
                        .try_for_each(|call| print_part(format!("{call}\n").as_bytes()))
                };
                target.server().for_each_page(&path, print_page).await
            }
            Action::Export(period) => {
                let path = format!("{usage}.csv?{filter}&{}", period.query());
                let mut response = target
                    .server()
                    .request(Method::GET, &path, &Value::Null)
                    .await?;
                while let Some(chunk) = response.chunk().await.context("the export broke off")? {
                    print_part(&chunk)?;
                }
                Ok(())
            }
        }
    }
}

/// Times are taken from the rows, because this machine's clock may differ from the server's.
async fn follow(target: &Target, path: &str) -> anyhow::Result<()> {
    let server = target.server();
    let calls_near = async |newest: DateTime<Utc>| {
        let since = (newest - OVERLAP).format("%FT%T%.6fZ");
        server
            .list_all(&format!("{path}&since={since}&limit={PAGE_SIZE}&"))
            .await
    };
    let ids_of = |calls: &[Value]| {
        HashSet::<_>::from_iter(calls.iter().map(|call| text(&call["id"]).to_owned()))
    };
    let latest = server.get(&format!("{path}&limit=1")).await?;
    let mut newest = time_of(&latest["items"][0]).unwrap_or(DateTime::UNIX_EPOCH + OVERLAP);
    let mut seen = ids_of(&calls_near(newest).await?);
    eprintln!("Waiting for calls. Ctrl-C stops.");
    let mut is_failing = false;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let calls = match calls_near(newest).await {
            Ok(calls) => calls,
            Err(error) if error.downcast_ref().is_some_and(ErrorResponse::is_refusal) => {
                return Err(error);
            }
            Err(error) => {
                if !is_failing {
                    warn(&format!("{error:#}; trying again"));
                }
                is_failing = true;
                continue;
            }
        };
        is_failing = false;
        for call in calls
            .iter()
            .rev()
            .filter(|call| !seen.contains(text(&call["id"])))
        {
            let line = match target.json {
                true => call.to_string(),
                false => printable(&COLUMNS.map(|(_, pointer)| cell(call, pointer)).join("  ")),
            };
            print_part(format!("{line}\n").as_bytes())?;
        }
        seen = ids_of(&calls);
        newest = calls.first().and_then(time_of).unwrap_or(newest);
    }
}
