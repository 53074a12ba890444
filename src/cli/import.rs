//! `toolgate import`: sends a client's config file to a running server, with the values of the variables that it names.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use clap::Args;
use reqwest::Method;
use serde_json::json;

use super::remote::{Server, list, text};
use super::{print, printable, warn};
use crate::config::Slug;
use crate::config::import::{self, ENV_FILE, INPUT, Surroundings, USER_HOME, WORKSPACE_FOLDER};
use crate::store::read_text;

const STDERR_LINES: usize = 15;

#[derive(Args)]
pub struct Command {
    /// The config file of Claude Desktop, Claude Code, Cursor or VS Code
    file: PathBuf,
    /// It is created if it is missing
    #[arg(long, env = "TOOLGATE_WORKSPACE")]
    workspace: Slug,
    /// The agent that gets the servers [default: assistant]
    #[arg(long)]
    agent: Option<Slug>,
    /// Let servers also change the paths in their arguments
    #[arg(long)]
    allow_write: bool,
    /// The value of an input. Without this, the input api-key is read from the variable API_KEY
    #[arg(long = "input", value_name = "ID=VALUE", value_parser = parse_input)]
    inputs: Vec<(String, String)>,
    #[command(flatten)]
    server: Server,
}

fn parse_input(text: &str) -> Result<(String, String), &'static str> {
    let (id, value) = text.split_once('=').ok_or("expected ID=VALUE")?;
    Ok((id.into(), value.into()))
}

/// It notes each variable that is asked for, so that no other is sent.
pub struct Local<'a> {
    inputs: &'a [(String, String)],
    folder: PathBuf,
    used: RefCell<BTreeMap<String, String>>,
}

impl<'a> Local<'a> {
    /// Relative paths start at `folder`.
    pub fn new(inputs: &'a [(String, String)], folder: PathBuf) -> Self {
        Self {
            inputs,
            folder,
            used: RefCell::default(),
        }
    }

    fn find(&self, name: &str) -> Option<String> {
        if let Some(id) = name.strip_prefix(INPUT) {
            let given = self
                .inputs
                .iter()
                .find(|(given, _)| given == id)
                .map(|(_, value)| value.clone());
            let variable = id
                .to_ascii_uppercase()
                .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            return given.or_else(|| std::env::var(variable).ok());
        }
        if let Some(path) = name.strip_prefix(ENV_FILE) {
            return read_text(&self.folder.join(path)).ok();
        }
        match name {
            WORKSPACE_FOLDER => Some(self.folder.display().to_string()),
            USER_HOME => Some(dirs::home_dir()?.display().to_string()),
            _ => std::env::var(name).ok(),
        }
    }
}

impl Surroundings for Local<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        let value = self.find(name)?;
        self.used
            .borrow_mut()
            .insert(name.to_owned(), value.clone());
        Some(value)
    }

    fn exists(&self, path: &Path) -> bool {
        path.exists()
    }
}

/// The project that a file belongs to, which has it at its top or in a folder such as `.vscode`.
fn project_of(file: &Path) -> std::io::Result<PathBuf> {
    let mut folder = std::path::absolute(file)?;
    folder.pop();
    if folder.ends_with(".vscode") || folder.ends_with(".cursor") {
        folder.pop();
    }
    Ok(folder)
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let failed = || format!("cannot import {}", self.file.display());
        let content = read_text(&self.file).with_context(failed)?;
        let local = Local::new(&self.inputs, project_of(&self.file)?);
        let file = import::read(&content, &local, self.allow_write)
            .map_err(|reason| anyhow!(reason))
            .with_context(failed)?;
        let body = json!({"text": content, "variables": local.used.into_inner(), "agent": self.agent, "allow_write": self.allow_write});

        let workspace = format!("workspaces/{}", self.workspace);
        if self.server.find(&workspace).await?.is_none() {
            self.server
                .send(
                    Method::PUT,
                    &format!("{workspace}?if_version=none"),
                    &json!({}),
                )
                .await?;
        }
        eprintln!(
            "Trying each server ({}). One that has to be downloaded can take a while.",
            file.entries.len()
        );
        let imported = self
            .server
            .send(Method::POST, &format!("{workspace}/import"), &body)
            .await?;
        let mut report = String::new();
        for server in list(&imported["servers"]) {
            let name = text(&server["name"]);
            let slug = text(&server["slug"]);
            match (text(&server["status"]), text(&server["error"])) {
                ("skipped", error) => writeln!(report, "{name}: skipped: {error}")?,
                ("ok", _) => writeln!(
                    report,
                    "{name}: added as {slug}, with {} tools",
                    server["tools"]
                )?,
                (_, error) => writeln!(
                    report,
                    "{name}: added as {slug}, but it does not work yet: {error}"
                )?,
            }
            let stderr = Vec::from_iter(server["stderr"].as_str().unwrap_or_default().lines());
            for line in &stderr[stderr.len().saturating_sub(STDERR_LINES)..] {
                writeln!(report, "    {line}")?;
            }
            for warning in list(&server["warnings"]) {
                warn(&format!("{name}: {}", text(warning)));
            }
        }
        print(&printable(&report))?;
        if imported["client_config"].is_null() {
            bail!("no server was imported");
        }
        print(&format!(
            "\nIn your client, replace the added servers with this entry:\n\n{:#}\n",
            imported["client_config"]
        ))
    }
}
