//! Adding, listing and revoking keys. An owner can hold several, so that they rotate with no downtime.

use serde_json::{Value, json};
use uuid::Uuid;

use super::access::missing;
use super::{Admin, Caller, Query};
use crate::config::KeyScope;
use crate::http::{ApiError, read_fields};
use crate::store::ConfigTransaction;
use crate::store::keys::{self, NewKey};
use crate::store::resources::{Collection, Kind, Resource};

const MAX_KEYS_PER_OWNER: i64 = 100;

impl Admin {
    pub(super) async fn add_key(
        &self,
        caller: &Caller,
        workspace: &Resource,
        body: &Value,
    ) -> Result<Value, ApiError> {
        let (scope, agent) = read_fields(body, |fields| {
            match (fields.required("scope"), fields.optional::<String>("agent")) {
                (Some(KeyScope::Agent), None) => {
                    fields.fail("`agent` is required for an agent's key")
                }
                (Some(scope), Some(_)) if scope != KeyScope::Agent => {
                    fields.fail(format!("a {} key has no `agent`", scope.name()))
                }
                (scope, agent) => Some((scope?, agent)),
            }
        })?;
        let mut edit = ConfigTransaction::begin(self.store(), caller.actor()).await?;
        let agents = Collection::of(workspace.id, Kind::Agent);
        let agent = match agent {
            Some(name) => Some(
                agents
                    .find(edit.db(), &name)
                    .await?
                    .ok_or_else(|| missing(agents, &name))?
                    .id,
            ),
            None => None,
        };
        if keys::count(edit.db(), workspace.id, agent).await? >= MAX_KEYS_PER_OWNER {
            return Err(ApiError::conflict(format!(
                "it already has {MAX_KEYS_PER_OWNER} keys; revoke one first"
            )));
        }
        let key = NewKey::mint(scope, workspace.id, agent);
        keys::insert(&mut edit, std::slice::from_ref(&key)).await?;
        let mut answer = json!({"id": key.id, "scope": scope.name(), "key": key.key});
        if let Some(agent) = agent {
            edit.touch(agent).await?;
            answer["mcp_url"] = self.mcp_url(agent).into();
        } else if scope == KeyScope::Builder {
            edit.touch(workspace.id).await?;
            answer["mcp_url"] = self.builder_url(workspace.id).into();
        }
        self.wait_published(edit.commit().await?).await?;
        Ok(answer)
    }

    pub(super) async fn list_keys(
        &self,
        workspace: &Resource,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page::<Uuid>()?;
        let keys = keys::page(
            &self.store().pool,
            workspace.id,
            page.after.unwrap_or_default(),
            page.wanted(),
        )
        .await?;
        Ok(page.answer(keys, |key| key.id))
    }

    pub(super) async fn revoke_key(
        &self,
        caller: &Caller,
        workspace: &Resource,
        id: &str,
    ) -> Result<Value, ApiError> {
        let unknown = || ApiError::not_found("this workspace has no key with that id");
        let id: Uuid = id.parse().map_err(|_| unknown())?;
        let mut edit = ConfigTransaction::begin(self.store(), caller.actor()).await?;
        if !keys::revoke(&mut edit, workspace.id, id).await? {
            return Err(unknown());
        }
        self.wait_published(edit.commit().await?).await?;
        Ok(json!({"id": id, "deleted": true}))
    }
}
