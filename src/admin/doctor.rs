//! Checks what toolgate depends on, and says what to do about each failure. No check changes config, or calls a tool.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Admin, Caller};
use crate::config::Sandbox;
use crate::http::{ApiError, List};
use crate::mcp::FailureCode;
use crate::providers::api::{ResolvedSource, StoredSource};
use crate::store::resources::{Collection, Kind, Resource};
use crate::store::with_timeout;
use crate::upstream::oauth::openid::Provider;
use crate::usage::source_health;

const DEADLINE: Duration = Duration::from_secs(30);
const SOURCES_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Ok,
    /// A feature cannot be used, which may be no loss.
    Warning,
    Failed,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// What was checked, such as `database` or the path of a source.
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
    /// What to do, unless it has passed.
    pub advice: Option<String>,
}

impl Check {
    pub fn passed(name: &str, detail: impl ToString) -> Self {
        Self {
            name: name.into(),
            status: CheckStatus::Ok,
            detail: detail.to_string(),
            advice: None,
        }
    }

    pub fn failed(name: &str, detail: impl ToString, advice: &str) -> Self {
        Self {
            status: CheckStatus::Failed,
            advice: Some(advice.into()),
            ..Self::passed(name, detail)
        }
    }

    pub fn warning(name: &str, detail: impl ToString, advice: &str) -> Self {
        Self {
            status: CheckStatus::Warning,
            ..Self::failed(name, detail, advice)
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    /// It is not among the checks, because only a client can tell whether it leads here.
    public_url: String,
    items: Vec<Check>,
}

async fn with_deadline<T, E: ToString>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, String> {
    match tokio::time::timeout(DEADLINE, work).await {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err(format!("it did not answer within {} s", DEADLINE.as_secs())),
    }
}

impl Admin {
    pub(super) async fn diagnose(&self, caller: &Caller) -> Result<Diagnosis, ApiError> {
        caller.must_be_operator("check the installation")?;
        let database = self.check_database().await;
        let has_database = database.status == CheckStatus::Ok;
        let mut items = vec![database, self.check_file_store().await];
        if has_database {
            items.push(self.check_sandbox().await?);
            items.push(self.check_workspace_databases().await?);
            items.extend(self.check_login("", Collection::OPERATORS_LOGIN).await?);
            items.extend(
                self.check_sources(caller, None, Collection::DATA_APIS)
                    .await?,
            );
        }
        Ok(Diagnosis {
            public_url: self.public_url.clone(),
            items,
        })
    }

    pub(super) async fn diagnose_workspace(
        &self,
        caller: &Caller,
        workspace: &Resource,
    ) -> Result<List<Check>, ApiError> {
        let path = format!("workspaces.{}.", workspace.slug);
        let mut items = Vec::from_iter(
            self.check_login(&path, Collection::of(workspace.id, Kind::Login))
                .await?,
        );
        for kind in [Kind::Connection, Kind::McpServer] {
            items.extend(
                self.check_sources(caller, Some(workspace), Collection::of(workspace.id, kind))
                    .await?,
            );
        }
        Ok(List { items })
    }

    pub(super) async fn diagnose_source(
        &self,
        caller: &Caller,
        workspace: &Resource,
        source: &Resource,
    ) -> Result<Check, ApiError> {
        Ok(self.check_source(caller, Some(workspace), source).await)
    }

    async fn check_database(&self) -> Check {
        const NAME: &str = "database";
        let select = async {
            let mut db = self.store().connection().await?;
            let select = sqlx::query_as(
                "SELECT current_setting('server_version'), current_setting('transaction_read_only') = 'on'",
            );
            with_timeout(select.fetch_one(&mut db)).await
        };
        match select.await {
            Ok::<(String, bool), _>((version, false)) => {
                Check::passed(NAME, format!("PostgreSQL {version}"))
            }
            Ok((_, true)) => Check::failed(
                NAME,
                "the server only reads",
                "Point DATABASE_URL at the primary server.",
            ),
            Err(error) => Check::failed(
                NAME,
                error,
                "Check DATABASE_URL, and that the server runs and has free connections. The embedded one logs to postgres.log in the data folder.",
            ),
        }
    }

    async fn check_workspace_databases(&self) -> Result<Check, ApiError> {
        const NAME: &str = "workspace databases";
        if let Err(error) = with_deadline(self.workspace_services.databases.check_rights()).await {
            return Ok(Check::warning(
                NAME,
                error,
                "Grant that if agents are to have tables or memories.",
            ));
        }
        let select = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'vector')",
        );
        let has_pgvector: bool = select.fetch_one(&self.store().pool).await?;
        Ok(match has_pgvector {
            true => Check::passed(
                NAME,
                "toolgate may create them, and the server has pgvector",
            ),
            false => Check::warning(
                NAME,
                "the server has no pgvector",
                "Install it, so that memories are found by meaning.",
            ),
        })
    }

