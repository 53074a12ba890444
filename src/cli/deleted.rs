//! `toolgate deleted`: what can still be restored.

use anyhow::Context;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::Value;

use super::remote::{Server, text};
use super::{print, warn};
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
        let within = self
            .workspace
            .map(|workspace| format!("workspaces/{workspace}/"))
            .unwrap_or_default();
        let items = self.server.items(&format!("{within}deleted?")).await?;
        let (name, method, ending, done) = match self.action {
            Action::List => return print(&table(&items)),
            Action::Restore { name } => (name, Method::POST, "/restore", "restored"),
            Action::Purge { name } => (name, Method::DELETE, "?purge", "erased"),
        };
        // By its id, so that nothing which is served under the same slug can be taken for it.
        let item = items
            .iter()
            .find(|item| item["id"] == name || item["slug"] == name);
        let hint = if within.is_empty() {
            "; for an agent or a list of leads, give --workspace"
        } else {
            ""
        };
        let item = item.with_context(|| format!("there is no deleted `{name}`{hint}"))?;
        let (collection, id) = (text(&item["collection"]), text(&item["id"]));
        let answer = self
            .server
            .send(
                method,
                &format!("{within}{collection}/{id}{ending}"),
                &Value::Null,
            )
            .await?;
        answer["warnings"]
            .as_array()
            .into_iter()
            .flatten()
            .for_each(|warning| warn(text(warning)));
        print(&format!("{done} {collection}/{}\n", text(&item["slug"])))
    }
}

fn table(items: &[Value]) -> String {
    let row = |[id, until, collection, slug]: [&str; 4]| {
        format!("{id:36}  {until:19.19}  {collection:10}  {slug}\n")
    };
    let rows = items.iter().map(|item| {
        row(["id", "restorable_until", "collection", "slug"].map(|field| text(&item[field])))
    });
    row(["ID", "KEPT UNTIL (UTC)", "AMONG", "SLUG"]) + &rows.collect::<String>()
}
