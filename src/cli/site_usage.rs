//! `toolgate site-usage`: shows the use of a site's tools.

use clap::Args;
use serde_json::Value;

use super::remote::{Server, text};
use super::{print, printable};
use crate::config::Slug;

#[derive(Args)]
pub struct Command {
    workspace: Slug,
    site: Slug,
    /// How many days to show, including today
    #[arg(long, default_value_t = 7)]
    days: u32,
    /// Print the admin API's response
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let path = format!(
            "workspaces/{}/sites/{}/usage?days={}",
            self.workspace, self.site, self.days
        );
        let usage = self.server.get(&path).await?;
        if self.json {
            return print(&format!("{usage:#}\n"));
        }
        print(&printable(&describe(&usage)))
    }
}

fn describe(usage: &Value) -> String {
    let rows = |key: &str| usage[key].as_array().into_iter().flatten();
    let last_seen = usage["last_seen_at"].as_str().unwrap_or("never");
    let mut out = match usage["analytics"] == true {
        true => format!("tag last seen: {last_seen}\n"),
        false => "counting is switched off\n".into(),
    };
    for row in rows("days") {
        let number = |key: &str| row[key].as_f64().unwrap_or_default();
        let average = number("total_ms") / number("calls");
        out += &format!(
            "{} {}: calls {}, failures {}, {average:.0} ms on average\n",
            text(&row["day"]),
            text(&row["tool"]),
            row["calls"],
            row["failures"]
        );
    }
    for (key, what) in [("errors", "failed"), ("unregistered", "was not registered")] {
        for row in rows(key) {
            out += &format!(
                "{} {what}: {} ({}, last at {})\n",
                text(&row["tool"]),
                text(&row["kind"]),
                row["count"],
                text(&row["last_at"])
            );
        }
    }
    for row in rows("withheld") {
        out += &format!(
            "{} is not offered: {}\n",
            text(&row["tool"]),
            text(&row["reason"])
        );
    }
    out
}
