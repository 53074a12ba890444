//! Saves a new source, gives it to an agent and tries it. If any of that fails or is interrupted, it is all taken back.

use std::time::Duration;

use anyhow::{bail, ensure};
use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Command, NewSource, with_progress};
use crate::cli::remote::{http_client, list, print_warnings, text};
use crate::cli::tools::result_text;
use crate::cli::{cancel_on_signal, printable, warn};
use crate::config::Slug;
use crate::json::truncate;

const DEFAULT_WORKSPACE: &str = "default";
/// A new agent with more tools than this gets tool search. Some models' APIs take at most 128.
const MAX_LISTED_TOOLS: u64 = 100;
/// For a server that was started a moment ago.
const START_ATTEMPTS: usize = 20;

#[derive(Serialize)]
pub struct Added {
    pub workspace: Slug,
    pub source: Slug,
    pub kind: &'static str,
    /// How many tools the source has.
    pub tools: u64,
    /// The tool with which its secret was tried.
    pub tried_with: Option<String>,
    /// Why that trial did not show that it works.
    pub trial_warning: Option<String>,
    pub agent: Slug,
    /// The agent's.
    pub id: String,
    /// The names and patterns that the agent has got.
    pub agent_tools: Vec<String>,
    pub tool_search: bool,
    pub mcp_url: String,
    /// Only for a new agent.
    pub key: Option<String>,
    /// For a source that a person has to sign in to.
    pub connect_url: Option<String>,
}

/// A request that takes back an earlier one.
struct Undo {
    method: Method,
    path: String,
    body: Value,
}

impl NewSource {
    fn path(&self, workspace: &Slug) -> String {
        let section = if self.is_mcp_server {
            "mcp-servers"
        } else {
            "connections"
        };
        format!("workspaces/{workspace}/{section}/{}", self.slug)
    }
}

impl Command {
    pub(super) async fn choose_workspace(&self) -> anyhow::Result<Slug> {
        with_progress("Connecting to toolgate", self.wait_for_server()).await?;
        if let Some(slug) = &self.workspace {
            return Ok(slug.clone());
        }
        match self.server.only_workspace().await? {
            Some(slug) => Ok(slug),
            None => DEFAULT_WORKSPACE.parse().map_err(anyhow::Error::msg),
        }
    }

