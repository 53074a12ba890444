//! The commands that talk to a running server's admin API.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::{Args, Subcommand};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

use super::config_file::ConfigFile;
use super::{print, printable, warn};
use crate::admin::apply::Kept;
use crate::config::{Diagnostic, Slug};
use crate::json::{Tape, to_yaml};
use crate::store::{DataDir, read_text};

#[derive(Args)]
pub struct Server {
    /// The running server. Its token or a workspace key is read from TOOLGATE_ADMIN_TOKEN, or else the data folder
    #[arg(
        long = "server",
        global = true,
        env = "TOOLGATE_SERVER",
        default_value = "http://127.0.0.1:8080"
    )]
    #[arg(value_name = "URL", value_parser = super::serve::http_url)]
    url: Url,
    /// The server's data folder, where it generated its admin token
    #[arg(long, global = true, env = "TOOLGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Mint a key and print it, once
    Add {
        #[arg(long, env = "TOOLGATE_WORKSPACE")]
        workspace: Slug,
        /// The agent that the key is for; with neither this nor --builder, the key administers the workspace
        #[arg(long)]
        agent: Option<Slug>,
        /// Mint a key for the workspace's Builder
        #[arg(long, conflicts_with = "agent")]
        builder: bool,
        /// What the key is for
        #[arg(long)]
        name: Option<String>,
        /// The user as whom an agent's key calls
        #[arg(long, requires = "agent")]
        user: Option<String>,
        /// When the key stops working: a date, or a time such as 2030-01-31T12:00:00Z
        #[arg(long, value_name = "TIME")]
        expires_at: Option<String>,
    },
    /// List a workspace's keys and its agents'
    List {
        #[arg(long, env = "TOOLGATE_WORKSPACE")]
        workspace: Slug,
    },
    /// Revoke a key at once
    Revoke {
        #[arg(long, env = "TOOLGATE_WORKSPACE")]
        workspace: Slug,
        /// The key's id, from `key list`
        id: Uuid,
    },
}

#[derive(Debug, thiserror::Error, Deserialize)]
#[error("{} ({code})", printable(message))]
struct ErrorResponse {
    code: String,
    message: String,
    #[serde(default, rename = "problems")]
    diagnostics: Vec<Diagnostic>,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("-")
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn print_warnings(response: &Value) {
    for warning in list(&response["warnings"]) {
        warn(text(warning));
    }
}

pub fn is_not_found(result: &anyhow::Result<Value>) -> bool {
    let Err(error) = result else {
        return false;
    };
    error
        .downcast_ref::<ErrorResponse>()
        .is_some_and(|response| response.code == "NOT_FOUND")
}

fn unreachable_error(base: &str, error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::new(error.without_url());
    let advice = if error.root_cause().to_string().contains("certificate") {
        "use a name in its certificate, and for a private authority set SSL_CERT_FILE"
    } else {
        "start it, or set --server"
    };
    error.context(format!("cannot reach toolgate at {base}; {advice}"))
}

impl Server {
    fn token(&self) -> anyhow::Result<String> {
        let data_dir = self
            .data_dir
            .clone()
            .unwrap_or_else(|| DataDir::default_path("toolgate"));
        let file = data_dir.join(DataDir::ADMIN_TOKEN);
        let token = std::env::var("TOOLGATE_ADMIN_TOKEN").or_else(|_| read_text(&file));
        let token = token.map_err(|_| {
            anyhow!(
                "set TOOLGATE_ADMIN_TOKEN or --data-dir: there is no token in {}",
                file.display()
            )
        })?;
        Ok(token.trim().to_owned())
    }

    pub async fn send(&self, method: Method, path: &str, body: &Value) -> anyhow::Result<Value> {
        let base = self.url.as_str().trim_end_matches('/');
        let client = reqwest::Client::builder()
            .user_agent(crate::http::USER_AGENT)
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(660))
            .build()?;
        let mut request = client.request(method, format!("{base}/admin/v1/{path}"));
        if !body.is_null() {
            request = request.json(body);
        }
        let response = request
            .bearer_auth(self.token()?)
            .send()
            .await
            .map_err(|error| unreachable_error(base, error))?;
        let status = response.status();
        let bytes = response.bytes().await.unwrap_or_default();
        let Ok(mut document) =
            Tape::parse(&bytes, &mut Vec::new()).map(|tape| tape.root().to_value())
        else {
            bail!("{base} answered {status}, and is not toolgate's admin API")
        };
        let error = document.get_mut("error").map(Value::take);
        if status.is_success() {
            return Ok(document);
        }
        if let Some(error) = error
            && let Ok(error) = serde_json::from_value::<ErrorResponse>(error)
        {
            return Err(error.into());
        }
        bail!("{base} answered {status}")
    }

    /// Returns the items of every page. `path` must end in `?` or `&`.
    pub async fn list_all(&self, path: &str) -> anyhow::Result<Vec<Value>> {
        let mut items = Vec::new();
        let mut cursor = String::new();
        loop {
            let page = self
                .send(Method::GET, &format!("{path}cursor={cursor}"), &Value::Null)
                .await?;
            items.extend_from_slice(list(&page["items"]));
            match page["next_cursor"].as_str() {
                Some(next) => cursor = next.to_owned(),
                None => return Ok(items),
            }
        }
    }

    pub async fn apply(&self, path: &Path, query: &str) -> anyhow::Result<()> {
        let (file, document) = ConfigFile::read(path)?;
        let result = self
            .send(Method::POST, &format!("apply?{query}"), &document)
            .await;
        if let Err(error) = &result
            && let Some(ErrorResponse {
                code, diagnostics, ..
            }) = error.downcast_ref()
            && !diagnostics.is_empty()
        {
            let error = file.to_error(diagnostics, "");
            return Err(error.context(format!("nothing was applied ({code})")));
        }
        let report = result?;
        print_warnings(&report);
        print(&printable(&format_report(&report)?))
    }

