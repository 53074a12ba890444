//! Deleting a resource, and restoring one.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::access::missing;
use super::apply::data_api_in_use;
use super::data_counts::DataCounts;
use super::view::ResourceView;
use super::{Admin, Caller, Query, Request};
use crate::config::WorkspaceSettings;
use crate::http::{ApiError, Page};
use crate::json::truncate;
use crate::store::resources::{Collection, Kind};
use crate::store::{ConfigTransaction, baselines, deleted};

#[derive(Serialize, JsonSchema)]
pub struct Deletion {
    id: Uuid,
    /// False after a dry run.
    deleted: bool,
    /// For a kind that can be restored. Null after a purge.
    #[serde(skip_serializing_if = "Option::is_none")]
    restorable_until: Option<Option<DateTime<Utc>>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    dry_run: bool,
    /// After a dry run, the data that would be deleted with it. Null for a kind that has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Option<DataCounts>>,
}

impl Deletion {
    pub(super) fn of(id: Uuid) -> Self {
        Self {
            id,
            deleted: true,
            restorable_until: None,
            dry_run: false,
            data: None,
        }
    }
}

impl Admin {
    /// With `?purge` it also takes one that is already deleted, if none of that name is served.
    pub(super) async fn delete(
        &self,
        collection: Collection,
        name: &str,
        request: Request<'_>,
    ) -> Result<Deletion, ApiError> {
        let is_purge = request.query.flag("purge")?;
        let mut edit =
            ConfigTransaction::begin(self.store(), request.caller.actor(), collection.owner())
                .await?;
        let id = match collection.find(edit.db(), name).await? {
            Some(row) => {
                if row.kind == Kind::DataApi
                    && let Some(reason) = data_api_in_use(&mut edit, &row.slug).await?
                {
                    return Err(ApiError::conflict(reason));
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
        let mut deletion = Deletion::of(id);
        if collection.kind.is_restorable() {
            let until = (!is_purge).then(|| Utc::now() + deleted::RETENTION);
            deletion.restorable_until = Some(until);
        }
        if request.query.flag("dry_run")? {
            drop(edit);
            deletion.deleted = false;
            deletion.dry_run = true;
            deletion.data = Some(self.data_of(collection, id).await?);
            return Ok(deletion);
        }
        if is_purge {
            edit.purge(&[id]).await?;
            baselines::forget_workspace(edit.db(), id).await?;
        }
        self.wait_published(edit.commit().await?).await?;
        Ok(deletion)
    }

    pub(super) async fn restore(
        &self,
        caller: &Caller,
        collection: Collection,
        name: &str,
    ) -> Result<ResourceView, ApiError> {
        let mut edit =
            ConfigTransaction::begin(self.store(), caller.actor(), collection.owner()).await?;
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
            let deleted::Deleted { slug, id, .. } = &gone;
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
        let mut view = self.get(caller, row).await?;
        view.warnings = Some(warnings);
        Ok(view)
    }

    pub(super) async fn list_deleted(
        &self,
        workspace: Option<Uuid>,
        query: &Query,
    ) -> Result<Page<deleted::Restorable>, ApiError> {
        let paging = query.paging()?;
        let pool = &self.store().pool;
        let rows = deleted::page(pool, workspace, paging.after, paging.fetch_limit()).await?;
        let page = paging.page(rows, deleted::Deleted::cursor);
        Ok(page.map(deleted::Deleted::view))
    }
}