    /// A server that is starting takes connections at once, and answers when it is ready. The next request reports a failure.
    async fn wait_for_server(&self) -> reqwest::Result<()> {
        let client = http_client(Duration::from_secs(660))?;
        for _ in 0..START_ATTEMPTS {
            if client
                .get(format!("{}/readyz", self.server.base()))
                .send()
                .await
                .is_ok()
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    pub(super) async fn refuse_taken_name(
        &self,
        workspace: &Slug,
        source: &NewSource,
    ) -> anyhow::Result<()> {
        let stored = self
            .server
            .find(&format!("{}?brief", source.path(workspace)))
            .await?;
        ensure!(
            stored.is_none(),
            "the workspace {workspace} has a source called {} already; to add another, use --name",
            source.slug
        );
        Ok(())
    }

    pub(super) async fn save(&self, workspace: &Slug, source: &NewSource) -> anyhow::Result<Added> {
        let stop = cancel_on_signal()?;
        let workspace_path = format!("workspaces/{workspace}");
        let is_new_workspace = self.server.find(&workspace_path).await?.is_none();
        if is_new_workspace {
            self.server
                .send(
                    Method::PUT,
                    &format!("{workspace_path}?if_version=none"),
                    &json!({}),
                )
                .await?;
        }
        let mut undos = Vec::new();
        let error = match self
            .save_and_try(workspace, source, &stop, &mut undos)
            .await
        {
            Ok(added) => return Ok(added),
            Err(error) => error,
        };
        for Undo { method, path, body } in undos.into_iter().rev() {
            if let Err(cause) = self.server.send(method, &path, &body).await {
                return Err(error.context(format!(
                    "{} stays, because removing it failed ({cause:#})",
                    source.slug
                )));
            }
        }
        if is_new_workspace && let Err(cause) = self.delete_if_unused(&workspace_path).await {
            warn(&format!("the new workspace {workspace} stays: {cause:#}"));
        }
        Err(error.context(format!("{} was not added", source.slug)))
    }

    /// Another `add` may be using the workspace by now. It is not purged, so it can be restored in any case.
    async fn delete_if_unused(&self, workspace_path: &str) -> anyhow::Result<()> {
        for section in ["connections", "mcp-servers", "agents"] {
            let page = self
                .server
                .get(&format!("{workspace_path}/{section}?limit=1"))
                .await?;
            ensure!(
                list(&page["items"]).is_empty(),
                "someone else has added to it"
            );
        }
        self.server
            .send(Method::DELETE, workspace_path, &Value::Null)
            .await
            .map(drop)
    }

    /// An interruption lets a write finish, so that it is known what there is to take back.
    async fn save_and_try(
        &self,
        workspace: &Slug,
        source: &NewSource,
        stop: &CancellationToken,
        undos: &mut Vec<Undo>,
    ) -> anyhow::Result<Added> {
        let path = source.path(workspace);
        fail_if_interrupted(stop)?;
        let saved = with_progress(
            &format!("Reading the tools of {}", source.slug),
            self.create(&path, &source.config, undos),
        )
        .await?;
        fail_if_interrupted(stop)?;
        let mut connect_url = None;
        if saved["oauth"]["redirect_uri"].is_string() {
            let link = self
                .server
                .send(Method::POST, &format!("{path}/connect"), &Value::Null)
                .await?;
            connect_url = Some(text(&link["connect_url"]).to_owned());
        } else {
            check_health(&saved)?;
            if !source.is_mcp_server {
                let check = self
                    .server
                    .send(Method::POST, &format!("{path}/doctor"), &Value::Null)
                    .await?;
                ensure!(
                    check["status"] != "failed",
                    "it does not work: {}",
                    printable(text(&check["detail"]))
                );
            }
            print_warnings(&saved);
        }

        fail_if_interrupted(stop)?;
        let tools = saved["tool_count"].as_u64().unwrap_or_default();
        let agent_path = format!("workspaces/{workspace}/agents/{}", self.agent);
        let agent = self
            .give_to_agent(&agent_path, source, tools, undos)
            .await?;
        let trial_tool = source.trial_tool.as_ref().filter(|_| connect_url.is_none());
        let mut trial_warning = None;
        if let Some(tool) = trial_tool {
            let trial = stop.run_until_cancelled(self.try_tool(&agent_path, tool));
            if let Some(outcome) = with_progress(&format!("Trying {tool}"), trial).await {
                trial_warning = outcome?;
            }
        }
        fail_if_interrupted(stop)?;
        if agent["enabled"] == false {
            warn(&format!(
                "the agent is stopped, so its calls are refused; run `toolgate agent start {} --workspace {workspace}`",
                self.agent
            ));
        }
        if connect_url.is_none() {
            print_warnings(&agent);
        }
        Ok(Added {
            workspace: workspace.clone(),
            source: source.slug.clone(),
            kind: if source.is_mcp_server {
                "mcp_server"
            } else {
                "connection"
            },
            tools,
            tried_with: trial_tool.cloned(),
            trial_warning,
            agent: self.agent.clone(),
            id: text(&agent["id"]).to_owned(),
            agent_tools: source.tools.clone(),
            tool_search: agent["tool_search"] == true,
            mcp_url: text(&agent["mcp_url"]).to_owned(),
            key: agent["key"].as_str().map(str::to_owned),
            connect_url,
        })
    }

    async fn create(
        &self,
        path: &str,
        config: &Value,
        undos: &mut Vec<Undo>,
    ) -> anyhow::Result<Value> {
        let saved = self
            .server
            .send(Method::PUT, &format!("{path}?if_version=none"), config)
            .await?;
        undos.push(Undo {
            method: Method::DELETE,
            path: format!("{path}?purge"),
            body: Value::Null,
        });
        Ok(saved)
    }

    async fn give_to_agent(
        &self,
        path: &str,
        source: &NewSource,
        tool_count: u64,
        undos: &mut Vec<Undo>,
    ) -> anyhow::Result<Value> {
        let Some(stored) = self.server.find(path).await? else {
            let has_all = source.tools.iter().any(|pattern| pattern.ends_with('*'));
            let agent = json!({"tools": source.tools, "tool_search": has_all && tool_count > MAX_LISTED_TOOLS});
            return self.create(path, &agent, undos).await;
        };
        let mut tools = list(&stored["tools"]).to_vec();
        let added = source.tools.iter().map(|name| json!(name));
        tools.extend(added.filter(|name| !list(&stored["tools"]).contains(name)));
        let at_version = |agent: &Value| format!("{path}?if_version={}", text(&agent["version"]));
        let saved = self
            .server
            .send(
                Method::PATCH,
                &at_version(&stored),
                &json!({ "tools": tools }),
            )
            .await?;
        undos.push(Undo {
            method: Method::PATCH,
            path: at_version(&saved),
            body: json!({"tools": stored["tools"]}),
        });
        Ok(saved)
    }

    /// Fails if the source cannot work. Returns a warning if the call has not shown that it does.
    async fn try_tool(&self, agent_path: &str, tool: &str) -> anyhow::Result<Option<String>> {
        let call = json!({"name": tool, "arguments": {}});
        // A call that a person would have to approve is not made.
        let decision = self
            .server
            .send(Method::POST, &format!("{agent_path}/decide"), &call)
            .await;
        let obstacle = match decision {
            Ok(decision) if decision["verdict"] == "allow" => None,
            Ok(decision) if decision["verdict"] == "deny" => {
                Some("the agent may not call it".to_owned())
            }
            Ok(_) => Some("the agent may not call it without an approval".to_owned()),
            Err(error) => Some(format!(
                "the agent's rules could not be checked ({error:#})"
            )),
        };
        if let Some(obstacle) = obstacle {
            return Ok(Some(format!("{obstacle}, so it was not called")));
        }
        let result = match self
            .server
            .send(Method::POST, &format!("{agent_path}/call"), &call)
            .await
        {
            Ok(result) if result["isError"] != true => {
                let is_page = result_text(&result).trim_start().starts_with('<');
                return Ok(
                    is_page.then(|| "its answer may be a web page, so check --base-url".into())
                );
            }
            Ok(result) => result_text(&result),
            Err(error) => return Ok(Some(format!("it could not be called: {error:#}"))),
        };
        let failure: Value = serde_json::from_str(&result).unwrap_or_default();
        let failure = &failure["error"];
        let message = printable(&truncate(
            failure["message"].as_str().unwrap_or(result.trim()),
            500,
        ));
        if failure["status"] == 401 {
            bail!(
                "the API refuses the secret; if it is right, say how it is sent with --auth or --key-header: {message}"
            );
        }
        if ["EGRESS_DENIED", "NOT_CONNECTED", "UPSTREAM_UNAVAILABLE"]
            .contains(&text(&failure["code"]))
        {
            bail!("{message}");
        }
        let advice = match failure["status"].as_u64() {
            Some(403) => "; the secret may lack a scope",
            Some(404) => "; check --base-url",
            _ => "",
        };
        Ok(Some(format!("it failed: {message}{advice}")))
    }
}

fn check_health(saved: &Value) -> anyhow::Result<()> {
    let health = &saved["health"];
    let Some(error) = saved["problem"].as_str().or(health["error"].as_str()) else {
        return Ok(());
    };
    let stderr = health["stderr"]
        .as_str()
        .filter(|stderr| !error.contains(stderr.trim()))
        .unwrap_or_default();
    bail!(
        "{}",
        printable(format!("it does not work: {error}\n{stderr}").trim_end())
    )
}

fn fail_if_interrupted(stop: &CancellationToken) -> anyhow::Result<()> {
    ensure!(!stop.is_cancelled(), "it was interrupted");
    Ok(())
}
