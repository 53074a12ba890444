//! Resources as the admin API shows them: their part of the config file, never with a secret.

use serde_json::{Map, Value, json};
use sqlx::PgConnection;

use super::{Admin, Caller};
use crate::config::Digest;
use crate::http::ApiError;
use crate::json::{DuplicateKeys, read_document};
use crate::providers::api::{SourceState, SpecOrigin};
use crate::snapshot::SiteState;
use crate::store::StoreError;
use crate::store::resources::{self, Collection, Kind, Resource};

/// What an answer holds besides config. A `PUT` ignores these, so that an answer can be edited and sent back.
pub const ADDED_FIELDS: [&str; 15] = [
    "version",
    "id",
    "slug",
    "mcp_url",
    "builder_url",
    "host",
    "secrets",
    "public_id",
    "snippet",
    "oauth",
    "health",
    "key",
    "keys",
    "changes",
    "warnings",
];

impl Admin {
    /// Leaves out a spec's document, which can be many megabytes.
    pub(super) fn summary(&self, caller: &Caller, row: &Resource) -> Result<Value, StoreError> {
        let mut view = json!({"id": row.id, "slug": row.slug});
        let body: Map<String, Value> = row.body()?;
        // A workspace needs to know what a data API costs, and nothing of how the operator reaches it.
        if row.kind == Kind::DataApi && !caller.is_operator() {
            view["cost_cents"] = body.get("cost_cents").cloned().unwrap_or(json!(0));
            return Ok(view);
        }
        view["version"] = format!("{:016x}", row.version()).into();
        match row.kind {
            Kind::Agent => view["mcp_url"] = self.mcp_url(row.id).into(),
            Kind::Site => {
                let SiteState { public_id } = row.state()?;
                view["snippet"] = format!(
                    r#"<script async src="{}/snippet.js" data-site="{public_id}"></script>"#,
                    self.public_url
                )
                .into();
                view["public_id"] = json!(public_id);
            }
            Kind::DataApi | Kind::Connection => {
                if let SpecOrigin::Url(url) = row.state::<SourceState>()?.spec {
                    view["openapi"] = json!({ "url": url });
                }
            }
            Kind::Workspace => view["builder_url"] = self.builder_url(row.id).into(),
            Kind::Webhook => view["host"] = row.state::<Value>()?["host"].take(),
            Kind::McpServer | Kind::LeadList | Kind::Skill => {}
        }
        body.into_iter().for_each(|(key, value)| view[key] = value);
        Ok(view)
    }

    pub(super) async fn get(&self, caller: &Caller, row: Resource) -> Result<Value, ApiError> {
        let mut view = self.summary(caller, &row)?;
        if row.kind.source().is_some() && (caller.is_operator() || row.kind != Kind::DataApi) {
            view["openapi"] = spec(&mut *self.store().pool.acquire().await?, &row).await?;
        }
        self.add_status(caller, &row, &mut view).await?;
        Ok(view)
    }

    /// How a source stands with its upstream.
    pub(super) async fn add_status(
        &self,
        caller: &Caller,
        row: &Resource,
        view: &mut Value,
    ) -> Result<(), ApiError> {
        if caller.is_operator() || row.kind != Kind::DataApi {
            self.add_oauth_status(row, view).await?;
        }
        self.add_health(row, view).await
    }

    /// All that the caller may apply, from one database snapshot.
    pub(super) async fn export(&self, caller: &Caller) -> Result<Value, ApiError> {
        let db = &mut *self.store().read_only().await?;
        let mut config = Map::new();
        let workspaces = match caller {
            Caller::Workspace { id, .. } => Vec::from_iter(resources::by_id(&mut *db, *id).await?),
            Caller::Operator => {
                config.extend(section(db, Collection::DATA_APIS).await?);
                Collection::WORKSPACES.all(&mut *db).await?
            }
        };
        let mut exported = Map::new();
        for workspace in workspaces {
            let mut body: Map<String, Value> = workspace.body()?;
            for kind in Kind::CHILDREN {
                body.extend(section(db, Collection::of(workspace.id, kind)).await?);
            }
            exported.insert(workspace.slug, body.into());
        }
        config.insert("workspaces".into(), exported.into());
        Ok(config.into())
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
    Ok(Value::from_iter([match origin {
        SpecOrigin::Inline => (
            "inline",
            read_document(&text, DuplicateKeys::LastWins)
                .map_err(|error| StoreError::Unreadable(error.to_string()))?,
        ),
        _ => ("text", text.into()),
    }]))
}