    async fn check_file_store(&self) -> Check {
        const NAME: &str = "file store";
        match with_deadline(self.workspace_services.files.try_store()).await {
            Ok(()) => Check::passed(NAME, "an object was written, read and deleted"),
            Err(error) => Check::failed(
                NAME,
                error,
                "Check that toolgate can write to files/ in its data folder, and that the disk has room. For a bucket, check --files-url and the AWS_* variables.",
            ),
        }
    }

    async fn check_sandbox(&self) -> Result<Check, ApiError> {
        const NAME: &str = "sandbox";
        const ADVICE: &str = "MCP servers that are commands need unprivileged user namespaces. Allow those in the kernel, AppArmor or the container's seccomp profile.";
        let launcher = self.registries.mcp_sessions.launcher();
        let Err(error) = with_deadline(launcher.try_sandbox(Sandbox::default())).await else {
            return Ok(Check::passed(NAME, "a program has run in it"));
        };
        let select = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM resources WHERE kind = $1 AND body::text LIKE '%\"command\":%' AND body::text NOT LIKE '%\"sandbox\":false%')",
        );
        let is_needed: bool = select
            .bind(Kind::McpServer)
            .fetch_one(&self.store().pool)
            .await?;
        Ok(if is_needed {
            Check::failed(NAME, error, ADVICE)
        } else {
            Check::warning(NAME, error, ADVICE)
        })
    }

    /// `None` if there is no login. `parent` is the start of its path.
    async fn check_login(
        &self,
        parent: &str,
        collection: Collection,
    ) -> Result<Option<Check>, ApiError> {
        let Some(row) = collection.all(&self.store().pool).await?.pop() else {
            return Ok(None);
        };
        let name = format!("{parent}login");
        Ok(Some(
            match Provider::discover(&self.egress, &row.body()?).await {
                Ok(_) => Check::passed(&name, "its provider publishes what a sign-in needs"),
                Err(error) => Check::failed(
                    &name,
                    error,
                    "Check its `issuer`, which must be the provider's OpenID issuer URL.",
                ),
            },
        ))
    }

    async fn check_sources(
        &self,
        caller: &Caller,
        workspace: Option<&Resource>,
        collection: Collection,
    ) -> Result<Vec<Check>, ApiError> {
        let rows = collection.all(&self.store().pool).await?;
        let checks = Vec::from_iter(
            rows.iter()
                .map(|row| self.check_source(caller, workspace, row)),
        );
        Ok(stream::iter(checks)
            .buffered(SOURCES_AT_ONCE)
            .collect()
            .await)
    }

    async fn check_source(
        &self,
        caller: &Caller,
        workspace: Option<&Resource>,
        row: &Resource,
    ) -> Check {
        let parent = workspace.map(|workspace| format!("workspaces.{}.", workspace.slug));
        let name = parent.unwrap_or_default() + &row.kind.path_of(&row.slug);
        let view = match self.summary_with_status(caller, row).await {
            Ok(view) => json!(view),
            Err(error) => return Check::failed(&name, error, "Save it again."),
        };
        if let Some(problem) = view["problem"].as_str() {
            return Check::failed(&name, problem, "Correct its config.");
        }
        let is_per_user = view["auth"]["per_user"] == true;
        let needs_link =
            view["oauth"]["connected"] == false && view["oauth"]["redirect_uri"].is_string();
        if needs_link && !is_per_user {
            let advice = match workspace {
                Some(workspace) => format!(
                    "Run `toolgate connect {} {}`, and open the link.",
                    workspace.slug, row.slug
                ),
                None => "Connect it in the dashboard.".into(),
            };
            return Check::failed(
                &name,
                view["oauth"]["reason"].as_str().unwrap_or_default(),
                &advice,
            );
        }
        match row.kind {
            Kind::McpServer => self.check_mcp_server(&name, row, &view["health"]).await,
            _ => self.check_api(&name, row, &view["health"]).await,
        }
    }

    async fn check_mcp_server(&self, name: &str, row: &Resource, health: &Value) -> Check {
        if let Err(error) = with_deadline(self.try_listing(row)).await {
            return Check::failed(
                name,
                error,
                "Check its `url` or `command` and its secrets, and that it runs. The dashboard shows a command's error output.",
            );
        }
        // A server can list its tools for anyone, and still refuse every call.
        match source_health::failure_since(&self.store().pool, row.id, None).await {
            Ok(None) => {}
            Ok(Some(failure)) => {
                let detail = format!(
                    "it lists its tools, but its latest call failed: {}",
                    failure.message
                );
                return match failure.code {
                    FailureCode::NotConnected => {
                        Check::failed(name, detail, "Give it a valid secret.")
                    }
                    _ => Check::warning(name, detail, "Read `toolgate usage list --status error`."),
                };
            }
            Err(error) => return Check::failed(name, error, "Check the database."),
        }
        match health["pending_changes"].as_u64().unwrap_or_default() {
            0 => Check::passed(name, "it lists its tools"),
            count => Check::warning(
                name,
                format!("new or changed tools that wait to be accepted: {count}"),
                &format!("Run `toolgate source changes {}`.", row.slug),
            ),
        }
    }

    /// A request might cost money, so this only connects, and otherwise goes by the latest calls.
    async fn check_api(&self, name: &str, row: &Resource, health: &Value) -> Check {
        if let Err(error) = with_deadline(self.connect_to_api(row)).await {
            return Check::failed(
                name,
                error,
                "Check its `base_url`, and that this machine can reach that host.",
            );
        }
        let failure = format!(
            "its latest calls failed: {}",
            health["error"].as_str().unwrap_or_default()
        );
        let finding = match health["status"].as_str() {
            Some("not_connected") => {
                return Check::failed(name, failure, "Give it a valid secret.");
            }
            Some("down") => {
                let advice =
                    "Read `toolgate usage list --status error`, and check the vendor's status.";
                return Check::failed(name, failure, advice);
            }
            Some("ok") => "its host can be reached, and its secret has worked",
            _ => "its host can be reached; no call has shown yet that its secret works",
        };
        match source_health::constant_error(&self.store().pool, row.owner(), &row.slug).await {
            Ok(Some(error)) => Check::warning(
                name,
                format!("all of its latest calls failed: {error}"),
                "Check its `base_url`, and the scopes of its secret.",
            ),
            _ => Check::passed(name, finding),
        }
    }

    async fn connect_to_api(&self, row: &Resource) -> anyhow::Result<()> {
        let store = self.store();
        let stored = StoredSource::read(row, &store.cipher)?;
        let catalog = self.registries.catalogs.of(&store.pool, &stored).await?;
        let resolved = ResolvedSource::new(&stored, &catalog).map_err(anyhow::Error::msg)?;
        Ok(self
            .egress
            .try_connecting(&resolved.targets[0].origin)
            .await?)
    }
}
