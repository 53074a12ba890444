//! Counts the data that would be deleted with a resource.

use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::Admin;
use crate::config::WorkspaceId;
use crate::http::ApiError;
use crate::store::resources::{Collection, Kind};

/// What a resource holds besides its config.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum DataCounts {
    Workspace {
        database_bytes: i64,
        memories: u64,
        files: i64,
        file_bytes: i64,
        leads: i64,
    },
    Agent {
        memories: u64,
    },
    LeadList {
        leads: i64,
    },
}

impl Admin {
    /// `None` for a kind that holds no data.
    pub(super) async fn data_of(
        &self,
        collection: Collection,
        id: Uuid,
    ) -> Result<Option<DataCounts>, ApiError> {
        let services = &self.workspace_services;
        let workspace = WorkspaceId(collection.workspace.unwrap_or(id));
        Ok(match collection.kind {
            Kind::Agent => Some(DataCounts::Agent {
                memories: services.memories.count(workspace, Some(id)).await?,
            }),
            Kind::LeadList => Some(DataCounts::LeadList {
                leads: self.count_leads(id).await?,
            }),
            Kind::Workspace => {
                let (files, file_bytes) = services.files.totals(workspace).await?;
                Some(DataCounts::Workspace {
                    database_bytes: services.databases.size(workspace).await?,
                    memories: services.memories.count(workspace, None).await?,
                    files,
                    file_bytes,
                    leads: self.count_leads(id).await?,
                })
            }
            _ => None,
        })
    }

    /// `owner` is a list or a workspace.
    async fn count_leads(&self, owner: Uuid) -> sqlx::Result<i64> {
        let count = sqlx::query_scalar(
            "SELECT count(*) FROM leads WHERE list_id IN (SELECT id FROM all_resources WHERE id = $1 OR workspace_id = $1)",
        );
        count.bind(owner).fetch_one(&self.store().pool).await
    }
}
