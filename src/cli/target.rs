//! What the commands for daily work share: the workspace that they act on, and how they print.

use clap::Args;
use serde_json::{Value, json};

use super::remote::Server;
use super::{print, printable};
use crate::config::Slug;

#[derive(Args)]
pub struct Workspace {
    /// The workspace [default: the only one]
    #[arg(long, global = true, env = "TOOLGATE_WORKSPACE")]
    workspace: Option<Slug>,
    #[command(flatten)]
    pub server: Server,
}

impl Workspace {
    pub async fn slug(&self) -> anyhow::Result<Slug> {
        self.server.workspace(self.workspace.as_ref()).await
    }

    /// Its path in the admin API.
    pub async fn path(&self) -> anyhow::Result<String> {
        Ok(format!("workspaces/{}", self.slug().await?))
    }
}

#[derive(Args)]
pub struct Target {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    workspace: Workspace,
}

/// A heading, and the JSON pointer of what is under it.
pub type Column = (&'static str, &'static str);

impl Target {
    pub fn server(&self) -> &Server {
        &self.workspace.server
    }

    pub async fn path(&self) -> anyhow::Result<String> {
        self.workspace.path().await
    }

    pub fn print(&self, value: &Value, for_people: &str) -> anyhow::Result<()> {
        if self.json {
            return print(&format!("{value:#}\n"));
        }
        print(&printable(for_people))
    }

    pub fn print_list(&self, items: &[Value], columns: &[Column]) -> anyhow::Result<()> {
        self.print(&json!({ "items": items }), &table(items, columns))
    }
}

/// One line of text.
pub fn cell(item: &Value, pointer: &str) -> String {
    match item.pointer(pointer).unwrap_or_default() {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(char::is_whitespace, " "),
        Value::Bool(is_set) => if *is_set { "yes" } else { "no" }.into(),
        other => other.to_string(),
    }
}

fn table(items: &[Value], columns: &[Column]) -> String {
    let mut rows = vec![Vec::from_iter(
        columns.iter().map(|(heading, _)| (*heading).to_owned()),
    )];
    rows.extend(items.iter().map(|item| {
        columns
            .iter()
            .map(|(_, pointer)| cell(item, pointer))
            .collect()
    }));
    let width_of = |index: usize| {
        rows.iter()
            .map(|row| row[index].chars().count())
            .max()
            .unwrap_or_default()
    };
    let widths = Vec::from_iter((0..columns.len()).map(width_of));
    let mut out = String::new();
    for row in &rows {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        out += padded.collect::<String>().trim_end();
        out.push('\n');
    }
    out
}
