//! Resources as the admin API shows them: their part of the config file, never with a secret.

use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sqlx::PgConnection;
use uuid::Uuid;

use super::apply::{Change, MintedKey, MintedSecret};
use super::server_checks::ServerHealth;
use super::{Admin, Caller, Query};
use crate::config::{AgentId, Config, Digest, Login};
use crate::http::ApiError;
use crate::json::{DuplicateKeys, read_document};
use crate::providers::api::{ResolvedSource, SourceState, SpecOrigin, StoredSource};
use crate::providers::remote::StoredServer;
use crate::snapshot::SiteState;
use crate::store::resources::{self, Collection, Kind, Resource};
use crate::store::{StoreError, webhook_endpoints};
use crate::upstream::oauth::ConnectionStatus;
use crate::upstream::oauth::openid::Provider;
use crate::usage::BudgetStatus;
use crate::usage::source_health::{self, ConnectionHealth};

/// A resource's config, with what toolgate knows about it. It can be edited and sent back with `PUT`.
#[derive(Default, Serialize, JsonSchema)]
pub struct ResourceView {
    id: Uuid,
    pub slug: String,
    /// For `if_version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// How often its secrets have been changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    secrets_version: Option<i32>,
    /// An agent's MCP endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    mcp_url: Option<String>,
    /// The MCP endpoint of a workspace's Builder.
    #[serde(skip_serializing_if = "Option::is_none")]
    builder_url: Option<String>,
    /// The host of a webhook endpoint's URL, which is otherwise secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    /// Why nothing is sent to a webhook endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    disabled: Option<&'static str>,
    /// For a login, the URL to register with its provider.
    #[serde(skip_serializing_if = "Option::is_none")]
    redirect_uri: Option<String>,
    /// A site's script tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    snippet: Option<String>,
    /// The id by which a site's pages name it.
    #[serde(skip_serializing_if = "Option::is_none")]
    public_id: Option<Arc<str>>,
    #[serde(flatten)]
    pub config: Map<String, Value>,
    /// For a source that uses OAuth.
    #[serde(skip_serializing_if = "Option::is_none")]
    oauth: Option<ConnectionStatus>,
    /// For a source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// Why no call of a source can work, whatever its upstream does. For a login, why its provider cannot be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    /// How many tools a source serves, or an agent can call.
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_count: Option<usize>,
    /// How much of each of an agent's budgets is spent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    budget_status: Vec<BudgetStatus>,
    /// A new agent's first key, which is shown only this once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// After a write of a workspace, the first keys of its new agents.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<MintedKey>>,
    /// After a write of a workspace, the signing secrets that were made for its webhook endpoints.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<MintedSecret>,
    /// After a write, what it changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    /// After a write, what may be a mistake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warnings: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Health {
    Connection(ConnectionHealth),
    McpServer(ServerHealth),
}

#[derive(Serialize, JsonSchema)]
#[schemars(with = "Config", inline)]
pub struct ExportedConfig(Map<String, Value>);

/// Whether `key` is one that a view has besides the config. A `PUT` ignores those.
pub fn is_view_key(key: &str) -> bool {
    static SCHEMA: LazyLock<Value> = LazyLock::new(|| schemars::schema_for!(ResourceView).into());
    SCHEMA["properties"].get(key).is_some()
}

/// A workspace needs to know what a data API costs, and nothing of how the operator reaches it.
fn may_see_config(caller: &Caller, row: &Resource) -> bool {
    caller.is_operator() || row.kind != Kind::DataApi
}

impl Admin {
    /// Leaves out a spec's document, which can be many megabytes.
    pub(super) fn summary(
        &self,
        caller: &Caller,
        row: &Resource,
    ) -> Result<ResourceView, StoreError> {
        let mut view = ResourceView {
            id: row.id,
            slug: row.slug.clone(),
            ..ResourceView::default()
        };
        let mut config: Map<String, Value> = row.body()?;
        if !may_see_config(caller, row) {
            let cost = config.remove("cost_cents").unwrap_or(json!(0));
            view.config.insert("cost_cents".into(), cost);
            return Ok(view);
        }
        view.version = Some(format!("{:016x}", row.version()));
        view.secrets_version = row.secrets.as_ref().map(|_| row.secrets_version);
        match row.kind {
            Kind::Agent => view.mcp_url = Some(self.mcp_url(row.id)),
            Kind::Site => {
                let SiteState { public_id } = row.state()?;
                view.snippet = Some(format!(
                    r#"<script async src="{}/snippet.js" data-site="{public_id}"></script>"#,
                    self.public_url
                ));
                view.public_id = Some(public_id);
            }
            Kind::DataApi | Kind::Connection => {
                if let SpecOrigin::Url(url) = row.state::<SourceState>()?.spec {
                    view.config.insert("openapi".into(), json!({ "url": url }));
                }
            }
            Kind::Workspace => view.builder_url = Some(self.builder_url(row.id)),
            Kind::Webhook => view.host = row.state::<Value>()?["host"].as_str().map(str::to_owned),
            Kind::Login => view.redirect_uri = Some(self.login_callback_url(row.owner())),
            Kind::McpServer | Kind::LeadList | Kind::Skill => {}
        }
        view.config.extend(config);
        Ok(view)
    }

    pub(super) async fn get(
        &self,
        caller: &Caller,
        row: Resource,
    ) -> Result<ResourceView, ApiError> {
        let mut view = self.summary_with_status(caller, &row).await?;
        if row.kind.source().is_some() && may_see_config(caller, &row) {
            let mut db = self.store().pool.acquire().await?;
            let spec = spec(&mut db, &row).await?;
            view.config.insert("openapi".into(), spec);
        }
        Ok(view)
    }