    pub async fn export(&self) -> anyhow::Result<()> {
        let config = self.send(Method::GET, "export", &Value::Null).await?;
        print(&to_yaml(&config))
    }

    pub async fn rekey(&self) -> anyhow::Result<()> {
        let response = self.send(Method::POST, "rekey", &Value::Null).await?;
        let count = &response["encrypted"];
        print(&format!(
            "Encrypted {count} values again. Only the first key is needed now.\n"
        ))
    }

    pub async fn connect(
        &self,
        workspace: &Slug,
        source: &Slug,
        is_server: bool,
    ) -> anyhow::Result<()> {
        let request_link = async |section| {
            let path = format!("workspaces/{workspace}/{section}/{source}/connect");
            self.send(Method::POST, &path, &Value::Null).await
        };
        let section = if is_server {
            "mcp-servers"
        } else {
            "connections"
        };
        let mut result = request_link(section).await;
        if is_not_found(&result) {
            let fallback = request_link("mcp-servers").await;
            if !is_not_found(&fallback) {
                result = fallback;
            }
        }
        let link = result?;
        eprintln!(
            "Open this link in a browser. It works once, until {}.",
            text(&link["expires_at"])
        );
        print(&format!("{}\n", text(&link["connect_url"])))
    }

    pub async fn key(&self, command: KeyCommand) -> anyhow::Result<()> {
        match command {
            KeyCommand::Add {
                workspace,
                agent,
                builder,
                name,
                user,
                expires_at,
            } => {
                let scope = if agent.is_some() {
                    "agent"
                } else if builder {
                    "builder"
                } else {
                    "workspace"
                };
                let mut body =
                    json!({"scope": scope, "agent": agent, "name": name, "expires_at": expires_at});
                if let Some(user) = user {
                    body["user"] = user.into();
                }
                let key = self
                    .send(Method::POST, &format!("workspaces/{workspace}/keys"), &body)
                    .await?;
                let endpoint = key["mcp_url"]
                    .as_str()
                    .map(|url| format!(" for {url}"))
                    .unwrap_or_default();
                eprintln!(
                    "Added key {}{endpoint}. It is shown only now.",
                    text(&key["id"])
                );
                print(&format!("{}\n", text(&key["key"])))
            }
            KeyCommand::Revoke { workspace, id } => {
                self.send(
                    Method::DELETE,
                    &format!("workspaces/{workspace}/keys/{id}"),
                    &Value::Null,
                )
                .await?;
                print(&format!("revoked {id}\n"))
            }
            KeyCommand::List { workspace } => {
                let row = |[id, hint, created, scope, agent, used, expires, user, name]: [&str;
                               9]| {
                    format!(
                        "{id:36}  {hint:10}  {created:19.19}  {scope:9}  {agent:16}  {used:16.16}  {expires:16.16}  {user:12}  {name}\n"
                    )
                };
                let mut out = row([
                    "ID",
                    "STARTS",
                    "CREATED (UTC)",
                    "SCOPE",
                    "AGENT",
                    "LAST USED",
                    "EXPIRES",
                    "USER",
                    "NAME",
                ]);
                for key in self
                    .list_all(&format!("workspaces/{workspace}/keys?"))
                    .await?
                {
                    out += &row([
                        "id",
                        "hint",
                        "created_at",
                        "scope",
                        "agent",
                        "last_used_at",
                        "expires_at",
                        "user",
                        "name",
                    ]
                    .map(|field| text(&key[field])));
                }
                print(&printable(&out))
            }
        }
    }
}

fn format_report(report: &Value) -> Result<String, std::fmt::Error> {
    let mut out = String::new();
    for change in list(&report["changes"]) {
        let action = text(&change["action"]);
        let tools = &change["tools"];
        write!(out, "{action} {}", text(&change["path"]))?;
        match action {
            "create" if tools.is_object() => {
                writeln!(out, " ({} tools)", list(&tools["added"]).len())?
            }
            "update" => {
                out.push('\n');
                for verb in ["added", "changed", "removed"] {
                    for tool in list(&tools[verb]) {
                        writeln!(out, "  {verb:7} {}", text(tool))?;
                    }
                }
            }
            _ => out.push('\n'),
        }
        for (noun, count) in change["data"].as_object().into_iter().flatten() {
            writeln!(out, "  with its {noun}: {count}")?;
        }
        for loss in list(&tools["lost_by"]) {
            let lost: Vec<_> = list(&loss["tools"]).iter().map(text).collect();
            writeln!(out, "  {} loses {}", text(&loss["agent"]), lost.join(", "))?;
        }
    }
    let has_changes = !out.is_empty();
    for kept in list(&report["kept"]) {
        if let Ok(kept) = Kept::deserialize(kept) {
            writeln!(out, "{kept}")?;
        }
    }
    for key in list(&report["keys"]) {
        writeln!(
            out,
            "\n{} (the key is shown only now)\n  url: {}\n  key: {}",
            text(&key["path"]),
            text(&key["mcp_url"]),
            text(&key["key"])
        )?;
    }
    for minted in list(&report["secrets"]) {
        writeln!(
            out,
            "\n{} (the secret is shown only now)\n  secret: {}",
            text(&minted["path"]),
            text(&minted["secret"])
        )?;
    }
    if !has_changes {
        out.push_str("no changes\n");
    } else if report["dry_run"] == true {
        out.push_str("dry run: nothing was changed\n");
    }
    Ok(out)
}
