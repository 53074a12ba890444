//! Adds the servers of a client's config file to a workspace, and gives them to one agent.

use std::collections::BTreeMap;
use std::path::Path;

use futures_util::future::join_all;
use http::Method;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::resources::Saved;
use super::route::FromFields;
use super::{Admin, Caller, Query, Request};
use crate::config::import::{self, Entry, Surroundings};
use crate::config::{Fields, McpServer, Reader, Slug};
use crate::http::ApiError;
use crate::providers::remote::StoredServer;
use crate::store::resources::{Collection, Kind, Resource};

const DEFAULT_AGENT: &str = "assistant";
const SERVERS_AT_ONCE: usize = 4;

#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct ImportRequest {
    /// The file, such as an `mcp.json`.
    text: String,
    /// The values of the file's variables, under names such as `API_KEY`, `input:token` or `workspaceFolder`.
    #[schemars(default)]
    variables: BTreeMap<String, String>,
    /// The agent that gets the servers. It is created if it is missing.
    #[schemars(extend("default" = DEFAULT_AGENT))]
    agent: Option<Slug>,
    /// Servers may also change the paths in their arguments.
    #[schemars(default)]
    allow_write: bool,
}

impl FromFields for ImportRequest {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self> {
        let text = fields.required("text");
        let variables = fields.with("variables", |value, reader| {
            reader.entries(value, |name| Ok(name.to_owned()))
        });
        let agent = fields.optional("agent");
        let allow_write = fields.or_default("allow_write");
        Some(Self {
            text: text?,
            variables: variables.unwrap_or_default(),
            agent,
            allow_write,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Imported {
    servers: Vec<ImportedServer>,
    /// What takes the place of the imported servers in the client's file. It has a key only if the agent is new.
    client_config: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
struct ImportedServer {
    /// As in the file.
    name: String,
    slug: String,
    /// Its health, or `skipped` if it was not added.
    status: String,
    error: Option<String>,
    /// If it does not work, the end of its error output.
    stderr: Option<String>,
    tools: u64,
    warnings: Vec<String>,
    #[serde(skip)]
    prefix: Option<String>,
}

struct Given<'a> {
    variables: &'a BTreeMap<String, String>,
    is_operator: bool,
}

impl Surroundings for Given<'_> {
    fn variable(&self, name: &str) -> Option<String> {
        self.variables.get(name).cloned()
    }

    /// Only the operator may learn what this machine has. A socket does not count, because whoever can read it can use it.
    fn exists(&self, path: &Path) -> bool {
        self.is_operator && (path.is_file() || path.is_dir())
    }
}

/// Adds the paths of `new` to a stored sandbox, unless that is switched off.
fn with_paths_of(mut stored: Value, new: &Value) -> Value {
    if !stored.is_object() {
        return stored;
    }
    for (key, paths) in new.as_object().into_iter().flatten() {
        let mut all = stored[key].as_array().cloned().unwrap_or_default();
        extend_unique(&mut all, paths.as_array().into_iter().flatten().cloned());
        stored[key] = all.into();
    }
    stored
}

fn extend_unique(list: &mut Vec<Value>, items: impl IntoIterator<Item = Value>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

impl Admin {
    pub(super) async fn import(
        &self,
        caller: &Caller,
        workspace: &Resource,
        request: ImportRequest,
    ) -> Result<Imported, ApiError> {
        let given = Given {
            variables: &request.variables,
            is_operator: caller.is_operator(),
        };
        let file = tokio::task::block_in_place(|| {
            import::read(&request.text, &given, request.allow_write)
        });
        let file =
            file.map_err(|reason| ApiError::invalid(format!("cannot import this file: {reason}")))?;
        let agent = request.agent.as_ref().map_or(DEFAULT_AGENT, Slug::as_str);
        let row = Collection::of(workspace.id, Kind::Agent)
            .find(&self.store().pool, agent)
            .await?;
        let current: Value = row.map(|row| row.body()).transpose()?.unwrap_or_default();
        let mut servers = Vec::new();
        for entries in file.entries.chunks(SERVERS_AT_ONCE) {
            let imports = Vec::from_iter(
                entries
                    .iter()
                    .map(|entry| self.import_entry(caller, workspace, entry, &current)),
            );
            servers.extend(join_all(imports).await);
        }
        if servers.iter().all(|server| server.prefix.is_none()) {
            return Ok(Imported {
                servers,
                client_config: None,
            });
        }
        let agent = self
            .give_to_agent(caller, workspace, agent, &current, &servers)
            .await?;
        let authorization = format!(
            "Bearer {}",
            agent["key"].as_str().unwrap_or("YOUR_AGENT_KEY")
        );
        let entry = json!({"type": "http", "url": agent["mcp_url"], "headers": {"Authorization": authorization}});
        Ok(Imported {
            servers,
            client_config: Some(json!({file.section: {"toolgate": entry}})),
        })
    }

    async fn import_entry(
        &self,
        caller: &Caller,
        workspace: &Resource,
        entry: &Entry,
        agent: &Value,
    ) -> ImportedServer {
        let mut imported = ImportedServer {
            name: entry.name.clone(),
            slug: entry.slug.clone(),
            status: "skipped".into(),
            error: None,
            stderr: None,
            tools: 0,
            warnings: Vec::new(),
            prefix: None,
        };
        match self.save_entry(caller, workspace, entry, agent).await {
            Ok((prefix, view)) => {
                let health = &view["health"];
                imported.status = health["status"].as_str().unwrap_or("unknown").into();
                imported.error = health["error"].as_str().map(str::to_owned);
                imported.stderr = health["stderr"]
                    .as_str()
                    .filter(|_| imported.error.is_some())
                    .map(str::to_owned);
                imported.tools = health["tools"].as_u64().unwrap_or_default();
                imported.warnings.clone_from(&entry.warnings);
                imported.prefix = Some(prefix);
            }
            Err(error) => {
                let problem = error.problems.first().map(ToString::to_string);
                imported.error = Some(problem.unwrap_or_else(|| error.to_string()));
            }
        }
        imported
    }

    /// Returns the prefix of its tools, and its view. A server that is there already keeps its other settings.
    async fn save_entry(
        &self,
        caller: &Caller,
        workspace: &Resource,
        entry: &Entry,
        agent: &Value,
    ) -> Result<(String, Value), ApiError> {
        let mut config = entry.config.clone().map_err(ApiError::invalid)?;
        if config["url"]
            .as_str()
            .is_some_and(|url| url.starts_with(&format!("{}/runtime/", self.public_url)))
        {
            return Err(ApiError::invalid("it is an endpoint of this toolgate"));
        }
        let collection = Collection::of(workspace.id, Kind::McpServer);
        if let Some(row) = collection.find(&self.store().pool, &entry.slug).await?
            && let (Some(new), _) = Reader::read::<McpServer>(&config, "")
        {
            let old = StoredServer::read(&row, &self.store().cipher)?.config;
            // Other secrets may be those of another account, which the agents that have it must not get.
            let is_agents_own = agent["resources"]
                .as_array()
                .is_some_and(|slugs| slugs.contains(&json!(entry.slug)));
            if !new.is_same_server(&old)
                || !(is_agents_own || new.source.secrets == old.source.secrets)
            {
                let message = format!(
                    "the workspace has another server called {}; rename one of them",
                    entry.slug
                );
                return Err(ApiError::conflict(message));
            }
            if let Some(sandbox) = config.get_mut("sandbox") {
                *sandbox = with_paths_of(json!(old.process.sandbox), sandbox);
            }
        }
        let view = self
            .patch_resource(caller, workspace, Kind::McpServer, &entry.slug, config)
            .await?;
        let saved: McpServer = self.find(collection, &entry.slug).await?.body()?;
        Ok((
            saved.prefix(&entry.slug.parse().map_err(ApiError::invalid)?),
            view,
        ))
    }

    async fn give_to_agent(
        &self,
        caller: &Caller,
        workspace: &Resource,
        agent: &str,
        current: &Value,
        servers: &[ImportedServer],
    ) -> Result<Value, ApiError> {
        let mut lists = ["tools", "prompts", "resources"]
            .map(|key| (key, current[key].as_array().cloned().unwrap_or_default()));
        for server in servers {
            // With no prefix, the pattern would give the agent every tool of the workspace.
            let Some(prefix) = server.prefix.as_ref().filter(|prefix| !prefix.is_empty()) else {
                continue;
            };
            for (key, list) in &mut lists {
                let item = if *key == "resources" {
                    json!(server.slug)
                } else {
                    json!(format!("{prefix}*"))
                };
                extend_unique(list, [item]);
            }
        }
        self.patch_resource(
            caller,
            workspace,
            Kind::Agent,
            agent,
            Value::from_iter(lists),
        )
        .await
    }

    async fn patch_resource(
        &self,
        caller: &Caller,
        workspace: &Resource,
        kind: Kind,
        name: &str,
        body: Value,
    ) -> Result<Value, ApiError> {
        let request = Request {
            caller,
            method: &Method::PATCH,
            path: "",
            query: &Query::parse(None),
            body,
            stream: None,
        };
        let saved: Saved = Box::pin(self.patch(Some(workspace), kind, name, request)).await?;
        Ok(json!(saved))
    }
}
