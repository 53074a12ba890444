//! Deleting a resource, restoring one, and saying what data would go with it.

use chrono::Utc;
use serde_json::{Value, json};
use uuid::Uuid;

use super::access::missing;
use super::apply::check_disabled;
use super::{Admin, Caller, Query, Request};
use crate::config::{WorkspaceId, WorkspaceSettings};
use crate::http::ApiError;
use crate::json::truncate;
use crate::store::resources::{Collection, Kind};
use crate::store::{ConfigTransaction, baselines, deleted};

impl Admin {
    /// With `?purge` it also takes one that is already deleted, if none of that name is served.
    pub(super) async fn delete(
        &self,
        collection: Collection,
        name: &str,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let is_purge = request.query.flag("purge")?;
        let mut edit = ConfigTransaction::begin(self.store(), request.caller.actor()).await?;
        let id = match collection.find(edit.db(), name).await? {
            Some(row) => {
                if row.kind == Kind::DataApi {
                    check_disabled(&mut edit, &row.slug)
                        .await?
                        .map_err(ApiError::conflict)?;
                }
                edit.delete(std::slice::from_ref(&row)).await?;
                row.id
            }
            None => {
                let earlier = deleted::find(edit.db(), collection, name)
                    .await?
                    .filter(|_| is_purge);
                earlier.ok_or_else(|| missing(collection, name))?.id
            }
        };
        let mut answer = json!({"id": id, "deleted": true});
        if collection.kind.is_restorable() {
            answer["restorable_until"] =
                json!((!is_purge).then(|| Utc::now() + deleted::RETENTION));
        }
        if request.query.flag("dry_run")? {
            drop(edit);
            answer["deleted"] = false.into();
            answer["dry_run"] = true.into();
            answer["data"] = json!(self.data_of(collection, id).await?);
            return Ok(answer);
        }
        if is_purge {
            edit.purge(&[id]).await?;
            baselines::forget_workspace(edit.db(), id).await?;
        }
        self.wait_published(edit.commit().await?).await?;
        Ok(answer)
    }

    pub(super) async fn restore(
        &self,
        caller: &Caller,
        collection: Collection,
        name: &str,
    ) -> Result<Value, ApiError> {
        let mut edit = ConfigTransaction::begin(self.store(), caller.actor()).await?;
        let unknown = || {
            ApiError::not_found(format!(
                "there is no deleted `{}` to restore",
                truncate(name, 80)
            ))
        };
        let gone = deleted::find(edit.db(), collection, name)
            .await?
            .ok_or_else(unknown)?;
        if !collection.named(edit.db(), &[&gone.slug]).await?.is_empty() {
            let (slug, id) = (&gone.slug, gone.id);
            return Err(ApiError::conflict(format!(
                "a new `{slug}` has taken its name; delete that, and then restore `{id}`"
            )));
        }
        edit.restore(gone.id).await?;
        self.wait_published(edit.commit().await?).await?;
        let row = self.find(collection, &gone.slug).await?;
        let mut warnings = Vec::new();
        if row.kind == Kind::Workspace {
            for slug in row.body::<WorkspaceSettings>()?.data_apis {
                if Collection::DATA_APIS
                    .find(&self.store().pool, slug.as_str())
                    .await?
                    .is_none()
                {
                    warnings.push(format!(
                        "the data API `{slug}` was deleted meanwhile; add it again, or take it out of `data_apis`"
                    ));
                }
            }
        }
        let mut answer = self.get(caller, row).await?;
        answer["warnings"] = warnings.into();
        Ok(answer)
    }

    pub(super) async fn list_deleted(
        &self,
        workspace: Option<Uuid>,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page()?;
        let rows = deleted::page(&self.store().pool, workspace, page.after, page.wanted()).await?;
        Ok(page.answer_with(rows, deleted::Deleted::cursor, |row| row.to_json()))
    }

    /// Counts what a resource holds besides its config. `None` for a kind that holds nothing.
    pub(super) async fn data_of(
        &self,
        collection: Collection,
        id: Uuid,
    ) -> Result<Option<Value>, ApiError> {
        let (pool, memories) = (&self.store().pool, &self.workspace_services.memories);
        let workspace = WorkspaceId(collection.workspace.unwrap_or(id));
        let count_leads = sqlx::query_scalar(
            "SELECT count(*) FROM leads WHERE list_id IN (SELECT id FROM all_resources WHERE id = $1 OR workspace_id = $1)",
        );
        let leads: i64 = count_leads.bind(id).fetch_one(pool).await?;
        Ok(match collection.kind {
            Kind::Agent => Some(json!({"memories": memories.count(workspace, Some(id)).await?})),
            Kind::LeadList => Some(json!({ "leads": leads })),
            Kind::Workspace => {
                let (files, file_bytes) = self.workspace_services.files.totals(workspace).await?;
                Some(json!({
                    "database_bytes": self.workspace_services.databases.size(workspace).await?,
                    "memories": memories.count(workspace, None).await?,
                    "files": files,
                    "file_bytes": file_bytes,
                    "leads": leads,
                }))
            }
            _ => None,
        })
    }
}
