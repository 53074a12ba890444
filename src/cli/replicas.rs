//! `toolgate replica`: lists the replicas, and releases one that has vanished.

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::Value;
use uuid::Uuid;

use super::remote::{Server, text};
use super::{print, printable};

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    server: Server,
}

#[derive(Subcommand)]
enum Action {
    /// List them, with the credits that each has leased
    List,
    /// Free what one that will not return had leased. Calls that only its data folder knows of stay unbilled
    Release { id: Uuid },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.action {
            Action::List => {
                let list = self.server.get("replicas").await?;
                print(&printable(&table(&list["items"])))
            }
            Action::Release { id } => {
                let path = format!("replicas/{id}");
                let replica = self
                    .server
                    .send(Method::DELETE, &path, &Value::Null)
                    .await?;
                print(&format!(
                    "released {id}, which held {} cents\n",
                    replica["leased_cents"]
                ))
            }
        }
    }
}

fn table(replicas: &Value) -> String {
    let row = |[id, state, seen, leased, place]: [&str; 5]| {
        format!("{id:36}  {state:8}  {seen:19.19}  {leased:>14}  {place}\n")
    };
    let mut out = row([
        "ID",
        "STATE",
        "LAST SEEN (UTC)",
        "LEASED CENTS",
        "DATA FOLDER",
    ]);
    for replica in replicas.as_array().into_iter().flatten() {
        let state = if replica["live"] == true {
            "running"
        } else {
            "vanished"
        };
        let leased = replica["leased_cents"].to_string();
        let place = format!("{}:{}", text(&replica["host"]), text(&replica["folder"]));
        out += &row([
            text(&replica["id"]),
            state,
            text(&replica["seen_at"]),
            &leased,
            &place,
        ]);
    }
    out
}
