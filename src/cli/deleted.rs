//! `toolgate deleted`: lists, restores and erases deleted resources.

use anyhow::Context;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::Value;

use super::print;
use super::remote::{Server, print_warnings, text};
use crate::config::Slug;

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    /// Work on this workspace's agents and lists of leads, and not on workspaces
    #[arg(long, global = true)]
    workspace: Option<Slug>,
    #[command(flatten)]
    server: Server,
}

#[derive(Subcommand)]
enum Action {
    /// List them, the latest first
    List,
    /// Serve one again, with its keys and its data
    Restore {
        /// Its id, or the slug of the latest that had it
        name: String,
    },
    /// Erase one now, with its data
    Purge {
        /// Its id, or the slug of the latest that had it
        name: String,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let path_prefix = self
            .workspace
            .map(|workspace| format!("workspaces/{workspace}/"))
            .unwrap_or_default();
        let items = self
            .server
            .list_all(&format!("{path_prefix}deleted?"))
            .await?;
        let (name, method, path_suffix, past_tense) = match self.action {
            Action::List => return print(&table(&items)),
            Action::Restore { name } => (name, Method::POST, "/restore", "restored"),
            Action::Purge { name } => (name, Method::DELETE, "?purge", "erased"),
        };
        let item = items
            .iter()
            .find(|item| item["id"] == name || item["slug"] == name);
        let hint = if path_prefix.is_empty() {
            "; for an agent or a list of leads, give --workspace"
        } else {
            ""
        };
        let item = item.with_context(|| format!("there is no deleted `{name}`{hint}"))?;
        let collection = text(&item["collection"]);
        // The request uses the id, because a live resource may have the same slug.
        let id = text(&item["id"]);
        let path = format!("{path_prefix}{collection}/{id}{path_suffix}");
        let response = self.server.send(method, &path, &Value::Null).await?;
        print_warnings(&response);
        print(&format!(
            "{past_tense} {collection}/{}\n",
            text(&item["slug"])
        ))
    }
}

fn table(items: &[Value]) -> String {
    let row = |[id, until, collection, slug]: [&str; 4]| {
        format!("{id:36}  {until:19.19}  {collection:10}  {slug}\n")
    };
    let mut out = row(["ID", "KEPT UNTIL (UTC)", "AMONG", "SLUG"]);
    for item in items {
        out +=
            &row(["id", "restorable_until", "collection", "slug"].map(|field| text(&item[field])));
    }
    out
}