    /// With `?brief`, a source's spec is left out unless it has a URL.
    pub(super) async fn read(
        &self,
        caller: &Caller,
        row: Resource,
        query: &Query,
    ) -> Result<ResourceView, ApiError> {
        if query.flag("brief")? {
            return self.summary_with_status(caller, &row).await;
        }
        self.get(caller, row).await
    }

    pub(super) async fn read_login(
        &self,
        caller: &Caller,
        collection: Collection,
    ) -> Result<ResourceView, ApiError> {
        let row = self.find(collection, Login::SLUG).await?;
        let mut view = self.summary(caller, &row)?;
        view.problem = Provider::discover(&self.egress, &row.body()?).await.err();
        Ok(view)
    }

    /// Adds how a source, an agent or a webhook endpoint is doing.
    pub(super) async fn summary_with_status(
        &self,
        caller: &Caller,
        row: &Resource,
    ) -> Result<ResourceView, ApiError> {
        let mut view = self.summary(caller, row)?;
        if may_see_config(caller, row) {
            view.problem = self.source_problem(row).await?;
            // A source that does not resolve has its problem, and no status.
            view.oauth = match self.oauth_status(row).await {
                Err(_) if view.problem.is_some() => None,
                status => status?,
            };
            view.health = self.health(row).await?;
        }
        view.tool_count = self
            .served_toolset(row)?
            .map(|toolset| toolset.names().count());
        if let Some(agent) = self.snapshots.load().agents.get(&AgentId(row.id)) {
            view.tool_count = Some(agent.table.tools.len());
            view.budget_status = agent.account.budget_statuses(&agent.budget);
        }
        if row.kind == Kind::Webhook
            && webhook_endpoints::is_disabled(&self.store().pool, row).await?
        {
            view.disabled = Some(webhook_endpoints::DISABLED);
        }
        Ok(view)
    }

    async fn source_problem(&self, row: &Resource) -> Result<Option<String>, ApiError> {
        let cipher = &self.store().cipher;
        if row.kind == Kind::McpServer {
            let stored = StoredServer::read(row, cipher)?;
            return Ok(match stored.auth_scheme() {
                Ok(scheme) => scheme
                    .missing_secret(&stored.config.source)
                    .map(str::to_owned),
                Err(diagnostic) => Some(diagnostic.to_string()),
            });
        }
        if row.kind.source().is_none() {
            return Ok(None);
        }
        let stored = StoredSource::read(row, cipher)?;
        let catalog = match self
            .registries
            .catalogs
            .of(&self.store().pool, &stored)
            .await
        {
            Err(StoreError::Unreadable(cause)) => return Ok(Some(cause)),
            catalog => catalog?,
        };
        Ok(match ResolvedSource::new(&stored, &catalog) {
            Ok(ResolvedSource {
                hazard: Some(diagnostic),
                ..
            })
            | Err(diagnostic) => Some(diagnostic.to_string()),
            Ok(resolved) => resolved
                .auth_scheme
                .missing_secret(&stored.source)
                .map(str::to_owned),
        })
    }

    async fn health(&self, row: &Resource) -> Result<Option<Health>, ApiError> {
        Ok(match row.kind {
            Kind::Connection | Kind::DataApi => {
                let health = source_health::of(&self.store().pool, row.id).await?;
                Some(Health::Connection(health))
            }
            Kind::McpServer => self.server_health(row).await?.map(Health::McpServer),
            _ => None,
        })
    }

    /// All that the caller may apply, from one database snapshot.
    pub(super) async fn export(&self, caller: &Caller) -> Result<ExportedConfig, ApiError> {
        let db = &mut *self.store().read_only().await?;
        let mut config = Map::new();
        let workspaces = match caller {
            Caller::Workspace { id, .. } => Vec::from_iter(resources::by_id(&mut *db, *id).await?),
            Caller::Operator => {
                config.extend(section(db, Collection::OPERATORS_LOGIN).await?);
                config.extend(section(db, Collection::DATA_APIS).await?);
                Collection::WORKSPACES.all(&mut *db).await?
            }
        };
        let mut exported = Map::new();
        for workspace in workspaces {
            let mut body: Map<String, Value> = workspace.body()?;
            for kind in [Kind::Login].into_iter().chain(Kind::CHILDREN) {
                body.extend(section(db, Collection::of(workspace.id, kind)).await?);
            }
            exported.insert(workspace.slug, body.into());
        }
        config.insert("workspaces".into(), exported.into());
        Ok(ExportedConfig(config))
    }
}

/// A collection under its key, unless it is empty.
async fn section(
    db: &mut PgConnection,
    collection: Collection,
) -> Result<Option<(String, Value)>, StoreError> {
    let mut members = Map::new();
    for row in collection.all(&mut *db).await? {
        let mut body: Value = row.body()?;
        if row.kind == Kind::Login {
            return Ok(Some((row.kind.section().to_owned(), body)));
        }
        if row.kind.source().is_some() {
            body["openapi"] = spec(db, &row).await?;
        }
        members.insert(row.slug, body);
    }
    Ok((!members.is_empty()).then(|| (collection.kind.section().to_owned(), members.into())))
}

async fn spec(db: &mut PgConnection, row: &Resource) -> Result<Value, StoreError> {
    let origin = row.state::<SourceState>()?.spec;
    if let SpecOrigin::Url(url) = origin {
        return Ok(json!({ "url": url }));
    }
    let text = resources::spec(db, Digest(row.spec_digest.unwrap_or_default())).await?;
    if origin == SpecOrigin::Text {
        return Ok(Value::from_iter([("text", text)]));
    }
    let document = read_document(&text, DuplicateKeys::LastWins)
        .map_err(|error| StoreError::Unreadable(error.to_string()))?;
    Ok(Value::from_iter([("inline", document)]))
}
